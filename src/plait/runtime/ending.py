"""Putting a run's outcome in its last commit."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from plait.errors import Blocked, RunFailed, StorageError, describe
from plait.events import Event, LongRunningEvent, Outcome, new_id
from plait.runtime import signals
from plait.runtime.app import Execution
from plait.runtime.failures import NodeFailed, cause_of, private_to
from plait.runtime.request import Submission
from plait.runtime.result import RunResult, result_of
from plait.runtime.run import Run
from plait.sessions.head import Head, OpenInterrupt
from plait.sessions.writer import SessionWriter
from plait.types import as_content


class Ending(NamedTuple):
    """The events that end a run, its result if that was stored, and what to raise after the events.

    A pause's first interrupt is in `events`. Each of `other_interrupts` has its event made only if it is asked for.
    """

    events: list[Event]
    result: RunResult | None
    failure: RunFailed | None = None
    other_interrupts: Iterable[LongRunningEvent] = ()


def conclude(
    run: Run, execution: Execution, outcome: Outcome, error: Exception | None, output: Callable[[Event], Any]
) -> Ending:
    writer, head, reply = run.writer, run.head, None
    if outcome == "failed" and isinstance(block := run.halted_within(), Blocked):
        outcome, error, reply = "blocked", None, as_content(block.reply, "model")
    end = (
        _error_event(head, execution.name, error) if error else _event(head, execution.name, outcome=outcome)
    )
    stored: Sequence[Event] = [end]
    others: Iterable[LongRunningEvent] = ()
    first = end
    if outcome == "completed":
        execution.complete(end)
    else:
        end.content = reply
        execution.apply_unfinished_step(with_messages=outcome not in ("paused", "stalled"), reply=reply)
    if outcome == "paused":
        first, others, stored = _pause(run, end)
    elif outcome in ("completed", "blocked"):
        end.usage_metadata, head.answered = head.usage, []
        writer.clear_journal()
    if outcome in ("completed", "blocked", "cancelled"):
        end_turn(writer)
    head.error = end.error_message
    for event in stored:
        writer.record(event, deliver=False)
    writer.set_status("running" if outcome == "stalled" else end.outcome or outcome)
    result = result_of(end, run.key.session_id, head, execution.state(), output(end))
    node = error.nodes[0] if isinstance(error, NodeFailed) else None
    failure = RunFailed(describe(error), node, cause_of(error)) if error else None
    return Ending([first], result, failure, others)


def end_turn(writer: SessionWriter) -> None:
    """Withdraw the turn's interrupts and waits, and let its unread signals lapse."""
    writer.head.questions, writer.head.retries, writer.head.retry_at = {}, 0, 0.0
    writer.delete_prefix(signals.PREFIX)


async def block_input(writer: SessionWriter, execution: Execution, submission: Submission) -> Ending:
    """Store only the reply to a blocked message. A turn that is paused or stalled stays as it is."""
    head, turn = writer.head, submission.invocation_id or new_id()
    keeps_turn = bool(head.questions) or writer.row.status == "running"
    await execution.load_state(keeps_turn=keeps_turn)
    if not keeps_turn:
        head.begin_turn(turn)
        writer.clear_journal()
        writer.set_status("blocked")
    end = Event(invocation_id=turn, author=execution.name, outcome="blocked")
    end.content = as_content(submission.blocked, "model")
    writer.record(end, deliver=False)
    return Ending([end], result_of(end, writer.key.session_id, Head(), execution.state()))


def give_up(writer: SessionWriter, execution: Execution, error: Exception) -> Ending:
    """Fail a stalled run that can't be taken over. It can still be resumed by hand."""
    head = writer.head
    end = _error_event(head, execution.name, error)
    head.error, head.takeovers = end.error_message, 0
    writer.record(end, deliver=False)
    writer.set_status("failed")
    return Ending([end], result_of(end, writer.key.session_id, head, {}), RunFailed(str(error), None, error))


def unstored(head: Head, author: str, failure: StorageError) -> Ending:
    """The outcome was not stored, so the run is not over: whoever resumes it or has taken it over goes on."""
    error = stalled_by(failure)
    end = _event(head, author, outcome="stalled", error_code=type(failure).__name__, error_message=str(error))
    return Ending([end], None, error)


def stalled_by(failure: StorageError) -> RunFailed:
    text = "The run has not ended: if the session still exists, it goes on from its last stored step."
    return RunFailed(f"{failure} {text}", None, failure)


def _error_event(head: Head, author: str, error: Exception) -> Event:
    event = _event(head, error.nodes[0] if isinstance(error, NodeFailed) else author, outcome="failed")
    event.error_code, event.error_message = type(cause_of(error)).__name__, describe(error)
    event.private_to = private_to(error)
    return event


def _pause(run: Run, end: Event) -> tuple[Event, Iterator[LongRunningEvent], Sequence[Event]]:
    """The first event to yield, the others, and those to store. An interrupt is stored only when it opens."""
    head, known = run.head, run.head.questions
    waiting = sorted(run.interrupts_within(), key=attrgetter("asked_at"))
    head.set_open_interrupts(waiting)
    head.answered = []
    asking = [interrupt for interrupt in waiting if not interrupt.is_wait]
    if not asking:
        end.outcome, end.wake_at = "waiting", head.wake_at()
    new = {each.id: _interrupt_event(head, each) for each in asking if each.id not in known}
    events = (new.get(each.id) or _interrupt_event(head, each) for each in asking)
    return next(events, end), events, [*new.values()] or [end]


def _interrupt_event(head: Head, interrupt: OpenInterrupt) -> LongRunningEvent:
    return LongRunningEvent(
        invocation_id=head.invocation_id,
        author=interrupt.author,
        branch=interrupt.branch,
        outcome="paused",
        interrupt=interrupt.public(),
    )


def _event(head: Head, author: str, **fields: Any) -> Event:
    return Event(invocation_id=head.invocation_id, author=author, **fields)
