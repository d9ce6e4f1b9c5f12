"""Makes an embedder's vectors, and tells them apart from any other embedder's."""

import json
from collections.abc import Callable, Sequence

import numpy as np

from plait.errors import ModelError, PlaitError, describe
from plait.memory.backends.base import Backend, Connection, Floats
from plait.memory.embedders import Embedder
from plait.memory.tables.entries import Vector

BATCH = 64
# Hosted models refuse long input. What is cut off is still found by its words.
MAX_EMBEDDED_BYTES = 8_000
# Stored embedders are identified by this text, so a change would have every entry embedded anew.
_PROBE = "Which model is this? On 3 May, a customer asked for a refund of her blue kettle."
# One model's vectors differ this little between machines and calls.
_SAME_MODEL = 0.1


class Vectorizer:
    """Calls an embedder, which it identifies by its name and by its vector for a fixed probe text."""

    def __init__(self, backend: Backend, embedder: Embedder) -> None:
        self._backend = backend
        self._embedder = embedder
        names = (getattr(embedder, attribute, None) for attribute in ("model_name", "model"))
        self._name = next((name for name in names if isinstance(name, str)), type(embedder).__name__)
        self._identity: tuple[int, int] | None = None

    def documents(self, texts: Sequence[str]) -> list[Vector]:
        found: list[Vector] = []
        for start in range(0, len(texts), BATCH):
            found += self._as_vectors(
                self._embed(self._embedder.embed_documents, texts[start : start + BATCH])
            )
        return found

    def query(self, text: str) -> Vector:
        return self._as_vectors(self._embed(lambda texts: [self._embedder.embed_query(texts[0])], [text]))[0]

    def _as_vectors(self, matrix: Floats) -> list[Vector]:
        self._identity = number, size = self._identity or self._identify()
        if matrix.shape[1] != size:
            raise ModelError(f"Embedder {self._name} gave {matrix.shape[1]} numbers, after {size} before.")
        return [Vector(number, row) for row in matrix]

    def _identify(self) -> tuple[int, int]:
        (probe,) = self._embed(self._embedder.embed_documents, [_PROBE])
        with self._backend.read() as db:
            number = self._find_embedder(db, probe)
        if number is None:
            with self._backend.write(None) as db:
                row = {"name": self._name, "probe": json.dumps(probe.tolist())}
                number = self._find_embedder(db, probe) or db.insert("memory_embedders", row, "RETURNING seq")
        return number, len(probe)

    def _find_embedder(self, db: Connection, probe: Floats) -> int | None:
        sql = "SELECT seq, probe FROM memory_embedders WHERE name = ? ORDER BY seq"
        for number, stored in list(db.run(sql, self._name)):
            other = np.array(json.loads(stored))
            if other.shape == probe.shape and np.linalg.norm(other - probe) < _SAME_MODEL:
                return int(number)
        return None

    def _embed(self, call: Callable[[list[str]], object], texts: Sequence[str]) -> Floats:
        try:
            cut = [text.encode()[:MAX_EMBEDDED_BYTES].decode(errors="ignore") for text in texts]
            matrix = np.array(call(cut), np.float32)
        except PlaitError:
            raise
        except Exception as error:
            status = getattr(error, "status_code", None)
            raise ModelError(
                f"Embedder {self._name} failed: {describe(error)}", status_code=status
            ) from error
        if matrix.ndim != 2 or len(matrix) != len(texts) or not matrix.size or not np.isfinite(matrix).all():
            raise ModelError(
                f"Embedder {self._name} did not give one vector of finite numbers for each text."
            )
        matrix /= np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-12)
        return matrix
