"""Reads and writes entries inside a transaction, keeping their terms, tags and vectors in step."""

import hashlib
import json
import time
import unicodedata
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from plait.memory.backends.base import Connection, Floats
from plait.memory.results import Entry, Origin, timestamp
from plait.memory.scope import View
from plait.memory.tables import origins
from plait.memory.tables.terms import document_terms


def new_id() -> str:
    return uuid.uuid4().hex


class Bucket(NamedTuple):
    seq: int
    user_id: str
    namespace: str
    revision: int
    size: int
    stale_terms: int


class WordVectors(NamedTuple):
    """The first term of a text, and the signs of its words' vectors as bits."""

    opening: str
    signs: bytes


class Vector(NamedTuple):
    embedder: int
    values: Floats
    words: WordVectors | None = None


class EarlierText(NamedTuple):
    """A version of an entry. `fields` has the title, tags, author and date that went with it, if known."""

    content: str
    replaced_at: str
    replaced_by: str | None
    fields: dict[str, Any] | None
    seq: int = 0


@dataclass(slots=True, kw_only=True)
class Record:
    """An entry as it is stored. `key` names it in a LangGraph store, and is its id unless put there.

    `note_key` is the key that `add` takes. `origin` is read from the table of origins, and not written with the row.
    """

    seq: int = 0
    bucket: int = 0
    user_id: str
    namespace: str
    id: str = field(default_factory=new_id)
    key: str | None = None
    note_key: str | None = None
    origin: Origin | None = None
    content: str
    title: str | None = None
    tags: list[str] = field(default_factory=list)
    author: str | None = None
    session_id: str | None = None
    source: str | None = None
    line: int | None = None
    value: str | None = None
    ttl: float | None = None
    expires_at: float | None = None
    created_at: str = field(default_factory=timestamp)
    updated_at: str = ""

    def __post_init__(self) -> None:
        self.key = self.id if self.key is None else self.key
        self.updated_at = self.updated_at or self.created_at

    @property
    def text(self) -> str:
        """The text to embed and index. It is empty for a LangGraph item that is not searchable."""
        return f"{self.title}\n{self.content}" if self.title else self.content

    @property
    def digest(self) -> str | None:
        """A hash of the title and text, for finding duplicates. Chunks and LangGraph items have none.

        It is stored, so a change needs a migration.
        """
        if self.source is not None or self.value is not None:
            return None
        said = unicodedata.normalize("NFC", f"{self.title or ''}\0{self.content.strip()}")
        return hashlib.sha256(said.encode()).hexdigest()[:32]

    def entry(self) -> Entry:
        return Entry(
            id=self.id,
            content=self.content,
            title=self.title,
            tags=self.tags,
            namespace=self.namespace,
            user_id=self.user_id or None,
            author=self.author,
            session_id=self.session_id,
            source=self.source,
            line=self.line,
            value=None if self.value is None else json.loads(self.value),
            key=self.note_key,
            origin=self.origin,
            created_at=self.created_at,
            updated_at=self.updated_at,
        )


_FIELDS = [f.name for f in fields(Record)]
_OF_OTHER_TABLES = {"user_id": "b.user_id", "namespace": "b.namespace", "origin": origins.FIRST}
_COLUMNS = ", ".join(_OF_OTHER_TABLES.get(name, f"e.{name}") for name in _FIELDS)
_JOIN = "memory_entries e JOIN memory_buckets b ON b.seq = e.bucket"
_LIVE = "(e.expires_at IS NULL OR e.expires_at > ?)"


def buckets(db: Connection, view: View) -> list[Bucket]:
    visible, parameters = view.condition()
    sql = f"SELECT {', '.join(Bucket._fields)} FROM memory_buckets b WHERE {visible} ORDER BY seq"
    return [Bucket(*row) for row in db.run(sql, *parameters)]


def select(db: Connection, view: View, where: str, *parameters: object) -> list[Record]:
    """The visible entries `e`, in buckets `b`, that meet a condition. It may end in ORDER BY and LIMIT."""
    visible, values = view.condition()
    sql = f"SELECT {_COLUMNS} FROM {_JOIN} WHERE {visible} AND {_LIVE} AND {where}"
    records = [
        Record(**dict(zip(_FIELDS, row, strict=True)))
        for row in db.run(sql, *values, time.time(), *parameters)
    ]
    for record in records:
        record.tags = json.loads(str(record.tags))
        record.origin = record.origin and json.loads(str(record.origin))
    return records


def in_bucket(db: Connection, user: str, namespace: str, where: str, *parameters: object) -> list[Record]:
    """Like `select`, in exactly one bucket. The calling code must have checked access to it."""
    return select(db, View(user, (namespace,), exact=True), where, *parameters)


def beside(db: Connection, record: Record, where: str, value: object) -> Record | None:
    """An entry that meets a condition, in the bucket that `record` is for."""
    return next(iter(in_bucket(db, record.user_id, record.namespace, where, value)), None)


def namespaces(db: Connection, view: View) -> list[str]:
    visible, parameters = view.condition()
    sql = f"""SELECT DISTINCT namespace FROM memory_buckets b
        WHERE {visible} AND EXISTS (SELECT 1 FROM memory_entries e WHERE e.bucket = b.seq AND {_LIVE})"""
    return [name for (name,) in db.run(sql, *parameters, time.time())]


def sources(db: Connection, user: str, namespace: str) -> list[str]:
    """The files that are indexed in exactly one bucket."""
    sql = f"SELECT DISTINCT source FROM {_JOIN} WHERE user_id = ? AND namespace = ? AND source IS NOT NULL"
    return [source for (source,) in db.run(sql, user, namespace)]


def latest(db: Connection, view: View, tags: list[str], before: int, limit: int) -> list[Record]:
    """The newest entries. If `tags` is not empty, only those with any of them."""
    tagged = "AND e.seq IN (SELECT entry FROM memory_tags WHERE bucket = ? AND tag = ANY(?))" if tags else ""
    sql = f"SELECT seq FROM memory_entries e WHERE bucket = ? AND seq < ? AND {_LIVE} {tagged}"
    sql += " ORDER BY seq DESC LIMIT ?"
    found: list[int] = []
    # A query for each bucket reads one page of its index. One for all would sort every entry.
    for bucket in buckets(db, view):
        filters = (bucket.seq, tags) if tags else ()
        found += (seq for (seq,) in db.run(sql, bucket.seq, before, time.time(), *filters, limit))
    return by_seq(db, view, sorted(found, reverse=True)[:limit])


def by_seq(db: Connection, view: View, seqs: list[int]) -> list[Record]:
    """The visible entries with these sequence numbers, in the order given."""
    found = {record.seq: record for record in select(db, view, "e.seq = ANY(?)", seqs)}
    return [found[seq] for seq in seqs if seq in found]


def insert(db: Connection, record: Record, vector: Vector | None = None) -> None:
    record.bucket, revision = _bump_revision(db, record.user_id, record.namespace, 1)
    tokens = _tokens(record)
    record.seq = db.insert("memory_entries", _row(record, revision, tokens), "RETURNING seq")
    _index(db, record, tokens, vector)


def rewrite(db: Connection, old: Record, vector: Vector | None = None, **changes: Any) -> Record:
    """Change an entry. Its vectors are kept only if its text stays the same."""
    record = replace(old, **{"updated_at": timestamp(), **changes})
    tokens = _tokens(record)
    row = _row(record, _bump_revision(db, record.user_id, record.namespace, 0)[1], tokens)
    db.run(f"UPDATE memory_entries SET {' = ?, '.join(row)} = ? WHERE seq = ?", *row.values(), record.seq)
    db.drop_terms(record.seq)
    db.run("DELETE FROM memory_tags WHERE entry = ?", record.seq)
    if record.text != old.text:
        db.run("DELETE FROM memory_vectors WHERE entry = ?", record.seq)
    _index(db, record, tokens, vector)
    return record


def remove(db: Connection, bucket: int, where: str, *parameters: object) -> int:
    """Delete entries of one bucket with their dependent rows, and the bucket too if that empties it."""
    sql = f"DELETE FROM memory_entries WHERE bucket = ? AND {where} RETURNING seq"
    if count := len(list(db.run(sql, bucket, *parameters))):
        db.run(
            "UPDATE memory_buckets SET revision = revision + 1, size = size - ? WHERE seq = ?", count, bucket
        )
        db.run("DELETE FROM memory_buckets WHERE seq = ? AND size = 0", bucket)
    return count


def delete_expired(db: Connection, where: str, *parameters: object) -> None:
    """Delete what has expired, in the buckets `b` that meet a condition."""
    now = time.time()
    sql = f"SELECT DISTINCT e.bucket FROM {_JOIN} WHERE e.expires_at <= ? AND {where}"
    for (bucket,) in list(db.run(sql, now, *parameters)):
        remove(db, bucket, "expires_at <= ?", now)


def put_vector(db: Connection, seq: int, vector: Vector) -> None:
    row = {"entry": seq, "embedder": vector.embedder, "vector": db.encode(vector.values)}
    db.insert("memory_vectors", row, "ON CONFLICT DO NOTHING")
    if vector.words:
        row = {"entry": seq, "embedder": vector.embedder, **vector.words._asdict()}
        db.insert("memory_word_vectors", row, "ON CONFLICT DO NOTHING")


def word_vectors(db: Connection, embedder: int, seqs: list[int]) -> dict[int, WordVectors]:
    sql = "SELECT entry, opening, signs FROM memory_word_vectors WHERE embedder = ? AND entry = ANY(?)"
    return {seq: WordVectors(opening, signs) for seq, opening, signs in db.run(sql, embedder, seqs)}


def reindex_terms(db: Connection, record: Record) -> None:
    """Replace an entry's terms by those that its text gives now. Nothing that a caller sees changes."""
    tokens = _tokens(record)
    row = _row(record, _bump_revision(db, record.user_id, record.namespace, 0)[1], tokens)
    sql = "UPDATE memory_entries SET revision = ?, length = ? WHERE seq = ?"
    db.run(sql, row["revision"], row["length"], record.seq)
    db.drop_terms(record.seq)
    db.put_terms(record.seq, tokens)


def keep_version(db: Connection, record: Record, text: EarlierText) -> int:
    """Add a text to an entry's history, and return the `seq` of that version."""
    row = text._asdict() | {"entry": record.seq, "fields": text.fields and json.dumps(text.fields)}
    del row["seq"]
    return int(db.insert("memory_versions", row, "RETURNING seq"))


def drop_version(db: Connection, seq: int) -> None:
    db.run("DELETE FROM memory_versions WHERE seq = ?", seq)


def earlier_texts(db: Connection, records: Sequence[Record]) -> dict[int, list[EarlierText]]:
    """The history of each entry, oldest first, by its `seq`."""
    found: dict[int, list[EarlierText]] = {record.seq: [] for record in records}
    sql = f"SELECT entry, {', '.join(EarlierText._fields)} FROM memory_versions WHERE entry = ANY(?) ORDER BY seq"
    for entry, content, at, by, kept, seq in db.run(sql, list(found)):
        found[entry].append(EarlierText(content, at, by, kept and json.loads(kept), seq))
    return found


def token(bucket: int, term: str) -> str:
    """A term as it is indexed. With the bucket in it, a search never walks through another's entries."""
    return f"{bucket}_{term}"


def _bump_revision(db: Connection, user: str, namespace: str, growth: int) -> tuple[int, int]:
    row = db.one(
        "UPDATE memory_buckets SET revision = revision + 1, size = size + ? "
        "WHERE user_id = ? AND namespace = ? RETURNING seq, revision",
        growth,
        user,
        namespace,
    )
    if row:
        return row[0], row[1]
    bucket = {"user_id": user, "namespace": namespace, "revision": 1, "size": 1}
    return db.insert("memory_buckets", bucket, "RETURNING seq"), 1


def _tokens(record: Record) -> list[str]:
    return [token(record.bucket, term) for term in document_terms(" ".join([record.text, *record.tags]))]


def _row(record: Record, revision: int, tokens: list[str]) -> dict[str, object]:
    return {name: getattr(record, name) for name in _FIELDS if name not in ("seq", *_OF_OTHER_TABLES)} | {
        "tags": json.dumps(record.tags, ensure_ascii=False),
        "digest": record.digest,
        "revision": revision,
        # A length of 0 keeps an entry out of searches.
        "length": max(len(tokens), 1) if record.text else 0,
    }


def _index(db: Connection, record: Record, tokens: list[str], vector: Vector | None) -> None:
    db.put_terms(record.seq, tokens)
    for tag in record.tags:
        db.insert("memory_tags", {"entry": record.seq, "bucket": record.bucket, "tag": tag})
    if vector:
        put_vector(db, record.seq, vector)
