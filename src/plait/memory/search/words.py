"""Late interaction: each word of a query is matched with the most similar word of an entry.

An entry keeps only the sign of each number of its words' vectors. That takes a 32nd of the space, and
ranks as well.
"""

from collections.abc import Sequence

import numpy as np

from plait.memory.backends.base import Floats
from plait.memory.embedders import VectorWithWords
from plait.memory.tables.entries import WordVectors
from plait.memory.tables.terms import document_terms, is_stop_word

_OPENING_CHARACTERS = 100


def to_store(text: str, vector: VectorWithWords) -> WordVectors:
    opening = next(iter(document_terms(text[:_OPENING_CHARACTERS])), "")
    return WordVectors(opening, np.packbits(vector.word_vectors[_content_words(vector)] > 0).tobytes())


def by_term(vector: VectorWithWords) -> dict[str, Floats]:
    """The vectors of a query's words, at length 1, by their search terms."""
    places = _content_words(vector)
    rows = zip(places, unit(vector.word_vectors[places]), strict=True)
    return {term: row for place, row in rows for term in document_terms(vector.words[place])}


def best_cosines(query: Floats, entries: Sequence[WordVectors]) -> Floats:
    """For each row of `query` and each entry, the highest cosine to a word of it. With no words, it is 0."""
    size = query.shape[1]
    counts = np.array([len(entry.signs) * 8 // size for entry in entries])
    best = np.zeros((len(query), len(entries)), np.float32)
    if counts.any():
        bits = np.unpackbits(np.frombuffer(b"".join(entry.signs for entry in entries), np.uint8))
        # A bit stands for +1 or -1, which is twice the bit less one.
        products = 2 * (query @ bits.reshape(-1, size).astype(np.float32).T) - query.sum(1, keepdims=True)
        starts = (np.cumsum(counts) - counts)[counts > 0]
        best[:, counts > 0] = np.maximum.reduceat(products, starts, axis=1) / np.sqrt(size)
    return best


def unit(matrix: Floats) -> Floats:
    """The rows at length 1."""
    rows: Floats = matrix / np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-12)
    return rows


def _content_words(vector: VectorWithWords) -> list[int]:
    return [n for n, word in enumerate(vector.words) if word[:1].isalnum() and not is_stop_word(word.lower())]
