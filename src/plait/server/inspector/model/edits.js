// What a person changed in a state, as the body of a fork. Values that they left alone are not sent, and so keep their types.

import { isBranch, isObject, same } from "./json.js";

/** `{state, patch}`. A key that `after` lacks keeps its value. With `whole`, each key that changed is replaced. */
export function forkEdits(before, after, { whole }) {
  const changed = Object.entries(after).filter(([key, value]) => !same(value, before[key]));
  const isPatched = ([key, value]) => !whole && alike(before[key], value);
  return {
    state: Object.fromEntries(changed.filter((entry) => !isPatched(entry))),
    patch: changed.filter(isPatched).flatMap(([key, value]) => patches(before[key], value, [key])),
  };
}

const alike = (a, b) => isBranch(a) && isBranch(b) && isObject(a) === isObject(b);

function patches(before, after, path) {
  if (same(before, after)) return [];
  if (!alike(before, after)) return [{ path, value: after }];
  if (Array.isArray(after)) return listPatches(before, after, path);
  const removed = Object.keys(before).filter((key) => !Object.hasOwn(after, key));
  return [
    ...Object.keys(after).flatMap((key) => patches(before[key], after[key], [...path, key])),
    ...removed.map((key) => ({ path: [...path, key], remove: true })),
  ];
}

/** Items that were taken out are removed where they stood, so that those after them are not written again. */
function listPatches(before, after, path) {
  const [kept, removals] = [[...before], []];
  for (let at = 0; kept.length > after.length; ) {
    if (same(kept[at], after[at])) at++;
    else {
      kept.splice(at, 1);
      removals.push({ path: [...path, at], remove: true });
    }
  }
  return [...removals, ...after.flatMap((item, at) => patches(kept[at], item, [...path, at]))];
}
