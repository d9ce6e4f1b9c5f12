import pytest
from hypothesis import given
from hypothesis import strategies as st

from plait.memory.documents.chunking import MAX_CHUNK, chunks
from plait.memory.documents.text import read

BODY = "# Care\nMist daily.\n## Winter\nKeep warm.\n"
MANY = ", ".join(f"nickname{n}" for n in range(60))


@pytest.mark.parametrize(
    ("name", "text", "query"),
    [
        ("Boston_fern-2024.md", BODY, "boston fern"),
        ("Fern.txt", "Mist daily.", "fern"),
        ("C++.md", "# C\nPointers.", "C++"),
        ("deep/index.md", BODY, "deep"),
        ("a.md", "---\ntitle: Boston fern\n---\n" + BODY, "fern"),
        ("a.md", "---\nAliases:\n  - Sword plant\n  - Nephrolepis\n---\n" + BODY, "nephrolepis"),
        ("a.md", f"---\naliases: [{MANY}]\n---\n" + BODY, "nickname59"),
        ("a.md", "---\ntitle: Boston fern\n---\n", "fern"),
        ("a.md", '+++\ntitle = "Boston fern"\n+++\n' + BODY, "fern"),
        ("a.md", "---\ntitle: Fern: a guide\n---\n" + BODY, "fern"),
        ("a.md", "---\ntitle: [[Fern]]\n---\n" + BODY, "fern"),
        ("a.md", "---\ndescription: Likes shade\n---\n" + BODY, "shade"),
        ("a.md", "---\nFrom: Nord Ltd\nOrder: 5512\n---\nDear Ines,", "5512"),
        ("a.txt", "---\nNord Ltd: Quay 4\n*Order 5512* is late: call us\n---\nDear Ines,", "5512"),
        ("a.md", "+++\nOrder 5512 is late\n+++\nDear Ines,", "5512"),
        ("n" * 200 + ".md", "# Fern\n## " + "long " * 30 + "\ntext", "fern"),
    ],
    ids=range(16),
)
async def test_note_is_found_by_each_of_its_names_and_all_of_its_text(quick, notes, name, text, query):
    (notes / name).write_text(text)
    (notes / "other.md").write_text("# C\nUnrelated.")
    await quick.index(notes)
    hits = await quick.search(query)
    assert {hit["source"] for hit in hits} == {str(notes / name)}
    assert all(len(hit["title"]) <= 256 for hit in hits)


async def test_title_has_each_name_once_and_other_fields_open_the_first_chunk(index):
    front = "---\ntitle: Care\naliases: [Fern, Sword plant]\ntags:\n- green\nbought: May\n---\n"
    found, _ = await index("fern.md", front + BODY)
    assert found == [
        ("fern, Sword plant > Care", "bought: May\n\n# Care\nMist daily."),
        ("fern, Sword plant > Care > Winter", "## Winter\nKeep warm."),
    ]


async def test_renamed_note_keeps_its_entries_and_is_found_by_its_new_name_only(keywords, notes):
    (notes / "fern.md").write_text(BODY)
    await keywords.index(notes)
    ids = {hit["id"] for hit in await keywords.search("fern")}
    (notes / "fern.md").rename(notes / "orchid.md")
    await keywords.index(notes)
    assert (len(ids), await keywords.search("fern")) == (2, [])
    assert {hit["id"] for hit in await keywords.search("orchid")} == ids


async def test_chunks_stored_without_names_gain_them_and_keep_their_ids(store, embedder, notes, monkeypatch):
    (notes / "fern.md").write_text(BODY)
    with monkeypatch.context() as first_release:
        first_release.setattr("plait.memory.documents.chunking._title", lambda names, path: path)
        await store.index(notes)
    before = {item["id"]: item["title"] for item in (await store.list())["items"]}
    embedder.seen.clear()
    await store.index(notes)
    assert len(embedder.seen) == len(before) == 2
    hits = await store.search("fern")
    assert {hit["id"]: hit["title"] for hit in hits} == {id: f"fern > {old}" for id, old in before.items()}


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("a.md", "| Room   | Seats |\n|:-------|------:|", "| room{} | 4 |"),
        ("a.md", "Room | Seats\n--- | ---", "room{} | 4"),
        ("a.md", "> | Room | Seats |\n> |-|-|", "> | room{} | 4 |"),
        ("a.md", "| Room | Seats |" + " more |" * 120 + "\n|" + "-|" * 122, "| room{} | 4 |"),
        ("a.txt", "Room     Seats\n-------  -----", "room{}   4"),
        ("a.rst", "+------+-------+\n| Room | Seats |\n+======+=======+", "| room{} | 4 |\n+------+-------+"),
    ],
    ids=range(6),
)
async def test_every_row_of_a_long_table_comes_with_its_header(quick, notes, name, header, row):
    rows = "\n".join(map(row.format, range(250)))
    text = f"{'Intro. ' * 168}\n\n{header}\n{rows}\n\n{'After. ' * 400}"
    (notes / name).write_text(text)
    await quick.index(notes)
    items = (await quick.list())["items"]
    assert sum(item["content"].count("room") for item in items) == 250
    for item in items:
        assert item["content"].count("Seats") == ("room" in item["content"])
        if "room" in item["content"] and "room0" not in item["content"]:
            assert item["content"].split("\n")[2] == text.split("\n")[item["line"] - 1]


@given(st.lists(st.sampled_from(["| A | B |\n|---|---|", "| cell | x |\n" * 70, "| cell " * 300, "", "# a"])))
def test_tables_stay_within_the_size_and_keep_every_cell(pieces):
    text = "\n".join(pieces)
    found = chunks(read(text, is_markdown=True))
    assert all(len(chunk.content) <= MAX_CHUNK for chunk in found)
    assert sum(chunk.content.count("cell") for chunk in found) == text.count("cell")
