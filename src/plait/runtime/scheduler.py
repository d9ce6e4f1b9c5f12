"""Doing the work that is due. On one machine this keeps the time too; in a fleet, Temporal's timers do."""

import asyncio
import logging
import math
import random
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from typing import Any, NamedTuple

from plait import clock
from plait.errors import LeaseLost, SessionBusy, SessionNotFound, StorageError, describe
from plait.limits import MAX_QUEUED_MESSAGES
from plait.runtime import notices, schedules
from plait.runtime.app import App, Registry
from plait.runtime.following import Feed
from plait.runtime.inbox import Inbox, Pending, Work
from plait.runtime.job import Job
from plait.runtime.opening import NewerVersion
from plait.runtime.result import RunResult
from plait.sessions.marks import DUE
from plait.sessions.schedule_records import SCHEDULES
from plait.storage.base import Query, SessionKey

logger = logging.getLogger(__name__)

DEFAULT_MAX_RUNS = 500
_POLL_SECONDS = 0.4
# A session that can't be resumed is tried again after each of these waits, in seconds, and then left alone.
_RETRIES = (60, 240, 960, 3600, 14400, 57600)
_MAX_SKIP_SECONDS = 60.0


class _Skip(NamedTuple):
    """This process leaves a session alone that it could not serve, though another may: twice as long each time."""

    seconds: float
    until: float


class Scheduler:
    """Runs at most `max_runs` sessions at once. `jobs` has its runs, for whoever owns it to drain."""

    def __init__(self, app: App, max_runs: int = DEFAULT_MAX_RUNS) -> None:
        self._app, self.feed, self.jobs, self.max_runs = app, Feed(app), Registry(), max_runs
        self._serving: dict[SessionKey, asyncio.Task[list[RunResult]]] = {}
        self._skipped: dict[SessionKey, _Skip] = {}
        self._draining = False

    @property
    def is_draining(self) -> bool:
        return self._draining

    def reopen(self) -> None:
        self._draining = self.feed.closed = False

    def request_drain(self) -> None:
        """Begin no more runs, and stall those under way at the end of their step."""
        self._draining = True
        self.jobs.request_drain()

    async def drain(self, timeout: float | None) -> None:
        self.request_drain()
        await self.jobs.drain(timeout)
        if self._serving:
            await asyncio.wait(self._serving.values())
        self.feed.close()

    async def run_due(self) -> list[RunResult]:
        """Serve each session that is due now, and give the results of the runs."""
        tasks: list[asyncio.Task[list[RunResult]]] = []
        for key in dict.fromkeys([key async for key in due_sessions(self._app, with_stalled=True)]):
            await self._wait_for_room()
            self._skipped.pop(key, None)
            tasks += filter(None, [self.serve_soon(key)])
        return [result for task in tasks for result in await asyncio.shield(task)]

    async def keep_time(self) -> None:
        """Serve sessions as they come due, until cancelled."""
        next_takeover, was_failing = 0.0, False
        while True:
            # A crashed run shows only when its lease has lapsed, so there is no hurry to look for those.
            if with_stalled := (now := time.monotonic()) >= next_takeover:
                next_takeover = now + min(self._app.settings.lease_seconds / 4, 5)
                self._skipped = {
                    key: skip for key, skip in self._skipped.items() if now < skip.until + _MAX_SKIP_SECONDS
                }
            try:
                async for key in due_sessions(self._app, with_stalled=with_stalled):
                    await self._wait_for_room()
                    self.serve_soon(key)
                was_failing = False
            except Exception as error:
                if not was_failing:
                    logger.warning(
                        "Can't look for work that is due, and will keep trying: %s", describe(error)
                    )
                was_failing = True
            await asyncio.sleep(_POLL_SECONDS)

    def serve_soon(
        self, key: SessionKey, most: int = MAX_QUEUED_MESSAGES + 2
    ) -> asyncio.Task[list[RunResult]] | None:
        """Start a task that does up to `most` pieces of a session's work, unless the session is being seen to."""
        if key in self._serving or self._draining or self._app.leases.held(key):
            return None
        if (skip := self._skipped.get(key)) and skip.until > time.monotonic():
            return None
        # In a context of its own: whoever asked for this must leave nothing in others' runs.
        task = self._serving[key] = asyncio.create_task(self._serve(key, most), context=Context())
        task.add_done_callback(lambda _: self._serving.pop(key))
        return task

    async def do_next(
        self, key: SessionKey, *, stall_on_outage: bool = False
    ) -> tuple[RunResult | None, list[SessionKey]]:
        """Do one piece of a session's work. Gives its run's result, and the sessions that may have work now.

        Raises `SessionBusy`, `StorageError` or `NewerVersion` if it should be tried again.
        """
        inbox = Inbox(self._app.storage, key)
        pending = await inbox.look()
        if pending is None or self._draining:
            return None, []
        if pending.row.lease_left:
            raise SessionBusy(f"Session {key.session_id!r} is in use.", pending.row.lease_left)
        if key.session_id == SCHEDULES:
            return None, await schedules.fire(self._app, key)
        work = pending.next_work()
        if work is None:
            await self._clear_marks(inbox)
            return None, []
        if work.kind == "notify":
            await notices.notify(self._app, key)
            return None, [key]
        if work.queued and not work.is_in_front and await inbox.is_queue_held():
            raise SessionBusy(f"A message is replacing the turn of session {key.session_id!r}.", 1.0)
        return await self._run(inbox, pending, work, stall_on_outage), [key]

    def launch(self, job: Job, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run a job in a task of its own, which `drain` stalls."""
        self.jobs.add(job.driver, task := asyncio.create_task(work))
        if self._draining:
            job.driver.stop("stalled")
        return task

    async def _serve(self, first: SessionKey, most: int) -> list[RunResult]:
        results: list[RunResult] = []
        key, others = first, list[SessionKey]()
        try:
            for _ in range(most):
                result, following = await self.do_next(key)
                results += filter(None, [result])
                others += [each for each in following if each != key]
                if key not in following or (result and result.status == "stalled"):
                    break
        except (SessionBusy, SessionNotFound, LeaseLost):
            pass
        except Exception as error:
            seconds = min(skip.seconds * 2, _MAX_SKIP_SECONDS) if (skip := self._skipped.get(key)) else 1.0
            self._skipped[key] = _Skip(seconds, time.monotonic() + seconds)
            logger.error(
                "Session %r of user %r will be tried again: %s", key.session_id, key.user_id, describe(error)
            )
        for task in [self.serve_soon(other) for other in others]:
            results += await task if task else []
        return results

    async def _run(
        self, inbox: Inbox, pending: Pending, work: Work, stall_on_outage: bool
    ) -> RunResult | None:
        submission = await inbox.submission_for(work)
        if submission is None or self._draining:
            return None
        job = Job(self.feed, submission, work, stall_on_outage=stall_on_outage)
        try:
            await _finish(self.launch(job, job.run_due()), lambda: job.driver.stop("stalled"))
        except (SessionBusy, StorageError, NewerVersion):
            raise
        except Exception as error:
            job.log("could not be resumed", error)
            await self._put_off(pending, error)
        return job.driver.result

    async def _put_off(self, before: Pending, error: Exception) -> None:
        """Keep the session as it is, say why in its `error`, and try it again later or not at all."""
        async with self._app.leases.hold_briefly(before.row.key, patience=1) as writer:
            head = writer.head
            # Another process may have put it off, or run it, meanwhile.
            if (head.retries, writer.event_count) == (before.head.retries, before.row.event_count):
                wait = _RETRIES[head.retries] if head.retries < len(_RETRIES) else math.inf
                head.retries, head.retry_at, head.error = (
                    head.retries + 1,
                    clock.now() + wait,
                    describe(error),
                )
                writer.update_marks()
            await writer.release()

    async def _clear_marks(self, inbox: Inbox) -> None:
        """Nothing is due, so take the session out of the index until something is."""
        now = clock.now()
        marks = await inbox.storage.marks(inbox.key)
        if stale := [name for name, (index, at) in marks.items() if index == DUE and at <= now]:
            async with self._app.leases.hold_briefly(inbox.key) as writer:
                # Looked at again under the lease, and after the marks were read.
                head = writer.head
                pending = await inbox.pending(writer.row, head)
                if pending.next_work() is None:
                    writer.unmark(stale)
                    head.has_queue = bool(pending.queue)
                    head.retry_at = head.retry_at if head.retry_at > now else 0.0
                    writer.update_marks()
                await writer.release()

    async def _wait_for_room(self) -> None:
        while max(len(self._serving), len(self.jobs)) >= self.max_runs:
            await asyncio.sleep(_POLL_SECONDS / 20)


async def due_sessions(app: App, *, with_stalled: bool, overdue_by: float = 0.0) -> AsyncIterator[SessionKey]:
    """The sessions that may have work, from the index, and then those whose run has lost its process."""
    until, cursor = clock.now() - overdue_by, None
    while True:
        marks, cursor = await app.storage.marked(app.name, DUE, until=until, cursor=cursor)
        keys = list({mark.key for mark in marks})
        # So that several processes don't all go for the same session first.
        random.shuffle(keys)
        for key in keys:
            yield key
        if cursor is None:
            break
    while with_stalled:
        # Rows, since one head that can't be read must not hide the others.
        rows, cursor = await app.storage.find(Query(app_name=app.name, status="running", cursor=cursor))
        for row in rows:
            if not row.lease_left:
                yield row.key
        with_stalled = cursor is not None


async def _finish(task: asyncio.Task[None], on_cancel: Callable[[], None]) -> None:
    """Temporal cancels an activity that it has given to another worker. That stalls the run, and is no cancel."""
    while not task.done():
        with suppress(asyncio.CancelledError):
            await asyncio.wait([task])
            break
        on_cancel()
    task.result()
