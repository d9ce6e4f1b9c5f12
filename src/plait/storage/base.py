"""The contract of a backend: reads, a lease, and one fenced commit.

A session is a row with an opaque head, a numbered log of events, and named records. Its marks list it
in indexes that span sessions. A backend knows nothing of what the bytes mean.
Every failure is a `StorageError` that names the cause and no password.
"""

from collections.abc import AsyncGenerator, Awaitable, Collection, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from plait.errors import LeaseLost, SessionBusy

NEW = "new"
MAX_ID_LENGTH = 128
MAX_NAME_LENGTH = 255


class SessionKey(NamedTuple):
    """Each part is up to `MAX_ID_LENGTH` characters of any script, without NUL.

    Parts are compared exactly: case, accents and trailing spaces count.
    """

    app_name: str
    user_id: str
    session_id: str


@dataclass(frozen=True, slots=True)
class SessionRow:
    """A session as of its last commit. Times are seconds since the epoch, by the backend's clock."""

    key: SessionKey
    head: bytes
    status: str
    waiting: bool
    event_count: int
    created_at: float
    # When a batch last set the status. Steps leave it alone, so they touch no index.
    updated_at: float
    # Seconds until the lease lapses; 0 if it has, or was released.
    lease_left: float


class Mark(NamedTuple):
    """A session's entry in an index of its app, such as a timer that is due at `at`."""

    key: SessionKey
    name: str
    at: float


@dataclass(slots=True, eq=False)
class Lease:
    """The right to write one session. The backend advances `revision` and `event_count` at each commit.

    A lease that lapsed is still good until somebody else takes the session.
    """

    key: SessionKey
    token: str
    seconds: float
    revision: int
    event_count: int
    # The backend's own handle on the session, such as a primary key.
    row_id: int = 0


@dataclass(slots=True)
class Batch:
    """One transaction. Deletes apply before puts. Any commit renews the lease, unless it releases it.

    Record names are printable ASCII of up to `MAX_NAME_LENGTH` characters; a put replaces.
    `waiting` is stored with `status`, and only then.

    `marks` maps a mark's name to its index and a finite `at`, or to `None` to remove it. Names of marks
    and indexes are printable ASCII of up to 128 characters, compared exactly.
    """

    head: bytes | None = None
    status: str | None = None
    waiting: bool = False
    events: list[bytes] = field(default_factory=list)
    puts: dict[str, bytes] = field(default_factory=dict)
    deletes: list[str] = field(default_factory=list)
    delete_prefixes: list[str] = field(default_factory=list)
    release: bool = False
    marks: dict[str, tuple[str, float] | None] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, kw_only=True)
class Query:
    """One page of sessions, latest `updated_at` first. Its cost must not grow with the sessions stored.

    `app_name` may be left out only by maintenance, which accepts a slower page. `cursor` is from the
    page before; one that no page gave is an `InvalidArgument`.
    """

    app_name: str | None = None
    user_id: str | None = None
    status: str | None = None
    waiting_only: bool = False
    updated_before: float | None = None
    limit: int = 100
    cursor: str | None = None


class Channel(Protocol):
    """Best-effort messages between the processes that share a backend. Nothing is stored."""

    async def publish(self, key: SessionKey, messages: Sequence[bytes]) -> None:
        """Send messages of any size, in order, to those who listen to the session now."""

    def listen(self, key: SessionKey) -> AbstractAsyncContextManager[AsyncGenerator[bytes, None]]:
        """Messages published after entry. A listener that falls far behind loses some."""


class Storage(Protocol):
    """A backend. It connects on first use, works from any event loop, and may be used after `close`."""

    @property
    def channel(self) -> Channel | None:
        """Messages between processes, on backends that have them."""

    async def acquire(
        self, key: SessionKey, seconds: float, *, create: bool
    ) -> tuple[Lease, SessionRow] | None:
        """Take the lease and clear any request to cancel. Raises `SessionBusy` while another is live.

        A missing session gives `None`, or with `create` is made with an empty head and the status `NEW`.
        """

    def commit(self, lease: Lease, batch: Batch) -> Awaitable[None]:
        """Apply the whole batch durably and exactly once, numbering its events from `event_count + 1`.

        The token is checked inside the transaction, and `LeaseLost` raised if it has moved on or the
        lease was released. After a dropped connection, the revision tells whether the batch landed.
        A lease has one commit in flight at a time. Returning a future spares each step a task.
        """

    async def amend(
        self, key: SessionKey, name: str, data: bytes | None, mark: tuple[str, float] | None = None
    ) -> bool:
        """Durably put one record, or with `None` delete it, whoever holds the lease. False without a session.

        `mark` is an index and an `at`, to which the mark of the same name is set in the same transaction.
        Without it, marks are left alone.
        After a dropped connection it may be applied again, also over a commit made in between.
        """

    async def request_cancel(self, key: SessionKey) -> bool:
        """Ask the holder of the session's lease to cancel. False if no lease is live."""

    async def cancel_requests(self, leases: Collection[Lease]) -> list[Lease]:
        """Return the leases that have a request to cancel, in one round trip."""

    async def read(self, key: SessionKey) -> SessionRow | None:
        """The session's row."""

    async def events(self, key: SessionKey, after: int = 0, limit: int | None = None) -> list[bytes]:
        """The events numbered above `after`, in order."""

    async def get(self, key: SessionKey, names: Collection[str]) -> dict[str, bytes]:
        """Those of the named records that exist. There may be many thousands of names."""

    async def scan(self, key: SessionKey, prefix: str) -> dict[str, bytes]:
        """The records whose names start with `prefix`, in the order of their names."""

    async def names(self, key: SessionKey, prefix: str) -> list[str]:
        """The names that `scan` would give."""

    async def find(self, query: Query) -> tuple[list[SessionRow], str | None]:
        """A page of sessions, and the cursor of the next if there is one."""

    async def marked(
        self,
        app_name: str,
        index: str,
        *,
        until: float | None = None,
        limit: int = 100,
        cursor: str | None = None,
    ) -> tuple[list[Mark], str | None]:
        """A page of an index's marks with `at <= until`, earliest first, and the cursor of the next page.

        Its cost must not grow with the marks or sessions stored.
        """

    async def marks(self, key: SessionKey) -> dict[str, tuple[str, float]]:
        """The index and `at` of each of a session's marks, by name."""

    async def delete(self, key: SessionKey) -> bool:
        """Remove a session with its events, records and marks, leased or not. False if there was none."""

    async def compact(self) -> None:
        """Reclaim the space of deleted data, and wipe its bytes, where the backend can."""

    async def close(self) -> None:
        """Close connections and stop threads."""


def busy(key: SessionKey, lease_left: float) -> SessionBusy:
    return SessionBusy(
        f"Session {key.session_id!r} is in use by another run. Wait for that run or cancel it; "
        f"if its process died, the session is free in {lease_left:.0f} s.",
        lease_left,
    )


def lost(key: SessionKey) -> LeaseLost:
    return LeaseLost(
        f"Session {key.session_id!r} was taken over by another worker, or deleted, "
        "so this run's write was refused."
    )
