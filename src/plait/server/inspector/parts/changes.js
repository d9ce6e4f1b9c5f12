// A list of changes to a state.

import { h } from "./dom.js";
import { plural } from "./format.js";
import { tree } from "./tree.js";

const MAX_CHANGES = 200;

/** Each change is a `path`, what was there `before` and `after`, and maybe a `note`. */
export function changeList(changes) {
  const side = (tag, label, value) => value !== undefined && h(tag, { "aria-label": label }, tree(value));
  const item = ({ path, note, before, after }) =>
    h("li", {}, h("code", {}, path), note && h("small", {}, ` ${note}`), side("del", "before", before), side("ins", "after", after));
  const left = changes.length - MAX_CHANGES;
  return h("ul.changes", {}, changes.slice(0, MAX_CHANGES).map(item), left > 0 && h("li.next", {}, `And ${plural(left, "more change")}.`));
}
