"""`plait mcp`."""

import signal
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from plait.cli import agent_file, hosting, options
from plait.cli.loading import load_agent_file

# A client kills its server about two seconds after it closes its input.
_DRAIN_SECONDS = 1.0


def mcp(
    target: options.Target,
    user: Annotated[
        str, typer.Option(metavar="ID", help="Whose sessions and memory the client uses.")
    ] = options.DEFAULT_USER,
    app: options.App = None,
    db: options.Db = options.DEFAULT_DB,
    memory: options.AgentMemory = None,
) -> None:
    """Serve an agent as a tool to an MCP client, such as an editor, on standard input and output."""
    from plait.server import create_app
    from plait.server.mcp.transports import serve_stdio

    hosting.prepare(0)
    with redirect_stdout(sys.stderr):
        file = load_agent_file(target)
    hosting.log_unless_set_up()
    # A KeyboardInterrupt would wait for the thread that reads standard input.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    agent_file.with_runner(
        file.runner(app, db, memory),
        lambda runner: serve_stdio(create_app(runner, inspector=False, drain_seconds=_DRAIN_SECONDS), user),
    )
