"""A turn's limits, and the reservations that make them hold when many model calls run at once."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from plait.errors import LimitExceeded, check_count
from plait.sessions.head import Head
from plait.types import UsageMetadata

# What a reply is expected to take, until the run has seen some or `max_output_tokens` says otherwise.
_ASSUMED_REPLY_TOKENS = 4096


@dataclass(frozen=True, slots=True)
class Limits:
    max_steps: int
    max_model_calls: int | None
    max_tokens: int | None

    def __post_init__(self) -> None:
        for name in self.__slots__:
            check_count(name, getattr(self, name), optional=name != "max_steps")


class Budget:
    """What a turn may still spend. The amounts spent are in the head, so they outlast a resume.

    A call in flight reserves what it is expected to use, and further calls wait while the reservations
    take up all that is left. So a fan-out passes its budget by about one call, as a single agent does.
    """

    def __init__(self, limits: Limits, head: Head) -> None:
        self._limits, self._head = limits, head
        self._reserved = self._in_flight = 0
        self._replies = self._reply_tokens = self._longest_reply = 0
        self._settled: asyncio.Event | None = None

    async def reserve(self, prompt_tokens: Callable[[], int], max_output_tokens: int | None) -> int:
        """Wait until a model call may start, and give the reservation to `settle`. Raises `LimitExceeded`."""
        # Also a call that will be refused waits, so that the replies being paid for are stored first.
        while self._in_flight and self._exceeded(self._reserved):
            self._settled = self._settled or asyncio.Event()
            await self._settled.wait()
        if error := self._exceeded(0):
            raise error
        tokens = prompt_tokens() + self._expected_reply(max_output_tokens) if self._limits.max_tokens else 0
        self._head.model_calls += 1
        self._in_flight += 1
        self._reserved += tokens
        return tokens

    def settle(self, reservation: int, usage: UsageMetadata | None) -> None:
        """Replace a reservation with what its call used."""
        self._in_flight -= 1
        self._reserved -= reservation
        if usage:
            self._head.tokens = dict(self._head.usage + usage)
            self._replies += 1
            self._reply_tokens += usage.candidates_token_count
            self._longest_reply = max(self._longest_reply, usage.candidates_token_count)
        if self._settled:
            self._settled.set()
            self._settled = None

    def _expected_reply(self, max_output_tokens: int | None) -> int:
        # The shortest replies come first, so the assumption fades only as more of them arrive.
        mean = ((max_output_tokens or _ASSUMED_REPLY_TOKENS) + self._reply_tokens) // (self._replies + 1)
        return max(mean, self._longest_reply)

    def _exceeded(self, reserved: int) -> LimitExceeded | None:
        limits, head = self._limits, self._head
        for name, limit, used, held in (
            ("max_model_calls", limits.max_model_calls, head.model_calls, 0),
            ("max_tokens", limits.max_tokens, head.tokens.get("total_token_count", 0), reserved),
        ):
            if limit is not None and used + held >= limit:
                return LimitExceeded(
                    f"The run reached {name}={limit} (it used {used}). Raise the Runner's limit and resume."
                )
        return None
