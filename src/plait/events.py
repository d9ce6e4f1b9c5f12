"""What a run reports: text, tool calls, questions, and the lifecycle of nodes, models and tools."""

import os
import time
from enum import StrEnum
from typing import Any, Literal, NamedTuple, Self, cast

from pydantic import Field, model_validator

from plait.types import Content, Data, FunctionCall, FunctionResponse, Part, UsageMetadata, unchecked

__all__ = [
    "Event",
    "EventActions",
    "EventUtils",
    "ExecutionPhase",
    "Interrupt",
    "InterruptNotice",
    "LongRunningEvent",
    "ModelExecutionMetadata",
    "NodeExecutionMetadata",
    "ToolExecutionMetadata",
    "Wait",
]

INTERRUPT_FUNCTION = "graph_interrupt"
USER = "user"

Outcome = Literal["completed", "paused", "failed", "cancelled", "stalled", "blocked", "waiting"]


def new_id() -> str:
    return os.urandom(12).hex()


class ExecutionPhase(StrEnum):
    """Where a node, model call or tool call stands."""

    START = "start"
    COMPLETE = "complete"
    ERROR = "error"


class Execution(Data):
    phase: ExecutionPhase
    node_id: str
    # The same for each phase of one execution, and an extension of the path of what it runs in.
    path: str = ""
    duration: float | None = None
    error: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_kind(cls, data: Any) -> Any:
        # The HTTP API names the class in `kind`, for clients in other languages.
        if isinstance(data, dict) and "kind" in data:
            return {name: value for name, value in data.items() if name != "kind"}
        return data

    @classmethod
    def from_event(cls, event: "Event") -> Self | None:
        """The event's metadata if it is of this kind, else `None`."""
        return event.execution if isinstance(event.execution, cls) else None


class NodeExecutionMetadata(Execution):
    """A node started, finished or failed. `attempt` counts from 1."""

    node_type: str
    node_description: str | None = None
    step_number: int = 0
    attempt: int = 1


class ModelExecutionMetadata(Execution):
    """A model call started, finished or failed.

    The start holds the instruction, the request's last message and the number of its messages:
    the whole request would make storage grow with the square of the history.
    """

    model_name: str
    instruction: str | None = None
    last_message: Content | None = None
    message_count: int | None = None
    finish_reason: str | None = None
    usage: UsageMetadata | None = None


class ToolExecutionMetadata(Execution):
    """A tool call started, finished or failed. Its arguments and result are JSON text.

    `rejected` is true at the end of a call that did not run because its approval was refused.
    """

    tool_name: str
    tool_id: str
    input_args: str | None = None
    output_result: str | None = None
    rejected: bool | None = None


class EventActions(Data):
    """What an event changes: the update that a node made to the session's state, or a transfer."""

    state_delta: dict[str, Any] = Field(default_factory=dict)
    transfer_to_agent: str | None = None


class Event(Data):
    """Something that happened in a run.

    `seq` numbers a session's stored events from 1. A `partial` event is a piece of streamed text and
    is never stored. `interrupted` marks text that was cut short, by a cancel, a failure or the token limit.
    `outcome` is set on the events with which a run ends or pauses. An event that is `private_to` an agent
    may quote that agent's memory; of such an event, other agents' code sees only an answer.
    `answered_by` is who gave the answers in an event, and `wake_at` when a run that is waiting goes on.
    """

    id: str = Field(default_factory=new_id)
    invocation_id: str = ""
    author: str = ""
    branch: str | None = None
    timestamp: float = Field(default_factory=time.time)
    seq: int | None = None
    content: Content | None = None
    partial: bool = False
    interrupted: bool = False
    outcome: Outcome | None = None
    actions: EventActions = Field(default_factory=EventActions)
    execution: NodeExecutionMetadata | ModelExecutionMetadata | ToolExecutionMetadata | None = None
    usage_metadata: UsageMetadata | None = None
    error_code: str | None = None
    error_message: str | None = None
    custom_metadata: dict[str, Any] | None = None
    private_to: str | None = None
    answered_by: str | None = None
    wake_at: float | None = None

    @classmethod
    def model_validate(cls, obj: Any, **options: Any) -> Self:
        """An event from its fields, as the HTTP API gives them. One with an `interrupt` is a `LongRunningEvent`."""
        if cls is Event and isinstance(obj, dict) and "interrupt" in obj:
            return cast(Self, LongRunningEvent.model_validate(obj, **options))
        return super().model_validate(obj, **options)

    def get_text(self) -> str:
        """The event's text, without thoughts."""
        return self.content.get_text() if self.content else ""

    def get_function_calls(self) -> list[FunctionCall]:
        """The tool calls that a model asked for."""
        return self.content.get_function_calls() if self.content else []

    def get_function_responses(self) -> list[FunctionResponse]:
        """The tool results, or the user's answers."""
        return self.content.get_function_responses() if self.content else []

    def is_final_response(self) -> bool:
        """Whether this is the run's answer: the last event of a finished run, and no other."""
        return self.outcome == "completed"

    def is_error(self) -> bool:
        """Whether this event reports that the run failed."""
        return self.error_code is not None


def node_event(facts: dict[str, Any], delta: dict[str, Any], invocation_id: str, author: str) -> Event:
    """A node's lifecycle event. Every step has two, and all that they hold is known to be valid."""
    fields = {
        "id": new_id(),
        "invocation_id": invocation_id,
        "author": author,
        "timestamp": time.time(),
        "actions": unchecked(EventActions, {"state_delta": delta}),
        "execution": unchecked(NodeExecutionMetadata, facts),
    }
    return unchecked(Event, fields)


def execution_event(execution: Execution) -> Event:
    """A model's or a tool's lifecycle event. Validation would try `execution` as each kind of metadata."""
    actions = unchecked(EventActions, {"state_delta": {}})
    return unchecked(
        Event, {"id": new_id(), "timestamp": time.time(), "actions": actions, "execution": execution}
    )


def partial_event(
    content: Content, invocation_id: str, author: str, branch: str | None, timestamp: float
) -> Event:
    """The event for a piece of streamed text."""
    fields = {
        "id": new_id(),
        "invocation_id": invocation_id,
        "author": author,
        "branch": branch,
        "timestamp": timestamp,
        "content": content,
        "partial": True,
        "actions": unchecked(EventActions, {"state_delta": {}}),
    }
    return unchecked(Event, fields)


class Piece(NamedTuple):
    """Streamed text on its way to the consumer, far lighter than the event that it becomes."""

    text: str
    invocation_id: str
    author: str
    branch: str | None
    timestamp: float

    def event(self) -> Event:
        content = unchecked(Content, {"role": "model", "parts": [unchecked(Part, {"text": self.text})]})
        return partial_event(content, *self[1:])


class Interrupt(Data):
    """A question that a run has paused for. An answer must fit `response_schema`, a JSON Schema, if there is one.

    At `expires_at`, in seconds since the epoch, `default` becomes the answer. If there are `approvers`, only
    they may answer: each is a user's id, or `role:` and a role. `path` is the place in the run that asks, and
    begins with the `path` of its node's events.
    """

    id: str
    payload: dict[str, Any]
    node_id: str
    response_schema: dict[str, Any] | None = None
    asked_at: float = 0.0
    expires_at: float | None = None
    default: dict[str, Any] | None = None
    approvers: list[str] | None = None
    path: str = ""


class InterruptNotice(Interrupt):
    """An interrupt as `on_interrupt` gets it. `reminder` is 0 the first time, and then counts the reminders."""

    app_name: str
    user_id: str
    session_id: str
    reminder: int


class Wait(Data):
    """What a node waits for: the `signal` of this name, whose data must fit `data_schema`, or `wake_at`."""

    node_id: str
    signal: str | None = None
    data_schema: dict[str, Any] | None = None
    wake_at: float | None = None


class LongRunningEvent(Event):
    """The run paused for an answer. Send a `FunctionResponse` with the id of `function_response`."""

    interrupt: Interrupt

    @property
    def function_call(self) -> FunctionCall:
        """The question, with its payload as `args`."""
        return FunctionCall(id=self.interrupt.id, name=INTERRUPT_FUNCTION, args=self.interrupt.payload)

    @property
    def function_response(self) -> FunctionResponse:
        """The question in the shape of its answer, with its payload as `response`."""
        return FunctionResponse(
            id=self.interrupt.id, name=INTERRUPT_FUNCTION, response=self.interrupt.payload
        )


class EventUtils:
    """Questions about events."""

    @staticmethod
    def is_graph_event(event: Event) -> bool:
        """Whether this is a lifecycle event of a node, model call or tool call. Those have no content."""
        return event.execution is not None
