"""Running submissions in this process, and taking up the runs that a crash left behind."""

import asyncio
import logging
from collections.abc import Coroutine
from contextvars import Context

from plait.errors import InvalidArgument, SessionBusy, StorageError
from plait.runners import Runner
from plait.runners.runner import app_of
from plait.runtime.app import Registry
from plait.runtime.inbox import next_work
from plait.runtime.request import Submission
from plait.workers.dispatch import Receipt
from plait.workers.errors import Overloaded, Unavailable
from plait.workers.following import Feed
from plait.workers.job import Job

logger = logging.getLogger(__name__)

DEFAULT_MAX_RUNS = 500


class LocalDispatcher:
    """Runs each submission in a task of its own, at most `max_runs` at once."""

    def __init__(self, runner: Runner, max_runs: int = DEFAULT_MAX_RUNS) -> None:
        self.runner, self._app, self._max_runs = runner, app_of(runner), max_runs
        self.feed = Feed(self._app)
        # Not the app's own registry, which a job enters only when its task first runs.
        self._jobs = Registry()
        self._recovery: asyncio.Task[None] | None = None
        self._draining = False

    async def start(self) -> None:
        self._draining = self.feed.closed = False
        # In a context of its own: a request may be what starts this, and other users' runs must not inherit from it.
        self._recovery = self._recovery or asyncio.create_task(self._recover(), context=Context())

    async def submit(self, submission: Submission) -> Receipt:
        if submission.queue:
            raise InvalidArgument(
                "This server runs on one machine and has no queue. Send the message again when the session "
                "is free, or serve with --temporal."
            )
        inbox = self._app.inbox(submission.user_id, submission.session_id)
        if (after := await inbox.receipt(submission.idempotency_key)) is not None:
            return Receipt(after)
        if self._draining:
            raise Unavailable("This server is stopping, and takes no new runs. Try again shortly.")
        if len(self._jobs) >= self._max_runs:
            raise Overloaded(
                f"This server is at its limit of {self._max_runs} runs at once. Try again shortly."
            )
        accepted: asyncio.Future[int | Exception] = asyncio.get_running_loop().create_future()
        job = Job(self.feed, submission)
        self._launch(job, job.run(accepted.set_result), accepted)
        outcome = await asyncio.shield(accepted)
        if isinstance(outcome, Exception):
            raise outcome
        return Receipt(outcome)

    async def cancel(self, user_id: str, session_id: str) -> bool:
        return await self.runner.cancel_run_async(user_id=user_id, session_id=session_id)

    async def drain(self, timeout: float | None = None) -> None:
        self._draining = True
        if recovery := self._recovery:
            self._recovery = None
            recovery.cancel()
            await asyncio.wait([recovery])
        await self._jobs.drain(timeout)
        self.feed.close()

    def _launch(
        self,
        job: Job,
        work: Coroutine[None, None, None],
        accepted: "asyncio.Future[int | Exception] | None" = None,
    ) -> None:
        async def run() -> None:
            try:
                await work
            except Exception as error:
                if accepted and not accepted.done():
                    accepted.set_result(error)
                elif not isinstance(error, SessionBusy):
                    job.log("was cut off", error)

        self._jobs.add(job.driver, asyncio.create_task(run()))

    async def _recover(self) -> None:
        """A crashed run shows only when its lease has lapsed, and a peer may crash at any time."""
        was_failing = False
        while True:
            try:
                await self._take_over_stalled()
                was_failing = False
            except StorageError as error:
                if not was_failing:
                    logger.warning("Can't look for runs that were cut off, and will keep trying: %s", error)
                was_failing = True
            await asyncio.sleep(min(self.runner.lease_seconds / 4, 5))

    async def _take_over_stalled(self) -> None:
        app, cursor = self._app, None
        while True:
            page = await app.sessions.list_sessions(app_name=app.name, status="stalled", cursor=cursor)
            for session in page:
                inbox = app.inbox(session.user_id, session.id)
                row = await app.storage.read(inbox.key)
                work = next_work(row, await inbox.queue()) if row else None
                submission = row and work and await inbox.submission_for(work, row)
                if submission and inbox.key not in self._jobs and len(self._jobs) < self._max_runs:
                    job = Job(self.feed, submission, work)
                    self._launch(job, job.run_due())
            if (cursor := page.next_cursor) is None:
                return
