"""Handing a message over to run later, as from a tool or a web handler."""

import asyncio

import pytest

from plait.agents import LlmAgent
from plait.errors import InvalidArgument
from plait.graph import interrupt
from plait.middleware import Blocked, Middleware, Redact
from plait.runners import answer
from plait.sessions import SqlSessionService
from plait.testing import ScriptedModel, tool_call
from tests.support.graphs import IDS, App, chain


async def echo(state):
    if state["user_input"] == "ask":
        interrupt("Go on?")
    return {"last_response": state["user_input"]}


async def due(app):
    return [(result.status, result.text) for result in await app.runner.run_due()]


async def test_messages_run_later_in_order_and_those_with_one_key_once():
    app = App(chain(echo))
    await asyncio.gather(*(app.runner.enqueue("first", **IDS, idempotency_key="k") for _ in range(3)))
    await app.runner.enqueue("second", **IDS)
    assert (await app.session()).events == []
    assert await due(app) == [("completed", "first"), ("completed", "second")]

    await app.runner.enqueue("first again", **IDS, idempotency_key="k")
    assert await due(app) == []


async def test_message_waits_behind_a_pause():
    app = App(chain(echo))
    [asked] = (await app.run("ask")).interrupts
    await app.runner.enqueue("next", **IDS)
    assert await due(app) == []
    await app.answer(asked, {})
    assert await due(app) == [("completed", "next")]


async def test_middleware_sees_the_message_before_it_is_stored(tmp_path):
    class NoBetting(Middleware):
        async def on_input(self, ctx, message):
            if "casino" in message.get_text():
                raise Blocked("No.")
            return message

    async with SqlSessionService(tmp_path / "s.db") as sessions:
        app = App(chain(echo), sessions, middleware=[Redact("swordfish"), NoBetting()])
        await app.runner.enqueue("It is swordfish.", **IDS)
        await app.runner.enqueue("A casino?", **IDS)
        stored = b"".join(file.read_bytes() for file in tmp_path.iterdir())
        assert b"It is [redacted]." in stored
        assert b"swordfish" not in stored
        assert b"casino" not in stored
        assert await due(app) == [("completed", "It is [redacted]."), ("blocked", "No.")]


async def test_tool_starts_a_run_that_outlives_its_own_turn():
    later = App(chain(echo))

    async def hand_over(ctx):
        await later.runner.enqueue("ask", user_id="u", session_id="job", idempotency_key=ctx.idempotency_key)

    model = ScriptedModel([tool_call("hand_over"), "It is in hand."])
    chat = App(LlmAgent("chat", model=model, tools=[hand_over]), later.service)
    assert (await chat.run()).text == "It is in hand."
    assert await due(later) == [("paused", "")]


@pytest.mark.parametrize(
    ("message", "options", "reason"),
    [
        (answer({"id": {}}), {}, "Give answers to `run`"),
        (7, {}, "not int"),
        ("Hi", {"idempotency_key": ""}, "idempotency key"),
        ("Hi", {"user_id": ""}, "user_id"),
    ],
)
async def test_what_cannot_be_queued_is_refused_and_makes_no_session(message, options, reason):
    app = App(chain(echo))
    with pytest.raises(InvalidArgument, match=reason):
        await app.runner.enqueue(message, **IDS | options)
    assert (await app.service.list_sessions()).sessions == []
