"""A store in a SQLite file: terms in FTS5, vectors as bytes."""

import json
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from plait.database.address import Address
from plait.database.base import Schema
from plait.database.sqlite import SqliteDatabase
from plait.errors import StorageError
from plait.memory.backends.base import Backend, Connection, Floats, Ints, Row
from plait.memory.backends.migrations import MIGRATIONS, VERSION_TABLE

_DIALECT = {
    # Without AUTOINCREMENT a deleted row's number is used again, and caches would mistake the two.
    "serial": "INTEGER PRIMARY KEY AUTOINCREMENT",
    "integer": "INTEGER",
    "real": "REAL",
    "name": "TEXT",
    "bytes": "BLOB",
    "vector": "BLOB",
    "terms_table": "CREATE VIRTUAL TABLE memory_terms "
    """USING fts5(tokens, tokenize="ascii tokenchars '_'", columnsize=0)""",
    "terms_index": "CREATE VIRTUAL TABLE memory_postings USING fts5vocab(memory_terms, instance)",
    "backend_setup": "CREATE TRIGGER memory_terms_follow AFTER DELETE ON memory_entries "
    "BEGIN DELETE FROM memory_terms WHERE rowid = old.seq; END",
}


class SqliteConnection(Connection):
    vector_column = "v.vector"

    def __init__(self, database: SqliteDatabase) -> None:
        if sqlite3.sqlite_version_info < (3, 35):
            raise StorageError(f"Memory needs SQLite 3.35, and this Python has {sqlite3.sqlite_version}.")
        self._database = database
        self._raw: sqlite3.Connection = database.open()
        self._raw.executescript("PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON")

    def run(self, sql: str, *parameters: object) -> Iterable[Row]:
        sql = sql.replace("= ANY(?)", "IN (SELECT value FROM json_each(?))")
        return self._raw.execute(sql, [json.dumps(p) if isinstance(p, list) else p for p in parameters])

    def begin_read(self) -> None:
        self.run("BEGIN")

    def begin_write(self, user: str | None) -> None:
        self.run("BEGIN IMMEDIATE")

    def put_terms(self, entry: int, tokens: Sequence[str]) -> None:
        self.run("INSERT INTO memory_terms (rowid, tokens) VALUES (?, ?)", entry, " ".join(tokens))

    def drop_terms(self, entry: int) -> None:
        self.run("DELETE FROM memory_terms WHERE rowid = ?", entry)

    def postings(self, tokens: Sequence[str], among: list[int] | None = None) -> dict[str, Ints]:
        import numpy as np

        if among is not None:
            rows = list(self.run("SELECT rowid, tokens FROM memory_terms WHERE rowid = ANY(?)", among))
            seqs = np.array([seq for seq, _ in rows], np.int64)
            return {
                token: seqs.repeat([held.split(" ").count(token) for _, held in rows]) for token in tokens
            }
        # One string of numbers crosses into Python several times faster than a row for each.
        found = {
            token: self.value("SELECT group_concat(doc) FROM memory_postings WHERE term = ?", token)
            for token in tokens
        }
        return {token: np.fromstring(text, np.int64, sep=",") for token, text in found.items() if text}

    def encode(self, vector: Floats) -> object:
        return vector.astype("<f4").tobytes()

    def decode(self, stored: bytes) -> Floats:
        import numpy as np

        return np.frombuffer(stored, "<f4")

    def compact(self) -> None:
        # FTS5 deletes by adding a marker, which holds the term once more.
        self.run("INSERT INTO memory_terms (memory_terms) VALUES ('rebuild')")
        self._database.vacuum(self._raw)

    def close(self) -> None:
        self._raw.close()


class SqliteBackend(Backend):
    driver_error = sqlite3.Error

    def __init__(self, address: Address) -> None:
        database = SqliteDatabase(address, Schema(VERSION_TABLE, MIGRATIONS, _DIALECT))
        super().__init__(database, lambda: SqliteConnection(database), size=8 if address.database else 1)
        self._writer = threading.Lock()

    @contextmanager
    def write(self, user: str | None) -> Iterator[Connection]:
        # SQLite makes a second writer sleep and retry. This lock wakes it at once.
        if not self._writer.acquire(timeout=(seconds := self._database.address.timeout)):
            raise StorageError(f"{self._database} stayed locked for {seconds:g} s. Try again.")
        try:
            with super().write(user) as db:
                yield db
        finally:
            self._writer.release()
