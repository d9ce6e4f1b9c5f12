"""The time by which runs sleep, deadlines pass and schedules fire. A test can move it with `testing.Clock`."""

import time
from datetime import timedelta

from plait.errors import InvalidArgument

__all__: list[str] = []

_LONGEST = timedelta.max.total_seconds()

_offset = 0.0


def now() -> float:
    """Seconds since the epoch."""
    return time.time() + _offset


def shift(seconds: float) -> None:
    global _offset
    _offset += seconds


def as_seconds(duration: object, what: str) -> float:
    """The length of a duration, which is a number of seconds or a timedelta. `what` names it in the error."""
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(seconds, bool) or not (isinstance(seconds, int | float) and abs(seconds) <= _LONGEST):
        raise InvalidArgument(f"{what} is a number of seconds or a timedelta, not {duration!r:.60}.")
    return seconds
