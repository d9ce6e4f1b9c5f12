// Files in messages: showing them, saving them, and reading those that a person attaches.

import { button } from "./controls.js";
import { h } from "./dom.js";
import { fileSize } from "./format.js";
import { icon } from "./icons.js";

const IMAGE = /^image\/(png|jpeg|gif|webp|avif)$/;

/** A message's `inline_data` or `file_data`. A file that has only an address is named, and never fetched. */
export function fileView({ data, mime_type, file_uri, name = mime_type }) {
  if (data === undefined) return h("span.chip", {}, icon("file"), file_uri);
  // The server sends the alphabet for URLs.
  const base64 = data.replaceAll("-", "+").replaceAll("_", "/");
  const label = `${name}, ${fileSize((base64.replace(/=+$/, "").length * 3) >> 2)}`;
  const save = () => download(`file.${/\w*$/.exec(mime_type)[0].replace("plain", "txt")}`, Uint8Array.from(atob(base64), (byte) => byte.charCodeAt(0)));
  const chip = button(label, save, { glyph: "file", kind: "link.file", title: "Save this file" });
  if (!IMAGE.test(mime_type)) return chip;
  const image = h("img", { src: `data:${mime_type};base64,${base64}`, alt: "An image in the message", onerror: () => image.remove() });
  return h("div.picture", {}, image, chip);
}

/** Have the browser save something. It has no type, so it can never open as a page of this server. */
export function download(name, content) {
  const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  h("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}

/** A browser's `File` as `{name, mime_type, data}`. */
export function readFile(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ name: file.name, mime_type: file.type || "application/octet-stream", data: reader.result.split(",")[1] ?? "" });
    reader.onerror = () => reject(new Error(`${file.name} can't be read.`));
    reader.readAsDataURL(file);
  });
}
