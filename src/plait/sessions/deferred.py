"""The old messages of a long session, which stay in the database until some code reads one.

An agent with a window never does, so its first turn in a process costs the same at any length. The state's `messages`
is still a whole list. In the old places it has an `UnloadedMessage`, which becomes the real one when it is used.
"""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import copy
from functools import partial
from itertools import repeat
from typing import Any, Self, TypeVar
from weakref import WeakSet

from pydantic import BaseModel

from plait.errors import StorageError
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


class DeferredChunks:
    """Chunks of a list that are stored, and not loaded. `sizes` has the number of items in each, by its name.

    `on_wait` is called if code has to wait for them.
    """

    def __init__(
        self, storage: Storage, key: SessionKey, sizes: dict[str, int], on_wait: Callable[[], None]
    ) -> None:
        self._storage, self.key, self.sizes, self._on_wait = storage, key, sizes, on_wait
        # Apart from the session's blobs, since these may be loaded by any thread, and after the run.
        self._blobs: Blobs | None = None
        with _lock:
            _in_use.add(self)

    @property
    def is_loaded(self) -> bool:
        return self._blobs is not None

    async def load(self) -> Blobs:
        if self._blobs is None:
            blobs = Blobs()
            await blobs.fetch(self._storage, self.key, [[Tag.CHUNK, name] for name in self.sizes])
            self._blobs = blobs
        return self._blobs

    def blobs(self) -> Blobs:
        """Return the chunks and all within them, waiting for the database if need be."""
        if self._blobs is not None:
            return self._blobs
        self._on_wait()
        try:
            return wait_for(self.load())
        except StorageError as error:
            raise StorageError(
                f"The old messages of session {self.key.session_id!r} are loaded when they are first read, and that "
                f"failed. Another process may have deleted them since. {error}"
            ) from error

    def messages(self, name: str, decode: Callable[[Blobs, Tree], Any]) -> list[Content]:
        """Return the items of a chunk as unloaded messages."""
        read, size = partial(self._item, name, decode), self.sizes[name]
        messages: list[Content] = list(map(object.__new__, repeat(UnloadedMessage, size)))
        for position, message in enumerate(messages):
            _set_read(message, read)
            _set_position(message, position)
        return messages

    def _item(self, name: str, decode: Callable[[Blobs, Tree], Any], position: int) -> Any:
        blobs, size = self.blobs(), self.sizes[name]
        tree: Tree = [Tag.CHUNK, name]
        while size := size // FAN_OUT:
            index, position = divmod(position, size)
            tree = blobs.trees[tree[1]][1 + index]
        return decode(blobs, tree)


_in_use: WeakSet[DeferredChunks] = WeakSet()
_lock = threading.Lock()


async def load_before_deleting(key: SessionKey) -> None:
    """Load the old messages of a session that this process still refers to, as a run's result may."""
    with _lock:
        wanted = [chunks for chunks in _in_use if chunks.key == key]
    for chunks in wanted:
        # A session that is damaged, or gone already, must not hold up the deletion.
        with suppress(StorageError):
            await chunks.load()


class TreesWithDeferred(dict[str, Tree]):
    """A session's blobs by their names. Those within the `deferred` chunks are loaded when one is asked for."""

    def __init__(self, trees: dict[str, Tree], deferred: DeferredChunks) -> None:
        super().__init__(trees)
        self.deferred = deferred

    def __missing__(self, name: str) -> Tree:
        return self.deferred.blobs().trees[name]


class UnloadedMessage(Content):
    """Turns into a plain `Content` as soon as any of its attributes is read."""

    def __getattribute__(self, name: str) -> Any:
        return _get(loaded(self), name)

    def __copy__(self) -> Self:
        return copy(loaded(self))


def loaded(message: T) -> T:
    """Load an `UnloadedMessage` in place. Another thread may be doing the same."""
    read, position = _get(message, _READ), _get(message, _POSITION)
    if read is not None and position is not None:
        stored = as_content(read(position))
        for name in "__dict__", "__pydantic_fields_set__", _READ, _POSITION:
            _set(message, name, getattr(stored, name))
    _set(message, "__class__", Content)
    return message
