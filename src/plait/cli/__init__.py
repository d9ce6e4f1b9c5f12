"""The `plait` command. Its modules import the rest of Plait inside their functions, to keep help quick."""

import io
import os
import sys
from collections.abc import Sequence
from typing import Annotated, Any, NoReturn

import typer

from plait import __version__
from plait.cli import (
    approvals,
    check,
    due,
    erase,
    failures,
    graph,
    mcp,
    memory,
    new,
    replay,
    run,
    schedules,
    serve,
    sessions,
    worker,
)
from plait.cli.evals import evaluate
from plait.cli.loading import load_env

__all__ = ["main"]

app = typer.Typer(add_completion=False, no_args_is_help=True)
app.command()(run.run)
app.command()(run.resume)
app.command()(run.cancel)
app.command()(approvals.approvals)
app.command()(due.signal)
app.command()(due.run_due)
app.command()(serve.serve)
app.command()(mcp.mcp)
app.command()(worker.worker)
app.command()(check.check)
app.command()(replay.replay)
app.command()(graph.graph)
app.command()(new.new)
app.command("eval")(evaluate)
app.command()(erase.erase_user)
app.add_typer(sessions.app, name="sessions")
app.add_typer(schedules.app, name="schedules")
app.add_typer(memory.app, name="memory")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"plait {__version__}")
        raise typer.Exit


@app.callback()
def _start(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
    verbose: Annotated[
        bool,
        typer.Option(
            "--verbose", help="Show an error's traceback.", callback=failures.set_verbose, expose_value=False
        ),
    ] = False,
) -> None:
    """Run teams of LLM agents as durable graphs."""
    # Before the subcommand's options are read, since they may come from the environment.
    load_env()


def command() -> Any:
    """The tree of commands, each of which takes `--verbose`."""
    root = typer.main.get_command(app)
    verbose = next(option for option in root.params if option.name == "verbose")

    def share(group: Any) -> None:
        for option in group.params:
            if getattr(option, "is_flag", False):
                # Help would show `--json <bool>`, as if it took a value.
                option.metavar = ""
        for child in getattr(group, "commands", {}).values():
            child.params.append(verbose)
            share(child)

    share(root)
    return root


def _open_closed_streams() -> None:
    """A supervisor may start a program without them. In this order, each gets its usual descriptor."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115


def main(args: Sequence[str] | None = None) -> NoReturn:
    """Run the command line, and exit."""
    _open_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with failures.reported():
        command().main(args, prog_name="plait")
    sys.exit(0)
