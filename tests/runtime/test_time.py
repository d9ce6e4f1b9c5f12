"""The core of waiting, on every backend. `tests/workers` has the rest, under `background` and on Temporal."""

import asyncio
from datetime import timedelta

import pytest
from pydantic import BaseModel

from plait.agents import LlmAgent
from plait.errors import InvalidArgument, NotAnApprover, ResumeError
from plait.graph import interrupt
from plait.runners import Caller, answer
from plait.storage.base import SessionKey
from plait.testing import ScriptedModel, tool_call
from tests.support.graphs import IDS, App, chain, texts
from tests.support.waiting import until


async def echo(state):
    return {"last_response": state["user_input"]}


async def test_run_sleeps_for_a_week_and_a_queued_message_waits_behind_it(service, clock):
    async def nap(state, ctx):
        if state["user_input"] == "nap":
            await ctx.sleep(timedelta(days=7))

    app = App(chain(nap, echo), service)
    asleep = await app.run("nap")
    assert (asleep.status, asleep.interrupts) == ("waiting", [])
    assert asleep.wake_at == pytest.approx(clock.now().timestamp() + 7 * 86400, abs=60)
    with pytest.raises(ResumeError, match="a time or a signal"):
        await app.run("now")
    clock.advance(days=6)
    assert await app.runner.run_due() == []
    clock.advance(days=1)
    behind = await app.run("later", if_busy="queue")
    assert (behind.text, behind.state["user_input"]) == ("later", "later")
    assert [event.get_text() for event in (await app.session()).events if event.outcome == "completed"] == [
        "nap",
        "later",
    ]


class Paid(BaseModel):
    euros: int


async def test_signals_are_checked_used_once_in_order_and_time_out(service, clock):
    async def collect(state, ctx):
        got = []
        try:
            while True:
                got.append((await ctx.wait_for("paid", timeout=60, schema=Paid)).euros)
        except TimeoutError:
            return {"last_response": str(got)}

    app = App(chain(collect), service)
    assert [wait.signal for wait in (await app.run()).waits] == ["paid"]
    with pytest.raises(InvalidArgument, match="doesn't fit"):
        await app.runner.signal("paid", {"euros": "many"}, **IDS)
    for euros, key in (1, "a"), (2, "b"), (1, "a"):
        await app.runner.signal("paid", {"euros": euros}, **IDS, idempotency_key=key)
    assert [result.status for result in await app.runner.run_due()] == ["waiting"]
    await app.runner.signal("paid", {"euros": 2}, **IDS, idempotency_key="b")
    clock.advance(61)
    assert [result.text for result in await app.runner.run_due()] == ["[1, 2]"]
    assert await app.runner.run_due() == []


async def test_steering_joins_the_turn_before_its_next_model_call_and_is_stored_once(service):
    steering = []

    async def look():
        steering.append(asyncio.create_task(app.run("Make it two.", if_busy="steer")))
        await until(lambda: service._storage.names(SessionKey("app", **IDS), "i/"))

    model = ScriptedModel([tool_call("look"), "Two."])
    app = App(LlmAgent("a", model=model, tools=[look]), service)
    result = await app.run("One, please.")
    assert texts(model.requests[1])[-1] == "Make it two."
    assert (await steering[0]).invocation_id == result.invocation_id
    assert [message.get_text() for message in (await app.state())["messages"]].count("Make it two.") == 1


async def test_replace_cancels_the_running_turn(service):
    began = asyncio.Event()

    async def hang(state):
        if state["user_input"] == "old":
            began.set()
            await asyncio.Event().wait()

    app = App(chain(hang, echo), service)
    old = asyncio.create_task(app.run("old"))
    await began.wait()
    assert ((await app.run("new", if_busy="replace")).text, (await old).status) == ("new", "cancelled")


async def test_schedule_fires_once_after_downtime_and_goes_with_its_session(service, clock):
    app = App(chain(echo), service)
    await app.runner.schedule("digest", "0 9 * * *", "news", **IDS, timezone="America/New_York")
    assert await app.runner.run_due() == []
    clock.advance(days=3)
    assert [result.text for result in await app.runner.run_due()] == ["news"]
    assert await app.runner.run_due() == []
    assert [session.id for session in await app.service.list_sessions()] == ["s"]
    await app.service.delete_session(app_name="app", **IDS)
    assert await app.runner.list_schedules(user_id="u") == []


async def test_only_a_named_approver_answers_and_is_reminded_until_then(service, clock):
    async def review(state):
        interrupt("Pay?", approvers=["role:finance"], remind=timedelta(hours=1))

    notices = []
    app = App(chain(review, echo), service, on_interrupt=notices.append)
    [asked] = (await app.run()).interrupts
    for _ in range(2):
        assert await app.runner.run_due() == []
        clock.advance(hours=1)
    assert [(notice.id, notice.reminder) for notice in notices] == [(asked.id, 0), (asked.id, 1)]
    for by in None, "mia", Caller("u", roles={"finance"}):
        with pytest.raises(NotAnApprover):
            await app.run(answer({asked.id: {}}, by=by))
    await app.run(answer({asked.id: {}}, by=Caller("mia", roles={"finance"})))
    assert [event.answered_by for event in (await app.session()).events if event.answered_by] == ["mia"]


async def test_late_answer_loses_to_the_default_though_nothing_kept_the_time(service, clock):
    async def review(state):
        return {
            "last_response": interrupt("Pay?", deadline=timedelta(days=1), default={"status": "no"})["status"]
        }

    app = App(chain(review), service)
    [asked] = (await app.run()).interrupts
    clock.advance(days=1)
    with pytest.raises(ResumeError, match="deadline"):
        await app.run(answer({asked.id: {"status": "yes"}}))
    assert (await app.state())["last_response"] == "no"


async def test_background_wakes_a_sleeping_run(service):
    async def nap(state, ctx):
        await ctx.sleep(0.05)

    app = App(chain(nap, echo), service)
    async with app.runner.background():
        await app.run()

        async def completed():
            return (await app.session()).status == "completed"

        await until(completed)
    assert (await app.state())["last_response"] == "hi"
