"""An agent's memory within a run, where each call is a step."""

import asyncio
from functools import partial
from typing import TYPE_CHECKING, Any

from plait.errors import GraphError
from plait.runtime.context import Scope
from plait.runtime.step import call_step
from plait.sessions.blobs import digest
from plait.sessions.leases import not_found

if TYPE_CHECKING:
    from plait.memory import AgentMemory
    from plait.memory.intercepted import MemoryCall


def memory_of(scope: Scope) -> "AgentMemory":
    """The memory of the scope's agent and the run's user."""
    from plait.memory.intercepted import InterceptedMemory

    handle = direct_memory(scope)
    if scope.run.head.turn_format == 1:
        # The release that began this turn kept no steps of memory. It knew a repeated write by this prefix.
        handle = handle.with_idempotency(f"{scope.idempotency_key}.{scope.count('memory')}")
        return InterceptedMemory(handle, partial(_outside_a_step, scope))
    return InterceptedMemory(handle, partial(_as_step, scope))


def memory_for_step(scope: Scope, path: str) -> "AgentMemory":
    """A handle for the step at `path` to make its one write with. Making it again after a crash stores nothing."""
    from plait.memory.intercepted import InterceptedMemory

    perform = partial(_outside_a_step, scope, idempotency_key=scope.run.unique(path))
    return InterceptedMemory(direct_memory(scope), perform)


def direct_memory(scope: Scope) -> "AgentMemory":
    """A handle for code that is itself a step, and only reads."""
    store = scope.run.settings.memory
    if store is None:
        raise GraphError(
            f"{scope.actor.author!r} uses memory, but the Runner has none. Pass Runner(memory=...)."
        )
    key, turn = scope.run.key, scope.run.head.invocation_id
    return store.for_agent(scope.actor.agent_id, key.user_id)._within_run(
        {"app_name": key.app_name, "session_id": key.session_id, "invocation_id": turn, "quote": None}
    )


async def _as_step(scope: Scope, call: "MemoryCall") -> Any:
    writer = scope.run.writer
    if writer.closed.done() and not writer.failure:
        # A task that outlived its run.
        return await _outside_a_step(scope, call)
    if asyncio.get_running_loop() is not writer.loop:
        # A sync tool with an event loop of its own.
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(_as_step(scope, call), writer.loop))
    scope = scope.innermost()
    name = f"memory {call.method} {digest(call.arguments)}"
    key = f"{name} {scope.count(name)}"
    # The memory's database knows a write by this, in case the process dies before the step's own commit.
    action = partial(_outside_a_step, scope, call, scope.run.unique(f"{scope.path}/{key}"))
    return await call_step(scope, key, action, f"{call.method}{call.arguments}", has_effects=call.writes)


async def _outside_a_step(scope: Scope, call: "MemoryCall", idempotency_key: str | None = None) -> Any:
    async def check_session() -> None:
        # Erasing a user deletes their sessions first, and then their memory.
        if await scope.run.writer.storage.read(scope.run.key) is None:
            raise not_found(scope.run.key)

    return await call.perform(idempotency_key, check_session)
