"""Running a graph's own code over a recording, in memory, and reporting the first difference."""

import asyncio
import re
from collections.abc import Iterable
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from plait.agents import BaseAgent
from plait.errors import InvalidArgument, RunFailed
from plait.evals.differences import Comparer
from plait.evals.format import Turn
from plait.evals.playback import Divergence, Playback, PlaybackLog
from plait.evals.recording import Recording
from plait.evals.values import Json, to_tree
from plait.runners import Runner, RunResult
from plait.runners.runner import app_of
from plait.runtime.app import App
from plait.runtime.cancel import cancel
from plait.runtime.driver import Driver
from plait.runtime.request import Submission
from plait.sessions import InMemorySessionService
from plait.sessions.allowlist import Allowlist
from plait.sessions.blobs import Blobs
from plait.sessions.codec import Codec

_UNFINISHED = ("paused", "waiting", "cancelled", "stalled")
_WATCH_SECONDS = 0.02
# Counted in looks and not by the clock, so that time spent at a breakpoint doesn't count.
_MAX_IDLE_LOOKS = 3000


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

    @property
    def ok(self) -> bool:
        """Whether something was compared, and nothing differed."""
        return self.compared > 0 and self.divergence is None

    def __str__(self) -> str:
        found = self.divergence or (
            f"Turns that match: {self.compared}." if self.ok else "Nothing was compared."
        )
        reasons: dict[str, list[str]] = {}
        for number, reason in self.skipped.items():
            reasons.setdefault(reason, []).append(str(number))
        skips = [f"Not replayed: turn {', '.join(numbers)}. {reason}" for reason, numbers in reasons.items()]
        return "\n".join([str(found), *skips])


async def replay(
    agent: BaseAgent,
    recording: Recording,
    *,
    live_models: bool = False,
    ignore: str | re.Pattern[str] | Iterable[str | re.Pattern[str]] = (),
    **options: Any,
) -> ReplayReport:
    """Run `agent` over a recording, with no model, tool, script, server, memory, timer or person.

    It stops at the first request, call, route or answer that differs, but for matches of the patterns in
    `ignore`. What a function node does outside `ctx.once` happens again. `options` are a `Runner`'s.

    With `live_models`, models are called and their answers may differ. A tool's result is reused where its
    name and arguments match; any other call is a divergence, unless the tool is `read_only`.
    """
    if not isinstance(recording, Recording):
        raise InvalidArgument(
            f"replay takes a Recording, not {type(recording).__name__}. Use Recording.load(path)."
        )
    comparer, memory = Comparer(ignore), options.pop("memory", None)
    # Nobody is to be told of an interrupt that was answered long ago.
    options |= {"on_interrupt": None, "record": False}
    results: list[RunResult] = []
    divergence, compared = None, 0
    messages: dict[int, tuple[Any, Json]] = {}
    async with Runner(recording.app_name, agent, InMemorySessionService(), **options) as runner:
        app = app_of(runner)
        for number, (turn, state, requests) in enumerate(recording._turns(), 1):
            if turn.skipped:
                continue
            playback = Playback(number, turn, state, requests, comparer, live_models)
            app.settings.step_log = partial(PlaybackLog, playback, messages)
            if turn.has_memory and memory is None:
                from plait.memory import MemoryStore

                # Never opened, unless a read-only tool runs beside live models.
                memory = MemoryStore(":memory:", embedder=None)
            runner.memory = memory if turn.has_memory else None
            results.append(await _replay_turn(app, recording, playback))
            compared += bool(turn.nodes)
            if divergence := playback.divergence:
                break
    return ReplayReport(results, divergence, recording.skipped, compared)


async def _replay_turn(app: App, recording: Recording, playback: Playback) -> RunResult:
    turn = playback.turn
    resume = Submission(user_id=recording.user_id, session_id=recording.session_id)
    message = Codec(Allowlist(), Blobs()).decode(to_tree(turn.message))
    blocked = turn.text if message is None else None
    start = replace(resume, message=message, blocked=blocked, screened=True, invocation_id=turn.invocation_id)
    result = await _run(Driver(app, start), playback)
    for _ in range(turn.resumes):
        if result.status == "failed" and not playback.divergence:
            result = await _run(Driver(app, resume), playback)
    if result.status in ("paused", "waiting"):
        await cancel(app, app.key(recording.user_id, recording.session_id))
    if playback.live or playback.divergence:
        return result
    if result.status != "failed" and turn.status in _UNFINISHED:
        result = replace(result, status=turn.status, text="")
    _compare_endings(playback, turn, result)
    return replace(result, usage=turn.usage)


async def _run(driver: Driver, playback: Playback) -> RunResult:
    watching = asyncio.create_task(_stop_when_done(driver, playback))
    try:
        with suppress(RunFailed):
            async with aclosing(driver.events()) as events:
                async for _ in events:
                    pass
    finally:
        watching.cancel()
    assert driver.result is not None
    return driver.result


async def _stop_when_done(driver: Driver, playback: Playback) -> None:
    """Stop a run where the recorded one was stopped: its code may be waiting for what never comes."""
    was_stopped = playback.turn.status in ("cancelled", "stalled") and not playback.live
    idle, progress = 0, 0
    while idle < _MAX_IDLE_LOOKS:
        await asyncio.sleep(_WATCH_SECONDS)
        if was_stopped and next(playback.missing(), None) is None:
            break
        is_idle = (was_stopped or playback.is_hanging) and progress == len(playback.reached)
        idle, progress = idle + 1 if is_idle else 0, len(playback.reached)
    driver.stop()


def _compare_endings(playback: Playback, turn: Turn, result: RunResult) -> None:
    recorded = {"status": turn.status, "text": turn.text, "error": turn.error}
    replayed = {"status": result.status, "text": result.text, "error": result.error}
    if turn.status == result.status == "failed":
        # Of parallel nodes that fail, either may be the one that is reported.
        failure = turn.failures.get(playback.failed_at or "")
        if (failure and failure.error.text in (result.error or "") and len(turn.failures) > 1) or (
            turn.error_code == "NodeTimeoutError" and turn.error_code in (result.error or "")
        ):
            recorded["error"] = result.error
    differs = not playback.comparer.same(recorded, replayed)
    missing = next(playback.missing(), None)
    if differs and result.status == "failed":
        playback.diverge(
            playback.failed_at or "/", "The run fails, and not as it was recorded.", recorded, replayed
        )
    elif missing and turn.status not in ("failed", "blocked"):
        path, kind, given = missing
        what = "The route differs." if kind == "node" else f"The recorded {kind} call is not made."
        playback.diverge(path, what, given or kind, next(iter(playback.strangers), "(nothing)"))
    elif differs and playback.strangers:
        playback.diverge(
            playback.strangers[0], "The run goes on where the recorded one ended.", recorded, "(goes on)"
        )
    elif differs:
        last = max(turn.nodes, key=lambda path: (-path.count("/"), list(turn.nodes).index(path)), default="/")
        playback.diverge(last, "The answer differs.", recorded, replayed)
