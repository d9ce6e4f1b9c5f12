"""`plait worker`, and the options that say where Temporal is."""

import asyncio
import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from plait.cli import agent_file, hosting, options
from plait.cli.loading import load_agent_file
from plait.cli.output import note

if TYPE_CHECKING:
    from plait.workers import TemporalConfig, Worker

API_KEY_VARIABLE = "TEMPORAL_API_KEY"
DEFAULT_NAMESPACE = "default"
DEFAULT_TASK_QUEUE = "plait"
# A run's connections to its model and its tools.
_FILES_PER_RUN = 3


def _option(variable: str, metavar: str | None, help: str, *names: str) -> Any:
    return typer.Option(*names, envvar=variable, metavar=metavar, help=help, rich_help_panel="Temporal")


ADDRESS = _option(
    "PLAIT_TEMPORAL", "HOST:PORT", f"The Temporal server. An API key is read from {API_KEY_VARIABLE}."
)
Namespace = Annotated[str, _option("TEMPORAL_NAMESPACE", "NAME", "Its namespace.")]
TaskQueue = Annotated[str, _option("PLAIT_TASK_QUEUE", "NAME", "Give each app its own.")]
Tls = Annotated[
    bool, _option("TEMPORAL_TLS", None, "Use TLS. An API key or a --tls-* option implies it.", "--tls")
]
TlsCa = Annotated[
    Path | None, _option("TEMPORAL_TLS_SERVER_CA_CERT_PATH", "FILE", "Who signed the server's certificate.")
]
TlsCert = Annotated[Path | None, _option("TEMPORAL_TLS_CLIENT_CERT_PATH", "FILE", "A client certificate.")]
TlsKey = Annotated[Path | None, _option("TEMPORAL_TLS_CLIENT_KEY_PATH", "FILE", "Its private key.")]
TlsServerName = Annotated[
    str | None, _option("TEMPORAL_TLS_SERVER_NAME", "NAME", "The name in the server's certificate.")
]


def temporal_config(address: str, **settings: Any) -> "TemporalConfig":
    from plait.workers import TemporalConfig

    # Not an option, which every user of the machine could read in the list of processes.
    return TemporalConfig(address, api_key=os.environ.get(API_KEY_VARIABLE, "").strip() or None, **settings)


def worker(
    target: options.Target,
    temporal: Annotated[str, ADDRESS],
    db: options.Db = options.DEFAULT_DB,
    memory: options.AgentMemory = None,
    app: options.App = None,
    concurrency: Annotated[int, typer.Option(metavar="N", help="How many runs at once.")] = 50,
    drain_seconds: Annotated[
        float, typer.Option(metavar="S", help="How long a stop waits for steps to end.")
    ] = 20,
    lease_seconds: Annotated[
        float | None,
        typer.Option(
            metavar="S",
            help="How long this worker keeps its sessions if it dies. Default: the file's, or 30.",
        ),
    ] = None,
    namespace: Namespace = DEFAULT_NAMESPACE,
    task_queue: TaskQueue = DEFAULT_TASK_QUEUE,
    tls: Tls = False,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    tls_server_name: TlsServerName = None,
) -> None:
    """Run an agent's turns for a Temporal server, until SIGTERM or Ctrl-C."""
    from plait.database.address import parse
    from plait.workers import Worker

    config = temporal_config(
        temporal,
        namespace=namespace,
        task_queue=task_queue,
        tls=tls,
        tls_ca=tls_ca,
        tls_cert=tls_cert,
        tls_key=tls_key,
        tls_server_name=tls_server_name,
    )
    hosting.prepare(max(concurrency, 0) * _FILES_PER_RUN)
    file = load_agent_file(target)
    hosting.log_unless_set_up()
    runner = file.runner(app, db, memory, lease_seconds)
    working = Worker(runner, config, concurrency=concurrency, drain_seconds=drain_seconds)
    in_file = (
        "memory" not in file.options if memory is None else parse(memory, for_memory=True).kind == "sqlite"
    )
    if parse(db).kind != "sqlite" and in_file:
        note("Memory is in a file, which other machines don't share. Give --memory a PostgreSQL URL.")
    with asyncio.Runner() as loop:
        try:
            greeting = f"Working for {runner.app_name!r} on task queue {task_queue!r}."
            hosting.run_despite_exits(loop, _work(working, greeting))
        finally:
            loop.run(agent_file.close(runner))


async def _work(worker: "Worker", greeting: str) -> None:
    loop = asyncio.get_running_loop()
    async with worker:
        waiting = asyncio.create_task(worker.wait())

        def stop(*_: object) -> None:
            for number in signal.SIGINT, signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
            loop.call_soon_threadsafe(waiting.cancel)

        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, stop)
        note(greeting)
        with suppress(asyncio.CancelledError):
            await waiting
        note("Stopping at the end of each step. A second signal stops at once.")
