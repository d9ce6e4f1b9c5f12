import asyncio
import itertools
import time
from typing import TypedDict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langgraph.graph import START, StateGraph
from langgraph.store.base import BaseStore, GetOp, PutOp
from langgraph.store.memory import InMemoryStore

from plait.errors import InvalidArgument
from plait.memory import MemoryStore

labels = st.sampled_from(["a", "b", "a/b", "a-b", "a,b", "%", "é "])
paths = st.lists(labels, min_size=1, max_size=3).map(tuple)
prefixes = st.lists(labels, max_size=2).map(tuple)
patterns = st.lists(labels | st.just("*"), max_size=2).map(tuple)
keys = st.sampled_from(["", "k", "K", "k/1"])
scalars = st.sampled_from([None, True, 0, 1, 1.5, "", "x", "1", "\0"])
fields = scalars | st.lists(scalars, max_size=2) | st.dictionaries(st.just("in"), scalars)
numbers = st.integers(0, 3)
values = st.fixed_dictionaries({"n": numbers}, optional={"f": fields})
comparisons = st.dictionaries(
    st.sampled_from(["$gt", "$gte", "$lt", "$lte", "$eq", "$ne"]), numbers, max_size=2
)
filters = st.fixed_dictionaries({}, optional={"n": numbers | comparisons, "f": fields})
writes = st.lists(
    st.builds(PutOp, paths, keys, values | st.none(), st.none(), st.none()), min_size=1, max_size=15
)


def plain(items):
    return [item and (item.namespace, item.key, item.value) for item in items]


def test_store_behaves_as_langgraphs_own(location, embedder):
    memory, users = MemoryStore(location, embedder), itertools.count()

    @settings(max_examples=20)
    @given(writes, st.data(), prefixes, filters, patterns, patterns, st.sampled_from([None, 1, 2]))
    def check(puts, data, prefix, filter, starts, ends, depth):
        ours, theirs = memory.unbound(str(next(users))).as_langgraph_store(), InMemoryStore()
        again = [op._replace(value=data.draw(values | st.none())) for op in puts[::2]]
        gets = [GetOp(op.namespace, op.key) for op in puts]
        for batch in (puts, again + gets, gets):
            assert plain(ours.batch(batch)) == plain(theirs.batch(batch))
        for where, which in itertools.product([(), prefix, puts[-1].namespace[:1]], [None, filter]):
            expected = sorted(plain(theirs.search(where, filter=which, limit=99)), key=repr)
            for query in (None, "x"):
                found = plain(ours.search(where, filter=which, query=query, limit=99))
                assert sorted(found, key=repr) == expected
                assert plain(ours.search(where, filter=which, query=query, offset=1, limit=2)) == found[1:3]
        # InMemoryStore goes on listing a namespace that was emptied, or only read.
        live = InMemoryStore()
        live.batch([PutOp(*item) for item in plain(theirs.search((), limit=99))])
        for options in (
            {"prefix": starts},
            {"suffix": ends},
            {"prefix": starts, "suffix": ends},
            {"offset": 1, "limit": 2},
        ):
            assert ours.list_namespaces(max_depth=depth, **options) == live.list_namespaces(
                max_depth=depth, **options
            )

    check()
    asyncio.run(memory.close())


class State(TypedDict):
    text: str


async def test_plain_graph_shares_entries_with_the_memory_store(store):
    def save(state: State, store: BaseStore):
        store.put(("shared", "facts"), "drink", {"text": state["text"]})
        return {}

    async def load(state: State, store: BaseStore):
        (item,) = await store.asearch(("agent-runtime:a",), query="kettle", limit=1)
        return {"text": item.value["content"]}

    builder = StateGraph(State).add_sequence([save, load]).add_edge(START, "save")
    graph = builder.compile(store=store.as_langgraph_store())
    await store.start_agent_session("a")
    await store.add("The kettle broke")
    await store.add("The toaster works")
    assert await graph.ainvoke({"text": "Likes tea"}) == {"text": "The kettle broke"}
    (hit,) = await store.for_agent("b").search("tea")
    assert (hit["content"], hit["namespace"], hit["value"]) == (
        "Likes tea",
        "shared/facts",
        {"text": "Likes tea"},
    )
    with pytest.raises(InvalidArgument, match="put"):
        await store.update(hit["id"], "text")


async def test_index_chooses_the_text_that_is_searched(store, embedder):
    items = store.as_langgraph_store()
    await items.aput(("a",), "none", {"note": "unsent kettle"}, index=False)
    await items.aput(("a",), "part", {"note": "toaster", "extra": "unsent kettle"}, index=["note"])
    await items.aput(("a",), "all", {"deep": [{"note": "kettle"}]})
    found = await items.asearch(("a",), query="kettle")
    assert [(item.key, item.score is None) for item in found] == [
        ("all", False),
        ("part", False),
        ("none", True),
    ]
    assert "unsent" not in str(embedder.seen)


async def test_items_expire_unless_they_are_read(store, monkeypatch):
    items, now = store.as_langgraph_store(ttl={"default_ttl": 1}), time.time()
    for name in ("got", "searched", "peeked"):
        await items.aput((name,), "k", {"text": name})
    await items.aput(("lasting",), "k", {"text": "lasting"}, ttl=None)
    monkeypatch.setattr(time, "time", lambda: now + 50)
    await items.aget(("got",), "k")
    await items.asearch(("searched",))
    await items.aget(("peeked",), "k", refresh_ttl=False)
    assert (await store.search("peeked", top_k=1))[0]["content"] == "peeked"
    monkeypatch.setattr(time, "time", lambda: now + 100)
    assert await items.alist_namespaces() == [("got",), ("lasting",), ("searched",)]
    assert await items.aget(("peeked",), "k") is None
    assert len(await store.search("peeked", top_k=3)) == len((await store.list())["items"]) == 3
    await items.aput(("peeked",), "k", {"text": "anew"})
    assert (await items.aget(("peeked",), "k")).value == {"text": "anew"}


async def test_users_item_hides_a_common_one_and_never_changes_it(store):
    common, ann = store.as_langgraph_store(), store.unbound("ann").as_langgraph_store()
    await common.aput(("prefs",), "theme", {"is": "light"})
    await ann.aput(("prefs",), "theme", {"is": "dark"})
    for query in (None, "light"):
        assert [item.value for item in await ann.asearch(("prefs",), query=query)] == [{"is": "dark"}]
    for _ in range(2):
        await ann.adelete(("prefs",), "theme")
        assert (await ann.aget(("prefs",), "theme")).value == {"is": "light"}


async def test_bad_batch_writes_nothing_and_a_bad_filter_is_named(quick):
    items = quick.as_langgraph_store()
    with pytest.raises(InvalidArgument, match="JSON"):
        items.batch([PutOp(("a",), "good", {}), PutOp(("a",), "bad", {"x": object()})])
    assert items.search(()) == []
    items.put(("a",), "old", {"day": "2024-01-01"})
    items.put(("a",), "new", {"day": "2025-01-01"})
    items.put(("a",), "undated", {})
    assert [item.key for item in items.search((), filter={"day": {"$gt": "2024-06"}})] == ["new"]
    with pytest.raises(InvalidArgument, match=r"'\$gtee' is not an operator"):
        items.search((), filter={"day": {"$gtee": 1}})
