"""What learning reads from a store and writes to it."""

from collections.abc import Callable
from functools import cache
from typing import NotRequired, TypedDict

from plait.memory import checks, edits
from plait.memory.backends.base import Connection
from plait.memory.engine import Engine
from plait.memory.results import Origin, timestamp
from plait.memory.scope import Caller, View
from plait.memory.tables import activity, entries
from plait.memory.tables.entries import Record, Vector

MAX_NOTES = 5
# A longer entry is no single fact, and one sentence must not replace it.
MAX_NOTE = 1000
_SEARCHED = 50

# Gives the same value for two texts that say the same.
Gist = Callable[[str], object]


class Note(TypedDict):
    """`is_newer` tells that someone else wrote it after the message was sent, as while a turn was paused."""

    id: str
    text: str
    is_newer: NotRequired[bool]


class Fact(TypedDict):
    """A fact that passed the checks. `note` is what it replaces or, if their texts are the same, repeats."""

    text: str
    quote: str
    note: Note | None


def similar_notes(engine: Engine, caller: Caller, namespace: str, message: str, sent_at: float) -> list[Note]:
    """The notes that a fact from this message may replace: the user's own, in exactly this namespace."""
    sent, turn = timestamp(sent_at), _turn(caller.origin)
    return [
        Note(id=old.id, text=old.content, is_newer=old.updated_at > sent and _turn(old.origin) != turn)
        for old in _similar(engine, caller, namespace, message)
    ]


def _similar(engine: Engine, caller: Caller, namespace: str, text: str) -> list[Record]:
    found = engine.searcher.search(View(caller.user, (namespace,), exact=True), text, _SEARCHED, [])
    return [record for record, _ in found if _is_note(record)][:MAX_NOTES]


def _turn(origin: Origin | None) -> tuple[str, ...] | None:
    return (origin["app_name"], origin["session_id"], origin["invocation_id"]) if origin else None


def store_facts(
    engine: Engine, caller: Caller, namespace: str, facts: list[Fact], gist: Gist, receipt_key: str | None
) -> list[str]:
    """Write all the facts in one transaction, and return the id of each one's entry."""
    records = [
        Record(
            user_id=caller.user,
            namespace=namespace,
            content=fact["text"],
            author=caller.agent,
            origin=caller.origin and {**caller.origin, "quote": fact["quote"]},
        )
        for fact in facts
    ]
    vectors = engine.embed([record.text for record in records])
    # The model was shown only a few notes, and a fact may repeat another.
    alike = [old.id for fact in facts for old in _similar(engine, caller, namespace, fact["text"])]
    alike += (fact["note"]["id"] for fact in facts if fact["note"])
    gist = cache(gist)

    def store_all(db: Connection) -> list[str]:
        ids = []
        for fact, record, vector in zip(facts, records, vectors, strict=True):
            twin = _twin(db, record, alike, gist)
            ids.append(
                edits.repeat(db, twin, record.origin).id if twin else _store(db, caller, fact, record, vector)
            )
        return ids

    with engine.write_transaction(caller.user) as db:
        return activity.once(db, caller, receipt_key, lambda: store_all(db))


def _is_note(record: Record) -> bool:
    return bool(record.digest) and len(record.content) <= MAX_NOTE


def _twin(db: Connection, record: Record, alike: list[str], gist: Gist) -> Record | None:
    """A note that says what `record` does: one of `alike`, or one that another branch has just written."""
    view, said = View(record.user_id, (record.namespace,), exact=True), gist(record.content)
    known = entries.select(db, view, "e.id = ANY(?) ORDER BY e.seq", alike) if alike else []
    known += entries.latest(db, view, [], checks.position(None), _SEARCHED)
    return next((old for old in known if _is_note(old) and gist(old.content) == said), None)


def _store(db: Connection, caller: Caller, fact: Fact, record: Record, vector: Vector | None) -> str:
    note = fact["note"]
    old = entries.beside(db, record, "e.id = ?", note["id"]) if note else None
    # A note that has changed since the model saw it is left as it is.
    if not (note and old and old.digest and old.content == note["text"]):
        return edits.put(db, caller, record, vector)["id"]
    # With a title the vector would be another, which the next search makes.
    kept = None if old.title else vector
    changes = {"content": record.content, "author": record.author}
    return edits.replace_text(db, caller, old, kept, record.origin, **changes).id
