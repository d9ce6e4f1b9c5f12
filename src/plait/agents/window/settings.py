"""`Window`, as a user gives it."""

from dataclasses import dataclass

from plait.agents.tokens import preamble_size
from plait.errors import InvalidArgument, check_count
from plait.models import LlmRequest, Model

# A summary's own request holds an instruction, the summary so far, and some of the conversation.
_SMALLEST_WITH_SUMMARY = 256
# Room for a message of a few words.
_SMALLEST_MESSAGE = 16


@dataclass(frozen=True, slots=True)
class Window:
    """Keeps each request of an LLM node or agent within `max_tokens`. The stored history is not changed.

    Older turns are left out, or folded into a stored summary by the model `summarizer`. A tool's result of more
    than `max_tool_result_tokens`, by default a quarter of the window, is sent as its start, with a tool to read on.
    """

    max_tokens: int
    summarizer: Model | None = None
    max_tool_result_tokens: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.summarizer, Model | None):
            raise InvalidArgument(
                f"A Window's summarizer must be a plait.models.Model, not {self.summarizer!r:.60}."
            )
        if self.summarizer:
            check_count(
                "The max_tokens of a Window with a summarizer", self.max_tokens, least=_SMALLEST_WITH_SUMMARY
            )
        check_count("A Window's max_tokens", self.max_tokens)
        check_count("A Window's max_tool_result_tokens", self.max_tool_result_tokens, optional=True)
        if (self.max_tool_result_tokens or 0) > self.max_tokens:
            raise InvalidArgument(
                f"A Window's max_tool_result_tokens={self.max_tool_result_tokens} is more than its "
                f"max_tokens={self.max_tokens}."
            )


def check_window(window: object, request: LlmRequest) -> None:
    """Refuse what is no `Window`, or has no room for a message beside this request's instruction and tools."""
    if not isinstance(window, Window):
        raise InvalidArgument(
            f"window must be a plait.agents.Window, such as Window(8000), not {window!r:.60}."
        )
    if (needed := preamble_size(request).tokens) + _SMALLEST_MESSAGE > window.max_tokens:
        raise InvalidArgument(
            f"the window of max_tokens={window.max_tokens} is too small: the instruction and tools alone take "
            f"about {needed} tokens. Raise max_tokens, or shorten them."
        )
