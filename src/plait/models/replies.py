"""How a reply is gathered from a provider's chunks, and how much of it is read."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from plait.models.base import LlmResponse
from plait.models.failures import Unusable
from plait.models.think_tags import Piece
from plait.types import Content, FunctionCall, Part, UsageMetadata, unchecked

MAX_REPLY_BYTES = 16 * 2**20
TOO_LARGE = f"its reply went on past the limit of {MAX_REPLY_BYTES >> 20} MiB, and was dropped"
# Every chunk counts for something, so that an endless stream of empty ones ends too.
_LEAST_CHUNK_BYTES = 16
# Why a reply is not whole, in the words of each provider. Gateways and LangChain pass them on as they are.
CUT_OFF_REASONS = {
    "length",
    "max_tokens",
    "model_length",
    "context_exceeded",
    "model_context_window_exceeded",
}
ABORTED_REASONS = {
    "error",
    "abort",
    "insufficient_system_resource",
    "malformed_function_call",
    "network_error",
}
FILTERED_REASONS = {
    *("blocklist", "content_filter", "content_filtered", "guardrail_intervened", "prohibited_content"),
    *("recitation", "refusal", "safety", "sensitive", "spii"),
}


class ReplyBuilder(ABC):
    """One attempt's reply, gathered from a provider's chunks."""

    def __init__(self) -> None:
        self.id: str | None = None
        self.usage: UsageMetadata | None = None
        self.served_model: str | None = None
        self._size = 0

    def add(self, chunk: Any) -> list[Piece]:
        """Take a chunk in, and give the text and thoughts that it adds."""
        before = self._size
        pieces = self._add(chunk)
        self._size = max(self._size, before + _LEAST_CHUNK_BYTES)
        if self._size > MAX_REPLY_BYTES:
            raise Unusable(TOO_LARGE)
        return pieces

    @abstractmethod
    def _add(self, chunk: Any) -> list[Piece]:
        """As `add`. Whatever is kept of the chunk must pass through `_counted`."""

    @abstractmethod
    def finish(self) -> LlmResponse:
        """The whole reply. Raises `Unusable` if it is none."""

    def _counted(self, text: str) -> str:
        self._size += len(text) if text.isascii() else len(text.encode(errors="replace"))
        return text

    def _has_spent(self, max_tokens: int | None) -> bool:
        return bool(self.usage and max_tokens and self.usage.candidates_token_count >= max_tokens)

    def _whole(self, parts: list[Part], *, cut_off: bool) -> LlmResponse:
        return LlmResponse(
            content=Content(role="model", parts=parts),
            id=self.id,
            usage=self.usage,
            finish_reason="max_tokens" if cut_off else "stop",
            served_model=self.served_model,
        )


def function_call(call_id: str | None, name: str, arguments: str, *, cut_off: bool = False) -> FunctionCall:
    """A call from its arguments' text. No text means no arguments, unless the reply was `cut_off` there."""
    try:
        args = json.loads(
            arguments if cut_off else arguments.strip() or "{}",
            object_pairs_hook=_one_value_each,
            parse_float=_finite,
            parse_constant=_finite,
        )
    except (ValueError, RecursionError):
        args = arguments
    if args is None or isinstance(args, dict):
        return FunctionCall(id=call_id or None, name=name, args=args or {})
    return FunctionCall(id=call_id or None, name=name, unparsed_args=arguments)


def _one_value_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs) and any(found[name] != value for name, value in pairs):
        raise ValueError("an argument is given twice, with different values")
    return found


def _finite(number: str) -> float:
    """Python reads `NaN` and `Infinity`, which are no JSON. `NaN` would pass a check such as `amount > 100`."""
    if not math.isfinite(value := float(number)):
        raise ValueError(f"{number} is not a JSON number")
    return value


def with_fragments(fields: dict[str, Any], fragments: dict[str, list[str]]) -> dict[str, Any]:
    """`fields` with those that were streamed. Joining them only at the end keeps a long reply cheap."""
    return fields | {name: "".join(texts) for name, texts in fragments.items()}


class StreamedText:
    """What a call has streamed so far, so that a further attempt repeats none of it.

    An attempt streams on from where the last one broke if it says the same up to there. If it says
    something else it streams nothing, and its text arrives with the whole reply.
    """

    def __init__(self) -> None:
        self._shown: dict[bool, list[str]] = {False: [], True: []}
        self._to_repeat: dict[bool, str | None] = {False: "", True: ""}

    def restart(self) -> None:
        self._to_repeat = {thought: "".join(texts) for thought, texts in self._shown.items()}

    def partial(self, pieces: Iterable[Piece]) -> LlmResponse | None:
        """A partial response with what `pieces` add, if anything."""
        fresh = []
        for text, thought in pieces:
            if text and (added := self._advance(text, thought)):
                fresh.append(unchecked(Part, {"text": added, "thought": thought or None}))
        if not fresh:
            return None
        return LlmResponse(content=unchecked(Content, {"role": "model", "parts": fresh}), partial=True)

    def _advance(self, text: str, thought: bool) -> str:
        known = self._to_repeat[thought]
        if known == "":
            self._shown[thought].append(text)
            return text
        if known is None or not known.startswith(text[: len(known)]):
            self._to_repeat[thought] = None
            return ""
        self._to_repeat[thought] = known[len(text) :]
        self._shown[thought].append(text[len(known) :])
        return text[len(known) :]
