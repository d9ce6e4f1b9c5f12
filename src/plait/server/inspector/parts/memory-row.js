// One entry of memory: its text, where it came from, and the means to edit and delete it.

import { attempt, button, dialog, iconButton, problem } from "./controls.js";
import { h, region, setText, show } from "./dom.js";
import { ago, clip, localTime } from "./format.js";
import { icon } from "./icons.js";
import { longText } from "./tree.js";

const seconds = (timestamp) => Date.parse(timestamp) / 1000;

/** `drafts` holds each open edit by its entry's id: the `text` so far, and the one `expected` on the server. */
export function memoryRow(entry, { app, agent, drafts, onDeleted }) {
  const { id, user_id: user } = entry;
  const isCommon = user === null;
  const call = (method, body, ...path) => app.api.call(method, ["memory", "entries", id, ...path], { query: { user, agent }, body });
  const [content, byline, tags, past] = [h("div.content"), h("small.text"), h("span.tags"), h("div.past", { hidden: true })];
  const [drawContent, drawTags] = [region(content), region(tags)];
  const pastButton = iconButton("timeline", "Origin and history", () => ((past.hidden = !past.hidden), update(entry)));
  const editButton = iconButton("edit", "Edit this memory", () => edit(true));
  const footer = h("footer", {}, byline, tags, h("span.tools", {}, editButton, pastButton, iconButton("trash", "Delete this memory", remove)));
  const element = h("li.memory", {}, isCommon && h("span.pill.common", { "data-status": "waiting" }, "Common to all users"), content, footer, past);
  // A LangGraph item is changed through its own store.
  if (entry.value !== null) editButton.remove();
  let pastAt;

  function edit(on) {
    if (on) drafts.set(id, { text: entry.content, expected: entry.content });
    else drafts.delete(id);
    update(entry);
    (on ? content.querySelector("textarea") : editButton).focus();
  }

  function editor() {
    const draft = drafts.get(id);
    const input = h("textarea", { rows: 4, required: true, dir: "auto", "aria-label": "Memory", oninput: () => (draft.text = input.value) });
    input.value = draft.text;
    const [report, conflict] = [h("div"), h("div")];
    const saveButton = button("Save", null, { kind: "primary", type: "submit" });

    async function save() {
      try {
        entry = await call("PATCH", { content: draft.text, expected: draft.expected });
        edit(false);
      } catch (error) {
        if (error.status !== 409) throw error;
        entry = await call("GET");
        draft.expected = entry.content;
        const now = h("div", {}, h("strong", {}, "Not saved. This memory was changed meanwhile, and now says:"), longText(entry.content));
        show(conflict, h("div.problem", { role: "alert" }, icon("failed"), now));
        setText(saveButton, "Replace it with mine");
        // A second press of the same key must not overwrite what was not yet read.
        input.focus();
      }
    }

    async function onsubmit(event) {
      event.preventDefault();
      const question = { title: "Change this memory for all users?", text: clip(draft.text, 300), action: "Change for all users", submit: () => {} };
      if (!isCommon || (await dialog(question))) await attempt(form, report, save);
    }
    const actions = h("div.actions", {}, saveButton, button("Cancel", () => edit(false)));
    const form = h("form", { onsubmit, onkeydown: ({ key }) => key === "Escape" && edit(false) }, input, conflict, report, actions);
    return form;
  }

  async function remove() {
    const title = isCommon ? "Delete this memory for all users?" : `Delete this memory of ${user} for good?`;
    const action = isCommon ? "Delete for all users" : "Delete";
    if (await dialog({ title, text: clip(entry.content, 300), action, kind: "danger", submit: () => call("DELETE") })) onDeleted(id, element);
  }

  function origin() {
    const { origin: from, source, line, author, created_at } = entry;
    const canOpen = from?.app_name === app.name && !isCommon;
    const session = from && (canOpen ? button(from.session_id, () => app.open(user, from.session_id), { kind: "link" }) : `${from.session_id}, of ${from.app_name}`);
    const known = Object.entries({
      Added: localTime(seconds(created_at)),
      Author: author,
      File: source && (line ? `${source}:${line}` : source),
      Session: session ?? (source ? null : "None: this text was not written in a conversation"),
      "The user said": from?.quote && longText(from.quote),
    });
    return h("dl.facts", {}, known.map(([name, value]) => value && [h("dt", {}, name), h("dd", {}, value)]));
  }

  async function drawPast() {
    const at = (pastAt = entry.updated_at);
    const version = ({ content: text, replaced_at, replaced_by }) =>
      h("li", {}, h("small", {}, `Replaced ${localTime(seconds(replaced_at))}${replaced_by ? `, in the name of ${replaced_by}` : ""}`), longText(text));
    const history = await call("GET", undefined, "history").then(
      ({ items }) => (items.length ? h("ol", { "aria-label": "Earlier texts" }, items.toReversed().map(version)) : h("small", {}, "It has no earlier text.")),
      (error) => problem(error.message, drawPast),
    );
    if (at === pastAt) show(past, origin(), history);
  }

  function update(now) {
    // The list may have been read before this row's own save.
    if (seconds(now.updated_at) >= seconds(entry.updated_at)) entry = now;
    const { title, content: text, author, source, updated_at } = entry;
    const isEditing = drafts.has(id);
    drawContent(isEditing || [title, text], isEditing ? editor : () => [title && h("strong.text", {}, title), longText(text)]);
    drawTags(entry.tags, () => entry.tags.map((tag) => h("span.chip", {}, tag)));
    setText(byline, [author && `by ${author}`, source, ago(seconds(updated_at))].filter(Boolean).join(" · "));
    footer.hidden = isEditing;
    pastButton.ariaExpanded = !past.hidden;
    if (!past.hidden && pastAt !== updated_at) drawPast();
  }
  return { element, update };
}
