"""Runs a search: its transactions, its calls of the embedder, and the stages of the ranking between them."""

from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

from plait.memory.backends.base import Backend, Connection
from plait.memory.embedders import Embedder
from plait.memory.scope import View
from plait.memory.search import catch_up
from plait.memory.search.cache import SearchCache
from plait.memory.search.candidates import Candidates
from plait.memory.search.relevance import is_only_filler, topic_terms
from plait.memory.search.vectors import QueryVector, Vectorizer
from plait.memory.tables import entries
from plait.memory.tables.entries import Record

Hits = list[tuple[Record, float]]


class _Request(NamedTuple):
    view: View
    query: str
    top_k: int
    tags: list[str]
    among: Collection[int] | None
    related_only: bool


class Searcher:
    def __init__(self, backend: Backend, embedder: Embedder | None) -> None:
        self._backend = backend
        self._cache = SearchCache()
        # Not the engine's threads: searches that fill those would wait for each other for ever.
        self._threads = ThreadPoolExecutor(16, thread_name_prefix="plait-memory-keywords")
        self.vectors = None if embedder is None else Vectorizer(backend, embedder)

    def search(
        self,
        view: View,
        query: str,
        count: int,
        tags: list[str],
        among: Collection[int] | None = None,
        *,
        related_only: bool = False,
    ) -> Hits:
        """Return the best entries with their scores. `tags` and `among`, if given, limit the candidates.

        `related_only` leaves out the entries that are below the floor on relevance.
        """
        if related_only and is_only_filler(query):
            return []
        request = _Request(view, query, count, tags, among, related_only)
        return self._hybrid(request, self.vectors) if self.vectors else self._by_keywords(request)

    def close(self) -> None:
        self._threads.shutdown()

    def _by_keywords(self, request: _Request) -> Hits:
        with self._matching(request) as (db, candidates):
            if candidates is None:
                return []
            scores = candidates.fused(None)
            keep = candidates.having(topic_terms(request.query)) if request.related_only else scores > 0
            return _hits(db, request, candidates.best(scores, keep, request.top_k))

    def _hybrid(self, request: _Request, vectors: Vectorizer) -> Hits:
        def match() -> Candidates | None:
            with self._matching(request) as (_, candidates):
                return candidates

        # Known before the two threads start, so that only one of them asks the embedder who it is.
        vectors.model()
        # No transaction stays open while the embedder is awaited.
        matching = self._threads.submit(match)
        vector = vectors.query(request.query)
        if (candidates := matching.result()) is None:
            return []
        return self._rank(request, candidates, vectors, vector)

    def _rank(
        self, request: _Request, candidates: Candidates, vectors: Vectorizer, vector: QueryVector
    ) -> Hits:
        floor = vectors.least_related(request.query, vector) if request.related_only else None
        may_embed = True
        while True:
            with self._backend.read() as db:
                similarities = candidates.similarities(db, vector)
                keep = candidates.eligible
                if floor is not None:
                    keep = keep & (candidates.having(topic_terms(request.query)) | (similarities > floor))
                fused = candidates.fused(similarities)
                scores = candidates.in_context(fused)
                shortlist = candidates.shortlist(scores) if vector.words and keep.any() else {}
                stored = entries.word_vectors(db, vector.model.seq, list(shortlist)) if shortlist else {}
                lacking = [seq for seq in shortlist if seq not in stored]
                if not (lacking and may_embed):
                    if stored:
                        by_place = {shortlist[seq]: words for seq, words in stored.items()}
                        scores = candidates.reranked(fused, vector, by_place)
                    return _hits(db, request, candidates.best(scores, keep, request.top_k))
            catch_up.add_word_vectors(self._backend, vectors, request.view, lacking)
            may_embed = False

    @contextmanager
    def _matching(self, request: _Request) -> Iterator[tuple[Connection, Candidates | None]]:
        """Open a transaction and search by keywords in it. With no eligible entry there are no candidates."""
        model = self.vectors.model() if self.vectors else None
        may_catch_up = True
        while True:
            with self._backend.read() as db:
                buckets = entries.buckets(db, request.view)
                snapshots = self._cache.snapshots(db, buckets, model)
                unembedded = [seq for snapshot in snapshots for seq in snapshot.unembedded]
                stale = [bucket for bucket in buckets if bucket.stale_terms]
                if not (may_catch_up and (unembedded or stale)):
                    found = None
                    if buckets:
                        found = Candidates(db, buckets, snapshots, request.query, request.tags, request.among)
                    yield db, found if found and found.eligible.any() else None
                    return
            catch_up.reindex_terms(self._backend, stale)
            if self.vectors:
                catch_up.add_vectors(self._backend, self.vectors, request.view, unembedded)
            may_catch_up = False


def _hits(db: Connection, request: _Request, scores: dict[int, float]) -> Hits:
    records = entries.by_seq(db, request.view, list(scores))
    # An entry may have lost a tag since the transaction that chose the candidates.
    return [(r, scores[r.seq]) for r in records if not request.tags or set(request.tags) & set(r.tags)]
