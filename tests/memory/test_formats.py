"""Every release must read `format_1`: a dump of a store in the first format, and its export.

Never write those files again. A change to the schema, the search terms or a stored hash needs a migration.
"""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from plait.memory import MemoryStore

FORMAT_1 = Path(__file__).with_name("format_1")
_SCHEMA = "SELECT name, sql FROM sqlite_master WHERE name NOT GLOB 'memory_terms_[cdi]*'"


class Vowels:
    model_name = "vowels"

    def __init__(self):
        self.seen = []

    def embed_documents(self, texts):
        self.seen += texts
        return [self.embed_query(text) for text in texts]

    def embed_query(self, text):
        return [1 + text.count(vowel) for vowel in "aeio"]


@pytest.fixture
def old_file(tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.db")) as db:
        db.executescript((FORMAT_1 / "memory.sql").read_text("utf-8"))
    return tmp_path / "old.db"


async def assert_holds_everything(store):
    ann = store.for_agent("a", "ann")
    for query, start in [
        ("refunded", "# Policy"),
        ("malmo", "Lives in Malmö"),
        ("place", "Lives in Malmö"),
        ("abc-123", "Order"),
        ("don’t", "Order"),
        ("东京", "Order"),
        ("email", "Prefers"),
    ]:
        assert [hit["content"][: len(start)] for hit in await ann.search(query)] == [start], query
    (home,) = await ann.search("lives", tag_filter="place")
    (order,) = await ann.search("order")
    assert [version["content"] for version in await ann.history(home["id"])] == ["Lives in Paris"]
    assert order["content"] == "Order ABC-123: don't ship \r\n\n我住在东京都"
    assert (await ann.add(order["content"], namespace="shared"))["id"] == order["id"]
    assert (await ann.with_idempotency("node").add("Lives in Paris", "Home", ["place"]))["id"] == home["id"]
    (session,) = (await ann.sessions())["items"]
    assert (session["summary"], session["event_counts"]) == ("Fine", {"note": 1})
    assert await ann.scratch_get("plan") == {"step": 1}
    item = await ann.as_langgraph_store().aget(("shared", "a/b"), "contact")
    assert item.value == {"text": "Prefers email", "n": [1.5]}
    assert await store.for_agent("a", "bob").search("malmo order email") == []


async def test_first_database_is_read_whole(old_file):
    async with MemoryStore(old_file, None) as store:
        await assert_holds_everything(store)


async def test_second_database_is_read_whole(tmp_path):
    file = shutil.copy(FORMAT_1.with_name("format_2") / "memory.sqlite", tmp_path)
    async with MemoryStore(file, None) as store:
        await assert_holds_everything(store)


async def test_third_database_is_read_whole_and_its_word_vectors_rank_as_new_ones(tmp_path):
    file = shutil.copy(FORMAT_1.with_name("format_3") / "memory.sqlite", tmp_path)
    async with MemoryStore(file, None) as store:
        await assert_holds_everything(store)
        assert len(await store.for_agent("b", "cy").search("C++")) == 1
    async with MemoryStore(file) as old, MemoryStore(":memory:") as new:
        await new.import_from(FORMAT_1 / "export")
        ours, theirs = [await store.for_agent("a", "ann").search("home town") for store in (old, new)]
    # The quantised model's numbers differ a little between processors.
    assert {h["id"]: h["score"] for h in ours} == pytest.approx(
        {h["id"]: h["score"] for h in theirs}, abs=0.05
    )


async def test_first_export_is_read_whole(keywords):
    assert await keywords.import_from(FORMAT_1 / "export") == 4
    await assert_holds_everything(keywords)


async def test_first_database_ranks_as_a_new_one_with_the_vectors_that_it_has(old_file):
    embedder = Vowels()
    async with MemoryStore(old_file, embedder) as old, MemoryStore(":memory:", Vowels()) as new:
        await new.import_from(FORMAT_1 / "export")
        ours, theirs = [await store.for_agent("a", "ann").search("order refunds") for store in (old, new)]
    assert [hit["id"] for hit in ours] == [hit["id"] for hit in theirs]
    assert [hit["score"] for hit in ours] == pytest.approx([hit["score"] for hit in theirs], abs=1e-6)
    # Only the text that an embedder is known by.
    assert len(embedder.seen) == 1


async def test_first_database_migrates_to_the_schema_of_a_new_one(old_file, tmp_path):
    schemas = []
    for file in (old_file, tmp_path / "new.db"):
        async with MemoryStore(file, None):
            with closing(sqlite3.connect(file)) as db:
                schemas.append({name: str(sql).split() for name, sql in db.execute(_SCHEMA)})
    assert schemas[0] == schemas[1]


@pytest.mark.parametrize("source", ["memory.sqlite", "export"])
async def test_fourth_database_and_second_export_keep_keys_and_origins(tmp_path, source):
    path = FORMAT_1.with_name("format_4") / source
    async with MemoryStore(shutil.copy(path, tmp_path) if path.is_file() else ":memory:", None) as store:
        if path.is_dir():
            await store.import_from(path)
        await assert_holds_everything(store)
        ann = store.for_agent("a", "ann")
        (home,) = await ann.search("Porto")
        assert (home["key"], home["origin"]["quote"]) == ("home", "I stay in Porto now")
        await store.forget_conversation(app_name="desk", user_id="ann", session_id="tuesday")
        home = await ann.get(home["id"])
        assert (home["content"], home["origin"]["session_id"]) == ("The user stays in Lisbon.", "monday")
