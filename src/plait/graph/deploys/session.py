"""Upgrading a whole session as a run opens it: the outermost graph, and those that are under way within it."""

from collections.abc import Iterator
from contextlib import suppress

from plait.graph.agent import GraphAgent
from plait.graph.builder import CompiledStateGraph
from plait.graph.deploys.renames import Renames
from plait.graph.deploys.upgrade import Upgrade
from plait.graph.engine.checkpoints import Checkpoints, nested_record
from plait.graph.nodes.agent import AgentNode
from plait.graph.plan import GraphChanged, Plan
from plait.graph.resuming import agent_at, family, nested_checkpoints
from plait.sessions.blobs import Tree, digest
from plait.sessions.codec import Codec
from plait.sessions.head import Head
from plait.sessions.records import Record


class Upgrader:
    """Upgrades sessions for one outermost graph."""

    def __init__(self, graph: CompiledStateGraph) -> None:
        self._graph, plans = graph, list(_plans(graph._plan))
        speakers = {
            prefix + old: prefix + new
            for prefix, plan in plans
            for old, new in plan.renamed.items()
            if plan.nodes[new].node.node_type == "llm"
        }
        self._renames = Renames(graph._plan.renamed, speakers)
        # A session that has this digest has been through these renames, so its history need not be read again.
        self._digest = digest(repr(self._renames)) if self._renames else ""
        # Each renamed node's name by its former ones, at any depth.
        self.renamed = {old: new for _, plan in plans for old, new in plan.renamed.items()}
        self.has_changes = any(plan.version > 1 or plan.renamed for _, plan in plans)

    def is_current(self, head: Head) -> bool:
        """Whether the session has been through this graph's migrations and renames."""
        return (head.graph_version, head.renames) == (self._graph._plan.version, self._digest)

    async def upgrade_state(self, checkpoints: Checkpoints) -> None:
        """Upgrade the state that a finished turn has left."""
        head, version = checkpoints.writer.head, self._graph._plan.version
        # A session that has never run has the state that its maker gave it, which is taken to be current.
        if head.checkpoints and not self.is_current(head):
            await checkpoints.writer.fetch(head.state.values())
            head.state = self._upgrade(checkpoints).state(head.state, head.graph_version)
        head.graph_version, head.renames = version, self._digest

    def upgrade_turn(self, checkpoints: Checkpoints, record: Record, *, goes_on: bool = True) -> Record:
        """Upgrade an unfinished turn, whose journal is loaded, and return its checkpoint.

        Unless the turn `goes_on`, its nested graphs are about to be dropped, and must not get it refused.
        This never waits, or a renewal of the lease might commit half of it.
        """
        upgrade = self._upgrade(checkpoints)
        record = (
            _upgrade_graph(self._graph, upgrade, checkpoints, record) if goes_on else upgrade.step(record)
        )
        head = checkpoints.writer.head
        head.graph_version, head.renames = self._graph._plan.version, self._digest
        return record

    def upgrade_recorded(
        self, checkpoints: Checkpoints, state: dict[str, Tree], version: int
    ) -> dict[str, Tree]:
        """Return the upgraded state with which a replayed turn begins."""
        return Upgrade(self._graph._plan, checkpoints, self._renames).state(state, version)

    def _upgrade(self, checkpoints: Checkpoints) -> Upgrade:
        is_renamed = checkpoints.writer.head.renames == self._digest
        return Upgrade(self._graph._plan, checkpoints, Renames({}) if is_renamed else self._renames)


def _upgrade_graph(
    graph: CompiledStateGraph, upgrade: Upgrade, checkpoints: Checkpoints, record: Record
) -> Record:
    writer, path = checkpoints.writer, checkpoints.path
    record = upgrade.step(record)
    for at, tree in nested_checkpoints(writer.journal, record, path).items():
        agent = None
        # `check_resumable` reports that.
        with suppress(GraphChanged):
            agent = agent_at(graph, writer.journal, path, at)
        if isinstance(agent, GraphAgent):
            plan = agent.graph._plan
            codec = Codec(agent.graph._allowed | checkpoints.values.codec.allowed, writer.cache.blobs)
            inner = Checkpoints(writer, codec, plan.schema.growing, path=at, version=plan.version)
            _upgrade_graph(agent.graph, upgrade.nested(plan, inner), inner, nested_record(tree))
    return record


def _plans(plan: Plan, prefix: str = "") -> Iterator[tuple[str, Plan]]:
    """Yield a graph's plan and those nested in it, each with what its speakers' names begin with."""
    yield prefix, plan
    for spec in plan.nodes.values():
        for agent in family(spec.node.agent) if isinstance(spec.node, AgentNode) else ():
            if isinstance(agent, GraphAgent):
                yield from _plans(agent.graph._plan, f"{agent.name}/")
