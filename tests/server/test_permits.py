"""A reply is authorised again as it is sent."""

import asyncio
import time
from typing import Annotated

import pytest
from fastapi import Depends, FastAPI, Header, HTTPException, Request

from plait.server import OPERATOR, permits, streams
from tests.server.harness import Gate, S, assert_refused, echo, pieces, thread
from tests.support.graphs import chain
from tests.support.waiting import until

ADA = {"X-Login": "ada"}


class Logins:
    """An `identify` with all that FastAPI allows: a header, a path parameter, a generator, and a thread."""

    def __init__(self):
        self.users, self.calls, self.open = {"ada": "u", None: OPERATOR}, 0, 0

        async def database():
            self.open += 1
            try:
                yield self.users
            finally:
                self.open -= 1

        def identify(
            user: str,
            request: Request,
            users: Annotated[dict, Depends(database)],
            x_login: Annotated[str | None, Header()] = None,
        ):
            self.calls += 1
            if not hasattr(request.state, "who"):
                request.state.who = users[x_login]
            if isinstance(request.state.who, Exception):
                raise request.state.who
            return request.state.who

        self.identify = identify


def mounted(api):
    app = FastAPI()
    app.mount("/", api)

    @app.middleware("http")
    async def passing(request, call_next):
        return await call_next(request)

    return app


@pytest.fixture
def always_due(monkeypatch):
    monkeypatch.setattr(permits, "VALID_SECONDS", 1e-9)


@pytest.mark.parametrize(
    ("becomes", "code", "around"),
    [
        (None, "unauthorized", None),
        (None, "unauthorized", mounted),
        ("bob", "forbidden", None),
        (HTTPException(401, "Expired."), "unauthorized", None),
        (RuntimeError("The table of logins is gone."), "unavailable", None),
    ],
)
async def test_a_followed_session_sends_nothing_after_a_sign_out(serve, becomes, code, around):
    logins = Logins()
    client = await serve(chain(echo), identify=logins.identify, around=around)
    await client.say("before")
    async with client.following("GET", f"{S}/events", ADA) as stream:
        while "outcome" not in (await anext(stream)).data:
            pass
        logins.users["ada"] = becomes
        await client.say("secret")
        assert [(frame.event, frame.data["code"]) async for frame in stream] == [("error", code)]
    await until(lambda: not client.api.state.plait.followers and not logins.open)


@pytest.mark.parametrize(
    ("path", "body"), [(f"{S}/runs", {"message": "hi"}), ("/v1/users/u/ag-ui", thread("hi"))]
)
async def test_a_running_stream_ends_in_its_protocols_words_and_the_run_goes_on(
    serve, always_due, path, body
):
    logins, gate = Logins(), Gate()
    client = await serve(gate.graph, identify=logins.identify)
    async with client.following("POST", path, ADA, json=body) as stream:
        while "one " not in str((await anext(stream)).data):
            pass
        logins.users["ada"] = None
        gate.opened.set()
        [last] = [frame async for frame in stream]
    assert last.data["code"] == "unauthorized"
    assert last.data["type"] == "RUN_ERROR" if "ag-ui" in path else last.event == "error"
    await client.reaches("completed")


async def test_a_reply_that_waited_for_its_run_is_refused(serve, always_due):
    logins, gate = Logins(), Gate()
    client = await serve(gate.graph, identify=logins.identify)
    waiting = asyncio.create_task(client.say(headers=ADA))
    await gate.reached.wait()
    logins.users["ada"] = None
    gate.opened.set()
    assert_refused(await waiting, 401, "unauthorized", "no longer signed in")


async def test_an_idle_stream_ends_at_its_next_keep_alive(serve, monkeypatch):
    monkeypatch.setattr(streams, "KEEP_ALIVE_SECONDS", 0.01)
    logins = Logins()
    client = await serve(chain(echo), identify=logins.identify)
    await client.say()
    async with client.following("GET", f"{S}/events", ADA) as stream:
        logins.users["ada"] = None
        assert [frame.event async for frame in stream][-1] == "error"


async def test_checks_grow_with_the_time_and_not_with_the_frames(serve):
    async def chatter(state, writer):
        for _ in range(100):
            writer.write_text("a")
            await asyncio.sleep(0.002)

    logins = Logins()
    client, began = await serve(chain(chatter), identify=logins.identify), time.monotonic()
    read = await client.streamed("POST", f"{S}/runs", json={"message": "hi"}, headers=ADA)
    assert (len(pieces(read)), read[-1].event) == (100, "result")
    assert 1 < logins.calls <= 2 + permits.SPARE_CHECKS + time.monotonic() - began
