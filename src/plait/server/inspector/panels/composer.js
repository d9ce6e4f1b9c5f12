// Where a person writes a message and attaches files.

import { draftFor } from "../model/drafts.js";
import { attempt, button, dialog, iconButton } from "../parts/controls.js";
import { h, rows, show } from "../parts/dom.js";
import { readFile } from "../parts/files.js";
import { fileSize } from "../parts/format.js";
import { icon } from "../parts/icons.js";
import { runControls } from "./run-controls.js";

export function composer(root, app, onSend) {
  const oninput = () => (draft.edit({ text: input.value }), app.changed());
  const onpaste = (event) => event.clipboardData.getData("text/plain") || take(event, event.clipboardData.files);
  const input = h("textarea", { id: "message", rows: 1, dir: "auto", "aria-label": "Message", onkeydown, oninput, onpaste });
  const chooser = h("input", { type: "file", multiple: true, hidden: true, onchange: (event) => (take(event, chooser.files), (chooser.value = "")) });
  const steer = button("Steer", () => (input.focus(), submit("steer")), { title: "Add this message to the running turn" });
  const send = h("button.button.primary.square", { type: "submit", "aria-label": "Send" }, icon("send"));
  const [report, controls, attached] = [h("div"), h("div.controls"), h("ul.attached", { "aria-label": "Attached files" })];
  const onsubmit = (event) => (event.preventDefault(), input.focus(), submit("queue"));
  const form = h("form", { onsubmit }, iconButton("attach", "Attach files", () => chooser.click()), chooser, input, steer, send);
  show(root, report, controls, attached, form);
  const drawControls = runControls(controls, app, report, input);
  const syncFiles = rows(attached, fileRow);
  let session, draft;

  // Wherever a file is dropped, the browser would otherwise open it.
  for (const kind of ["dragover", "drop"]) addEventListener(kind, (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  addEventListener("drop", (event) => form.checkVisibility() && !document.querySelector("dialog") && take(event, event.dataTransfer.files));

  function onkeydown(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    submit("queue");
  }

  function take(event, chosen) {
    const [files, into] = [[...chosen], draft];
    if (!files.length || !into) return;
    event.preventDefault();
    attempt(attached, report, async () => {
      // A request carries a file as base64, which takes four bytes for three.
      const room = (app.about.value?.max_body_bytes ?? Infinity) * 0.75;
      const size = [...files.map((file) => file.size), ...into.files.map((file) => file.data.length * 0.75)].reduce((a, b) => a + b);
      if (size > room) throw new Error(`These files come to ${fileSize(size)}. This server takes up to ${fileSize(room)} in a message.`);
      const read = await Promise.all(files.map(readFile));
      into.edit({ files: [...into.files, ...read] });
      app.changed();
    });
  }

  function fileRow(file) {
    const remove = () => (draft.edit({ files: draft.files.filter((other) => other !== file) }), input.focus(), app.changed());
    return { element: h("li.chip", {}, icon("file"), h("span.clipped", {}, file.name), iconButton("close", `Remove ${file.name}`, remove)) };
  }

  /** `ifRunning` is what the message does if a run is under way: "queue" or "steer". */
  function submit(ifRunning) {
    if (!draft || draft.isEmpty) return;
    const [to, sent] = [session, draft];
    const deliver = async (options) => {
      const { text, files } = sent;
      try {
        await app.send(to, sent.message, sent.requestFor(to, options));
      } catch (error) {
        if (error.status >= 400 && error.status < 500) sent.edit({});
        throw error;
      }
      // What was added while the message was on its way stays. A new session's draft becomes that session's.
      const rest = { text: sent.text.startsWith(text) ? sent.text.slice(text.length) : sent.text, files: sent.files.filter((file) => !files.includes(file)) };
      sent.edit({ text: "", files: [] });
      draftFor(to).edit(rest);
      if (to === session) onSend();
      render();
    };
    if (sent.unconfirmed || !["paused", "waiting"].includes(to.status)) {
      return attempt(form, report, () => deliver(to.status === "running" ? { if_busy: ifRunning } : {}));
    }
    dialog({
      title: "Drop the paused turn?",
      text: `The run in ${to.title} waits for ${to.status === "paused" ? "an answer" : "a time or a signal"}. Your message can end that wait and start a new turn, or run after this one.`,
      action: "Drop it and send",
      submit: () => deliver({ abandon: true }),
      alternative: { action: "Queue the message", submit: () => deliver({ if_busy: "queue" }) },
    });
  }

  function render() {
    if (session !== app.session) show(report);
    session = app.session;
    draft = session.loading ? null : draftFor(session);
    if (input.value !== (draft?.text ?? "")) input.value = draft?.text ?? "";
    const [isRunning, isEmpty] = [session.status === "running", draft?.isEmpty ?? true];
    input.readOnly = !draft;
    input.placeholder = isRunning ? "Queue a message" : `Message ${app.name ?? ""}`;
    send.title = isRunning ? "Send after this turn (Enter)" : "Send (Enter)";
    [send.disabled, steer.hidden] = [isEmpty, isEmpty || !isRunning];
    syncFiles(draft?.files ?? []);
    drawControls();
  }
  return render;
}
