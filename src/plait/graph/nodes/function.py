"""A node that is a user's function, which is given what its signature asks for."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from plait.context import InvocationContext
from plait.context.callables import annotations_of, is_async, names_class, resolve
from plait.context.invocation import context_for
from plait.context.memory import memory_of
from plait.errors import GraphError, suggest
from plait.graph.callbacks import NodeCallbackContext, NodeCallbacks
from plait.graph.nodes.base import Node, NodeCall
from plait.graph.writer import AsyncEventWriter, EventWriter

_BY_CLASS = {
    "writer": EventWriter,
    "async_writer": AsyncEventWriter,
    "ctx": InvocationContext,
    "callback_ctx": NodeCallbackContext,
    "callbacks": NodeCallbacks,
}
_NAMES = ("state", *_BY_CLASS, "memory")


class Injected:
    """A function with its arguments chosen by name or annotation. `leading` go to its first other parameters."""

    def __init__(self, function: Callable[..., Any], leading: tuple[str, ...] = ("state",)) -> None:
        self.function = function
        self.hints = annotations_of(function)
        self._parameters: list[tuple[inspect.Parameter, str]] = []
        parameters = inspect.signature(function).parameters
        unplaced = [what for what in leading if what not in parameters]
        for name, parameter in parameters.items():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            required = parameter.default is parameter.empty
            what = next(
                (key for key, kind in _BY_CLASS.items() if names_class(self.hints.get(name), kind)), None
            )
            if what is None and name in (*_NAMES, *leading):
                what = name
            if what is None and unplaced and (required or not self._parameters):
                what = unplaced.pop(0)
            if what:
                self._parameters.append((parameter, what))
            elif required:
                raise GraphError(
                    f"Plait has nothing to pass as its parameter {name!r}. {suggest(name, _NAMES)}"
                )

    def wants(self, what: str) -> bool:
        return any(given == what for _, given in self._parameters)

    def state_annotation(self) -> Any:
        return next((self.hints.get(p.name) for p, what in self._parameters if what == "state"), None)

    async def __call__(self, call: NodeCall, **extra: Any) -> Any:
        scope, positional, keywords = call.scope, [], {}
        for parameter, what in self._parameters:
            match what:
                case "writer":
                    value: Any = EventWriter(scope)
                case "async_writer":
                    value = AsyncEventWriter(scope)
                case "ctx":
                    value = await context_for(scope)
                case "memory":
                    optional = parameter.default is not parameter.empty
                    value = (
                        parameter.default
                        if optional and scope.run.settings.memory is None
                        else memory_of(scope)
                    )
                case _:
                    value = extra[what] if what in extra else getattr(call, what)
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(value)
            else:
                keywords[parameter.name] = value
        return await resolve(self.function(*positional, **keywords))


class FunctionNode(Node):
    node_type = "function"

    def __init__(self, action: Callable[..., Any]) -> None:
        if not callable(action):
            raise GraphError(
                f"its action must be an async function, not {type(action).__name__}. For an agent, use add_agent_node."
            )
        if not is_async(action):
            raise GraphError(
                "its action must be defined with `async def`: a sync one would block every other run."
            )
        self.action = Injected(action)
        self.wants_callback_ctx = self.action.wants("callback_ctx")

    async def run(self, call: NodeCall) -> Any:
        return await self.action(call)

    def functions(self) -> Iterable[Callable[..., Any]]:
        return (self.action.function,)
