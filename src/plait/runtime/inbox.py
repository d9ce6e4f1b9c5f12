"""What waits for a session, and when it is due: queued messages, signals, timers, and a run that lost its process.

A queued message is a record of its session, named for its place in line and its idempotency key. The
commit that begins its run deletes it, and stores a receipt under the same key.
"""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, dataclass
from typing import Literal, NamedTuple

from plait import clock
from plait.errors import Overloaded, PlaitError, ResumeError, SessionBusy, StorageError, describe
from plait.events import new_id
from plait.limits import MAX_QUEUED_MESSAGES
from plait.runtime import signals
from plait.runtime.front_end import FrontEndInput
from plait.runtime.request import Caller, Submission
from plait.sessions.allowlist import Allowlist
from plait.sessions.blobs import Blobs, digest, pack, unpack
from plait.sessions.codec import Codec
from plait.sessions.head import INBOX, Head, OpenInterrupt, check_id
from plait.sessions.leases import BRIEF_LEASE_SECONDS, not_found
from plait.sessions.marks import DUE
from plait.sessions.writer import SessionWriter
from plait.storage.base import Batch, SessionKey, SessionRow, Storage

# Raised only for a message that an older worker must not run. Fields that it doesn't know are ignored.
_FORMAT = 2
_RECEIPTS = "receipt/"
_REFUSALS = "refused/"
# Place 0 is for held answers, and for a submission that found the session free.
# It goes before the queue, and through a pause.
_FRONT = f"{INBOX}{0:012}/"
# In the name of a message that may join the running turn.
STEER = "/steer/"
# A record that holds the queue back is named for when it lapses, in case its process dies.
_HOLDS = "hold/"


class Work(NamedTuple):
    """What a session needs next. `queued` names the record of a message."""

    kind: Literal["message", "takeover", "wake", "notify"]
    queued: str | None = None

    @property
    def is_in_front(self) -> bool:
        """Whether this is a submission that found the session free, and so did not ask to wait."""
        return bool(self.queued and self.queued.startswith(_FRONT))


@dataclass(frozen=True, slots=True)
class Pending:
    """A session with the names of its queued messages and unread signals, as of one look."""

    row: SessionRow
    head: Head
    queue: list[str]
    signals: list[str]

    @property
    def is_busy(self) -> bool:
        """Whether a turn has begun and not ended."""
        return bool(self.head.questions) or self.row.status == "running"

    def due_message(self) -> str | None:
        """The queued message that waits for nothing but a process to run it."""
        if self.queue and (self.queue[0].startswith(_FRONT) or not self.is_busy):
            return self.queue[0]
        return None

    def due_interrupts(self) -> list[OpenInterrupt]:
        """The interrupts whose deadline has passed, and the waits whose time or signal has come."""
        now = clock.now()
        return [
            each
            for each in self.head.open_interrupts()
            if (each.expires_at is not None and each.expires_at <= now)
            or (each.signal and any(name.startswith(signals.prefix_of(each.signal)) for name in self.signals))
        ]

    def next_work(self) -> Work | None:
        """What the session needs now. One machine and Temporal's workers both choose by this."""
        now, name = clock.now(), self.due_message()
        may_run = self.head.retry_at <= now
        if name and (may_run or name.startswith(_FRONT)):
            return Work("message", name)
        if may_run and self.row.status == "running":
            return Work("takeover")
        if may_run and self.due_interrupts():
            return Work("wake")
        if any(each.notify_at is not None and each.notify_at <= now for each in self.head.open_interrupts()):
            return Work("notify")
        return None

    def due_in(self) -> float | None:
        """The seconds until there may be work, or `None` if only a submission or a signal can bring any."""
        if self.next_work():
            return 0.0
        due_at = self.head.due_at(has_queue=bool(self.queue))
        return None if due_at is None else max(due_at - clock.now(), 0.0)


class Inbox:
    def __init__(self, storage: Storage, key: SessionKey) -> None:
        self.storage, self.key = storage, key

    async def queue(self) -> list[str]:
        """The names of the queued messages, in order."""
        return await self.storage.names(self.key, INBOX)

    async def look(self) -> Pending | None:
        row = await self.storage.read(self.key)
        return await self.pending(row, Head.load(row.head)) if row else None

    async def pending(self, row: SessionRow, head: Head, *, with_queue: bool = True) -> Pending:
        queue = await self.queue() if with_queue else []
        awaited = any(each.signal for each in head.open_interrupts())
        return Pending(
            row, head, queue, await self.storage.names(self.key, signals.PREFIX) if awaited else []
        )

    async def submission_for(self, work: Work) -> Submission | None:
        """The submission that does `work`, or `None` if its queued message has gone."""
        _, user_id, session_id = self.key
        if work.queued is None:
            return Submission(user_id=user_id, session_id=session_id)
        for data in (await self.storage.get(self.key, [work.queued])).values():
            stored, blobs = unpack(data), Blobs()
            if stored["format"] > _FORMAT:
                raise StorageError("This message was sent by a newer release of Plait. Upgrade the worker.")
            blobs.trees, codec = stored["blobs"], Codec(Allowlist(), blobs)
            by, front_end = stored.get("by"), codec.decode(stored.get("front_end"))
            return Submission(
                user_id=user_id,
                session_id=session_id,
                message=codec.decode(stored["message"]),
                abandon=stored["abandon"],
                idempotency_key=stored["key"],
                invocation_id=stored.get("invocation_id"),
                screened=stored.get("screened", False),
                blocked=codec.decode(stored.get("blocked")),
                by=by and Caller(by["user_id"], roles=by["roles"]),
                front_end=front_end and FrontEndInput(**front_end),
            )
        return None

    async def enqueue(self, submission: Submission, idempotency_key: str) -> str | None:
        """Put a message at the end of the queue, and give its name. `None` if one with its key was accepted before."""
        queue = await self.queue()
        if await self.is_repeat(queue, idempotency_key):
            return None
        if len(queue) >= MAX_QUEUED_MESSAGES:
            raise Overloaded(
                f"Session {self.key.session_id!r} has {MAX_QUEUED_MESSAGES} messages in its queue. Send more later."
            )
        row = await self.storage.read(self.key)
        if row is None:
            with suppress(SessionBusy):
                if made := await self.storage.acquire(self.key, BRIEF_LEASE_SECONDS, create=True):
                    await self.storage.commit(made[0], Batch(release=True))
        steers = submission.if_busy == "steer" and bool(
            submission.message and row and row.status == "running"
        )
        place = int(queue[-1].split("/")[1]) + 1 if queue else 1
        name, data = queued_record(submission, idempotency_key, place, steers=steers)
        if not await self.storage.amend(self.key, name, data, (DUE, 0.0)):
            raise not_found(self.key)
        return name

    @asynccontextmanager
    async def holding_queue(self, seconds: float) -> AsyncIterator[None]:
        """Keep queued messages from beginning, so that a message that replaces a turn gets the session first."""
        name = f"{_HOLDS}{time.time() + seconds:.0f}/{new_id()}"
        is_held = bool(await self.queue()) and await self.storage.amend(self.key, name, b"")
        try:
            yield
        finally:
            if is_held:
                with suppress(StorageError):
                    await self.discard(name)

    async def is_queue_held(self) -> bool:
        holds = await self.storage.names(self.key, _HOLDS)
        return any(int(name.split("/")[1]) > time.time() for name in holds)

    async def is_repeat(self, queue: list[str], idempotency_key: str) -> bool:
        """`queue` must have been read first: a queued message becomes a receipt, and never the reverse."""
        return is_queued(queue, idempotency_key) or await self.receipt(idempotency_key) is not None

    async def receipt(self, idempotency_key: str | None) -> int | None:
        """If a submission with this key has begun, the `seq` of the last event before its own."""
        if idempotency_key is None:
            return None
        check_id("The idempotency key", idempotency_key)
        found = await self.storage.get(self.key, [_RECEIPTS + digest(idempotency_key)])
        return next((unpack(data)["after"] for data in found.values()), None)

    async def discard(self, name: str) -> None:
        await self.storage.amend(self.key, name, None)

    async def refuse(self, name: str, error: Exception) -> None:
        """Discard a queued message that can't be run, and keep the reason for its sender."""
        reason = {"kind": "resume" if isinstance(error, ResumeError) else "other", "message": describe(error)}
        await self.storage.amend(self.key, _REFUSALS + name.rpartition("/")[2], pack(reason))
        await self.discard(name)

    async def refusal(self, idempotency_key: str) -> PlaitError | None:
        for data in (await self.storage.get(self.key, [_REFUSALS + digest(idempotency_key)])).values():
            reason = unpack(data)
            return (ResumeError if reason["kind"] == "resume" else PlaitError)(reason["message"])
        return None


def acknowledge(writer: SessionWriter, idempotency_key: str | None, queued: str | None) -> None:
    """Have the next commit say that a submission has begun, with the events that are recorded from now on."""
    if idempotency_key is not None:
        writer.put(_RECEIPTS + digest(idempotency_key), pack({"after": writer.event_count}))
    if queued:
        writer.delete([queued])
        writer.unmark([queued])


def queued_record(
    submission: Submission, idempotency_key: str, place: int = 0, *, steers: bool = False
) -> tuple[str, bytes]:
    """The name and bytes of a submission's record."""
    codec, by = Codec(Allowlist(), blobs := Blobs()), submission.by
    front_end = asdict(submission.front_end) if submission.front_end else None
    # Workers of an earlier release may still take a message that needs nothing but its turn.
    changes_turn = front_end and any(front_end[name] for name in ("regenerate", "tools", "context", "state"))
    stored = {
        # An older worker would skip the middleware of a screened message, and not check who answers.
        "format": _FORMAT if submission.screened or by or changes_turn else 1,
        "message": codec.encode(submission.message, "The message"),
        "screened": submission.screened,
        "blocked": codec.encode(submission.blocked, "The reply"),
        "front_end": codec.encode(front_end, "What the front end sent"),
        "blobs": blobs.trees,
        "abandon": submission.abandon,
        "key": idempotency_key,
        "invocation_id": submission.invocation_id,
        "by": by and {"user_id": by.user_id, "roles": sorted(by.roles)},
    }
    return f"{INBOX}{place:012}{STEER if steers else '/'}{digest(idempotency_key)}", pack(stored)


def is_queued(queue: list[str], idempotency_key: str) -> bool:
    return digest(idempotency_key) in (name.rpartition("/")[2] for name in queue)
