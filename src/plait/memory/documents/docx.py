"""Reads a Word document as Markdown, by way of HTML."""

import io
import re
from xml.etree import ElementTree
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

import mammoth

from plait.memory.documents import html, word_markup
from plait.memory.documents.document import MAX_EXPANDED_BYTES, MB, Document, Part, Unreadable, check_size

MAX_XML_BYTES = 30 * MB
# Word keeps both an encrypted document and one of its old format in this container.
_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"
_ENCRYPTED_MEMBER = 0x1


def read(data: bytes) -> Document:
    if data.startswith(_COMPOUND_FILE):
        raise Unreadable("It is encrypted, or in Word's old format. Save it as DOCX without a password.")
    with ZipFile(io.BytesIO(data)) as archive:
        parts = _xml_parts(archive)
    converted = mammoth.convert_to_html(
        _for_mammoth(parts),
        style_map="p[style-name='Title'] => h1:fresh",
        include_embedded_style_map=False,
        external_file_access=False,
        # This keeps a picture's description, and never opens the picture.
        convert_image=mammoth.images.img_element(lambda image: {}),
    )
    body = html.to_markdown(html.parse(converted.value))
    if not body.strip() and "<img" in converted.value:
        raise Unreadable("It has no text: it has only pictures, as from a scanner; run OCR on the file.")
    # mammoth leaves out the pages' headers and footers, where a letterhead is.
    header, footer = (
        html.to_markdown(html.paragraphs(_margin(parts, kind))) for kind in ("header", "footer")
    )
    properties = ElementTree.fromstring(parts.get("docProps/core.xml", b"<none/>"))
    return Document(
        parts=[Part(f"{header}\n\n{body}\n\n{footer}")],
        is_markdown=True,
        names=[properties.findtext("{*}title", "")],
    )


def _xml_parts(archive: ZipFile) -> dict[str, bytes]:
    """The archive's XML by name, once it is known to be within the limits."""
    members = archive.infolist()
    xml = [member for member in members if member.filename.lower().endswith((".xml", ".rels"))]
    check_size(sum(member.file_size for member in members), MAX_EXPANDED_BYTES, "It expands past")
    check_size(sum(member.file_size for member in xml), MAX_XML_BYTES, "Its XML expands past")
    if any(member.flag_bits & _ENCRYPTED_MEMBER for member in members):
        raise Unreadable("It is encrypted. Save a copy without the password.")
    # zipfile can't bound what the other methods expand to, and Word uses none of them.
    if any(member.compress_type not in (ZIP_STORED, ZIP_DEFLATED) for member in members):
        raise BadZipFile("it is compressed in a way that the format forbids")
    parts = {}
    for member in xml:
        with archive.open(member) as file:
            # Without a size, a member that understates its own would be expanded whole.
            parts[member.filename] = file.read(member.file_size)
        if b"<!ENTITY" in parts[member.filename].replace(b"\0", b""):
            raise BadZipFile("its XML declares entities, which the format forbids")
    return parts


def _for_mammoth(parts: dict[str, bytes]) -> io.BytesIO:
    """An archive of the XML alone, with the parts that hold text rewritten."""
    output, lists = io.BytesIO(), (parts.get("word/numbering.xml"), parts.get("word/styles.xml"))
    with ZipFile(output, "w") as archive:
        for name, xml in parts.items():
            holds_text = re.fullmatch(r"word/(document\d?|footnotes|endnotes)\.xml", name)
            archive.writestr(name, word_markup.rewritten(xml, *lists) if holds_text else xml)
    return output


def _margin(parts: dict[str, bytes], kind: str) -> list[str]:
    """The distinct paragraphs of the headers or of the footers, but for bare page numbers."""
    lines = [
        "".join(
            (item.text or "") if item.tag.endswith("}t") else " " * item.tag.endswith(("}tab", "}br"))
            for item in paragraph.iterfind(".//{*}r/*")
        ).strip()
        for name in sorted(parts)
        if re.fullmatch(rf"word/{kind}\d*\.xml", name)
        for paragraph in ElementTree.fromstring(parts[name]).iterfind(".//{*}p")
        # A paragraph that holds a text box is read by the paragraphs inside that.
        if paragraph.find(".//{*}p") is None
    ]
    return [line for line in dict.fromkeys(lines) if not re.fullmatch(r"\d{0,3}", line)]
