"""A checked graph, compiled by LangGraph into channels and writers, and the loop that runs it step by step.

LangGraph's own loop would retry, store and report each node a second time, and hold the event loop for a whole `Send`.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any, Protocol, cast

from langchain_core.runnables import RunnableConfig, RunnableLambda
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.constants import CONFIG_KEY_CHECKPOINTER, END, START
from langgraph.errors import GraphDrained, ParentCommand
from langgraph.graph import StateGraph
from langgraph.runtime import RunControl, Runtime
from langgraph.types import Command, Send, TimeoutPolicy

from plait.graph.engine.channels import Channels, Finished
from plait.graph.engine.checkpointer import RUN, Checkpointer
from plait.graph.engine.checkpoints import Checkpoints, for_langgraph
from plait.graph.engine.functional import CALL, TaskCalls, stand_in
from plait.graph.engine.interrupts import SEND, TASK_ID, Answers
from plait.graph.engine.tasks import StepTasks
from plait.graph.plan import NodeSpec, Plan
from plait.graph.routing import Target
from plait.runtime.context import Paused
from plait.runtime.state import Write
from plait.sessions.records import SENDS


class Host(Protocol):
    """The run of a graph, as the loop needs it."""

    checkpoints: Checkpoints
    # The tasks that are at work in the current step.
    running: set[asyncio.Task[Any] | None]

    async def enter(self) -> list[Target]:
        """Where the routers at the graph's entry lead."""

    def sends_to_run(self, sends: Sequence[Send]) -> Iterable[int]:
        """The places of those among the step's `Send`s that need a task."""


# Takes the host, the node, its input, and the place and the timeout of the `Send` that led to it, if one did.
RunNode = Callable[[Any, NodeSpec, Any, int | None, TimeoutPolicy | None], Awaitable[Command[Any]]]


class Diverted(Command[Any]):
    """An error handler's `Command`, which takes the place of the node's edges."""


class Engine:
    def __init__(self, plan: Plan, run_node: RunNode) -> None:
        channels, readable = plan.schema.for_langgraph()
        graph: Any = StateGraph(channels)
        for name, spec in plan.nodes.items():
            graph.add_node(name, stand_in, input_schema=readable, defer=spec.defer)
        # LangGraph wants an edge from the start, and doesn't know of the routers there.
        graph.add_edge(START, END)
        for sources, target in plan.edges:
            if target != END:
                graph.add_edge(sources[0] if len(sources) == 1 else list(sources), target)
        self.plan, self.run_node, self.pregel = plan, run_node, graph.compile(checkpointer=Checkpointer())
        self.pregel.nodes[START].node = RunnableLambda(stand_in)
        self.has_entry_routers = any(router.source == START for router in plan.routers)

    @property
    def channels(self) -> Collection[str]:
        return cast(Collection[str], self.pregel.channels)

    async def run(self, host: Host, max_steps: int, control: RunControl) -> None:
        """Run from the host's checkpoint until the graph ends, pauses or fails."""
        loop = _Loop(self, host, max_steps, control)
        while due := loop.due():
            if control.drain_requested:
                raise GraphDrained(control.drain_reason or "shutdown")
            try:
                await loop.take_step(due)
            except Paused:
                return
            # A commit to memory doesn't wait, and the caller must get this step's events before the next begins.
            await asyncio.sleep(0)


class _Loop:
    """One run of a graph. A task is a `Send`'s place among those of its step, or else a node's name."""

    def __init__(self, engine: Engine, host: Host, max_steps: int, control: RunControl) -> None:
        pregel, checkpoints = engine.pregel, host.checkpoints
        assert checkpoints.record is not None
        self._engine, self._host, self._checkpoints = engine, host, checkpoints
        self._channels = Channels(pregel, for_langgraph(checkpoints.record, checkpoints.channels))
        self._tasks = StepTasks(host.running)
        self._calls = TaskCalls(pregel, checkpoints, self._tasks)
        self._recursion_limit = max_steps + 2
        self._settings = Answers().for_tool(Runtime(control=control))
        self._settings |= {"thread_id": RUN, CONFIG_KEY_CHECKPOINTER: pregel.checkpointer}
        self._sends: Sequence[Send] = ()
        self._finished: list[Finished] = []

    def due(self) -> list[int | str]:
        """The tasks of the next step."""
        self._sends = self._checkpoints.channels.get(SENDS) or ()
        return [*self._host.sends_to_run(self._sends), *self._channels.due_nodes()]

    async def take_step(self, due: list[int | str]) -> None:
        """Run the tasks, and store the checkpoint that follows from their writes."""
        channels, step, self._finished = self._channels, self._checkpoints.step, []
        try:
            await self._tasks.run(due, self._run_task)
        finally:
            await self._calls.end_step()
        parent, changed = channels.checkpoint["id"], channels.merge(self._finished, step)
        await self._checkpoints.advance(
            channels.checkpoint, {"source": "loop", "step": step, "parents": {}}, changed, parent
        )

    async def _run_task(self, task: int | str) -> None:
        name, place = (task, None) if isinstance(task, str) else (self._sends[task].node, task)
        var_child_runnable_config.set(self._config(task, name))
        try:
            command = await self._work(name, place)
        except ParentCommand as leaving:
            # From a plain LangGraph graph that the node has called.
            command = leaving.args[0]
        node, writes = self._engine.pregel.nodes[name], list[Write]()
        # A node's first writer applies its command, and the others follow its edges.
        for writer in node.writers[:1] if type(command) is Diverted else node.flat_writers:
            writer.invoke(command, {"configurable": {SEND: writes.extend}})
        self._finished.append(Finished(-1 if place is None else place, name, writes))

    def _config(self, task: int | str, name: str) -> RunnableConfig:
        """What LangGraph's code finds when a node calls it, such as a plain graph, a `@task` or `get_config`."""
        own = {TASK_ID: str(task), "checkpoint_ns": f"{name}:{task}", CALL: partial(self._calls.call, task)}
        return {
            "configurable": self._settings | own,
            "metadata": {"langgraph_node": name, "langgraph_step": self._checkpoints.step},
            "callbacks": None,
            "recursion_limit": self._recursion_limit,
        }

    async def _work(self, name: str, place: int | None) -> Command[Any]:
        engine, host = self._engine, self._host
        if name == START:
            if not engine.has_entry_routers:
                return Command()
            chosen = await host.enter()
            # No node has run, so the step's checkpoint would wait, and a crash would have the routers asked again.
            self._checkpoints.writer.commit_in_background()
            return Command(goto=chosen)
        spec = engine.plan.nodes[name]
        if place is None:
            return await engine.run_node(
                host, spec, self._channels.read(engine.plan.schema.hints), None, None
            )
        return await engine.run_node(host, spec, self._sends[place].arg, place, self._sends[place].timeout)
