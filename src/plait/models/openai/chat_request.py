"""A request as the body of a chat completion."""

from collections.abc import Callable, Iterator
from typing import Any

from plait.models.fitting.request import FittedRequest
from plait.models.fitting.schemas import FittedTool, OutputFormat
from plait.models.messages import (
    as_base64,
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
from plait.models.profiles import AUDIO_FORMATS, ModelProfile
from plait.models.think_tags import TAGGED
from plait.types import Content, Part

# The labels of thoughts that came as `reasoning_details`, and in the field `reasoning`.
DETAILS, REASONING = "openai", "reasoning"


def chat_body(model_name: str, request: FittedRequest) -> dict[str, Any]:
    config, profile = request.config, request.profile
    choice: Any = request.tool_choice
    if choice not in ("auto", "none", "required"):
        choice = {"type": "function", "function": {"name": choice}}
    body = without_none(
        model=model_name,
        messages=list(chat_messages(request, lambda turn: _assistant(turn, profile), _content_part)),
        stream=True,
        stream_options={"include_usage": True},
        tools=[tool_definition(tool) for tool in request.tools] or None,
        tool_choice=None if choice == "auto" else choice,
        response_format=request.output and _response_format(request.output),
        temperature=config.temperature,
        top_p=config.top_p,
        top_k=config.top_k,
        stop=config.stop_sequences or None,
        presence_penalty=config.presence_penalty,
        frequency_penalty=config.frequency_penalty,
        seed=config.seed,
        reasoning_effort=config.thinking_config and config.thinking_config.thinking_level,
        **{profile.max_tokens_field: config.max_output_tokens},
    )
    return _supported(body, profile)


def chat_messages(
    request: FittedRequest,
    assistant: Callable[[Content], dict[str, Any]],
    content_part: Callable[[Part], dict[str, Any]],
) -> Iterator[dict[str, Any]]:
    """Messages in the layout of this API, which LangChain takes too."""
    if request.instruction:
        yield {"role": "system", "content": request.instruction}
    for turn in request.contents:
        if turn.role == "model":
            yield assistant(turn)
            continue
        results, parts = turn.get_function_responses(), []
        for result in results:
            text = "\n\n".join(filter(None, (result_text(result), joined_text(result.parts or ()))))
            yield {"role": "tool", "tool_call_id": result.id, "content": text}
            # A tool's message holds only text, so its files follow as the user's.
            if files := [part for part in result.parts or () if is_file(part)]:
                parts += [Part(text=f"The tool {result.name} returned, for the call {result.id}:"), *files]
        parts += [part for part in turn.parts if not part.function_response]
        if results and parts and not request.profile.user_after_tool:
            yield {"role": "assistant", "content": "OK."}
        if any(map(is_file, parts)):
            yield {"role": "user", "content": [content_part(part) for part in parts]}
        elif parts:
            yield {"role": "user", "content": joined_text(parts)}


def tool_definition(tool: FittedTool) -> dict[str, Any]:
    function = without_none(
        name=tool.name, description=tool.description, parameters=tool.parameters, strict=tool.strict or None
    )
    return {"type": "function", "function": function}


def _supported(fields: dict[str, Any], profile: ModelProfile) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in profile.unsupported_fields}


def _response_format(output: OutputFormat) -> dict[str, Any]:
    if output.schema is None:
        return {"type": "json_object"}
    schema = without_none(name="output", schema=output.schema, strict=output.strict or None)
    return {"type": "json_schema", "json_schema": schema}


def _assistant(turn: Content, profile: ModelProfile) -> dict[str, Any]:
    calls = [
        without_none(
            id=call.id,
            type="function",
            # Unparsed arguments go back as `{}`: servers parse this field, and fail on broken JSON.
            function={"name": call.name, "arguments": as_json(call.args)},
            extra_content=_signature(part),
        )
        for part in turn.parts
        if (call := part.function_call)
    ]
    message: dict[str, Any] = {"role": "assistant", "content": joined_text(turn.parts)}
    if calls and profile.placeholder_signature:
        calls[0].setdefault("extra_content", {"google": {"thought_signature": profile.placeholder_signature}})
    for part in turn.parts:
        if part.thought:
            _add_thought(message, part)
        elif not part.function_call and (signature := _signature(part)):
            message.setdefault("extra_content", signature)
    if calls:
        message |= {
            "content": message["content"] or None,
            "tool_calls": [_supported(it, profile) for it in calls],
        }
        if profile.required_reasoning_field:
            message.setdefault(profile.required_reasoning_field, "")
    return _supported(message, profile)


def _add_thought(message: dict[str, Any], part: Part) -> None:
    """A thought goes back where it came. One that another API has signed is left out."""
    if tag := unsealed(TAGGED, part):
        message["content"] = f"<{tag}>{part.text}</{tag}>\n\n{message['content']}"
    elif details := unsealed(DETAILS, part):
        message["reasoning_details"] = message.get("reasoning_details", []) + details
    elif part.text and (unsealed(REASONING, part) or not part.thought_signature):
        field = "reasoning" if part.thought_signature else "reasoning_content"
        message[field] = message.get(field, "") + part.text


def _signature(part: Part) -> dict[str, Any] | None:
    if not part.thought_signature:
        return None
    return {"google": {"thought_signature": part.thought_signature.decode(errors="replace")}}


def _content_part(part: Part) -> dict[str, Any]:
    if blob := part.inline_data:
        if audio := AUDIO_FORMATS.get(blob.mime_type):
            return {"type": "input_audio", "input_audio": {"data": as_base64(blob), "format": audio}}
        if blob.mime_type.startswith("image/"):
            return {"type": "image_url", "image_url": {"url": data_url(blob)}}
        return {"type": "file", "file": {"filename": file_name(blob), "file_data": data_url(blob)}}
    if file := part.file_data:
        if not is_url(file.file_uri):
            return {"type": "file", "file": {"file_id": file.file_uri}}
        return {"type": "image_url", "image_url": {"url": file.file_uri}}
    return {"type": "text", "text": part.text}
