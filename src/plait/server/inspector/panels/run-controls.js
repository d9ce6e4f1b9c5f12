// Above the message box: what the run is doing or waits for, the messages in its queue, and what can be done about it.

import { parse } from "../model/json.js";
import { randomId } from "../model/resource.js";
import { attempt, button, dialog, field } from "../parts/controls.js";
import { h, region, show } from "../parts/dom.js";
import { objectForm } from "../parts/form.js";
import { clip, localTime, plural } from "../parts/format.js";
import { icon } from "../parts/icons.js";

const RESUMABLE = {
  failed: "Resume tries the failed node again.",
  cancelled: "Resume goes on where the run stopped.",
  stalled: "The run lost its server.",
  forked: "This fork has not run yet.",
};

/** Failures show in `report`. `input` takes the focus from a button that is about to go. */
export function runControls(root, app, report, input) {
  const [queue, waits, offer] = [h("ol.queue", { "aria-label": "Queued messages" }), h("ul.waits", { "aria-label": "Waits" }), h("div.offer")];
  show(root, queue, waits, offer);
  const [drawQueue, drawWaits, drawOffer] = [queue, waits, offer].map(region);

  function choices(session) {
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
    if (session.status === "waiting") return [h("span", {}, "The run goes on when a wait ends."), cancel()];
    if (session.status === "forked" && session.forkedFrom?.has_work === false) {
      return h("span", {}, "This fork is at the end of its turn. Send it a message to go on.");
    }
    const hint = RESUMABLE[session.status];
    return hint && [h("span", {}, hint), act("Resume", "play", () => session.resume())];
  }

  function waitRow(session, wait) {
    const { node_id, signal, wake_at } = wait;
    const until = wake_at ? ` until ${localTime(wake_at)}` : "";
    const maySend = signal && (app.isOperator || app.about.value?.user_signals.includes(signal));
    const send = () => askForSignal(session, wait).then((isSent) => isSent && (input.focus(), app.refresh()));
    const text = signal ? `Waiting for the signal ${signal}${until}` : `Sleeping${until}`;
    return h("li.offer", {}, h("span", {}, `${text}, in ${node_id}.`), maySend && button("Send signal", send, { "aria-label": `Send the signal ${signal}` }));
  }

  return () => {
    const { session } = app;
    const [queued, awaited] = session.loading ? [[], []] : [session.queue.value?.items ?? [], session.waits];
    drawQueue([session.title, queued.map(({ id }) => id)], () => queued.map(queuedRow));
    drawWaits([session.title, awaited, app.isOperator], () => awaited.map((wait) => waitRow(session, wait)));
    drawOffer([session.title, session.status], () => choices(session));
  };
}

function queuedRow({ message, steer }) {
  const parts = message?.parts ?? [];
  const files = parts.filter((part) => part.text == null).length;
  const text = [parts.map((part) => part.text ?? "").join(""), files && plural(files, "file")].filter(Boolean).join(" · ");
  return h("li", {}, h("span.pill", {}, steer ? "steering" : "queued"), h("span.clipped", { dir: "auto" }, message ? clip(text, 200) : "A message that a middleware blocked"));
}

function askForSignal(session, { signal, data_schema }) {
  const form = data_schema?.properties ? objectForm(data_schema) : anyJson();
  // Data that is sent again after a lost reply arrives once.
  const keys = new Map();
  const submit = async () => {
    const data = form.read();
    const text = JSON.stringify(data);
    if (!keys.has(text)) keys.set(text, randomId());
    await session.signal(signal, data, keys.get(text));
  };
  return dialog({ title: `Send the signal ${signal}`, text: `It goes to ${session.title}.`, body: form.element, action: "Send signal", submit });
}

function anyJson() {
  const area = h("textarea.code", { rows: 3, spellcheck: "false" });
  const read = () => {
    try {
      return area.value.trim() ? parse(area.value) : undefined;
    } catch (error) {
      throw new Error(`The data is not valid JSON: ${error.message}`);
    }
  };
  return { element: field("Data (JSON)", area, "It may be left empty."), read };
}
