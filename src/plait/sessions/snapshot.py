"""The state as a user's code gets it. Changing it in place changes nothing that is stored or shared."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from copy import copy, deepcopy
from typing import Any, Self

from plait.sessions.keys import STATE_KEY_LAST_RESPONSE
from plait.types import Data

# A growing list that is longer than this is copied item by item, as it is read.
_SHORT_LIST = 16
_IMMUTABLE = frozenset({str, bytes, int, float, bool, type(None)})


def detached(value: Any) -> Any:
    """Return a deep copy. This is quick for plain data and messages."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind is list or kind is CopyOnReadList:
        return [detached(item) for item in list.__iter__(value)]
    if kind is dict:
        return {key: detached(item) for key, item in value.items()}
    if isinstance(value, Data):
        duplicate = copy(value)
        duplicate.__dict__.update(detached(value.__dict__))
        return duplicate
    return deepcopy(value)


def uncopied(value: Any) -> Any:
    """Return a `CopyOnReadList` as a plain list, with the stored items where none was read. Don't change those."""
    return list.copy(value) if type(value) is CopyOnReadList else value


def _after_copying_all(method: Callable[..., Any]) -> Any:
    def wrapper(self: "CopyOnReadList", *arguments: Any, **options: Any) -> Any:
        self._copy(range(self._shared))
        self._shared = 0
        return method(self, *arguments, **options)

    return wrapper


class CopyOnReadList(list[Any]):
    """A list that copies each item when it is first read, so that a long history costs only what is used of it."""

    __slots__ = ("_copied", "_shared")

    def __init__(self, items: Iterable[Any] = ()) -> None:
        super().__init__(items)
        # The first `_shared` items belong to the session's cache, except those at the positions in `_copied`.
        self._shared = len(self)
        self._copied: set[int] = set()

    def _copy(self, positions: Iterable[int]) -> None:
        for position in positions:
            if position < self._shared and position not in self._copied:
                super().__setitem__(position, detached(super().__getitem__(position)))
                self._copied.add(position)

    def __getitem__(self, index: Any) -> Any:
        super().__getitem__(index)  # Raises a list's own error for a wrong index.
        chosen = range(len(self))[index]
        self._copy(chosen if isinstance(chosen, range) else [chosen])
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[Any]:
        position = 0
        while position < len(self):
            yield self[position]
            position += 1

    def __reversed__(self) -> Iterator[Any]:
        return (self[position] for position in reversed(range(len(self))))

    def __add__(self, other: Any) -> Any:
        return list(self) + other

    def __radd__(self, other: Any) -> Any:
        # The other list's own `+` or `+=` then does the work, on the copies.
        self._copy(range(self._shared))
        return NotImplemented

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


# These move items, or hand them out without `__getitem__`.
for _name in (
    *("__delitem__", "__imul__", "__mul__", "__rmul__", "__setitem__"),
    *("clear", "copy", "insert", "pop", "remove", "reverse", "sort"),
):
    setattr(CopyOnReadList, _name, _after_copying_all(getattr(list, _name)))


class Snapshot(dict[str, Any]):
    """A state that copies each value when it is first read, so that a node pays only for the keys that it uses.

    `original` is the state itself, `copies` has the values that were read, and `assigned` the keys that were set.
    """

    __slots__ = ("_growing", "assigned", "copies", "original")

    def __init__(self, state: Mapping[str, Any], growing: Collection[str] | None = None) -> None:
        if growing is None:
            # `dataclasses.asdict` rebuilds a dict by calling its class with pairs.
            state, growing = dict(state), ()
        super().__init__(state)
        self.original, self._growing = state, growing
        self.copies: dict[str, Any] = {}
        self.assigned: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        if key in self.copies or value is not self.original.get(key):
            return value
        if key == STATE_KEY_LAST_RESPONSE and type(value) is str and len(value) > 1:
            # A new string, so that an answer that a node only returns as it got it is told from a new, equal one.
            value = value[:1] + value[1:]
        elif type(value) in _IMMUTABLE:
            return value
        elif type(value) is list and key in self._growing and len(value) > _SHORT_LIST:
            # A list of texts or numbers stays a plain list.
            value = value.copy() if _IMMUTABLE.issuperset(map(type, value)) else CopyOnReadList(value)
        else:
            value = detached(value)
        super().__setitem__(key, value)
        self.copies[key] = value
        return value

    def __setitem__(self, key: str, value: Any) -> None:
        self.assigned.add(key)
        super().__setitem__(key, value)

    def update(self, *values: Any, **named: Any) -> None:
        for key, value in dict(*values, **named).items():
            self[key] = value

    def __ior__(self, values: Any) -> Self:  # type: ignore[override, misc]
        self.update(values)
        return self

    def __iter__(self) -> Iterator[str]:
        # Without an iterator of its own, `dict(state)` and `{**state}` would pass over `__getitem__`.
        return super().__iter__()

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self, key: str, *default: Any) -> Any:
        self.get(key)
        return super().pop(key, *default)

    def items(self) -> Any:
        return dict(self).items()

    def values(self) -> Any:
        return dict(self).values()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
