"""The one loop of every adapter: fit the request, stream the reply, and try again where that can help."""

import asyncio
import logging
import random
from abc import abstractmethod
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from typing import Any

from plait.errors import InvalidArgument, MissingExtra
from plait.models.base import LlmRequest, LlmResponse, Model
from plait.models.failures import Unusable, model_error, refusal_words
from plait.models.fitting.repairs import repairs
from plait.models.fitting.request import FittedRequest, Knowledge, fit
from plait.models.profiles import ModelProfile
from plait.models.redaction import Secrets
from plait.models.replies import ReplyBuilder, StreamedText
from plait.models.think_tags import ThinkTags, with_tags_as_thoughts
from plait.types import Content

_logger = logging.getLogger("plait.models")
_MAX_REPAIRS = 10
# How many refused items, and warnings, a model remembers.
_MEMORY = 1000


@dataclass(frozen=True)
class _Attempt:
    known: Knowledge
    fitted: FittedRequest
    body: dict[str, Any]


class StreamingModel(Model):
    """Repairs a refused request, and retries a broken stream. Until a stream opens, the client retries."""

    def __init__(
        self, model_name: str, secrets: Secrets, max_retries: int, server_url: str | None = None
    ) -> None:
        if not isinstance(model_name, str) or not model_name.strip():
            raise InvalidArgument(f"{type(self).__name__} needs a model's name, not {model_name!r}.")
        if not isinstance(max_retries, int) or max_retries < 0:
            raise InvalidArgument(f"max_retries is a whole number from 0 up, not {max_retries!r}.")
        self.model_name = model_name
        self.server_url = server_url
        self._secrets = secrets
        self._max_retries = max_retries
        self._label = f"Model {model_name!r} at {server_url}" if server_url else f"Model {model_name!r}"
        self._warned: set[str] = set()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model_name!r})"

    @property
    def profile(self) -> ModelProfile:
        """What the model is taken to accept: the table's facts, what refusals have taught, and yours."""
        return self._known.profile

    def _set_profile(self, profile: ModelProfile, overrides: Mapping[str, Any]) -> None:
        self._overrides = overrides
        self._known = Knowledge(profile.model_copy(update=overrides))

    def _fit(self, request: LlmRequest, known: Knowledge) -> FittedRequest:
        return fit(request, known)

    @abstractmethod
    def _body(self, request: FittedRequest) -> dict[str, Any]:
        """The request in the provider's terms."""

    @abstractmethod
    def _chunks(self, request: FittedRequest, body: dict[str, Any]) -> AsyncGenerator[Any, None]:
        """The provider's chunks. The first, which may be empty, says that the stream is open."""

    @abstractmethod
    def _new_reply(self, request: FittedRequest) -> ReplyBuilder: ...

    async def generate(self, request: LlmRequest) -> AsyncGenerator[LlmResponse, None]:
        streamed = StreamedText()
        first_known = self._known
        attempt: _Attempt | None = None
        retries = repaired = 0
        while True:
            opened = False
            try:
                attempt = attempt or self._attempt(request, first_known)
                fitted = attempt.fitted
                reply, tags = self._new_reply(fitted), ThinkTags(fitted.profile.think_tags)
                async with aclosing(self._chunks(fitted, attempt.body)) as chunks:
                    async for chunk in chunks:
                        opened = True
                        if partial := streamed.partial(tags.split(reply.add(chunk))):
                            yield partial
                whole = _checked(reply.finish(), request, fitted)
            except MissingExtra:
                raise
            except Exception as error:
                failure = model_error(error, self._label, self._secrets)
                words = refusal_words(error)
            else:
                if partial := streamed.partial(tags.flush()):
                    yield partial
                self._remember(first_known, attempt.known)
                self._warn(fitted.changes + _ignored_choice(whole, request))
                yield replace(whole, provider=self.provider, server_url=self.server_url)
                return
            better = self._repair(request, attempt, words) if attempt and words else None
            if better and repaired < _MAX_REPAIRS:
                attempt, repaired = better, repaired + 1
            # HTTP 400 is retryable only for a bad generation, which the client would not ask for again.
            elif failure.retryable and (opened or failure.status_code == 400) and retries < self._max_retries:
                retries += 1
                await asyncio.sleep(min(0.125 * 2**retries, 8) * random.uniform(0.5, 1))
            else:
                # Raised outside the handler: the client's own error holds the key, and must not be chained.
                raise failure
            streamed.restart()

    def _attempt(self, request: LlmRequest, known: Knowledge) -> _Attempt:
        fitted = self._fit(request, known)
        return _Attempt(known, fitted, self._body(fitted))

    def _repair(self, request: LlmRequest, refused: _Attempt, words: str) -> _Attempt | None:
        """The next attempt after a refusal in these `words`, if any repair changes the request."""
        for known in repairs(request, refused.fitted, refused.known, words):
            known = replace(known, profile=known.profile.model_copy(update=self._overrides))
            with suppress(Unusable):
                if known != refused.known and (attempt := self._attempt(request, known)).body != refused.body:
                    return attempt
        return None

    def _remember(self, before: Knowledge, after: Knowledge) -> None:
        """Keep the repairs that led to a reply, beside those that parallel calls have found meanwhile."""
        if after is before:
            return
        facts = {name: value for name, value in after.profile if value != getattr(before.profile, name)}
        self._known = Knowledge(
            self._known.profile.model_copy(update=facts),
            dict([*{**self._known.cuts, **after.cuts}.items()][-_MEMORY:]),
            dict([*{**self._known.fallbacks, **after.fallbacks}.items()][-_MEMORY:]),
        )

    def _warn(self, changes: list[str]) -> None:
        for change in changes:
            if change not in self._warned and len(self._warned) < _MEMORY:
                self._warned.add(change)
                _logger.warning("%s: %s.", self._label, change)


def _checked(whole: LlmResponse, request: LlmRequest, fitted: FittedRequest) -> LlmResponse:
    """`whole` with its reasoning set apart. It may be empty only if cut off, or after tool results."""
    content = Content(
        role="model", parts=with_tags_as_thoughts(whole.content.parts, fitted.profile.think_tags)
    )
    calls = content.get_function_calls()
    if calls and request.tool_choice == "none":
        raise Unusable("it called a tool although tool_choice is 'none'", retryable=True)
    if not (calls or whole.finish_reason == "max_tokens" or content.get_text().strip()):
        if not (request.contents and request.contents[-1].get_function_responses()):
            raise Unusable("its reply was empty", retryable=True)
        content = Content(role="model")
    return replace(whole, content=content)


def _ignored_choice(whole: LlmResponse, request: LlmRequest) -> list[str]:
    choice, calls = request.tool_choice, whole.content.get_function_calls()
    if choice in ("auto", "none") or any(choice in ("required", call.name) for call in calls):
        return []
    return [f"it did not follow tool_choice={choice!r}"]
