"""Opens SQLite databases, through the standard library."""

import errno
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from plait.database.base import Fault, SqlDatabase, execute
from plait.errors import StorageError

_FAULTS = {
    sqlite3.SQLITE_BUSY: Fault.LOCKED,
    sqlite3.SQLITE_LOCKED: Fault.LOCKED,
    sqlite3.SQLITE_FULL: Fault.FULL,
    sqlite3.SQLITE_CORRUPT: Fault.DAMAGED,
    sqlite3.SQLITE_NOTADB: Fault.DAMAGED,
    sqlite3.SQLITE_CANTOPEN: Fault.UNWRITABLE,
    sqlite3.SQLITE_IOERR: Fault.UNWRITABLE,
    sqlite3.SQLITE_PERM: Fault.UNWRITABLE,
    sqlite3.SQLITE_READONLY: Fault.UNWRITABLE,
}
# The size to which the log shrinks after a large commit.
_WAL_BYTES = 8 << 20
_closing = threading.Lock()


class _FileConnection(sqlite3.Connection):
    def close(self) -> None:
        # The last connection removes the log, but two that close together each see the other.
        with _closing:
            super().close()


class _InMemoryConnection(sqlite3.Connection):
    def close(self) -> None:
        # It stays open, because the data would go with it.
        self.rollback()


class SqliteDatabase(SqlDatabase):
    """A file, or with no path one connection whose data lasts as long as this object."""

    product = "SQLite"
    _table_exists = "SELECT 1 FROM sqlite_master WHERE name = '{}'"
    _in_memory: sqlite3.Connection | None = None

    def _connect(self) -> sqlite3.Connection:
        if not self.address.database:
            self._in_memory = self._in_memory or self._connect_to(":memory:", _InMemoryConnection)
            return self._in_memory
        path = Path(self.address.database)
        path.parent.mkdir(parents=True, exist_ok=True)
        is_new, raw = not path.exists(), self._connect_to(path, _FileConnection)
        if is_new:
            # It will hold conversations or memories, so only its owner may read it.
            with suppress(OSError):
                path.chmod(0o600)
        return raw

    def _connect_to(self, path: Path | str, factory: type[sqlite3.Connection]) -> sqlite3.Connection:
        timeout = self.address.timeout
        return sqlite3.connect(path, timeout, isolation_level=None, check_same_thread=False, factory=factory)

    def _configure(self, raw: sqlite3.Connection) -> None:
        execute(raw, "PRAGMA synchronous = FULL")
        execute(raw, f"PRAGMA journal_size_limit = {_WAL_BYTES}")
        # SQLite doesn't wait for the lock that the switch to WAL needs.
        deadline = time.monotonic() + self.address.timeout
        while True:
            try:
                execute(raw, "PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if self.diagnose(error) is not Fault.LOCKED or time.monotonic() > deadline:
                    raise
            time.sleep(0.01)

    @contextmanager
    def _migration_lock(self, raw: sqlite3.Connection) -> Iterator[None]:
        execute(raw, "BEGIN IMMEDIATE")
        yield
        execute(raw, "COMMIT")

    def vacuum(self, raw: sqlite3.Connection) -> None:
        """Rewrite the file and empty its log, so that neither holds deleted data."""
        execute(raw, "VACUUM")
        if execute(raw, "PRAGMA wal_checkpoint(TRUNCATE)")[0][0]:
            raise StorageError(
                f"{self} was compacted, but a long read by another connection keeps deleted data "
                "in its log. End that read, then try again."
            )

    def diagnose(self, error: Exception) -> Fault:
        if isinstance(error, OSError):
            return Fault.FULL if error.errno == errno.ENOSPC else Fault.UNWRITABLE
        return _FAULTS.get(getattr(error, "sqlite_errorcode", 0) & 0xFF, Fault.OTHER)
