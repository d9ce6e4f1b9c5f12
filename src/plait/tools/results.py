"""Converts what a tool returned into JSON for the model, and the images and files that go with it."""

import dataclasses
import re
from collections import deque
from collections.abc import Iterator, Mapping, MappingView
from typing import Any

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, to_jsonable_python

from plait.errors import ToolError
from plait.jsonable import from_numpy
from plait.types import Blob, Content, FileData, Part

__all__: list[str] = []

# A generator may never end, so these bound what is drawn from all those of one result.
MAX_GENERATED_ITEMS = 100_000
MAX_GENERATED_CHARACTERS = 16 * 2**20

_MESSAGE_TYPES: dict[str, type[BaseModel]] = {kind.__name__: kind for kind in (Blob, Content, FileData, Part)}
_COLLECTIONS = (list, tuple, set, frozenset, deque)
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
    "application/pdf": rb"%PDF-",
}


def to_response(result: Any) -> tuple[dict[str, Any], list[Part]]:
    """Return the JSON object that the model is told, and the images and files that were in `result`.

    A short note stands in the JSON where each file was. Raises `ToolError` if the result can't be
    converted, and whatever a generator in it raises.
    """
    converter = _Converter()
    try:
        plain = _to_json(converter.convert(result))
    except RecursionError:
        raise _unusable("it contains itself, or is nested too deeply") from None
    return plain if isinstance(plain, dict) else {"result": plain}, converter.files


class _Converter:
    """Takes the files out of a value, and replaces the types that pydantic can't serialize."""

    def __init__(self) -> None:
        self.files: list[Part] = []
        self._items = 0
        self._characters = 0

    def convert(self, value: Any) -> Any:
        if value is None or type(value) in (int, float, bool):
            return value
        if isinstance(value, str):
            self._characters += len(value)
            return value
        if isinstance(value, bytes | bytearray):
            self._characters += len(value)
            mime_type = _mime_type(value)
            return self._attach(Part.from_bytes(bytes(value), mime_type)) if mime_type else value
        if isinstance(value, Mapping):
            return {from_numpy(key): self.convert(item) for key, item in value.items()}
        if isinstance(value, _COLLECTIONS):
            return [self.convert(item) for item in value]
        if isinstance(value, Iterator | range | MappingView):
            return self._drain(value)
        if message := _as_message(value):
            return self._convert_message(message)
        if fields := {name: item for name, item in _fields(value).items() if _holds_file(item)}:
            return _to_json(value, exclude=set(fields)) | self.convert(fields)
        return value

    def _drain(self, generator: Any) -> list[Any]:
        items = []
        for item in generator:
            items.append(self.convert(item))
            self._items += 1
            if self._items > MAX_GENERATED_ITEMS or self._characters > MAX_GENERATED_CHARACTERS:
                raise _unusable(
                    f"a generator in it gave over {MAX_GENERATED_ITEMS:,} items "
                    f"or {MAX_GENERATED_CHARACTERS:,} characters"
                )
        return items

    def _convert_message(self, message: BaseModel) -> Any:
        match message:
            case Content():
                parts = [self._convert_message(part) for part in message.parts if not part.thought]
                return parts[0] if len(parts) == 1 else parts
            case Blob():
                return self._attach(Part(inline_data=message))
            case FileData():
                return self._attach(Part(file_data=message))
            case Part() if message.inline_data or message.file_data:
                note = self._attach(Part(inline_data=message.inline_data, file_data=message.file_data))
                return f"{message.text}\n{note}" if message.text else note
            case Part(text=str()):
                return self.convert(message.text)
        return _to_json(message, exclude_none=True)

    def _attach(self, part: Part) -> str:
        self.files.append(part)
        if part.file_data:
            return f"[attachment {len(self.files)}: {part.file_data.file_uri}]"
        assert part.inline_data
        self._characters += len(part.inline_data.data)
        return f"[attachment {len(self.files)}: {part.inline_data.mime_type}]"


def _as_message(value: Any) -> BaseModel | None:
    """Return a `Part`, `Content`, `Blob` or `FileData`, also of `google.genai`, as Plait's own type."""
    if isinstance(value, Blob | Content | FileData | Part):
        return value
    kind = _MESSAGE_TYPES.get(type(value).__name__)
    return kind.model_validate(value) if kind and type(value).__module__ == "google.genai.types" else None


def _mime_type(data: bytes | bytearray) -> str | None:
    return next((name for name, signature in _SIGNATURES.items() if re.match(signature, data)), None)


def _fields(value: Any) -> dict[str, Any]:
    """Return the fields that a pydantic model or a dataclass would serialize."""
    if isinstance(value, BaseModel):
        hidden = {name for name, field in type(value).model_fields.items() if field.exclude}
        return {name: item for name, item in value if name not in hidden}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {}


def _holds_file(value: Any) -> bool:
    if isinstance(value, bytes | bytearray):
        return _mime_type(value) is not None
    if isinstance(value, _COLLECTIONS):
        return any(map(_holds_file, value))
    children = value if isinstance(value, Mapping) else _fields(value)
    return _as_message(value) is not None or any(map(_holds_file, children.values()))


def _to_json(value: Any, **options: Any) -> Any:
    def fallback(unknown: Any) -> Any:
        if (plain := from_numpy(unknown)) is unknown:
            raise PydanticSerializationError(f"it holds a value of type {type(unknown).__name__}")
        return plain

    try:
        return to_jsonable_python(
            value, bytes_mode="base64", inf_nan_mode="strings", fallback=fallback, **options
        )
    except (PydanticSerializationError, ValueError, TypeError) as error:
        raise _unusable(f"it is not convertible to JSON ({error})") from None


def _unusable(reason: str) -> ToolError:
    return ToolError(f"The tool ran, but its result is unusable: {reason}.")
