"""What an agent file defines, and the `Runner` that every command makes of it."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar, cast

from plait.cli import hosting
from plait.cli.options import DEFAULT_MEMORY
from plait.cli.stores import LazyMemory

if TYPE_CHECKING:
    from plait.agents import BaseAgent
    from plait.memory import MemoryStore
    from plait.models import Model
    from plait.runners import Runner, RunnerOptions

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class AgentFile:
    """`options` are the file's `runner_options`. Only a run calls their `deps` factory."""

    agent: "BaseAgent"
    options: "RunnerOptions"
    judge: "Model | None" = None
    front_end: object = None

    def runner(
        self,
        app: str | None,
        db: str,
        memory: str | None,
        lease_seconds: float | None = None,
        *,
        lazy_memory: bool = True,
    ) -> "Runner":
        """Flags win over the file, and are `None` if they were not given. Give the result to `close`."""
        from plait.runners import Runner
        from plait.sessions import session_service

        service, options = session_service(db), self.options.copy()
        if memory is not None or "memory" not in options:
            store = LazyMemory(DEFAULT_MEMORY if memory is None else memory)
            options["memory"] = cast("MemoryStore", store) if lazy_memory else store.store
        if lease_seconds is not None:
            options["lease_seconds"] = lease_seconds
        return Runner(self.agent.name if app is None else app, self.agent, service, **options)


def with_runner(runner: "Runner", work: Callable[["Runner"], Awaitable[T]]) -> T:
    """Do some work with a runner, and close it. Ctrl-C leaves its runs stalled, for whoever looks next."""
    results: list[T] = []

    async def main() -> None:
        try:
            results.append(await work(runner))
        finally:
            await runner.drain(0)

    with asyncio.Runner() as loop:
        try:
            hosting.run_despite_exits(loop, main())
        finally:
            loop.run(close(runner))
    return results[0]


async def close(runner: "Runner") -> None:
    """Close a runner with its memory and its sessions."""
    for part in (runner, runner.memory, runner.session_service):
        if part is not None:
            await part.close()
