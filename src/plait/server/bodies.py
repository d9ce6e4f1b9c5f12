"""The JSON that the API takes and gives."""

from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from fastapi import Query
from pydantic import BaseModel, ConfigDict, Field, model_validator

from plait.events import Event, Interrupt, ModelExecutionMetadata, NodeExecutionMetadata
from plait.jsonable import jsonable
from plait.limits import MAX_MESSAGE_PARTS
from plait.runners import RunResult, answer
from plait.sessions import Session
from plait.sessions.session import SessionStatus
from plait.types import Blob, Content, FileData, Part, UsageMetadata, as_content
from plait.workers import Unavailable

T = TypeVar("T")

# Every backend can compare a count with this.
MAX_NUMBER = 2**31 - 1
_MAX_KEYS = 100
Limit = Annotated[int, Query(ge=1, le=1000)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _has_few_keys(cls, data: Any) -> Any:
        # Otherwise each unknown key would become an error of its own.
        if isinstance(data, dict) and len(data) > _MAX_KEYS:
            raise ValueError(f"This has {len(data):,} keys. It takes only: {', '.join(cls.model_fields)}.")
        return data


class Page(BaseModel, Generic[T]):
    """Pass `next_cursor` as `cursor` for the next page. A page may be short and not the last."""

    items: list[T]
    next_cursor: str | None


class MessagePart(Body):
    """Text, a file in base64, or the address of a file."""

    text: str | None = Field(None, min_length=1)
    inline_data: Blob | None = None
    file_data: FileData | None = None

    @model_validator(mode="after")
    def _holds_one_thing(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError("A part has exactly one of text, inline_data and file_data.")
        return self


class Message(Body):
    role: Literal["user"] = "user"
    parts: list[MessagePart] = Field(min_length=1, max_length=MAX_MESSAGE_PARTS, fail_fast=True)


class RunRequest(Body):
    """A `message`, or `answers` by the id of their interrupt."""

    message: Annotated[str, Field(min_length=1)] | Message | None = None
    answers: dict[str, dict[str, Any]] | None = Field(None, min_length=1, max_length=MAX_MESSAGE_PARTS)
    abandon: bool = Field(False, strict=True)
    queue: bool = Field(False, strict=True)

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if (self.message is None) == (self.answers is None):
            raise ValueError("Send either a message or answers.")
        if self.answers and (self.abandon or self.queue):
            raise ValueError("abandon and queue go with a message, not with answers.")
        return self

    def content(self) -> Content:
        if isinstance(self.message, Message):
            return Content(role="user", parts=[Part(**dict(part)) for part in self.message.parts])
        return answer(self.answers) if self.answers else as_content(self.message)


class Question(BaseModel):
    """An open interrupt. Its answer must fit `response_schema`, if there is one."""

    id: str
    payload: dict[str, Any]
    response_schema: dict[str, Any] | None = None


class RunReply(BaseModel):
    """`error` is there only if the run failed, and `truncated` if the token limit cut the text."""

    status: Literal["completed", "paused", "failed", "cancelled", "blocked", "waiting"]
    text: str
    interrupts: list[Question]
    usage: UsageMetadata
    error: str | None = None
    truncated: bool = False

    @classmethod
    def of(cls, reply: RunResult) -> Self:
        if reply.status == "stalled":
            raise Unavailable(
                "This server is stopping. The run is saved, and goes on when a server is back: "
                "follow the session's events for its result."
            )
        shown = {name: getattr(reply, name) for name in cls.model_fields}
        return cls.model_validate(
            jsonable({name: it for name, it in shown.items() if it not in (None, False)})
        )


class SessionSummary(BaseModel):
    """`status`, `invocation_id`, `usage` and `error` are those of the latest turn."""

    id: str
    user_id: str
    status: SessionStatus
    interrupts: list[Interrupt]
    invocation_id: str
    usage: UsageMetadata
    error: str | None = None
    event_count: int
    created_at: float
    updated_at: float

    @classmethod
    def of(cls, session: Session) -> Self:
        return cls.model_validate(jsonable(session))


class SessionDetail(SessionSummary):
    state: dict[str, Any]


class Approval(Interrupt):
    """An open interrupt, with the session that waits for its answer."""

    user_id: str
    session_id: str


def event_json(event: Event) -> dict[str, Any]:
    data: dict[str, Any] = jsonable(event)
    if event.execution:
        kinds: dict[type, str] = {NodeExecutionMetadata: "node", ModelExecutionMetadata: "model"}
        data["execution"]["kind"] = kinds.get(type(event.execution), "tool")
    return data
