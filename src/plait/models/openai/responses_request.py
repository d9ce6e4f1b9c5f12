"""A request as the body of a call to the Responses API. Each call has the whole history, and stores nothing."""

from collections.abc import Iterator
from typing import Any

from plait.models.fitting.request import FittedRequest
from plait.models.fitting.schemas import OutputFormat
from plait.models.messages import (
    as_json,
    data_url,
    file_name,
    is_file,
    is_url,
    joined_text,
    result_text,
    unsealed,
    without_none,
)
from plait.models.profiles import ModelProfile
from plait.types import Content, Part, ThinkingConfig

# The label of a thought that is a reasoning item.
REASONING_ITEM = "responses"
_LEAST_OUTPUT_TOKENS = 16


def responses_profile(profile: ModelProfile) -> ModelProfile:
    """`profile` within what this API has: fewer settings, no audio, and files by address."""
    chat_only = {"top_k", "stop_sequences", "presence_penalty", "frequency_penalty", "seed"}
    kinds = [kind for kind in profile.file_types if not kind.startswith("audio/")]
    file_types = ("image/", "application/") if "" in kinds else tuple(kinds)
    facts = {"unsupported_settings": profile.unsupported_settings | chat_only}
    return profile.model_copy(update=facts | {"file_types": file_types, "url_types": file_types})


def responses_body(model_name: str, request: FittedRequest) -> dict[str, Any]:
    config, unsupported = request.config, request.profile.unsupported_fields
    thinking = config.thinking_config or ThinkingConfig()
    summary = "auto" if thinking.include_thoughts and "summary" not in unsupported else None
    choice: Any = request.tool_choice
    if choice not in ("auto", "none", "required"):
        choice = {"type": "function", "name": choice}
    tools = [
        # This API makes a tool strict unless it is told not to.
        {"type": "function", "name": it.name, "description": it.description}
        | {"parameters": it.parameters, "strict": it.strict}
        for it in request.tools
    ]
    # Not `instructions`: the newest models put that field after the input, where it is never cached.
    items = [{"role": "system", "content": request.instruction}] if request.instruction else []
    for turn in request.contents:
        items += _model_items(turn) if turn.role == "model" else _user_items(turn)
    may_reason = request.profile.thinking_levels != () and "include" not in unsupported
    return without_none(
        model=model_name,
        input=items,
        stream=True,
        store=False,
        include=["reasoning.encrypted_content"] if may_reason else None,
        tools=tools or None,
        tool_choice=None if choice == "auto" else choice,
        text=request.output and {"format": _format(request.output)},
        temperature=config.temperature,
        top_p=config.top_p,
        max_output_tokens=output_limit(request),
        reasoning=without_none(effort=thinking.thinking_level, summary=summary) or None,
    )


def output_limit(request: FittedRequest) -> int | None:
    limit = request.config.max_output_tokens
    return limit and max(limit, _LEAST_OUTPUT_TOKENS)


def _format(output: OutputFormat) -> dict[str, Any]:
    if output.schema is None:
        return {"type": "json_object"}
    return {"type": "json_schema", "name": "output", "schema": output.schema, "strict": output.strict}


def _model_items(turn: Content) -> Iterator[dict[str, Any]]:
    # What a model says ahead of its calls is no final answer, and it does worse if told that it was.
    phase = {"phase": "commentary"} if turn.get_function_calls() else {}
    waiting: list[dict[str, Any]] = []
    for part in turn.parts:
        if part.thought:
            waiting += filter(None, [unsealed(REASONING_ITEM, part)])
            continue
        if call := part.function_call:
            item = {
                "type": "function_call",
                "call_id": call.id,
                "name": call.name,
                "arguments": as_json(call.args),
            }
        elif part.text:
            item = {"type": "message", "role": "assistant", "content": part.text, **phase}
        else:
            continue
        # A reasoning item is refused unless the item that it led to follows.
        yield from [*waiting, item]
        waiting = []


def _user_items(turn: Content) -> Iterator[dict[str, Any]]:
    for result in turn.get_function_responses():
        output = _content([Part(text=result_text(result)), *(result.parts or ())])
        yield {"type": "function_call_output", "call_id": result.id, "output": output}
    if parts := [part for part in turn.parts if not part.function_response]:
        yield {"role": "user", "content": _content(parts)}


def _content(parts: list[Part]) -> str | list[dict[str, Any]]:
    return [_content_part(part) for part in parts] if any(map(is_file, parts)) else joined_text(parts)


def _content_part(part: Part) -> dict[str, Any]:
    if blob := part.inline_data:
        if blob.mime_type.startswith("image/"):
            return {"type": "input_image", "image_url": data_url(blob), "detail": "auto"}
        return {"type": "input_file", "filename": file_name(blob), "file_data": data_url(blob)}
    if file := part.file_data:
        by_address = is_url(file.file_uri)
        if file.mime_type.startswith("image/") if file.mime_type else by_address:
            return {
                "type": "input_image",
                "image_url" if by_address else "file_id": file.file_uri,
                "detail": "auto",
            }
        return {"type": "input_file", "file_url" if by_address else "file_id": file.file_uri}
    return {"type": "input_text", "text": part.text}
