"""Undoes what typesetting did to a PDF's words: ligatures, hyphens at the ends of lines, and raised digits."""

import math
import re
import unicodedata
from collections.abc import Sequence

_LIGATURES = re.compile("[\ufb00-\ufdff\ufe70-\ufefc]+")
_SPLIT_WORD = re.compile(r"(?<![\w./@-])([^\W\d_]{2,}+)(?:-| ?[\xad\u2010]) ?\n([^\W\d_]{2,}+)(?![./@]?\w)")
# A raised digit is at most this share of the size of its neighbour.
_SMALLER = 0.85


class Pieces:
    """Collects a page's text as pypdf reads it, with a "^" where a raised digit would join the number before."""

    def __init__(self) -> None:
        self._pieces: list[tuple[str, float]] = []

    def note(
        self, text: str, page: Sequence[float], line: Sequence[float], _font: object, size: float
    ) -> None:
        if text:
            self._pieces.append((text, size * math.hypot(*page[2:4]) * math.hypot(*line[2:4])))

    def marked(self, text: str) -> str:
        # pypdf reports the text of a reusable drawing twice.
        if "".join(piece for piece, _ in self._pieces) != text:
            return text
        marked, before, usual = [], "", 0.0
        for piece, size in self._pieces:
            is_raised = before[-1:].isdigit() and piece[0].isdigit() and size < _SMALLER * usual
            marked.append(f"^{piece}" if is_raised else piece)
            before, usual = piece, size
        return "".join(marked)


def with_whole_words(pages: list[str]) -> list[str]:
    """Join the words that a line's end split. The hyphen stays if the document uses only the halves as words."""
    pages = [_LIGATURES.sub(lambda found: unicodedata.normalize("NFKC", found[0]), page) for page in pages]
    words = {word for page in pages for word in re.findall(r"\w+", _SPLIT_WORD.sub(" ", page).casefold())}

    def join(split: re.Match[str]) -> str:
        first, second = split[1].casefold(), split[2].casefold()
        is_compound = split[2].istitle() or ({first, second} <= words and first + second not in words)
        return f"{split[1]}{'-' * is_compound}{split[2]}"

    return [_SPLIT_WORD.sub(join, page) for page in pages]
