"""A node that runs an agent. Mappers govern its state, and `isolated_messages` its history."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

from langgraph.types import Command

from plait.agents import history
from plait.agents.base import AgentResult, BaseAgent
from plait.agents.llm import LlmAgent
from plait.agents.loop import ToolLoop
from plait.context.callables import resolve
from plait.errors import GraphError
from plait.events import Event
from plait.graph.mapper import InputMapper, OutputMapper, SubgraphResult
from plait.graph.nodes.base import Node, NodeCall, answered
from plait.graph.schema import StateSchema
from plait.graph.updates import only_changes
from plait.runtime.context import Scope
from plait.runtime.failures import contained
from plait.runtime.state import Write
from plait.sessions.keys import (
    STATE_KEY_LAST_RESPONSE,
    STATE_KEY_MESSAGES,
    STATE_KEY_NODE_RESPONSES,
    STATE_KEY_USER_INPUT,
)
from plait.sessions.snapshot import Snapshot
from plait.tools import BaseToolset


@dataclass
class AgentNode(Node):
    node_type = "agent"

    agent: BaseAgent
    schema: StateSchema
    isolated_messages: bool = False
    input_from_last_response: bool = False
    event_scope: str | None = None
    input_mapper: InputMapper | None = None
    output_mapper: OutputMapper | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.agent, BaseAgent):
            raise GraphError(
                f"its agent is a {type(self.agent).__name__}, not an agent. Wrap a compiled graph in GraphAgent."
            )
        for name in ("input_mapper", "output_mapper"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise GraphError(f"its {name} must be a function, such as one of StateMapper's.")

    async def run(self, call: NodeCall) -> Any:
        actor = call.scope.actor
        scope = self.agent._scope_within(
            call.scope,
            state=await self._child_state(call.scope),
            agent_id=actor.agent_id,
            shares_history=actor.shares_history and not self.isolated_messages,
            branch=".".join(filter(None, (actor.branch, self.event_scope, self.agent.name))),
        )
        async with _calling_back(call, scope):
            result = await self.agent._invoke(scope)
        call.answered_by, call.truncated = result.author, result.truncated
        mapped = await self._mapped(call, result) if self.output_mapper else self._unmapped(call, result)
        command = result.command or (mapped if isinstance(mapped, Command) else None)
        writes: list[Write] = []
        if result.messages and not self.isolated_messages:
            writes.append((STATE_KEY_MESSAGES, result.messages))
        for update in (mapped, result.command):
            writes += ((update.update if isinstance(update, Command) else update) or {}).items()
        merged = self.schema.update(writes)
        return replace(command, update=merged) if command else merged

    async def _child_state(self, parent: Scope) -> dict[str, Any]:
        given = state = parent.state.base
        shown = parent.state.snapshot(state)
        if self.input_mapper:
            given = await resolve(self.input_mapper(shown))
        if not isinstance(given, Mapping):
            raise GraphError(f"The input_mapper returned {type(given).__name__}. It must return a dict.")
        child = dict(given)
        if self.input_from_last_response and state.get(STATE_KEY_LAST_RESPONSE):
            child[STATE_KEY_USER_INPUT] = state[STATE_KEY_LAST_RESPONSE]
        messages = state.get(STATE_KEY_MESSAGES, [])
        if STATE_KEY_MESSAGES not in child or child[STATE_KEY_MESSAGES] is shown.copies.get(
            STATE_KEY_MESSAGES
        ):
            # The mapper left the history out, or passed it on as it was.
            child[STATE_KEY_MESSAGES] = messages
        if child[STATE_KEY_MESSAGES] is messages and self.isolated_messages:
            # The user's images go with the user's text, and not with some other input.
            start = history.turn_start(messages)
            same = start is not None and history.input_text(messages[start]) == child.get(
                STATE_KEY_USER_INPUT
            )
            child[STATE_KEY_MESSAGES] = [messages[start]] if same else []
        return child

    async def _mapped(self, call: NodeCall, result: AgentResult) -> Any:
        assert self.output_mapper is not None
        final = call.scope.state.snapshot(result.state)
        outcome = SubgraphResult(result.text or "", final, result.structured)
        mapped = await resolve(self.output_mapper(call.state, outcome))
        update = mapped.update if isinstance(mapped, Command) else mapped
        if not isinstance(update, Mapping | None):
            raise GraphError(f"The output_mapper returned {type(update).__name__}. It must return a dict.")
        if update and isinstance(call.state, Snapshot):
            update = only_changes(update, call.state, self.schema)
        if update and update.get(STATE_KEY_MESSAGES, ()) is final.copies.get(STATE_KEY_MESSAGES):
            # The child's whole history, of which the parent gets the reply anyway.
            update = {key: value for key, value in update.items() if key != STATE_KEY_MESSAGES}
        return replace(mapped, update=update) if isinstance(mapped, Command) else update

    def _unmapped(self, call: NodeCall, result: AgentResult) -> dict[str, Any]:
        writes = list(result.writes)
        if result.text is None:
            writes.append((STATE_KEY_NODE_RESPONSES, {call.name: ""}))
        else:
            response = result.structured if isinstance(self.agent, LlmAgent) else None
            writes += answered(call.name, result.text, response, result.structured).items()
        return self.schema.update(writes)

    def functions(self) -> Iterable[Callable[..., Any]]:
        return [*filter(None, [self.output_mapper]), *self.agent._functions()]

    def loops(self, name: str) -> Iterable[tuple[str, ToolLoop]]:
        return self.agent._loops()

    def output_keys(self) -> Iterable[str]:
        # A mapper decides what of the child's state is kept.
        return () if self.output_mapper else self.agent._output_keys()

    def toolsets(self) -> Iterable[BaseToolset]:
        return self.agent._toolsets()


@asynccontextmanager
async def _calling_back(call: NodeCall, scope: Scope) -> AsyncIterator[None]:
    """Pass the child's events to the `agent_event` callbacks, in order, and all before the node ends."""
    if not call.callbacks.agent_event:
        yield
        return
    events: asyncio.Queue[Event | None] = asyncio.Queue()

    async def pass_on() -> None:
        while event := await events.get():
            for callback in call.callbacks.agent_event:
                with contained:
                    await resolve(callback(call.callback_ctx, call.state, event))

    task = asyncio.create_task(pass_on())
    try:
        with scope.listening(events.put_nowait):
            yield
    except asyncio.CancelledError:
        task.cancel()
        raise
    finally:
        events.put_nowait(None)
        await task
