"""Sessions in MariaDB or MySQL, through PyMySQL."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import pymysql  # type: ignore[import-untyped]
from sqlalchemy.dialects.mysql.base import MySQLDialect

from plait.database.address import Address
from plait.database.base import Fault, Schema, SqlDatabase, execute
from plait.errors import InvalidArgument, StorageError
from plait.storage.driver import Commit, Connection, Driver
from plait.storage.sql.connection import SqlConnection
from plait.storage.sql.migrations import MIGRATIONS, VERSION_TABLE
from plait.storage.sql.statements import Statements

_NOW = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))"
_DIALECT = {
    "serial": "BIGINT AUTO_INCREMENT PRIMARY KEY",
    # Only binary columns compare exactly on every version: collations ignore case or trailing spaces.
    "text": "VARBINARY(512)",
    "blob": "LONGBLOB",
    "table": "ENGINE = InnoDB",
    "updated_often": "ENGINE = InnoDB",
}
_DUPLICATE_INDEX = 1061
_LOCK_TIMEOUT = 1205
_ERROR_NUMBERS = {
    # Too many connections, shutdown, a broken connection; and a deadlock, which another try resolves.
    Fault.UNREACHABLE: (1040, 1053, 1158, 1159, 1160, 1161, 1213, 1317, 1927, 2003, 2006, 2013, 4031),
    Fault.LOCKED: (_LOCK_TIMEOUT,),
    Fault.DENIED: (1044, 1045, 1130, 1142, 1698),
    Fault.MISSING: (1049,),
    Fault.FULL: (1021, 1114),
    Fault.UNWRITABLE: (1036, 1290, 1792, 1836),
    Fault.DAMAGED: (1034, 1146, 1194, 1195, 1712, 1877, 1932),
}
_FAULTS = {number: fault for fault, numbers in _ERROR_NUMBERS.items() for number in numbers}
_TEXT_OPTIONS = ("unix_socket", "ssl_ca", "ssl_cert", "ssl_key", "ssl_key_password")
_FLAG_OPTIONS = ("ssl_verify_cert", "ssl_verify_identity", "ssl_disabled")


class _MySqlDatabase(SqlDatabase):
    product = "MariaDB or MySQL"
    _table_exists = (
        "SELECT 1 FROM information_schema.tables WHERE table_schema = DATABASE() AND table_name = '{}'"
    )

    def __init__(self, address: Address, schema: Schema) -> None:
        super().__init__(address, schema)
        # All text is stored as UTF-8, whatever `charset` says.
        address.refuse_options_except([*_TEXT_OPTIONS, *_FLAG_OPTIONS, "charset"])
        if not address.database:
            raise InvalidArgument("The URL names no database. Write mysql://user:password@host/name.")
        self.connect_without_timeout = partial(
            pymysql.connect,
            host=address.host,
            port=address.port,
            user=address.user,
            password=(address.password or "").encode(),
            database=address.database,
            charset="utf8mb4",
            binary_prefix=True,
            autocommit=True,
            sql_mode="STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION",
            # Count the rows that an update matched, not only those that it changed.
            client_flag=pymysql.constants.CLIENT.FOUND_ROWS,
            connect_timeout=address.reconnect_seconds,
            **{name: address.options[name] for name in _TEXT_OPTIONS if name in address.options},
            **{name: address.flag(name) for name in _FLAG_OPTIONS if name in address.options},
        )

    def _connect(self) -> Any:
        silence = self.address.silence_seconds
        return self.connect_without_timeout(read_timeout=silence, write_timeout=silence)

    def _configure(self, raw: Any) -> None:
        wait = math.ceil(self.address.timeout)
        # MySQL can end only connections that idle, in a transaction or not. Those are simply reopened.
        stall = "idle_transaction_timeout" if "MariaDB" in raw.get_server_info() else "wait_timeout"
        limits = f"innodb_lock_wait_timeout = {wait}, lock_wait_timeout = {wait}"
        execute(raw, f"SET {limits}, {stall} = {self.address.stall_seconds}")
        # At the default level, a delete locks the gaps beside it, and so other sessions' rows.
        execute(raw, "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")

    @contextmanager
    def _migration_lock(self, raw: Any) -> Iterator[None]:
        name = "CONCAT('plait-', CRC32(DATABASE()))"
        if not execute(raw, f"SELECT GET_LOCK({name}, {math.ceil(self.address.timeout)})")[0][0]:
            raise pymysql.OperationalError(_LOCK_TIMEOUT, "another process is changing the schema")
        yield
        execute(raw, f"SELECT RELEASE_LOCK({name})")

    def _run_migration_statement(self, raw: Any, statement: str) -> None:
        try:
            execute(raw, statement)
        except pymysql.MySQLError as error:
            # MySQL has no CREATE INDEX IF NOT EXISTS.
            if error.args[0] != _DUPLICATE_INDEX:
                raise

    def diagnose(self, error: Exception) -> Fault:
        if isinstance(error, pymysql.MySQLError) and error.args:
            return _FAULTS.get(error.args[0], Fault.OTHER)
        return Fault.OTHER


class _Connection(SqlConnection[_MySqlDatabase]):
    sql = Statements(MySQLDialect(paramstyle="pyformat"), now=_NOW)

    def prepare(self) -> None:
        ((self._packet,),) = execute(self.raw, "SELECT @@max_allowed_packet")

    def write(self, commits: Sequence[Commit]) -> list[bool]:
        # A head isn't split, and is sent as hex. The server would just hang up on one too large.
        if (size := max(len(commit.batch.head or b"") for commit in commits)) * 2 + 4096 > self._packet:
            raise StorageError(
                f"{self.database} can't take a session's summary of {size:,} bytes: its max_allowed_packet is "
                f"{self._packet:,}. Raise that to over twice the size."
            )
        return super().write(commits)

    def compact(self) -> None:
        with closing(self.database.connect_without_timeout()) as raw:
            for *_, kind, text in execute(
                raw, "OPTIMIZE TABLE plait_sessions, plait_events, plait_records, plait_marks"
            ):
                if kind.lower() == "error":
                    raise pymysql.OperationalError(0, text)


def mysql_driver(address: Address) -> Driver[Connection]:
    database = _MySqlDatabase(address, Schema(VERSION_TABLE, MIGRATIONS, _DIALECT))
    return Driver(database, lambda: _Connection(database))
