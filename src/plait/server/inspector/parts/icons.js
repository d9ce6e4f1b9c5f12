import { svg } from "./dom.js";

const ring = "M8 2a6 6 0 1 0 0 12A6 6 0 0 0 8 2";

// Strokes on a grid of 16.
const PATHS = {
  function: "M11.5 2.5c-2.5 0-3 1-3.3 3l-.8 5c-.3 2-.9 3-3 3M5.5 6.5h5.5",
  llm: "M8 2c.5 3.5 2.5 5.5 6 6-3.5.5-5.5 2.5-6 6-.5-3.5-2.5-5.5-6-6 3.5-.5 5.5-2.5 6-6z",
  agent: "M4.5 5h7a2 2 0 0 1 2 2v4a2 2 0 0 1-2 2h-7a2 2 0 0 1-2-2V7a2 2 0 0 1 2-2zM8 5V2.5M6 8.5v1M10 8.5v1",
  code: "M5.5 4.5 2 8l3.5 3.5M10.5 4.5 14 8l-3.5 3.5",
  knowledge: "M8 4.5C6.5 3 4 3 2 3.5v9c2-.5 4.5-.5 6 1 1.5-1.5 4-1.5 6-1v-9C12 3 9.5 3 8 4.5v9",
  tool: "M9 2 3.5 9H8l-1 5 5.5-7H8z",
  graph: "M6 2h4v3.5H6zM2 10.5h4V14H2zM10 10.5h4V14h-4zM8 5.5V8M4 10.5V8h8v2.5",
  chat: "M3.5 3h9A1.5 1.5 0 0 1 14 4.5V10a1.5 1.5 0 0 1-1.5 1.5H7L4 14v-2.5h-.5A1.5 1.5 0 0 1 2 10V4.5A1.5 1.5 0 0 1 3.5 3z",
  timeline: "M2 4h6M5 8h7M9 12h5",
  state: "M6 2.5C3.5 2.5 5.5 8 2.5 8c3 0 1 5.5 3.5 5.5M10 2.5c2.5 0 .5 5.5 3.5 5.5-3 0-1 5.5-3.5 5.5",
  inbox: "M2 9l2-6h8l2 6v4H2zM2 9h3.5l1 1.5h3l1-1.5H14",
  memory: "M3 4c0-2.5 10-2.5 10 0S3 6.5 3 4v8c0 2.5 10 2.5 10 0V4M3 8c0 2.5 10 2.5 10 0",
  schedules: `${ring}M8 5v3l2 1.5`,
  user: "M8 2.5a2.5 2.5 0 1 0 0 5 2.5 2.5 0 0 0 0-5M3 13.5c.5-4.5 9.5-4.5 10 0",
  running: "M8 2.5A5.5 5.5 0 1 1 2.5 8",
  done: "M3.5 8.5l3 3 6-7",
  failed: `${ring}M8 5v3.5M8 11v.01`,
  waiting: "M6 4v8M10 4v8",
  stopped: "M4.5 4.5h7v7h-7z",
  play: "M5 3.5v9L12.5 8z",
  send: "M8 13V3M3.5 7.5 8 3l4.5 4.5",
  down: "M8 3v10M3.5 8.5 8 13l4.5-4.5",
  plus: "M8 3v10M3 8h10",
  minus: "M3 8h10",
  fit: "M2.5 6V2.5H6M10 2.5h3.5V6M13.5 10v3.5H10M6 13.5H2.5V10",
  left: "M10 3.5 5.5 8l4.5 4.5",
  right: "M6 3.5 10.5 8 6 12.5",
  first: "M12 3.5 7.5 8l4.5 4.5M4 3.5v9",
  last: "M4 3.5 8.5 8 4 12.5M12 3.5v9",
  close: "M4.5 4.5l7 7M11.5 4.5l-7 7",
  rejected: `${ring}M3.8 12.2l8.4-8.4`,
  attach: "M12.5 7.5l-4.6 4.6a2.8 2.8 0 0 1-4-4l5-5a1.9 1.9 0 0 1 2.7 2.7L6.8 10.6a.9.9 0 0 1-1.3-1.3L9.7 5",
  export: "M8 2.5V10M5 7.5l3 3 3-3M3 11.5v2h10v-2",
  fork: "M4.5 2v12M4.5 11c0-4 7-1.5 7-7.5M9.5 5l2-2 2 2",
  edit: "M2.5 13.5l.7-3.2L11 2.5 13.5 5l-7.8 7.8zM9.5 4 12 6.5",
  trash: "M2.5 4.5h11M6 4.5v-2h4v2M4 4.5l.6 9h6.8l.6-9",
  search: "M7 2.5a4.5 4.5 0 1 0 0 9 4.5 4.5 0 0 0 0-9M10.5 10.5l3 3",
  file: "M4 2h5l3.5 3.5V14H4zM9 2v3.5h3.5",
  theme: `${ring}v12M8 5h3.5M8 8h6M8 11h3.5`,
  split: "M2 3h12v10H2zM8.5 3v10",
  menu: "M2.5 4h11M2.5 8h11M2.5 12h11",
};

export function icon(name, attributes) {
  const d = Object.hasOwn(PATHS, name) ? PATHS[name] : PATHS.function;
  return svg(
    "svg",
    { class: "icon", "data-icon": name, viewBox: "0 0 16 16", width: 16, height: 16, "aria-hidden": "true", ...attributes },
    svg("path", { d }),
  );
}
