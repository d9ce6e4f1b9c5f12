// The message that is being written to a session. Its text outlasts a reload, and its files a change of session.

import { randomId } from "./resource.js";

const PREFIX = `plait.draft ${location.pathname} `;
const drafts = new Map();
let isRestored = false;

export function draftFor({ exists, user, id }) {
  const name = PREFIX + JSON.stringify(exists ? [user, id] : null);
  if (!drafts.has(name)) drafts.set(name, new Draft(name));
  return drafts.get(name);
}

/** Stored drafts stay hidden until the server has said that their writer is still the caller. */
export function restoreDrafts() {
  isRestored = true;
  for (const draft of drafts.values()) if (draft.isEmpty) draft.restore();
}

export function forgetDrafts() {
  for (const name of Object.keys(sessionStorage)) if (name.startsWith(PREFIX)) sessionStorage.removeItem(name);
}

class Draft {
  text = "";
  /** Each is `{name, mime_type, data}`. */
  files = [];
  /** The last try to send it, if nobody knows whether the server took that: `{key, user, id, options}`. */
  unconfirmed = null;
  #name;

  constructor(name) {
    this.#name = name;
    if (isRestored) this.restore();
  }

  restore() {
    Object.assign(this, JSON.parse(sessionStorage.getItem(this.#name)));
  }

  get isEmpty() {
    return !this.text.trim() && !this.files.length;
  }

  get message() {
    if (!this.files.length) return this.text;
    const files = this.files.map(({ mime_type, data }) => ({ inline_data: { mime_type, data } }));
    return { parts: [...(this.text.trim() ? [{ text: this.text }] : []), ...files] };
  }

  /** An edited draft is another message, and so gets another idempotency key. */
  edit(fields) {
    Object.assign(this, fields, { unconfirmed: null });
    this.#store();
  }

  /** The request that sends it: the same one each time, until the server has said yes or no. */
  requestFor({ user, id }, options) {
    if (this.unconfirmed?.user !== user) this.unconfirmed = { key: randomId(), user, id, options };
    this.#store();
    return this.unconfirmed;
  }

  #store() {
    if (this.text) sessionStorage.setItem(this.#name, JSON.stringify({ text: this.text, unconfirmed: this.unconfirmed }));
    else sessionStorage.removeItem(this.#name);
  }
}
