"""Turns what a node returned into a `NodeResult`: checked writes, and where to go."""

from collections.abc import Mapping
from typing import Any

from langgraph.types import Command, Send

from plait.errors import GraphError
from plait.graph.graph_run import GraphRun
from plait.graph.node_result import Answer, NodeResult
from plait.graph.nodes.base import NodeCall
from plait.graph.routing import targets
from plait.graph.updates import only_changes
from plait.runtime.state import Write
from plait.runtime.unfinished import unfinished_messages
from plait.sessions.keys import (
    STATE_KEY_LAST_RESPONSE,
    STATE_KEY_MESSAGES,
    STATE_KEY_NODE_RESPONSES,
    STATE_KEY_NODE_STRUCTURED,
    STATE_KEY_USER_INPUT,
)
from plait.sessions.snapshot import Snapshot


def checked_result(
    graph: GraphRun, call: NodeCall, place: int | None, result: Any, failed_at: str | None
) -> NodeResult:
    """`failed_at` is the node's path if the result is its error handler's."""
    schema, name, attempt = graph.schema, call.name, call.scope.attempt
    command = result if isinstance(result, Command) else None
    update = _update((command.update or {}) if command else result)
    if place is None or _is_the_state(call.state, graph):
        update = only_changes(update, call.state, schema)
    earlier = call.scope.state.writes()
    if failed_at and (left := unfinished_messages(graph.run, graph.checkpoints.values, failed_at)):
        earlier = [(STATE_KEY_MESSAGES, left), *earlier]
    if earlier:
        update = schema.update([*earlier, *update.items()])
    for_parent = command is not None and command.graph is not None
    done = NodeResult(name, place, schema.writes(update, checked=not for_parent))
    if command and for_parent:
        if graph.parent is None:
            raise GraphError("It returned a Command for the parent graph, but its graph is not nested.")
        done.stage = "parent"
        done.goto = [command.goto] if isinstance(command.goto, str | Send) else list(command.goto)
        return done
    schema.try_out(graph.checkpoints.channels, done.writes, call.scope.values.codec)
    if command:
        done.goto = targets(name, command.goto, graph.plan.nodes)
        done.stage = "diverted" if failed_at else "router"
    if STATE_KEY_LAST_RESPONSE in update:
        structured = STATE_KEY_NODE_STRUCTURED in update
        done.answer = tuple(Answer(name, call.answered_by or name, call.truncated, structured))
    if failed_at or (attempt.node_type != "function" and STATE_KEY_NODE_RESPONSES in update):
        done.writes[:0] = _outdated(name, graph.checkpoints.channels, update)
    done.restates = isinstance(update.get(STATE_KEY_USER_INPUT), str) and graph.input_is_unseen()
    return done


def _update(update: object) -> Mapping[str, Any]:
    if isinstance(update, list | tuple) and update and isinstance(update[0], Send):
        raise GraphError("It returned Sends. Return Command(goto=[...]), or send from a conditional edge.")
    if not isinstance(update, Mapping):
        raise GraphError(f"It returned {type(update).__name__}. A node returns a dict, a Command or None.")
    return update


def _is_the_state(item: object, graph: GraphRun) -> bool:
    """Whether a `Send` brought the graph's state, perhaps with more, and not an item of its own."""
    messages = item.original.get(STATE_KEY_MESSAGES) if isinstance(item, Snapshot) else None
    return bool(messages) and messages == graph.checkpoints.channels.get(STATE_KEY_MESSAGES)


def _outdated(name: str, state: Mapping[str, Any], update: Mapping[str, Any]) -> list[Write]:
    """Writes that blank what the node gave on an earlier visit, so that it can't pass for this one's."""
    return [
        (key, {name: None})
        for key in (STATE_KEY_NODE_RESPONSES, STATE_KEY_NODE_STRUCTURED)
        if state.get(key, {}).get(name) is not None
        and not (isinstance(new := update.get(key), dict) and name in new)
    ]
