// The open session: what was said, what is being said, and what it waits for.

import { DEFAULT_USER } from "../model/app.js";
import { asText, isBranch, parseOrText } from "../model/json.js";
import { button, dialog, empty, iconButton, problem, statusMark, toneOf } from "../parts/controls.js";
import { h, region, rows, show } from "../parts/dom.js";
import { clip, cost, localTime } from "../parts/format.js";
import { icon } from "../parts/icons.js";
import { facts, questionCard, readPayload } from "../parts/question.js";
import { longText, preview, tree } from "../parts/tree.js";
import { composer } from "./composer.js";

const PAGE = 120;

export function chatPanel(root, app) {
  const [head, blank, foot] = [h("div.toolbar"), h("div"), h("div.composer")];
  const list = h("ol.messages");
  const more = button("Show earlier messages", showEarlier, { kind: "link" });
  const scroller = h("div.scroll", { role: "log", "aria-live": "off", "aria-label": "Messages", tabindex: 0 }, blank, more, list);
  const jump = iconButton("down", "Go to the latest message", () => scroller.scrollTo({ top: scroller.scrollHeight }));
  jump.classList.add("jump");
  show(root, head, h("div.conversation", {}, scroller, jump), foot);
  const [drawHead, drawBlank] = [region(head), region(blank)];
  const sync = rows(list, (item) => itemRow(item, app));
  const drawComposer = composer(foot, app, () => (pinned = true));
  let session, first, pinned, top = 0;

  // Only a move up lets go of the end: new text also leaves the end out of view for a moment.
  scroller.addEventListener("scroll", () => {
    const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 24;
    pinned = atEnd || (pinned && scroller.scrollTop >= top);
    [top, jump.hidden] = [scroller.scrollTop, pinned];
  });
  const keepEnd = () => pinned && scroller.scrollTo({ top: scroller.scrollHeight });
  new ResizeObserver(keepEnd).observe(scroller);

  function showEarlier() {
    const below = scroller.scrollHeight - scroller.scrollTop;
    [first, pinned] = [Math.max(0, first - PAGE), false];
    render();
    scroller.scrollTop = scroller.scrollHeight - below;
  }

  function render() {
    if (session !== app.session) [session, pinned] = [app.session, true];
    const items = session.loading ? [] : session.transcript.items;
    if (pinned) first = Math.max(0, items.length - PAGE);
    drawHead([session.exists && session.user, session.id, session.status, app.isOperator], () => heading(session, app));
    drawBlank([session.loading, session.error, items.length > 0, app.name], () => items.length === 0 && placeholder(session, app));
    [more.hidden, jump.hidden] = [first === 0, pinned];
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
  const remove = () =>
    dialog({
      title: "Delete this session?",
      text: `Its messages, state and history go for good. The memories of ${session.user} stay.`,
      action: "Delete",
      kind: "danger",
      submit: () => app.deleteSession(),
    });
  return [
    h("strong.clipped", { title: "User" }, session.user),
    h("code.clipped", { title: "Session" }, session.id),
    h("span.pill", { "data-status": toneOf(session.status) }, session.status),
    h("span.spacer"),
    iconButton("trash", "Delete this session", remove),
  ];
}

function placeholder(session, app) {
  if (session.error) return problem(session.error, () => app.open(session.user, session.id));
  if (session.loading) return h("p.loading", {}, "Loading…");
  return empty("chat", `Talk to ${app.name ?? "the agent"}`, "Send a message, and watch each node of the graph light up as it runs.");
}

function itemRow(item, app) {
  const element = h("li.item", { "data-kind": item.kind });
  if (item.kind === "text") return { element, update: reply(element, item) };
  const draw = region(element);
  return { element, update: () => draw([item.version, item.span?.status], () => VIEWS[item.kind](item, app)) };
}

/** A reply keeps its frame while it streams, so that an opened thought stays open. */
function reply(element, item) {
  const [flag, thought, body] = [h("span"), h("div"), h("div")];
  const thinking = h("details.more", {}, h("summary", {}, "Thinking"), thought);
  const within = item.branch?.split(".").filter((name) => name !== item.author).join(" › ");
  const author = h("span.author", {}, item.author);
  author.style.setProperty("--hue", hueOf(item.author));
  show(element, h("header", {}, author, within && h("small.clipped", {}, `in ${within}`), flag), thinking, body);
  const [drawFlag, drawThought, drawBody] = [flag, thought, body].map(region);
  return () => {
    element.classList.toggle("streaming", Boolean(item.streaming));
    thinking.hidden = !item.thought;
    drawFlag(Boolean(item.interrupted), () => item.interrupted && h("span.pill", { "data-status": "waiting" }, "cut short"));
    drawThought(item.thought.length, () => h("div.text.thought", { dir: "auto" }, item.thought));
    drawBody(item.version, () => {
      if (item.mixed) return h("div.text.thought", {}, "Writing several replies at once");
      const value = !item.streaming && /^\s*[[{]/.test(item.text) && parseOrText(item.text);
      return [isBranch(value) ? tree(value, 2) : h("div.text", { dir: "auto" }, item.text), files(item)];
    });
  };
}

function hueOf(name) {
  let sum = 0;
  for (const character of name) sum = (sum * 31 + character.codePointAt(0)) % 9973;
  return 150 + ((sum * 47) % 190);
}

const files = (item) => item.files.map((file) => h("span.chip", {}, icon("file"), file.file_uri ?? file.mime_type));

const VIEWS = {
  user: (item) => [h("span.unseen", {}, "User: "), h("div.bubble", {}, longText(item.text), files(item), item.steers && h("small", {}, "Joined the running turn"))],
  wait: ({ until }) => h("p.notice", {}, until ? `Waiting, until ${localTime(until)} at the latest` : "Waiting for a signal"),
  notice: ({ text }) => h("p.notice", {}, text),
  data: ({ author, value }) => h("details.more", {}, h("summary", {}, `Data from ${author}`), tree(value)),
  error: ({ code, text }) => h("div.problem", {}, icon("failed"), h("div", {}, h("strong", {}, `The run failed: ${code}`), longText(text ?? ""))),
  tool: ({ span, turn }, app) =>
    h(
      "button.call",
      { type: "button", "data-status": span.status, onclick: () => app.showSpan(span, turn) },
      icon("tool"),
      h("code", {}, span.name),
      h("span.clipped", {}, clip(span.facts.error ?? preview(parseOrText(span.facts.input_args ?? "{}")), 200)),
      statusMark(span.status),
    ),
  summary: ({ turn, answered }, app) =>
    button(`${answered ? "Done" : "Done, with no answer"} · ${cost(turn.trace)}`, () => app.showSpan(null, turn), {
      glyph: "done",
      kind: "summary",
      title: "Show this turn in the timeline",
    }),
  question({ interrupt, answer, by, withdrawn }, app) {
    const { session } = app;
    const send = (given, who) => app.answer(session.user, session.id, interrupt, given, who);
    if (!answer && !withdrawn) return questionCard(interrupt, send, { isOperator: app.isOperator });
    const { title, args, rest } = readPayload(interrupt);
    const verdict = withdrawn ? "withdrawn" : answer.status === undefined ? "answered" : asText(answer.status);
    return h(
      "details.settled",
      {},
      h("summary", {}, h("span.clipped", {}, title), h("span.pill", {}, clip(verdict, 40))),
      facts({ ...args, ...rest }),
      answer && facts({ answer, ...(by && { "answered by": by }) }),
    );
  },
};
