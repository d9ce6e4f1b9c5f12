"""What real providers refuse, for `ModelServer(check=...)`.

Shapes come from the SDKs' types. The other rules, and their wording, follow the providers' documentation and
public bug reports. Nothing here reads Plait's profiles.
"""

import json
import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

from plait.models import AnthropicModel, OpenAIModel
from tests.support.model_server import Http, ModelServer
from tests.support.sdk_types import mismatch

_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_PICTURES = "png|jpeg|gif|webp"


@dataclass
class Provider:
    """A model at a provider. `sampling` is "always", "without thinking" or "never"."""

    model_name: str
    base_url: str
    levels: tuple = _LEVELS
    thinks: bool = False
    sampling: str = "always"
    forcible: bool = True
    call_id: str = ".+"
    takes: tuple = ()
    rules: list = field(default_factory=list)

    def __call__(self, path, body):
        kind = _messages if "/messages" in path else _responses if "/responses" in path else _chat
        for rule in (kind, *self.rules):
            for problem in rule(self, body):
                if problem:
                    return Http(400, {"error": {"type": "invalid_request_error", "message": problem}})
        return None

    def connect(self, *, known=True, default="Hi", **options):
        """A model and its server. Unless `known`, its name and address tell nothing of the provider."""
        server = ModelServer(default=default, check=self)
        server.close()
        adapter = AnthropicModel if "anthropic" in self.base_url else OpenAIModel
        name, url = (self.model_name, self.base_url) if known else ("house-model", server.origin)
        return adapter(name, "key", url, {"http_client": server.http_client()}, **options), server


def _subschemas(schema):
    yield schema
    named = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
    for child in [*named, *schema.get("anyOf", ()), schema.get("items")]:
        if isinstance(child, dict):
            yield from _subschemas(child)


def _schema(schema, where, *, strict, all_required=True):
    if schema.get("type") != "object" or schema.keys() & {"anyOf", "oneOf", "allOf", "enum", "not"}:
        yield f"Invalid schema for {where}: schema must have type 'object' and no 'anyOf' at the top level."
    for node in _subschemas(schema):
        if node.get("type") == "array" and "items" not in node:
            yield f"Invalid schema for {where}: array schema missing items."
        if not strict:
            continue
        if banned := node.keys() & {"default", "oneOf", "uniqueItems", "prefixItems"}:
            yield f"Invalid schema for {where}: {banned} is not permitted."
        if "$ref" in node and len(node) > 1:
            yield f"Invalid schema for {where}: $ref cannot have keywords."
        if node.get("type") == "object" and node.get("additionalProperties") is not False:
            yield f"Invalid schema for {where}: 'additionalProperties' is required to be false."
        if all_required and set(node.get("properties", ())) != set(node.get("required", ())):
            yield f"Invalid schema for {where}: 'required' must include every key in properties."


def _calls(provider, calls):
    for (call_id, name), times in Counter(calls).items():
        if not re.fullmatch(provider.call_id, call_id, re.ASCII):
            yield f"Tool call id was {call_id} but must match {provider.call_id}."
        if not re.fullmatch("[a-zA-Z0-9_-]{1,64}", name):
            yield "Invalid 'messages[1].tool_calls[0].function.name': string does not match pattern."
        if times > 1 or [it for it, _ in calls].count(call_id) > 1:
            yield "The ids of calls must be unique."


def _openai_settings(provider, body, effort, output, tools, prompt):
    if effort and not provider.levels:
        yield "Unrecognized request argument supplied: reasoning_effort"
    if effort and effort not in provider.levels:
        yield f"Unsupported value: 'reasoning_effort' does not support {effort!r}. Supported: {provider.levels}."
    if provider.sampling != "always" and (effort != "none" if effort else provider.thinks):
        for name in sorted(body.keys() & {"temperature", "top_p", "presence_penalty", "stop"}):
            yield f"Unsupported parameter: '{name}' is not supported with this model."
    if "tool_choice" in body and not tools:
        yield "'tool_choice' is only allowed when 'tools' are specified."
    for tool in tools:
        yield from _schema(tool["parameters"], f"function '{tool['name']}'", strict=tool.get("strict"))
    if "schema" in output:
        yield from _schema(output["schema"], "response_format 'output'", strict=output.get("strict"))
    if output.get("type") == "json_object" and "json" not in json.dumps(prompt).lower():
        yield "'messages' must contain the word 'json' to use 'response_format' of type 'json_object'."
    is_openai = provider.base_url.endswith("openai.com/v1")
    if is_openai and re.search(rf'"data:(image/(?!{_PICTURES})|video/)', json.dumps(prompt)):
        yield "You uploaded an unsupported image or file."


def _chat(provider, body):
    from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

    yield mismatch(body, CompletionCreateParamsStreaming, extra=provider.takes)
    messages, output = body["messages"], body.get("response_format", {})
    tools = [tool["function"] for tool in body.get("tools", ())]
    output = output.get("json_schema", output)
    yield from _openai_settings(provider, body, body.get("reasoning_effort"), output, tools, messages)
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    yield from _calls(provider, [(call["id"], call["function"]["name"]) for call in calls])
    waiting = []
    for message in [*messages, {"role": "end", "content": "."}]:
        if message["role"] == "tool":
            if message["tool_call_id"] not in waiting:
                yield "Messages with role 'tool' must be a response to a preceding message with 'tool_calls'."
            waiting.remove(message["tool_call_id"])
            continue
        if waiting:
            yield "An assistant message with 'tool_calls' must be followed by tool messages."
        if not (message["content"] or message.get("tool_calls")):
            yield "A message must have either content or tool_calls."
        waiting = [call["id"] for call in message.get("tool_calls", ())]
    if messages[-1]["role"] == "assistant":
        yield "Expected last role User or Tool."


def _responses(provider, body):
    from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

    yield mismatch(body, ResponseCreateParamsStreaming)
    items, effort = body["input"], body.get("reasoning", {}).get("effort")
    output = body.get("text", {}).get("format", {})
    yield from _openai_settings(provider, body, effort, output, body.get("tools", ()), items)
    if body.get("max_output_tokens", 16) < 16:
        yield "Invalid 'max_output_tokens': integer below minimum value."
    calls = [(it["call_id"], it["name"]) for it in items if it.get("type") == "function_call"]
    yield from _calls(provider, calls)
    if [it for it, _ in calls] != [it["call_id"] for it in items if it.get("type") == "function_call_output"]:
        yield "No tool output found for a function call."
    for item, following in pairwise([*items, {}]):
        if item.get("type") == "reasoning":
            if body.get("store") is False and not item.get("encrypted_content"):
                yield f"Item with id '{item['id']}' not found. Items are not persisted when `store` is false."
            if following.get("type") not in ("reasoning", "function_call", "message"):
                yield "An item of type 'reasoning' was provided without its required following item."


def _messages(provider, body):
    from anthropic.types.message_create_params import MessageCreateParamsStreaming

    yield mismatch(body, MessageCreateParamsStreaming, extra=("temperature", "top_p", "top_k"))
    messages = body["messages"]
    blocks = [block for message in messages for block in message["content"]]
    uses = [(it["id"], it["name"]) for it in blocks if it["type"] == "tool_use"]
    yield from _calls(provider, uses)
    yield from _claude_settings(provider, body)
    if uses and "tools" not in body:
        yield "Requests which include `tool_use` or `tool_result` blocks must define `tools`."
    if [it["role"] for it in messages] != (["user", "assistant"] * len(messages))[
        : len(messages) // 2 * 2 + 1
    ]:
        yield "messages: roles must alternate, and begin and end with the user."
    if not all(it["content"] for it in messages) or any(not it.get("text", ".").strip() for it in blocks):
        yield "messages: content must be non-empty, and text must not be only whitespace."
    for before, message in pairwise([{"content": []}, *messages]):
        asked = [it["id"] for it in before["content"] if it["type"] == "tool_use"]
        answered = [it["tool_use_id"] for it in message["content"] if it["type"] == "tool_result"]
        if asked != answered or any(it["type"] != "tool_result" for it in message["content"][: len(asked)]):
            yield "`tool_use` ids were found without `tool_result` blocks immediately after."
    if json.dumps(body).count('"cache_control"') > 4:
        yield "A maximum of 4 blocks with cache_control may be provided."
    for position, tool in enumerate(body.get("tools", ())):
        yield from _schema(
            tool["input_schema"], f"tools.{position}", strict=tool.get("strict"), all_required=False
        )
    if sum("strict" in tool for tool in body.get("tools", ())) > 20:
        yield "Too many strict tools."


def _claude_settings(provider, body):
    thinking, effort = body.get("thinking", {}), body.get("output_config", {}).get("effort")
    mode = thinking.get("type", "adaptive" if provider.thinks else "disabled")
    if mode not in provider.takes:
        if mode == "adaptive":
            yield "adaptive thinking is not supported on this model"
        yield f'"thinking.type.{mode}" is not supported for this model. It takes {provider.takes}.'
    if effort and effort not in provider.levels:
        yield f"output_config.effort: Input should be one of {provider.levels}"
    for name in sorted(body.keys() & {"temperature", "top_p", "top_k"}):
        if provider.sampling == "never":
            yield f"`{name}` is deprecated for this model."
        if mode in ("enabled", "adaptive"):
            yield f"`{name}` must be unset when thinking is enabled."
    if {"temperature", "top_p"} <= body.keys():
        yield "`temperature` and `top_p` cannot both be specified for this model."
    forced = body.get("tool_choice", {}).get("type") in ("any", "tool")
    if forced and not provider.forcible:
        yield "tool_choice: forcing tool use is not supported for this model."
    if mode == "enabled":
        if forced:
            yield "Thinking may not be enabled when tool_choice forces tool use."
        if not 1024 <= thinking["budget_tokens"] < body["max_tokens"]:
            yield "`max_tokens` must be greater than `thinking.budget_tokens`."
        first_reply = None
        for message in body["messages"]:
            if message["role"] == "assistant":
                first_reply = first_reply or message
            elif message["content"][0]["type"] != "tool_result":
                first_reply = None
        if first_reply and "thinking" not in first_reply["content"][0]["type"]:
            yield "Expected `thinking` or `redacted_thinking` at the start of the final assistant turn."


def _openai_reasoner(provider, body):
    if "max_tokens" in body:
        yield "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead."
    effort = body.get("reasoning_effort")
    if "messages" in body and "tools" in body and (effort != "none" if effort else provider.thinks):
        yield "Function tools with reasoning_effort are not supported here. Use /v1/responses."


def _deepseek(provider, body):
    if any(it.get("tool_calls") and "reasoning_content" not in it for it in body["messages"]):
        yield "The `reasoning_content` in the thinking mode must be passed back to the API."
    if body.get("tool_choice", "none") != "none" and body.get("reasoning_effort") != "none":
        yield "Thinking mode does not support this tool_choice"


def _mistral(provider, body):
    if ("tool", "user") in pairwise(it["role"] for it in body["messages"]):
        yield "Unexpected role 'user' after role 'tool'"


def _gemini(provider, body):
    if any("extra_content" not in it["tool_calls"][0] for it in body["messages"] if it.get("tool_calls")):
        yield "Function call is missing a thought_signature in functionCall parts."


def _gemma(provider, body):
    roles = [it["role"] for it in body["messages"]]
    if "system" in roles:
        yield "System role not supported"
    if roles[0] != "user" or any(one == other != "tool" for one, other in pairwise(roles)):
        yield "Conversation roles must alternate user/assistant/user/assistant/..."


def _openai(name, levels, **facts):
    reasoner = {"sampling": "without thinking", "rules": [_openai_reasoner]} if levels else {}
    return Provider(name, "https://api.openai.com/v1", levels, call_id=".{1,40}", **reasoner, **facts)


def _claude(name, modes, levels=_LEVELS[2:], **facts):
    return Provider(name, "https://api.anthropic.com", levels, call_id=r"[\w-]+", takes=modes, **facts)


_LENIENT = ("reasoning", "reasoning_content", "reasoning_details", "extra_content", "top_k")
_NEW_CLAUDE = {"thinks": True, "sampling": "never"}
PROVIDERS = {
    provider.model_name: provider
    for provider in (
        _openai("gpt-4.1", ()),
        _openai("gpt-5.4-mini", ("none", *_LEVELS[2:6])),
        _openai("gpt-6-luna", ("none", *_LEVELS[2:]), thinks=True),
        _openai("gpt-6.3-astra", _LEVELS[2:], thinks=True),
        _claude("claude-haiku-4-5", ("enabled", "disabled"), ()),
        _claude("claude-sonnet-4-6", ("enabled", "adaptive", "disabled"), ("low", "medium", "high", "max")),
        _claude("claude-sonnet-5", ("adaptive", "disabled"), **_NEW_CLAUDE),
        _claude("claude-sonnet-5-5", ("adaptive", "between_tools"), forcible=False, **_NEW_CLAUDE),
        _claude("claude-opus-5-5", ("adaptive",), forcible=False, **_NEW_CLAUDE),
        Provider("openai/gpt-oss-120b", "https://api.groq.com/openai/v1", _LEVELS[2:5], takes=("reasoning",)),
        Provider("deepseek-flash", "https://api.deepseek.com", takes=_LENIENT, rules=[_deepseek]),
        Provider(
            "mistral-large-latest", "https://api.mistral.ai/v1", call_id="[a-zA-Z0-9]{9}", rules=[_mistral]
        ),
        Provider(
            "gemini-3-pro",
            "https://generativelanguage.googleapis.com/v1beta/openai",
            takes=_LENIENT,
            rules=[_gemini],
        ),
        Provider("google/gemma-2-9b-it", "http://localhost:8000/v1", takes=_LENIENT, rules=[_gemma]),
    )
}
