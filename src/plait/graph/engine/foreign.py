"""A graph that a user compiled with LangGraph, run so that each of its nodes is a step of Plait's."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage, convert_to_messages
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.channels import BinaryOperatorAggregate, DeltaChannel, UntrackedValue
from langgraph.checkpoint.serde.types import RESUME
from langgraph.constants import CONFIG_KEY_CHECKPOINTER, START
from langgraph.errors import GraphInterrupt, ParentCommand
from langgraph.graph.message import add_messages
from langgraph.runtime import RunControl
from langgraph.types import Command

from plait.errors import GraphError
from plait.events import new_id
from plait.graph.engine.checkpoints import Checkpoints
from plait.graph.engine.interrupts import SEND, TASK_ID, Answers
from plait.graph.engine.sends import Timed
from plait.graph.engine.subgraphs import SubgraphCheckpointer
from plait.graph.plan import GraphChanged
from plait.runtime.context import Paused, Scope
from plait.runtime.state import Write
from plait.sessions.codec import Codec
from plait.sessions.records import JOIN, SENDS, TRIGGER, Record

MESSAGES = "messages"
_HOST = "__plait_host"


class ForeignHost(Protocol):
    """The run of a user's graph, as its nodes need it."""

    checkpoints: Checkpoints

    async def run_node(self, task: "NodeTask") -> list[Write]:
        """The node's writes: stored ones, or else those of `task.invoke`. May raise `Paused`."""


class ForeignGraph:
    """A copy of `compiled` whose nodes go through the host. The original is not changed."""

    def __init__(self, compiled: Any) -> None:
        self.takes_context = compiled.context_schema is not None
        self._stops = compiled.interrupt_before_nodes, compiled.interrupt_after_nodes
        self._recursion_limit = (compiled.config or {}).get("recursion_limit")
        channels = compiled.channels
        graphs = [compiled, *(graph for _, graph in compiled.get_subgraphs(recurse=True))]
        self.annotations = [
            getattr(channel, "typ", None) for it in graphs for channel in getattr(it, "channels", {}).values()
        ]
        self.unstored = {RESUME, *(key for key, it in channels.items() if isinstance(it, UntrackedValue))}
        self._converts_messages = isinstance(channels[MESSAGES], DeltaChannel) or (
            getattr(channels[MESSAGES], "operator", None) is add_messages
        )
        nodes = dict(compiled.nodes)
        for name, original in compiled.nodes.items():
            # The entry runs a user's code only if it has a router.
            if name != START or len(original.flat_writers) > 1:
                nodes[name] = original.copy({})
                nodes[name].node = _StepNode(self, name, original)
        self._pregel = compiled.copy(
            {
                "nodes": nodes,
                "channels": {key: _whole(channel) for key, channel in channels.items()},
                "checkpointer": None,
                # A node whose result came from a cache would leave no step.
                "cache": None,
                "interrupt_before_nodes": (),
                "interrupt_after_nodes": (),
            }
        )

    @property
    def nodes(self) -> Collection[str]:
        return list(self._pregel.nodes)

    def stops(self, name: str) -> tuple[bool, bool]:
        """Whether the graph was compiled to pause before this node, and after it."""
        before, after = (name != START and (names == "*" or name in names) for names in self._stops)
        return before, after

    def step_limit(self, max_steps: int) -> int:
        return min(max_steps, self._recursion_limit or max_steps)

    async def run(
        self, host: ForeignHost, thread_id: str, context: Any, max_steps: int, control: RunControl
    ) -> None:
        """Run from the host's checkpoint until the graph ends, pauses or fails."""
        answers, checkpointer = Answers(), SubgraphCheckpointer(host.checkpoints)
        settings = {"thread_id": thread_id, _HOST: (host, answers), CONFIG_KEY_CHECKPOINTER: checkpointer}
        config = {"configurable": settings | answers.for_graph(), "recursion_limit": max_steps}
        # Without this, LangGraph would take the graph for a subgraph of whatever node it is run from.
        outer = var_child_runnable_config.set(None)
        try:
            async for _ in self._pregel.astream(
                None, config, context=context, stream_mode=[], durability="sync", control=control
            ):
                pass
        finally:
            var_child_runnable_config.reset(outer)

    def check_resumable(self, record: Record, codec: Codec) -> None:
        """Raise `GraphChanged` if a checkpoint waits on a node or a join that the graph lacks."""
        for channel, tree in record["values"].items():
            waiting = [send.node for send in codec.decode(tree)] if channel == SENDS else []
            if channel.startswith(TRIGGER) or (channel.startswith(JOIN) and codec.decode(tree)):
                waiting = [channel.rpartition(":")[2]]
            for name in waiting:
                if name not in self._pregel.nodes:
                    raise GraphChanged(f"node {name!r}, where it stopped, is gone")
                if channel not in self._pregel.channels:
                    raise GraphChanged(
                        f"the join at {name!r}, which some of its branches have reached, is different"
                    )

    def with_ids(self, update: Any) -> Any:
        """An update to `messages` with the ids that its reducer would make up anew each time that it ran."""
        messages = update if isinstance(update, list) else [update]
        if self._converts_messages and all(
            isinstance(it, BaseMessage | str | tuple | dict) for it in messages
        ):
            update = messages = convert_to_messages(messages)
        for message in messages:
            if isinstance(message, BaseMessage) and message.id is None:
                message.id = new_id()
        return update


class NodeTask:
    """One run of a node. `place` is its number among the step's `Send`s, if one led to it."""

    def __init__(self, node: "_StepNode", state: Any, config: RunnableConfig) -> None:
        self.name, self._node, self._config = node.name, node, config
        self._state = state.arg if type(state) is Timed else state
        place = config["metadata"]["langgraph_path"][1]
        self.place: int | None = place if isinstance(place, int) else None
        self.was_invoked = False

    async def invoke(self, scope: Scope, handler: BaseCallbackHandler) -> list[Write]:
        """Run the node and its routers, and give their writes. Its interrupts are asked at `scope`."""
        graph, original = self._node.graph, self._node.original
        settings, writes = self._config["configurable"], list[Write]()
        pass_on: Callable[[Sequence[Write]], None] = settings[SEND]

        def send(sent: Sequence[Write]) -> None:
            # They go to LangGraph at once too, since the node's routers read them.
            sent = [(key, graph.with_ids(value) if key == MESSAGES else value) for key, value in sent]
            writes.extend(write for write in sent if write[0] not in graph.unstored)
            pass_on(sent)

        callbacks: Any = self._config["callbacks"]
        callbacks = callbacks.copy()
        callbacks.add_handler(handler)
        config = {**self._config, "callbacks": callbacks, "configurable": settings | {SEND: send}}
        self.was_invoked = True
        with settings[_HOST][1].asking(scope):
            try:
                await original.node.ainvoke(self._state, config)
            except ParentCommand as leaving:
                if (command := leaving.args[0]).graph == Command.PARENT:
                    raise GraphError("It sent a Command to a parent graph, but an agent runs it.") from None
                # From a subgraph. LangGraph would apply it too, but outside the step.
                for writer in original.flat_writers:
                    await writer.ainvoke(command, config)
        return writes


class _StepNode(Runnable[Any, Any]):
    name: str

    def __init__(self, graph: ForeignGraph, name: str, original: Any) -> None:
        self.graph, self.name, self.original = graph, name, original

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        raise NotImplementedError("Plait runs graphs only on an event loop.")

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> None:
        assert config is not None
        settings = config["configurable"]
        host: ForeignHost = settings[_HOST][0]
        host.checkpoints.skip_writes(settings[TASK_ID])
        task = NodeTask(self, input, config)
        try:
            writes = await host.run_node(task)
        except Paused:
            raise GraphInterrupt() from None
        if not task.was_invoked:
            settings[SEND](writes)


def _whole(channel: Any) -> Any:
    """A `DeltaChannel` is rebuilt from earlier checkpoints, which are not kept. Plait stores only changes anyway."""
    if not isinstance(channel, DeltaChannel):
        return channel
    return BinaryOperatorAggregate(channel.typ, lambda value, update: channel.reducer(value, [update]))
