"""The Temporal activity, which does the next thing that a session needs.

Whatever leaves here is kept in Temporal's history. So the activity returns a number, and its failures
have fixed words, while their causes, which may quote the conversation, go to the log.
"""

import asyncio
import logging

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from plait.errors import SessionBusy, StorageError, describe
from plait.runtime.app import App, Registry
from plait.runtime.driver import MAX_TAKEOVERS
from plait.runtime.inbox import Inbox, due_in, next_work
from plait.storage.base import SessionKey
from plait.workers.following import Feed
from plait.workers.job import Job
from plait.workers.workflow import ACTIVITY, UNKNOWN_APP, NextWake, SessionRef

logger = logging.getLogger(__name__)

_BUSY_SECONDS = 1.0
_REFUSED_DEFAULT_SECONDS = 60.0


class SessionActivity:
    def __init__(self, app: App) -> None:
        self._app, self._storage, self._feed = app, app.storage, Feed(app)
        self._jobs = Registry()
        self._draining = False

    def accept_work(self) -> None:
        self._draining = False

    def drain(self) -> None:
        """Begin no more runs, and stall those under way at the end of their step."""
        self._draining = True
        self._jobs.request_drain()

    async def stall(self) -> None:
        """Stop every run where it is."""
        await self._jobs.stop("stalled")

    @activity.defn(name=ACTIVITY)
    async def run(self, session: SessionRef) -> NextWake:
        info = activity.info()
        if session.app_name != self._app.name:
            message = (
                f"A worker on task queue {info.task_queue!r} runs {self._app.name!r}, and lacks the graph "
                f"{session.app_name!r}. Start one with that graph, and give each graph its own task queue."
            )
            logger.error("%s", message)
            raise _failure(message, UNKNOWN_APP)
        heartbeat = asyncio.create_task(_heartbeat(session.heartbeat_seconds / 4))
        try:
            key = SessionKey(session.app_name, session.user_id, session.session_id)
            return NextWake(await self._do_next(key, info.attempt))
        except Exception as error:
            kind = type(error).__name__
            logger.error(
                "Session %r of user %r will be tried again: %s",
                session.session_id,
                session.user_id,
                describe(error),
                exc_info=not isinstance(error, StorageError),
            )
        finally:
            heartbeat.cancel()
        raise _failure("The turn was cut off. The worker's log has the cause.", kind)

    async def _do_next(self, key: SessionKey, attempt: int) -> float | None:
        inbox = Inbox(self._storage, key)
        row = await self._storage.read(key)
        if row is None:
            logger.warning(
                "Session %r of user %r is not in this worker's database. Unless it was deleted, the worker "
                "and its clients have different databases.",
                key.session_id,
                key.user_id,
            )
            return None
        queue = await inbox.queue()
        work = next_work(row, queue)
        submission = work and await inbox.submission_for(work, row)
        if not (work and submission) or self._draining:
            return due_in(row, queue)
        job = Job(self._feed, submission, work, stall_on_outage=attempt <= MAX_TAKEOVERS)
        try:
            await self._finish_despite_cancel(job)
        except SessionBusy:
            return _BUSY_SECONDS
        except Exception as error:
            if isinstance(error, StorageError) or not work.expired:
                raise
            # Not a failure of the activity, whose growing delay would hold up a person's answer.
            logger.error(
                "Session %r of user %r refused its default answer: %s",
                key.session_id,
                key.user_id,
                describe(error),
            )
            return _REFUSED_DEFAULT_SECONDS
        row = await self._storage.read(key)
        return due_in(row, await inbox.queue()) if row else None

    async def _finish_despite_cancel(self, job: Job) -> None:
        """Temporal cancels an activity that it has given to another worker. That stalls the run, and is no cancel."""
        running = asyncio.create_task(job.run_due())
        self._jobs.add(job.driver, running)
        while not running.done():
            try:
                await asyncio.wait([running])
            except asyncio.CancelledError:
                job.driver.stop("stalled")
        running.result()


async def _heartbeat(seconds: float) -> None:
    while True:
        await asyncio.sleep(seconds)
        activity.heartbeat()


def _failure(message: str, kind: str) -> ApplicationError:
    # Benign only keeps the SDK from logging it a second time.
    return ApplicationError(message, type=kind, category=ApplicationErrorCategory.BENIGN)
