// Where a person writes, and stops or resumes the run.

import { attempt, button, dialog } from "../parts/controls.js";
import { h, region, show } from "../parts/dom.js";
import { localTime } from "../parts/format.js";
import { icon } from "../parts/icons.js";

const RESUMABLE = {
  failed: "Resume tries the failed node again.",
  cancelled: "Resume goes on where the run stopped.",
  stalled: "The run lost its server.",
  forked: "This fork has not run yet.",
};

function waitText({ signal, wake_at }) {
  const until = wake_at ? ` until ${localTime(wake_at)}` : "";
  return signal ? `Waiting for the signal ${signal}${until}.` : `Sleeping${until}.`;
}

export function composer(root, app, onSend) {
  const draftKey = () => `plait.draft ${JSON.stringify(session.exists ? [session.user, session.id] : null)}`;
  const input = h("textarea", { id: "message", rows: 1, dir: "auto", "aria-label": "Message", onkeydown, oninput });
  const send = h("button.button.primary.square", { type: "submit", "aria-label": "Send", title: "Send (Enter)" }, icon("send"));
  const [offer, report] = [h("div.offer"), h("div")];
  const form = h("form", { onsubmit }, input, send);
  show(root, report, offer, form);
  const drawOffer = region(offer);
  let session, key;

  function onkeydown(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  }

  function oninput() {
    if (input.value) sessionStorage.setItem(key, input.value);
    else sessionStorage.removeItem(key);
    send.disabled = !canSend();
  }

  const canSend = () => input.value.trim() !== "" && session.status !== "running";

  async function onsubmit(event) {
    event.preventDefault();
    if (!canSend()) return;
    const [text, to, sentKey] = [input.value, session, key];
    const submit = async (abandon) => {
      await app.send(text, abandon);
      sessionStorage.removeItem(sentKey);
      if (to !== session) return;
      // What was typed while the message was on its way stays.
      if (input.value.startsWith(text)) input.value = input.value.slice(text.length);
      oninput();
      onSend();
    };
    if (to.status !== "paused" && to.status !== "waiting") return attempt(form, report, () => submit(false));
    const what = to.status === "paused" ? "an answer" : "a time or a signal";
    const warning = `The run waits for ${what}. A new message ends that wait and starts a new turn.`;
    dialog({ title: "Drop the paused turn?", text: warning, action: "Drop it and send", submit: () => submit(true) });
  }

  function choices() {
    const act = (label, glyph, work) => {
      const onclick = ({ currentTarget }) => {
        input.focus();
        attempt(currentTarget, report, work);
      };
      return button(label, onclick, { glyph });
    };
    const cancel = () => act("Cancel run", "stopped", () => session.cancel());
    if (session.status === "running") return [h("span.working", { "data-status": "running" }, icon("running"), "Running"), cancel()];
    if (session.status === "paused") return [h("span", {}, "Waiting for an answer."), cancel()];
    if (session.status === "waiting") return [h("span", {}, session.waits.slice(0, 3).map(waitText).join(" ")), cancel()];
    const hint = RESUMABLE[session.status];
    return hint && [h("span", {}, hint), act("Resume", "play", () => session.resume())];
  }

  return () => {
    if (session !== app.session) {
      [session, key] = [app.session, null];
      show(report);
    }
    if (key === null && !session.loading) input.value = sessionStorage.getItem(draftKey()) ?? "";
    if (key !== null || !session.loading) key = draftKey();
    input.readOnly = key === null;
    input.placeholder = `Message ${app.name ?? ""}`;
    send.disabled = !canSend();
    drawOffer([session.status, session.waits], choices);
  };
}
