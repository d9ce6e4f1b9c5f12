"""Calling and inspecting the functions that users bring."""

import functools
import inspect
import types
import typing
from collections.abc import Callable
from typing import Any


async def resolve(value: Any) -> Any:
    """What a function that may be sync or async returned."""
    return await value if type(value) is types.CoroutineType or inspect.isawaitable(value) else value


def underlying(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function behind a partial or a callable object."""
    while isinstance(function, functools.partial):
        function = function.func
    return function if inspect.isroutine(function) or inspect.isclass(function) else type(function).__call__


def is_async(function: Callable[..., Any]) -> bool:
    function = underlying(function)
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(inspect.unwrap(function))


def annotations_of(function: Callable[..., Any]) -> dict[str, Any]:
    """A function's annotations. One that can't be resolved stays text, and doesn't spoil the others."""
    function = inspect.unwrap(underlying(function))
    names = getattr(function, "__globals__", {})
    hints = {}
    for name, annotation in getattr(function, "__annotations__", {}).items():
        holder = type("Holder", (), {"__annotations__": {name: annotation}})
        try:
            hints[name] = typing.get_type_hints(holder, names, include_extras=True)[name]
        except (NameError, TypeError, AttributeError, SyntaxError):
            hints[name] = annotation
    return hints


def names_class(annotation: Any, kind: type) -> bool:
    """Whether an annotation, resolved or not, is `kind` or `kind | None`, with or without type arguments."""
    if isinstance(annotation, str):
        return annotation.removesuffix(" | None").partition("[")[0].rpartition(".")[2] == kind.__name__
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        others = [member for member in typing.get_args(annotation) if member is not type(None)]
        return len(others) == 1 and names_class(others[0], kind)
    return (typing.get_origin(annotation) or annotation) is kind
