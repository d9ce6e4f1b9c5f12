// The server's routes. Addresses are relative, so the page works wherever the app is mounted.

import { asText, parse, parseOrText } from "./model/json.js";

// The server sends something at least every 15 seconds.
const SILENCE_MS = 40_000;
const TOKEN_KEY = `plait.token ${location.pathname}`;

/** `status` is 0 if no reply came. */
export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

const STATUS_OF_CODE = { unauthorized: 401, forbidden: 403, not_found: 404, conflict: 409 };
const unreachable = () => new ApiError(0, "The server doesn't answer.");

export class Api {
  /** Called with its path when a request is refused for who makes it. */
  onDenied = () => {};
  #askForToken;
  #asking = null;

  /** `askForToken(tryToken)` resolves once `tryToken` has accepted one. */
  constructor(askForToken) {
    this.#askForToken = askForToken;
  }

  /** A route's JSON. `path` is a list of segments; `options` may have a `query`, a `body`, an idempotency `key` and a `timeout` in ms. */
  async call(method, path, options) {
    const text = await this.text(method, path, options);
    return text ? parse(text) : null;
  }

  /** A route's reply as it came. */
  async text(method, path, options) {
    const response = await this.#request(method, path, options);
    return response.text().catch(() => Promise.reject(unreachable()));
  }

  /** A route's events, once the server has accepted the request. */
  async stream(method, path, { after, ...options }) {
    const headers = { Accept: "text/event-stream", ...(after && { "Last-Event-ID": after }) };
    return events(await this.#request(method, path, { ...options, headers }), () => this.onDenied(path));
  }

  async #request(method, path, options) {
    for (;;) {
      const token = sessionStorage.getItem(TOKEN_KEY);
      const response = await send(method, path, token, options);
      // An app that signs people in may answer with its sign-in page, or send them there.
      const isSignIn = response.type === "opaqueredirect" || (response.ok && /^text\/html/i.test(response.headers.get("Content-Type")));
      if (response.ok && !isSignIn) return response;
      if (isSignIn || response.status === 401 || response.status === 403) this.onDenied(path);
      if (isSignIn) throw new ApiError(401, "Sign in first.");
      // Without this header it is the host app's own sign-in that refuses, which no token mends.
      if (response.status !== 401 || !/bearer/i.test(response.headers.get("WWW-Authenticate"))) throw await refusal(response);
      if (token === sessionStorage.getItem(TOKEN_KEY)) {
        this.#asking ??= this.#askForToken(tryToken).finally(() => (this.#asking = null));
        await this.#asking;
      }
    }
  }
}

async function tryToken(token) {
  const response = /^[!-~]+$/.test(token) && (await send("GET", ["app"], token));
  if (!response || response.status === 401) throw new Error("The server doesn't accept this token.");
  sessionStorage.setItem(TOKEN_KEY, token);
}

async function send(method, path, token, { query = {}, body, key, headers, signal, timeout } = {}) {
  // A browser would read these as steps between folders, however they are escaped.
  if (path.some((id) => id === "." || id === "..")) throw new ApiError(404, "A browser can't reach an id that is only dots.");
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null));
  try {
    return await fetch(`v1/${path.map(encodeURIComponent).join("/")}${search.size ? `?${search}` : ""}`, {
      method,
      signal: timeout ? AbortSignal.timeout(timeout) : signal,
      cache: "no-store",
      redirect: "manual",
      body: JSON.stringify(body),
      headers: {
        ...headers,
        ...(body !== undefined && { "Content-Type": "application/json" }),
        ...(key && { "Idempotency-Key": key }),
        ...(token && { Authorization: `Bearer ${token}` }),
      },
    });
  } catch {
    throw unreachable();
  }
}

async function refusal(response) {
  const detail = parseOrText(await response.text().catch(() => ""))?.detail;
  return new ApiError(response.status, detail ? asText(detail) : `The server replied ${response.status} ${response.statusText}.`);
}

async function* events(response, onDenied) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const hangUp = () => reader.cancel().catch(() => {});
  let rest = "";
  try {
    for (;;) {
      const watchdog = setTimeout(hangUp, SILENCE_MS);
      const { value, done } = await reader.read().catch(() => Promise.reject(unreachable())).finally(() => clearTimeout(watchdog));
      if (done) return;
      const frames = (rest + value).split("\n\n");
      rest = frames.pop();
      for (const frame of frames) {
        const lines = frame.split("\n");
        const field = (name) => lines.find((line) => line.startsWith(`${name}: `))?.slice(name.length + 2);
        const [kind, data] = [field("event"), field("data")];
        if (kind === "error") {
          const status = STATUS_OF_CODE[parse(data).code] ?? 503;
          if (status === 401 || status === 403) onDenied();
          throw new ApiError(status, parse(data).detail);
        }
        if (data && !kind) yield parse(data);
      }
    }
  } finally {
    hangUp();
  }
}
