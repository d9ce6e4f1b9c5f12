"""Converts an MCP tool's result: into text for a program, and into text, data and files for a model."""

import base64
import json
import mimetypes
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from plait.types import Part

if TYPE_CHECKING:
    from mcp.types import ContentBlock


def as_text(block: "ContentBlock") -> str:
    if block.type == "text":
        return block.text
    if block.type == "resource_link":
        return f"[link to {block.name}: {block.uri}] {block.description or ''}".rstrip()
    if block.type == "resource":
        return getattr(block.resource, "text", f"[binary resource, not shown: {block.resource.uri}]")
    return f"[{block.type}, not shown: {block.mime_type}]"


def for_model(blocks: Sequence["ContentBlock"], structured: Any) -> Any:
    """Return all that the result says, once: its content, its structured content, or both."""
    items = [_as_file(block) or as_text(block) for block in blocks]
    texts = [item for item in items if isinstance(item, str)]
    has_files = len(texts) < len(items)
    content = items if has_files else "\n".join(texts)
    if structured is None:
        return content
    if not has_files and _repeats(texts, structured):
        return structured
    encoded = {data for block in blocks if (data := _encoded_file(block)[0])}
    return {"content": content, "structured": _without(structured, encoded) if encoded else structured}


def _encoded_file(block: "ContentBlock") -> tuple[str | None, str | None]:
    """Return the block's bytes in base64 and their type, each if it has them."""
    if block.type == "image" or block.type == "audio":
        return block.data, block.mime_type
    if block.type == "resource":
        resource = block.resource
        return getattr(resource, "blob", None), resource.mime_type or mimetypes.guess_type(resource.uri)[0]
    return None, None


def _as_file(block: "ContentBlock") -> Part | None:
    data, mime_type = _encoded_file(block)
    if data and mime_type:
        with suppress(ValueError):
            return Part.from_bytes(base64.b64decode("".join(data.split()), validate=True), mime_type)
    return None


def _repeats(texts: list[str], structured: Any) -> bool:
    """Whether the text only repeats the structured content, as the protocol recommends that it does."""
    # SDKs wrap a value that is no object in one with a single key, and send a list as a block for each item.
    wrapped = list(structured.values()) if isinstance(structured, dict) and len(structured) == 1 else []
    decoded = [_decoded(text) for text in texts]
    forms = [texts, decoded, *(texts + decoded if len(texts) == 1 else ())]
    return not any(texts) or any(form in (structured, *wrapped) for form in forms)


def _decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _without(value: Any, encoded: Collection[str]) -> Any:
    """Some servers repeat a file's base64 in the structured content, where a model would get it as text."""
    if isinstance(value, dict):
        return {key: _without(item, encoded) for key, item in value.items()}
    if isinstance(value, list):
        return [_without(item, encoded) for item in value]
    return "[the file in content]" if isinstance(value, str) and value in encoded else value
