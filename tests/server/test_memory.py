import itertools

import pytest

from plait.memory import MemoryStore
from tests.server.harness import as_user, assert_refused, by_header, echo
from tests.support.graphs import chain

ENTRIES = "/v1/memory/entries"


@pytest.fixture
async def store():
    async with MemoryStore(":memory:", embedder=None) as store:
        yield store


@pytest.fixture
async def notes(store):
    """The id of a note for each user and place. Each says whose it is."""
    found = {}
    for user, place in itertools.product(["ada", "bob", None], ["desk", "sales", "shared"]):
        memory = store.for_agent(place, user)
        added = await memory.add(f"note {user} {place}", namespace="shared" if place == "shared" else None)
        found[user, place] = added["id"]
    return found


async def test_what_a_graph_remembers_can_be_found_edited_and_deleted(serve, store):
    async def learn(state, memory):
        await memory.add(state["user_input"])

    client, whose = await serve(chain(learn), memory=store), {"user": "u", "agent": "flow"}
    await client.say("Likes green tea")
    [owner] = (await client.read("/v1/memory/owners"))["items"]
    assert owner == {"user_id": "u", "agent_id": "flow", "namespace": "agent-runtime:flow", "entries": 1}
    [hit] = (await client.read(ENTRIES, q="tea", **whose))["items"]
    assert (hit["content"], hit["rank"]) == ("Likes green tea", 1)
    added = await client.post(ENTRIES, params=whose, json={"content": "Has a cat", "tags": ["pets"]})
    assert added.status_code == 201
    assert [it["id"] for it in (await client.read(ENTRIES, tag="pets", **whose))["items"]] == [
        added.json()["id"]
    ]
    await client.patch(f"{ENTRIES}/{hit['id']}", params=whose, json={"content": "Likes coffee"})
    first = await client.read(ENTRIES, limit=1, **whose)
    [second] = (await client.read(ENTRIES, cursor=first["next_cursor"], **whose))["items"]
    assert (first["items"][0]["content"], second["content"]) == ("Has a cat", "Likes coffee")
    assert (await client.delete(f"{ENTRIES}/{hit['id']}", params=whose)).status_code == 204
    assert await store.for_agent("flow", "u").search("coffee") == []


@pytest.mark.parametrize(
    ("caller", "query", "users", "places"),
    [
        (None, {"user": "ada", "agent": "desk"}, ["ada", None], ["desk", "shared"]),
        (None, {"user": "ada"}, ["ada", None], ["shared"]),
        (None, {"agent": "desk"}, [None], ["desk", "shared"]),
        ("ada", {"agent": "desk"}, ["ada"], ["desk", "shared"]),
        ("ada", {}, ["ada"], ["shared"]),
    ],
)
async def test_no_route_reaches_past_the_user_and_the_agent(
    serve, store, notes, caller, query, users, places
):
    client = await serve(chain(echo), memory=store, identify=by_header)
    client.headers = as_user(caller)
    visible = {notes[owner] for owner in itertools.product(users, places)}
    for more in {}, {"q": "note"}, {"q": "note bob sales"}:
        assert {it["id"] for it in (await client.read(ENTRIES, **query, **more))["items"]} == visible
    for (user, place), id in notes.items():
        if id not in visible:
            for method in "PATCH", "DELETE":
                response = await client.request(
                    method, f"{ENTRIES}/{id}", params=query, json={"content": "x"}
                )
                assert_refused(response, 404, "not_found", "no entry")
            assert (await store.for_agent(place, user).get(id))["content"] == f"note {user} {place}"


async def test_a_user_can_name_neither_another_user_nor_their_way_round_it(serve, store, notes):
    client = await serve(chain(echo), memory=store, identify=by_header)
    client.headers, theirs = as_user("ada"), f"{ENTRIES}/{notes['bob', 'shared']}"
    routes = ("GET", "/v1/memory/owners"), ("GET", ENTRIES), ("POST", ENTRIES), ("PATCH", theirs)
    for (method, path), user in itertools.product([*routes, ("DELETE", theirs)], ["bob", ""]):
        response = await client.request(method, path, params={"user": user}, json={"content": "x"})
        assert_refused(response, 403, "forbidden", "can't act for another")
    assert {owner["user_id"] for owner in (await client.read("/v1/memory/owners"))["items"]} == {"ada"}
    found = await client.read(ENTRIES, namespace="shared,agent-runtime:desk,agent-runtime:sales")
    assert {entry["user_id"] for entry in found["items"]} == {"ada"}
    response = await client.get(ENTRIES, params={"agent": "desk", "namespace": "agent-runtime:sales"})
    assert_refused(response, 422, "invalid", "not both")
    added = await client.post(ENTRIES, json={"content": "note None shared", "namespace": "shared"})
    assert added.json()["id"] not in notes.values()
    assert await store.unbound("bob").get(added.json()["id"]) is None


async def test_a_common_entry_is_not_changed_on_behalf_of_one_user(serve, store, notes):
    client, common = await serve(chain(echo), memory=store), f"{ENTRIES}/{notes[None, 'shared']}"
    for method in "PATCH", "DELETE":
        response = await client.request(method, common, params={"user": "ada"}, json={"content": "x"})
        assert_refused(response, 422, "invalid", "common to all users")
    assert (await client.delete(common)).status_code == 204


async def test_hidden_entries_do_not_crowd_a_user_out_of_a_search(serve, store):
    await store.unbound().add("tea tea")
    await store.unbound("ada").add("Drinks tea on most days of the week")
    client = await serve(chain(echo), memory=store, identify=by_header)
    client.headers = as_user("ada")
    [hit] = (await client.read(ENTRIES, q="tea", limit=1))["items"]
    assert (hit["user_id"], hit["rank"]) == ("ada", 1)


async def test_an_app_without_memory_says_so(serve):
    assert_refused(await (await serve(chain(echo))).get(ENTRIES), 404, "not_found", "has no memory")


async def test_a_user_sees_an_entrys_origin_and_forgets_only_their_own_conversation(serve, store):
    async def learn(state, memory):
        await memory.add(state["user_input"])

    client, route = await serve(chain(learn), memory=store), "/v1/memory/conversations/s"
    await client.say("Likes green tea")
    [entry] = (await client.read(ENTRIES, user="u", agent="flow"))["items"]
    assert entry["origin"]["session_id"] == "s"
    assert (await client.delete(route)).status_code == 422
    guarded = await serve(chain(echo), memory=store, identify=by_header)
    assert (await guarded.delete(route, params={"user": "u"}, headers=as_user("bob"))).status_code == 403
    assert (await guarded.delete(route, headers=as_user("bob"))).json() == {"entries": 0}
    assert (await guarded.delete(route, headers=as_user("u"))).json() == {"entries": 1}
    assert await store.for_agent("flow", "u").get(entry["id"]) is None


async def test_edit_of_a_text_that_changed_meanwhile_is_refused_and_history_is_its_users(serve, store, notes):
    client = await serve(chain(echo), memory=store, identify=by_header)
    at, whose = f"{ENTRIES}/{notes['ada', 'desk']}", {"user": "ada", "agent": "desk"}

    def edit(content):
        return client.patch(at, params=whose, json={"content": content, "expected": "note ada desk"})

    assert (await edit("first")).status_code == 200
    assert (await edit("first")).status_code == 200
    assert_refused(await edit("second"), 409, "conflict", "changed meanwhile")
    assert (await client.read(at, **whose))["content"] == "first"
    assert [old["content"] for old in (await client.read(f"{at}/history", **whose))["items"]] == [
        "note ada desk"
    ]
    common = f"{ENTRIES}/{notes[None, 'desk']}"
    for path in at, f"{at}/history", common, f"{common}/history":
        assert (await client.get(path, params={"agent": "desk"}, headers=as_user("bob"))).status_code == 404


@pytest.mark.parametrize("caller", [None, "ada"])
async def test_search_is_paged(serve, store, caller):
    for number in range(7):
        await store.for_agent("desk", "ada").add(f"tea number {number}")
    client = await serve(chain(echo), memory=store, identify=by_header)
    hits, query = [], {"q": "tea", "user": "ada", "agent": "desk", "limit": 3}
    while query.get("cursor", True):
        page = (await client.get(ENTRIES, params=query, headers=as_user(caller))).json()
        hits += page["items"]
        query["cursor"] = page["next_cursor"]
    assert [hit["rank"] for hit in hits] == [1, 2, 3, 4, 5, 6, 7]
    assert len({hit["id"] for hit in hits}) == 7


async def test_owners_are_found_by_part_of_an_id_and_a_user_finds_only_themselves(serve, store):
    for user in "Ada-1", "ada_2", "bob":
        await store.for_agent("desk", user).add("note")
    client = await serve(chain(echo), memory=store, identify=by_header)
    for q, caller, found in [
        ("AD", None, ["Ada-1", "ada_2"]),
        ("_", None, ["ada_2"]),
        ("%", None, []),
        ("ad", "bob", []),
    ]:
        page = await client.get("/v1/memory/owners", params={"q": q}, headers=as_user(caller))
        assert [owner["user_id"] for owner in page.json()["items"]] == found
