"""Following a submission from its session's queue to its result."""

import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING

from plait.errors import Unavailable
from plait.events import Event, Interrupt, Outcome, Wait
from plait.runtime.following import Feed
from plait.runtime.inbox import Inbox
from plait.runtime.queueing import QueuedMessage
from plait.types import UsageMetadata
from plait.workers.config import NoWorker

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
    waits: list[Wait] = field(default_factory=list)
    wake_at: float | None = None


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
        return Reply(**{each.name: getattr(result, each.name) for each in fields(Reply)})

    async def began(self) -> int:
        """Wait until a worker has taken it, and give the `seq` of the last event before its own."""
        start, next_look, idle_wakes = time.monotonic(), 1.0, 0

        async def nudge() -> None:
            nonlocal next_look, idle_wakes
            if (waited := time.monotonic() - start) > next_look:
                next_look = waited + min(waited, 30)
                idle_wakes = idle_wakes + 1 if await self._wake_if_missed() else 0
            if idle_wakes == _MAX_IDLE_WAKES:
                raise NoWorker(
                    f"The workers don't find session {self._inbox.key.session_id!r}. Give them this client's database."
                )

        return await QueuedMessage(self._feed, self._inbox, self._key, nudge).began()

    async def _wake_if_missed(self) -> bool:
        """Wake the session's workflow if it has a due message that Temporal doesn't know of, and say if so."""
        pending = await self._inbox.look()
        work = pending and pending.next_work()
        try:
            return bool(
                work
                and work.queued
                and await self._temporal.wake_if_idle(self._inbox.key, check_workers=True)
            )
        except NoWorker:
            raise
        except Unavailable as error:
            logger.debug("Could not ask Temporal about a run: %s", error)
            return False
