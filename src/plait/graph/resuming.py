"""Whether a run that stopped halfway can go on in a graph that may have changed since."""

import re
from collections.abc import Container, Iterator

from plait.agents.base import BaseAgent
from plait.agents.llm import LlmAgent
from plait.agents.loop import ToolLoop
from plait.errors import ResumeError
from plait.graph.agent import GraphAgent
from plait.graph.builder import CompiledStateGraph
from plait.graph.deploys.renames import with_current_names
from plait.graph.engine.checkpoints import NESTED, Checkpoints, nested_record
from plait.graph.engine.triggers import check_triggers
from plait.graph.langgraph_agent import LangGraphAgent
from plait.graph.nodes.agent import AgentNode
from plait.graph.nodes.llm import LlmNode
from plait.graph.plan import GraphChanged, NodeSpec
from plait.sessions.blobs import Tree
from plait.sessions.codec import Codec
from plait.sessions.head import OpenInterrupt
from plait.sessions.journal import Journal
from plait.sessions.keys import STATE_KEY_MESSAGES
from plait.sessions.records import Record
from plait.tools.agent import SEGMENT, AgentTool

_PLACE_OF_SEND = re.compile(r"\|\d+")


def check_resumable(graph: CompiledStateGraph, checkpoints: Checkpoints) -> None:
    """Raise `ResumeError`, before anything is stored, if the graph lacks what the run is waiting on."""
    assert checkpoints.record is not None
    try:
        # The `Send`s to one node need only one check between them.
        distinct = {
            (_PLACE_OF_SEND.sub("", each.path), each.node_id, each.node_type, each.tool): each
            for each in checkpoints.writer.head.open_interrupts()
        }
        for interrupt in distinct.values():
            _check_interrupt(graph, interrupt, checkpoints.writer.journal)
        _check_graph(graph, checkpoints.record, checkpoints)
    except GraphChanged as change:
        raise ResumeError(
            f"The graph has changed, and this run can't go on in it: {change}. The run is kept. "
            "Put the graph back as it was, or start a new turn with abandon=True."
        ) from None


def _check_interrupt(graph: CompiledStateGraph, interrupt: OpenInterrupt, journal: Journal) -> None:
    places = list(_walk(graph, with_current_names(journal, interrupt.path)))
    spec = next((place for place in reversed(places) if isinstance(place, NodeSpec)), None)
    is_own_node = not isinstance(places[-1], LangGraphAgent)
    if is_own_node and spec and spec.name == interrupt.node_id and spec.node.node_type != interrupt.node_type:
        raise GraphChanged(f"node {spec.name!r}, which asked, was of type {interrupt.node_type!r}")
    loop = _loop_of(places[-1])
    if interrupt.tool and loop and not loop.toolsets and interrupt.tool not in loop.tools:
        raise GraphChanged(
            f"tool {interrupt.tool!r}, which waits for approval, is gone from {interrupt.author!r}"
        )


def _check_graph(graph: CompiledStateGraph, record: Record, root: Checkpoints, path: str = "") -> None:
    check_triggers(
        graph._plan, graph._engine.channels, record, root.values.codec, {} if path else root.channels
    )
    step_path = f"{path}/{record['metadata']['step'] + 1}/"
    nested = nested_checkpoints(root.writer.journal, record, path)
    # Decoding refuses an object whose class has changed, which must happen before an answer is used up.
    codec = Codec(graph._allowed, root.values.codec.blobs)
    if path:
        codec.decode({key: tree for key, tree in record["values"].items() if key != STATE_KEY_MESSAGES})
    for at, _, tree in root.writer.journal:
        if tree is not True and f"{at}/".startswith(step_path) and not _is_within(at, nested):
            codec.decode(tree)
    for at, tree in nested.items():
        agent = agent_at(graph, root.writer.journal, path, at)
        if isinstance(agent, GraphAgent):
            _check_graph(agent.graph, nested_record(tree), root, at)
        elif isinstance(agent, LangGraphAgent):
            agent._check_resumable(nested_record(tree), root.writer.journal, at, codec.blobs)


def nested_checkpoints(journal: Journal, record: Record, path: str) -> dict[str, Tree]:
    """Return, by path, the checkpoints of the graphs that run within the step after `record`.

    Those nested deeper are found from their own parent, which knows whether they are still current.
    """
    step_path = f"{path}/{record['metadata']['step'] + 1}/"
    nested = {at: tree for at, key, tree in journal if key == NESTED and at.startswith(step_path)}
    return {at: tree for at, tree in nested.items() if not _is_within(at.rpartition("/")[0], nested)}


def agent_at(graph: CompiledStateGraph, journal: Journal, path: str, at: str) -> object:
    """Return what runs at the place `at` within the graph at `path`, or raise `GraphChanged`."""
    *_, agent = _walk(graph, with_current_names(journal, at).removeprefix(with_current_names(journal, path)))
    return agent


def _is_within(path: str, places: Container[str]) -> bool:
    while path and path not in places:
        path = path.rpartition("/")[0]
    return bool(path)


def _walk(graph: CompiledStateGraph, path: str) -> Iterator[NodeSpec | BaseAgent | None]:
    """The nodes and agents along a path. It ends with `None` where only running code knows the way on."""
    here: CompiledStateGraph | NodeSpec | BaseAgent = graph
    segments = iter(path.split("/")[1:])
    for segment in segments:
        if segment.startswith("@"):
            name = segment.partition(":")[2]
            owner = (
                here.node.agent if isinstance(here, NodeSpec) and isinstance(here.node, AgentNode) else here
            )
            agent = next((agent for agent in family(owner) if agent.name == name), None)
            if agent is None and (owner is not here or isinstance(owner, LlmAgent)):
                raise GraphChanged(f"agent {name!r}, where it stopped, is gone")
            if agent is None:
                yield None
                return
            here = agent
        elif segment.isdecimal() and isinstance(here, LangGraphAgent):
            # Its checkpoint says which of its nodes are due, and is checked by itself.
            return
        elif segment.isdecimal():
            if not isinstance(here, GraphAgent | CompiledStateGraph):
                raise GraphChanged(f"{here.name!r}, where it stopped, is no longer a graph")
            plan = (here.graph if isinstance(here, GraphAgent) else here)._plan
            here = plan.stopped_at(next(segments).partition("|")[0])
        elif (inner := next(segments, None)) is None:
            return
        elif called := _called_agent(here, inner):
            here = called
        else:
            yield None
            return
        yield here


def _called_agent(caller: object, segment: str) -> BaseAgent | None:
    """The agent that ran as a tool of `caller`, if `segment`, which follows that of a call, is an agent's."""
    loop, name = _loop_of(caller), segment.partition(":")[2]
    if not (loop and segment.startswith(SEGMENT)):
        return None
    if name not in loop.tools and not loop.toolsets:
        raise GraphChanged(f"tool {name!r}, the agent in which it stopped, is gone")
    tool = loop.tools.get(name)
    return tool.agent if isinstance(tool, AgentTool) and isinstance(tool.agent, BaseAgent) else None


def _loop_of(place: object) -> ToolLoop | None:
    if isinstance(place, NodeSpec) and isinstance(place.node, LlmNode):
        return place.node.loop
    return place._loop if isinstance(place, LlmAgent) else None


def family(agent: object) -> Iterator[BaseAgent]:
    if isinstance(agent, BaseAgent):
        yield agent
        for sub_agent in agent.sub_agents:
            yield from family(sub_agent)
