"""An agent that a model drives, and that may hand the conversation to another."""

from collections.abc import Iterator, Sequence
from typing import Any

from plait.agents.base import AgentResult, BaseAgent
from plait.agents.learning.settings import Learning
from plait.agents.loop import DEFAULT_TOOL_ITERATIONS, ToolLoop, learn_after_reply
from plait.agents.prompts import Instruction
from plait.agents.toolbox import Tools
from plait.agents.window.settings import Window
from plait.context import InvocationContext
from plait.errors import GraphError, InvalidArgument, LimitExceeded
from plait.events import Event, EventActions
from plait.middleware import Middleware
from plait.models import Model
from plait.runtime.context import Scope
from plait.sessions.keys import STATE_KEY_MESSAGES
from plait.tools import BaseTool, BaseToolset
from plait.tools.agent import toolsets_within
from plait.types import Content, GenerateContentConfig

MAX_TRANSFERS = 10


class LlmAgent(BaseAgent):
    """A model with an instruction and tools. `{key}` in the instruction is filled from the state.

    With `sub_agents`, it gets a `transfer_to_agent` tool, and the agent that it picks answers in its
    place. A sub-agent may transfer back unless `disallow_transfer_to_parent`, and to its parent's other
    sub-agents if `disallow_transfer_to_peers` is false. The other options are those of `StateGraph.add_llm_node`.
    """

    def __init__(
        self,
        name: str,
        description: str = "",
        model: Model | None = None,
        instruction: Instruction = "",
        tools: Tools = None,
        sub_agents: Sequence[BaseAgent] | None = None,
        generate_content_config: GenerateContentConfig | None = None,
        output_schema: Any = None,
        disallow_transfer_to_parent: bool = False,
        *,
        disallow_transfer_to_peers: bool = True,
        tool_parallel: bool = False,
        max_tool_iterations: int = DEFAULT_TOOL_ITERATIONS,
        history_limit: int | None = None,
        memory: bool | Learning = False,
        tool_choice: str = "auto",
        output_key: str | None = None,
        middleware: Sequence[Middleware] | None = None,
        window: Window | None = None,
    ) -> None:
        super().__init__(name, description, sub_agents=sub_agents)
        self.disallow_transfer_to_parent = disallow_transfer_to_parent
        self.disallow_transfer_to_peers = disallow_transfer_to_peers
        try:
            self._loop = ToolLoop(
                model=model,
                instruction=instruction,
                tools=tools,
                tool_parallel=tool_parallel,
                max_tool_iterations=max_tool_iterations,
                config=generate_content_config,
                output_schema=output_schema,
                history_limit=history_limit,
                memory=memory,
                tool_choice=tool_choice,
                output_key=output_key,
                middleware=middleware,
                window=window,
                other_tools=[_Transfer.name] if self.sub_agents else [],
            )
        except InvalidArgument as error:
            raise InvalidArgument(f"Agent {name!r}: {error}") from None

    @property
    def model(self) -> Model:
        """The agent's model. A test may assign another."""
        return self._loop.model

    @model.setter
    def model(self, model: Model) -> None:
        self._loop.model = model

    async def _invoke(self, scope: Scope) -> AgentResult:
        # The agents from this one down to the one that has the conversation.
        chain: list[BaseAgent] = [self]
        visited = [self.name]
        messages: list[Content] = []
        # Each model that has had the conversation, at the place where it last did.
        heard: dict[ToolLoop, Scope] = {}
        while len(visited) <= MAX_TRANSFERS + 1:
            agent = chain[-1]
            state = scope.state.current()
            if messages:
                state = {**state, STATE_KEY_MESSAGES: [*state.get(STATE_KEY_MESSAGES, ()), *messages]}
            own = {"agent_id": scope.actor.agent_id, "branch": scope.actor.branch} if agent is self else {}
            inner = agent._scope_within(scope, state=state, **own)
            if not isinstance(agent, LlmAgent):
                result = await agent._invoke(inner)
                await learn_after_reply(heard.items(), inner, result.text)
                result.messages[:0] = messages
                result.writes[:0] = scope.state.writes()
                return result
            parents = [] if agent.disallow_transfer_to_parent else chain[-2:-1]
            siblings = [] if agent.disallow_transfer_to_peers or agent is self else chain[-2].sub_agents
            peers = [sibling for sibling in siblings if sibling is not agent]
            targets = {target.name: target for target in (*peers, *agent.sub_agents, *parents)}
            reply = await agent._loop.run(inner, _Transfer(targets) if targets else None)
            messages += reply.messages
            heard[agent._loop] = inner
            if reply.answer:
                await learn_after_reply(heard.items(), inner, reply.answer.content.get_text())
            scope.state.extend(inner.state.writes())
            if reply.answer:
                return AgentResult.of(
                    scope,
                    text=reply.answer.content.get_text(),
                    author=agent.name,
                    truncated=reply.answer.truncated,
                    structured=reply.structured,
                    messages=messages,
                )
            assert reply.ended_by is not None
            name = reply.ended_by.args["agent_name"]
            if name not in targets:
                raise GraphError(f"Agent {agent.name!r} transferred to {name!r}, which it no longer has.")
            inner.emit(Event(actions=EventActions(transfer_to_agent=name)), "transferred")
            above = chain[:-1] if targets[name] in (*parents, *peers) else chain
            chain = above if targets[name] in parents else [*above, targets[name]]
            visited.append(name)
        # So that a resume asks for the last decision again, and doesn't only replay the circle.
        scope.attempt.discard_on_retry(reply.last_round)
        raise LimitExceeded(f"The agents transferred more than {MAX_TRANSFERS} times: {' > '.join(visited)}.")

    def _loops(self) -> Iterator[tuple[str, Any]]:
        yield self.name, self._loop
        yield from super()._loops()

    def _output_keys(self) -> Iterator[str]:
        yield from filter(None, [self._loop.output_key])
        yield from super()._output_keys()

    def _toolsets(self) -> Iterator[BaseToolset]:
        yield from (*self._loop.toolsets, *toolsets_within(self._loop.tools))
        yield from super()._toolsets()


class _Transfer(BaseTool):
    name = "transfer_to_agent"
    reads_session = False
    _runs_in_replay = True

    def __init__(self, targets: dict[str, BaseAgent]) -> None:
        listing = "\n".join(f"- {agent.name}: {agent.description}".rstrip(": ") for agent in targets.values())
        self.description = (
            f"Hand the conversation to another agent, if it is better placed to answer:\n{listing}"
        )
        self.parameters = {
            "type": "object",
            "properties": {"agent_name": {"type": "string", "enum": list(targets)}},
            "required": ["agent_name"],
        }

    async def run(self, args: dict[str, Any], ctx: InvocationContext) -> Any:
        return {"transferred_to": args["agent_name"]}
