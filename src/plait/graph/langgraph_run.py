"""One run of a user's LangGraph graph: each node as a step, with its events and its streamed text."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any
from urllib.parse import quote

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langgraph.constants import START, TAG_NOSTREAM
from langgraph.errors import GraphRecursionError

from plait import telemetry
from plait.errors import LimitExceeded, describe
from plait.events import Event, ExecutionPhase, NodeExecutionMetadata, execution_event
from plait.graph import node_result
from plait.graph.engine.checkpoints import Checkpoints
from plait.graph.engine.foreign import MESSAGES, ForeignGraph, NodeTask
from plait.graph.graph_run import stop_tasks
from plait.models.langchain_messages import from_langchain
from plait.runtime.context import Attempt, Paused, Scope
from plait.runtime.failures import NodeFailed, error_record, is_failure
from plait.runtime.interrupts import ask
from plait.runtime.state import Write
from plait.runtime.step import Step
from plait.sessions.keys import STATE_KEY_USER_INPUT

NODE_TYPE = "langgraph"


class LangGraphRun:
    """`scope` is the agent's. `on_step` is called before each node, once the step before it has its checkpoint."""

    def __init__(
        self, graph: ForeignGraph, scope: Scope, checkpoints: Checkpoints, on_step: Callable[[], None]
    ) -> None:
        self.checkpoints = checkpoints
        self._graph, self._scope, self._on_step = graph, scope, on_step
        self._paused = False
        most = scope.run.settings.limits.max_parallel
        self._slots = asyncio.Semaphore(most) if most else nullcontext()
        self._running: set[asyncio.Task[Any] | None] = set()
        # By its path, the name and the error of each node that has failed and is not being tried again.
        self._failures: dict[str, tuple[str, Exception]] = {}

    async def execute(self) -> None:
        """Run the graph to its end, or raise `Paused`."""
        run, graph = self._scope.run, self._graph
        limit = graph.step_limit(run.settings.limits.max_steps)
        context = run.deps() if graph.takes_context else None
        try:
            await graph.run(self, run.key.session_id, context, limit, run.control)
        except GraphRecursionError:
            raise LimitExceeded(
                f"The graph took more than {limit} steps. End its loop, or raise the lower of the Runner's "
                "max_steps and the graph's recursion_limit."
            ) from None
        except Exception as error:
            for name, failure in self._failures.values():
                if failure is error:
                    raise NodeFailed([name], error) from None
            raise
        finally:
            await stop_tasks(self._running, run)
        if self._paused:
            raise self._scope.attempt.pause()

    async def run_node(self, task: NodeTask) -> list[Write]:
        outer, name = self._scope, task.name
        path = f"{self.checkpoints.step_path}/{node_result.segment(quote(name, safe=''), task.place)}"
        attempt = Attempt(name, NODE_TYPE, self._is_failing)
        scope = Scope(outer.run, attempt, self.checkpoints.values, path, outer.actor, outer.state, outer)
        stops_before, stops_after = self._graph.stops(name)
        self._failures.pop(path, None)
        self._on_step()
        self._running.add(running := asyncio.current_task())
        try:
            if outer.run.still_waits(path):
                raise Paused
            if halt := outer.run.halted_within(outer.path):
                raise halt
            if stops_before:
                ask(scope, "before", {"before": name})
            if name != START:
                outer.run.log.node_starting(path)
            async with self._slots:
                writes = await _NodeStep(scope, task, self.checkpoints).run()
            if stops_after:
                ask(scope, "after", {"after": name})
            return writes
        except Paused:
            self._paused = True
            raise
        except BaseException as error:
            attempt.keep_unfinished_text()
            attempt.fail()
            if isinstance(error, Exception) and is_failure(error):
                outer.run.withdraw_interrupts(path)
                outer.run.log.node_failed(path, error_record(error), handled=False)
                self._failures[path] = (name, error)
            raise
        finally:
            self._running.discard(running)

    def _is_failing(self) -> bool:
        step = f"{self.checkpoints.step_path}/"
        return any(path.startswith(step) for path in self._failures) or self._scope.attempt.is_failing()


class _NodeStep(Step[list[Write]]):
    """A node with its routers. The result is what they wrote, which is all that LangGraph needs to go on."""

    kind = "LangGraph node"
    has_effects = True
    bounded = False

    def __init__(self, scope: Scope, task: NodeTask, checkpoints: Checkpoints) -> None:
        super().__init__(scope, "writes")
        self.what = f"The update of node {task.name!r}"
        self._task, self._number = task, checkpoints.step
        self._known = {message.id for message in _messages_in(checkpoints.channels.get(MESSAGES))}
        self._started = time.perf_counter()

    @property
    def path(self) -> str:
        return self.scope.path

    def input(self, *args: Any) -> Any:
        # The rest of what the node sees follows from the results of the steps before it.
        return {"node": self._task.name, "input": self.scope.state.base.get(STATE_KEY_USER_INPUT)}

    async def perform(self) -> list[Write]:
        self._report(ExecutionPhase.START)
        about = {"plait.node.id": self._task.name, "plait.node.type": NODE_TYPE, "plait.step": self._number}
        with self.scope.active(), telemetry.span(f"node {self._task.name}", about):
            return await super().perform()

    async def act(self, *args: Any) -> list[Write]:
        return await self._task.invoke(self.scope, _TokenRelay(self.scope))

    def on_error(self, error: Exception) -> list[Write]:
        self._report(ExecutionPhase.ERROR, describe(error))
        raise error

    def on_stored(self, result: list[Write]) -> None:
        for update in (value for key, value in result if key == MESSAGES):
            # A subgraph's update is its whole history.
            for message in _messages_in(update):
                if isinstance(message, AIMessage | ToolMessage) and message.id not in self._known:
                    self.scope.emit(Event(content=from_langchain(message)))
        self._report(ExecutionPhase.COMPLETE)

    def _report(self, phase: ExecutionPhase, error: str | None = None) -> None:
        if self._task.name == START:
            return
        starts = phase is ExecutionPhase.START
        metadata = NodeExecutionMetadata(
            phase=phase,
            node_id=self._task.name,
            node_type=NODE_TYPE,
            path=self.path,
            step_number=self._number,
            duration=None if starts else time.perf_counter() - self._started,
            error=error,
        )
        self.scope.emit(execution_event(metadata), "started" if starts else None)


class _TokenRelay(BaseCallbackHandler):
    """Streams the text of the chat models that a node calls, from whichever thread it calls them."""

    run_inline = True

    def __init__(self, scope: Scope) -> None:
        self._scope, self._loop = scope, scope.run.writer.loop

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, tags: Any = None, **kwargs: Any) -> None:
        message = getattr(chunk, "message", None)
        if message is not None and message.text and TAG_NOSTREAM not in (tags or ()):
            self._loop.call_soon_threadsafe(self._stream, str(message.text))

    def _stream(self, text: str) -> None:
        if not (self._scope.attempt.has_failed or self._scope.run.is_stopping):
            self._scope.stream(text)

    # A LangChain model streams, even when it is only invoked, if a handler has these two methods.

    def tap_output_aiter(self, run_id: object, output: Any) -> Any:
        return output

    def tap_output_iter(self, run_id: object, output: Any) -> Any:
        return output


def _messages_in(value: Any) -> Iterator[BaseMessage]:
    return (item for item in (value if isinstance(value, list) else [value]) if isinstance(item, BaseMessage))
