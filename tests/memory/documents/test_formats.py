import subprocess
import sys
import zlib
from zipfile import ZIP_BZIP2

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plait.graph import StateGraph
from plait.knowledge import LangchainKnowledgeSearchTool
from plait.memory import MemoryStore
from plait.memory.documents import html
from plait.testing import run_node
from tests.memory.documents.samples import SCAN, W, docx, encrypted, paragraph, pdf, shown, table

MB = 2**20
PAGE = """<!DOCTYPE html>
<html><head><meta charset="utf-8"><title>Shop
help</title><style>p { color: red }</style><script>track()</script></head>
<body><nav><a href="/">Home</a></nav><header>Café Nord</header><main>Est. 1990<!-- draft -->
<h1>Returns</h1><h2>Dead<b>line</b></h2>
<p>Send it <a href="https://example.com/a">back</a> in
30 days &amp; quote order_id. <img src="data:image/png;base64,AAAA" alt="A parcel"></p>
<p># not a heading</p></main></body></html>
"""
PAGE_CHUNKS = [
    ("faq, Shop help", "Café Nord\n\nEst. 1990"),
    (
        "faq, Shop help > Returns > Deadline",
        "## Deadline\n\nSend it back in 30 days & quote order_id.  A parcel\n\n\\# not a heading",
    ),
]
GOOD = {"pdf": pdf("Earlier text"), "docx": docx(paragraph("Earlier text")), "html": b"<p>Earlier text"}


async def test_pdf_is_cut_by_page_and_a_passage_names_its_file_and_page(index, quick, notes):
    data = pdf("Café opens at nine.", b"", b"/Form Do", form=shown("Dogs are welcome."), title="House rules")
    assert await index("Visit.PDF", data) == (
        [
            ("Visit, House rules > Page 1", "Café opens at nine."),
            ("Visit, House rules > Page 3", "Dogs are welcome."),
        ],
        [],
    )
    [passage] = await LangchainKnowledgeSearchTool(quick).search("dogs")
    assert [passage["metadata"][key] for key in ("source", "page", "line")] == [
        str(notes / "Visit.PDF"),
        3,
        None,
    ]
    assert (await quick.index(notes))["unchanged"] == 2


async def test_pdf_that_needs_no_password_to_open_is_read_with_its_form_fields(index):
    field = b"<< /Subtype /Widget /FT /Tx /T (Tenant) /V (Ines Okafor) >>"
    data = encrypted(pdf("Lease", annotations=field), "")
    assert await index("a.pdf", data) == ([("a > Page 1", "Lease\nTenant: Ines Okafor")], [])


async def test_pages_without_text_are_named_and_keep_what_they_had(index):
    await index("a.pdf", pdf("one", "two", "three", "four"))

    def pack(content):
        return b"\xff" * 40 if b"three" in content else zlib.compress(content)

    found, reasons = await index("a.pdf", pdf("first", SCAN, "three", b"", SCAN, pack=pack))
    assert sorted(found) == [("a > Page 1", "first"), ("a > Page 2", "two"), ("a > Page 3", "three")]
    assert reasons == [
        "The rest was indexed, but pages 2, 5 have only pictures, as from a scanner; run OCR on the file.",
        "The rest was indexed, but page 3 has damaged content.",
    ]


async def test_docx_is_cut_by_heading_and_keeps_its_letterhead_and_title(index):
    body = (
        paragraph("Leave", "Heading1") + paragraph("Sickness", "Heading2") + paragraph("Call by 9 &lt;b&gt;.")
    )
    parts = {
        "word/header1.xml": f"<w:hdr {W}>{paragraph('Nord Ltd')}</w:hdr>",
        "word/header2.xml": f"<w:hdr {W}>{paragraph('Nord Ltd')}</w:hdr>",
        "word/footer1.xml": f"<w:ftr {W}>{paragraph('VAT 4471')}{paragraph('2')}</w:ftr>",
        "docProps/core.xml": '<p xmlns:dc="http://purl.org/dc/elements/1.1/"><dc:title>Staff</dc:title></p>',
    }
    assert await index("hr.docx", docx(body, parts)) == (
        [
            ("hr, Staff", "Nord Ltd"),
            ("hr, Staff > Leave > Sickness", "## Sickness\n\nCall by 9 <b>.\n\nVAT 4471"),
        ],
        [],
    )
    assert await index("~$hr.docx", b"owner") == ([], [])


@pytest.mark.parametrize(
    "data",
    [
        *(PAGE.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252")),
        PAGE.replace("\n", "\r\n").encode(),
        PAGE.replace("utf-8", "gb18030").encode("gb18030"),
        PAGE.replace("utf-8", "gb18030").encode("utf-8-sig"),
        PAGE.replace("</p>", "").replace("</head>", "").encode(),
        b'<?xml version="1.0"?>' + PAGE.encode(),
    ],
    ids=range(10),
)
async def test_page_gives_the_same_chunks_however_it_was_saved(index, data):
    assert await index("faq.html", data) == (PAGE_CHUNKS, [])


@pytest.mark.parametrize(
    ("label", "encoding", "text"),
    [
        ("gb2312", "gbk", "朱镕基"),
        ("shift_jis", "cp932", "①髙橋"),
        ("euc-kr", "cp949", "똠방"),
        ("windows-874", "cp874", "สวัสดี"),
        ("iso-8859-9", "cp1254", "“şeker”"),
        ("windows-1251", "utf-8", "Привет"),
        ("windows-1251", "utf-16", "Привет"),
    ],
)
async def test_encodings_label_means_what_it_does_to_a_browser(index, label, encoding, text):
    assert await index("a.html", f"<meta charset={label}><p>{text}".encode(encoding)) == ([("a", text)], [])


async def test_typeset_words_and_numbers_in_a_pdf_are_read_as_they_were_written(index):
    lines = ["We pay reim-", "bursement for well-", "known costs.", "It is well known."]
    page = b"BT /Font 12 Tf 14 TL 50 700 Td %s " % b" ".join(b"(%s) '" % line.encode() for line in lines)
    page += b"(It costs $50) ' /Font 8 Tf (1) Tj /Font 12 Tf ( or $6) Tj /Font 12 Tf (0.) Tj ET"
    [(_, text)], _ = await index("a.pdf", pdf(page))
    assert text == "We pay reimbursement for well-known costs.\nIt is well known.\nIt costs $50^1 or $60."


def run(text, properties=""):
    return f"<w:r><w:rPr>{properties}</w:rPr><w:t>{text}</w:t></w:r>"


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        (f'{run("Dear ")}<w:fldSimple w:instr="MERGEFIELD name">{run("Ann")}</w:fldSimple>', "Dear Ann"),
        (f"<w:dir>{run('שלום')}</w:dir>", "שלום"),
        (f"<w:r><w:ruby><w:rt>{run('かん')}</w:rt><w:rubyBase>{run('漢')}</w:rubyBase></w:ruby></w:r>", "漢"),
        (f'{run("1")}<w:r><w:br w:type="page"/></w:r>{run("2")}<w:r><w:cr/></w:r>{run("3")}', "1\n2\n3"),
        (run("10") + run("3", '<w:vertAlign w:val="superscript"/>'), "10^3"),
        (run("90", "<w:dstrike/>") + run(" 50"), "~~90~~ 50"),
    ],
)
async def test_word_text_is_neither_lost_nor_run_together(index, markup, text):
    assert await index("a.docx", docx(f"<w:p>{markup}</w:p>")) == ([("a", text)], [])


async def test_word_headings_and_clauses_have_the_numbers_that_word_shows(index):
    def numbered(list_id, depth):
        return f'<w:pPr><w:numPr><w:ilvl w:val="{depth}"/><w:numId w:val="{list_id}"/></w:numPr></w:pPr>'

    def clause(text, depth, list_id=1):
        return f"<w:p>{numbered(list_id, depth)}{run(text)}</w:p>"

    forms = [
        ("decimal", "%1."),
        ("decimal", "%1.%2"),
        ("lowerLetter", "(%3)"),
        ("upperRoman", "%4"),
        ("bullet", "o"),
    ]
    levels = "".join(
        f'<w:lvl w:ilvl="{n}"><w:start w:val="1"/><w:numFmt w:val="{form}"/><w:lvlText w:val="{text}"/></w:lvl>'
        for n, (form, text) in enumerate(forms)
    )
    parts = {
        "word/numbering.xml": f"""<w:numbering {W}><w:abstractNum w:abstractNumId="0">{levels}</w:abstractNum>
            <w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num><w:num w:numId="2"><w:abstractNumId w:val="0"/>
            <w:lvlOverride w:ilvl="3"><w:startOverride w:val="9"/></w:lvlOverride></w:num></w:numbering>""",
        "word/styles.xml": f"""<w:styles {W}><w:style w:type="paragraph" w:styleId="Heading1">
            <w:name w:val="heading 1"/>{numbered(1, 0)}</w:style></w:styles>""",
    }
    body = [
        *(paragraph("Scope", "Heading1"), clause("All", 1), paragraph("Fees", "Heading1"), clause("Due", 1)),
        *(paragraph("A remark"), clause("Late", 1), clause("first", 2), clause("second", 2)),
        *(clause("nine", 3, 2), clause("ten", 3, 2), clause("point", 4)),
    ]
    [(first, _), (second, text)], _ = await index("a.docx", docx("".join(body), parts))
    assert (first, second) == ("a > 1. Scope", "a > 2. Fees")
    *lines, bullet = text.split("\n\n")[1:]
    assert lines == ["2.1 Due", "A remark", "2.2 Late", "(a) first", "(b) second", "IX nine", "X ten"]
    assert bullet.startswith("* ")


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        ("€50<sup>1</sup> for 10<sup>-3</sup> g of H<sub>2</sub>O", "€50^1 for 10^-3 g of H2O"),
        ("<nav><!-- menu --><table><caption>Home</table></nav>Text", "Text"),
        ("<table><!-- head --><tr><td>A</table>", "| A |\n| --- |"),
        ("<nav><a href=/>Home</a><p>" + "Text" * 60, "Home\n\n" + "Text" * 60),
        ("<ol start=²><li>Text</ol>", "1. Text"),
        ("<strike>90</strike> 50", "~~90~~ 50"),
        ("<a href=a>One</a><a href=b>Two</a>", "One Two"),
        ("<ruby>漢<rt>かん</rt>字<rt>じ</rt></ruby>", "漢字"),
        ("<math alttext=1/2><mfrac><mn>1</mn><mn>2</mn></mfrac></math>", "1/2"),
        ("<h1>Install<a href=#install>¶</a></h1>Run it", "# Install\n\nRun it"),
        ("<pre>```\n# code</pre>", "````\n```\n# code\n````"),
        (
            "<table><tr><td colspan=2>Fees<tr><th>A<th>B<tr><td>1<td>2</table>",
            "Fees\n\n| A | B |\n| --- | --- |\n| 1 | 2 |",
        ),
    ],
)
async def test_page_reads_as_a_browser_shows_it(index, markup, text):
    [(_, found)], _ = await index("a.html", markup)
    assert found == text


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        ("<ul><li>a<li>b<ol><li>c<li>d</ol><li>e</ul>", "* a\n* b\n  1. c\n  2. d\n* e"),
        (
            "<table><caption>Fees<colgroup><col><thead><tr><th>A<th>B<tbody><tr><td>1|2<td><p>3<p>4</table>",
            "Fees\n\n| A | B |\n| --- | --- |\n| 1\\|2 | 3  4 |",
        ),
        (
            "<table><tr><td>A<td>B<td>C<tr><td rowspan=2>x<td>1<td rowspan=9>z<tr><td>2</table>",
            "| A | B | C |\n| --- | --- | --- |\n| x | 1 | z |\n| x | 2 | z |",
        ),
        ("<table><tr><td>Menu<td><h1>a</h1>Text</table>", "# a\n\nText"),
    ],
)
async def test_lists_and_tables_keep_their_shape_without_end_tags(index, markup, text):
    found, _ = await index("a.htm", markup)
    assert found[-1][1] == text


@given(
    st.lists(
        st.sampled_from(
            [
                "<p>",
                "</p>",
                "<li>",
                "<ul>",
                "<table>",
                "</table>",
                "<tr>",
                "<td>",
                "<th>",
                "<caption>",
                "<h1>",
                "</h1>",
                "<b>",
                "<pre>",
                "<dt>",
                "<br>",
                "<!-- remark -->",
                "word",
            ]
        ),
        max_size=25,
    )
)
def test_no_arrangement_of_tags_loses_or_repeats_text(pieces):
    [part] = html.read("".join(pieces).encode()).parts
    assert part.text.count("word") == pieces.count("word")


@pytest.mark.parametrize("kind", ["docx", "html"])
async def test_long_table_in_a_document_keeps_its_header(index, kind):
    rows = [("Room", "Seats"), *((f"room{n}", str(n)) for n in range(300))]
    markup = "<table>" + "".join(f"<tr><td>{room}<td>{seats}" for room, seats in rows)
    found, _ = await index(f"a.{kind}", docx(table(rows)) if kind == "docx" else markup)
    assert len(found) > 3
    assert all(content.startswith("| Room | Seats |\n| --- | --- |\n| room") for _, content in found)


@pytest.mark.parametrize(
    ("kind", "make", "cause"),
    [
        ("pdf", lambda: pdf(SCAN, SCAN), "run OCR"),
        ("pdf", lambda: encrypted(GOOD["pdf"], "open sesame"), "encrypted"),
        ("pdf", lambda: GOOD["pdf"][:300], "damaged"),
        ("pdf", lambda: b"", "damaged"),
        ("pdf", lambda: pdf("text", pack=lambda _: b"\xff" * 40), "damaged"),
        ("pdf", lambda: bytes(50 * MB + 1), "larger than the limit of 50 MB"),
        ("pdf", lambda: pdf(b" " * 11 * MB), "expands past the limit of 10 MB"),
        ("pdf", lambda: pdf("text", b"/Form Do", form=b" " * 11 * MB), "expands past the limit of 10 MB"),
        ("pdf", lambda: pdf(*[b" " * 9 * MB] * 12), "expands past the limit of 100 MB"),
        ("pdf", lambda: pdf(*["text"] * 5001), "the limit is 5,000"),
        ("pdf", lambda: pdf(b"/Form Do " * 4000, form=b"q Q " * 2000), "1,000,000 drawing operations"),
        ("docx", lambda: b"\xd0\xcf\x11\xe0" + bytes(600), "encrypted"),
        ("docx", lambda: GOOD["docx"][:-30], "damaged"),
        ("docx", lambda: docx("<w:p>"), "damaged"),
        ("docx", lambda: docx(" " * 31 * MB), "expands past the limit of 30 MB"),
        ("docx", lambda: docx("", {"word/media/a.png": bytes(101 * MB)}), "expands past the limit of 100 MB"),
        ("docx", lambda: docx(paragraph("text"), method=ZIP_BZIP2), "compressed"),
        ("docx", lambda: docx(paragraph("&a;"), prolog='<!DOCTYPE d [<!ENTITY a "b">]>'), "entities"),
        ("html", lambda: bytes(range(256)), "binary"),
        ("html", lambda: b" " * (10 * MB + 1), "larger than the limit of 10 MB"),
        ("html", lambda: "<div>" * 5000, "more than 200 deep"),
        ("html", lambda: "<table><tr>" + "<td colspan=1000>" * 200, "100,000 cells"),
        ("html", lambda: "<meta charset=klingon>text", "'klingon'"),
        ("html", lambda: "<div id=app></div><script>start()</script>", "scripts"),
    ],
)
async def test_bad_document_is_named_and_loses_nothing(index, quick, notes, kind, make, cause):
    before, _ = await index(f"a.{kind}", GOOD[kind])
    (notes / "z.md").write_text("neighbour")
    found, [reason] = await index(f"a.{kind}", make())
    assert cause in reason
    assert found == before
    assert [content for _, content in found] == ["Earlier text"]
    assert await quick.search("neighbour")


async def test_document_with_a_credential_is_not_stored(index):
    found, [reason] = await index("a.pdf", pdf("password = " + "hunter22"))
    assert (found, "credential" in reason) == ([], True)


async def test_linked_picture_is_described_and_never_opened(index, tmp_path, monkeypatch):
    (outside := tmp_path / "outside.png").write_text("private")
    monkeypatch.setattr("mammoth.docx.files.Files.open", lambda *_: pytest.fail("A link was followed."))
    base = "http://schemas.openxmlformats.org"
    picture = f"""<w:p><w:r><w:drawing><inline xmlns="{base}/drawingml/2006/wordprocessingDrawing">
        <docPr descr="Floor plan"/><graphic xmlns="{base}/drawingml/2006/main"><graphicData>
        <pic xmlns="{base}/drawingml/2006/picture"><blipFill><blip xmlns="{base}/drawingml/2006/main"
        xmlns:r="{base}/officeDocument/2006/relationships" r:link="r1"/></blipFill></pic>
        </graphicData></graphic></inline></w:drawing></w:r></w:p>"""
    links = f"""<Relationships xmlns="{base}/package/2006/relationships">
        <Relationship Id="r1" Type="image" Target="{outside}" TargetMode="External"/></Relationships>"""
    parts = {"word/_rels/document.xml.rels": links}
    assert await index("a.docx", docx(picture, parts)) == ([("a", "Floor plan")], [])
    _, [reason] = await index("a.docx", docx(picture.replace("Floor plan", ""), parts))
    assert "run OCR" in reason


def test_without_the_extra_documents_are_named_and_text_is_indexed(notes):
    for kind, data in {**GOOD, "md": b"text"}.items():
        (notes / f"a.{kind}").write_bytes(data)
    program = """
import asyncio, sys
sys.modules.update(dict.fromkeys(["pypdf", "mammoth", "markdownify", "bs4"]))
from plait.memory import MemoryStore
store = MemoryStore(":memory:", None)
report = asyncio.run(store.index("."))
print(report["added"], [".[documents]" in item["reason"] for item in report["skipped"]])
print(asyncio.run(store.index("a.html"))["added"])
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=notes, capture_output=True, text=True)
    assert done.stdout == "1 [True, True, True]\n1\n", done.stderr


async def test_knowledge_node_cites_the_page(tmp_path):
    (tmp_path / "terms.pdf").write_bytes(pdf(shown("Welcome to the shop."), shown("Refunds take five days.")))
    async with MemoryStore(":memory:", embedder=None) as store:
        await store.index(tmp_path / "terms.pdf", namespace="shared")
        graph = StateGraph().add_knowledge_node("search", "refunds", LangchainKnowledgeSearchTool(store))
        cited = (await run_node("search", graph=graph)).update["last_response"]
    assert cited.endswith("terms.pdf (terms > Page 2)\nRefunds take five days.")
