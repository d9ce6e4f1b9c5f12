"""The storage contract on dicts, for tests and for sessions that need not outlive the process."""

import asyncio
import bisect
import heapq
import itertools
import threading
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from plait.errors import LeaseLost
from plait.events import new_id
from plait.storage.base import NEW, Batch, Lease, Mark, Query, SessionKey, SessionRow, busy, lost
from plait.storage.cursors import MarkPosition, Position, from_cursor, mark_page, mark_range, to_cursor


@dataclass(slots=True)
class _Session:
    key: SessionKey
    row_id: int
    created_at: float
    updated_at: float
    # Orders sessions by their last update even where the clock gives two the same time.
    recency: int
    head: bytes = b""
    status: str = NEW
    waiting: bool = False
    token: str | None = None
    expires_at: float = 0.0
    cancel: bool = False
    revision: int = 0
    events: list[bytes] = field(default_factory=list)
    records: dict[str, bytes] = field(default_factory=dict)
    marks: dict[str, tuple[str, float]] = field(default_factory=dict)
    # Record names by their first character, so that a prefix is found without a pass over all history.
    groups: dict[str, set[str]] = field(default_factory=dict)

    @property
    def lease_left(self) -> float:
        return max(0.0, self.expires_at - time.time())

    def row(self) -> SessionRow:
        return SessionRow(
            self.key,
            self.head,
            self.status,
            self.waiting,
            len(self.events),
            self.created_at,
            self.updated_at,
            self.lease_left,
        )

    def names(self, prefix: str) -> list[str]:
        candidates = self.groups.get(prefix[0], ()) if prefix else self.records
        return sorted(name for name in candidates if name.startswith(prefix))

    def write(self, name: str, data: bytes | None) -> None:
        if data is not None:
            self.records[name] = data
            self.groups.setdefault(name[0], set()).add(name)
        elif self.records.pop(name, None) is not None:
            self.groups[name[0]].discard(name)

    def matches(self, query: Query) -> bool:
        return (
            query.app_name in (None, self.key.app_name)
            and query.user_id in (None, self.key.user_id)
            and query.status in (None, self.status)
            and (self.waiting or not query.waiting_only)
            and (query.updated_before is None or self.updated_at < query.updated_before)
        )


class InMemoryStorage:
    """See `plait.storage.base.Storage`."""

    channel = None

    def __init__(self) -> None:
        self._sessions: dict[SessionKey, _Session] = {}
        # Sorted lists, by app and index.
        self._indexes: dict[tuple[str, str], list[tuple[MarkPosition, SessionKey]]] = {}
        self._ticks = itertools.count()
        self._lock = threading.Lock()

    async def acquire(
        self, key: SessionKey, seconds: float, *, create: bool
    ) -> tuple[Lease, SessionRow] | None:
        with self._lock:
            now = time.time()
            session = self._sessions.get(key)
            if session is None:
                if not create:
                    return None
                session = self._sessions[key] = _Session(key, next(self._ticks), now, now, next(self._ticks))
            if left := session.lease_left:
                raise busy(key, left)
            session.token, session.expires_at, session.cancel = new_id(), now + seconds, False
            return Lease(key, session.token, seconds, session.revision, len(session.events)), session.row()

    def commit(self, lease: Lease, batch: Batch) -> asyncio.Future[None]:
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        try:
            self._apply(lease, batch)
        except LeaseLost as error:
            done.set_exception(error)
        else:
            done.set_result(None)
        return done

    def _apply(self, lease: Lease, batch: Batch) -> None:
        with self._lock:
            session = self._held(lease)
            if session is None:
                raise lost(lease.key)
            now = time.time()
            for name in itertools.chain(batch.deletes, *map(session.names, batch.delete_prefixes)):
                session.write(name, None)
            for name, data in batch.puts.items():
                session.write(name, data)
            for name, mark in batch.marks.items():
                self._set_mark(session, name, mark)
            session.events += batch.events
            if batch.head is not None:
                session.head = batch.head
            if batch.status is not None:
                session.status, session.waiting = batch.status, batch.waiting
                session.updated_at, session.recency = now, next(self._ticks)
            session.expires_at = now + lease.seconds
            if batch.release:
                session.token, session.expires_at = None, 0.0
            lease.revision = session.revision = session.revision + 1
            lease.event_count = len(session.events)

    def _set_mark(self, session: _Session, name: str, mark: tuple[str, float] | None) -> None:
        key = session.key
        if old := session.marks.pop(name, None):
            entries = self._indexes[key.app_name, old[0]]
            del entries[bisect.bisect_left(entries, (MarkPosition(old[1], session.row_id, name), key))]
            if not entries:
                del self._indexes[key.app_name, old[0]]
        if mark:
            index, at = session.marks[name] = mark
            entries = self._indexes.setdefault((key.app_name, index), [])
            bisect.insort(entries, (MarkPosition(at, session.row_id, name), key))

    def _held(self, lease: Lease) -> _Session | None:
        session = self._sessions.get(lease.key)
        return session if session and session.token == lease.token else None

    async def amend(
        self, key: SessionKey, name: str, data: bytes | None, mark: tuple[str, float] | None = None
    ) -> bool:
        with self._lock:
            if session := self._sessions.get(key):
                session.write(name, data)
                if mark:
                    self._set_mark(session, name, mark)
            return session is not None

    async def request_cancel(self, key: SessionKey) -> bool:
        with self._lock:
            session = self._sessions.get(key)
            if session is None or not session.lease_left:
                return False
            session.cancel = True
            return True

    async def cancel_requests(self, leases: Collection[Lease]) -> list[Lease]:
        return [lease for lease in leases if (session := self._held(lease)) and session.cancel]

    async def read(self, key: SessionKey) -> SessionRow | None:
        with self._lock:
            session = self._sessions.get(key)
            return session.row() if session else None

    async def events(self, key: SessionKey, after: int = 0, limit: int | None = None) -> list[bytes]:
        session = self._sessions.get(key)
        return session.events[after : None if limit is None else after + limit] if session else []

    async def get(self, key: SessionKey, names: Collection[str]) -> dict[str, bytes]:
        with self._lock:
            session = self._sessions.get(key)
            records = session.records if session else {}
            return {name: records[name] for name in names if name in records}

    async def scan(self, key: SessionKey, prefix: str) -> dict[str, bytes]:
        return await self.get(key, await self.names(key, prefix))

    async def names(self, key: SessionKey, prefix: str) -> list[str]:
        with self._lock:
            session = self._sessions.get(key)
            return session.names(prefix) if session else []

    async def find(self, query: Query) -> tuple[list[SessionRow], str | None]:
        before = float("inf") if query.cursor is None else from_cursor(query.cursor).updated_at
        with self._lock:
            found = heapq.nlargest(
                query.limit + 1,
                (s for s in self._sessions.values() if s.recency < before and s.matches(query)),
                key=lambda session: session.recency,
            )
            page = found[: query.limit]
            cursor = to_cursor(Position(page[-1].recency, 0)) if len(found) > len(page) else None
            return [session.row() for session in page], cursor

    async def marked(
        self,
        app_name: str,
        index: str,
        *,
        until: float | None = None,
        limit: int = 100,
        cursor: str | None = None,
    ) -> tuple[list[Mark], str | None]:
        after, latest = mark_range(cursor, until, limit)
        with self._lock:
            entries = self._indexes.get((app_name, index), [])
            start = bisect.bisect_right(entries, after, key=lambda entry: entry[0])
            return mark_page(
                [entry for entry in entries[start : start + limit + 1] if entry[0].at <= latest], limit
            )

    async def marks(self, key: SessionKey) -> dict[str, tuple[str, float]]:
        with self._lock:
            session = self._sessions.get(key)
            return dict(session.marks) if session else {}

    async def delete(self, key: SessionKey) -> bool:
        with self._lock:
            if session := self._sessions.pop(key, None):
                for name in list(session.marks):
                    self._set_mark(session, name, None)
            return session is not None

    async def compact(self) -> None:
        """Do nothing: deleted sessions take no space."""

    async def close(self) -> None:
        """Do nothing: the sessions are kept for further use."""
