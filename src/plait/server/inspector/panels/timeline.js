// One turn's nodes, model calls and tool calls against time. A row opens to show what went in and came out.

import { button, empty, problem, statusMark } from "../parts/controls.js";
import { h, region, roving, rows, setText, show } from "../parts/dom.js";
import { cost, duration } from "../parts/format.js";
import { icon } from "../parts/icons.js";
import { turnPicker } from "../parts/turn-picker.js";
import { spanDetails } from "./span-details.js";

const PAGE = 150;

export function timelinePanel(root, app) {
  const total = h("span.figure");
  const picker = turnPicker(app, total);
  const list = h("ol.spans", { "aria-label": "What ran" });
  const more = button("Show earlier rows", () => ((limit += PAGE), app.changed()), { kind: "link" });
  const blank = empty("timeline", "Nothing has run yet", "Each node, model call and tool call shows here, with its time and tokens.");
  show(root, picker.element, h("div.scroll", {}, blank, more, list));
  const settle = roving(list, ".span-head");
  const sync = rows(list, (span) => spanRow(span, app));
  let limit = PAGE, shownTurn, revealed, nextTick;

  return () => {
    const { turn } = app;
    if (turn !== shownTurn) [limit, shownTurn] = [PAGE, turn];
    const spans = flatten(turn?.trace.roots ?? []);
    if (app.selected !== revealed && spans.includes(app.selected)) limit = Math.max(limit, spans.length - spans.indexOf(app.selected));
    picker.render();
    [blank.hidden, more.hidden] = [spans.length > 0, spans.length <= limit];
    sync(spans.slice(-limit));
    settle();
    if (app.selected !== revealed) list.querySelector('[aria-expanded="true"]')?.parentElement.scrollIntoView({ block: "nearest" });
    revealed = app.selected;
    if (!turn) return;
    setText(total, cost(turn.trace));
    list.style.setProperty("--elapsed", turn.trace.clock || 1);
    // A slow node sends no events, and its bar must grow all the same.
    clearTimeout(nextTick);
    if (turn.status === "running" && !app.about.error) nextTick = setTimeout(app.changed, 250);
  };
}

const flatten = (spans) => spans.flatMap((span) => [span, ...flatten(span.children)]);
const depthOf = (span) => (span.parent ? depthOf(span.parent) + 1 : 0);

function spanRow(span, app) {
  const [mark, tokens, time, track, label] = [h("span"), h("span.figure"), h("span.figure"), h("span.track"), h("span.label")];
  const onclick = () => app.showSpan(app.selected === span ? null : span);
  const head = h("button.span-head", { type: "button", onclick }, label, track, tokens, time, mark);
  const body = h("div.span-body");
  const element = h("li.span", { "data-kind": span.kind }, head, body);
  element.style.setProperty("--depth", depthOf(span));
  const [drawLabel, drawMark, drawBody] = [label, mark, body].map(region);
  let drawn;
  const update = () => {
    const open = app.selected === span;
    const key = JSON.stringify([span.status, span.periods, span.tokens, span.agent, span.files?.length, open]);
    if (key === drawn) return;
    drawn = key;
    element.dataset.status = span.status;
    head.ariaExpanded = open;
    const glyph = { node: span.facts.node_type, model: "llm", tool: span.agent ? "agent" : "tool" }[span.kind];
    drawLabel(glyph, () => [icon(glyph), h("span.clipped", { title: span.name }, span.name.split("/").at(-1)), remark(span)]);
    show(track, span.periods.map(bar));
    setText(tokens, span.tokens ? `${span.tokens.toLocaleString("en")} tok` : "");
    setText(time, span.seconds == null || span.status === "rejected" ? span.status : duration(span.seconds));
    drawMark(span.status, () => statusMark(span.status));
    const error = () => span.facts.error && (span.status === "rejected" ? h("small", {}, span.facts.error) : problem(span.facts.error));
    drawBody([open, span.status, span.files?.length], () => [error(), open && spanDetails(span, app)]);
  };
  return { element, update };
}

function bar({ start, end }) {
  const element = h("span.bar");
  element.style.setProperty("--start", start);
  element.style.setProperty("--end", end ?? "var(--elapsed)");
  return element;
}

function remark({ kind, path, facts, again, agent, isSummary, author, parent }) {
  const send = kind === "node" && /\|(\d+)$/.exec(path);
  const notes = [
    send && `#${send[1]}`,
    isSummary && "summary",
    agent && "agent",
    facts.attempt > 1 ? `attempt ${facts.attempt}` : again && "again",
    kind !== "node" && author !== parent?.name && author,
  ].filter(Boolean);
  return notes.length > 0 && h("small.clipped", {}, notes.join(" · "));
}
