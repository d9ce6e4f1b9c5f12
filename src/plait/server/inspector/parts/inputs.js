// The control for one value of a form. Each gives `{control, read}`: `read()` is undefined if it is empty, and throws if it is wrong.

import { asText, parse, pretty, same } from "../model/json.js";
import { h } from "./dom.js";

const MOMENT = /^(\d{4}-\d\d-\d\d)([T ]([01]\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d+)?)?(Z|[+-]\d\d:?\d\d)?)?$/i;
const EXAMPLE_MOMENT = "2030-01-31T09:00:00Z";

// `Date` takes 30 February for a day in March.
const isDay = (text) => /^\d{4}-\d\d-\d\d$/.test(text) && Boolean(new Date(text).toJSON()?.startsWith(text));

/** The input that fits a property. A value that it couldn't show is edited as JSON. */
export function inputFor(property, value) {
  const { choices, type, format } = property;
  const shows = (fits) => value === undefined || fits;
  if (choices) return shows(choices.some((choice) => same(choice, value))) ? select(choices, value) : jsonInput(value);
  if (type === "boolean" && shows(typeof value === "boolean")) return checkbox(value);
  if (type === "string" && shows(typeof value === "string")) {
    if (format === "date" && shows(isDay(value))) return dateInput(value);
    return format === "date-time" ? momentInput(value) : textInput(value);
  }
  const isNumber = typeof value === "number" || JSON.isRawJSON?.(value);
  return (type === "integer" || type === "number") && shows(isNumber) ? numberInput(property, value) : jsonInput(value);
}

function select(choices, value) {
  const options = choices.map((choice, index) => h("option", { value: index, selected: same(choice, value) }, asText(choice)));
  const control = h("select", {}, value === undefined && h("option", { value: "" }), options);
  return { control, read: () => choices[control.value] };
}

function checkbox(value) {
  const control = h("input", { type: "checkbox", checked: value });
  return { control, read: () => control.checked };
}

function textInput(text = "") {
  const control = text.length > 60 || text.includes("\n") ? h("textarea", { rows: 3, dir: "auto" }, text) : h("input", { value: text, dir: "auto" });
  return { control, read: () => control.value };
}

function dateInput(value) {
  const control = h("input", { type: "date", max: "9999-12-31", value });
  const read = () => {
    if (!control.validity.valid) throw new Error("This date is incomplete, or doesn't exist.");
    return control.value || undefined;
  };
  return { control, read };
}

/** Text, since the browser's own control has no time zone. */
function momentInput(value) {
  const control = h("input", { value, placeholder: EXAMPLE_MOMENT, spellcheck: "false" });
  const read = () => {
    const text = control.value.trim();
    if (text && !isDay(MOMENT.exec(text)?.[1])) throw new Error(`Write a date and time that exist, like ${EXAMPLE_MOMENT}.`);
    return text || undefined;
  };
  return { control, read };
}

function numberInput({ type, minimum, maximum }, value) {
  const step = type === "integer" ? 1 : "any";
  const control = h("input", { type: "number", step, min: minimum, max: maximum, value: value === undefined ? "" : asText(value) });
  const read = () => {
    if (!control.validity.valid) throw new Error(control.validationMessage);
    if (control.value === "") return undefined;
    return /^-?[1-9]\d*$/.test(control.value) ? parse(control.value) : control.valueAsNumber;
  };
  return { control, read };
}

export function jsonInput(value) {
  const text = value === undefined ? "" : pretty(value);
  const rows = Math.min(14, Math.max(2, text.split("\n").length));
  const control = h("textarea.code", { rows, spellcheck: "false", placeholder: "JSON" }, text);
  const read = () => {
    try {
      return control.value.trim() ? parse(control.value) : undefined;
    } catch (error) {
      throw new Error(`This is not valid JSON: ${error.message}`);
    }
  };
  return { control, read };
}
