import asyncio
import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from plait.errors import InvalidArgument
from plait.memory import MemoryStore

texts = (
    st.lists(
        st.sampled_from(
            ["\n", "\r", " ", "> ", "# ", "-->", "<!-- plait-end {} -->", "```", "\x1a", "\u2028"]
        )
        | st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=4),
        max_size=5,
    )
    .map("".join)
    .filter(str.strip)
)


def files(folder):
    return {path.name: path.read_text() for path in Path(folder).iterdir()}


async def fill(store, tmp_path):
    ann = store.for_agent("a", "../Ann")
    await ann.start_agent_session("a")
    id = (await ann.with_idempotency("node").add("Lives in Paris", title="Home", tags=["place"]))["id"]
    await ann.add("Likes tea\n\n  with milk", namespace="shared")
    await ann.update(id, "Lives in Oslo")
    await ann.add("password=" + "hunter22", force_unsafe=True)
    await ann.log_event("note", "Asked about tea")
    await ann.scratch_set("plan", {"step": 1}, ttl_seconds=600)
    await ann.end_session("Fine")
    await ann.as_langgraph_store().aput(("shared", "a/b"), "", {"n": [1.5]}, index=False, ttl=10)
    await store.for_agent("a", "../ann").add("Another user")
    (tmp_path / "note.md").write_text("# Policy\nFive days")
    await store.index(tmp_path / "note.md", namespace="shared")


async def all_of(store):
    ann = store.for_agent("a", "../Ann")
    entries = (await ann.list())["items"]
    return [
        await store.owners(),
        entries,
        [await ann.history(entry["id"]) for entry in entries],
        [hit["id"] for hit in await ann.search("tea in Oslo")],
        await ann.sessions(),
        await ann.events(),
        await ann.scratch_list(),
        await ann.as_langgraph_store().aget(("shared", "a/b"), "", refresh_ttl=False),
        await ann.with_idempotency("node").add("Lives in Paris", title="Home", tags=["place"]),
    ]


async def test_export_and_import_move_a_whole_store_from_sqlite(store, embedder, tmp_path):
    async with MemoryStore(tmp_path / "source.db", embedder) as source:
        await fill(source, tmp_path)
        assert await source.export(tmp_path / "out") == 6
        assert await store.import_from(tmp_path / "out") == 6
        assert await store.import_from(tmp_path / "out") == 0
        assert await all_of(store) == await all_of(source)
    await store.export(tmp_path / "again")
    assert files(tmp_path / "again") == files(tmp_path / "out")
    assert any("> Likes tea\n>\n>   with milk\n" in text for text in files(tmp_path / "out").values())


@settings(max_examples=50)
@given(texts, texts, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.sampled_from(["\n", "\r\n"]))
@example("a \r\n\n", "-->", "utf-8", "\n")
def test_any_text_survives_an_export_that_an_editor_saved_again(content, name, encoding, newline):
    async def round_trip(folder):
        source, target = MemoryStore(":memory:", None), MemoryStore(":memory:", None)
        await source.unbound(name).add(content, title=name, tags=[name])
        await source.export(folder)
        for file, text in files(folder).items():
            Path(folder, file).write_text(text, encoding, newline=newline)
        assert await target.import_from(folder) == 1
        assert await target.unbound(name).list() == await source.unbound(name).list()

    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(round_trip(folder))


async def test_new_export_replaces_the_old_one_and_spares_other_files(quick, tmp_path):
    id = (await quick.add("doomed", namespace="gone"))["id"]
    (tmp_path / "README.md").write_text("mine")
    await quick.export(tmp_path)
    await quick.delete(id)
    await quick.export(tmp_path)
    assert "doomed" not in str(files(tmp_path))
    assert files(tmp_path)["README.md"] == "mine"
    assert await quick.import_from(tmp_path) == 0


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<!-- plait-end {} -->", "", "cut off"),
        ('"format": 2', '"format": 3', "newer release"),
        ("> second", "second", "line 6 is no heading"),
        ('"format": 2} -->', '"format": 3} -->\nA new kind of line', "newer release"),
        ("> second", "", "no text"),
        ("> second", "> second\n\n## Typed in\n> third", "heading on line 8 has no record"),
        ("> second", "> second\n#hashtag", "heading on line 7 has no record"),
        ('"tags": []', '"tags": 3', "line 5 is not valid .tags"),
        ('"tags": []', '"tags": [', "line 5 holds no JSON"),
        ("plait-entry", "plait-entri", "Did you mean 'entry'"),
    ],
)
async def test_damaged_export_is_named_and_nothing_is_imported(quick, tmp_path, old, new, message):
    await quick.add("first", namespace="a")
    await quick.add("second", namespace="b")
    await quick.export(tmp_path)
    (file,) = tmp_path.glob("entries_b_*")
    file.write_text(file.read_text().replace(old, new))
    target = MemoryStore(":memory:", None)
    with pytest.raises(InvalidArgument, match=f"{file.name}.*{message}"):
        await target.import_from(tmp_path)
    assert (await target.owners())["items"] == []


async def test_emptied_file_of_an_export_is_not_passed_over(quick, tmp_path):
    for namespace in ("one", "two"):
        await quick.add("note", namespace=namespace)
    await quick.export(tmp_path)
    next(tmp_path.glob("entries_two_*")).write_text("")
    with pytest.raises(InvalidArgument, match=r"Nothing was imported.*entries_two"):
        await MemoryStore(":memory:", None).import_from(tmp_path)


async def test_edited_quote_is_imported(quick, tmp_path):
    await quick.add("old text ")
    await quick.export(tmp_path)
    (file,) = tmp_path.glob("entries_*")
    file.write_text(file.read_text().replace("> old text", "> new text"))
    target = MemoryStore(":memory:", None)
    await target.import_from(file)
    assert [hit["content"] for hit in await target.search("text")] == ["new text"]


async def test_import_of_something_else_says_so(quick, tmp_path):
    (tmp_path / "note.md").write_text("a note")
    for name, message in [("", "holds no export"), ("note.md", "no export"), ("missing", "No such file")]:
        with pytest.raises(InvalidArgument, match=message):
            await quick.import_from(tmp_path / name)
