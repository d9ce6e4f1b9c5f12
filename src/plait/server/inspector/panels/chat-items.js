// One row of the chat for each item of a transcript.

import { asText, isBranch, parseOrText } from "../model/json.js";
import { button, statusMark } from "../parts/controls.js";
import { h, region, show } from "../parts/dom.js";
import { fileView } from "../parts/files.js";
import { clip, cost, localTime } from "../parts/format.js";
import { icon } from "../parts/icons.js";
import { markdown } from "../parts/markdown.js";
import { facts, questionCard, readPayload, settleCard } from "../parts/question.js";
import { longText, preview, tree } from "../parts/tree.js";

export function itemRow(item, app) {
  const element = h("li.item", { "data-kind": item.kind });
  if (item.kind === "text") return { element, update: reply(element, item) };
  if (item.kind === "question") return { element, update: question(element, item, app) };
  const { span } = item;
  const draw = region(element);
  return { element, update: () => draw([item.version, span?.status, span?.agent, span?.files?.length], () => VIEWS[item.kind](item, app)) };
}

/** A reply keeps its frame while it streams, so that an opened thought stays open. */
function reply(element, item) {
  const [flag, thought, body] = [h("span"), h("div"), h("div")];
  const thinking = h("details.more", {}, h("summary", {}, "Thinking"), thought);
  const within = item.branch?.split(".").filter((name) => name !== item.author).join(" › ");
  const author = h("span.author", {}, item.author);
  author.style.setProperty("--hue", hueOf(item.author));
  element.classList.toggle("called", item.isCalled);
  const place = [item.isCalled && "called as a tool", within && `in ${within}`].filter(Boolean).join(" ");
  show(element, h("header", {}, author, place && h("small.clipped", {}, place), flag), thinking, body);
  const [drawFlag, drawThought, drawBody] = [flag, thought, body].map(region);
  return () => {
    element.classList.toggle("streaming", Boolean(item.streaming));
    thinking.hidden = !item.thought;
    drawFlag(Boolean(item.interrupted), () => item.interrupted && h("span.pill", { "data-status": "waiting" }, "cut short"));
    drawThought(item.thought.length, () => h("div.text.thought", { dir: "auto" }, item.thought));
    drawBody(item.version, () => {
      if (item.mixed) return h("div.text.thought", {}, "Writing several replies at once");
      const value = !item.streaming && /^\s*[[{]/.test(item.text) && parseOrText(item.text);
      return [isBranch(value) ? tree(value, 2) : markdown(item.text), item.files.map(fileView)];
    });
  };
}

function hueOf(name) {
  let sum = 0;
  for (const character of name) sum = (sum * 31 + character.codePointAt(0)) % 9973;
  return 150 + ((sum * 47) % 190);
}

/**
 * A card that was seen open keeps its height when it is settled, so that no other slides under the pointer.
 * It folds only when no other card is open, and the person answered it here or it was withdrawn away from the pointer.
 */
function question(element, item, app) {
  const { session } = app;
  const { interrupt } = item;
  const send = (given, who) => app.answer(session.user, session.id, interrupt, given, who);
  let card, shown;
  return () => {
    const own = session.answers.get(interrupt.id);
    const answer = item.answer ?? (own?.isHeld && !item.withdrawn ? own.answer : undefined);
    const isClosed = item.answer || item.withdrawn;
    const folds = isClosed && (!card || (!session.transcript.questions.size && (own || (item.withdrawn && !element.matches(":hover")))));
    const state = shown === "folded" || folds ? "folded" : item.withdrawn ? "withdrawn" : item.isDefault ? "expired" : item.answer ? "answered" : answer ? "sent" : "open";
    if (state === shown) return;
    if (shown === "open" && !own && item.answer) element.dispatchEvent(new Event("answeredelsewhere", { bubbles: true }));
    shown = state;
    if (state === "folded") return show(element, folded(item));
    if (state === "open" || !card) show(element, (card = questionCard(interrupt, send, { isOperator: app.isOperator })));
    if (state !== "open") settleCard(card, interrupt, { status: state, answer, answered_by: item.by });
  };
}

function folded({ interrupt, answer, by, withdrawn }) {
  const { title, args, rest } = readPayload(interrupt);
  const verdict = withdrawn ? "withdrawn" : answer.status === undefined ? "answered" : asText(answer.status);
  return h(
    "details.settled",
    {},
    h("summary", {}, h("span.clipped", {}, title), h("span.pill", {}, clip(by ? `${verdict} by ${by}` : verdict, 60))),
    facts({ ...args, ...rest }),
    answer && facts({ answer, ...(by && { "answered by": by }) }),
  );
}

function call({ span, turn }, app, glyph, name, text) {
  const attributes = { type: "button", "data-status": span.status, onclick: () => app.showSpan(span, turn) };
  const verdict = span.status === "rejected" && h("span.pill", { "aria-hidden": "true" }, "rejected");
  return h("button.call", attributes, icon(glyph), name, h("span.clipped", {}, clip(text, 200)), verdict, statusMark(span.status));
}

const VIEWS = {
  user: ({ text, files, steers }) => [
    h("span.unseen", {}, "User: "),
    h("div.bubble", {}, longText(text), files.map(fileView), steers && h("small", {}, "Joined the running turn")),
  ],
  wait: ({ until }) => h("p.notice", {}, until ? `Waiting, until ${localTime(until)} at the latest` : "Waiting for a signal"),
  notice: ({ text }) => h("p.notice", {}, text),
  data: ({ author, value }) => h("details.more", {}, h("summary", {}, `Data from ${author}`), tree(value)),
  error: ({ code, text }) => h("div.problem", {}, icon("failed"), h("div", {}, h("strong", {}, `The run failed: ${code}`), longText(text ?? ""))),
  tool(item, app) {
    const { name, agent, status, facts, files } = item.span;
    const text = status === "failed" ? facts.error : preview(parseOrText(facts.input_args ?? "{}"));
    return [call(item, app, agent ? "agent" : "tool", h("code", {}, name), text), files?.map(fileView)];
  },
  summary: (item, app) => call(item, app, "knowledge", "Summary", `of earlier messages, for ${item.span.author}`),
  end: ({ turn, answered }, app) =>
    button(`${answered ? "Done" : "Done, with no answer"} · ${cost(turn.trace)}`, () => app.showSpan(null, turn), {
      glyph: "done",
      kind: "summary",
      title: "Show this turn in the timeline",
    }),
};
