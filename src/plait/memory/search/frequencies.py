"""How often a term occurs in each entry.

Reading a common term from the index costs more than all the rest of a search, so its counts are kept in
the bucket's cache. They are indexed by revision, which identifies one text of one entry and can't go stale.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from plait.memory.backends.base import MAX_OCCURRENCES, Connection, Ints
from plait.memory.search.cache import BucketSnapshot
from plait.memory.tables.entries import Bucket, token

# A term is common if it occurs once in this many revisions, and more than a few times.
_COMMON = 64
_FEW = 8


def frequencies(
    db: Connection, buckets: list[Bucket], snapshots: list[BucketSnapshot], terms: list[str]
) -> Iterator[np.ndarray]:
    """For each term, its count in every entry of the snapshots, concatenated."""
    unknown = [token(s.bucket, term) for s in snapshots for term in terms if term not in s.common_terms]
    postings, asked = db.postings(unknown), set(unknown)
    for term in terms:
        parts = []
        for bucket, snapshot in zip(buckets, snapshots, strict=True):
            name = token(bucket.seq, term)
            if name in asked:
                counts = _count(snapshot, postings.get(name))
                keep = len(postings.get(name, ())) * _COMMON > max(snapshot.revision, _COMMON * _FEW)
            else:
                counts, keep = _cached_counts(db, snapshot, term)
            # Another thread may have brought the snapshot past what this transaction sees.
            if keep and bucket.revision == snapshot.revision:
                kept = np.zeros(snapshot.revision + 1, np.uint8)
                kept[snapshot.revisions] = counts
                snapshot.common_terms[term] = kept
            parts.append(counts)
        yield np.concatenate(parts)


def _count(snapshot: BucketSnapshot, seqs: Ints | None) -> np.ndarray:
    if seqs is None:
        return np.zeros(len(snapshot.rows), np.uint8)
    counts = np.bincount(snapshot.positions(seqs)[0], minlength=len(snapshot.rows))
    return np.minimum(counts, MAX_OCCURRENCES).astype(np.uint8)


def _cached_counts(db: Connection, snapshot: BucketSnapshot, term: str) -> tuple[np.ndarray, bool]:
    """A common term's counts, and whether any entry was written since they were kept."""
    kept, name = snapshot.common_terms[term], token(snapshot.bucket, term)
    counts = kept.take(snapshot.revisions, mode="clip")
    newer = np.flatnonzero(snapshot.revisions >= len(kept))
    if newer.size:
        among = snapshot.seqs[newer].tolist() if newer.size * _FEW < len(counts) else None
        counts[newer] = _count(snapshot, db.postings([name], among).get(name))[newer]
    return counts, bool(newer.size)
