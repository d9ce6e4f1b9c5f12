"""What a process remembers of recent sessions, so that a turn neither reloads nor re-encodes history."""

import threading
from collections import OrderedDict
from dataclasses import dataclass, field

from plait.events import Event
from plait.sessions.allowlist import Allowlist
from plait.sessions.blobs import Blobs
from plait.sessions.head import OpenInterrupt
from plait.sessions.values import Chunked
from plait.storage.base import SessionKey

_MAX_SESSIONS = 256
_MAX_BYTES = 128 * 2**20
_EVENT_BYTES = 2500
_PACKED_BYTES = 400


@dataclass(slots=True)
class SessionCache:
    """Everything here is named by its content or only ever grows, so other writers can't make it wrong."""

    epoch: str
    blobs: Blobs = field(default_factory=Blobs)
    # The decoded lists and events hold objects of these classes.
    allowed: Allowlist | None = None
    lists: dict[str, Chunked] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    # The events after those, loaded but not yet asked for.
    packed_events: list[bytes] = field(default_factory=list)
    # The open interrupts, by their JSON.
    interrupts: dict[str, OpenInterrupt] = field(default_factory=dict)

    @property
    def size(self) -> int:
        objects = len(self.events) + len(self.interrupts)
        texts = 2 * sum(map(len, self.interrupts))
        return self.blobs.size + texts + _EVENT_BYTES * objects + _PACKED_BYTES * len(self.packed_events)

    def use(self, allowed: Allowlist) -> None:
        if allowed != self.allowed:
            self.allowed, self.lists, self.events, self.packed_events = allowed, {}, [], []


class RecentSessions:
    """The most recently run sessions, within a count and a size. The latest stays, whatever its size."""

    def __init__(self) -> None:
        self._sessions: OrderedDict[SessionKey, SessionCache] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def take(self, key: SessionKey, epoch: str | None = None) -> SessionCache | None:
        """Remove a session's entry, and return it if it is of this epoch."""
        with self._lock:
            cache = self._sessions.pop(key, None)
            self._size -= cache.size if cache else 0
        return cache if cache and cache.epoch == epoch else None

    def put(self, key: SessionKey, cache: SessionCache) -> None:
        self.take(key)
        with self._lock:
            self._sessions[key] = cache
            self._size += cache.size
            while len(self._sessions) > _MAX_SESSIONS or (
                self._size > _MAX_BYTES and len(self._sessions) > 1
            ):
                self._size -= self._sessions.popitem(last=False)[1].size
