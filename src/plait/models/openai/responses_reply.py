"""A reply from the events of the Responses API."""

from typing import Any

from plait.models.base import LlmResponse
from plait.models.failures import ENDED_EARLY, FILTERED, ServerError, Unusable
from plait.models.messages import as_json, sealed
from plait.models.openai.responses_request import REASONING_ITEM
from plait.models.replies import MAX_REPLY_BYTES, TOO_LARGE, ReplyBuilder, function_call
from plait.models.think_tags import Piece
from plait.types import Part, UsageMetadata

_THOUGHT_DELTAS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")
_ENDINGS = ("response.completed", "response.incomplete", "response.failed")


class ResponsesReplyBuilder(ReplyBuilder):
    """Deltas are only streamed. The reply is made of the finished items, which repeat them."""

    def __init__(self, max_tokens: int | None) -> None:
        super().__init__()
        self._max_tokens = max_tokens
        self._items: list[dict[str, Any]] = []
        self._item_bytes = 0
        self._response: dict[str, Any] | None = None
        self._last_section: dict[bool, object] = {}

    def _add(self, chunk: dict[str, Any]) -> list[Piece]:
        kind = chunk.get("type")
        if isinstance(delta := chunk.get("delta"), str):
            self._counted(delta)
            thought = kind in _THOUGHT_DELTAS
            if thought or kind == "response.output_text.delta":
                section = chunk.get("output_index"), chunk.get("summary_index")
                gap = "" if self._last_section.setdefault(thought, section) == section else "\n\n"
                self._last_section[thought] = section
                return [(gap + delta, thought)]
        elif kind == "response.output_item.done":
            self._items.append(chunk["item"])
            self._item_bytes += len(as_json(chunk["item"]))
            if self._item_bytes > MAX_REPLY_BYTES:
                raise Unusable(TOO_LARGE)
        elif kind in _ENDINGS:
            self._response = {"status": kind.removeprefix("response."), **chunk["response"]}
        elif kind is None and "output" in chunk:
            # The server did not stream.
            self._response = chunk
        return []

    def finish(self) -> LlmResponse:
        response = self._response
        if response and response.get("error"):
            raise ServerError(response["error"])
        if response is None or response.get("status") not in ("completed", "incomplete"):
            raise Unusable(ENDED_EARLY, retryable=True)
        cut_off = response["status"] == "incomplete"
        reason = (response.get("incomplete_details") or {}).get("reason")
        if cut_off and reason not in ("max_output_tokens", None):
            raise Unusable(FILTERED if reason == "content_filter" else f"it stopped early ({reason})")
        self.id, self.served_model = response.get("id"), response.get("model")
        self.usage = _usage(response["usage"]) if response.get("usage") else None
        # llama.cpp calls every response completed.
        cut_off = cut_off or self._has_spent(self._max_tokens)
        # Some servers list the items only as they finish, and others only at the end.
        items = max(self._items, response.get("output") or [], key=len)
        parts: list[Part] = []
        for item in items:
            if part := _part(item, cut_off=cut_off and item is items[-1]):
                if part.text and not part.thought and any(it.text and not it.thought for it in parts):
                    part.text = f"\n\n{part.text}"
                parts.append(part)
        return self._whole(parts, cut_off=cut_off)


def _part(item: dict[str, Any], *, cut_off: bool) -> Part | None:
    content = item.get("content") or []
    match item.get("type"):
        case "message":
            if refusal := "".join(block.get("refusal") or "" for block in content):
                raise Unusable(f"it refused to answer: {refusal}")
            text = "".join(block.get("text") or "" for block in content)
            return Part(text=text) if text else None
        case "reasoning":
            text = "\n\n".join(block.get("text") or "" for block in item.get("summary") or content)
            # Nothing is stored at the provider, so an item that is only an id can't go back.
            if not (item.get("encrypted_content") or content):
                return Part(text=text, thought=True) if text else None
            kept = {
                name: item[name] for name in ("type", "id", "content", "encrypted_content") if item.get(name)
            }
            return sealed(REASONING_ITEM, {**kept, "summary": item.get("summary") or []}, text or None)
        case "function_call":
            cut_off = cut_off or item.get("status") == "incomplete"
            call = function_call(
                item.get("call_id"), item["name"], item.get("arguments") or "", cut_off=cut_off
            )
            return Part(function_call=call)
    return None


def _usage(usage: dict[str, Any]) -> UsageMetadata:
    prompt, output = usage.get("input_tokens") or 0, usage.get("output_tokens") or 0
    details = usage.get("input_tokens_details") or {}
    return UsageMetadata(
        prompt_token_count=prompt,
        candidates_token_count=output,
        total_token_count=prompt + output,
        cached_content_token_count=details.get("cached_tokens") or 0,
        cache_write_token_count=details.get("cache_write_tokens") or 0,
        thoughts_token_count=(usage.get("output_tokens_details") or {}).get("reasoning_tokens") or 0,
    )
