"""Ranking by the local model's word vectors."""

import sqlite3
from contextlib import closing

import pytest

from plait.database import address
from plait.memory import MemoryStore
from plait.memory.embedders import LocalEmbedder
from plait.memory.search import catch_up
from tests.memory.search.support import as_released, found, sql

NOTES = [
    "Budget talks ran late, the roof needs tiles, the physician moved to Oslo, and parking is free on Sunday.",
    "The hospital has a new wing.",
    "Nurses are on strike.",
    "We moved the sofa.",
    "Medicine is getting dearer.",
    "?!",
]


class WithoutWords(LocalEmbedder):
    def embed_query(self, text):
        return list(super().embed_query(text))


async def fill(memory):
    return [(await memory.add(text))["id"] for text in NOTES]


async def scores(memory):
    return {hit["content"]: hit["score"] for hit in await memory.search("Which doctor relocated?")}


def stored(location):
    return sql(location, "SELECT count(*) FROM memory_word_vectors")[0][0]


async def test_a_detail_of_a_mixed_entry_gains_on_entries_that_are_only_on_its_topic(location):
    async with MemoryStore(location) as store, MemoryStore(location, WithoutWords()) as plain:
        await fill(store)
        ours, theirs = await scores(store), await scores(plain)
    assert ours[NOTES[0]] - ours[NOTES[1]] > theirs[NOTES[0]] - theirs[NOTES[1]] + 0.05
    assert all(0 <= score <= 1 for score in ours.values())


async def test_the_entry_that_opens_with_a_name_in_the_query_comes_first():
    async with MemoryStore(":memory:") as store:
        for text in ["Omar: Priya, I adore sailing.", "Priya: Omar, I adore sailing.", "Lunch is at noon."]:
            await store.add(text)
        for name in ("Omar", "Priya"):
            assert (await found(store, f"What does {name} adore?"))[0].startswith(name)


async def test_a_word_past_what_the_model_reads_still_ranks_its_entry_first():
    async with MemoryStore(":memory:") as store:
        await fill(store)
        await store.add("The van left. " * 150 + "It carried a harp.")
        assert (await found(store, "harp"))[0].endswith("harp.")


async def test_released_store_answers_while_its_word_vectors_catch_up(location, monkeypatch):
    async with as_released(location, "auto") as old:
        await fill(old)
    monkeypatch.setattr(catch_up, "WORD_VECTOR_CHARACTERS", 1)
    async with MemoryStore(location) as store, MemoryStore(":memory:") as new:
        for searches in range(1, len(NOTES) + 1):
            latest = await scores(store)
            assert (set(latest), stored(location)) == (set(NOTES), searches)
        await fill(new)
        assert latest == pytest.approx(await scores(new), abs=1e-4)


async def test_search_answers_when_it_cannot_store_what_it_caught_up(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(address, "DEFAULT_TIMEOUT", 0.1)
    path = str(tmp_path / "memory.db")
    async with as_released(path, "auto") as old:
        await fill(old)
    async with MemoryStore(f"sqlite:///{path}") as store:
        with closing(sqlite3.connect(path)) as other:
            other.execute("BEGIN IMMEDIATE")
            assert set(await scores(store)) == set(NOTES)
    assert "could not be updated" in caplog.text


async def test_word_vectors_go_with_their_text(location):
    async with MemoryStore(location) as store, MemoryStore(location, None) as keywords:
        ann = store.for_agent("a", "ann")
        ids = await fill(ann)
        await ann.update(ids[0], "Secret")
        assert sql(location, "SELECT opening, length(signs) FROM memory_word_vectors ORDER BY entry")[0] == (
            "secret",
            48,
        )
        await keywords.for_agent("a", "ann").update(ids[1], "Changed with no embedder")
        assert stored(location) == len(NOTES) - 1
        await ann.delete(ids[2])
        assert stored(location) == len(NOTES) - 2
        await store.erase_user("ann")
        await store.compact()
        assert stored(location) == 0
