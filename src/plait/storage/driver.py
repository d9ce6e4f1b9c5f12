"""What a database supplies to `ThreadedStorage`: blocking connections.

Any call may be repeated on a new connection after its reply was lost, so each is safe to repeat.
Stored times are whole microseconds since the epoch.
"""

import secrets
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Protocol, TypeVar

from plait.database.base import Database
from plait.storage.base import Batch, Lease, Query, SessionKey, SessionRow
from plait.storage.cursors import MarkPosition, Position

MICROSECONDS = 1_000_000


@dataclass(slots=True)
class Commit:
    """A batch to write. Its random `stamp` is stored with it, so a retry can tell that it was applied."""

    lease: Lease
    batch: Batch
    stamp: int = field(default_factory=lambda: secrets.randbits(63))

    @property
    def size(self) -> int:
        batch = self.batch
        return len(batch.head or b"") + sum(map(len, batch.events)) + sum(map(len, batch.puts.values()))


class StoredRow(NamedTuple):
    """A session's row as a database returns it."""

    app_name: str | bytes
    user_id: str | bytes
    session_id: str | bytes
    head: bytes
    status: str | bytes
    waiting: int
    event_count: int
    created_at: int
    updated_at: int
    row_id: int
    token: str | bytes
    revision: int
    lease_left: int

    def position(self) -> Position:
        return Position(self.updated_at, self.row_id)

    def row(self) -> SessionRow:
        return SessionRow(
            SessionKey(text(self.app_name), text(self.user_id), text(self.session_id)),
            self.head,
            text(self.status),
            bool(self.waiting),
            self.event_count,
            self.created_at / MICROSECONDS,
            self.updated_at / MICROSECONDS,
            max(self.lease_left, 0) / MICROSECONDS,
        )


class Connection(Protocol):
    """Methods without a docstring are those of `Storage`."""

    def acquire(self, key: SessionKey, token: str, seconds: float, create: bool) -> StoredRow | None:
        """Lease the session to `token`, unless another lease is live. Return the row, with its holder."""

    def write(self, commits: Sequence[Commit]) -> list[bool]:
        """Apply each commit whose token and revision match its session's. Return which were applied."""

    def stamps(self, lease: Lease) -> Collection[int]:
        """The stamps of the session's last commit and of the last commit before its latest `acquire`."""

    def release(self, key: SessionKey, token: str) -> bool:
        """End the lease, if `token` still holds it."""

    def amend(
        self, key: SessionKey, name: str, data: bytes | None, mark: tuple[str, float] | None
    ) -> bool: ...

    def request_cancel(self, key: SessionKey) -> bool: ...

    def cancel_requested(self, row_ids: Sequence[int]) -> Collection[str]:
        """The lease tokens of the given sessions that have a request to cancel."""

    def read(self, key: SessionKey) -> StoredRow | None: ...

    def events(self, key: SessionKey, after: int, last: int) -> list[bytes]:
        """The events numbered above `after`, up to and including `last`."""

    def get(self, key: SessionKey, names: Sequence[str]) -> dict[str, bytes]: ...

    def scan(self, key: SessionKey, prefix: str) -> dict[str, bytes]: ...

    def names(self, key: SessionKey, prefix: str) -> list[str]: ...

    def find(self, query: Query, below: Position, limit: int) -> list[StoredRow]:
        """The latest sessions before `below` that match the query's filters, in any order."""

    def marked(
        self, app_name: str, index: str, after: MarkPosition, until: float, limit: int
    ) -> list[tuple[MarkPosition, SessionKey]]:
        """The first marks above `after` with `at <= until`, in order."""

    def marks(self, key: SessionKey) -> dict[str, tuple[str, float]]: ...

    def delete(self, key: SessionKey) -> None: ...

    def compact(self) -> None: ...

    def close(self) -> None: ...


C = TypeVar("C", bound=Connection, covariant=True)


@dataclass(frozen=True)
class Driver(Generic[C]):
    """Makes a database's connections. `writers` and `readers` are the most that each kind of work opens."""

    database: Database
    connect: Callable[[], C]
    writers: int = 2
    readers: int = 4


def text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode()


def microseconds(seconds: float) -> int:
    return round(seconds * MICROSECONDS)


def prefix_end(prefix: str) -> str:
    """A string above every record name that starts with `prefix`, and below every later one."""
    return prefix + "\x7f"
