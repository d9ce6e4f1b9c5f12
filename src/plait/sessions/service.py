"""Session services: the same behaviour on every backend."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Self, TypeVar

from plait.clock import as_seconds
from plait.errors import InvalidArgument, SessionBusy, SessionNotFound, StorageError, check_count, suggest
from plait.events import Event, new_id
from plait.models import LlmRequest
from plait.sessions import history
from plait.sessions.allowlist import Allowlist
from plait.sessions.blobs import Blobs, Tag, Tree, unpack
from plait.sessions.codec import Codec
from plait.sessions.deferred import load_before_deleting
from plait.sessions.head import INBOX, Head, check_id, session_key, state_only
from plait.sessions.history import EVENTS_PER_READ
from plait.sessions.leases import Leases, not_found
from plait.sessions.schedule_records import PATIENCE_SECONDS, SCHEDULES, schedules_key, session_prefix
from plait.sessions.search import find_by_id
from plait.sessions.session import Session, SessionPage, SessionStatus, Slice, Step, StepChanges, summary
from plait.sessions.slices import SliceReader
from plait.sessions.step_log import read_request
from plait.sessions.steps import StepReader
from plait.sessions.writer import SessionWriter
from plait.storage.base import Query, SessionKey, SessionRow, Storage
from plait.storage.in_memory import InMemoryStorage

T = TypeVar("T")

MAX_PAGE = 1000
DEFAULT_MAX_ITEMS = 20


@dataclass(slots=True)
class Pruned:
    """How many steps and sessions `prune` deleted, and how many sessions it left because they were in use."""

    steps: int = 0
    sessions: int = 0
    busy: int = 0


class SessionService:
    """Keeps sessions. Make one of its subclasses, or pass a URL to `session_service`."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._leases = Leases(storage)

    async def create_session(
        self,
        *,
        app_name: str,
        user_id: str,
        session_id: str | None = None,
        state: dict[str, Any] | None = None,
    ) -> Session:
        """Start a session with some state. It is an error if one of that id exists."""
        key = session_key(app_name, user_id, new_id() if session_id is None else session_id)
        _check_state(state)
        async with self._leases.hold(key, create=True) as writer:
            _require_new(writer)
            writer.head.state = history.encode_state(state or {}, writer.codec)
            await writer.release()
        return await self._session(await self._row(key), events=False)

    async def get_session(
        self,
        *,
        app_name: str,
        user_id: str,
        session_id: str,
        state: bool = True,
        events: bool = True,
        max_items: int | None = None,
    ) -> Session | None:
        """A session as of its last commit. With `max_items`, each list and dict of its state has only its last items.

        Without `events`, and with `max_items` or without `state`, its cost is the same at any length.
        """
        key = session_key(app_name, user_id, session_id)
        check_count("max_items", max_items, least=0, optional=True)
        try:
            if not (state or events):
                return await self._session(await self._row(key), state=False, events=False)
            return await self._read_whole(
                key, lambda row: self._session(row, state=state, events=events, max_items=max_items)
            )
        except SessionNotFound:
            return None

    async def get_events(
        self,
        *,
        app_name: str,
        user_id: str,
        session_id: str,
        after: int = 0,
        limit: int | None = None,
        before: int | None = None,
    ) -> list[Event]:
        """A session's stored events whose `seq` is above `after`, in order.

        With `before`, only those below it, and `limit` keeps the last of them rather than the first.
        """
        if after < 0 or (limit is not None and limit < 1):
            raise InvalidArgument("after must be at least 0, and limit at least 1.")
        check_count("before", before, optional=True)
        key = session_key(app_name, user_id, session_id)
        if before is not None:
            row = await self._storage.read(key)
            last = min(before - 1, row.event_count if row else 0)
            after = max(after, last - (limit or last))
            if (limit := last - after) < 1:
                return []
        trees = [unpack(data) for data in await self._storage.events(key, after, limit)]
        try:
            return list(map((await self._codec(key, trees)).decode, trees))
        except StorageError:
            # The session may have been deleted since its events were read.
            if await self._storage.read(key):
                raise
            return []

    async def get_request(self, *, app_name: str, user_id: str, session_id: str, seq: int) -> LlmRequest:
        """The whole request that was sent in the model call whose start event has this `seq`.

        It may hold private notes. Raises `InvalidArgument` if there is none, or it was not kept.
        """
        key = session_key(app_name, user_id, session_id)
        check_count("seq", seq)
        request = await self._read_whole(
            key, lambda row: read_request(self._storage, row, seq, Codec(Allowlist(), Blobs()))
        )
        if request is None:
            raise InvalidArgument(
                f"Session {session_id!r} has no request for event {seq}. That is not the start of a model call, or "
                "it was pruned, copied by a fork, or run with record=False or by an earlier release."
            )
        return request

    async def list_sessions(
        self,
        *,
        app_name: str | None = None,
        user_id: str | None = None,
        status: SessionStatus | None = None,
        waiting: bool = False,
        limit: int = 100,
        cursor: str | None = None,
        search: str | None = None,
    ) -> SessionPage:
        """A page of sessions. With `waiting`, only those with open `interrupts`.

        Running and stalled sessions share their pages, so a page of either may be short and not the last.
        So may one of a `search`, for a part of a session's or user's id in any case: it looks at 2,000 sessions.
        """
        _check_limit(limit)
        if search:
            check_id("search", search)
        query = _query(app_name, user_id)
        stored_status = "running" if status == "stalled" else status
        query = replace(query, status=stored_status, waiting_only=waiting, limit=limit, cursor=cursor)
        rows, cursor = await (
            find_by_id(self._storage, query, search) if search else self._storage.find(query)
        )
        sessions = [summary(row, Head.load(row.head)) for row in rows if row.key.session_id != SCHEDULES]
        return SessionPage([session for session in sessions if status in (None, session.status)], cursor)

    async def delete_session(self, *, app_name: str, user_id: str, session_id: str) -> bool:
        """Delete a session with its history, timers and schedules. A run on it fails. False if there was none."""
        key = session_key(app_name, user_id, session_id)
        if await self._schedules_of(key):
            async with self._leases.hold_briefly(
                schedules_key(app_name, user_id), patience=PATIENCE_SECONDS
            ) as writer:
                writer.delete_prefix(session_prefix(session_id))
                await writer.release()
        return await self._delete(key)

    async def erase_user(self, user_id: str, *, app_name: str | None = None) -> int:
        """Delete a user's sessions and schedules, in one app or all, and compact. Returns how many sessions."""
        check_id("user_id", user_id)
        query = _query(app_name, user_id)
        # Schedules first, and under their lease, since one that is firing makes a session.
        async for row in self._rows(query):
            if row.key.session_id == SCHEDULES:
                with suppress(SessionNotFound):
                    async with self._leases.hold_briefly(row.key, patience=PATIENCE_SECONDS):
                        await self._delete(row.key)
        count = sum([await self._delete(row.key) async for row in self._rows(query)])
        await self._storage.compact()
        return count

    async def get_history(
        self,
        *,
        app_name: str,
        user_id: str,
        session_id: str,
        before: int | None = None,
        limit: int = 20,
        max_items: int | None = None,
    ) -> list[Step]:
        """The state after each step, newest first. For older steps, pass the last `number` as `before`.

        With `max_items`, each list and dict of a state has only its last items, and the cost is the same at any length.
        """
        _check_limit(limit)
        check_count("max_items", max_items, least=0, optional=True)
        key = session_key(app_name, user_id, session_id)
        return await read_steps(self, key, lambda steps: _take(steps.states(before, max_items), limit))

    async def get_changes(
        self,
        *,
        app_name: str,
        user_id: str,
        session_id: str,
        before: int | None = None,
        limit: int = 20,
        max_items: int = DEFAULT_MAX_ITEMS,
    ) -> list[StepChanges]:
        """What each step changed, newest first, with at most the last `max_items` of a list or dict.

        Its cost is the same at any length. For older steps, pass the last `number` as `before`.
        """
        _check_limit(limit)
        check_count("max_items", max_items, least=0)
        key = session_key(app_name, user_id, session_id)
        return await read_steps(self, key, lambda steps: _take(steps.changes(before, max_items), limit))

    async def get_items(
        self,
        *,
        app_name: str,
        user_id: str,
        session_id: str,
        key: str,
        step: int | None = None,
        start: int = 0,
        limit: int | None = 100,
    ) -> Slice:
        """Part of the list or dict at a state's `key`, now or after `step`. A `start` below 0 counts from the end."""
        check_count("limit", limit, optional=True)
        check_count("step", step, optional=True)
        if type(start) is not int:
            raise InvalidArgument(f"start must be a whole number, not {start!r:.60}.")

        async def read(steps: StepReader) -> Slice:
            trees = steps.head.state if step is None else state_only((await steps.record(step))["values"])
            if key not in trees:
                raise InvalidArgument(f"The state has no key {key!r:.130}. {suggest(key, trees)}")
            return await steps.values.slice(trees[key], start, limit)

        return await read_steps(self, session_key(app_name, user_id, session_id), read)

    async def fork_session(
        self,
        *,
        app_name: str,
        user_id: str,
        session_id: str,
        step: int,
        state: dict[str, Any] | None = None,
        new_session_id: str | None = None,
        max_items: int | None = None,
    ) -> Session:
        """Copy a session as it was after `step`, with the keys of `state` replaced.

        `Runner.resume_async` takes the copy on from there, and asks that step's routers again if the
        state was edited. A message starts a new turn on it. `max_items` shortens the state that is returned,
        as in `get_session`; the copy has all of it.
        """
        source = session_key(app_name, user_id, session_id)
        target = session_key(app_name, user_id, new_id() if new_session_id is None else new_session_id)
        _check_state(state)
        check_count("max_items", max_items, least=0, optional=True)

        async def read(steps: StepReader) -> history.StepCopy:
            return await history.copy_step(self._storage, source, await steps.record(step))

        # The new session is made only once all of its content is at hand.
        copy = await read_steps(self, source, read)
        async with self._leases.hold(target, create=True) as writer:
            _require_new(writer)
            history.fork(copy, state or {}, writer)
            writer.set_status("forked")
            await writer.release()
        return await self._session(await self._row(target), events=False, max_items=max_items)

    async def prune(
        self,
        *,
        app_name: str | None = None,
        user_id: str | None = None,
        session_id: str | None = None,
        keep_steps: int | None = None,
        idle_for: float | timedelta | None = None,
    ) -> Pruned:
        """Cut each session's history to its last `keep_steps`, and delete those `idle_for` that long.

        A session's state and events are never cut. One that waits for an answer, a time, a signal or a
        worker, that has a schedule, or whose run has not ended, is never deleted.
        """
        if keep_steps is None and idle_for is None:
            raise InvalidArgument("Say what to prune: keep_steps, idle_for, or both.")
        idle_seconds = None if idle_for is None else as_seconds(idle_for, "idle_for")
        if (keep_steps is not None and keep_steps < 1) or (idle_seconds is not None and idle_seconds < 0):
            raise InvalidArgument("keep_steps must be at least 1, and idle_for can't be negative.")
        cutoff = None if idle_seconds is None else time.time() - idle_seconds
        query = replace(_query(app_name, user_id), updated_before=None if keep_steps else cutoff)
        pruned = Pruned()
        async for row in self._rows(query):
            if session_id in (None, row.key.session_id) and row.key.session_id != SCHEDULES:
                try:
                    with suppress(SessionNotFound):
                        await self._prune(row.key, keep_steps, cutoff, pruned)
                except SessionBusy:
                    pruned.busy += 1
        if pruned.steps or pruned.sessions:
            await self._storage.compact()
        return pruned

    async def close(self) -> None:
        """Let go of the database. The service connects again if it is used afterwards."""
        await self._storage.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _prune(self, key: SessionKey, keep: int | None, cutoff: float | None, pruned: Pruned) -> None:
        # Judged under the lease: the session may have paused since it was listed.
        async with self._leases.hold(key) as writer:
            row = writer.row
            idle = cutoff is not None and row.updated_at < cutoff and row.status != "running"
            if idle and not (
                writer.head.questions
                or await self._storage.names(key, INBOX)
                or await self._schedules_of(key)
            ):
                pruned.sessions += await self._delete(key)
            elif keep:
                await load_before_deleting(key)
                steps = await history.prune(writer, keep)
                await writer.release()
                pruned.steps += steps

    async def _schedules_of(self, key: SessionKey) -> list[str]:
        return await self._storage.names(
            schedules_key(key.app_name, key.user_id), session_prefix(key.session_id)
        )

    async def _delete(self, key: SessionKey) -> bool:
        self._leases.recent.take(key)
        await load_before_deleting(key)
        self._leases.changes += 1
        return await self._storage.delete(key)

    async def _rows(self, query: Query) -> AsyncIterator[SessionRow]:
        while True:
            rows, cursor = await self._storage.find(query)
            for row in rows:
                yield row
            if cursor is None:
                return
            query = replace(query, cursor=cursor)

    async def _row(self, key: SessionKey) -> SessionRow:
        if row := await self._storage.read(key):
            return row
        raise not_found(key)

    async def _read_whole(self, key: SessionKey, read: Callable[[SessionRow], Awaitable[T]]) -> T:
        """Call `read` without the lease, and again if the session was pruned or deleted between its queries."""
        row = await self._row(key)
        while True:
            failure = None
            try:
                result = await read(row)
            except StorageError as error:
                failure = error
            before, row = row, await self._row(key)
            if not before.head or Head.load(before.head).epoch == Head.load(row.head).epoch:
                if failure:
                    raise failure
                return result

    async def _codec(self, key: SessionKey, trees: list[Tree]) -> Codec:
        blobs = Blobs()
        await blobs.fetch(self._storage, key, trees)
        return Codec(Allowlist(), blobs, lenient=True)

    async def _session(
        self, row: SessionRow, *, state: bool = True, events: bool = True, max_items: int | None = None
    ) -> Session:
        head, values = Head.load(row.head), SliceReader(self._storage, row.key)
        session = summary(row, head)
        if state and max_items is not None:
            session.state, session.lengths = await values.state(head.state, max_items)
        elif state:
            session.state = await values.whole(head.state)
        for after in range(0, row.event_count if events else 0, EVENTS_PER_READ):
            stored = await self._storage.events(row.key, after, min(EVENTS_PER_READ, row.event_count - after))
            session.events += await values.whole([Tag.LIST, *map(unpack, stored)])
        return session


def leases_of(service: SessionService) -> Leases:
    """What the runtime takes a service's sessions with."""
    return service._leases


async def read_whole(
    service: SessionService, key: SessionKey, read: Callable[[SessionRow], Awaitable[T]]
) -> T:
    """Call `read` on a session without its lease, and again if it was pruned meanwhile."""
    return await service._read_whole(key, read)


async def read_steps(
    service: SessionService, key: SessionKey, read: Callable[[StepReader], Awaitable[T]]
) -> T:
    """As `read_whole`, with a reader of the session's steps."""
    return await service._read_whole(
        key, lambda row: read(StepReader(service._storage, key, Head.load(row.head)))
    )


async def _take(items: AsyncGenerator[T, None], limit: int) -> list[T]:
    found = []
    async with aclosing(items):
        async for item in items:
            found.append(item)
            if len(found) == limit:
                break
    return found


def _check_limit(limit: int) -> None:
    if not 1 <= limit <= MAX_PAGE:
        raise InvalidArgument(f"limit must be from 1 to {MAX_PAGE}, not {limit}.")


def _query(app_name: str | None, user_id: str | None) -> Query:
    for name, value in (("app_name", app_name), ("user_id", user_id)):
        if value is not None:
            check_id(name, value)
    return Query(app_name=app_name, user_id=user_id)


def _check_state(state: object) -> None:
    """Refuse a bad state before a session is made for it."""
    if not isinstance(state, dict | None):
        raise InvalidArgument(f"state must be a dict, not {type(state).__name__}.")
    history.encode_state(state or {}, Codec(Allowlist(), Blobs()))


def _require_new(writer: SessionWriter) -> None:
    if writer.row.head:
        raise InvalidArgument(f"Session {writer.key.session_id!r} exists already.")


class InMemorySessionService(SessionService):
    """Sessions that last as long as this object."""

    def __init__(self) -> None:
        super().__init__(InMemoryStorage())


class SqlSessionService(SessionService):
    """Sessions in SQLite (a path, or `sqlite:///path`), PostgreSQL, or MariaDB or MySQL."""

    def __init__(self, db_url: str) -> None:
        from plait.storage.sql import SqlStorage

        super().__init__(SqlStorage(db_url))


class RedisSessionService(SessionService):
    """Sessions in Redis, which must be set up to keep them: see the manual's page on databases."""

    def __init__(self, db_url: str) -> None:
        from plait.storage.redis import RedisStorage

        super().__init__(RedisStorage(db_url))


def session_service(db_url: str) -> SessionService:
    """The service for a Redis URL, an SQL URL, or the path of an SQLite file."""
    is_redis = str(db_url).startswith(("redis://", "rediss://", "unix://"))
    return RedisSessionService(db_url) if is_redis else SqlSessionService(db_url)
