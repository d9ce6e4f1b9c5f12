"""Threads that each own a connection, so that no event loop blocks and any loop may call."""

import asyncio
import atexit
import os
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from plait.database.base import Fault
from plait.errors import LeaseLost
from plait.storage.base import lost
from plait.storage.driver import C, Commit, Connection, Driver

T = TypeVar("T")

IDLE_SECONDS = 60
_EXIT_SECONDS = 5
_GROUP_BYTES = 1 << 20
_GROUP_COMMITS = 256


@dataclass(slots=True)
class _Job:
    task: Callable[[Any], Any] | Commit
    future: asyncio.Future[Any]
    outcome: Any = None


class Pool(Generic[C]):
    """Starts tasks in the order of their submission. A task runs even if its caller was cancelled.

    Consecutive commits in the queue share a transaction, and so one round trip and one fsync.
    """

    def __init__(self, driver: Driver[C], size: int) -> None:
        self._driver = driver
        self._size = size
        self.reset()
        _pools.add(self)

    def reset(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._jobs: deque[_Job] = deque()
        self._threads: list[threading.Thread] = []
        self._running = self._idle = self._closing = 0

    def run(self, task: Callable[[C], T] | Commit) -> asyncio.Future[T]:
        job = _Job(task, asyncio.get_running_loop().create_future())
        with self._changed:
            self._jobs.append(job)
            if len(self._jobs) > self._idle and self._running < self._size:
                thread = threading.Thread(target=self._serve, name="plait-storage", daemon=True)
                thread.start()
                self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
                self._running += 1
            self._changed.notify()
        return job.future

    def close(self, timeout: float | None = None) -> None:
        """Block until the queued jobs have run and the connections are closed."""
        with self._changed:
            self._closing += 1
            threads = self._threads
            self._changed.notify_all()
        for thread in threads:
            thread.join(timeout)
        with self._changed:
            self._closing -= 1

    def _serve(self) -> None:
        db = ReconnectingConnection(self._driver)
        while jobs := self._next_jobs():
            self._perform(db, jobs)
            # An idle thread must not keep a large batch alive.
            del jobs
        db.close()

    def _next_jobs(self) -> list[_Job]:
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._jobs or self._closing, IDLE_SECONDS)
            self._idle -= 1
            if not self._jobs:
                self._running -= 1
                return []
            return [self._jobs.popleft() for _ in range(self._group_length())]

    def _group_length(self) -> int:
        sessions: set[int] = set()
        size = 0
        for job in self._jobs:
            if not isinstance(job.task, Commit) or job.task.lease.row_id in sessions:
                break
            size += job.task.size
            if size > _GROUP_BYTES or len(sessions) == _GROUP_COMMITS:
                break
            sessions.add(job.task.lease.row_id)
        return len(sessions) or 1

    def _perform(self, db: "ReconnectingConnection[C]", jobs: list[_Job]) -> None:
        try:
            outcomes = db.call(lambda connection: _execute(connection, jobs))
        except Exception as error:
            if self._driver.database.diagnose(error) in (Fault.UNREACHABLE, Fault.LOCKED):
                # Fail the queued jobs too, or each in turn would wait for the whole timeout.
                with self._changed:
                    jobs += self._jobs
                    self._jobs.clear()
            elif len(jobs) > 1:
                # One session's bad batch must not fail the others.
                for job in jobs:
                    self._perform(db, [job])
                return
            outcomes = [self._driver.database.explain(error) for _ in jobs]
        for job, outcome in zip(jobs, outcomes, strict=True):
            job.outcome = outcome
        _send_results(jobs)


class ReconnectingConnection(Generic[C]):
    """A connection that is opened when needed, and again when it drops."""

    def __init__(self, driver: Driver[C]) -> None:
        self._driver = driver
        self._connection: C | None = None

    def call(self, work: Callable[[C], T]) -> T:
        deadline = None
        pause = 0.0
        while True:
            try:
                self._connection = self._connection or self._driver.connect()
                return work(self._connection)
            except Exception as error:
                self.close()
                deadline = deadline or time.monotonic() + self._driver.database.address.reconnect_seconds
                if (
                    self._driver.database.diagnose(error) is not Fault.UNREACHABLE
                    or time.monotonic() >= deadline
                ):
                    raise
            time.sleep(pause)
            pause = min(pause * 2 + 0.02, 0.5)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with suppress(Exception):
                connection.close()


def _execute(connection: Connection, jobs: Sequence[_Job]) -> Sequence[Any]:
    if not isinstance(task := jobs[0].task, Commit):
        return [task(connection)]
    commits = [job.task for job in jobs if isinstance(job.task, Commit)]
    rejections = [
        None if applied else _rejection(connection, commit)
        for commit, applied in zip(commits, connection.write(commits), strict=True)
    ]
    # Leases advance here because the caller may be cancelled, and last because the above may be retried.
    for commit, rejection in zip(commits, rejections, strict=True):
        if rejection is None:
            commit.lease.revision += 1
            commit.lease.event_count += len(commit.batch.events)
    return rejections


def _rejection(connection: Connection, commit: Commit) -> LeaseLost | None:
    """The error for a commit that was not applied, or `None` if an earlier attempt had applied it."""
    lease = commit.lease
    if commit.stamp in connection.stamps(lease):
        return None
    if not connection.release(lease.key, lease.token):
        return lost(lease.key)
    return LeaseLost(
        f"A write to session {lease.key.session_id!r} that seemed to fail had reached the database, "
        "so this run is out of date and its next write was refused. Resume the session."
    )


def _send_results(jobs: Sequence[_Job]) -> None:
    by_loop = defaultdict(list)
    for job in jobs:
        by_loop[job.future.get_loop()].append(job)
    for loop, done in by_loop.items():
        with suppress(RuntimeError):  # The caller's loop has closed.
            loop.call_soon_threadsafe(_resolve, done)


def _resolve(jobs: Sequence[_Job]) -> None:
    for job in jobs:
        if job.future.done():
            continue
        if isinstance(job.outcome, Exception):
            job.future.set_exception(job.outcome)
        else:
            job.future.set_result(job.outcome)


_pools: weakref.WeakSet[Pool[Any]] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for pool in list(_pools):
        pool.close(_EXIT_SECONDS)


def _reset_all() -> None:
    for pool in _pools:
        pool.reset()


if hasattr(os, "register_at_fork"):
    # A child inherits SQLite's belief that it holds the parent's locks, but not the locks.
    os.register_at_fork(before=_close_all, after_in_child=_reset_all)
