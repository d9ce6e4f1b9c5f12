"""Cancelling a session's turn, in whichever process it runs."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from plait.errors import SessionBusy, SessionNotFound
from plait.events import Event, Outcome
from plait.runtime.app import App
from plait.runtime.ending import end_turn
from plait.runtime.inbox import Inbox
from plait.storage.base import SessionKey

T = TypeVar("T")

_REPLACE_TRIES = 10
_POLL_SECONDS = 0.05
# Several times as long as a run takes to see a request to cancel.
_NOTICE_SECONDS = 1.0


async def cancel(app: App, key: SessionKey) -> bool:
    """Cancel the turn, and return true only once that is on record.

    The session may pass from one holder to the next meanwhile, as when an answer arrives. So this goes on
    until the session's events tell how the turn ended.
    """
    row = await app.storage.read(key)
    if row is None:
        return False
    outcomes, requested = _Outcomes(app, key, row.event_count), False
    deadline = time.monotonic() + max(row.lease_left, app.settings.lease_seconds) + _NOTICE_SECONDS
    while not await outcomes.turn_has_ended():
        if time.monotonic() > deadline:
            raise SessionBusy(
                f"The run of session {key.session_id!r} was told to stop, and has not yet. Its code may be "
                "catching the cancellation.",
                _NOTICE_SECONDS,
            )
        if writer := app.leases.held(key):
            writer.request_stop()
            await asyncio.wait([writer.closed], timeout=_POLL_SECONDS)
        elif await app.storage.request_cancel(key):
            requested = True
            await asyncio.sleep(_POLL_SECONDS)
        else:
            try:
                return await _cancel_idle(app, key, outcomes)
            except SessionBusy:
                continue
            except SessionNotFound:
                return False
    # The last request may have reached the next turn, if this one ended just before it.
    deadline = time.monotonic() + _NOTICE_SECONDS
    while requested and not outcomes.cancelled and time.monotonic() < deadline:
        requested = bool((row := await app.storage.read(key)) and row.lease_left)
        await outcomes.turn_has_ended()
        await asyncio.sleep(_POLL_SECONDS if requested else 0)
    return outcomes.cancelled


async def replace_turn(
    app: App, inbox: Inbox, stop: Callable[[], Awaitable[object]], begin: Callable[[], Awaitable[T]]
) -> T:
    """`stop` the session's turn and `begin` another, ahead of the queue. Of several that race, the last one wins."""
    async with inbox.holding_queue(app.settings.lease_seconds + 5 * _NOTICE_SECONDS):
        for _ in range(_REPLACE_TRIES - 1):
            await stop()
            with suppress(SessionBusy):
                return await begin()
        await stop()
        return await begin()


class _Outcomes:
    """How the session's runs have ended since the event `seen`."""

    def __init__(self, app: App, key: SessionKey, seen: int) -> None:
        self._sessions, self._key, self._seen = app.sessions, key, seen
        self._found: set[Outcome | None] = set()

    @property
    def cancelled(self) -> bool:
        return "cancelled" in self._found

    async def turn_has_ended(self) -> bool:
        events = await self._sessions.get_events(**self._key._asdict(), after=self._seen)
        self._seen += len(events)
        self._found.update(event.outcome for event in events)
        return bool(self._found & {"cancelled", "completed", "failed", "blocked"})


async def _cancel_idle(app: App, key: SessionKey, outcomes: _Outcomes) -> bool:
    """Cancel a turn that is paused or has lost its process."""
    async with app.leases.hold_briefly(key) as writer:
        head = writer.head
        if await outcomes.turn_has_ended() or not (writer.row.status == "running" or head.questions):
            return outcomes.cancelled
        end_turn(writer)
        writer.record(Event(invocation_id=head.invocation_id, author=app.program.name, outcome="cancelled"))
        writer.set_status("cancelled")
        await writer.release()
    return True
