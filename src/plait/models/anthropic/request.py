"""A request as the body of a call to the messages API."""

from typing import Any

from plait.models.fitting.request import FittedRequest
from plait.models.fitting.schemas import FittedTool
from plait.models.messages import as_base64, is_url, result_text, unsealed, without_none
from plait.types import Content, Part

# The label of a thought that is a signed or redacted block.
THINKING_BLOCK = "anthropic"
_DEFAULT_MAX_TOKENS = 8192
_THINKING_TYPES = ("thinking", "redacted_thinking")


def messages_body(model_name: str, request: FittedRequest) -> dict[str, Any]:
    config = request.config
    system = [{"type": "text", "text": text}] if (text := request.instruction.strip()) else []
    tools = [_tool(tool) for tool in request.tools]
    messages = [_message(turn) for turn in request.contents]
    if "cache_control" not in request.profile.unsupported_fields:
        _mark_for_cache(system or tools, messages)
    mode = _thinking(request, messages)
    level = config.thinking_config.thinking_level if config.thinking_config else None
    choices = {"auto": None, "none": {"type": "none"}, "required": {"type": "any"}}
    return without_none(
        model=model_name,
        messages=messages,
        stream=True,
        system=system or None,
        tools=tools or None,
        tool_choice=choices.get(request.tool_choice, {"type": "tool", "name": request.tool_choice}),
        # The limit is required, and must exceed the budget for thinking.
        max_tokens=config.max_output_tokens or _DEFAULT_MAX_TOKENS + (mode or {}).get("budget_tokens", 0),
        temperature=config.temperature,
        top_p=config.top_p,
        top_k=config.top_k,
        stop_sequences=config.stop_sequences or None,
        thinking=mode,
        output_config=without_none(effort=None if level == "none" else level, format=_format(request))
        or None,
    )


def _mark_for_cache(preamble: list[dict[str, Any]], messages: list[dict[str, Any]]) -> None:
    """Mark where later requests will still be the same: after the preamble, the earlier turns, and all.

    The next turn drops this one's thoughts and recalled notes, so it matches only up to the second mark.
    """
    earlier_turns = messages[: _turn_start(messages)]
    for blocks in (preamble, *(it[-1]["content"] for it in (earlier_turns, messages) if it)):
        if markable := [block for block in blocks if block.get("type") not in _THINKING_TYPES]:
            markable[-1]["cache_control"] = {"type": "ephemeral"}


def _turn_start(messages: list[dict[str, Any]]) -> int:
    """The position of the last message of the user's that is more than tool results."""
    inputs = (
        position
        for position, message in enumerate(messages)
        if message["role"] == "user" and message["content"][-1]["type"] != "tool_result"
    )
    return max(inputs, default=0)


def _thinking(request: FittedRequest, messages: list[dict[str, Any]]) -> dict[str, Any] | None:
    config, profile = request.config.thinking_config, request.profile
    if config is None:
        return None
    if config.thinking_level == "none":
        return {"type": profile.thinking_off}
    display = {None: None, True: "summarized", False: "omitted"}[config.include_thoughts]
    display = None if "display" in profile.unsupported_fields else display
    if (config.thinking_budget or 0) <= 0:
        return without_none(type="adaptive", display=display)
    # With a budget, the API refuses a forced call, and a tool loop that did not begin with a thought.
    first_reply = None
    for message in reversed(messages):
        if message["role"] == "assistant":
            first_reply = message
        elif message["content"][0]["type"] != "tool_result":
            break
    began_without = first_reply is not None and first_reply["content"][0]["type"] not in _THINKING_TYPES
    if began_without or request.tool_choice not in ("auto", "none"):
        request.changes.append(
            "it doesn't think in a tool loop that was forced, or that began without thinking"
        )
        return None
    return without_none(type="enabled", budget_tokens=config.thinking_budget, display=display)


def _strict(schema: dict[str, Any]) -> dict[str, Any]:
    """The SDK moves the keywords that this API can't enforce into descriptions."""
    from anthropic import transform_schema

    return transform_schema(schema)


def _tool(tool: FittedTool) -> dict[str, Any]:
    schema = _strict(tool.parameters) if tool.strict else tool.parameters
    return without_none(
        name=tool.name, description=tool.description, input_schema=schema, strict=tool.strict or None
    )


def _format(request: FittedRequest) -> dict[str, Any] | None:
    output = request.output
    if output and output.strict and output.schema:
        return {"type": "json_schema", "schema": _strict(output.schema)}
    return None


def _message(turn: Content) -> dict[str, Any]:
    blocks = [_block(part) for part in turn.parts]
    return {"role": "assistant" if turn.role == "model" else "user", "content": list(filter(None, blocks))}


def _block(part: Part) -> dict[str, Any] | None:
    if part.thought:
        # Only a signed thought is accepted, and only exactly as it came.
        block = unsealed(THINKING_BLOCK, part)
        return {**block, "thinking": part.text or ""} if block and block["type"] == "thinking" else block
    if call := part.function_call:
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.args}
    if result := part.function_response:
        text = result_text(result)
        files = list(filter(None, map(_block, result.parts or ())))
        return {
            "type": "tool_result",
            "tool_use_id": result.id,
            "content": [{"type": "text", "text": text}, *files] if files else text,
            "is_error": list(result.response) == ["error"],
        }
    if blob := part.inline_data:
        return _file(blob.mime_type, type="base64", media_type=blob.mime_type, data=as_base64(blob))
    if file := part.file_data:
        if is_url(file.file_uri):
            return _file(file.mime_type or "image/", type="url", url=file.file_uri)
        return _file(file.mime_type or "image/", type="file", file_id=file.file_uri)
    return {"type": "text", "text": part.text} if part.text and part.text.strip() else None


def _file(mime_type: str, **source: str) -> dict[str, Any]:
    return {"type": "image" if mime_type.startswith("image/") else "document", "source": source}
