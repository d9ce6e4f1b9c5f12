"""What every kind of database has: errors that name the cause, and a schema that migrations build."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, closing
from enum import Enum
from typing import Any, ClassVar, NamedTuple

from plait.database.address import Address
from plait.errors import StorageError


class Fault(Enum):
    """What is wrong with a database, and what to do about it."""

    UNREACHABLE = "can't be reached, or doesn't answer", "Check that the server is up and its URL is right."
    LOCKED = "stayed locked by another connection", "End the transaction that holds it, then try again."
    DENIED = "refused access", "Check the user and password in its URL, and that user's rights."
    MISSING = "does not exist", "Create it, or correct its location."
    FULL = "is out of space", "Free some, then try again. What was committed is safe."
    DAMAGED = "is damaged, or is not a database", "Restore it from a backup, or correct its location."
    UNWRITABLE = "can't be opened or written", "Check its location, permissions and free space."
    OTHER = "refused an operation", ""


class Database(ABC):
    """One database. Making this object checks the address, and connects to nothing."""

    product: ClassVar[str]

    def __init__(self, address: Address) -> None:
        self.address = address
        self.may_migrate = True

    @abstractmethod
    def open(self) -> Any:
        """Return a new connection, with the database ready for this release."""

    @abstractmethod
    def diagnose(self, error: Exception) -> Fault:
        """Classify an error that the driver raised."""

    def explain(self, error: Exception) -> StorageError:
        """Return the error to show a user. It names the database and the cause, and no password."""
        if isinstance(error, StorageError):
            return error
        problem, advice = (fault := self.diagnose(error)).value
        detail = self.address.redact(" ".join(str(error).split()) or type(error).__name__)
        explained = StorageError(f"{self} {problem} ({detail}). {advice}".rstrip())
        explained._is_outage = fault is Fault.UNREACHABLE
        return explained

    def refuse_if_newer(self, version: int, latest: int) -> None:
        if version > latest:
            raise StorageError(
                f"{self} was written by a newer release of Plait (schema {version}; this release knows "
                f"up to {latest}). Upgrade Plait. Nothing was changed."
            )

    def __str__(self) -> str:
        return f"The {self.product} database at {self.address}"


class Schema(NamedTuple):
    """Each migration is a list of statements, in which `dialect` fills the names in braces."""

    version_table: str
    migrations: Sequence[Sequence[str]]
    dialect: Mapping[str, str]


class SqlDatabase(Database):
    """A database whose connections follow the DB-API, in autocommit mode."""

    # A query that gives a row if the table `{}` exists.
    _table_exists: str

    def __init__(self, address: Address, schema: Schema) -> None:
        super().__init__(address)
        self._schema = schema

    def open(self) -> Any:
        raw = self._connect()
        try:
            # This comes first, so that nothing is written to a database of a newer release.
            version = self._version(raw)
            self._configure(raw)
            if self.may_migrate and version < len(self._schema.migrations):
                self._migrate(raw)
        except BaseException:
            raw.close()
            raise
        return raw

    @abstractmethod
    def _connect(self) -> Any: ...

    def _configure(self, raw: Any) -> None:
        """Apply the settings that every new connection needs."""

    @abstractmethod
    def _migration_lock(self, raw: Any) -> AbstractContextManager[None]:
        """Keep other processes from migrating. If the block fails, closing the connection frees the lock."""

    def _run_migration_statement(self, raw: Any, statement: str) -> None:
        execute(raw, statement)

    def _version(self, raw: Any) -> int:
        table = self._schema.version_table
        if not execute(raw, self._table_exists.format(table)):
            return 0
        version: int = execute(raw, f"SELECT max(version) FROM {table}")[0][0] or 0
        self.refuse_if_newer(version, len(self._schema.migrations))
        return version

    def _migrate(self, raw: Any) -> None:
        table, migrations, dialect = self._schema
        with self._migration_lock(raw):
            done = self._version(raw)
            execute(raw, f"CREATE TABLE IF NOT EXISTS {table} (version INTEGER PRIMARY KEY)")
            for version, statements in enumerate(migrations[done:], done + 1):
                for statement in statements:
                    self._run_migration_statement(raw, statement.format_map(dialect))
                execute(raw, f"INSERT INTO {table} VALUES ({version})")


def execute(raw: Any, sql: str) -> Sequence[Any]:
    """Run SQL that has no parameters on a DB-API connection, and return its rows."""
    with closing(raw.cursor()) as cursor:
        cursor.execute(sql)
        return cursor.fetchall() if cursor.description else ()
