"""Caches each bucket's lengths, sessions and vectors, and reads only the rows with a newer revision."""

from __future__ import annotations

import threading
from collections import OrderedDict
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from plait.memory.backends.base import Connection, Floats, Ints
from plait.memory.search import ranking
from plait.memory.search.vectors import Model, QueryVector
from plait.memory.tables.entries import Bucket

CACHE_BYTES = 512 * 2**20
_SAMPLE = 256
_COLUMNS = np.dtype([("seq", "i8"), ("revision", "i8"), ("length", "i4"), ("session", "i4"), ("slot", "i4")])


@dataclass(eq=False)
class BucketSnapshot:
    """A bucket at one moment, in the order of writing. It never changes, so searches need no lock.

    An entry's `slot` is its row in `matrix`. Where the database compares vectors, there is no matrix.
    """

    bucket: int
    revision: int = 0
    rows: np.ndarray = field(default_factory=lambda: np.empty(0, _COLUMNS))
    matrix: Floats | None = None
    # Entries that have no vector from this embedder yet.
    unembedded: list[int] = field(default_factory=list)
    # Counts of terms, which all snapshots of the bucket share and add to.
    common_terms: dict[str, np.ndarray] = field(default_factory=dict)
    _cohesion: float | None = None

    @cached_property
    def seqs(self) -> Ints:
        return np.ascontiguousarray(self.rows["seq"])

    @cached_property
    def revisions(self) -> Ints:
        return np.ascontiguousarray(self.rows["revision"])

    @cached_property
    def sessions(self) -> ranking.Sessions:
        return ranking.Sessions(self.rows["session"])

    def positions(self, seqs: Ints) -> tuple[Ints, np.ndarray]:
        """Return the positions of the given entries in this snapshot, and a mask of those that it holds."""
        positions = np.searchsorted(self.seqs, seqs).clip(max=len(self.seqs) - 1)
        known = self.seqs[positions] == seqs
        return positions[known], known

    def similarities(self, db: Connection, query: QueryVector) -> Floats:
        if self.matrix is not None:
            products: Floats = (self.matrix @ query.values)[self.rows["slot"]]
            return products
        seqs, found = db.similarities(query.model.seq, self.bucket, query.values)
        positions, known = self.positions(seqs)
        products = np.zeros(len(self.rows), np.float32)
        products[positions] = found[known]
        return products

    def cohesion(self, db: Connection, embedder: int) -> float:
        """How far an entry's neighbours in its session are about the same thing, from 0 to 1."""
        if self._cohesion is None:
            pairs = self.sessions.sample_pairs(_SAMPLE)
            vectors = self._vectors(db, embedder, pairs.ravel()) if pairs.size else None
            self._cohesion = 0.0 if vectors is None else ranking.cohesion(*np.split(vectors, 2))
        return self._cohesion

    def _vectors(self, db: Connection, embedder: int, positions: Ints) -> Floats | None:
        if self.matrix is not None:
            return self.matrix.take(self.rows["slot"][positions], axis=0)
        seqs = self.seqs[positions].tolist()
        sql = f"SELECT entry, {db.vector_column} FROM memory_vectors v WHERE embedder = ? AND entry = ANY(?)"
        found = {seq: db.decode(stored) for seq, stored in db.run(sql, embedder, seqs)}
        if not found:
            return None
        blank = np.zeros_like(next(iter(found.values())))
        return np.array([found.get(seq, blank) for seq in seqs])


class BucketCache:
    def __init__(self, bucket: int) -> None:
        self._lock = threading.Lock()
        self._snapshot = BucketSnapshot(bucket)
        self._revision = 0
        self._sessions: dict[str | None, int] = {None: 0}
        # Vectors are only appended, so that older snapshots stay valid.
        self._buffer: Floats = np.empty((0, 0), np.float32)

    @property
    def bytes(self) -> int:
        latest = self._snapshot
        vectors = 0 if latest.matrix is None else latest.matrix.nbytes
        return 4096 + 64 * len(latest.rows) + len(latest.common_terms) * (latest.revision + 256) + vectors

    def snapshot(self, db: Connection, bucket: Bucket, model: Model | None) -> BucketSnapshot:
        with self._lock:
            # A transaction that began before the last catch-up must not roll the cache back.
            if self._revision < bucket.revision >= self._snapshot.revision:
                self._catch_up(db, bucket, model)
            return self._snapshot

    def _catch_up(self, db: Connection, bucket: Bucket, model: Model | None) -> None:
        rows, used = self._snapshot.rows, 0
        local = model is not None and not db.compares_vectors
        changed, since = "e.bucket = ? AND e.revision > ?", (bucket.seq, self._revision)
        buffer = self._buffer
        if model and local:
            incoming = db.value(f"SELECT count(*) FROM memory_entries e WHERE {changed}", *since)
            rows, buffer, used = self._reserve(incoming, model.size)

        fresh, unembedded, revision = [], [], bucket.revision
        for seq, length, session, written, stored in db.run(
            f"SELECT e.seq, e.length, e.session_id, e.revision, {db.vector_column if local else 'v.entry'} "
            f"FROM memory_entries e LEFT JOIN memory_vectors v ON v.entry = e.seq AND v.embedder = ? "
            f"WHERE {changed}",
            model.seq if model else 0,
            *since,
        ):
            fresh.append(
                (seq, written, length, self._sessions.setdefault(session, len(self._sessions)), used)
            )
            if local:
                buffer[used] = 0 if stored is None else db.decode(stored)
                used += 1
            if model and length and stored is None:
                unembedded.append(seq)
                # A lower revision makes the next search read this entry again, once it has a vector.
                revision = min(revision, written - 1)

        new = np.array(fresh, _COLUMNS)
        rows = np.concatenate([rows[~np.isin(rows["seq"], new["seq"])], new])
        if len(rows) != bucket.size:
            alive = [seq for (seq,) in db.run("SELECT seq FROM memory_entries WHERE bucket = ?", bucket.seq)]
            rows = rows[np.isin(rows["seq"], alive)]
        rows = rows[np.argsort(rows["seq"], kind="stable")]
        matrix, terms = buffer[:used] if local else None, self._snapshot.common_terms
        self._snapshot = BucketSnapshot(bucket.seq, bucket.revision, rows, matrix, unembedded, terms)
        self._buffer, self._revision = buffer, revision

    def _reserve(self, incoming: int, size: int) -> tuple[np.ndarray, Floats, int]:
        """The rows, a buffer with room for more vectors, and how much of it is in use."""
        rows, matrix = self._snapshot.rows, self._snapshot.matrix
        if matrix is not None and len(matrix) + incoming <= len(self._buffer):
            return rows, self._buffer, len(matrix)
        buffer = np.empty(((len(rows) + incoming) * 5 // 4 + 4, size), np.float32)
        if matrix is not None:
            np.take(matrix, rows["slot"], axis=0, out=buffer[: len(rows)], mode="clip")
            rows = rows.copy()
            rows["slot"] = np.arange(len(rows))
        return rows, buffer, len(rows)


class SearchCache:
    """An LRU cache of buckets, within `CACHE_BYTES`. The buckets of the current search are never evicted."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._recent: OrderedDict[int, tuple[BucketCache, int]] = OrderedDict()
        self._bytes = 0

    def snapshots(self, db: Connection, buckets: list[Bucket], model: Model | None) -> list[BucketSnapshot]:
        with self._lock:
            caches = [self._recent.setdefault(b.seq, (BucketCache(b.seq), 0))[0] for b in buckets]
        found = [cache.snapshot(db, bucket, model) for cache, bucket in zip(caches, buckets, strict=True)]
        with self._lock:
            for cache, bucket in zip(caches, buckets, strict=True):
                size = cache.bytes
                self._bytes += size - self._recent.pop(bucket.seq, (cache, 0))[1]
                self._recent[bucket.seq] = cache, size
            while self._bytes > CACHE_BYTES and len(self._recent) > len(buckets):
                self._bytes -= self._recent.popitem(last=False)[1][1]
        return found
