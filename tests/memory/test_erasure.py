"""A guarded handle writes nothing after an erasure that it doesn't know of."""

import asyncio

import pytest

from plait.memory import MemoryStore
from plait.memory.engine import ErasedMeanwhile


async def test_every_write_of_a_guarded_handle_is_refused_after_an_erasure(store, location, tmp_path):
    (tmp_path / "note.md").write_text("A note.")
    ann = store.for_agent("a", "ann")
    items = ann.as_langgraph_store()
    await ann._guard_against_erasure()
    await ann.add("before")
    async with MemoryStore(location, None) as elsewhere:
        assert await elsewhere.erase_user("ann") == 1
    for write in (
        lambda: ann.add("after"),
        lambda: ann.with_idempotency("p").add("after"),
        lambda: ann.log_event("note", "after"),
        lambda: ann.scratch_set("key", "after"),
        lambda: ann.start_session(),
        lambda: ann.index(tmp_path / "note.md"),
        lambda: items.aput(("shared",), "key", {"text": "after"}),
    ):
        with pytest.raises(ErasedMeanwhile):
            await write()
    assert (await store.owners())["items"] == await ann.search("after") == await ann.scratch_list() == []
    assert (await ann.events())["items"] == (await ann.sessions())["items"] == []

    await store.for_agent("a", "bob").add("Another handle is not guarded.")
    await ann._guard_against_erasure()
    id = (await ann.add("again"))["id"]
    await store.erase_user("bob")
    with pytest.raises(ErasedMeanwhile):
        await ann.update(id, "changed")
    assert (await ann.get(id))["content"] == "again"


async def test_writes_that_race_an_erasure_leave_nothing(store):
    ann = store.for_agent("a", "ann")
    await ann._guard_against_erasure()
    work = [ann.add(f"note {n}") for n in range(20)]
    work.insert(10, store.erase_user("ann"))
    results = await asyncio.gather(*work, return_exceptions=True)
    assert results[10] + sum(isinstance(result, ErasedMeanwhile) for result in results) == 20
    assert (await store.owners())["items"] == []
