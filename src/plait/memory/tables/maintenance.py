"""Operations on the whole store: listing owners, erasing a user, and compacting."""

import json
import time

from plait.memory import checks
from plait.memory.backends.base import Backend, Connection
from plait.memory.results import Owner, Page
from plait.memory.scope import agent_of
from plait.memory.tables import activity, entries


def owners(db: Connection, user: str | None, part: str | None, cursor: str | None, limit: int) -> Page[Owner]:
    only, values = ("", []) if user is None else ("AND user_id = ?", [user])
    if part is not None:
        # Both databases have `replace`, and it has no wildcards to escape. `lower` may know only ASCII.
        only += (
            " AND (replace(user_id, ?, '') <> user_id OR replace(lower(user_id), ?, '') <> lower(user_id))"
        )
        values += [part, part.lower()]
    sql = f"""SELECT user_id, namespace, size FROM memory_buckets
        WHERE (user_id, namespace) > (?, ?) {only} ORDER BY user_id, namespace LIMIT ?"""
    rows = list(db.run(sql, *_after(cursor), *values, limit + 1))
    return {
        "items": [
            Owner(user_id=user_id or None, agent_id=agent_of(namespace), namespace=namespace, entries=size)
            for user_id, namespace, size in rows[:limit]
        ],
        "next_cursor": json.dumps(rows[limit - 1][:2]).encode().hex() if len(rows) > limit else None,
    }


def _after(cursor: str | None) -> tuple[str, str]:
    if cursor is None:
        return "", ""
    try:
        user, namespace = json.loads(bytes.fromhex(cursor))
        return "" if user == "" else checks.user_id(user), checks.text(namespace, "The namespace")
    except (TypeError, ValueError, RecursionError):
        raise checks.bad_cursor(cursor) from None


def erase_user(db: Connection, user: str) -> int:
    with db.without_timeout():
        for table in activity.TABLES:
            db.run(f"DELETE FROM {table} WHERE user_id = ?", user)
        sizes = db.run("DELETE FROM memory_buckets WHERE user_id = ? RETURNING size", user)
        erased: int = sum(size for (size,) in sizes)
    # Last, because erasures of other users wait for this row until the commit.
    db.run("UPDATE memory_erasures SET total = total + 1")
    return erased


def erasures(db: Connection) -> int:
    """How many times a user has been erased from this store."""
    return int(db.value("SELECT total FROM memory_erasures"))


def compact(backend: Backend) -> None:
    with backend.write(None) as db, db.without_timeout():
        db.run("DELETE FROM memory_scratch WHERE expires_at <= ?", time.time())
        entries.delete_expired(db, "TRUE")
    backend.compact()
