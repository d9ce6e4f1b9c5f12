"""A clock that a test can move."""

from datetime import UTC, datetime, timedelta
from typing import Self

from plait import clock
from plait.errors import InvalidArgument


class Clock:
    """Moves the time by which this process's runs sleep, deadlines pass and schedules fire, inside `with`.

    It begins at `start`, a time with a zone, or else now, and keeps running. Leases and Temporal keep real time.
    """

    def __init__(self, start: datetime | None = None) -> None:
        if start is not None and start.utcoffset() is None:
            raise InvalidArgument(f"The time {start} has no zone. Give it a tzinfo, such as datetime.UTC.")
        self._start, self._moved = start, 0.0

    def __enter__(self) -> Self:
        if self._start:
            self._move(self._start.timestamp() - clock.now())
        return self

    def __exit__(self, *_: object) -> None:
        self._move(-self._moved)

    def now(self) -> datetime:
        """The time that runs go by, in UTC."""
        return datetime.fromtimestamp(clock.now(), UTC)

    def advance(self, duration: float | timedelta = 0, **units: float) -> None:
        """Go forward by seconds, by a timedelta, or by its units, as in `days=7`. Then call `run_due`."""
        length = duration if isinstance(duration, timedelta) else timedelta(seconds=duration)
        self._move((length + timedelta(**units)).total_seconds())

    def _move(self, seconds: float) -> None:
        self._moved += seconds
        clock.shift(seconds)
