"""Encodes values as trees, and decodes them. A value either comes back equal, or is refused when it is written."""

import dataclasses
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from functools import partial
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from langgraph.types import Interrupt, Overwrite, Send, TimeoutPolicy
from pydantic_core import PydanticUndefined

from plait import events, types
from plait.errors import StateError, StorageError
from plait.jsonable import from_numpy
from plait.limits import MAX_VALUE_BYTES, MAX_VALUE_DEPTH
from plait.sessions import objects
from plait.sessions.allowlist import Allowlist, is_genai, name_of
from plait.sessions.blobs import Blobs, Tag, Tree, has_surrogates, top_parts
from plait.sessions.deferred import UnloadedMessage, loaded
from plait.sessions.snapshot import CopyOnReadList, Snapshot

# Plait wraps a user's values in up to this many levels for an update, and as many again for storage.
_WRAPPING_DEPTH = 8
# What each value counts towards `MAX_VALUE_BYTES`, besides the length of a text.
_ITEM_BYTES = 16
_LONG_TEXT = 96
_LONG_LIST = 32

_PLAIT_CLASSES: dict[str, Any] = {
    name: kind
    for module in (types, events)
    for name in module.__all__
    if issubclass(kind := getattr(module, name), types.Data | Enum)
}
# A field that has its default is left out.
_DEFAULTS = {
    kind: types.field_defaults(kind) for kind in _PLAIT_CLASSES.values() if issubclass(kind, types.Data)
}
_NO_DEFAULT = object()
# The fields that are required, or whose default is made anew each time.
_WITHOUT_DEFAULT = {
    kind: {name for name, default in defaults.items() if default is PydanticUndefined}
    for kind, defaults in _DEFAULTS.items()
}
_PHASES = {phase: [Tag.ENUM, "ExecutionPhase", phase.value] for phase in events.ExecutionPhase}
_COLLECTIONS: dict[type, int] = {
    list: Tag.LIST,
    CopyOnReadList: Tag.LIST,
    tuple: Tag.TUPLE,
    set: Tag.SET,
    frozenset: Tag.FROZENSET,
}


class _Unstorable(Exception):
    """Says why a value can't be stored. `Codec.encode` adds which value."""


class UnknownObject(dict[str, Any]):
    """The fields of an object that can't be built. It may have been a set's member or a dict's key."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    # The tree that it was decoded from.
    stored: Tree = None


_NESTED = frozenset({list, dict})
_PLAIN_MAPPINGS = frozenset({dict, Snapshot, UnknownObject})
_FACTORIES = (list, dict, set, int, float, str, bool, tuple)
_MAPPINGS: dict[str, Callable[[Any], Any]] = {
    "OrderedDict": OrderedDict,
    "Counter": Counter,
    **{f"defaultdict {kind.__name__}": partial(defaultdict, kind) for kind in _FACTORIES},
}


class Codec:
    """Encodes and decodes with one allowlist and one session's blobs.

    An object that no longer fits its class raises `ClassChanged`. A `lenient` codec, which is for showing
    what is stored, gives its fields as a dict instead.
    """

    def __init__(self, allowed: Allowlist, blobs: Blobs, *, lenient: bool = False) -> None:
        self.allowed = allowed
        self.blobs = blobs
        self._lenient = lenient
        self._limit = self._room = 0.0

    def encode(self, value: Any, what: str, *, bounded: bool = True, combined: bool = False) -> Tree:
        """Return the tree of `value`, or raise a `StateError` that calls it `what`.

        A `combined` value is one that Plait put together from others, such as the messages of a tool loop.
        The limits then apply to each of those, so that values that were accepted one by one are accepted
        together. A value that is not `bounded` has been accepted before, and may have any size.
        """
        self._limit = self._room = MAX_VALUE_BYTES if bounded else math.inf
        wrappings = combined if bounded else 2
        try:
            return self._encode(value, MAX_VALUE_DEPTH + wrappings * _WRAPPING_DEPTH)
        except _Unstorable as refusal:
            raise StateError(f"{what} can't be stored: {refusal}") from None

    def encode_event(self, data: types.Data) -> Tree:
        """Return the tree of one of Plait's own events, or of a part of one.

        Each step has two events, so this is quicker than `encode`: it passes over the fields that were never set.
        """
        values, fields = data.__dict__, {}
        for name in _WITHOUT_DEFAULT[type(data)] | data.__pydantic_fields_set__:
            kind = type(item := values[name])
            if (
                (kind is str and len(item) <= _LONG_TEXT)
                or kind is float
                or (kind is int and 0 <= item < 2**63)
            ):
                fields[name] = item
            elif kind is events.ExecutionPhase:
                fields[name] = _PHASES[item]
            elif kind in _DEFAULTS:
                if kind is not events.EventActions or any(item.__dict__.values()):
                    fields[name] = self.encode_event(item)
            elif item is not _DEFAULTS[type(data)][name]:
                fields[name] = self.encode(item, "The event", bounded=False)
        return [Tag.DATA, type(data).__name__, fields]

    def _encode(self, value: Any, depth: int) -> Tree:
        """`depth` is how many more levels may follow. Above `MAX_VALUE_DEPTH` lie those of Plait's wrapping."""
        kind = type(value)
        if depth > MAX_VALUE_DEPTH:
            self._room = self._limit
        else:
            self._room -= _ITEM_BYTES + len(value) if kind is str or kind is bytes else _ITEM_BYTES
        if self._room < 0:
            raise _Unstorable(
                f"it is larger than {MAX_VALUE_BYTES >> 20} MiB. Store it elsewhere, and keep its address."
            )
        if kind is str:
            tree = value if value.isascii() else _encode_text(value)
            return tree if len(value) <= _LONG_TEXT else [Tag.BLOB, self.blobs.add(tree)]
        if value is None or kind is bool or kind is float:
            return value
        if kind is int:
            return value if -(2**63) <= value < 2**63 else [Tag.BIG_INT, self._encode(hex(value), depth)]
        if kind is bytes:
            return value if len(value) <= _LONG_TEXT else [Tag.BLOB, self.blobs.add(value)]
        if not depth:
            raise _Unstorable(f"it is nested more than {MAX_VALUE_DEPTH} levels deep, or contains itself.")
        depth -= 1
        encode = self._encode
        if (defaults := _DEFAULTS.get(kind)) is not None:
            fields = {
                name: encode(item, depth)
                for name, item in value.__dict__.items()
                if item is not defaults.get(name, _NO_DEFAULT)
            }
            return [Tag.DATA, kind.__name__, fields]
        if kind is events.ExecutionPhase:
            return _PHASES[value]
        if kind in _PLAIN_MAPPINGS:
            for key in value:
                if not (type(key) is str and key.isascii() and len(key) <= _LONG_TEXT):
                    pairs = ((_plain_key(k), v) for k, v in value.items())
                    return [Tag.PAIRS, *([Tag.TUPLE, encode(k, depth), encode(v, depth)] for k, v in pairs)]
            return {key: encode(item, depth) for key, item in value.items()}
        if (tag := _COLLECTIONS.get(kind)) is not None:
            items = [encode(item, depth) for item in value]
            return [tag, *(top_parts(self.blobs.chunk_levels(items)) if len(items) >= _LONG_LIST else items)]
        return self._encode_object(value, depth)

    def _encode_object(self, value: Any, depth: int) -> Tree:
        kind = type(value)
        if kind in _SCALARS:
            return _SCALARS[kind](value)
        if kind is UnloadedMessage:
            return self._encode(loaded(value), depth + 1)
        if kind is OrderedDict or kind is Counter:
            return [Tag.MAPPING, kind.__name__, self._encode(dict(value), depth + 1)]
        if kind is defaultdict:
            # Any other factory is code, which is never stored. The dict then comes back equal, but plain.
            factory, tree = value.default_factory, self._encode(dict(value), depth + 1)
            return [Tag.MAPPING, f"defaultdict {factory.__name__}", tree] if factory in _FACTORIES else tree
        if kind is Send:
            limits = value.timeout and dataclasses.asdict(value.timeout)
            return [Tag.SEND, value.node, self._encode(value.arg, depth), self._encode(limits, depth)]
        if kind is Overwrite:
            return [Tag.OVERWRITE, self._encode(value.value, depth)]
        if kind is Interrupt:
            return [Tag.INTERRUPT, self._encode(value.value, depth), value.id]
        if isinstance(value, BaseException):
            raise _Unstorable("it is an exception. Store its text.")
        if is_genai(kind) and kind.__name__ in _PLAIT_CLASSES:
            return self._encode(_PLAIT_CLASSES[kind.__name__].model_validate(value), depth)
        fields = {} if isinstance(value, Enum) else objects.fields_of(value)
        if fields is None:
            if hasattr(value, "tolist") and getattr(value, "ndim", None) != 0:
                raise _Unstorable(f"{kind.__name__} would come back as a list. Store its .tolist().")
            if (plain := from_numpy(value)) is not value:
                return self._encode(plain, depth)
            raise _Unstorable(
                f"{kind.__name__} is not plain data, an enum, a dataclass or a pydantic model. "
                "Convert it to one of those."
            )
        if kind not in self.allowed:
            raise _Unstorable(
                f"the state schema doesn't name the class {kind.__name__}. "
                "Annotate a field of the state with it, or store plain data."
            )
        if isinstance(value, Enum):
            return [Tag.ENUM, name_of(kind), self._encode(value.value, depth)]
        return [Tag.RECORD, name_of(kind), self._encode(fields, depth + 1)]

    def decode(self, tree: Tree) -> Any:
        """Return the value of a tree whose blobs are loaded. A class that is not allowed comes as plain data."""
        kind = type(tree)
        if kind is dict:
            return {key: self.decode(item) for key, item in tree.items()}
        if kind is not list:
            return tree
        try:
            return _DECODERS[tree[0]](self, tree)
        except (KeyError, IndexError, TypeError) as error:
            raise StorageError(
                f"The database is damaged: a stored value can't be read ({error!r})."
            ) from error

    def _decode_items(self, tree: Tree) -> list[Any]:
        items = []
        for item in tree[1:]:
            if type(item) not in _NESTED:
                items.append(item)
            elif type(item) is list and item[0] == Tag.CHUNK:
                items += self._decode_items(self.blobs.trees[item[1]])
            else:
                items.append(self.decode(item))
        return items

    def _decode_data(self, tree: Tree) -> Any:
        kind = _PLAIT_CLASSES[tree[1]]
        # An old event's update is only shown, so a class that has changed since must not fail a run.
        codec = Codec(self.allowed, self.blobs, lenient=True) if kind is events.EventActions else self
        fields = codec.decode(tree[2])
        if _WITHOUT_DEFAULT[kind] <= fields.keys() <= _DEFAULTS[kind].keys():
            return types.unchecked(kind, fields)
        return kind.model_construct(**fields)

    def _decode_enum(self, tree: Tree) -> Any:
        kind, value = _PLAIT_CLASSES.get(tree[1]) or self.allowed.find(tree[1]), self.decode(tree[2])
        if kind is None or not issubclass(kind, Enum):
            return value
        try:
            return kind(value)
        except ValueError:
            if self._lenient:
                return value
            raise objects.ClassChanged(kind, f"is {value!r}, which is no longer a {kind.__name__}") from None

    def _decode_record(self, tree: Tree) -> Any:
        # Finding a subclass allows the classes of its fields, so that comes first.
        kind, fields = self.allowed.find(tree[1]), self.decode(tree[2])
        try:
            if kind:
                return objects.build(kind, fields)
        except objects.ClassChanged:
            if not self._lenient:
                raise
        unknown = UnknownObject(objects.plain_fields(fields))
        unknown.stored = tree
        return unknown


def _plain_key(key: Any) -> Any:
    """Libraries name columns and headers with subclasses of `str`, as in a row from SQLAlchemy."""
    return str.__str__(key) if isinstance(key, str) and not isinstance(key, Enum) else key


def _encode_text(value: str) -> Tree:
    return [Tag.RAW_STR, value.encode(errors="surrogatepass")] if has_surrogates(value) else value


def _encode_time(tag: int, value: datetime | time) -> Tree:
    zone: str | float | None = value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None
    if zone is None and (offset := value.utcoffset()) is not None:
        zone = offset.total_seconds()
    return [tag, value.replace(tzinfo=None).isoformat(), value.fold, zone]


def _decode_time(kind: type[datetime] | type[time], tree: Tree) -> datetime | time:
    _, text, fold, zone = tree
    if zone is not None:
        zone = ZoneInfo(zone) if isinstance(zone, str) else timezone(timedelta(seconds=zone))
    return kind.fromisoformat(text).replace(fold=fold, tzinfo=zone)


def _decode_send(node: str, arg: Any, limits: dict[str, Any] | None) -> Send:
    return Send(node, arg, timeout=TimeoutPolicy(**limits) if limits else None)


_SCALARS: dict[type, Callable[[Any], Tree]] = {
    datetime: lambda value: _encode_time(Tag.DATETIME, value),
    time: lambda value: _encode_time(Tag.TIME, value),
    date: lambda value: [Tag.DATE, value.isoformat()],
    timedelta: lambda value: [Tag.TIMEDELTA, value.days, value.seconds, value.microseconds],
    Decimal: lambda value: [Tag.DECIMAL, str(value)],
    UUID: lambda value: [Tag.UUID, value.bytes],
}

_DECODERS: dict[int, Callable[[Codec, Tree], Any]] = {
    Tag.LIST: Codec._decode_items,
    Tag.BLOB: lambda codec, tree: codec.decode(codec.blobs.trees[tree[1]]),
    Tag.DATA: Codec._decode_data,
    Tag.TUPLE: lambda codec, tree: tuple(codec._decode_items(tree)),
    Tag.SET: lambda codec, tree: set(codec._decode_items(tree)),
    Tag.FROZENSET: lambda codec, tree: frozenset(codec._decode_items(tree)),
    Tag.PAIRS: lambda codec, tree: dict(codec._decode_items(tree)),
    Tag.BIG_INT: lambda codec, tree: int(codec.decode(tree[1]), 16),
    Tag.RAW_STR: lambda _, tree: tree[1].decode(errors="surrogatepass"),
    Tag.DATETIME: lambda _, tree: _decode_time(datetime, tree),
    Tag.DATE: lambda _, tree: date.fromisoformat(tree[1]),
    Tag.TIME: lambda _, tree: _decode_time(time, tree),
    Tag.TIMEDELTA: lambda _, tree: timedelta(*tree[1:]),
    Tag.DECIMAL: lambda _, tree: Decimal(tree[1]),
    Tag.UUID: lambda _, tree: UUID(bytes=tree[1]),
    Tag.MAPPING: lambda codec, tree: _MAPPINGS[tree[1]](codec.decode(tree[2])),
    Tag.ENUM: Codec._decode_enum,
    Tag.RECORD: Codec._decode_record,
    Tag.SEND: lambda codec, tree: _decode_send(*codec._decode_items(tree)),
    Tag.OVERWRITE: lambda codec, tree: Overwrite(*codec._decode_items(tree)),
    Tag.INTERRUPT: lambda codec, tree: Interrupt(*codec._decode_items(tree)),
}
