"""Runs files of cases against an agent, on `pydantic-evals`."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from plait.agents import BaseAgent
from plait.errors import InvalidArgument, check_count, needs_extra
from plait.evals.attempts import Attempt, recorded_checks, run_messages, run_recording
from plait.evals.cases import load_cases
from plait.evals.recording import Recording
from plait.models import Model
from plait.runners import Runner
from plait.sessions import InMemorySessionService

with needs_extra("evals", "An eval"):
    from pydantic_evals import Case, Dataset, increment_eval_metric
    from pydantic_evals.reporting import EvaluationReport

    from plait.evals.checking import CaseChecks


async def evaluate(
    agent: BaseAgent,
    cases: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    judge: Model | None = None,
    repeat: int = 1,
    concurrency: int = 4,
    timeout: float = 300.0,
    progress: bool = False,
    **options: Any,
) -> EvaluationReport[str, Attempt, None]:
    """Run each case of these case files and recordings `repeat` times, and give `pydantic-evals`' report.

    Each run has a new session and an empty memory, and fails after `timeout` seconds. `judge` grades the
    `judge` checks. `options` are a `Runner`'s, of which `memory` and `on_interrupt` are never used.
    """
    check_count("repeat", repeat)
    check_count("concurrency", concurrency)
    if not timeout > 0:
        raise InvalidArgument(f"timeout must be above 0 seconds, not {timeout!r}.")
    if not isinstance(judge, Model | None):
        raise InvalidArgument(f"The judge must be a Plait model, not {type(judge).__name__}.")
    paths = [cases] if isinstance(cases, str | os.PathLike) else cases
    named = {str(case.name): case for case in load_cases(map(Path, paths))}
    recordings = {name: Recording.load(case.recording) for name, case in named.items() if case.recording}
    dataset = Dataset[str, Attempt, None](name=agent.name, cases=[])
    for name, case in named.items():
        checks = case.checks.over(recorded_checks(recordings[name], name)) if case.recording else case.checks
        if checks.judge and judge is None:
            raise InvalidArgument(
                f"Case {name!r} needs a judge. Set judge_model in the agent's file, or pass judge= to evaluate."
            )
        dataset.cases.append(Case(name=name, inputs=name, evaluators=(CaseChecks(checks, judge),)))
    options.pop("memory", None)

    async def run(name: str) -> Attempt:
        if name in recordings:
            attempt = await run_recording(agent, recordings[name], options)
        else:
            attempt = await run_messages(agent, named[name], options)
        increment_eval_metric("tokens", attempt.tokens)
        increment_eval_metric("cost", attempt.cost or 0)
        return attempt

    # This runner refuses a wrong option before any case runs.
    async with Runner(agent.name, agent, InMemorySessionService(), **options):
        return await dataset.evaluate(
            run,
            task_name=agent.name,
            max_concurrency=concurrency,
            progress=progress,
            repeat=repeat,
            task_timeout=timeout,
        )
