"""Running a graph's own code over a recording, in memory, and reporting the first difference."""

import asyncio
import re
from collections.abc import Iterable
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

from plait.agents import BaseAgent
from plait.errors import InvalidArgument, RunFailed
from plait.evals.differences import Comparer
from plait.evals.format import Turn
from plait.evals.playback import LOOK_SECONDS, MAX_IDLE_LOOKS, NOTHING, Divergence, Playback
from plait.evals.playback_log import MessageCache, PlaybackLog, name_of
from plait.evals.recording import Recording
from plait.evals.values import Json, dump, load
from plait.events import Event
from plait.graph.root import RootGraph
from plait.runners import Runner, RunResult
from plait.runners.runner import app_of
from plait.runtime.app import App
from plait.runtime.cancel import cancel
from plait.runtime.driver import Driver
from plait.runtime.request import Submission
from plait.sessions import InMemorySessionService

_STOPPED = ("cancelled", "stalled")
_ENDED_EARLY = ("failed", "blocked")
_FAILS = "The run fails, and not as it was recorded."
# A limit stops a replay where it stopped the recorded run. Counted anew, it would stop it elsewhere: a turn of
# many runs is replayed in one, and parallel branches may take turns in another order.
_NO_LIMITS = {"max_steps": 10**9, "max_model_calls": None, "max_tokens": None, "max_cost": None}


@dataclass(frozen=True, slots=True)
class ReplayReport:
    """`results` has a result for each turn that was replayed, up to the first `divergence` if there is one.

    `skipped` has the turns that could not be replayed, by their number from 1, each with the reason.
    """

    results: list[RunResult]
    divergence: Divergence | None
    skipped: dict[int, str]
    # How many turns had something to compare.
    compared: int
    # The events of those turns, but for pieces of streamed text.
    events: list[Event] = field(repr=False)

    @property
    def ok(self) -> bool:
        """Whether something was compared, and nothing differed."""
        return self.compared > 0 and self.divergence is None

    def __str__(self) -> str:
        found = self.divergence or (
            f"Turns that match: {self.compared}." if self.ok else "Nothing was compared."
        )
        return "\n".join([str(found), *describe_skipped(self.skipped)])


def describe_skipped(skipped: dict[int, str]) -> list[str]:
    """A line for each run of turns that are skipped for one reason."""
    lines = []
    runs = groupby(enumerate(skipped), lambda it: (it[1] - it[0], skipped[it[1]]))
    for (_, reason), run in runs:
        first, *rest = (number for _, number in run)
        turns = f"Turns {first} to {rest[-1]}" if rest else f"Turn {first}"
        lines.append(f"{turns} can't be replayed. {reason}")
    return lines


async def replay(
    agent: BaseAgent,
    recording: Recording,
    *,
    live_models: bool = False,
    ignore: str | re.Pattern[str] | Iterable[str | re.Pattern[str]] = (),
    skip_older: bool = False,
    **options: Any,
) -> ReplayReport:
    """Run `agent` over a recording, with no model, tool, script, server, memory, timer or person.

    It stops at the first request, call, route or answer that differs, but for matches of the patterns in
    `ignore`. What a function node does outside `ctx.once` happens again. `options` are a `Runner`'s.

    With `live_models`, models are called and their answers may differ. A tool's result is reused where its
    name and arguments match; any other call is a divergence, unless the tool is `read_only`.

    Turns that an older version of the graph ran are replayed through `formerly` and `migrate`, unless
    `skip_older`. Those that a newer one ran are skipped.
    """
    if not isinstance(recording, Recording):
        raise InvalidArgument(
            f"replay takes a Recording, not {type(recording).__name__}. Use Recording.load(path)."
        )
    # Nobody is to be told of an interrupt that was answered long ago.
    options |= {"on_interrupt": None, "record": False}
    memory = options.pop("memory", None)
    if not live_models:
        options, memory = options | _NO_LIMITS, None
    results: list[RunResult] = []
    events: list[Event] = []
    divergence, compared = None, 0
    messages: MessageCache = {}
    async with AsyncExitStack() as stack:
        runner = Runner(recording.app_name, agent, InMemorySessionService(), **options)
        app = app_of(await stack.enter_async_context(runner))
        graph = app.program
        assert isinstance(graph, RootGraph)
        comparer = Comparer(ignore, graph.upgrader.renamed)
        skipped = {
            number: reason
            for number, turn in enumerate(recording._file.turns, 1)
            if (reason := turn.skipped or _other_version(turn, graph.plan.version, skip_older))
        }
        for number, (turn, state, requests) in enumerate(recording._turns(), 1):
            if number in skipped:
                continue
            playback = Playback(number, turn, state, requests, comparer, live_models)
            app.settings.step_log = partial(PlaybackLog, playback, messages)
            if turn.has_memory and memory is None:
                from plait.memory import MemoryStore

                # What is no step finds this empty store, and never the real one.
                memory = MemoryStore(":memory:", embedder=None)
                stack.push_async_callback(memory.close)
            runner.memory = memory if turn.has_memory else None
            results.append(await _replay_turn(app, recording, playback))
            events += playback.events
            compared += bool(turn.nodes)
            if divergence := playback.divergence:
                break
    return ReplayReport(results, divergence, skipped, compared, events)


def _other_version(turn: Turn, version: int, skip_older: bool) -> str | None:
    """Why this version of the graph is not to replay the turn, if it is not."""
    oldest, newest = turn.versions[0], max(*turn.versions, turn.state_version)
    if turn.message is None or (newest <= version and not (skip_older and oldest < version)):
        return None
    ran = f"version {oldest}" if oldest == newest else f"versions {oldest} to {newest}"
    return f"It was run by {ran} of the graph, and this is version {version}."


async def _replay_turn(app: App, recording: Recording, playback: Playback) -> RunResult:
    turn = playback.turn
    resume = Submission(user_id=recording.user_id, session_id=recording.session_id)
    message = load(turn.message)
    blocked = load(turn.text) if message is None else None
    start = replace(resume, message=message, blocked=blocked, screened=True, invocation_id=turn.invocation_id)
    result = await _run(Driver(app, start), playback)
    for _ in range(turn.resumes):
        if result.status != "failed" or playback.divergence or _ending(result) == _recorded_ending(turn):
            break
        result = await _run(Driver(app, resume), playback)
    if result.status in ("paused", "waiting"):
        await cancel(app, app.key(recording.user_id, recording.session_id))
    if playback.divergence:
        return result
    if playback.live:
        # Any answer will do, but a model that can't be reached must not pass for a match.
        if result.status == "failed" and turn.status != "failed":
            playback.diverge(playback.failed_at or "/", _FAILS, _recorded_ending(turn), _ending(result))
        return result
    # A run that was stopped may have been about to fail, or to be blocked.
    was_stopped = turn.status in _STOPPED and not turn.nodes.get(
        playback.node_at(playback.failed_at or ""), True
    )
    if turn.status in (*_STOPPED, "paused", "waiting") and (result.status not in _ENDED_EARLY or was_stopped):
        result = replace(result, status=turn.status, text="", error=None)
    _compare_endings(playback, turn, result)
    return replace(result, usage=turn.usage)


async def _run(driver: Driver, playback: Playback) -> RunResult:
    watching = asyncio.create_task(_stop_when_done(driver, playback))
    try:
        with suppress(RunFailed):
            async with aclosing(driver.events()) as events:
                async for event in events:
                    if not event.partial:
                        playback.events.append(event)
    finally:
        watching.cancel()
    assert driver.result is not None
    return driver.result


async def _stop_when_done(driver: Driver, playback: Playback) -> None:
    """Stop a run where the recorded one was stopped: its code may be waiting for what never comes."""
    was_stopped = playback.turn.status in _STOPPED and not playback.live
    idle, progress = 0, 0
    while idle < MAX_IDLE_LOOKS:
        await asyncio.sleep(LOOK_SECONDS)
        is_idle = (was_stopped or playback.is_hanging) and progress == len(playback.reached)
        if is_idle and was_stopped and next(playback.missing(), None) is None:
            break
        idle, progress = idle + 1 if is_idle else 0, len(playback.reached)
    driver.stop()


def _recorded_ending(turn: Turn) -> dict[str, Json]:
    return {"status": turn.status, "text": turn.text, "error": turn.error}


def _ending(result: RunResult) -> dict[str, Json]:
    return {"status": result.status, "text": dump(result.text), "error": dump(result.error)}


def _compare_endings(playback: Playback, turn: Turn, result: RunResult) -> None:
    recorded, replayed = _recorded_ending(turn), _ending(result)
    differs = not playback.comparer.same(recorded, replayed)
    # What ends a whole run at once may stop the parallel work sooner in a replay than it did.
    was_halted = turn.status == "blocked" or (turn.status == "failed" and any(it.halts for it in turn.steps))
    missing = None if was_halted else next(playback.missing(), None)
    if differs and result.status in _ENDED_EARLY:
        what = _FAILS if result.status == "failed" else "The run is blocked, and not as it was recorded."
        playback.diverge(playback.failed_at or "/", what, recorded, replayed)
    elif missing in turn.nodes:
        playback.diverge(missing, "The route differs.", [missing.rpartition("/")[2]], NOTHING)
    elif missing:
        step = playback.steps[missing]
        what = f"The recorded {name_of(step.kind)} is missing."
        playback.diverge(missing, what, playback.input_of(step), NOTHING)
    elif differs and playback.beyond:
        playback.diverge(
            playback.beyond[0], "The run goes on where the recorded one ended.", recorded, "(goes on)"
        )
    elif differs:
        last = next((path for path in reversed(turn.nodes) if path.count("/") == 2), "/")
        playback.diverge(last, "The answer differs.", recorded, replayed)
