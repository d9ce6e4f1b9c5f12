"""An existing LangGraph graph as an agent: what it is told, what it keeps between turns, and its answer."""

from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage, convert_to_messages
from langgraph.graph.state import CompiledStateGraph

from plait.agents import history
from plait.agents.base import AgentResult, BaseAgent
from plait.agents.tool_call import NO_RESULT
from plait.errors import GraphError
from plait.graph.engine.checkpoints import Checkpoints
from plait.graph.engine.foreign import MESSAGES, ForeignGraph
from plait.graph.langgraph_run import LangGraphRun
from plait.jsonable import as_text
from plait.models.langchain_messages import to_langchain
from plait.runtime.context import Scope
from plait.runtime.run import is_within
from plait.sessions.allowlist import DefinedClasses
from plait.sessions.blobs import Blobs, Tree
from plait.sessions.codec import Codec
from plait.sessions.head import state_only
from plait.sessions.journal import Journal
from plait.sessions.keys import STATE_KEY_MESSAGES, STATE_KEY_USER_INPUT
from plait.sessions.records import Record
from plait.tools.results import to_response
from plait.types import Content, Part

# The key in which LangChain's `create_agent` puts an answer that follows its `response_format`.
_STRUCTURED = "structured_response"


class LangGraphAgent(BaseAgent):
    """Runs a graph that was compiled with LangGraph and has a `messages` key. Its last message is the answer.

    The session keeps the graph's state between turns. Each node is one durable step, and LangGraph's
    `interrupt` pauses the run. Middleware and budgets don't reach the calls that its nodes make.
    """

    def __init__(
        self, name: str, description: str = "", graph: CompiledStateGraph[Any, Any, Any, Any] | None = None
    ) -> None:
        super().__init__(name, description)
        if not isinstance(graph, CompiledStateGraph):
            raise GraphError(
                f"LangGraphAgent {name!r} needs graph=, the result of compile() on LangGraph's StateGraph, not "
                f"{graph!r:.60}. A graph of Plait's own goes in GraphAgent."
            )
        if MESSAGES not in graph.builder.schemas[graph.builder.input_schema]:
            raise GraphError(f"The graph of LangGraphAgent {name!r} must take a 'messages' key as its input.")
        self.graph = graph
        self._engine = ForeignGraph(graph)
        self._allowed = DefinedClasses(self._engine.annotations)
        if self._engine.takes_context:
            from plait.tools.langchain import hide_context_warning

            hide_context_warning()

    async def _invoke(self, scope: Scope) -> AgentResult:
        writer = scope.run.writer
        checkpoints = Checkpoints(writer, Codec(self._allowed, writer.cache.blobs), path=scope.path)
        kept = _KeptState(scope, checkpoints)
        if await checkpoints.load():
            writer.journal.drop_before(checkpoints.path, checkpoints.step)
        else:
            trees = {key: tree for key, tree in kept.load().items() if key != _STRUCTURED}
            state = await checkpoints.decode(trees)
            sent = [*_missing_results(state.get(MESSAGES)), *_input(scope, is_first=not trees)]
            checkpoints.begin(state, trees, {MESSAGES: self._engine.with_ids(sent)})
        await LangGraphRun(self._engine, scope, checkpoints, kept.save).execute()
        kept.save(finished=True)
        return self._result(scope, checkpoints.state)

    def _check_resumable(self, record: Record, journal: Journal, path: str, blobs: Blobs) -> None:
        """Raise if a node that the run at `path` waits on is gone, or the class of a stored object has changed."""
        codec = Codec(self._allowed, blobs)
        self._engine.check_resumable(record, codec)
        for at, _, tree in journal:
            if is_within(at, path):
                codec.decode(tree)

    def _result(self, scope: Scope, state: dict[str, Any]) -> AgentResult:
        result = AgentResult.of(scope, author=self.name)
        messages = state.get(MESSAGES) or []
        last = convert_to_messages(messages[-1:] if isinstance(messages, list) else [messages])
        if state.get(_STRUCTURED) is not None:
            result.structured = to_response(state[_STRUCTURED])[0]
            result.text = as_text(result.structured)
        elif last and isinstance(last[0], AIMessage | ToolMessage):
            result.text = str(last[0].text)
        if result.text:
            result.messages = [
                Content(role="model", parts=[Part(text=result.text)], author=scope.actor.speaker)
            ]
        return result


class _KeptState:
    """The graph's state between its runs. It is saved at each step, so a failed turn doesn't forget its effects.

    An agent that doesn't share the session's history, or that a `Send` runs, begins empty and keeps nothing.
    """

    def __init__(self, scope: Scope, checkpoints: Checkpoints) -> None:
        self._run, self._checkpoints, self._speaker = scope.run, checkpoints, scope.actor.speaker
        self._is_kept = scope.actor.shares_history and "|" not in scope.path
        # In the journal: the state that runs of this turn begin with, so that none sees a parallel one half done.
        self._key = f"state of {self._speaker}"

    def load(self) -> dict[str, Tree]:
        if not self._is_kept:
            return {}
        journal = self._run.journal
        if self._key not in journal.at(""):
            journal.put("", self._key, self._run.head.agent_states.get(self._speaker, {}))
        trees: dict[str, Tree] = journal.at("")[self._key]
        return trees

    def save(self, *, finished: bool = False) -> None:
        if self._is_kept and self._checkpoints.record:
            trees = self._run.head.agent_states[self._speaker] = state_only(
                self._checkpoints.record["values"]
            )
            if finished:
                self._run.journal.put("", self._key, trees)


def _input(scope: Scope, *, is_first: bool) -> list[BaseMessage]:
    """What a model would be shown in the agent's place, without what the graph's own state has already."""
    state = scope.state.current()
    messages, given = state.get(STATE_KEY_MESSAGES) or [], state.get(STATE_KEY_USER_INPUT)
    if not is_first:
        messages = messages[history.turn_start(messages) or 0 :]
    text = given if isinstance(given, str | None) else as_text(given)
    shown = history.view(messages, scope.actor.speaker, text, None)
    if not is_first:
        shown = shown[max((at + 1 for at, it in enumerate(shown) if it.role == "model"), default=0) :]
    return to_langchain(shown)


def _missing_results(messages: Any) -> list[BaseMessage]:
    """Results for the tool calls that a failed or abandoned turn left open, which providers would refuse."""
    answered: set[str | None] = set()
    for message in reversed(messages if isinstance(messages, list) else []):
        if not isinstance(message, ToolMessage):
            calls = message.tool_calls if isinstance(message, AIMessage) else []
            return [
                ToolMessage(NO_RESULT, tool_call_id=call["id"], name=call["name"], status="error")
                for call in calls
                if call["id"] not in answered
            ]
        answered.add(message.tool_call_id)
    return []
