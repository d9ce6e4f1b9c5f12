"""Cuts a document into chunks: by heading, and then by paragraph to a size that an embedder takes in."""

import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import yaml
from markdown_it import MarkdownIt

from plait.memory import checks

MAX_CHUNK = 1_200
_FRONT_MATTER = re.compile(
    r"\s*+(?:---\n(?P<yaml>(?:(?:#.*)?\n)*+[\w\"' -]+:(?: .*)?\n(?:.*\n){0,200}?|)(?:---|\.\.\.)"
    r"|\+\+\+\n(?:.*\n){0,200}?\+\+\+)(?:\n|\Z)"
)
# From the best place for a cut to the worst.
_BREAKS = ("\n\n", "\n", ". ", "。", " ")


class Chunk(NamedTuple):
    """`title` is the path of headings above the text, and `line` counts from 1."""

    title: str | None
    content: str
    line: int
    tags: list[str]


def chunks(text: str, markdown: bool) -> list[Chunk]:
    # A no-break space after "#", which some keyboards slip in, would hide a heading.
    text = unicodedata.normalize("NFC", text).replace("\xa0", " ")
    text = "\n".join(line.rstrip() for line in text.split("\n"))
    tags: list[str] = []
    if front := _FRONT_MATTER.match(text):
        tags = _tags(front["yaml"] or "")
        text = "\n" * front[0].count("\n") + text[front.end() :]
    lines = text.split("\n")
    sections = _sections(text, lines) if markdown else [(None, 0, len(lines))]
    return [
        Chunk(title, piece, line, tags)
        for title, start, end in sections
        for piece, line in _pieces("\n".join(lines[start:end]), start + 1)
    ]


def _tags(front_matter: str) -> list[str]:
    try:
        # This loader leaves every value as text: a tag may be `no` or `2024`.
        fields = yaml.load(front_matter[: checks.MAX_CONTENT], yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        return []
    tags = fields.get("tags") if isinstance(fields, dict) else None
    listed = tags.split(",") if isinstance(tags, str) else tags if isinstance(tags, list) else []
    return checks.tags([tag.strip() for tag in listed if isinstance(tag, str) and tag.strip()])


def _sections(text: str, lines: list[str]) -> Iterator[tuple[str | None, int, int]]:
    """Each section's title, first line and end. A heading with only subsections lives on in their titles."""
    tokens = MarkdownIt("commonmark").disable("inline").parse(text)
    path: dict[int, str] = {}
    title, start, body = None, 0, 0
    for index, token in enumerate(tokens):
        if token.type != "heading_open" or token.level or not token.map:
            continue
        level = int(token.tag[1])
        if any(lines[body : token.map[0]]) or level <= max(path, default=0) or _is_long(lines[start:body]):
            yield title, start, token.map[0]
        path = {above: name for above, name in path.items() if above < level}
        path[level] = " ".join(tokens[index + 1].content.split())
        title = " > ".join(filter(None, path.values()))[-checks.MAX_NAME :] or None
        start, body = token.map
    yield title, start, len(lines)


def _is_long(heading: list[str]) -> bool:
    """Whether a heading could be cut from a title, which may hold six."""
    return sum(map(len, heading)) > checks.MAX_NAME // 6


def _pieces(text: str, line: int) -> Iterator[tuple[str, int]]:
    start = 0
    while start < len(text):
        end = start + MAX_CHUNK
        if end < len(text):
            cuts = ((text.rfind(mark, start + MAX_CHUNK // 4, end), mark) for mark in _BREAKS)
            end = next((cut + len(mark) for cut, mark in cuts if cut >= 0), end)
        piece = text[start:end]
        if trimmed := piece.lstrip("\n").rstrip():
            yield trimmed, line + len(piece) - len(piece.lstrip("\n"))
        line += piece.count("\n")
        start = end
