// Small pieces that several panels show.

import { h, newId, region, show } from "./dom.js";
import { icon } from "./icons.js";

export function button(label, onclick, { glyph, kind, ...attributes } = {}) {
  return h(`button.button${kind ? `.${kind}` : ""}`, { type: "button", onclick, ...attributes }, glyph && icon(glyph), label);
}

export function iconButton(glyph, label, onclick) {
  return h("button.button.quiet.square", { type: "button", onclick, "aria-label": label, title: label }, icon(glyph));
}

export function field(label, control, hint) {
  control.id = newId();
  if (hint) control.setAttribute("aria-describedby", `${control.id}-hint`);
  return h("div.field", {}, h("label", { for: control.id }, label), control, hint && h("small", { id: `${control.id}-hint` }, hint));
}

export function empty(glyph, title, text, ...more) {
  return h("div.empty", {}, icon(glyph), h("strong", {}, title), h("p", {}, text), more);
}

export function problem(text, retry) {
  return h("div.problem", { role: "alert" }, icon("failed"), h("p", {}, text), retry && button("Try again", retry));
}

/** A box that calls `search` with its text when the typing pauses. */
export function searchBox(label, search) {
  let timer;
  const oninput = ({ target }) => {
    clearTimeout(timer);
    timer = setTimeout(() => search(target.value.trim()), 200);
  };
  return h("div.search", {}, icon("search"), h("input", { type: "search", placeholder: label, "aria-label": label, oninput }));
}

/** A `Listing` with its error, its empty state and its "Show more". `sync(items)` fills `list`. */
export function listed(listing, list, sync, whenEmpty) {
  const [state, more] = [h("div"), button("Show more", () => listing.more(), { kind: "link" })];
  const drawState = region(state);
  const render = (emptyKey) => {
    const { value, error } = listing;
    // The page's banner tells of a lost server.
    const why = error?.status !== 0 && error?.message;
    const isEmpty = value?.items.length === 0;
    drawState([why, isEmpty, emptyKey], () => (why ? problem(why, () => listing.refresh()) : isEmpty && whenEmpty()));
    sync(value?.items ?? []);
    more.hidden = !value?.hasMore;
  };
  return { element: h("div.scroll", {}, state, list, more), render };
}

const TONES = { completed: "done", paused: "waiting", cancelled: "stopped", blocked: "stopped", stalled: "stopped", forked: "stopped", new: "idle" };

/** The colour in which a session's status is shown, named like the status of a node. */
export const toneOf = (status) => TONES[status] ?? status;

export function statusMark(status) {
  return h("span.mark", { "data-status": status, role: "img", "aria-label": status, title: status }, icon(status));
}

/** The first half of a double click may put another button under the pointer, such as Cancel where Resume was. */
export function ignoreStrayClicks() {
  let first;
  const check = (event) => {
    const pressed = event.target.closest("button");
    if (event.detail < 2) first = pressed;
    if (!pressed || pressed === first) return;
    event.preventDefault();
    event.stopPropagation();
  };
  document.addEventListener("click", check, { capture: true });
}

/** Run `work` for a form or a card, once at a time, and show in `report` why it failed. True if it didn't. */
export async function attempt(owner, report, work) {
  if (owner.ariaBusy === "true") return false;
  owner.ariaBusy = "true";
  show(report);
  try {
    await work();
    return true;
  } catch (error) {
    show(report, problem(error.message));
    return false;
  } finally {
    owner.ariaBusy = null;
  }
}

/** An element that shows what `load()` resolves to, or why it failed. */
export function loaded(load) {
  const element = h("div");
  const read = () => {
    show(element, h("small", {}, "Loading…"));
    load().then((content) => show(element, content), (error) => show(element, problem(error.message, read)));
  };
  read();
  return element;
}

/** A folded section that is loaded when it is first opened. */
export function onDemand(label, load, attributes) {
  const ontoggle = () => element.children.length === 1 && element.append(loaded(load));
  const element = h("details.more", { ontoggle, ...attributes }, h("summary", {}, label));
  return element;
}

/**
 * A modal form that stays open while `submit` throws. Resolves to whether it was submitted.
 * An `alternative` is a second `{action, submit}`.
 */
export function dialog({ title, text, body, action, kind = "primary", submit, alternative, required = false }) {
  const report = h("div");
  const heading = h("h2", { id: newId() }, title);
  const run = async (work) => (await attempt(element.firstChild, report, work)) && element.close("submitted");
  const onsubmit = (event) => (event.preventDefault(), run(submit));
  const element = h(
    "dialog",
    { "aria-labelledby": heading.id, closedby: required && "none" },
    h(
      "form",
      { onsubmit },
      heading,
      text && h("p", {}, text),
      body,
      report,
      h(
        "div.actions",
        {},
        !required && button("Cancel", () => element.close()),
        alternative && button(alternative.action, () => run(alternative.submit)),
        button(action, null, { kind, type: "submit" }),
      ),
    ),
  );
  document.body.append(element);
  element.showModal();
  return new Promise((resolve) =>
    element.addEventListener("close", () => {
      element.remove();
      resolve(element.returnValue === "submitted");
    }),
  );
}
