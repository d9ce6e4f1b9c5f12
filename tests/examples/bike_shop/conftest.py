"""The bike shop and its sandbox, each behind a real server on loopback, with a scripted model."""

import asyncio
import json
import os
import socket
from collections import deque
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from pathlib import Path

import httpx2
import pytest
import uvicorn
from dotenv import dotenv_values

from examples.bike_shop import sandbox, server
from plait.evals import Recording
from plait.testing import ScriptedModel
from tests.support.waiting import until

FOLDER = Path(server.__file__).parent


@asynccontextmanager
async def serving(app, listener):
    running = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    running.capture_signals = nullcontext
    task = asyncio.create_task(running.serve([listener.dup()]))
    await until(lambda: running.started or task.done())
    assert running.started
    try:
        yield
    finally:
        running.should_exit = True
        await task


class Shop:
    """`replies` are the assistant's and the specialist's, in the order of their calls."""

    def __init__(self, listener, sandbox_url, http):
        self.url, self.sandbox, self.http = url_of(listener), sandbox_url, http
        self.replies, self.facts, self.requests = deque(), [], []
        self._listener, self._running = listener, AsyncExitStack()
        self._tokens, self._answered = {}, set()

    def _reply(self, request):
        if request.output_schema:
            facts, self.facts = self.facts, []
            return {"facts": facts}
        if not request.tools:
            return "The customer asked about a helmet."
        self.requests.append(request)
        return self.replies.popleft()

    async def start(self):
        app = server.create_server(ScriptedModel(self._reply))
        await self._running.enter_async_context(serving(app, self._listener))

    async def stop(self):
        await self._running.aclose()

    async def token(self, user, **options):
        return (await self.http.get(f"{self.sandbox}/token/{user}", params=options)).text

    async def call(self, user, path, body=None, method=None):
        if user not in self._tokens:
            self._tokens[user] = await self.token(user)
        headers = {"Authorization": f"Bearer {self._tokens[user]}"}
        method = method or ("POST" if body else "GET")
        return await self.http.request(method, self.url + path, json=body, headers=headers)

    async def say(self, message, *replies, user="customer-1", session="chat"):
        self.replies.extend(replies)
        reply = await self.call(user, f"/chat/v1/users/{user}/sessions/{session}/runs", {"message": message})
        return reply.raise_for_status().json()

    async def approvals(self, user="finance-1"):
        return (await self.call(user, "/refunds/v1/approvals")).json()["items"]

    async def decide(self, status, user="finance-1"):
        async def not_yet_answered():
            return [it for it in await self.approvals(user) if it["id"] not in self._answered]

        [approval] = await until(not_yet_answered)
        self._answered.add(approval["id"])
        reply = await self.call(
            user, f"/refunds/v1/approvals/{approval['id']}", {"answer": {"status": status}}
        )
        assert reply.status_code == 202
        return approval["payload"]

    async def refund_becomes(self, status, order="1042", user="customer-1"):
        async def reached():
            session = (await self.call("operator-1", f"/refunds/v1/users/{user}/sessions/{order}")).json()
            assert not session.get("error")
            return session.get("status") == status and session

        return await until(reached)

    async def in_sandbox(self, path, method="GET"):
        return (await self.http.request(method, self.sandbox + path)).raise_for_status().json()

    async def record(self, app, session, name):
        """Download a session's recording. With UPDATE_RECORDINGS=1, it also replaces the example's own."""
        reply = await self.call("operator-1", f"/{app}/v1/users/customer-1/sessions/{session}/recording")
        path = FOLDER / "recordings" / name if os.environ.get("UPDATE_RECORDINGS") else Path(name)
        path.write_text(json.dumps(reply.raise_for_status().json(), indent=1) + "\n")
        return Recording.load(path)


def url_of(listener):
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


@pytest.fixture
async def shop(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as ours, socket.create_server(("127.0.0.1", 0)) as theirs:
        for name, value in dotenv_values(FOLDER / "sandbox.env").items():
            value = value.replace("http://127.0.0.1:8000", url_of(ours))
            monkeypatch.setenv(name, value.replace("http://127.0.0.1:8001", url_of(theirs)))
        monkeypatch.setenv("PLAIT_EMBEDDER", "none")
        # A connection that the server had closed meanwhile would fail a request.
        http = httpx2.AsyncClient(timeout=120, limits=httpx2.Limits(max_keepalive_connections=0))
        async with serving(sandbox.create_sandbox(), theirs), http:
            shop = Shop(ours, url_of(theirs), http)
            await shop.start()
            yield shop
            await shop.stop()
