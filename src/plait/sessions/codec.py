"""Values to trees and back. What is accepted comes back equal; anything else is refused at write."""

import dataclasses
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from functools import partial
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from langgraph.types import Interrupt, Overwrite, Send, TimeoutPolicy
from pydantic import BaseModel

from plait import events, types
from plait.errors import StateError, StorageError
from plait.sessions.allowlist import Allowlist, is_genai, is_named_tuple, name_of
from plait.sessions.blobs import FAN_OUT, Blobs, Tag, Tree
from plait.sessions.snapshot import Snapshot

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 64
# Plait wraps a user's values in a few levels of its own.
_OWN_DEPTH = MAX_DEPTH + 8
_ITEM_BYTES = 16
_LONG_TEXT = 96
_LONG_LIST = 32
_PRIVATE = "__pydantic_private__"
_UNSET = "__pydantic_unset__"

_OWN: dict[str, Any] = {
    name: kind
    for module in (types, events)
    for name in module.__all__
    if issubclass(kind := getattr(module, name), types.Data | Enum)
}
_REQUIRED = object()
# A field that has its default is left out.
_DEFAULTS: dict[type, dict[str, Any]] = {
    kind: {name: field.default for name, field in kind.model_fields.items()}
    for kind in _OWN.values()
    if issubclass(kind, types.Data)
}
_PHASES = {phase: [Tag.ENUM, "ExecutionPhase", phase.value] for phase in events.ExecutionPhase}
_COLLECTIONS: dict[type, int] = {list: Tag.LIST, tuple: Tag.TUPLE, set: Tag.SET, frozenset: Tag.FROZENSET}


class _Refused(Exception):
    pass


class _Fields(dict[str, Any]):
    """An object whose class is not allowed. It may have been a set's member or a dict's key."""

    __hash__ = object.__hash__  # type: ignore[assignment]


_PLAIN_MAPPINGS = frozenset({dict, Snapshot, _Fields})
_FACTORIES = (list, dict, set, int, float, str, bool, tuple)
_MAPPINGS: dict[str, Callable[[Any], Any]] = {
    "OrderedDict": OrderedDict,
    "Counter": Counter,
    **{f"defaultdict {kind.__name__}": partial(defaultdict, kind) for kind in _FACTORIES},
}


class Codec:
    """Encodes and decodes with one allowlist and one session's blobs."""

    def __init__(self, allowed: Allowlist, blobs: Blobs) -> None:
        self.allowed = allowed
        self.blobs = blobs
        self._room = 0.0

    def encode(self, value: Any, what: str, *, bounded: bool = True) -> Tree:
        """The tree of `value`. `what` names it in the error if it can't be stored."""
        self._room = MAX_BYTES if bounded else math.inf
        try:
            return self._encode(value, MAX_DEPTH if bounded else _OWN_DEPTH)
        except _Refused as refusal:
            raise StateError(f"{what} can't be stored: {refusal}") from None

    def encode_event(self, event: events.Event) -> Tree:
        """The tree of one of Plait's own events. Those of `events.node_event`, two a step, take a short cut."""
        if type(event.execution) is not events.NodeExecutionMetadata or event.private_to:
            return self.encode(event, "The event", bounded=False)
        facts = {name: item for name, item in event.execution.__dict__.items() if item is not None}
        facts["phase"] = _PHASES[facts["phase"]]
        fields = {
            "id": event.id,
            "invocation_id": event.invocation_id,
            "author": event.author,
            "timestamp": event.timestamp,
            "seq": event.seq,
            "execution": [Tag.DATA, "NodeExecutionMetadata", facts],
        }
        # Ids and names are known to be plain text. These may hold anything.
        for name in facts.keys() & {"error", "node_description"}:
            facts[name] = self.encode(facts[name], "The event", bounded=False)
        if event.branch:
            fields["branch"] = self.encode(event.branch, "The event")
        if delta := event.actions.state_delta:
            fields["actions"] = [
                Tag.DATA,
                "EventActions",
                {"state_delta": self.encode(delta, "The event", bounded=False)},
            ]
        return [Tag.DATA, "Event", fields]

    def _encode(self, value: Any, depth: int) -> Tree:
        kind = type(value)
        self._room -= _ITEM_BYTES + len(value) if kind is str or kind is bytes else _ITEM_BYTES
        if self._room < 0:
            raise _Refused(
                f"it is larger than {MAX_BYTES >> 20} MiB. Store it elsewhere, and keep its address."
            )
        if kind is str:
            tree = value if value.isascii() else _text(value)
            return tree if len(value) <= _LONG_TEXT else [Tag.BLOB, self.blobs.add(tree)]
        if value is None or kind is bool or kind is float:
            return value
        if kind is int:
            return value if -(2**63) <= value < 2**63 else [Tag.BIG_INT, self._encode(hex(value), depth)]
        if kind is bytes:
            return value if len(value) <= _LONG_TEXT else [Tag.BLOB, self.blobs.add(value)]
        if not depth:
            raise _Refused(f"it is nested more than {MAX_DEPTH} levels deep, or contains itself.")
        depth -= 1
        encode = self._encode
        if (defaults := _DEFAULTS.get(kind)) is not None:
            fields = {
                name: encode(item, depth)
                for name, item in value.__dict__.items()
                if item is not defaults.get(name, _REQUIRED)
            }
            return [Tag.DATA, kind.__name__, fields]
        if kind is events.ExecutionPhase:
            return _PHASES[value]
        if kind in _PLAIN_MAPPINGS:
            if all(type(key) is str and key.isascii() and len(key) <= _LONG_TEXT for key in value):
                return {key: encode(item, depth) for key, item in value.items()}
            return [Tag.PAIRS, *([Tag.TUPLE, encode(k, depth), encode(v, depth)] for k, v in value.items())]
        if (tag := _COLLECTIONS.get(kind)) is not None:
            items = [encode(item, depth) for item in value]
            return [tag, *(self._chunks(items) if len(items) >= _LONG_LIST else items)]
        return self._encode_object(value, depth)

    def _chunks(self, items: list[Tree]) -> list[Tree]:
        """A long list's parts. It may be stored again with more in it, as a `Send` of the whole state is."""
        if len(items) < FAN_OUT:
            return items
        full = len(items) // FAN_OUT * FAN_OUT
        chunks = [self.blobs.chunk(items[start : start + FAN_OUT]) for start in range(0, full, FAN_OUT)]
        return [*self._chunks(chunks), *items[full:]]

    def _encode_object(self, value: Any, depth: int) -> Tree:
        kind = type(value)
        if kind in _SCALARS:
            return _SCALARS[kind](value)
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
            raise _Refused("it is an exception. Store its text.")
        if is_genai(kind) and kind.__name__ in _OWN:
            return self._encode(_OWN[kind.__name__].model_validate(value), depth)
        fields = _fields(value)
        if fields is None:
            raise _Refused(f"{kind.__name__} is not plain data, an enum, a dataclass or a pydantic model.")
        if kind not in self.allowed:
            raise _Refused(
                f"the state schema doesn't name the class {kind.__name__}. "
                "Annotate a field of the state with it, or store plain data."
            )
        if isinstance(value, Enum):
            return [Tag.ENUM, name_of(kind), self._encode(value.value, depth)]
        return [Tag.RECORD, name_of(kind), self._encode(fields, depth + 1)]

    def decode(self, tree: Tree) -> Any:
        """The value of a tree whose blobs are loaded. A class that is not allowed comes as plain data."""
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

    def _items(self, tree: Tree) -> Iterator[Any]:
        for item in tree[1:]:
            if type(item) is list and item[0] == Tag.CHUNK:
                yield from self._items(self.blobs.trees[item[1]])
            else:
                yield self.decode(item)

    def _enum(self, tree: Tree) -> Any:
        kind, value = _OWN.get(tree[1]) or self.allowed.find(tree[1]), self.decode(tree[2])
        if kind is None or not issubclass(kind, Enum):
            return value
        try:
            return kind(value)
        except ValueError:
            raise StateError(f"The session holds {value!r}, which is no longer a {kind.__name__}.") from None

    def _record(self, tree: Tree) -> Any:
        kind, fields = self.allowed.find(tree[1]), self.decode(tree[2])
        if kind:
            return _build(kind, fields)
        fields.pop(_UNSET, None)
        return _Fields(fields)


def _text(value: str) -> Tree:
    try:
        value.encode()
    except UnicodeEncodeError:
        return [Tag.RAW_STR, value.encode(errors="surrogatepass")]
    return value


def _clock(tag: int, value: datetime | time) -> Tree:
    zone: str | float | None = value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None
    if zone is None and (offset := value.utcoffset()) is not None:
        zone = offset.total_seconds()
    return [tag, value.replace(tzinfo=None).isoformat(), value.fold, zone]


def _read_clock(kind: type[datetime] | type[time], tree: Tree) -> datetime | time:
    _, text, fold, zone = tree
    if zone is not None:
        zone = ZoneInfo(zone) if isinstance(zone, str) else timezone(timedelta(seconds=zone))
    return kind.fromisoformat(text).replace(fold=fold, tzinfo=zone)


def _fields(value: Any) -> dict[str, Any] | None:
    """What an object is made of, or `None` if it is not of a kind that can be stored."""
    if isinstance(value, Enum):
        return {}
    if isinstance(value, BaseModel):
        unset = [name for name in type(value).model_fields if name not in value.model_fields_set]
        hidden = {_PRIVATE: value.__pydantic_private__, _UNSET: unset}
        return dict(value) | {name: item for name, item in hidden.items() if item}
    if is_named_tuple(type(value)):
        return dict(value._asdict())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _build(kind: Any, fields: dict[str, Any]) -> Any:
    """An object with these fields. Validators ran when it was first made, and might change it again."""
    if issubclass(kind, BaseModel):
        private, unset = fields.pop(_PRIVATE, None), fields.pop(_UNSET, ())
        model = kind.model_construct(set(fields.keys() - unset), **fields)
        # `model_construct` prefers aliases, and one field's alias may be another's name.
        model.__dict__.update({name: fields[name] for name in kind.model_fields if name in fields})
        if private:
            object.__setattr__(model, _PRIVATE, private)
        return model
    if is_named_tuple(kind):
        return kind(**{name: fields[name] for name in kind._fields if name in fields})
    record = object.__new__(kind)
    for field in dataclasses.fields(kind):
        if field.name in fields:
            object.__setattr__(record, field.name, fields[field.name])
        elif field.default_factory is not dataclasses.MISSING:
            object.__setattr__(record, field.name, field.default_factory())
        elif field.default is not dataclasses.MISSING:
            object.__setattr__(record, field.name, field.default)
    return record


def _send(node: str, arg: Any, limits: dict[str, Any] | None) -> Send:
    return Send(node, arg, timeout=TimeoutPolicy(**limits) if limits else None)


_SCALARS: dict[type, Callable[[Any], Tree]] = {
    datetime: lambda value: _clock(Tag.DATETIME, value),
    time: lambda value: _clock(Tag.TIME, value),
    date: lambda value: [Tag.DATE, value.isoformat()],
    timedelta: lambda value: [Tag.TIMEDELTA, value.days, value.seconds, value.microseconds],
    Decimal: lambda value: [Tag.DECIMAL, str(value)],
    UUID: lambda value: [Tag.UUID, value.bytes],
}

_DECODERS: dict[int, Callable[[Codec, Tree], Any]] = {
    Tag.LIST: lambda codec, tree: list(codec._items(tree)),
    Tag.BLOB: lambda codec, tree: codec.decode(codec.blobs.trees[tree[1]]),
    Tag.DATA: lambda codec, tree: _OWN[tree[1]].model_construct(**codec.decode(tree[2])),
    Tag.TUPLE: lambda codec, tree: tuple(codec._items(tree)),
    Tag.SET: lambda codec, tree: set(codec._items(tree)),
    Tag.FROZENSET: lambda codec, tree: frozenset(codec._items(tree)),
    Tag.PAIRS: lambda codec, tree: dict(codec._items(tree)),
    Tag.BIG_INT: lambda codec, tree: int(codec.decode(tree[1]), 16),
    Tag.RAW_STR: lambda _, tree: tree[1].decode(errors="surrogatepass"),
    Tag.DATETIME: lambda _, tree: _read_clock(datetime, tree),
    Tag.DATE: lambda _, tree: date.fromisoformat(tree[1]),
    Tag.TIME: lambda _, tree: _read_clock(time, tree),
    Tag.TIMEDELTA: lambda _, tree: timedelta(*tree[1:]),
    Tag.DECIMAL: lambda _, tree: Decimal(tree[1]),
    Tag.UUID: lambda _, tree: UUID(bytes=tree[1]),
    Tag.MAPPING: lambda codec, tree: _MAPPINGS[tree[1]](codec.decode(tree[2])),
    Tag.ENUM: Codec._enum,
    Tag.RECORD: Codec._record,
    Tag.SEND: lambda codec, tree: _send(*codec._items(tree)),
    Tag.OVERWRITE: lambda codec, tree: Overwrite(*codec._items(tree)),
    Tag.INTERRUPT: lambda codec, tree: Interrupt(*codec._items(tree)),
}
