"""Sessions in SQLite."""

import time

from sqlalchemy.dialects import sqlite

from plait.database.address import Address
from plait.database.base import Schema
from plait.database.sqlite import SqliteDatabase
from plait.storage.driver import Connection, Driver
from plait.storage.sql.connection import SqlConnection
from plait.storage.sql.migrations import MIGRATIONS, VERSION_TABLE
from plait.storage.sql.statements import Statements

# Not WITHOUT ROWID: such a table gives each row of over 1,000 bytes an overflow page of its own.
_DIALECT = {"serial": "INTEGER PRIMARY KEY", "text": "TEXT", "blob": "BLOB", "table": "", "updated_often": ""}


class _Connection(SqlConnection[SqliteDatabase]):
    sql = Statements(sqlite.dialect(paramstyle="named"), now="plait_now()")
    begin = "BEGIN IMMEDIATE"

    def prepare(self) -> None:
        # SQLite's own clock counts only milliseconds, too coarse to order a listing.
        self.raw.create_function("plait_now", 0, lambda: time.time_ns() // 1000)

    def compact(self) -> None:
        self.database.vacuum(self.raw)

    def close(self) -> None:
        # A cursor that holds a statement would keep the file open.
        self.cursor.close()
        super().close()


def sqlite_driver(address: Address) -> Driver[Connection]:
    address.refuse_options_except(["check_same_thread"])
    database = SqliteDatabase(address, Schema(VERSION_TABLE, MIGRATIONS, _DIALECT))
    return Driver(database, lambda: _Connection(database), writers=1, readers=2 if address.database else 0)
