// The app's sessions, latest first, each named by its first message.

import { sessionPath } from "../model/session.js";
import { button, empty, listed, searchBox, toneOf } from "../parts/controls.js";
import { h, roving, rows, setText, show } from "../parts/dom.js";
import { ago } from "../parts/format.js";

const keyOf = (session) => JSON.stringify([session.user_id, session.id, session.created_at]);

export function sessionsPanel(root, app) {
  const begin = () => {
    app.open(app.session.user);
    requestAnimationFrame(() => document.getElementById("message").focus());
  };
  const filter = searchBox("Search by user or id", (text) => app.searchSessions(text));
  const list = h("ul");
  // Names are read one at a time, to leave the browser's connections to what the person does.
  let naming = Promise.resolve();
  const firstMessage = (session) => (naming = naming.then(() => readFirstMessage(app.api, session)));
  const sync = rows(list, (session) => sessionRow(session, firstMessage(session), app), keyOf);
  let shown = [];
  list.addEventListener("pointerleave", app.changed);
  const syncInPlace = (latest) => sync((shown = latest.length && list.matches(":hover") ? inPlace(shown, latest) : latest));
  const { element, render } = listed(app.sessions, list, syncInPlace, () =>
    app.search
      ? empty("search", "No sessions", `No session or user has ${app.search} in their id.`)
      : empty("chat", "No sessions yet", "Your first message starts one."),
  );
  show(root, h("div.toolbar", {}, h("h2", {}, "Sessions"), button("New", begin, { glyph: "plus", "aria-label": "New session" })), filter, element);
  const settle = roving(list, ".choice");

  return () => {
    render(app.search);
    settle();
  };
}

/** The sessions as they are now, in the places that they had, so that none slides under the pointer. New ones go last. */
const inPlace = (shown, latest) => [...new Map([...shown, ...latest].map((session) => [keyOf(session), session])).values()];

async function readFirstMessage(api, { user_id, id }) {
  const page = await api.call("GET", sessionPath(user_id, id, "events"), { query: { limit: 1 } }).catch(() => null);
  return page?.items[0]?.content?.parts.find((part) => part.text)?.text.slice(0, 200);
}

function sessionRow({ user_id, id }, firstMessage, app) {
  const [dot, name, facts] = [h("span.dot"), h("span.clipped", { dir: "auto" }, id), h("small.clipped")];
  const choice = h("button.choice", { type: "button", title: `Session ${id} of ${user_id}`, onclick: () => app.open(user_id, id) }, dot, name, facts);
  firstMessage.then((text) => text && setText(name, text));
  const update = (summary) => {
    const isOpen = app.session.is(user_id, id);
    const status = isOpen && !app.session.loading ? app.session.status : summary.status;
    choice.ariaCurrent = isOpen;
    dot.dataset.status = toneOf(status);
    setText(facts, [status !== "completed" && status, user_id, app.search && id, ago(summary.updated_at)].filter(Boolean).join(" · "));
  };
  return { element: h("li", {}, choice), update };
}
