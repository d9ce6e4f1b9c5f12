"""One call to a model as a step: streamed, counted, reported, and not repeated once it has a reply."""

import logging
import time
from contextlib import AbstractContextManager, aclosing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from plait import telemetry
from plait.agents.hooks import Hooks
from plait.errors import ModelError, describe
from plait.events import Event, ExecutionPhase, ModelExecutionMetadata, execution_event, new_id
from plait.limits import MAX_VALUE_BYTES
from plait.models import LlmRequest, LlmResponse, Model
from plait.runtime.context import Scope
from plait.runtime.step import Step
from plait.sessions.snapshot import CopyOnReadList, uncopied
from plait.types import Content, Part, as_content

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class ModelReply:
    content: Content
    id: str
    truncated: bool
    # The size of the request as the model counted it, or 0.
    prompt_tokens: int = 0


async def call_model(
    model: Model, request: LlmRequest, scope: Scope, key: str, *, silent: bool = False
) -> ModelReply:
    """The model's reply, or the one that it gave to the call `key` when this scope last ran.

    A `silent` call is for Plait's own use: it is reported, but its text is in no event.
    """
    stored = await _ModelCall(scope, key, model, request, silent).run()
    if writes := stored.pop("writes", None):
        scope.state.extend(writes)
    return ModelReply(**stored)


class _ModelCall(Step[dict[str, Any]]):
    kind = "model"
    what = "The model's reply"

    def __init__(self, scope: Scope, key: str, model: Model, request: LlmRequest, silent: bool) -> None:
        super().__init__(scope, key)
        self._model, self._request, self._silent = model, request, silent
        self._streams, self._requests_sent, self._started = not silent, 0, 0.0
        # What the model last replied, until the event that reports it has been made.
        self._response: LlmResponse | None = None

    async def perform(self) -> dict[str, Any]:
        with self._span() as self._traced:
            if Hooks.exist(self.scope):
                result = await self._through_middleware(Hooks(self.scope, self.path, ModelError))
            else:
                result = _checked(self._model, await self._send(self._request), self._request)
            reason = "max_tokens" if result["truncated"] else "stop"
            self._traced.set_content(
                "gen_ai.output.messages",
                lambda: telemetry.as_messages([result["content"]], finish_reason=reason),
            )
        return result

    async def _through_middleware(self, hooks: Hooks) -> dict[str, Any]:
        request, wraps = self._request, bool(hooks.named("on_model"))
        self._streams &= hooks.let_text_stream
        given = _editable(request) if wraps else request
        try:
            response = await hooks.around("on_model", given, self._send, LlmResponse)
        finally:
            if wraps:
                self.scope.forget_stream()
        result = _checked(self._model, response, request)
        if (text := result["content"].get_text()) and (changed := await hooks.on_output(text)) != text:
            result["content"] = _with_text(result["content"], changed)
        return result | {"writes": writes} if (writes := hooks.scope.state.writes()) else result

    async def _send(self, request: LlmRequest) -> LlmResponse:
        """One request to the model. A middleware may send none, or several."""
        run = self.scope.run
        if isinstance(request.contents, CopyOnReadList):
            # The model reads every message, and needs no copy of those that no hook has reached.
            request = replace(request, contents=uncopied(request.contents))
        async with run.budget.spend(self._model, request, partial(run.halt, self.path)) as spent:
            try:
                self._report_start(request)
                spent.response = await self.call(request)
            except Exception as error:
                self._report(ExecutionPhase.ERROR, error=describe(error))
                raise
        assert spent.response is not None
        # A middleware may have several requests out at once.
        self._report_end()
        response: LlmResponse = replace(spent.response, usage=spent.usage)
        self._response = response
        _describe(self._traced, self._model, response)
        return response

    def input(self, *args: Any) -> Any:
        return args[0]

    async def act(self, *args: Any) -> LlmResponse:
        scope, name, whole, room = self.scope, self._model.model_name, None, MAX_VALUE_BYTES
        scope.begin_reply()
        async with aclosing(self._model.generate(*args)) as responses:
            async for response in responses:
                if not response.partial:
                    whole = response
                    continue
                for part in response.content.parts:
                    room -= len(part.text or " ")
                if room < 0:
                    raise ModelError(
                        f"Model {name!r} was stopped: its reply passed {MAX_VALUE_BYTES >> 20} MiB."
                    )
                if self._streams:
                    scope.stream_content(as_content(response.content))
        if whole is None:
            raise ModelError(f"Model {name!r} ended without a whole reply.", retryable=True)
        return whole

    def on_error(self, error: Exception) -> dict[str, Any]:
        self._report_end(error=describe(error))
        raise error

    def on_halt(self) -> None:
        self._report_end()

    def on_stored(self, result: dict[str, Any]) -> None:
        if not self._silent:
            self.scope.emit(Event(content=result["content"], interrupted=result["truncated"]))
        self._report_end()
        if result["truncated"] and not self._silent:
            logger.warning(
                "The token limit cut the reply of %r short. Raise max_output_tokens.", self.scope.actor.author
            )

    def _report_start(self, request: LlmRequest) -> None:
        self._report_end()
        self._started, number = time.perf_counter(), self._requests_sent
        self._requests_sent += 1
        self.start_seq = self._report(
            ExecutionPhase.START,
            f"{self.key} started {number or ''}".strip(),
            instruction=request.instruction,
            last_message=request.contents[-1] if request.contents else None,
            message_count=len(request.contents),
        )
        span = self._traced
        span.set_content(
            "gen_ai.system_instructions", lambda: [{"type": "text", "content": request.instruction}]
        )
        span.set_content("gen_ai.input.messages", lambda: telemetry.as_messages(request.contents))

    def _report_end(self, error: str | None = None) -> None:
        """Report the last reply, which has been paid for whatever became of it."""
        response, self._response = self._response, None
        if response:
            facts: dict[str, Any] = {
                "finish_reason": response.finish_reason,
                "usage": response.usage,
                "error": error,
            }
            phase = ExecutionPhase.ERROR if error else ExecutionPhase.COMPLETE
            self._report(phase, model_name=response.model_name, **facts)

    def _report(
        self, phase: ExecutionPhase, key: str | None = None, model_name: str | None = None, **facts: Any
    ) -> int | None:
        metadata = ModelExecutionMetadata(
            phase=phase,
            node_id=self.scope.attempt.node_id,
            path=self.path,
            model_name=model_name or self._model.model_name,
            duration=None if phase is ExecutionPhase.START else time.perf_counter() - self._started,
            **facts,
        )
        self.scope.emit(event := execution_event(metadata), key)
        return event.seq

    def _span(self) -> AbstractContextManager[telemetry.Span]:
        model, request, config = self._model, self._request, self._request.config
        about = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": model.provider,
            "gen_ai.conversation.id": self.scope.run.key.session_id,
            "gen_ai.request.model": model.model_name,
            "gen_ai.request.temperature": config.temperature,
            "gen_ai.request.top_p": config.top_p,
            "gen_ai.request.top_k": config.top_k,
            "gen_ai.request.max_tokens": config.max_output_tokens,
            "gen_ai.request.stop_sequences": config.stop_sequences,
            "gen_ai.request.presence_penalty": config.presence_penalty,
            "gen_ai.request.frequency_penalty": config.frequency_penalty,
            "gen_ai.request.seed": config.seed,
            "gen_ai.output.type": "json" if request.output_schema else None,
        }
        return telemetry.span(f"chat {model.model_name}", about | _server(model.server_url), client=True)


def _describe(span: telemetry.Span, model: Model, response: LlmResponse) -> None:
    if not span.is_on:
        return
    usage, reason = response.usage, response.finish_reason
    span.set(
        {
            "gen_ai.provider.name": response.provider,
            "gen_ai.response.id": response.id,
            "gen_ai.response.model": response.served_model or response.model_name or model.model_name,
            "gen_ai.response.finish_reasons": [reason],
            "gen_ai.usage.input_tokens": usage and usage.prompt_token_count,
            "gen_ai.usage.output_tokens": usage and usage.candidates_token_count,
            "gen_ai.usage.cache_read.input_tokens": usage and usage.cached_content_token_count,
            "gen_ai.usage.cache_creation.input_tokens": usage and usage.cache_write_token_count,
            "gen_ai.usage.reasoning.output_tokens": usage and usage.thoughts_token_count,
            **_server(response.server_url),
        }
    )


def _server(address: str | None) -> dict[str, Any]:
    if not address:
        return {}
    url = urlsplit(address)
    return {"server.address": url.hostname, "server.port": url.port or (443 if url.scheme == "https" else 80)}


def _editable(request: LlmRequest) -> LlmRequest:
    """A copy that a hook may change in place. The original's settings are shared by all of the agent's runs."""
    return replace(
        request,
        contents=CopyOnReadList(list(request.contents)),
        tools=list(request.tools),
        config=request.config.model_copy(),
    )


def _checked(model: Model, response: LlmResponse, request: LlmRequest) -> dict[str, Any]:
    """The fields of a `ModelReply`. Silence is an answer only after tools, which may have done the whole job."""
    truncated, content = response.finish_reason == "max_tokens", response.content
    if content.get_function_calls():
        content = _with_unique_ids(content, request)
    elif not content.get_text().strip():
        if truncated:
            raise ModelError(
                f"Model {model.model_name!r} reached its token limit before it replied. Raise max_output_tokens."
            )
        if not request.contents[-1].get_function_responses():
            raise ModelError(f"Model {model.model_name!r} gave an empty reply.", retryable=True)
    content = Content(role="model", parts=content.parts)
    counted = response.usage.prompt_token_count if response.usage else 0
    return {
        "content": content,
        "id": response.id or new_id(),
        "truncated": truncated,
        "prompt_tokens": counted,
    }


def _with_text(content: Content, text: str) -> Content:
    """A reply with other text. Its thoughts come first and its calls last, as models give them."""
    thoughts = [part for part in content.parts if part.thought]
    rest = [part for part in content.parts if not part.thought and part.text is None]
    return Content(role="model", parts=[*thoughts, *([Part(text=text)] if text else []), *rest])


def _with_unique_ids(content: Content, request: LlmRequest) -> Content:
    """Some servers give no call ids, or the same ones in every reply. Others refuse such a history."""
    used = {call.id for message in request.contents for call in message.get_function_calls()}
    parts: list[Part] = []
    for part in content.parts:
        if call := part.function_call:
            if not call.id or call.id in used:
                call = call.model_copy(update={"id": f"call_{new_id()}"})
                part = part.model_copy(update={"function_call": call})
            used.add(call.id)
        parts.append(part)
    return Content(parts=parts)
