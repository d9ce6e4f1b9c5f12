"""Runs one case of an eval, apart from every real session and memory."""

from collections import deque
from collections.abc import Iterable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from plait.agents import BaseAgent
from plait.errors import InvalidArgument, RunFailed
from plait.evals.cases import Case, Checks
from plait.evals.recording import Recording
from plait.evals.replaying import replay
from plait.evals.values import load
from plait.events import Event, ExecutionPhase, NodeExecutionMetadata, ToolExecutionMetadata, new_id
from plait.jsonable import jsonable
from plait.memory import MemoryStore
from plait.runners import Runner, RunResult
from plait.runtime.result import result_of
from plait.sessions import InMemorySessionService
from plait.testing.answering import run_turn
from plait.types import UsageMetadata, as_content

_NAME = "eval"


@dataclass(frozen=True, slots=True, kw_only=True)
class Attempt:
    """What came of a case. `problem` says how the run left the script of its case, if it did."""

    messages: list[str]
    status: str
    text: str
    output: Any
    error: str | None
    tools: list[str]
    route: list[str]
    tokens: int
    cost: float | None
    problem: str | None


async def run_messages(agent: BaseAgent, case: Case, options: dict[str, Any]) -> Attempt:
    """Send a case's messages to a new session. The agent's tools really run."""
    sessions, answers, messages = InMemorySessionService(), deque(case.answers), case.message or []
    # A new id for each attempt, so that no service takes its calls for repeats of an earlier one's.
    ids: dict[str, Any] = {"user_id": _NAME, "session_id": new_id()}
    await sessions.create_session(app_name=_NAME, **ids, state=case.state)
    results: list[RunResult] = []
    async with AsyncExitStack() as stack:
        memory = MemoryStore(":memory:", "auto" if case.notes else None)
        stack.push_async_callback(memory.close)
        for note in case.notes:
            await memory.for_agent(_NAME, user_id=_NAME).add(note, namespace="shared")
        own: dict[str, Any] = {"memory": memory, "on_interrupt": None, "record": False}
        runner = await stack.enter_async_context(Runner(_NAME, agent, sessions, **options | own))
        for message in messages:
            try:
                results.append(await run_turn(runner, message, answers, **ids))
            except RunFailed as failure:
                results.append(await _failed(sessions, ids, failure))
            if results[-1].status not in ("completed", "blocked"):
                break
    session = await sessions.get_session(app_name=_NAME, **ids)
    assert session is not None
    problem = None
    if len(results) < len(messages):
        problem = f"Message {len(results) + 1} could not be sent: the turn before it is {results[-1].status}."
    elif answers:
        problem = f"The run never asked for the answer {answers[0]!r:.200}."
    return _attempt(messages, results, session.events, problem)


async def _failed(sessions: InMemorySessionService, ids: dict[str, Any], failure: RunFailed) -> RunResult:
    session = await sessions.get_session(app_name=_NAME, **ids)
    if session is None or not session.events or session.events[-1].outcome != "failed":
        raise failure
    return result_of(session.events[-1], session.id, session, {})


async def run_recording(agent: BaseAgent, recording: Recording, options: dict[str, Any]) -> Attempt:
    """Replay with live models. Tools' results are the recorded ones."""
    report = await replay(agent, recording, live_models=True, **options)
    turns = [turn for turn in recording._file.turns if not turn.skipped and turn.message]
    messages = [as_content(load(turn.message)).get_text() for turn in turns]
    return _attempt(messages, report.results, report.events, None if report.ok else str(report))


def recorded_checks(recording: Recording, name: str) -> Checks:
    """That a run ends as the recorded one did, after the same nodes and tools."""
    turns = [turn for turn in recording._file.turns if not turn.skipped]
    if not any(turn.nodes for turn in turns):
        why = next(iter(recording.skipped.values()), "It has no turn.")
        raise InvalidArgument(f"The recording of case {name!r} has nothing to compare. {why}")
    tools = {
        step.input["name"] for turn in turns for step in turn.steps if step.kind == "tool" and step.called
    }
    route = [node for turn in turns for node in dict.fromkeys(_route(turn.nodes))]
    return Checks(status=turns[-1].status, tools=sorted(tools), route=route)


def _attempt(
    messages: list[str], results: list[RunResult], events: list[Event], problem: str | None
) -> Attempt:
    tools, paths = [], dict[str, dict[str, None]]()
    for event in events:
        about = event.execution
        if isinstance(about, ToolExecutionMetadata) and about.phase is ExecutionPhase.START:
            tools.append(about.tool_name)
        elif isinstance(about, NodeExecutionMetadata):
            paths.setdefault(event.invocation_id, {})[about.path] = None
    last, usage = results[-1], sum((result.usage for result in results), UsageMetadata())
    return Attempt(
        messages=messages,
        status=last.status,
        text=last.text,
        output=jsonable(last.output),
        error=last.error,
        tools=tools,
        route=[node for turn in paths.values() for node in _route(turn)],
        tokens=usage.total_token_count,
        cost=usage.cost,
        problem=problem,
    )


def _route(paths: Iterable[str]) -> list[str]:
    """The nodes at a turn's paths, step by step. Parallel nodes come by name, whichever began first."""
    ordered = sorted(
        paths, key=lambda path: [part.zfill(12) if part.isdigit() else part for part in path.split("/")]
    )
    return [path.rpartition("/")[2].partition("|")[0] for path in ordered]
