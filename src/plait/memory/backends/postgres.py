"""A store in PostgreSQL: terms in a `tsvector` with a GIN index, vectors in pgvector."""

import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager

import psycopg

from plait.database.address import Address
from plait.database.base import Schema
from plait.database.postgres import PostgresDatabase, TimedConnection
from plait.errors import StorageError
from plait.memory.backends.base import MAX_OCCURRENCES, Backend, Connection, Floats, Ints, Row
from plait.memory.backends.migrations import MIGRATIONS, VERSION_TABLE

# The first halves of the keys of advisory locks.
_STORE_LOCK, _USER_LOCK = 0x706C6D30, 0x706C6D31
_DIALECT = {
    "serial": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
    "integer": "BIGINT",
    "real": "DOUBLE PRECISION",
    "name": 'TEXT COLLATE "C"',
    "bytes": "BYTEA",
    "vector": "vector",
    "terms_table": "CREATE TABLE memory_terms ("
    "entry BIGINT PRIMARY KEY REFERENCES memory_entries ON DELETE CASCADE, tokens tsvector NOT NULL)",
    # With fast updates, every search would read through all users' recent writes.
    "terms_index": "CREATE INDEX memory_postings ON memory_terms USING gin (tokens) WITH (fastupdate = off)",
    "backend_setup": "CREATE EXTENSION IF NOT EXISTS vector",
}


class PostgresConnection(Connection):
    vector_column = "vector_send(v.vector)"
    compares_vectors = True

    def __init__(self, database: PostgresDatabase) -> None:
        self._database = database
        # The limit on idling frees the locks of a frozen process.
        self._limits = database.set_limits("LOCAL", 2 * database.address.timeout)
        try:
            self._raw: TimedConnection = database.open()
        except (psycopg.errors.FeatureNotSupported, psycopg.errors.UndefinedFile) as error:
            if "vector" not in str(error):
                raise
            raise StorageError(
                f"{database} needs the pgvector extension. Install it on the server."
            ) from error

    def run(self, sql: str, *parameters: object) -> Iterable[Row]:
        # Not prepared: buckets differ in size by orders of magnitude, so no one plan suits them all.
        cursor = self._raw.execute(sql.replace("?", "%s"), parameters, binary=bool(parameters))
        return cursor.fetchall() if cursor.description else ()

    def begin_read(self) -> None:
        self._begin("ISOLATION LEVEL REPEATABLE READ READ ONLY")

    def begin_write(self, user: str | None) -> None:
        locks = f"pg_advisory_xact_lock({_STORE_LOCK}, 0)"
        if user is not None:
            key = zlib.crc32(user.encode()) >> 1
            locks = (
                f"pg_advisory_xact_lock_shared({_STORE_LOCK}, 0), pg_advisory_xact_lock({_USER_LOCK}, {key})"
            )
        self._begin(f"ISOLATION LEVEL READ COMMITTED; SELECT {locks}")

    def _begin(self, rest: str) -> None:
        sql = f"BEGIN; {self._limits}; SET TRANSACTION {rest}"
        try:
            self._raw.execute(sql)
        except psycopg.Error:
            if not self._raw.closed:
                raise
            self._raw = self._database.open()
            self._raw.execute(sql)

    def without_timeout(self) -> AbstractContextManager[None]:
        return self._raw.without_timeout()

    def put_terms(self, entry: int, tokens: Sequence[str]) -> None:
        lexemes = " ".join(
            f"'{token}':{','.join(map(str, range(1, min(count, MAX_OCCURRENCES) + 1)))}"
            for token, count in Counter(tokens).items()
        )
        self.run("INSERT INTO memory_terms (entry, tokens) VALUES (?, ?::tsvector)", entry, lexemes)

    def drop_terms(self, entry: int) -> None:
        self.run("DELETE FROM memory_terms WHERE entry = ?", entry)

    def postings(self, tokens: Sequence[str], among: list[int] | None = None) -> dict[str, Ints]:
        import numpy as np

        found = {}
        # A `tsquery` is evaluated by recursion, so its length is limited.
        for start in range(0, len(tokens), 512):
            wanted = list(tokens[start : start + 512])
            query = " | ".join(f"'{token}'" for token in wanted)
            where, value = ("m.tokens @@ ?::tsquery", query) if among is None else ("m.entry = ANY(?)", among)
            for token, entries in self.run(
                f"""SELECT t.lexeme, string_agg(int8send(m.entry), ''::bytea)
                FROM memory_terms m, unnest(ts_filter(setweight(m.tokens, 'A', ?::text[]), '{{a}}')) t,
                    unnest(t.positions)
                WHERE {where} GROUP BY t.lexeme""",
                wanted,
                value,
            ):
                found[token] = np.frombuffer(entries, ">i8").astype(np.int64)
        return found

    def encode(self, vector: Floats) -> object:
        return str(vector.tolist())

    def decode(self, stored: bytes) -> Floats:
        import numpy as np

        return np.frombuffer(stored, ">f4", offset=4).astype(np.float32)

    def similarities(self, embedder: int, bucket: int, query: Floats) -> tuple[Ints, Floats]:
        import numpy as np

        # An exact scan of one bucket. An approximate index would search all buckets and filter
        # afterwards, and so lose a small bucket's entries among a large one's.
        packed = self.value(
            """SELECT string_agg(int8send(e.seq) || float8send(inner_product(v.vector, ?::vector)), ''::bytea)
            FROM memory_entries e JOIN memory_vectors v ON v.entry = e.seq AND v.embedder = ?
            WHERE e.bucket = ?""",
            self.encode(query),
            embedder,
            bucket,
        )
        rows = np.frombuffer(packed or b"", [("entry", ">i8"), ("product", ">f8")])
        return rows["entry"].astype(np.int64), rows["product"].astype(np.float32)

    def compact(self) -> None:
        tables = "buckets entries tags versions origins terms vectors word_vectors"
        tables += " sessions events scratch receipts"
        self.run(f"VACUUM (FULL, ANALYZE) {', '.join(f'memory_{name}' for name in tables.split())}")

    def close(self) -> None:
        self._raw.close()


class PostgresBackend(Backend):
    driver_error = psycopg.Error

    def __init__(self, address: Address) -> None:
        schema = Schema(VERSION_TABLE, MIGRATIONS, _DIALECT)
        database = PostgresDatabase(address, schema, lock=f"{_STORE_LOCK}, 0", schemas="current_schema()")
        super().__init__(database, lambda: PostgresConnection(database), size=8)
