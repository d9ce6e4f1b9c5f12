"""An agent as a tool: it is given a call's arguments and nothing else, and its answer is the result."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import nullcontext
from typing import Any, Protocol, Unpack, runtime_checkable

from plait.context.invocation import InvocationContext, scope_of
from plait.errors import GraphError, InvalidArgument, LimitExceeded
from plait.events import USER
from plait.jsonable import as_text
from plait.runtime.context import Actor, AgentCall, Attempt, Paused, Scope
from plait.runtime.interrupts import Terms
from plait.runtime.state import LocalState, Write
from plait.schemas import Schema
from plait.sessions.keys import STATE_KEY_MESSAGES, STATE_KEY_USER_INPUT
from plait.tools.base import Approval, BaseTool, BaseToolset, checked_name, set_approval_terms
from plait.types import Content, Part

MAX_DEPTH = 10
# Begins the path segment of an agent that a model's call has reached directly. The tool's name follows the ":".
SEGMENT = "@tool"

_REQUEST = {
    "type": "object",
    "properties": {
        "request": {
            "type": "string",
            "description": "The task, with all that the agent needs to know for it.",
        }
    },
    "required": ["request"],
    "additionalProperties": False,
}


@runtime_checkable
class Agent(Protocol):
    """What the tool needs of a `BaseAgent`. Agents are built on tools, so this layer can't import that."""

    name: str
    description: str

    async def _invoke(self, scope: Scope) -> Any: ...

    def _toolsets(self) -> Iterable[BaseToolset]: ...


class AgentTool(BaseTool):
    """An agent that a model may call. The arguments are those of `BaseAgent.as_tool`."""

    reads_session = False
    _runs_in_replay = True

    def __init__(
        self,
        agent: Agent,
        *,
        name: str | None = None,
        description: str | None = None,
        input_schema: Any = None,
        require_approval: Approval = False,
        **terms: Unpack[Terms],
    ) -> None:
        if not isinstance(agent, Agent):
            raise InvalidArgument(
                f"AgentTool takes an agent, not {type(agent).__name__}. Wrap a compiled graph in GraphAgent."
            )
        self.agent, self.require_approval = agent, require_approval
        set_approval_terms(self, terms)
        self.name = checked_name(name or agent.name, "agent.as_tool(name=...)")
        self.description = description or agent.description or f"Ask the agent {agent.name}."
        self._has_schema = input_schema is not None
        self._schema = Schema(_REQUEST if input_schema is None else input_schema).checked()
        self.parameters = self._schema.json
        self._is_listing = False
        if self.parameters.get("type") != "object":
            raise InvalidArgument(f"The input_schema of tool {self.name!r} must describe an object.")

    async def run(self, args: dict[str, Any], ctx: InvocationContext) -> Any:
        caller = scope_of(ctx)
        scope = self._scope_within(caller, args)
        outer = caller.actor.call
        # Recursive calls take turns. In parallel, a recursion would grow exponentially before it got too deep.
        is_recursive = outer and any(
            self.agent.name in (it.agent, it.caller.author) for it in outer.outwards()
        )
        async with outer.turn if outer and is_recursive else nullcontext():
            _check_depth(scope)
            result = await self._invoke(scope, caller)
        if result.command:
            raise GraphError(
                f"Graph {self.agent.name!r} sent a Command to its parent, but it runs as a tool."
            )
        if result.structured is not None:
            return result.structured
        return {"result": result.text or "", **({"truncated": True} if result.truncated else {})}

    async def _invoke(self, scope: Scope, caller: Scope) -> Any:
        """The agent has an attempt of its own, since it may fail while the calling node goes on."""
        attempt = scope.attempt
        try:
            result = await self.agent._invoke(scope)
        except Paused:
            raise caller.attempt.pause() from None
        except BaseException:
            attempt.keep_unfinished_text()
            attempt.fail()
            scope.run.withdraw_interrupts(scope.path)
            raise
        if attempt.is_paused:
            raise caller.attempt.pause()
        return result

    def _scope_within(self, caller: Scope, args: dict[str, Any]) -> Scope:
        outer, name = caller.actor, self.agent.name
        number = caller.count(f"agent {name}")
        is_direct = caller.tool_call and caller.tool_call.name == self.name
        segment = f"{SEGMENT}{number}:{self.name}" if is_direct else f"@{number}:{name}"
        call = AgentCall(name, outer)
        actor = Actor(
            author=name,
            agent_id=call.own_id(outer.memory_prefix + name),
            branch=f"{outer.branch}.{name}" if outer.branch else name,
            memory_prefix=outer.memory_prefix,
            shares_history=False,
            call=call,
        )
        attempt = Attempt(caller.attempt.node_id, caller.attempt.node_type, caller.attempt.is_failing)
        state = LocalState(_OwnState(), self._state(args))
        return Scope(caller.run, attempt, caller.values, f"{caller.path}/{segment}", actor, state, caller)

    def _state(self, args: dict[str, Any]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if self._has_schema:
            valid = self._schema.validate(args)
            given = valid if isinstance(valid, dict) else vars(valid)
            # Only what the schema declares, or a model could set any key of a graph's state.
            declared = self.parameters.get("properties", ()) if isinstance(valid, dict) else given
            fields = {key: value for key, value in given.items() if key in declared}
        text = as_text(self._schema.normalize(args)) if self._has_schema else args["request"]
        message = Content(role="user", parts=[Part(text=text)], author=USER)
        return fields | {STATE_KEY_USER_INPUT: text, STATE_KEY_MESSAGES: [message]}

    def _toolsets(self) -> list[BaseToolset]:
        if self._is_listing:
            # The agent leads back to this tool.
            return []
        self._is_listing = True
        try:
            return list(self.agent._toolsets())
        finally:
            self._is_listing = False


def toolsets_within(tools: Mapping[str, BaseTool]) -> list[BaseToolset]:
    """The toolsets of the agents among these tools."""
    return [each for tool in tools.values() if isinstance(tool, AgentTool) for each in tool._toolsets()]


def _check_depth(scope: Scope) -> None:
    run, call = scope.run, scope.actor.call
    assert call is not None
    if halt := run.halted_within():
        raise run.halt(scope.path, halt)
    if len(calls := list(call.outwards())) > MAX_DEPTH:
        chain = " > ".join([calls[-1].caller.author, *(each.agent for each in reversed(calls))])
        error = LimitExceeded(f"Agents called each other as tools more than {MAX_DEPTH} deep: {chain}.")
        raise run.halt(scope.path, error)


class _OwnState:
    """A called agent's state takes any key, and knows nothing of the reducers of the caller's graph."""

    open = True
    growing: Collection[str] = ()

    def __init__(self) -> None:
        self.hints: dict[str, Any] = {}
        self.reducers: dict[str, Callable[[Any, Any], Any]] = {}

    def after(self, state: Mapping[str, Any], writes: Iterable[Write]) -> dict[str, Any]:
        return {**state, **dict(writes)}
