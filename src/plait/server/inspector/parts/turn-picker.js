// The bar that chooses the turn which the graph, the timeline and the state show.

import { attempt, iconButton } from "./controls.js";
import { h, setText } from "./dom.js";
import { localTime } from "./format.js";

/** `{element, render}`. A turn is found by the `seq` of one of its events, so no turn between is read. */
export function turnPicker(app, ...extras) {
  const go = (seq) => attempt(element, report, () => app.goToEvent(seq));
  // A button at its end keeps the focus, which a disabled one would lose.
  const mover = (glyph, label, seq) => iconButton(glyph, label, ({ currentTarget }) => currentTarget.ariaDisabled !== "true" && go(seq()));
  const back = [mover("first", "First turn", () => 1), mover("left", "Earlier turn", () => app.turn.seq - 1)];
  const forward = [mover("right", "Later turn", () => app.turn.lastSeq + 1), mover("last", "Latest turn", () => Infinity)];
  const [title, message, report] = [h("strong"), h("span.clipped", { dir: "auto" }), h("div")];
  const onchange = () => go(slider.valueAsNumber).then(app.changed);
  const slider = h("input", { type: "range", min: 1, "aria-label": "Place in the session", onchange });
  const element = h("div.turns", {}, h("div.toolbar", {}, back, forward, title, message, extras), slider, report);
  let shown;

  const render = () => {
    const { turn } = app;
    element.hidden = !turn;
    if (!turn) return;
    const { turns, firstSeq, seq } = app.session.transcript;
    const isLatest = turn === turns.at(-1);
    for (const one of back) one.ariaDisabled = turn.seq <= 1;
    for (const one of forward) one.ariaDisabled = isLatest;
    // Turns are not numbered in storage, so only a session that is all here can count them.
    const place = turn.seq === 1 ? "First turn" : isLatest ? "Latest turn" : localTime(turn.timestamp);
    setText(title, firstSeq > 1 ? place : `Turn ${turns.findIndex((one) => one.seq === turn.seq) + 1} of ${turns.length}`);
    setText(message, turn.text.slice(0, 200));
    slider.hidden = firstSeq <= 1;
    slider.max = seq;
    if (turn !== shown && !slider.matches(":focus")) slider.value = isLatest ? seq : turn.seq;
    shown = turn;
  };
  return { element, render };
}
