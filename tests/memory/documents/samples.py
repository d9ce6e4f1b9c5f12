"""Makes PDF and DOCX files."""

import io
import zlib
from zipfile import ZIP_DEFLATED, ZipFile

from pypdf import PdfWriter

SCAN = b"/Picture Do"
W = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'


def shown(text):
    return b"BT /Font 12 Tf 50 700 Td (%s) Tj ET" % text.encode("cp1252")


def stream(packed, entries=b""):
    return b"<< %s /Filter /FlateDecode /Length %d >>\nstream\n%s\nendstream" % (entries, len(packed), packed)


def pdf(*pages, title="", form=b"", annotations=b"", pack=zlib.compress):
    """A page is text, or the bytes of its content stream, in which `/Form Do` draws `form`."""
    resources = b"/Resources << /Font << /Font 3 0 R >> /XObject << /Picture 4 0 R /Form 5 0 R >> >>"
    kids = b" ".join(b"%d 0 R" % (7 + 2 * n) for n in range(len(pages)))
    objects = [
        b"<< /Type /Catalog /Pages 2 0 R >>",
        b"<< /Type /Pages /Kids [%s] /Count %d /MediaBox [0 0 595 842] >>" % (kids, len(pages)),
        b"<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >>",
        stream(zlib.compress(b"\0"), b"/Subtype /Image /Width 1 /Height 1 /BitsPerComponent 8"),
        stream(zlib.compress(form), b"/Subtype /Form /BBox [0 0 595 842] " + resources),
        b"<< /Title (%s) >>" % title.encode(),
    ]
    for page in pages:
        entries = (resources, annotations, len(objects) + 2)
        objects.append(b"<< /Type /Page /Parent 2 0 R %s /Annots [%s] /Contents %d 0 R >>" % entries)
        objects.append(stream(pack(shown(page) if isinstance(page, str) else page)))
    data, table = b"%PDF-1.7\n", b"xref\n0 %d\n0000000000 65535 f \n" % (len(objects) + 1)
    for number, body in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(data)
        data += b"%d 0 obj\n%s\nendobj\n" % (number, body)
    trailer = b"trailer\n<< /Size %d /Root 1 0 R /Info 6 0 R >>\n" % (len(objects) + 1)
    return data + table + trailer + b"startxref\n%d\n%%%%EOF\n" % len(data)


def encrypted(data, password):
    writer, output = PdfWriter(clone_from=io.BytesIO(data)), io.BytesIO()
    writer.encrypt(password, "owner", algorithm="AES-128")
    writer.write(output)
    return output.getvalue()


def paragraph(text, style="Normal"):
    return f'<w:p><w:pPr><w:pStyle w:val="{style}"/></w:pPr><w:r><w:t>{text}</w:t></w:r></w:p>'


def table(rows):
    cells = ("".join(f"<w:tc>{paragraph(cell)}</w:tc>" for cell in row) for row in rows)
    return f"<w:tbl>{''.join(f'<w:tr>{row}</w:tr>' for row in cells)}</w:tbl>"


def docx(body, parts=None, prolog="", method=ZIP_DEFLATED):
    output = io.BytesIO()
    with ZipFile(output, "w", method, compresslevel=1) as archive:
        archive.writestr("word/document.xml", f"{prolog}<w:document {W}><w:body>{body}</w:body></w:document>")
        for name, content in (parts or {}).items():
            archive.writestr(name, content)
    return output.getvalue()
