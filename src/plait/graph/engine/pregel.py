"""A checked graph, compiled by LangGraph, and the loop that runs it step by step.

LangGraph's own functions choose each step's nodes, merge their writes and make the checkpoint. Its loop around them
is not used. That would retry, store and report each node a second time, and hold the event loop for a whole `Send`.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, Protocol, cast

from langchain_core.runnables.config import var_child_runnable_config
from langgraph.channels import LastValue
from langgraph.constants import END, START
from langgraph.errors import GraphDrained, ParentCommand
from langgraph.graph import StateGraph
from langgraph.pregel._algo import PregelTaskWrites, apply_writes, prepare_single_task
from langgraph.pregel._checkpoint import channels_from_checkpoint, create_checkpoint
from langgraph.runtime import RunControl, Runtime
from langgraph.types import Command, PregelExecutableTask, Send, TimeoutPolicy

from plait.graph.engine.checkpointer import CHECKPOINTS, RUN, Checkpointer
from plait.graph.engine.checkpoints import Checkpoints, for_langgraph
from plait.graph.engine.functional import PUSH, TaskCalls
from plait.graph.engine.interrupts import RUNTIME
from plait.graph.engine.tasks import StepTasks
from plait.graph.plan import NodeSpec, Plan
from plait.graph.routing import Target
from plait.runtime.context import Paused
from plait.sessions.records import SENDS

# The first item of a task's path, if an edge led to it.
PULL = "__pregel_pull"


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
            graph.add_node(name, _never_called, input_schema=readable, defer=spec.defer)
        # LangGraph wants an edge from the start, and doesn't know of the routers there.
        graph.add_edge(START, END)
        for sources, target in plan.edges:
            if target != END:
                graph.add_edge(sources[0] if len(sources) == 1 else list(sources), target)
        self.plan, self.run_node, self.pregel = plan, run_node, graph.compile(checkpointer=Checkpointer())
        self.has_entry_routers = any(router.source == START for router in plan.routers)

    @property
    def channels(self) -> Collection[str]:
        return cast(Collection[str], self.pregel.channels)

    async def run(self, host: Host, max_steps: int, control: RunControl) -> None:
        """Run from the host's checkpoint until the graph ends, pauses or fails."""
        loop = _Loop(self, host, max_steps, control)
        while first := next(due := loop.due(), None):
            if control.drain_requested:
                raise GraphDrained(control.drain_reason or "shutdown")
            try:
                await loop.take_step(chain([first], due))
            except Paused:
                return
            # A commit to memory doesn't wait, and the caller must get this step's events before the next begins.
            await asyncio.sleep(0)


class _Loop:
    """LangGraph's channels and checkpoint, in one run of a graph."""

    def __init__(self, engine: Engine, host: Host, max_steps: int, control: RunControl) -> None:
        self._engine, self._pregel, self._host = engine, engine.pregel, host
        assert host.checkpoints.record is not None
        self._checkpoint = for_langgraph(host.checkpoints.record, host.checkpoints.channels)
        self._channels = channels_from_checkpoint(self._pregel.channels, self._checkpoint)[0]
        # What LangGraph's own code finds when a node calls it, such as a plain graph or `get_config`.
        settings = {"thread_id": RUN, CHECKPOINTS: host.checkpoints, RUNTIME: Runtime(control=control)}
        self._config = {"configurable": settings, "recursion_limit": max_steps + 2}
        self._tasks = StepTasks(host.running)
        self._finished: list[PregelTaskWrites] = []

    def due(self) -> Iterator[PregelExecutableTask]:
        """The tasks of the next step, each made only when it is asked for."""
        checkpoints, pregel, checkpoint = self._host.checkpoints, self._pregel, self._checkpoint
        sends, channels = checkpoints.channels.get(SENDS) or (), self._channels
        if sends:
            # LangGraph reads this channel for each `Send`, and its own kind of channel copies them all each time.
            channels = {**channels, SENDS: LastValue(list).from_checkpoint(sends)}
        prepare: Any = partial(
            prepare_single_task,
            task_id_checksum=None,
            checkpoint=checkpoint,
            checkpoint_id_bytes=bytes.fromhex(checkpoint["id"].replace("-", "")),
            checkpoint_null_version=0,
            pending_writes=[],
            processes=pregel.nodes,
            channels=channels,
            managed={},
            config=self._config,
            step=checkpoints.step,
            stop=checkpoints.step + 1,
            for_execution=True,
            checkpointer=pregel.checkpointer,
        )
        calls, updated = TaskCalls(checkpoints, prepare, self._tasks), checkpoint["updated_channels"]
        triggered = {name for channel in updated or () for name in pregel.trigger_to_nodes.get(channel, ())}
        paths: list[tuple[str, int | str]] = [(PUSH, place) for place in self._host.sends_to_run(sends)]
        paths += [(PULL, name) for name in sorted(triggered if updated else pregel.nodes)]
        return map(calls.allow_in, filter(None, map(prepare, paths)))

    async def take_step(self, due: Iterator[PregelExecutableTask]) -> None:
        """Run the tasks, and store the checkpoint that follows from their writes."""
        checkpoints, pregel, before = self._host.checkpoints, self._pregel, self._checkpoint
        await self._tasks.run(due, self._run_task)
        finished, self._finished = self._finished, []
        versions, next_version = dict(before["channel_versions"]), pregel.checkpointer.get_next_version
        updated = apply_writes(before, self._channels, finished, next_version, pregel.trigger_to_nodes)
        after = create_checkpoint(before, self._channels, checkpoints.step, updated_channels=updated)
        changed = [key for key, version in after["channel_versions"].items() if version != versions.get(key)]
        self._checkpoint = after
        await checkpoints.advance(
            after, {"source": "loop", "step": checkpoints.step, "parents": {}}, changed, before["id"]
        )

    async def _run_task(self, task: PregelExecutableTask) -> None:
        var_child_runnable_config.set(task.config)
        try:
            command = await self._work(task)
        except ParentCommand as leaving:
            # From a plain LangGraph graph that the node has called.
            command = leaving.args[0]
        # A node's first writer applies its command, and the others follow its edges.
        writers = self._pregel.nodes[task.name].writers[:1] if type(command) is Diverted else task.writers
        for writer in writers:
            writer.invoke(command, task.config)
        # Without its config, which would be most of a wide step's memory.
        self._finished.append(PregelTaskWrites(task.path, task.name, task.writes, task.triggers))

    async def _work(self, task: PregelExecutableTask) -> Command[Any]:
        engine, host = self._engine, self._host
        if task.name == START:
            if not engine.has_entry_routers:
                return Command()
            chosen = await host.enter()
            # No node has run, so the step's checkpoint would wait, and a crash would have the routers asked again.
            host.checkpoints.writer.commit_in_background()
            return Command(goto=chosen)
        # The path of a task that a `Send` made holds that one's place among the step's `Send`s.
        place = cast(int, task.path[1]) if task.path[0] == PUSH else None
        return await engine.run_node(host, engine.plan.nodes[task.name], task.input, place, task.timeout)


async def _never_called(state: Any) -> None:
    raise AssertionError("LangGraph ran a node that is Plait's to run.")
