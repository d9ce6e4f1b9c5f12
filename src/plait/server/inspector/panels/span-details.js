// What went into a node, a model call or a tool call, and what came out.

import { parseOrText } from "../model/json.js";
import { onDemand } from "../parts/controls.js";
import { h } from "../parts/dom.js";
import { fileView } from "../parts/files.js";
import { dollars, plural } from "../parts/format.js";
import { longText, tree } from "../parts/tree.js";

const USAGE = {
  prompt_token_count: "in",
  candidates_token_count: "out",
  cached_content_token_count: "cached",
  cache_write_token_count: "written to the cache",
  thoughts_token_count: "thinking",
};

export function spanDetails(span, app) {
  const { kind, facts, delta, reply, path, seq } = span;
  const json = (text) => text != null && tree(parseOrText(text), 2);
  const { session } = app;
  const readRequest = async () => request(await app.api.call("GET", session.path("requests", seq)));
  const sections = {
    node: () => ({
      Description: facts.node_description && longText(facts.node_description),
      Node: `${facts.node_type}, step ${facts.step_number}`,
      Wrote: delta && Object.keys(delta).length > 0 && tree(delta),
    }),
    model: () => ({
      Model: facts.model_name,
      Instruction: facts.instruction && longText(facts.instruction),
      [facts.message_count > 1 ? `Last of ${facts.message_count} messages` : "Message"]: parts(facts.last_message?.parts),
      // A request may quote an agent's private notes.
      Request: app.isOperator && seq && onDemand("The whole request", readRequest),
      Reply: span.isSummary ? "The summary opens the whole request of the next model call." : parts(reply),
      Tokens: facts.usage && usage(facts.usage),
      Cost: facts.usage && (facts.usage.cost == null ? "Unknown: this model has no price" : dollars(facts.usage.cost)),
      Finish: facts.finish_reason,
    }),
    tool: () => ({ Agent: span.agent, Arguments: json(facts.input_args), Result: json(facts.output_result), Files: span.files?.map(fileView) }),
  }[kind]();
  return list({ ...sections, Path: h("code", {}, path) });
}

function list(sections) {
  const filled = Object.entries(sections).filter(([, value]) => value);
  return h("dl.facts", {}, filled.map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]));
}

function request({ instruction, contents, tools, output_schema, config, tool_choice }) {
  const block = (name, body) => body && h("li", {}, h("small", {}, name), body);
  return h(
    "ol.request",
    {},
    block("instruction", instruction && longText(instruction)),
    contents.map((message) => block(message.role, parts(message.parts))),
    block("tools", tools.length > 0 && tree(Object.fromEntries(tools.map(({ name, ...rest }) => [name, rest])))),
    block("output schema", output_schema && tree(output_schema)),
    block("settings", tree({ ...config, tool_choice })),
  );
}

function parts(all) {
  return all?.map((part) => {
    const { function_call: call, function_response: result } = part;
    if (call) return tree({ [call.name]: call.unparsed_args ?? call.args }, 2);
    if (result) return [tree({ [result.name]: result.response }, 2), parts(result.parts)];
    if (part.text != null) return longText(part.text, part.thought ? "div.text.thought" : "div.text");
    const file = part.inline_data ?? part.file_data;
    return file && fileView(file);
  });
}

function usage(counts) {
  const known = Object.entries(USAGE).filter(([key]) => counts[key]);
  const split = known.map(([key, name]) => `${counts[key].toLocaleString("en")} ${name}`).join(", ");
  return [plural(counts.total_token_count ?? 0, "token"), split].filter(Boolean).join(": ");
}
