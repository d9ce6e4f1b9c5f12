"""LangGraph's retry and timeout policies, applied inside a node's execution.

Applied from outside, as LangGraph does it, a timeout would be hidden from callbacks and error handlers.
"""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Any

from langgraph.errors import NodeTimeoutError
from langgraph.types import RetryPolicy, TimeoutPolicy

from plait.errors import GraphError, InvalidArgument, check_count
from plait.runtime.context import Scope

Retry = int | RetryPolicy | Sequence[RetryPolicy] | None
Timeout = float | timedelta | TimeoutPolicy | None


def retry_policies(retry: Retry) -> list[RetryPolicy]:
    if isinstance(retry, int):
        check_count("retry", retry)
        return [
            RetryPolicy(max_attempts=retry, retry_on=lambda error: not isinstance(error, InvalidArgument))
        ]
    policies: Any = [retry] if isinstance(retry, RetryPolicy) else retry or []
    if not (
        isinstance(policies, list | tuple) and all(isinstance(policy, RetryPolicy) for policy in policies)
    ):
        raise GraphError("retry must be a number of attempts, a RetryPolicy, or a list of policies.")
    return list(policies)


def timeout_policy(timeout: Timeout) -> TimeoutPolicy | None:
    try:
        policy = TimeoutPolicy.coerce(timeout)
    except (TypeError, ValueError) as error:
        raise GraphError(f"timeout must be seconds, a timedelta or a TimeoutPolicy: {error}.") from None
    if policy and policy.refresh_on != "auto":
        raise GraphError("an idle timeout is refreshed by the node's events, so refresh_on must be 'auto'.")
    return policy


def retry_delay(policies: Sequence[RetryPolicy], error: Exception, attempts: int) -> float | None:
    """How long to wait before another attempt, or `None` if there is to be none."""
    policy = next((policy for policy in policies if _applies(policy.retry_on, error)), None)
    if policy is None or attempts >= policy.max_attempts:
        return None
    delay = min(policy.max_interval, policy.initial_interval * policy.backoff_factor ** (attempts - 1))
    return delay * random.uniform(1, 2) if policy.jitter else delay


def _applies(retry_on: Any, error: Exception) -> bool:
    if isinstance(retry_on, Sequence):
        return isinstance(error, tuple(retry_on))
    return isinstance(error, retry_on) if isinstance(retry_on, type) else bool(retry_on(error))


@asynccontextmanager
async def time_limit(policy: TimeoutPolicy, scope: Scope) -> AsyncIterator[None]:
    """Raise `NodeTimeoutError` if the block takes too long, or goes too long without an event."""
    run_seconds: Any = policy.run_timeout
    idle_seconds: Any = policy.idle_timeout
    started, loop = time.monotonic(), asyncio.get_running_loop()
    total, idle = asyncio.timeout(run_seconds), asyncio.timeout(idle_seconds)
    running = True

    def progress(_: object) -> None:
        if running and idle_seconds and not idle.expired():
            idle.reschedule(loop.time() + idle_seconds)

    try:
        with scope.listening(progress):
            async with total, idle:
                yield
    except TimeoutError:
        if not (total.expired() or idle.expired()):
            raise
        raise NodeTimeoutError(
            scope.attempt.node_id,
            time.monotonic() - started,
            kind="run" if total.expired() else "idle",
            run_timeout=run_seconds,
            idle_timeout=idle_seconds,
        ) from None
    finally:
        running = False
