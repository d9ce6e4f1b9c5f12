"""Keys, origins, and forgetting a conversation."""

import pytest

from plait.errors import InvalidArgument
from plait.memory import MemoryStore
from plait.runners import Runner
from plait.sessions import InMemorySessionService
from tests.support.graphs import agent_of, chain


async def in_conversation(store, session, write, user="u", app="app"):
    async def work(memory):
        await write(memory)

    runner = Runner(app, agent_of(chain(work), "a"), InMemorySessionService(), memory=store)
    await runner.run("hi", user_id=user, session_id=session)


async def say(store, session, text, **options):
    if session is None:
        await store.for_agent("a", "u").add(text, key="home")
    else:
        await in_conversation(store, session, lambda memory: memory.add(text, key="home"), **options)


def forget(store, session):
    return store.forget_conversation(app_name="app", user_id="u", session_id=session)


async def texts(store, user="u"):
    """The history and then the present text of each entry."""
    memory, found = store.for_agent("a", user), []
    for entry in (await memory.list())["items"]:
        found += [*(old["content"] for old in await memory.history(entry["id"])), entry["content"]]
    return found


async def test_key_replaces_only_its_own_users_and_namespaces_entry(keywords):
    mine = keywords.for_agent("a", "u")
    others = [(keywords.for_agent(*who), None) for who in (("a", "v"), ("a", None), ("b", "u"))]
    kept = [
        (memory, await memory.add("Oslo", namespace=ns, key="home"))
        for memory, ns in [*others, (mine, "shared")]
    ]
    first = await mine.add("Paris", key="home")
    work = await mine.add("Paris", key="work")
    assert await mine.add("Rome", key="home") == await mine.add("Rome", key="home") == first
    assert [old["content"] for old in await mine.history(first["id"])] == ["Paris"]
    assert [(hit["id"], hit["key"]) for hit in await mine.search("Paris")] == [(work["id"], "work")]
    assert [(await memory.get(added["id"]))["content"] for memory, added in kept] == ["Oslo"] * 4


async def test_key_and_langgraph_item_do_not_replace_each_other(quick):
    memory = quick.for_agent("a", "u")
    items = memory.as_langgraph_store()
    await items.aput(("shared",), "home", {"city": "Oslo"})
    added = await memory.add("Paris", namespace="shared", key="home")
    assert (await items.aget(("shared",), "home")).value == {"city": "Oslo"}
    await items.aput(("shared",), "home", {"city": "Bergen"})
    assert (await memory.get(added["id"]))["content"] == "Paris"


@pytest.mark.parametrize(
    "options", [{"key": ""}, {"key": 1}, {"key": "k" * 257}, {"key": "k", "namespace": "agent-runtime:b"}]
)
async def test_bad_key_is_refused(quick, options):
    with pytest.raises(InvalidArgument, match="key"):
        await quick.for_agent("a", "u").add("Paris", **options)


@pytest.mark.parametrize(
    ("said", "forgotten", "left"),
    [
        ("1:Paris 1:Rome", "1", ""),
        ("1:Paris 2:Rome 2:Oslo", "2", "Paris"),
        ("1:Paris 2:Rome", "1", "Rome"),
        ("1:Paris 2:Rome", "12", ""),
        ("1:Paris 2:Rome 3:Oslo", "2", "Paris Oslo"),
        ("1:Paris 2:Rome 3:Oslo", "23", "Paris"),
        ("1:Paris 2:Paris", "1", "Paris"),
        ("1:Paris 2:Paris 3:Rome", "13", "Paris"),
        ("1:Paris 2:Paris", "21", ""),
        (":Paris 1:Paris", "1", "Paris"),
        ("1:Paris :Paris", "1", "Paris"),
        (":Paris 1:Rome", "1", "Paris"),
        ("1:Paris :Rome", "1", "Rome"),
    ],
)
async def test_forgetting_leaves_what_others_said(quick, said, forgotten, left):
    for session, text in (each.split(":") for each in said.split()):
        await say(quick, session or None, text)
    for session in forgotten:
        assert (await forget(quick, session), await forget(quick, session)) == (1, 0)
    assert await texts(quick) == left.split()


async def test_restored_entry_is_as_it_was_and_is_found_again(store):
    memory = store.for_agent("a", "u")
    await in_conversation(store, "1", lambda memory: memory.add("Paris", "Home", ["place"], key="home"))
    [before] = (await memory.list())["items"]
    await say(store, "2", "Rome")
    await in_conversation(store, "2", lambda memory: memory.update(before["id"], "Oslo"))
    assert (await memory.get(before["id"]))["origin"]["session_id"] == "2"
    await forget(store, "2")
    assert await memory.get(before["id"]) == before
    assert [hit["content"] for hit in await memory.search("Paris", tag_filter="place")] == ["Paris"]


async def test_session_of_the_same_id_in_another_app_or_of_another_user_is_kept(keywords):
    await say(keywords, "1", "Paris", app="other")
    await say(keywords, "1", "Rome", user="v")
    assert await forget(keywords, "1") == 0
    assert (await texts(keywords), await texts(keywords, "v")) == (["Paris"], ["Rome"])


async def test_langgraph_item_that_a_run_put_is_forgotten(quick):
    await in_conversation(
        quick, "1", lambda memory: memory.as_langgraph_store().aput(("shared",), "k", {"a": "b"})
    )
    assert (await forget(quick, "1"), await texts(quick)) == (1, [])


async def test_forgotten_text_is_in_no_file_after_compacting(tmp_path):
    async with MemoryStore(tmp_path / "memory.db", None) as store:
        await say(store, "1", "Zanzibar")
        await say(store, "2", "Rome")
        await forget(store, "1")
        await store.compact()
    assert not any(b"zanzibar" in file.read_bytes().lower() for file in tmp_path.iterdir())


async def test_export_keeps_keys_and_origins(keywords, quick, tmp_path):
    for session, text in (("1", "Paris"), ("2", "Paris"), ("3", "Rome")):
        await say(quick, session, text)
    await quick.export(tmp_path / "export")
    await keywords.import_from(tmp_path / "export")
    for session in "031":
        for each in (quick, keywords):
            await forget(each, session)
        assert await keywords.for_agent("a", "u").list() == await quick.for_agent("a", "u").list()
    assert await texts(keywords) == ["Paris"]


async def test_import_leaves_the_entry_that_has_the_key(keywords, quick, tmp_path):
    await say(quick, None, "Paris")
    await say(keywords, None, "Rome")
    await quick.export(tmp_path / "export")
    assert (await keywords.import_from(tmp_path / "export"), await texts(keywords)) == (0, ["Rome"])
