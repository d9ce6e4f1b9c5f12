// Where a graph's nodes and edges go. A nested graph is laid out first, and is then one large node.

import { Graph, layout } from "../vendor/dagre.js";

export const START = "__start__";
export const END = "__end__";
// The target of a route that may lead to any node.
export const ANY = "__any__";

export const NODE_HEIGHT = 42;
const PADDING = 12;
const RANK_GAP = 30;

/**
 * `options` has the `direction`, the `nestedDirection`, the keys of `collapsed` nodes,
 * and `widthOf(node)` and `labelWidth(text)`. Boxes are given by their top left corner, within the graph that holds them.
 */
export function arrange(shape, options, prefix = "") {
  const edges = shape.edges.map((edge) => ({ ...edge, target: edge.target ?? ANY }));
  if (edges.some((edge) => edge.target === ANY)) {
    // Nodes that nothing else leads to would float beside the start.
    const unreached = shape.nodes.filter(({ id }) => !edges.some((edge) => edge.target === id));
    edges.push(...unreached.map(({ id }) => ({ source: ANY, target: id, conditional: true })));
  }
  const terminals = [START, END, ANY].filter((id) => edges.some((edge) => edge.source === id || edge.target === id));
  const boxes = [
    ...terminals.map((id) => ({ id, terminal: true, ...terminalSize(id, prefix) })),
    ...shape.nodes.map((node) => box(node, prefix + node.id, options)),
  ];
  // The library keeps nodes in plain objects, so it gets numbers in place of names such as "constructor".
  const places = new Map(boxes.map(({ id }, index) => [id, `n${index}`]));
  const graph = new Graph({ multigraph: true });
  graph.setGraph({ rankdir: options.direction, nodesep: 18, edgesep: 12, ranksep: RANK_GAP });
  for (const { id, width, height } of boxes) graph.setNode(places.get(id), { width, height });
  const ends = (edge, index) => [places.get(edge.source), places.get(edge.target), `e${index}`];
  edges.forEach((edge, index) => {
    const [from, to, name] = ends(edge, index);
    graph.setEdge(from, to, edge.label ? { width: options.labelWidth(edge.label), height: 16, labelpos: "c" } : {}, name);
  });
  layout(graph);
  const placed = boxes.map((one) => {
    const { x, y } = graph.node(places.get(one.id));
    return { ...one, x: x - one.width / 2, y: y - one.height / 2 };
  });
  const [along, across] = options.direction === "TB" ? ["y", "x"] : ["x", "y"];
  const centre = ({ id }) => graph.node(places.get(id));
  // The arrow keys visit nodes in this order.
  placed.sort((a, b) => centre(a)[along] - centre(b)[along] || a[across] - b[across]);
  const byId = new Map(placed.map((one) => [one.id, one]));
  const routed = edges.map((edge, index) => {
    const { points, x, y } = graph.edge(...ends(edge, index));
    return { ...edge, x, y, path: route(points, byId.get(edge.source), byId.get(edge.target), options.direction, edge.label) };
  });
  return { prefix, boxes: placed, edges: routed, width: graph.graph().width, height: graph.graph().height };
}

function terminalSize(id, prefix) {
  if (id === ANY) return { width: 72, height: 22 };
  return prefix ? { width: 10, height: 10 } : { width: 46, height: 22 };
}

function box(node, key, options) {
  const plain = { id: node.id, key, node, width: options.widthOf(node), height: NODE_HEIGHT };
  if (!node.agent?.graph || options.collapsed.has(key)) return plain;
  const inner = arrange(node.agent.graph, { ...options, direction: options.nestedDirection }, `${key}/`);
  const width = Math.max(plain.width, inner.width + 2 * PADDING);
  const height = NODE_HEIGHT + inner.height + 2 * PADDING;
  return { ...plain, width, height, inner: { ...inner, x: (width - inner.width) / 2, y: NODE_HEIGHT + PADDING } };
}

/** An SVG path through the library's points that leaves and enters its nodes along the direction of flow. */
function route(points, source, target, direction, label) {
  const [along, across, length, breadth] = direction === "TB" ? ["y", "x", "height", "width"] : ["x", "y", "width", "height"];
  const at = (a, b) => (direction === "TB" ? `${b} ${a}` : `${a} ${b}`);
  const curve = ([a0, b0], [a1, b1]) => `C${at((a0 + a1) / 2, b0)} ${at((a0 + a1) / 2, b1)} ${at(a1, b1)}`;
  const middle = (one) => one[across] + one[breadth] / 2;
  if (source === target) {
    const [centre, side] = [source[along] + source[length] / 2, source[across] + source[breadth]];
    return `M${at(centre + 9, side)}C${at(centre + 22, side + 24)} ${at(centre - 22, side + 24)} ${at(centre - 9, side + 1)}`;
  }
  const forward = source[along] < target[along];
  const bends = points.slice(1, -1).map((point) => [point[along], point[across]]);
  // An edge back keeps to one side, apart from those that lead on.
  const port = (one, [, near]) => middle(one) + (forward ? 0 : (Math.sign(near - middle(one)) * one[breadth]) / 4);
  const first = [source[along] + (forward ? source[length] : 0), port(source, bends[0])];
  const last = [target[along] + (forward ? -1 : target[length] + 1), port(target, bends.at(-1))];
  // The points lie by turns between two ranks and within one. An edge bends only between them, clear of nodes.
  const lanes = [first, ...bends.filter((_, index) => index % 2), last].map(([, lane]) => lane);
  const reach = (forward ? 1 : -1) * (RANK_GAP / 2);
  const curves = bends.filter((_, index) => index % 2 === 0).map(([gap, lane], index) => {
    const [from, to] = [lanes[index], lanes[index + 1]];
    const [start, end] = [gap - reach, index === lanes.length - 2 ? gap + reach * 0.6 : gap + reach];
    if (!label) return `L${at(start, from)}${curve([start, from], [end, to])}`;
    // A label widens its gap, and the edge must pass through it.
    const [before, after] = [index ? [start, from] : first, index < lanes.length - 2 ? [end, to] : [last[0] - reach * 0.4, to]];
    return `L${at(...before)}${curve(before, [gap, lane])}${curve([gap, lane], after)}`;
  });
  return `M${at(...first)}${curves.join("")}L${at(...last)}`;
}

/** Whether a turn went along an edge. Events name only nodes, so this is read from the steps at which they ran. */
export function wasTaken(edge, drawing, trace, finished) {
  const runs = (id) => trace.visit(drawing.prefix + id).runs;
  const steps = (id) => new Set(runs(id).map((run) => `${run.graph} ${run.step}`));
  if (edge.source === START) return runs(edge.target).some((run) => run.step === 1);
  if (edge.source === ANY) return runs(edge.target).length > 0;
  const done = runs(edge.source).filter((run) => run.status === "done");
  if (!edge.conditional) return done.length > 0 && (edge.target === END ? trace.visit(drawing.prefix + edge.source).status === "done" : runs(edge.target).length > 0);
  const leadsTo = (id, from = done) => {
    const next = steps(id);
    return from.some((run) => next.has(`${run.graph} ${run.step + 1}`));
  };
  if (edge.target !== END && edge.target !== ANY) return leadsTo(edge.target);
  const others = drawing.edges.filter((other) => other.source === edge.source).map((other) => other.target);
  const nodes = drawing.boxes.map(({ id }) => id);
  if (edge.target === ANY) return nodes.some((id) => !others.includes(id) && leadsTo(id));
  const exits = others.includes(ANY) ? nodes : others;
  return finished && done.length > 0 && !exits.some((id) => leadsTo(id, done.slice(-1)));
}
