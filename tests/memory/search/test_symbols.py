import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plait.memory import MemoryStore
from plait.memory.search import catch_up
from tests.memory.search.support import as_released, found

NAMES = [
    ["C", "C#", "C++"],
    ["F", "F♯"],
    ["A+", "A-", "A*"],
    ["net", ".NET"],
    ["Disney", "Disney+"],
    ["general", "#general", "@general"],
    ["50", "$50", "€50", "50%", "-50"],
    ["force", "--force"],
    ["R D", "R&D"],
    ["==", "===", "!="],
]


def note(name):
    return f"We chose {name} then"


@pytest.mark.parametrize("embedder", [None, "auto"])
async def test_a_name_with_symbols_is_found_before_its_lookalikes(embedder):
    names = [name for group in NAMES for name in group]
    async with MemoryStore(":memory:", embedder) as store:
        for name in names:
            await store.add(note(name))
        symbolic = [name for name in names if not name.replace(" ", "").isalnum()]
        assert [(await found(store, f"why {name}?".replace("=?", "= ?")))[0] for name in symbolic] == [
            note(name) for name in symbolic
        ]


async def test_one_letter_with_a_symbol_is_not_that_letter(keywords):
    texts = ["Knows C.", "Knows (c#), too", "C++17/CLI", "我用C++写", "Has Disney+"]
    for text in texts:
        await keywords.add(text)
    assert await found(keywords, "C") == texts[:1]
    assert await found(keywords, "C♯") == texts[1:2]
    assert set(await found(keywords, "c++")) == set(texts[2:4])
    assert await found(keywords, "disney") == texts[4:]


def test_any_mix_of_letters_and_symbols_is_indexed_and_found(location):
    store = MemoryStore(location, None)

    @given(st.text("ac1 +#-*&.@=!|:$%€'\"\\(", max_size=12))
    def check(text):
        async def round_trip():
            id = (await store.add(f"{text} x++"))["id"]
            assert [hit["id"] for hit in await store.search(f"{text} x++")] == [id]
            await store.delete(id)

        asyncio.run(round_trip())

    check()
    asyncio.run(store.close())


async def test_released_store_answers_while_its_terms_catch_up(location, monkeypatch):
    async with as_released(location, None) as old:
        ann = old.for_agent("a", "ann")
        for text in ["Bob writes C++", "Ann writes C", "Filler one", "Filler two", "Eve writes C++"]:
            await ann.add(text)
        before = await ann.list()
    monkeypatch.setattr(catch_up, "REINDEX_BATCH", 2)
    monkeypatch.setattr(catch_up, "REINDEX_SECONDS", 0)
    async with MemoryStore(location, None) as store:
        ann = store.for_agent("a", "ann")
        first, _, last = [set(await found(ann, "C++")) for _ in range(3)]
        assert first == {"Bob writes C++", "Ann writes C", "Eve writes C++"}
        assert last == {"Bob writes C++", "Eve writes C++"}
        assert await found(ann, "C") == ["Ann writes C"]
        assert await ann.list() == before
