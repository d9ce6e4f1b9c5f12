// The open session. It follows the session's events, whoever runs it, and takes up where a broken stream ended.

import { Resource, sleep } from "./resource.js";
import { Transcript } from "./transcript.js";

const RETRY_MS = [100, 500, 1000, 2000];

export const sessionPath = (user, id, ...rest) => ["users", user, "sessions", id, ...rest];

export class Session {
  transcript = new Transcript();
  /** Whether the events that were stored when it was opened are still coming. */
  loading;
  /** Why it can't be shown. */
  error = null;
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
  }

  get status() {
    return this.loading ? "loading" : this.transcript.status;
  }

  /** The times and signals that the run waits for. */
  get waits() {
    return this.#summary.value?.waits ?? [];
  }

  path(...rest) {
    return sessionPath(this.user, this.id, ...rest);
  }

  /** Follow the events, unless that is being done, and learn what they don't tell. */
  async refresh() {
    if (!this.exists || this.#closed) return;
    await this.#summary.refresh();
    if (this.#summary.value && !this.#following && !this.#closed && !document.hidden) this.#follow();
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

  async send(message, abandon) {
    const body = { message, abandon };
    if (this.exists) return submit(this.#api, this.path("runs"), body);
    // A session can't be followed before it exists, so its first events are those of this request.
    const following = new AbortController();
    const events = await this.#api.stream("POST", this.path("runs"), { body, signal: following.signal });
    const { value } = await events.next();
    this.exists = true;
    if (value) this.#take(value);
    if (this.#closed) following.abort();
    else this.#follow(following, events);
  }

  resume() {
    return submit(this.#api, this.path("resume"), undefined, () => this.refresh());
  }

  async cancel() {
    await this.#api.call("POST", this.path("cancel"));
  }

  async #follow(following = new AbortController(), events = null) {
    this.#following = following;
    const { signal } = following;
    for (let failures = 0; !signal.aborted; events = null) {
      try {
        events ??= await this.#api.stream("GET", this.path("events"), { after: this.transcript.seq, signal });
        for await (const event of events) {
          this.#take(event);
          failures = 0;
        }
      } catch (error) {
        if (error.status === undefined) throw error;
        if (error.status === 404 || error.status === 403) return this.#fail(error.message);
        if (error.status === 422) this.#startOver();
      }
      this.transcript.dropDrafts();
      await sleep(RETRY_MS[failures++] ?? RETRY_MS.at(-1));
    }
  }

  /** The server lacks events that it once sent, as after a crash of a graph that stores its steps at the end. */
  #startOver() {
    this.transcript = new Transcript();
    this.refresh();
  }

  #take(event) {
    this.transcript.apply(event);
    if (this.loading) return this.#reconcile();
    if (event.outcome) this.#listener.ended(event);
    this.#listener.changed();
  }

  /** No event tells of a crash, a fork or a resume. The summary does, once the events have caught up with it. */
  #reconcile() {
    const { value, error } = this.#summary;
    if (error && (this.loading || error.status === 404)) this.error = error.message;
    if (error?.status === 404) return this.#fail(error.message);
    if (!error) {
      const { transcript } = this;
      this.error = null;
      if (transcript.seq < value.event_count) return;
      this.loading = false;
      if (transcript.seq === value.event_count && transcript.status !== value.status) {
        if (value.status === "running") transcript.goOn();
        else transcript.halt(value.status);
      }
    }
    this.#listener.changed();
  }

  #fail(message) {
    this.close();
    Object.assign(this, { error: message, loading: true, transcript: new Transcript() });
    this.#listener.changed();
  }
}

/** Start a run and leave it to go on. A refusal comes as the reply, or in place of the first event. */
export async function submit(api, path, body, onAccepted) {
  const events = await api.stream("POST", path, { body });
  onAccepted?.();
  await events.next();
  await events.return();
}

function randomId() {
  return Array.from(crypto.getRandomValues(new Uint8Array(6)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}
