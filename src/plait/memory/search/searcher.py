"""Loads the term counts and similarities of the visible buckets, and ranks their entries."""

import time
from collections.abc import Collection, Iterable
from itertools import accumulate

import numpy as np

from plait.memory.backends.base import Backend, Connection, Floats
from plait.memory.embedders import Embedder
from plait.memory.scope import View
from plait.memory.search import ranking
from plait.memory.search.cache import BucketSnapshot, SearchCache
from plait.memory.search.frequencies import frequencies
from plait.memory.search.vectors import BATCH, Vectorizer
from plait.memory.tables import entries
from plait.memory.tables.entries import Bucket, Record, Vector
from plait.memory.tables.terms import query_terms


class Searcher:
    def __init__(self, backend: Backend, embedder: Embedder | None) -> None:
        self._backend = backend
        self._cache = SearchCache()
        self.vectors = None if embedder is None else Vectorizer(backend, embedder)

    def search(
        self, view: View, query: str, count: int, tags: list[str], among: Collection[int] | None = None
    ) -> list[tuple[Record, float]]:
        """Return the best entries with their scores. `tags` and `among`, if given, limit the candidates."""
        vector = self.vectors.query(query) if self.vectors else None
        for may_embed in (True, False):
            with self._backend.read() as db:
                buckets = entries.buckets(db, view)
                snapshots = self._cache.snapshots(db, buckets, vector)
                unembedded = [seq for snapshot in snapshots for seq in snapshot.unembedded]
                if not buckets:
                    break
                if not (self.vectors and unembedded and may_embed):
                    scores = _Candidates(db, buckets, snapshots).rank(query, vector, count, tags, among)
                    return [(record, scores[record.seq]) for record in entries.by_seq(db, view, list(scores))]
            self._embed_stored(self.vectors, view, unembedded)
        return []

    def _embed_stored(self, vectors: Vectorizer, view: View, seqs: list[int]) -> None:
        """Give vectors to entries that were written with another embedder, or with none."""
        for start in range(0, len(seqs), BATCH):
            batch = seqs[start : start + BATCH]
            with self._backend.read() as db:
                texts = [record.text for record in entries.by_seq(db, view, batch) if record.text]
            made = dict(zip(texts, vectors.documents(texts), strict=True))
            # Read again under the lock, since an entry may have changed meanwhile.
            with self._backend.write(None) as db:
                for record in entries.by_seq(db, view, batch):
                    if record.text in made:
                        entries.put_vector(db, record.seq, made[record.text])


class _Candidates:
    """The entries that a search may return: the visible buckets' snapshots, concatenated."""

    def __init__(self, db: Connection, buckets: list[Bucket], snapshots: list[BucketSnapshot]) -> None:
        self._buckets = buckets
        self._db = db
        self._snapshots = snapshots
        self._seqs = np.concatenate([snapshot.seqs for snapshot in snapshots])
        self._lengths = np.concatenate([snapshot.rows["length"] for snapshot in snapshots], dtype=np.float32)

    def rank(
        self, query: str, vector: Vector | None, count: int, tags: list[str], among: Collection[int] | None
    ) -> dict[int, float]:
        eligible = self._eligible(tags, among)
        if not eligible.any():
            return {}
        counts = frequencies(self._db, self._buckets, self._snapshots, query_terms(query))
        keywords = ranking.bm25(counts, self._lengths)
        if vector is None:
            scores = ranking.fuse(keywords, None, eligible)
            eligible = scores > 0
        else:
            similarities = np.concatenate([s.similarities(self._db, vector) for s in self._snapshots])
            scores = self._in_context(ranking.fuse(keywords, similarities, eligible), vector.embedder)
        places = ranking.best(scores, np.flatnonzero(eligible), count)
        return dict(zip(self._seqs[places].tolist(), scores[places].tolist(), strict=True))

    def _eligible(self, tags: list[str], among: Collection[int] | None) -> np.ndarray:
        buckets = [snapshot.bucket for snapshot in self._snapshots]
        sql = "SELECT seq FROM memory_entries WHERE bucket = ANY(?) AND expires_at <= ?"
        eligible: np.ndarray = self._lengths > 0
        eligible &= ~self._mask(seq for (seq,) in self._db.run(sql, buckets, time.time()))
        if tags:
            sql = "SELECT entry FROM memory_tags WHERE bucket = ANY(?) AND tag = ANY(?)"
            eligible &= self._mask(seq for (seq,) in self._db.run(sql, buckets, tags))
        if among is not None:
            eligible &= self._mask(among)
        return eligible

    def _mask(self, seqs: Iterable[int]) -> np.ndarray:
        return np.isin(self._seqs, np.fromiter(seqs, np.int64))

    def _in_context(self, scores: Floats, embedder: int) -> Floats:
        ends = list(accumulate(len(snapshot.rows) for snapshot in self._snapshots))
        for snapshot, part in zip(self._snapshots, np.split(scores, ends[:-1]), strict=True):
            if strength := snapshot.cohesion(self._db, embedder):
                part[:] = ranking.in_context(part, snapshot.sessions, strength)
        return scores
