"""Following a session's events, whichever process runs it.

The store is the truth: a follower gives each stored event once, in order. What a run sends live only
saves reads and waiting, and adds the partial text, so any of it may be dropped.
"""

import asyncio
import json
import logging
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

from plait.errors import InvalidArgument, StorageError, Unavailable
from plait.events import USER, Event, LongRunningEvent, ModelExecutionMetadata, new_id
from plait.jsonable import jsonable
from plait.runtime.app import App
from plait.runtime.result import RunResult, result_of
from plait.sessions import Session
from plait.sessions.head import Head
from plait.sessions.leases import not_found
from plait.storage.base import Channel, SessionKey
from plait.types import UsageMetadata

logger = logging.getLogger(__name__)

_BACKLOG = 1000
# Stored events may be large, so a follower that is further behind than this reads them from the store.
_STORED_BACKLOG = 64
# One event may hold 16 MiB, and a follower has a page of them in memory.
_PAGE = 10
_POLL_SECONDS = 0.2
_POLL_SECONDS_WITH_CHANNEL = 1.0
_MAX_POLL_SECONDS = 2.0
_PUBLISH_SECONDS = 0.02


class Update(NamedTuple):
    """The run has reached `seq`. `event` is the one of that number, or an unstored one that follows it."""

    seq: int
    event: Event | None = None


class Feed:
    """Joins the runs of one app to their followers.

    If runs are `remote`, a follower listens to the database's channel from the start. Otherwise it
    does so only when it finds that no run of this process has the session.
    """

    def __init__(self, app: App, *, remote: bool = False) -> None:
        self.app = app
        self.channel = app.storage.channel
        self.closed = False
        self.origin = new_id()
        self.live: dict[SessionKey, Broadcast] = {}
        self._remote = remote
        self._followers: dict[SessionKey, set[Follower]] = {}

    @asynccontextmanager
    async def follow(self, user_id: str, session_id: str) -> AsyncIterator["Follower"]:
        """Enter this before submitting, to miss none of the run's partial text."""
        key = self.app.key(user_id, session_id)
        follower = Follower(self, key)
        group = self._followers.setdefault(key, set())
        group.add(follower)
        try:
            if broadcast := self.live.get(key):
                follower.put(Update(broadcast.seq))
            if self._remote:
                await follower.listen()
            yield follower
        finally:
            follower.stop_listening()
            group.discard(follower)
            if not group:
                del self._followers[key]

    def tell(self, key: SessionKey, update: Update) -> None:
        """Hand an update to this process's followers."""
        for follower in self._followers.get(key, ()):
            follower.put(update)

    def report_outage(self, key: SessionKey, error: StorageError) -> None:
        """Tell this process's followers that a run can't store anything, since they would wait in vain."""
        for follower in self._followers.get(key, ()):
            follower.fail(error)

    def close(self) -> None:
        """End each follower once it has given what is stored."""
        self.closed = True
        for key in self._followers:
            self.tell(key, Update(0))


class Broadcast:
    """What one run sends to its followers, from when it has its session until `close`."""

    def __init__(self, feed: Feed, key: SessionKey, seq: int) -> None:
        self._feed, self._key, self.seq = feed, key, seq
        self._outbox: deque[Update] = deque(maxlen=_BACKLOG)
        self._publisher: asyncio.Task[None] | None = None
        feed.live[key] = self
        self._send(Update(seq))

    def send(self, event: Event) -> None:
        if event.seq is not None:
            self.seq = event.seq
        if event.seq is not None or event.partial:
            self._send(Update(self.seq, event))

    async def close(self, seq: int) -> None:
        """The run has ended, and its last stored event is `seq`."""
        if self._feed.live.get(self._key) is self:
            del self._feed.live[self._key]
        self._send(Update(seq))
        if self._publisher:
            await asyncio.wait([self._publisher])

    def _send(self, update: Update) -> None:
        self._feed.tell(self._key, update)
        if channel := self._feed.channel:
            self._outbox.append(update if update.event and update.event.partial else Update(update.seq))
            self._publisher = self._publisher or asyncio.create_task(self._publish(channel))

    async def _publish(self, channel: Channel) -> None:
        while self._outbox:
            await asyncio.sleep(_PUBLISH_SECONDS)
            message = json.dumps([self._feed.origin, jsonable(list(self._outbox))]).encode()
            self._outbox.clear()
            try:
                await channel.publish(self._key, [message])
            except StorageError as error:
                logger.debug("Could not publish live events: %s", error)
        self._publisher = None


class Follower:
    """One reader of one session. Use `events`, `run` or `wait`, once."""

    def __init__(self, feed: Feed, key: SessionKey) -> None:
        self._feed, self._key = feed, key
        self._service = feed.app.sessions
        self._pending: deque[Update] = deque(maxlen=_BACKLOG)
        self._arrived = asyncio.Event()
        self._listener: asyncio.Task[None] | None = None
        self._seen = 0
        self._looked = False
        self._quiet_since = time.monotonic()
        self._created_at: float | None = None
        self._result: RunResult | None = None
        self._outage: StorageError | None = None

    @property
    def result(self) -> RunResult:
        """How the run ended, without its state, once `run` has been read to its end."""
        assert self._result is not None
        return self._result

    async def wait(self, after: int) -> RunResult:
        """Wait for the end of the run that began after `after`."""
        async for _ in self.run(after):
            pass
        return self.result

    async def run(self, after: int) -> AsyncGenerator[Event, None]:
        """The events above `after`, until a run ends or pauses.

        A run that stalls is followed on, since it will be taken over, unless the feed closes.
        """
        last, spent = None, UsageMetadata()
        try:
            async with aclosing(self.events(after)) as events:
                async for event in events:
                    if last and event.author == USER and event.invocation_id != last.invocation_id:
                        self._result = _superseded(last, self._key, spent)
                        return
                    if last and event.outcome == "blocked" and event.invocation_id != last.invocation_id:
                        # The reply to another message, which left this turn as it was.
                        continue
                    last = event
                    yield last
                    if (call := ModelExecutionMetadata.from_event(last)) and call.usage:
                        spent += call.usage
                    if last.outcome not in (None, "stalled"):
                        break
        except StorageError as error:
            raise _goes_on(self._key, str(error)) from error
        if last is None or last.outcome is None:
            raise _goes_on(self._key, "This server is stopping.")
        session, ending = await self._session(), [last]
        if last.outcome == "paused":
            async with aclosing(self._stored(session.event_count)) as events:
                async for event in events:
                    if not isinstance(event, LongRunningEvent):
                        break
                    ending.append(event)
                    yield event
        self._result = _result(ending, session, spent)

    async def events(self, after: int) -> AsyncGenerator[Event, None]:
        """The stored events above `after`, and partial ones as they come, until the feed closes.

        Raises `SessionNotFound` if the session is, or gets, deleted, even if another takes its id.
        """
        self._seen, whole = after, after
        await self._session()
        while True:
            update = await self._next_update()
            if self._outage and not (update and update.event):
                raise self._outage
            closed = self._feed.closed and not self._pending
            seq, event = update if update and not closed else await self._look()
            if update or seq > self._seen:
                self._quiet_since = time.monotonic()
            before = seq - 1 if event and event.seq else seq
            async with aclosing(self._stored(before)) as stored:
                async for missed in stored:
                    whole = self._seen if missed.content else whole
                    yield missed
            if event and event.seq is None:
                # A piece that comes after its whole text would show twice.
                if seq >= whole or not event.partial:
                    yield event
            elif event and event.seq == self._seen + 1:
                self._seen = event.seq
                whole = self._seen if event.content else whole
                yield event
            if closed:
                return

    def put(self, update: Update) -> None:
        pending = self._pending
        if update.event and update.event.seq and len(pending) >= _STORED_BACKLOG:
            update = Update(update.seq)
        if pending and not pending[-1].event and not update.event:
            update = Update(max(update.seq, pending.pop().seq))
        pending.append(update)
        self._arrived.set()

    def fail(self, error: StorageError) -> None:
        self._outage = error
        self.put(Update(0))

    async def listen(self) -> None:
        """Begin to take updates from other processes, where the database carries them."""
        if self._feed.channel and self._listener is None:
            listening = asyncio.Event()
            self._listener = asyncio.create_task(self._listen(self._feed.channel, listening))
            await listening.wait()

    def stop_listening(self) -> None:
        if self._listener:
            self._listener.cancel()

    async def _listen(self, channel: Channel, listening: asyncio.Event) -> None:
        try:
            async with channel.listen(self._key) as messages:
                listening.set()
                async for message in messages:
                    origin, updates = json.loads(message)
                    for seq, event in updates if origin != self._feed.origin else ():
                        self.put(Update(seq, event and Event.model_validate(event)))
        except StorageError as error:
            logger.debug("Could not listen for live events: %s", error)
        finally:
            listening.set()
            self._listener = None

    async def _next_update(self) -> Update | None:
        """`None` when it is time to look at the store."""
        if self._pending:
            self._looked = True
            return self._pending.popleft()
        is_here = self._key in self._feed.live
        if not is_here:
            await self.listen()
        if (self._looked or is_here) and not (self._pending or self._feed.closed):
            self._arrived.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(None if is_here else self._poll_seconds()):
                    await self._arrived.wait()
        self._looked = True
        return self._pending.popleft() if self._pending else None

    def _poll_seconds(self) -> float:
        """Longer as the session stays quiet, so that idle streams cost the database little."""
        least = _POLL_SECONDS_WITH_CHANNEL if self._listener else _POLL_SECONDS
        return min(max((time.monotonic() - self._quiet_since) / 10, least), _MAX_POLL_SECONDS)

    async def _stored(self, last: int) -> AsyncGenerator[Event, None]:
        """The events not yet given, up to `last`, as far as they are stored."""
        while self._seen < last:
            limit = min(_PAGE, last - self._seen)
            events = await self._service.get_events(**self._key._asdict(), after=self._seen, limit=limit)
            for event in events:
                self._seen += 1
                yield event
            if len(events) < limit:
                return

    async def _session(self) -> Session:
        session = await self._service.get_session(**self._key._asdict(), state=False, events=False)
        if session is None or self._created_at not in (None, session.created_at):
            raise not_found(self._key)
        self._created_at = session.created_at
        return session

    async def _look(self) -> Update:
        session = await self._session()
        check_has_event(session, self._seen)
        return Update(session.event_count)


def check_has_event(session: Session, seq: int) -> None:
    """Refuse to follow on from an event that the session lacks, which would skip those up to it."""
    # A graph that stores its steps only at the end streams events before they are counted.
    if seq > session.event_count and session.status != "running":
        raise InvalidArgument(
            f"Session {session.id!r} has no event {seq}: its last is {session.event_count}."
        )


def _goes_on(key: SessionKey, reason: str) -> Unavailable:
    return Unavailable(
        f"{reason} The run was accepted and goes on: follow session {key.session_id!r} for its result."
    )


def _superseded(last: Event, key: SessionKey, spent: UsageMetadata) -> RunResult:
    error = "The run was cut off, and a new message took its place before it was resumed."
    end = Event(invocation_id=last.invocation_id, outcome="failed", error_message=error)
    return replace(result_of(end, key.session_id, Head(), {}), usage=spent)


def _result(ending: list[Event], session: Session, spent: UsageMetadata) -> RunResult:
    end = ending[-1]
    # Interrupts that were open before are not stored again, so only the session has them all.
    if end.outcome in ("paused", "waiting") and session.event_count == end.seq:
        return result_of(end, session.id, session, {})
    interrupts = [event.interrupt for event in ending if isinstance(event, LongRunningEvent)]
    usage = end.usage_metadata or (session.usage if session.invocation_id == end.invocation_id else spent)
    return replace(result_of(end, session.id, Head(), {}), interrupts=interrupts, usage=usage)
