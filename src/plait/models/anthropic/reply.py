"""A reply from the events of a streamed message."""

from collections import defaultdict
from typing import Any

from plait.models.anthropic.request import THINKING_BLOCK
from plait.models.base import LlmResponse
from plait.models.failures import ENDED_EARLY, Unusable
from plait.models.messages import as_json, sealed
from plait.models.replies import ReplyBuilder, function_call, with_fragments
from plait.models.think_tags import Piece
from plait.types import Part, UsageMetadata

_CUT_OFF = ("max_tokens", "model_context_window_exceeded")
_FAILURES = {
    "refusal": "it refused to answer",
    "pause_turn": "it paused to run a tool on the provider's side, which Plait doesn't support",
    "schema_enforcement_failed": "the provider could not hold the reply to its schema",
}


class MessagesReplyBuilder(ReplyBuilder):
    def __init__(self) -> None:
        super().__init__()
        self._blocks: dict[int, dict[str, Any]] = {}
        self._fragments: defaultdict[int, dict[str, list[str]]] = defaultdict(dict)
        self._counts: dict[str, Any] = {}
        self._ending: dict[str, Any] = {}

    def _add(self, chunk: dict[str, Any]) -> list[Piece]:
        added: dict[str, Any] = {}
        match chunk.get("type"):
            case "content_block_delta":
                added, block = chunk["delta"], self._blocks[chunk["index"]]
                for field in added.keys() & {"text", "thinking", "signature", "partial_json"}:
                    texts = self._fragments[chunk["index"]].setdefault(field, [block.get(field) or ""])
                    texts.append(self._counted(added[field]))
            case "content_block_start":
                added = self._blocks[chunk["index"]] = chunk["content_block"]
                self._counted(as_json(added))
            case "message_delta":
                self._ending |= {name: value for name, value in chunk["delta"].items() if value}
                self._count(chunk.get("usage"))
            case "message_start" | "message":
                # A server that doesn't stream sends the whole message.
                message = self._ending = dict(chunk.get("message", chunk))
                self.id, self.served_model = message.get("id"), message.get("model")
                self._blocks = dict(enumerate(message.get("content") or ()))
                self._count(message.get("usage"))
        return [(added.get("thinking") or "", True), (added.get("text") or "", False)]

    def _count(self, usage: dict[str, Any] | None) -> None:
        # Each count is the total so far. The count of input tokens leaves cached ones out.
        counts = self._counts = self._counts | {name: it for name, it in (usage or {}).items() if it}
        cached, output = counts.get("cache_read_input_tokens", 0), counts.get("output_tokens", 0)
        prompt = counts.get("input_tokens", 0) + counts.get("cache_creation_input_tokens", 0) + cached
        self.usage = UsageMetadata(
            prompt_token_count=prompt,
            candidates_token_count=output,
            total_token_count=prompt + output,
            cached_content_token_count=cached,
            cache_write_token_count=counts.get("cache_creation_input_tokens", 0),
            thoughts_token_count=counts.get("output_tokens_details", {}).get("thinking_tokens") or 0,
        )

    def finish(self) -> LlmResponse:
        reason = self._ending.get("stop_reason")
        if reason is None:
            raise Unusable(ENDED_EARLY, retryable=True)
        if reason in _FAILURES:
            raise Unusable(
                f"{_FAILURES[reason]}: {(self._ending.get('stop_details') or {}).get('explanation') or ''}"
            )
        cut_off, last = reason in _CUT_OFF, max(self._blocks, default=None)
        parts = [
            _part(with_fragments(block, self._fragments[index]), cut_off=cut_off and index == last)
            for index, block in self._blocks.items()
        ]
        return self._whole([part for part in parts if part], cut_off=cut_off)


def _part(block: dict[str, Any], *, cut_off: bool) -> Part | None:
    match block["type"]:
        case "text" if block.get("text"):
            return Part(text=block["text"])
        case "thinking" if block.get("signature"):
            return sealed(
                THINKING_BLOCK, {"type": "thinking", "signature": block["signature"]}, block["thinking"]
            )
        case "thinking":
            return Part(text=block.get("thinking"), thought=True)
        case "redacted_thinking":
            return sealed(THINKING_BLOCK, block)
        case "tool_use":
            arguments = block.get("partial_json") or (as_json(block["input"]) if block.get("input") else "")
            return Part(
                function_call=function_call(block.get("id"), block["name"], arguments, cut_off=cut_off)
            )
    return None
