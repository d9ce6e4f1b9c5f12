"""A reply from chat completion chunks, in all the forms that compatible servers give them."""

import json
from dataclasses import dataclass
from typing import Any

from plait.models.base import LlmResponse
from plait.models.failures import ENDED_EARLY, Unusable
from plait.models.messages import sealed
from plait.models.streaming import Reply, function_call
from plait.types import Part, UsageMetadata

_CUT_OFF = ("length", "max_tokens", "model_length")
_ABORTED = ("error", "abort", "insufficient_system_resource")


@dataclass
class _Call:
    index: int | None
    id: str | None
    name: str = ""
    arguments: str = ""
    signature: bytes | None = None

    def is_complete(self) -> bool:
        return self.arguments.rstrip().endswith(("}", "null")) and (
            function_call(None, "", self.arguments).unparsed_args is None
        )


class ChatReply(Reply):
    def __init__(self) -> None:
        super().__init__()
        self._text: list[str] = []
        self._thoughts: list[str] = []
        self._details: list[dict[str, Any]] = []
        self._signature: bytes | None = None
        self._calls: list[_Call] = []
        self._refusal = ""
        self._finish_reason = ""

    def add(self, chunk: dict[str, Any]) -> list[Part]:
        self.id = self.id or chunk.get("id") or None
        self.served_model = chunk.get("model") or self.served_model
        if usage := chunk.get("usage"):
            self.usage = _usage(usage)
        choice = (chunk.get("choices") or [{}])[0]
        self._finish_reason = (choice.get("finish_reason") or self._finish_reason).lower()
        delta = choice.get("delta") or choice.get("message") or {}
        self._refusal += delta.get("refusal") or ""
        self._signature = _signature(delta) or self._signature
        self._details += delta.get("reasoning_details") or ()
        for position, piece in enumerate(delta.get("tool_calls") or ()):
            self._add_call(piece, follows_another=position > 0)
        text = delta.get("content") or ""
        thought = delta.get("reasoning_content") or delta.get("reasoning") or ""
        if isinstance(text, list):
            thought += "".join(_text_of(block.get("thinking") or []) for block in text)
            text = _text_of(text)
        self._text.append(text)
        self._thoughts.append(thought)
        return [part for part in (Part(text=thought, thought=True), Part(text=text)) if part.text]

    def _add_call(self, piece: dict[str, Any], *, follows_another: bool) -> None:
        function = piece.get("function") or {}
        index, call_id, name = piece.get("index"), piece.get("id") or None, function.get("name") or ""
        arguments = function.get("arguments")
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else json.dumps(arguments)
        # Some servers give every call the index 0, or none; some give no id, or the same one.
        peers = [call for call in self._calls if index is None or call.index == index]
        same_id = [call for call in peers if call_id and call.id == call_id]
        call = next(reversed(same_id or peers), None)
        if call is None or (name and call.name and (follows_another or _starts_anew(call, piece, arguments))):
            call = _Call(index, call_id)
            self._calls.append(call)
        call.id, call.name = call.id or call_id, call.name or name
        call.arguments += arguments
        call.signature = _signature(piece) or call.signature

    def finish(self) -> LlmResponse:
        if self._refusal:
            raise Unusable(f"it refused to answer: {self._refusal}")
        if self._finish_reason.startswith("content_filter"):
            raise Unusable("the provider's content filter stopped the reply")
        if not self._finish_reason or self._finish_reason in _ABORTED:
            raise Unusable(ENDED_EARLY, retryable=True)
        cut_off = self._finish_reason in _CUT_OFF
        text, thought = "".join(self._text) or None, "".join(self._thoughts) or None
        parts = []
        if self._details:
            parts.append(sealed("openai", self._details, thought))
        elif thought:
            parts.append(Part(text=thought, thought=True))
        if text or self._signature:
            parts.append(Part(text=text, thought_signature=self._signature))
        for call in self._calls:
            last = call is self._calls[-1]
            parsed = function_call(call.id, call.name, call.arguments, cut_off=cut_off and last)
            parts.append(Part(function_call=parsed, thought_signature=call.signature))
        return self._whole(parts, cut_off=cut_off)


def _starts_anew(call: _Call, piece: dict[str, Any], arguments: str) -> bool:
    """Whether a piece that names a tool starts a call, as some servers repeat the name in every piece."""
    if piece["function"]["name"] != call.name or (piece.get("id") and call.id not in (None, piece["id"])):
        return True
    return call.is_complete() and (bool(arguments.strip()) or (call.id is None and "type" in piece))


def _text_of(blocks: list[dict[str, Any]]) -> str:
    return "".join(block.get("text") or "" for block in blocks)


def _signature(holder: dict[str, Any]) -> bytes | None:
    google = (holder.get("extra_content") or {}).get("google") or {}
    return (google.get("thought_signature") or "").encode() or None


def _usage(usage: dict[str, Any]) -> UsageMetadata:
    prompt = usage.get("prompt_tokens") or 0
    total = max(usage.get("total_tokens") or 0, prompt + (usage.get("completion_tokens") or 0))
    return UsageMetadata(
        prompt_token_count=prompt,
        # Some servers count thoughts in the total alone.
        candidates_token_count=total - prompt,
        total_token_count=total,
        cached_content_token_count=(usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
        thoughts_token_count=(usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0,
    )
