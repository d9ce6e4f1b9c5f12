"""Reads a streamed HTTP response as plain data, since servers stray from the SDKs' types."""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from plait.models.failures import ServerError, Unusable
from plait.models.replies import MAX_REPLY_BYTES, TOO_LARGE

# The chunk for `data: [DONE]`. The SDKs' own readers hide it, and take a line of any length.
DONE: dict[str, Any] = {}
_DRAIN_SECONDS = 0.1


async def read_chunks(stream: Any) -> AsyncGenerator[dict[str, Any], None]:
    """An empty chunk to say that the SDK's `stream` is open, then its events, or its body if that is JSON."""
    from httpx2 import EventSource, SSEError, TransportError

    async with stream:
        response = stream.response
        kind = response.headers.get("content-type", "")
        if "html" in kind:
            raise Unusable("a web page came in place of a reply; check the base URL")
        yield {}
        if "application/json" in kind:
            yield await _whole_body(response)
            return
        # Some servers label their events as plain text.
        response.headers["content-type"] = "text/event-stream"
        source: Any = aiter(EventSource(response, max_event_size=MAX_REPLY_BYTES))
        try:
            async with aclosing(source) as events:
                async for event in events:
                    if event.data.startswith("[DONE]"):
                        # A connection is used again only if it was read to its end.
                        with suppress(TimeoutError, TransportError):
                            async with asyncio.timeout(_DRAIN_SECONDS):
                                await anext(events, None)
                        yield DONE
                        return
                    chunk = json.loads(event.data) if event.data.strip() else None
                    if not isinstance(chunk, dict):
                        chunk = {}
                    if event.event == "error" or chunk.get("error") or chunk.get("type") == "error":
                        raise ServerError(chunk or event.data)
                    yield chunk
        except SSEError:
            raise Unusable(TOO_LARGE) from None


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
