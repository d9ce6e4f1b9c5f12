"""The operations on sessions, in SQL that every dialect runs."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import Any, ClassVar, Generic, TypeVar

from plait.database.base import SqlDatabase
from plait.storage.base import NEW, Lease, Query, SessionKey
from plait.storage.cursors import MarkPosition, Position
from plait.storage.driver import Commit, StoredRow, microseconds, prefix_end, text
from plait.storage.sql.statements import Statement, Statements

# Escaped, a part still fits the smallest packet that MySQL servers are commonly set to, 1 MiB.
_PART_BYTES = 480 << 10
_MAX_LIST = 512
_ROWS_PER_INSERT = 2000

D = TypeVar("D", bound=SqlDatabase)


class SqlConnection(ABC, Generic[D]):
    """Wraps a DB-API connection in autocommit mode. After an error it is closed, not used again."""

    sql: ClassVar[Statements]
    begin: ClassVar[str] = "BEGIN"

    def __init__(self, database: D) -> None:
        self.database = database
        self.raw = database.open()
        self.cursor = self.raw.cursor()
        try:
            self.prepare()
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def prepare(self) -> None:
        """Apply the settings that sessions need on a new connection."""

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self.cursor.execute(self.begin)
        yield
        self.cursor.execute("COMMIT")

    def change(self, statement: Statement, params: dict[str, Any]) -> int:
        self.cursor.execute(statement.text, params | statement.constants if statement.constants else params)
        count: int = self.cursor.rowcount
        return count

    def rows(self, statement: Statement, params: dict[str, Any]) -> Sequence[Any]:
        self.change(statement, params)
        rows: Sequence[Any] = self.cursor.fetchall()
        return rows

    def acquire(self, key: SessionKey, token: str, seconds: float, create: bool) -> StoredRow | None:
        params = _key(key, holder=token, span=microseconds(seconds))
        while True:
            self.change(self.sql.take, params)
            stored = self.read(key)
            if stored is None:
                if not create:
                    return None
                with suppress(self.raw.IntegrityError):  # Another process made it first.
                    self.change(self.sql.create, params | {"new_status": NEW, "new_head": b""})
                if (stored := self.read(key)) is None:
                    raise LookupError("the session's row could not be inserted")
            # If neither holds, the lease was released between the two statements, so try again.
            if text(stored.token) == token or stored.lease_left > 0:
                return stored

    def write(self, commits: Sequence[Commit]) -> list[bool]:
        applied = []
        events: list[Iterator[dict[str, Any]]] = []
        records: list[Iterator[dict[str, Any]]] = []
        with self.transaction():
            for commit in commits:
                lease, batch = commit.lease, commit.batch
                step = self.sql.step if batch.status is None else self.sql.step_with_status
                applied.append(self.change(step, step_params(commit)) == 1)
                if not applied[-1]:
                    continue
                row = lease.row_id
                for prefix in batch.delete_prefixes:
                    self.change(self.sql.drop_prefix, {"row": row, "low": prefix, "high": prefix_end(prefix)})
                for statement, names in self._listed("drop", [*batch.deletes, *batch.puts]):
                    self.change(statement, names | {"row": row})
                if batch.marks:
                    self._set_marks(lease.key, row, batch.marks)
                events.append(_split_parts(row, "number", enumerate(batch.events, lease.event_count + 1)))
                records.append(_split_parts(row, "name", batch.puts.items()))
            self._insert(self.sql.add_event, chain.from_iterable(events))
            self._insert(self.sql.add_record, chain.from_iterable(records))
        return applied

    def _insert(self, statement: Statement, rows: Iterator[dict[str, Any]]) -> None:
        # In groups, since the parameters of a fork's rows would take more memory than its data.
        while some := list(islice(rows, _ROWS_PER_INSERT)):
            self.cursor.executemany(statement.text, some)

    def stamps(self, lease: Lease) -> Collection[int]:
        return [stamp for row in self.rows(self.sql.stamps, {"row": lease.row_id}) for stamp in row]

    def release(self, key: SessionKey, token: str) -> bool:
        return self.change(self.sql.release, _key(key, holder=token)) == 1

    def amend(self, key: SessionKey, name: str, data: bytes | None, mark: tuple[str, float] | None) -> bool:
        with self.transaction():
            # With the row locked, a delete of the session can't leave the record behind.
            if not self.change(self.sql.lock, _key(key)):
                return False
            ((row,),) = self.rows(self.sql.row_id, _key(key))
            self.change(self.sql.listed("drop", 1), {"row": row, "v0": name})
            if data is not None:
                self._insert(self.sql.add_record, _split_parts(row, "name", [(name, data)]))
            if mark:
                self._set_marks(key, row, {name: mark})
        return True

    def _set_marks(self, key: SessionKey, row: int, marks: Mapping[str, tuple[str, float] | None]) -> None:
        for statement, names in self._listed("unmark", list(marks)):
            self.change(statement, names | {"row": row})
        if added := [
            {"session": row, "name": name, "app_name": key.app_name, "index_name": mark[0], "at": mark[1]}
            for name, mark in marks.items()
            if mark
        ]:
            self.cursor.executemany(self.sql.add_mark.text, added)

    def request_cancel(self, key: SessionKey) -> bool:
        return self.change(self.sql.request_cancel, _key(key)) == 1

    def cancel_requested(self, row_ids: Sequence[int]) -> Collection[str]:
        return {
            text(token)
            for query in self._listed("cancel_requested", row_ids)
            for (token,) in self.rows(*query)
        }

    def read(self, key: SessionKey) -> StoredRow | None:
        rows = self.rows(self.sql.read, _key(key))
        return StoredRow._make(rows[0]) if rows else None

    def events(self, key: SessionKey, after: int, last: int) -> list[bytes]:
        return [
            data for _, data in _join_parts(self.rows(self.sql.events, _key(key, after=after, last=last)))
        ]

    def get(self, key: SessionKey, names: Sequence[str]) -> dict[str, bytes]:
        return {
            text(name): data
            for statement, listed in self._listed("get", names)
            for name, data in _join_parts(self.rows(statement, _key(key, **listed)))
        }

    def scan(self, key: SessionKey, prefix: str) -> dict[str, bytes]:
        rows = self.rows(self.sql.scan, _key(key, low=prefix, high=prefix_end(prefix)))
        return {text(name): data for name, data in _join_parts(rows)}

    def names(self, key: SessionKey, prefix: str) -> list[str]:
        rows = self.rows(self.sql.names, _key(key, low=prefix, high=prefix_end(prefix)))
        return [text(name) for (name,) in rows]

    def find(self, query: Query, below: Position, limit: int) -> list[StoredRow]:
        filters = {"app_name": query.app_name, "user_id": query.user_id, "status": query.status}
        columns = tuple(column for column, value in filters.items() if value is not None)
        params = {**filters, "at": below.updated_at, "row": below.row_id, "most": limit}
        return list(map(StoredRow._make, self.rows(self.sql.find(columns, query.waiting_only), params)))

    def marked(
        self, app_name: str, index: str, after: MarkPosition, until: float, limit: int
    ) -> list[tuple[MarkPosition, SessionKey]]:
        params = {"app": app_name, "index": index, "until": until, "most": limit}
        rows = self.rows(self.sql.marked, params | {"at": after.at, "row": after.row_id, "name": after.name})
        return [
            (MarkPosition(at, row, text(name)), SessionKey(app_name, text(user), text(session)))
            for at, row, name, user, session in rows
        ]

    def marks(self, key: SessionKey) -> dict[str, tuple[str, float]]:
        return {text(name): (text(index), at) for name, index, at in self.rows(self.sql.marks, _key(key))}

    def delete(self, key: SessionKey) -> None:
        with self.transaction():
            for (row,) in self.rows(self.sql.row_id, _key(key)):
                for statement in self.sql.delete:
                    self.change(statement, {"row": row})

    @abstractmethod
    def compact(self) -> None: ...

    def close(self) -> None:
        self.raw.close()

    def _listed(self, name: str, values: Sequence[object]) -> Iterator[tuple[Statement, dict[str, Any]]]:
        for start in range(0, len(values), _MAX_LIST):
            some = values[start : start + _MAX_LIST]
            # Padded to a power of two, so that few variants are compiled and prepared.
            count = 1 << (len(some) - 1).bit_length()
            yield self.sql.listed(name, count), {f"v{i}": some[i % len(some)] for i in range(count)}


def step_params(commit: Commit) -> dict[str, Any]:
    lease, batch = commit.lease, commit.batch
    return {
        "row": lease.row_id,
        "holder": lease.token,
        "seen": lease.revision,
        "new_stamp": commit.stamp,
        "new_count": lease.event_count + len(batch.events),
        "new_head": batch.head,
        "new_holder": "" if batch.release else lease.token,
        "span": None if batch.release else microseconds(lease.seconds),
        "new_status": batch.status,
        "new_waiting": int(batch.waiting),
    }


def _key(key: SessionKey, **more: object) -> dict[str, Any]:
    return {"app": key.app_name, "user": key.user_id, "sid": key.session_id, **more}


def _split_parts(row: int, column: str, values: Iterable[tuple[object, bytes]]) -> Iterator[dict[str, Any]]:
    return (
        {"session": row, column: label, "part": part, "data": data[start : start + _PART_BYTES]}
        for label, data in values
        for part, start in enumerate(range(0, len(data) or 1, _PART_BYTES))
    )


def _join_parts(rows: Iterable[Any]) -> Iterator[tuple[Any, bytes]]:
    for label, parts in groupby(rows, itemgetter(0)):
        yield label, b"".join([data for _, data in parts])
