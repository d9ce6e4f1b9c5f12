"""Limits what an SDK reads of a response before it hands anything over: an error's body, or one event."""

import re
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing, contextmanager
from contextvars import ContextVar
from inspect import iscoroutinefunction
from typing import Any

from plait.models.failures import Unusable
from plait.models.replies import MAX_REPLY_BYTES, TOO_LARGE

_DATA_LINE = re.compile(rb"[\r\n]data:")
_EVENT_END = re.compile(rb"\n\r?\n|\r\r")
# A client may be the user's own, whose other requests must stay as they are.
_limiting = ContextVar("limiting", default=False)


@contextmanager
def limited_reading(*sdk_clients: object) -> Iterator[None]:
    """Limit the responses that these clients, of OpenAI's or Anthropic's SDK, open within the block."""
    for sdk_client in sdk_clients:
        http: Any = getattr(sdk_client, "_client", None)
        if hasattr(http, "event_hooks"):
            hook = _limit_async if iscoroutinefunction(http.send) else _limit
            if hook not in http.event_hooks["response"]:
                # Ahead of the user's hooks, which may read the body.
                http.event_hooks["response"].insert(0, hook)
    token = _limiting.set(True)
    try:
        yield
    finally:
        _limiting.reset(token)


class _Meter:
    """Counts the bytes since the last event that had data. A long stream of small events is no fault."""

    def __init__(self, is_success: bool) -> None:
        self._is_success = is_success
        self._size = 0
        self._has_data = False
        self._tail = b"\n"

    def admits(self, block: bytes) -> bool:
        """False where an error's body is to be cut, so that its status and first words are still reported."""
        if self._is_success and not self._size and block.startswith(b"data:") and block.endswith(b"\n\n"):
            # The usual block, of whole events.
            return True
        self._size += len(block)
        if not self._is_success:
            return self._size - len(block) <= MAX_REPLY_BYTES
        # A line's start or an event's end may lie across two blocks.
        window = self._tail + block
        self._tail = window[-len("data:") :]
        self._has_data = self._has_data or bool(_DATA_LINE.search(window))
        if self._has_data and _EVENT_END.search(window):
            self._size, self._has_data = 0, False
        if self._size > MAX_REPLY_BYTES:
            raise Unusable(TOO_LARGE)
        return True


def _limit(response: Any) -> None:
    # Every way to read a body goes through this method, which gives it decompressed.
    read, meter = response.iter_bytes, _Meter(response.is_success)

    def iter_bytes(chunk_size: int | None = None) -> Iterator[bytes]:
        with closing(read(chunk_size)) as blocks:
            for block in blocks:
                if not meter.admits(block):
                    return
                yield block

    if _limiting.get():
        response.iter_bytes = iter_bytes


async def _limit_async(response: Any) -> None:
    read, meter = response.aiter_bytes, _Meter(response.is_success)

    async def aiter_bytes(chunk_size: int | None = None) -> AsyncIterator[bytes]:
        async with aclosing(read(chunk_size)) as blocks:
            async for block in blocks:
                if not meter.admits(block):
                    return
                yield block

    if _limiting.get():
        response.aiter_bytes = aiter_bytes
