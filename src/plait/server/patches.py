"""Changing one field inside a state's value from JSON, so that the other fields keep their types."""

from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any, Self
from uuid import UUID

from pydantic import Field, PydanticUserError, StrictInt, TypeAdapter, ValidationError, model_validator

from plait.errors import InvalidArgument
from plait.limits import MAX_VALUE_DEPTH
from plait.server.bodies import Body
from plait.sessions.objects import fields_of
from plait.types import explain

# JSON gives these as text or as whole numbers.
_LOST_IN_JSON = (date, time, timedelta, Decimal, UUID, Enum, float)


class Patch(Body):
    """Set or remove what is at `path`: a state key, and then fields of dicts and objects or positions in lists.

    The position after a list's last item appends to it.
    """

    path: list[str | StrictInt] = Field(min_length=2, max_length=MAX_VALUE_DEPTH, fail_fast=True)
    value: Any = None
    remove: bool = Field(False, strict=True)

    @model_validator(mode="after")
    def _does_one_thing(self) -> Self:
        if self.remove == ("value" in self.model_fields_set):
            raise ValueError("A patch has either a value or remove.")
        return self

    @property
    def key(self) -> str:
        return str(self.path[0])

    def apply(self, value: Any, hint: Any) -> Any:
        """Return the key's `value` with this change, as the type `hint`."""
        try:
            return _as_type(hint, self._within(value, 1))
        except ValidationError as error:
            raise InvalidArgument(
                f"State key {self.key!r} doesn't fit its type: {explain(error):.1000}"
            ) from None

    def _within(self, value: Any, depth: int) -> Any:
        step, is_last = self.path[depth], depth == len(self.path) - 1
        fields = fields_of(value)
        items: Any
        if fields is not None:
            items = {name: item for name, item in fields.items() if not name.startswith("__pydantic")}
            exists = step in items
        elif isinstance(value, dict):
            items = value.copy()
            # JSON shows every key as text.
            step = next((key for key in items if step in (key, str(key))), step)
            exists = step in items
        elif isinstance(value, list | tuple) and isinstance(step, int) and 0 <= step <= len(value):
            items, exists = list(value), step < len(value)
        else:
            raise self._missing(depth)
        if not exists and (fields is not None or self.remove or not is_last):
            raise self._missing(depth)
        if not is_last:
            items[step] = self._within(items[step], depth + 1)
        elif self.remove:
            del items[step]
        elif isinstance(items, list) and not exists:
            items.append(self.value)
        else:
            items[step] = _like(items[step], self.value) if exists else self.value
        if fields is not None:
            return _as_type(type(value), items)
        return tuple(items) if isinstance(value, tuple) else items

    def _missing(self, depth: int) -> InvalidArgument:
        return InvalidArgument(f"The state has nothing at {self.path[: depth + 1]!r:.300}.")


def _as_type(hint: Any, value: Any) -> Any:
    try:
        return TypeAdapter(hint).validate_python(value, by_name=True)
    except PydanticUserError:
        # Pydantic doesn't know the type, so there is nothing to convert the value to.
        return value


def _like(old: Any, new: Any) -> Any:
    """Return `new` as the type of `old`, if JSON can't express that type and `new` is its JSON form."""
    if isinstance(old, _LOST_IN_JSON) and (type(new) is int if type(old) is float else type(new) is str):
        with suppress(ValidationError):
            return _as_type(type(old), new)
    return new
