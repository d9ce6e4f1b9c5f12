"""The time by which runs sleep, deadlines pass and schedules fire. A test can move it with `testing.Clock`."""

import time

__all__: list[str] = []

_offset = 0.0


def now() -> float:
    """Seconds since the epoch."""
    return time.time() + _offset


def shift(seconds: float) -> None:
    global _offset
    _offset += seconds
