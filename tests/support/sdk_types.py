"""Checks a request's body against the TypedDicts of a provider's SDK. Unlike pydantic, it allows no other key."""

from collections.abc import Iterable
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Literal, Required, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict


def mismatch(value, kind, extra=()):
    """Where `value` departs from the type `kind`, or `None`. Keys named in `extra` may be anywhere."""
    return _checker(kind)(value, "body", frozenset(extra))


@cache
def _checker(kind):
    """A function that checks values of this type. Reading a type costs far more than checking a value."""
    origin, args = get_origin(kind), get_args(kind)
    if origin in (Required, Annotated):
        return _checker(args[0])
    if origin in (Union, UnionType):
        return _union([_checker(option) for option in args])
    if origin is Literal:
        return lambda value, path, _: None if value in args else f"{path}: Input should be one of {args}"
    if is_typeddict(kind):
        return _typed_dict(kind)
    if origin and origin is not dict and issubclass(origin, Iterable):
        return _list(_checker(args[0]))
    plain = {float: (int, float), None: NoneType}.get(kind, dict if origin is dict else kind)
    is_plain = origin in (None, dict)
    return lambda value, path, _: None if is_plain and isinstance(value, plain) else f"{path}: wrong tag"


def _union(options):
    def check(value, path, extra):
        problems = []
        for option in options:
            if not (problem := option(value, path, extra)):
                return None
            problems.append(problem)
        # The option that matched best has the most to say.
        return max(problems, key=lambda it: (not it.endswith("tag"), it.count("."), "unsupported" in it))

    return check


def _typed_dict(kind):
    # Read on first use, since a type may contain itself.
    @cache
    def fields():
        hints = get_type_hints(kind, include_extras=True)
        required = {name for name, hint in hints.items() if get_origin(hint) is Required}
        return {name: _checker(hint) for name, hint in hints.items()}, required

    def check(value, path, extra):
        if not isinstance(value, dict):
            return f"{path}: wrong tag"
        checkers, required = fields()
        for tag in ("type", "role"):
            if tag in value and tag in checkers and checkers[tag](value[tag], path, extra):
                return f"{path}: wrong tag"
        if unknown := value.keys() - checkers.keys() - extra:
            return f"'{path}' : property '{min(unknown)}' is unsupported"
        if missing := required - value.keys():
            return f"{path}.{min(missing)}: Field required"
        problems = (checkers[key](it, f"{path}.{key}", extra) for key, it in value.items() if key in checkers)
        return next(filter(None, problems), None)

    return check


def _list(item):
    def check(value, path, extra):
        if not isinstance(value, list):
            return f"{path}: wrong tag"
        return next(filter(None, (item(it, f"{path}.{n}", extra) for n, it in enumerate(value))), None)

    return check
