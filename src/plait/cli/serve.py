"""`plait serve`."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from plait.cli import agent_file, hosting, options, worker
from plait.cli.loading import load_agent_file
from plait.cli.output import note, show
from plait.limits import DEFAULT_MAX_BODY_BYTES

if TYPE_CHECKING:
    from fastapi import FastAPI

    from plait.workers import TemporalConfig

# A run's share of the open streams, and a connection to its model.
_FILES_PER_RUN = 5


def serve(
    target: options.Target,
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 picks a free port.")] = 8000,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any address but loopback needs a token.")
    ] = "127.0.0.1",
    token: Annotated[
        str | None,
        typer.Option(envvar="PLAIT_TOKEN", metavar="TEXT", help="The bearer token that callers must send."),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A name of this server, or * for any. Repeat it for several."),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", help="A site whose pages may call the API. Repeat it for several."),
    ] = None,
    app: options.App = None,
    db: options.Db = options.DEFAULT_DB,
    memory: options.AgentMemory = None,
    max_runs: Annotated[int, typer.Option(metavar="N", min=1, help="How many runs may go on at once.")] = 500,
    max_body_bytes: options.MaxBodyBytes = DEFAULT_MAX_BODY_BYTES,
    lease_seconds: Annotated[
        float | None,
        typer.Option(
            metavar="N", help="How long after a crash its runs are taken up. Default: the file's, or 30."
        ),
    ] = None,
    drain_seconds: Annotated[
        float, typer.Option(metavar="N", min=0, help="How long a running step gets to finish at shutdown.")
    ] = 20,
    inspector: Annotated[bool, typer.Option(help="Serve the inspector at /.")] = True,
    a2a: Annotated[bool, typer.Option("--a2a", help="Also serve the agent to A2A clients.")] = False,
    mcp: Annotated[bool, typer.Option("--mcp", help="Also serve the agent as an MCP tool.")] = False,
    agents_may_answer: options.AgentsMayAnswer = False,
    reload: Annotated[bool, typer.Option("--reload", help="Restart when a Python file changes.")] = False,
    temporal: Annotated[str | None, worker.ADDRESS] = None,
    namespace: worker.Namespace = worker.DEFAULT_NAMESPACE,
    task_queue: worker.TaskQueue = worker.DEFAULT_TASK_QUEUE,
    tls: worker.Tls = False,
    tls_ca: worker.TlsCa = None,
    tls_cert: worker.TlsCert = None,
    tls_key: worker.TlsKey = None,
    tls_server_name: worker.TlsServerName = None,
) -> None:
    """Serve an agent over HTTP, with an inspector."""
    from plait import server

    config = None
    if temporal is not None:
        config = worker.temporal_config(
            temporal,
            namespace=namespace,
            task_queue=task_queue,
            tls=tls,
            tls_ca=tls_ca,
            tls_cert=tls_cert,
            tls_key=tls_key,
            tls_server_name=tls_server_name,
        )
    application = _Application(
        target=target,
        app=app,
        db=db,
        memory=memory,
        lease_seconds=lease_seconds,
        temporal=config,
        options={
            "token": token,
            "hosts": [host, *(allow_host or ())] if host else allow_host or (),
            "origins": allow_origin or (),
            "max_runs": max_runs,
            "max_body_bytes": max_body_bytes,
            "drain_seconds": drain_seconds,
            "inspector": inspector,
            "a2a": a2a,
            "mcp": mcp,
            "agents_may_answer": agents_may_answer,
        },
    )
    if reload:
        from plait.cli.reloading import serve_with_reloads

        return serve_with_reloads(application.run, target, host, port, is_protected=token is not None)

    def ready(name: str, url: str) -> None:
        show(f"Serving {name} at {url}")
        note("Ctrl-C stops it.")

    return application.run(
        lambda api: server.serve(api, host=host, port=port, on_ready=partial(ready, api.title))
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class _Application:
    """What to serve, as data that can be handed to another process. `options` are for `create_app`."""

    target: str
    app: str | None
    db: str
    memory: str | None
    lease_seconds: float | None
    temporal: "TemporalConfig | None"
    options: dict[str, Any]

    def run(self, serve: "Callable[[FastAPI], Coroutine[Any, Any, None]]") -> None:
        """Import the agent's file, make its app, and `serve` that."""
        from plait.server import FrontEnd, create_app
        from plait.workers import Fleet

        hosting.prepare(self.options["max_runs"] * _FILES_PER_RUN)
        file = load_agent_file(self.target)
        hosting.log_unless_set_up()
        runner = file.runner(self.app, self.db, self.memory, self.lease_seconds, lazy_memory=False)
        # A file may use the name for something else, such as an agent.
        front_end = file.front_end if isinstance(file.front_end, FrontEnd) else None
        dispatcher = Fleet(runner, self.temporal) if self.temporal else runner
        api = create_app(dispatcher, front_end=front_end, **self.options)
        with asyncio.Runner() as loop:
            try:
                hosting.run_despite_exits(loop, serve(api))
            finally:
                loop.run(agent_file.close(runner))
