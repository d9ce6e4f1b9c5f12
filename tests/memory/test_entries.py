import asyncio
import json
import time

import pytest

from plait.errors import InvalidArgument


async def listed(memory, **options):
    return [entry["content"] for entry in (await memory.list(**options))["items"]]


async def test_entry_reads_back_as_it_was_given(store):
    memory = store.for_agent("a", "ann's 😀 %s ? \\ id ")
    text = "  100% 'quoted' ?\r\n\\ 😀 \x1b[31m "
    added = await memory.add(text, title="Title", tags=["x", "y, z", "x"])
    entry = await memory.get(added["id"])
    assert (entry["content"], entry["title"], entry["tags"]) == (text, "Title", ["x", "y, z"])
    assert (entry["author"], entry["user_id"], entry["source"]) == ("a", memory.user_id, None)
    assert json.loads(json.dumps(await memory.search("quoted"))) == [{**entry, "score": 1.0, "rank": 1}]
    assert await memory.get("no such id") is None


async def test_same_fact_is_one_entry_for_each_user_and_namespace(store):
    ann = store.for_agent("a", "ann")
    results = await asyncio.gather(
        *(ann.add("café", tags=[f"t{n}"]) for n in range(4)), ann.add("cafe\u0301 ")
    )
    assert len({result["id"] for result in results}) == 1
    assert sorted((await ann.get(results[0]["id"]))["tags"]) == ["t0", "t1", "t2", "t3"]
    others = [
        await ann.add("café", namespace="shared"),
        await ann.add("café", title="Another subject"),
        await store.for_agent("a", "bob").add("café"),
        await store.for_agent("a").add("café"),
    ]
    assert len({result["id"] for result in [*others, results[0]]}) == 5


async def test_update_is_searched_and_the_old_text_is_history(keywords):
    id = (await keywords.for_agent("a").add("Lives in Paris", namespace="shared"))["id"]
    assert await keywords.search("Paris")
    await keywords.for_agent("b").update(id, "Lives in Oslo")
    await keywords.update(id, "Lives in Oslo")
    assert await keywords.search("Paris") == []
    assert [hit["id"] for hit in await keywords.search("Oslo")] == [id]
    assert [(old["content"], old["replaced_by"]) for old in await keywords.history(id)] == [
        ("Lives in Paris", "b")
    ]
    assert (await keywords.add("Lives in Paris", namespace="shared"))["id"] != id
    with pytest.raises(InvalidArgument, match="no entry"):
        await keywords.update("missing", "text")


async def test_deleted_entry_stays_gone_after_another_add_and_a_reopen(store):
    await store.add("kept")
    id = (await store.add("doomed"))["id"]
    await store.update(id, "doomed twice")
    await store.search("doomed")
    assert [await store.delete(id), await store.delete(id)] == [True, False]
    await store.add("later")
    for _ in range(2):
        assert {hit["content"] for hit in await store.search("doomed")} == {"kept", "later"}
        assert (await store.get(id), await store.history(id)) == (None, [])
        await store.close()


async def test_list_pages_newest_first_while_entries_come_and_go(keywords):
    memory = keywords.for_agent("a")
    ids = [
        (await memory.add(str(n), tags=["odd"] * (n % 2), namespace="shared" if n % 3 else None))["id"]
        for n in range(7)
    ]
    first = await memory.list(limit=3)
    await memory.add("new")
    await memory.delete(ids[4])
    assert [entry["content"] for entry in first["items"]] == ["6", "5", "4"]
    assert await listed(memory, limit=3, cursor=first["next_cursor"]) == ["3", "2", "1"]
    assert (await memory.list(limit=4, cursor=first["next_cursor"]))["next_cursor"] is None
    assert await listed(memory, tag_filter="odd,none") == ["5", "3", "1"]
    assert await listed(memory, include_shared=False) == ["new", "6", "3", "0"]


async def test_owners_name_each_user_and_agent_that_has_entries(keywords):
    await keywords.add("x")
    await keywords.for_agent("a.b", "ann").add("x")
    await keywords.for_agent("a.b", "ann").add("y")
    gone = await keywords.for_agent("c", "bob").add("x")
    await keywords.for_agent("c", "bob").add("x", namespace="shared")
    await keywords.for_agent("c", "bob").delete(gone["id"])
    rows, cursor = [], None
    for _ in range(3):
        page = await keywords.owners(limit=1, cursor=cursor)
        rows, cursor = [*rows, *(tuple(item.values()) for item in page["items"])], page["next_cursor"]
    assert cursor is None
    assert rows == [
        (None, None, "default", 1),
        ("ann", "a.b", "agent-runtime:a.b", 2),
        ("bob", None, "shared", 1),
    ]
    assert [item["user_id"] for item in (await keywords.owners("bob"))["items"]] == ["bob"]
    assert [item["user_id"] for item in (await keywords.owners(matching="N"))["items"]] == ["ann"]


async def test_session_is_recorded_with_its_events(keywords):
    session = await keywords.start_agent_session("a")
    for kind, text in [("query", "one"), ("query", "two"), ("answer", "three")]:
        await keywords.log_event(kind, text)
    record = await keywords.end_session("Went well")
    assert (record["session_id"], record["summary"]) == (session, "Went well")
    assert record["event_counts"] == {"query": 2, "answer": 1}
    handle = keywords.for_agent("a")
    await handle.log_event("note", "outside")
    assert await handle.sessions() == {"items": [record], "next_cursor": None}
    page = await handle.events(session, limit=2)
    rest = await handle.events(session, cursor=page["next_cursor"])
    assert [event["content"] for event in page["items"] + rest["items"]] == ["three", "two", "one"]
    assert (await handle.events())["items"][0]["content"] == "outside"


async def test_scratch_holds_json_until_it_expires(keywords, monkeypatch):
    await keywords.scratch_set("plan", "draft", ttl_seconds=5)
    await keywords.scratch_set("plan", {"steps": [1, None, "\0"]})
    await keywords.scratch_set("code", "1234", ttl_seconds=60)
    assert [(item["key"], bool(item["expires_at"])) for item in await keywords.scratch_list()] == [
        ("code", True),
        ("plan", False),
    ]
    assert await keywords.search("1234") == []
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 61)
    assert await keywords.scratch_get("code") is None
    assert await keywords.scratch_get("plan") == {"steps": [1, None, "\0"]}
    assert [await keywords.scratch_delete(key) for key in ("code", "plan", "plan")] == [False, True, False]


async def test_work_that_runs_again_stores_nothing_twice(store):
    memory = store.for_agent("a", "ann")

    async def attempt(order):
        once = memory.with_idempotency("run 1/node")
        added = await asyncio.gather(*(once.add(f"note {n}") for n in order))
        return dict(zip(order, added, strict=True)), [await once.log_event("step", "tick") for _ in range(2)]

    added, events = await attempt([0, 1, 2])
    await memory.update(added[0]["id"], "edited")
    await memory.delete(added[1]["id"])
    await store.close()
    assert await attempt([2, 0, 1]) == (added, events)
    assert sorted(await listed(memory)) == ["edited", "note 2"]
    assert [event["id"] for event in (await memory.events())["items"]] == events[::-1]
    for other in (
        memory.with_idempotency("run 2/node"),
        store.for_agent("a", "bob").with_idempotency("run 1/node"),
    ):
        assert await other.get((await other.add("note 1"))["id"])


async def test_attempt_that_takes_another_course_loses_nothing(store):
    first, second = (store.unbound().with_idempotency("same") for _ in range(2))
    await first.add("payment failed")
    await first.log_event("payment", "failed")
    await second.add("payment made")
    await second.add("payment failed", namespace="shared")
    await second.log_event("payment", "made")
    assert await listed(store) == ["payment failed", "payment made", "payment failed"]
    assert [event["content"] for event in (await store.events())["items"]] == ["made", "failed"]


async def test_two_attempts_at_once_log_one_event(store):
    attempts = [store.unbound().with_idempotency("same").log_event("step", "done") for _ in range(6)]
    assert len(set(await asyncio.gather(*attempts))) == len((await store.events())["items"]) == 1


async def test_largest_entry_and_longest_names_fit(store):
    wide = "".join(chr(0x20000 + n) for n in range(32_000))
    memory = store.unbound(wide[:128])
    await memory.add(wide, title=wide[:256], tags=[wide[:256]], namespace=wide[:256])
    assert [hit["content"] for hit in await memory.search(wide)] == [wide]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.add(""), "entry is empty"),
        (lambda m: m.add(" \n"), "entry is empty"),
        (lambda m: m.add(None), "must be text"),
        (lambda m: m.add("x" * 32_001), "limit is 32,000"),
        (lambda m: m.add("a\0b"), "position 1"),
        (lambda m: m.add("\ud800"), "not text"),
        (lambda m: m.add("x", title="t" * 257), "limit is 256"),
        (lambda m: m.add("x", tags=map(str, range(65))), "limit is 64"),
        (lambda m: m.add("x", tags=[1]), "must be text"),
        (lambda m: m.add("x", namespace="a,b"), "not a valid namespace"),
        (lambda m: m.add("x", namespace=""), "is empty"),
        (lambda m: m.add("x", namespace="a//b"), "not a valid namespace"),
        (lambda m: m.search("x", namespace=""), "is empty"),
        (lambda m: m.search("x", namespace=[]), "is empty"),
        (lambda m: m.search("x", top_k=0), "top_k"),
        (lambda m: m.search(None), "must be text"),
        (lambda m: m.get(7), "must be text"),
        (lambda m: m.list(cursor="x"), "not a cursor"),
        (lambda m: m.owners(cursor="7b"), "not a cursor"),
        (lambda m: m.add("x", namespace="agent-runtime:"), "not a valid agent id"),
        (lambda m: m.add("x", namespace="agent-runtime:a b/c"), "not a valid agent id"),
        (lambda m: m.as_langgraph_store().aput(("a",), "k", "text"), "must be a dict"),
        (lambda m: m.erase_user(""), "user id is empty"),
        (lambda m: m.erase_user(None), "must be text"),
        (lambda m: m.for_agent("a", "u" * 129), "limit is 128"),
        (lambda m: m.scratch_set("k", {1: 2}), "keys of a dict"),
        (lambda m: m.scratch_set("k", float("nan")), "JSON"),
        (lambda m: m.scratch_set("k", json.loads("[" * 99 + "]" * 99)), "nested"),
        (lambda m: m.scratch_set("k", 1, ttl_seconds=-1), "ttl_seconds"),
    ],
)
async def test_bad_input_is_named_and_nothing_is_stored(quick, call, message):
    with pytest.raises(InvalidArgument, match=message):
        await call(quick)
    assert (await quick.owners())["items"] == await quick.scratch_list() == []


# Put together here, so that no scanner takes this file for a leak.
SECRETS = [
    "key " + "sk-" + "proj-" + "a1B2" * 8,
    "AKIA" + "ABCD2345" * 2,
    "token:\n" + "ghp_" + "aB3" * 12,
    "-----BEGIN RSA " + "PRIVATE KEY-----",
    "postgresql://app:" + "hunter22@db/app",
    "DB_PASSWORD=" + "hunter22",
    "password    =  " + "hunter22",
    "My wifi password is " + "hunter22",
    '{"api_key": "' + 'abcd1234efgh"}',
    "Authorization: Bearer " + "abc123" * 5,
    "eyJ" + "hbGciOiJI.eyJ" + "zdWIiOiIx.SflKxwRJS",
    "xoxb-" + "1234567890-abc",
]


@pytest.mark.parametrize("secret", SECRETS, ids=range(len(SECRETS)))
async def test_credential_is_refused_wherever_it_would_be_stored_unless_forced(quick, secret):
    id = (await quick.add("plain"))["id"]
    await quick.start_session()
    for call in (
        quick.add(secret),
        quick.add("x", title=secret),
        quick.add("x", tags=[secret]),
        quick.update(id, secret),
        quick.log_event("note", secret),
        quick.scratch_set("key", [secret]),
        quick.end_session(secret),
        quick.as_langgraph_store().aput(("a",), "k", {"text": secret}),
    ):
        with pytest.raises(InvalidArgument, match=r"credential.*force_unsafe") as caught:
            await call
        assert secret not in str(caught.value)
    await quick.add(secret, force_unsafe=True)
    assert await listed(quick) == [secret, "plain"]


@pytest.mark.parametrize(
    "text",
    [
        "She forgot her password and wants the API key rotated.",
        "My password is too short, and the password is sha256-hashed.",
        "Password: required. Secret: patience.",
        "Last change of password: 2024-05-01",
        "See task-management-and-planning-guide-2024 and commit 3f786850e387550fdab836ed7e6dc881de23001b.",
        "Connect to postgresql://USER:PASSWORD@HOST/db or http://localhost:8000/a@b",
        "api_key=os.environ['KEY']",
    ],
)
async def test_talk_about_credentials_is_stored(quick, text):
    await quick.add(text)
    assert await listed(quick) == [text]
