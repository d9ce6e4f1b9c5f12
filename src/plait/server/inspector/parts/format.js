export function duration(seconds) {
  if (seconds < 0.001) return "<1 ms";
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 60) return `${seconds.toFixed(seconds < 10 ? 2 : 1)} s`;
  return `${Math.floor(seconds / 60)} min ${Math.floor(seconds % 60)} s`;
}

export function plural(count, noun, nouns = `${noun}s`) {
  return `${count.toLocaleString("en")} ${count === 1 ? noun : nouns}`;
}

/** How long ago a moment was, given in seconds since the epoch. */
export function ago(timestamp) {
  const minutes = Math.floor((Date.now() / 1000 - timestamp) / 60);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  if (minutes < 24 * 60) return `${Math.floor(minutes / 60)} h ago`;
  return new Date(timestamp * 1000).toLocaleDateString(undefined, { dateStyle: "medium" });
}

export const localTime = (timestamp) => new Date(timestamp * 1000).toLocaleString();

export function clip(text, length) {
  return text.length > length ? `${text.slice(0, length - 1).toWellFormed()}…` : text;
}

/** The text with each of `characters` written as its code. By default, those that can't be seen, but for the joiners that scripts and emoji need. */
export function spelled(text, characters = /(?![\u200c\u200d])\p{Cf}/gu) {
  return text.replace(characters, (one) => `[U+${one.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}]`);
}

export function fileSize(bytes) {
  if (bytes < 1000) return plural(bytes, "byte");
  return bytes < 1e6 ? `${Math.round(bytes / 1000)} kB` : `${(bytes / 1e6).toFixed(1)} MB`;
}

export const dollars = (amount) => `$${amount.toLocaleString("en", amount < 1 ? { maximumSignificantDigits: 3 } : { minimumFractionDigits: 2, maximumFractionDigits: 2 })}`;

/** A turn's time, tokens and price. */
export function cost(trace) {
  return [duration(trace.clock), trace.tokens && plural(trace.tokens, "token"), trace.cost && dollars(trace.cost)].filter(Boolean).join(" · ");
}
