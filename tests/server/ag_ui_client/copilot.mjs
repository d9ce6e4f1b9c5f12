// Holds one CopilotKit core, as a page does. Each line of input is what a user does, and each line of output is
// what the page then has. A line with `url` opens a new page.

import { createInterface } from "node:readline";

process.env.COPILOTKIT_TELEMETRY_DISABLED = "true";
// Nothing but the test's own server can be reached, and any other attempt fails the test.
const { fetch } = globalThis;
globalThis.fetch = (url, options) => {
  if (String(url) === agent.url) return fetch(url, options);
  errors.push(`A request to ${url} was stopped.`);
  return Promise.reject(new Error("Stopped."));
};
const print = console.log;
console.log = console.error;

const { CopilotKitCore, ɵgetAgentInterruptState: interruptState } = await import("@copilotkit/core");
// The versions that CopilotKit itself uses.
const { HttpAgent } = await import("./node_modules/@copilotkit/core/node_modules/@ag-ui/client/dist/index.mjs");
const { z } = await import("./node_modules/@copilotkit/core/node_modules/zod/index.js");

let core, agent, events, errors, ran, stopAt;

function open({ url, headers, tools = [], context = [] }) {
  agent = new HttpAgent({ url, threadId: "s" });
  agent.subscribe({
    onEvent({ event }) {
      events.push(event);
      if (stopAt && event.delta === stopAt) core.stopAgent({ agent });
    },
  });
  core = new CopilotKitCore({ headers, agents__unsafe_dev_only: { default: agent }, tools: tools.map(tool) });
  core.subscribe({ onError: ({ error }) => void errors.push(error.message) });
  context.forEach((each) => core.addContext(each));
}

function tool({ name, result, error, state, followUp }) {
  async function handler(args) {
    ran.push([name, args]);
    if (state) agent.setState({ ...agent.state, ...state });
    if (error) throw new Error(error);
    return result;
  }
  return { name, description: `The page's ${name}.`, parameters: z.object({ what: z.string() }), handler, followUp };
}

// What the hook `useInterrupt` does as its buttons are pressed. A null cancels.
function decide(payloads) {
  const state = interruptState(agent);
  const decision = agent.pendingInterrupts
    .map(({ id }, at) => (payloads[at] === null ? state.cancel(id, agent.messages) : state.resolve(payloads[at], id, agent.messages)))
    .at(-1);
  for (const result of decision.toolResults) agent.addMessage({ id: crypto.randomUUID(), role: "tool", ...result });
  return decision.resume;
}

for await (const line of createInterface({ input: process.stdin })) {
  const step = JSON.parse(line);
  [events, errors, ran, stopAt] = [[], [], [], step.stop_at];
  if (step.url) open(step);
  if (step.state) agent.setState({ ...agent.state, ...step.state });
  if (step.say) agent.addMessage({ id: crypto.randomUUID(), role: "user", content: step.say });
  // The Regenerate button cuts the thread back to a user's message.
  if (step.regenerate) {
    const message = agent.messages.findLast(({ content }) => content === step.regenerate);
    agent.setMessages(agent.messages.slice(0, agent.messages.indexOf(message) + 1));
  }
  const resume = step.decide ? decide(step.decide) : step.resume;
  const { result } = await core.runAgent({ agent, resume });
  const { messages, state, pendingInterrupts: interrupts } = agent;
  print(JSON.stringify({ result, errors, events, ran, messages, state, interrupts }));
}
