"""A2A's parts as Plait's messages and answers, and back."""

import mimetypes
from collections.abc import Sequence
from typing import Any

from a2a import types
from a2a.utils.errors import ContentTypeNotSupportedError
from google.protobuf.json_format import MessageToDict

from plait.errors import InvalidArgument
from plait.events import Interrupt
from plait.jsonable import as_text, jsonable
from plait.limits import MAX_MESSAGE_PARTS
from plait.runtime import text_answers
from plait.server.disclosure import question
from plait.sessions import Session
from plait.types import Content, Part

INTERRUPT_ID = "interrupt_id"
# From here on, a double can't tell a whole number from its neighbours.
_INEXACT = 2**53
# Protobuf reads messages up to 100 deep, and each level of an object takes three.
_MAX_DEPTH = 28


def content_of(message: types.Message) -> Content:
    """The message that begins a task. The agent gets a data part as JSON text."""
    return Content(role="user", parts=[_input(part) for part in _parts(message)])


def answers_of(message: types.Message, session: Session) -> dict[str, dict[str, Any]]:
    """The answers in a message, by the id of their interrupt. Each part answers one."""
    waiting, answers = {each.id: each for each in session.interrupts}, {}
    # While another branch runs, a part without an id may be a repeat of the answer that began it.
    needs_ids = len(waiting) > 1 or session.status != "paused"
    ids = ", ".join(waiting)
    for part in _parts(message):
        if INTERRUPT_ID not in part.metadata and needs_ids:
            raise InvalidArgument(
                f"Say which interrupt this answers, of {ids}: put {INTERRUPT_ID} in each part's metadata."
            )
        id = as_text(MessageToDict(part.metadata).get(INTERRUPT_ID, ids))
        if id not in waiting:
            raise InvalidArgument(f"This task has no open interrupt {id!r:.130}. It waits for {ids}.")
        if id in answers:
            raise InvalidArgument(f"Two parts answer {id}. Send one text or data part for each interrupt.")
        answers[id] = _answer(part, waiting[id])
    return answers


def parts_of(content: Content | None) -> list[types.Part]:
    """The text, files and answers in a message, without a model's thoughts and tool calls."""
    parts = []
    for part in content.parts if content else ():
        if part.text and not part.thought:
            parts.append(text_part(part.text))
        elif blob := part.inline_data:
            parts.append(types.Part(raw=blob.data, media_type=blob.mime_type))
        elif file := part.file_data:
            parts.append(types.Part(url=file.file_uri, media_type=file.mime_type))
        elif given := part.function_response:
            parts.append(data_part(given.response, {INTERRUPT_ID: given.id}))
    return parts


def question_parts(interrupt: Interrupt) -> list[types.Part]:
    """An interrupt as text, for a person or a model, and as data, for a program."""
    lines, about = [question(interrupt)], {INTERRUPT_ID: interrupt.id}
    if interrupt.response_schema:
        lines.append(f"Answer with JSON that fits this schema: {as_text(interrupt.response_schema)}")
    if interrupt.approvers:
        lines.append(f"Only {', '.join(interrupt.approvers)} may answer.")
    return [text_part("\n".join(lines), about), data_part(interrupt, about)]


def text_part(text: str, metadata: dict[str, Any] | None = None) -> types.Part:
    return types.Part(text=jsonable(text), metadata=metadata)


def data_part(data: object, metadata: dict[str, Any] | None = None) -> types.Part:
    part = types.Part(media_type="application/json", metadata=metadata)
    part.data.struct_value.SetInParent()
    part.data.struct_value.update(_for_protobuf(jsonable(data), _MAX_DEPTH))
    return part


def _for_protobuf(value: Any, depth: int) -> Any:
    """The value, with JSON text in place of what protobuf would round or refuse."""
    if isinstance(value, dict) and depth:
        return {key: _for_protobuf(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list) and depth:
        return [_for_protobuf(item, depth - 1) for item in value]
    is_unfit = isinstance(value, dict | list) or (isinstance(value, int) and abs(value) >= _INEXACT)
    return as_text(value) if is_unfit else value


def _parts(message: types.Message) -> Sequence[types.Part]:
    if message.role != types.Role.ROLE_USER:
        raise InvalidArgument("A client's message must have the role of the user.")
    if len(message.parts) > MAX_MESSAGE_PARTS:
        raise InvalidArgument(
            f"A message may have at most {MAX_MESSAGE_PARTS:,} parts, not {len(message.parts):,}."
        )
    return message.parts


def _input(part: types.Part) -> Part:
    media_type = part.media_type or mimetypes.guess_type(part.filename)[0]
    if part.text:
        return Part(text=part.text)
    if part.HasField("data"):
        return Part(text=as_text(_data(part)))
    if part.url:
        try:
            return Part.from_uri(part.url, media_type)
        except ValueError:
            raise InvalidArgument("The url of a part is not a URL.") from None
    if not part.raw:
        raise InvalidArgument("A part is empty. Give it text, data, raw or url.")
    if media_type is None:
        raise ContentTypeNotSupportedError("A raw part needs a mediaType, or a filename that tells it.")
    return Part.from_bytes(part.raw, media_type)


def _answer(part: types.Part, interrupt: Interrupt) -> dict[str, Any]:
    if part.text:
        return text_answers.parse(interrupt, part.text)
    if part.HasField("data") and isinstance(data := _data(part), dict):
        return data
    raise InvalidArgument("An answer is a text part, or a data part that holds an object.")


def _data(part: types.Part) -> Any:
    try:
        return _with_whole_numbers(MessageToDict(part.data))
    except InvalidArgument:
        raise
    except ValueError as error:
        raise InvalidArgument(f"A data part is not JSON: {error}.") from None


def _with_whole_numbers(value: Any) -> Any:
    """A2A carries each number as a double, so a client's 3 arrives as 3.0."""
    if isinstance(value, dict):
        return {key: _with_whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_whole_numbers, value))
    if isinstance(value, bool) or not isinstance(value, int | float):
        return value
    if abs(value) >= _INEXACT:
        raise InvalidArgument(f"A data part can't carry {value:g} exactly. Send the JSON in a text part.")
    return int(value) if value == int(value) else value
