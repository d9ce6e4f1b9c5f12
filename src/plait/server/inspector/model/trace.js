// What ran in one turn, as a tree of spans: nodes, and the model calls, tool calls and nodes within them.
// A span has a period for each stretch of its work between pauses.

const isOver = (span) => ["done", "failed", "rejected"].includes(span.status);
const isWithin = (path, outer) => `${path}/`.startsWith(`${outer}/`);
// Of a node's parallel runs, the one to show.
const URGENCY = ["running", "waiting", "failed", "stopped", "done"];

/** The node names along a path: "/2/research/@0:writer/1/draft|3" gives "research/draft". */
export function nodeKey(path) {
  const segments = path.split("/");
  const names = [];
  for (let at = 1; at < segments.length - 1; at++) {
    if (/^\d+$/.test(segments[at])) names.push(segments[++at].split("|")[0]);
  }
  return names.join("/");
}

export const speakerOf = (event) => `${event.branch ?? ""}/${event.author}`;

export class Trace {
  roots = [];
  /** By `nodeKey`: the latest span of each of the node's runs, by path. */
  nodes = new Map();
  tokens = 0;
  /** In dollars, or NaN if the price of a call is unknown. */
  cost = 0;
  /** Seconds of work so far. The clock stands still while the run is paused or stopped. */
  elapsed = 0;
  #byPath = new Map();
  #open = new Set();
  #origin = null;
  #halted = true;

  /** `elapsed`, with the time since the last event of a run that is under way. */
  get clock() {
    return this.#halted ? this.elapsed : Math.max(this.elapsed, Date.now() / 1000 - this.#origin);
  }

  tick({ timestamp, execution }) {
    if (this.#halted) this.#origin = timestamp - (execution?.duration ?? 0) - this.elapsed;
    this.#halted = false;
    this.elapsed = Math.max(this.elapsed, timestamp - this.#origin);
  }

  /** Take in a lifecycle event, and return its span. */
  record(event) {
    const { execution } = event;
    const span = this.#reach(execution.path, event);
    for (const [name, fact] of Object.entries(execution)) if (fact != null) span.facts[name] = fact;
    span.isGuess = false;
    const called = /^\/@tool\d+:([^/]+)/.exec(span.path.slice(span.parent?.path.length));
    if (called && span.parent) span.parent.agent = called[1];
    if (execution.phase === "start") span.seq = event.seq;
    else this.#finish(span, event);
    return span;
  }

  #finish(span, { execution, actions }) {
    const { phase, duration = 0, error, usage } = execution;
    span.status = phase === "complete" ? "done" : execution.rejected ? "rejected" : "failed";
    // A node that paused reports only the time since its answer.
    const [last, earlier] = [span.periods.at(-1), span.periods.slice(0, -1)];
    // A start may be reported late, or for a later try not at all.
    last.start = Math.max(earlier.at(-1)?.end ?? span.parent?.periods[0].start ?? 0, this.elapsed - duration);
    last.end = this.elapsed;
    span.seconds = secondsOf(earlier) + duration;
    span.delta = actions?.state_delta;
    this.#open.delete(span);
    for (const child of span.children.filter((child) => child.isGuess)) this.#dropGuess(child);
    const tokens = usage?.total_token_count ?? 0;
    this.tokens += tokens;
    if (usage) this.cost += usage.cost ?? NaN;
    for (let holder = span; holder; holder = holder.parent) holder.tokens += tokens;
  }

  #dropGuess(span) {
    span.parent.children.splice(span.parent.children.indexOf(span), 1);
    this.#open.delete(span);
    span.status = "failed";
  }

  /** The run has stopped: what was under way is now "waiting" or "stopped". */
  halt(status) {
    this.#halted = true;
    for (const span of this.#open) {
      if (status === "waiting" && span.status === "stopped") continue;
      span.status = status;
      span.periods.at(-1).end ??= this.elapsed;
    }
  }

  /** The span that raised an interrupt stopped working then, though the run told of it only when all branches had. */
  asked({ path, asked_at }) {
    const period = this.#innermost(path)?.periods.at(-1);
    if (period?.end != null) period.end = Math.max(period.start, Math.min(period.end, asked_at - this.#origin));
  }

  /** The run was resumed, of which no event tells. What had stopped or failed in a node goes on, with its model call. */
  goOn() {
    for (const span of [...this.#byPath.values()]) {
      const unfinished = span.status === "stopped" || (span.status === "failed" && span.kind === "node");
      const parent = this.#byPath.get(span.parent?.path);
      if (unfinished && (!parent || parent.status === "running")) this.#reach(span.path);
    }
  }

  /** An interrupt has its answer. One that an earlier release stored names only its node. */
  wake({ path, node_id }) {
    const spans = path ? [this.#innermost(path)] : [...this.#open].filter((span) => span.kind === "node" && span.name === node_id);
    for (const span of spans) if (span) this.#reach(span.path);
  }

  /** A time or a signal has come, for whatever is not held by one of these `interrupts` or `waits`. */
  wakeAllBut(interrupts, waits) {
    for (const span of [...this.#open]) {
      const isHeld = waits.some((wait) => wait.node_id === span.facts.node_id) || interrupts.some(({ path }) => !path || isWithin(path, span.path));
      if (span.status === "waiting" && !isHeld && span.children.every(isOver)) this.#reach(span.path);
    }
  }

  #innermost(path = "") {
    return [...this.#open].findLast((span) => isWithin(path, span.path));
  }

  /** The running spans of a kind whose events come from this speaker. */
  running(kind, speaker) {
    return [...this.#open].filter((span) => span.kind === kind && span.speaker === speaker && span.status === "running");
  }

  /** Whether this speaker is an agent at work for a tool call. */
  isCalled(speaker) {
    return [...this.#open].some((span) => span.speaker === speaker && /\/@tool\d/.test(span.path));
  }

  /** A node's `status`, its `runs` in the order in which they began, and those of them that are `telling` of that status. */
  visit(key) {
    const runs = [...(this.nodes.get(key)?.values() ?? [])];
    const last = runs.at(-1);
    const current = runs.filter((run) => !isOver(run) || run.step === last.step);
    const status = URGENCY.find((status) => current.some((run) => run.status === status)) ?? "idle";
    return { runs, status, telling: runs.filter((run) => run.status === status) };
  }

  /** The running span at a path. A start is stored only once, so a later try may show only by its effects. */
  #reach(path, event) {
    const parent = this.#parentOf(path);
    const known = this.#byPath.get(path);
    if (known && !isOver(known)) {
      if (known.status !== "running") known.periods.push({ start: this.elapsed });
      return Object.assign(known, { status: "running" });
    }
    const span = { ...(known ? retry(known) : describe(event)), path, parent, status: "running", children: [], tokens: 0, periods: [{ start: this.elapsed }] };
    (parent?.children ?? this.roots).push(span);
    this.#byPath.set(path, span);
    this.#open.add(span);
    if (span.kind === "node") this.nodes.set(span.key, (this.nodes.get(span.key) ?? new Map()).set(path, span));
    // A node that a model call made fail will most likely make that call again.
    const last = known?.children.at(-1);
    if (last?.kind === "model" && last.status === "failed") this.#reach(last.path).isGuess = true;
    return span;
  }

  #parentOf(path) {
    for (let end = path.lastIndexOf("/"); end > 0; end = path.lastIndexOf("/", end - 1)) {
      if (this.#byPath.has(path.slice(0, end))) return this.#reach(path.slice(0, end));
    }
    return null;
  }
}

/** The time that passed while any of these periods went on. */
export function secondsOf(periods) {
  let [sum, reached] = [0, 0];
  for (const { start, end = start } of periods.toSorted((a, b) => a.start - b.start)) {
    sum += Math.max(0, end - Math.max(start, reached));
    reached = Math.max(reached, end);
  }
  return sum;
}

function describe(event) {
  const { path, node_id, tool_name, model_name, step_number } = event.execution;
  const kind = tool_name != null ? "tool" : model_name != null ? "model" : "node";
  return {
    kind,
    name: tool_name ?? model_name ?? node_id,
    author: event.author,
    speaker: speakerOf(event),
    key: nodeKey(path),
    // Tells apart the steps of a nested graph that runs more than once.
    graph: path.split("/").slice(0, -2).join("/"),
    step: step_number,
    isSummary: kind === "model" && /\/summary \d+$/.test(path),
    facts: {},
  };
}

function retry({ kind, name, author, speaker, key, graph, step, isSummary, seq, facts }) {
  return { kind, name, author, speaker, key, graph, step, isSummary, seq, facts: { ...facts, error: null }, again: true };
}
