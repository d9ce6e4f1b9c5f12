"""One run, from taking the session's lease to giving it back with the outcome."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractContextManager
from typing import Any

from langgraph.errors import GraphDrained
from langgraph.runtime import RunControl

from plait import telemetry
from plait.errors import (
    Blocked,
    InvalidArgument,
    PlaitError,
    ResumeError,
    RunFailed,
    SessionNotFound,
    StorageError,
    describe,
)
from plait.events import USER, Event, LongRunningEvent, Outcome, Piece, new_id
from plait.runtime.app import App, Execution
from plait.runtime.deps import Deps
from plait.runtime.failures import NodeFailed, cause_of, contained, private_to
from plait.runtime.inbox import Inbox, Work, next_work, receipt_record
from plait.runtime.interrupts import answer_key
from plait.runtime.request import NothingToResume, Submission
from plait.runtime.result import RunResult, result_of
from plait.runtime.run import Run
from plait.sessions.head import Head
from plait.sessions.snapshot import detached
from plait.sessions.writer import Item, SessionWriter
from plait.types import UsageMetadata, as_content

logger = logging.getLogger(__name__)

MAX_TAKEOVERS = 3


class Driver:
    """The run has a task of its own, so that it ends in good order whatever its consumer does.

    `work` is what the inbox chose, if it did; the run is dropped if that is no longer due under the lease.
    With `stall_on_outage`, a node that loses a database stalls the run, to be resumed, and doesn't fail it.
    """

    def __init__(
        self, app: App, submission: Submission, work: Work | None = None, *, stall_on_outage: bool = False
    ) -> None:
        self.key = app.key(submission.user_id, submission.session_id)
        self.inbox = Inbox(app.storage, self.key)
        self._app, self._program = app, app.program
        self._submission, self._work, self._stall_on_outage = submission.checked(), work, stall_on_outage
        # `None` until the run has ended, and also if there was nothing to run.
        self.result: RunResult | None = None
        # The `seq` of the last event before this submission's own, once that is on record, now or earlier.
        self.after: int | None = None
        # Why the run stalled, if a database failed it.
        self.outage: StorageError | None = None
        self._control = RunControl()
        self._writer: SessionWriter | None = None
        self._graph_task: asyncio.Task[bool] | None = None
        self._stopped_as: Outcome | None = None
        self._failure: RunFailed | None = None
        # The events that end the run. The session is free by the time that they are yielded.
        self._ending: list[Event] = []
        self._items: deque[Item] = deque()
        self._arrived: asyncio.Future[None] | None = None

    @property
    def stored_events(self) -> int:
        """How many of the session's events are known to be committed."""
        return self._writer.lease.event_count if self._writer else 0

    async def events(self, on_begin: Callable[[], None] | None = None) -> AsyncGenerator[Event, None]:
        """Run, and yield the events. Closing this generator cancels the run.

        `on_begin` is called once the submission is on record.
        """
        loop, items = asyncio.get_running_loop(), self._items
        task = loop.create_task(self._run(on_begin))
        task.add_done_callback(self._wake)
        self._app.runs.add(self, task)
        try:
            while items or not task.done():
                if not items:
                    self._arrived = loop.create_future()
                    await self._arrived
                elif isinstance(item := items.popleft(), Piece):
                    yield item.event()
                elif isinstance(item, Event):
                    yield item
                elif not item.done():
                    item.set_result(None)
        finally:
            if not task.done():
                self.stop()
                await asyncio.wait([task])
            error = None if task.cancelled() else task.exception()
        if isinstance(error, SessionNotFound):
            raise NothingToResume(str(error)) from None
        task.result()
        for index, event in enumerate(self._ending):
            # The consumer may answer from inside its loop, and so settle interrupts that are still to come.
            if index == 0 or await self._is_open(event):
                yield event
        if self._failure:
            raise self._failure

    def request_drain(self) -> None:
        """Have the run stall at the end of its current step."""
        self._control.request_drain()

    def stop(self, outcome: Outcome = "cancelled") -> None:
        """Stop the run wherever it is."""
        if self._stopped_as is None:
            self._stopped_as = outcome
            if self._writer:
                self._writer.begin_closing()
            if self._graph_task:
                self._graph_task.cancel()

    def _deliver(self, item: Item) -> None:
        self._items.append(item)
        self._wake()

    def _wake(self, _: object = None) -> None:
        if self._arrived and not self._arrived.done():
            self._arrived.set_result(None)

    async def _is_open(self, event: Event) -> bool:
        row = await self._app.storage.read(self.key)
        return bool(
            row
            and isinstance(event, LongRunningEvent)
            and event.interrupt.id in Head.load(row.head).questions
        )

    async def _run(self, on_begin: Callable[[], None] | None) -> None:
        settings, submission = self._app.settings, self._submission
        deps = Deps(settings.deps, self.key)
        try:
            if self._work is None:
                self._submission = await submission.screen(settings, self.key, deps)
            elif settings.on_input and submission.is_new_turn and not submission.screened:
                raise InvalidArgument(
                    "The message was sent by a process whose Runner has no on_input middleware, and this worker's "
                    "has. Give both the same middleware."
                )
            # Queued work doesn't bring back a session that has just been deleted.
            create = submission.is_new_turn and self._work is None
            lease = self._app.leases.hold(
                self.key, self._program.allowed, settings.lease_seconds, create=create
            )
            async with lease as self._writer:
                await self._run_leased(self._writer, deps, on_begin)
        finally:
            await deps.close()

    async def _run_leased(
        self, writer: SessionWriter, deps: Deps, on_begin: Callable[[], None] | None
    ) -> None:
        writer.attach(self._deliver, self.stop)
        run = Run(writer, self._app.settings, self._control, lambda: execution.state(), lambda: deps.value)
        execution: Execution = self._program.open(run)
        with contained:
            if not await self._accept(writer, execution):
                return
        is_blocked = self._submission.blocked is not None
        if is_blocked:
            result = await self._block_input(writer, execution)
        else:
            writer.set_status("running")
        # The message or the answers are on record before any node acts on them.
        await (writer.release() if is_blocked else writer.commit())
        self.after = writer.row.event_count
        if on_begin:
            on_begin()
        if is_blocked:
            self.result = result
            return
        writer.set_durability(self._program.durability)
        with self._span(writer) as span:
            outcome, error = await self._execute_with(deps, execution)
            writer.begin_closing()
            try:
                result = self._conclude(run, execution, outcome, error)
                await writer.release()
                self.result = result
            except StorageError as failure:
                self._report_outage(writer, failure)
            end = self._ending[0]
            span.set({"plait.run.status": end.outcome})
            if end.error_code:
                span.fail(end.error_code, end.error_message or "")

    async def _block_input(self, writer: SessionWriter, execution: Execution) -> RunResult:
        """Store only the reply to a blocked message. A turn that is paused or stalled stays as it is."""
        head, turn = writer.head, self._submission.invocation_id or new_id()
        await execution.load_state()
        if not (writer.row.waiting or writer.row.status == "running"):
            head.begin_turn(turn)
            writer.clear_journal()
            writer.set_status("blocked")
        reply = as_content(self._submission.blocked, "model")
        end = Event(invocation_id=turn, author=self._program.name, outcome="blocked", content=reply)
        writer.record(end, deliver=False)
        self._ending = [end]
        return result_of(end, self.key.session_id, [], UsageMetadata(), execution.state())

    async def _accept(self, writer: SessionWriter, execution: Execution) -> bool:
        """Put the submission in the next commit, after all the checks. False if there is nothing to run."""
        work, key, head = self._work, self._submission.idempotency_key, writer.head
        if work and next_work(writer.row, await self.inbox.queue()) != work:
            return False
        if key is not None:
            if (after := await self.inbox.receipt(key)) is not None:
                self.after = after
                return False
            writer.put(*receipt_record(key, writer.row.event_count))
        if work and work.is_takeover:
            return await self._take_over(writer, execution)
        if self._submission.blocked is None:
            await self._open_turn(writer, execution)
            head.takeovers = 0
        if work and work.queued:
            writer.delete([work.queued])
        if work and work.expired:
            writer.record(self._event(head, custom_metadata={"answered_by_default": list(work.expired)}))
        return True

    async def _open_turn(self, writer: SessionWriter, execution: Execution) -> None:
        submission, head = self._submission, writer.head
        answers = submission.check_fits(writer.row, head)
        if submission.is_new_turn:
            await execution.load_state()
            head.begin_turn(submission.invocation_id)
            writer.clear_journal()
        else:
            await execution.reopen_turn()
            head.error = None
        for interrupt, data in answers:
            writer.journal.put(
                interrupt.path, answer_key(interrupt.id), writer.codec.encode(data, "The answer")
            )
            head.answered.append(interrupt.path)
            del head.questions[interrupt.id]
        if message := submission.message:
            # A copy, since nodes are handed the event, and the state holds the message.
            event = Event(invocation_id=head.invocation_id, author=USER, content=detached(message))
            writer.record(event, deliver=False)
            if submission.is_new_turn:
                execution.begin_turn(message)

    async def _take_over(self, writer: SessionWriter, execution: Execution) -> bool:
        """Resume a run that lost its process, or fail it if it can't be resumed or crashes each process it is in."""
        head = writer.head
        try:
            if head.takeovers >= MAX_TAKEOVERS:
                raise ResumeError(
                    f"It was taken up {head.takeovers} times, and each time its process stopped again."
                )
            await self._open_turn(writer, execution)
        except InvalidArgument as cause:
            error = ResumeError(
                f"The run was cut off, and was not resumed. {cause} Mend the cause, and resume it."
            )
            logger.error("Session %r of user %r: %s", self.key.session_id, self.key.user_id, error)
            head.error, head.takeovers = str(error), 0
            writer.record(self._error_event(head, error), deliver=False)
            writer.set_status("failed")
            await writer.release()
            return False
        head.takeovers += 1
        return True

    def _span(self, writer: SessionWriter) -> AbstractContextManager[telemetry.Span]:
        about = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.provider.name": "plait",
            "gen_ai.agent.name": self._program.name,
            "gen_ai.conversation.id": self.key.session_id,
            "plait.app": self.key.app_name,
            "plait.invocation.id": writer.head.invocation_id,
        }
        return telemetry.span(f"invoke_agent {self._program.name}", about)

    async def _execute_with(self, deps: Deps, execution: Execution) -> tuple[Outcome, Exception | None]:
        """A failure to open or to close the dependencies fails the run, which can be resumed."""
        outcome: Outcome = "failed"
        error = None
        try:
            if not self._stopped_as:
                await deps.open()
            outcome, error = await self._execute(execution)
            await deps.close(error and cause_of(error))
        except Exception as failure:
            if outcome in ("cancelled", "stalled") or error:
                logger.error(
                    "Closing the deps of session %r failed: %s", self.key.session_id, describe(failure)
                )
            else:
                return "failed", failure
        return outcome, error

    async def _execute(self, execution: Execution) -> tuple[Outcome, Exception | None]:
        async def execute() -> bool:
            with contained:
                return await execution.execute()

        if self._stopped_as:
            return self._stopped_as, None
        task = self._graph_task = asyncio.create_task(execute())
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError:
                # The event loop is closing, as after Ctrl-C. The run still gets to record how it ended.
                self.stop()
        error = (
            PlaitError("Its task was cancelled by code other than Plait's.")
            if task.cancelled()
            else task.exception()
        )
        if error is None:
            return ("completed" if task.result() else "paused"), None
        if self._stopped_as or isinstance(error, GraphDrained):
            return self._stopped_as or "stalled", None
        if not isinstance(error, Exception):
            raise error
        if self._stall_on_outage and isinstance(cause := cause_of(error), StorageError):
            self.outage = cause
            return "stalled", None
        return "failed", error

    def _conclude(
        self, run: Run, execution: Execution, outcome: Outcome, error: Exception | None
    ) -> RunResult:
        """Put the outcome in the next commit."""
        writer, head = run.writer, run.head
        if writer.failure:
            raise writer.failure
        reply = None
        if outcome == "failed" and isinstance(block := run.halted_within(), Blocked):
            outcome, error, reply = "blocked", None, as_content(block.reply, "model")
        end = self._error_event(head, error) if error else self._event(head, outcome=outcome)
        self._ending = stored = [end]
        if outcome == "completed":
            execution.fill_answer(end)
        else:
            end.content = reply
            execution.apply_unfinished_step(with_messages=outcome not in ("paused", "stalled"), reply=reply)
        if outcome in ("completed", "blocked"):
            end.usage_metadata = head.usage
            head.questions, head.answered = {}, []
            writer.clear_journal()
        elif outcome == "cancelled":
            head.questions = {}
        elif outcome == "paused":
            stored = self._pause(run) or stored
        elif outcome == "stalled" and not self.outage:
            # A drain is no crash.
            run.note_progress()
        elif error:
            head.error, self._failure = end.error_message, _run_failed(error)
        for event in stored:
            writer.record(event, deliver=False)
        writer.set_status("running" if outcome == "stalled" else outcome)
        output = execution.output() if outcome == "completed" else None
        return result_of(end, self.key.session_id, head.interrupts(), head.usage, execution.state(), output)

    def _pause(self, run: Run) -> list[Event]:
        """Make an event for each open interrupt. Gives the new ones: each is stored once, however long it is open."""
        head, known = run.head, run.head.questions
        waiting = sorted(run.interrupts_within(), key=lambda interrupt: interrupt.asked_at)
        head.questions, head.answered = {interrupt.id: interrupt.dump() for interrupt in waiting}, []
        events = [
            LongRunningEvent(
                invocation_id=head.invocation_id,
                author=interrupt.author,
                branch=interrupt.branch,
                outcome="paused",
                interrupt=interrupt.public(),
            )
            for interrupt in waiting
        ]
        self._ending = [*events]
        return [event for event in events if event.interrupt.id not in known]

    def _report_outage(self, writer: SessionWriter, failure: StorageError) -> None:
        """The outcome was not stored, so the run is not over: whoever resumes it or has taken it over goes on."""
        text = f"{failure} The run has not ended: if the session still exists, it goes on from its last stored step."
        self.outage, self._failure = failure, RunFailed(text, None, failure)
        kind = type(failure).__name__
        self._ending = [self._event(writer.head, outcome="stalled", error_code=kind, error_message=text)]

    def _error_event(self, head: Head, error: Exception) -> Event:
        event = self._event(head, outcome="failed", error_code=type(cause_of(error)).__name__)
        event.error_message, event.private_to = describe(error), private_to(error)
        if isinstance(error, NodeFailed):
            event.author = error.nodes[0]
        return event

    def _event(self, head: Head, **fields: Any) -> Event:
        return Event(invocation_id=head.invocation_id, author=self._program.name, **fields)


def _run_failed(error: Exception) -> RunFailed:
    return RunFailed(
        describe(error), error.nodes[0] if isinstance(error, NodeFailed) else None, cause_of(error)
    )
