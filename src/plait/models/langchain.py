"""The adapter for any LangChain chat model."""

import asyncio
import json
import threading
import weakref
from collections.abc import AsyncGenerator, Generator, Mapping
from contextlib import aclosing, closing, suppress
from contextvars import copy_context
from typing import TYPE_CHECKING, Any

from plait.errors import InvalidArgument
from plait.models.base import LlmResponse
from plait.models.connection import origin_of
from plait.models.failures import ENDED_EARLY, Unusable
from plait.models.fitting.request import FittedRequest
from plait.models.messages import as_base64, encodable, is_url, joined_text, sealed, unsealed, without_none
from plait.models.openai.chat_request import chat_messages, tool_definition
from plait.models.profiles import ModelProfile, known_profile, overrides
from plait.models.reading import limited_reading
from plait.models.redaction import Secrets
from plait.models.replies import (
    ABORTED_REASONS,
    CUT_OFF_REASONS,
    FILTERED_REASONS,
    ReplyBuilder,
    function_call,
)
from plait.models.streaming import StreamingModel
from plait.models.think_tags import Piece
from plait.types import Content, Part, UsageMetadata

if TYPE_CHECKING:
    from langchain_core.language_models import BaseChatModel

_SAME_NAMES = ("temperature", "top_p", "top_k", "seed", "presence_penalty", "frequency_penalty")
_LIMIT_NAMES = ("max_tokens", "max_output_tokens", "max_new_tokens", "num_predict")
_ADDRESS_NAMES = (
    "azure_endpoint",
    "openai_api_base",
    "anthropic_api_url",
    "base_url",
    "endpoint_url",
    "api_base",
)
# Where `ChatOpenAI`, and the integrations that build on it, keep the SDK's clients.
_CLIENT_NAMES = ("root_client", "root_async_client")
# Integrations that don't normalise the reason for a stop give the provider's, under a name of their own.
_REASON_NAMES = ("normalized_finish_reason", "finish_reason", "stop_reason", "stopReason", "done_reason")
# The event loop in which each chat model, by its `id`, was first called.
_first_loops: dict[int, weakref.ref[asyncio.AbstractEventLoop]] = {}


class LangChainModel(StreamingModel):
    """Any LangChain chat model, such as Gemini's or Bedrock's. Its keys, timeouts and retries are its own.

    `profile` overrides what Plait knows of the model.
    """

    def __init__(
        self,
        chat_model: "BaseChatModel",
        *,
        model_name: str | None = None,
        profile: ModelProfile | Mapping[str, Any] | None = None,
    ) -> None:
        from langchain_core.language_models import BaseChatModel

        if not isinstance(chat_model, BaseChatModel):
            raise InvalidArgument(f"LangChainModel wraps a BaseChatModel, not {type(chat_model).__name__}.")
        fields, self._class_name = vars(chat_model), type(chat_model).__name__
        names = (fields.get(field) for field in ("model_name", "model", "model_id"))
        own_name = next((name for name in names if name and isinstance(name, str)), self._class_name)
        retries = fields.get("max_retries")
        addresses = (str(fields.get(name) or "") for name in _ADDRESS_NAMES)
        server_url = next((origin_of(it) for it in addresses if it.startswith(("http://", "https://"))), None)
        retries = min(retries, 2) if retries is not None else 2
        super().__init__(model_name or own_name, Secrets(fields), retries, server_url)
        self.provider = chat_model._get_ls_params().get("ls_provider") or self.provider
        self._chat_model = chat_model
        known = known_profile("langchain", own_name)
        if effort := fields.get("reasoning_effort"):
            known = known.model_copy(update={"thinks_by_default": effort != "none"})
        self._set_profile(known, overrides(profile))

    def _body(self, request: FittedRequest) -> dict[str, Any]:
        messages = list(chat_messages(request, self._assistant, content_block))
        # Some providers match a result to its call by the tool's name.
        names = {call.id: call.name for turn in request.contents for call in turn.get_function_calls()}
        for message in messages:
            if message["role"] == "tool":
                message["name"] = names.get(message["tool_call_id"])
        choice = {"auto": None, "required": "any"}.get(request.tool_choice, request.tool_choice)
        tools = [tool_definition(tool) for tool in request.tools]
        settings = {name: getattr(request.config, name) for name in _SAME_NAMES}
        settings |= dict.fromkeys(_LIMIT_NAMES, request.config.max_output_tokens)
        stop = request.config.stop_sequences or None
        return encodable(
            {"messages": messages, "tools": tools, "choice": choice, "settings": settings, "stop": stop}
        )

    def _new_reply(self, request: FittedRequest) -> ReplyBuilder:
        return _LangChainReplyBuilder(self._class_name)

    async def _chunks(self, request: FittedRequest, body: dict[str, Any]) -> AsyncGenerator[Any, None]:
        async with aclosing(self._stream(body)) as chunks:
            with limited_reading(*map(vars(self._chat_model).get, _CLIENT_NAMES)):
                chunk = await anext(chunks, None)
            while chunk is not None:
                yield chunk
                chunk = await anext(chunks, None)

    async def _stream(self, body: dict[str, Any]) -> AsyncGenerator[Any, None]:
        model: Any = self._configured(body["settings"])
        if body["tools"]:
            try:
                model = model.bind_tools(body["tools"], **without_none(tool_choice=body["choice"]))
            except NotImplementedError:
                raise Unusable(f"{self._class_name} can't call tools") from None
        has_async = _has_async_methods(self._chat_model)
        if not (has_async and _is_first_loop(self._chat_model)):
            try:
                async with aclosing(
                    _read_in_thread(model.stream(body["messages"], stop=body["stop"]))
                ) as chunks:
                    async for chunk in chunks:
                        yield chunk
                return
            except NotImplementedError:
                if not has_async:
                    raise
        async with aclosing(model.astream(body["messages"], stop=body["stop"])) as chunks:
            async for chunk in chunks:
                yield chunk

    def _configured(self, settings: dict[str, Any]) -> "BaseChatModel":
        # LangChain has no common way to set these for one call, but its models name their fields alike.
        fields, wanted = vars(self._chat_model), dict(settings)
        if "openai_api_base" in fields:
            # With a custom URL, ChatOpenAI counts no tokens and takes a cut stream for a whole reply.
            wanted |= {
                name: True for name in ("stream_usage", "require_finish_signal") if fields.get(name) is None
            }
        update = {name: value for name, value in wanted.items() if name in fields and value is not None}
        return self._chat_model.model_copy(update=update)

    def _assistant(self, turn: Content) -> dict[str, Any]:
        originals = (unsealed(self._class_name, part) for part in turn.parts)
        original = next(filter(None, originals), {"content": joined_text(turn.parts)})
        calls = [{"id": it.id, "name": it.name, "args": it.args} for it in turn.get_function_calls()]
        return {**original, "role": "assistant", "tool_calls": calls}


def _has_async_methods(chat_model: "BaseChatModel") -> bool:
    from langchain_core.language_models import BaseChatModel

    fields = vars(chat_model)
    if fields.get("http_client") and not fields.get("http_async_client"):
        # Its async methods would go around the client that the user gave, and so around a proxy.
        return False
    own = {
        name
        for name in ("_astream", "_agenerate", "_stream")
        if getattr(type(chat_model), name) is not getattr(BaseChatModel, name)
    }
    return "_astream" in own or own == {"_agenerate"}


def _is_first_loop(chat_model: "BaseChatModel") -> bool:
    """A model's async client fails in any event loop but the one that opened its connections."""
    loop, key = asyncio.get_running_loop(), id(chat_model)
    if key not in _first_loops:
        weakref.finalize(chat_model, _first_loops.pop, key, None)
    return _first_loops.setdefault(key, weakref.ref(loop))() is loop


async def _read_in_thread(stream: Generator[Any, None, None]) -> AsyncGenerator[Any, None]:
    loop, abandoned = asyncio.get_running_loop(), threading.Event()
    queue: asyncio.Queue[Any] = asyncio.Queue()

    def send(item: object) -> None:
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(queue.put_nowait, item)

    def read() -> None:
        try:
            with closing(stream):
                for chunk in stream:
                    if abandoned.is_set():
                        return
                    send(chunk)
        except Exception as error:
            send(error)
        finally:
            send(None)

    # A pool's thread would cap parallel calls, and hold up the program's exit while the server is silent.
    threading.Thread(target=copy_context().run, args=(read,), daemon=True).start()
    try:
        while (item := await queue.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        abandoned.set()


def content_block(part: Part) -> dict[str, Any]:
    if blob := part.inline_data:
        source = {"base64": as_base64(blob), "mime_type": blob.mime_type}
    elif file := part.file_data:
        source = {"url" if is_url(file.file_uri) else "file_id": file.file_uri}
        source |= {"mime_type": file.mime_type} if file.mime_type else {}
    else:
        return {"type": "text", "text": part.text}
    kind = source.get("mime_type", "image" if "url" in source else "file").partition("/")[0]
    return {"type": kind if kind in ("image", "audio", "video") else "file", **source}


class _LangChainReplyBuilder(ReplyBuilder):
    def __init__(self, class_name: str) -> None:
        super().__init__()
        self._class_name = class_name
        self._chunks: list[Any] = []
        self._thoughts: list[str] = []

    def _add(self, chunk: Any) -> list[Piece]:
        self._chunks.append(chunk)
        thought = "".join(
            it.get("reasoning") or "" for it in chunk.content_blocks if it["type"] == "reasoning"
        )
        self._thoughts.append(self._counted(thought))
        for call in getattr(chunk, "tool_call_chunks", ()):
            self._counted(f"{call['name'] or ''}{call['args'] or ''}")
        self.served_model = chunk.response_metadata.get("model_name") or self.served_model
        return [(thought, True), (self._counted(str(chunk.text)), False)]

    def finish(self) -> LlmResponse:
        first, *rest = self._chunks
        message = first + rest if rest else first
        reasons = {
            str(chunk.response_metadata.get(name)).lower() for chunk in self._chunks for name in _REASON_NAMES
        }
        if reasons & FILTERED_REASONS or any(block["type"] == "refusal" for block in message.content_blocks):
            raise Unusable("it refused to answer, or the provider's content filter stopped the reply")
        if reasons & ABORTED_REASONS:
            raise Unusable(ENDED_EARLY, retryable=True)
        self.id, self.usage = message.id, _usage(message.usage_metadata)
        cut_off = bool(reasons & CUT_OFF_REASONS)
        # In `tool_calls`, LangChain has completed cut-off arguments by guessing.
        raw = getattr(message, "tool_call_chunks", None) or [
            *({**call, "args": json.dumps(call["args"])} for call in message.tool_calls),
            *message.invalid_tool_calls,
        ]
        calls = [
            function_call(it["id"], it["name"] or "", it["args"] or "", cut_off=cut_off and it is raw[-1])
            for it in raw
        ]
        parts = [self._thought(message, keep_original=bool(calls)), Part(text=str(message.text))]
        parts = [part for part in parts if part.text or part.thought_signature]
        return self._whole([*parts, *(Part(function_call=call) for call in calls)], cut_off=cut_off)

    def _thought(self, message: Any, *, keep_original: bool) -> Part:
        text = "".join(self._thoughts) or None
        extras = {name: it for name, it in message.additional_kwargs.items() if name != "tool_calls" and it}
        # Each integration keeps signatures in a place of its own, so its message goes back as it came.
        if keep_original and (extras or isinstance(message.content, list)):
            origin = {
                name: message.response_metadata.get(name) for name in ("model_provider", "output_version")
            }
            original = {"content": message.content, "additional_kwargs": extras, "response_metadata": origin}
            with suppress(TypeError):
                return sealed(self._class_name, original, text)
        return Part(text=text, thought=True)


def _usage(usage: dict[str, Any] | None) -> UsageMetadata | None:
    if not usage:
        return None
    return UsageMetadata(
        prompt_token_count=usage["input_tokens"],
        candidates_token_count=usage["output_tokens"],
        total_token_count=usage["total_tokens"],
        cached_content_token_count=usage.get("input_token_details", {}).get("cache_read") or 0,
        cache_write_token_count=usage.get("input_token_details", {}).get("cache_creation") or 0,
        thoughts_token_count=usage.get("output_token_details", {}).get("reasoning") or 0,
    )
