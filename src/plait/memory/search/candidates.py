"""The entries that one search may return, and their scores at each stage of the ranking."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable, Mapping
from itertools import accumulate

import numpy as np

from plait.memory.backends.base import Connection, Floats, Ints
from plait.memory.search import ranking, words
from plait.memory.search.cache import BucketSnapshot
from plait.memory.search.frequencies import frequencies
from plait.memory.search.vectors import QueryVector
from plait.memory.tables.entries import Bucket, WordVectors
from plait.memory.tables.terms import query_terms, stale_query_terms


class Candidates:
    """The visible buckets' snapshots, concatenated. Making this object searches them by keywords.

    It keeps no connection, so the later stages may run in another transaction.
    """

    def __init__(
        self,
        db: Connection,
        buckets: list[Bucket],
        snapshots: list[BucketSnapshot],
        query: str,
        tags: list[str],
        among: Collection[int] | None,
    ) -> None:
        self._snapshots = snapshots
        self._seqs = np.concatenate([snapshot.seqs for snapshot in snapshots])
        self._lengths = np.concatenate([snapshot.rows["length"] for snapshot in snapshots], dtype=np.float32)
        self.eligible = self._eligible(db, tags, among)
        self._counts: dict[str, np.ndarray] = {}
        self._keywords = np.zeros_like(self._lengths)
        if self.eligible.any():
            terms = stale_query_terms(query) if any(b.stale_terms for b in buckets) else query_terms(query)
            self._counts = dict(zip(terms, frequencies(db, buckets, snapshots, terms), strict=True))
            self._keywords = ranking.bm25(self._counts.values(), self._lengths)
        self._strengths: list[float] = []

    def fused(self, similarities: Floats | None) -> Floats:
        """Scores by keywords and, if there are `similarities`, by meaning."""
        return ranking.fuse(self._keywords, similarities, self.eligible)

    def similarities(self, db: Connection, vector: QueryVector) -> Floats:
        """Each entry's cosine to the query. This also reads what `in_context` needs."""
        self._strengths = [snapshot.cohesion(db, vector.model.seq) for snapshot in self._snapshots]
        return np.concatenate([snapshot.similarities(db, vector) for snapshot in self._snapshots])

    def in_context(self, scores: Floats) -> Floats:
        """Scores that the entries' neighbours in their sessions have lifted."""
        lifted, ends = scores.copy(), list(accumulate(len(snapshot.rows) for snapshot in self._snapshots))
        parts = np.split(lifted, ends[:-1])
        for snapshot, strength, part in zip(self._snapshots, self._strengths, parts, strict=True):
            if strength:
                part[:] = ranking.in_context(part, snapshot.sessions, strength)
        return lifted

    def shortlist(self, scores: Floats) -> dict[int, int]:
        """The positions of the best entries, by their `seq`, best first."""
        places = ranking.best(scores, np.flatnonzero(self.eligible), ranking.SHORTLIST)
        return dict(zip(self._seqs[places].tolist(), places.tolist(), strict=True))

    def reranked(self, fused: Floats, vector: QueryVector, stored: Mapping[int, WordVectors]) -> Floats:
        """Final scores, after the entries at the positions in `stored` were compared word by word."""
        places = np.fromiter(stored, np.int64)
        scores = ranking.with_word_matches(fused, places, self._word_matches(vector, places, stored))
        named = [place for place, entry in stored.items() if entry.opening in self._counts]
        return ranking.with_opening_bonus(self.in_context(scores), np.array(named, np.int64))

    def having(self, terms: Iterable[str]) -> np.ndarray:
        """A mask of the entries that have any of these terms of the query."""
        found = np.zeros(len(self._seqs), bool)
        for term in self._counts.keys() & terms:
            found |= self._counts[term] > 0
        return found

    def best(self, scores: Floats, keep: np.ndarray, count: int) -> dict[int, float]:
        """The scores of the best eligible entries in the mask `keep`, by their `seq`, best first."""
        places = ranking.best(scores, np.flatnonzero(self.eligible & keep), count)
        return dict(zip(self._seqs[places].tolist(), scores[places].tolist(), strict=True))

    def _word_matches(self, vector: QueryVector, places: Ints, stored: Mapping[int, WordVectors]) -> Floats:
        """The sum over the query's terms of each one's best match in an entry, weighted by its rarity."""
        embedded = [term for term in self._counts if term in vector.words]
        query = np.array([vector.words[term] for term in embedded], np.float32).reshape(-1, vector.model.size)
        cosines = dict(zip(embedded, words.best_cosines(query, list(stored.values())), strict=True))
        matches, total = np.zeros(len(places), np.float32), np.count_nonzero(self._lengths)
        for term, counts in self._counts.items():
            match = np.maximum(cosines.get(term, 0), ranking.LITERAL_MATCH * (counts[places] > 0))
            matches += ranking.rarity(np.count_nonzero(counts), total) * match
        return matches

    def _eligible(self, db: Connection, tags: list[str], among: Collection[int] | None) -> np.ndarray:
        buckets = [snapshot.bucket for snapshot in self._snapshots]
        sql = "SELECT seq FROM memory_entries WHERE bucket = ANY(?) AND expires_at <= ?"
        eligible: np.ndarray = self._lengths > 0
        eligible &= ~self._mask(seq for (seq,) in db.run(sql, buckets, time.time()))
        if tags:
            sql = "SELECT entry FROM memory_tags WHERE bucket = ANY(?) AND tag = ANY(?)"
            eligible &= self._mask(seq for (seq,) in db.run(sql, buckets, tags))
        if among is not None:
            eligible &= self._mask(among)
        return eligible

    def _mask(self, seqs: Iterable[int]) -> np.ndarray:
        return np.isin(self._seqs, np.fromiter(seqs, np.int64))
