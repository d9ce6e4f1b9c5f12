"""A message that waits for its session: following it from the inbox to the run that takes it."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any

from plait.errors import RunFailed, SessionBusy, SessionNotFound, StorageError, Unavailable, rebuilt
from plait.events import USER, Event, new_id
from plait.runtime.app import App
from plait.runtime.driver import Driver
from plait.runtime.following import Feed
from plait.runtime.inbox import Inbox, is_queued
from plait.runtime.request import Submission
from plait.runtime.result import RunResult
from plait.runtime.scheduler import Scheduler
from plait.sessions import SessionService
from plait.storage.base import SessionKey

_TAKEOVER_POLL_SECONDS = 0.5


class QueuedMessage:
    """The ticket of a message in a session's inbox. `nudge` is called at each look, to have somebody take it."""

    def __init__(
        self, feed: Feed, inbox: Inbox, idempotency_key: str, nudge: Callable[[], Awaitable[None]]
    ) -> None:
        self._feed, self._inbox, self._key, self._nudge = feed, inbox, idempotency_key, nudge

    async def began(self) -> int:
        """Wait until a run has taken the message, and give the `seq` of the last event before its own."""
        inbox, start = self._inbox, time.monotonic()
        while True:
            # The queue first: a queued message becomes a receipt, and never the reverse.
            queue = await inbox.queue()
            if (after := await inbox.receipt(self._key)) is not None:
                return after
            if not is_queued(queue, self._key):
                raise await inbox.refusal(self._key) or SessionNotFound(
                    f"Session {inbox.key.session_id!r} was deleted before this run began."
                )
            if self._feed.closed:
                raise Unavailable(
                    f"This server is stopping. The run was accepted: follow session {inbox.key.session_id!r}."
                )
            await self._nudge()
            await asyncio.sleep(min(max((time.monotonic() - start) / 5, 0.02), 0.5))


async def enqueue_here(scheduler: Scheduler, inbox: Inbox, submission: Submission) -> QueuedMessage:
    """Queue a screened message."""
    key = submission.idempotency_key or new_id()
    await inbox.enqueue(submission, key)
    return ticket_here(scheduler, inbox, key)


def ticket_here(scheduler: Scheduler, inbox: Inbox, key: str) -> QueuedMessage:
    """Whoever waits for this ticket has this process do the session's work until its message begins."""

    async def nudge() -> None:
        scheduler.serve_soon(inbox.key, most=1)

    return QueuedMessage(scheduler.feed, inbox, key, nudge)


class WaitingDriver:
    """A `Driver` for a message that runs at once if its session is free, and otherwise queues or steers.

    Once it is queued, the message is run even if the consumer leaves.
    """

    def __init__(self, app: App, scheduler: Scheduler, submission: Submission) -> None:
        self._app, self._scheduler, self._direct = app, scheduler, Driver(app, submission)
        self._result: RunResult | None = None

    @property
    def result(self) -> RunResult | None:
        return self._result or self._direct.result

    async def events(self) -> AsyncGenerator[Event, None]:
        direct, inbox, last, ending = self._direct, self._direct.inbox, None, []
        with suppress(SessionBusy):
            async with aclosing(direct.events()) as events:
                async for event in events:
                    yield event
            return
        async with self._scheduler.feed.follow(*inbox.key[1:]) as follower:
            after = await (await enqueue_here(self._scheduler, inbox, direct.submission)).began()
            watching = asyncio.create_task(self._take_over_if_stalled(inbox))
            try:
                async with aclosing(follower.run(after)) as events:
                    async for event in events:
                        if event.outcome not in (None, "stalled"):
                            ending.append(event)
                        elif event.author != USER:
                            yield event
                        last = event
            finally:
                watching.cancel()
        assert last is not None
        # A blocked message made no step.
        state = await state_left_by(
            self._app.sessions,
            inbox.key,
            None if direct.submission.blocked else follower.result.invocation_id,
        )
        result = self._result = replace(follower.result, state=state, output=self._app.program.output(last))
        # Only now, since a consumer may stop at the first of these, and ask for the result.
        for event in ending:
            yield event
        if result.status == "failed":
            node = last.author if last.author != self._app.program.name else None
            raise RunFailed(result.error or "", node, rebuilt(last.error_code or "", result.error or ""))

    async def _take_over_if_stalled(self, inbox: Inbox) -> None:
        while True:
            await asyncio.sleep(_TAKEOVER_POLL_SECONDS)
            with suppress(StorageError):
                if (
                    (row := await inbox.storage.read(inbox.key))
                    and row.status == "running"
                    and not row.lease_left
                ):
                    self._scheduler.serve_soon(inbox.key, most=1)


async def state_left_by(
    sessions: SessionService, key: SessionKey, invocation_id: str | None
) -> dict[str, Any]:
    """The state that a turn left, though the next in the queue may have begun. For `None`, the current state."""
    ids, before = key._asdict(), None
    session = await sessions.get_session(**ids, events=False)
    while session and invocation_id not in (None, session.invocation_id):
        steps = await sessions.get_history(**ids, before=before, limit=4)
        if not steps:
            break
        if step := next((step for step in steps if step.invocation_id == invocation_id), None):
            return step.state
        before = steps[-1].number
    return session.state if session else {}
