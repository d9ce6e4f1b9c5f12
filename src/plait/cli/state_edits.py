"""The values of `plait sessions fork --set`, converted to the types that the state has."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Union

from plait.cli.loading import load_agent
from plait.errors import InvalidArgument
from plait.graph import State
from plait.graph.root import RootGraph
from plait.graph.schema import BUILT_IN, StateSchema, json_as
from plait.sessions.codec import UnknownObject

# Gives a state key's JSON value as the key's type, or raises `InvalidArgument`.
Convert = Callable[[str, Any], Any]


def parse_edit(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise InvalidArgument(f"--set takes KEY=VALUE, not {text!r}.")
    return key, value


def typed_edits(texts: Mapping[str, str], convert: Convert) -> dict[str, Any]:
    return {key: _typed(key, text, convert) for key, text in texts.items()}


def _typed(key: str, text: str, convert: Convert) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        if text.startswith(("{", "[")):
            raise InvalidArgument(f"The value of {key!r} is not valid JSON: {error}.") from None
        value = text
    try:
        return convert(key, value)
    except InvalidArgument:
        # For a key that holds text, `42` is text.
        with suppress(InvalidArgument):
            return convert(key, text)
        raise


def declared_types(target: str) -> Convert:
    """Convert to the types that the agent in the file `target` declares, as the server does."""
    return RootGraph(load_agent(target)).plan.schema.from_json


def stored_types(state: Mapping[str, Any]) -> Convert:
    """Convert to the types of the values that `state` holds, for when there is no agent to ask."""

    def convert(key: str, value: Any) -> Any:
        if key in BUILT_IN:
            return StateSchema(State).from_json(key, value)
        try:
            return None if value is None else json_as(_type_of(state.get(key), key), key, value)
        except InvalidArgument as error:
            raise InvalidArgument(f"{error}. To go by the declared type, add --agent FILE.") from None

    return convert


def _type_of(value: Any, key: str) -> Any:
    if isinstance(value, UnknownObject):
        raise InvalidArgument(f"State key {key!r} holds an object of a class of yours")
    if isinstance(value, dict):
        # Its entries may be of any type, but building objects among them takes their classes.
        for item in value.values():
            _type_of(item, key)
        return dict[Any, Any]
    for kind in (list, set, frozenset, tuple):
        if isinstance(value, kind):
            items: Any = tuple({_type_of(item, key) for item in value}) or (Any,)
            return kind[(Union[items], ...) if kind is tuple else Union[items]]  # noqa: UP007
    # A key that is declared as a float may well hold a whole number.
    return Any if value is None else int | float if type(value) is int else type(value)
