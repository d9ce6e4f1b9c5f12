"""What a session service gives back."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, cast

from plait.events import Event, Interrupt, Wait
from plait.sessions.head import Head
from plait.storage.base import SessionRow
from plait.types import UsageMetadata

SessionStatus = Literal[
    "new", "running", "paused", "completed", "failed", "cancelled", "stalled", "forked", "blocked", "waiting"
]


@dataclass(kw_only=True, slots=True)
class Session:
    """One conversation of one user with one app.

    `status`, `invocation_id`, `usage` and `error` are those of the latest turn. A `stalled` run has lost
    its worker, to a crash or a shutdown, and waits to be resumed. A `waiting` one has `waits`, the
    earliest of which ends at `wake_at`; with `interrupts` too, it is `paused`.
    """

    id: str
    app_name: str
    user_id: str
    status: SessionStatus
    interrupts: list[Interrupt]
    invocation_id: str
    usage: UsageMetadata
    error: str | None
    event_count: int
    created_at: float
    updated_at: float
    state: dict[str, Any] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    waits: list[Wait] = field(default_factory=list)
    wake_at: float | None = None


@dataclass(frozen=True, slots=True)
class SessionPage:
    """Sessions without their state and events, latest first. Pass `next_cursor` on for the next page."""

    sessions: list[Session]
    next_cursor: str | None

    def __iter__(self) -> Iterator[Session]:
        return iter(self.sessions)

    def __len__(self) -> int:
        return len(self.sessions)


@dataclass(frozen=True, kw_only=True, slots=True)
class Step:
    """The state after one step of a session's graph.

    `number` counts through the whole session. `ran` is empty where a turn begins, and `next` where it
    ends. `changed` has the keys that the step wrote, and `event_count` the events up to it.
    """

    number: int
    invocation_id: str
    timestamp: float
    ran: list[str]
    next: list[str]
    changed: list[str]
    state: dict[str, Any]
    event_count: int


def summary(row: SessionRow, head: Head) -> Session:
    """A session without its state and events."""
    stalled = row.status == "running" and not row.lease_left
    return Session(
        id=row.key.session_id,
        app_name=row.key.app_name,
        user_id=row.key.user_id,
        status="stalled" if stalled else cast(SessionStatus, row.status),
        interrupts=head.interrupts(),
        invocation_id=head.invocation_id,
        usage=head.usage,
        error=head.error,
        event_count=row.event_count,
        created_at=row.created_at,
        updated_at=row.updated_at,
        waits=head.waits(),
        wake_at=head.wake_at(),
    )
