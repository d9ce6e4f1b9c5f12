"""What one call of a tool does with a session, and how long it waits for the run."""

import asyncio
import hashlib
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Any

from plait.errors import InvalidArgument
from plait.events import Event, new_id
from plait.runners import Caller, RunResult, answer
from plait.runtime.following import Follower
from plait.runtime.request import Submission
from plait.runtime.result import result_of
from plait.server.backend import Backend
from plait.server.disclosure import failure
from plait.server.mcp.progress import Progress
from plait.sessions.head import check_id
from plait.types import Content, as_content
from plait.workers.dispatch import Receipt, Ticket

# Many clients give up on a call after a minute, whatever its progress. Their model would then call again.
WAIT_SECONDS = 45.0


class StillRunning(Exception):
    """The call stops waiting, and the run goes on."""

    def __init__(self, session_id: str) -> None:
        self.session_id = session_id


@dataclass(frozen=True, slots=True)
class Call:
    """A call for the sessions of `user_id`. `person` is who gives the answers."""

    api: Backend
    user_id: str
    person: Caller | None
    progress: Progress
    idempotency_key: str | None
    # For the whole call, which follows the run again after each form.
    deadline: float = field(default_factory=lambda: monotonic() + WAIT_SECONDS)

    async def run(self, message: str, session_id: str) -> RunResult:
        if (key := self.idempotency_key) is not None:
            check_id("The idempotency key", key)
            # A repeat must find the session that the first call made.
            session_id = session_id or hashlib.sha256(key.encode()).hexdigest()[:24]
        return await self._submit(session_id or new_id(), as_content(message), key)

    async def answer(self, answers: dict[str, dict[str, Any]], session_id: str) -> RunResult:
        return await self._submit(session_id, answer(answers, by=self.person))

    async def cancel(self, session_id: str) -> RunResult:
        await self.api.dispatcher.cancel(self.user_id, session_id)
        return await self.result(session_id)

    async def result(self, session_id: str) -> RunResult:
        async with self.api.follow(self.user_id, session_id) as follower:
            session = await self.api.session(self.user_id, session_id)
            if session.status in ("new", "forked"):
                raise InvalidArgument(f"Session {session.id!r} has had no run. Send it a message first.")
            if session.status in ("paused", "waiting"):
                end = Event(invocation_id=session.invocation_id, outcome=session.status)
                return result_of(end, session.id, session, {})
            has_ended = session.status not in ("running", "stalled")
            after = session.event_count - 1 if has_ended else session.event_count
            return await self._follow(session.id, follower, Receipt(after), has_ended=has_ended)

    async def _submit(self, session_id: str, message: Content, key: str | None = None) -> RunResult:
        submission = Submission(
            user_id=self.user_id, session_id=session_id, message=message, idempotency_key=key
        )
        async with self.api.follow(self.user_id, session_id) as follower:
            return await self._follow(session_id, follower, await self.api.dispatcher.submit(submission))

    async def _follow(
        self, session_id: str, follower: Follower, ticket: Ticket, *, has_ended: bool = False
    ) -> RunResult:
        error = None
        # A client that loses its connection needs the id to get the result.
        async with self.progress.beginning_with(f"Session {session_id}"):
            # With no limit: until the run has begun, the session's result is that of the run before.
            after = await ticket.began()
            left = None if has_ended else self.deadline - monotonic()
            try:
                async with asyncio.timeout(left), aclosing(follower.run(after)) as events:
                    async for event in events:
                        await self.progress.tell_of(event)
                        error = failure(event)
            except TimeoutError:
                raise StillRunning(session_id) from None
        return replace(follower.result, error=error or follower.result.error)
