"""Refusing a submission as a runner would, or else putting it in its session's inbox."""

import asyncio
from contextlib import suppress

from plait.errors import SessionBusy, SessionNotFound
from plait.runtime.app import App
from plait.runtime.inbox import Inbox, due_message, is_queued, queued_record
from plait.runtime.request import NothingToResume, Submission
from plait.sessions.leases import not_found
from plait.storage.base import SessionRow
from plait.workers.errors import Overloaded

MAX_QUEUED = 100
# The lease is held for one commit, and stays taken this long if the process dies meanwhile.
_LEASE_SECONDS = 5.0
_DUPLICATE_WAITS = (0.02, 0.05, 0.15)


class Backlogged(SessionBusy):
    """The session has work that no worker is doing."""


class Admission:
    """`key` is the submission's idempotency key, or a random one."""

    def __init__(self, app: App, inbox: Inbox, submission: Submission, key: str) -> None:
        self._leases, self._inbox, self._submission, self._key = app.leases, inbox, submission, key
        self._session_id = submission.session_id

    async def post(self) -> str | None:
        """The name of the new queued message, or `None` if one with its key was accepted before."""
        # Whoever has the session may be a duplicate of this submission, about to commit.
        for seconds in _DUPLICATE_WAITS if self._submission.idempotency_key else ():
            with suppress(SessionBusy):
                return await self._post()
            await asyncio.sleep(seconds)
        return await self._post()

    async def _post(self) -> str | None:
        inbox = self._inbox
        queue = await inbox.queue()
        if await self._is_repeat(queue):
            return None
        if self._submission.queue:
            return await self._append(queue)
        # Taking the lease only to refuse would keep out the worker that is on its way.
        if queue and (row := await inbox.storage.read(inbox.key)) and not row.lease_left:
            self._check_free(row, queue)
        try:
            async with self._leases.hold(
                inbox.key, None, _LEASE_SECONDS, create=self._submission.is_new_turn
            ) as writer:
                writer.begin_closing()
                queue = await inbox.queue()
                if await self._is_repeat(queue):
                    return None
                self._check_free(writer.row, queue)
                # The worker checks again, and against its own graph.
                self._submission.check_fits(writer.row, writer.head)
                name, data = queued_record(self._submission, self._key, queue)
                writer.put(name, data)
                await writer.release()
        except SessionNotFound as error:
            raise NothingToResume(str(error)) from None
        return name

    async def _append(self, queue: list[str]) -> str:
        inbox = self._inbox
        if len(queue) >= MAX_QUEUED:
            raise Overloaded(
                f"Session {self._session_id!r} has {MAX_QUEUED} messages in its queue. Send more later."
            )
        name, data = queued_record(self._submission, self._key, queue)
        if not await inbox.storage.amend(inbox.key, name, data):
            with suppress(SessionBusy):
                async with self._leases.hold(inbox.key, None, _LEASE_SECONDS, create=True) as writer:
                    await writer.release()
            if not await inbox.storage.amend(inbox.key, name, data):
                raise not_found(inbox.key)
        return name

    async def _is_repeat(self, queue: list[str]) -> bool:
        """`queue` must have been read first: a queued message becomes a receipt, and never the reverse."""
        given = self._submission.idempotency_key
        return is_queued(queue, self._key) or await self._inbox.receipt(given) is not None

    def _check_free(self, row: SessionRow, queue: list[str]) -> None:
        replaces_stalled = self._submission.message is None or self._submission.abandon
        if due_message(row, queue) or (row.status == "running" and not replaces_stalled):
            raise Backlogged(
                f"Session {self._session_id!r} is in use by another run, which waits for a worker. "
                "Wait for that run or cancel it, or queue this message.",
                retry_after=1.0,
            )
