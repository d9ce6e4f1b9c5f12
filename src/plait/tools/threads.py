"""Sync tools, each in a thread. A thread can't be cancelled, so a call may outlive what waits for it."""

import asyncio
import contextvars
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from plait.runtime.context import Paused, Scope

MAX_THREADS = 512
_MAX_ABANDONED = 1000

# Not the event loop's own pool, whose few threads would let a handful of slow tools hold up every run.
_pool = ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="plait-tool")
# Calls that a timeout or a cancel left running, by idempotency key, each with the scope that it writes to.
_abandoned: OrderedDict[str, tuple[Future[Any], Scope]] = OrderedDict()


async def in_thread(function: Callable[[], Any], scope: Scope) -> Any:
    """The function's result. If this process has begun the same call before, that one's result."""
    key = scope.idempotency_key
    call, owner = _abandoned.pop(key, (None, scope))
    if call is None or (call.done() and isinstance(call.exception(), Paused)):
        call, owner = _pool.submit(contextvars.copy_context().run, _guarded, function), scope
    try:
        result = await asyncio.wrap_future(call)
    except asyncio.CancelledError:
        if not call.cancel():
            _abandoned[key] = (call, owner)
            while len(_abandoned) > _MAX_ABANDONED:
                _abandoned.popitem(last=False)
        raise
    except Paused:
        if owner is scope:
            raise
        # It asked a run that has ended, so it must ask this one.
        return await in_thread(function, scope)
    if owner is not scope:
        scope.state.extend(owner.state.writes())
    return result


def any_running() -> bool:
    """Whether a call that nothing waits for is still at work."""
    return not all(call.done() for call, _ in _abandoned.values())


def _guarded(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except asyncio.CancelledError as error:
        # Nothing cancels a thread, and a future that held this would pass for a cancelled one.
        raise RuntimeError("The tool raised CancelledError.") from error
    except StopIteration as error:
        # An asyncio future refuses this exception, and would never end.
        raise RuntimeError("The tool raised StopIteration.") from error
