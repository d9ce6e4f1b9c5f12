"""`Channel` over a database's publish and subscribe, with one connection for all listeners."""

import asyncio
import hashlib
import threading
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Protocol

import ormsgpack

from plait.errors import StorageError
from plait.storage.base import SessionKey
from plait.storage.driver import Connection, Driver
from plait.storage.pool import Pool, ReconnectingConnection

BACKLOG = 10_000
# Messages arrive at once. This is how long a new listener may wait to be subscribed.
_POLL_SECONDS = 0.05


class PubSub(Connection, Protocol):
    def publish(self, topic: str, payload: bytes) -> None: ...

    def subscribe(self, topics: set[str]) -> None:
        """Subscribe to just these topics, and wait until the server has done so."""

    def receive(self, seconds: float) -> Iterable[tuple[str, bytes]]:
        """Return the topics and payloads that have arrived, waiting up to `seconds` for the first."""


class _Listener:
    """A queue of messages that the listening thread fills, and an event loop reads."""

    def __init__(self, topic: str) -> None:
        self.topic = topic
        self.subscribed = False
        self._ended = False
        self._error: StorageError | None = None
        self._messages: deque[bytes] = deque(maxlen=BACKLOG)
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()

    def put(self, messages: Sequence[bytes]) -> None:
        self._messages.extend(messages)
        self.wake()

    def end(self, error: StorageError | None) -> None:
        self._error, self._ended = error, True
        self.wake()

    def wake(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._changed.set)

    async def ready(self) -> None:
        await self._changed.wait()
        if self._error:
            raise self._error

    async def messages(self) -> AsyncGenerator[bytes, None]:
        while self._messages or not self._ended:
            if self._messages:
                yield self._messages.popleft()
            else:
                await self._changed.wait()
                self._changed.clear()
        if self._error:
            raise self._error


class PubSubChannel:
    """A listener raises `StorageError` if the server stays away, and ends when the storage is closed."""

    def __init__(self, driver: Driver[PubSub]) -> None:
        self._driver = driver
        self._publishers = Pool(driver, 2)
        self._lock = threading.Lock()
        self._listeners: dict[str, list[_Listener]] = {}
        self._thread: threading.Thread | None = None

    async def publish(self, key: SessionKey, messages: Sequence[bytes]) -> None:
        if messages:
            payload = ormsgpack.packb(list(messages))
            await self._publishers.run(lambda db: db.publish(_topic(key), payload))

    @asynccontextmanager
    async def listen(self, key: SessionKey) -> AsyncIterator[AsyncGenerator[bytes, None]]:
        listener = _Listener(_topic(key))
        with self._lock:
            self._listeners.setdefault(listener.topic, []).append(listener)
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._serve, name="plait-listener", daemon=True)
                self._thread.start()
        try:
            await listener.ready()
            async with aclosing(listener.messages()) as messages:
                yield messages
        finally:
            with self._lock:
                others = [each for each in self._listeners.pop(listener.topic, []) if each is not listener]
                if others:
                    self._listeners[listener.topic] = others

    def close(self) -> None:
        if thread := self._end_all(None):
            thread.join()
        self._publishers.close()

    def _end_all(self, error: StorageError | None) -> threading.Thread | None:
        with self._lock:
            listeners, self._listeners = self._listeners, {}
            thread, self._thread = self._thread, None
        for group in listeners.values():
            for listener in group:
                listener.end(error)
        return thread

    def _serve(self) -> None:
        db = ReconnectingConnection(self._driver)
        while self._is_needed():
            try:
                db.call(self._poll)
            except Exception as error:
                if self._thread is threading.current_thread():
                    self._end_all(self._driver.database.explain(error))
        db.close()

    def _is_needed(self) -> bool:
        with self._lock:
            if self._thread is threading.current_thread() and not self._listeners:
                self._thread = None
            return self._thread is threading.current_thread()

    def _poll(self, connection: PubSub) -> None:
        with self._lock:
            if self._thread is not threading.current_thread():
                return
            listeners = {topic: list(group) for topic, group in self._listeners.items()}
        connection.subscribe(set(listeners))
        for group in listeners.values():
            for listener in group:
                if not listener.subscribed:
                    listener.subscribed = True
                    listener.wake()
        for topic, payload in connection.receive(_POLL_SECONDS):
            messages = ormsgpack.unpackb(payload)
            for listener in listeners.get(topic, []):
                listener.put(messages)


def _topic(key: SessionKey) -> str:
    return hashlib.blake2b(ormsgpack.packb(list(key)), digest_size=16).hexdigest()
