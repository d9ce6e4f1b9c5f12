"""What waits for a session, and when it is due: queued messages, deadlines, and a run that lost its process.

A queued message is a record of its session, named for its place in line and its idempotency key. The
commit that begins its run deletes it, and stores a receipt under the same key.
"""

import time
from typing import NamedTuple

from plait.errors import PlaitError, ResumeError, StorageError, describe
from plait.runtime.request import Submission, answer
from plait.sessions.allowlist import Allowlist
from plait.sessions.blobs import Blobs, digest, pack, unpack
from plait.sessions.codec import Codec
from plait.sessions.head import INBOX, Head, check_id
from plait.storage.base import SessionKey, SessionRow, Storage

# Raised only for a message that an older worker must not run. Fields that it doesn't know are ignored.
_FORMAT = 2
_RECEIPTS = "receipt/"
_REFUSALS = "refused/"
# Place 0 is for a submission that found the session free. It goes before the queue, and through a pause.
_FRONT = f"{INBOX}{0:012}/"
# A Runner may end a pause without the fleet, and then nobody wakes the queue behind it.
_PAUSED_QUEUE_SECONDS = 600.0


class Work(NamedTuple):
    """What a session needs next: a `queued` message run, the defaults of `expired` interrupts, or else a takeover."""

    queued: str | None = None
    expired: tuple[str, ...] = ()

    @property
    def is_takeover(self) -> bool:
        return not (self.queued or self.expired)


class Inbox:
    def __init__(self, storage: Storage, key: SessionKey) -> None:
        self.storage, self.key = storage, key

    async def queue(self) -> list[str]:
        """The names of the queued messages, in order."""
        return await self.storage.names(self.key, INBOX)

    async def submission_for(self, work: Work, row: SessionRow) -> Submission | None:
        """The submission that does `work`, or `None` if its queued message has gone."""
        _, user_id, session_id = self.key
        if work.queued is None:
            interrupts = Head.load(row.head).open_interrupts()
            defaults = {each.id: each.default or {} for each in interrupts if each.id in work.expired}
            return Submission(
                user_id=user_id, session_id=session_id, message=answer(defaults) if defaults else None
            )
        for data in (await self.storage.get(self.key, [work.queued])).values():
            stored, blobs = unpack(data), Blobs()
            if stored["format"] > _FORMAT:
                raise StorageError("This message was sent by a newer release of Plait. Upgrade the worker.")
            blobs.trees, codec = stored["blobs"], Codec(Allowlist(), blobs)
            return Submission(
                user_id=user_id,
                session_id=session_id,
                message=codec.decode(stored["message"]),
                abandon=stored["abandon"],
                idempotency_key=stored["key"],
                screened=stored.get("screened", False),
                blocked=codec.decode(stored.get("blocked")),
            )
        return None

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
        reason = {
            "kind": "resume" if isinstance(error, ResumeError) else "other",
            "message": describe(error),
        }
        await self.storage.amend(self.key, _REFUSALS + name.rpartition("/")[2], pack(reason))
        await self.discard(name)

    async def refusal(self, idempotency_key: str) -> PlaitError | None:
        for data in (await self.storage.get(self.key, [_REFUSALS + digest(idempotency_key)])).values():
            reason = unpack(data)
            return (ResumeError if reason["kind"] == "resume" else PlaitError)(reason["message"])
        return None


def receipt_record(idempotency_key: str, after: int) -> tuple[str, bytes]:
    """The name and bytes of what `Inbox.receipt` reads."""
    return _RECEIPTS + digest(idempotency_key), pack({"after": after})


def queued_record(submission: Submission, idempotency_key: str, queue: list[str]) -> tuple[str, bytes]:
    """The name and bytes of a submission's record. One that asks to be queued goes behind `queue`."""
    last = int(queue[-1].split("/")[1]) if queue else 0
    place = last + 1 if submission.queue else 0
    codec = Codec(Allowlist(), blobs := Blobs())
    stored = {
        # An older worker would skip the middleware of a screened message.
        "format": _FORMAT if submission.screened else 1,
        "message": codec.encode(submission.message, "The message"),
        "screened": submission.screened,
        "blocked": codec.encode(submission.blocked, "The reply"),
        "blobs": blobs.trees,
        "abandon": submission.abandon,
        "key": idempotency_key,
    }
    return f"{INBOX}{place:012}/{digest(idempotency_key)}", pack(stored)


def is_queued(queue: list[str], idempotency_key: str) -> bool:
    return digest(idempotency_key) in (name.rpartition("/")[2] for name in queue)


def due_message(row: SessionRow, queue: list[str]) -> str | None:
    """The queued message that waits for nothing but a worker."""
    if queue and (queue[0].startswith(_FRONT) or not (row.waiting or row.status == "running")):
        return queue[0]
    return None


def next_work(row: SessionRow, queue: list[str]) -> Work | None:
    """What the session needs now. One machine and Temporal's workers both choose by this."""
    if name := due_message(row, queue):
        return Work(name)
    if row.status == "running":
        return Work()
    expired = tuple(interrupt for interrupt, at in _deadlines(row).items() if at <= time.time())
    return Work(expired=expired) if expired else None


def due_in(row: SessionRow, queue: list[str]) -> float | None:
    """The seconds until there may be work, or `None` if only a submission can bring any."""
    if next_work(row, queue):
        return 0.0
    waits = [max(at - time.time(), 0.0) for at in _deadlines(row).values()]
    return min(waits + ([_PAUSED_QUEUE_SECONDS] if queue else []), default=None)


def _deadlines(row: SessionRow) -> dict[str, float]:
    interrupts = Head.load(row.head).open_interrupts() if row.waiting else []
    return {interrupt.id: interrupt.expires_at for interrupt in interrupts if interrupt.expires_at}
