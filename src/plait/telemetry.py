"""OpenTelemetry spans for runs, nodes, model calls and tool calls, by the GenAI conventions.

There are none until the program sets OpenTelemetry's global tracer provider, or calls `configure`.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from plait import __version__
from plait.errors import needs_extra
from plait.jsonable import as_text
from plait.types import Content, Part

if TYPE_CHECKING:
    from opentelemetry.trace import Span as OtelSpan
    from opentelemetry.trace import TracerProvider

__all__ = ["configure"]

_CONTENT_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"

_provider: "TracerProvider | None" = None
_capture_content: bool | None = None


def configure(
    tracer_provider: "TracerProvider | None" = None, *, capture_content: bool | None = None
) -> None:
    """Send Plait's spans to `tracer_provider`, or over OTLP to where the `OTEL_*` variables say.

    Spans hold messages, tool arguments, results and error messages only with `capture_content`, which
    defaults to whether `OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT` is `true`.
    """
    global _provider, _capture_content
    if tracer_provider is None:
        with needs_extra("otel", "Exporting spans"):
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
        tracer_provider = TracerProvider()
        tracer_provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    _provider, _capture_content = tracer_provider, capture_content


class Span:
    """A span, or nothing while tracing is off."""

    def __init__(self, span: "OtelSpan | None" = None) -> None:
        self._span = span
        asked = span and os.environ.get(_CONTENT_VARIABLE, "").lower() in (
            "true",
            "span_only",
            "span_and_event",
        )
        self._with_content = bool(span and (asked if _capture_content is None else _capture_content))

    @property
    def is_on(self) -> bool:
        return self._span is not None

    def set(self, attributes: dict[str, Any]) -> None:
        if self._span:
            self._span.set_attributes({key: value for key, value in attributes.items() if value is not None})

    def set_content(self, key: str, value: Callable[[], Any]) -> None:
        if self._with_content:
            self.set({key: as_text(value())})

    def fail(self, kind: str, message: str) -> None:
        if self._span:
            from opentelemetry.trace import StatusCode

            self._span.set_attribute("error.type", kind)
            self._span.set_status(StatusCode.ERROR, message if self._with_content else None)


_OFF = nullcontext(Span())


def span(name: str, attributes: dict[str, Any], *, client: bool = False) -> AbstractContextManager[Span]:
    """A span around a block. An `Exception` marks it as failed; a pause or a cancel doesn't."""
    provider = _current_provider()
    return _recorded(provider, name, attributes, client) if provider else _OFF


def is_on() -> bool:
    return _current_provider() is not None


def _current_provider() -> "TracerProvider | None":
    # A program that has set the global provider has imported this module.
    trace = sys.modules.get("opentelemetry.trace")
    if _provider is not None or not hasattr(trace, "set_tracer_provider"):
        return _provider
    assert trace is not None
    provider: TracerProvider = trace.get_tracer_provider()
    return None if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider) else provider


@contextmanager
def _recorded(
    provider: "TracerProvider",
    name: str,
    attributes: dict[str, Any],
    client: bool,
) -> Iterator[Span]:
    from langgraph.errors import GraphBubbleUp
    from opentelemetry.trace import SpanKind

    with provider.get_tracer("plait", __version__).start_as_current_span(
        name,
        kind=SpanKind.CLIENT if client else SpanKind.INTERNAL,
        record_exception=False,
        set_status_on_exception=False,
    ) as started:
        recording = Span(started)
        recording.set(attributes)
        try:
            yield recording
        except GraphBubbleUp:
            raise
        except Exception as error:
            recording.fail(type(getattr(error, "cause", None) or error).__name__, str(error))
            raise


def as_messages(contents: Iterable[Content], **facts: str) -> list[dict[str, Any]]:
    """Messages in the shape that the conventions give them."""
    messages = []
    for content in contents:
        role = (
            "assistant" if content.role == "model" else "tool" if content.get_function_responses() else "user"
        )
        messages.append({"role": role, "parts": [_as_part(part) for part in content.parts], **facts})
    return messages


def _as_part(part: Part) -> dict[str, Any]:
    if call := part.function_call:
        return {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.args}
    if result := part.function_response:
        return {"type": "tool_call_response", "id": result.id, "response": result.response}
    if file := part.inline_data or part.file_data:
        return {"type": "file", "mime_type": file.mime_type}
    return {"type": "reasoning" if part.thought else "text", "content": part.text or ""}
