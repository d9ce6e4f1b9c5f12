"""Running submissions in this process, which also keeps the time."""

import asyncio
from contextvars import Context

from plait.errors import Overloaded, SessionBusy, Unavailable
from plait.events import new_id
from plait.runners import Runner
from plait.runners.runner import app_of
from plait.runtime.held_answers import hold_answers
from plait.runtime.job import Job
from plait.runtime.queueing import enqueue_here, ticket_here
from plait.runtime.request import Submission
from plait.runtime.scheduler import DEFAULT_MAX_RUNS, Scheduler
from plait.storage.base import SessionKey
from plait.workers.dispatch import Receipt, Ticket


class LocalDispatcher:
    """Runs each submission in a task of its own, at most `max_runs` at once."""

    def __init__(self, runner: Runner, max_runs: int = DEFAULT_MAX_RUNS) -> None:
        self.runner, self._app = runner, app_of(runner)
        self._scheduler = Scheduler(self._app, max_runs)
        self.feed = self._scheduler.feed
        self._keeping_time: asyncio.Task[None] | None = None

    async def start(self) -> None:
        self._scheduler.reopen()
        # In a context of its own: a request may be what starts this.
        self._keeping_time = self._keeping_time or asyncio.create_task(
            self._scheduler.keep_time(), context=Context()
        )

    async def submit(self, submission: Submission) -> Ticket:
        scheduler, inbox = self._scheduler, self._app.inbox(submission.user_id, submission.session_id)
        if (after := await inbox.receipt(submission.idempotency_key)) is not None:
            return Receipt(after)
        if scheduler.is_draining:
            raise Unavailable("This server is stopping, and takes no new runs. Try again shortly.")
        if len(scheduler.jobs) >= scheduler.max_runs:
            raise Overloaded(
                f"This server is at its limit of {scheduler.max_runs} runs at once. Try again shortly."
            )
        accepted: asyncio.Future[int | Exception] = asyncio.get_running_loop().create_future()
        job = Job(self.feed, submission)
        scheduler.launch(job, _run(job, accepted))
        outcome = await asyncio.shield(accepted)
        if isinstance(outcome, SessionBusy) and submission.if_busy in ("queue", "steer"):
            return await enqueue_here(scheduler, inbox, job.driver.submission)
        if isinstance(outcome, SessionBusy):
            key = submission.idempotency_key or new_id()
            await hold_answers(inbox, job.driver.submission, key, outcome)
            return ticket_here(scheduler, inbox, key)
        if isinstance(outcome, Exception):
            raise outcome
        return Receipt(outcome)

    async def wake(self, key: SessionKey) -> None:
        self._scheduler.serve_soon(key)

    async def cancel(self, user_id: str, session_id: str) -> bool:
        return await self.runner.cancel_run_async(user_id=user_id, session_id=session_id)

    async def drain(self, timeout: float | None = None) -> None:
        self._scheduler.request_drain()
        if keeping_time := self._keeping_time:
            self._keeping_time = None
            keeping_time.cancel()
            await asyncio.wait([keeping_time])
        await self._scheduler.drain(timeout)


async def _run(job: Job, accepted: "asyncio.Future[int | Exception]") -> None:
    try:
        await job.run(accepted.set_result)
    except Exception as error:
        if accepted.done():
            job.log("was cut off", error)
        else:
            accepted.set_result(error)
