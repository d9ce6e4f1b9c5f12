"""Telling whether two values of a replay differ, and showing how."""

import re
from collections.abc import Iterable, Iterator, Mapping
from difflib import unified_diff

from plait.errors import InvalidArgument
from plait.evals.values import Json

_IGNORED = "<ignored>"
_MAX_LINES = 200
# Where Plait's own words name nodes: before what another speaker said, and before a node's error.
_NAMING = re.compile(
    r"(?<=For context, ).{1,1000}?(?= said:\n)|(?<=Node )'[^']+'(?: in '[^']+')*(?= failed: )"
)
_NAME = re.compile(r"[^/']+")
_MAX_LINE_LENGTH = 2000


class Comparer:
    """Matches of the patterns in `ignore` count as equal, in any text of a value.

    So do the former and current names in `renamed`, as a message's author and where Plait's own words have them.
    """

    def __init__(
        self, ignore: str | re.Pattern[str] | Iterable[str | re.Pattern[str]], renamed: Mapping[str, str]
    ) -> None:
        self._renamed = renamed
        try:
            self._patterns = [
                re.compile(it) for it in ([ignore] if isinstance(ignore, str | re.Pattern) else ignore)
            ]
        except (re.error, TypeError) as error:
            raise InvalidArgument(f"ignore takes regular expressions: {error}.") from None

    def same(self, recorded: Json, replayed: Json) -> bool:
        if recorded == replayed:
            return True
        return bool(self._patterns or self._renamed) and self._masked(recorded) == self._masked(replayed)

    def diff(self, recorded: Json, replayed: Json) -> str:
        before, after = (list(_lines(self._masked(value))) for value in (recorded, replayed))
        lines = list(unified_diff(before, after, "recorded", "replayed", lineterm=""))
        rest = [f"… and {len(lines) - _MAX_LINES:,} more lines"] if len(lines) > _MAX_LINES else []
        return "\n".join([*lines[:_MAX_LINES], *rest])

    def _masked(self, value: Json) -> Json:
        if isinstance(value, str):
            if self._renamed:
                value = _NAMING.sub(lambda found: self._current(found[0]), value)
            for pattern in self._patterns:
                value = pattern.sub(_IGNORED, value)
        elif isinstance(value, list):
            return [self._masked(item) for item in value]
        elif isinstance(value, dict):
            if isinstance(message := value.get("$Content"), dict) and isinstance(message.get("author"), str):
                value = {"$Content": message | {"author": self._current(message["author"])}}
            return {key: self._masked(item) for key, item in value.items()}
        return value

    def _current(self, names: str) -> str:
        return _NAME.sub(lambda name: self._renamed.get(name[0], name[0]), names)


def _lines(value: Json, indent: str = "", label: str = "") -> Iterator[str]:
    """A value as indented lines, with each line of a text on its own, so that a diff points at what changed."""
    if (
        isinstance(value, dict)
        and len(value) == 1
        and (name := next(iter(value)))[:2] == f"${name[1:2].upper()}"
    ):
        # The names of Plait's own classes say nothing that their fields don't.
        value = value[name]
    if value and isinstance(value, dict | list):
        if label:
            yield f"{indent}{label}".rstrip()
        pairs = value.items() if isinstance(value, dict) else (("", item) for item in value)
        for key, item in pairs:
            yield from _lines(
                item, indent + "  " * bool(label), f"{key}: " if isinstance(value, dict) else "- "
            )
        return
    text = value if isinstance(value, str) and value.strip() == value else repr(value)
    for line in text.split("\n"):
        for start in range(0, len(line) or 1, _MAX_LINE_LENGTH):
            yield f"{indent}{label}{line[start : start + _MAX_LINE_LENGTH]}"
            label = " " * len(label)
