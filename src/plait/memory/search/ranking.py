"""Scores, as pure functions on arrays that have an element for each visible entry."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from plait.memory.backends.base import Floats, Ints

# BM25's k1 and b, at values that suit short passages.
SATURATION = 0.9
LENGTH_PENALTY = 0.3
# Above a half, so that an exact word wins even in a language that the embedder doesn't know.
KEYWORD_WEIGHT = 0.55
NEIGHBOUR_REACH = 2
NEIGHBOUR_WEIGHT = 0.8
SESSION_WEIGHT = 0.6
# About how alike the turns of a conversation are to the next.
FULL_COHESION = 0.15
# How many of the best entries are compared with the query word by word, and how much that counts.
SHORTLIST = 100
WORD_WEIGHT = 0.5
# A little under the cosine between two uses of one word. A term that an entry has counts at least this much,
# so that identifiers, tags and words which the model doesn't know keep their weight.
LITERAL_MATCH = 0.55
# An entry tends to open with its speaker, subject or title.
OPENING_BONUS = 0.1


class Sessions:
    """Entries grouped by a session's number. An entry of session 0, which is none, stands alone."""

    def __init__(self, numbers: np.ndarray) -> None:
        self.order = np.argsort(numbers, kind="stable")
        ordered = numbers[self.order]
        # Whether each entry, in that order, shares a session with the next.
        self.joined = (ordered[1:] == ordered[:-1]) & (ordered[1:] != 0)
        self.starts = np.flatnonzero(np.concatenate([[True], ~self.joined]))
        self.sizes = np.diff(self.starts, append=len(numbers))

    def sample_pairs(self, most: int) -> Ints:
        """Two rows: some entries, and the entry after each in its session."""
        firsts = np.flatnonzero(self.joined)
        firsts = firsts[:: len(firsts) // most + 1]
        return np.stack([self.order[firsts], self.order[firsts + 1]])


def bm25(frequencies: Iterable[np.ndarray], lengths: Floats) -> Floats:
    """Keyword scores, from each term's count in each entry. No hidden entry sways the statistics."""
    scores = np.zeros(len(lengths), np.float32)
    total = np.count_nonzero(lengths)
    damping = SATURATION * (1 - LENGTH_PENALTY + LENGTH_PENALTY * lengths / (lengths.sum() / total))
    for counts in frequencies:
        if holders := np.count_nonzero(counts):
            scores += rarity(holders, total) * counts / (counts + damping)
    return scores


def rarity(holders: int | np.integer, total: int | np.integer) -> np.float32:
    """BM25's weight for a term that `holders` of `total` entries have."""
    return np.float32(np.log1p((total - holders + 0.5) / (holders + 0.5)))


def fuse(keywords: Floats, similarities: Floats | None, eligible: np.ndarray) -> Floats:
    """A weighted mean of both kinds of score, each scaled to 0 to 1. It is 0 where not eligible."""
    scores: Floats = keywords * eligible
    scores /= scores.max() or 1
    if similarities is not None:
        low, high = similarities[eligible].min(), similarities[eligible].max()
        meaning = (similarities - low) / (high - low) if high > low else np.ones_like(scores)
        scores = (KEYWORD_WEIGHT * scores + (1 - KEYWORD_WEIGHT) * meaning) * eligible
    return scores


def with_word_matches(scores: Floats, shortlist: Ints, matches: Floats) -> Floats:
    """Blend the shortlist's word matches into its scores.

    The matches are first scaled to the range of those scores, so the other entries stay comparable.
    """
    blended, own = scores.copy(), scores[shortlist]
    if spread := np.ptp(matches):
        scaled = own.min() + (matches - matches.min()) / spread * np.ptp(own)
        blended[shortlist] = (1 - WORD_WEIGHT) * own + WORD_WEIGHT * scaled
    return blended


def with_opening_bonus(scores: Floats, named: Ints) -> Floats:
    """Favour the entries whose first word the query names. The highest score stays as it is."""
    raised = scores.copy()
    raised[named] += OPENING_BONUS
    raised *= scores.max() / (raised.max() or 1)
    return raised.clip(max=1)


def cohesion(firsts: Floats, seconds: Floats) -> float:
    """How much more alike these pairs of vectors are than any two of them, from 0 to 1."""
    centre = (firsts.mean(0) + seconds.mean(0)) / 2
    a, b = firsts - centre, seconds - centre
    correlation = (a * b).sum() / max((a * a + b * b).sum() / 2, 1e-9)
    return float(np.clip(correlation / FULL_COHESION, 0, 1))


def in_context(scores: Floats, sessions: Sessions, strength: float) -> Floats:
    """Raise each score towards its neighbours' scores and towards the best score in its session.

    An answer often lacks the words of the question that it follows.
    """
    own = near = scores[sessions.order]
    for _ in range(NEIGHBOUR_REACH):
        nearer, near = near, near.copy()
        np.maximum(near[1:], nearer[:-1] * sessions.joined, out=near[1:])
        np.maximum(near[:-1], nearer[1:] * sessions.joined, out=near[:-1])
    top = np.repeat(np.maximum.reduceat(own, sessions.starts), sessions.sizes)
    lift = NEIGHBOUR_WEIGHT * (near - own) + SESSION_WEIGHT * (top - own)
    lifted = np.empty_like(scores)
    lifted[sessions.order] = own + strength * lift / (1 + NEIGHBOUR_WEIGHT + SESSION_WEIGHT)
    return lifted


def best(scores: Floats, candidates: Ints, count: int) -> Ints:
    """The candidates with the highest scores. Of two that tie, the later comes first."""
    if len(candidates) > count:
        candidates = candidates[scores[candidates] >= np.partition(scores[candidates], -count)[-count]]
    return candidates[np.lexsort((-candidates, -scores[candidates]))[:count]]
