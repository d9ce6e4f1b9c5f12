"""Checks a request's body against the TypedDicts of a provider's SDK. Unlike pydantic, it allows no other key."""

from collections.abc import Iterable
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Literal, Required, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict


@cache
def _fields(kind):
    hints = get_type_hints(kind, include_extras=True)
    return hints, {name for name, hint in hints.items() if get_origin(hint) is Required}


def mismatch(value, kind, path="body", extra=()):
    """Where `value` departs from the type `kind`, or `None`. Keys named in `extra` may be anywhere."""
    origin, args = get_origin(kind), get_args(kind)
    if origin in (Required, Annotated):
        return mismatch(value, args[0], path, extra)
    if origin in (Union, UnionType):
        problems = []
        for option in args:
            if not (problem := mismatch(value, option, path, extra)):
                return None
            problems.append(problem)
        # The option that matched best has the most to say.
        return max(problems, key=lambda it: (not it.endswith("tag"), it.count("."), "unsupported" in it))
    if origin is Literal:
        return None if value in args else f"{path}: Input should be one of {args}"
    if is_typeddict(kind) and isinstance(value, dict):
        hints, required = _fields(kind)
        for tag in {"type", "role"} & value.keys() & hints.keys():
            if mismatch(value[tag], hints[tag]):
                return f"{path}: wrong tag"
        if unknown := sorted(value.keys() - hints.keys() - set(extra)):
            return f"'{path}' : property '{unknown[0]}' is unsupported"
        if missing := sorted(required - value.keys()):
            return f"{path}.{missing[0]}: Field required"
        problems = (
            mismatch(it, hints[key], f"{path}.{key}", extra) for key, it in value.items() if key in hints
        )
        return next(filter(None, problems), None)
    if origin and origin is not dict and issubclass(origin, Iterable) and isinstance(value, list):
        problems = (mismatch(it, args[0], f"{path}.{n}", extra) for n, it in enumerate(value))
        return next(filter(None, problems), None)
    plain = {float: (int, float), None: NoneType}.get(kind, dict if origin is dict else kind)
    fits = (origin in (None, dict)) and not is_typeddict(kind) and isinstance(value, plain)
    return None if fits else f"{path}: wrong tag"
