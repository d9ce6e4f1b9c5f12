"""The HTTP API in front of a fleet."""

import asyncio

import pytest

from plait.server import create_app, serve
from plait.workers import Fleet
from tests.server.harness import Client, S, echo, ids, pieces, refunds
from tests.support.graphs import chain
from tests.support.servers import Proxy
from tests.support.waiting import until
from tests.workers.sites import Gate


async def replica(site, dispatcher=None):
    """A client of a new server, which has connections of its own."""
    ready = asyncio.get_running_loop().create_future()
    app = create_app(dispatcher or site.client())
    serving = asyncio.create_task(serve(app, port=0, on_ready=ready.set_result))
    await asyncio.wait([ready, serving], return_when=asyncio.FIRST_COMPLETED)
    site.stack.push_async_callback(asyncio.wait, [serving])
    site.stack.callback(serving.cancel)
    return await site.stack.enter_async_context(Client(ready.result() if ready.done() else serving.result()))


async def converse(client, at):
    """What a caller sees of a refund, without ids and times."""
    seen = []

    async def post(path, key=None, **body):
        response = await client.post(f"{at}/{path}", json=body, headers=key and {"Idempotency-Key": key})
        reply = response.json()
        questions = [each["payload"] for each in reply.get("interrupts", ())]
        seen.append(
            (response.status_code, *map(reply.get, ("code", "status", "text", "cancelled")), questions)
        )
        return reply

    await post("resume")
    await post("cancel")
    [question] = (await post("runs", message="Refund it"))["interrupts"]
    await post("runs", message="Hello?")
    await post("runs", answers={"wrong": {"ok": True}})
    for key in "once", "once", None:
        await post("runs", key, answers={question["id"]: {"ok": True}})
    await post("resume")
    await post("runs", message="Again")
    await post("cancel")
    await post("cancel")
    [question] = (await post("resume"))["interrupts"]
    await post("runs", answers={question["id"]: {}})
    await post("runs", message="Once more")
    await post("runs", message="Never mind", abandon=True)
    events = (await client.read(f"{at}/events"))["items"]
    seen += [(event["seq"], event["author"], event.get("outcome")) for event in events]
    seen += [(step["ran"], step["next"]) for step in (await client.read(f"{at}/history"))["items"]]
    return [*seen, (await client.delete(at)).status_code, (await client.get(at)).status_code]


async def test_a_caller_sees_the_same_as_on_one_machine(site_of):
    paid = []
    site = site_of(refunds(paid))
    await site.work()
    alone = await converse(await replica(site, site.runner()), f"{S}-alone")
    assert await converse(await replica(site), S) == alone
    assert {"paused", "completed", "failed"} <= {step[2] for step in alone[:16]}
    assert paid == [40, 40]


async def test_a_queued_request_is_answered_after_the_pause_before_it(site_of):
    site = site_of(refunds())
    await site.work()
    client = await replica(site)
    [question] = (await client.say("first")).json()["interrupts"]
    queued = asyncio.create_task(client.say("second", queue=True))
    await until(lambda: site.records("i/"))
    assert await site.said() == ["first"]
    assert (await client.answer(question["id"], {"ok": True})).json()["text"] == "Refunded 40."
    [second] = (await queued).json()["interrupts"]
    assert second["id"] != question["id"]
    assert await site.said() == ["first", "", "second"]


@pytest.mark.parametrize("backend", ["sqlite", "postgres", "redis"])
async def test_a_run_sent_to_one_replica_is_followed_on_another(site_at, request, backend):
    following, heard = Gate(), Gate()

    async def write(state, writer):
        await following.wait()
        writer.write_text("token")
        await heard.wait()

    site = site_at(request.getfixturevalue(f"{backend}_url"), chain(write, echo))
    one, other = await replica(site), await replica(site)
    await site.work()
    sending = asyncio.create_task(one.streamed("POST", f"{S}/runs", json={"message": "hi"}))
    await following.reached.wait()
    assert (await other.say("too soon")).json()["code"] == "session_busy"

    tokens = [] if backend == "sqlite" else ["token"]
    async with other.following("GET", f"{S}/events?until=result") as stream:
        followed = []
        async for frame in stream:
            followed.append(frame)
            following.opened.set()
            if pieces(followed) == tokens:
                heard.opened.set()
    sent = await sending
    assert ids(followed) == ids(sent) == list(range(1, (await site.session()).event_count + 1))
    assert pieces(followed) == tokens
    assert followed[-1] == sent[-1]
    assert sent[-1].data["text"] == "You said hi"


async def test_an_outage_gives_503_and_the_retry_runs_once(site_at, postgres_server, postgres_url, caplog):
    paid = []
    site = site_at(f"{postgres_url}?timeout=0.5", refunds(paid))
    await site.work()
    [question] = (await site.run()).interrupts
    key = {"Idempotency-Key": "pay"}
    with Proxy(f"grpc://{site.config.address}") as proxy:
        proxy.close()
        cut_off = await replica(site, Fleet(site.runner(), proxy.url.removeprefix("grpc://")))
        assert "Runs are refused until it answers" in caplog.text
        refused = await cut_off.answer(question.id, {"ok": True}, key)
        assert (refused.status_code, refused.json()["code"]) == (503, "unavailable")
        assert (await cut_off.read(S))["status"] == "paused"

    client, name = await replica(site), postgres_url.rpartition("/")[2]
    postgres_server.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
    postgres_server.execute(
        f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}'"
    )
    refused = await client.answer(question.id, {"ok": True}, key)
    assert (refused.status_code, refused.json()["code"], paid) == (503, "storage", [])

    postgres_server.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
    for _ in range(2):
        assert (await client.answer(question.id, {"ok": True}, key)).json()["text"] == "Refunded 40."
    assert paid == [40]
