"""Functions with LangGraph's `@task`, called from a node of Plait's.

Only LangGraph's own loop can run them and find their stored results. So a step's first such call starts that loop at
the same checkpoint, with stand-ins for the nodes, which lend their means to call and wait until the step ends.
"""

import asyncio
import threading
from collections import defaultdict
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config

from plait.graph.engine.checkpointer import CHECKPOINTS, RUN
from plait.graph.engine.checkpoints import Checkpoints
from plait.graph.engine.interrupts import TASK_ID
from plait.graph.engine.tasks import StepTasks

# The key in `configurable` through which such a function is called.
CALL = "__pregel_call"
_LENT = "__plait_lent"


class TaskCalls:
    """The calls in one run of a graph. A caller is known by its `Send`'s place, or else by its node's name."""

    def __init__(self, pregel: Any, checkpoints: Checkpoints, tasks: StepTasks) -> None:
        self._pregel, self._checkpoints, self._tasks = pregel, checkpoints, tasks
        self._thread = threading.get_ident()
        self._borrowed_loop: asyncio.Task[None] | None = None
        # For each caller, the function that LangGraph's loop has given its stand-in.
        self._lent: defaultdict[int | str, asyncio.Future[Any]] = defaultdict(asyncio.Future)

    def call(self, caller: int | str, *args: Any, **options: Any) -> Any:
        """Start a call, and return a future of the kind that the calling thread can wait for."""
        if threading.get_ident() == self._thread:
            return self._tasks.start(self._call(caller, args, options))

        async def from_thread() -> Any:
            return await self.call(caller, *args, **options)

        return asyncio.run_coroutine_threadsafe(from_thread(), self._checkpoints.writer.loop)

    async def end_step(self) -> None:
        if loop := self._borrowed_loop:
            self._borrowed_loop = None
            loop.cancel()
            await asyncio.wait([loop])
            self._lent.clear()

    async def _call(self, caller: int | str, args: Any, options: Any) -> Any:
        loop = self._borrowed_loop = self._borrowed_loop or asyncio.create_task(self._run_loop())
        await asyncio.wait([lent := self._lent[caller], loop], return_when=asyncio.FIRST_COMPLETED)
        if loop.done():
            loop.result()
        return await lent.result()(*args, **options)

    async def _run_loop(self) -> None:
        # Without this, LangGraph would take the graph for a subgraph of the calling node.
        var_child_runnable_config.set(None)
        settings = {"thread_id": RUN, CHECKPOINTS: self._checkpoints, _LENT: self._lent}
        await self._pregel.ainvoke(None, {"configurable": settings}, durability="sync")


async def stand_in(state: Any, config: RunnableConfig) -> None:
    """What LangGraph's own loop finds in each node's place."""
    settings = config["configurable"]
    settings[CHECKPOINTS].skip_writes(settings[TASK_ID])
    settings[_LENT][config["metadata"]["langgraph_path"][1]].set_result(settings[CALL])
    await asyncio.Future()
