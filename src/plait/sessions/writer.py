"""The one way in which a session is written: under its lease, one commit after another.

Changes gather in memory and go out together. An event is delivered only after its commit, and the
first commit that fails stops all later ones.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Literal

from plait.errors import StorageError
from plait.events import Event, Piece
from plait.sessions import journal
from plait.sessions.allowlist import Allowlist
from plait.sessions.blobs import Tree, pack, unpack
from plait.sessions.cache import SessionCache
from plait.sessions.codec import Codec
from plait.sessions.head import Head
from plait.sessions.marks import DUE, marks_for
from plait.sessions.step_log import log_record
from plait.storage.base import Batch, Lease, SessionRow, Storage

Durability = Literal["sync", "async", "exit"]
# What a run's consumer is given: an event, a piece of text, or a future to resolve on reaching it.
Item = Event | Piece | asyncio.Future[None]

# How long a change that nobody waits for may wait to share a commit with the end of its step.
_LINGER_SECONDS = 0.05


class SessionWriter:
    """A leased session. `row` is the session as it was when the lease was taken."""

    def __init__(
        self,
        storage: Storage,
        lease: Lease,
        row: SessionRow,
        head: Head,
        cache: SessionCache,
        allowed: Allowlist,
    ) -> None:
        cache.use(allowed)
        self.storage, self.lease, self.key, self.row, self.head = storage, lease, lease.key, row, head
        self.cache = cache
        self.codec = Codec(allowed, cache.blobs)
        self.journal = journal.Journal()
        self.event_count = row.event_count
        self.loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self.loop.create_future()
        self._batch, self._status = Batch(), row.status
        self._log: list[Tree] = []
        self._durability: Durability = "sync"
        self._deliver: Callable[[Item], None] = lambda item: None
        self._on_stop: Callable[[], None] = lambda: None
        self._failure: StorageError | None = None
        self._closing = self._released = self._finished = False
        self._is_gathering = False
        # This run's events. As bytes, they cost the garbage collector nothing until somebody asks for them.
        self._recorded: list[bytes] = []
        self._decoded: list[Event] = []
        # What waits for the next commit before it is delivered, and what waits for the one in flight.
        self._held: list[Item] = []
        self._in_flight: list[Item] = []
        # Whether a commit is asked for, who waits for it, and the one that is under way.
        self._wanted = False
        self._waiters: list[asyncio.Future[None]] = []
        self._writing: asyncio.Future[None] | None = None
        # When the changes that nobody waits for must go out.
        self._due: float | None = None
        self._linger: asyncio.TimerHandle | None = None
        self._renewal = self.loop.call_later(lease.seconds / 3, self._renew)
        self._renewed_at = time.time()

    @property
    def failure(self) -> StorageError | None:
        """Why a commit failed. Nothing is stored after that."""
        return self._failure

    @property
    def is_closing(self) -> bool:
        """Whether the holder is ending its work, so that the lease will soon be free."""
        return self._closing

    @property
    def lease_in_doubt(self) -> bool:
        """Whether a renewal is overdue, as after a freeze. Only a commit can then tell who has the session."""
        # The wall clock, since a monotonic one stands still while the machine is suspended.
        return self._finished or abs(time.time() - self._renewed_at) > self.lease.seconds * 2 / 3

    def attach(self, deliver: Callable[[Item], None], on_stop: Callable[[], None]) -> None:
        """Have `deliver` receive the events in order, and `on_stop` be called when the run must end."""
        self._deliver, self._on_stop = deliver, on_stop

    def set_durability(self, durability: Durability) -> None:
        self._durability = durability

    def request_stop(self) -> None:
        self._on_stop()

    def begin_closing(self) -> None:
        """Have others in this process wait for the lease from now on, rather than be refused."""
        self._closing = True

    async def fetch(self, trees: Iterable[Tree]) -> None:
        await self.cache.blobs.fetch(self.storage, self.key, trees)

    async def load_journal(self) -> None:
        if self.head.journaled:
            self.journal.load(await self.storage.scan(self.key, journal.PREFIX))
            await self.fetch([tree for _, _, tree in self.journal])

    def clear_journal(self) -> None:
        self.journal.clear()
        if self.head.journaled:
            self.delete_prefix(journal.PREFIX)
            self.head.journaled = False

    async def load_events(self) -> None:
        """Load the events of earlier runs that this process has not seen."""
        cache = self.cache
        known = len(cache.events) + len(cache.packed_events)
        if known < self.row.event_count:
            stored = await self.storage.events(self.key, known, self.row.event_count - known)
            await self.fetch(map(unpack, stored))
            # A parallel node may have loaded them meanwhile.
            if known == len(cache.events) + len(cache.packed_events):
                cache.packed_events += stored

    def events(self) -> list[Event]:
        """The session's events so far. `load_events` must have run."""
        cache = self.cache
        cache.events += [self.codec.decode(unpack(data)) for data in cache.packed_events]
        cache.packed_events.clear()
        self._decoded += [self.codec.decode(unpack(data)) for data in self._recorded[len(self._decoded) :]]
        return cache.events + self._decoded

    def put(self, name: str, data: bytes) -> None:
        """Store a record with the next commit."""
        self._batch.puts[name] = data

    def log(self, entry: Tree) -> None:
        """Add an entry to the step log with the next commit."""
        self._log.append(entry)

    def delete(self, names: Iterable[str]) -> None:
        """Delete records with the next commit."""
        self._batch.deletes += names

    def delete_prefix(self, prefix: str) -> None:
        self._batch.delete_prefixes.append(prefix)

    def copy_events(self, events: list[bytes]) -> None:
        """Store another session's events as they are, with the next commit."""
        self._batch.events += events

    def set_status(self, status: str) -> None:
        self._status = self._batch.status = status
        self._batch.waiting = bool(self.head.interrupt_ids())
        self.update_marks()

    def update_marks(self) -> None:
        """Bring the session's place in the indexes in line with its head."""
        head = self.head
        if head.questions or head.marks or head.has_queue or head.retry_at:
            wanted, known = marks_for(head, self._status), set(head.marks)
            self.unmark(known - wanted.keys())
            self._batch.marks |= {
                name: mark for name, mark in wanted.items() if name == DUE or name not in known
            }
            head.marks = list(wanted)

    def mark(self, name: str, index: str, at: float) -> None:
        self._batch.marks[name] = (index, at)

    def unmark(self, names: Iterable[str]) -> None:
        self._batch.marks |= dict.fromkeys(names)

    def record(self, event: Event, *, deliver: bool = True, bounded: bool = False) -> None:
        """Store an event with the next commit, and deliver it after that."""
        event.seq = self.event_count + 1
        try:
            tree = self.codec.encode(event, "The event") if bounded else self.codec.encode_event(event)
            data = pack(tree)
        except BaseException:
            event.seq = None
            raise
        self.event_count += 1
        self._batch.events.append(data)
        self._recorded.append(data)
        if deliver:
            (self._deliver if self._durability == "exit" else self._held.append)(event)
        self.commit_after_linger()

    def relay(self, item: Item) -> None:
        """Deliver something that is not stored, after the events before it."""
        if self._held:
            self._held.append(item)
            self._schedule()
        elif self._in_flight:
            self._in_flight.append(item)
        else:
            self._deliver(item)

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """Keep the block's changes for one commit after it. A renewal of the lease meanwhile stores none of them."""
        self._is_gathering = True
        try:
            yield
        finally:
            self._is_gathering = False

    def commit_after_linger(self) -> None:
        """Let the changes share a commit that somebody else asks for, or commit them after a short wait."""
        if self._due is None and self._durability != "exit":
            self._due = self.loop.time() + _LINGER_SECONDS
            self._linger = self._linger or self.loop.call_at(self._due, self._lingered)

    def commit_in_background(self) -> None:
        """Start a commit, and don't wait for it."""
        if self._durability != "exit":
            self._schedule()

    async def commit_checkpoint(self) -> None:
        """Commit a graph's step, and wait for that unless the graph puts off saving."""
        if self._durability == "sync":
            await self.commit()
        else:
            self.commit_in_background()

    async def commit(self) -> None:
        """Wait until all changes so far are durable. If the caller is cancelled, the commit goes on."""
        self._waiters.append(landed := self.loop.create_future())
        self._wanted = True
        self._write()
        await landed
        if self._failure:
            raise self._failure
        if self._finished:
            raise StorageError("The run has ended, so nothing more can be stored for it.")

    async def release(self) -> None:
        """Commit, and give up the lease in the same transaction."""
        self._batch.release = True
        await self.commit()

    async def finish(self) -> bool:
        """Let the commit in flight end, and write no more. Returns whether the lease was released."""
        self._closing = self._finished = True
        self._renewal.cancel()
        if self._linger:
            self._linger.cancel()
        if self._writing:
            await asyncio.wait([self._writing])
        return self._released

    def _renew(self) -> None:
        self._renewal = self.loop.call_later(self.lease.seconds / 3, self._renew)
        self._schedule()

    def _lingered(self) -> None:
        # One timer serves many steps: setting and cancelling one for each costs too much.
        self._linger = None
        if self._due is not None and self._due > self.loop.time():
            self._linger = self.loop.call_at(self._due, self._lingered)
        elif self._due is not None:
            self._schedule()

    def _schedule(self) -> None:
        if not self._wanted:
            self._wanted = True
            self.loop.call_soon(self._write)

    def _write(self) -> None:
        if self._writing or not self._wanted:
            return None
        waiters, self._waiters, self._wanted = self._waiters, [], False
        if self._failure or self._released or self._finished:
            return _wake(waiters)
        try:
            batch, started = Batch() if self._is_gathering and not waiters else self._take(), time.time()
            writing = self._writing = asyncio.ensure_future(self.storage.commit(self.lease, batch))
        except Exception as error:
            self._fail(error)
            return _wake(waiters)
        if writing.done():
            return self._written(batch.release, started, waiters, writing)
        return writing.add_done_callback(partial(self._written, batch.release, started, waiters))

    def _written(
        self,
        released: bool,
        started: float,
        waiters: list[asyncio.Future[None]],
        writing: asyncio.Future[None],
    ) -> None:
        self._writing = None
        # Only a closing event loop cancels a commit, which then may or may not land.
        if error := asyncio.CancelledError() if writing.cancelled() else writing.exception():
            self._fail(error)
        else:
            self._released, self._renewed_at = released, started
            for item in self._in_flight:
                self._deliver(item)
            self._in_flight = []
        _wake(waiters)
        self._write()

    def _take(self) -> Batch:
        self._due = None
        batch, self._batch = self._batch, Batch()
        self._in_flight, self._held = self._held, []
        if self._log:
            self.head.log_records += 1
            name, data = log_record(self.event_count, self.head.log_records, self._log)
            batch.puts[name] = data
            self._log = []
        blobs = self.cache.blobs
        batch.puts |= blobs.unsaved
        blobs.unsaved = {}
        self.head.journaled |= self.journal.save(batch)
        batch.head = self.head.dump()
        return batch

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, StorageError):
            self._failure = error
        else:
            self._failure = StorageError(f"Writing session {self.key.session_id!r} failed: {error!r}")
            self._failure.__cause__ = error
        self._in_flight, self._held = [], []
        self.request_stop()


def _wake(waiters: list[asyncio.Future[None]]) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)
