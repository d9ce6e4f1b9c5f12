"""Content-addressed pieces of a session, so that a text or a run of list items is stored once.

A tree is an encoded value: what msgpack can hold. Every list in a tree starts with a `Tag`, whose numbers
are stored. A blob is a tree that is stored under its hash, and a chunk is a blob with a part of a list.
"""

import base64
import dataclasses
import hashlib
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from typing import Any

import ormsgpack

from plait.errors import StorageError
from plait.storage.base import SessionKey, Storage

Tree = Any

PREFIX = "b/"
# How many items, or smaller chunks, a chunk holds.
FAN_OUT = 8
_INLINE_BYTES = 96
# What holding a blob costs beyond its bytes.
_OVERHEAD_BYTES = 400
# Msgpack extension types: a text with a lone surrogate, and the pairs of a dict that has such a key.
_RAW_TEXT, _RAW_DICT = 0, 1


class Tag:
    # Plain numbers: an enum's members are several times slower to look up and to pack.
    LIST = 0
    BLOB = 1
    CHUNK = 2
    DATA = 3
    TUPLE = 4
    SET = 5
    FROZENSET = 6
    PAIRS = 7
    BIG_INT = 8
    RAW_STR = 9
    DATETIME = 10
    DATE = 11
    TIME = 12
    TIMEDELTA = 13
    DECIMAL = 14
    UUID = 15
    ENUM = 16
    RECORD = 17
    SEND = 18
    OVERWRITE = 19
    INTERRUPT = 20
    MAPPING = 21


_REFERENCES = frozenset({Tag.BLOB, Tag.CHUNK})


def digest(data: bytes | str) -> str:
    """128 bits of SHA-256, as 22 characters that are safe in a URL."""
    if isinstance(data, str):
        data = data.encode(errors="surrogatepass")
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()[:16])[:22].decode()


def pack(tree: Tree) -> bytes:
    """Return a tree or a dataclass as bytes. Its texts may hold lone surrogates, as file names can."""
    try:
        return ormsgpack.packb(tree)
    except ormsgpack.MsgpackEncodeError:
        return ormsgpack.packb(_escape_surrogates(tree))


def _escape_surrogates(tree: Tree) -> Tree:
    if isinstance(tree, str) and has_surrogates(tree):
        return ormsgpack.Ext(_RAW_TEXT, tree.encode(errors="surrogatepass"))
    if dataclasses.is_dataclass(tree):
        # As ormsgpack does, this leaves out the fields whose names start with an underscore.
        tree = {it.name: getattr(tree, it.name) for it in dataclasses.fields(tree) if it.name[0] != "_"}
    if isinstance(tree, dict):
        if any(isinstance(key, str) and has_surrogates(key) for key in tree):
            return ormsgpack.Ext(_RAW_DICT, pack(list(tree.items())))
        return {key: _escape_surrogates(item) for key, item in tree.items()}
    return list(map(_escape_surrogates, tree)) if isinstance(tree, list | tuple) else tree


def has_surrogates(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False


def _read_extension(kind: int, data: bytes) -> Tree:
    return data.decode(errors="surrogatepass") if kind == _RAW_TEXT else dict(unpack(data))


def unpack(data: bytes) -> Tree:
    try:
        return ormsgpack.unpackb(data, ext_hook=_read_extension)
    except ormsgpack.MsgpackDecodeError as error:
        raise StorageError(f"The database is damaged: a stored record can't be read ({error}).") from error


def references(trees: Iterable[Tree]) -> Iterator[str]:
    """Yield the names of the blobs that these trees refer to directly."""
    stack = list(trees)
    while stack:
        tree = stack.pop()
        if type(tree) is dict:
            stack += tree.values()
        elif type(tree) is list:
            if tree[0] in _REFERENCES:
                yield tree[1]
            else:
                stack += tree[1:]


def top_parts(levels: list[list[Tree]]) -> list[Tree]:
    """Return what no chunk of `Blobs.chunk_levels` holds, largest chunks first: the whole list, in order."""
    return [part for level in reversed(levels) for part in level[len(level) // FAN_OUT * FAN_OUT :]]


async def read_blobs(storage: Storage, key: SessionKey, names: Collection[str]) -> dict[str, bytes]:
    """Return the bytes of each named blob, checked against its name."""
    records, found = await storage.get(key, [PREFIX + name for name in names]), {}
    for name in names:
        data = records.get(PREFIX + name)
        if data is None or digest(data) != name:
            raise StorageError(
                f"The database is damaged: a part of session {key.session_id!r} is missing or changed."
            )
        found[name] = data
    return found


class Blobs:
    """The blobs of one session that this process knows to be stored, or is about to store.

    Every blob that a known blob refers to is known too, but for the `deferred` ones, which `trees` loads on demand.
    """

    def __init__(self) -> None:
        self.trees: dict[str, Tree] = {}
        self.unsaved: dict[str, bytes] = {}
        self.deferred: Container[str] = ()
        self.size = 0

    def add(self, tree: Tree, data: bytes | None = None) -> str:
        data = data or pack(tree)
        name = digest(data)
        if name not in self.trees:
            self.trees[name] = tree
            self.unsaved[PREFIX + name] = data
            self.size += len(data) + _OVERHEAD_BYTES
        return name

    def chunk_levels(
        self, items: list[Tree], earlier: Sequence[list[Tree]] = (), kept: int = 0
    ) -> list[list[Tree]]:
        """Return `items`, then references to their full chunks, then to the full chunks of those, and so on.

        The first `kept` items are the same as in the `earlier` levels, whose chunks are reused.
        """
        levels = [items]
        while len(below := levels[-1]) >= FAN_OUT:
            kept //= FAN_OUT
            level = earlier[len(levels)][:kept] if kept else []
            for start in range(kept * FAN_OUT, len(below) - FAN_OUT + 1, FAN_OUT):
                level.append([Tag.CHUNK, self.add([Tag.LIST, *below[start : start + FAN_OUT]])])
            levels.append(level)
        return levels

    def shorten(self, tree: Tree) -> Tree:
        """Return the tree itself if it is small, else a reference to it."""
        if type(tree) not in (list, dict):
            return tree
        data = pack(tree)
        return tree if len(data) <= _INLINE_BYTES else [Tag.BLOB, self.add(tree, data)]

    async def fetch(self, storage: Storage, key: SessionKey, trees: Iterable[Tree]) -> None:
        """Load all that `trees` name, with one query for each level of nesting."""
        found: dict[str, Tree] = {}
        while names := {
            name
            for name in references(trees)
            if name not in self.trees and name not in found and name not in self.deferred
        }:
            level = {}
            for name, data in (await read_blobs(storage, key, names)).items():
                level[name] = unpack(data)
                self.size += len(data) + _OVERHEAD_BYTES
            found |= level
            trees = level.values()
        self.trees |= found
