"""Reads an HTML page as Markdown."""

import re
from collections.abc import Iterable
from html import escape
from typing import Any

import webencodings
from bs4 import BeautifulSoup, Tag
from bs4.dammit import EncodingDetector
from bs4.element import PreformattedString
from markdownify import ATX, MarkdownConverter

from plait.decoding import decode
from plait.memory.documents.document import Document, Part, Unreadable

MAX_DEPTH = 200
MAX_MERGED_CELLS = 100_000
# markdownify takes quadratic time to number a list.
_MAX_NUMBERED = 1_000
# The characters outside its links that any menu may have.
_MENU_LABELS = 200

_CELLS = ("td", "th")
_ROW_GROUPS = ("thead", "tbody", "tfoot")
_HEADINGS = ("h1", "h2", "h3", "h4", "h5", "h6")
# markdownify would run the words of these together.
_OTHER_BLOCKS = (
    *("address", "aside", "button", "center", "details", "fieldset", "figure", "footer", "form", "header"),
    *("legend", "main", "nav", "option", "summary", "textarea"),
)
# Neighbours of these kinds have a gap that only their style or position makes.
_SET_APART = ("a", "label", "text")
_PERMALINKS = ("¶", "#", "§", "\u200b", "🔗")
_BLOCKS = ("p", "div", "ul", "ol", "dl", "pre", "table", "blockquote", "section", "article", *_HEADINGS)
# For a start tag: the open elements that it ends, and those beyond which it ends none.
_IMPLIED_ENDS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    **dict.fromkeys(_BLOCKS, (("p",), ("table", "button"))),
    **dict.fromkeys(("dt", "dd"), (("dt", "dd"), ("dl", "table"))),
    **dict.fromkeys(_CELLS, (_CELLS, ("table",))),
    **dict.fromkeys(_ROW_GROUPS, ((*_ROW_GROUPS, "tr", "caption", "colgroup"), ("table",))),
    "tr": (("tr", "caption", "colgroup"), ("table",)),
    "li": (("li",), ("ul", "ol", "menu", "table")),
    "option": (("option",), ("select",)),
}
# At the start of a line, these would make a heading, or hide the headings after them.
_MARKUP = re.compile(r"^(?=#{1,6} |```|~~~|[=-]+$|<(?:[!?]|script|pre|style|textarea))")


def read(data: bytes) -> Document:
    page = parse(_decode(data))
    titles = [title.get_text() for title in page.find_all("title") if not title.find_parent("svg")]
    has_script = page.find("script") is not None
    text = to_markdown(page)
    if has_script and not text.strip():
        raise Unreadable("It has no text until its scripts run. Save it from a browser as a complete page.")
    return Document(parts=[Part(text)], is_markdown=True, names=titles[:1])


def parse(markup: str) -> BeautifulSoup:
    # In an element, short text is not mistaken for a file's name, nor XHTML for XML.
    return _Page(f"<html>{markup}", "html.parser")


def paragraphs(lines: Iterable[str]) -> BeautifulSoup:
    return parse("".join(f"<p>{escape(line)}</p>" for line in lines))


def to_markdown(page: BeautifulSoup) -> str:
    """The page's text with its headings, lists and tables. It changes `page`."""
    # One pass after another, since each takes nodes out of the page that the next must not meet.
    for node in list(page.descendants):
        if isinstance(node, PreformattedString):
            node.replace_with("")
    for change in (_drop_unread, _simplify):
        for tag in page.find_all():
            change(tag)
    _split_merged_cells(page)
    converter = _Converter(
        heading_style=ATX,
        table_infer_header=True,
        wrap=True,
        wrap_width=None,
        # Addresses would crowd out the text, and emphasis inside a word would split it.
        strip=["a", "b", "strong", "i", "em", "video"],
    )
    return converter.convert_soup(page)


def _decode(data: bytes) -> str:
    """The text, in the encoding that a browser takes its label for. `decode` knows the Unicode and Western ones."""
    declared = EncodingDetector.find_declared_encoding(data, is_html=True) or "utf-8"
    encoding = webencodings.lookup(declared)
    # An editor that saves a page as UTF-8 leaves its old label in it.
    is_utf8 = not data.isascii() and data.decode(errors="ignore").encode() == data
    if is_utf8 or re.search("utf|1252", encoding.name if encoding else declared):
        return decode(data)
    try:
        return str(encoding.codec_info.decode(data)[0]) if encoding else data.decode(declared)
    except (LookupError, UnicodeError):
        raise Unreadable(
            f"It can't be read as {declared!r:.40}, which it declares. Save it as UTF-8."
        ) from None


class _Page(BeautifulSoup):
    """Adds the end tags that HTML lets a page leave out. Python's parser would nest those elements."""

    def handle_starttag(self, name: str, *args: Any, **kwargs: Any) -> Tag | None:
        if name in _IMPLIED_ENDS:
            ends, bounds = _IMPLIED_ENDS[name]
            for tag in self.tagStack[::-1]:
                if tag.name in bounds:
                    break
                if tag.name in ends:
                    self.handle_endtag(tag.name)
        if len(self.tagStack) > MAX_DEPTH:
            raise Unreadable(f"Its elements are nested more than {MAX_DEPTH} deep.")
        return super().handle_starttag(name, *args, **kwargs)


class _Converter(MarkdownConverter):
    def escape(self, text: str, parent_tags: set[str]) -> str:
        if parent_tags.intersection(_CELLS):
            return text.replace("|", r"\|")
        return text if parent_tags.intersection(_HEADINGS) else _MARKUP.sub(r"\\", text)

    def convert_sup(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        # Or else 10 to the power of 3, and a price with a footnote, would read as other numbers.
        return f"^{text}" if re.match(r"[-+\u2212]?\d", text) else text

    def convert_pre(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
        code = text.strip("\n")
        return f"\n\n{fence}\n{code}\n{fence}\n\n" if code else ""

    def convert_img(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        description = " ".join(str(el.get("alt", "")).split())
        return f" {self.escape(description, parent_tags)} " if description else ""


def _drop_unread(tag: Tag) -> None:
    is_permalink = tag.name == "a" and str(tag.get("href"))[:1] == "#" and tag.string in _PERMALINKS
    if is_permalink or _is_menu(tag) or tag.name in ("title", "template", "rt", "rp"):
        tag.clear()
    elif tag.name == "math":
        tag.string = str(tag.get("alttext") or tag.get_text(" "))


def _is_menu(tag: Tag) -> bool:
    """A `nav` whose end tag is missing holds the rest of the page, and is no menu."""
    if not (tag.name == "nav" or tag.get("role") == "navigation") or tag.find(["main", "article", "h1"]):
        return False
    whole, links = len(tag.get_text(strip=True)), sum(len(a.get_text(strip=True)) for a in tag.find_all("a"))
    return whole - links <= max(links, _MENU_LABELS)


def _simplify(tag: Tag) -> None:
    for name in ("start", "colspan"):
        # markdownify fails on a digit that is no number, such as "²".
        if not str(tag.get(name, "")).isascii():
            del tag[name]
    if tag.name == "strike":
        tag.name = "s"
    elif tag.name in _SET_APART and getattr(tag.next_sibling, "name", None) == tag.name:
        tag.append(" ")
    elif tag.name in _OTHER_BLOCKS:
        tag.name = "div"
    elif tag.name == "ol" and len(tag.find_all("li", recursive=False)) > _MAX_NUMBERED:
        tag.name = "ul"
    elif tag.name == "table" and (tag.get("role") == "presentation" or tag.find(["table", "h1", "h2"])):
        # It lays out the page. As a table, each of its cells would become one line.
        for part in (tag, *_own(tag, ["tr", *_CELLS])):
            part.name = "div"
    elif tag.name == "table":
        # markdownify finds the header only in a table that has nothing but rows.
        rows = tag.find_all("tr")
        if len(rows) > 1 and len(cells := rows[0].find_all(_CELLS)) == 1 and _span(cells[0], "colspan") > 1:
            # A title across the table is no header.
            rows.pop(0).name, cells[0].name = "div", "caption"
        for caption in tag.find_all("caption"):
            caption.name = "p"
            tag.insert_before(caption)
        body = Tag(name="tbody")
        body.extend(rows)
        if stray := tag.get_text(" ", strip=True):
            tag.insert_before(stray)
        tag.clear()
        tag.append(body)


def _own(table: Tag, names: list[str]) -> list[Tag]:
    """A table's elements, without those of the tables inside it."""
    return [tag for tag in table.find_all(names) if tag.find_parent("table") is table]


def _split_merged_cells(page: BeautifulSoup) -> None:
    """Repeat a cell in each row that it spans, so that every value stays under its column's name."""
    merged = 0
    for table in page.find_all("table"):
        rows = table.find_all("tr")
        from_above: list[dict[int, Tag]] = [{} for _ in rows]
        for number, row in enumerate(rows):
            column, spanning, cells = 0, from_above[number], []
            for cell in row.find_all(_CELLS):
                while column in spanning:
                    cells.append(spanning.pop(column))
                    column += _span(cells[-1], "colspan")
                below = from_above[number + 1 : number + _span(cell, "rowspan")]
                merged += (len(below) + 1) * _span(cell, "colspan") - 1
                if merged > MAX_MERGED_CELLS:
                    raise Unreadable(f"Its tables merge more than the limit of {MAX_MERGED_CELLS:,} cells.")
                text = cell.get_text(" ")[:100] if below else ""
                for later in below:
                    later[column] = page.new_tag("td", colspan=str(_span(cell, "colspan")), string=text)
                cells.append(cell)
                column += _span(cell, "colspan")
            if len(cells) > len(row.find_all(_CELLS)) or spanning:
                row.extend([*cells, *(spanning[column] for column in sorted(spanning))])


def _span(cell: Tag, attribute: str) -> int:
    value = str(cell.get(attribute, ""))
    return max(int(value), 1) if re.fullmatch("[0-9]{1,9}", value) else 1
