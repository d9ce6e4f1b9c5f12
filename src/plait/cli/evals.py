"""`plait eval`."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from plait.cli import options
from plait.cli.loading import load_agent_file
from plait.cli.output import note, show, show_json
from plait.errors import InvalidArgument

if TYPE_CHECKING:
    from pydantic_evals.reporting import EvaluationReport

    Report = EvaluationReport[Any, Any, Any]


def evaluate(
    target: options.Target,
    files: Annotated[
        list[Path], typer.Argument(metavar="CASES...", help="YAML or JSON files of cases, or recordings.")
    ],
    repeat: Annotated[int, typer.Option(metavar="N", min=1, help="How often to run each case.")] = 1,
    min_pass: Annotated[
        float, typer.Option(metavar="SHARE", help="The share of runs that must pass: above 0, up to 1.")
    ] = 1.0,
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="Keep the report, as a baseline.")] = None,
    baseline: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A saved report to show beside this one.")
    ] = None,
    concurrency: Annotated[int, typer.Option(metavar="N", min=1, help="How many cases run at once.")] = 4,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="The longest that a case may run.")] = 300,
    deps: Annotated[
        bool, typer.Option("--deps", help="Call the file's deps factory, which may open real databases.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Run cases against an agent and check its answers. Exits with 1 if too few pass."""
    from plait.evals import evaluate

    if not 0 < min_pass <= 1:
        raise InvalidArgument(f"--min-pass must be above 0 and at most 1, not {min_pass:g}.")
    if save and not _can_hold_report(save):
        raise InvalidArgument(
            f"The report can't be saved as '{save}'. Name a new file in a folder that exists, or an earlier report."
        )
    earlier = _load(baseline) if baseline else None
    # What the agent prints, and the progress bar, are no part of the result.
    with redirect_stdout(sys.stderr):
        file = load_agent_file(target)
        given: dict[str, Any] = {name: it for name, it in file.options.items() if deps or name != "deps"}
        given |= {"repeat": repeat, "concurrency": concurrency, "timeout": timeout}
        report = asyncio.run(
            evaluate(file.agent, files, judge=file.judge, progress=sys.stderr.isatty(), **given)
        )
    runs = list(_runs(report))
    passed = sum(run["passed"] for run in runs)
    ok = passed / len(runs) >= min_pass
    if as_json:
        show_json({"ok": ok, "passed": passed, "total": len(runs), "runs": runs})
    else:
        _show(report, earlier, runs)
        show(f"{passed} of {len(runs)} passed.", "bold green" if ok else "bold red")
    if not ok and not deps and "deps" in file.options:
        note("ctx.deps was None. If the agent needs it, add --deps.")
    if save:
        _save(report, save)
    raise typer.Exit(0 if ok else 1)


def _runs(report: "Report") -> Iterator[dict[str, Any]]:
    """Each run of a case, with the reason for each check that it failed."""
    for case in report.cases:
        failures = {name: it.reason for name, it in case.assertions.items() if not it.value}
        if case.evaluator_failures:
            failures["judge"] = case.evaluator_failures[0].error_message
        yield {"name": case.name, "passed": not failures, "failures": failures, "result": case.output}
    for broken in report.failures:
        yield {
            "name": broken.name,
            "passed": False,
            "failures": {"run": broken.error_message},
            "result": None,
        }


def _show(report: "Report", baseline: "Report | None", runs: list[dict[str, Any]]) -> None:
    if report.cases:
        report.print(
            baseline=baseline,
            include_removed_cases=True,
            include_errors=False,
            include_evaluator_failures=False,
        )
    for run in runs:
        if run["failures"]:
            show(run["name"], "bold red")
        for check, reason in run["failures"].items():
            show(f"  {check}: {reason}".replace("\n", "\n    "))


def _can_hold_report(path: Path) -> bool:
    """Whether saving there loses nothing but an earlier report: no cases, recording or code."""
    if path.is_file() and path.stat().st_size:
        try:
            _load(path)
        except InvalidArgument:
            return False
    return path.parent.is_dir() and not path.is_dir()


def _load(path: Path) -> "Report":
    from pydantic_evals.reporting import EvaluationReportAdapter

    from plait.decoding import decode

    try:
        return EvaluationReportAdapter.validate_json(decode(path.read_bytes()))
    except OSError as error:
        raise InvalidArgument(f"The baseline '{path}' can't be read: {error.strerror}.") from None
    except (ValueError, InvalidArgument):
        raise InvalidArgument(
            f"'{path}' is damaged, or is no baseline. 'plait eval --save' makes one."
        ) from None


def _save(report: "Report", path: Path) -> None:
    from pydantic_evals.reporting import EvaluationReportAdapter

    try:
        path.write_bytes(EvaluationReportAdapter.dump_json(report, indent=1))
    except OSError as error:
        raise InvalidArgument(f"The report can't be saved as '{path}': {error.strerror}.") from None
