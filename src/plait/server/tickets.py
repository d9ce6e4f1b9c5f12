"""Limiting how long a request waits for its message, which may be queued behind a pause of weeks."""

import asyncio
from dataclasses import dataclass

from plait.runtime.inbox import Inbox
from plait.runtime.request import Submission
from plait.server.backend import Backend
from plait.workers.dispatch import Ticket

_LOOK_SECONDS = 1.0


class StillQueued(Exception):
    """The request stops waiting. Its message stays in the queue, and runs when its turn comes."""


async def submit(api: Backend, submission: Submission) -> Ticket:
    """Submit, and give a ticket whose `began` raises `StillQueued` if the message is held up by a pause."""
    ticket = await api.dispatcher.submit(submission)
    if submission.if_busy not in ("queue", "steer"):
        return ticket
    inbox = api.app.inbox(submission.user_id, submission.session_id)
    return _LimitedTicket(ticket, inbox, api.options.queue_wait_seconds)


@dataclass(frozen=True, slots=True)
class _LimitedTicket:
    ticket: Ticket
    inbox: Inbox
    seconds: float

    async def began(self) -> int:
        beginning = asyncio.create_task(self.ticket.began())
        try:
            await asyncio.wait([beginning], timeout=self.seconds)
            while not beginning.done():
                if await self._is_behind_pause() and not beginning.done():
                    raise StillQueued
                await asyncio.wait([beginning], timeout=_LOOK_SECONDS)
            return beginning.result()
        finally:
            beginning.cancel()

    async def _is_behind_pause(self) -> bool:
        pending = await self.inbox.look()
        return bool(pending and pending.queue and pending.row.status in ("paused", "waiting"))
