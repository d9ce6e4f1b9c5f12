"""Sleeps and signals, under `background` and on Temporal's workers alike."""

import asyncio
import time
from datetime import UTC, datetime, timedelta

import pytest
from pydantic import BaseModel

from plait.agents import LlmAgent
from plait.errors import InvalidArgument, ResumeError, SessionNotFound
from plait.graph import StateGraph, interrupt
from plait.runners import Runner
from plait.sessions import session_service
from plait.testing import Clock, ScriptedModel, tool_call
from tests.support.graphs import IDS, agent_of, chain, link, results, side_by_side
from tests.support.processes import Log, ended, process
from tests.support.workers import Logged, die


class Paid(BaseModel):
    euros: int


async def echo(state):
    return {"last_response": state["user_input"]}


async def test_short_sleep_ends_by_a_real_timer_and_not_early(deploy):
    times = []

    async def nap(state, ctx):
        await ctx.once("before", lambda: times.append(time.time()))
        await ctx.sleep(0.4)
        times.append(time.time())

    app = await deploy(chain(nap, echo))
    await app.run()
    assert await app.answers(1) == ["hi"]
    before, after = times
    assert after - before >= 0.4


async def test_tool_of_a_nested_agent_sleeps_and_waits_beside_a_branch_that_sleeps_longer(deploy, clock):
    async def chase(ctx):
        await ctx.sleep(timedelta(days=1))
        return (await ctx.wait_for("paid", schema=Paid)).euros

    async def review(state, ctx):
        await ctx.sleep_until(datetime(2030, 1, 14, tzinfo=UTC))
        return {"log": ["reviewed"]}

    model = ScriptedModel([tool_call("chase"), "Paid."])
    inner = link(StateGraph().add_agent_node("clerk", LlmAgent("clerk", model=model, tools=[chase])), "clerk")
    graph = StateGraph(Logged).add_agent_node("inner", agent_of(inner, "inner")).add_node("review", review)
    app = await deploy(side_by_side(graph, "inner", "review"))

    asleep = await app.run()
    assert (asleep.status, asleep.interrupts, len(asleep.waits)) == ("waiting", [], 2)
    assert asleep.wake_at == pytest.approx(clock.now().timestamp() + 86400, abs=60)
    assert list(await app.sessions.list_sessions(app_name="app", waiting=True)) == []
    clock.advance(days=1)
    await app.reaches(lambda session: "paid" in [wait.signal for wait in session.waits])
    await app.signal("paid", {"euros": 7})
    session = await app.reaches(lambda session: session.status == "waiting" and len(session.waits) == 1)
    assert session.wake_at == datetime(2030, 1, 14, tzinfo=UTC).timestamp()
    clock.advance(days=6)
    assert (await app.reaches("completed")).state["log"] == ["reviewed"]
    assert [results(request) for request in model.requests] == [[], [{"result": 7}]]
    assert await app.due() == []


async def test_waits_gathered_in_one_node_run_at_the_same_time(deploy, clock):
    async def both(state, ctx):
        got = await asyncio.gather(ctx.sleep(3600), ctx.wait_for("a"), ctx.wait_for("b"), ctx.sleep(3600))
        return {"last_response": str(got)}

    app = await deploy(chain(both))
    await app.run()
    await app.signal("b", 2)
    await app.signal("a", 1)
    clock.advance(hours=1)
    assert await app.answers(1) == ["[None, 1, 2, None]"]


async def test_parallel_branches_that_wait_for_one_name_get_a_signal_each(deploy):
    async def take(state, ctx):
        return {"log": [await ctx.wait_for("job")]}

    graph = StateGraph(Logged).add_node("left", take).add_node("right", take)
    app = await deploy(side_by_side(graph, "left", "right"))
    await app.run()
    await app.signal("job", "one")
    await app.reaches(lambda session: session.status == "waiting" and len(session.waits) == 1)
    await app.signal("job", "two")
    assert sorted((await app.reaches("completed")).state["log"]) == ["one", "two"]


async def test_early_signals_are_used_in_order_dropped_if_unfit_and_lapse_with_the_turn(deploy):
    async def collect(state, ctx):
        interrupt("Begin?")
        got = [(await ctx.wait_for("paid", schema=Paid)).euros for _ in range(2)]
        return {"last_response": str(got)}

    app = await deploy(chain(collect))
    [begin] = (await app.run()).interrupts
    for euros, key in (1, "a"), ("many", "b"), (1, "a"), (2, "c"), (3, "d"):
        await app.signal("paid", {"euros": euros}, idempotency_key=key)
    assert (await app.answer(begin, {})).text == "[1, 2]"
    notes = [event.custom_metadata or {} for event in (await app.session()).events]
    assert [note["signal_dropped"] for note in notes if "signal_dropped" in note] == ["paid"]

    [begin] = (await app.run()).interrupts
    assert (await app.answer(begin, {})).status == "waiting"
    with pytest.raises(InvalidArgument, match="doesn't fit its schema, and the run keeps waiting"):
        await app.signal("paid", {"euros": "many"})
    assert await app.records("s/") == []


@pytest.mark.parametrize(("sent_after", "text"), [(59, "data"), (61, "timed out")])
async def test_signal_counts_by_when_it_was_sent_however_late_the_run_wakes(deploy, clock, sent_after, text):
    async def wait(state, ctx):
        try:
            return {"last_response": await ctx.wait_for("go", timeout=timedelta(minutes=60))}
        except TimeoutError:
            return {"last_response": "timed out"}

    app = await deploy(chain(wait))
    await app.run()
    await app.stop()
    clock.advance(minutes=sent_after)
    await app.signal("go", "data")
    clock.advance(days=1)
    await app.start()
    assert await app.answers(1) == [text]


async def test_run_with_an_interrupt_and_a_sleep_is_paused_and_a_cancel_withdraws_both(deploy, clock):
    async def nap(state, ctx):
        if state["user_input"] == "hi":
            await ctx.sleep(timedelta.max)

    async def ask(state):
        if state["user_input"] == "hi":
            interrupt("Go on?")

    app = await deploy(side_by_side(StateGraph().add_node("nap", nap).add_node("ask", ask), "nap", "ask"))
    paused = await app.run()
    assert (paused.status, len(paused.interrupts), len(paused.waits)) == ("paused", 1, 1)
    assert (await app.answer(paused.interrupts[0], {})).status == "waiting"
    with pytest.raises(ResumeError, match="a time or a signal"):
        await app.run("again")
    assert (await app.sessions.prune(idle_for=timedelta())).sessions == 0
    assert await app.cancel()
    assert await app.due() == []
    assert (await app.run("again")).status == "completed"


def payout(log, then=None):
    async def pay(ctx):
        await ctx.sleep(3600)
        data = await ctx.wait_for("go")
        await ctx.once("pay", lambda: log.add(f"paid {data}"))
        if then:
            await then()
        return data

    def reply(request):
        return str(results(request)) if results(request) else tool_call("pay")

    return LlmAgent("flow", model=ScriptedModel(reply), tools=[pay])


async def wake_and_die(url, log):
    runner = Runner("app", payout(log, die), session_service(url), lease_seconds=0.3)
    with Clock() as clock:
        await runner.run("hi", **IDS)
        for data in "first", "second":
            await runner.signal("go", data, **IDS)
        clock.advance(hours=1)
        await runner.run_due()


async def test_run_killed_after_it_woke_keeps_its_signal_and_does_not_sleep_again(
    deploy, sqlite_url, tmp_path
):
    log = Log(tmp_path / "log")
    with process(wake_and_die, sqlite_url, log) as child:
        assert await ended(child) == -9
    app = await deploy(payout(log))
    assert await app.answers(1) == ["[{'result': 'first'}]"]
    assert log.lines == ["paid first"]


async def test_session_that_cannot_resume_keeps_its_signal_for_the_next_deploy(deploy, clock):
    async def wait(state, ctx):
        return {"last_response": await ctx.wait_for("go")}

    app = await deploy(chain(wait))
    await app.run()
    await app.stop()
    await app.start(chain(echo))
    await app.signal("go", "kept")
    assert "wait" in (await app.reaches(lambda session: session.error)).error
    await app.has_nothing_due(clock.now())
    await app.stop()
    await app.start(chain(wait))
    clock.advance(minutes=2)
    assert await app.answers(1) == ["kept"]


async def test_deleting_a_session_or_erasing_a_user_leaves_nothing_due(deploy, clock):
    async def nap(state, ctx):
        await ctx.sleep(3600)

    app = await deploy(chain(nap))
    for session_id in "s", "other":
        await app.run(session_id=session_id)
        await app.signal("unread", session_id=session_id)
        await app.runner.schedule(session_id, "0 12 * * *", "hi", user_id="u", session_id=session_id)
    behind = await app.queue("behind")

    await app.sessions.delete_session(app_name="app", **IDS)
    with pytest.raises(SessionNotFound, match="deleted"):
        await behind
    assert [schedule.name for schedule in await app.runner.list_schedules(user_id="u")] == ["other"]
    assert "s" not in [mark.key.session_id for mark in await app.due()]
    assert await app.sessions.erase_user("u") == 1
    assert (await app.due(), await app.runner.list_schedules(user_id="u")) == ([], [])
