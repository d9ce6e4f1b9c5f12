import asyncio
import base64
from urllib.parse import quote

import pytest

from plait.agents import LlmAgent
from plait.errors import ModelError
from plait.graph import StateGraph, interrupt
from plait.sessions import SqlSessionService
from plait.testing import ScriptedModel
from tests.server.harness import Gate, S, assert_refused, echo, ids, refunds
from tests.support.graphs import chain, side_by_side
from tests.support.waiting import until


async def test_a_message_gets_exactly_the_documented_reply(serve):
    client = await serve(LlmAgent("desk", model=ScriptedModel(["Hello there."])))
    assert (await client.say()).json() == {
        "status": "completed",
        "text": "Hello there.",
        "interrupts": [],
        "usage": {
            "prompt_token_count": 1,
            "candidates_token_count": 2,
            "total_token_count": 3,
            "cached_content_token_count": 0,
            "thoughts_token_count": 0,
            "cache_write_token_count": 0,
        },
    }
    assert await client.read("/healthz") == {"status": "ok"}
    assert (await client.head("/healthz")).status_code == 200


async def test_a_pause_is_answered_once(serve):
    paid = []
    client = await serve(refunds(paid))
    reply = (await client.say()).json()
    id = reply["interrupts"][0]["id"]
    assert (reply["status"], reply["text"]) == ("paused", "")
    assert reply["interrupts"] == [{"id": id, "payload": {"question": "Refund 40?"}}]
    assert_refused(await client.answer("wrong", {"ok": True}), 409, "conflict", "no open interrupt 'wrong'")
    assert_refused(await client.say(), 409, "conflict", "waits for an answer")

    replies = await asyncio.gather(*(client.answer(id, {"ok": True}) for _ in range(4)))
    assert sorted(reply.status_code for reply in replies) == [200, 409, 409, 409]
    assert_refused(await client.answer(id, {"ok": True}), 409, "conflict", "answered already")
    assert paid == [40]


async def test_abandon_drops_the_paused_turn(serve):
    client = await serve(refunds())
    [first] = (await client.say()).json()["interrupts"]
    [second] = (await client.say(abandon=True)).json()["interrupts"]
    assert (await client.answer(first["id"], {"ok": True})).status_code == 409
    assert (await client.answer(second["id"], {"ok": False})).json()["text"] == "Refused."


async def test_the_reply_lists_every_open_question_new_or_old(serve):
    async def ask(state):
        interrupt({"question": "Sure?"}, response_schema={"type": "object", "required": ["ok"]})

    graph = StateGraph().add_node("a", ask).add_node("b", ask).add_node("c", ask)
    client = await serve(side_by_side(graph, "a", "b", "c"))
    read = await client.streamed("POST", f"{S}/runs", json={"message": "hi"})
    first, *others = read[-1].data["interrupts"]
    assert len(others) == 2
    assert first["response_schema"]["required"] == ["ok"]
    assert ids(read) == list(range(1, (await client.read(S))["event_count"] + 1))
    assert_refused(await client.answer(first["id"], {}), 409, "conflict", "schema")
    assert (await client.answer(first["id"], {"ok": 1})).json()["interrupts"] == others


async def test_a_failure_is_reported_logged_and_can_be_resumed(serve, caplog):
    client = await serve(LlmAgent("desk", model=ScriptedModel([ModelError("No credit."), "Back."])))
    reply = (await client.say()).json()
    assert (reply["status"], reply["text"]) == ("failed", "")
    assert "No credit." in reply["error"]
    assert (await client.post(f"{S}/resume")).json()["text"] == "Back."
    assert "No credit." in caplog.text
    assert_refused(await client.post(f"{S}/resume"), 409, "conflict", "nothing to resume")


async def test_a_busy_session_refuses_a_message_and_can_be_cancelled(serve):
    gate = Gate()
    client = await serve(gate.graph)
    assert (await client.post(f"{S}/cancel")).status_code == 404
    running = asyncio.create_task(client.say())
    await gate.reached.wait()
    assert_refused(await client.say(), 409, "session_busy", "in use by another run")
    assert (await client.post(f"{S}/cancel")).json() == {"cancelled": True}
    assert (await running).json()["status"] == "cancelled"
    assert (await client.post(f"{S}/cancel")).json() == {"cancelled": False}


@pytest.mark.parametrize("accept", ["application/json", "text/event-stream"])
async def test_a_client_that_leaves_frees_its_place_and_its_run_goes_on(serve, accept, caplog):
    async def has_left():
        return client.api.state.plait.followers == 0

    gate = Gate()
    client = await serve(gate.graph)
    request = asyncio.create_task(client.say(headers={"Accept": accept}))
    await gate.reached.wait()
    request.cancel()
    await until(has_left)
    gate.opened.set()
    assert (await client.reaches("completed"))["state"]["last_response"] == "You said hi"
    assert caplog.text == ""


async def test_runs_past_the_limit_get_429_until_one_ends(serve):
    gate = Gate()
    client = await serve(gate.graph, max_runs=1)
    running = asyncio.create_task(client.say(headers={"Idempotency-Key": "k"}))
    await gate.reached.wait()
    refused = await client.say(at=f"{S}2")
    assert_refused(refused, 429, "overloaded", "limit of 1 runs")
    assert refused.headers["Retry-After"] == "1"
    assert (await client.get(f"{S}2")).status_code == 404
    async with client.following(
        "POST", f"{S}/runs", {"Idempotency-Key": "k"}, json={"message": "hi"}
    ) as again:
        assert (await anext(again)).id == 1
    gate.opened.set()
    await running
    assert (await client.say(at=f"{S}2")).json()["status"] == "completed"


async def test_requests_with_one_key_run_once_even_after_later_turns_and_a_restart(serve, sqlite_url):
    gate, key = Gate(), {"Idempotency-Key": "order 1"}
    client = await serve(gate.graph, SqlSessionService(sqlite_url))
    peer = await serve(gate.graph, SqlSessionService(sqlite_url))
    twins = asyncio.gather(*(each.say("one", headers=key) for each in [client, peer] * 3))
    await gate.reached.wait()
    gate.opened.set()
    assert [reply.json().get("text") for reply in await twins] == ["You said one"] * 6
    await client.say("two")
    restarted = await serve(gate.graph, SqlSessionService(sqlite_url))
    assert (await restarted.say("one", headers=key)).json()["text"] == "You said one"
    assert gate.calls.count("first") == 2


async def test_a_repeated_answer_with_its_key_gets_the_first_result(serve):
    paid, key = [], {"Idempotency-Key": "k"}
    client = await serve(refunds(paid))
    [question] = (await client.say()).json()["interrupts"]
    assert (await client.answer("wrong", {}, key)).status_code == 409
    for _ in range(2):
        assert (await client.answer(question["id"], {"ok": True}, key)).json()["text"] == "Refunded 40."
    assert paid == [40]


async def test_a_repeat_of_a_paused_run_gets_its_own_usage(serve):
    async def ask(state):
        interrupt("Sure?")

    model = ScriptedModel(["one", "one two three"])
    graph = chain(ask).add_llm_node("talk", model).set_entry_point("talk")
    client = await serve(graph)
    first = (await client.say(headers={"Idempotency-Key": "k"})).json()
    await client.say(abandon=True)
    assert (await client.say(headers={"Idempotency-Key": "k"})).json() == first


async def test_a_message_may_carry_a_file(serve):
    model, data = ScriptedModel(["A cat."]), bytes(range(256))
    client = await serve(LlmAgent("desk", model=model))
    image = {"inline_data": {"data": base64.b64encode(data).decode(), "mime_type": "image/png"}}
    assert (await client.say({"parts": [{"text": "What?"}, image]})).json()["text"] == "A cat."
    assert model.requests[0].contents[0].parts[1].inline_data.data == data


async def test_ids_may_hold_any_character(serve):
    client = await serve(chain(echo))
    names = ["a/b", "a%2Fb", "100%", "é ?#", "a/sessions/b"]
    for name in names:
        at = f"/v1/users/{quote(name, safe='')}/sessions/{quote(name, safe='')}"
        assert (await client.say(name, at)).json()["text"] == f"You said {name}"
    listed = (await client.read("/v1/sessions"))["items"]
    assert sorted((each["user_id"], each["id"]) for each in listed) == sorted((name, name) for name in names)


async def test_a_session_deleted_under_its_run_fails_the_waiting_request(serve):
    gate = Gate()
    client = await serve(gate.graph)
    running = asyncio.create_task(client.say())
    await gate.reached.wait()
    await client.runner.session_service.delete_session(app_name="app", user_id="u", session_id="s")
    gate.opened.set()
    assert_refused(await running, 404, "not_found", "no session 's'")
