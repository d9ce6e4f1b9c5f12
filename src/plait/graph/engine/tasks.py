"""Running the nodes of one step at the same time, without holding the event loop."""

import asyncio
import types
from collections.abc import Callable, Coroutine, Generator, Sequence
from contextvars import Context, copy_context
from typing import Any, TypeVar

from langgraph.errors import GraphBubbleUp, GraphDrained

from plait.runtime.context import Paused

T = TypeVar("T")
Work = Coroutine[Any, Any, Any]

# How many nodes start in one turn of the event loop.
SLICE = 64


class StepTasks:
    """The asyncio tasks of a graph's current step. `running` is where its nodes look for others at work."""

    def __init__(self, running: set[asyncio.Task[Any] | None]) -> None:
        self._running = running
        self._tasks: set[asyncio.Task[Any]] = set()
        self._changed = asyncio.Event()
        # A failure cancels the other nodes. A pause, a drain or a jump to the parent graph lets them finish.
        self._failure: BaseException | None = None
        self._exits: list[BaseException] = []

    async def run(self, nodes: Sequence[T], run_node: Callable[[T], Work]) -> None:
        """Run each node with context variables of its own. If any raise, so does this, once all have ended."""
        try:
            if len(nodes) == 1:
                try:
                    await _within(copy_context(), run_node(nodes[0]))
                except (Paused, GraphBubbleUp) as error:
                    self._exits.append(error)
            else:
                await self._start_in_slices(nodes, run_node)
            while self._tasks and not self._failure:
                self._changed.clear()
                await self._changed.wait()
        finally:
            if self._tasks:
                for task in self._tasks:
                    task.cancel()
                await asyncio.wait(self._tasks)
        if self._failure or self._exits:
            raise self._failure or min(self._exits, key=_precedence)

    def start(self, work: Work) -> asyncio.Task[Any]:
        """Start work that the step waits for, or cancels if it fails."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._forget)
        return task

    async def _start_in_slices(self, nodes: Sequence[T], run_node: Callable[[T], Work]) -> None:
        # Meanwhile, this task stands for the nodes that it has yet to start.
        self._running.add(starter := asyncio.current_task())
        try:
            for number, node in enumerate(nodes):
                if number and not number % SLICE:
                    await asyncio.sleep(0)
                    if self._failure:
                        return
                self.start(run_node(node)).add_done_callback(self._note_error)
        finally:
            self._running.discard(starter)

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        self._changed.set()

    def _note_error(self, task: asyncio.Task[Any]) -> None:
        error = asyncio.CancelledError() if task.cancelled() else task.exception()
        if isinstance(error, Paused | GraphBubbleUp):
            self._exits.append(error)
        else:
            self._failure = self._failure or error


def _precedence(error: BaseException) -> int:
    """A jump to the parent graph counts before a pause, and a pause before a drain."""
    return 2 if isinstance(error, GraphDrained) else isinstance(error, Paused)


@types.coroutine
def _within(context: Context, work: Work) -> Generator[Any, Any, Any]:
    """Await `work` in `context`. A task would cost two more turns of the event loop."""
    advance, value = work.send, None
    while True:
        try:
            awaited = context.run(advance, value)
        except StopIteration as done:
            return done.value
        try:
            advance, value = work.send, (yield awaited)
        except BaseException as error:
            advance, value = work.throw, error
