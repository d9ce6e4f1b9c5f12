"""A graph as it was declared, and the checks that it must pass to be compiled."""

import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from langgraph.constants import END, START
from langgraph.types import RetryPolicy, TimeoutPolicy

from plait.errors import GraphError, suggest
from plait.graph.callbacks import NodeCallbacks, combined
from plait.graph.nodes.base import Node
from plait.graph.nodes.function import Injected
from plait.graph.routing import (
    Router,
    declared_destinations,
    may_return_command,
    mentions_command,
    mentions_parent,
)
from plait.graph.schema import StateSchema

logger = logging.getLogger(__name__)

# Takes a stored state as plain data and the version that stored it, and returns it for the current version.
Migrate = Callable[[dict[str, Any], int], dict[str, Any]]


@dataclass(slots=True)
class NodeConfig:
    """How a node is shown in events, callbacks and drawings. `metadata` is for your own use."""

    name: str | None = None
    description: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class NodeSpec:
    name: str
    node: Node
    config: NodeConfig
    callbacks: NodeCallbacks | None
    retry: Sequence[RetryPolicy]
    timeout: TimeoutPolicy | None
    error_handler: Injected | None
    defer: bool
    destinations: Sequence[str] | None
    agent_id: str | None
    # Its earlier names, oldest first.
    formerly: tuple[str, ...] = ()


class GraphChanged(Exception):
    """A stopped run can't go on in the graph as it is now. The message says what is different."""


class Edge(NamedTuple):
    """`target` is `None` for a route that may lead to any node."""

    source: str
    target: str | None
    conditional: bool = False
    label: str | None = None


@dataclass(slots=True)
class Plan:
    schema: StateSchema
    callbacks: NodeCallbacks | None
    nodes: dict[str, NodeSpec] = field(default_factory=dict)
    # An edge with several sources is a join.
    edges: list[tuple[tuple[str, ...], str]] = field(default_factory=list)
    routers: list[Router] = field(default_factory=list)
    version: int = 1
    migrate: Migrate | None = None

    @property
    def renamed(self) -> dict[str, str]:
        """The name that each renamed node has now, by each of its earlier names."""
        return {old: name for name, spec in self.nodes.items() for old in spec.formerly}

    def functions(self, spec: NodeSpec) -> Iterator[Callable[..., Any]]:
        """All that may give a node's result."""
        callbacks = combined(self.callbacks, spec.callbacks)
        yield from (*spec.node.functions(), *callbacks.before_node, *callbacks.after_node)
        if spec.error_handler:
            yield spec.error_handler.function

    def stopped_at(self, name: str) -> NodeSpec:
        """The node at which a stored run waits. Raises `GraphChanged` if there is none."""
        if name not in self.nodes:
            raise GraphChanged(f"node {name!r}, where it stopped, is gone")
        return self.nodes[name]

    def all_edges(self) -> list[Edge]:
        edges = [Edge(source, target) for sources, target in self.edges for source in sources]
        for router in self.routers:
            if router.routes is None:
                edges.append(Edge(router.source, None, True))
            for route, target in (router.routes or {}).items():
                edges.append(Edge(router.source, target, True, None if route == target else str(route)))
        for name, spec in self.nodes.items():
            edges += [Edge(name, target, True) for target in self._destinations(spec)]
        return list(dict.fromkeys(edges))

    def _destinations(self, spec: NodeSpec) -> Iterator[str | None]:
        """Yield where a node's `Command`s are known to go, with `None` for any node."""
        if spec.destinations is not None:
            yield from spec.destinations
            return
        for function in self.functions(spec):
            if mentions_parent(function):
                yield None
            elif declared := declared_destinations(function):
                # Another name may be a node of the parent graph. If it is a mistake, the run fails at it.
                yield from (name for name in declared if name == END or name in self.nodes)
            elif mentions_command(function):
                yield None

    def _check_deploy(self) -> None:
        if type(self.version) is not int or not 1 <= self.version < 2**63:
            raise GraphError(f"version must be a whole number from 1, not {self.version!r:.60}.")
        if self.migrate is not None:
            if not callable(self.migrate) or inspect.iscoroutinefunction(self.migrate):
                raise GraphError("migrate must be a plain function of the state and its version, not async.")
            if self.version == 1:
                raise GraphError("migrate would never run, since the graph is version 1. Add version=2.")
        renamed = self.renamed
        for name, spec in self.nodes.items():
            for old in spec.formerly:
                if old in self.nodes:
                    raise GraphError(f"Node {name!r} was formerly {old!r}, but a node has that name now.")
                if renamed[old] != name:
                    raise GraphError(f"Nodes {name!r} and {renamed[old]!r} were both formerly {old!r}.")

    def check(self) -> None:
        self._check_deploy()
        edges = self.all_edges()
        for source, target, *_ in edges:
            for name, outer, verb in ((source, START, "starts at"), (target, END, "leads to")):
                if name is not None and name != outer and name not in self.nodes:
                    raise GraphError(
                        f"The edge from {source!r} to {target or 'its routes'!r} {verb} {name!r}, "
                        f"which is not a node. {suggest(name, self.nodes)}"
                    )
        if not any(edge.source == START for edge in edges):
            raise GraphError("The graph has no entry. Call set_entry_point(name), or add an edge from START.")
        for name, spec in self.nodes.items():
            try:
                spec.node.check(self.nodes)
                for key in () if self.schema.open else spec.node.output_keys():
                    if key not in self.schema.hints:
                        raise GraphError(
                            f"The state has no key {key!r} for its output_key. {suggest(key, self.schema.hints)}"
                        )
            except GraphError as error:
                raise GraphError(f"Node {name!r}: {error}") from None
        if not (unreachable := self._unreachable(edges)):
            return
        problem = (
            f"No edge leads from the entry to {', '.join(map(repr, unreachable))}. Add one, or if a Command "
            "or a Send goes there, list it in that node's `destinations` or that edge's `path_map`."
        )
        if not any(
            self._may_go_anywhere(spec) for name, spec in self.nodes.items() if name not in unreachable
        ):
            raise GraphError(problem)
        logger.warning("%s", problem)

    def _may_go_anywhere(self, spec: NodeSpec) -> bool:
        """Return whether the node may give a `Command` that it doesn't declare, such as one that a helper builds."""
        return spec.destinations is None and any(
            may_return_command(function) and not declared_destinations(function)
            for function in self.functions(spec)
        )

    def _unreachable(self, edges: list[Edge]) -> list[str]:
        reached: set[str | None] = {START}
        while fresh := {edge.target for edge in edges if edge.source in reached} - reached:
            reached |= fresh
        return [] if None in reached else [name for name in self.nodes if name not in reached]
