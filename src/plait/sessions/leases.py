"""The leases that this process holds on one backend: taking them, watching them, giving them back."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from plait.errors import LeaseLost, SessionBusy, SessionNotFound, StorageError
from plait.sessions.allowlist import Allowlist
from plait.sessions.cache import RecentSessions, SessionCache
from plait.sessions.head import Head
from plait.sessions.writer import SessionWriter
from plait.storage.base import Batch, Lease, SessionKey, SessionRow, Storage

logger = logging.getLogger(__name__)

DEFAULT_LEASE_SECONDS = 30.0
_CANCEL_POLL_SECONDS = 0.2
# A lease that is held for one commit stays taken this long if the process dies meanwhile.
BRIEF_LEASE_SECONDS = 5.0
_BRIEF_WAITS = (0.02, 0.05, 0.15, 0.4)


def not_found(key: SessionKey) -> SessionNotFound:
    return SessionNotFound(f"User {key.user_id!r} has no session {key.session_id!r} in app {key.app_name!r}.")


class Leases:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.recent = RecentSessions()
        # Grows whenever this process takes or deletes a session, so that what was read before is known to be stale.
        self.changes = 0
        self._open: dict[SessionKey, SessionWriter] = {}
        self._watchers: dict[asyncio.AbstractEventLoop, tuple[asyncio.Task[None], set[SessionWriter]]] = {}
        # Leases that could not be released because the database was unreachable.
        self._stranded: dict[SessionKey, Lease] = {}

    def held(self, key: SessionKey) -> SessionWriter | None:
        """The writer of a run of this session on the current event loop."""
        writer = self._open.get(key)
        return writer if writer and writer.loop is asyncio.get_running_loop() else None

    @asynccontextmanager
    async def hold(
        self,
        key: SessionKey,
        allowed: Allowlist | None = None,
        seconds: float = DEFAULT_LEASE_SECONDS,
        *,
        create: bool = False,
    ) -> AsyncIterator[SessionWriter]:
        """Lease a session. Changes that the block neither commits nor releases with are dropped."""
        lease, row = await self._acquire_past_upkeep(key, seconds, create)
        self.changes += 1
        try:
            head = Head.load(row.head)
        except StorageError:
            await self._give_back(lease)
            raise
        cache = self.recent.take(key, head.epoch) or SessionCache(head.epoch)
        head.reuse_interrupts(cache.interrupts)
        writer = SessionWriter(self.storage, lease, row, head, cache, allowed or Allowlist())
        self._watch(writer)
        try:
            yield writer
        finally:
            try:
                if not await writer.finish():
                    await self._give_back(lease)
                if not (writer.failure or cache.blobs.unsaved) and cache.epoch == head.epoch:
                    cache.interrupts = head.parsed_interrupts()
                    self.recent.put(key, cache)
            finally:
                self._unwatch(writer)
                writer.closed.set_result(None)

    @asynccontextmanager
    async def hold_briefly(
        self, key: SessionKey, *, create: bool = False, patience: float = 0.0
    ) -> AsyncIterator[SessionWriter]:
        """Lease a session for one commit, waiting up to `patience` seconds if it is busy."""
        deadline = time.monotonic() + patience
        async with AsyncExitStack() as stack:
            while True:
                try:
                    writer = await stack.enter_async_context(
                        self.hold(key, None, BRIEF_LEASE_SECONDS, create=create)
                    )
                    break
                except SessionBusy:
                    if time.monotonic() >= deadline:
                        raise
                await asyncio.sleep(_BRIEF_WAITS[0])
            writer.begin_closing()
            yield writer

    async def _acquire_past_upkeep(
        self, key: SessionKey, seconds: float, create: bool
    ) -> tuple[Lease, SessionRow]:
        """Whoever has an idle session may only be updating its timers, which must not get a run refused."""
        for wait in _BRIEF_WAITS:
            try:
                return await self._acquire(key, seconds, create)
            except SessionBusy:
                row = await self.storage.read(key)
                if row and (row.status == "running" or row.lease_left > BRIEF_LEASE_SECONDS):
                    raise
            await asyncio.sleep(wait)
        return await self._acquire(key, seconds, create)

    async def _acquire(self, key: SessionKey, seconds: float, create: bool) -> tuple[Lease, SessionRow]:
        if self.held(key):
            # After `break`, Python closes the run's generator two turns of the event loop later.
            for _ in range(3):
                await asyncio.sleep(0)
            if (writer := self.held(key)) and writer.is_closing:
                await asyncio.wait([writer.closed], timeout=seconds)
        if stranded := self._stranded.pop(key, None):
            await self._give_back(stranded)
        acquiring = asyncio.ensure_future(self.storage.acquire(key, seconds, create=create))
        try:
            acquired = await asyncio.shield(acquiring)
        except asyncio.CancelledError:
            with suppress(Exception):
                if acquired := await acquiring:
                    await self._give_back(acquired[0])
            raise
        if acquired is None:
            raise not_found(key)
        return acquired

    async def _give_back(self, lease: Lease) -> None:
        try:
            await self.storage.commit(lease, Batch(release=True))
        except LeaseLost:
            pass
        except StorageError:
            self._stranded[lease.key] = lease

    def _watch(self, writer: SessionWriter) -> None:
        self._open[writer.key] = writer
        if writer.loop not in self._watchers:
            writers: set[SessionWriter] = set()
            self._watchers[writer.loop] = (writer.loop.create_task(self._poll(writers)), writers)
        self._watchers[writer.loop][1].add(writer)

    def _unwatch(self, writer: SessionWriter) -> None:
        if self._open.get(writer.key) is writer:
            del self._open[writer.key]
        task, writers = self._watchers[writer.loop]
        writers.discard(writer)
        if not writers:
            task.cancel()
            del self._watchers[writer.loop]

    async def _poll(self, writers: set[SessionWriter]) -> None:
        while True:
            await asyncio.sleep(_CANCEL_POLL_SECONDS)
            by_lease = {writer.lease: writer for writer in writers}
            try:
                for lease in await self.storage.cancel_requests(by_lease):
                    by_lease[lease].request_stop()
            except StorageError as error:
                # If the database stays away, each run's next commit reports it.
                logger.debug("Could not look for requests to cancel: %s", error)
