"""Small conversions that every adapter needs to write a request."""

import json
import mimetypes
from base64 import b64encode
from collections.abc import Iterable
from typing import Any

from plait.types import Blob, FunctionResponse, Part


def joined_text(parts: Iterable[Part]) -> str:
    return "\n\n".join(part.text for part in parts if part.text and not part.thought)


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def result_text(result: FunctionResponse) -> str:
    return as_json(result.response)


def is_file(part: Part) -> bool:
    return bool(part.inline_data or part.file_data)


def is_url(file_uri: str) -> bool:
    """Whether a file is named by its address, and not by the id that a provider gave it."""
    return ":" in file_uri


def as_base64(blob: Blob) -> str:
    return b64encode(blob.data).decode()


def data_url(blob: Blob) -> str:
    return f"data:{blob.mime_type};base64,{as_base64(blob)}"


def file_name(blob: Blob) -> str:
    return f"file{mimetypes.guess_extension(blob.mime_type) or ''}"


def without_none(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def encodable(body: dict[str, Any]) -> dict[str, Any]:
    """`body` without lone surrogates: UTF-8 has none, and one in history would fail every later call."""
    text = as_json(body)
    return dict(json.loads(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")))


def sealed(label: str, value: object, text: str | None = None) -> Part:
    """A thought whose signature carries `value`. Only an adapter that knows `label` sends it back."""
    return Part(text=text, thought=True, thought_signature=f"{label}:{json.dumps(value)}".encode())


def unsealed(label: str, part: Part) -> Any:
    """What `sealed` put in `part`, or `None` if it has another label."""
    own_label, _, value = (part.thought_signature or b"").partition(b":")
    return json.loads(value) if part.thought and own_label == label.encode() else None
