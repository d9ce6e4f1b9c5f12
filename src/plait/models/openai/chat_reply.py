"""A reply from chat completion chunks, in all the forms that compatible servers give them."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from plait.models.base import LlmResponse
from plait.models.failures import ENDED_EARLY, FILTERED, ServerError, Unusable
from plait.models.messages import as_json, sealed
from plait.models.openai.chat_request import DETAILS, REASONING
from plait.models.replies import (
    ABORTED_REASONS,
    CUT_OFF_REASONS,
    FILTERED_REASONS,
    ReplyBuilder,
    function_call,
    with_fragments,
)
from plait.models.sse import DONE
from plait.models.think_tags import Piece
from plait.types import Part, UsageMetadata

_FRAGMENTS = ("text", "summary")


@dataclass
class _Call:
    index: int | None
    id: str | None
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    signature: bytes | None = None

    def is_complete(self) -> bool:
        last = next((piece.rstrip() for piece in reversed(self.arguments) if not piece.isspace()), "")
        return (
            last.endswith(("}", "null"))
            and function_call(None, "", "".join(self.arguments)).unparsed_args is None
        )


class ChatReplyBuilder(ReplyBuilder):
    """`tool_names` settle what an unclear stream means, and `max_tokens` whether it was cut off."""

    def __init__(self, tool_names: Collection[str] = (), max_tokens: int | None = None) -> None:
        super().__init__()
        self._tool_names = tool_names
        self._max_tokens = max_tokens
        self._text: list[str] = []
        self._thoughts: list[str] = []
        self._in_reasoning_field = False
        self._details: list[dict[str, Any]] = []
        self._fragments: list[dict[str, list[str]]] = []
        self._signature: bytes | None = None
        self._calls: list[_Call] = []
        self._calls_at: dict[int | None, list[_Call]] = {None: self._calls}
        self._refusal: list[str] = []
        self._finish_reason = ""
        self._done = False

    def _add(self, chunk: dict[str, Any]) -> list[Piece]:
        self._done = chunk is DONE
        self.id = self.id or chunk.get("id") or None
        self.served_model = chunk.get("model") or self.served_model
        if usage := chunk.get("usage") or (chunk.get("x_groq") or {}).get("usage"):
            self.usage = _usage(usage)
        choice = (chunk.get("choices") or [None])[0]
        # With `n` in `extra_body`, further choices are other replies.
        if not choice or choice.get("index"):
            return []
        if choice.get("error"):
            raise ServerError(choice["error"])
        self._finish_reason = (choice.get("finish_reason") or self._finish_reason).lower()
        delta = choice.get("delta") or choice.get("message") or {}
        self._done = "delta" not in choice and "message" in choice
        if len(delta) == 1 and type(text := delta.get("content")) is str and text:
            # Nearly every chunk.
            self._text.append(self._counted(text))
            return [(text, False)]
        if refusal := delta.get("refusal"):
            self._refusal.append(self._counted(refusal))
        self._signature = _signature(delta) or self._signature
        for detail in delta.get("reasoning_details") or ():
            self._add_detail(detail)
        for position, piece in enumerate(delta.get("tool_calls") or ()):
            self._add_call(piece, follows_another=position > 0)
        text = delta.get("content") or ""
        thought = delta.get("reasoning_content") or delta.get("reasoning") or ""
        if thought:
            self._in_reasoning_field = not delta.get("reasoning_content")
        if isinstance(text, list):
            thought += "".join(_text_of(block.get("thinking") or []) for block in text)
            text = _text_of(text)
        if thought:
            self._thoughts.append(self._counted(thought))
        if text:
            self._text.append(self._counted(text))
        return [(thought, True), (text, False)]

    def _add_detail(self, detail: dict[str, Any]) -> None:
        """A signed thought is streamed in fragments, and its signature holds only for the whole."""
        last = self._details[-1] if self._details else {}
        same = all(detail.get(name) == last.get(name) for name in ("type", "index"))
        if not (same and str(detail.get("type")).endswith(_FRAGMENTS) and not last.get("signature")):
            last = dict(detail)
            self._details.append(last)
            self._fragments.append({})
            self._counted(as_json({name: it for name, it in detail.items() if name not in _FRAGMENTS}))
        for name, value in detail.items():
            if name in _FRAGMENTS and isinstance(value, str):
                self._fragments[-1].setdefault(name, []).append(self._counted(value))
            elif value:
                last[name] = value

    def _add_call(self, piece: dict[str, Any], *, follows_another: bool) -> None:
        function = piece.get("function") or {}
        index, call_id, name = piece.get("index"), piece.get("id") or None, function.get("name") or ""
        arguments = function.get("arguments")
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else json.dumps(arguments)
        # Some servers give every call the index 0, or none; some give no id, or the same one.
        peers = self._calls_at.setdefault(index, [])
        same_id = (call for call in reversed(peers) if call.id == call_id)
        call = (next(same_id, None) if call_id else None) or (peers[-1] if peers else None)
        if call is None or (
            name and call.name and (follows_another or self._starts_anew(call, piece, arguments))
        ):
            self._counted(as_json({**piece, "function": None}))
            call = _Call(index, call_id)
            self._calls.append(call)
            if index is not None:
                peers.append(call)
        # A name comes once, again in every piece, in parts, or longer each time.
        if name and not (name == call.name and not self._joins(call.name, name)):
            grown = name.startswith(call.name) and not self._joins(call.name, name)
            call.name = self._counted(name) if grown else call.name + self._counted(name)
        call.id = call.id or call_id
        if arguments:
            call.arguments.append(self._counted(arguments))
        call.signature = _signature(piece) or call.signature

    def _joins(self, start: str, rest: str) -> bool:
        """Whether `rest` goes on with the name `start`, toward that of a tool on offer."""
        repeats = start == rest and start in self._tool_names
        return not repeats and any(name.startswith(start + rest) for name in self._tool_names)

    def _starts_anew(self, call: _Call, piece: dict[str, Any], arguments: str) -> bool:
        """Whether a piece that has a name starts a call. If in doubt it doesn't, and so names no tool."""
        name = piece["function"]["name"]
        if piece.get("id") and call.id not in (None, piece["id"]):
            return True
        if name == call.name:
            return call.is_complete() and (bool(arguments.strip()) or (call.id is None and "type" in piece))
        if self._joins(call.name, name) and name not in self._tool_names:
            return False
        both_known = call.name in self._tool_names and name in self._tool_names
        return call.is_complete() or (both_known and call.id is None and "type" in piece)

    def finish(self) -> LlmResponse:
        reason = self._finish_reason
        if self._refusal:
            raise Unusable(f"it refused to answer: {''.join(self._refusal)}")
        if reason in FILTERED_REASONS or reason.startswith("content_filter"):
            raise Unusable(FILTERED)
        # Some servers give no reason. Then only their word that the stream is over makes the reply whole.
        if reason in ABORTED_REASONS or not (reason or (self._done and (self._text or self._calls))):
            raise Unusable(ENDED_EARLY, retryable=True)
        if reason == "tool_calls" and not (self._calls or self._text):
            raise Unusable("it announced a tool call, but sent none", retryable=True)
        cut_off = reason in CUT_OFF_REASONS or (not reason and self._has_spent(self._max_tokens))
        text, thought = "".join(self._text) or None, "".join(self._thoughts)
        parts = []
        if thought:
            parts.append(
                sealed(REASONING, 1, thought)
                if self._in_reasoning_field
                else Part(text=thought, thought=True)
            )
        if self._details:
            parts.append(sealed(DETAILS, list(map(with_fragments, self._details, self._fragments))))
        if text or self._signature:
            parts.append(Part(text=text, thought_signature=self._signature))
        for call in self._calls:
            last = call is self._calls[-1]
            parsed = function_call(call.id, call.name, "".join(call.arguments), cut_off=cut_off and last)
            parts.append(Part(function_call=parsed, thought_signature=call.signature))
        return self._whole(parts, cut_off=cut_off)


def _text_of(blocks: list[dict[str, Any]]) -> str:
    return "".join(block.get("text") or "" for block in blocks)


def _signature(holder: dict[str, Any]) -> bytes | None:
    google = (holder.get("extra_content") or {}).get("google") or {}
    return (google.get("thought_signature") or "").encode() or None


def _usage(usage: dict[str, Any]) -> UsageMetadata:
    prompt, details = usage.get("prompt_tokens") or 0, usage.get("prompt_tokens_details") or {}
    total = max(usage.get("total_tokens") or 0, prompt + (usage.get("completion_tokens") or 0))
    return UsageMetadata(
        prompt_token_count=prompt,
        # Some servers count thoughts in the total alone.
        candidates_token_count=total - prompt,
        total_token_count=total,
        cached_content_token_count=details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or 0,
        cache_write_token_count=details.get("cache_write_tokens") or 0,
        thoughts_token_count=(usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0,
    )
