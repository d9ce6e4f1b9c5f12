"""Functions with LangGraph's `@task`, called from a node of Plait's. Each result is kept until its step ends."""

import asyncio
import threading
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from langgraph.pregel._algo import Call
from langgraph.pregel._retry import arun_with_retry
from langgraph.types import PregelExecutableTask

from plait.graph.engine.checkpoints import Checkpoints
from plait.graph.engine.interrupts import SCRATCHPAD
from plait.graph.engine.tasks import StepTasks

# The first item of a task's path, if a `Send` or a call made it.
PUSH = "__pregel_push"
# The key in `configurable` through which such a function is called, and the channel of its result.
CALL, RETURN = "__pregel_call", "__return__"


class TaskCalls:
    """The calls of one step. `prepare` makes LangGraph's task for a path."""

    def __init__(
        self, checkpoints: Checkpoints, prepare: Callable[..., PregelExecutableTask], tasks: StepTasks
    ) -> None:
        self._checkpoints, self._prepare, self._tasks = checkpoints, prepare, tasks
        self._thread = threading.get_ident()

    def allow_in(self, task: PregelExecutableTask) -> PregelExecutableTask:
        """Let the code of `task` call such functions."""
        settings = task.config["configurable"]
        # A copy, since a config that referred to itself would wait for the garbage collector.
        config = {**task.config, "configurable": dict(settings)}
        task.config.setdefault("callbacks", None)
        settings[CALL] = partial(self._call, task.path, task.id, config)
        return task

    def _call(self, path: Any, id: str, config: Any, function: Any, input: Any, **options: Any) -> Any:
        number = config["configurable"][SCRATCHPAD].call_counter()
        task = self._prepare((PUSH, path, number, id, Call(function, input, **options)), config=config)
        if threading.get_ident() == self._thread:
            return self._tasks.start(self._run(task))

        async def from_thread() -> Any:
            return await self._tasks.start(self._run(task))

        return asyncio.run_coroutine_threadsafe(from_thread(), self._checkpoints.writer.loop)

    async def _run(self, task: PregelExecutableTask) -> Any:
        if task.id in self._stored:
            return self._stored[task.id]
        checkpoints = self._checkpoints
        await arun_with_retry(self.allow_in(task), None)
        assert checkpoints.record is not None
        checkpoints.save_writes(checkpoints.record["id"], task.id, task.writes)
        checkpoints.writer.commit_in_background()
        return dict(task.writes)[RETURN]

    @cached_property
    def _stored(self) -> dict[str, Any]:
        """The results from before the run paused or stopped in this step, by their tasks' ids."""
        assert self._checkpoints.record is not None
        writes = self._checkpoints.writes(self._checkpoints.record)
        return {id: value for id, channel, value in writes if channel == RETURN}
