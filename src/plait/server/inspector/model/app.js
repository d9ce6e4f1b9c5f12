// What the panels share: the server's data, and what the person is looking at. The address holds the latter.

import { confirmCaller } from "./caller.js";
import { draftFor } from "./drafts.js";
import { same } from "./json.js";
import { Listing, Resource, sleep } from "./resource.js";
import { Session, sessionPath, submit } from "./session.js";

const POLL_MS = 3000;
// A server that is frozen or cut off refuses nothing: only its silence shows.
const PATIENCE_MS = 10_000;
// A search may have to look at every session, so it is not repeated with each poll.
const SEARCH_MS = 60_000;
// The same as on the command line, so that both show the same memories.
export const DEFAULT_USER = "local";
export const TABS = ["timeline", "state", "inbox", "memory", "schedules"];
const ENDINGS = { cancelled: "was cancelled", blocked: "was blocked", waiting: "is waiting" };

export class App {
  /** The app's name and graph. */
  about;
  sessions;
  approvals;
  /** The open session. */
  session;
  /** A part of the id of the sessions that are listed, or of their user's. */
  search = "";
  tab = TABS[0];
  /** The panel that a narrow window shows. */
  view = "chat";
  /** The span that is open in the timeline. */
  selected = null;
  /** Rises whenever the server's data may have changed. */
  beat = 0;
  announcement = "";
  #pickedTurn = null;
  #searchedAt = 0;
  #isLeaving = false;
  #render;
  #frame = null;

  constructor(api, render) {
    this.api = api;
    this.#render = render;
    const readAbout = async () => {
      const about = await api.call("GET", ["app"], { timeout: PATIENCE_MS });
      await this.#confirm(about);
      return same(about, this.about.value) ? this.about.value : about;
    };
    api.onDenied = ([route]) => (route === "app" ? this.#confirm(null) : this.about.refresh());
    this.about = new Resource(readAbout, this.changed);
    this.sessions = new Listing((query) => api.call("GET", ["sessions"], { query: { ...query, q: this.search || null } }), this.changed, 30);
    this.approvals = new Listing((query) => api.call("GET", ["approvals"], { query }), this.changed, 30);
    this.#readAddress();
  }

  async start() {
    addEventListener("popstate", () => (this.#readAddress(), this.session.refresh()));
    document.addEventListener("visibilitychange", () => (document.hidden ? this.session.rest() : this.refresh()));
    for (;;) {
      if (!document.hidden) await Promise.race([this.refresh({ isPoll: true }), sleep(PATIENCE_MS)]);
      await sleep(this.about.error ? POLL_MS / 3 : POLL_MS);
    }
  }

  /** The graph is read each time too: a restart may have changed it. */
  async refresh({ isPoll } = {}) {
    await this.about.refresh();
    if (this.about.error) return;
    if (!this.session.exists) this.session.user = this.about.value.user_id ?? this.session.user;
    this.beat++;
    const keepsList = isPoll && this.search && Date.now() - this.#searchedAt < SEARCH_MS;
    if (!keepsList) this.#searchedAt = Date.now();
    await Promise.all([!keepsList && this.sessions.refresh(), this.approvals.refresh(), this.session.refresh()]);
  }

  /** Never resolves if the caller has changed, so that nothing more is read for the old page. */
  async #confirm(about) {
    this.#isLeaving ||= !confirmCaller(about);
    if (!this.#isLeaving) return;
    this.session.close();
    await new Promise(() => {});
  }

  searchSessions(text) {
    [this.search, this.#searchedAt] = [text, Date.now()];
    this.sessions.reset();
  }

  /** Redraw before the next frame, however many events come until then. */
  changed = () => {
    this.#frame ??= requestAnimationFrame(() => {
      this.#frame = null;
      if (!this.#isLeaving) this.#render(this);
    });
  };

  ended({ outcome, error_message, content }) {
    const answer = content?.parts.map((part) => part.text ?? "").join("");
    this.announcement = `The run ${ENDINGS[outcome] ?? outcome}. ${error_message ?? answer ?? ""}`;
    this.refresh();
  }

  get name() {
    return this.about.value?.name;
  }

  /** How many questions wait, such as "3" or "30+", or "" if none does. */
  get waiting() {
    const { items, hasMore } = this.approvals.value ?? {};
    return items?.length ? `${items.length}${hasMore ? "+" : ""}` : "";
  }

  get isOperator() {
    return this.about.value?.user_id === null;
  }

  /** The turn that the graph, the timeline and the state show: the latest, unless another was picked. */
  get turn() {
    const { loading, transcript } = this.session;
    return loading ? undefined : (this.#pickedTurn ?? transcript.turns.at(-1));
  }

  /** Open a session, or with no `id`, begin a new one. */
  open(user, id) {
    this.#switchTo(user, id);
    this.view = "chat";
    this.#writeAddress("pushState");
    this.session.refresh();
  }

  showTab(tab) {
    [this.tab, this.view] = [tab, "details"];
    this.#writeAddress("replaceState");
  }

  showView(view) {
    this.view = view;
    this.changed();
  }

  showTurn(turn) {
    this.#pickedTurn = turn === this.session.transcript.turns.at(-1) ? null : turn;
    this.selected = null;
    this.changed();
  }

  /** Show the turn that an event is in. */
  async goToEvent(seq) {
    const { session } = this;
    const turn = await session.turnOf(seq);
    if (session === this.session) this.showTurn(turn);
  }

  showSpan(span, turn = this.turn) {
    this.showTurn(turn);
    this.selected = span;
    this.showTab("timeline");
  }

  showNode(key) {
    const run = this.turn?.trace.visit(key).telling.at(-1);
    if (run) this.showSpan(run);
  }

  // What follows is given its session, since another may be open by the time that a dialog is confirmed.

  async send(session, message, request) {
    await session.send(message, request);
    if (session === this.session) {
      this.showTurn(null);
      this.#writeAddress("replaceState");
    }
    this.refresh();
  }

  /** `by` is who answers, which only an operator states. An approver is not told the session. */
  async answer(user, id, interrupt, answer, by) {
    const send = () =>
      interrupt.approvers
        ? this.api.call("POST", ["approvals", interrupt.id], { body: { answer, by } })
        : submit(this.api, sessionPath(user, id, "runs"), { body: { answers: { [interrupt.id]: answer } } });
    await (this.session.is(user, id) ? this.session.answering(interrupt.id, answer, send) : send());
    await this.refresh();
  }

  async fork(session, body) {
    const copy = await this.api.call("POST", session.path("fork"), { body, query: { state: false } });
    this.open(copy.user_id, copy.id);
    this.refresh();
  }

  async deleteSession({ user, id }) {
    if (this.session.is(user, id)) this.session.rest();
    await this.api.call("DELETE", sessionPath(user, id));
    draftFor({ exists: true, user, id }).edit({ text: "", files: [] });
    if (this.session.is(user, id)) this.open(user);
    this.refresh();
  }

  #switchTo(user, id) {
    this.session?.close();
    this.session = new Session(this.api, this, this.about.value?.user_id ?? user, id);
    this.showTurn(null);
  }

  #readAddress() {
    const address = new URLSearchParams(location.hash.slice(1));
    this.tab = TABS.includes(address.get("tab")) ? address.get("tab") : TABS[0];
    this.#switchTo(address.get("user") || DEFAULT_USER, address.get("session") || undefined);
  }

  #writeAddress(how) {
    const { user, id, exists } = this.session;
    history[how](null, "", `#${new URLSearchParams({ user, ...(exists && { session: id }), tab: this.tab })}`);
    this.changed();
  }
}
