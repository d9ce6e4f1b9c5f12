// The questions that wait for a person, in all sessions. A card keeps its place until the person clears it.

import { changes } from "../model/json.js";
import { button, empty, listed } from "../parts/controls.js";
import { h, rows, setText, show } from "../parts/dom.js";
import { reveal } from "../parts/form.js";
import { ago } from "../parts/format.js";
import { questionCard, settleCard } from "../parts/question.js";

const idOf = ({ user_id, session_id, id }) => JSON.stringify([user_id, session_id, id]);
// A question that was withdrawn may be asked again under the same id.
const keyOf = (approval) => `${idOf(approval)} ${approval.asked_at}`;

export function inboxPanel(root, app) {
  let cards = [];
  const list = h("ul.cards");
  const syncCards = rows(list, (card) => card);
  const whose = h("h3.clipped", { tabindex: -1 });
  const clear = button("Clear answered", () => {
    cards = cards.filter((card) => !card.isClosed);
    whose.focus();
    app.changed();
  });
  const { element, render } = listed(app.approvals, list, sync, () =>
    empty("inbox", "Nothing is waiting", "When a run pauses for an approval or an answer, its question shows here."),
  );
  // An error that came and went above the cards would move them.
  element.prepend(list);
  show(root, h("div.toolbar.heading", {}, whose, clear), element);

  function sync(approvals) {
    const listedKeys = new Set(approvals.map(keyOf));
    const known = new Set(cards.map((card) => keyOf(card.approval)));
    // Newer questions may push those in view off the pages that are read, and each of these costs a request.
    let room = Math.max(app.approvals.limit, approvals.length) - cards.filter((card) => !card.isClosed).length;
    for (const approval of approvals.filter((one) => !known.has(keyOf(one)))) {
      const earlier = cards.find((card) => card.isAskedAgainBy(approval));
      if (earlier) earlier.ask(approval);
      else if (room-- > 0) cards.push(new Card(approval, app));
    }
    for (const card of cards.filter(({ approval }) => !listedKeys.has(keyOf(approval)))) {
      // Its buttons would answer the newer question, which may differ.
      if (approvals.some((other) => idOf(other) === idOf(card.approval))) card.close({ status: "withdrawn" });
      else card.lookUp();
    }
    syncCards(cards);
  }

  return () => {
    const { user_id, roles = [] } = app.about.value ?? {};
    setText(whose, user_id ? `Waiting for ${[user_id, ...roles.map((role) => `role:${role}`)].join(", ")}` : "Waiting in all sessions");
    render();
    clear.disabled = !cards.some((card) => card.isClosed);
  };
}

/** A place in the inbox, with its question or what became of it. */
class Card {
  element = h("li");
  approval;
  isClosed = false;
  #app;
  #form;
  #origin;
  /** The answer that this card last sent, and who gave it. */
  #sent = null;
  #lookedUpAt = null;

  constructor(approval, app) {
    this.#app = app;
    this.ask(approval);
  }

  ask(approval) {
    const app = this.#app;
    const { user_id, session_id } = approval;
    const hadFocus = this.element.contains(document.activeElement);
    const send = (answer, by) => {
      this.#sent = { answer, by };
      return app.answer(user_id, session_id, approval, answer, by).catch((error) => {
        // Somebody else may have been quicker.
        app.refresh();
        throw error;
      });
    };
    this.#origin = session_id
      ? button("", () => app.open(user_id, session_id), { kind: "link.origin", title: `Open session ${session_id}` })
      : h("span.origin");
    this.#form = questionCard(approval, send, { origin: this.#origin, isOperator: app.isOperator, by: this.#sent?.by });
    [this.approval, this.isClosed, this.#sent] = [approval, false, null];
    show(this.element, this.#form);
    if (hadFocus) reveal(this.#form.querySelector(":is(.field, .group):has(> .complaint)") ?? this.#form.querySelector(".body"));
  }

  /** Whether `approval` is this question again, because the answer that was given here didn't fit. */
  isAskedAgainBy(approval) {
    if (!this.#sent || !approval.payload.refused_answer) return false;
    const question = ({ user_id, session_id, payload }, answer) => ({ user_id, session_id, payload: { ...payload, error: null, refused_answer: answer } });
    return changes(question(this.approval, this.#sent.answer), question(approval, approval.payload.refused_answer)).length === 0;
  }

  /** Ask what became of a question that is not listed: once for each poll, since it may only be on a later page. */
  async lookUp() {
    const { api, beat } = this.#app;
    if (this.isClosed || this.#lookedUpAt === beat) return;
    this.#lookedUpAt = beat;
    const { approval } = this;
    const query = { user: approval.user_id, session: approval.session_id };
    const outcome = await api.call("GET", ["approvals", approval.id], { query }).catch(({ status }) => status === 404 && { status: "closed" });
    if (outcome && outcome.status !== "open" && approval === this.approval) this.close(outcome);
  }

  close(outcome) {
    if (this.isClosed) return;
    this.isClosed = true;
    settleCard(this.#form, this.approval, outcome);
    this.#app.changed();
  }

  update() {
    setText(this.#origin, [this.approval.user_id, ago(this.approval.asked_at)].filter(Boolean).join(" · "));
  }
}
