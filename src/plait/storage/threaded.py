"""`Storage` over a blocking driver."""

import asyncio
import secrets
from collections.abc import Collection

from plait.errors import InvalidArgument
from plait.storage.base import Batch, Lease, Mark, Query, SessionKey, SessionRow, busy
from plait.storage.channel import PubSubChannel
from plait.storage.cursors import Position, from_cursor, mark_page, mark_range, to_cursor
from plait.storage.driver import MICROSECONDS, Commit, Connection, Driver, StoredRow, text
from plait.storage.pool import Pool

# Above any time or count, and exact as a float.
_HIGHEST = 2**53


class ThreadedStorage:
    """A session's writes all go through one thread, so they keep their order when a caller is cancelled."""

    channel: PubSubChannel | None = None

    def __init__(self, driver: Driver[Connection]) -> None:
        self._database = driver.database
        self._writers = [Pool(driver, 1) for _ in range(driver.writers)]
        self._readers = Pool(driver, driver.readers) if driver.readers else self._writers[0]

    def keep_schema(self) -> None:
        """Never migrate the database, which would lock out an older release that still runs. For reading only."""
        self._database.may_migrate = False

    def _writer(self, key: SessionKey) -> Pool[Connection]:
        return self._writers[hash(key) % len(self._writers)]

    async def acquire(
        self, key: SessionKey, seconds: float, *, create: bool
    ) -> tuple[Lease, SessionRow] | None:
        token = secrets.token_hex(8)
        try:
            stored = await self._writer(key).run(lambda db: db.acquire(key, token, seconds, create))
        except asyncio.CancelledError:
            # The caller will never see this lease, so release it in the background.
            self._writer(key).run(lambda db: db.release(key, token)).cancel()
            raise
        if stored is None:
            return None
        if text(stored.token) != token:
            raise busy(key, stored.lease_left / MICROSECONDS)
        return Lease(key, token, seconds, stored.revision, stored.event_count, stored.row_id), stored.row()

    def commit(self, lease: Lease, batch: Batch) -> asyncio.Future[None]:
        return self._writer(lease.key).run(Commit(lease, batch))

    async def amend(
        self, key: SessionKey, name: str, data: bytes | None, mark: tuple[str, float] | None = None
    ) -> bool:
        return await self._writer(key).run(lambda db: db.amend(key, name, data, mark))

    async def request_cancel(self, key: SessionKey) -> bool:
        return await self._writer(key).run(lambda db: db.request_cancel(key))

    async def cancel_requests(self, leases: Collection[Lease]) -> list[Lease]:
        asked = list(leases)
        if not asked:
            return []
        tokens = await self._readers.run(lambda db: db.cancel_requested([lease.row_id for lease in asked]))
        return [lease for lease in asked if lease.token in tokens]

    async def read(self, key: SessionKey) -> SessionRow | None:
        stored = await self._readers.run(lambda db: db.read(key))
        return stored.row() if stored else None

    async def events(self, key: SessionKey, after: int = 0, limit: int | None = None) -> list[bytes]:
        first = min(max(after, 0), _HIGHEST)
        last = _HIGHEST if limit is None else min(first + limit, _HIGHEST)
        return await self._readers.run(lambda db: db.events(key, first, last)) if first < last else []

    async def get(self, key: SessionKey, names: Collection[str]) -> dict[str, bytes]:
        wanted = list(dict.fromkeys(names))
        return await self._readers.run(lambda db: db.get(key, wanted)) if wanted else {}

    async def scan(self, key: SessionKey, prefix: str) -> dict[str, bytes]:
        return await self._readers.run(lambda db: db.scan(key, prefix))

    async def names(self, key: SessionKey, prefix: str) -> list[str]:
        return await self._readers.run(lambda db: db.names(key, prefix))

    async def find(self, query: Query) -> tuple[list[SessionRow], str | None]:
        if query.limit < 1:
            raise InvalidArgument(f"A page's limit must be at least 1, not {query.limit}.")
        below = Position(_HIGHEST, 0) if query.cursor is None else from_cursor(query.cursor)
        if query.updated_before is not None:
            below = min(below, Position(round(min(max(query.updated_before * MICROSECONDS, 0), _HIGHEST)), 0))
        found = await self._readers.run(lambda db: db.find(query, below, min(query.limit + 1, _HIGHEST)))
        page = sorted(found, key=StoredRow.position, reverse=True)[: query.limit]
        cursor = to_cursor(page[-1].position()) if len(found) > len(page) else None
        return [each.row() for each in page], cursor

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
        most = min(limit + 1, _HIGHEST)
        return mark_page(
            await self._readers.run(lambda db: db.marked(app_name, index, after, latest, most)), limit
        )

    async def marks(self, key: SessionKey) -> dict[str, tuple[str, float]]:
        return await self._readers.run(lambda db: db.marks(key))

    async def delete(self, key: SessionKey) -> bool:
        # Existence is read first, since a delete that is retried after a lost reply finds nothing.
        if await self._writer(key).run(lambda db: db.read(key)) is None:
            return False
        await self._writer(key).run(lambda db: db.delete(key))
        return True

    async def compact(self) -> None:
        # With one writer, compact on its thread: commits then queue, and don't time out on the lock.
        pool = self._writers[0] if len(self._writers) == 1 else self._readers
        await pool.run(lambda db: db.compact())

    async def close(self) -> None:
        await asyncio.to_thread(self._close)

    def _close(self) -> None:
        if self.channel:
            self.channel.close()
        for pool in (self._readers, *self._writers):
            pool.close()
