"""Answers that come while another branch of their turn runs. They wait in the inbox for that run to stop."""

from plait import clock
from plait.errors import ResumeError, SessionBusy
from plait.runtime.inbox import Inbox, Work, queued_record
from plait.runtime.request import Submission
from plait.sessions.leases import not_found
from plait.sessions.marks import DUE


async def hold_answers(inbox: Inbox, submission: Submission, key: str, busy: SessionBusy) -> str | None:
    """Store answers that found their session `busy`, and give the record's name. `None` if `key` was accepted before.

    They are checked as a run would check them. Raises `busy` for anything but answers to a turn that goes on.
    """
    ids = _answered_ids(submission)
    if not ids:
        raise busy
    # The queue before the head: an answer that leaves the queue meanwhile has then closed its interrupt.
    queue = await inbox.queue()
    taken = await _held_ids(inbox, queue)
    pending = await inbox.look()
    if await inbox.is_repeat(queue, key):
        return None
    # Otherwise whoever has the lease may be about to commit an answer to the same interrupt.
    if pending is None or not (pending.row.status == "running" or taken):
        raise busy
    for interrupt, _ in submission.check_fits(pending.row, pending.head):
        if interrupt.id in taken:
            raise ResumeError(f"Interrupt {interrupt.id!r} was answered already.")
        if interrupt.expires_at is not None and interrupt.expires_at <= clock.now():
            raise ResumeError(
                f"The deadline of interrupt {interrupt.id!r} has passed, so its default counts."
            )
    name, data = queued_record(submission, key)
    if not await inbox.storage.amend(inbox.key, name, data, (DUE, 0.0)):
        raise not_found(inbox.key)
    # No lease keeps two senders apart, so one that finds a rival steps back.
    if ids & await _held_ids(inbox, [other for other in await inbox.queue() if other != name]):
        await inbox.discard(name)
        if await inbox.receipt(key) is None:
            raise busy
    return name


def _answered_ids(submission: Submission | None) -> set[str | None]:
    message = submission.message if submission else None
    return {response.id for response in message.get_function_responses()} if message else set()


async def _held_ids(inbox: Inbox, queue: list[str]) -> set[str | None]:
    ids: set[str | None] = set()
    for work in (Work("message", name) for name in queue):
        if work.is_in_front:
            ids |= _answered_ids(await inbox.submission_for(work))
    return ids
