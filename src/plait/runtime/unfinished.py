"""Reads from the journal the messages that nodes which never finished leave to the history."""

import re
from collections.abc import Iterable

from plait.runtime.run import Run, enclosing, is_within
from plait.sessions.journal import UNFINISHED
from plait.sessions.values import Values
from plait.types import Content


def unfinished_messages(run: Run, values: Values, path: str, but: Iterable[str] = ()) -> list[Content]:
    """What `Scope.keep_if_unfinished` was given at `path` or within it, outside the paths `but`, in order.

    Without these, the next turn's model would not know of a refund that was paid before a failure.
    """
    skipped = tuple(f"{other}/" for other in but)
    found = {
        at: values.codec.decode(tree)
        for at, key, tree in run.journal
        if key == UNFINISHED and is_within(at, path) and not f"{at}/".startswith(skipped)
    }
    in_order = _in_order({at: time for at, (time, _) in found.items()})
    return [message for at in in_order for message in found[at][1]]


def _in_order(times: dict[str, int]) -> list[str]:
    """Paths by their times, but parallel nodes and tool calls by their names: timing differs from run to run."""

    def group(place: str) -> str:
        outer, _, segment = place.rpartition("/")
        return f"{outer}/*" if segment.startswith("#") or outer.rpartition("/")[2].isdigit() else place

    began: dict[str, int] = {}
    for path in sorted(times, key=times.__getitem__):
        for place in enclosing(path):
            began.setdefault(group(place), times[path])

    def position(path: str) -> list[tuple[int, str]]:
        places = [(began[group(it)], re.sub(r"\d+", lambda n: n[0].zfill(9), it)) for it in enclosing(path)]
        return [*reversed(places), (times[path], "~")]

    return sorted(times, key=position)
