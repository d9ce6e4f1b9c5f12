"""`plait serve`."""

import asyncio
from typing import Annotated

import typer

from plait.cli import agent_file, hosting, options, worker
from plait.cli.loading import load_agent_file
from plait.cli.output import note, show
from plait.limits import DEFAULT_MAX_BODY_BYTES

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
    max_body_bytes: Annotated[
        int, typer.Option(metavar="N", min=1, help="The largest request body.")
    ] = DEFAULT_MAX_BODY_BYTES,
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
    from plait.workers import Fleet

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
    hosting.prepare(max_runs * _FILES_PER_RUN)
    file = load_agent_file(target)
    hosting.log_unless_set_up()
    runner = file.runner(app, db, memory, lease_seconds, lazy_memory=False)
    api = server.create_app(
        Fleet(runner, config) if config else runner,
        token=token,
        hosts=[host, *(allow_host or ())] if host else allow_host or (),
        origins=allow_origin or (),
        max_runs=max_runs,
        max_body_bytes=max_body_bytes,
        drain_seconds=drain_seconds,
        inspector=inspector,
    )

    def ready(url: str) -> None:
        show(f"Serving {runner.app_name} at {url}")
        note("Ctrl-C stops it.")

    with asyncio.Runner() as loop:
        try:
            hosting.run_despite_exits(loop, server.serve(api, host=host, port=port, on_ready=ready))
        finally:
            loop.run(agent_file.close(runner))
