"""The values of a state, stored so that a step costs what it changed, not what has piled up.

A list is a tree of chunks of eight items, each chunk a blob. Appending adds a blob now and then and
leaves the others as they are. A large dict is stored the same way, as its pairs.
"""

import itertools
import operator
import warnings
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from plait.sessions.blobs import FAN_OUT, Tag, Tree, digest, pack, top_parts
from plait.sessions.codec import Codec
from plait.sessions.deferred import TreesWithDeferred, UnloadedMessage
from plait.sessions.keys import STATE_KEY_MESSAGES


@dataclass(frozen=True, slots=True)
class Chunked:
    """A list or dict with its encoding: `levels[0]` has each item's tree, and each further level its full chunks.

    The trees within deferred chunks are not known. All of those lie among the first `deferred` items.
    """

    items: Any
    levels: list[list[Tree]]
    deferred: int = 0


class Values:
    """Encodes and decodes a state's values.

    The items of a `growing` list or dict are never changed in place, so it is enough to see that the
    objects are the same ones as last time. Any other value is encoded whole.
    """

    def __init__(self, codec: Codec, growing: Collection[str], lists: dict[str, Chunked]) -> None:
        self.codec = codec
        self.lists = lists
        self.growing = growing

    def encode(self, key: str, value: Any) -> Tree:
        what = f"State key {key!r}"
        if key.startswith(("user:", "app:")):
            warnings.warn(
                f"{what} is not shared between sessions, whatever its prefix. Use memory.", stacklevel=1
            )
        if type(value) is list or (type(value) is dict and len(value) >= FAN_OUT):
            chunked = self._encode_items(value, self._cached(key, type(value)), what)
            if key in self.growing:
                self.lists[key] = chunked
            tree = [Tag.LIST if type(value) is list else Tag.PAIRS, *top_parts(chunked.levels)]
        else:
            tree = self.codec.encode(value, what, bounded=False)
        return self.codec.blobs.shorten(tree)

    def fingerprint(self, key: str, items: list[Any]) -> str:
        """Return a digest of a list. Items that it shares with the start of the state's `key` are not encoded again."""
        chunked = self._encode_items(items, self._cached(key, list), f"State key {key!r}")
        return digest(pack(top_parts(chunked.levels)))

    def _cached(self, key: str, kind: type) -> Chunked:
        known = self.lists.get(key) if key in self.growing else None
        return known if known and type(known.items) is kind else Chunked(kind(), [[]])

    def _encode_items(self, items: Any, known: Chunked, what: str) -> Chunked:
        blobs = self.codec.blobs
        kept = _common_prefix_length(items, known.items)
        if type(items) is dict:
            kept = min(kept, _common_prefix_length(items.values(), known.items.values()))
        if kept < known.deferred:
            known, kept = Chunked([], [[]]), 0
        rest = itertools.islice(items.items(), kept, None) if type(items) is dict else items[kept:]
        fresh = [blobs.shorten(self.codec.encode(item, what, bounded=False)) for item in rest]
        levels = blobs.chunk_levels(known.levels[0][:kept] + fresh, known.levels, kept)
        return Chunked(items.copy(), levels, known.deferred)

    def decode(self, key: str, tree: Tree) -> Any:
        blobs = self.codec.blobs.trees
        if type(tree) is list and tree[0] == Tag.BLOB:
            tree = blobs[tree[1]]
        if key not in self.growing or type(tree) is not list or tree[0] not in (Tag.LIST, Tag.PAIRS):
            return self.codec.decode(tree)
        kind = list if tree[0] == Tag.LIST else dict
        known = self._cached(key, kind)
        # As bytes, and below by identity: to `==`, 1 is the same as 1.0 and True.
        if pack(tree[1:]) != pack(top_parts(known.levels)):
            levels, deferred = _levels_of(tree[1:], self.codec, may_defer=key == STATE_KEY_MESSAGES)
            kept = _common_prefix_length(levels[0], known.levels[0])
            before = itertools.islice(known.items if kind is list else known.items.items(), kept)
            fresh: list[Any] = [
                it if type(it) is UnloadedMessage else self.codec.decode(it) for it in levels[0][kept:]
            ]
            known = self.lists[key] = Chunked(kind(itertools.chain(before, fresh)), levels, deferred)
        return known.items.copy()


def _common_prefix_length(first: Collection[Any], second: Collection[Any]) -> int:
    differences = itertools.compress(itertools.count(), map(operator.is_not, first, second))
    return next(differences, min(len(first), len(second)))


def _levels_of(parts: list[Tree], codec: Codec, *, may_defer: bool) -> tuple[list[list[Tree]], int]:
    """Return the `levels` and `deferred` of a stored list. An unloaded message stands for its own tree."""
    blobs, allowed = codec.blobs.trees, codec.allowed
    chunks = blobs.deferred if may_defer and isinstance(blobs, TreesWithDeferred) else None
    levels: defaultdict[int, list[Tree]] = defaultdict(list, {0: []})
    deferred = 0

    def add(part: Tree) -> int:
        """Add a part and all within it, and return its level."""
        nonlocal deferred
        level, is_chunk = 0, type(part) is list and part[0] == Tag.CHUNK
        if is_chunk and chunks and part[1] in chunks.sizes:
            within: list[Any] = chunks.messages(part[1], lambda own, tree: Codec(allowed, own).decode(tree))
            while len(within) > 1:
                levels[level] += within
                level, within = level + 1, [None] * (len(within) // FAN_OUT)
            deferred = len(levels[0])
        elif is_chunk:
            for inner in blobs[part[1]][1:]:
                level = add(inner) + 1
        levels[level].append(part)
        return level

    for part in parts:
        add(part)
    return list(levels.values()), deferred
