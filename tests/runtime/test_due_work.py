"""Bad input to waits and schedules, their limits, clock changes, and due work that can't be done."""

import asyncio
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from plait.agents import LlmAgent
from plait.errors import InvalidArgument, Overloaded, ResumeError, RunFailed, SessionNotFound
from plait.graph import interrupt
from plait.limits import MAX_QUEUED_MESSAGES, MAX_SCHEDULES, MAX_SIGNAL_BYTES, MAX_UNREAD_SIGNALS
from plait.runtime import scheduler
from plait.sessions import session_service
from plait.sessions.service import leases_of
from plait.storage.base import SessionKey
from plait.testing import Clock, ScriptedModel, tool_call
from plait.tools import FunctionTool
from plait.types import Content, Part
from tests.support.graphs import IDS, App, chain
from tests.support.storages import save
from tests.support.waiting import until

KEY = SessionKey("app", **IDS)


async def echo(state):
    return {"last_response": state["user_input"]}


async def nap(state, ctx):
    await ctx.sleep(3600)


async def listen(state, ctx):
    return {"last_response": await ctx.wait_for("go")}


@pytest.mark.parametrize(
    ("wait", "reason"),
    [
        (lambda ctx: ctx.sleep_until(datetime(2030, 1, 1)), "has no zone"),
        (lambda ctx: ctx.sleep_until("tomorrow"), "takes a datetime"),
        (lambda ctx: ctx.sleep("5"), "number of seconds"),
        (lambda ctx: ctx.sleep(float("nan")), "number of seconds"),
        (lambda ctx: ctx.sleep(10**400), "number of seconds"),
        (lambda ctx: ctx.wait_for(""), "signal's name"),
        (lambda ctx: ctx.wait_for("go", timeout=True), "number of seconds"),
    ],
)
async def test_wait_that_could_not_work_fails_with_the_reason(wait, reason):
    async def node(state, ctx):
        await wait(ctx)

    with pytest.raises(RunFailed, match=reason):
        await App(chain(node)).run()


@pytest.mark.parametrize(
    ("cron", "zone", "reason"),
    [
        ("every day", "UTC", "not a cron line"),
        ("61 * * * *", "UTC", "bad minute"),
        ("0 0 30 2 *", "UTC", "not a cron line"),
        ("*/0 * * * *", "UTC", "not a cron line"),
        ("٣ ² * * *", "UTC", "not a cron line"),
        ("1," * 1000 + "1 * * * *", "UTC", "not a cron line"),
        (None, "UTC", "not a cron line"),
        *(("@daily", zone, "not a time zone") for zone in ("Mars/Olympus", "Europe", "../x", "", None, 2)),
    ],
    ids=lambda value: str(value)[:12],
)
async def test_bad_schedule_is_refused_and_leaves_the_old_one(cron, zone, reason):
    runner = App(chain(echo)).runner
    old = await runner.schedule("news", "@daily", "hi", **IDS)
    with pytest.raises(InvalidArgument, match=reason):
        await runner.schedule("news", cron, "hi", **IDS, timezone=zone)
    assert await runner.list_schedules(user_id="u") == [old]


async def test_schedule_keeps_a_long_message_with_a_file(clock):
    app = App(chain(echo))
    parts = [Part(text="long " * 1000), Part.from_bytes(data=b"\0" * 5000, mime_type="image/png")]
    await app.runner.schedule("news", "@daily", Content(role="user", parts=parts), **IDS)
    clock.advance(days=1)
    [result] = await app.runner.run_due()
    assert result.state["messages"][0].parts == parts


@pytest.mark.parametrize(
    ("day", "cron", "expected"),
    [
        # In New York 02:00 becomes 03:00 on the first of these days, and 01:00 on the second.
        ("2030-03-10", "30 2 * * *", ["03:00 EDT"]),
        ("2030-03-10", "0,30 2,3 * * *", ["03:00 EDT", "03:30 EDT"]),
        ("2030-03-10", "30 * * * *", ["00:30 EST", "01:30 EST", "03:30 EDT", "04:30 EDT"]),
        ("2030-11-03", "30 1 * * *", ["01:30 EDT"]),
        ("2030-11-03", "0 2 * * *", ["02:00 EST"]),
        ("2030-11-03", "30 * * * *", ["00:30 EDT", "01:30 EDT", "01:30 EST", "02:30 EST"]),
    ],
)
async def test_clock_change_fires_a_schedule_neither_twice_nor_never(day, cron, expected):
    zone, fired = ZoneInfo("America/New_York"), []
    with Clock(datetime.fromisoformat(f"{day}T00:00:01").replace(tzinfo=zone)) as clock:
        runner = App(chain(echo)).runner
        for _ in range(4 * 6):
            clock.advance(minutes=10)
            fired += [f"{clock.now().astimezone(zone):%H:%M %Z}" for _ in await runner.run_due()]
            # Setting it again, as at each start, must change nothing.
            await runner.schedule("news", cron, "hi", **IDS, timezone=zone.key)
    assert fired == expected


async def test_fixed_time_that_fires_late_in_the_repeated_hour_is_not_fired_again():
    with Clock(datetime(2030, 11, 3, 5, tzinfo=UTC)) as clock:
        runner = App(chain(echo)).runner
        await runner.schedule("news", "30 1 * * *", "hi", **IDS, timezone="America/New_York")
        clock.advance(minutes=70)
        assert len(await runner.run_due()) == 1
        clock.advance(hours=2)
        assert await runner.run_due() == []


async def test_bad_signal_is_refused_and_the_run_keeps_waiting():
    app = App(chain(listen))
    with pytest.raises(SessionNotFound):
        await app.runner.signal("go", **IDS)
    await app.run()
    for name, data in ("go", object()), ("go", "x" * MAX_SIGNAL_BYTES), ("", 1), ("a\nb", 1):
        with pytest.raises(InvalidArgument, match="signal's"):
            await app.runner.signal(name, data, **IDS)
    await app.runner.signal("go", "fine", **IDS)
    assert [result.text for result in await app.runner.run_due()] == ["fine"]


async def test_full_queues_signals_and_schedules_refuse_more_and_keep_what_they_have(clock):
    async def first_naps(state, ctx):
        if state["user_input"] == "hi":
            await ctx.sleep(60)

    app = App(chain(first_naps, echo))
    await app.run()
    for _ in range(MAX_UNREAD_SIGNALS):
        await app.runner.signal("other", **IDS)
    for number in range(MAX_SCHEDULES):
        await app.runner.schedule(str(number), "@yearly", "hi", user_id="u")
    for number in range(1, MAX_QUEUED_MESSAGES + 1):
        sender = asyncio.create_task(app.run(str(number), if_busy="queue"))
        while len(await app.service._storage.names(KEY, "i/")) < number:
            await asyncio.sleep(0)
        sender.cancel()

    with pytest.raises(Overloaded, match="unread signals"):
        await app.runner.signal("other", **IDS)
    with pytest.raises(Overloaded, match="schedules"):
        await app.runner.schedule("more", "@yearly", "hi", user_id="u")
    with pytest.raises(Overloaded, match="in its queue"):
        await app.run("more", if_busy="queue")
    await app.runner.schedule("0", "@monthly", "replaced", user_id="u")
    clock.advance(60)
    assert [result.text for result in await app.runner.run_due()] == ["hi", *map(str, range(1, 101))]


@pytest.mark.parametrize(
    ("terms", "reason"),
    [
        ({"approvers": "mia"}, "approvers is a list"),
        ({"approver": ["mia"]}, "approvers"),
        ({"remind": timedelta(hours=1)}, "require_approval too"),
        ({"approvers": ["mia"], "deadline": timedelta(hours=1), "default": {"ok": False}}, "needs a status"),
    ],
)
def test_approval_that_could_not_work_is_refused_when_the_tool_is_made(terms, reason):
    with pytest.raises(InvalidArgument, match=reason):
        FunctionTool(lambda: None, name="pay", **terms)


async def test_session_that_cannot_resume_is_tried_seven_times_and_can_then_be_resumed_by_hand(clock, caplog):
    old = App(chain(nap, echo))
    await old.run()
    new = App(chain(echo), old.service)
    for _ in range(10):
        clock.advance(days=1)
        assert await new.runner.run_due() == []
    assert caplog.text.count("could not be resumed") == 7
    assert "nap" in (await old.session()).error
    assert (await old.runner.resume(**IDS)).text == "hi"


async def test_cancel_lets_the_queue_of_a_session_that_could_not_resume_go_on(clock):
    old = App(chain(nap, echo))
    await old.run()
    new = App(chain(echo), old.service)
    await new.runner.schedule("news", "0 9 7 1 *", "queued", **IDS)
    clock.advance(hours=2)
    assert await new.runner.run_due() == []
    await new.runner.cancel_run_async(**IDS)
    assert [result.text for result in await new.runner.run_due()] == ["queued"]


async def test_damaged_session_holds_up_no_other(clock):
    app = App(chain(nap, echo))
    await app.run()
    await save(app.service._storage, KEY._replace(session_id="damaged"), head=b"\x01", status="running")
    clock.advance(hours=1)
    assert [result.text for result in await app.runner.run_due()] == ["hi"]


async def test_turn_whose_default_cannot_be_applied_can_still_be_abandoned(clock):
    async def ask(state):
        interrupt("Pay?", deadline=timedelta(hours=1), default={})

    old = App(chain(ask))
    await old.run()
    clock.advance(days=1)
    new = App(chain(echo), old.service)
    with pytest.raises(ResumeError):
        await new.run("next")
    assert (await new.run("next", abandon=True)).text == "next"


async def test_message_is_not_refused_because_another_process_is_updating_the_index(sqlite_url):
    async with session_service(sqlite_url) as here, session_service(sqlite_url) as there:
        app = App(chain(echo), here)
        await app.run()
        acquire, tries = here._storage.acquire, []
        here._storage.acquire = lambda *args, **options: tries.append(1) or acquire(*args, **options)
        async with leases_of(there).hold_briefly(KEY):
            sending = asyncio.create_task(app.run("next"))
            await until(lambda: sending.done() or len(tries) > 1)
        assert (await sending).text == "next"


async def test_fork_of_a_waiting_run_waits_anew_and_takes_none_of_its_signals():
    app = App(chain(echo, listen))
    await app.run()
    await app.runner.signal("go", "for the source", **IDS)
    [step, *_] = await app.service.get_history(app_name="app", **IDS)
    fork = await app.service.fork_session(app_name="app", **IDS, step=step.number)
    assert (await app.runner.resume(user_id="u", session_id=fork.id)).status == "waiting"
    await app.runner.signal("go", "for the fork", user_id="u", session_id=fork.id)
    assert {result.session_id: result.text for result in await app.runner.run_due()} == {
        "s": "for the source",
        fork.id: "for the fork",
    }


@pytest.mark.parametrize("stop", [lambda runner: runner.drain(0), lambda runner: runner.close()])
async def test_stopping_a_runner_stalls_its_background_runs_and_takes_none_up_again(clock, stop, monkeypatch):
    began = []

    async def hang(state):
        began.append(1)
        if len(began) == 1:
            await asyncio.Event().wait()

    monkeypatch.setattr(scheduler, "_POLL_SECONDS", 0.01)
    app = App(chain(nap, hang, echo), lease_seconds=0.04)
    await app.run()
    clock.advance(hours=1)
    looks, find = [], app.service._storage.find
    app.service._storage.find = lambda query: looks.append(1) or find(query)
    async with app.runner.background():
        await until(lambda: began)
        await stop(app.runner)
        looks.clear()
        await until(lambda: len(looks) > 2)
        assert (await app.session()).status == "stalled"
    assert [result.text for result in await app.runner.run_due()] == ["hi"]


@pytest.mark.parametrize("go_on", [lambda app: app.runner.resume(**IDS), lambda app: app.run("Again.")])
async def test_steering_stays_in_the_history_once_through_a_failure(go_on):
    async def look():
        steering.append(asyncio.create_task(app.run("Gently.", if_busy="steer")))
        await until(lambda: app.service._storage.names(KEY, "i/"))

    steering, model = [], ScriptedModel([tool_call("look"), ConnectionError("Down."), "Done."])
    app = App(LlmAgent("a", model=model, tools=[look]))
    with pytest.raises(RunFailed, match="Down"):
        await app.run("Go.")
    with pytest.raises(RunFailed, match="Down"):
        await steering[0]
    for messages in (await go_on(app)).state["messages"], model.requests[-1].contents:
        assert [message.get_text() for message in messages].count("Gently.") == 1
