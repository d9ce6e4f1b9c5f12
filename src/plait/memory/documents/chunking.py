"""Cuts a document into chunks: by page or heading, and then by paragraph to a size that an embedder takes in."""

import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from markdown_it import MarkdownIt

from plait.memory import checks
from plait.memory.documents.document import Document
from plait.memory.documents.table_headers import Tables
from plait.memory.tables.terms import document_terms

MAX_CHUNK = 1_200
# The part of a title that a document's names may take.
MAX_NAMES = 160
# From the best place for a cut to the worst.
_BREAKS = ("\n\n", "\n", ". ", "。", " ")


class Chunk(NamedTuple):
    """`title` has the document's names, and the headings above the text or its page. `line` counts from 1."""

    title: str | None
    content: str
    line: int | None
    tags: list[str]


class _Section(NamedTuple):
    """`path` is the headings above the lines from `start` up to `end`."""

    path: str
    start: int
    end: int


def chunks(document: Document) -> list[Chunk]:
    names = [" ".join(tidy(name[: checks.MAX_NAME]).split()) for name in document.names[: checks.MAX_TAGS]]
    room = checks.MAX_NAME - len(", ".join(names)[:MAX_NAMES] + " > ")
    found = []
    for text, page in document.parts:
        lines = tidy(text).split("\n")
        whole = _Section(f"Page {page}" if page else "", 0, len(lines))
        sections = list(_sections(lines, room)) if document.is_markdown else [whole]
        if document.preface.strip():
            preface = document.preface.rstrip().split("\n")
            lines[: len(preface)] = preface
            sections[0] = sections[0]._replace(start=0)
        for path, start, end in sections:
            title = _title(names, path[-room:])
            for piece, line in _pieces("\n".join(lines[start:end]), start + 1):
                found.append(Chunk(title, piece, line if document.has_lines else None, document.tags))
    return found


def page_of(source: str | None, title: str | None) -> int | None:
    """The page of a PDF that a stored chunk is from."""
    page = re.search(r"(?:^| > )Page (\d+)$", title or "")
    return int(page[1]) if page and (source or "").lower().endswith(".pdf") else None


def tidy(text: str) -> str:
    # A no-break space after "#", which some keyboards slip in, would hide a heading.
    text = unicodedata.normalize("NFC", checks.UNSTORABLE.sub("", text)).replace("\xa0", " ")
    return "\n".join(line.rstrip() for line in text.split("\n"))


def _title(names: list[str], path: str) -> str | None:
    """The path, after each name by which a search would not yet find it."""
    known, missing = set(document_terms(path)), []
    for name in names:
        if terms := set(document_terms(re.sub("[-_]", " ", name))) - known:
            known |= terms
            missing.append(name)
    return " > ".join(filter(None, [", ".join(missing)[:MAX_NAMES], path])) or None


def _sections(lines: list[str], room: int) -> Iterator[_Section]:
    """A heading with only subsections lives on in their paths, or in the first one's text if there is no room."""
    tokens = MarkdownIt("commonmark").disable("inline").parse("\n".join(lines))
    headings: dict[int, str] = {}
    path, start, body, covered = "", 0, 0, 0
    for index, token in enumerate(tokens):
        if token.type != "heading_open" or token.level or not token.map:
            continue
        level = int(token.tag[1])
        if (
            any(lines[body : token.map[0]])
            or level <= max(headings, default=0)
            or _is_long(lines[start:body])
        ):
            yield _Section(path, start, token.map[0])
            covered = token.map[0]
        headings = {above: name for above, name in headings.items() if above < level}
        headings[level] = " ".join(tokens[index + 1].content.split())
        path = " > ".join(filter(None, headings.values()))
        start, body = token.map[0] if len(path) <= room else covered, token.map[1]
    yield _Section(path, start, len(lines))


def _is_long(heading: list[str]) -> bool:
    """Whether a heading is long enough to be a chunk of its own."""
    return sum(map(len, heading)) > checks.MAX_NAME // 6


def _pieces(text: str, line: int) -> Iterator[tuple[str, int]]:
    """Each piece and its first line. One that starts among a table's rows gets the table's header first."""
    tables = Tables(text)
    start = 0
    while start < len(text):
        header = tables.header_for(start)[:MAX_CHUNK]
        size = max(MAX_CHUNK - len(header) - 1, MAX_CHUNK // 2) if header else MAX_CHUNK
        end = start + size
        if end < len(text):
            cuts = ((text.rfind(mark, start + size // 4, end), mark) for mark in _BREAKS)
            end = next((cut + len(mark) for cut, mark in cuts if cut >= 0), end)
            end = tables.cut_outside_header(start, end)
        piece = text[start:end]
        if trimmed := piece.lstrip("\n").rstrip():
            yield f"{header}\n{trimmed}" if header else trimmed, line + len(piece) - len(piece.lstrip("\n"))
        line += piece.count("\n")
        start = end
