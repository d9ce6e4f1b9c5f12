"""Sleeps, signals, queues and schedules over HTTP."""

import asyncio
import time
from contextlib import AsyncExitStack

import pytest

from plait.errors import Blocked, InvalidArgument
from plait.limits import MAX_QUEUED_MESSAGES, MAX_SCHEDULES, MAX_UNREAD_SIGNALS
from plait.middleware import Middleware
from plait.server import create_app
from plait.testing import Clock
from plait.workers import TemporalConfig, Worker
from tests.server.harness import Gate, S, as_user, assert_refused, by_header, payouts
from tests.support.graphs import App
from tests.support.waiting import until

OK = {"ok": True}
SCHEDULES = "/v1/users/u/schedules"
DAILY = {"cron": "0 9 * * *", "message": "report", "timezone": "Europe/Paris"}


@pytest.fixture(params=["one machine", "fleet"])
async def either(request, serve, tmp_path):
    """Like `serve`, on one machine and then with a Temporal worker."""
    async with AsyncExitStack() as stack:

        async def start(graph, **options):
            if request.param == "one machine":
                return await serve(graph, **options)
            config = TemporalConfig(address, task_queue=tmp_path.name)
            client = await serve(graph, temporal=config, **options)
            await stack.enter_async_context(Worker(client.runner, config))
            return client

        address = request.param == "fleet" and request.getfixturevalue("temporal_address")
        yield start


async def answers(client, count):
    async def check():
        events = (await client.get(f"{S}/events")).json().get("items", [])
        texts = [each["content"]["parts"][0]["text"] for each in events if each.get("outcome") == "completed"]
        return len(texts) >= count and texts

    return await until(check)


async def test_run_waits_for_a_signal_and_a_queued_message_waits_behind_it(either):
    client = await either(payouts(), queue_wait_seconds=0)
    reply = (await client.streamed("POST", f"{S}/runs", json={"message": "bank"}))[-1].data
    [wait] = reply["waits"]
    assert (reply["status"], reply["interrupts"], wait["signal"]) == ("waiting", [], "paid")
    assert reply["wake_at"] == wait["wake_at"] == pytest.approx(time.time() + 3600, abs=120)
    [listed] = (await client.read("/v1/sessions", status="waiting"))["items"]
    assert (listed["wake_at"], listed["waits"][0]["signal"]) == (reply["wake_at"], "paid")
    assert (await client.read("/v1/approvals"))["items"] == []
    assert_refused(await client.say(), 409, "conflict", "a time or a signal")

    key = {"Idempotency-Key": "k"}
    queued = await client.say("second", headers=key, if_busy="queue")
    assert (queued.status_code, queued.json()["status"]) == (202, "queued")
    [frame] = await client.streamed("POST", f"{S}/runs", json={"message": "third", "if_busy": "steer"})
    assert (frame.event, frame.data) == ("result", queued.json())
    await until(lambda: client.api.state.plait.followers == 0)

    assert_refused(await client.post(f"{S}/signals/paid", json={"ok": 7}), 422, "invalid", "doesn't fit")
    assert (await client.post(f"{S}/signals/paid", json=OK)).status_code == 202
    assert await answers(client, 3) == ["bank: ok=True", "second: None", "third: None"]
    assert (await client.say("second", headers=key, if_busy="queue")).json()["text"] == "second: None"


async def test_released_queue_flag_waits_through_a_pause_for_an_approver(either):
    client = await either(payouts(), queue_wait_seconds=0, identify=by_header)
    [asked] = (await client.say("approve")).json()["interrupts"]
    assert asked["approvers"] == ["mia", "role:finance"]
    behind = asyncio.create_task(client.say("second", queue=True))
    await until(client.api.state.plait.app.inbox("u", "s").queue)
    await client.post(f"/v1/approvals/{asked['id']}", json={"answer": OK}, headers=as_user("fay", "finance"))
    assert (await behind).json()["text"] == "second: None"
    events = (await client.read(f"{S}/events"))["items"]
    assert [event["answered_by"] for event in events if "answered_by" in event] == ["fay"]


async def test_schedule_fires_until_it_is_deleted(either):
    client = await either(payouts())
    await client.put(f"{SCHEDULES}/tick", json={"cron": "* * * * * *", "message": "tick", "session_id": "s"})
    assert (await answers(client, 1))[0] == "tick: None"
    assert (await client.delete(f"{SCHEDULES}/tick")).status_code == 204
    assert (await client.read(SCHEDULES))["items"] == []
    assert_refused(await client.delete(f"{SCHEDULES}/tick"), 404, "not_found", "no schedule 'tick'")


async def test_server_keeps_the_time_and_a_message_can_replace_a_sleep(serve):
    client = await serve(payouts())
    with Clock() as clock:
        await client.say("nap")
        assert (await client.say("instead", if_busy="replace")).json()["text"] == "instead: None"
        await client.say("nap")
        clock.advance(days=7)
        assert await answers(client, 2) == ["instead: None", "nap: None"]


async def test_request_behind_a_running_turn_waits_for_its_own_result(serve):
    gate = Gate()
    client = await serve(gate.graph, queue_wait_seconds=0)
    first = asyncio.create_task(client.say("one"))
    await gate.reached.wait()
    second = asyncio.create_task(client.say("two", if_busy="queue"))
    await until(client.api.state.plait.app.inbox("u", "s").queue)
    gate.opened.set()
    assert [(await each).json()["text"] for each in (first, second)] == ["You said one", "You said two"]


async def test_deleting_a_session_runs_nothing_of_its_queue(serve):
    gate = Gate()
    client = await serve(gate.graph)
    first = asyncio.create_task(client.say("one"))
    await gate.reached.wait()
    second = asyncio.create_task(client.say("two", if_busy="queue"))
    await until(client.api.state.plait.app.inbox("u", "s").queue)
    assert (await client.delete(S)).status_code == 204
    assert_refused(await second, 404, "not_found", "deleted")
    await first
    assert gate.calls == ["first", "wait"]


async def test_users_get_only_the_signals_and_schedules_that_the_app_opens(serve):
    client = await serve(payouts(), identify=by_header, user_signals="typed", user_schedules=True)
    client.headers = as_user("u")
    await client.say("bank")
    assert (await client.post(f"{S}/signals/typed")).status_code == 202
    for name in "paid", "t", "Typed":
        assert_refused(await client.post(f"{S}/signals/{name}", json=OK), 403, "forbidden", "not opened")
    stored = (await client.put(f"{SCHEDULES}/a%2Fb", json=DAILY)).json()
    assert (stored["name"], stored["message"]["parts"][0]["text"]) == ("a/b", "report")
    assert (await client.read(SCHEDULES))["items"] == [stored]
    assert [each["id"] for each in (await client.read("/v1/sessions"))["items"]] == ["s"]
    client.headers = as_user("bob")
    assert_refused(await client.post(f"{S}/signals/typed"), 403, "forbidden", "You are user 'bob'")
    assert_refused(await client.get(SCHEDULES), 403, "forbidden", "You are user 'bob'")


async def test_full_queue_signals_and_schedules_are_refused(serve):
    client = await serve(payouts(), queue_wait_seconds=0)
    await client.say("nap")
    for n in range(MAX_UNREAD_SIGNALS):
        await client.post(f"{S}/signals/other", headers={"Idempotency-Key": str(n)})
    for _ in range(MAX_QUEUED_MESSAGES):
        await client.say(if_busy="queue")
    for n in range(MAX_SCHEDULES):
        await client.runner.schedule(str(n), "@yearly", "hi", user_id="u")
    assert (await client.post(f"{S}/signals/other", headers={"Idempotency-Key": "0"})).status_code == 202
    assert_refused(await client.post(f"{S}/signals/other"), 429, "overloaded", "unread signals")
    assert_refused(await client.say(if_busy="queue"), 429, "overloaded", "in its queue")
    assert_refused(await client.put(f"{SCHEDULES}/more", json=DAILY), 429, "overloaded", "Remove one")


async def test_bad_input_is_refused_by_name(serve):
    class Screen(Middleware):
        async def on_input(self, ctx, message):
            raise Blocked("Not that.")

    client = await serve(payouts(), runner_options={"middleware": [Screen()]})
    for change, says in (
        ({"cron": "daily"}, "not a cron line"),
        ({"timezone": "Mars/Base"}, "not a time zone"),
    ):
        assert_refused(await client.put(f"{SCHEDULES}/n", json=DAILY | change), 422, "invalid", says)
    assert_refused(await client.put(f"{SCHEDULES}/n", json=DAILY), 422, "blocked", "Not that.")
    assert_refused(await client.post(f"{S}/signals/paid"), 404, "not_found", "'s'")
    assert_refused(await client.say(if_busy="later"), 422, "invalid", "'steer'")
    assert_refused(await client.say(if_busy="replace", queue=True), 422, "invalid", "contradicts")
    assert_refused(await client.say(by="mia"), 422, "invalid", "by goes with answers")
    for options in {"user_signals": True}, {"user_schedules": "no"}, {"queue_wait_seconds": -1}:
        with pytest.raises(InvalidArgument, match=next(iter(options))):
            create_app(App(payouts()).runner, **options)
