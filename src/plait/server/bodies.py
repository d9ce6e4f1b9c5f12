"""The JSON that the API takes and gives."""

from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from fastapi import Query
from pydantic import BaseModel, ConfigDict, Field, model_validator

from plait.events import Event, Interrupt, ModelExecutionMetadata, NodeExecutionMetadata, Wait
from plait.jsonable import jsonable
from plait.limits import MAX_MESSAGE_PARTS
from plait.runners import Caller, RunResult, answer
from plait.runtime.request import IfBusy
from plait.sessions import ForkOrigin, Session
from plait.sessions.session import SessionStatus
from plait.types import Blob, Content, FileData, Part, UsageMetadata, as_content
from plait.workers import Unavailable

T = TypeVar("T")

# Every backend can compare a count with this.
MAX_NUMBER = 2**31 - 1
_MAX_KEYS = 100
MAX_ROLES = 100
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


TextOrMessage = Annotated[str, Field(min_length=1)] | Message


def content_of(message: str | Message | None) -> Content:
    if isinstance(message, Message):
        return Content(role="user", parts=[Part(**dict(part)) for part in message.parts])
    return as_content(message)


class Person(Body):
    user_id: str
    roles: list[str] = Field(default_factory=list, max_length=MAX_ROLES, fail_fast=True)


class Answering(Body):
    """A body that may hold answers."""

    by: str | Person | None = Field(None, description="Who answers. Only an operator may state this.")

    def stated_caller(self) -> Caller | None:
        if isinstance(self.by, Person):
            return Caller(self.by.user_id, self.by.roles)
        return None if self.by is None else Caller(self.by)


class RunRequest(Answering):
    """A `message`, or `answers` by the id of their interrupt."""

    message: TextOrMessage | None = None
    answers: dict[str, dict[str, Any]] | None = Field(None, min_length=1, max_length=MAX_MESSAGE_PARTS)
    abandon: bool = Field(False, strict=True)
    if_busy: IfBusy = "refuse"
    queue: bool = Field(False, strict=True)
    invocation_id: str | None = Field(None, description="The id of the turn that a message begins.")

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if (self.message is None) == (self.answers is None):
            raise ValueError("Send either a message or answers.")
        if self.answers and (self.abandon or self.queue or self.if_busy != "refuse"):
            raise ValueError("if_busy, abandon and queue go with a message, not with answers.")
        if self.by is not None and not self.answers:
            raise ValueError("by goes with answers, not with a message.")
        if self.queue and self.if_busy not in ("refuse", "queue"):
            raise ValueError(f"queue contradicts if_busy={self.if_busy!r}.")
        return self

    def content(self) -> Content:
        return answer(self.answers) if self.answers else content_of(self.message)


class Accepted(BaseModel):
    """It is stored, and takes effect whether or not the client stays."""

    accepted: Literal[True] = True


class Question(BaseModel):
    """An open interrupt. Its answer must fit `response_schema` and come from one of `approvers`, if it has them."""

    id: str
    payload: dict[str, Any]
    response_schema: dict[str, Any] | None = None
    approvers: list[str] | None = None


class RunReply(BaseModel):
    """`error` is there only if the run failed, and `truncated` if the token limit cut the text.

    `waits` and `wake_at` are there only if it waits for times or signals. A `queued` message has not begun.
    """

    status: Literal["completed", "paused", "failed", "cancelled", "blocked", "waiting", "queued"]
    text: str
    interrupts: list[Question]
    usage: UsageMetadata
    error: str | None = None
    truncated: bool = False
    waits: list[Wait] = Field(default_factory=list)
    wake_at: float | None = None

    @classmethod
    def of(cls, reply: RunResult) -> Self:
        if reply.status == "stalled":
            raise Unavailable(
                "This server is stopping. The run is saved, and goes on when a server is back: "
                "follow the session's events for its result."
            )
        return cls.model_validate(
            jsonable(
                {
                    name: getattr(reply, name)
                    for name, field in cls.model_fields.items()
                    if field.is_required() or getattr(reply, name)
                }
            )
        )

    @classmethod
    def queued(cls) -> Self:
        usage = UsageMetadata.model_validate(jsonable(UsageMetadata()))
        return cls(status="queued", text="", interrupts=[], usage=usage)


class SessionSummary(BaseModel):
    """`status`, `invocation_id`, `usage` and `error` are those of the latest turn."""

    id: str
    user_id: str
    status: SessionStatus
    interrupts: list[Interrupt]
    waits: list[Wait]
    wake_at: float | None = None
    invocation_id: str
    usage: UsageMetadata
    error: str | None = None
    event_count: int
    created_at: float
    updated_at: float
    forked_from: ForkOrigin | None = None

    @classmethod
    def of(cls, session: Session) -> Self:
        return cls.model_validate(jsonable(session))


class SessionDetail(SessionSummary):
    """`lengths` has the full length of each list or dict in `state` that `items` cut short."""

    state: dict[str, Any]
    lengths: dict[str, int] = Field(default_factory=dict)


def event_json(event: Event) -> dict[str, Any]:
    data: dict[str, Any] = jsonable(event)
    if event.execution:
        kinds: dict[type, str] = {NodeExecutionMetadata: "node", ModelExecutionMetadata: "model"}
        data["execution"]["kind"] = kinds.get(type(event.execution), "tool")
    return data
