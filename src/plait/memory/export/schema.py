"""The records of an export, and what an import requires of each. `quoted` names the field shown as text."""

import json
from datetime import datetime
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from plait.memory import checks


def _storable(text: str) -> str:
    return text and checks.text(text, "It", checks.MAX_VALUE)


def _timestamp(text: str) -> str:
    datetime.fromisoformat(text)
    return _storable(text)


def _json(text: str) -> str:
    try:
        checks.as_json(json.loads(text), "It", force_unsafe=True)
    except RecursionError:
        raise ValueError("It is nested too deeply.") from None
    return _storable(text)


Text = Annotated[str, Field(max_length=checks.MAX_CONTENT), AfterValidator(_storable)]
Name = Annotated[str, Field(min_length=1, max_length=checks.MAX_NAME), AfterValidator(_storable)]
Key = Annotated[str, Field(max_length=checks.MAX_KEY), AfterValidator(_storable)]
Path = Annotated[str, Field(max_length=checks.MAX_PATH), AfterValidator(_storable)]
Id = Annotated[str, Field(max_length=checks.MAX_ID), AfterValidator(_storable)]
Tags = Annotated[list[Name], AfterValidator(checks.tags)]
Timestamp = Annotated[str, AfterValidator(_timestamp)]
Json = Annotated[str, AfterValidator(_json)]
Seconds = Annotated[float, Field(ge=0, lt=10 * checks.MAX_SECONDS)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)


class ExportedOrigin(_Strict):
    app_name: Name
    session_id: Name
    invocation_id: Name
    quote: Text | None = None


class ExportedStatement(_Strict):
    origin: ExportedOrigin | None = None
    said_at: Timestamp


class ExportedFields(_Strict):
    title: Name | None = None
    tags: Tags
    author: Id | None = None
    updated_at: Timestamp


class ExportedVersion(_Strict):
    content: Text
    replaced_at: Timestamp
    replaced_by: Id | None = None
    fields: ExportedFields | None = None
    statements: list[ExportedStatement] = []


class ExportedEntry(_Strict):
    quoted: ClassVar[str] = "content"

    id: Name
    user_id: Id
    namespace: Name
    key: Key
    note_key: Name | None = None
    title: Name | None = None
    tags: Tags
    author: Id | None = None
    session_id: Name | None = None
    source: Path | None = None
    line: Annotated[int, Field(gt=0, lt=2**31)] | None = None
    value: Json | None = None
    ttl: Seconds | None = None
    expires_at: Seconds | None = None
    created_at: Timestamp
    updated_at: Timestamp
    history: list[ExportedVersion] = []
    statements: list[ExportedStatement] = []
    content: Text = ""

    @model_validator(mode="after")
    def _holds_something(self) -> Self:
        value: Any = None if self.value is None else json.loads(self.value)
        if not (self.content.strip() if self.value is None else isinstance(value, dict)):
            raise ValueError("It has no text, or a value that is no JSON object.")
        return self


class Activity(_Strict):
    """A row of `table`. `label` names the field in its heading."""

    table: ClassVar[str]
    quoted: ClassVar[str]
    label: ClassVar[str] = "key"
    order: ClassVar[str] = "key"

    user_id: Id
    owner: Id


class ExportedSession(Activity):
    table, quoted, label, order = "memory_sessions", "summary", "started_at", "seq"

    id: Name
    agent_id: Name
    namespace: Name
    started_at: Timestamp
    ended_at: Timestamp | None = None
    summary: Text | None = None


class ExportedEvent(Activity):
    table, quoted, label, order = "memory_events", "content", "event_type", "seq"

    id: Name
    session_id: Name | None = None
    event_type: Name
    created_at: Timestamp
    content: Text


class ExportedScratch(Activity):
    table, quoted = "memory_scratch", "value"

    key: Name
    expires_at: Seconds | None = None
    value: Json


class ExportedReceipt(Activity):
    table, quoted = "memory_receipts", "result"

    key: Name
    result: Json


ACTIVITY: dict[str, type[Activity]] = {
    "session": ExportedSession,
    "event": ExportedEvent,
    "scratch": ExportedScratch,
    "receipt": ExportedReceipt,
}
