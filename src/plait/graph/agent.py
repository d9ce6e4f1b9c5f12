"""A graph as an agent: for a `Runner` to run, or for another graph to nest."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from langgraph.errors import ParentCommand
from langgraph.types import Command

from plait.agents.base import AgentResult, BaseAgent, take_own_input
from plait.errors import GraphError
from plait.graph.builder import CompiledStateGraph
from plait.graph.deploys.upgrade import load_nested
from plait.graph.engine.checkpoints import Checkpoints
from plait.graph.graph_run import GraphRun
from plait.graph.routing import for_parent, may_return_command
from plait.graph.schema import WRITES, as_update
from plait.runtime.context import Scope
from plait.runtime.state import Write, additions
from plait.sessions.codec import Codec
from plait.sessions.keys import STATE_KEY_MESSAGES, STATE_KEY_NODE_STRUCTURED
from plait.tools import BaseToolset
from plait.types import Content, Part


class GraphAgent(BaseAgent):
    """Runs a compiled graph. Its answer is the `last_response` that the graph wrote in that run."""

    # Whether all its agents' replies join the history around it, and not only its answer.
    _shares_every_reply = False

    def __init__(
        self, name: str, description: str = "", graph: CompiledStateGraph | None = None, **unknown: Any
    ) -> None:
        if unknown.pop("sub_agents", None):
            raise GraphError(f"GraphAgent {name!r} takes no sub_agents. Add them with add_agent_node.")
        super().__init__(name, description, **unknown)
        if not isinstance(graph, CompiledStateGraph):
            raise GraphError(f"GraphAgent {name!r} needs graph=, the result of StateGraph.compile().")
        self.graph = graph

    def to_mermaid(self) -> str:
        """The graph as a Mermaid flowchart."""
        return self.graph.to_mermaid()

    async def _invoke(self, scope: Scope) -> AgentResult:
        plan, schema, writer = self.graph._plan, self.graph._plan.schema, scope.run.writer
        codec = Codec(self.graph._allowed | scope.values.codec.allowed, writer.cache.blobs)
        # With the parent's encoded lists, the child's history costs only what the child adds.
        checkpoints = Checkpoints(
            writer, codec, schema.growing, dict(scope.values.lists), scope.path, version=plan.version
        )
        take_own_input(scope)
        given = scope.state.base
        if await load_nested(plan, checkpoints):
            writer.journal.drop_before(checkpoints.path, checkpoints.step)
        else:
            declared = {key: schema.own(key, value) for key, value in given.items() if key in schema.hints}
            checkpoints.begin(schema.empty_values() | declared, {})
        nested = GraphRun(plan, scope.run, checkpoints, scope.actor.agent_id, scope)
        command: Command[Any] | None = None
        try:
            await nested.execute(self.graph._engine)
        except ParentCommand as leaving:
            command = Command(update=leaving.args[0].update, goto=leaving.args[0].goto)
            # That step has no checkpoint, but its other nodes may have finished.
            nested.apply_unfinished_step()
        if nested.is_paused:
            raise scope.attempt.pause()
        result = AgentResult(nested.state, writes=_writes_for_parent(nested, scope), command=command)
        if answer := nested.answer():
            result.text, source = answer
            result.author, result.truncated = source.author, source.truncated
            if source.structured:
                result.structured = result.state[STATE_KEY_NODE_STRUCTURED].get(source.node)
        added = result.state[STATE_KEY_MESSAGES][len(given[STATE_KEY_MESSAGES]) :]
        result.messages = (
            list(added) if self._shares_every_reply else _for_history(added, result.text, scope.actor.speaker)
        )
        return result

    def _functions(self) -> Iterable[Callable[..., Any]]:
        plan = self.graph._plan
        return [
            for_parent(f)
            for spec in plan.nodes.values()
            for f in plan.functions(spec)
            if may_return_command(f)
        ]

    def _loops(self) -> Iterator[tuple[str, Any]]:
        for spec in self.graph._plan.nodes.values():
            yield from spec.node.loops(spec.name)

    def _toolsets(self) -> Iterator[BaseToolset]:
        for spec in self.graph._plan.nodes.values():
            yield from spec.node.toolsets()


def _writes_for_parent(nested: GraphRun, scope: Scope) -> list[Write]:
    """What a nested graph wrote to the keys that its parent declares too, so that each addition counts once."""
    parent, state = scope.state.schema, nested.state
    own = (
        write
        for write in nested.checkpoints.channels.get(WRITES, ())
        if write[0] in parent.hints or parent.open
    )
    writes: list[Write] = []
    for key, several in as_update(own).items():
        if key not in parent.reducers:
            writes.append((key, state[key]))
        elif key in nested.schema.reducers:
            writes += [(key, update) for update in several.updates]
        else:
            writes.append((key, additions(scope.state.base.get(key), state[key])))
    return writes


def _for_history(added: list[Content], text: str | None, speaker: str) -> list[Content]:
    """The graph's answer, and its models' tool calls, which only each of those models is shown again."""
    last = added[-1] if added else None
    author = last.author if last and last.role == "model" and last.get_text() == text else None
    kept = [
        message
        for message in added
        if message.author
        and (message.author == author or message.get_function_calls() or message.get_function_responses())
    ]
    return (
        [*kept, Content(role="model", parts=[Part(text=text)], author=speaker)]
        if text and not author
        else kept
    )
