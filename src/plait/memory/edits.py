"""Adds, updates and deletes single entries on behalf of a caller."""

from typing import Any

from plait.errors import InvalidArgument
from plait.memory import checks
from plait.memory.backends.base import Connection
from plait.memory.engine import Engine
from plait.memory.results import Added, Origin, timestamp
from plait.memory.scope import Caller
from plait.memory.tables import activity, entries, origins
from plait.memory.tables.entries import EarlierText, Record, Vector
from plait.memory.tables.origins import Statement


class EntryChanged(InvalidArgument):
    """An entry no longer has the text that an update expected. Nothing was changed."""


def get(db: Connection, caller: Caller, id: str) -> Record | None:
    return next(iter(entries.select(db, caller.view(), "e.id = ?", id)), None)


def add(engine: Engine, caller: Caller, record: Record, receipt_key: str | None) -> Added:
    (vector,) = engine.embed([record.text])
    with engine.write_transaction(caller.user) as db:
        return activity.once(db, caller, receipt_key, lambda: put(db, caller, record, vector))


def put(db: Connection, caller: Caller, record: Record, vector: Vector | None) -> Added:
    """Store a new entry, unless it repeats one or has the key of one."""
    known = record.note_key and entries.beside(db, record, "e.note_key = ?", record.note_key)
    # Two keys may have the same text, and must still change apart.
    unclaimed = " AND e.note_key IS NULL" if record.note_key else ""
    known = known or entries.beside(db, record, f"e.digest = ?{unclaimed}", record.digest)
    if not known:
        insert(db, record, vector)
    elif known.digest != record.digest:
        changes = {name: getattr(record, name) for name in ("content", "title", "tags", "author")}
        replace_text(db, caller, known, vector, record.origin, **changes)
    else:
        gained = record.tags if caller.view_of(record.namespace) else []
        tags = checks.tags([*known.tags, *gained])
        repeat(db, known, record.origin, tags=tags, note_key=known.note_key or record.note_key)
    # The result is the same for a new entry and a known one: the writer may have no right to read here.
    return Added(id=(known or record).id, namespace=record.namespace)


def insert(db: Connection, record: Record, vector: Vector | None) -> None:
    entries.insert(db, record, vector)
    _credit(db, record)


def repeat(db: Connection, record: Record, origin: Origin | None, **changes: Any) -> Record:
    """Note that an entry's text was said again, so that it outlasts the conversation that said it first.

    A conversation also renews the date: what a user says again is current again.
    """
    if not origins.has_any(db, record.seq):
        if origin is None:
            return _changed(db, record, changes)
        origins.add(db, record.seq, [Statement(None, record.updated_at)])
    record = entries.rewrite(db, record, **changes) if origin else _changed(db, record, changes)
    origins.add(db, record.seq, [Statement(origin, record.updated_at if origin else timestamp())])
    return record


def _changed(db: Connection, record: Record, changes: dict[str, Any]) -> Record:
    differs = any(getattr(record, name) != value for name, value in changes.items())
    return entries.rewrite(db, record, **changes) if differs else record


def replace_text(
    db: Connection, caller: Caller, old: Record, vector: Vector | None, origin: Origin | None, **changes: Any
) -> Record:
    """Change what an entry says. Its old text goes to its history, unless it is a LangGraph item's."""
    if old.value is None:
        fields = {name: getattr(old, name) for name in ("title", "tags", "author", "updated_at")}
        text = EarlierText(old.content, timestamp(), caller.agent or None, fields)
        origins.move(db, old.seq, origins.CURRENT, entries.keep_version(db, old, text))
    else:
        origins.clear(db, old.seq)
    record = entries.rewrite(db, old, vector, origin=origin, **changes)
    _credit(db, record)
    return record


def _credit(db: Connection, record: Record) -> None:
    if record.origin:
        origins.add(db, record.seq, [Statement(record.origin, record.updated_at)])


def update(engine: Engine, caller: Caller, id: str, content: str, expected: str | None) -> Record:
    with engine.backend.read() as db:
        draft = _editable(db, caller, id)
    draft.content = content
    (vector,) = engine.embed([draft.text])
    with engine.write_transaction(caller.user) as db:
        record = _editable(db, caller, id)
        if record.content == content:
            return repeat(db, record, caller.origin)
        if expected not in (None, record.content):
            raise EntryChanged(f"Entry {id!r} was changed meanwhile, so it was not updated. Read it again.")
        return replace_text(db, caller, record, vector, caller.origin, content=content)


def delete(db: Connection, caller: Caller, record: Record | None) -> bool:
    if record is None or record.user_id != caller.user:
        return False
    return bool(entries.remove(db, record.bucket, "seq = ?", record.seq))


def _editable(db: Connection, caller: Caller, id: str) -> Record:
    record = get(db, caller, id)
    if record is None:
        raise InvalidArgument(f"There is no entry {id!r} in this agent's and user's memory.")
    if record.user_id != caller.user:
        raise InvalidArgument(f"Entry {id!r} is common to all users, so one user can't change it.")
    if record.value is not None:
        raise InvalidArgument(f"Entry {id!r} is a LangGraph item. Change it with that store's put().")
    return record
