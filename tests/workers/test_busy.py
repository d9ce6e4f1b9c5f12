"""Messages to a busy session, under `background` and on Temporal's workers alike."""

import asyncio

import pytest

from plait.agents import LlmAgent
from plait.errors import SessionBusy
from plait.graph import StateGraph, interrupt
from plait.middleware import Redact
from plait.testing import ScriptedModel, tool_call
from tests.support.graphs import assert_valid, chain, link, texts
from tests.workers.sites import Gate


def held_at(gate):
    """Echoes each message, but "slow" waits at the gate, "nap" sleeps first, and "ask" pauses."""

    async def echo(state, ctx):
        match state["user_input"]:
            case "slow":
                await gate.wait()
            case "nap":
                await ctx.sleep(3600)
            case "ask":
                interrupt("Go on?")
        return {"last_response": state["user_input"]}

    return chain(echo)


async def begin(app, gate, message="slow"):
    task = asyncio.create_task(app.run(message))
    await gate.reached.wait()
    return task


async def test_queued_messages_run_in_order_and_each_gets_its_own_result(deploy):
    app = await deploy(held_at(gate := Gate()))
    first = await begin(app, gate)
    with pytest.raises(SessionBusy):
        await app.run("refused")
    queued = [await app.queue(text) for text in ("one", "two", "three")]
    queued[1].cancel()
    gate.opened.set()
    assert [(await task).text for task in (first, queued[0], queued[2])] == ["slow", "one", "three"]
    assert await app.answers(4) == ["slow", "one", "two", "three"]


async def test_queue_waits_behind_a_sleep_and_a_pause_and_so_does_steering(deploy, clock):
    app = await deploy(held_at(Gate()))
    await app.run("nap")
    asking, steering = await app.queue("ask"), await app.queue("last", "steer")
    await app.has_nothing_due(clock.now())
    clock.advance(hours=1)
    await app.answer((await asking).interrupts[0], {})
    assert (await steering).text == "last"
    assert await app.answers(3) == ["nap", "ask", "last"]


async def test_replacement_goes_before_the_queue_and_cancels_nothing_in_it(deploy, clock):
    app = await deploy(held_at(gate := Gate()))
    await app.run("nap")
    # Whoever keeps the time runs these, and would go straight from one to the next.
    slow, behind = await app.queue("slow"), await app.queue("behind")
    clock.advance(hours=1)
    await gate.reached.wait()
    assert (await app.run("new", if_busy="replace")).text == "new"
    assert ((await slow).status, (await behind).text) == ("cancelled", "behind")
    assert await app.answers(3) == ["nap", "new", "behind"]


async def test_replacements_that_race_are_all_taken_and_one_completes(deploy):
    app = await deploy(held_at(Gate()))
    await app.run("nap")
    replies = await asyncio.gather(*(app.run(text, if_busy="replace") for text in "abc"))
    assert {reply.status for reply in replies} <= {"completed", "cancelled"}
    assert (await app.session()).status == "completed"


async def test_steering_is_screened_reaches_each_later_agent_and_is_stored_once(deploy):
    gate = Gate()

    async def look():
        await gate.wait()

    first, second = ScriptedModel([tool_call("look"), "Draft."]), ScriptedModel(["Final."])
    graph = StateGraph().add_agent_node("writer", LlmAgent("writer", model=first, tools=[look]))
    graph.add_llm_node("editor", second, "Edit.")
    app = await deploy(link(graph, "writer", "editor"), middleware=[Redact("secret")])
    running = await begin(app, gate, "Write.")
    steering = await app.queue("Shorter, secret.", "steer")
    gate.opened.set()

    assert (await steering).text == (await running).text == "Final."
    for request in first.requests[1], second.requests[0]:
        assert_valid(request)
        [seen] = [text for text in texts(request) if "Shorter" in text]
        assert "secret" not in seen
    session = await app.session()
    assert [event.get_text() for event in session.events if event.author == "user"] == ["Write.", seen]
    assert [message.get_text() for message in session.state["messages"]].count(seen) == 1


async def test_steering_outlasts_a_sleep_in_its_turn(deploy, clock):
    gate = Gate()

    async def look():
        await gate.wait()

    async def nap(ctx):
        await ctx.sleep(3600)

    model = ScriptedModel([tool_call("look"), tool_call("nap"), "Done."])
    app = await deploy(LlmAgent("a", model=model, tools=[look, nap]))
    await begin(app, gate, "Go.")
    steering = await app.queue("Gently.", "steer")
    gate.opened.set()
    assert (await steering).status == "waiting"
    clock.advance(hours=1)
    session = await app.reaches("completed")
    assert texts(model.requests[2])[: len(model.requests[1].contents)] == texts(model.requests[1])
    assert texts(model.requests[2]).count("Gently.") == 1
    assert [message.get_text() for message in session.state["messages"]].count("Gently.") == 1


async def test_steering_that_finds_no_more_model_calls_gets_a_turn_of_its_own(deploy):
    app = await deploy(held_at(gate := Gate()))
    running = await begin(app, gate)
    steering = await app.queue("late", "steer")
    gate.opened.set()
    assert ((await running).text, (await steering).text) == ("slow", "late")
