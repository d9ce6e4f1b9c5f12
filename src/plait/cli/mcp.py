"""`plait mcp`."""

import signal
import sys
from contextlib import redirect_stdout
from functools import partial
from typing import Annotated

import typer

from plait.cli import agent_file, hosting, options
from plait.cli.loading import load_agent_file
from plait.limits import DEFAULT_MAX_BODY_BYTES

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
    agents_may_answer: options.AgentsMayAnswer = False,
    max_body_bytes: options.MaxBodyBytes = DEFAULT_MAX_BODY_BYTES,
) -> None:
    """Serve an agent as a tool to an MCP client, such as an editor, on standard input and output."""
    from plait.server import create_app
    from plait.server.mcp.stdio import serve_stdio

    hosting.prepare(0)
    with redirect_stdout(sys.stderr):
        file = load_agent_file(target)
    hosting.log_unless_set_up()
    # A KeyboardInterrupt would wait for the thread that reads standard input.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    make_app = partial(
        create_app,
        inspector=False,
        drain_seconds=_DRAIN_SECONDS,
        agents_may_answer=agents_may_answer,
        max_body_bytes=max_body_bytes,
    )
    agent_file.with_runner(file.runner(app, db, memory), lambda runner: serve_stdio(make_app(runner), user))
