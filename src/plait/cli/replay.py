"""`plait replay`."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from plait.cli import options, stores
from plait.cli.loading import load_agent_file
from plait.cli.output import show
from plait.errors import InvalidArgument

if TYPE_CHECKING:
    from plait.cli.agent_file import AgentFile
    from plait.evals import Recording, ReplayReport
    from plait.sessions import SessionService

_DIFF_STYLES = {"-": "red", "+": "green", "@": "dim"}


def replay(
    target: options.Target,
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[RECORDING]...", help="Files from 'plait sessions export --recording'."),
    ] = None,
    session: Annotated[str | None, typer.Option(metavar="ID", help="A stored session to replay.")] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN", help="A regular expression for text that varies. Repeat it for several."
        ),
    ] = None,
    live_models: Annotated[
        bool, typer.Option("--live-models", help="Call the models, and reuse the tools' results.")
    ] = False,
    skip_older: Annotated[
        bool, typer.Option("--skip-older", help="Leave out the turns that an older version of the graph ran.")
    ] = False,
    deps: Annotated[
        bool, typer.Option("--deps", help="Call the file's deps factory, which may open real databases.")
    ] = False,
    user: options.OfUser = None,
    app: options.InApp = None,
    db: options.Db = options.DEFAULT_DB,
) -> None:
    """Run an agent's code over what was recorded, offline, and show the first difference."""
    from plait.evals import Recording

    if not files and session is None:
        raise InvalidArgument("Say what to replay: recordings, --session, or both.")
    recordings = [(str(path), Recording.load(path)) for path in files or ()]
    if session is not None:
        stored = stores.with_sessions(db, lambda service: recording_of(service, session, app, user))
        recordings.append((f"Session {session}", stored))
    file = load_agent_file(target)
    given: dict[str, Any] = {
        **file.options,
        "ignore": ignore or (),
        "live_models": live_models,
        "skip_older": skip_older,
    }
    if not deps:
        given.pop("deps", None)
    raise typer.Exit(0 if asyncio.run(_replay_all(file, recordings, given)) else 1)


async def recording_of(
    service: "SessionService", session: str, app: str | None, user: str | None
) -> "Recording":
    from plait.evals import Recording

    return await Recording.of(service, **await stores.find(service, session, app, user))


async def _replay_all(
    file: "AgentFile", recordings: "list[tuple[str, Recording]]", given: dict[str, Any]
) -> bool:
    from plait import evals

    ok = True
    try:
        for name, recording in recordings:
            report = await evals.replay(file.agent, recording, **given)
            show(name, "bold")
            _show_report(report, with_answers=given["live_models"])
            if report.divergence and "deps" in file.options.keys() - given.keys():
                show("ctx.deps was None. If the code needs it outside ctx.once and tools, add --deps.", "dim")
            ok &= report.ok
    finally:
        if memory := file.options.get("memory"):
            await memory.close()
    return ok


def _show_report(report: "ReplayReport", *, with_answers: bool) -> None:
    for result in report.results if with_answers else ():
        show(f"> {result.state.get('user_input', '')}", "cyan")
        show(result.text or f"({result.status})")
    for line in str(report).split("\n"):
        show(line, _DIFF_STYLES.get(line[:1], ""))
