// A question that a run waits on, with the means to answer it. The chat and the inbox both show it.

import { asText, changes, isBranch, isObject, parse, same } from "../model/json.js";
import { attempt, button, dialog, field, problem } from "./controls.js";
import { h, newId, show } from "./dom.js";
import { objectForm, reveal } from "./form.js";
import { localTime, spelled } from "./format.js";
import { icon } from "./icons.js";
import { longText, tree } from "./tree.js";

const VERBS = new Map([["approved", "Approve"], ["rejected", "Reject"]]);
const REJECTION = /^(reject(ed)?|deny|denied|declined?)$/i;
const labelOf = (option) => VERBS.get(option) ?? spelled(asText(option));

/** The payload's parts: a title, the options, a tool's arguments, an earlier answer that was refused with its `error`, and the rest. */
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
  const refused = take("refused_answer", isObject);
  const error = refused && take("error", isText);
  return { title: spelled(title), options, args, refused, error, rest };
}

/** A model may have written these values, and an unseen character can make "4321" read as "1234". */
export function facts(values) {
  const entries = Object.entries(parse(spelled(JSON.stringify(values))));
  const shown = (value) => {
    if (!isBranch(value)) return longText(asText(value) || '""');
    const isShortList = Array.isArray(value) && value.length > 0 && value.length <= 20 && !value.some(isBranch);
    return isShortList ? h("ul", {}, value.map((item) => h("li", {}, shown(item)))) : tree(value);
  };
  return entries.length > 0 && h("dl.facts", {}, entries.map(([key, value]) => [h("dt", {}, key), h("dd", {}, shown(value))]));
}

function deadline({ expires_at, default: answer }) {
  return expires_at && h("small", {}, `With no answer by ${localTime(expires_at)}, the answer is ${asText(answer)}.`);
}

/** `{element, read}`, with which an operator says who answers. */
function approverFields(approvers, by) {
  const roles = approvers.filter((name) => name.startsWith("role:")).map((name) => name.slice("role:".length));
  const user = h("input", { spellcheck: "false", value: by?.user_id });
  const role = roles.length > 0 && h("select", {}, roles.map((name) => h("option", { value: name, selected: by?.roles.includes(name) }, name)));
  const read = () => {
    if (!user.value.trim()) throw new Error("Give the user id of the person who answers.");
    return { user_id: user.value.trim(), roles: role ? [role.value] : [] };
  };
  return { element: h("div.fields", {}, field("Answer as", user, "A user id"), role && field("With the role", role)), read };
}

/** `send(answer, by)` gives the answer to the server. `origin` says where the question is from, and `by` who answered before. */
export function questionCard(interrupt, send, { origin, isOperator, by }) {
  const payload = readPayload(interrupt);
  const { title, options, args, error, rest } = payload;
  const { approvers, response_schema: schema } = interrupt;
  const report = h("div");
  const heading = h("h3", { id: newId(), dir: "auto" }, title);
  const card = h("form.question", { "aria-labelledby": heading.id, novalidate: true, tabindex: -1, onsubmit: (event) => event.preventDefault() });
  const who = approvers && isOperator ? approverFields(approvers, by) : undefined;
  const named = approvers && [h("small", {}, `Only ${approvers.join(", ")} may answer.`), who?.element];
  const blame = (text) => forms.map((form) => form.blame(text)).find(Boolean);

  const submit = (read) =>
    attempt(card, report, async () => {
      const answer = await read();
      if (!answer) return;
      try {
        await send(answer, who?.read());
      } catch (refusal) {
        const blamed = blame(refusal.message);
        if (blamed) reveal(blamed);
        throw refusal;
      }
      if (!card.dataset.outcome) settleCard(card, interrupt, { status: "sent", answer });
    });

  // A schema with no place for "status" asks for something other than a choice.
  const isChoice = options && (!schema?.properties || "status" in schema.properties);
  const { forms, inputs, actions } = (isChoice ? choiceInputs : formInputs)(schema, payload, submit, card);
  if (error) {
    show(report, problem(`The last answer was not taken. ${error}`));
    blame(error);
  }
  const header = h("header", {}, icon("waiting"), heading, origin ?? h("span.origin", {}, interrupt.node_id));
  card.append(header, h("div.body", {}, args && facts(args), facts(rest), inputs, named, report, h("div.actions", {}, actions), deadline(interrupt)));
  return card;
}

function formInputs(schema, { options, refused }, submit, card) {
  const form = objectForm(schema, refused);
  card.addEventListener("submit", () => submit(form.read));
  const actions = button("Send answer", null, { kind: "primary", type: "submit" });
  return { forms: [form], inputs: [options && facts({ options }), form.element], actions };
}

function choiceInputs(schema, { title, options, args, refused }, submit) {
  const { status, args: argsSchema, ...others } = schema?.properties ?? {};
  const properties = args || !argsSchema ? others : { ...others, args: argsSchema };
  const { args: refusedArgs, ...refusedOthers } = refused ?? {};
  const extras = Object.keys(properties).length > 0 && objectForm({ ...schema, properties }, args ? refusedOthers : refused);
  const hasArgs = args && Object.keys({ ...args, ...argsSchema.properties }).length > 0;
  const edited = hasArgs && objectForm(argsSchema, refusedArgs ?? args, "Arguments");
  const forms = [edited, extras].filter(Boolean);
  const elements = forms.map((form) => form.element);
  const summary = h("summary", {}, edited ? "Edit the call or add a note" : "Add a note");

  async function read(option) {
    const [rejects, standIns] = [REJECTION.test(option), []];
    const given = edited && !rejects ? edited.read() : args;
    const answer = { ...(extras && extras.read(rejects ? standIns : undefined)), status: option, ...(!same(given, args) && { args: given }) };
    return (await acceptsStandIns(title, labelOf(option), standIns)) && answer;
  }
  const actions = options.map((option, index) => button(labelOf(option), () => submit(() => read(option)), { kind: index === 0 && "primary" }));
  return { forms, inputs: args ? h("details.more", { open: Boolean(refused) }, summary, elements) : elements, actions };
}

/** A number, a date or a choice would be stored as the person's own, so they see it first. An empty value says nothing. */
function acceptsStandIns(title, action, standIns) {
  const madeUp = standIns.filter(([, value]) => ![null, "", [], {}].some((blank) => same(blank, value)));
  if (!madeUp.length) return true;
  const text = `Each answer to “${title}” must have these fields. Send them as below, or cancel and fill them in.`;
  return dialog({ title: `${action} with placeholders?`, text, body: facts(Object.fromEntries(madeUp)), action, submit: () => {} });
}

/**
 * Make an open card say what became of its question. It keeps its height, so that no other card moves under the pointer.
 * `status` is one of the server's, "sent" until the server has said, or "closed" if it can't.
 */
export function settleCard(card, interrupt, outcome) {
  const { options, args, rest } = readPayload(interrupt);
  const { status, args: editedArgs, ...others } = outcome.answer ?? {};
  const isChoice = options?.includes(status);
  const edits = args && isObject(editedArgs) && changes(args, editedArgs).map(({ path, after }) => [`${path}, as edited`, after ?? null]);
  const given = isChoice && args ? { ...Object.fromEntries(edits || []), ...others } : { ...outcome.answer, ...(isChoice && { status: undefined }) };
  const hadFocus = card.contains(document.activeElement);
  if (card.offsetHeight && !card.dataset.outcome) card.style.height = `${card.getBoundingClientRect().height}px`;
  card.dataset.outcome = outcome.status;
  card.querySelector("header > .icon").replaceWith(icon(outcome.answer && !REJECTION.test(status) ? "done" : "stopped"));
  show(
    card.querySelector(".body"),
    h("p.verdict", { dir: "auto" }, verdict(outcome, isChoice && asText(status))),
    args && facts(args),
    facts(rest),
    facts(Object.fromEntries(Object.entries(given).filter(([, value]) => value !== undefined))),
  );
  if (hadFocus) card.focus({ preventScroll: true });
}

function verdict({ status, answered_by, answered_at }, option) {
  const choice = option ? `: ${option}` : "";
  if (status === "sent") return h("strong", {}, `Your answer was sent${choice}`);
  if (status === "withdrawn") return h("strong", {}, "Withdrawn, with no answer");
  if (status === "closed") return h("strong", {}, "No longer open");
  const how = status === "expired" ? "Nobody answered in time. The default counts" : answered_by ? `Answered by ${answered_by}` : "Answered";
  return [h("strong", {}, how + choice), answered_at && h("small", {}, localTime(answered_at))];
}
