import asyncio
import math
from datetime import date

from pydantic import BaseModel

from plait.agents import LlmAgent
from plait.graph import END, State, StateGraph
from plait.testing import ScriptedModel
from tests.server.harness import Gate, S, assert_refused, echo, refunds
from tests.support.graphs import agent_of, chain


async def every_page(client, path, **params):
    items = []
    while True:
        page = await client.read(path, **params)
        items += page["items"]
        if page["next_cursor"] is None:
            return items
        params["cursor"] = page["next_cursor"]


async def test_sessions_and_approvals_are_listed_in_pages(serve):
    client = await serve(refunds())
    for user, session in "as", "at", "bs":
        await client.say(at=f"/v1/users/{user}/sessions/{session}")
    assert (await client.post("/v1/users/a/sessions/s/cancel")).json() == {"cancelled": True}

    async def listed(path, **params):
        items = await every_page(client, path, limit=1, **params)
        return sorted(each["user_id"] + each.get("session_id", each["id"]) for each in items)

    assert await listed("/v1/sessions") == ["as", "at", "bs"]
    assert await listed("/v1/sessions", status="cancelled") == ["as"]
    assert await listed("/v1/users/a/sessions") == ["as", "at"]
    assert await listed("/v1/approvals") == ["at", "bs"]
    [approval] = (await client.read("/v1/approvals", user="b"))["items"]
    assert (approval["payload"], approval["node_id"]) == ({"question": "Refund 40?"}, "approve")
    await client.post("/v1/users/b/sessions/s/runs", json={"answers": {approval["id"]: {"ok": True}}})
    assert await listed("/v1/approvals") == ["at"]
    assert_refused(await client.get("/v1/sessions?cursor=x"), 422, "invalid", "cursor")


async def test_events_and_history_come_in_pages(serve):
    client = await serve(refunds())
    await client.say()
    assert [event["seq"] for event in (await client.read(f"{S}/events", after=1, limit=2))["items"]] == [2, 3]
    steps = await every_page(client, f"{S}/history", limit=1)
    assert steps == (await client.read(f"{S}/history"))["items"]
    assert [(step["ran"], step["next"]) for step in steps] == [(["quote"], ["approve"]), ([], ["quote"])]
    assert (steps[0]["changed"], steps[0]["state"]["amount"]) == (["amount"], 40)


async def test_every_route_of_a_missing_session_says_so(serve):
    client = await serve(chain(echo))
    for path in "", "/events", "/history":
        assert_refused(await client.get(S + path), 404, "not_found", "no session 's'")
    for path in "/cancel", "/fork":
        assert_refused(await client.post(S + path, json={"step": 1}), 404, "not_found", "no session 's'")
    assert_refused(await client.delete(S), 404, "not_found", "no session 's'")
    assert_refused(await client.post(f"{S}/resume"), 404, "not_found", "no session 's'")
    assert_refused(await client.answer("id", {}), 409, "conflict", "no session 's'")
    assert (await client.read("/v1/sessions"))["items"] == []


class Order(BaseModel):
    due: date


class Shipping(State):
    order: Order


async def test_a_fork_takes_typed_changes_and_leaves_its_source_alone(serve):
    async def take(state):
        return {"order": Order(due=date(2030, 1, 1))}

    async def ship(state):
        return {"last_response": f"Due in {state['order'].due.year}."}

    client = await serve(chain(take, ship, schema=Shipping))
    await client.say()
    before = await client.read(S)
    [step] = [step["number"] for step in await every_page(client, f"{S}/history") if step["ran"] == ["take"]]

    async def fork(**body):
        return await client.post(f"{S}/fork", json={"step": step, "session_id": "s2"} | body)

    assert_refused(await fork(state={"ordr": 1}), 422, "invalid", "Did you mean 'order'?")
    assert_refused(await fork(state={"order": {"due": "soon"}}), 422, "invalid", "doesn't fit its type")
    assert_refused(await fork(step=99), 422, "invalid", "no step 99")
    assert_refused(await fork(session_id="s"), 422, "invalid", "exists already")
    copy = await fork(state={"order": {"due": "2041-02-03"}, "messages": before["state"]["messages"]})
    assert (copy.status_code, copy.json()["status"]) == (201, "forked"), copy.text
    assert (await client.post(f"{S}2/resume")).json()["text"] == "Due in 2041."
    assert (await fork(session_id=None)).json()["id"] not in ("s", "s2")
    assert await client.read(S) == before


async def test_a_cancelled_run_resumes_without_repeating_a_node(serve):
    gate = Gate()
    client = await serve(gate.graph)
    running = asyncio.create_task(client.say())
    await gate.reached.wait()
    await client.post(f"{S}/cancel")
    await running
    gate.opened.set()
    assert (await client.streamed("POST", f"{S}/resume"))[-1].data["text"] == "You said hi"
    assert gate.calls == ["first", "wait", "wait"]


async def test_deleting_a_session_stops_its_run(serve):
    gate = Gate()
    client = await serve(gate.graph)
    running = asyncio.create_task(client.say())
    await gate.reached.wait()
    assert (await client.delete(S)).status_code == 204
    reply = (await running).json()
    assert reply.get("status") == "cancelled" or reply["code"] == "not_found"
    assert (await client.get(S)).status_code == 404


async def test_state_that_json_lacks_is_still_shown(serve):
    class Odd(State):
        odd: dict

    async def write(state):
        odd = {1: b"\xff", "nan": math.nan, "half": "\ud800", "none": None}
        return {"odd": odd, "last_response": "\ud800"}

    client = await serve(chain(write, schema=Odd))
    shown = {"1": "_w==", "nan": "NaN", "half": "\ufffd", "none": None}
    assert (await client.say()).json()["text"] == "\ufffd"
    assert (await client.read(S))["state"]["odd"] == shown
    assert (await client.read(S, state=False))["state"] == {}
    assert (await client.read(f"{S}/history"))["items"][0]["state"]["odd"] == shown
    deltas = [event["actions"]["state_delta"] for event in (await client.read(f"{S}/events"))["items"]]
    assert [delta["odd"] for delta in deltas if "odd" in delta] == [shown]


async def test_the_shape_has_routes_nested_graphs_and_tools(serve):
    def lookup(order: str):
        """Find an order."""

    clerk = LlmAgent("clerk", model=ScriptedModel([]), tools=[lookup])
    inner = StateGraph().add_agent_node("ask", clerk).set_entry_point("ask")
    graph = chain(echo).add_agent_node("billing", agent_of(inner, "team"))
    graph.add_conditional_edges("echo", lambda state: "done", {"money": "billing", "done": END})
    app = await (await serve(graph)).read("/v1/app")
    assert (app["name"], app["agent"], app["has_memory"], app["user_id"]) == ("app", "flow", False, None)
    assert {(edge["source"], edge["target"], edge["label"]) for edge in app["graph"]["edges"]} >= {
        ("__start__", "echo", None),
        ("echo", "billing", "money"),
        ("echo", "__end__", "done"),
    }
    function, billing = app["graph"]["nodes"]
    assert (function["type"], billing["type"], billing["agent"]["kind"]) == ("function", "agent", "graph")
    [ask] = billing["agent"]["graph"]["nodes"]
    assert ask["agent"]["model"] == {"name": "scripted", "tools": ["lookup"]}
