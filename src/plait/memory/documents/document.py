"""What a reader gives for a file, and the limits that all readers share."""

from dataclasses import dataclass, field
from typing import NamedTuple

from plait.errors import InvalidArgument

MB = 2**20
# Of a text or HTML file in bytes, and of any document's text in characters.
MAX_TEXT = 10 * MB
MAX_FILE_BYTES = 50 * MB
MAX_EXPANDED_BYTES = 100 * MB


class Unreadable(InvalidArgument):
    """A file's text can't be had, so what was indexed from it earlier stays."""


class Part(NamedTuple):
    """The text of a whole document, or of one page. Pages count from 1."""

    text: str
    page: int | None = None


@dataclass(kw_only=True)
class Document:
    """A file's text and what its author called it.

    `preface` is text to put before the first section, in which no headings are looked for. With `has_lines`,
    it and the text have the lines of the file. `unread_pages` gives the cause for each page that gave no text.
    """

    parts: list[Part]
    is_markdown: bool
    has_lines: bool = False
    preface: str = ""
    names: list[str] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)
    unread_pages: dict[int, str] = field(default_factory=dict)


def check_size(size: int, limit: int, problem: str) -> None:
    if size > limit:
        raise Unreadable(f"{problem} the limit of {limit // MB} MB. Split it into smaller files.")
