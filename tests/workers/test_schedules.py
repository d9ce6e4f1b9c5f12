"""Schedules, under `background` and on Temporal's workers alike."""

from datetime import UTC, datetime

from plait.graph import interrupt
from tests.support.graphs import IDS, chain
from tests.support.waiting import until


async def echo(state):
    return {"last_response": state["user_input"]}


async def test_schedule_fires_at_its_local_time_and_once_after_downtime(deploy, clock):
    app = await deploy(chain(echo))
    # A second process that keeps the time must not make it fire twice.
    other = await deploy(chain(echo))
    schedule = await app.runner.schedule("news", "0 9 * * *", "old", **IDS, timezone="America/New_York")
    assert schedule.next_at == datetime(2030, 1, 7, 14, tzinfo=UTC).timestamp()
    clock.advance(hours=6)
    assert await app.answers(1) == ["old"]

    await app.stop()
    await other.stop()
    clock.advance(days=3, hours=1)
    # As a program does each time that it starts.
    await app.runner.schedule("news", "0 9 * * *", "new", **IDS, timezone="America/New_York")
    await app.start()
    await app.answers(2)
    await app.has_nothing_due(clock.now())
    assert await app.answers(2) == ["old", "new"]
    [schedule] = await app.runner.list_schedules(user_id="u")
    assert schedule.next_at == datetime(2030, 1, 11, 14, tzinfo=UTC).timestamp()
    assert await app.runner.unschedule("news", user_id="u")
    assert await app.due() == []


async def test_schedule_skips_a_time_while_its_last_run_is_unfinished(deploy, clock):
    async def ask(state):
        interrupt("Send it?")

    async def sessions():
        return await app.sessions.list_sessions(app_name="app", status="paused")

    app = await deploy(chain(ask))
    await app.runner.schedule("news", "@hourly", "hi", user_id="u")
    clock.advance(hours=1)
    [first] = await until(sessions)
    clock.advance(hours=1)
    await app.has_nothing_due(clock.now())
    assert [session.id for session in await app.sessions.list_sessions(app_name="app")] == [first.id]

    await app.runner.cancel_run_async(user_id="u", session_id=first.id)
    clock.advance(hours=1)
    [second] = await until(sessions)
    assert (first.id[:21], second.id[:21]) == ("news-20300107T090000Z", "news-20300107T110000Z")
