"""Agents that run their sub-agents in a row, at once or in a loop. Each only builds a graph."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from langgraph.constants import END

from plait.agents.base import BaseAgent
from plait.context.invocation import STATE_KEY_ESCALATE
from plait.errors import InvalidArgument, check_count
from plait.graph.agent import GraphAgent
from plait.graph.builder import StateGraph
from plait.graph.plan import NodeConfig
from plait.jsonable import as_text
from plait.sessions.keys import STATE_KEY_LAST_RESPONSE, STATE_KEY_NODE_RESPONSES


class _Workflow(GraphAgent):
    """Its state takes any key, so that sub-agents can pass results on by `output_key` with no schema."""

    _shares_every_reply = True

    def __init__(self, name: str, description: str = "", sub_agents: Sequence[BaseAgent] = ()) -> None:
        BaseAgent.__init__(self, name, description, sub_agents=sub_agents)
        if not self.sub_agents:
            raise InvalidArgument(f"{type(self).__name__} {name!r} needs at least one agent in sub_agents.")
        graph = StateGraph()
        graph._plan.schema.open = True
        for agent in self.sub_agents:
            config = NodeConfig(description=agent.description or None)
            graph.add_agent_node(agent.name, agent, config=config, destinations=())
        self._connect(graph, [agent.name for agent in self.sub_agents])
        self.graph = graph.compile()

    def _connect(self, graph: StateGraph, names: list[str]) -> None:
        raise NotImplementedError

    def _output_keys(self) -> Iterator[str]:
        """As with any nested graph, a key that the graph around it lacks stays inside."""
        return iter(())


class ChainAgent(_Workflow):
    """Runs `sub_agents` in order. Each sees the replies before its own, and the last one answers."""

    def _connect(self, graph: StateGraph, names: list[str]) -> None:
        graph.set_entry_point(names[0])
        for start, end in itertools.pairwise(names):
            graph.add_edge(start, end)


class ParallelAgent(_Workflow):
    """Runs `sub_agents` at once. Its answer is all of theirs, in order, with a blank line between."""

    def _connect(self, graph: StateGraph, names: list[str]) -> None:
        async def join(state: Any) -> dict[str, Any]:
            replies = (state[STATE_KEY_NODE_RESPONSES].get(name) for name in names)
            return {STATE_KEY_LAST_RESPONSE: "\n\n".join(as_text(reply) for reply in replies if reply)}

        keys = [key for agent in self.sub_agents for key in set(agent._output_keys())]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise InvalidArgument(
                f"Two agents of ParallelAgent {self.name!r} have output_key={twice[0]!r}. Give each its own."
            )
        for name in names:
            graph.set_entry_point(name)
        graph.add_node(self.name, join, destinations=()).add_edge(names, self.name)


class CycleAgent(_Workflow):
    """Runs `sub_agents` in order, over and over, for at most `max_iterations` rounds.

    It ends sooner after an agent whose code or tool has set `ctx.actions.escalate = True`.
    """

    def __init__(
        self,
        name: str,
        description: str = "",
        sub_agents: Sequence[BaseAgent] = (),
        max_iterations: int | None = None,
    ) -> None:
        check_count("max_iterations", max_iterations, least=0, optional=True)
        self.max_iterations = max_iterations
        super().__init__(name, description, sub_agents)

    def _connect(self, graph: StateGraph, names: list[str]) -> None:
        start, repeat, rounds = f"{self.name}.start", f"{self.name}.repeat", f"{self.name}.rounds"

        async def begin(state: Any) -> dict[str, Any]:
            return {rounds: 0, STATE_KEY_ESCALATE: False}

        async def count(state: Any) -> dict[str, Any]:
            done = state[STATE_KEY_ESCALATE] or state[rounds] + 1 == self.max_iterations
            # The flag is cleared, so that it doesn't also end a cycle around this one.
            return {rounds: 0 if done else state[rounds] + 1, STATE_KEY_ESCALATE: False}

        graph.add_node(start, begin, destinations=()).set_entry_point(start).add_edge(start, names[0])
        graph.add_node(repeat, count, destinations=())
        graph.add_conditional_edges(repeat, lambda state: state[rounds] > 0, {True: names[0], False: END})
        for name, following in itertools.pairwise(names):
            graph.add_conditional_edges(
                name, lambda state: bool(state[STATE_KEY_ESCALATE]), {True: repeat, False: following}
            )
        graph.add_edge(names[-1], repeat)
