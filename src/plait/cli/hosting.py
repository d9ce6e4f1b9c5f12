"""Making a process ready for many runs at once, as a server or a worker."""

import asyncio
import logging
import os
import sys
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

_OTHER_FILES = 1024


def prepare(open_files: int) -> None:
    """Call this before the agent's file is imported, so that its own call of `telemetry.configure` wins."""
    _allow_open_files(open_files + _OTHER_FILES)
    _export_spans_if_asked()


def run_despite_exits(loop: asyncio.Runner, work: Coroutine[Any, Any, None]) -> None:
    """Run `work` to its end, even if another task, such as one that a node started, calls `sys.exit`.

    asyncio then stops its loop, but also keeps the exception for whoever awaits that task. So once the
    loop goes on, the node fails as if it had exited itself.
    """
    task = loop.get_loop().create_task(work)

    async def wait() -> None:
        await task

    while True:
        try:
            return loop.run(wait())
        except SystemExit as error:
            if task.done() and not task.cancelled() and task.exception() is error:
                raise


def log_unless_set_up() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")


def _export_spans_if_asked() -> None:
    from plait import telemetry

    endpoint = os.getenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or os.getenv("OTEL_EXPORTER_OTLP_ENDPOINT")
    if endpoint and os.getenv("OTEL_TRACES_EXPORTER", "").lower() != "none":
        telemetry.configure()


def _allow_open_files(count: int) -> None:
    """The usual soft limits, 256 and 1,024, would be reached before the server's own."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        count = count if hard == resource.RLIM_INFINITY else min(count, hard)
        if 0 <= soft < count:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (count, hard))
