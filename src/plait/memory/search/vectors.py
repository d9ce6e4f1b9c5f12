"""Makes an embedder's vectors, and tells them apart from any other embedder's."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from plait.errors import ModelError, PlaitError, describe
from plait.memory.backends.base import Backend, Connection, Floats
from plait.memory.embedders import Embedder, VectorWithWords
from plait.memory.search import relevance, words
from plait.memory.search.limits import Limits, status_of
from plait.memory.tables.entries import Vector

# Stored embedders are identified by this text, so a change would have every entry embedded anew.
_PROBE = "Which model is this? On 3 May, a customer asked for a refund of her blue kettle."
# One model's vectors differ this little between machines and calls.
_SAME_MODEL = 0.1


class Model(NamedTuple):
    """An embedder as a store knows it: by its row's `seq`, its vectors' size, and whether it embeds words."""

    seq: int
    size: int
    embeds_words: bool


class QueryVector(NamedTuple):
    """A query's vector, and its words' vectors by term if the embedder gives those."""

    model: Model
    values: Floats
    words: dict[str, Floats]


class Vectorizer:
    """Calls an embedder, which it identifies by its name and by its vector for a fixed probe text."""

    def __init__(self, backend: Backend, embedder: Embedder) -> None:
        self._backend = backend
        self._embedder = embedder
        names = (getattr(embedder, attribute, None) for attribute in ("model_name", "model"))
        self._name = next((name for name in names if isinstance(name, str)), type(embedder).__name__)
        self._limits = Limits()
        self._model: Model | None = None
        self._references: Floats | None = None

    def documents(self, texts: Sequence[str]) -> list[Vector]:
        found = []
        for text, (values, raw) in zip(
            texts, self._embed(self._embedder.embed_documents, texts), strict=True
        ):
            stored = words.to_store(text, raw) if isinstance(raw, VectorWithWords) else None
            found.append(Vector(self._model_of(values).seq, values, stored))
        return found

    def query(self, text: str) -> QueryVector:
        ((values, raw),) = self._embed(lambda texts: [self._embedder.embed_query(texts[0])], [text])
        model = self._model_of(values)
        has_words = model.embeds_words and isinstance(raw, VectorWithWords)
        return QueryVector(model, values, words.by_term(raw) if has_words else {})

    def model(self) -> Model:
        self._model = self._model or self._identify()
        return self._model

    def least_related(self, text: str, query: QueryVector) -> float:
        """The cosine to this query that an entry must exceed to count as related in meaning."""
        if self._references is None:
            self._references = np.array([v.values for v in self.documents(relevance.REFERENCE_TEXTS)])
        return relevance.least_similarity(text, self._references @ query.values)

    def _model_of(self, values: Floats) -> Model:
        model = self.model()
        if len(values) != model.size:
            raise ModelError(f"Embedder {self._name} gave {len(values)} numbers, after {model.size} before.")
        return model

    def _identify(self) -> Model:
        ((probe, raw),) = self._embed(self._embedder.embed_documents, [_PROBE])
        with self._backend.read() as db:
            number = self._find_embedder(db, probe)
        if number is None:
            with self._backend.write(None) as db:
                row = {"name": self._name, "probe": json.dumps(probe.tolist())}
                number = self._find_embedder(db, probe) or db.insert("memory_embedders", row, "RETURNING seq")
        return Model(number, len(probe), isinstance(raw, VectorWithWords))

    def _find_embedder(self, db: Connection, probe: Floats) -> int | None:
        sql = "SELECT seq, probe FROM memory_embedders WHERE name = ? ORDER BY seq"
        for number, stored in list(db.run(sql, self._name)):
            other = np.array(json.loads(stored))
            if other.shape == probe.shape and np.linalg.norm(other - probe) < _SAME_MODEL:
                return int(number)
        return None

    def _embed(self, call: Callable[[list[str]], Any], texts: Sequence[str]) -> Iterator[tuple[Floats, Any]]:
        """For each text, its vector at length 1, and the vector as the embedder gave it."""
        try:
            for count, reply in self._limits.call_in_batches(call, texts):
                matrix = np.array(reply, np.float32)
                if (
                    matrix.ndim != 2
                    or len(matrix) != count
                    or not matrix.size
                    or not np.isfinite(matrix).all()
                ):
                    raise ModelError(
                        f"Embedder {self._name} did not give one vector of finite numbers for each text."
                    )
                yield from zip(words.unit(matrix), reply, strict=True)
        except PlaitError:
            raise
        except Exception as error:
            message = f"Embedder {self._name} failed: {describe(error)}"
            raise ModelError(message, status_code=status_of(error)) from error
