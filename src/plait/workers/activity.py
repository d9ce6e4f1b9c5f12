"""The Temporal activity, which does the next thing that a session needs.

Whatever leaves here is kept in Temporal's history. So the activity returns a number, and its failures
have fixed words, while their causes, which may quote the conversation, go to the log.
"""

import asyncio
import itertools
import logging
import time
from datetime import timedelta

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from plait import clock
from plait.errors import SessionBusy, StorageError, Unavailable, describe
from plait.runtime.app import App
from plait.runtime.inbox import Inbox
from plait.runtime.opening import MAX_TAKEOVERS, NewerVersion
from plait.runtime.scheduler import Scheduler, due_sessions
from plait.sessions.marks import DUE
from plait.sessions.schedule_records import SCHEDULES
from plait.storage.base import SessionKey
from plait.workers.temporal import OLDER_WORKER_ATTEMPTS, TemporalClient
from plait.workers.workflow import ACTIVITY, UNKNOWN_APP, NextWake, SessionRef

logger = logging.getLogger(__name__)

_BUSY_SECONDS = 1.0
_HANDOVER_DELAY = timedelta(seconds=0.5)
_SWEEP_SECONDS = 0.5
_MAX_SWEEP_SECONDS = 60.0
_SWEEPS_FOR_STALLED = 10
# By then, Temporal's own timer has fired if there is one.
_OVERDUE_SECONDS = 0.5
# A sleep may be longer than Temporal's timers can be.
_LONGEST_TIMER_SECONDS = 365 * 86400.0


class SessionActivity:
    def __init__(self, app: App, temporal: TemporalClient) -> None:
        self._app, self._storage, self._temporal = app, app.storage, temporal
        self.scheduler = Scheduler(app)

    async def wake_overdue(self) -> None:
        """Tell Temporal of work that was stored without it, as by a `Runner` or while it was away, until cancelled."""
        pause = _SWEEP_SECONDS
        for sweep in itertools.count(1):
            await asyncio.sleep(pause)
            start, with_stalled = time.monotonic(), sweep % _SWEEPS_FOR_STALLED == 0
            try:
                async for key in due_sessions(
                    self._app, with_stalled=with_stalled, overdue_by=_OVERDUE_SECONDS
                ):
                    if (row := await self._storage.read(key)) and not row.lease_left:
                        await self._temporal.wake_if_idle(key)
            except (StorageError, Unavailable) as error:
                logger.debug("Could not look for overdue work: %s", error)
            # Behind busy workers, Temporal already knows of most that is overdue, and asking takes long.
            pause = min(max(_SWEEP_SECONDS, 4 * (time.monotonic() - start)), _MAX_SWEEP_SECONDS)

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
            due_in = await self._do_next(key, info.attempt)
            return NextWake(due_in and min(due_in, _LONGEST_TIMER_SECONDS))
        except NewerVersion as error:
            is_patient = info.attempt <= OLDER_WORKER_ATTEMPTS
            if info.attempt == 1 or not is_patient:
                logger.warning("A session of user %r is left for a newer worker: %s", session.user_id, error)
            delay = _HANDOVER_DELAY if is_patient else None
            raise _failure("The session needs a newer worker.", type(error).__name__, delay) from None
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
        """Do one piece of the session's work, and give the seconds until the next."""
        if await self._storage.read(key) is None:
            logger.warning(
                "Session %r of user %r is not in this worker's database. Unless it was deleted, the worker "
                "and its clients have different databases.",
                key.session_id,
                key.user_id,
            )
            return None
        try:
            _, following = await self.scheduler.do_next(key, stall_on_outage=attempt <= MAX_TAKEOVERS)
        except SessionBusy:
            return _BUSY_SECONDS
        if key.session_id != SCHEDULES:
            pending = await Inbox(self._storage, key).look()
            return pending.due_in() if pending else None
        for target in following:
            await self._temporal.wake(target)
        due = (await self._storage.marks(key)).get(DUE)
        return max(due[1] - clock.now(), 0.0) if due else None


async def _heartbeat(seconds: float) -> None:
    while True:
        await asyncio.sleep(seconds)
        activity.heartbeat()


def _failure(message: str, kind: str, delay: timedelta | None = None) -> ApplicationError:
    # Benign only keeps the SDK from logging it a second time.
    return ApplicationError(
        message, type=kind, next_retry_delay=delay, category=ApplicationErrorCategory.BENIGN
    )
