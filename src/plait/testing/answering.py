"""Runs a turn whose interrupts get answers that were written beforehand."""

from collections import deque
from typing import Any

from plait.events import Interrupt
from plait.runners import Runner, RunResult
from plait.runtime.request import ROLE, Caller, answer
from plait.types import Content


async def run_turn(
    runner: Runner, message: Content | str, answers: deque[dict[str, Any]], *, user_id: str, session_id: str
) -> RunResult:
    """Each interrupt takes the next of `answers`. The turn stays paused if they run out."""
    result = await runner.run(message, user_id=user_id, session_id=session_id)
    while result.interrupts and answers:
        question = result.interrupts[0]
        reply = answer({question.id: answers.popleft()}, by=_approver(question, user_id))
        result = await runner.run(reply, user_id=user_id, session_id=session_id)
    return result


def _approver(question: Interrupt, user_id: str) -> Caller | None:
    if not question.approvers:
        return None
    first = question.approvers[0]
    if first.startswith(ROLE):
        return Caller(f"approver of {user_id}"[:100], [first.removeprefix(ROLE)])
    return Caller(first)
