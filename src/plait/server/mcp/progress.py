"""A run's events as progress notifications."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from itertools import count

from plait.events import USER, Event, ExecutionPhase, NodeExecutionMetadata, ToolExecutionMetadata
from plait.jsonable import jsonable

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

    async def follow(self, events: AsyncGenerator[Event, None]) -> None:
        """Report the events until they end."""
        heartbeat = asyncio.create_task(self._repeat())
        try:
            async with aclosing(events):
                async for event in events:
                    if message := self._message(event):
                        await self.report(message)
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
        if event.outcome or event.author == USER or not (text := event.get_text()):
            return None
        before = self._texts.pop(speaker, "")
        if event.partial:
            text = self._texts[speaker] = (before + text)[-_TEXT_SHOWN:]
        return f"{event.author}: {text[-_TEXT_SHOWN:]}"
