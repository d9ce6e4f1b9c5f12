// A session's events as turns: what was said in each, and what ran. An event costs the same at any length.

import { speakerOf, Trace } from "./trace.js";

const textOf = (parts, thought) =>
  parts.map((part) => (Boolean(part.thought) === thought && part.text) || "").join("");
const filesOf = (parts) => parts.map((part) => part.inline_data ?? part.file_data).filter(Boolean);
const isSuspended = (status) => status === "paused" || status === "waiting";

/** Whether an event is a person's message, and neither an answer nor one that joins the running turn. */
export const beginsTurn = ({ author, content, custom_metadata }) =>
  author === "user" && !custom_metadata?.steering && !content?.parts.some((part) => part.function_response);

/** A sentence for what the runtime reports in an event's `custom_metadata`, if it is that. */
function noticeOf({ signal_received, signal_dropped, reason, answered_by_default, summary_failed, learned, learning_failed }) {
  if (summary_failed) return `The earlier messages could not be summarised: ${summary_failed}`;
  if (learning_failed) return `Nothing could be learned from this turn: ${learning_failed}`;
  if (learned?.[0]?.fact) return `Learned: ${learned.map(({ fact }) => fact).join(" · ")}`;
  if (signal_received) return `The signal ${signal_received} arrived`;
  if (signal_dropped) return `The signal ${signal_dropped} was dropped: ${reason}`;
  return answered_by_default && "The deadline passed, and the default answer was taken";
}

export class Transcript {
  turns = [];
  /** What the chat shows, of all turns. An item's `version` rises when it changes. */
  items = [];
  /** The `seq` of the first event that it has, and of the last stored one. */
  firstSeq = 0;
  seq = 0;
  /** The session's status by its events, which can't tell of a crash or a fork. */
  status = "new";
  /** The items of the open questions, by id. */
  questions = new Map();
  #drafts = new Map();
  #calls = new Set();
  #answered = [];
  #previous = null;
  #lastTool = null;
  #invocation = null;

  /** Turns that a later one has followed. */
  static ofPast(events) {
    const transcript = new Transcript();
    for (const event of events) transcript.apply(event);
    transcript.#closeTurn();
    return transcript;
  }

  prepend({ turns, items, firstSeq }) {
    Object.assign(this, { firstSeq, turns: turns.concat(this.turns), items: items.concat(this.items) });
  }

  turnOf(seq) {
    return this.turns.findLast((turn) => turn.seq <= seq);
  }

  apply(event) {
    if (event.seq == null) return this.#apply(event);
    if (event.seq <= this.seq) return;
    this.seq = event.seq;
    this.firstSeq ||= event.seq;
    this.#apply(event);
    this.#previous = event;
    if (this.#turn) this.#turn.lastSeq = event.seq;
  }

  #apply(event) {
    const parts = event.content?.parts ?? [];
    const answers = parts.map((part) => part.function_response).filter(Boolean);
    if (event.outcome === "blocked" && event.invocation_id !== this.#invocation) return this.#blockedInput(event, parts);
    this.#invocation = event.invocation_id;
    const steers = event.author === "user" && event.custom_metadata?.steering;
    if (!this.turns.length || beginsTurn(event)) this.#beginTurn(event, parts);
    if (event.outcome) return this.#end(event, parts);
    if (this.status !== "running" && !isSuspended(this.status)) this.goOn();
    this.status = this.#turn.status = "running";
    this.#turn.trace.tick(event);
    if (steers) this.#add("user", { text: textOf(parts, false), files: filesOf(parts), steers });
    else if (event.author === "user") this.#answered = answers.map((answer) => this.#answer(answer, event.answered_by));
    else if (event.execution) this.#execution(event);
    else if (event.partial) this.#piece(event, parts);
    else this.#whole(event, parts);
  }

  /** The run has stopped, or is found to have. */
  halt(status) {
    this.status = status;
    if (!this.#turn) return;
    this.#turn.status = status;
    this.#turn.trace.halt(isSuspended(status) ? "waiting" : "stopped");
    for (const speaker of this.#drafts.keys()) this.#leaveDraft(speaker, status !== "completed" && !isSuspended(status));
    if (["completed", "cancelled", "blocked"].includes(status)) this.#withdrawQuestions();
  }

  /** The run is found to have been resumed. */
  goOn() {
    if (!isSuspended(this.status)) this.#turn?.trace.goOn();
    this.status = "running";
    if (this.#turn) this.#turn.status = "running";
  }

  /** The run is under way, and of its sleeps and signals only `waits` have not ended. */
  endWaitsBut(waits) {
    this.#turn?.trace.wakeAllBut([...this.questions.values()].map((item) => item.interrupt), waits);
  }

  /** Pieces may have been missed, so what was streamed waits for its whole text. */
  dropDrafts() {
    for (const draft of this.#drafts.values()) this.#remove(draft);
    this.#drafts.clear();
  }

  get #turn() {
    return this.turns.at(-1);
  }

  #add(kind, fields) {
    const item = { kind, turn: this.#turn, version: 0, ...fields };
    this.items.push(item);
    return item;
  }

  #remove(item) {
    this.items.splice(this.items.lastIndexOf(item), 1);
  }

  #change(item, fields) {
    return Object.assign(item, fields, { version: item.version + 1 });
  }

  #closeTurn() {
    if (this.#turn && !["completed", "failed", "blocked"].includes(this.status)) this.halt("cancelled");
    this.#withdrawQuestions();
    for (const known of [this.#drafts, this.#calls]) known.clear();
  }

  #beginTurn(event, parts) {
    this.#closeTurn();
    const text = event.author === "user" ? textOf(parts, false) : "";
    this.turns.push({ text, seq: this.seq, lastSeq: this.seq, timestamp: event.timestamp, trace: new Trace() });
    if (event.author === "user") this.#add("user", { text, files: filesOf(parts), timestamp: event.timestamp });
  }

  #withdrawQuestions() {
    for (const item of this.questions.values()) this.#change(item, { withdrawn: true });
    this.questions.clear();
  }

  #answer({ id, response }, by) {
    const item = this.questions.get(id);
    if (!item) return;
    this.questions.delete(id);
    this.#turn.trace.wake(item.interrupt);
    return this.#change(item, { answer: response, by });
  }

  #execution(event) {
    const span = this.#turn.trace.record(event);
    const { phase } = event.execution;
    if ((span.kind === "tool" || span.isSummary) && !this.#calls.has(span)) {
      this.#calls.add(span);
      this.#add(span.isSummary ? "summary" : "tool", { span });
    }
    if (span.kind === "tool") this.#lastTool = span;
    if (span.kind === "node" && phase === "complete") this.#leaveDraft(span.speaker, false);
    // A reply is stored just before the end of its call. A call that the user doesn't see has none.
    const said = this.#previous && speakerOf(this.#previous) === span.speaker && this.#previous.content;
    if (span.kind === "model" && phase === "complete" && said?.role === "model") span.reply = said.parts;
  }

  #piece(event, parts) {
    const speaker = speakerOf(event);
    if (!this.#drafts.has(speaker)) this.#drafts.set(speaker, this.#addText(event));
    const draft = this.#drafts.get(speaker);
    // Parallel runs of one node share an author, so their pieces can't be told apart.
    const { trace } = this.#turn;
    const mixed = draft.mixed || ["model", "node"].some((kind) => trace.running(kind, speaker).length > 1);
    const [text, thought] = [draft.text + textOf(parts, false), draft.thought + textOf(parts, true)];
    this.#change(draft, { streaming: true, mixed, text: mixed ? "" : text, thought: mixed ? "" : thought });
  }

  #whole(event, parts) {
    const speaker = speakerOf(event);
    const draft = event.content && this.#drafts.get(speaker);
    if (draft) this.#drafts.delete(speaker);
    const fields = { text: textOf(parts, false), thought: textOf(parts, true), files: filesOf(parts) };
    const hasBody = fields.text || fields.thought || fields.files.length;
    if (hasBody) {
      const item = draft ?? this.#addText(event);
      this.#change(item, { ...fields, streaming: false, mixed: false, interrupted: event.interrupted });
    } else if (draft) this.#remove(draft);
    // A tool's result is stored just after the end of its call.
    const returned = filesOf(parts.flatMap((part) => part.function_response?.parts ?? []));
    if (returned.length && this.#lastTool) this.#lastTool.files = returned;
    if (event.custom_metadata?.answered_by_default) for (const item of this.#answered) if (item) item.isDefault = true;
    const target = event.actions?.transfer_to_agent;
    if (target) this.#add("notice", { text: `${event.author} handed over to ${target}` });
    const notice = event.custom_metadata && noticeOf(event.custom_metadata);
    if (notice) this.#add("notice", { text: notice });
    else if (event.custom_metadata) this.#add("data", { author: event.author, value: event.custom_metadata });
  }

  #addText(event) {
    const { author, branch } = event;
    return this.#add("text", { author, branch, isCalled: this.#turn.trace.isCalled(speakerOf(event)), text: "", thought: "", files: [] });
  }

  /** Streamed text that never came whole stays in view, though a reload won't bring it back. */
  #leaveDraft(speaker, interrupted) {
    const draft = this.#drafts.get(speaker);
    if (!draft) return;
    this.#drafts.delete(speaker);
    // A node that runs again streams its text again, but only the first whole one is stored.
    if ((draft.text || draft.thought) && !this.#wasSaid(draft.text)) this.#change(draft, { streaming: false, interrupted });
    else this.#remove(draft);
  }

  #end(event, parts) {
    const { outcome, interrupt } = event;
    if (this.status === "running") this.#turn.trace.tick(event);
    this.halt(outcome);
    if (interrupt && !this.questions.has(interrupt.id)) {
      this.questions.set(interrupt.id, this.#add("question", { interrupt }));
      this.#turn.trace.asked(interrupt);
    }
    if (outcome === "failed") this.#add("error", { code: event.error_code, text: event.error_message });
    if (outcome === "cancelled") this.#add("notice", { text: "The run was cancelled" });
    if (outcome === "stalled") this.#add("notice", { text: "The server stopped during the run" });
    if (outcome === "waiting") this.#add("wait", { until: event.wake_at });
    if (outcome === "blocked") this.#showBlock(event, parts, "A middleware blocked the turn");
    if (outcome !== "completed") return;
    const text = textOf(parts, false);
    if (text && !this.#wasSaid(text)) this.#change(this.#addText(event), { text, interrupted: event.interrupted });
    this.#add("end", { answered: Boolean(text) });
  }

  /** Only the reply to such a message is stored. A turn that has not ended stays as it is. */
  #blockedInput(event, parts) {
    if (!["running", "paused", "waiting", "stalled"].includes(this.status)) {
      this.#beginTurn(event, parts);
      this.halt("blocked");
    }
    this.#showBlock(event, parts, "A middleware blocked the message, which was not stored");
  }

  #showBlock(event, parts, notice) {
    this.#add("notice", { text: notice });
    this.#change(this.#addText(event), { text: textOf(parts, false) });
  }

  #wasSaid(text) {
    for (let at = this.items.length - 1; this.items[at]?.turn === this.#turn; at--) {
      const item = this.items[at];
      if (item.kind === "text" && !item.streaming && !item.isCalled && item.text.trim() === text.trim()) return true;
    }
    return false;
  }
}
