"""The old parts of a long session, which stay in the database until some code reads them.

An agent with a window never reads its old messages, so its first turn in a process costs the same at any length. The
state's `messages` is still a whole list. In the old places it has an `UnloadedMessage`, which becomes the real one when
it is used.
"""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import copy
from functools import partial
from itertools import repeat
from typing import Any, Generic, Self, TypeVar
from weakref import WeakSet

from pydantic import BaseModel

from plait.errors import SessionNotFound, StorageError
from plait.sessions.blobs import FAN_OUT, Blobs, Tag, Tree
from plait.storage.base import SessionKey, Storage
from plait.types import Content, as_content

T = TypeVar("T")

_get, _set = object.__getattribute__, object.__setattr__
# Two of pydantic's slots, which hold an unloaded message's source until they get their real values.
_READ, _POSITION = "__pydantic_private__", "__pydantic_extra__"
_set_read, _set_position = (vars(BaseModel)[slot].__set__ for slot in (_READ, _POSITION))


def wait_for(work: Coroutine[Any, Any, T]) -> T:
    """Block until a read from the database ends. This is for an attribute, which can't be awaited."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, work).result()


class Deferred(Generic[T]):
    """A part of a session that `read` gets from the database when it is first wanted, by any thread and at any time.

    `what` names it in errors, and `on_wait` is called if code has to wait for it.
    """

    def __init__(
        self,
        key: SessionKey,
        what: str,
        read: Callable[[], Coroutine[Any, Any, T]],
        on_wait: Callable[[], None],
    ) -> None:
        self.key, self._what, self._read, self._on_wait = key, what, read, on_wait
        self._value: T | None = None
        self._waiting = threading.Lock()
        with _lock:
            _in_use.add(self)

    @property
    def is_loaded(self) -> bool:
        return self._value is not None

    async def load(self) -> T:
        if self._value is None:
            self._value = await self._read()
        return self._value

    def get(self) -> T:
        """As `load`, but blocks."""
        with self._waiting:
            if self._value is not None:
                return self._value
            self._on_wait()
            try:
                return wait_for(self.load())
            except StorageError as error:
                if error._is_outage:
                    raise
                raise StorageError(
                    f"The {self._what} of session {self.key.session_id!r} are loaded when they are first read, and "
                    f"that failed. Another process may have deleted them since. {error}"
                ) from error


class DeferredChunks(Deferred[Blobs]):
    """Chunks of a list, with all that is within them. `sizes` has the number of items in each, by its name."""

    def __init__(
        self, storage: Storage, key: SessionKey, sizes: dict[str, int], on_wait: Callable[[], None]
    ) -> None:
        async def read() -> Blobs:
            # Apart from the session's blobs, since the run goes on meanwhile if the reader is a thread.
            blobs = Blobs()
            await blobs.fetch(storage, key, [[Tag.CHUNK, name] for name in sizes])
            return blobs

        super().__init__(key, "old messages", read, on_wait)
        self.sizes = sizes

    def messages(self, name: str, decode: Callable[[Blobs, Tree], Any]) -> list[Content]:
        """Return the items of a chunk as unloaded messages."""
        read, size = partial(self._item, name, decode), self.sizes[name]
        messages: list[Content] = list(map(object.__new__, repeat(UnloadedMessage, size)))
        for position, message in enumerate(messages):
            _set_read(message, read)
            _set_position(message, position)
        return messages

    def _item(self, name: str, decode: Callable[[Blobs, Tree], Any], position: int) -> Any:
        blobs, size = self.get(), self.sizes[name]
        tree: Tree = [Tag.CHUNK, name]
        while size := size // FAN_OUT:
            index, position = divmod(position, size)
            tree = blobs.trees[tree[1]][1 + index]
        return decode(blobs, tree)


_in_use: WeakSet[Deferred[Any]] = WeakSet()
_lock = threading.Lock()


async def load_before_deleting(key: SessionKey) -> None:
    """Load the parts of a session that this process still refers to, as a run's result may."""
    with _lock:
        wanted = [part for part in _in_use if part.key == key]
    for part in wanted:
        # A session that is damaged, or gone already, must not hold up the deletion.
        with suppress(StorageError, SessionNotFound):
            await part.load()


class TreesWithDeferred(dict[str, Tree]):
    """A session's blobs by their names. Those within the `deferred` chunks are loaded when one is asked for."""

    def __init__(self, trees: dict[str, Tree], deferred: DeferredChunks) -> None:
        super().__init__(trees)
        self.deferred = deferred

    def __missing__(self, name: str) -> Tree:
        return self.deferred.get().trees[name]


class UnloadedMessage(Content):
    """Turns into a plain `Content` as soon as any of its attributes is read."""

    def __getattribute__(self, name: str) -> Any:
        return _get(loaded(self), name)

    def __copy__(self) -> Self:
        return copy(loaded(self))


def loaded(message: T) -> T:
    """Load an `UnloadedMessage` in place. Another thread may be doing the same."""
    with _lock:
        if type(message) is not UnloadedMessage:
            return message
        read, position = _get(message, _READ), _get(message, _POSITION)
    stored = as_content(read(position))
    with _lock:
        if type(message) is UnloadedMessage:
            for name in "__dict__", "__pydantic_fields_set__", _READ, _POSITION, "__class__":
                _set(message, name, getattr(stored, name))
    return message
