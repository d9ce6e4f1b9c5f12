// A reply's Markdown. Its tokens become elements of a fixed few kinds, so a model can't load an image or draw a control.

import markdownIt from "../vendor/markdown-it.js";
import { h } from "./dom.js";
import { clip, spelled } from "./format.js";
import { longText } from "./tree.js";

// A reply that streams is parsed anew for each frame.
const MAX_LENGTH = 50_000;
const TAGS = new Set(["p", "ul", "ol", "li", "blockquote", "em", "strong", "s", "table", "thead", "tbody", "tr", "th", "td"]);
// These turn the text after them around, a link's host included.
const REORDERING = /[\u202a-\u202e\u2066-\u2069]/g;
// A tag is recognised only so that it is shown exactly as it was written.
const parser = markdownIt({ html: true, breaks: true }).disable("html_block");

export function markdown(text) {
  if (text.length > MAX_LENGTH) return longText(text);
  return fill(h("div.text.markdown", { dir: "auto" }), parser.parse(text, {}));
}

function fill(root, tokens) {
  const open = [root];
  for (const token of tokens) {
    if (token.hidden) continue;
    if (token.type === "inline") fill(open.at(-1), token.children);
    else if (token.nesting === 0) open.at(-1).append(leaf(token));
    else if (token.nesting > 0) open.push(open.at(-1).appendChild(container(token)));
    else finish(open.pop());
  }
  return root;
}

function container(token) {
  if (token.type === "link_open") return link(token.attrGet("href"));
  if (token.type === "heading_open") return h("p.heading", { role: "heading", "aria-level": 4 });
  // The page's policy forbids the style attribute, in which a column's alignment comes.
  const attributes = { start: token.attrGet("start"), "data-align": token.attrGet("style")?.split(":")[1] };
  return h(TAGS.has(token.tag) ? token.tag : "span", attributes);
}

function leaf(token) {
  const text = spelled(token.content, REORDERING);
  if (token.type === "code_inline") return h("code", {}, text);
  if (token.type === "fence" || token.type === "code_block") return h("pre", {}, h("code", {}, text));
  if (token.type === "softbreak" || token.type === "hardbreak") return h("br");
  if (token.type === "hr") return h("hr");
  if (token.type !== "image") return text;
  const image = h("span", {}, link(token.attrGet("src"), `Image: ${text || "untitled"}`));
  finish(image.firstChild);
  return image;
}

/** Only a whole web address makes a link: any other could lead to a route of this server, or run code. */
function link(address, text) {
  const isWeb = /^https?:\/\//i.test(address) && URL.canParse(address);
  return isWeb ? h("a", { href: address, target: "_blank", rel: "noopener noreferrer" }, text) : h("span", { "data-address": address }, text);
}

/** A link says where it leads, unless its text is its address and begins with the host. */
function finish(element) {
  const address = element.getAttribute("href") ?? element.dataset.address;
  const isPlain = element.textContent === address && !element.username && !element.password;
  if (address && !isPlain) element.after(" ", h("small", { dir: "ltr" }, `(${element.host ?? clip(address, 100)})`));
}
