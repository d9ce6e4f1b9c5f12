// What each step of the chosen turn changed. A whole state is read only when it is asked for.

import { changes } from "../model/json.js";
import { Listing, sleep } from "../model/resource.js";
import { changeList } from "../parts/changes.js";
import { attempt, button, empty, loaded, onDemand, problem } from "../parts/controls.js";
import { h, region, roving, rows, show } from "../parts/dom.js";
import { plural } from "../parts/format.js";
import { tree } from "../parts/tree.js";
import { turnPicker } from "../parts/turn-picker.js";
import { askToFork } from "./fork.js";

const PAGE = 20;
// How many of its last items a list or dict comes with.
const ITEMS = 20;

export function statePanel(root, app) {
  const picker = turnPicker(app);
  const [list, blank, report, sheet] = [h("ol", { "aria-label": "Steps" }), h("div"), h("div"), h("div.sheet")];
  const older = button("Show older steps", () => history.more(), { kind: "link" });
  const modes = ["Changes", "State"].map((name) => h("button", { type: "button", onclick: () => ((mode = name), app.changed()) }, name));
  const forkButton = button("Fork from here", () => attempt(bar, report, () => askToFork(app, session, current().number)), { glyph: "fork" });
  const bar = h("div.toolbar", {}, h("div.switch", { role: "group", "aria-label": "Show" }, modes), h("span.spacer"), forkButton);
  const panes = h("div.panes", {}, h("div.scroll", {}, list, older), h("div", {}, bar, h("div.scroll", { tabindex: 0, role: "group", "aria-label": "The step" }, report, sheet)));
  show(root, picker.element, blank, panes);
  const settle = roving(list, ".choice", (choice) => choice.click());
  const keyOf = (step) => JSON.stringify([session.user, session.id, step?.number, step?.timestamp]);
  const sync = rows(list, stepRow, keyOf);
  const [drawBlank, drawSheet] = [region(blank), region(sheet)];
  let session, turn, history, readAt, reading, picked, mode = "Changes";

  const steps = () => history.value?.items ?? [];
  const current = () => steps().find((step) => step.number === picked) ?? steps()[0];

  /** Reads are spaced out while a run is busy. */
  async function read() {
    const mine = (reading = history);
    await mine.refresh();
    if (session.status === "running") await sleep(400);
    if (reading === mine) reading = null;
    app.changed();
  }

  function stepRow({ number, ran, changed }) {
    const name = ran.length ? ran.join(", ") : `“${turn.text.slice(0, 100)}”`;
    const onclick = () => ((picked = number), app.changed());
    const choice = h(
      "button.choice.step",
      { type: "button", onclick },
      h("span.figure", {}, String(number)),
      h(ran.length ? "span.clipped" : "span.clipped.thought", {}, name),
      ran.length > 0 && h("small.clipped", {}, changed.join(", ")),
    );
    return { element: h("li", {}, choice), update: () => (choice.ariaCurrent = number === current().number) };
  }

  function content(step) {
    const get = getter(app.api, session);
    const next = h("p.next", {}, step.next.length ? `Next: ${step.next.join(", ")}` : "The turn ends here.");
    const earlier = steps().filter(({ number }) => number < step.number);
    return [mode === "State" ? loaded(() => wholeState(get, step.number)) : difference(get, step, earlier, step.number === session.forkedFrom?.step), next];
  }

  return () => {
    picker.render();
    if (session !== app.session || turn !== app.turn) {
      [session, turn, picked, readAt] = [app.session, app.turn, null, null];
      history = new Listing(stepsOfTurn(getter(app.api, session), turn), app.changed, PAGE);
      show(report);
    }
    const now = `${turn?.lastSeq} ${turn?.status} ${history.error ? app.beat : ""}`;
    if (turn && now !== readAt && reading !== history) {
      readAt = now;
      read();
    }
    const [step, error] = [current(), history.error?.message];
    const isEmpty = !step && (turn ? history.value !== null : !session.loading);
    drawBlank([error, isEmpty, turn?.status], () => (error ? problem(error) : isEmpty && nothing(turn)));
    [panes.hidden, older.hidden, forkButton.hidden] = [!step, !history.value?.hasMore, !app.isOperator];
    sync(steps());
    settle();
    for (const one of modes) one.ariaPressed = one.textContent === mode;
    drawSheet([keyOf(step), mode], () => step && content(step));
  };
}

const getter = (api, session) => (path, query) => api.call("GET", session.path("steps", ...path), { query: { items: ITEMS, ...query } });

/** The route goes on into earlier turns, whose steps end before this turn's message. */
const stepsOfTurn = (get, turn) => async ({ cursor }) => {
  const page = await get([], { turn: turn.seq, cursor, limit: PAGE });
  const items = page.items.filter((step) => step.event_count >= turn.seq);
  return { items, next_cursor: items.at(-1)?.ran.length && items.length === page.items.length ? page.next_cursor : null };
};

function nothing(turn) {
  if (!turn || turn.status === "running") return empty("state", "No state yet", "What each step changes shows here.");
  return empty("state", "This turn has no steps", "It was blocked or stopped before its first, it was pruned, or it came before this fork.");
}

/** A step tells only the new values. The old ones are in the `earlier` steps, or are read when asked for. */
function difference(get, step, earlier, beginsFork) {
  const entries = Object.entries(step.changes);
  if (!entries.length) return h("p.unchanged", {}, beginsFork ? "The fork begins here, with no edit." : "This step changed nothing.");
  const lastChange = (key) => earlier.find((one) => Object.hasOwn(one.changes, key))?.changes[key];
  const isWhole = (change) => change?.kind === "set" && !change.omitted;
  const found = entries.flatMap(([key, change]) => {
    const { kind, value = null, length, omitted } = change;
    const old = isWhole(lastChange(key)) ? (lastChange(key).value ?? null) : undefined;
    if (kind === "remove") return { path: key, note: "was removed", before: old };
    if (isWhole(change)) return changes({ [key]: old }, { [key]: value });
    const count = Object.keys(value).length;
    const what = kind === "append" ? `${plural(count + omitted, "item")} added, of ${length}` : plural(length, "item");
    return { path: key, note: omitted ? `${what}; the last ${count} are shown` : what, after: value };
  });
  const isKnown = (key) => isWhole(lastChange(key)) || (!lastChange(key) && (earlier.at(-1) ?? step).number === 1);
  const unknown = entries.filter(([key, { kind }]) => kind !== "append" && !isKnown(key)).map(([key]) => key);
  return [changeList(found), unknown.length > 0 && !beginsFork && onDemand("The values before this step", () => wholeState(get, step.number - 1, unknown))];
}

/** The state after a step, or only its `keys`. The earlier items of a long list or dict are read when asked for. */
async function wholeState(get, number, keys) {
  const { state, lengths } = await get([number]);
  const entries = Object.entries(state).filter(([key]) => keys?.includes(key) ?? true);
  const itemsFrom = (key, start) =>
    onDemand(start ? `From item ${start}` : `All ${plural(lengths[key], "item")} of ${key}; the last ${ITEMS} are above`, async () => {
      const { value } = await get([number, "items"], { key, start, items: null });
      const end = start + Object.keys(value).length;
      return [tree(numbered(value, start)), end < lengths[key] && itemsFrom(key, end)];
    });
  const isCut = ([key]) => Object.hasOwn(lengths, key);
  const shown = entries.map(([key, value]) => [key, isCut([key]) ? numbered(value, lengths[key] - ITEMS) : value]);
  return [tree(Object.fromEntries(shown)), entries.filter(isCut).map(([key]) => itemsFrom(key, 0))];
}

/** A part of a list, under the positions that its items have in the whole. */
const numbered = (items, start) => (Array.isArray(items) ? Object.fromEntries(items.map((item, at) => [start + at, item])) : items);
