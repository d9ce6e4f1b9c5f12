"""Servers in the test's own process, a client for them, and small graphs to serve."""

import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

import httpx2
import uvicorn
from fastapi import Request
from pydantic import BaseModel

from plait.events import new_id
from plait.graph import State, interrupt
from plait.runners import Caller, Runner
from plait.server import OPERATOR, create_app
from plait.sessions import InMemorySessionService
from plait.workers import Fleet
from tests.support.graphs import agent_of, chain
from tests.support.waiting import until

S = "/v1/users/u/sessions/s"
STREAM = {"Accept": "text/event-stream"}


class Frame(NamedTuple):
    id: int | None
    event: str | None
    data: dict


async def frames(response):
    assert response.status_code == 200, await response.aread()
    fields = {}
    async for line in response.aiter_lines():
        if line:
            name, _, value = line.partition(": ")
            fields[name] = value
        elif "data" in fields:
            yield Frame(
                int(fields["id"]) if "id" in fields else None, fields.get("event"), json.loads(fields["data"])
            )
            fields = {}


def ids(read):
    return [frame.id for frame in read if frame.id]


def pieces(read):
    return [frame.data["content"]["parts"][0]["text"] for frame in read if frame.data.get("partial")]


def assert_refused(response, status, code, says):
    assert (response.status_code, response.json()["code"]) == (status, code), response.text
    assert says in response.json()["detail"], response.text


class Client(httpx2.AsyncClient):
    def __init__(self, url, **options):
        super().__init__(base_url=url, timeout=30, trust_env=False, verify=False, **options)

    async def say(self, message="hi", at=S, headers=None, **body):
        return await self.post(f"{at}/runs", json={"message": message, **body}, headers=headers)

    async def answer(self, id, response, headers=None):
        return await self.post(f"{S}/runs", json={"answers": {id: response}}, headers=headers)

    async def read(self, path, **params):
        response = await self.get(path, params=params)
        assert response.status_code == 200, response.text
        return response.json()

    @asynccontextmanager
    async def following(self, method, path, headers=None, **options):
        async with self.stream(method, path, headers=STREAM | (headers or {}), **options) as response:
            yield frames(response)

    async def streamed(self, method, path, **options):
        async with self.following(method, path, **options) as stream:
            return [frame async for frame in stream]

    async def reaches(self, status, at=S):
        async def check():
            session = (await self.get(at)).json()
            return session.get("status") == status and session

        return await until(check)


class Servers(AsyncExitStack):
    async def start(
        self,
        graph,
        service=None,
        memory=None,
        around=None,
        lease_seconds=30,
        runner_options=None,
        temporal=None,
        **options,
    ):
        """`around` makes the app that the API is mounted in. The client has `runner`, `api` and `server`."""
        service = service or InMemorySessionService()
        self.push_async_callback(service.close)
        runner = Runner("app", agent_of(graph), service, memory, lease_seconds, **runner_options or {})
        api = create_app(Fleet(runner, temporal) if temporal else runner, **{"drain_seconds": 0} | options)
        config = uvicorn.Config(around(api) if around else api, port=0, log_config=None, ws="none")
        config.load()
        server = uvicorn.Server(config)
        server.lifespan = config.lifespan_class(config)
        await server.startup()
        self.push_async_callback(server.shutdown)
        self.push_async_callback(api.state.plait.drain)
        port = server.servers[0].sockets[0].getsockname()[1]
        client = await self.enter_async_context(Client(f"http://127.0.0.1:{port}"))
        client.runner, client.api, client.server = runner, api, server
        return client


async def by_header(request: Request):
    user, roles = request.headers.get("X-User", OPERATOR), request.headers.get("X-Roles")
    return Caller(user, roles.split()) if roles else user


def as_user(user, *roles):
    return {"X-User": user, "X-Roles": " ".join(roles)} if user else {}


async def operations(client, root=""):
    """Each method and path of the API, for user `u` and session `s`."""
    paths = (await client.read(f"{root}/openapi.json"))["paths"]
    return [
        (method.upper(), root + path.format(user="u", session="s", id="1", name="n", seq="1", number="1"))
        for path, methods in paths.items()
        for method in methods
    ]


def thread(content, **more):
    """The body of an AG-UI request, with a run id of its own."""
    message = {"id": "m", "role": "user", "content": content}
    return {"threadId": "s", "runId": new_id(), "messages": [message], "tools": [], "context": []} | more


async def echo(state):
    return {"last_response": f"You said {state['user_input']}"}


class Refund(State):
    amount: int


def refunds(paid=None):
    async def quote(state):
        return {"amount": 40}

    async def approve(state):
        verdict = interrupt({"question": f"Refund {state['amount']}?"})
        if paid is not None and verdict["ok"]:
            paid.append(state["amount"])
        return {"last_response": f"Refunded {state['amount']}." if verdict["ok"] else "Refused."}

    return chain(quote, approve, schema=Refund)


def payouts():
    """The first word of a message says what the run waits for: "approve", "ask", "bank", "nap" or nothing."""

    async def wait(state, ctx):
        word, heard = state["user_input"].split()[0], None
        if word == "approve":
            heard = interrupt(
                {"question": "Pay 40?"}, approvers=["mia", "role:finance"], response_schema=Verdict
            )
        elif word == "ask":
            heard = interrupt({"question": "Sure?"})
        elif word == "bank":
            heard = await ctx.wait_for("paid", timeout=3600, schema=Verdict)
        elif word == "nap":
            await ctx.sleep(7 * 86400)
        return {"last_response": f"{word}: {heard}"}

    return chain(wait)


class Verdict(BaseModel):
    ok: bool


class Gate:
    """A graph that streams a piece, waits until it is opened, and streams another."""

    def __init__(self):
        self.reached, self.opened = asyncio.Event(), asyncio.Event()
        self.calls = []

        async def first(state):
            self.calls.append("first")

        async def wait(state, writer):
            self.calls.append("wait")
            writer.write_text("one ")
            self.reached.set()
            await self.opened.wait()
            writer.write_text("two")

        self.graph = chain(first, wait, echo)
