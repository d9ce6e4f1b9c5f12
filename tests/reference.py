"""The reference page, which is also the snapshot of the public API. `python -m tests.reference` rewrites it."""

import dataclasses
import inspect
import re
import textwrap
import typing
from enum import Enum
from importlib import import_module
from pathlib import Path

from pydantic import BaseModel

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
MODULES = [
    f"plait.{name}"
    for name in (
        *(
            "graph",
            "agents",
            "tools",
            "middleware",
            "context",
            "runners",
            "sessions",
            "events",
            "types",
            "errors",
            "models",
        ),
        *("testing", "evals", "memory", "knowledge", "code_executors", "workers", "server", "client"),
        "telemetry",
    )
]
# Their constructors are not public.
MADE_BY_PLAIT = {
    "AgentMemory",
    "AsyncEventWriter",
    "CompiledStateGraph",
    "EventWriter",
    "FleetRun",
    "NodeRun",
    "InvocationContext",
    "Recording",
    "SessionService",
}
# The contract between a server and a fleet.
INTERNAL = {"Fleet.start", "Fleet.submit", "Fleet.wake", "FleetRun.began"}
OPENING = """# Reference

Every public name, from the code's own signatures and docstrings. Anything else may change. [The command
line](cli.md#all-commands) lists the commands and their options, and `/openapi.json` of a server the routes' bodies.
"""
_PACKAGE = re.compile(r"\b(?:[a-z_][a-z_0-9]*\.)+(?=[A-Z])|builtins\.")


class _Shown(str):
    __repr__ = str.__str__


def _type(annotation):
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    text = re.sub(r"Optional\[(.*)\]$", r"\1 | None", text).replace("~", "")
    return _Shown(_PACKAGE.sub("", re.sub(r"ForwardRef\('([^']*)'\)", r"\1", text)))


def signature(name, function):
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            options = typing.get_args(parameter.annotation)[0].__annotations__
            parameters += [inspect.Parameter(key, parameter.KEYWORD_ONLY, default=None) for key in options]
        elif parameter.name not in ("self", "cls"):
            default = parameter.default
            if inspect.isroutine(default) or (inspect.isclass(default) and default is not parameter.empty):
                default = _Shown(default.__name__)
            parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    returns = getattr(function, "__annotations__", {}).get("return")
    text = str(inspect.Signature(parameters)) + (f" -> {_type(returns)}" if returns else "")
    return f"{'await ' if inspect.iscoroutinefunction(function) else ''}{name}{text}"


def _doc(item):
    return " ".join((inspect.getdoc(item) or "").split())


def _is_ours(item):
    return getattr(item, "__module__", "").startswith("plait")


def _fields(kind):
    if issubclass(kind, Enum):
        return list(kind.__members__)
    if issubclass(kind, BaseModel):
        return list(kind.model_fields)
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return [name for name in inspect.get_annotations(kind) if not name.startswith("_")]


def _members(kind, public):
    """Those of the class itself, and of its bases that have no entry of their own."""
    listed = [base for base in kind.__mro__[1:] if base in public]
    found = {}
    for base in kind.__mro__:
        if _is_ours(base) and not any(issubclass(other, base) for other in listed):
            found = vars(base) | found
    for name, member in found.items():
        if (
            name.startswith("_")
            or f"{kind.__name__}.{name}" in INTERNAL
            or any(hasattr(base, name) for base in listed)
        ):
            continue
        if isinstance(member, property):
            yield name, _doc(member)
        elif isinstance(member, classmethod | staticmethod) or inspect.isfunction(member):
            yield signature(name, getattr(kind, name)), _doc(getattr(kind, name))


def _entry(name, item, public):
    yield f"### {name}"
    if not inspect.isclass(item):
        yield from (f"`{signature(name, item)}`", inspect.getdoc(item))
        return
    if _is_ours(item.__init__) and not dataclasses.is_dataclass(item) and name not in MADE_BY_PLAIT:
        yield f"`{signature(name, item.__init__)}`"
    ancestors = [base for base in item.__mro__[1:] if base in public or issubclass(base, Exception)]
    if bases := [base for base in ancestors if not any(base in other.__mro__[1:] for other in ancestors)]:
        yield f"Extends {', '.join(f'`{base.__name__}`' for base in bases)}."
    yield inspect.cleandoc(item.__doc__)
    if fields := _fields(item):
        yield f"Fields: {', '.join(f'`{field}`' for field in fields)}."
    yield "\n".join(f"- `{shown}`{doc and ': '}{doc}" for shown, doc in _members(item, public))


def _routes():
    from plait.agents import LlmAgent
    from plait.runners import Runner
    from plait.server import create_app
    from plait.sessions import InMemorySessionService
    from plait.testing import ScriptedModel

    app = create_app(Runner("app", LlmAgent("agent", model=ScriptedModel([])), InMemorySessionService()))
    for path, methods in app.openapi()["paths"].items():
        for method, about in methods.items():
            query = [each["name"] for each in about.get("parameters", ()) if each["in"] == "query"]
            yield f"- `{method.upper()} {path}{'?' if query else ''}{'&'.join(query)}`"


def page():
    modules = [import_module(name) for name in MODULES]
    items = [(module, name, getattr(module, name)) for module in modules for name in module.__all__]
    public = {item for *_, item in items if inspect.isclass(item)}
    blocks, described = [OPENING.strip()], set()
    for module in modules:
        blocks.append(f"## {module.__name__}")
        own, others = [], []
        for _, name, item in (each for each in items if each[0] is module):
            if callable(item) and _is_ours(item) and item not in described:
                described.add(item)
                own += _entry(name, item, public)
            else:
                others.append(f"`{name} = {item!r}`" if isinstance(item, str) else f"`{name}`")
        if others:
            blocks.append(textwrap.fill(f"Constants, and names from elsewhere: {', '.join(others)}.", 120))
        blocks += own
    return "\n\n".join(filter(None, [*blocks, "## HTTP routes", "\n".join(_routes())])) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
