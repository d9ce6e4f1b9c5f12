// The questions that wait for a person, in all sessions.

import { button, empty, listed } from "../parts/controls.js";
import { h, rows, setText, show } from "../parts/dom.js";
import { ago } from "../parts/format.js";
import { questionCard } from "../parts/question.js";

const keyOf = (approval) => JSON.stringify([approval.user_id, approval.session_id, approval.id]);

export function inboxPanel(root, app) {
  const list = h("ul.cards");
  const syncCards = rows(list, card, keyOf);
  let order = [];
  // A new question goes last, so that it never takes the place of one that is about to be clicked.
  const sync = (approvals) => {
    const open = new Map(approvals.map((approval) => [keyOf(approval), approval]));
    order = [...new Set([...order, ...open.keys()])].filter((key) => open.has(key));
    syncCards(order.map((key) => open.get(key)));
  };
  const { element, render } = listed(app.approvals, list, sync, () =>
    empty("inbox", "Nothing is waiting", "When a run pauses for an approval or an answer, its question shows here."),
  );
  show(root, element);

  function card(approval) {
    const { user_id, session_id, asked_at } = approval;
    const origin = session_id
      ? button("", () => app.open(user_id, session_id), { kind: "link.origin", title: `Open session ${session_id}` })
      : h("span.origin");
    const send = (answer, by) => app.answer(user_id, session_id, approval, answer, by);
    const question = questionCard(approval, send, { origin, isOperator: app.isOperator });
    return { element: h("li", {}, question), update: () => setText(origin, [user_id, ago(asked_at)].filter(Boolean).join(" · ")) };
  }
  return render;
}
