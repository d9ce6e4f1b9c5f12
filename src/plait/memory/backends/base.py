"""The interface of a backend: transactions, a term index and vectors. Access and ranking are above it.

Shared SQL has `?` for a parameter, and `= ANY(?)` for membership in a list.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from plait.database.base import SqlDatabase

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# Quoted, so that making a store doesn't load numpy.
Floats: TypeAlias = "NDArray[np.float32]"
Ints: TypeAlias = "NDArray[np.int64]"
Row = tuple[Any, ...]
# A backend need not count more occurrences than this of one term in one entry.
MAX_OCCURRENCES = 255


class Connection(ABC):
    # An expression that reads `memory_vectors v` for `decode`.
    vector_column: ClassVar[str]
    # Whether `similarities` works. If not, vectors are compared in the process.
    compares_vectors: ClassVar[bool] = False

    @abstractmethod
    def run(self, sql: str, *parameters: object) -> Iterable[Row]: ...

    def one(self, sql: str, *parameters: object) -> Row | None:
        rows = list(self.run(sql, *parameters))
        return rows[0] if rows else None

    def value(self, sql: str, *parameters: object) -> Any:
        row = self.one(sql, *parameters)
        return row[0] if row else None

    def insert(self, table: str, row: Mapping[str, object], suffix: str = "") -> Any:
        marks = ", ".join("?" * len(row))
        return self.value(f"INSERT INTO {table} ({', '.join(row)}) VALUES ({marks}) {suffix}", *row.values())

    @abstractmethod
    def begin_read(self) -> None:
        """Start a transaction that sees one moment of the database."""

    @abstractmethod
    def begin_write(self, user: str | None) -> None:
        """Start a transaction that locks this user's rows for writing, or with `None` all users' rows."""

    def without_timeout(self) -> AbstractContextManager[None]:
        """Wait for a server's replies without a limit, for a statement whose time grows with the store."""
        return nullcontext()

    @abstractmethod
    def put_terms(self, entry: int, tokens: Sequence[str]) -> None:
        """Index an entry that is not in the index. Tokens hold no space, quote or backslash."""

    @abstractmethod
    def drop_terms(self, entry: int) -> None:
        """Take an entry out of the index. Deleting its row does that too."""

    @abstractmethod
    def postings(self, tokens: Sequence[str], among: list[int] | None = None) -> dict[str, Ints]:
        """Map each token to its entries, each repeated once per occurrence. `among` limits the entries."""

    @abstractmethod
    def encode(self, vector: Floats) -> object: ...

    @abstractmethod
    def decode(self, stored: bytes) -> Floats: ...

    def similarities(self, embedder: int, bucket: int, query: Floats) -> tuple[Ints, Floats]:
        """The entries of a bucket, and the product of each one's vector with `query`."""
        raise NotImplementedError

    @abstractmethod
    def compact(self) -> None:
        """Wipe the bytes of deleted rows. Called outside a transaction."""

    @abstractmethod
    def close(self) -> None: ...


class Backend:
    """A pool of connections for any thread. It connects on first use, and again after `close`."""

    driver_error: ClassVar[type[Exception]]

    def __init__(self, database: SqlDatabase, connect: Callable[[], Connection], size: int) -> None:
        self._database = database
        self._connect = connect
        self._idle: list[Connection] = []
        self._slots = threading.BoundedSemaphore(size)

    def read(self) -> AbstractContextManager[Connection]:
        return self._transaction(write=False, user=None)

    def write(self, user: str | None) -> AbstractContextManager[Connection]:
        return self._transaction(write=True, user=user)

    def compact(self) -> None:
        # An empty transaction first, which reconnects if the connection has dropped.
        with self.read():
            pass
        with self._borrow() as db, db.without_timeout():
            db.compact()

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    @contextmanager
    def _transaction(self, write: bool, user: str | None) -> Iterator[Connection]:
        with self._borrow() as db:
            try:
                db.begin_write(user) if write else db.begin_read()
                yield db
                db.run("COMMIT")
            except BaseException:
                with suppress(self.driver_error):
                    db.run("ROLLBACK")
                raise

    @contextmanager
    def _borrow(self) -> Iterator[Connection]:
        with self._slots:
            db = self._take()
            try:
                yield db
            except self.driver_error as error:
                raise self._database.explain(error) from error
            finally:
                self._idle.append(db)

    def _take(self) -> Connection:
        with suppress(IndexError):
            return self._idle.pop()
        try:
            return self._connect()
        except (self.driver_error, OSError, ValueError) as error:
            raise self._database.explain(error) from error
