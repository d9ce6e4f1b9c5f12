"""Adds, updates and deletes single entries on behalf of a caller."""

from plait.errors import InvalidArgument
from plait.memory import checks
from plait.memory.backends.base import Connection
from plait.memory.engine import Engine
from plait.memory.results import Added, Version, timestamp
from plait.memory.scope import Caller
from plait.memory.tables import activity, entries
from plait.memory.tables.entries import Record, Vector


def get(db: Connection, caller: Caller, id: str) -> Record | None:
    return next(iter(entries.select(db, caller.view(), "e.id = ?", id)), None)


def add(engine: Engine, caller: Caller, record: Record, key: str | None) -> Added:
    (vector,) = engine.embed([record.text])
    with engine.write_transaction(caller.user) as db:
        return activity.once(db, caller, key, lambda: _add(db, caller, record, vector))


def _add(db: Connection, caller: Caller, record: Record, vector: Vector | None) -> Added:
    # The result is the same for a new entry and a known one: the writer may have no right to read here.
    duplicate = next(
        iter(entries.in_bucket(db, caller.user, record.namespace, "e.digest = ?", record.digest)), None
    )
    if duplicate is None:
        entries.insert(db, record, vector)
    elif caller.view_of(record.namespace) and not set(record.tags) <= set(duplicate.tags):
        entries.rewrite(db, duplicate, tags=checks.tags([*duplicate.tags, *record.tags]))
    return Added(id=(duplicate or record).id, namespace=record.namespace)


def update(engine: Engine, caller: Caller, id: str, content: str) -> Record:
    with engine.backend.read() as db:
        draft = _editable(db, caller, id)
    draft.content = content
    (vector,) = engine.embed([draft.text])
    with engine.write_transaction(caller.user) as db:
        record = _editable(db, caller, id)
        if record.content == content:
            return record
        keep_version(db, caller, record)
        return entries.rewrite(db, record, vector, content=content)


def keep_version(db: Connection, caller: Caller, record: Record) -> None:
    version = Version(content=record.content, replaced_at=timestamp(), replaced_by=caller.agent or None)
    entries.keep_version(db, record, version)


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
