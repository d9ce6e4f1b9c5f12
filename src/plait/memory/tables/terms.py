"""Turns text into search terms, the same way for every backend.

Stored indexes hold these terms, so a change to `document_terms` needs a migration that rebuilds them.
"""

import re
import sqlite3
import threading
import unicodedata
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import pairwise

MAX_TERM = 48
MAX_QUERY_TERMS = 256

_HAN = "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
# Scripts whose words are not set apart by spaces, or carry their particles with them.
_UNSPACED = f"{_HAN}\u0e01-\u0eff\u1000-\u109f\u1780-\u17d3\u3005\u3041-\u30fa\u30fc-\u30ff\uac00-\ud7af"
# Accents, Hebrew and Arabic vowel points, marks that don't show, and a terminal's colour codes.
_OPTIONAL = re.compile(
    "\x1b\\[[0-9;]*m|[\xad\u0300-\u036f\u05b0-\u05bd\u0640\u064b-\u065f\u200c\u200d\ufe00-\ufe0f]"
)
_APOSTROPHE = re.compile(r"['’]s\b|(?<=[a-z])['’](?=(?:t|d|m|ll|re|ve)\b)")
_JOINER = re.compile("[-_.:/@]")
_STOP_WORDS = re.compile(
    "a|about|after|all|also|am|an|and|any|are|as|at|be|been|before|being|both|but|by|can|could|did|do|does|"
    "doing|during|for|from|had|has|have|having|he|her|hers|him|his|how|i|if|in|into|is|it|its|me|might|my|of|"
    "on|or|our|she|should|so|some|such|than|that|the|their|them|then|there|these|they|this|those|to|us|was|"
    "we|were|what|when|where|which|while|who|whom|whose|why|will|with|would|you|your"
)
_stemming = threading.Lock()


def document_terms(text: str) -> list[str]:
    """Every occurrence of a term. `ABC-123` gives its parts and itself; CJK gives characters and pairs."""
    found: list[str] = []
    for run, word in _pieces(text):
        found += [*run, *_pairs(run)] if run else map(_term, _forms(word))
    return found


def query_terms(text: str) -> list[str]:
    """The distinct terms to look for. Stop words count only where there is nothing else."""
    found: list[str] = []
    stopped: list[str] = []
    for run, word in _pieces(text):
        found += _pairs(run)
        if len(run) != 2:
            found += run if len(run) == 1 else re.findall(f"[{_HAN}]", run)
        for form in _forms(word) if word else ():
            (stopped if _STOP_WORDS.fullmatch(form) else found).append(_term(form))
    return list(dict.fromkeys(found or stopped))[:MAX_QUERY_TERMS]


def _pieces(text: str) -> Iterator[tuple[str, str]]:
    folded = _OPTIONAL.sub("", unicodedata.normalize("NFKD", text).casefold())
    yield from _piece_pattern().findall(_APOSTROPHE.sub("", unicodedata.normalize("NFC", folded)))


@cache
def _piece_pattern() -> re.Pattern[str]:
    # `\w` leaves out the vowel signs that words in Indic scripts are full of.
    marks = "".join(c for c in map(chr, range(0x300, 0x2000)) if unicodedata.category(c)[0] == "M")
    word = rf"[^\W_{_UNSPACED}](?:[^\W_{_UNSPACED}]|[{marks}])*"
    emoji = "[\u2600-\u27bf\U0001f300-\U0001faff]"
    return re.compile(f"([{_UNSPACED}]+|{emoji})|({word}(?:{_JOINER.pattern}{word})*)")


def _pairs(run: str) -> list[str]:
    return [first + second for first, second in pairwise(run)]


def _forms(word: str) -> list[str]:
    parts = _JOINER.split(word)
    return parts if len(parts) == 1 else [*parts, "_".join(parts)]


def _term(form: str) -> str:
    form = form[:MAX_TERM]
    return _stem(form) if form.isascii() and form.isalpha() else form


@lru_cache(maxsize=65_536)
def _stem(word: str) -> str:
    with _stemming:
        stemmer = _stemmer()
        stemmer.execute("INSERT INTO words VALUES (?)", [word])
        (stem,) = stemmer.execute("SELECT term FROM stems").fetchone()
        stemmer.rollback()
    return str(stem)


@cache
def _stemmer() -> sqlite3.Connection:
    """SQLite's Porter stemmer, which can be reached only through a table."""
    connection = sqlite3.connect(":memory:", check_same_thread=False)
    connection.execute("CREATE VIRTUAL TABLE words USING fts5(word, tokenize='porter ascii', content='')")
    connection.execute("CREATE VIRTUAL TABLE stems USING fts5vocab(words, row)")
    return connection
