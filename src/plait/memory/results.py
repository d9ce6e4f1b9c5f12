"""What the store's methods return: plain dicts that serialise as JSON. Times are ISO 8601, in UTC."""

from datetime import UTC, datetime
from typing import Any, Generic, TypedDict, TypeVar

T = TypeVar("T")


class Origin(TypedDict):
    """The turn that wrote an entry's text, and the user's words if it was learned from them."""

    app_name: str
    session_id: str
    invocation_id: str
    quote: str | None


class Entry(TypedDict):
    """A memory. `source` and `line` say where an indexed chunk is from. `value` is a LangGraph item's."""

    id: str
    content: str
    title: str | None
    tags: list[str]
    namespace: str
    user_id: str | None
    author: str | None
    session_id: str | None
    source: str | None
    line: int | None
    value: dict[str, Any] | None
    key: str | None
    origin: Origin | None
    created_at: str
    updated_at: str


class Hit(Entry):
    """A search result. `rank` counts from 1. `score`, from 0 to 1, compares the hits of one search."""

    score: float
    rank: int


class Page(TypedDict, Generic[T]):
    """Part of a listing. `next_cursor` fetches the next part, and is `None` on the last."""

    items: list[T]
    next_cursor: str | None


class Added(TypedDict):
    id: str
    namespace: str


class Version(TypedDict):
    content: str
    replaced_at: str
    replaced_by: str | None


class Owner(TypedDict):
    user_id: str | None
    agent_id: str | None
    namespace: str
    entries: int


class SessionRecord(TypedDict):
    session_id: str
    agent_id: str
    namespace: str
    summary: str | None
    started_at: str
    ended_at: str | None
    event_counts: dict[str, int]


class LoggedEvent(TypedDict):
    id: str
    session_id: str | None
    event_type: str
    content: str
    created_at: str


class Scratch(TypedDict):
    key: str
    value: Any
    expires_at: str | None


class Skipped(TypedDict):
    path: str
    reason: str


class IndexReport(TypedDict):
    files: int
    added: int
    unchanged: int
    removed: int
    skipped: list[Skipped]


def timestamp(seconds: float | None = None) -> str:
    """A moment as text: now, unless `seconds` since the epoch are given."""
    moment = datetime.now(UTC) if seconds is None else datetime.fromtimestamp(seconds, UTC)
    return moment.isoformat(timespec="microseconds")
