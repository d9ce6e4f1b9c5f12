"""A checked graph, handed to LangGraph, which schedules its steps and merges its writes."""

import types
from collections.abc import Awaitable, Callable, Collection, Coroutine, Generator
from contextvars import Context, copy_context
from typing import Any, Protocol, cast

from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.constants import END, START
from langgraph.errors import GraphInterrupt, NodeError
from langgraph.graph import StateGraph
from langgraph.runtime import RunControl, Runtime, get_runtime
from langgraph.types import Command, TimeoutPolicy

from plait.graph.engine.checkpointer import CHECKPOINTS, RUN, Checkpointer
from plait.graph.engine.checkpoints import Checkpoints
from plait.graph.engine.sends import Timed, hide_timeouts
from plait.graph.plan import NodeSpec, Plan
from plait.graph.routing import Target
from plait.runtime.context import Paused
from plait.runtime.failures import NodeFailed


class Host(Protocol):
    """The run of a graph, as LangGraph's nodes need it."""

    checkpoints: Checkpoints

    async def enter(self) -> list[Target]:
        """Where the routers at the graph's entry lead."""


# Takes the host, the node, its input, and the place and the timeout of the `Send` that led to it, if one did.
RunNode = Callable[[Any, NodeSpec, Any, int | None, TimeoutPolicy | None], Awaitable[Command[Any]]]


class Diverted(Exception):
    """Carries an error handler's `Command` past the node's edges."""

    def __init__(self, command: Command[Any]) -> None:
        self.command = command


class Engine:
    def __init__(self, plan: Plan, run_node: RunNode) -> None:
        channels, readable = plan.schema.for_langgraph()
        graph: Any = StateGraph(channels)
        for name, spec in plan.nodes.items():
            handler = _divert if spec.error_handler else None
            graph.add_node(name, _replaced, input_schema=readable, defer=spec.defer, error_handler=handler)
        for sources, target in plan.edges:
            if target != END or sources == (START,):
                graph.add_edge(sources[0] if len(sources) == 1 else list(sources), target)
        if any(router.source == START for router in plan.routers):
            graph.add_conditional_edges(START, _enter)
        self._pregel = graph.compile(checkpointer=Checkpointer())
        for name, spec in plan.nodes.items():
            node = self._pregel.nodes[name]
            node.node = _LeanNode(spec, run_node, node.flat_writers)

    @property
    def channels(self) -> Collection[str]:
        return cast(Collection[str], self._pregel.channels)

    async def run(self, host: Host, max_steps: int, control: RunControl) -> None:
        """Run from the host's checkpoint until the graph ends, pauses or fails."""
        config = {
            "configurable": {"thread_id": RUN, CHECKPOINTS: host.checkpoints},
            "recursion_limit": max_steps + 2,
        }
        await run_from_checkpoint(self._pregel, config, host, control)


async def run_from_checkpoint(pregel: Any, config: dict[str, Any], context: Any, control: RunControl) -> None:
    # Without this, LangGraph would take the graph for a subgraph of whatever node it is run from.
    outer = var_child_runnable_config.set(None)
    try:
        async for _ in pregel.astream(
            None, config, context=context, stream_mode=[], durability="sync", control=control
        ):
            pass
    finally:
        var_child_runnable_config.reset(outer)


class _LeanNode(Runnable[Any, Any]):
    """A node's work and then its writes, as LangGraph chains them, but with no LangChain run around each.

    Those runs cost a sixth of a step, and tell nothing that Plait's own events and spans don't.
    """

    def __init__(self, spec: NodeSpec, run_node: RunNode, writers: list[Runnable[Any, Any]]) -> None:
        self._spec, self._run_node, self._writers = spec, run_node, writers

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        raise NotImplementedError("Plait runs graphs only on an event loop.")

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        assert config is not None
        context = copy_context()
        context.run(var_child_runnable_config.set, config)
        host = _host(context.run(lambda: get_runtime()))
        # The path of a task that a `Send` made holds that one's place among the step's `Send`s.
        place = config["metadata"]["langgraph_path"][1]
        state, timeout = input if type(input) is Timed else (input, None)
        work: Any = self._run_node(
            host, self._spec, state, place if isinstance(place, int) else None, timeout
        )
        try:
            command = await _within(context, work)
        except Paused:
            raise GraphInterrupt() from None
        command = _for_langgraph(command)
        for writer in self._writers:
            writer.invoke(command, config)
        return command


def _host(runtime: Runtime[Any]) -> Host:
    """The run that a task belongs to. Its journal has the task's result, so LangGraph need not store that."""
    assert runtime.execution_info is not None
    host: Host = runtime.context
    host.checkpoints.skip_writes(runtime.execution_info.task_id)
    return host


def _for_langgraph(command: Command[Any]) -> Command[Any]:
    if command.goto and command.graph is None:
        return Command(update=command.update, goto=hide_timeouts(command.goto))
    return command


@types.coroutine
def _within(context: Context, work: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """Await `work` with context variables of its own. A task would cost two more turns of the event loop."""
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


async def _replaced(state: Any) -> None:
    raise AssertionError("LangGraph ran a node that Plait had replaced, so this version of it doesn't fit.")


async def _enter(state: Any, runtime: Runtime[Any]) -> Any:
    return hide_timeouts(await runtime.context.enter())


async def _divert(state: Any, error: NodeError, runtime: Runtime[Any]) -> Any:
    """A node that fails, as LangGraph sees it, follows none of its edges. Its handler's `Command` goes on."""
    # From here on, LangGraph takes any exception at this one's address for handled. So this one must
    # stay alive, and a real failure must go on as another.
    _host(runtime).checkpoints.keep_alive(failure := error.error)
    if isinstance(failure, Diverted):
        return _for_langgraph(failure.command)
    if isinstance(failure, NodeFailed):
        raise NodeFailed(failure.nodes, failure.cause)
    raise NodeFailed([error.node], cast(Exception, failure))
