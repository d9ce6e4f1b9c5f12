"""The classes that stored data may become: those that a state schema names, and their subclasses.

No module is imported because stored data names it.
"""

import dataclasses
import sys
import typing
from collections.abc import Iterable, Iterator
from enum import Enum
from typing import Any
from weakref import WeakValueDictionary

from pydantic import BaseModel
from typing_extensions import is_typeddict

from plait.types import Data

# Every class that a graph of this process names, for reading sessions outside a run.
_NAMED_ANYWHERE: WeakValueDictionary[str, type] = WeakValueDictionary()


def name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def is_genai(kind: type) -> bool:
    return kind.__module__ == "google.genai.types"


def is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


class Allowlist:
    """The enums, dataclasses, named tuples and pydantic models that `annotations` name, at any depth.

    Their subclasses are allowed too, and join the list when they are first met.
    Without annotations, the list has those that any graph of this process names.
    """

    def __init__(self, annotations: Iterable[Any] | None = None) -> None:
        self._classes: typing.MutableMapping[str, type] = _NAMED_ANYWHERE
        if annotations is not None:
            self._classes = {name_of(kind): kind for kind in classes_in(annotations)}
            _NAMED_ANYWHERE.update(self._classes)

    def __or__(self, other: "Allowlist") -> "Allowlist":
        both = Allowlist(())
        both._classes = {**other._classes, **self._classes}
        return both

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Allowlist) and (
            self._classes is other._classes or self._classes == other._classes
        )

    def __contains__(self, kind: type) -> bool:
        return name_of(kind) in self._classes or self._add(self._subclass(name_of(kind))) is not None

    def find(self, name: str) -> type | None:
        """Return the class that was stored as `name`; failing that, the only one of that name in another module.

        A file is `__main__` when it is run and has its own name when it is imported.
        """
        if kind := self._classes.get(name) or self._add(self._subclass(name)):
            return kind
        qualname = name.partition(":")[2]
        moved = [kind for kind in self._classes.values() if kind.__qualname__ == qualname]
        moved = moved or [kind for kind in set(self._subclasses()) if kind.__qualname__ == qualname]
        return self._add(moved[0]) if len(moved) == 1 else None

    def _subclass(self, name: str) -> type | None:
        # The latest, if a class was defined again, as in a notebook.
        return {name_of(kind): kind for kind in self._subclasses()}.get(name)

    def _subclasses(self) -> Iterator[type]:
        # To name `BaseModel` or `Enum` itself is not to name every model or enum in the process.
        stack = [kind for kind in self._classes.values() if kind.__module__ not in ("enum", "pydantic.main")]
        while stack:
            children: list[type] = type.__subclasses__(stack.pop())
            for kind in children:
                # A dataclass's undecorated subclass may have attributes that are no fields, and would be lost.
                if not dataclasses.is_dataclass(kind) or "__dataclass_fields__" in vars(kind):
                    stack.append(kind)
                    yield kind

    def _add(self, kind: type | None) -> type | None:
        if kind and name_of(kind) not in self._classes:
            found = {name_of(each): each for each in classes_in([kind])}
            self._classes.update({name: each for name, each in found.items() if name not in self._classes})
        return kind


class DefinedClasses(Allowlist):
    """The classes of a LangGraph graph, whose schema need not name all that its state holds.

    Beside the named ones and LangChain's messages, it has any class of this process that is plain data.
    """

    def __init__(self, annotations: Iterable[Any]) -> None:
        super().__init__([*annotations, *_langchain_messages()])
        # Apart from the named ones, whose subclasses and fields' classes are trusted too.
        self._unnamed: dict[str, type] = {}

    def __contains__(self, kind: type) -> bool:
        name = name_of(kind)
        if name in self._classes or self._unnamed.get(name) is kind or super().__contains__(kind):
            return True
        return self._add_unnamed(kind) is not None

    def find(self, name: str) -> type | None:
        if kind := self._classes.get(name) or self._unnamed.get(name):
            return kind
        module, _, qualname = name.partition(":")
        found: Any = sys.modules.get(module)
        for part in qualname.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        return (self._add_unnamed(found) if isinstance(found, type) else None) or super().find(name)

    def _add_unnamed(self, kind: type) -> type | None:
        if not _is_plain_data(kind):
            return None
        self._unnamed[name_of(kind)] = kind
        return kind


def _is_plain_data(kind: type) -> bool:
    """Whether this is a class that can be stored, and has no hook that would run as its object is built or freed."""
    if not (issubclass(kind, BaseModel | Enum) or dataclasses.is_dataclass(kind) or is_named_tuple(kind)):
        return False
    hooks = ["__new__", "__del__", "_missing_", "model_construct", "model_post_init"]
    hooks += ["__init__"] if is_named_tuple(kind) else []
    modules = (getattr(getattr(kind, hook, None), "__module__", None) for hook in hooks)
    return all(it in (None, "enum") or str(it).startswith(("pydantic.", "namedtuple_")) for it in modules)


def classes_in(annotations: Iterable[Any]) -> list[type]:
    found: list[type] = []
    seen: dict[int, Any] = {}
    stack = list(annotations)
    while stack:
        item = stack.pop()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        if origin := typing.get_origin(item):
            arguments = typing.get_args(item)
            stack += [origin, *(arguments[:1] if origin is typing.Annotated else arguments)]
            if any(getattr(each, "__module__", "") == "langgraph.graph.message" for each in arguments):
                # The reducer `add_messages` makes messages, whatever the key's type is.
                stack += _langchain_messages()
        elif isinstance(item, Enum):
            stack.append(type(item))
        elif not isinstance(item, type):
            # A `type` alias, or a NewType.
            stack += [getattr(item, "__value__", None), getattr(item, "__supertype__", None)]
        elif is_typeddict(item):
            stack += _hints(item)
        elif issubclass(item, Data) or is_genai(item):
            continue
        elif issubclass(item, BaseModel):
            found.append(item)
            stack += [field.annotation for field in item.model_fields.values()]
            if item.__module__.startswith("langchain_core.messages."):
                stack += _langchain_messages()
        elif issubclass(item, Enum) or dataclasses.is_dataclass(item) or is_named_tuple(item):
            found.append(item)
            stack += _hints(item)
    return found


def _langchain_messages() -> list[Any]:
    """Return LangChain's message classes. It imports each on first use, so a new process may lack one."""
    from langchain_core.messages import AnyMessage, RemoveMessage

    return [AnyMessage, RemoveMessage]


def _hints(kind: type) -> list[Any]:
    try:
        return list(typing.get_type_hints(kind, localns={kind.__name__: kind}).values())
    except NameError:
        # A class behind a name that can't be resolved is refused when a value of it is written.
        return list(getattr(kind, "__annotations__", {}).values())
