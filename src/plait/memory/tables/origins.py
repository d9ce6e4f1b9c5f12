"""Who has said each text of an entry, so that one conversation can be taken back.

A text has a row for each conversation that said it. A text with no rows was written outside any run.
"""

import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from plait.memory.backends.base import Connection
from plait.memory.results import Origin

# The `version` of the rows of an entry's present text. Other rows have the `seq` of a version.
CURRENT = 0
# An expression that gives the origin of the entry `e` as JSON: the first conversation to say its text.
FIRST = f"""(SELECT o.origin FROM memory_origins o
    WHERE o.entry = e.seq AND o.version = {CURRENT} ORDER BY o.seq LIMIT 1)"""


class Statement(NamedTuple):
    """A conversation's saying of a text, and when it last did. With no `origin`, it was said outside a run."""

    origin: Origin | None
    said_at: str


def add(db: Connection, entry: int, statements: Iterable[Statement], version: int = CURRENT) -> None:
    """Record who said a text. A conversation that says it again keeps its first origin, with the new date."""
    again = "ON CONFLICT (entry, version, app_name, session_id) DO UPDATE SET said_at = excluded.said_at"
    for origin, said_at in statements:
        row = {
            "entry": entry,
            "version": version,
            "app_name": origin["app_name"] if origin else "",
            "session_id": origin["session_id"] if origin else "",
            "said_at": said_at,
            "origin": origin and json.dumps(origin, ensure_ascii=False),
        }
        db.insert("memory_origins", row, again)


def has_any(db: Connection, entry: int) -> bool:
    sql = "SELECT 1 FROM memory_origins WHERE entry = ? AND version = ? LIMIT 1"
    return db.one(sql, entry, CURRENT) is not None


def clear(db: Connection, entry: int, version: int = CURRENT) -> None:
    db.run("DELETE FROM memory_origins WHERE entry = ? AND version = ?", entry, version)


def move(db: Connection, entry: int, source: int, target: int) -> None:
    db.run("UPDATE memory_origins SET version = ? WHERE entry = ? AND version = ?", target, entry, source)


def statements(db: Connection, entries: Sequence[int]) -> dict[tuple[int, int], list[Statement]]:
    """The statements of these entries, oldest first, by entry and version."""
    found: dict[tuple[int, int], list[Statement]] = {}
    sql = "SELECT entry, version, origin, said_at FROM memory_origins WHERE entry = ANY(?) ORDER BY seq"
    for entry, version, origin, said_at in db.run(sql, list(entries)):
        found.setdefault((entry, version), []).append(Statement(origin and json.loads(origin), said_at))
    return found


def withdraw(db: Connection, user: str, app_name: str, session_id: str) -> dict[tuple[int, str], set[int]]:
    """Delete a conversation's rows. Gives the versions that it had said, by their entry and its namespace."""
    sql = """SELECT o.seq, o.entry, b.namespace, o.version FROM memory_origins o
        JOIN memory_entries e ON e.seq = o.entry JOIN memory_buckets b ON b.seq = e.bucket
        WHERE o.app_name = ? AND o.session_id = ? AND b.user_id = ?"""
    rows = list(db.run(sql, app_name, session_id, user))
    found: dict[tuple[int, str], set[int]] = {}
    for seq, entry, namespace, version in rows:
        db.run("DELETE FROM memory_origins WHERE seq = ?", seq)
        found.setdefault((entry, namespace), set()).add(version)
    return found
