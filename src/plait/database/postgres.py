"""Opens PostgreSQL databases, through psycopg."""

import math
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

import psycopg

from plait.database.address import Address
from plait.database.base import Fault, Schema, SqlDatabase

# By SQLSTATE, or its class.
_FAULTS = {
    "08": Fault.UNREACHABLE,
    "57": Fault.UNREACHABLE,  # The server is stopping or starting, or ended the session.
    "25P03": Fault.UNREACHABLE,  # This process stalled in a transaction.
    "40": Fault.UNREACHABLE,  # A deadlock, which another try resolves.
    "57014": Fault.OTHER,  # An administrator's statement_timeout.
    "55P03": Fault.LOCKED,
    "28": Fault.DENIED,
    "42501": Fault.DENIED,
    "53100": Fault.FULL,
    "25006": Fault.UNWRITABLE,
    "XX001": Fault.DAMAGED,
    "XX002": Fault.DAMAGED,
    "42P01": Fault.DAMAGED,
}
# libpq gives no SQLSTATE for a failure to connect.
_CONNECT_FAULTS = {
    "authentication failed": Fault.DENIED,
    "no password supplied": Fault.DENIED,
    "pg_hba.conf": Fault.DENIED,
    "permission denied": Fault.DENIED,
    'role "': Fault.DENIED,
    "does not exist": Fault.MISSING,
}


class TimedConnection(psycopg.Connection[Any]):
    """Gives up on a server that has stopped answering, for which psycopg would wait for ever."""

    silence_seconds = math.inf

    def wait(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().wait(self._timed(gen), *args, **kwargs)
        except TimeoutError:
            self.close()
            raise psycopg.OperationalError(f"no reply for {self.silence_seconds} s") from None

    @contextmanager
    def without_timeout(self) -> Iterator[None]:
        """Wait for replies without a limit, for a statement whose time grows with the data."""
        limit, self.silence_seconds = self.silence_seconds, math.inf
        try:
            yield
        finally:
            self.silence_seconds = limit

    def _timed(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        heard = time.monotonic()
        try:
            wanted = next(steps)
            while True:
                if ready := (yield wanted):
                    heard = time.monotonic()
                elif time.monotonic() - heard > self.silence_seconds:
                    raise TimeoutError
                wanted = steps.send(ready)
        except StopIteration as done:
            return done.value


class PostgresDatabase(SqlDatabase):
    """`lock` is the key of the advisory lock for migrations, and `schemas` is where to look for the tables.

    Both are SQL. Unlike `to_regclass`, the lookup sees a table made while it waited for the lock.
    """

    product = "PostgreSQL"

    def __init__(self, address: Address, schema: Schema, *, lock: str, schemas: str) -> None:
        super().__init__(address, schema)
        self._lock = lock
        self._table_exists = f"SELECT 1 FROM pg_tables WHERE tablename = '{{}}' AND schemaname = {schemas}"
        address.refuse_options_except(
            ["ssl", *(each.keyword.decode() for each in psycopg.pq.Conninfo.parse(b""))]
        )
        # `ssl` is asyncpg's name for sslmode, and `ssl=true` is JDBC's way to require TLS.
        options = {"sslmode" if name == "ssl" else name: value for name, value in address.options.items()}
        if options.get("sslmode") == "true":
            options["sslmode"] = "require"
        self._options: dict[str, Any] = {
            "host": address.host,
            "port": address.port,
            "user": address.user,
            "password": address.password,
            "dbname": address.database or None,
            "connect_timeout": math.ceil(address.reconnect_seconds),
            "keepalives_idle": address.silence_seconds,
            "keepalives_interval": 10,
            "keepalives_count": 3,
            "fallback_application_name": "plait",
            **options,
            "client_encoding": "utf8",
        }

    def _connect(self) -> TimedConnection:
        # With no prepared statements, PgBouncer can pool transactions. Sessions turn them on.
        raw = TimedConnection.connect(autocommit=True, prepare_threshold=None, **self._options)
        raw.silence_seconds = self.address.silence_seconds
        return raw

    def set_limits(self, scope: str, stall_seconds: float) -> str:
        """SQL that limits waits for locks and idling in a transaction. `scope` is SESSION or LOCAL."""
        return (
            f"SET {scope} lock_timeout = {math.ceil(self.address.timeout * 1000)}; SET {scope} jit = off; "
            f"SET {scope} idle_in_transaction_session_timeout = {math.ceil(stall_seconds * 1000)}"
        )

    @contextmanager
    def _migration_lock(self, raw: TimedConnection) -> Iterator[None]:
        raw.execute(
            f"BEGIN ISOLATION LEVEL READ COMMITTED; {self.set_limits('LOCAL', self.address.stall_seconds)}; "
            f"SELECT pg_advisory_xact_lock({self._lock})"
        )
        yield
        raw.execute("COMMIT")

    def diagnose(self, error: Exception) -> Fault:
        if state := getattr(error, "sqlstate", None):
            return _FAULTS.get(state) or _FAULTS.get(state[:2], Fault.OTHER)
        if not isinstance(error, psycopg.OperationalError):
            return Fault.OTHER
        return next(
            (fault for words, fault in _CONNECT_FAULTS.items() if words in str(error)), Fault.UNREACHABLE
        )
