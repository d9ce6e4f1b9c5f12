import asyncio
from typing import Annotated

import pytest
from fastapi import Cookie, Depends, FastAPI, HTTPException

from plait.sessions import InMemorySessionService
from tests.server.harness import Gate, S, assert_refused, echo, operations
from tests.support.graphs import chain


def mounted(api):
    app = FastAPI(lifespan=api.router.lifespan_context)
    app.get("/own")(lambda: "mine")
    app.mount("/agents", api)
    return app


async def test_the_host_app_decides_who_the_user_is(serve):
    def logins():
        return {"crumb": "u"}

    def signed_in(known: Annotated[dict, Depends(logins)], login: Annotated[str | None, Cookie()] = None):
        if login == "old":
            raise HTTPException(401, "Your login has expired.")
        if login == "idle":
            raise HTTPException(440, "You were away too long.")
        return known.get(login)

    client, at = await serve(chain(echo), around=mounted, identify=signed_in), f"/agents{S}"
    assert await client.read("/own") == "mine"
    assert_refused(await client.say(at=at), 401, "unauthorized", "Sign in")
    assert_refused(await client.say(at=at, headers={"Cookie": "login=old"}), 401, "unauthorized", "expired")
    assert_refused(await client.say(at=at, headers={"Cookie": "login=idle"}), 440, "refused", "away")
    client.headers = {"Cookie": "login=crumb", "Host": "shop.test"}
    assert (await client.streamed("POST", f"{at}/runs", json={"message": "hi"}))[-1].data[
        "text"
    ] == "You said hi"
    assert (await client.say(at=f"{at}%2F2")).status_code == 200
    assert (await client.read("/agents/v1/app"))["user_id"] == "u"
    assert_refused(
        await client.say(at=at, headers={"Origin": "https://other.test"}), 403, "forbidden", "Pages"
    )


@pytest.mark.parametrize(
    ("options", "says"), [({"token": "t"}, "token"), ({"identify": lambda: None}, "Sign")]
)
async def test_every_route_of_a_mounted_api_needs_its_check(serve, options, says):
    client = await serve(chain(echo), around=mounted, **options)
    for method, path in await operations(client, "/agents"):
        if path != "/agents/healthz":
            assert_refused(await client.request(method, path), 401, "unauthorized", says)
    assert await client.read("/agents/healthz") == {"status": "ok"}


async def test_a_check_that_returns_no_id_lets_nobody_in(serve, caplog):
    client = await serve(chain(echo), identify=lambda: True)
    assert (await client.get("/v1/sessions")).status_code == 500
    assert "identify must return a user's id" in caplog.text


async def test_the_lifespan_drains_and_an_app_without_it_recovers_from_its_first_request(serve):
    def without_lifespan(api):
        app = FastAPI()
        app.mount("/", api)
        return app

    gate, service = Gate(), InMemorySessionService()
    client = await serve(gate.graph, service, around=mounted)
    running = asyncio.create_task(client.say(at=f"/agents{S}"))
    await gate.reached.wait()
    running.cancel()
    await client.server.lifespan.shutdown()
    await client.reaches("stalled", f"/agents{S}")
    gate.opened.set()
    await (await serve(gate.graph, service, around=without_lifespan)).reaches("completed")
    assert gate.calls == ["first", "wait", "wait"]
