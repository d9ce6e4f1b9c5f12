"""What a model call costs in dollars: by the application's own prices, or by the table of `genai-prices`."""

import asyncio
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

from plait.errors import InvalidArgument
from plait.models import FallbackModel, LlmResponse, Model
from plait.types import UsageMetadata

Rate = Callable[[UsageMetadata], float]

_REQUIRED = {"input", "output"}
_OPTIONAL = {"cache_read", "cache_write"}


class _Source(NamedTuple):
    """A model's name, and who serves it."""

    name: str
    provider: str
    server_url: str | None

    @property
    def may_be_listed(self) -> bool:
        """False where it is plain that the table has no price, so that it need not be loaded."""
        if self.server_url:
            return self.server_url.startswith("https://")
        return self.provider != "llama.cpp" and self.name != "scripted"


class Prices:
    """Await `load` for a model before asking for its price, since the table takes half a second to import."""

    def __init__(self, given: Mapping[str, Mapping[str, float]] | None) -> None:
        if not (given is None or isinstance(given, Mapping)):
            raise InvalidArgument(f"prices must be a dict by the model's name, not {type(given).__name__}.")
        self._own: dict[str, Rate] = {
            name: partial(_own_cost, _checked(name, price)) for name, price in (given or {}).items()
        }
        self._loaded: set[_Source] = set()

    def is_loaded(self, model: Model) -> bool:
        return all(
            source.name in self._own or source in self._loaded or not source.may_be_listed
            for source in _sources(model)
        )

    async def load(self, model: Model) -> None:
        if not self.is_loaded(model):
            for source in _sources(model):
                await asyncio.to_thread(_listed_rate, source)
                self._loaded.add(source)

    def require(self, models: Iterable[Model]) -> None:
        """Refuse a model without a price, whose calls no `max_cost` could hold."""
        for source in (source for model in models for source in _sources(model)):
            if self._rate(source) is None:
                where = f" at {source.server_url}" if source.server_url else ""
                raise InvalidArgument(
                    f"max_cost is set, but model {source.name!r}{where} has no known price. Give it one, in dollars "
                    f"for a million tokens: prices={{{source.name!r}: {{'input': ..., 'output': ...}}}}."
                )

    def highest_cost(self, model: Model, usage: UsageMetadata) -> float:
        """What `usage` would cost with the dearest of the models that may reply."""
        return max((rate(usage) for rate in map(self._rate, _sources(model)) if rate), default=0.0)

    def cost(self, model: Model, response: LlmResponse, usage: UsageMetadata) -> float | None:
        """What a reply cost. A model may state that itself, but the application's own price comes first."""
        replied = _Source(
            response.model_name or model.model_name,
            response.provider or model.provider,
            response.server_url if response.provider else response.server_url or model.server_url,
        )
        served = replied._replace(name=response.served_model or replied.name)
        if own := self._own.get(replied.name) or self._own.get(served.name):
            return own(usage)
        if usage.cost is not None:
            return usage.cost
        rate = _listed_rate(served) or _listed_rate(replied)
        return rate(usage) if rate else None

    def _rate(self, source: _Source) -> Rate | None:
        return self._own.get(source.name) or _listed_rate(source)


def is_amount(value: object) -> bool:
    """Whether this is a number of dollars."""
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf


def _sources(model: Model) -> Iterator[_Source]:
    if isinstance(model, FallbackModel):
        for each in model.models:
            yield from _sources(each)
    else:
        yield _Source(model.model_name, model.provider, model.server_url)


def _checked(name: object, price: object) -> dict[str, float]:
    if not (
        isinstance(name, str)
        and isinstance(price, Mapping)
        and _REQUIRED <= price.keys() <= _REQUIRED | _OPTIONAL
        and all(map(is_amount, price.values()))
    ):
        raise InvalidArgument(
            f"prices has {name!r:.60}: {price!r:.100}. It maps a model's name to dollars for a million tokens, "
            "under 'input' and 'output', and if they differ from the input's, 'cache_read' and 'cache_write'."
        )
    return {**dict.fromkeys(_OPTIONAL, price["input"]), **price}


def _split_prompt(usage: UsageMetadata) -> tuple[int, int, int]:
    """The prompt's tokens that were neither read from a cache nor written to it, those read, and those written."""
    read, written = max(usage.cached_content_token_count, 0), max(usage.cache_write_token_count, 0)
    return max(usage.prompt_token_count - read - written, 0), read, written


def _output(usage: UsageMetadata) -> int:
    # Some servers count thoughts only in the total, and charge for them as output.
    return max(usage.candidates_token_count, usage.total_token_count - sum(_split_prompt(usage)), 0)


def _own_cost(price: dict[str, float], usage: UsageMetadata) -> float:
    counts = zip(
        ("input", "cache_read", "cache_write", "output"), (*_split_prompt(usage), _output(usage)), strict=True
    )
    return sum(price[kind] * count for kind, count in counts) / 1e6


@lru_cache(maxsize=1024)
def _listed_rate(source: _Source) -> Rate | None:
    """The table's price. The server's address decides whose it is, since many servers speak OpenAI's API."""
    if not source.may_be_listed:
        return None
    from genai_prices import Usage, calc_price

    seller: dict[str, Any] = {}
    if source.server_url:
        seller["provider_api_url"] = source.server_url
    elif source.provider != Model.provider:
        seller["provider_id"] = source.provider
    try:
        listed = calc_price(Usage(input_tokens=1, output_tokens=1), source.name, **seller)
    except LookupError:
        return None

    def rate(usage: UsageMetadata) -> float:
        fresh, read, written = _split_prompt(usage)
        counts = Usage(
            input_tokens=fresh + read + written,
            cache_read_tokens=read,
            cache_write_tokens=written,
            output_tokens=_output(usage),
        )
        return float(listed.model.calc_price(counts, listed.provider).total_price)

    # The table also has models whose price it doesn't know, or that are not paid by the token.
    return rate if listed.input_price or listed.output_price else None
