"""Gives stored entries what a search needs and they lack: vectors, word vectors, or current terms.

A search can answer without the last two, so it makes only some of those, and goes on if it can't store them.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate

from plait.errors import StorageError
from plait.memory.backends.base import Backend, Connection
from plait.memory.scope import View
from plait.memory.search.limits import BATCH
from plait.memory.search.vectors import Vectorizer
from plait.memory.tables import entries
from plait.memory.tables.entries import Bucket, Record
from plait.memory.tables.terms import has_changed_terms

# What one search spends on catching up: the text that it embeds, and the time in which it starts batches.
WORD_VECTOR_CHARACTERS = 4_000
REINDEX_SECONDS = 0.5
REINDEX_BATCH = 200

logger = logging.getLogger(__name__)


def add_vectors(backend: Backend, vectors: Vectorizer, view: View, seqs: list[int]) -> None:
    """Embed all these entries, which were written with another embedder, or with none."""
    for start in range(0, len(seqs), BATCH):
        with backend.read() as db:
            records = entries.by_seq(db, view, seqs[start : start + BATCH])
        _embed(backend, vectors, view, records)


def add_word_vectors(backend: Backend, vectors: Vectorizer, view: View, seqs: list[int]) -> None:
    """Embed the first of these entries again, as many as one search can afford."""
    with backend.read() as db:
        records = entries.by_seq(db, view, seqs)
    before = accumulate((len(record.text) for record in records), initial=0)
    affordable = [r for r, spent in zip(records, before, strict=False) if spent < WORD_VECTOR_CHARACTERS]
    with _optional():
        _embed(backend, vectors, view, affordable)


def reindex_terms(backend: Backend, buckets: list[Bucket]) -> None:
    """Bring the buckets' terms up to date, newest entries first, for as long as one search can afford."""
    stale, deadline = list(buckets), time.monotonic() + REINDEX_SECONDS
    with _optional():
        while stale:
            with backend.write(stale[-1].user_id) as db:
                if not _reindex_batch(db, stale[-1]):
                    stale.pop()
            if time.monotonic() >= deadline:
                break


def _reindex_batch(db: Connection, bucket: Bucket) -> bool:
    """Return true if the bucket has stale terms left."""
    # Read again under the lock, since another search may have done this batch.
    last = db.value("SELECT stale_terms FROM memory_buckets WHERE seq = ?", bucket.seq) or 0
    where = "e.bucket = ? AND e.seq <= ? ORDER BY e.seq DESC LIMIT ?"
    records = entries.in_bucket(db, bucket.user_id, bucket.namespace, where, bucket.seq, last, REINDEX_BATCH)
    for record in records:
        if has_changed_terms(" ".join([record.text, *record.tags])):
            entries.reindex_terms(db, record)
    last = records[-1].seq - 1 if len(records) == REINDEX_BATCH else 0
    db.run("UPDATE memory_buckets SET stale_terms = ? WHERE seq = ?", last, bucket.seq)
    return last > 0


def _embed(backend: Backend, vectors: Vectorizer, view: View, records: list[Record]) -> None:
    texts = [record.text for record in records if record.text]
    made = dict(zip(texts, vectors.documents(texts), strict=True))
    for user in {record.user_id for record in records}:
        # Read again under the lock, since an entry may have changed meanwhile.
        with backend.write(user) as db:
            for record in entries.by_seq(db, view, [r.seq for r in records if r.user_id == user]):
                if record.text in made:
                    entries.put_vector(db, record.seq, made[record.text])


@contextmanager
def _optional() -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        logger.warning("Memory's index could not be updated, and a later search will try again. %s", error)
