"""A run in this process whose events go to its followers, and doing what a session's inbox has next."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import aclosing

from plait.errors import (
    LeaseLost,
    PlaitError,
    RunFailed,
    SessionBusy,
    SessionNotFound,
    StorageError,
    describe,
)
from plait.runtime.driver import Driver
from plait.runtime.following import Broadcast, Feed
from plait.runtime.inbox import Work
from plait.runtime.opening import MustQueue, NewerVersion, Postponed
from plait.runtime.request import Submission

logger = logging.getLogger(__name__)

_EVENTS_BETWEEN_YIELDS = 4
_DUPLICATE_SECONDS = 5.0
_DUPLICATE_POLL_SECONDS = 0.02


class Job:
    def __init__(
        self, feed: Feed, submission: Submission, work: Work | None = None, *, stall_on_outage: bool = False
    ) -> None:
        self.driver = Driver(feed.app, submission, work, stall_on_outage=stall_on_outage)
        self._feed, self._work, self._idempotency_key = feed, work, submission.idempotency_key

    async def run(self, on_begin: Callable[[int], None] = lambda after: None) -> None:
        """Raises as `Runner.run_async` does before its first event, or a `StorageError` if the run stalls for one.

        `on_begin` gets the `seq` of the last event before the submission's own, once that is on record.
        """
        driver, count = self.driver, 0
        broadcast: Broadcast | None = None

        def begin() -> None:
            nonlocal broadcast
            assert driver.after is not None
            broadcast = Broadcast(self._feed, driver.key, driver.stored_events)
            on_begin(driver.after)

        try:
            async with aclosing(driver.events(begin)) as events:
                async for event in events:
                    if broadcast:
                        broadcast.send(event)
                    # A burst of events would otherwise pile up in the followers' memory before they get to read.
                    if (count := count + 1) % _EVENTS_BETWEEN_YIELDS == 0:
                        await asyncio.sleep(0)
            if broadcast is None and driver.after is not None:
                on_begin(driver.after)
        except MustQueue:
            raise
        except SessionBusy:
            if (after := await self._wait_for_duplicate()) is None:
                raise
            on_begin(after)
        except RunFailed as failure:
            if driver.after is None:
                raise
            if driver.outage is None:
                self.log("failed", failure)
        finally:
            if broadcast:
                await broadcast.close(driver.stored_events)
        if driver.outage:
            # After a lost lease, followers read on from whoever has the session now.
            if not isinstance(driver.outage, LeaseLost):
                self._feed.report_outage(driver.key, driver.outage)
            raise driver.outage

    async def run_due(self) -> None:
        """Do the inbox's work. What this raises leaves that work in the inbox."""
        inbox, queued = self.driver.inbox, self._work and self._work.queued
        try:
            await self.run()
        except SessionNotFound:
            return
        except (SessionBusy, StorageError, NewerVersion):
            raise
        except Exception as error:
            # What did not ask to wait is refused, as a runner would refuse it.
            if not (self._work and queued) or (isinstance(error, Postponed) and not self._work.is_in_front):
                raise
            self.log("was refused", error)
            await inbox.refuse(queued, error)
        else:
            if queued and self.driver.result is None and self.driver.after is not None:
                # Another message with its idempotency key has run.
                await inbox.discard(queued)

    def log(self, what: str, error: Exception) -> None:
        cause, key = error.cause if isinstance(error, RunFailed) else error, self.driver.key
        logger.error(
            "The run of session %r of user %r %s: %s",
            key.session_id,
            key.user_id,
            what,
            describe(error),
            exc_info=None if isinstance(cause, PlaitError) else cause,
        )

    async def _wait_for_duplicate(self) -> int | None:
        """The lease's holder may have this idempotency key, and not have stored its receipt yet."""
        inbox, deadline = self.driver.inbox, time.monotonic() + _DUPLICATE_SECONDS
        if self._idempotency_key is None or self._work:
            return None
        while time.monotonic() < deadline:
            row = await inbox.storage.read(inbox.key)
            if row is None or row.status == "running" or not row.lease_left:
                break
            await asyncio.sleep(_DUPLICATE_POLL_SECONDS)
        return await inbox.receipt(self._idempotency_key)
