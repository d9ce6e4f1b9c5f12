"""Sessions in PostgreSQL."""

import base64
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from sqlalchemy.dialects.postgresql.base import PGDialect

from plait.database.address import Address
from plait.database.base import Schema, execute
from plait.database.postgres import PostgresDatabase
from plait.storage.driver import Commit, Driver, prefix_end
from plait.storage.sql.connection import SqlConnection, step_params
from plait.storage.sql.migrations import MIGRATIONS, VERSION_TABLE
from plait.storage.sql.statements import Statements

_NOW = "(extract(epoch FROM statement_timestamp()) * 1000000)::bigint"
_MIGRATION_LOCK = int.from_bytes(b"plait-db")
# A notification holds under 8,000 bytes of text.
_NOTIFY_CHARACTERS = 7900

_DIALECT = {
    "serial": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
    "text": 'TEXT COLLATE "C"',
    "blob": "BYTEA",
    "table": "",
    # Room in each page lets a step rewrite its row without touching the indexes.
    "updated_often": "WITH (fillfactor = 70)",
}
_ARRAYS = {
    "steps": "row:int8 holder:text seen:int8 new_stamp:int8 new_count:int8 new_head:bytea "
    "new_holder:text span:int8 new_status:text new_waiting:int2",
    "events": "session:int8 number:int8 data:bytea",
    "puts": "session:int8 name:text data:bytea",
    "drops": "session:int8 low:text high:text",
}
_MARKS = "session:int8 name:text app_name:text index_name:text at:float8"


def _unnest(table: str, columns: str | None = None) -> str:
    # Behind a subquery an array's length is hidden from the planner, which then plans only once.
    names, types = zip(*(column.split(":") for column in (columns or _ARRAYS[table]).split()), strict=True)
    arrays = ", ".join(f"(SELECT %b::{kind}[])" for kind in types)
    return f"unnest({arrays}) AS {table} ({', '.join(names)})"


# `SqlConnection.write` as one statement: one round trip, and no lock held while this process may stall.
# Its parts all see the same snapshot, so the delete must spare the names that are put.
_WRITE = f"""
WITH fenced AS (
    UPDATE plait_sessions SET
        revision = revision + 1, stamp = new_stamp, event_count = new_count, head = coalesce(new_head, head),
        token = new_holder, lease_until = coalesce({_NOW} + span, 0), status = coalesce(new_status, status),
        waiting = CASE WHEN new_status IS NULL THEN waiting ELSE new_waiting END,
        updated_at = CASE WHEN new_status IS NULL THEN updated_at ELSE {_NOW} END
    FROM {_unnest("steps")} WHERE id = steps.row AND token = holder AND revision = seen
    RETURNING id
), logged AS (
    INSERT INTO plait_events (session, number, part, data)
    SELECT session, number, 0, data FROM {_unnest("events")} WHERE session IN (TABLE fenced)
), put AS (
    INSERT INTO plait_records (session, name, part, data)
    SELECT session, name, 0, data FROM {_unnest("puts")} WHERE session IN (TABLE fenced)
    ON CONFLICT (session, name, part) DO UPDATE SET data = excluded.data
    RETURNING session, name
), dropped AS (
    DELETE FROM plait_records AS r USING {_unnest("drops")}
    WHERE drops.session IN (TABLE fenced) AND r.session = drops.session AND r.name >= low AND r.name < high
        AND (r.session, r.name) NOT IN (TABLE put)
)
"""
_WRITE_WITH_MARKS = f"""{_WRITE}, changes AS (
    SELECT * FROM {_unnest("marks", _MARKS)} WHERE session IN (TABLE fenced)
), marked AS (
    INSERT INTO plait_marks (session, name, app_name, index_name, at) SELECT * FROM changes WHERE at IS NOT NULL
    ON CONFLICT (session, name) DO UPDATE SET index_name = excluded.index_name, at = excluded.at
), unmarked AS (
    DELETE FROM plait_marks AS m USING changes AS c WHERE c.at IS NULL AND m.session = c.session AND m.name = c.name
)
TABLE fenced"""
_WRITE += "TABLE fenced"


class _Connection(SqlConnection[PostgresDatabase]):
    sql = Statements(PGDialect(paramstyle="pyformat"), now=_NOW)  # type: ignore[no-untyped-call]

    def prepare(self) -> None:
        self.cursor.execute(
            f"{self.database.set_limits('SESSION', self.database.address.stall_seconds)}; "
            "SET default_transaction_isolation = 'read committed'; "
            # Every statement looks rows up by index, but one planned while a table was small would scan it.
            "SET enable_seqscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off"
        )
        self.raw.prepare_threshold = 5  # psycopg's default.
        self.cursor = self.raw.cursor(binary=True)
        self._topics: set[str] = set()
        self._pieces: list[str] = []

    def write(self, commits: Sequence[Commit]) -> list[bool]:
        tables: dict[str, list[Sequence[Any]]] = {table: [] for table in _ARRAYS}
        marks: list[Sequence[Any]] = []
        for commit in commits:
            row, batch = commit.lease.row_id, commit.batch
            tables["steps"].append(tuple(step_params(commit).values()))
            tables["events"] += [
                (row, *event) for event in enumerate(batch.events, commit.lease.event_count + 1)
            ]
            tables["puts"] += [(row, *record) for record in batch.puts.items()]
            tables["drops"] += [(row, prefix, prefix_end(prefix)) for prefix in batch.delete_prefixes]
            # No name lies between a name and itself followed by the lowest character.
            tables["drops"] += [(row, name, name + "\x01") for name in batch.deletes]
            for name, mark in batch.marks.items():
                index, at = (mark[0], float(mark[1])) if mark else (None, None)
                marks.append((row, name, commit.lease.key.app_name, index, at))
        arrays: list[list[Any] | None] = []
        for table, rows in tables.items():
            arrays += map(list, zip(*rows, strict=True)) if rows else [None] * _ARRAYS[table].count(":")
        statement = _WRITE
        if marks:
            statement = _WRITE_WITH_MARKS
            arrays += map(list, zip(*marks, strict=True))
        fenced = {row for (row,) in self.cursor.execute(statement, arrays, prepare=True).fetchall()}
        return [commit.lease.row_id in fenced for commit in commits]

    def compact(self) -> None:
        with self.raw.without_timeout():
            self.cursor.execute("VACUUM (ANALYZE) plait_sessions, plait_events, plait_records, plait_marks")

    @cached_property
    def _scope(self) -> str:
        # Notifications span a database, whose schemas may hold separate stores.
        ((table,),) = execute(self.raw, "SELECT 'plait_sessions'::regclass::oid")
        return f"plait_{table}_"

    def publish(self, topic: str, payload: bytes) -> None:
        # A transaction's notifications arrive together and in order, but equal ones only once. So each
        # piece starts with how many follow it.
        encoded = base64.b64encode(payload).decode()
        starts = range(0, len(encoded), _NOTIFY_CHARACTERS)
        pieces = [
            f"{len(starts) - n} {encoded[at : at + _NOTIFY_CHARACTERS]}" for n, at in enumerate(starts, 1)
        ]
        self.cursor.execute("SELECT pg_notify(%s, unnest(%b::text[]))", (self._scope + topic, pieces))

    def subscribe(self, topics: set[str]) -> None:
        for topic in topics ^ self._topics:
            self.cursor.execute(f"{'LISTEN' if topic in topics else 'UNLISTEN'} {self._scope}{topic}")
        self._topics = topics

    def receive(self, seconds: float) -> Iterator[tuple[str, bytes]]:
        for notification in list(self.raw.notifies(timeout=seconds, stop_after=1)):
            remaining, _, piece = notification.payload.partition(" ")
            self._pieces.append(piece)
            if remaining == "0":
                encoded, self._pieces = "".join(self._pieces), []
                yield notification.channel.removeprefix(self._scope), base64.b64decode(encoded)


def postgres_driver(address: Address) -> Driver[_Connection]:
    schema = Schema(VERSION_TABLE, MIGRATIONS, _DIALECT)
    database = PostgresDatabase(
        address, schema, lock=str(_MIGRATION_LOCK), schemas="ANY(current_schemas(false))"
    )
    return Driver(database, lambda: _Connection(database))
