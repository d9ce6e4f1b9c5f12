"""A handle whose calls pass through a function, so that a run can make each of them a durable step."""

import json
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import wraps
from typing import Any, NamedTuple

from plait.memory.engine import ErasedMeanwhile
from plait.memory.store import AgentMemory

_READS = ("search", "list", "get", "history", "sessions", "events", "scratch_get", "scratch_list")
_SESSIONS = ("start_agent_session", "start_session", "end_session")
_WRITES = (
    "add",
    "_store_facts",
    "update",
    "delete",
    "index",
    "export",
    "log_event",
    "scratch_set",
    "scratch_delete",
)


class MemoryCall(NamedTuple):
    """`arguments` is JSON text.

    `perform` takes an idempotency key, and a function that raises if the write must not happen.
    """

    method: str
    arguments: str
    writes: bool
    perform: Callable[[str | None, Callable[[], Awaitable[None]]], Awaitable[Any]]


class InterceptedMemory(AgentMemory):
    def __init__(self, handle: AgentMemory, intercept: Callable[[MemoryCall], Awaitable[Any]]) -> None:
        super().__init__(handle._engine, handle._fixed, handle._prefix)
        self._intercept = intercept


def _intercepted(name: str) -> Callable[..., Awaitable[Any]]:
    method, writes = getattr(AgentMemory, name), name not in _READS

    @wraps(method)
    async def call(self: InterceptedMemory, *args: Any, **keywords: Any) -> Any:
        async def perform(idempotency_key: str | None, check: Callable[[], Awaitable[None]]) -> Any:
            handle = AgentMemory(self._engine, self._fixed, idempotency_key or self._prefix)
            if idempotency_key is None:
                handle._calls = self._calls
            while writes:
                await handle._guard_against_erasure()
                await check()
                # Some user was erased between the check and the write, so the check is made again.
                with suppress(ErasedMeanwhile):
                    return await method(handle, *args, **keywords)
            return await method(handle, *args, **keywords)

        result = await self._intercept(
            MemoryCall(name, _as_text(*args, *filter(None, [keywords])), writes, perform)
        )
        if name in _SESSIONS:
            self._fixed = replace(self._fixed, session=None if name == "end_session" else result)
        return result

    return call


def _as_text(*arguments: object) -> str:
    """The same in any process for the same arguments. A function or a generator counts by its type."""

    def plain(value: object) -> object:
        if isinstance(value, set | frozenset):
            return sorted(map(str, value))
        return os.fspath(value) if isinstance(value, os.PathLike) else type(value).__name__

    try:
        return json.dumps(arguments, default=plain, skipkeys=True, ensure_ascii=False)
    except (ValueError, RecursionError):
        # The method refuses such a value, in better words.
        return ""


for _name in (*_READS, *_SESSIONS, *_WRITES):
    setattr(InterceptedMemory, _name, _intercepted(_name))
