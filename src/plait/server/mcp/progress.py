"""A run's events as progress notifications."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from itertools import count

from plait.events import Event, ExecutionPhase, NodeExecutionMetadata, ToolExecutionMetadata
from plait.jsonable import jsonable
from plait.server.disclosure import remark

# A client may give up on a call that reports nothing, usually after a minute.
HEARTBEAT_SECONDS = 10.0
_TEXT_SHOWN = 200


class Progress:
    """Each message is a whole line of status, since a client shows only the latest. The total is unknown."""

    def __init__(self, send: Callable[[float, float | None, str], Awaitable[None]]) -> None:
        self._send, self._numbers, self._latest = send, count(1), ""
        self._texts: dict[tuple[str, str | None], str] = {}
        self._lock = asyncio.Lock()

    async def report(self, message: str) -> None:
        self._latest = message
        # The protocol wants the numbers to arrive in rising order.
        async with self._lock:
            await self._send(next(self._numbers), None, jsonable(message))

    async def tell_of(self, event: Event) -> None:
        if message := self._message(event):
            await self.report(message)

    @asynccontextmanager
    async def beginning_with(self, message: str) -> AsyncIterator[None]:
        """Report this, and repeat the latest message now and then until the block ends."""
        await self.report(message)
        heartbeat = asyncio.create_task(self._repeat())
        try:
            yield
        finally:
            heartbeat.cancel()

    async def _repeat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            await self.report(self._latest)

    def _message(self, event: Event) -> str | None:
        execution, speaker = event.execution, (event.author, event.branch)
        if execution and execution.phase == ExecutionPhase.START:
            if isinstance(execution, NodeExecutionMetadata):
                return f"Running {execution.node_id}"
            if isinstance(execution, ToolExecutionMetadata):
                return f"Calling {execution.tool_name}"
        if not (text := remark(event)):
            return None
        before = self._texts.pop(speaker, "")
        if event.partial:
            text = self._texts[speaker] = (before + text)[-_TEXT_SHOWN:]
        return f"{event.author}: {text[-_TEXT_SHOWN:]}"
