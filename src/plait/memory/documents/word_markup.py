"""Rewrites the XML of a Word document, so that mammoth reads what it would drop, run together or renumber."""

from collections.abc import Iterator
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from plait.memory.documents.word_numbering import Numbering

# mammoth reads the children of a `smartTag`, and drops any element that it doesn't know.
_READ_AS = {
    **dict.fromkeys(("fldSimple", "dir", "bdo", "ruby", "rubyBase"), "smartTag"),
    "cr": "br",
    "ptab": "tab",
    "dstrike": "strike",
}
# A text box is stored twice, and the `Choice` is the copy that is not read.
_UNREAD = ("}Choice", "}del", "}moveFrom")


def rewritten(part: bytes, numbering: bytes | None, styles: bytes | None) -> bytes:
    """The body's or the notes' XML, given the parts that define its lists."""
    root = ElementTree.fromstring(part)
    w = root.tag[: root.tag.find("}") + 1]
    for element in root.iter():
        if name := _READ_AS.get(element.tag.removeprefix(w)):
            element.tag = w + name
        elif element.tag == f"{w}br":
            # As a page or column break, it would not part the words around it.
            element.attrib.clear()
    if numbering:
        counter = Numbering(
            w, ElementTree.fromstring(numbering), ElementTree.fromstring(styles or b"<none/>")
        )
        for paragraph in list(_paragraphs(root, w)):
            if (label := counter.label(paragraph)) is not None:
                _write_number(paragraph, label, w)
    return bytes(ElementTree.tostring(root, "utf-8"))


def _paragraphs(parent: Element, w: str) -> Iterator[Element]:
    for child in parent:
        if child.tag == f"{w}p" and child.find(f"{w}pPr/{w}rPr/{w}del") is None:
            yield child
        if len(child) and not child.tag.endswith(_UNREAD):
            yield from _paragraphs(child, w)


def _write_number(paragraph: Element, label: str, w: str) -> None:
    """Put the number in the text, and take the paragraph out of its list. Word's list 0 is no list."""
    run, no_list = Element(f"{w}r"), Element(f"{w}numPr")
    SubElement(run, f"{w}t").text = f"{label} "
    paragraph.insert(0, run)
    for name in ("ilvl", "numId"):
        SubElement(no_list, w + name, {f"{w}val": "0"})
    if (properties := paragraph.find(f"{w}pPr")) is not None:
        properties.insert(0, no_list)
