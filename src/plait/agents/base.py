"""What every agent is, and how an agent of the user's own is run."""

import inspect
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, Unpack

from plait.agents import history
from plait.context.invocation import InvocationContext, context_for, scope_of
from plait.context.once import add_messages
from plait.errors import GraphError, InvalidArgument, LimitExceeded, PlaitError, suggest
from plait.events import USER, Event
from plait.runtime.context import Reported, Scope
from plait.runtime.interrupts import Terms
from plait.runtime.unfinished import unfinished_messages
from plait.sessions.keys import STATE_KEY_LAST_RESPONSE, STATE_KEY_MESSAGES, STATE_KEY_USER_INPUT
from plait.tools import BaseToolset
from plait.tools.agent import AgentTool
from plait.tools.base import Approval
from plait.types import Content, Part, as_content

# How many agents may run within each other, by whatever means. An `LlmAgent` counts as two.
MAX_NESTING = 200


@dataclass(slots=True)
class AgentResult:
    """What one run of an agent came to. `text` is `None` if it wrote no answer."""

    state: dict[str, Any]
    text: str | None = None
    author: str | None = None
    truncated: bool = False
    structured: Any = None
    # What joins the history.
    messages: list[Content] = field(default_factory=list)
    # What the agent wrote, as writes to the state of the graph around it.
    writes: list[tuple[str, Any]] = field(default_factory=list)
    # A nested graph's `Command` for its parent.
    command: Any = None

    @classmethod
    def of(cls, scope: Scope, **facts: Any) -> "AgentResult":
        """The result of an agent that wrote state through its scope."""
        return cls(dict(scope.state.current()), writes=list(scope.state.writes()), **facts)


def check_name(name: object, what: str) -> str:
    if not isinstance(name, str) or not name or not name.isprintable() or set(name) & set(":|/"):
        raise GraphError(f"{name!r} can't be the name of {what}: use printable text without ':', '|' or '/'.")
    if name == USER or name.startswith("__"):
        raise GraphError(
            f"{name!r} can't be the name of {what}: 'user' and names that start with '__' are reserved."
        )
    return name


class BaseAgent:
    """An agent. For one of your own, subclass this and write `_run_async_impl`.

    Attributes that a subclass annotates can be given as keyword arguments.
    """

    def __init__(
        self,
        name: str,
        description: str = "",
        *,
        sub_agents: Sequence["BaseAgent"] | None = None,
        **fields: Any,
    ) -> None:
        self.name = check_name(name, "an agent")
        self.description = description
        self.sub_agents = list(sub_agents or ())
        names = [name]
        for agent in self.sub_agents:
            if not isinstance(agent, BaseAgent):
                raise InvalidArgument(f"A sub-agent of {name!r} is a {type(agent).__name__}, not an agent.")
            if agent.name in names:
                raise InvalidArgument(
                    f"Agent {name!r} and its sub-agents have the name {agent.name!r} twice."
                )
            names.append(agent.name)
        declared = [key for kind in type(self).__mro__ for key in inspect.get_annotations(kind)]
        for key, value in fields.items():
            if key not in declared:
                raise InvalidArgument(
                    f"{type(self).__name__} has no option {key!r}. {suggest(key, declared)}"
                )
            setattr(self, key, value)

    def as_tool(
        self,
        name: str | None = None,
        description: str | None = None,
        input_schema: Any = None,
        require_approval: Approval = False,
        **terms: Unpack[Terms],
    ) -> AgentTool:
        """This agent as a tool. It sees the call's arguments, and none of the caller's history, state or memory.

        The one argument is `request`, unless `input_schema`, a pydantic model or a JSON Schema, names others.
        """
        return AgentTool(
            self,
            name=name,
            description=description,
            input_schema=input_schema,
            require_approval=require_approval,
            **terms,
        )

    def _run_async_impl(self, ctx: InvocationContext) -> AsyncGenerator[Event, None]:
        """Do the agent's work, and yield its events. The text of the last whole one is its answer."""
        raise InvalidArgument(f"Agent {self.name!r} does nothing: its class must define _run_async_impl.")

    async def run_async(self, ctx: InvocationContext) -> AsyncGenerator[Event, None]:
        """Run this agent from within another, whose context is `ctx`, and yield its answer.

        Its other events go straight to the run's stream. Agents run after it see its answer.
        """
        caller = scope_of(ctx)
        scope = self._scope_within(caller)
        try:
            result = await self._invoke(scope)
        except Exception:
            # The caller may catch this and go on.
            add_messages(caller, unfinished_messages(scope.run, scope.values, scope.path))
            raise
        if result.command:
            raise GraphError(
                f"Graph {self.name!r} sent a Command to its parent, but an agent runs it, not a graph."
            )
        caller.state.extend(result.writes)
        add_messages(caller, result.messages)
        if result.text is not None:
            content = as_content(result.text, "model")
            yield Reported(author=result.author or self.name, content=content, interrupted=result.truncated)

    def _scope_within(self, caller: Scope, **changes: Any) -> Scope:
        segment = f"@{caller.count(f'agent {self.name}')}:{self.name}"
        if caller.path.count("/@") >= MAX_NESTING:
            error = LimitExceeded(
                f"Agent {self.name!r} would run within {MAX_NESTING} others. End the recursion."
            )
            raise caller.run.halt(caller.path, error)
        outer = caller.actor
        branch = f"{outer.branch}.{self.name}" if outer.branch else self.name
        agent_id = outer.memory_prefix + self.name
        own: dict[str, Any] = {
            "author": self.name,
            "agent_id": outer.call.own_id(agent_id) if outer.call else agent_id,
            "branch": branch,
        }
        caller.attempt.keep_steps()
        return caller.child(segment, **own | changes)

    async def _invoke(self, scope: Scope) -> AgentResult:
        take_own_input(scope)
        known = len(scope.state.base[STATE_KEY_MESSAGES])
        last: Event | None = None
        work = self._run_async_impl if type(self).run_async is BaseAgent.run_async else self.run_async
        events = work(await context_for(scope))
        if not inspect.isasyncgen(events):
            getattr(events, "close", lambda: None)()
            raise GraphError(
                f"Agent {self.name!r} must be an async generator: an `async def` that yields events."
            )
        with scope.active():
            async with aclosing(events):
                async for yielded in events:
                    event = self._checked(yielded)
                    scope.publish(event)
                    if event.get_text() and not event.partial:
                        last = event
        if text := scope.streamed_text():
            scope.publish(last := Event(content=as_content(text, "model")))
        written = [value for key, value in scope.state.writes() if key == STATE_KEY_LAST_RESPONSE]
        result = AgentResult.of(scope, messages=list(scope.state.base[STATE_KEY_MESSAGES][known:]))
        if last:
            result.text, result.author, result.truncated = (
                last.get_text(),
                last.author or self.name,
                last.interrupted,
            )
        elif written:
            result.text = str(written[-1])
        if result.text and not isinstance(last, Reported):
            result.messages.append(
                Content(role="model", parts=[Part(text=result.text)], author=scope.actor.speaker)
            )
        return result

    def _checked(self, event: object) -> Event:
        if not isinstance(event, Event):
            raise GraphError(f"Agent {self.name!r} yielded a {type(event).__name__}. It must yield events.")
        if event.error_code or event.error_message:
            raise PlaitError(
                f"Agent {self.name!r} reported an error: {event.error_message or event.error_code}"
            )
        return event

    def _functions(self) -> Iterable[Callable[..., Any]]:
        """The functions that may return a `Command` for the graph around this agent."""
        return [function for agent in self.sub_agents for function in agent._functions()]

    def _loops(self) -> Iterator[tuple[str, Any]]:
        """The `ToolLoop` of each model within this agent, with the author of its replies."""
        for agent in self.sub_agents:
            yield from agent._loops()

    def _output_keys(self) -> Iterator[str]:
        """The keys that this agent's models write to in the state of the graph around it."""
        for agent in self.sub_agents:
            yield from agent._output_keys()

    def _toolsets(self) -> Iterator[BaseToolset]:
        for agent in self.sub_agents:
            yield from agent._toolsets()


def take_own_input(scope: Scope) -> None:
    """Put a child's own input in place of this turn's, in the history that the child sees."""
    text, messages = (
        scope.state.base.get(STATE_KEY_USER_INPUT),
        scope.state.base.get(STATE_KEY_MESSAGES) or [],
    )
    scope.state.rebase(
        {STATE_KEY_MESSAGES: history.with_input(messages, text) if isinstance(text, str) else messages}
    )
