"""The filters and namespace patterns of LangGraph's store."""

import operator
from collections.abc import Callable
from typing import Any

from plait.errors import InvalidArgument, suggest


def _ordered(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], bool]:
    """Numbers, also written as text, compare as numbers; other texts, such as dates, as text."""

    def test(value: Any, bound: Any) -> bool:
        try:
            return bool(compare(float(value), float(bound)))
        except (TypeError, ValueError, OverflowError):
            return isinstance(value, str) and isinstance(bound, str) and compare(value, bound)

    return test


_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "$eq": operator.eq,
    "$ne": operator.ne,
    "$gt": _ordered(operator.gt),
    "$gte": _ordered(operator.ge),
    "$lt": _ordered(operator.lt),
    "$lte": _ordered(operator.le),
}


def matches(value: dict[str, Any], filter: dict[str, Any]) -> bool:
    return all(_fits(value.get(key), wanted) for key, wanted in filter.items())


def _fits(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, dict):
        if not any(str(key).startswith("$") for key in wanted):
            return isinstance(value, dict) and matches(value, wanted)
        if unknown := wanted.keys() - _OPERATORS.keys():
            name = unknown.pop()
            raise InvalidArgument(f"{name!r} is not an operator of filters. {suggest(name, _OPERATORS)}")
        return all(_OPERATORS[name](value, operand) for name, operand in wanted.items())
    if isinstance(wanted, list | tuple):
        return isinstance(value, list) and len(value) == len(wanted) and all(map(_fits, value, wanted))
    return bool(value == wanted)


def has_path(labels: tuple[str, ...], path: tuple[str, ...], at_end: bool) -> bool:
    """Whether a namespace starts, or ends, with a path in which `*` is any label."""
    part = labels[len(labels) - len(path) :] if at_end else labels[: len(path)]
    return len(path) <= len(labels) and all(want in ("*", got) for want, got in zip(path, part, strict=True))
