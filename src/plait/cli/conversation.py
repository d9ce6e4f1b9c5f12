"""One session at the command line: its turns, its questions, and Ctrl-C."""

import asyncio
import logging
import signal
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import replace
from typing import TextIO

from plait import clock
from plait.cli import agent_file, answers, failures, hosting, stores
from plait.cli.invocation import Invocation
from plait.cli.output import has_terminal, note
from plait.cli.stores import Key
from plait.cli.views import JsonView, TextView
from plait.errors import InvalidArgument, ResumeError, RunFailed, SessionBusy
from plait.events import Event, Interrupt
from plait.runners import Caller, Runner, answer
from plait.runtime import text_answers
from plait.runtime.request import IfBusy
from plait.sessions import Session
from plait.tools import threads
from plait.types import Content, UsageMetadata

Events = AsyncGenerator[Event, None]

_BUSY_POLL_SECONDS = 0.25


class Conversation:
    """The event loop runs only while the agent does, so that a prompt is an ordinary blocking read.

    `send`, `answer` and `resume` take a turn as far as it goes, and return the exit status for it.
    """

    def __init__(
        self,
        loop: asyncio.Runner,
        runner: Runner,
        key: Key,
        invocation: Invocation,
        json_out: TextIO | None,
        by: Caller | None,
    ) -> None:
        self._by = by
        # The last event of the latest run that had an outcome.
        self._ending: Event | None = None
        self._loop, self._runner, self.key = loop, runner, key
        self._view = JsonView(invocation, json_out) if json_out else TextView(invocation)
        self._with_state = json_out is not None
        self.interactive = has_terminal() and json_out is None

    def session(self) -> Session | None:
        return self._loop.run(self._runner.session_service.get_session(**self.key, state=False, events=False))

    def is_paused(self) -> bool:
        return bool((session := self.session()) and session.status == "paused")

    def is_waiting(self) -> bool:
        """Whether the turn waits for anything: an answer, a time or a signal."""
        return bool((session := self.session()) and session.status in ("paused", "waiting"))

    def send(self, message: Content, abandon: bool, if_busy: IfBusy = "refuse") -> int:
        session = self.session()
        if session and not abandon and if_busy == "refuse" and _refuses_messages(session):
            what = (
                "an answer. Give it with 'plait resume',"
                if session.interrupts
                else "a time or a signal. Wait,"
            )
            raise ResumeError(
                f"Session {session.id!r} waits for {what} or add --if-busy queue to wait behind the "
                "paused turn, or --abandon to drop it."
            )
        if session and if_busy in ("queue", "steer") and session.status in ("running", "paused", "waiting"):
            note(
                f"The session is {session.status}, so the message is queued. Ctrl-C stops waiting, and leaves it there."
            )
        return self._turn(lambda: self._send(message, abandon, if_busy))

    def answer(self, ids: list[str], texts: list[str]) -> int:
        session = self._read()
        waiting = {question.id: question for question in session.interrupts}
        if not waiting:
            raise ResumeError(
                f"Session {session.id!r} waits for no answer: its status is {session.status!r}."
            )
        if not ids and len(waiting) == 1:
            ids = list(waiting)
        if len(set(ids)) != len(texts) or len(ids) != len(texts):
            raise InvalidArgument(
                f"Give each --answer an --interrupt of its own, from: {', '.join(waiting)}."
            )
        # The runner refuses an id that is not open.
        given = {
            id: text_answers.parse(waiting[id], text) if id in waiting else {}
            for id, text in zip(ids, texts, strict=True)
        }
        return self._turn(lambda: self._send(answer(given, by=self._by)))

    def resume(self) -> int:
        session = self._read()
        needs_only_answers = session.status == "paused" and not (session.waits or _has_expired(session))
        return self._turn(None if needs_only_answers else self._resume)

    def _turn(self, start: Callable[[], Events] | None) -> int:
        status, self._ending = 0, None
        try:
            if start:
                self._run(start())
            while self.interactive and (question := self._next_question()):
                try:
                    given = answers.ask(question)
                except EOFError:
                    break
                self._run(self._send(answer({question.id: given}, by=self._by)))
        except KeyboardInterrupt:
            if self.session() is None:
                raise
            status = failures.INTERRUPTED
        except RunFailed as error:
            failures.report(error)
            status = 1
        session, end = self._read(state=self._with_state), self._ending
        if (
            end
            and end.outcome in ("completed", "failed", "cancelled")
            and end.invocation_id != session.invocation_id
        ):
            # The next message in the queue has begun its turn already.
            session = replace(
                session,
                status=end.outcome,
                invocation_id=end.invocation_id,
                error=end.error_message,
                usage=end.usage_metadata or UsageMetadata(),
                interrupts=[],
                waits=[],
                wake_at=None,
            )
        self._view.turn_ended(session)
        return status or int(session.status in ("cancelled", "stalled"))

    def _next_question(self) -> Interrupt | None:
        """The first open interrupt that the person at the terminal may answer."""
        session = self._read()
        for question in session.interrupts if session.status == "paused" else ():
            if not question.approvers or (self._by and self._by.may_answer(question, session.user_id)):
                return question
        return None

    def _run(self, events: Events) -> None:
        async def consume() -> None:
            # At Ctrl-C, asyncio cancels this task, and closing the events waits until that is on record.
            async with aclosing(events):
                async for event in events:
                    self._ending = event if event.outcome else self._ending
                    self._view.event(event)

        try:
            hosting.run_despite_exits(self._loop, consume())
        finally:
            self._view.run_ended()

    def _send(self, message: Content, abandon: bool = False, if_busy: IfBusy = "refuse") -> Events:
        user_id, session_id = self.key["user_id"], self.key["session_id"]
        return self._runner.run_async(
            user_id=user_id, session_id=session_id, new_message=message, abandon=abandon, if_busy=if_busy
        )

    async def _resume(self) -> Events:
        """A process that has just crashed still holds its lease, so wait for that to lapse."""
        deadline = None
        while True:
            try:
                events = self._runner.resume_async(
                    user_id=self.key["user_id"], session_id=self.key["session_id"]
                )
                async with aclosing(events):
                    async for event in events:
                        yield event
                return
            except SessionBusy as busy:
                free_at = time.monotonic() + busy.retry_after
                if deadline is None:
                    deadline = free_at + 1
                    note(
                        f"Another process holds the session. If it has died, that ends in {busy.retry_after:.0f} s."
                    )
                elif free_at > deadline:
                    raise
            await asyncio.sleep(_BUSY_POLL_SECONDS)

    def _read(self, state: bool = False) -> Session:
        return self._loop.run(stores.read(self._runner.session_service, self.key, state=state))


def _has_expired(session: Session) -> bool:
    """Whether an interrupt's deadline has passed, so that the runner will go on with its default."""
    return any(each.expires_at is not None and each.expires_at <= clock.now() for each in session.interrupts)


def _refuses_messages(session: Session) -> bool:
    return bool(session.interrupts or session.waits) and not _has_expired(session)


class _Warnings(logging.Handler):
    """Shows what is logged, unless the user's file has set up logging. It may quote a server."""

    def emit(self, record: logging.LogRecord) -> None:
        # The transcript reports a truncated reply itself, and not in the middle of its text.
        if record.name != "plait.agents.model_call":
            note(record.getMessage(), "yellow")


@contextmanager
def conversation(
    file: agent_file.AgentFile, key: Key, invocation: Invocation, json_out: TextIO | None, by: Caller | None
) -> Iterator[Conversation]:
    logging.lastResort = _Warnings(logging.WARNING)
    runner = file.runner(key["app_name"], invocation.db, invocation.memory)
    with asyncio.Runner() as loop:
        try:
            yield Conversation(loop, runner, key, invocation, json_out, by)
        finally:
            loop.run(agent_file.close(runner))
            # The program's end waits for threads, and a sync tool in one can't be cancelled.
            if threads.any_running():
                _offer_to_quit()


def _offer_to_quit() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    note("Waiting for a tool to return. Ctrl-C ends it at once.")
