"""Putting a submission on a leased session. Each way checks all that it can before it changes anything."""

from plait.errors import InvalidArgument, ResumeError, SessionBusy
from plait.events import USER, Event
from plait.runtime import signals
from plait.runtime.app import Execution
from plait.runtime.front_end import FrontEndInput, find_turn_start, note_turn
from plait.runtime.inbox import Inbox, Work
from plait.runtime.interrupts import answer_key
from plait.runtime.request import Submission, answer
from plait.runtime.run import Run
from plait.runtime.step_log import StepLog
from plait.sessions.head import OpenInterrupt
from plait.sessions.snapshot import detached
from plait.sessions.writer import SessionWriter
from plait.types import Content

MAX_TAKEOVERS = 3


class MustQueue(SessionBusy):
    """The session is not free for a message that asked to wait in that case."""


class Expired(ResumeError):
    """An interrupt's deadline has passed, and its default must be applied before the submission is."""


class Postponed(ResumeError):
    """This code can't run the session, though other code may. What waits for the session is kept."""


class NewerVersion(Postponed):
    """A newer version of the graph has run the session."""


async def open_turn(
    run: Run,
    execution: Execution,
    inbox: Inbox,
    submission: Submission,
    work: Work | None,
    *,
    may_be_late: bool,
) -> None:
    """Begin a turn, or reopen the unfinished one with its answers and with what has come due."""
    writer, head, message = run.writer, run.head, submission.message
    waits_its_turn = work is None and submission.if_busy in ("queue", "steer")
    pending = await inbox.pending(writer.row, head, with_queue=waits_its_turn)
    if waits_its_turn and (pending.is_busy or pending.queue):
        raise MustQueue(f"Session {submission.session_id!r} is busy.")
    due = pending.due_interrupts()
    if message and may_be_late and any(not each.is_wait for each in due):
        raise Expired(
            f"A deadline of session {submission.session_id!r} has passed, so its default answer counts."
        )
    answers = submission.check_fits(writer.row, head)
    if submission.is_new_turn:
        assert message is not None
        await execution.load_state()
        front_end = submission.front_end
        is_edited = front_end is not None and await _edit_state(writer, execution, front_end)
        if writer.row.status not in ("new", "completed", "blocked", "cancelled", "forked"):
            writer.delete_prefix(signals.PREFIX)
        head.begin_turn(submission.invocation_id)
        writer.clear_journal()
        run.log.begin_turn(record=run.settings.record, has_memory=run.settings.memory is not None)
        if is_edited:
            run.log.state_edited()
        _record(writer, message)
        head.message_seq = writer.event_count
        execution.begin_turn(message)
        if front_end:
            note_turn(writer, front_end)
    else:
        await execution.reopen_turn()
        for interrupt, data in answers:
            _settle(writer, interrupt, data)
        if message:
            _record(writer, message, submission.by.user_id if submission.by else None)
        _settle_due(writer, [each for each in due if each.id in head.questions], execution.name)
    head.error, head.retries, head.retry_at = None, 0, 0.0


async def _edit_state(writer: SessionWriter, execution: Execution, given: FrontEndInput) -> bool:
    """Return true if the turn begins with another state than the last one left."""
    start = await find_turn_start(writer.storage, writer.key, given.message_id) if given.regenerate else None
    if start:
        start.check_can_regenerate(writer.head)
    elif not given.state:
        return False
    await execution.edit_state(given.state, start.checkpoint if start else None)
    return True


def check_takeover(writer: SessionWriter) -> None:
    """Refuse to take over a run that has crashed each process that it was in."""
    if writer.head.takeovers >= MAX_TAKEOVERS:
        raise InvalidArgument(
            f"It was taken up {writer.head.takeovers} times, and each time its process stopped again."
        )


def _settle_due(writer: SessionWriter, due: list[OpenInterrupt], author: str) -> None:
    for each in due:
        _settle(writer, each, None if each.is_wait else each.default or {})
    if defaults := {each.id: each.default or {} for each in due if not each.is_wait}:
        _record(writer, Content(role="user", parts=answer(defaults).parts, author=USER))
        about = {"answered_by_default": list(defaults)}
        writer.record(Event(invocation_id=writer.head.invocation_id, author=author, custom_metadata=about))


def _settle(writer: SessionWriter, interrupt: OpenInterrupt, data: dict[str, object] | None) -> None:
    """Have the code that waits run again. A wait has no answer: it finds out for itself how it has ended."""
    if data is not None:
        tree = writer.codec.encode(data, "The answer")
        writer.journal.put(interrupt.path, answer_key(interrupt.id), tree)
        if interrupt.log_path:
            StepLog(writer).stored(interrupt.log_path, tree)
    writer.head.answered.append(interrupt.path)
    del writer.head.questions[interrupt.id]


def _record(writer: SessionWriter, message: Content, answered_by: str | None = None) -> None:
    # A copy, since nodes are handed the event, and the state holds the message.
    event = Event(
        invocation_id=writer.head.invocation_id,
        author=USER,
        content=detached(message),
        answered_by=answered_by,
    )
    writer.record(event, deliver=False)
