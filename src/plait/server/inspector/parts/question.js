// A question that a run waits on, with the means to answer it. The chat and the inbox both show it.

import { asText, isBranch, same } from "../model/json.js";
import { attempt, button, field } from "./controls.js";
import { h, newId } from "./dom.js";
import { objectForm } from "./form.js";
import { localTime } from "./format.js";
import { icon } from "./icons.js";
import { longText, tree } from "./tree.js";

const VERBS = new Map([["approved", "Approve"], ["rejected", "Reject"]]);

/** The payload's parts: a title, the options, a tool's arguments, and the rest. */
export function readPayload({ payload, node_id, response_schema }) {
  const rest = { ...payload };
  const take = (key, fits) => {
    const value = rest[key];
    if (!fits(value)) return undefined;
    delete rest[key];
    return value;
  };
  const isText = (value) => typeof value === "string" && value !== "";
  const title = take("title", isText) ?? take("question", isText) ?? take("value", isText) ?? `${node_id ?? "A run"} needs an answer`;
  const options = take("options", (value) => Array.isArray(value) && value.length > 0 && !value.some(isBranch));
  const isToolCall = options && isText(rest.tool) && isBranch(rest.args) && response_schema?.properties?.args;
  const args = isToolCall ? take("tool", isText) && take("args", isBranch) : undefined;
  return { title, options, args, rest };
}

export function facts(values) {
  const entries = Object.entries(values);
  const shown = (value) => {
    if (!isBranch(value)) return longText(asText(value));
    const isShortList = Array.isArray(value) && value.length > 0 && value.length <= 20 && !value.some(isBranch);
    return isShortList ? h("ul", {}, value.map((item) => h("li", {}, shown(item)))) : tree(value);
  };
  return entries.length > 0 && h("dl.facts", {}, entries.map(([key, value]) => [h("dt", {}, key), h("dd", {}, shown(value))]));
}

function deadline({ expires_at, default: answer }) {
  return expires_at && h("small", {}, `With no answer by ${localTime(expires_at)}, the answer is ${asText(answer)}.`);
}

/** `{element, read}`, with which an operator says who answers. */
function approverFields(approvers) {
  const roles = approvers.filter((name) => name.startsWith("role:")).map((name) => name.slice("role:".length));
  const user = h("input", { spellcheck: "false" });
  const role = roles.length > 0 && h("select", {}, roles.map((name) => h("option", { value: name }, name)));
  const read = () => {
    if (!user.value.trim()) throw new Error("Give the user id of the person who answers.");
    return { user_id: user.value.trim(), roles: role ? [role.value] : [] };
  };
  return { element: h("div.fields", {}, field("Answer as", user, "A user id"), role && field("With the role", role)), read };
}

/** `send(answer, by)` gives the answer to the server. `origin` says where the question is from. */
export function questionCard(interrupt, send, { origin, isOperator }) {
  const { title, options, args, rest } = readPayload(interrupt);
  const schema = interrupt.response_schema;
  const report = h("div");
  const heading = h("h3", { id: newId(), dir: "auto" }, title);
  const card = h("form.question", { "aria-labelledby": heading.id, onsubmit: (event) => event.preventDefault() });
  const { approvers } = interrupt;
  const who = approvers && isOperator ? approverFields(approvers) : undefined;
  const named = approvers && [h("small", {}, `Only ${approvers.join(", ")} may answer.`), who?.element];
  const submit = (read) => attempt(card, report, () => send(read(), who?.read()));

  let inputs, actions;
  // A schema with no place for "status" asks for something other than a choice.
  if (options && (!schema?.properties || "status" in schema.properties)) {
    const { status, args: argsSchema, ...others } = schema?.properties ?? {};
    const properties = args || !argsSchema ? others : { ...others, args: argsSchema };
    const extras = Object.keys(properties).length > 0 && objectForm({ ...schema, properties });
    const edited = args && Object.keys(args).length > 0 && objectForm(argsSchema, args, "Arguments");
    const forms = [edited, extras].filter(Boolean).map((form) => form.element);
    inputs = args ? h("details.more", {}, h("summary", {}, edited ? "Edit the call or add a note" : "Add a note"), forms) : forms;
    const choose = (option) => {
      const runs = !args || option === "approved";
      if (runs && !card.reportValidity()) return;
      submit(() => {
        const given = runs && edited ? edited.read() : args;
        return { ...(extras && extras.read()), status: option, ...(!same(given, args) && { args: given }) };
      });
    };
    // The second half of a double click may land on the next question.
    actions = options.map((option, index) =>
      button(VERBS.get(option) ?? asText(option), ({ detail }) => detail < 2 && choose(option), { kind: index === 0 && "primary" }),
    );
    // A closed field can't show what is wrong with it.
    card.addEventListener("invalid", () => card.querySelector("details.more")?.setAttribute("open", ""), true);
  } else {
    const form = objectForm(schema);
    inputs = [options && facts({ options }), form.element];
    actions = button("Send answer", null, { kind: "primary", type: "submit" });
    card.addEventListener("submit", () => submit(form.read));
  }

  const header = h("header", {}, icon("waiting"), heading, origin ?? h("span.origin", {}, interrupt.node_id));
  card.append(header, h("div.body", {}, args && facts(args), facts(rest), inputs, named, report, h("div.actions", {}, actions), deadline(interrupt)));
  return card;
}
