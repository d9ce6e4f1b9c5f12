// The graph, with each node lit by what it did in the turn that is shown.

import { ANY, arrange, END, NODE_HEIGHT, START, wasTaken } from "../model/layout.js";
import { secondsOf, Trace } from "../model/trace.js";
import { iconButton } from "../parts/controls.js";
import { h, roving, setText, show, svg } from "../parts/dom.js";
import { clip, duration } from "../parts/format.js";
import { icon } from "../parts/icons.js";
import { Viewport } from "../parts/viewport.js";

const TERMINALS = { [START]: "start", [END]: "end", [ANY]: "any node" };
// Of the graph and of those nested in it. A later pair is used only if it shows the graph clearly larger.
const DIRECTIONS = [["TB", "TB"], ["LR", "LR"], ["TB", "LR"], ["LR", "TB"]];
const NOTHING = new Trace();

export function graphPanel(root, app) {
  const layer = svg("g");
  const frame = svg("svg", { class: "canvas", role: "group", "aria-label": "Nodes" }, arrows(), layer);
  const viewport = new Viewport(frame, layer);
  const tools = h(
    "div.zoom",
    {},
    iconButton("minus", "Zoom out", () => viewport.zoom(0.8)),
    iconButton("plus", "Zoom in", () => viewport.zoom(1.25)),
    iconButton("fit", "Fit the graph", () => viewport.fit()),
  );
  show(root, frame, tools);
  const settle = roving(frame, '[role="button"]');
  const collapsed = new Set();
  const pen = document.createElement("canvas").getContext("2d");
  const measure = (text, font) => {
    pen.font = `${font} ${getComputedStyle(root).fontFamily}`;
    return Math.ceil(pen.measureText(text).width);
  };
  const sizes = {
    collapsed,
    widthOf: (node) => Math.max(84, measure(titleOf(node), "600 13px")) + (node.agent?.graph ? 72 : 46),
    labelWidth: (text) => measure(clip(text, 24), "11px") + 8,
  };
  let about, choices, drawn, lights = [];

  function draw() {
    if (!about) return;
    const isFlat = about.graph.nodes.every((node) => !node.agent?.graph);
    choices ??= DIRECTIONS.slice(0, isFlat ? 2 : 4).map(([direction, nestedDirection]) => arrange(about.graph, { ...sizes, direction, nestedDirection }));
    const best = choices.reduce((a, b) => (viewport.scaleFor(b) > viewport.scaleFor(a) * 1.2 ? b : a));
    if (choices.includes(drawn) && !viewport.fitted) return;
    if (best !== drawn) {
      lights = [];
      show(layer, drawing(best));
      drawn = best;
      light();
      settle();
    }
    viewport.fit(best);
  }

  function drawing(placed) {
    return [placed.edges.map((one) => edge(one, placed)), placed.boxes.map((box) => (box.terminal ? terminal(box, placed) : node(box)))];
  }

  function edge(one, placed) {
    const width = one.label && sizes.labelWidth(one.label);
    const label = one.label && [
      svg("rect", { x: one.x - width / 2, y: one.y - 8, width, height: 16, rx: 8 }),
      svg("text", { x: one.x, y: one.y }, clip(one.label, 24)),
    ];
    const names = { "data-source": placed.prefix + one.source, "data-target": placed.prefix + one.target };
    const element = svg("g", { class: one.conditional ? "edge conditional" : "edge", ...names }, svg("path", { d: one.path }), label);
    lights.push((trace, status) => {
      const finished = placed.prefix ? trace.visit(placed.prefix.slice(0, -1)).status === "done" : status === "completed";
      element.classList.toggle("taken", wasTaken(one, placed, trace, finished));
    });
    return element;
  }

  function terminal({ id, x, y, width, height }, placed) {
    const label = (id === ANY || !placed.prefix) && svg("text", { x: x + width / 2, y: y + height / 2 }, TERMINALS[id]);
    return svg("g", { class: "terminal", "aria-hidden": "true" }, svg("rect", { x, y, width, height, rx: height / 2 }), label);
  }

  function node({ key, node, x, y, width, height, inner }) {
    const [caption, badge] = [svg("text", { class: "caption", x: 34, y: 30 }), svg("g", { class: "badge", transform: `translate(${width - 3} 3)` })];
    const face = svg(
      "g",
      { class: "face", ...pressable(() => app.showNode(key)) },
      svg("title", {}, describe(node)),
      svg("rect", { width, height, rx: 9 }),
      icon(node.agent?.graph ? "graph" : node.type, { x: 11, y: (NODE_HEIGHT - 16) / 2 }),
      svg("text", { class: "title", x: 34, y: 15 }, titleOf(node)),
      caption,
    );
    const element = svg(
      "g",
      { class: inner ? "node nested" : "node", "data-node": key, transform: `translate(${x} ${y})` },
      face,
      node.agent?.graph && fold(key, node, width),
      inner && svg("g", { transform: `translate(${inner.x} ${inner.y})` }, drawing(inner)),
      badge,
    );
    lights.push((trace) => {
      const visit = trace.visit(key);
      const { status } = visit;
      setText(caption, status === "idle" ? (node.agent?.graph ? "graph" : node.type) : captionOf(visit));
      element.classList.toggle("selected", app.selected?.key === key);
      if (element.dataset.status === status) return;
      element.dataset.status = status;
      face.ariaLabel = `${titleOf(node)}, ${status === "idle" ? "not run" : status}`;
      show(badge, status !== "idle" && [svg("circle", { r: 8 }), icon(status, { x: -5.5, y: -5.5, width: 11, height: 11 })]);
    });
    return element;
  }

  function fold(key, node, width) {
    const open = !collapsed.has(key);
    const toggle = () => {
      collapsed[open ? "add" : "delete"](key);
      choices = null;
      draw();
      frame.querySelector(`[data-node="${CSS.escape(key)}"] > .fold`).focus();
      settle();
    };
    return svg(
      "g",
      { class: "fold", transform: `translate(${width - 32} 10)`, "aria-label": `Nodes of ${node.id}`, "aria-expanded": String(open), ...pressable(toggle) },
      svg("rect", { width: 22, height: 22, rx: 6 }),
      icon(open ? "minus" : "plus", { x: 4, y: 4, width: 14, height: 14 }),
    );
  }

  function light() {
    for (const one of lights) one(app.turn?.trace ?? NOTHING, app.turn?.status);
  }

  new ResizeObserver(draw).observe(root);
  return () => {
    if (about === app.about.value) return light();
    [about, choices] = [app.about.value, null];
    draw();
  };
}

const titleOf = (node) => clip(node.label, 28);

/** Parallel runs overlap, so their time is that which passed, and not their sum. */
function captionOf({ status, runs, telling }) {
  if (runs.length === 1) return status === "done" ? duration(runs[0].seconds) : status;
  if (status !== "done") return `${telling.length} of ${runs.length} ${status}`;
  return `${duration(secondsOf(runs.flatMap((run) => run.periods)))} ×${runs.length}`;
}

function describe({ id, description, agent, model }) {
  const { name, tools } = model ?? agent?.model ?? {};
  const subAgents = agent?.sub_agents.map((one) => one.name).join(", ");
  const lines = [id, description ?? agent?.description, name && `Model: ${name}`, tools?.length && `Tools: ${tools.join(", ")}`];
  return [...lines, subAgents && `Sub-agents: ${subAgents}`].filter(Boolean).join("\n");
}

function pressable(act) {
  const onkeydown = (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    act();
  };
  return { role: "button", onclick: act, onkeydown };
}

function arrows() {
  const head = (id) =>
    svg(
      "marker",
      { id, viewBox: "0 0 8 8", refX: 7, refY: 4, markerWidth: 7, markerHeight: 7, markerUnits: "userSpaceOnUse", orient: "auto" },
      svg("path", { d: "M0 .5 8 4 0 7.5z" }),
    );
  return svg("defs", {}, head("arrow"), head("arrow-taken"));
}
