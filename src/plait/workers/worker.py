"""A process that runs turns for Temporal."""

import asyncio
from datetime import timedelta
from typing import Self

from plait.errors import InvalidArgument, Unavailable, check_count, needs_extra
from plait.runners import Runner
from plait.runners.runner import app_of
from plait.workers.config import TemporalConfig, as_config

DEFAULT_CONCURRENCY = 50
DEFAULT_DRAIN_SECONDS = 20.0
_REPORT_SECONDS = 3


class Worker:
    """Runs the turns that a `Fleet` submits for the runner's app, up to `concurrency` at once.

    It works inside `async with`, which raises if Temporal or the database is unreachable. On leaving,
    its runs stop at the end of their step, or after `drain_seconds` wherever they are, and other
    workers go on with them.
    """

    def __init__(
        self,
        runner: Runner,
        temporal: str | TemporalConfig,
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        drain_seconds: float = DEFAULT_DRAIN_SECONDS,
    ) -> None:
        check_count("concurrency", concurrency)
        if not (isinstance(drain_seconds, int | float) and 0 <= drain_seconds <= 86400):
            raise InvalidArgument(f"drain_seconds must be from 0 to a day, not {drain_seconds!r}.")
        with needs_extra("temporal", "A worker"):
            from plait.workers.activity import SessionActivity
            from plait.workers.temporal import TemporalClient

        self._runner, self._concurrency, self._drain_seconds = runner, concurrency, drain_seconds
        self._temporal = TemporalClient(as_config(temporal), runner.lease_seconds)
        self._activity = SessionActivity(app_of(runner), self._temporal)

    async def __aenter__(self) -> Self:
        import temporalio.worker

        from plait.workers.workflow import SessionWorkflow

        runner = self._runner
        client = await self._temporal.connect()
        await runner.session_service.list_sessions(app_name=runner.app_name, limit=1)
        self._activity.scheduler.reopen()
        self._worker = temporalio.worker.Worker(
            client,
            task_queue=self._temporal.config.task_queue,
            workflows=[SessionWorkflow],
            activities=[self._activity.run],
            max_concurrent_activities=self._concurrency,
            max_heartbeat_throttle_interval=timedelta(seconds=runner.lease_seconds / 3),
            # How long a workflow waits for the worker that last ran it, which may have died.
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
            graceful_shutdown_timeout=timedelta(seconds=self._drain_seconds),
        )
        self._polling = asyncio.create_task(self._worker.run())
        self._sweeping = asyncio.create_task(self._activity.wake_overdue())
        return self

    async def wait(self) -> None:
        """Work until cancelled. Raises `Unavailable` if Temporal turns this worker away for good.

        An outage of Temporal or the database is waited out.
        """
        await asyncio.wait([self._polling])
        if error := self._polling.exception():
            raise Unavailable(
                f"Temporal stopped giving this worker tasks: {error.__cause__ or error}"
            ) from error

    async def __aexit__(self, *_: object) -> None:
        self._sweeping.cancel()
        self._activity.scheduler.request_drain()
        stopping = asyncio.ensure_future(self._worker.shutdown())
        # The SDK would wait for ever to report to a server that is away, which will time the tasks out.
        await asyncio.wait([stopping], timeout=self._drain_seconds)
        await self._activity.scheduler.jobs.stop("stalled")
        await asyncio.wait([stopping], timeout=_REPORT_SECONDS)
        stopping.cancel()
