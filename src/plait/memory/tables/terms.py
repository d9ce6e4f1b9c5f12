"""Turns text into search terms, the same way for every backend.

Stored indexes hold these terms. A change to `document_terms` needs a migration that sets each bucket's
`stale_terms`, and `has_changed_terms` must be true of the texts that it affects.
"""

import re
import sqlite3
import string
import threading
import unicodedata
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
# Names that end in a symbol: C++, F#, A+, Disney+.
_SUFFIXED = re.compile(r"(?<![a-z0-9])(?:[a-z0-9]+(?:\+\+(?![a-z+])|\+(?![a-z0-9+]))|[a-z]#(?![a-z#]))")
_SYMBOLIC = re.compile(
    r"""(?<![a-z0-9])(?:
        [a-z]{1,2}[-*](?![\w*-])                   # O-, A*
        | [a-z]+&[a-z]+                            # R&D
        | (?<![.\#@/-])(?:[.\#@]|--?)[a-z0-9]+     # .NET, #general, @ann, -5, --force
    )
    | (?<![^\s`'"(])[=<>!&|?+:]{2,3}(?![^\s`'")])  # ===, &&
    | [$%°¢-¥\u20a0-\u20c0]                        # units and currencies""",
    re.VERBOSE,
)
# The indexes split or refuse ASCII punctuation. No other term has these forms, which folding replaces.
_FULL_WIDTH = {ord(symbol): ord(symbol) + 0xFEE0 for symbol in string.punctuation}
_STOP_WORDS = re.compile(
    "a|about|after|all|also|am|an|and|any|are|as|at|be|been|before|being|both|but|by|can|could|did|do|does|"
    "doing|during|for|from|had|has|have|having|he|her|hers|him|his|how|i|if|in|into|is|it|its|me|might|my|of|"
    "on|or|our|she|should|so|some|such|than|that|the|their|them|then|there|these|they|this|those|to|us|was|"
    "we|were|what|when|where|which|while|who|whom|whose|why|will|with|would|you|your"
)
_stemming = threading.Lock()


def document_terms(text: str) -> list[str]:
    """Every occurrence of a term. `ABC-123` gives its parts and itself; CJK gives characters and pairs."""
    rest, symbols = _split_symbols(_fold(text))
    found: list[str] = []
    for run, word in _piece_pattern().findall(rest):
        found += [*run, *_pairs(run)] if run else map(_term, _forms(word))
    return found + symbols


def query_terms(text: str) -> list[str]:
    """The distinct terms to look for. Stop words count only where there is nothing else."""
    return content_terms(text) or list(dict.fromkeys(document_terms(text)))[:MAX_QUERY_TERMS]


def content_terms(text: str) -> list[str]:
    """The distinct terms of a query, without its stop words."""
    rest, found = _split_symbols(_fold(text))
    for run, word in _piece_pattern().findall(rest):
        found += _pairs(run)
        if len(run) != 2:
            found += run if len(run) == 1 else re.findall(f"[{_HAN}]", run)
        if word:
            found += (_term(form) for form in _forms(word) if not is_stop_word(form))
    return list(dict.fromkeys(found))[:MAX_QUERY_TERMS]


def is_stop_word(word: str) -> bool:
    return _STOP_WORDS.fullmatch(word) is not None


def has_changed_terms(text: str) -> bool:
    """Whether the first release, which dropped all symbols, indexed this text by other terms."""
    return bool(_split_symbols(_fold(text))[1]) or "♯" in text


def stale_query_terms(text: str) -> list[str]:
    """The terms to look for in an index that still holds entries of the first release, where C++ is C."""
    return list(dict.fromkeys([*query_terms(text), *query_terms(re.sub("[+#♯]", " ", text))]))


def _fold(text: str) -> str:
    folded = _OPTIONAL.sub("", unicodedata.normalize("NFKD", text).casefold())
    return _APOSTROPHE.sub("", unicodedata.normalize("NFC", folded)).replace("♯", "#").replace("\u2212", "-")


def _split_symbols(folded: str) -> tuple[str, list[str]]:
    """Return the text to take words from, and the terms that have symbols.

    `Disney+` is also found as `Disney`. One letter with a symbol is a name of its own, so `C++` is not `C`.
    """
    symbols = _SUFFIXED.findall(folded) + _SYMBOLIC.findall(folded)
    rest = _SUFFIXED.sub(lambda name: " " if re.match("[a-z][+#]", name[0]) else name[0], folded)
    return rest, [symbol[:MAX_TERM].translate(_FULL_WIDTH) for symbol in symbols]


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
