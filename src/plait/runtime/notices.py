"""Telling the application of new interrupts, and reminding it of open ones, at least once each."""

import asyncio
import inspect
import logging
from collections.abc import Callable
from contextlib import suppress

from plait import clock
from plait.errors import SessionBusy, SessionNotFound, describe
from plait.events import InterruptNotice
from plait.runtime.app import App
from plait.runtime.failures import contained
from plait.sessions.head import Head, OpenInterrupt
from plait.storage.base import SessionKey

logger = logging.getLogger(__name__)

_CALL_SECONDS = 30.0
# After a failure or a crash, a notice is tried again after each of these waits, in seconds.
_RETRIES = (60, 300, 1800, 7200, 21600, 86400)


def claim_due(head: Head) -> list[OpenInterrupt]:
    """The interrupts whose notice is due. Each is put off, so that it is tried again unless `deliver` succeeds."""
    now = clock.now()
    due = [each for each in head.open_interrupts() if each.notify_at is not None and each.notify_at <= now]
    for each in due:
        retry = (
            {"notify_at": now + _RETRIES[each.tries], "tries": each.tries + 1}
            if each.tries < len(_RETRIES)
            else None
        )
        head.questions[each.id] = (each.model_copy(update=retry) if retry else _next_reminder(each)).dump()
    return due


async def notify(app: App, key: SessionKey) -> None:
    """Deliver the notices that are due for a session that no run holds."""
    async with app.leases.hold_briefly(key) as writer:
        due = claim_due(writer.head)
        writer.update_marks()
        await writer.release()
    await deliver(app, key, due)


async def deliver(app: App, key: SessionKey, due: list[OpenInterrupt]) -> None:
    """Call `on_interrupt` while the session is free, since the call may lead to an answer at once."""
    callback = app.settings.on_interrupt
    delivered = [each for each in due if callback is None or await _call(callback, key, each)]
    if not delivered:
        return
    # If a run has the session now, any of these that stay open are delivered again later.
    with suppress(SessionBusy, SessionNotFound):
        async with app.leases.hold_briefly(key) as writer:
            for each in delivered:
                if each.id in writer.head.questions:
                    writer.head.questions[each.id] = _next_reminder(each).dump()
            writer.update_marks()
            await writer.release()


def _next_reminder(interrupt: OpenInterrupt) -> OpenInterrupt:
    notify_at = interrupt.remind and clock.now() + interrupt.remind
    return interrupt.model_copy(update={"notify_at": notify_at, "tries": 0, "notices": interrupt.notices + 1})


async def _call(
    callback: Callable[[InterruptNotice], object], key: SessionKey, interrupt: OpenInterrupt
) -> bool:
    shown = dict(interrupt.public())
    try:
        with contained:
            async with asyncio.timeout(_CALL_SECONDS):
                called = callback(InterruptNotice(**shown, **key._asdict(), reminder=interrupt.notices))
                if inspect.isawaitable(called):
                    await called
    except Exception as error:
        logger.error(
            "on_interrupt failed for session %r: %s", key.session_id, describe(error), exc_info=error
        )
        return False
    return True
