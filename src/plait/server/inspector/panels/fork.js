// Making a fork, and showing where one came from.

import { forkEdits } from "../model/edits.js";
import { changes } from "../model/json.js";
import { sessionPath } from "../model/session.js";
import { changeList } from "../parts/changes.js";
import { button, dialog, field, onDemand } from "../parts/controls.js";
import { h } from "../parts/dom.js";
import { jsonEditor } from "../parts/form.js";

// A longer list or dict is not put in the editor, and is compared by its end.
const MAX_ITEMS = 100;
const BULKY = ["messages", "node_responses", "node_structured"];

const readStep = (api, user, id, number) => api.call("GET", sessionPath(user, id, "steps", number), { query: { items: MAX_ITEMS } });

export async function askToFork(app, session, number) {
  const { state, lengths, next } = await readStep(app.api, session.user, session.id, number);
  const shown = Object.fromEntries(Object.entries(state).filter(([key]) => !BULKY.includes(key) && !Object.hasOwn(lengths, key)));
  const editor = jsonEditor("State", shown, "Only what you change is sent. A key that is not here keeps its value, and you may add any key of the graph's state.");
  const then = next.length ? `Resume it to run ${next.join(", ")} again, with any effects that has.` : "Send it a message to go on.";
  // JSON shows a set as a list, though it has no positions to patch.
  const whole = h("input", { type: "checkbox" });
  const wayOut = field("Replace each edited key whole", whole, "A set needs this. Values whose type the state doesn't declare become plain JSON.");
  wayOut.hidden = true;
  const submit = async () => {
    const edits = forkEdits(shown, editor.read(), { whole: whole.checked });
    try {
      await app.fork(session, { step: number, ...edits });
    } catch (error) {
      if (error.status === 422 && edits.patch.length) wayOut.hidden = false;
      throw error;
    }
  };
  dialog({
    title: `Fork ${session.title} from step ${number}`,
    text: `This makes a new session with the state below. ${then}`,
    body: [editor.element, wayOut],
    action: "Fork",
    submit,
  }).then((isDone) => isDone && document.getElementById("message").focus());
}

export function forkOrigin(app, session) {
  const { session_id, step, edited } = session.forkedFrom;
  const readEdit = async () => {
    const stateOf = async (id) => {
      const { state } = await readStep(app.api, session.user, id, step);
      return Object.fromEntries(Object.entries(state).filter(([key]) => edited.includes(key)));
    };
    // The source may have been deleted or pruned since.
    const [before, after] = await Promise.all([stateOf(session_id).catch(() => ({})), stateOf(session.id)]);
    return changeList(changes(before, after));
  };
  const source = button(session_id, () => app.open(session.user, session_id), { kind: "link", title: "Open the source" });
  return [
    h("p", {}, "Forked from", source, `at step ${step}${edited.length ? "" : ", with no edit"}`),
    edited.length > 0 && onDemand(`Edited: ${edited.join(", ")}`, readEdit, { open: session.status === "forked" }),
  ];
}
