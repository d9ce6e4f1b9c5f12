"""One session at the command line: its turns, its questions, and Ctrl-C."""

import asyncio
import logging
import signal
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager
from typing import TextIO

from plait.cli import agent_file, answers, failures, hosting, stores
from plait.cli.invocation import Invocation
from plait.cli.output import has_terminal, note
from plait.cli.stores import Key
from plait.cli.views import JsonView, TextView
from plait.errors import InvalidArgument, ResumeError, RunFailed, SessionBusy
from plait.events import Event
from plait.runners import Runner, answer
from plait.sessions import Session
from plait.tools import threads
from plait.types import Content

Events = AsyncGenerator[Event, None]

_BUSY_POLL_SECONDS = 0.25


class Conversation:
    """The event loop runs only while the agent does, so that a prompt is an ordinary blocking read.

    `send`, `answer` and `resume` take a turn as far as it goes, and return the exit status for it.
    """

    def __init__(
        self, loop: asyncio.Runner, runner: Runner, key: Key, invocation: Invocation, json_out: TextIO | None
    ) -> None:
        self._loop, self._runner, self.key = loop, runner, key
        self._view = JsonView(invocation, json_out) if json_out else TextView(invocation)
        self._with_state = json_out is not None
        self.interactive = has_terminal() and json_out is None

    def session(self) -> Session | None:
        return self._loop.run(self._runner.session_service.get_session(**self.key, state=False, events=False))

    def is_paused(self) -> bool:
        return bool((session := self.session()) and session.status == "paused")

    def send(self, message: Content, abandon: bool) -> int:
        if not abandon and (session := self.session()) and session.interrupts:
            raise ResumeError(
                f"Session {session.id!r} waits for an answer. "
                "Give it with 'plait resume', or add --abandon to drop the paused turn."
            )
        return self._turn(lambda: self._send(message, abandon))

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
            id: answers.parse(waiting[id], text) if id in waiting else {}
            for id, text in zip(ids, texts, strict=True)
        }
        return self._turn(lambda: self._send(answer(given)))

    def resume(self) -> int:
        return self._turn(None if self.is_paused() else self._resume)

    def _turn(self, start: Callable[[], Events] | None) -> int:
        status = 0
        try:
            if start:
                self._run(start())
            while self.interactive and (session := self._read()).status == "paused":
                question = session.interrupts[0]
                try:
                    given = answers.ask(question)
                except EOFError:
                    break
                self._run(self._send(answer({question.id: given})))
        except KeyboardInterrupt:
            if self.session() is None:
                raise
            status = failures.INTERRUPTED
        except RunFailed as error:
            failures.report(error)
            status = 1
        session = self._read(state=self._with_state)
        self._view.turn_ended(session)
        return status or int(session.status in ("cancelled", "stalled"))

    def _run(self, events: Events) -> None:
        async def consume() -> None:
            # At Ctrl-C, asyncio cancels this task, and closing the events waits until that is on record.
            async with aclosing(events):
                async for event in events:
                    self._view.event(event)

        try:
            hosting.run_despite_exits(self._loop, consume())
        finally:
            self._view.run_ended()

    def _send(self, message: Content, abandon: bool = False) -> Events:
        user_id, session_id = self.key["user_id"], self.key["session_id"]
        return self._runner.run_async(
            user_id=user_id, session_id=session_id, new_message=message, abandon=abandon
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


class _Warnings(logging.Handler):
    """Shows what is logged, unless the user's file has set up logging. It may quote a server."""

    def emit(self, record: logging.LogRecord) -> None:
        # The transcript reports a truncated reply itself, and not in the middle of its text.
        if record.name != "plait.agents.model_call":
            note(record.getMessage(), "yellow")


@contextmanager
def conversation(
    file: agent_file.AgentFile, key: Key, invocation: Invocation, json_out: TextIO | None
) -> Iterator[Conversation]:
    logging.lastResort = _Warnings(logging.WARNING)
    runner = file.runner(key["app_name"], invocation.db, invocation.memory)
    with asyncio.Runner() as loop:
        try:
            yield Conversation(loop, runner, key, invocation, json_out)
        finally:
            loop.run(agent_file.close(runner))
            # The program's end waits for threads, and a sync tool in one can't be cancelled.
            if threads.any_running():
                _offer_to_quit()


def _offer_to_quit() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    note("Waiting for a tool to return. Ctrl-C ends it at once.")
