// A form for a JSON object, from its JSON Schema. What the schema doesn't spell out is edited as JSON.

import { asText, isObject, same } from "../model/json.js";
import { emptyValue, hasFields, problemsIn, resolved } from "../model/schema.js";
import { button, field, iconButton } from "./controls.js";
import { h, newId } from "./dom.js";
import { clip } from "./format.js";
import { inputFor, jsonInput } from "./inputs.js";

// Past these, a value is edited as JSON.
const MAX_DEPTH = 4;
const MAX_ITEMS = 50;
const CONTROLS = "input, select, textarea";

/**
 * `{element, read, blame}`. `read()` gives the object, or marks the fields that are wrong and throws.
 * `read(standIns)` leaves a wrong field out, or if it is required, gives it an empty value and adds `[name, value]` to that list.
 * `blame(text)` shows a server's error at the fields that it names, and gives the first of them.
 */
export function objectForm(schema, initial = {}, label = "Answer") {
  const described = isObject(schema) && resolved(schema, schema);
  if (!hasFields(described)) return jsonEditor(label, initial);
  const top = objectEditor(described, initial, { root: schema, parents: [described.$ref] });
  const element = h("div.fields", {}, top.content);

  function read(standIns) {
    clearComplaints(element);
    const wrong = [];
    const mark = (one, error) => {
      complain(one.element, error.message);
      wrong.push(one);
    };
    const replace = ({ name, property, required }) => {
      if (!required) return undefined;
      standIns.push([name, emptyValue(property)]);
      return emptyValue(property);
    };
    const value = top.read(standIns ? replace : mark);
    if (!wrong.length) return value;
    reveal(wrong[0].element);
    throw new Error(`Nothing was sent. Check ${wrong.map(({ name }) => name).join(", ")}.`);
  }

  function blame(text) {
    const blamed = problemsIn(text).flatMap(({ path, message }) => {
      // The answer to a tool's approval has the arguments under "args".
      const found = deepest(top, path.split(".")) ?? deepest(top, path.replace(/^args\./, "").split("."));
      if (found) complain(found.element, message);
      return found?.element ?? [];
    });
    return blamed[0];
  }
  return { element, read, blame };
}

export function jsonEditor(label, initial, hint) {
  const input = jsonInput(initial);
  const read = () => {
    const value = input.read();
    if (!isObject(value)) throw new Error(`${label} must be a JSON object, such as {"key": "value"}.`);
    return value;
  };
  return { element: field(`${label} (JSON)`, input.control, hint), read, blame: () => undefined };
}

/** Show under a field what is wrong with it, until it is edited. */
export function complain(element, message) {
  const note = h("small.complaint", { id: newId() }, message);
  const control = element.querySelector(`:scope > :is(${CONTROLS})`) ?? element;
  element.append(note);
  control.ariaInvalid = "true";
  control.setAttribute("aria-errormessage", note.id);
  element.addEventListener("input", () => clearComplaints(element), { once: true });
}

export function clearComplaints(element) {
  for (const note of element.querySelectorAll(".complaint")) {
    for (const control of [note.parentElement, ...note.parentElement.children]) control.ariaInvalid = null;
    note.remove();
  }
}

/** Put the keyboard in a field, which may be folded away. */
export function reveal(element) {
  element.closest("details")?.setAttribute("open", "");
  element.querySelector(`${CONTROLS}, button`)?.focus();
}

function deepest(editor, [name, ...rest]) {
  const child = editor.child?.(name);
  return child && (deepest(child, rest) ?? child);
}

const controlsOf = (element) => [...element.querySelectorAll(CONTROLS)];
const typedIn = (element) => controlsOf(element).map((one) => (one.type === "checkbox" ? one.checked : [one.value, one.validity.badInput]));

/** One property or item: its label, its editor and its means to say null. If it is wrong, `read(onWrong)` gives what `onWrong` does. */
function member(name, declared, given, required, { root, parents }) {
  const property = resolved(declared, root);
  const value = given === undefined ? property.default : given;
  const label = required ? name : `${name} (optional)`;
  const hint = [property.description, "default" in property && `Default: ${clip(JSON.stringify(property.default), 80)}`].filter(Boolean).join(" · ");
  const isDeep = parents.length > MAX_DEPTH || (property.$ref && parents.includes(property.$ref));
  const group = !isDeep && groupEditor(property, value ?? undefined, { root, parents: [...parents, property.$ref] });
  const editor = group || inputFor(property, value ?? undefined);
  const element = group ? h("fieldset.group", {}, h("legend", {}, label), hint && h("small", {}, hint), group.content) : field(label, editor.control, hint);
  if (!group) editor.control.ariaRequired = required;
  const isNull = property.nullable && nullBox(name, element, editor, value === null);
  const untouched = typedIn(element);

  function typed(onWrong) {
    if (same(typedIn(element), untouched) && (given !== undefined || !required)) return given;
    if (isNull?.checked) return null;
    const now = editor.read(onWrong);
    if (required && (now === undefined || (now === "" && given === undefined))) throw new Error("This is required.");
    return now;
  }

  function read(onWrong) {
    try {
      return typed(onWrong);
    } catch (error) {
      return onWrong({ name, element, property, required }, error);
    }
  }
  return { name, element, read, child: editor.child };
}

/** A box that says that a value is null. Emptying the value ticks it, and typing clears it. */
function nullBox(name, element, { control, content }, checked) {
  const box = h("input", { type: "checkbox", checked, "aria-label": `Send null for ${name}` });
  const label = h("label.null", {}, box, "null");
  const mirror = () => (control ?? content).classList.toggle("nulled", box.checked);
  box.addEventListener("change", mirror);
  control?.addEventListener("input", () => {
    box.checked = control.value === "" && !control.validity.badInput;
    mirror();
  });
  (control ?? content).before(label);
  mirror();
  return box;
}

/** `{content, read, child}` for a value that has several controls, or nothing if it has one. */
function groupEditor(property, value, place) {
  if (hasFields(property) && (value === undefined || isObject(value))) return objectEditor(property, value ?? {}, place);
  if (property.type !== "array" || property.prefixItems || !isObject(property.items)) return undefined;
  const items = value ?? [];
  if (!Array.isArray(items) || items.length > MAX_ITEMS) return undefined;
  const { choices, type } = resolved(property.items, place.root);
  const areChoices = choices && choices.filter((choice) => items.some((item) => same(item, choice))).length === items.length;
  if (areChoices) return choicesEditor(choices, items);
  return type || choices ? listEditor(property.items, items, place) : undefined;
}

function objectEditor({ properties, required }, value, place) {
  const members = Object.entries(properties).map(([name, declared]) =>
    member(name, declared, Object.hasOwn(value, name) ? value[name] : undefined, required?.includes(name) ?? false, place),
  );
  return {
    content: h("div.fields", {}, members.map(({ element }) => element)),
    read: (onWrong) => ({ ...value, ...Object.fromEntries(members.map(({ name, read }) => [name, read(onWrong)])) }),
    child: (name) => members.find((one) => one.name === name),
  };
}

function choicesEditor(choices, items) {
  const indexes = items.map((item) => choices.findIndex((choice) => same(choice, item)));
  const boxes = choices.map((_, index) => h("input", { type: "checkbox", checked: indexes.includes(index) }));
  return {
    content: h("div.choices", {}, boxes.map((box, index) => h("label", {}, box, asText(choices[index])))),
    // What was chosen before keeps its order.
    read: () => [...new Set([...indexes, ...boxes.keys()])].filter((index) => boxes[index].checked).map((index) => choices[index]),
  };
}

function listEditor(declared, items, place) {
  const [members, list] = [new Set(), h("div.fields")];
  let made = 0;
  const add = (item) => {
    const one = member(`item ${++made}`, declared, item, true, place);
    const remove = () => {
      members.delete(one);
      row.remove();
      more.focus();
    };
    const row = h("div.list-item", {}, one.element, iconButton("minus", `Remove ${one.name}`, remove));
    members.add(one);
    list.append(row);
    return one.element;
  };
  const more = button("Add an item", () => reveal(add(undefined)), { glyph: "plus", kind: "link" });
  for (const item of items) add(item);
  return {
    content: h("div", {}, list, more),
    read: (onWrong) => [...members].map((one) => one.read(onWrong)),
    child: (index) => [...members][index],
  };
}
