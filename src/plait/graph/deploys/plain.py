"""Stored values as the plain data that `migrate` gets, and what it gives as the declared classes again."""

from collections.abc import Callable
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from plait.errors import StateError
from plait.sessions import objects
from plait.sessions.codec import Codec, UnknownObject
from plait.types import Data, explain


class PlainCopy:
    """Copies values with each object as a dict, and knows those dicts again if they come back unchanged."""

    def __init__(self) -> None:
        # By a dict's id: the dict, which must stay alive for that, and the object that it stands for.
        self._origins: dict[int, tuple[dict[str, Any], Any]] = {}

    def of(self, value: Any) -> Any:
        copy = _dump(value) if isinstance(value, Data) else _map(self.of, value)
        if isinstance(value, Data | UnknownObject):
            self._origins[id(copy)] = (copy, value)
        return copy

    def restore(self, value: Any) -> Any:
        _, origin = self._origins.get(id(value), (None, None))
        if isinstance(origin, Data) and value == _dump(origin):
            return origin
        restored = _map(self.restore, value)
        return origin if origin is not None and restored == origin else restored


def as_declared(hint: Any, key: str, value: Any, codec: Codec) -> Any:
    """Return the value for a state key as the type `hint`, or raise `StateError`."""
    lenient = Codec(codec.allowed, codec.blobs, lenient=True)

    def build(item: Any) -> Any:
        # An object that was left alone keeps its own class, and is not validated a second time.
        if isinstance(item, UnknownObject) and item.stored:
            return lenient.decode(item.stored)
        return _map(build, item)

    given = build(value)
    try:
        typed = TypeAdapter(hint).validate_python(given, by_name=True)
    except ValidationError as error:
        raise StateError(f"State key {key!r} doesn't fit its type: {explain(error):.1000}") from None
    except PydanticUserError:
        # Pydantic doesn't know the type, so there is nothing to convert the value to.
        typed = given
    _check_renames(given, typed, codec)
    return typed


def _check_renames(given: Any, typed: Any, codec: Codec) -> None:
    """Refuse a field that still has its old name. Validation would drop it, and use the new one's default."""
    if isinstance(typed, UnknownObject) and typed.stored:
        codec.decode(typed.stored)
    elif isinstance(given, dict):
        fields = typed if isinstance(typed, dict) else objects.fields_of(typed) or {}
        if fields and fields is not typed and not isinstance(typed, Data):
            objects.build(type(typed), given)
        for name in given.keys() & fields.keys():
            _check_renames(given[name], fields[name], codec)
    elif isinstance(given, list | tuple) and isinstance(typed, list | tuple):
        for pair in zip(given, typed, strict=False):
            _check_renames(*pair, codec)


def _dump(data: Data) -> dict[str, Any]:
    return data.model_dump(exclude_none=True)


def _map(change: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (dict, UnknownObject):
        return {key: change(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(change, value))
    return value.copy() if isinstance(value, set | dict) else value
