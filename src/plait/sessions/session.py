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


@dataclass(frozen=True, slots=True)
class ForkOrigin:
    """Where a fork came from, and the state keys that it `edited`. Without `has_work` it had nothing to resume."""

    session_id: str
    step: int
    edited: list[str]
    has_work: bool


@dataclass(kw_only=True, slots=True)
class Session:
    """One conversation of one user with one app.

    `status`, `invocation_id`, `usage` and `error` are those of the latest turn. A `stalled` run has lost
    its worker, to a crash or a shutdown, and waits to be resumed. A `waiting` one has `waits`, the
    earliest of which ends at `wake_at`; with `interrupts` too, it is `paused`. `lengths` has the full length
    of each list or dict in `state` that `max_items` cut short.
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
    forked_from: ForkOrigin | None = None
    lengths: dict[str, int] = field(default_factory=dict)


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
    ends. `changed` has the keys that the step wrote, and `event_count` the events up to it. `lengths` has the
    full length of each list or dict in `state` that `max_items` cut short.
    """

    number: int
    invocation_id: str
    timestamp: float
    ran: list[str]
    next: list[str]
    changed: list[str]
    state: dict[str, Any]
    event_count: int
    lengths: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Change:
    """What a step did to a state key. The `value` of an "append" is the items that it added to a list or dict.

    `length` is that of the whole list or dict afterwards. `omitted` counts the items that `max_items` cut from
    the front of `value`.
    """

    kind: Literal["set", "append", "remove"]
    value: Any = None
    length: int | None = None
    omitted: int = 0


@dataclass(frozen=True, kw_only=True, slots=True)
class StepChanges:
    """A `Step` with its `changes` in place of its state. They have the keys whose values differ from before."""

    number: int
    invocation_id: str
    timestamp: float
    ran: list[str]
    next: list[str]
    changed: list[str]
    changes: dict[str, Change]
    event_count: int


@dataclass(frozen=True, slots=True)
class Slice:
    """The items of a list or dict from position `start`, and its `length`. Any other value is whole, with no length."""

    value: Any
    start: int
    length: int | None


def summary(row: SessionRow, head: Head) -> Session:
    """A session without its state and events."""
    stalled = row.status == "running" and not row.lease_left
    fork = head.forked_from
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
        forked_from=ForkOrigin(fork["session_id"], fork["step"], fork["edited"], fork["has_work"])
        if fork
        else None,
    )
