// Files in messages: showing them, saving them, and reading those that a person attaches.

import { button } from "./controls.js";
import { h } from "./dom.js";
import { clip, fileSize, spelled } from "./format.js";
import { icon } from "./icons.js";

const IMAGE = /^image\/(png|jpeg|gif|webp|avif)$/;
const OFFICE = "application/vnd.openxmlformats-officedocument";
// Whoever made a file chose its type, so only a known type gives a saved file its ending.
const ENDINGS = new Map([
  ...["image/png", "image/jpeg", "image/gif", "image/webp", "image/avif", "audio/wav", "audio/ogg", "audio/flac", "video/mp4", "video/webm"].map(bySubtype),
  ...["text/csv", "text/html", "text/xml", "application/xml", "application/json", "application/pdf", "application/zip"].map(bySubtype),
  ["image/svg+xml", "svg"],
  ["audio/mpeg", "mp3"],
  ["text/markdown", "md"],
  [`${OFFICE}.wordprocessingml.document`, "docx"],
  [`${OFFICE}.spreadsheetml.sheet`, "xlsx"],
  [`${OFFICE}.presentationml.presentation`, "pptx"],
]);

function bySubtype(type) {
  return [type, type.split("/")[1]];
}

/** A message's `inline_data` or `file_data`. A file that has only an address is named, and never fetched. */
export function fileView({ data, mime_type, file_uri }) {
  if (data === undefined) return h("span.chip", {}, icon("file"), file_uri);
  // The server sends the alphabet for URLs.
  const base64 = data.replaceAll("-", "+").replaceAll("_", "/");
  const type = mime_type.split(";")[0].trim().toLowerCase();
  const ending = ENDINGS.get(type) ?? (type.startsWith("text/") ? "txt" : undefined);
  const label = `${ending?.toUpperCase() ?? clip(spelled(type), 60)} file, ${fileSize((base64.replace(/=+$/, "").length * 3) >> 2)}`;
  const save = () => download(`file.${ending ?? "bin"}`, Uint8Array.from(atob(base64), (byte) => byte.charCodeAt(0)));
  const chip = button(label, save, { glyph: "file", kind: "link.file", title: "Save this file" });
  if (!IMAGE.test(type)) return chip;
  const image = h("img", { src: `data:${type};base64,${base64}`, alt: "An image in the message", onerror: () => image.remove() });
  return h("div.picture", {}, image, chip);
}

/** Have the browser save something. It has no type, so it can never open as a page of this server. */
export function download(name, content) {
  const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  h("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}

/** A browser's `File` as `{name, mime_type, data}`. */
export async function readFile(file) {
  const data = await readBase64(file);
  // A browser has no type for most source code, logs and settings, and a model takes no file of an unknown type.
  const guess = async () => (/[\0\ufffd]/.test(await file.text()) ? "application/octet-stream" : "text/plain");
  return { name: spelled(file.name), mime_type: file.type || (await guess()), data };
}

function readBase64(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(",")[1] ?? "");
    reader.onerror = () => reject(new Error(`${file.name} can't be read.`));
    reader.readAsDataURL(file);
  });
}
