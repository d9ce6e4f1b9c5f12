"""A graph's state schema: its keys, how each merges, and what it may hold."""

import inspect
import json
import operator
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from functools import reduce
from types import UnionType
from typing import Annotated, Any

from langgraph.channels import BaseChannel, BinaryOperatorAggregate, LastValue
from langgraph.types import Overwrite
from pydantic import PydanticUserError, TypeAdapter, ValidationError
from typing_extensions import ReadOnly, TypedDict, is_typeddict

from plait.agents.history import turn_start, user_message
from plait.errors import GraphError, InvalidArgument, describe, suggest
from plait.graph.state import State, append_list, as_items, merge_dict, messages_reducer
from plait.runtime.state import Write
from plait.sessions.allowlist import Allowlist
from plait.sessions.blobs import Blobs
from plait.sessions.codec import Codec
from plait.sessions.head import is_state_key
from plait.sessions.keys import STATE_KEY_MESSAGES
from plait.sessions.snapshot import detached, uncopied
from plait.types import explain

Reducer = Callable[[Any, Any], Any]

# Who wrote `last_response` in this run, if anybody did.
ANSWER = "__answer__"
# In a nested graph, the writes so far, for its parent to apply.
WRITES = "__writes__"

BUILT_IN = frozenset(State.__annotations__)
_OWN_REDUCERS = (append_list, merge_dict, messages_reducer)
_QUALIFIERS = (typing.Required, typing.NotRequired, ReadOnly)
_ADDING = (*_OWN_REDUCERS, operator.add)


@dataclass(frozen=True, slots=True)
class Several:
    """More than one update to a key, in one node's result."""

    updates: list[Any]


@dataclass(frozen=True, slots=True)
class Restate:
    """An update to `messages` that puts other text in the user's latest message."""

    text: str


class StateSchema:
    """An `open` schema, that of an agent with no graph around it, takes writes to any key."""

    def __init__(self, schema: type, *, open: bool = False) -> None:
        self.open = open
        self.hints = _hints(State) | _hints(schema)
        self.reducers: dict[str, Reducer] = {}
        self.channels: dict[str, BaseChannel[Any, Any, Any]] = {}
        for key, hint in self.hints.items():
            if not is_state_key(key) or ":" in key:
                raise GraphError(f"{key!r} can't be a state key: it starts with '__' or holds ':'.")
            found = _find_reducer(key, hint)
            if found is None and key in BUILT_IN and (inherited := _find_reducer(key, _hints(State)[key])):
                found = inherited[0], hint
            if found:
                reducer, merged_type = found
                self.reducers[key] = reducer
                self.channels[key] = BinaryOperatorAggregate(
                    _empty_type(merged_type, reducer), _guarded(key, reducer)
                )
            else:
                self.channels[key] = (
                    BinaryOperatorAggregate(Any, _latest) if key in BUILT_IN else LastValue(Any)
                )
        self.channels[ANSWER] = BinaryOperatorAggregate(Any, _latest)
        self.channels[WRITES] = BinaryOperatorAggregate(list, append_list)
        self._users_reducers = {
            key: _guarded(key, reducer)
            for key, reducer in self.reducers.items()
            if reducer not in _OWN_REDUCERS
        }
        # The keys whose reducers only add to them.
        self.growing = {WRITES, *(key for key, reducer in self.reducers.items() if reducer in _ADDING)}
        # Now, so that a session can be given state of these classes before the graph is compiled.
        Allowlist(self.hints.values())

    def for_langgraph(self) -> tuple[Any, Any]:
        """The schema of all channels, and that of the ones that nodes read."""
        channels = {key: Annotated[Any, channel.copy()] for key, channel in self.channels.items()}
        make: Any = TypedDict
        return make("Channels", channels), make("Readable", dict.fromkeys(self.hints, Any))

    def empty_values(self) -> dict[str, Any]:
        return {
            key: copy(self.channels[key].get()) for key in self.reducers if self.channels[key].is_available()
        }

    def writes(self, update: Mapping[str, Any], *, checked: bool = True) -> list[Write]:
        """A node's update as single writes. A wrong one is refused here, where the node can be named."""
        writes: list[Write] = []
        for key, value in update.items():
            if checked and key not in self.hints and not (self.open and is_state_key(str(key))):
                raise GraphError(f"The state has no key {key!r} to write. {suggest(key, self.hints)}")
            for item in value.updates if isinstance(value, Several) else (value,):
                writes.append((key, self._checked(key, item) if checked else item))
        return writes

    def _checked(self, key: str, value: Any) -> Any:
        reducer = self.reducers.get(key)
        if isinstance(value, Overwrite):
            return Overwrite(self._checked(key, value.value)) if reducer else value.value
        try:
            return reducer(None, value) if reducer in _OWN_REDUCERS else value
        except InvalidArgument as error:
            raise GraphError(f"State key {key!r} can't take this update: {error}") from None

    def update(self, writes: Iterable[Write]) -> dict[str, Any]:
        """Writes as one update that has the same effect."""
        return {key: self._folded(key, several.updates) for key, several in as_update(writes).items()}

    def _folded(self, key: str, updates: list[Any]) -> Any:
        reducer = self.reducers.get(key)
        if len(updates) == 1 or reducer is None:
            return updates[-1]
        for index in range(len(updates) - 1, -1, -1):
            if isinstance(updates[index], Overwrite):
                return Overwrite(reduce(_guarded(key, reducer), updates[index + 1 :], updates[index].value))
        if reducer in (append_list, messages_reducer):
            return [item for update in updates for item in as_items(update)]
        return reduce(reducer, updates) if reducer in (merge_dict, operator.add) else Several(updates)

    def apply(self, state: Mapping[str, Any], writes: Iterable[Write]) -> dict[str, Any]:
        """The new value of each key that `writes`, all of one step, change. LangGraph's channels decide."""
        grouped: dict[str, list[Any]] = {}
        for key, value in writes:
            grouped.setdefault(key, []).append(value)
        changed = {}
        for key, values in grouped.items():
            spec = self.channels.get(key) or LastValue(Any)
            channel = spec.from_checkpoint(self.own(key, state[key])) if key in state else spec.copy()
            channel.update(values)
            changed[key] = channel.get()
        return changed

    def own(self, key: str, value: Any) -> Any:
        """`value`, or a copy if the key's reducer is a user's, which may change it in place at any depth."""
        return detached(value) if key in self.reducers and key not in self.growing else uncopied(value)

    def after(self, state: Mapping[str, Any], writes: Iterable[Write]) -> dict[str, Any]:
        """The state after these writes, one by one."""
        return {**state, **self.apply(state, self.writes(self.update(writes), checked=False))}

    def try_out(self, state: Mapping[str, Any], writes: Iterable[Write], codec: Codec) -> None:
        """Raise now, while the node can still be blamed and run again, if a user's reducer spoils a write."""
        for key, value in writes:
            if (merge := self._users_reducers.get(key)) and key in state and not isinstance(value, Overwrite):
                merged = merge(self.own(key, state[key]), value)
                if key not in self.growing:
                    # With blobs of its own: this is not yet the value that the step will store.
                    Codec(codec.allowed, Blobs()).encode(merged, f"State key {key!r}", bounded=False)

    def from_json(self, key: str, value: Any) -> Any:
        """Return a JSON value as the type that is declared for `key`, or raise `InvalidArgument`."""
        if key in self.hints:
            return json_as(self.hints[key], key, value)
        if not self.open:
            raise InvalidArgument(f"The graph's state has no key {key!r}. {suggest(key, self.hints)}")
        return value

    @property
    def can_restate(self) -> bool:
        return self.reducers[STATE_KEY_MESSAGES] is messages_reducer


def json_as(hint: Any, key: str, value: Any) -> Any:
    """Return the JSON value for a state key as the type `hint`, such as a model or a date."""
    try:
        return TypeAdapter(hint).validate_json(json.dumps(value))
    except ValidationError as error:
        raise InvalidArgument(f"State key {key!r} doesn't fit its type: {explain(error):.1000}") from None
    except PydanticUserError:
        # Pydantic doesn't know the type, so there is nothing to convert the value to.
        return value


def _hints(schema: Any) -> dict[str, Any]:
    if not is_typeddict(schema):
        raise GraphError(f"A state schema is a subclass of plait.graph.State, not {schema!r}.")
    try:
        hints = typing.get_type_hints(schema, include_extras=True)
    except NameError as error:
        raise GraphError(
            f"The annotations of {schema.__name__} can't be resolved: {error}. Define it at module level."
        ) from None
    return {
        key: typing.get_args(hint)[0] if typing.get_origin(hint) in _QUALIFIERS else hint
        for key, hint in hints.items()
    }


def _find_reducer(key: str, hint: Any) -> tuple[Reducer, Any] | None:
    """Return a key's reducer and the type that it annotates, wherever in the key's annotation it is."""
    found = list(_reducers_in(key, hint))
    if any(reducer != found[0][0] for reducer, _ in found):
        raise GraphError(
            f"The types of state key {key!r} have different reducers. Annotate their union with one."
        )
    return found[0] if found else None


def _reducers_in(key: str, hint: Any) -> Iterator[tuple[Reducer, Any]]:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated and (reducer := _last_reducer(key, arguments[1:])):
        yield reducer, arguments[0]
    elif origin is Annotated or origin in _QUALIFIERS:
        yield from _reducers_in(key, arguments[0])
    elif origin in (typing.Union, UnionType):
        for member in arguments:
            yield from _reducers_in(key, member)
    elif inner := getattr(origin or hint, "__value__", None) or getattr(hint, "__supertype__", None):
        # A `type` alias, or a NewType.
        yield from _reducers_in(key, inner)


def _last_reducer(key: str, metadata: tuple[Any, ...]) -> Reducer | None:
    """Return the last function of two values among those and other notes, such as a description."""
    last = metadata[-1]
    channels = [item for item in metadata if BaseChannel in getattr(item, "__mro__", type(item).__mro__)]
    if channels or isinstance(last, type):
        raise GraphError(
            f"State key {key!r} is annotated with {(channels or [last])[0]!r}. A reducer is a function of two values."
        )
    reducers = [
        item for item in metadata if callable(item) and not isinstance(item, type) and _takes_two(item)
    ]
    if callable(last) and not reducers:
        raise GraphError(f"The reducer of state key {key!r} must take the current value and an update.")
    return reducers[-1] if reducers else None


def _takes_two(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(None, None)
    except TypeError:
        return False
    except ValueError:
        pass  # A builtin such as `max` has no signature.
    return True


def _empty_type(hint: Any, reducer: Reducer) -> Any:
    """The type whose empty value a key starts with."""
    if reducer in (append_list, messages_reducer):
        return list
    return dict if reducer is merge_dict else hint


def _guarded(key: str, reducer: Reducer) -> Reducer:
    if reducer in _OWN_REDUCERS:
        return _add_or_restate if reducer is messages_reducer else reducer

    def merge(current: Any, update: Any) -> Any:
        try:
            if reducer is operator.add:
                # An optional key may hold `None`.
                return update if current is None else current + update
            # A reducer may change its arguments, which others hold too.
            return reducer(copy(current), detached(update))
        except Exception as error:
            raise GraphError(f"The reducer of state key {key!r} failed: {describe(error)}") from error

    return merge


def as_update(writes: Iterable[Write]) -> dict[str, Several]:
    """Writes by key, for a schema to merge."""
    grouped: dict[str, Several] = {}
    for key, value in writes:
        updates = value.updates if isinstance(value, Several) else (value,)
        grouped.setdefault(key, Several([])).updates.extend(updates)
    return grouped


def _add_or_restate(messages: list[Any], update: Any) -> list[Any]:
    if not isinstance(update, Restate):
        return messages_reducer(messages, update)
    index = turn_start(messages)
    if index is None:
        return messages
    return [*messages[:index], user_message(update.text, messages[index]), *messages[index + 1 :]]


def _latest(current: Any, update: Any) -> Any:
    return update
