import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plait.errors import InvalidArgument
from plait.memory.documents.chunking import MAX_CHUNK, chunks
from plait.memory.documents.text import read

GUIDE = """\
Read this first.

# Café guide

## Refunds
They take five days – “always”.

```sh
# not a heading
```

Opening hours
-------------
Nine to five.

## Still to write
"""
CHUNKS = [
    ("guide", "Read this first.", 1),
    ("Café guide > Refunds", "## Refunds\nThey take five days – “always”.\n\n```sh\n# not a heading\n```", 5),
    ("Café guide > Opening hours", "Opening hours\n-------------\nNine to five.", 12),
    ("Café guide > Still to write", "## Still to write", 16),
]


async def stored(memory, *fields):
    items = sorted((await memory.list())["items"], key=lambda entry: (entry["source"], entry["line"]))
    return [tuple(entry[field] for field in fields) for entry in items]


def counts(report):
    return report["added"], report["unchanged"], report["removed"]


@pytest.mark.parametrize(
    "data",
    [
        *(GUIDE.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")),
        *(GUIDE.replace("\n", end).encode() for end in ("\r\n", "\r", "\r\r\n", " \n")),
        GUIDE.replace("é", "e\u0301").encode(),
        GUIDE.replace(" ", "\xa0").encode(),
        GUIDE.encode().replace("é".encode(), b"\xe9") + b"\x1a",
    ],
    ids=range(13),
)
async def test_file_gives_the_same_chunks_however_it_was_saved(quick, notes, data):
    (notes / "guide.MD").write_bytes(data)
    await quick.index(notes)
    assert await stored(quick, "title", "content", "line") == CHUNKS


@pytest.mark.parametrize(
    ("front", "tags"),
    [
        ("---\n# comment\ntitle: Guide\ntags: [shop, 2024, no]\n---\n", ["shop", "2024", "no"]),
        ("---\ntags: a, b\n...\n", ["a", "b"]),
        ("---\n---\n", []),
        ('+++\ntitle = "Guide"\n+++\n', []),
    ],
)
async def test_front_matter_of_only_names_and_tags_gives_no_text(quick, notes, front, tags):
    (notes / "guide.md").write_text(front + GUIDE)
    await quick.index(notes)
    expected = [(title, text, line + front.count("\n"), tags) for title, text, line in CHUNKS]
    assert await stored(quick, "title", "content", "line", "tags") == expected


@given(st.lists(st.sampled_from(["# a", "## b", "```", "", "text", "===", "word " * 200, "字" * 1500])))
def test_chunks_are_small_point_at_their_line_and_lose_no_text(lines):
    found = chunks(read("\n".join(lines), is_markdown=True))
    for chunk in found:
        assert 0 < len(chunk.content) <= MAX_CHUNK
        assert chunk.content.split("\n")[0] in lines[chunk.line - 1]
    for word in ("字", "word"):
        lost = "".join(lines).count(word) - sum(chunk.content.count(word) for chunk in found)
        assert lost == 0


async def test_only_what_changed_is_redone_and_nothing_stale_is_left(store, embedder, notes):
    (notes / "a.md").write_text("# One\nalpha\n# Two\nbeta")
    (notes / "deep/b.txt").write_text("# gamma\n# delta")
    (notes / "c.md").write_text("epsilon")
    calls = []
    assert counts(await store.index(notes, progress=lambda *args: calls.append(args))) == (4, 0, 0)
    assert calls == [(1, 3), (2, 3), (3, 3)]
    before = await store.list()
    assert counts(await store.index(notes)) == (0, 4, 0)
    assert await store.list() == before

    embedder.seen.clear()
    (notes / "a.md").write_text("# One\nchanged\ntext\n# Two\nbeta")
    (notes / "deep/b.txt").rename(notes / "moved.txt")
    (notes / "c.md").unlink()
    assert counts(await store.index(notes)) == (1, 2, 2)
    hits = await store.search("anything")
    assert embedder.seen == ["a > One\n# One\nchanged\ntext", "moved\n# gamma\n# delta"]
    assert sorted((Path(hit["source"]).name, hit["line"], hit["content"]) for hit in hits) == [
        ("a.md", 1, "# One\nchanged\ntext"),
        ("a.md", 4, "# Two\nbeta"),
        ("moved.txt", 1, "# gamma\n# delta"),
    ]


async def test_moved_folder_keeps_its_chunks_and_leaves_none_behind(store, embedder, notes):
    (notes / "a.md").write_text("# One\nalpha\n# Two\nbeta")
    for name in ("b.md", "deep/b.md"):
        (notes / name).write_text("gamma")
    await store.index(notes)
    before, moved = await stored(store, "id"), notes.rename(notes.with_name("moved"))
    embedder.seen.clear()
    assert counts(await store.index(moved)) == (0, 4, 0)
    assert (sorted(await stored(store, "id")), embedder.seen) == (sorted(before), [])
    assert all(Path(source).exists() for (source,) in await stored(store, "source"))


async def test_file_that_is_missing_elsewhere_loses_no_chunk_to_one_that_differs(quick, notes, tmp_path):
    away = tmp_path / "away.md"
    away.write_text("# One\nalpha\n# Two\nbeta")
    await quick.index(away)
    away.unlink()
    (notes / "a.md").write_text("# One\nalpha")
    assert counts(await quick.index(notes)) == (1, 0, 0)


async def test_file_or_folder_that_became_a_link_leaves_nothing_stale(quick, notes):
    for name in ("a.md", "deep/b.md", "../outside.md"):
        (notes / name).write_text(name)
    await quick.index(notes)
    (notes / "a.md").unlink()
    (notes / "a.md").symlink_to(notes.parent / "outside.md")
    (notes / "deep").symlink_to((notes / "deep").rename(notes / "real"))
    assert counts(await quick.index(notes)) == (0, 1, 1)
    assert await stored(quick, "source") == [(str(notes / "real/b.md"),)]


async def test_indexing_touches_only_its_own_path_user_and_namespace(keywords, notes):
    sibling = notes.with_name("notes-old")
    sibling.mkdir()
    for file in (notes / "a.md", notes / "deep/b.md", sibling / "c.md"):
        file.write_text("same text")
    await keywords.index(notes)
    await keywords.index(sibling)
    await keywords.add("same text")
    (sibling / "c.md").unlink()
    assert counts(await keywords.index(notes, recursive=False)) == (0, 1, 0)
    assert counts(await keywords.for_agent("a", "ann").index(notes, namespace="default")) == (2, 0, 0)
    (notes / "a.md").unlink()
    assert counts(await keywords.index(notes / "a.md")) == (0, 0, 1)
    assert len(await keywords.search("text")) == 3
    assert len(await keywords.unbound("ann").search("text")) == 5
    with pytest.raises(InvalidArgument, match="no file or folder"):
        await keywords.index(notes / "a.md")


async def test_bad_files_are_named_and_the_rest_is_indexed(quick, notes):
    for name in ("good.md", "binary.md", ".hidden.md", "../outside.md"):
        (notes / name).write_text("text")
    await quick.index(notes)
    await quick.export(notes / "deep")
    (notes / "empty.md").touch()
    (notes / "binary.md").write_bytes(bytes(range(256)))
    (notes / "photo.png").write_bytes(b"\x89PNG")
    (notes / "russian.txt").write_text("Привет, как твои дела", "cp1251")
    (notes / "keys.md").write_text("password = " + "hunter22")
    (notes / "huge.md").write_bytes(b"x" * (10 * 2**20 + 1))
    (notes / "dangling.md").symlink_to(notes / "nowhere")
    (notes / "link.md").symlink_to(notes.parent / "outside.md")
    os.mkfifo(notes / "pipe.md")
    reasons = {
        Path(item["path"]).name.split("_")[0]: item["reason"]
        for item in (await quick.index(notes))["skipped"]
    }
    expected = {
        "binary.md": "binary",
        "photo.png": "Markdown or text",
        "russian.txt": "Save it as UTF-8",
        "keys.md": "credential",
        "huge.md": "10 MB",
        "dangling.md": "can't be read",
        "link.md": "out of the folder",
        "pipe.md": "not a regular file",
        "entries": "export",
        "activity": "export",
    }
    assert reasons.keys() == expected.keys()
    assert [name for name, words in expected.items() if words not in reasons[name]] == []
    assert await stored(quick, "source") == [(str(notes / "good.md"),)]
