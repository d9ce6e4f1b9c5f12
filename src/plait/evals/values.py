"""Stored values as readable JSON and back, with nothing lost and no class needed.

Text, numbers, lists and dicts are themselves. Anything else is an object with one key that starts with `$`.
"""

import math
import re
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from typing import Any

from plait.sessions.allowlist import Allowlist
from plait.sessions.blobs import Blobs, Tag, Tree
from plait.sessions.codec import Codec

Json = Any
# Of a list: items, and between them `{"$keep": [start, end]}` for a run of an earlier list's items.
Delta = list[Json]

_NAMES = {number: f"${name.lower()}" for name, number in vars(Tag).items() if name.isupper()}
_TAGS = {name: number for number, name in _NAMES.items() if number not in (Tag.BLOB, Tag.CHUNK)}
_KEEP = "$keep"
_SPLIT_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")


def dump(value: Any, allowed: Allowlist | None = None) -> Json:
    codec = Codec(allowed or Allowlist(), Blobs())
    return to_json(codec.encode(value, "The step's input", bounded=False), codec.blobs.trees)


def load(value: Json, codec: Codec | None = None) -> Any:
    """What `dump` was given. Without a codec, an object of an unknown or changed class comes as a dict."""
    return (codec or Codec(Allowlist(), Blobs(), lenient=True)).decode(to_tree(value))


def to_json(tree: Tree, blobs: dict[str, Tree]) -> Json:
    if type(tree) is dict:
        if any(key.startswith("$") for key in tree):
            return {"$pairs": [{"$tuple": [key, to_json(item, blobs)]} for key, item in tree.items()]}
        return {key: to_json(item, blobs) for key, item in tree.items()}
    if type(tree) is bytes:
        return {"$bytes": b64encode(tree).decode()}
    if type(tree) is float and not math.isfinite(tree):
        return {"$float": str(tree)}
    if type(tree) is not list:
        return tree
    if tree[0] == Tag.BLOB:
        return to_json(blobs[tree[1]], blobs)
    if tree[0] == Tag.DATA:
        return {f"${tree[1]}": to_json(tree[2], blobs)}
    # JSON would join the two halves of a pair, so such a text stays bytes.
    if tree[0] == Tag.RAW_STR and not _SPLIT_PAIR.search(text := tree[1].decode(errors="surrogatepass")):
        return text
    found = [to_json(item, blobs) for item in items_of(tree, blobs)]
    return found if tree[0] == Tag.LIST else {_NAMES[tree[0]]: found}


def items_of(tree: Tree, blobs: dict[str, Tree]) -> Iterator[Tree]:
    """The items of a list's tree, out of their chunks."""
    for item in (blobs[tree[1]] if tree[0] == Tag.BLOB else tree)[1:]:
        if type(item) is list and item[0] == Tag.CHUNK:
            yield from items_of(blobs[item[1]], blobs)
        else:
            yield item


def to_tree(value: Json) -> Tree:
    """The tree of what `to_json` gave. Raises `ValueError` or `TypeError` for anything else."""
    if type(value) is list:
        return [Tag.LIST, *map(to_tree, value)]
    if type(value) is not dict:
        return value
    name = next(iter(value), "")
    if not name.startswith("$"):
        return {key: to_tree(item) for key, item in value.items()}
    [inner] = value.values()
    if name == "$bytes":
        return b64decode(inner, validate=True)
    if name == "$float":
        return float(inner)
    if name[1:2].isupper() and type(inner) is dict:
        return [Tag.DATA, name[1:], to_tree(inner)]
    if name not in _TAGS or type(inner) is not list:
        raise ValueError(f"{name!r:.40} is no kind of value")
    return [_TAGS[name], *map(to_tree, inner)]


def delta(earlier: Sequence[Json], items: Sequence[Json]) -> Delta:
    """`items` as runs of `earlier`, in their order, and what is new. Equal items should be the same objects."""
    changes: Delta = []
    position = index = 0
    while index < len(items):
        start = next((at for at in range(position, len(earlier)) if earlier[at] is items[index]), None)
        if start is None:
            changes.append(items[index])
            index += 1
            continue
        position = start
        while position < len(earlier) and index < len(items) and earlier[position] is items[index]:
            position, index = position + 1, index + 1
        changes.append({_KEEP: [start, position]})
    return changes


def apply_delta(earlier: Sequence[Json], changes: Delta) -> list[Json]:
    """Raises `ValueError` for runs that overlap, with which a small file could describe an enormous list."""
    items: list[Json] = []
    position = 0
    for change in changes:
        if type(change) is dict and _KEEP in change:
            start, end = change[_KEEP]
            if not position <= start < end <= len(earlier):
                raise ValueError("a list keeps items that the earlier one doesn't have")
            items += earlier[start:end]
            position = end
        else:
            items.append(change)
    return items


def new_items(changes: Delta) -> list[Json]:
    return [change for change in changes if not (type(change) is dict and _KEEP in change)]
