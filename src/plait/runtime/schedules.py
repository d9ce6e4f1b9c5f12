"""Schedules: messages that are sent by a cron line. Firing one queues its message, under a key for that time."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from plait import clock
from plait.errors import Blocked, InvalidArgument, Overloaded, RunFailed, SessionNotFound
from plait.limits import MAX_SCHEDULES
from plait.runtime.app import App
from plait.runtime.inbox import is_queued
from plait.runtime.request import Submission
from plait.sessions.allowlist import Allowlist
from plait.sessions.blobs import Blobs, digest, pack, unpack
from plait.sessions.codec import Codec
from plait.sessions.head import check_id
from plait.sessions.marks import DUE
from plait.sessions.schedule_records import PATIENCE_SECONDS, PREFIX, schedules_key, session_prefix
from plait.sessions.writer import SessionWriter
from plait.storage.base import SessionKey
from plait.types import Content

logger = logging.getLogger(__name__)

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_MAX_CRON_LENGTH = 500
# What the invocation id of a turn that a schedule began starts with.
INVOCATION_PREFIX = "schedule-"


@dataclass(frozen=True, slots=True, kw_only=True)
class Schedule:
    """A stored schedule. `next_at` is when it fires next, in seconds since the epoch.

    Without a `session_id`, each time gets a new session. `last_session_id` is where it last sent its message.
    """

    name: str
    cron: str
    timezone: str
    message: Content
    user_id: str
    session_id: str | None
    next_at: float
    last_session_id: str | None = None


@dataclass(frozen=True, slots=True)
class _Stored:
    schedule: Schedule
    screened: bool
    # The idempotency key of the last message that it sent, which is also that turn's invocation id.
    last_key: str | None = None

    @property
    def record(self) -> str:
        return session_prefix(self.schedule.session_id) + digest(self.schedule.name)

    def dump(self) -> bytes:
        blobs = Blobs()
        message = Codec(Allowlist(), blobs).encode(self.schedule.message, "The message")
        fields = asdict(replace(self.schedule, message=message))
        return pack(
            {"schedule": fields, "blobs": blobs.trees, "screened": self.screened, "last": self.last_key}
        )

    @classmethod
    def load(cls, data: bytes) -> "_Stored":
        stored, blobs = unpack(data), Blobs()
        blobs.trees, fields = stored["blobs"], stored["schedule"]
        fields["message"] = Codec(Allowlist(), blobs).decode(fields["message"])
        return cls(Schedule(**fields), stored["screened"], stored["last"])


async def put(
    app: App, name: str, cron: str, message: Content, user_id: str, session_id: str | None, timezone: str
) -> Schedule:
    check_id("A schedule's name", name)
    next_at = next_time(cron, timezone, clock.now())
    target = app.key(user_id, name if session_id is None else session_id)
    submission = Submission(user_id=user_id, session_id=target.session_id, message=message).checked()
    if not submission.is_new_turn:
        raise InvalidArgument("A schedule sends a message, not answers.")
    submission = await app.screen(submission)
    if submission.message is None:
        raise Blocked(submission.blocked or "")
    schedule = Schedule(
        name=name,
        cron=cron,
        timezone=timezone,
        message=submission.message,
        user_id=user_id,
        session_id=session_id,
        next_at=next_at,
    )
    async with _holding(app, user_id, create=True) as (writer, stored):
        old = stored.get(name)
        if old is None and len(stored) >= MAX_SCHEDULES:
            raise Overloaded(f"User {user_id!r} has {MAX_SCHEDULES} schedules. Remove one first.")
        if old:
            writer.delete([old.record])
            # A program that sets its schedules at each start must not lose the time that it was down for.
            same = (old.schedule.cron, old.schedule.timezone) == (cron, timezone)
            next_at = old.schedule.next_at if same else next_at
            schedule = replace(schedule, next_at=next_at, last_session_id=old.schedule.last_session_id)
        stored[name] = new = _Stored(schedule, submission.screened, old.last_key if old else None)
        writer.put(new.record, new.dump())
    return schedule


async def remove(app: App, name: str, user_id: str) -> bool:
    check_id("A schedule's name", name)
    try:
        async with _holding(app, user_id) as (writer, stored):
            if old := stored.pop(name, None):
                writer.delete([old.record])
    except SessionNotFound:
        return False
    return old is not None


async def listing(app: App, user_id: str) -> list[Schedule]:
    return [each.schedule for _, each in sorted((await _load(app, user_id)).items())]


async def fire(app: App, key: SessionKey) -> list[SessionKey]:
    """Queue the message of each of a user's schedules that is due. Gives the sessions that got one."""
    sent: list[SessionKey] = []
    async with _holding(app, key.user_id, patience=0) as (writer, stored):
        now = clock.now()
        for name, each in stored.items():
            if each.schedule.next_at <= now:
                each, target = await _send(app, each)
                sent += filter(None, [target])
                # From now, so that however many times were missed, it fires once.
                next_at = next_time(each.schedule.cron, each.schedule.timezone, now)
                stored[name] = each = replace(each, schedule=replace(each.schedule, next_at=next_at))
                writer.put(each.record, each.dump())
    return sent


def next_time(cron: object, timezone: object, after: float) -> float:
    """When a cron line next matches. At a clock change, a fixed time is neither skipped nor doubled."""
    from cronsim import CronSim, CronSimError

    try:
        zone: Any = UTC if timezone == "UTC" else ZoneInfo(timezone)  # type: ignore[arg-type]
    except (ZoneInfoNotFoundError, ValueError, TypeError, OSError):
        raise InvalidArgument(
            f"{timezone!r:.80} is not a time zone. Give a name such as 'Europe/Paris'."
        ) from None
    problem = "it is not text of a usual length"
    if isinstance(cron, str) and len(cron) <= _MAX_CRON_LENGTH:
        try:
            times = CronSim(_NICKNAMES.get(cron.strip().lower(), cron), datetime.fromtimestamp(after, zone))
            # In the hour that repeats, cronsim may give a time of its first pass.
            return next(at for each in times if (at := each.timestamp()) > after)
        except CronSimError as error:
            problem = str(error).lower()
        except StopIteration:
            problem = "no date matches it"
    raise InvalidArgument(
        f"{cron!r:.80} is not a cron line: {problem}. Give a minute, hour, day, month and weekday, as in '0 9 * * 1-5'."
    )


async def _send(app: App, stored: _Stored) -> tuple[_Stored, SessionKey | None]:
    schedule = stored.schedule
    # The same after a crash, so that this time's message is queued once.
    key = f"{INVOCATION_PREFIX}{digest(f'{schedule.name} {schedule.next_at}')}"
    when = datetime.fromtimestamp(schedule.next_at, UTC).strftime("%Y%m%dT%H%M%SZ")
    inbox = app.inbox(schedule.user_id, schedule.session_id or f"{schedule.name:.80}-{when}-{key[-6:]}")
    submission = Submission(
        user_id=schedule.user_id,
        session_id=inbox.key.session_id,
        message=schedule.message,
        if_busy="queue",
        invocation_id=key,
        screened=stored.screened,
    )
    try:
        if await _is_unfinished(app, stored):
            raise Overloaded("Its last run has not ended.")
        await inbox.enqueue(await app.screen(submission), key)
    except (Overloaded, RunFailed) as error:
        logger.warning("Schedule %r of user %r skips %s. %s", schedule.name, schedule.user_id, when, error)
        return stored, None
    schedule = replace(schedule, last_session_id=inbox.key.session_id)
    return replace(stored, schedule=schedule, last_key=key), inbox.key


async def _is_unfinished(app: App, stored: _Stored) -> bool:
    if stored.last_key is None or stored.schedule.last_session_id is None:
        return False
    inbox = app.inbox(stored.schedule.user_id, stored.schedule.last_session_id)
    # The queue first: a queued message becomes a turn, and never the reverse.
    if is_queued(await inbox.queue(), stored.last_key):
        return True
    pending = await inbox.look()
    return bool(pending and pending.is_busy and pending.head.invocation_id == stored.last_key)


async def _load(app: App, user_id: str) -> dict[str, _Stored]:
    check_id("user_id", user_id)
    records = await app.storage.scan(schedules_key(app.name, user_id), PREFIX)
    return {each.schedule.name: each for each in map(_Stored.load, records.values())}


@asynccontextmanager
async def _holding(
    app: App, user_id: str, *, create: bool = False, patience: float = PATIENCE_SECONDS
) -> AsyncIterator[tuple[SessionWriter, dict[str, _Stored]]]:
    """A user's schedules by name, under their lease. They are committed with the time of the earliest."""
    check_id("user_id", user_id)
    async with app.leases.hold_briefly(
        schedules_key(app.name, user_id), create=create, patience=patience
    ) as writer:
        stored = await _load(app, user_id)
        yield writer, stored
        if stored:
            writer.mark(DUE, DUE, min(each.schedule.next_at for each in stored.values()))
        else:
            writer.unmark([DUE])
        await writer.release()
