// What the panels share: the server's data, and what the person is looking at. The address holds the latter.

import { same } from "./json.js";
import { Listing, Resource, sleep } from "./resource.js";
import { Session, sessionPath, submit } from "./session.js";

const POLL_MS = 3000;
// A server that is frozen or cut off refuses nothing: only its silence shows.
const PATIENCE_MS = 10_000;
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
  /** The user whose sessions are listed, or "" for all. */
  userFilter = "";
  tab = TABS[0];
  /** The panel that a narrow window shows. */
  view = "chat";
  /** The span that is open in the timeline. */
  selected = null;
  /** Rises whenever the server's data may have changed. */
  beat = 0;
  announcement = "";
  #turnNumber = null;
  #render;
  #frame = null;

  constructor(api, render) {
    this.api = api;
    this.#render = render;
    const readAbout = async () => {
      const about = await api.call("GET", ["app"], { timeout: PATIENCE_MS });
      return same(about, this.about.value) ? this.about.value : about;
    };
    const sessionsPath = () => (this.userFilter ? ["users", this.userFilter, "sessions"] : ["sessions"]);
    this.about = new Resource(readAbout, this.changed);
    this.sessions = new Listing((query) => api.call("GET", sessionsPath(), { query }), this.changed, 30);
    this.approvals = new Listing((query) => api.call("GET", ["approvals"], { query }), this.changed, 30);
    this.#readAddress();
  }

  async start() {
    addEventListener("popstate", () => (this.#readAddress(), this.session.refresh()));
    document.addEventListener("visibilitychange", () => (document.hidden ? this.session.rest() : this.refresh()));
    for (;;) {
      if (!document.hidden) await Promise.race([this.refresh(), sleep(PATIENCE_MS)]);
      await sleep(this.about.error ? POLL_MS / 3 : POLL_MS);
    }
  }

  /** The graph is read each time too: a restart may have changed it. */
  async refresh() {
    await this.about.refresh();
    if (this.about.error) return;
    if (!this.session.exists) this.session.user = this.about.value.user_id ?? this.session.user;
    this.beat++;
    await Promise.all([this.sessions, this.approvals, this.session].map((part) => part.refresh()));
  }

  /** Redraw before the next frame, however many events come until then. */
  changed = () => {
    this.#frame ??= requestAnimationFrame(() => {
      this.#frame = null;
      this.#render(this);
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

  /** The turn that the graph and the timeline show: the latest, unless another was picked. */
  get turn() {
    const { loading, transcript } = this.session;
    return loading ? undefined : (transcript.turns[this.#turnNumber - 1] ?? transcript.turns.at(-1));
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

  showTurn(number) {
    this.#turnNumber = number < this.session.transcript.turns.length ? number : null;
    this.selected = null;
    this.changed();
  }

  showSpan(span, turn = this.turn) {
    this.showTurn(turn?.number);
    this.selected = span;
    this.showTab("timeline");
  }

  showNode(key) {
    const run = this.turn?.trace.visit(key).runs.at(-1);
    if (run) this.showSpan(run);
  }

  async send(message, abandon) {
    await this.session.send(message, abandon);
    this.showTurn(null);
    this.#writeAddress("replaceState");
    this.refresh();
  }

  /** `by` is who answers, which only an operator states. An approver is not told the session. */
  async answer(user, id, interrupt, answer, by) {
    if (interrupt.approvers) await this.api.call("POST", ["approvals", interrupt.id], { body: { answer, by } });
    else await submit(this.api, sessionPath(user, id, "runs"), { answers: { [interrupt.id]: answer } });
    await this.refresh();
  }

  async fork(step, state) {
    const copy = await this.api.call("POST", this.session.path("fork"), { body: { step, state } });
    this.open(copy.user_id, copy.id);
    this.refresh();
  }

  async deleteSession() {
    const { session } = this;
    session.rest();
    await this.api.call("DELETE", session.path());
    this.open(session.user);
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
