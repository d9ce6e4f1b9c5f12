"""Reads a streamed HTTP response as plain data, since servers stray from the SDKs' types."""

import asyncio
import json
from codecs import BOM_UTF8
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from pydantic_core import from_json

from plait.models.failures import ServerError, Unusable
from plait.models.replies import MAX_REPLY_BYTES, TOO_LARGE

# The chunk for `data: [DONE]`. The SDKs' own readers hide it, and take a line of any length.
DONE: dict[str, Any] = {}
_DRAIN_SECONDS = 0.1


async def read_chunks(stream: Any) -> AsyncGenerator[dict[str, Any], None]:
    """An empty chunk to say that the SDK's `stream` is open, then its events, or its body if that is JSON.

    The stream must have been opened with `limited_reading`, which bounds the size of an event.
    """
    from httpx2 import TransportError

    async with stream:
        response = stream.response
        # Some servers label their events as plain text.
        kind = response.headers.get("content-type", "")
        if "html" in kind:
            raise Unusable("a web page came in place of a reply; check the base URL")
        yield {}
        if "application/json" in kind:
            yield await _whole_body(response)
            return
        parser = EventParser()
        async with aclosing(response.aiter_bytes()) as blocks:
            async for block in blocks:
                for name, data in parser.feed(block):
                    if data.startswith(b"[DONE]"):
                        # A connection is used again only if it was read to its end.
                        with suppress(TimeoutError, TransportError):
                            async with asyncio.timeout(_DRAIN_SECONDS):
                                while (await anext(blocks, b"")).isspace():
                                    pass
                        yield DONE
                        return
                    chunk = _as_chunk(data)
                    if name == b"error" or chunk.get("error") or chunk.get("type") == "error":
                        raise ServerError(chunk or data.decode(errors="replace"))
                    yield chunk


class EventParser:
    """Splits server-sent events. The HTTP client's own parser would add a tenth to an agent's turn."""

    def __init__(self) -> None:
        self._name, self._data = b"", list[bytes]()
        self._unfinished_line = bytearray()
        self._after_return = False
        self._is_first_line = True

    def feed(self, block: bytes) -> list[tuple[bytes, bytes]]:
        """The name and the data of each event that `block` completes."""
        if self._after_return:
            block = block.removeprefix(b"\n")
        self._after_return = block.endswith(b"\r")
        lines, events = block.splitlines(), []
        rest = lines.pop() if lines and block[-1] not in b"\r\n" else b""
        if lines and self._unfinished_line:
            lines[0] = bytes(self._unfinished_line) + lines[0]
            self._unfinished_line.clear()
        self._unfinished_line += rest
        if lines and self._is_first_line:
            lines[0], self._is_first_line = lines[0].removeprefix(BOM_UTF8), False
        for line in lines:
            field, _, value = line.partition(b":")
            if field == b"data":
                self._data.append(value.removeprefix(b" "))
            elif field == b"event":
                self._name = value.removeprefix(b" ")
            elif not line and (self._data or self._name):
                events.append((self._name, b"\n".join(self._data)))
                self._name, self._data = b"", []
        return events


def _as_chunk(data: bytes) -> dict[str, Any]:
    try:
        chunk = from_json(data)
    except ValueError:
        # The standard parser is slower, but takes half of a surrogate pair, as a piece of text may end with.
        chunk = json.loads(data.decode(errors="replace")) if data.strip() else None
    return chunk if isinstance(chunk, dict) else {}


async def _whole_body(response: Any) -> dict[str, Any]:
    body = bytearray()
    async with aclosing(response.aiter_bytes()) as blocks:
        async for block in blocks:
            body += block
            if len(body) > MAX_REPLY_BYTES:
                raise Unusable(TOO_LARGE)
    whole = json.loads(body)
    if isinstance(whole, dict) and (whole.get("choices") or "output" in whole or "content" in whole):
        return whole
    said = whole.get("error") if isinstance(whole, dict) else None
    raise Unusable(f"the server sent no chat completion, but: {said or whole}")
