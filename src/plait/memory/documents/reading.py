"""Chooses a file's reader by its name, and says why a file can't be read."""

import stat
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from plait.decoding import decode
from plait.errors import InvalidArgument, MissingExtra, describe, needs_extra
from plait.memory.documents import text
from plait.memory.documents.document import MAX_FILE_BYTES, MAX_TEXT, Document, Unreadable, check_size
from plait.memory.export import markdown

_MARKDOWN = (".md", ".markdown", ".mdx")
_PLAIN = (".txt", ".text", ".rst")
# The module that reads each format of the `documents` extra.
_FORMATS = {".pdf": "pdf", ".docx": "docx", ".html": "html", ".htm": "html", ".xhtml": "html"}
SUFFIXES = (*_MARKDOWN, *_PLAIN, *_FORMATS)
# A file with such a name is the front page of its folder, which names its subject.
_FRONT_PAGES = ("index", "_index", "readme")


def read(file: Path, named_alone: bool) -> Document:
    """Read a file. One that the caller `named_alone` is read as text if it has no reader."""
    status, suffix = file.stat(), file.suffix.lower()
    if not stat.S_ISREG(status.st_mode):
        raise InvalidArgument("It is not a regular file.")
    kind = _FORMATS.get(suffix)
    check_size(status.st_size, MAX_FILE_BYTES if kind in ("pdf", "docx") else MAX_TEXT, "It is larger than")
    try:
        document = _convert(kind, file) if kind else _read_text(file)
    except MissingExtra as error:
        if not (named_alone and kind == "html"):
            raise Unreadable(str(error)) from error
        document = _read_text(file)
    name = f"{file.parent.name}/{file.stem}" if file.stem.lower() in _FRONT_PAGES else file.stem
    document.names.insert(0, name)
    return document


def _read_text(file: Path) -> Document:
    content = decode(file.read_bytes())
    if markdown.is_export(content):
        raise InvalidArgument("It is an export, which may hold private entries. Import it instead.")
    return text.read(content, is_markdown=file.suffix.lower() not in _PLAIN)


def _convert(kind: str, file: Path) -> Document:
    with needs_extra("documents", f"Reading {kind.upper()}"):
        reader: Callable[[bytes], Document] = import_module(f"{__package__}.{kind}").read
    data = file.read_bytes()
    try:
        document = reader(data)
    except InvalidArgument as error:
        raise Unreadable(str(error)) from error
    except RecursionError as error:
        raise Unreadable("It is nested too deeply to be read.") from error
    except Exception as error:
        # The libraries raise errors of many types for a damaged file.
        raise Unreadable(f"It is damaged, or is not {kind.upper()} ({describe(error):.200}).") from error
    check_size(sum(len(part.text) for part in document.parts), MAX_TEXT, "Its text is longer than")
    return document
