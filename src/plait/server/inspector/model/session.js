// The open session. It reads its last turns, follows its events whoever runs it, and takes up where a broken stream ended.

import { Listing, randomId, Resource, sleep } from "./resource.js";
import { Transcript } from "./transcript.js";
import { eventsBefore, turnOfEvent } from "./turns.js";

const RETRY_MS = [100, 500, 1000, 2000];
// How long a request that was accepted stays to hear of a late refusal.
const REFUSAL_MS = 1000;
// A held answer whose interrupt is still open so long after its run stopped has been dropped.
const HELD_MS = 5000;

export const sessionPath = (user, id, ...rest) => ["users", user, "sessions", id, ...rest];

export class Session {
  transcript = new Transcript();
  /** Whether the events that were stored when it was opened are still coming. */
  loading;
  /** Why it can't be shown. */
  error = null;
  /** A `Listing` of the messages that wait for their turn. */
  queue;
  /** The answers given on this page, by their interrupt's id. One that `isHeld` waits for a running branch to stop. */
  answers = new Map();
  #api;
  #listener;
  #summary;
  #following = null;
  #closed = false;

  /** Without an `id` it is new, and `exists` from its first message on. `listener` has `changed()` and `ended(event)`. */
  constructor(api, listener, user, id) {
    [this.#api, this.#listener] = [api, listener];
    this.user = user;
    this.id = id ?? randomId();
    this.exists = this.loading = id != null;
    this.#summary = new Resource(
      () => api.call("GET", this.path(), { query: { state: false } }),
      () => this.#reconcile(),
    );
    this.queue = new Listing(({ cursor }) => api.call("GET", this.path("queue"), { query: { cursor } }), listener.changed, 100);
  }

  get status() {
    return this.loading ? "loading" : this.transcript.status;
  }

  /** The times and signals that the run waits for. */
  get waits() {
    return this.#summary.value?.waits ?? [];
  }

  /** Of a fork: its source's `session_id`, the `step`, the keys that it `edited`, and whether it `has_work`. */
  get forkedFrom() {
    return this.#summary.value?.forked_from;
  }

  /** How a dialog names it. */
  get title() {
    return `session ${this.id} of ${this.user}`;
  }

  is(user, id) {
    return this.user === user && this.id === id;
  }

  path(...rest) {
    return sessionPath(this.user, this.id, ...rest);
  }

  /** Follow the events, unless that is being done, and learn what they don't tell. */
  async refresh() {
    if (!this.exists || this.#closed) return;
    await this.#summary.refresh();
    if (!this.#summary.value || this.#closed) return;
    if (!this.#following && !document.hidden) this.#follow();
    if (this.#summary.value.status !== "completed" || this.queue.value?.items.length !== 0) await this.queue.refresh();
  }

  /** Give the connection back until the next `refresh`: a browser has only six to a server, for all its tabs. */
  rest() {
    this.#following?.abort();
    this.#following = null;
  }

  close() {
    this.#closed = true;
    this.rest();
  }

  /** Put some earlier turns in front of the transcript. */
  async loadEarlier() {
    const { transcript } = this;
    const { firstSeq } = transcript;
    const events = await eventsBefore(this.#readEvents, firstSeq);
    if (firstSeq === transcript.firstSeq) transcript.prepend(Transcript.ofPast(events));
  }

  /** The turn that an event is in. One that the transcript lacks is read alone. */
  async turnOf(seq) {
    return this.transcript.turnOf(seq) ?? turnOfEvent(this.#readEvents, seq);
  }

  /** Send a message with the request that its draft gave. */
  async send(message, { key, id, options }) {
    const body = { message, ...options };
    if (this.exists) return submit(this.#api, this.path("runs"), { body, key });
    // An earlier try may have made the session.
    this.id = id;
    // A session can't be followed before it exists, so its first events are those of this request.
    const following = new AbortController();
    const events = await this.#api.stream("POST", this.path("runs"), { body, key, signal: following.signal });
    const { value } = await events.next();
    this.exists = true;
    if (value) this.#take(value);
    if (this.#closed) following.abort();
    else this.#follow(following, events);
  }

  /** Note an answer that `send()` gives to one of this session's interrupts. */
  async answering(id, answer, send) {
    const given = { answer, isHeld: false };
    if (!this.answers.has(id)) this.answers.set(id, given);
    try {
      await send();
      given.isHeld = true;
    } catch (error) {
      if (this.answers.get(id) === given) this.answers.delete(id);
      throw error;
    }
  }

  resume() {
    return submit(this.#api, this.path("resume"), {}, () => this.refresh());
  }

  async cancel() {
    await this.#api.call("POST", this.path("cancel"));
  }

  async signal(name, data, key) {
    await this.#api.call("POST", this.path("signals", name), { body: data, key });
  }

  #readEvents = async (query) => (await this.#api.call("GET", this.path("events"), { query })).items;

  async #follow(following = new AbortController(), events = null) {
    this.#following = following;
    const { signal } = following;
    for (let failures = 0; !signal.aborted; events = null) {
      try {
        if (!events && !this.transcript.seq) await this.#readEnd();
        events ??= await this.#api.stream("GET", this.path("events"), { after: this.transcript.seq, signal });
        for await (const event of events) {
          this.#take(event);
          failures = 0;
        }
      } catch (error) {
        if (error.status === undefined) throw error;
        if (error.status === 404 || error.status === 403) return this.#fail(error.message);
        if (error.status === 422) await this.#startOver();
      }
      this.transcript.dropDrafts();
      await sleep(RETRY_MS[failures++] ?? RETRY_MS.at(-1));
    }
  }

  async #readEnd() {
    for (const event of await eventsBefore(this.#readEvents, (this.#summary.value?.event_count ?? 0) + 1)) this.transcript.apply(event);
    this.#reconcile();
  }

  /** The server lacks events that it once sent, as after a crash of a graph that stores its steps at the end. */
  #startOver() {
    this.transcript = new Transcript();
    return this.refresh();
  }

  #take(event) {
    this.transcript.apply(event);
    // A cancel drops the held answers, and a resume asks again under the same ids.
    if (event.outcome === "cancelled") this.answers.clear();
    if (this.loading) return this.#reconcile();
    if (event.outcome) this.#listener.ended(event);
    else if (event.author === "user" && this.queue.value?.items.length) this.queue.refresh();
    this.#listener.changed();
  }

  /** No event tells of a crash, a fork or a resume. The summary does, once the events have caught up with it. */
  #reconcile() {
    const { value, error } = this.#summary;
    if (error && (this.loading || error.status === 404)) this.error = error.message;
    if (error?.status === 404) return this.#fail(error.message);
    if (value && !error && !this.#closed) {
      const { transcript } = this;
      this.error = null;
      if (transcript.seq < value.event_count) return;
      this.loading = false;
      if (transcript.seq === value.event_count && transcript.status !== value.status) {
        if (value.status === "running") transcript.goOn();
        else transcript.halt(value.status);
      }
      if (transcript.seq === value.event_count && value.status === "running") transcript.endWaitsBut(value.waits);
      this.#forgetDroppedAnswers();
    }
    this.#listener.changed();
  }

  #forgetDroppedAnswers() {
    for (const [id, given] of this.answers) {
      const isOverdue = given.isHeld && this.transcript.questions.has(id) && this.status !== "running";
      given.overdueSince = isOverdue ? (given.overdueSince ?? Date.now()) : null;
      if (isOverdue && Date.now() - given.overdueSince > HELD_MS) this.answers.delete(id);
    }
  }

  #fail(message) {
    this.close();
    Object.assign(this, { error: message, loading: true, transcript: new Transcript() });
    this.#listener.changed();
  }
}

/**
 * Start a run and leave it to go on. A refusal comes as the reply, or in place of the first event.
 * A queued message or a held answer has no event for a long time, and must not keep a connection until then.
 */
export async function submit(api, path, options, onAccepted) {
  const request = new AbortController();
  const events = await api.stream("POST", path, { ...options, signal: request.signal });
  onAccepted?.();
  await Promise.race([events.next(), sleep(REFUSAL_MS)]).finally(() => request.abort());
}
