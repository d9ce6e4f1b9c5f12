"""Following a submission from its session's queue to its result."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

from plait.errors import SessionNotFound
from plait.events import Event, Interrupt, Outcome
from plait.runtime.inbox import Inbox, due_message, is_queued
from plait.types import UsageMetadata
from plait.workers.errors import NoWorker, Unavailable
from plait.workers.following import Feed

if TYPE_CHECKING:
    from plait.workers.temporal import TemporalClient

logger = logging.getLogger(__name__)

# After this many wakes in a row that leave the message in its queue, the workers can't be seeing it.
_MAX_IDLE_WAKES = 3


@dataclass(frozen=True, slots=True, kw_only=True)
class Reply:
    """How a run ended. `text` is the answer of a completed run, and `usage` that of the whole turn so far."""

    status: Outcome
    text: str
    interrupts: list[Interrupt]
    usage: UsageMetadata
    error: str | None
    truncated: bool
    invocation_id: str


class FleetRun:
    """A submission that was accepted. It runs whether or not anybody follows it.

    If following raises `StorageError` or `Unavailable`, the run is not lost: follow it again.
    """

    def __init__(self, feed: Feed, temporal: "TemporalClient", inbox: Inbox, key: str) -> None:
        self._feed, self._temporal, self._inbox, self._key = feed, temporal, inbox, key

    async def events(self) -> AsyncGenerator[Event, None]:
        """Its stored events from the first, and partial text from now on, until it ends or pauses."""
        async with (
            self._feed.follow(*self._inbox.key[1:]) as follower,
            aclosing(follower.run(await self.began())) as events,
        ):
            async for event in events:
                yield event

    async def result(self) -> Reply:
        """Wait until it ends or pauses. A failed run is a reply with the status `failed`."""
        async with self._feed.follow(*self._inbox.key[1:]) as follower:
            result = await follower.wait(await self.began())
        return Reply(**{field.name: getattr(result, field.name) for field in fields(Reply)})

    async def began(self) -> int:
        """Wait until a worker has taken it, and give the `seq` of the last event before its own."""
        inbox, start = self._inbox, time.monotonic()
        next_look, idle_wakes = 1.0, 0
        while is_queued(queue := await inbox.queue(), self._key):
            if self._feed.closed:
                raise Unavailable(
                    f"This server is stopping. The run was accepted: follow session {inbox.key.session_id!r}."
                )
            waited = time.monotonic() - start
            if waited > next_look:
                # A duplicate of a submission that has begun may lie in the queue, behind that run's own pause.
                if await inbox.receipt(self._key) is not None:
                    break
                next_look = waited + min(waited, 30)
                idle_wakes = idle_wakes + 1 if await self._wake_if_missed(queue) else 0
            if idle_wakes == _MAX_IDLE_WAKES:
                raise NoWorker(
                    f"The workers don't find session {inbox.key.session_id!r}. Give them this client's database."
                )
            await asyncio.sleep(min(max(waited / 5, 0.02), 1.0))
        if (after := await inbox.receipt(self._key)) is not None:
            return after
        raise await inbox.refusal(self._key) or SessionNotFound(
            f"Session {inbox.key.session_id!r} was deleted before this run began."
        )

    async def _wake_if_missed(self, queue: list[str]) -> bool:
        """Wake the session's workflow if it has a due message that Temporal doesn't know of, and say if so."""
        row = await self._inbox.storage.read(self._inbox.key)
        try:
            return bool(
                row
                and due_message(row, queue)
                and await self._temporal.wake_if_idle(row.key, check_workers=True)
            )
        except NoWorker:
            raise
        except Unavailable as error:
            logger.debug("Could not ask Temporal about a run: %s", error)
            return False
