"""Refusing a submission as a runner would, or else putting it in its session's inbox for a worker."""

import asyncio
from contextlib import suppress

from plait import clock
from plait.errors import SessionBusy, SessionNotFound
from plait.runtime.app import App
from plait.runtime.held_answers import hold_answers
from plait.runtime.inbox import Inbox, Pending, Work, queued_record
from plait.runtime.request import NothingToResume, Submission
from plait.sessions.marks import DUE

# Longer than a client may take to tell Temporal of a message, or to withdraw it if Temporal is away.
_UNTOLD_SECONDS = 15.0
_DUPLICATE_WAITS = (0.02, 0.05, 0.15)


class Backlogged(SessionBusy):
    """The session has work that no worker is doing."""


async def admit(app: App, inbox: Inbox, submission: Submission, key: str) -> str | None:
    """The name of the new queued message, or `None` if one with the idempotency `key` was accepted before."""
    if submission.if_busy in ("queue", "steer"):
        return await inbox.enqueue(submission, key)
    # Whoever has the session may be a duplicate of this submission, about to commit.
    for seconds in _DUPLICATE_WAITS if submission.idempotency_key else ():
        with suppress(SessionBusy):
            return await _put_in_front(app, inbox, submission, key)
        await asyncio.sleep(seconds)
    try:
        return await _put_in_front(app, inbox, submission, key)
    except SessionBusy as busy:
        return await hold_answers(inbox, submission, key, busy)


async def _put_in_front(app: App, inbox: Inbox, submission: Submission, key: str) -> str | None:
    queue = await inbox.queue()
    if await inbox.is_repeat(queue, key):
        return None
    # Taking the lease only to refuse would keep out the worker that is on its way.
    if queue and (pending := await inbox.look()) and not pending.row.lease_left:
        _check_free(pending, submission)
    try:
        async with app.leases.hold_briefly(inbox.key, create=submission.is_new_turn) as writer:
            pending = await inbox.pending(writer.row, writer.head)
            if await inbox.is_repeat(pending.queue, key):
                return None
            _check_free(pending, submission)
            # The worker checks again, and against its own graph.
            submission.check_fits(writer.row, writer.head)
            name, data = queued_record(submission, key)
            writer.put(name, data)
            # Workers find it by this mark if this process dies before it tells Temporal.
            writer.mark(name, DUE, clock.now() + _UNTOLD_SECONDS)
            await writer.release()
    except SessionNotFound as error:
        raise NothingToResume(str(error)) from None
    return name


def _check_free(pending: Pending, submission: Submission) -> None:
    replaces = submission.abandon or (submission.message is None and submission.blocked is None)
    # A message that replaces a turn goes before those that were queued behind that turn.
    due = Work("message", pending.due_message())
    is_due = due.is_in_front if submission.if_busy == "replace" else due.queued
    if is_due or (pending.row.status == "running" and not replaces):
        raise Backlogged(
            f"Session {submission.session_id!r} is in use by another run, which waits for a worker. "
            "Wait for that run or cancel it, or queue this message.",
            retry_after=1.0,
        )
