"""Memory sessions, their events, scratch values and receipts. Each is seen only by its own user and agent."""

import json
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from plait.memory.backends.base import Connection, Row
from plait.memory.results import LoggedEvent, Page, Scratch, SessionRecord, timestamp
from plait.memory.scope import Caller
from plait.memory.tables.entries import new_id

T = TypeVar("T")

TABLES = ("memory_sessions", "memory_events", "memory_scratch", "memory_receipts")
_OWN = "user_id = ? AND owner = ?"


def caller_rows(
    db: Connection, caller: Caller, table: str, columns: str, rest: str, *values: object
) -> list[Row]:
    return list(
        db.run(f"SELECT {columns} FROM {table} WHERE {_OWN} {rest}", caller.user, caller.agent, *values)
    )


def _insert(db: Connection, caller: Caller, table: str, suffix: str = "", **row: object) -> None:
    db.insert(table, {"user_id": caller.user, "owner": caller.agent, **row}, suffix)


def page(numbered: Sequence[tuple[int, T]], limit: int) -> Page[T]:
    """A page from up to `limit + 1` items, each with its position."""
    cursor = str(numbered[limit - 1][0]) if len(numbered) > limit else None
    return {"items": [item for _, item in numbered[:limit]], "next_cursor": cursor}


def open_session(db: Connection, caller: Caller, agent_id: str, namespace: str) -> None:
    labels = {"agent_id": agent_id, "namespace": namespace}
    _insert(db, caller, "memory_sessions", "", id=caller.session, started_at=timestamp(), **labels)


def close_session(db: Connection, caller: Caller, summary: str | None) -> SessionRecord | None:
    db.run(
        "UPDATE memory_sessions SET ended_at = coalesce(ended_at, ?), summary = coalesce(?, summary) "
        "WHERE id = ?",
        timestamp(),
        summary,
        caller.session,
    )
    return next((record for _, record in sessions(db, caller, "AND id = ?", caller.session)), None)


def sessions(db: Connection, caller: Caller, rest: str, *values: object) -> list[tuple[int, SessionRecord]]:
    columns = "seq, id, agent_id, namespace, summary, started_at, ended_at"
    found = []
    for seq, id, agent, namespace, summary, started, ended in caller_rows(
        db, caller, "memory_sessions", columns, rest, *values
    ):
        counts = caller_rows(
            db, caller, "memory_events", "event_type, count(*)", "AND session_id = ? GROUP BY event_type", id
        )
        record = SessionRecord(
            session_id=id,
            agent_id=agent,
            namespace=namespace,
            summary=summary,
            started_at=started,
            ended_at=ended,
            event_counts=dict(counts),
        )
        found.append((seq, record))
    return found


def log_event(db: Connection, caller: Caller, event_type: str, content: str) -> str:
    id = new_id()
    event = {"session_id": caller.session, "event_type": event_type, "content": content}
    _insert(db, caller, "memory_events", "", id=id, created_at=timestamp(), **event)
    return id


def events(
    db: Connection, caller: Caller, session_id: str | None, before: int, limit: int
) -> Page[LoggedEvent]:
    columns = "seq, id, session_id, event_type, content, created_at"
    only, values = ("", ()) if session_id is None else ("AND session_id = ?", (session_id,))
    rest = f"{only} AND seq < ? ORDER BY seq DESC LIMIT ?"
    rows = caller_rows(db, caller, "memory_events", columns, rest, *values, before, limit + 1)
    return page(
        [
            (seq, LoggedEvent(id=id, session_id=session, event_type=kind, content=content, created_at=at))
            for seq, id, session, kind, content, at in rows
        ],
        limit,
    )


def set_scratch(db: Connection, caller: Caller, key: str, value: str, seconds: float | None) -> None:
    now = time.time()
    db.run("DELETE FROM memory_scratch WHERE user_id = ? AND expires_at <= ?", caller.user, now)
    replace = """ON CONFLICT (user_id, owner, key)
        DO UPDATE SET value = excluded.value, expires_at = excluded.expires_at"""
    expiry = None if seconds is None else now + seconds
    _insert(db, caller, "memory_scratch", replace, key=key, value=value, expires_at=expiry)


def scratch(db: Connection, caller: Caller, key: str | None = None) -> list[Scratch]:
    only, values = ("", ()) if key is None else ("AND key = ?", (key,))
    rest = f"{only} AND (expires_at IS NULL OR expires_at > ?) ORDER BY key"
    rows = caller_rows(db, caller, "memory_scratch", "key, value, expires_at", rest, *values, time.time())
    return [
        Scratch(key=name, value=json.loads(value), expires_at=expiry and timestamp(expiry))
        for name, value, expiry in rows
    ]


def delete_scratch(db: Connection, caller: Caller, key: str) -> bool:
    existed = bool(scratch(db, caller, key))
    db.run(f"DELETE FROM memory_scratch WHERE {_OWN} AND key = ?", caller.user, caller.agent, key)
    return existed


def once(db: Connection, caller: Caller, key: str | None, write: Callable[[], T]) -> T:
    """Return the result that is stored under `key`. If there is none, call `write` and store its result."""
    if key is None:
        return write()
    if kept := caller_rows(db, caller, "memory_receipts", "result", "AND key = ?", key):
        return cast(T, json.loads(kept[0][0]))
    result: Any = write()
    _insert(db, caller, "memory_receipts", key=key, result=json.dumps(result))
    return cast(T, result)
