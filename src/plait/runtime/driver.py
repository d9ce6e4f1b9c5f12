"""One run, from taking the session's lease to giving it back with the outcome."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Container
from contextlib import AbstractContextManager, aclosing, suppress
from dataclasses import replace

from langgraph.errors import GraphDrained
from langgraph.runtime import RunControl

from plait import telemetry
from plait.errors import (
    InvalidArgument,
    PlaitError,
    ResumeError,
    RunFailed,
    SessionNotFound,
    StorageError,
    describe,
)
from plait.events import Event, Outcome, Piece
from plait.runtime import ending, notices, opening
from plait.runtime.app import App, Execution
from plait.runtime.cancel import cancel, replace_turn
from plait.runtime.deps import Deps
from plait.runtime.ending import Ending
from plait.runtime.failures import cause_of, contained
from plait.runtime.inbox import Inbox, Work, acknowledge
from plait.runtime.request import NothingToResume, Submission
from plait.runtime.result import RunResult
from plait.runtime.run import Run
from plait.sessions.head import Head, OpenInterrupt
from plait.sessions.writer import Item, SessionWriter

logger = logging.getLogger(__name__)

# How long a look at a session's open interrupts is relied on, while only other processes can have changed them.
_FRESH_SECONDS = 0.0005


class Driver:
    """The run has a task of its own, so that it ends in good order whatever its consumer does.

    `work` is what the inbox chose, if it did; the run is dropped if that is no longer due under the lease.
    A node that can't reach a database stalls the run, until the last takeover. With `stall_on_outage`, any
    `StorageError` of a node does.
    """

    def __init__(
        self, app: App, submission: Submission, work: Work | None = None, *, stall_on_outage: bool = False
    ) -> None:
        self.key = app.key(submission.user_id, submission.session_id)
        self.inbox = Inbox(app.storage, self.key)
        self._app = app
        self.submission, self._work, self._stall_on_outage = submission.checked(), work, stall_on_outage
        # The `seq` of the last event before this submission's own, once that is on record, now or earlier.
        self.after: int | None = None
        # Why the run stalled, if a database failed it.
        self.outage: StorageError | None = None
        self._control = RunControl()
        self._writer: SessionWriter | None = None
        self._graph_task: asyncio.Task[bool] | None = None
        self._stopped_as: Outcome | None = None
        # The session is free by the time that the ending's events are yielded.
        self._ending = Ending([], None)
        self._notices: list[OpenInterrupt] = []
        # An answer that a fleet accepted while no worker was up still counts.
        self._may_be_late = work is None
        self._items: deque[Item] = deque()
        self._arrived: asyncio.Future[None] | None = None

    @property
    def result(self) -> RunResult | None:
        """`None` until the run has ended, and also if there was nothing to run."""
        return self._ending.result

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
        for event in self._ending.events:
            yield event
        # The consumer may answer from inside its loop, and so settle interrupts that are still to come.
        still_open: Container[str] = ()
        leases, read_at, changes = self._app.leases, -math.inf, 0
        for other in self._ending.other_interrupts:
            if leases.changes != changes or time.perf_counter() - read_at > _FRESH_SECONDS:
                changes = leases.changes
                still_open, read_at = await self._open_interrupts(), time.perf_counter()
            if other.interrupt.id in still_open:
                yield other
        if self._ending.failure:
            raise self._ending.failure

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

    async def _open_interrupts(self) -> Container[str]:
        row = await self._app.storage.read(self.key)
        return Head.load(row.head).questions if row else ()

    async def _run(self, on_begin: Callable[[], None] | None) -> None:
        app, deps = self._app, Deps(self._app.settings.deps, self.key)
        try:
            if self._work is None:
                self.submission = await self.submission.screen(app.settings, self.key, deps)
            elif app.settings.on_input and self.submission.is_new_turn and not self.submission.screened:
                raise InvalidArgument(
                    "The message was sent by a process whose Runner has no on_input middleware, and this worker's "
                    "has. Give both the same middleware."
                )
            if self.submission.if_busy == "replace" and self.submission.blocked is None:
                self.submission = replace(self.submission, abandon=True)
                await replace_turn(
                    app, self.inbox, self._cancel_other, lambda: self._run_timely(deps, on_begin)
                )
            else:
                await self._run_timely(deps, on_begin)
        finally:
            await deps.close()
        if self._notices:
            with suppress(StorageError):
                await notices.deliver(app, self.key, self._notices)

    async def _cancel_other(self) -> None:
        # A repeat of a request must not cancel the run that the first one began.
        if not self._stopped_as and await self.inbox.receipt(self.submission.idempotency_key) is None:
            await cancel(self._app, self.key)

    async def _run_timely(self, deps: Deps, on_begin: Callable[[], None] | None) -> None:
        """Run, after applying any defaults that are due, as would have happened had something kept the time."""
        with suppress(opening.Expired):
            await self._run_leased(deps, on_begin)
            return
        driver = Driver(self._app, Submission(user_id=self.key.user_id, session_id=self.key.session_id))
        try:
            async with aclosing(driver.events()) as events:
                async for _ in events:
                    pass
        except RunFailed:
            # That failure is on record, and is not this submission's.
            pass
        except ResumeError:
            if not self.submission.is_new_turn:
                raise
        # A new message can't beat a default, and must be able to abandon a turn that can't go on.
        self._may_be_late = not self.submission.is_new_turn
        await self._run_leased(deps, on_begin)

    async def _run_leased(self, deps: Deps, on_begin: Callable[[], None] | None) -> None:
        program, settings, submission = self._app.program, self._app.settings, self.submission
        # Queued work doesn't bring back a session that has just been deleted.
        create = submission.is_new_turn and self._work is None
        async with self._app.leases.hold(
            self.key, program.allowed, settings.lease_seconds, create=create
        ) as writer:
            self._writer = writer
            writer.attach(self._deliver, self.stop)
            run = Run(writer, settings, self._control, lambda: execution.state(), lambda: deps.value)
            execution: Execution = program.open(run)
            with contained, writer.gathering():
                if not await self._is_wanted(writer):
                    return
                acknowledge(writer, submission.idempotency_key, self._work and self._work.queued)
                ended = await self._open(run, execution)
            # The message or the answers are on record before any node acts on them.
            await (writer.release() if ended else writer.commit())
            self.after = writer.row.event_count
            if on_begin:
                on_begin()
            self._ending = ended or await self._run_to_outcome(run, execution, deps)

    async def _is_wanted(self, writer: SessionWriter) -> bool:
        """False if the inbox's work is no longer due, or if a submission with this idempotency key has begun."""
        if self._work and (await self.inbox.pending(writer.row, writer.head)).next_work() != self._work:
            return False
        self.after = await self.inbox.receipt(self.submission.idempotency_key)
        return self.after is None

    async def _open(self, run: Run, execution: Execution) -> Ending | None:
        """Put the submission in the next commit. Gives the ending of one that ends with that."""
        writer, head, is_takeover = run.writer, run.head, bool(self._work and self._work.kind == "takeover")
        if self.submission.blocked is not None:
            return await ending.block_input(writer, execution, self.submission)
        try:
            if is_takeover:
                opening.check_takeover(writer)
            await opening.open_turn(
                run, execution, self.inbox, self.submission, self._work, may_be_late=self._may_be_late
            )
        except InvalidArgument as cause:
            if not is_takeover or isinstance(cause, opening.Postponed):
                raise
            error = ResumeError(
                f"The run was cut off, and was not resumed. {cause} Mend the cause, and resume it."
            )
            return ending.give_up(writer, execution, error)
        head.takeovers = head.takeovers + 1 if is_takeover else 0
        writer.set_status("running")
        return None

    async def _run_to_outcome(self, run: Run, execution: Execution, deps: Deps) -> Ending:
        writer = run.writer
        writer.set_durability(self._app.program.durability)
        with self._span(writer) as span:
            outcome, error = await self._execute_with(deps, execution)
            writer.begin_closing()
            try:
                if writer.failure:
                    raise writer.failure
                if outcome == "stalled" and not self.outage:
                    # A drain is no crash.
                    run.note_progress()
                ended = ending.conclude(run, execution, outcome, error, self._app.program.output)
                due = notices.claim_due(run.head) if outcome == "paused" and run.settings.on_interrupt else []
                if due:
                    writer.update_marks()
                await writer.release()
                self._notices = due
                if self.outage:
                    ended = ended._replace(failure=ending.stalled_by(self.outage))
            except StorageError as failure:
                self.outage, ended = failure, ending.unstored(run.head, execution.name, failure)
            end = ended.events[0]
            span.set({"plait.run.status": end.outcome})
            if end.error_code:
                span.fail(end.error_code, end.error_message or "")
        return ended

    def _span(self, writer: SessionWriter) -> AbstractContextManager[telemetry.Span]:
        about = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.provider.name": "plait",
            "gen_ai.agent.name": self._app.program.name,
            "gen_ai.conversation.id": self.key.session_id,
            "plait.app": self.key.app_name,
            "plait.invocation.id": writer.head.invocation_id,
        }
        return telemetry.span(f"invoke_agent {self._app.program.name}", about)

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
        if isinstance(cause := cause_of(error), StorageError) and self._stalls_for(cause):
            self.outage = cause
            return "stalled", None
        return "failed", error

    def _stalls_for(self, error: StorageError) -> bool:
        assert self._writer is not None
        has_takeovers_left = self._writer.head.takeovers < opening.MAX_TAKEOVERS
        return self._stall_on_outage or (error._is_outage and has_takeovers_left)
