"""What all adapters share: a reply is gathered from chunks, and asked for again if its stream breaks."""

import asyncio
import json
import random
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from plait.errors import InvalidArgument, MissingExtra
from plait.models.base import LlmRequest, LlmResponse, Model
from plait.models.failures import Unusable, model_error
from plait.models.redaction import Secrets
from plait.types import Content, FunctionCall, Part, UsageMetadata


class Shown:
    """What a call has streamed so far, so that a further attempt repeats none of it.

    An attempt streams on from where the last one broke if it says the same up to there. If it says
    something else it streams nothing, and its text arrives with the whole reply.
    """

    def __init__(self) -> None:
        self._shown: dict[bool, list[str]] = {False: [], True: []}
        self._to_repeat: dict[bool, str | None] = {False: "", True: ""}

    def restart(self) -> None:
        self._to_repeat = {thought: "".join(texts) for thought, texts in self._shown.items()}

    def news(self, parts: Iterable[Part]) -> LlmResponse | None:
        """A partial response with what `parts` add, if anything."""
        fresh = [
            Part(text=text, thought=part.thought)
            for part in parts
            if (text := self._advance(part.text or "", bool(part.thought)))
        ]
        return LlmResponse(content=Content(role="model", parts=fresh), partial=True) if fresh else None

    def _advance(self, text: str, thought: bool) -> str:
        known = self._to_repeat[thought]
        if known is None or not known.startswith(text[: len(known)]):
            self._to_repeat[thought] = None
            return ""
        self._to_repeat[thought] = known[len(text) :]
        self._shown[thought].append(text[len(known) :])
        return text[len(known) :]


class Reply(ABC):
    """One attempt's reply, gathered from a provider's chunks."""

    def __init__(self) -> None:
        self.id: str | None = None
        self.usage: UsageMetadata | None = None
        self.served_model: str | None = None

    @abstractmethod
    def add(self, chunk: Any) -> list[Part]:
        """Take a chunk in, and give the text and thoughts that it adds."""

    @abstractmethod
    def finish(self) -> LlmResponse:
        """The whole reply. Raises `Unusable` if it is none."""

    def _whole(self, parts: list[Part], *, cut_off: bool) -> LlmResponse:
        content = Content(role="model", parts=parts)
        reason: Any = "max_tokens" if cut_off else "stop"
        return LlmResponse(
            content=content,
            id=self.id,
            usage=self.usage,
            finish_reason=reason,
            served_model=self.served_model,
        )


def function_call(call_id: str | None, name: str, arguments: str, *, cut_off: bool = False) -> FunctionCall:
    """A call from its arguments' text. No text means no arguments, unless the reply was `cut_off` there."""
    try:
        args = json.loads(arguments if cut_off else arguments.strip() or "{}")
    except (ValueError, RecursionError):
        args = arguments
    if args is None or isinstance(args, dict):
        return FunctionCall(id=call_id or None, name=name, args=args or {})
    return FunctionCall(id=call_id or None, name=name, unparsed_args=arguments)


class StreamingModel(Model):
    """Retries a stream that breaks. Until a stream opens, retries are left to the provider's client."""

    def __init__(self, model_name: str, secrets: Secrets, max_retries: int, where: str = "") -> None:
        if not isinstance(model_name, str) or not model_name.strip():
            raise InvalidArgument(f"{type(self).__name__} needs a model's name, not {model_name!r}.")
        if not isinstance(max_retries, int) or max_retries < 0:
            raise InvalidArgument(f"max_retries is a whole number from 0 up, not {max_retries!r}.")
        self.model_name = model_name
        self.server_url = where or None
        self._secrets = secrets
        self._max_retries = max_retries
        self._label = f"Model {model_name!r} at {where}" if where else f"Model {model_name!r}"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model_name!r})"

    @abstractmethod
    def _chunks(self, request: LlmRequest) -> AsyncGenerator[Any, None]:
        """The provider's chunks. The first, which may be empty, says that the stream is open."""

    @abstractmethod
    def _new_reply(self) -> Reply: ...

    async def generate(self, request: LlmRequest) -> AsyncGenerator[LlmResponse, None]:
        shown = Shown()
        for attempt in range(self._max_retries + 1):
            if attempt:
                shown.restart()
                await asyncio.sleep(min(0.125 * 2**attempt, 8) * random.uniform(0.5, 1))
            reply, opened = self._new_reply(), False
            try:
                async with aclosing(self._chunks(request)) as chunks:
                    async for chunk in chunks:
                        opened = True
                        if partial := shown.news(reply.add(chunk)):
                            yield partial
                whole = _answer(reply.finish(), request)
            except MissingExtra:
                raise
            except Exception as error:
                failure = model_error(error, self._label, self._secrets)
                if not (opened and failure.retryable):
                    break
            else:
                yield replace(whole, provider=self.provider, server_url=self.server_url)
                return
        # Raised outside the handler: the client's own error holds the key, and must not be chained.
        raise failure


def _answer(whole: LlmResponse, request: LlmRequest) -> LlmResponse:
    """`whole`, unless it is empty. After tool results, a model may have nothing to add."""
    content = whole.content
    if whole.finish_reason == "max_tokens" or content.get_text().strip() or content.get_function_calls():
        return whole
    if not (request.contents and request.contents[-1].get_function_responses()):
        raise Unusable("its reply was empty", retryable=True)
    return replace(whole, content=Content(role="model"))
