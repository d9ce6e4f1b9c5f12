"""The two ways in which `plait run` reports: text for a person, and JSON lines for a program."""

import math
from typing import TextIO

from plait.cli import answers
from plait.cli.invocation import Invocation
from plait.cli.output import note, show, show_json, wait_text
from plait.cli.stores import facts, key_of
from plait.cli.transcript import Transcript
from plait.events import Event, Interrupt
from plait.jsonable import jsonable
from plait.runtime import text_answers
from plait.runtime.request import ROLE
from plait.sessions import Session

_SOMEBODY = "YOUR_ID"
_UNFINISHED = {
    "failed": "The run failed.",
    "cancelled": "The run was cancelled.",
    "stalled": "The run stopped.",
}


class TextView:
    def __init__(self, invocation: Invocation) -> None:
        self._invocation = invocation
        self._transcript = Transcript()

    def event(self, event: Event) -> None:
        self._transcript.add(event)

    def run_ended(self) -> None:
        self._transcript.end()

    def turn_ended(self, session: Session) -> None:
        self._transcript = Transcript()
        if session.usage.cost:
            note(f"Cost: {_dollars(session.usage.cost)} for {session.usage.total_token_count:,} tokens.")
        if session.status in ("paused", "waiting"):
            for question in session.interrupts:
                self._show_question(session, question)
            if session.waits:
                self._show_waits(session)
        elif session.status in _UNFINISHED:
            note(f"{_UNFINISHED[session.status]} To go on from where it was:")
            note(f"  {self._invocation.command('resume', key_of(session))}")
        else:
            return
        for variable in self._invocation.secrets():
            note(f"Set {variable} to the database's URL first: it has a password, so it is not shown.")

    def _show_question(self, session: Session, question: Interrupt) -> None:
        title, details = answers.heading(question)
        show()
        show(f"Paused: {title}", "bold yellow")
        for line in details:
            show(line)
        is_complete = text_answers.choices(question) and _SOMEBODY not in _approver_options(question)
        show("To answer, run one of:" if is_complete else "To answer, fill in and run:")
        for command in _commands(self._invocation, session, question):
            show(f"  {command}")

    def _show_waits(self, session: Session) -> None:
        show()
        for wait in session.waits:
            show(f"Waiting: {wait_text(wait)}.", "bold yellow")
            if wait.signal:
                data = ["JSON"] if wait.data_schema else []
                show(f"To send it, {'fill in and ' if data else ''}run:")
                show(f"  {self._invocation.signal_command(key_of(session), wait.signal, *data)}")
        show("A server or a worker takes the run on when it is due. Without one, run this then:")
        show(f"  {self._invocation.file_command('run-due')}")


class JsonView:
    def __init__(self, invocation: Invocation, out: TextIO) -> None:
        self._invocation, self._out = invocation, out
        self._answer = Event()

    def event(self, event: Event) -> None:
        if event.outcome in ("completed", "blocked"):
            self._answer = event
        show_json({"type": "event", **jsonable(event)}, self._out)

    def run_ended(self) -> None:
        pass

    def turn_ended(self, session: Session) -> None:
        answer, self._answer = self._answer, Event()
        if session.status in _UNFINISHED:
            commands = [self._invocation.command("resume", key_of(session))]
        else:
            commands = [
                line for it in session.interrupts for line in _commands(self._invocation, session, it)
            ]
        result = {"text": answer.get_text(), "truncated": answer.interrupted, "resume_commands": commands}
        show_json({"type": "result", **facts(session), **result, "state": session.state}, self._out)


def _dollars(cost: float) -> str:
    """An amount to the cent, or to two digits if it is less than ten cents."""
    return f"${cost:,.{max(2, 1 - math.floor(math.log10(cost)))}f}"


def _approver_options(question: Interrupt) -> list[str]:
    """Nobody's name is filled in: the answer is stored as theirs."""
    if not question.approvers:
        return []
    roles = [name.removeprefix(ROLE) for name in question.approvers if name.startswith(ROLE)]
    return ["--by", _SOMEBODY, *(["--role", roles[0]] if roles else [])]


def _commands(invocation: Invocation, session: Session, question: Interrupt) -> list[str]:
    # With the id, a command that is run twice can't answer the question that comes next.
    by = _approver_options(question)
    return [
        invocation.command("resume", key_of(session), *by, "--interrupt", question.id, "--answer", text)
        for text in answers.suggestions(question)
    ]
