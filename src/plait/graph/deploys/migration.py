"""Applying a user's `migrate` to a graph's state, and to the updates and `Send`s that have yet to take effect.

`migrate` knows only whole states. So an update is migrated by comparing what it makes of the state with and
without that update.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import copy
from typing import Any

from langgraph.types import Overwrite

from plait.errors import StateError
from plait.graph.deploys.plain import PlainCopy, as_declared
from plait.graph.plan import Migrate
from plait.graph.schema import BUILT_IN, StateSchema
from plait.sessions.allowlist import Allowlist, classes_in
from plait.sessions.blobs import Tag, Tree
from plait.sessions.codec import Codec, UnknownObject
from plait.sessions.head import is_state_key
from plait.sessions.keys import STATE_KEY_MESSAGES
from plait.sessions.objects import ClassChanged

StoredWrite = tuple[str, Tree]

_ABSENT = object()


class Migration:
    """One graph's stored `state` on its way from `version`. `around` is the outer graph's, if `migrate` is too."""

    def __init__(
        self,
        migrate: Migrate,
        version: int,
        schema: StateSchema,
        codec: Codec,
        state: dict[str, Tree],
        around: Mapping[str, Any] | None = None,
    ) -> None:
        self._migrate, self.version, self._schema, self._codec = migrate, version, schema, codec
        self._stored, self._around = state, around
        self._plain = Codec(Allowlist(()), codec.blobs, lenient=True).decode
        self._old: dict[str, Any] = {**(around or {}), **self._plain(state)}
        self._new = self._call(self._old)

    def for_nested(self, schema: StateSchema, codec: Codec, state: dict[str, Tree]) -> "Migration":
        return Migration(self._migrate, self.version, schema, codec, state, self._old)

    def state(self) -> dict[str, Tree]:
        stored, around, hints = self._stored, self._around, self._schema.hints
        return {
            key: self._tree(key, value, stored)
            for key, value in self._new.items()
            if around is None or key in stored or (key in hints and key not in around)
        }

    def send_arg(self, arg: dict[str, Tree], hints: Mapping[str, Any]) -> dict[str, Tree]:
        """Return a `Send`'s dict, migrated as a part of the state. `hints` are its node's own."""
        new = self._call(self._old | self._plain(arg))
        added = new.keys() - self._old.keys() if arg.keys() & self._old.keys() - new.keys() else ()
        return {key: tree for key, tree in arg.items() if key not in self._old} | {
            key: self._tree(key, value, arg, hints)
            for key, value in new.items()
            if key in arg or key in added or value != self._new.get(key, _ABSENT)
        }

    def pending_writes(self, nodes: list[list[StoredWrite]]) -> list[list[StoredWrite]]:
        """Return the writes of each finished node of a step, given in the order in which they apply."""
        running = copy(self)
        migrated = [running._advance(writes) for writes in nodes]
        # `migrate` may compute one key from what several nodes wrote, and only one of them may write that.
        last = {key: index for index, writes in enumerate(migrated) for key, _ in writes}
        free = {*self._schema.reducers, *BUILT_IN}
        return [
            [(key, tree) for key, tree in writes if key in free or last[key] == at or key in dict(nodes[at])]
            for at, writes in enumerate(migrated)
        ]

    def applied_writes(self, writes: list[StoredWrite]) -> list[StoredWrite]:
        """Return the writes that a nested graph has made so far, which it keeps for its parent."""
        migrated = copy(self)._advance(writes)
        if any(key not in self._new and key not in self._schema.reducers for key, _ in writes):
            # The state has such a write's value already, so no comparison shows its key's new name.
            added = self._new.keys() - self._old.keys() - self._schema.reducers.keys()
            migrated += [(key, tree) for key, tree in self.state().items() if key in added]
        return migrated

    def mend(self, tree: Tree) -> Tree:
        """Return a tree from outside the state, with each object migrated that no longer fits its class."""
        with suppress(ClassChanged):
            # A chunk can be decoded only as a part of a list.
            self._codec.decode([Tag.LIST, tree])
            return tree
        if type(tree) is dict:
            return {key: self.mend(item) for key, item in tree.items()}
        if tree[0] in (Tag.BLOB, Tag.CHUNK):
            return [tree[0], self._codec.blobs.add(self.mend(self._codec.blobs.trees[tree[1]]))]
        # If this fails, the object stays as it is, and a resume is refused for it. A new turn doesn't need it.
        with suppress(Exception):
            if tree[0] == Tag.RECORD and (migrated := self._object(tree)):
                return migrated
        return [tree[0], *map(self.mend, tree[1:])]

    def _object(self, tree: Tree) -> Tree:
        """Migrate an object in the place of one of its class in the state. `None` if the state has none."""
        for key, value in self._old.items():
            in_list = type(value) is list and bool(value)
            like = value[0] if in_list else value
            if isinstance(like, UnknownObject) and like.stored[1] == tree[1] and key in self._schema.hints:
                given = self._plain(tree)
                new = self._call(self._old | {key: [given] if in_list else given}).get(key)
                if new and (not in_list or (type(new) is list and len(new) == 1)):
                    migrated = self._tree(key, new, {})
                    return migrated[1] if in_list else migrated
        return None

    def _advance(self, writes: list[StoredWrite]) -> list[StoredWrite]:
        migrated = [write for write in writes if write[0] in BUILT_IN]
        for update in _as_updates([write for write in writes if write[0] not in BUILT_IN]):
            migrated += self._apply(update)
        return migrated

    def _apply(self, update: dict[str, Tree]) -> Iterator[StoredWrite]:
        """Move both states on by an update, and yield the writes that do so for the new one."""
        schema, old, overwrites = self._schema, dict(self._old), set()
        for key, value in self._plain(update).items():
            if isinstance(value, Overwrite):
                overwrites.add(key)
                old[key] = value.value
            else:
                old[key] = _sum(old[key], value) if self._adds(key, value) else value
        new = self._call(old)
        for key, value in new.items():
            before = self._new.get(key, _ABSENT)
            if key in BUILT_IN or key not in schema.hints or (key not in update and value == before):
                continue
            adds = key in schema.growing and before not in (_ABSENT, None)
            if key in update and value == old[key] and (not adds or before == self._old.get(key)):
                yield key, self._tree(key, self._plain(update[key]), update)
            elif key in schema.reducers and (
                key in overwrites or (key not in update and overwrites - {*new})
            ):
                yield key, [Tag.OVERWRITE, self._tree(key, value, {})]
            else:
                yield key, self._tree(key, _difference(before, value) if adds else value, {})
        self._old, self._new = old, new

    def _adds(self, key: str, update: Any) -> bool:
        """Return whether an update adds to the key's value. A renamed key does if its successor's updates do."""
        if self._old.get(key) is None:
            return False
        if key in self._schema.hints:
            return key in self._schema.growing
        with suppress(Exception):
            new = self._call(self._old | {key: _sum(self._old[key], update)})
            return any(
                new[other] != self._new.get(other) and _kind(new[other]) is _kind(update)
                for other in self._schema.growing & new.keys() - BUILT_IN
            )
        return False

    def _call(self, state: dict[str, Any]) -> dict[str, Any]:
        plain = PlainCopy()
        result = self._migrate(plain.of(state), self.version)
        if not isinstance(result, dict):
            raise StateError(f"It returned {type(result).__name__}. It must return the state, as a dict.")
        for key in result:
            if not (isinstance(key, str) and key.isprintable() and is_state_key(key)):
                raise StateError(f"It returned {key!r:.60}, which can't be a state key.")
        # A dict without the history was built anew, and may hold only what changes.
        kept = BUILT_IN if STATE_KEY_MESSAGES in result else self._schema.hints
        restored: dict[str, Any] = plain.restore(dict(result))
        return {key: value for key, value in state.items() if key in kept} | restored

    def _tree(
        self, key: str, value: Any, stored: dict[str, Tree], hints: Mapping[str, Any] | None = None
    ) -> Tree:
        """Return the tree of a migrated value. `stored` has the key's tree from before, if it had one."""
        hint = (hints or {}).get(key) or self._schema.hints.get(key, Any)
        is_same = key in stored and _same(value, self._plain(stored[key]))
        if is_same and not classes_in([hint]):
            return stored[key]
        try:
            typed = as_declared(hint, key, value, self._codec)
        except StateError:
            # Nodes' writes are not validated, so a value that was left alone may never have fitted its type.
            if is_same:
                return stored[key]
            raise
        return self._codec.encode(typed, f"State key {key!r}", combined=True)


def _as_updates(writes: list[StoredWrite]) -> list[dict[str, Tree]]:
    """Group writes, in order, so that no group has a key twice."""
    updates: list[dict[str, Tree]] = []
    for key, tree in writes:
        if not updates or key in updates[-1]:
            updates.append({})
        updates[-1][key] = tree
    return updates


def _same(first: Any, second: Any) -> bool:
    # To `==`, 1 is the same as 1.0 and True.
    return bool(first == second) and repr(first) == repr(second)


def _kind(value: Any) -> type:
    return next((kind for kind in (list, tuple, dict, str) if isinstance(value, kind)), object)


def _sum(current: Any, update: Any) -> Any:
    return {**current, **update} if isinstance(current, dict) else current + update


def _difference(before: Any, after: Any) -> Any:
    """Return the update that adds to `before` what `after` has more."""
    if isinstance(after, dict):
        return {key: item for key, item in after.items() if before.get(key, _ABSENT) != item}
    if isinstance(after, str):
        return after.removeprefix(before)
    if not isinstance(after, list | tuple):
        return after - before
    added = list(after)
    for item in before:
        with suppress(ValueError):
            added.remove(item)
    return type(after)(added)
