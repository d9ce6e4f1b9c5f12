"""Runs one node alone, in memory, through the same runtime as a whole graph."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from langgraph.types import Command

from plait.errors import InvalidArgument, RunFailed, suggest
from plait.events import USER, Event, ExecutionPhase, Interrupt, NodeExecutionMetadata, Outcome, Wait
from plait.graph import START, CompiledStateGraph, GraphAgent, NodeCallbacks, StateGraph
from plait.graph.callbacks import combined
from plait.graph.nodes.function import FunctionNode
from plait.graph.plan import Plan
from plait.runners import Runner
from plait.runners.runner import app_of
from plait.runtime.run import Run
from plait.runtime.step_log import StepLog
from plait.sessions import InMemorySessionService
from plait.sessions.keys import STATE_KEY_MESSAGES, STATE_KEY_USER_INPUT
from plait.testing.answering import run_turn
from plait.types import Content, Part

_NAME = "test"


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeRun:
    """`update` is what the node wrote, `state` the state after it, and `goto` where its `Command` leads.

    A node that is `paused` has `interrupts` for which no answer was left. One that is `waiting` has `waits`.
    """

    status: Outcome
    update: dict[str, Any]
    goto: Any
    state: dict[str, Any]
    interrupts: list[Interrupt]
    waits: list[Wait]
    events: list[Event] = field(repr=False)


async def run_node(
    node: Callable[..., Any] | str,
    state: Mapping[str, Any] | None = None,
    *,
    graph: StateGraph[Any] | CompiledStateGraph | GraphAgent | None = None,
    deps: Any = None,
    answers: Iterable[dict[str, Any]] = (),
    user_id: str = "user",
    **options: Any,
) -> NodeRun:
    """Run a node's function, or the node of `graph` that has this name, on `state`.

    `deps` is the value of `ctx.deps`, and `answers` answer its interrupts in order. `options` are a `Runner`'s.
    No edge is followed, and nothing is retried or handled: what the node raises is raised here.
    """
    if isinstance(answers, Mapping | str):
        raise InvalidArgument("answers is a list, with one answer for each interrupt.")
    plan, name = _plan_of(node, graph)
    start = _starting_state(state or {}, plan)
    commands: list[Command[Any]] = []

    def stay_here(_ctx: object, _state: object, result: Any, _error: object) -> Command[Any] | None:
        if not isinstance(result, Command):
            return None
        commands.append(result)
        return Command(update=result.update)

    class StartingLog(StepLog):
        def __init__(self, run: Run) -> None:
            super().__init__(run.writer)

        def starting_state(self, upgrade: object) -> dict[str, Any]:
            return start

    spec = plan.nodes[name]
    callbacks = combined(plan.callbacks, spec.callbacks)
    callbacks = replace(callbacks, after_node=[*callbacks.after_node, stay_here])
    spec = replace(spec, callbacks=callbacks, retry=(), error_handler=None, destinations=(), defer=False)
    alone = Plan(plan.schema, NodeCallbacks(), {name: spec}, [((START,), name)])
    agent = GraphAgent(_NAME, graph=CompiledStateGraph(StateGraph(), alone, None))
    sessions, left = InMemorySessionService(), deque(answers)
    async with Runner(_NAME, agent, sessions, deps=lambda _: _Given(deps), **options) as runner:
        app_of(runner).settings.step_log = StartingLog
        message = start.get(STATE_KEY_USER_INPUT) or name
        try:
            result = await run_turn(runner, message, left, user_id=user_id, session_id=_NAME)
        except RunFailed as failure:
            error: BaseException | None = failure.cause or failure
        else:
            error = None
    if error:
        raise error
    if left:
        raise InvalidArgument(f"Node {name!r} ended without asking for the answer {left[0]!r:.200}.")
    session = await sessions.get_session(app_name=_NAME, user_id=user_id, session_id=_NAME)
    assert session is not None
    return NodeRun(
        status=result.status,
        update=next((it.actions.state_delta for it in reversed(session.events) if _ends_node(it)), {}),
        goto=commands[-1].goto or None if commands else None,
        state=result.state,
        interrupts=result.interrupts,
        waits=result.waits,
        events=session.events,
    )


@dataclass(frozen=True, slots=True)
class _Given:
    """Hands a value to a run as it is, even one that is itself awaitable or a context manager."""

    value: Any

    async def __aenter__(self) -> Any:
        return self.value

    async def __aexit__(self, *_: object) -> None:
        pass


def _plan_of(node: Callable[..., Any] | str, graph: object) -> tuple[Plan, str]:
    if isinstance(node, str) == (graph is None):
        raise InvalidArgument("Give run_node a node's function, or a node's name and graph=.")
    if isinstance(node, str):
        source = graph.graph if isinstance(graph, GraphAgent) else graph
        if not isinstance(source, StateGraph | CompiledStateGraph):
            raise InvalidArgument(f"graph must be a graph or a GraphAgent, not {type(graph).__name__}.")
        if node not in source._plan.nodes:
            raise InvalidArgument(f"The graph has no node {node!r}. {suggest(node, source._plan.nodes)}")
        return source._plan, node
    annotation = FunctionNode(node).action.state_annotation()
    if is_typed := hasattr(annotation, "__required_keys__"):
        builder: StateGraph[Any] = StateGraph(annotation)
    else:
        builder = StateGraph()
    builder._plan.schema.open = not is_typed
    return builder.add_node("node", node)._plan, "node"


def _starting_state(given: Mapping[str, Any], plan: Plan) -> dict[str, Any]:
    for key in () if plan.schema.open else given:
        if key not in plan.schema.hints:
            raise InvalidArgument(f"The node's state has no key {key!r}. {suggest(key, plan.schema.hints)}")
    state = dict(given)
    if text := state.get(STATE_KEY_USER_INPUT):
        state.setdefault(STATE_KEY_MESSAGES, [Content(role="user", author=USER, parts=[Part(text=text)])])
    return state


def _ends_node(event: Event) -> bool:
    about = NodeExecutionMetadata.from_event(event)
    return about is not None and about.phase is ExecutionPhase.COMPLETE and about.path.count("/") == 2
