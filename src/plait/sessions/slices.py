"""Reads a part of a stored list or dict without loading the rest of it.

Such a value is a tree of chunks that each hold eight parts, so a part's depth says how many items it has.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from plait.sessions.allowlist import Allowlist
from plait.sessions.blobs import FAN_OUT, Blobs, Tag, Tree, pack, read_blobs, unpack
from plait.sessions.codec import Codec
from plait.sessions.session import Change, Slice
from plait.storage.base import SessionKey, Storage


class Part(NamedTuple):
    """An item, or a reference to a chunk, with the positions that it covers."""

    tree: Tree
    start: int
    stop: int


class Outline(NamedTuple):
    """The top of a stored list or dict. `tag` says which it is."""

    tag: int
    parts: list[Part]

    @property
    def length(self) -> int:
        return self.parts[-1].stop if self.parts else 0


class SliceReader:
    """Reads the values of one session's state, to show them. It loads no blob twice."""

    def __init__(self, storage: Storage, key: SessionKey) -> None:
        self._storage, self._key = storage, key
        self.codec = Codec(Allowlist(), Blobs(), lenient=True)
        # Unlike the codec's blobs, these may refer to blobs that are not loaded.
        self._opened: dict[str, Tree] = {}

    async def whole(self, tree: Tree) -> Any:
        await self.codec.blobs.fetch(self._storage, self._key, [tree])
        return self.codec.decode(tree)

    async def state(self, trees: dict[str, Tree], max_items: int) -> tuple[dict[str, Any], dict[str, int]]:
        """Return a state with the last `max_items` of each list and dict, and the lengths of those that were cut."""
        await self._open(tree[1] for tree in trees.values() if _is(tree, Tag.BLOB))
        slices = {key: await self.slice(tree, -max_items or None, max_items) for key, tree in trees.items()}
        lengths = {key: it.length for key, it in slices.items() if it.length and it.length > max_items}
        return {key: it.value for key, it in slices.items()}, lengths

    async def slice(self, tree: Tree, start: int | None, limit: int | None) -> Slice:
        """Return `limit` items from position `start`, which counts from the end if it is negative."""
        outline = await self._outline(tree)
        if outline is None:
            return Slice(await self.whole(tree), 0, None)
        chosen = range(outline.length)[start:][:limit]
        value = await self._items(outline, chosen.start, chosen.stop)
        return Slice(value, chosen.start, outline.length)

    async def change(self, old: Tree, new: Tree, max_items: int) -> Change:
        """Return what turned the value `old` into `new`. Of a list or dict that only grew, that is the new items."""
        after = await self._outline(new)
        if after is None:
            return Change("set", await self.whole(new))
        before, kept = await self._outline(old), 0
        if before and before.tag == after.tag and before.length < after.length:
            # Equal items make equal chunks. As bytes: to `==`, 1 is the same as 1.0 and True.
            prefix = await self._cover(after, 0, before.length)
            if pack([part.tree for part in prefix]) == pack([part.tree for part in before.parts]):
                kept = before.length
        start = max(kept, after.length - max_items)
        value = await self._items(after, start, after.length)
        return Change("append" if kept else "set", value, after.length, start - kept)

    async def first_chunks(self, tree: Tree, count: int) -> dict[str, int]:
        """Return the fewest chunks that hold as many as they can of a list's first `count` items, with their sizes."""
        outline = await self._outline(tree)
        parts = await self._cover(outline, 0, count) if outline and outline.tag == Tag.LIST else []
        return {part.tree[1]: part.stop - part.start for part in parts if _is(part.tree, Tag.CHUNK)}

    async def _items(self, outline: Outline, start: int, stop: int) -> Any:
        return await self.whole([outline.tag, *(it.tree for it in await self._cover(outline, start, stop))])

    async def _outline(self, tree: Tree) -> Outline | None:
        """Return `None` for a value that is neither a list nor a dict."""
        if _is(tree, Tag.BLOB):
            await self._open([tree[1]])
            tree = self._opened[tree[1]]
        if type(tree) is dict:
            tree = [Tag.PAIRS, *([Tag.TUPLE, *pair] for pair in tree.items())]
        if not (_is(tree, Tag.LIST) or _is(tree, Tag.PAIRS)):
            return None
        tops = tree[1:]
        sizes, firsts = [1] * len(tops), dict(enumerate(tops))
        while firsts := {index: first for index, first in firsts.items() if _is(first, Tag.CHUNK)}:
            await self._open(first[1] for first in firsts.values())
            for index, first in firsts.items():
                sizes[index] *= FAN_OUT
                firsts[index] = self._opened[first[1]][1]
        return Outline(tree[0], _placed(tops, sizes, 0))

    async def _cover(self, outline: Outline, start: int, stop: int) -> list[Part]:
        """Return the fewest parts that hold exactly the items from `start` up to `stop`."""
        parts = outline.parts if start < stop else []
        while True:
            parts = [part for part in parts if part.start < stop and part.stop > start]
            cut = {part.start: part for part in parts if part.start < start or part.stop > stop}
            if not cut:
                return parts
            await self._open(part.tree[1] for part in cut.values())
            parts = [inner for it in parts for inner in (self._within(it) if it.start in cut else [it])]

    def _within(self, chunk: Part) -> list[Part]:
        size = (chunk.stop - chunk.start) // FAN_OUT
        return _placed(self._opened[chunk.tree[1]][1:], [size] * FAN_OUT, chunk.start)

    async def _open(self, names: Iterable[str]) -> None:
        if missing := set(names) - self._opened.keys():
            found = await read_blobs(self._storage, self._key, missing)
            self._opened |= {name: unpack(data) for name, data in found.items()}


def _is(tree: Tree, tag: int) -> bool:
    return type(tree) is list and tree[0] == tag


def _placed(trees: list[Tree], sizes: list[int], start: int) -> list[Part]:
    parts = []
    for tree, size in zip(trees, sizes, strict=True):
        parts.append(Part(tree, start, start := start + size))
    return parts
