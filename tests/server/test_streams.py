import asyncio
import socket
import time
import tracemalloc
from unittest.mock import AsyncMock

import pytest

from plait.agents import LlmAgent
from plait.graph import MemorySaverOption
from plait.runtime import following
from plait.server import streams
from plait.sessions import InMemorySessionService, SqlSessionService, session_service
from plait.testing import ScriptedModel
from tests.server.harness import STREAM, Gate, S, assert_refused, echo, ids, pieces, refunds
from tests.support.graphs import agent_of, chain
from tests.support.waiting import until

HI = {"json": {"message": "hi"}}


async def read_until(stream, is_last):
    read = []
    async for frame in stream:
        read.append(frame)
        if is_last(frame):
            return read
    raise AssertionError(f"The stream ended early: {read[-1:]}")


def is_piece(frame):
    return frame.data.get("partial")


def is_end(frame):
    return frame.data.get("outcome") == "completed"


async def all_ids(client):
    return list(range(1, (await client.read(S))["event_count"] + 1))


async def test_a_stream_has_every_stored_event_the_pieces_and_the_result(serve):
    client = await serve(LlmAgent("desk", model=ScriptedModel(["Line one\n\ndata: two\u2028three"])))
    *events, result = await client.streamed("POST", f"{S}/runs", **HI)
    assert (result.event, result.data["status"]) == ("result", "completed")
    assert "".join(pieces(events)) == result.data["text"] == "Line one\n\ndata: two\u2028three"
    assert [frame.data for frame in events if frame.id] == (await client.read(f"{S}/events"))["items"]
    assert {frame.data.get("execution", {}).get("kind") for frame in events} == {None, "node", "model"}


async def test_a_client_that_reconnects_after_any_event_gets_the_rest(serve):
    client = await serve(refunds())
    *events, result = await client.streamed("POST", f"{S}/runs", **HI)
    for seen in range(len(events) + 1):
        rest = await client.streamed("GET", f"{S}/events?until=result", headers={"Last-Event-ID": str(seen)})
        assert rest == [*events[seen:], result]


@pytest.mark.parametrize("option", [None, MemorySaverOption()], ids=["sync", "exit"])
async def test_a_stream_that_breaks_at_every_event_of_a_live_run_has_no_gap_or_repeat(
    serve, sqlite_url, option
):
    async def chatter(state, writer):
        for number in range(20):
            writer.write_text(f"Note {number}", partial=False)
            # The run stays live while the client reconnects. With saving put off, it is sent nothing yet.
            await until(lambda wanted=number + 1: option or len(read) >= wanted)

    client = await serve(agent_of(chain(chatter, echo), option=option), SqlSessionService(sqlite_url))
    read, headers = [], {"Idempotency-Key": "k"}
    while not (read and read[-1].event):
        async with client.following("POST", f"{S}/runs", headers, **HI) as stream:
            read.append(await anext(stream))
        headers["Last-Event-ID"] = str(read[-1].id)
    assert ids(read) == await all_ids(client)
    assert (read[-1].event, read[-1].data["text"]) == ("result", "You said hi")


async def test_an_open_stream_goes_on_from_run_to_run_and_the_header_wins_over_after(serve):
    client = await serve(chain(echo))
    await client.say("one")
    async with client.following("GET", f"{S}/events?after=1", {"Last-Event-ID": "2"}) as stream:
        read = await read_until(stream, is_end)
        await client.say("two")
        read += await read_until(stream, is_end)
    assert ids(read) == (await all_ids(client))[2:]


@pytest.mark.parametrize("backend", ["sqlite", "redis", "postgres"])
async def test_another_server_on_the_database_follows_a_run(serve, request, backend):
    gate, url = Gate(), request.getfixturevalue(f"{backend}_url")
    client, peer = [await serve(gate.graph, session_service(url)) for _ in range(2)]
    running = asyncio.create_task(client.say())
    await gate.reached.wait()
    async with peer.following("GET", f"{S}/events?until=result") as stream:
        read = [await anext(stream)]
        gate.opened.set()
        read += [frame async for frame in stream]
    assert ids(read) == await all_ids(client)
    assert read[-1].data == (await running).json()
    assert ("two" in pieces(read)) == (backend != "sqlite")


async def test_an_event_id_that_the_session_lacks_is_refused(serve):
    gate = Gate()
    client = await serve(gate.graph)
    running = asyncio.create_task(client.say())
    await gate.reached.wait()
    async with client.following("GET", f"{S}/events?until=result", {"Last-Event-ID": "999"}) as stream:
        gate.opened.set()
        [last] = [frame async for frame in stream if not is_piece(frame)]
    assert (last.event, last.data["code"]) == ("error", "invalid")
    await running
    for id, says in ("999", "has no event 999"), ("x", "last-event-id"), ("-1", "last-event-id"):
        response = await client.get(f"{S}/events", headers=STREAM | {"Last-Event-ID": id})
        assert_refused(response, 422, "invalid", says)


@pytest.mark.parametrize("made_again", [False, True])
async def test_a_stream_ends_with_an_error_when_its_session_is_deleted(serve, made_again):
    client = await serve(chain(echo))
    await client.say()
    async with client.following("GET", f"{S}/events") as stream:
        await read_until(stream, is_end)
        await client.runner.session_service.delete_session(app_name="app", user_id="u", session_id="s")
        if made_again:
            await client.runner.run("again", user_id="u", session_id="s")
        last = await anext(stream)
    assert (last.event, last.data["code"]) == ("error", "not_found")


async def test_a_run_that_was_cut_off_never_gets_the_answer_of_the_next_message(serve):
    gate, service, key = Gate(), InMemorySessionService(), {"Idempotency-Key": "k"}
    client = await serve(gate.graph, service)
    running = asyncio.create_task(client.say("one", headers=key))
    await gate.reached.wait()
    await client.api.state.plait.drain()
    assert_refused(await running, 503, "unavailable", "The run is saved")
    gate.opened.set()
    await client.runner.run("two", user_id="u", session_id="s")
    reply = (await (await serve(gate.graph, service)).say("one", headers=key)).json()
    assert (reply["status"], reply["text"]) == ("failed", "")
    assert "a new message took its place" in reply["error"]


async def test_a_quiet_stream_is_kept_alive(serve, monkeypatch):
    monkeypatch.setattr(streams, "KEEP_ALIVE_SECONDS", 0.01)
    client = await serve(chain(echo))
    await client.say()
    async with client.stream("GET", f"{S}/events", headers=STREAM) as response:
        await read_until(response.aiter_lines(), lambda line: line == ": keep-alive")


async def test_a_quiet_stream_asks_the_database_ever_less_often(serve, monkeypatch):
    monkeypatch.setattr(following, "_POLL_SECONDS", 0.001)
    service = InMemorySessionService()
    client = await serve(chain(echo), service)
    await client.say()
    monkeypatch.setattr(service, "get_session", reads := AsyncMock(wraps=service.get_session))
    async with client.following("GET", f"{S}/events") as stream:
        await read_until(stream, is_end)
        began, before = time.monotonic(), reads.call_count
        await until(lambda: reads.call_count >= before + 45)
        # At the first pace, these would take 0.05 s. A busy machine only makes them slower.
        assert time.monotonic() - began > 0.2
        await client.runner.run("from elsewhere", user_id="u", session_id="s")
        await read_until(stream, is_end)


async def test_open_streams_are_limited_and_a_client_that_leaves_frees_its_place(serve):
    client = await serve(chain(echo), max_runs=1)
    await client.say()
    request = client.build_request("GET", f"{S}/events", headers=STREAM)
    opened = [await client.send(request, stream=True) for _ in range(4)]
    assert [response.status_code for response in opened] == [200] * 4
    assert_refused(await client.say(), 429, "overloaded", "limit of 4 open streams")
    await opened[0].aclose()

    async def accepted():
        return (await client.say()).status_code == 200

    await until(accepted)


async def test_a_reader_that_stalls_holds_up_no_run_and_grows_no_memory(serve, sqlite_url, monkeypatch):
    monkeypatch.setattr(following, "_BACKLOG", 50)
    count, size, held = 500, 40_000, []

    async def flood(state, async_writer):
        tracemalloc.start()
        try:
            for number in range(count):
                await async_writer.write_text(f"{number:<{size}}", partial=number % 100 > 0)
                if number in (199, 499):
                    held.append(tracemalloc.get_traced_memory()[0])
        finally:
            tracemalloc.stop()

    client = await serve(chain(flood, echo), SqlSessionService(sqlite_url))
    # The system would otherwise buffer megabytes on the server's behalf.
    client.server.servers[0].sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**17)
    async with client.following("POST", f"{S}/runs", **HI) as stream:
        await client.reaches("completed")
        read = [frame async for frame in stream]
    assert held[1] - held[0] < 300 * size / 10
    assert len(pieces(read)) < count // 2
    assert ids(read) == await all_ids(client)
    assert read[-1].data["text"] == "You said hi"
