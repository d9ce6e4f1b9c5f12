// The open session: what was said, what is being said, and what it waits for.

import { DEFAULT_USER } from "../model/app.js";
import { attempt, button, dialog, empty, iconButton, problem, toneOf } from "../parts/controls.js";
import { h, region, rows, show } from "../parts/dom.js";
import { download } from "../parts/files.js";
import { itemRow } from "./chat-items.js";
import { composer } from "./composer.js";
import { forkOrigin } from "./fork.js";

const PAGE = 120;

export function chatPanel(root, app) {
  const [head, origin, blank, report, foot] = [h("div.toolbar"), h("div.forked"), h("div"), h("div"), h("div.composer")];
  const list = h("ol.messages");
  const more = button("Show earlier messages", () => attempt(more, report, showEarlier), { kind: "link" });
  const scroller = h("div.scroll", { role: "log", "aria-live": "off", "aria-label": "Messages", tabindex: 0 }, blank, report, more, list);
  const jump = iconButton("down", "Go to the latest message", () => scroller.scrollTo({ top: scroller.scrollHeight }));
  jump.classList.add("jump");
  show(root, head, origin, h("div.conversation", {}, scroller, jump), foot);
  const [drawHead, drawOrigin, drawBlank] = [head, origin, blank].map(region);
  const sync = rows(list, (item) => itemRow(item, app));
  const drawComposer = composer(foot, app, () => (pinned = true));
  let session, first, firstItem, pinned, top = 0;

  // Only a move up lets go of the end: new text also leaves the end out of view for a moment.
  scroller.addEventListener("scroll", () => {
    const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 24;
    pinned = atEnd || (pinned && scroller.scrollTop >= top);
    [top, jump.hidden] = [scroller.scrollTop, atEnd];
  });
  // A card that is under the pointer must not give its place to the next one.
  const keepEnd = () => {
    if (pinned && !list.querySelector(".question:hover")) scroller.scrollTo({ top: scroller.scrollHeight });
    jump.hidden = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 24;
  };
  const resizes = new ResizeObserver(keepEnd);
  for (const element of [scroller, list]) resizes.observe(element);
  scroller.addEventListener("pointerleave", keepEnd);
  // Nothing tells where a finger is about to land.
  list.addEventListener("answeredelsewhere", () => (pinned &&= matchMedia("(hover: hover)").matches));

  async function showEarlier() {
    const shown = session;
    if (first === 0) await shown.loadEarlier();
    if (shown !== session) return;
    const below = scroller.scrollHeight - scroller.scrollTop;
    const { items } = session.transcript;
    [first, pinned] = [Math.max(0, items.indexOf(firstItem) - PAGE), false];
    render();
    scroller.scrollTop = scroller.scrollHeight - below;
    if (more.hidden) scroller.focus();
  }

  function render() {
    if (session !== app.session) {
      [session, first, pinned] = [app.session, 0, true];
      show(report);
    }
    const items = session.loading ? [] : session.transcript.items;
    if (pinned && !(items.includes(firstItem) && list.querySelector(".question:hover"))) first = Math.max(0, items.length - PAGE);
    firstItem = items[first];
    drawHead([session.exists && session.user, session.id, session.status, app.isOperator], () => heading(session, app));
    const isFork = Boolean(!session.loading && session.forkedFrom);
    drawOrigin([session.title, isFork], () => isFork && forkOrigin(app, session));
    drawBlank([session.loading, session.error, items.length > 0, app.name], () => items.length === 0 && placeholder(session, app));
    more.hidden = !items.length || (first === 0 && session.transcript.firstSeq <= 1);
    sync(items.slice(first));
    drawComposer();
    keepEnd();
  }
  return render;
}

function heading(session, app) {
  if (!session.exists) {
    const oninput = ({ target }) => (session.user = target.value.trim() || target.placeholder);
    const user = h("input", { value: session.user, placeholder: DEFAULT_USER, spellcheck: "false", oninput });
    return [h("strong", {}, "New session"), h("span.spacer"), app.isOperator && h("label.who", {}, "as user", user)];
  }
  if (session.loading) return h("strong.clipped", {}, session.id);
  return [
    h("strong.clipped", { title: "User" }, session.user),
    h("code.clipped", { title: "Session" }, session.id),
    h("span.pill", { "data-status": toneOf(session.status) }, session.status),
    h("span.spacer"),
    app.isOperator && iconButton("export", "Export a recording", () => askToExport(session, app)),
    iconButton("trash", "Delete this session", () => askToDelete(session, app)),
  ];
}

async function askToDelete(session, app) {
  const isDeleted = await dialog({
    title: `Delete ${session.title}?`,
    text: `Its messages, state and history go for good. The memories of ${session.user} stay.`,
    action: "Delete",
    kind: "danger",
    submit: () => app.deleteSession(session),
  });
  if (isDeleted) document.getElementById("message").focus();
}

function askToExport(session, app) {
  dialog({
    title: `Export ${session.title}`,
    text: "A recording replays the session without calling its models or tools. It holds all that they were sent, which may include agents' private notes.",
    action: "Save the recording",
    submit: async () => download(`${session.id}.json`, await app.api.text("GET", session.path("recording"))),
  });
}

function placeholder(session, app) {
  if (session.error) return problem(session.error, () => app.open(session.user, session.id));
  if (session.loading) return h("p.loading", {}, "Loading…");
  return empty("chat", `Talk to ${app.name ?? "the agent"}`, "Send a message, and watch each node of the graph light up as it runs.");
}
