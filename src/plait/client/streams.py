"""Reading a stream of events across broken connections."""

import asyncio
import json
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

import httpx2

from plait.client.connection import NOTHING_DONE, PASSING, Connection, Retries, refusal
from plait.client.parsing import parsed, parsed_event
from plait.errors import RunFailed, SessionBusy, SessionNotFound, Unavailable, rebuilt
from plait.events import USER, Event, ExecutionPhase, LongRunningEvent, NodeExecutionMetadata, Piece
from plait.runtime.request import NothingToResume
from plait.runtime.result import RunResult

# A stream that was open this long was no failed try, even if the run was quiet.
_HEALTHY_SECONDS = 5.0
_QUEUED_WAIT_SECONDS = 0.5

Speaker = tuple[str, str | None]


class Stream:
    """A request whose reply is a stream. It is repeated from the last event that came, until it gives a result."""

    def __init__(
        self, connection: Connection, method: str, path: str, after: int = 0, **options: Any
    ) -> None:
        self._connection, self._method, self._path, self._options = connection, method, path, options
        self._headers: dict[str, str] = options.pop("headers", {})
        self._seen, self._pieces = after, _Pieces()
        self.result: RunResult | None = None

    async def send(self) -> None:
        """Return once the server has accepted the request, and leave its stream unread."""
        retries = Retries(self._connection)
        while True:
            try:
                async with self._open():
                    return
            except PASSING as error:
                await retries.wait(error)

    async def events(self) -> AsyncGenerator[Event, None]:
        retries, may_have_arrived = Retries(self._connection), False
        while self.result is None:
            opened_at = math.inf
            try:
                async with self._open() as source, aclosing(self._read(source)) as events:
                    opened_at = time.monotonic()
                    async for event in events:
                        retries.reset()
                        yield event
            except (*PASSING, SessionBusy) as error:
                # A server that died as it took this request holds the session until its lease lapses.
                if isinstance(error, SessionBusy) and not may_have_arrived:
                    raise
                may_have_arrived |= not isinstance(error, NOTHING_DONE)
                was_healthy = time.monotonic() - opened_at > _HEALTHY_SECONDS
                if was_healthy and not isinstance(error, httpx2.TimeoutException):
                    retries.reset()
                await retries.wait(error)
                if not may_have_arrived:
                    continue
            self._pieces.note_gap()

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[httpx2.EventSource]:
        headers = self._headers | {"Last-Event-ID": str(self._seen)}
        async with self._connection.http.sse(
            self._path, method=self._method, headers=headers, max_event_size=None, **self._options
        ) as source:
            await self._connection.check(source.response)
            yield source

    async def _read(self, source: httpx2.EventSource) -> AsyncGenerator[Event, None]:
        async for frame in source:
            data = _json(frame.data)
            if frame.event == "error":
                code, detail = data["code"], data["detail"]
                raise SessionNotFound(detail) if code == "not_found" else refusal(code, detail)
            if frame.event == "result":
                if data["status"] == "queued":
                    await asyncio.sleep(_QUEUED_WAIT_SECONDS)
                else:
                    self.result = parsed(RunResult, data)
                return
            event = parsed_event(data)
            self._seen = event.seq or self._seen
            for each in self._pieces.passed_on(event):
                yield each
        raise Unavailable(f"{self._connection.address} closed a stream before its end.")


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise Unavailable("A stream was cut off within an event.") from None


class _Pieces:
    """Keeps a message's pieces of text free of holes and repeats. They are not stored, so a gap loses some.

    After a gap, each speaker's pieces are held back until its next whole message, which gives the missing text.
    """

    def __init__(self) -> None:
        self._passed: dict[Speaker, list[str]] = {}
        # The speakers that have ended a message since the last gap, or `None` if there has been none.
        self._caught_up: set[Speaker] | None = None

    def note_gap(self) -> None:
        self._caught_up = set()

    def passed_on(self, event: Event) -> Iterator[Event]:
        speaker, text = (event.author, event.branch), event.get_text()
        is_behind = self._caught_up is not None and speaker not in self._caught_up
        if event.partial:
            self._passed.setdefault(speaker, []).append("" if is_behind else text)
            if is_behind:
                return
        elif event.content and event.content.role == "model":
            pieces = self._passed.pop(speaker, None)
            if is_behind and pieces and text.startswith(passed := "".join(pieces)) and text != passed:
                rest = Piece(text[len(passed) :], event.invocation_id, *speaker, event.timestamp).event()
                rest.private_to = event.private_to
                yield rest
            if self._caught_up is not None:
                self._caught_up.add(speaker)
        yield event


async def run_events(stream: Stream) -> AsyncGenerator[Event, None]:
    """A run's events as a `Runner` yields them: without the user's own, and with every open interrupt."""
    ending: list[Event] = []
    failed_nodes: set[str] = set()
    try:
        async with aclosing(stream.events()) as events:
            async for event in events:
                if (node := NodeExecutionMetadata.from_event(event)) and node.phase == ExecutionPhase.ERROR:
                    failed_nodes.add(node.node_id)
                if event.outcome not in (None, "stalled"):
                    ending.append(event)
                elif event.author != USER or event.custom_metadata:
                    yield event
    except SessionNotFound as error:
        raise NothingToResume(str(error)) from None
    result = stream.result
    assert result is not None
    # Only now, so that the consumer may stop at any of these, or answer from inside its loop.
    for event in _interrupt_events(ending, result) if result.interrupts else ending:
        yield event
    if result.status == "failed":
        text, last = result.error or "The run failed.", ending[-1] if ending else Event()
        cause = rebuilt(last.error_code, text) if last.error_code else None
        raise RunFailed(text, last.author if last.author in failed_nodes else None, cause)


def _interrupt_events(ending: list[Event], result: RunResult) -> Iterator[Event]:
    """An interrupt is stored once, however long it stays open, so the stream has only the new ones."""
    stored = {event.interrupt.id: event for event in ending if isinstance(event, LongRunningEvent)}
    for interrupt in result.interrupts:
        yield stored.get(interrupt.id) or LongRunningEvent(
            invocation_id=result.invocation_id,
            author=interrupt.node_id,
            outcome="paused",
            interrupt=interrupt,
        )
