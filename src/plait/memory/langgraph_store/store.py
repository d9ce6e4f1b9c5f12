"""LangGraph's `BaseStore`, over the same entries and within the same scope."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import datetime
from itertools import islice
from typing import Any

from langgraph.store.base import (
    BaseStore,
    GetOp,
    Item,
    ListNamespacesOp,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
    TTLConfig,
    get_text_at_path,
    validate_op_namespace,
)

from plait.errors import InvalidArgument
from plait.memory import checks, edits
from plait.memory.backends.base import Connection
from plait.memory.engine import Engine
from plait.memory.langgraph_store import filters
from plait.memory.scope import Caller, View
from plait.memory.tables import entries
from plait.memory.tables.entries import Record, Vector

_BATCH = 256
# A user's item hides one of the same name that is common to all users.
_NOT_HIDDEN = """(b.user_id = ? OR NOT EXISTS (
    SELECT 1 FROM memory_buckets ob JOIN memory_entries oe ON oe.bucket = ob.seq
    WHERE ob.user_id = ? AND ob.namespace = b.namespace AND oe.key = e.key
    AND (oe.expires_at IS NULL OR oe.expires_at > ?)))"""


class LangGraphStore(BaseStore):
    supports_ttl = True

    def __init__(
        self,
        engine: Callable[[], Engine],
        caller: Callable[[], Caller],
        ttl: TTLConfig | None,
        force_unsafe: bool,
    ) -> None:
        self._get_engine = engine
        self._caller = caller
        self._force_unsafe = force_unsafe
        self.ttl_config = ttl

    @property
    def _engine(self) -> Engine:
        # Looked up each time, since a handle changes its engine when it is guarded against erasure.
        return self._get_engine()

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        return self._batch(self._caller(), list(ops))

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        caller, listed = self._caller(), list(ops)
        return await self._engine.call(lambda: self._batch(caller, listed))

    def _batch(self, caller: Caller, ops: list[Op]) -> list[Result]:
        """As in LangGraph's own stores, the reads of a batch come before its writes."""
        for op in ops:
            validate_op_namespace(op)
        puts = [(op, self._record_for(caller, op)) for op in ops if isinstance(op, PutOp)]
        results = [self._read(caller, op) for op in ops]
        if puts:
            vectors = self._engine.embed([draft.text for _, draft in puts])
            with self._engine.write_transaction(caller.user) as db:
                for (op, draft), vector in zip(puts, vectors, strict=True):
                    _put(db, caller, draft, vector, delete=op.value is None)
        return results

    def _record_for(self, caller: Caller, op: PutOp) -> Record:
        namespace = _name(op.namespace)
        if not caller.view_of(namespace):
            own = " or ".join(repr(_labels(root)) for root in caller.view().roots)
            raise InvalidArgument(f"Agent {caller.agent!r} can't change {op.namespace}. Start with {own}.")
        if not isinstance(op.value, Mapping | None):
            raise InvalidArgument(f"An item's value must be a dict, not {type(op.value).__name__}.")
        value = dict(op.value or {})
        encoded = checks.as_json(value, "The value", self._force_unsafe)
        if op.index is None:
            lines = list(_lines(value, ""))
        else:
            lines = [text for path in op.index or () for text in get_text_at_path(value, path)]
        seconds = None if op.ttl is None else checks.lifetime(op.ttl, "ttl, in minutes,", unit=60)
        return Record(
            user_id=caller.user,
            namespace=namespace,
            key=_key(op.key),
            value=encoded,
            content=checks.query("\n".join(lines)),
            author=caller.agent or None,
            session_id=caller.session,
            ttl=seconds,
            expires_at=None if seconds is None else time.time() + seconds,
        )

    def _read(self, caller: Caller, op: Op) -> Result:
        if isinstance(op, PutOp):
            return None
        if isinstance(op, GetOp):
            return self._get(caller, op)
        if min(op.limit, op.offset) < 0:
            raise InvalidArgument(f"limit and offset can't be negative, but are {op.limit} and {op.offset}.")
        return self._search(caller, op) if isinstance(op, SearchOp) else self._namespaces(caller, op)

    def _get(self, caller: Caller, op: GetOp) -> Item | None:
        if not op.namespace or not (view := _view(caller, op.namespace)):
            return None
        with self._engine.backend.read() as db:
            found = _select(db, view, "b.namespace = ? AND e.key = ?", _name(op.namespace), _key(op.key))
        self._refresh(caller, found if op.refresh_ttl else [])
        return Item(**_item(found[0])) if found else None

    def _search(self, caller: Caller, op: SearchOp) -> list[SearchItem]:
        if not op.limit or not (view := _view(caller, op.namespace_prefix)):
            return []
        end = op.offset + op.limit
        found: list[tuple[Record, float | None]] = []
        if query := checks.query(op.query or ""):
            among = None
            if op.filter or caller.user:
                with self._engine.backend.read() as db:
                    among = _candidates(db, view, op.filter)
            found += self._engine.searcher.search(view, query, end, [], among)
        # Items that the query doesn't reach come last, with no score.
        ranked = {record.seq for record, _ in found}
        with self._engine.backend.read() as db:
            rest = ((record, None) for record in _scan(db, view, op.filter) if record.seq not in ranked)
            found += islice(rest, end - len(found))
        found = found[op.offset :]
        self._refresh(caller, [record for record, _ in found if op.refresh_ttl])
        return [SearchItem(**_item(record), score=score) for record, score in found]

    def _namespaces(self, caller: Caller, op: ListNamespacesOp) -> list[tuple[str, ...]]:
        conditions = [(tuple(c.path), c.match_type == "suffix") for c in op.match_conditions or ()]
        root = next((path[:1] for path, at_end in conditions if not at_end and path[:1] != ("*",)), ())
        if not (view := _view(caller, root)):
            return []
        with self._engine.backend.read() as db:
            paths = map(_labels, entries.namespaces(db, view))
        found = {p[: op.max_depth] for p in paths if all(filters.has_path(p, *c) for c in conditions)}
        return sorted(found)[op.offset : op.offset + op.limit]

    def _refresh(self, caller: Caller, records: list[Record]) -> None:
        if seqs := [record.seq for record in records if record.ttl and record.user_id == caller.user]:
            with self._engine.write_transaction(caller.user) as db:
                db.run("UPDATE memory_entries SET expires_at = ? + ttl WHERE seq = ANY(?)", time.time(), seqs)


def _put(db: Connection, caller: Caller, draft: Record, vector: Vector | None, delete: bool) -> None:
    entries.delete_expired(db, "b.user_id = ? AND b.namespace = ?", caller.user, draft.namespace)
    old = next(iter(entries.in_bucket(db, caller.user, draft.namespace, "e.key = ?", draft.key)), None)
    if delete:
        edits.delete(db, caller, old)
    elif old is None:
        edits.insert(db, replace(draft, origin=caller.origin), vector)
    else:
        changes = {name: getattr(draft, name) for name in ("content", "value", "title", "ttl", "expires_at")}
        if old.value == draft.value:
            edits.repeat(db, entries.rewrite(db, old, vector, **changes), caller.origin)
        else:
            # Without its key, a note that has become an item is out of reach of `add`.
            edits.replace_text(db, caller, old, vector, caller.origin, note_key=None, **changes)


def _select(db: Connection, view: View, where: str, *parameters: object) -> list[Record]:
    return entries.select(
        db, view, f"{_NOT_HIDDEN} AND {where}", view.user, view.user, time.time(), *parameters
    )


def _scan(db: Connection, view: View, filter: dict[str, Any] | None) -> Iterator[Record]:
    for bucket in entries.buckets(db, view):
        after = 0
        where = "b.seq = ? AND e.seq > ? ORDER BY e.seq LIMIT ?"
        while records := _select(db, view, where, bucket.seq, after, _BATCH):
            yield from (r for r in records if not filter or filters.matches(_value(r), filter))
            after = records[-1].seq


def _candidates(db: Connection, view: View, filter: dict[str, Any] | None) -> list[int] | None:
    """The entries that a search may return, or `None` for all. Listing them reads every entry."""
    names = [bucket.namespace for bucket in entries.buckets(db, view)]
    if not filter and len(set(names)) == len(names):
        return None
    return [record.seq for record in _scan(db, view, filter)]


def _view(caller: Caller, labels: tuple[str, ...]) -> View | None:
    return caller.view_of(_name(labels)) if labels else caller.view()


# A label can't hold a dot, nor a part of a namespace a slash, so swapping the two maps them one to one.
def _name(labels: tuple[str, ...]) -> str:
    return checks.text("/".join(label.replace("/", ".") for label in labels), "The namespace")


def _labels(namespace: str) -> tuple[str, ...]:
    return tuple(part.replace(".", "/") for part in namespace.split("/"))


def _key(key: str) -> str:
    return key and checks.text(key, "The key", checks.MAX_KEY)


def _lines(value: object, name: str) -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _lines(inner, key)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _lines(inner, name)
    elif value is not None:
        yield str(value) if name in ("content", "text") else f"{name}: {value}"


def _value(record: Record) -> dict[str, Any]:
    if record.value is not None:
        return dict(json.loads(record.value))
    return {name: getattr(record, name) for name in ("content", "title", "tags", "author", "source", "line")}


def _item(record: Record) -> dict[str, Any]:
    return {
        "namespace": _labels(record.namespace),
        "key": record.key,
        "value": _value(record),
        "created_at": datetime.fromisoformat(record.created_at),
        "updated_at": datetime.fromisoformat(record.updated_at),
    }
