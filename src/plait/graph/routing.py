"""Where a run goes after a node."""

import dis
import inspect
import itertools
import typing
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

from langgraph.constants import END, START
from langgraph.types import Command, Send

from plait.context.callables import annotations_of, resolve, underlying
from plait.errors import GraphError, suggest

Target = str | Send
# The instructions that leave a constant, or a dict that is being built, on the stack.
_PLAIN_RESULTS = frozenset({"LOAD_CONST", "BUILD_MAP", "BUILD_CONST_KEY_MAP", "DICT_UPDATE", "MAP_ADD"})

PathMap = Mapping[Any, str] | Sequence[str] | None


class UnknownRoute(GraphError):
    """A router or a `Command` named a place that the graph doesn't have."""


class Router:
    """A conditional edge. `routes` is `None` unless a `path_map` or a `Literal` return type declares them."""

    def __init__(self, source: str, path: Callable[[Any], Any], path_map: PathMap) -> None:
        if not callable(path):
            raise GraphError(f"The path from {source!r} must be a function from the state to a route.")
        self.source, self.path = source, path
        if path_map is None:
            path_map = _literals(annotations_of(path).get("return")) or None
        self.routes: dict[Hashable, str] | None = None
        if isinstance(path_map, Mapping):
            self.routes = dict(path_map)
        elif path_map is not None:
            self.routes = {name: name for name in ([path_map] if isinstance(path_map, str) else path_map)}

    async def choose(self, state: Any, nodes: Collection[str]) -> list[Target]:
        chosen = await resolve(self.path(state))
        routes = chosen if isinstance(chosen, list | tuple) else [chosen]
        return targets(self.source, [self._lookup(route) for route in routes], nodes)

    def _lookup(self, route: Any) -> Any:
        if self.routes is None or isinstance(route, Send):
            return route
        if isinstance(route, Hashable) and route in self.routes:
            return self.routes[route]
        if route == END:
            return END
        raise UnknownRoute(
            f"{_subject(self.source)} routed to {route!r:.80}, which is not in its path_map. "
            f"{suggest(route, self.routes)}"
        )


def targets(source: str, goto: Any, nodes: Collection[str]) -> list[Target]:
    """Return the nodes and `Send`s of a `goto`, or raise `UnknownRoute` for one that doesn't exist."""
    found: list[Target] = []
    for target in goto if isinstance(goto, list | tuple) else [goto]:
        name = target.node if isinstance(target, Send) else target
        if isinstance(name, str) and name in nodes:
            # An enum's member is stored as the name that it equals.
            found.append(target if isinstance(target, Send) else str.__str__(name))
        elif target != END:
            raise UnknownRoute(
                f"{_subject(source)} routed to {name!r:.80}, which is not a node. {suggest(name, nodes)}"
            )
    return found


def _subject(source: str) -> str:
    return "The graph's entry" if source == START else f"Node {source!r}"


def declared_destinations(function: Callable[..., Any]) -> list[str]:
    """Return the nodes that a function's return type names, as `Command[Literal["a", "b"]]` does."""
    returns = annotations_of(function).get("return")
    commands = [kind for kind in (returns, *typing.get_args(returns)) if typing.get_origin(kind) is Command]
    return [name for command in commands for name in _literals(typing.get_args(command)[0])]


def may_return_command(function: Callable[..., Any]) -> bool:
    """Return false only if that is certain: each `return` of the function gives a constant or a dict display."""
    code = getattr(underlying(function), "__code__", None)
    if code is None or code.co_flags & inspect.CO_GENERATOR:
        return True
    return any(
        instruction.opname == "RETURN_VALUE"
        and (instruction.is_jump_target or before.opname not in _PLAIN_RESULTS)
        for before, instruction in itertools.pairwise(dis.get_instructions(code))
    )


def mentions_command(function: Callable[..., Any]) -> bool:
    """Guess whether a function returns a `Command`. It is good for drawing a graph, and never refuses one."""
    return "Command" in str(annotations_of(function).get("return")) or _mentions(function, "Command")


def mentions_parent(function: Callable[..., Any]) -> bool:
    """Guess, likewise, whether a function's `Command` is for the parent graph."""
    return _mentions(function, "PARENT")


def for_parent(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return what stands for a nested graph's function among the functions of the node that runs that graph."""
    if mentions_parent(function):
        return function
    # It may return anything, and names none of the nested graph's own nodes.
    return lambda result: result


def _mentions(function: Callable[..., Any], name: str) -> bool:
    code = getattr(inspect.unwrap(underlying(function)), "__code__", None)
    return code is not None and name in _names(code)


def _literals(annotation: Any) -> list[Any]:
    return list(typing.get_args(annotation)) if typing.get_origin(annotation) is typing.Literal else []


def _names(code: CodeType) -> Iterator[str]:
    yield from (*code.co_names, *code.co_freevars)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
