"""A runner's limits, and the reservations that make a turn's budget hold when many model calls run at once."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass, field

from plait.errors import InvalidArgument, LimitExceeded, check_count
from plait.models import LlmRequest, LlmResponse, Model
from plait.runtime.prices import Prices, is_amount
from plait.sessions.head import Head
from plait.types import Content, UsageMetadata

# What a reply is taken to need, unless `max_output_tokens` or other replies say otherwise.
_ASSUMED_REPLY_TOKENS = 4096
# How many further calls of a fan-out are judged by each one that has finished.
_CALLS_PER_SAMPLE = 3


@dataclass(frozen=True, slots=True)
class Limits:
    """What a `Runner` holds its runs to. `models` are those that its agent is known to call."""

    max_steps: int
    max_model_calls: int | None
    max_tokens: int | None
    max_cost: float | None
    max_parallel: int | None
    max_parallel_model_calls: int | None
    prices: Prices
    models: Sequence[Model]
    _slots: dict[asyncio.AbstractEventLoop, asyncio.Semaphore] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        check_count("max_steps", self.max_steps)
        for name in ("max_model_calls", "max_tokens", "max_parallel", "max_parallel_model_calls"):
            check_count(name, getattr(self, name), optional=True)
        if self.max_cost is not None:
            if not (is_amount(self.max_cost) and self.max_cost):
                raise InvalidArgument(f"max_cost must be a number of dollars above 0, not {self.max_cost!r}.")
            # The others need the table of prices, and are checked before a run's first model call.
            self.prices.require(filter(self.prices.is_loaded, self.models))

    def model_slot(self) -> AbstractAsyncContextManager[None]:
        """Held only while a request is out, never while tools or nested agents run, so it can't deadlock."""
        if self.max_parallel_model_calls is None:
            return nullcontext()
        if (loop := asyncio.get_running_loop()) not in self._slots:
            for ended in [known for known in list(self._slots) if known.is_closed()]:
                self._slots.pop(ended, None)
            self._slots[loop] = asyncio.Semaphore(self.max_parallel_model_calls)
        return self._slots[loop]


@dataclass(slots=True)
class Reservation:
    """What a call in flight is expected to use. Set `response` when its reply has come."""

    tokens: int = 0
    dollars: float = 0.0
    response: LlmResponse | None = None
    # What the call used and cost, once it has ended.
    usage: UsageMetadata | None = None


class Budget:
    """What a turn may still spend. The amounts spent are in the head, so they outlast a resume.

    A call in flight reserves what it is expected to use, and further calls wait while the reservations
    take up all that is left. So a fan-out passes its budget by about one call, as a single agent does.
    """

    def __init__(self, limits: Limits, head: Head) -> None:
        self._limits, self._head, self._prices = limits, head, limits.prices
        self._unchecked_models = limits.models
        # Calls are numbered as they start, from 0 for each stretch in which some are always under way.
        self._in_flight: dict[int, Reservation] = {}
        self._started = self._under_way = self._longest_reply = 0
        self._tokens, self._dollars = 0, 0.0
        self._settled: asyncio.Event | None = None

    @asynccontextmanager
    async def spend(
        self, model: Model, request: LlmRequest, halt: Callable[[Exception], Exception]
    ) -> AsyncIterator[Reservation]:
        """Wait until a model call may start, and count it. If it may not, raise what `halt` makes of why."""
        self._under_way += 1
        try:
            await self._load_prices(model, halt)
            async with self._limits.model_slot():
                # Also a call that will be refused waits, so that the replies being paid for are stored first.
                while self._in_flight and self._exceeded(self._tokens, self._dollars):
                    self._settled = self._settled or asyncio.Event()
                    await self._settled.wait()
                if error := self._exceeded(0, 0.0):
                    raise halt(error)
                number = self._reserve(model, request)
                try:
                    yield self._in_flight[number]
                finally:
                    self._settle(number, model, request)
        finally:
            self._under_way -= 1
            if not self._under_way:
                self._started = 0

    def check(self) -> None:
        """Raise `LimitExceeded` if a model call would be refused now. This doesn't end the run."""
        if error := self._exceeded(0, 0.0):
            raise error

    async def _load_prices(self, model: Model, halt: Callable[[Exception], Exception]) -> None:
        await self._prices.load(model)
        if self._limits.max_cost is None:
            return
        models = [*self._unchecked_models, model]
        for each in models:
            await self._prices.load(each)
        try:
            self._prices.require(models)
        except InvalidArgument as error:
            raise halt(error) from None
        self._unchecked_models = ()

    def _reserve(self, model: Model, request: LlmRequest) -> int:
        reservation, number = Reservation(), self._started
        if self._limits.max_tokens or self._limits.max_cost:
            expected = _estimate(request, self._expected_reply(request.config.max_output_tokens))
            reservation.tokens = expected.total_token_count
            reservation.dollars = self._prices.highest_cost(model, expected) if self._limits.max_cost else 0.0
        self._in_flight[number] = reservation
        self._started += 1
        self._head.model_calls += 1
        self._tokens += reservation.tokens
        self._dollars += reservation.dollars
        return number

    def _settle(self, number: int, model: Model, request: LlmRequest) -> None:
        """Replace a reservation with what its call used."""
        reservation, head = self._in_flight.pop(number), self._head
        self._tokens -= reservation.tokens
        self._dollars -= reservation.dollars
        if self._settled:
            self._settled.set()
            self._settled = None
        if not (response := reservation.response):
            return
        if (usage := response.usage) and (usage.total_token_count or usage.prompt_token_count or usage.cost):
            counted = usage = usage.model_copy(update={"cost": self._prices.cost(model, response, usage)})
        else:
            # The cost of a reply without usage is unknown, but it must not be free under `max_cost`.
            usage = usage and usage.model_copy(update={"cost": None})
            counted = _estimate(request, _rough_size([response.content]))
        reservation.usage = usage
        head.tokens = dict(head.usage + (usage or UsageMetadata(cost=None)))
        head.dollars += self._prices.highest_cost(model, counted) if counted.cost is None else counted.cost
        self._longest_reply = max(self._longest_reply, counted.candidates_token_count)

    def _expected_reply(self, max_output_tokens: int | None) -> int:
        # Short replies come first, so only the calls before the oldest one in flight are a fair sample.
        sample = next(iter(self._in_flight), self._started)
        is_judged = self._longest_reply and self._started - sample < _CALLS_PER_SAMPLE * sample
        expected = self._longest_reply if is_judged else max(self._longest_reply, _ASSUMED_REPLY_TOKENS)
        if max_output_tokens:
            return min(expected, max_output_tokens) if is_judged else max_output_tokens
        return expected

    def _exceeded(self, reserved_tokens: int, reserved_dollars: float) -> LimitExceeded | None:
        limits, head = self._limits, self._head
        for name, limit, used, held in (
            ("max_model_calls", limits.max_model_calls, head.model_calls, 0),
            ("max_tokens", limits.max_tokens, head.tokens.get("total_token_count", 0), reserved_tokens),
            ("max_cost", limits.max_cost, round(head.dollars, 9), reserved_dollars),
        ):
            if limit is not None and used + held >= limit:
                return LimitExceeded(
                    f"The run reached {name}={limit} (it used {used}). Raise the Runner's limit and resume."
                )
        return None


def _estimate(request: LlmRequest, reply_tokens: int) -> UsageMetadata:
    prompt = _rough_size(request.contents, request.instruction, str(request.tools))
    return UsageMetadata(
        prompt_token_count=prompt,
        candidates_token_count=reply_tokens,
        total_token_count=prompt + reply_tokens,
    )


def _rough_size(messages: Sequence[Content], *texts: str) -> int:
    """A number of tokens. Three bytes to a token is about right for any script."""
    parts = (part for message in messages for part in message.parts)
    said = (part.text or str(part.function_call or part.function_response or "") for part in parts)
    return sum(len(text.encode(errors="replace")) for text in (*texts, *said)) // 3
