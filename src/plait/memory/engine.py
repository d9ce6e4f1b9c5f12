"""What a store and its handles share: the database, the embedder, and the threads that use them."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, TypeVar

from plait.errors import StorageError
from plait.memory.backends.base import Backend, Connection
from plait.memory.embedders import Embedder
from plait.memory.tables import maintenance
from plait.memory.tables.entries import Vector

if TYPE_CHECKING:
    from plait.memory.search.searcher import Searcher

T = TypeVar("T")


class Engine:
    """Runs a store's blocking work in threads, so any event loop can use it without being blocked."""

    def __init__(self, backend: Backend, embedder: Embedder | None) -> None:
        self.backend = backend
        self._embedder = embedder
        self._lock = threading.Lock()
        self._searcher: Searcher | None = None
        self._threads = _threads()

    @property
    def searcher(self) -> "Searcher":
        from plait.memory.search.searcher import Searcher

        with self._lock:
            self._searcher = self._searcher or Searcher(self.backend, self._embedder)
            return self._searcher

    def embed(self, texts: list[str]) -> list[Vector | None]:
        """A vector for each text that is not empty, if there is an embedder. Call it outside transactions."""
        vectors = None if self._embedder is None else self.searcher.vectors
        wanted = [text for text in dict.fromkeys(texts) if text]
        made = dict(zip(wanted, vectors.documents(wanted), strict=True)) if vectors else {}
        return [made.get(text) for text in texts]

    def write_transaction(self, user: str | None) -> AbstractContextManager[Connection]:
        """Open a transaction for a caller's write. It blocks, so use it inside `call`."""
        return self.backend.write(user)

    async def call(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._threads.submit(work))

    async def read(self, work: Callable[[Connection], T]) -> T:
        def transaction() -> T:
            with self.backend.read() as db:
                return work(db)

        return await self.call(transaction)

    async def write(self, user: str | None, work: Callable[[Connection], T]) -> T:
        def transaction() -> T:
            with self.write_transaction(user) as db:
                return work(db)

        return await self.call(transaction)

    async def close(self) -> None:
        threads, self._threads = self._threads, _threads()
        await asyncio.to_thread(threads.shutdown)
        if self._searcher:
            await asyncio.to_thread(self._searcher.close)
        await asyncio.to_thread(self.backend.close)
        self._searcher = None


class ErasedMeanwhile(StorageError):
    """A guarded write was refused, because some user was erased after the guard was set."""


class GuardedEngine(Engine):
    """Works through another engine, and refuses writes once the count of erasures is not `erasures`."""

    def __init__(self, engine: Engine, erasures: int) -> None:
        self._inner: Engine = engine._inner if isinstance(engine, GuardedEngine) else engine
        self._erasures = erasures
        self.backend, self._embedder = engine.backend, engine._embedder

    @property
    def searcher(self) -> "Searcher":
        return self._inner.searcher

    @contextmanager
    def write_transaction(self, user: str | None) -> Iterator[Connection]:
        with self.backend.write(user) as db:
            # The transaction holds the user's lock, so their erasure is either counted here or comes after.
            if maintenance.erasures(db) != self._erasures:
                raise ErasedMeanwhile("A user was erased while this write was prepared. Nothing was written.")
            yield db

    async def call(self, work: Callable[[], T]) -> T:
        return await self._inner.call(work)

    async def close(self) -> None:
        await self._inner.close()


def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(16, thread_name_prefix="plait-memory")
