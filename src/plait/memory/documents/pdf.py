"""Reads the text of a PDF, page by page."""

import io
import logging
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pypdf import PageObject, PdfReader, apply_configuration
from pypdf.errors import LimitReachedError, PyPdfError
from pypdf.generic import ArrayObject, DictionaryObject, StreamObject

from plait.memory.documents.document import (
    MAX_EXPANDED_BYTES,
    MAX_TEXT,
    MB,
    Document,
    Part,
    Unreadable,
    check_size,
)
from plait.memory.documents.pdf_text import Pieces, with_whole_words

MAX_PAGES = 5_000
MAX_STREAM_BYTES = 10 * MB
MAX_OPERATIONS = 10_000_000
MAX_PAGE_OPERATIONS = 1_000_000
_STREAM_LIMITS: dict[str, Any] = {
    f"{kind}_maximum_output_length": MAX_STREAM_BYTES
    for kind in ("zlib", "lzw", "run_length", "brotli", "ascii85", "array_based_stream")
}
_SCANNED = "only pictures, as from a scanner; run OCR on the file"
_DAMAGED = "damaged content"

# pypdf logs each flaw that it works around, without the file's name. With no handler, those go to stderr.
logging.getLogger("pypdf").addHandler(logging.NullHandler())


def read(data: bytes) -> Document:
    try:
        with apply_configuration(jbig2dec_binary=None, **_STREAM_LIMITS):
            return _read(PdfReader(io.BytesIO(data)))
    except LimitReachedError as error:
        raise Unreadable(
            f"A stream in it expands past the limit of {MAX_STREAM_BYTES // MB} MB, "
            f"or its structure is past a limit of pypdf ({error})"
        ) from error


def _read(reader: PdfReader) -> Document:
    # A file that only forbids printing or editing opens with the empty password.
    if reader.is_encrypted and not reader.decrypt(""):
        raise Unreadable("It is encrypted. Save a copy without the password.")
    if len(reader.pages) > MAX_PAGES:
        raise Unreadable(f"It has {len(reader.pages):,} pages; the limit is {MAX_PAGES:,}.")
    _check_expansion(reader)
    document = Document(parts=[], is_markdown=False, names=_titles(reader))
    drawing, length = _Drawing(), 0
    for number, page in enumerate(reader.pages, 1):
        drawing.begin_page()
        pieces = Pieces()
        drawn = page.extract_text(visitor_operand_before=drawing.note, visitor_text=pieces.note)
        text = "\n".join([pieces.marked(drawn), *_filled_fields(page)])
        length += len(text)
        check_size(length, MAX_TEXT, "Its text is longer than")
        if text.strip():
            document.parts.append(Part(text, number))
        elif drawing.has_picture:
            document.unread_pages[number] = _SCANNED
        elif _is_damaged(page):
            document.unread_pages[number] = _DAMAGED
    if not document.parts:
        causes = " and ".join(sorted(set(document.unread_pages.values())))
        raise Unreadable(f"It has no text: its pages have {causes or 'none, or are scanned and need OCR'}.")
    texts = with_whole_words([part.text for part in document.parts])
    document.parts = [Part(text, part.page) for text, part in zip(texts, document.parts, strict=True)]
    return document


class _Drawing:
    """Watches the operations that draw the pages. A small file can repeat a part of a page without end."""

    def __init__(self) -> None:
        self.has_picture = False
        self._operations = self._before_page = 0

    def begin_page(self) -> None:
        self.has_picture = False
        self._before_page = self._operations

    def note(self, operator: bytes, *_: object) -> None:
        self.has_picture |= operator in (b"Do", b"INLINE IMAGE")
        self._operations += 1
        if self._operations - self._before_page > MAX_PAGE_OPERATIONS:
            raise Unreadable(f"A page takes over the limit of {MAX_PAGE_OPERATIONS:,} drawing operations.")
        if self._operations > MAX_OPERATIONS:
            raise Unreadable(f"Its pages take more than the limit of {MAX_OPERATIONS:,} drawing operations.")


def _check_expansion(reader: PdfReader) -> None:
    """Expand every stream that may hold text before any is parsed, which takes far longer."""
    size, seen = 0, set[int]()
    for page in reader.pages:
        for stream in (*_contents(page), *_forms(page, seen)):
            size += len(stream.get_data()) if isinstance(stream, StreamObject) else 0
            check_size(size, MAX_EXPANDED_BYTES, "It expands past")


def _contents(page: PageObject) -> list[Any]:
    contents = _get(page, "/Contents")
    if isinstance(contents, ArrayObject):
        return [item.get_object() for item in contents]
    return [contents] if "/Contents" in page else []


def _forms(owner: DictionaryObject, seen: set[int]) -> Iterator[StreamObject]:
    """The reusable drawings of a page, at any depth."""
    objects = _get(_get(owner, "/Resources"), "/XObject")
    for name in objects if isinstance(objects, DictionaryObject) else ():
        form = objects[name]
        if isinstance(form, StreamObject) and _get(form, "/Subtype") != "/Image" and id(form) not in seen:
            seen.add(id(form))
            yield form
            yield from _forms(form, seen)


def _is_damaged(page: PageObject) -> bool:
    """Whether a page's content is missing or can't be expanded. pypdf takes either for a blank page."""
    return any(
        # An empty stream takes a few bytes when it is compressed.
        not isinstance(stream, StreamObject) or (len(stream._data) > 20 and not stream.get_data())
        for stream in _contents(page)
    )


def _filled_fields(page: PageObject) -> Iterator[str]:
    """What was typed into a form, which is no part of the page's content."""
    annotations = _get(page, "/Annots")
    for annotation in annotations if isinstance(annotations, ArrayObject) else ():
        widget = annotation.get_object()
        field = widget if _get(widget, "/T") else _get(widget, "/Parent")
        if isinstance(value := _get(field, "/V"), str) and value.strip() and value != "/Off":
            yield f"{_get(field, '/TU') or _get(field, '/T')}: {value}"


def _titles(reader: PdfReader) -> list[str]:
    with suppress(PyPdfError):
        if reader.metadata and isinstance(title := reader.metadata.title, str):
            return [str(title)]
    return []


def _get(owner: object, key: str) -> Any:
    """A dictionary's value, with a reference followed. `get` would return the reference."""
    return owner[key] if isinstance(owner, DictionaryObject) and key in owner else None
