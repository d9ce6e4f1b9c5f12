"""Interrupts that name who may answer them."""

import asyncio

from plait.graph import State, StateGraph, interrupt
from tests.server.harness import S, as_user, assert_refused, by_header, payouts, thread
from tests.support.graphs import side_by_side

OK = {"ok": True}
MIA = as_user("mia")


async def paused(client, message="approve", at=S):
    [asked] = (await client.say(message, at)).json()["interrupts"]
    return asked["id"]


async def answered_by(client, at=S):
    events = (await client.read(f"{at}/events"))["items"]
    return [event["answered_by"] for event in events if "answered_by" in event]


async def test_approver_sees_the_payload_alone_and_gets_only_an_acknowledgement(serve):
    client = await serve(payouts(), identify=by_header)
    id = await paused(client)
    [listed] = (await client.get("/v1/approvals", headers=MIA)).json()["items"]
    assert (listed["id"], listed["payload"]) == (id, {"question": "Pay 40?"})
    assert listed["user_id"] is listed["session_id"] is listed["node_id"] is None

    async def send(answer):
        return await client.post(f"/v1/approvals/{id}", json={"answer": answer}, headers=MIA)

    assert_refused(await send({"ok": "maybe"}), 409, "conflict", "doesn't fit its schema")
    assert (await send(OK)).json() == {"accepted": True}
    await client.reaches("completed")
    assert await answered_by(client) == ["mia"]
    assert_refused(await send(OK), 404, "not_found", "has been answered")


async def test_refusal_tells_an_approver_nothing_of_the_session(serve):
    began, go_on = asyncio.Event(), asyncio.Event()

    async def ask(state):
        interrupt("Pay?", approvers=["mia"])
        began.set()
        await go_on.wait()

    graph = side_by_side(StateGraph(State).add_node("one", ask).add_node("two", ask), "one", "two")
    client, at = await serve(graph, identify=by_header), "/v1/users/private-user/sessions/private-session"
    first, second = (await client.say(at=at)).json()["interrupts"]
    await client.post(f"/v1/approvals/{first['id']}", json={"answer": OK}, headers=MIA)
    await began.wait()
    taken, again = [
        await client.post(f"/v1/approvals/{second['id']}", json={"answer": OK}, headers=MIA) for _ in range(2)
    ]
    assert taken.json() == {"accepted": True}
    assert_refused(again, 409, "conflict", "has been answered")
    assert "private" not in again.text
    go_on.set()
    await client.reaches("completed", at)


async def test_who_answers_comes_from_identify_unless_an_operator_states_it(serve):
    client = await serve(payouts(), identify=by_header)

    def by_runs(id, headers, **by):
        return client.post(f"{S}/runs", json={"answers": {id: OK}, **by}, headers=headers)

    def by_ag_ui(id, headers, **by):
        resume = [{"interruptId": id, "status": "resolved", "payload": OK}]
        body = thread("approve", threadId="s", resume=resume, forwardedProps={"plait": by})
        return client.post("/v1/users/u/ag-ui", json=body, headers=headers)

    for send in by_runs, by_ag_ui:
        id = await paused(client)
        assert_refused(await send(id, as_user("u", "finance")), 403, "forbidden", "session's own user")
        assert_refused(await send(id, as_user("u"), by="mia"), 403, "forbidden", "Only an operator")
        assert_refused(await send(id, {}), 403, "forbidden", "doesn't say who")
        assert_refused(await send(id, {}, by="bob"), 403, "forbidden", "'bob' is not one")
        assert_refused(await send(id, {}, by=""), 422, "invalid", "user_id")
        assert_refused(await send(id, {}, by=7), 422, "invalid", "by")
        assert (await send(id, {}, by={"user_id": "fay", "roles": ["finance"]})).status_code == 200
        assert (await send(await paused(client, "ask"), as_user("u"))).status_code == 200
    assert await answered_by(client) == ["fay", "u", "fay", "u"]


async def test_list_has_what_names_the_caller_and_then_their_own_at_any_page_size(serve):
    client = await serve(payouts(), identify=by_header)
    named = [await paused(client, at=f"/v1/users/u/sessions/{n}") for n in range(3)]
    own = [await paused(client, "ask", f"/v1/users/fay/sessions/{n}") for n in range(2)]
    not_hers = await paused(client, at="/v1/users/fay/sessions/own-payout")
    await paused(client, "ask")

    async def listed(headers, **query):
        ids = []
        while True:
            page = (await client.get("/v1/approvals", params=query, headers=headers)).json()
            ids += [each["id"] for each in page["items"]]
            if not page["next_cursor"]:
                return ids
            query["cursor"] = page["next_cursor"]

    fay = as_user("fay", "finance")
    for limit in 1, 2, 3, 4, 100:
        assert await listed(fay, limit=limit) == [*named, *reversed(own)]
        assert await listed({}, approver="fay", role="finance", limit=limit) == named
    assert await listed(fay, user="fay") == [not_hers, *reversed(own)]
    assert len(await listed({})) == 7
    assert_refused(await client.get("/v1/approvals?cursor=named:x", headers=fay), 422, "invalid", "cursor")
    assert_refused(await client.get("/v1/approvals?role=finance"), 422, "invalid", "approver")
