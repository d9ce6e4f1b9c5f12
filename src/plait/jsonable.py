"""Any value of a state or an event as plain JSON data, to show or to send. This is not how it is stored."""

import dataclasses
import json
import math
import sys
from collections.abc import Mapping
from enum import Enum
from typing import Any

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, to_jsonable_python

__all__: list[str] = []


def jsonable(value: Any) -> Any:
    """Bytes become base64, NaN and infinities text, and half of a surrogate pair U+FFFD.

    Objects become dicts, without their fields that are `None`.
    """
    if isinstance(value, Enum):
        return jsonable(value.value)
    if isinstance(value, str):
        return (
            value if value.isascii() else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        )
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, int) and value.bit_length() > 4096:
        # Python refuses to print this many decimal digits.
        return hex(value)
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, BaseModel):
        return {name: jsonable(item) for name, item in value if item is not None}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {name: jsonable(item) for name, item in fields if item is not None}
    if isinstance(value, Mapping):
        return {as_text(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        # A subclass of list may copy the items that it yields.
        return [jsonable(item) for item in (list.__iter__(value) if isinstance(value, list) else value)]
    if (plain := from_numpy(value)) is not value:
        return jsonable(plain)
    return to_jsonable_python(value, bytes_mode="base64", fallback=repr)


def exact_json(value: Any) -> Any:
    """Return a value as JSON data, with every field of its objects, or raise `ValueError` if it has no JSON form."""

    def fallback(unknown: Any) -> Any:
        if (plain := from_numpy(unknown)) is unknown:
            raise PydanticSerializationError(f"it holds a value of type {type(unknown).__name__}")
        return plain

    try:
        plain = _with_plain_keys(value)
        return to_jsonable_python(plain, bytes_mode="base64", inf_nan_mode="strings", fallback=fallback)
    except (PydanticSerializationError, TypeError) as error:
        raise ValueError(str(error)) from None
    except RecursionError:
        raise ValueError("it contains itself, or is nested too deeply") from None


def full_json(value: Any) -> Any:
    """As `jsonable`, but objects keep their fields that are `None`, so that their classes can read them again."""
    try:
        return jsonable(exact_json(value))
    except ValueError:
        return jsonable(value)


def _with_plain_keys(value: Any) -> Any:
    """Pydantic takes a lone surrogate in a text, but not in a key."""
    if isinstance(value, dict):
        return {
            jsonable(key) if isinstance(key, str) else from_numpy(key): _with_plain_keys(item)
            for key, item in value.items()
        }
    return list(map(_with_plain_keys, value)) if isinstance(value, list) else value


def from_numpy(value: Any) -> Any:
    """Return a numpy scalar or array as Python's own value or list, and anything else as it is."""
    # A value can only be numpy's if something has imported numpy.
    numpy = sys.modules.get("numpy")
    if numpy is None or not isinstance(value, numpy.ndarray | numpy.generic):
        return value
    kind = value.dtype.kind
    if kind in "Mm" and numpy.datetime_data(value.dtype)[0] in ("ns", "ps", "fs", "as"):
        # `tolist` would give a bare number, since Python's times end at microseconds.
        value = value.astype(f"{kind}8[us]")
    # `tolist` would leave a long double as it is.
    return (value.astype({"f": float, "c": complex}[kind]) if kind in "fc" else value).tolist()


def as_text(value: Any) -> str:
    """Text as it is, and anything else as JSON."""
    plain = jsonable(value)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
