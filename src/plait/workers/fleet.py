"""Handing turns to Temporal's workers, and following them."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace
from typing import Any

from plait.errors import InvalidArgument, SessionBusy, StorageError, Unavailable, needs_extra
from plait.events import new_id
from plait.runners import Runner
from plait.runners.runner import app_of
from plait.runtime.cancel import cancel, replace_turn
from plait.runtime.following import Feed
from plait.runtime.inbox import Inbox, Work
from plait.runtime.job import Job
from plait.runtime.request import IfBusy, Submission
from plait.storage.base import SessionKey
from plait.types import Content, as_content
from plait.workers.admission import Backlogged, admit
from plait.workers.config import TemporalConfig, as_config
from plait.workers.fleet_run import FleetRun

logger = logging.getLogger(__name__)


class Fleet:
    """The client of the workers that run the runner's app. Give it to a server, or use it directly.

    It connects on first use, and shares the workers' database. It runs no node itself.
    """

    def __init__(self, runner: Runner, temporal: str | TemporalConfig) -> None:
        with needs_extra("temporal", "A fleet"):
            from plait.workers.temporal import TemporalClient

        self.runner, self._app = runner, app_of(runner)
        self.feed = Feed(self._app, remote=True)
        self._temporal = TemporalClient(as_config(temporal), runner.lease_seconds)
        self._accepting: set[asyncio.Task[None]] = set()

    async def send(
        self,
        new_message: Content | str,
        *,
        user_id: str,
        session_id: str,
        abandon: bool = False,
        queue: bool = False,
        idempotency_key: str | None = None,
        if_busy: IfBusy = "refuse",
    ) -> FleetRun:
        """Submit a message, or answers made by `plait.runners.answer`. Once this returns, it will be run.

        Raises as `Runner.run_async` does, or `Unavailable`. `queue=True` means `if_busy="queue"`.
        Submissions to one session with the same `idempotency_key` run once.
        """
        if queue and if_busy not in ("refuse", "queue"):
            raise InvalidArgument(f"queue=True contradicts if_busy={if_busy!r}.")
        return await self.submit(
            Submission(
                user_id=user_id,
                session_id=session_id,
                message=as_content(new_message),
                abandon=abandon,
                if_busy="queue" if queue else if_busy,
                idempotency_key=idempotency_key,
            )
        )

    async def resume(self, *, user_id: str, session_id: str) -> FleetRun:
        """Go on after a failure, a cancel or a fork. A run that lost its worker goes on by itself."""
        return await self.submit(Submission(user_id=user_id, session_id=session_id))

    async def signal(
        self,
        name: str,
        data: Any = None,
        *,
        user_id: str,
        session_id: str,
        idempotency_key: str | None = None,
    ) -> None:
        """As `Runner.signal`, and tell Temporal at once. Workers find a runner's signals too, a little later."""
        await self.runner.signal(
            name, data, user_id=user_id, session_id=session_id, idempotency_key=idempotency_key
        )
        await self.wake(self._app.key(user_id, session_id))

    async def wake(self, key: SessionKey) -> None:
        """Have a worker look at a session. If Temporal is away, the workers find what was stored by themselves."""
        with suppress(Unavailable):
            await self._temporal.wake(key)

    async def cancel(self, user_id: str, session_id: str) -> bool:
        """Stop a session's run, even one that no worker has begun. Messages in its queue go on.

        Returns false if there was nothing to stop.
        """
        inbox = self._app.inbox(user_id, session_id)
        stopped = await self._cancel_queued(inbox) or await cancel(self._app, inbox.key)
        await self._wake_for_queue(inbox)
        return stopped

    async def start(self) -> None:
        """Take submissions again after `drain`. Sessions can be read without Temporal, so its absence only warns."""
        self.feed.closed = False
        try:
            await self._temporal.connect()
        except Unavailable as error:
            logger.warning("%s Runs are refused until it answers.", error)

    async def submit(self, submission: Submission) -> FleetRun:
        """What `send` and `resume` do, as a server asks for it."""
        inbox = self._app.inbox(submission.user_id, submission.session_id)
        key = new_id() if submission.idempotency_key is None else submission.idempotency_key
        submission = await self._app.screen(submission.checked())
        if self.feed.closed:
            raise Unavailable("This server is stopping, and takes no new runs. Try again shortly.")
        # A caller who leaves must not leave a queued message of which Temporal was never told.
        accepting = asyncio.create_task(self._accept(inbox, submission, key))
        self._accepting.add(accepting)
        accepting.add_done_callback(self._accepting.discard)
        await asyncio.shield(accepting)
        return FleetRun(self.feed, self._temporal, inbox, key)

    async def drain(self, timeout: float | None = None) -> None:
        """Refuse new submissions, and stop following. The runs go on."""
        self.feed.close()
        if self._accepting:
            await asyncio.wait(self._accepting, timeout=timeout)

    async def _accept(self, inbox: Inbox, submission: Submission, key: str) -> None:
        # Asked first, so that nothing is written while Temporal is away.
        await self._temporal.connect()
        try:
            if submission.if_busy == "replace" and submission.blocked is None:
                queued = await self._replace(inbox, replace(submission, abandon=True), key)
            else:
                queued = await admit(self._app, inbox, submission, key)
        except Backlogged:
            # Whoever posted that work may have died before telling Temporal.
            await self._temporal.wake_if_idle(inbox.key)
            raise
        if queued is None:
            await self._wake_for_queue(inbox)
            return
        try:
            await self._temporal.wake(inbox.key)
        except Unavailable:
            # One with a key stays, since a repeat of it may have been acknowledged meanwhile.
            if submission.idempotency_key is None:
                with suppress(StorageError):
                    await inbox.discard(queued)
            raise

    async def _replace(self, inbox: Inbox, submission: Submission, key: str) -> str | None:
        async def stop() -> None:
            # A repeat of a request must not cancel the run that the first one began.
            if not await inbox.is_repeat(await inbox.queue(), key):
                _ = await self._cancel_queued(inbox, only_in_front=True) or await cancel(self._app, inbox.key)

        return await replace_turn(self._app, inbox, stop, lambda: admit(self._app, inbox, submission, key))

    async def _wake_for_queue(self, inbox: Inbox) -> None:
        """Make sure that the queued messages get run, even if nobody follows them."""
        if (pending := await inbox.look()) and pending.queue:
            # An activity that is under way may have read the queue for the last time already.
            tell = self._temporal.wake if pending.due_message() else self._temporal.wake_if_idle
            await tell(inbox.key)

    async def _cancel_queued(self, inbox: Inbox, *, only_in_front: bool = False) -> bool:
        """Begin the run that waits for a worker, and end it before its first node."""
        pending = await inbox.look()
        work = Work("message", pending.due_message() if pending else None)
        if only_in_front and not work.is_in_front:
            return False
        if not (work.queued and (submission := await inbox.submission_for(work))):
            return False
        job = Job(self.feed, submission, work)
        job.driver.stop()
        with suppress(SessionBusy):
            await job.run_due()
        return job.driver.result is not None
