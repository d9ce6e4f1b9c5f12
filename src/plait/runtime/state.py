"""The state as the code at one place in a run sees it, with the changes that this code has made."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, Protocol

from langgraph.types import Overwrite

from plait.sessions.snapshot import Snapshot, detached, uncopied

Write = tuple[str, Any]


class Merging(Protocol):
    """How the state of the graph around a place takes writes."""

    open: bool
    hints: dict[str, Any]
    reducers: dict[str, Callable[[Any, Any], Any]]

    @property
    def growing(self) -> Collection[str]:
        """The keys whose reducers only add to them."""

    def after(self, state: Mapping[str, Any], writes: Iterable[Write]) -> dict[str, Any]:
        """The state after these writes, one by one."""


class LocalState:
    """`base` is the state that the code began with. Its writes become part of its node's update."""

    __slots__ = ("_lent", "_outdated", "_writes", "base", "schema")

    def __init__(self, schema: Merging, base: Mapping[str, Any]) -> None:
        self.schema, self.base = schema, base
        self._writes: list[Write] = []
        # For each key that a user's code has read: the value as it was, and the copy that the code holds.
        self._lent: dict[str, tuple[Any, Any]] = {}
        # Lent values whose key has been added to since. The code may still hold them, and add to them.
        self._outdated: list[dict[str, tuple[Any, Any]]] = []

    def writes(self) -> list[Write]:
        """The writes so far, in order. Changes that were made in place to a lent value count too."""
        for loans in (*self._outdated, self._lent) if self._lent or self._outdated else ():
            for key, (before, lent) in list(loans.items()):
                if lent is not before and lent != before:
                    now = self._copy(key, lent)
                    self._writes.append((key, as_write(self.schema, key, before, now)))
                    loans[key] = (now, lent)
        return self._writes

    def current(self) -> Mapping[str, Any]:
        """The state with the writes applied."""
        writes = self.writes()
        return self.schema.after(self.base, writes) if writes else self.base

    def snapshot(self, state: Mapping[str, Any] | None = None) -> Snapshot:
        """A copy of the current state, or of `state`, that a user's code may change freely."""
        return Snapshot(self.current() if state is None else state, self.schema.growing)

    def extend(self, writes: Iterable[Write]) -> None:
        """Add writes, each of which goes through its key's reducer."""
        self.writes()
        for key, value in writes:
            self._writes.append((key, value))
            loan = self._lent.pop(key, None)
            if loan and loan[0] is not loan[1] and key in self.schema.reducers:
                self._outdated.append({key: loan})

    def rebase(self, changes: Mapping[str, Any]) -> None:
        """Change what this code sees, without writing to the graph's state."""
        self.writes()
        self.base = {**self.base, **changes}
        for key in changes:
            self._lent.pop(key, None)

    def lend(self, key: str) -> Any:
        """A key's value for a user's code, which may change it in place."""
        if key not in self._lent:
            value = self.current()[key]
            self._lent[key] = (value, self._copy(key, value))
        return self._lent[key][1]

    def assign(self, key: str, value: Any) -> None:
        """Write what a user's code assigned. A value that it built from the old one adds only what is new."""
        self.writes()
        before, lent = self._lent.get(key, (None, None))
        if key in self.schema.reducers and isinstance(lent, list | dict | set):
            if value is lent:
                return
            if isinstance(value, list) and before and (new := additions(before, value)) is not value and new:
                value = as_write(self.schema, key, before, value)
        self.extend([(key, value)])

    def _copy(self, key: str, value: Any) -> Any:
        return self.snapshot({key: value})[key] if key in self.schema.growing else detached(value)


def as_write(schema: Merging, key: str, before: Any, after: Any) -> Any:
    """The write that takes a key from `before` to `after`, given that it goes through the key's reducer."""
    if key not in schema.reducers:
        return after
    new = additions(before, after)
    if isinstance(before, dict) and isinstance(after, dict) and not before.keys() - after.keys():
        new = {name: item for name, item in after.items() if name not in before or item != before[name]}
    elif isinstance(before, set) and isinstance(after, set):
        new = after - before
    # Only what is new, if the reducer makes the same of it: overwriting would undo a parallel branch's write.
    with suppress(Exception):
        if new is not after and (
            key in schema.growing or schema.after({key: before}, [(key, new)])[key] == after
        ):
            return new
    return Overwrite(after)


def additions(before: Any, after: Any) -> Any:
    """What is new at the end of a list. Any other value is new as a whole."""
    items = uncopied(after)
    grown = isinstance(before, list) and isinstance(items, list) and items[: len(before)] == before
    return items[len(before) :] if grown else after
