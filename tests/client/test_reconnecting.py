"""The client when connections break and servers die."""

import asyncio

import pytest
from fastapi import FastAPI, Response

from plait.agents import LlmAgent
from plait.client import Client, streams
from plait.errors import Overloaded, Unavailable
from plait.graph import StateGraph
from plait.runners import answer
from plait.testing import ScriptedModel
from tests.server import scenario
from tests.server.harness import Gate, echo, payouts
from tests.support.graphs import chain
from tests.support.waiting import until

IDS = {"user_id": "u", "session_id": "s"}
WORDS = "one two three four five six"


def pieces(events):
    return "".join(event.get_text() for event in events if event.partial)


async def assert_each_stored_event_came_once(client, events):
    stored = await client.get_events(**IDS)
    assert [event.id for event in events if event.seq] == [it.id for it in stored if it.author != "user"]


async def test_a_run_streams_pauses_survives_a_kill_and_pays_once(tmp_path):
    async def ask(url):
        async with Client(url, token=scenario.TOKEN) as client:
            events = [event async for event in client.run_async(new_message="Pay", **IDS)]
        return pieces(events), events[-1].interrupt

    async def reply(url, question):
        async with Client(url, token=scenario.TOKEN) as client:
            return (await client.run(answer({question.id: scenario.APPROVAL}), **IDS)).text

    await scenario.survives_a_kill(tmp_path, ask, reply)


def slow_payment(log):
    class Slow(ScriptedModel):
        async def generate(self, request):
            async for response in super().generate(request):
                yield response
                if response.content.get_text() == "two " and "killed" not in log.lines:
                    await asyncio.Event().wait()

    async def pay(ctx):
        await ctx.once("pay", lambda: log.add("paid"))

    graph = StateGraph().add_node("pay", pay).add_llm_node("tell", Slow([WORDS]))
    return graph.set_entry_point("pay").add_edge("pay", "tell")


async def test_a_stream_goes_on_through_a_server_that_is_killed_in_the_middle_of_a_reply(tmp_path):
    with scenario.KillableServer(tmp_path, slow_payment) as server:
        await server.start()
        async with Client(server.url, token=scenario.TOKEN, retry_seconds=120) as client:
            events, restart = [], None
            async for event in client.run_async(new_message="Pay", **IDS):
                events.append(event)
                if event.get_text() == "two ":
                    server.kill()
                    server.effects.add("killed")
                    restart = asyncio.create_task(server.start())
            await restart
            assert (pieces(events), events[-1].get_text()) == (WORDS, WORDS)
            await assert_each_stored_event_came_once(client, events)
        assert server.effects.lines == ["paid", "killed"]


@pytest.mark.parametrize("every", [1, 3])
async def test_no_event_or_text_is_lost_or_repeated_wherever_the_connection_breaks(connect, every):
    class Slow(ScriptedModel):
        async def generate(self, request):
            async for response in super().generate(request):
                await asyncio.sleep(0.02)
                yield response

    model, events = Slow([WORDS]), []
    client = await connect(LlmAgent("desk", model=model), through_proxy=True)
    async for event in client.run_async(new_message="hi", **IDS):
        events.append(event)
        if len(events) % every == 0:
            client.proxy.drop()
    # A reply that began and ended while the client was away comes only whole.
    assert (pieces(events) in (WORDS, ""), len(model.requests)) == (True, 1)
    await assert_each_stored_event_came_once(client, events)


async def test_a_message_an_answer_and_a_signal_whose_replies_are_lost_count_once(connect):
    client = await connect(payouts(), through_proxy=True)
    client.proxy.lose_reply_to(b'"ask"')
    [question] = (await client.run("ask", **IDS)).interrupts
    client.proxy.lose_reply_to(b'"answers"')
    assert (await client.run(answer({question.id: {"ok": True}}), **IDS)).status == "completed"
    assert [event.author for event in await client.get_events(**IDS)].count("user") == 2

    await client.run("nap", **IDS)
    client.proxy.lose_reply_to(b'"euros"')
    await client.signal("paid", {"euros": 40}, **IDS)
    app = client.api.state.plait.app
    assert (len(await app.storage.names(app.key("u", "s"), "s/")), client.proxy.drops) == (1, 3)


async def test_a_cancel_whose_reply_is_lost_is_not_sent_again(connect):
    client = await connect(payouts(), through_proxy=True)
    await client.run("ask", **IDS)
    client.proxy.lose_reply_to(b"/cancel")
    with pytest.raises(Unavailable, match="connection"):
        await client.cancel_run_async(**IDS)


async def test_calls_with_one_idempotency_key_run_once_also_without_a_session_id(connect):
    client = await connect(chain(echo))
    first, second = [await client.run(text, user_id="u", idempotency_key="k") for text in "ab"]
    assert (first, first.text) == (second, "You said a")


async def test_an_overloaded_server_is_asked_again_until_the_time_is_up(connect, caplog):
    gate = Gate()
    client = await connect(gate.graph, max_runs=1)
    first = asyncio.create_task(client.run("first", **IDS))
    await gate.reached.wait()
    async with Client(client.url, token="t", retry_seconds=0) as impatient:
        with pytest.raises(Overloaded):
            await impatient.run("never", user_id="u")
    second = asyncio.create_task(client.run("second", user_id="u"))
    await until(lambda: "Trying again" in caplog.text)
    gate.opened.set()
    assert [(await it).text for it in (first, second)] == ["You said first", "You said second"]


async def test_a_server_that_stays_away_is_an_error_that_names_it(connect):
    client = await connect(chain(echo), through_proxy=True, retry_seconds=0.2)
    client.proxy.close()
    for call in client.run("hi", **IDS), client.list_sessions():
        with pytest.raises(Unavailable, match=client.proxy.url.rstrip("/")):
            await call


async def test_refusals_that_are_slow_to_come_use_up_the_time_too(connect, monkeypatch):
    monkeypatch.setattr(streams, "_HEALTHY_SECONDS", 0.01)
    gateway = FastAPI()

    @gateway.post("/{path:path}")
    async def time_out():
        await asyncio.sleep(0.02)
        return Response(status_code=504)

    client = await connect(chain(echo), around=lambda api: gateway, retry_seconds=0.2)
    with pytest.raises(Unavailable, match="504"):
        await asyncio.wait_for(client.run("hi", **IDS), 30)


async def test_leaving_the_loop_leaves_the_run_going(connect):
    gate = Gate()
    client = await connect(gate.graph)
    events = client.run_async(new_message="hi", **IDS)
    await anext(events)
    await events.aclose()
    await until(lambda: not client.api.state.plait.followers)
    gate.opened.set()
    async for event in client.follow(**IDS):
        if event.outcome:
            break
    assert event.get_text() == "You said hi"
