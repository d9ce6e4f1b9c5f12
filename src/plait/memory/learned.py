"""What learning reads from a store and writes to it."""

from typing import TypedDict

from plait.memory import edits
from plait.memory.backends.base import Connection
from plait.memory.engine import Engine
from plait.memory.scope import Caller, View
from plait.memory.tables import activity, entries
from plait.memory.tables.entries import Record, Vector

MAX_NOTES = 5
# A longer entry is no single fact, and one sentence must not replace it.
MAX_NOTE = 1000
_SEARCHED = 50


class Note(TypedDict):
    id: str
    text: str


class Fact(TypedDict):
    """A fact that passed the checks. `note` is what it replaces or, if their texts are the same, repeats."""

    text: str
    quote: str
    note: Note | None


def similar_notes(engine: Engine, caller: Caller, namespace: str, message: str) -> list[Note]:
    """The notes that a fact from this message may replace: the user's own, in exactly this namespace."""
    found = engine.searcher.search(View(caller.user, (namespace,), exact=True), message, _SEARCHED, [])
    notes = (record for record, _ in found if record.digest and len(record.content) <= MAX_NOTE)
    return [Note(id=record.id, text=record.content) for record in notes][:MAX_NOTES]


def store_facts(
    engine: Engine, caller: Caller, namespace: str, facts: list[Fact], receipt_key: str | None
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
    rows = list(zip(facts, records, engine.embed([record.text for record in records]), strict=True))
    with engine.write_transaction(caller.user) as db:
        return activity.once(db, caller, receipt_key, lambda: [_store(db, caller, *row) for row in rows])


def _store(db: Connection, caller: Caller, fact: Fact, record: Record, vector: Vector | None) -> str:
    note = fact["note"]
    old = entries.beside(db, record, "e.id = ?", note["id"]) if note else None
    # A note that has changed since the model saw it is left as it is.
    if not (note and old and old.digest and old.content == note["text"]):
        return edits.put(db, caller, record, vector)["id"]
    if old.content == record.content:
        return edits.repeat(db, old, record.origin).id
    # With a title the vector would be another, which the next search makes.
    kept = None if old.title else vector
    return edits.replace_text(db, caller, old, kept, record.origin, content=record.content).id
