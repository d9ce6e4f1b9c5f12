"""Who may use each route. A route that has no row in the table fails the test."""

import re
from pathlib import Path

import pytest
from fastapi import Request
from fastapi.routing import iter_route_contexts

from plait.memory import MemoryStore
from tests.server.harness import S, as_user, by_header, payouts, thread
from tests.server.protocols import RPC_HEADERS, rpc

CALLERS = {
    "nobody": {"X-Nobody": "1"},
    "another user": as_user("bob", "sales"),
    "an approver": as_user("fay", "finance"),
    "the owner": as_user("u", "finance"),
    "an operator": {},
}
SESSION = "/v1/users/{user}/sessions/{session}"
SCHEDULES = "/v1/users/{user}/schedules"
ENTRIES = "/v1/memory/entries"
DAILY = {"cron": "@daily", "message": "hi"}

# The route, a body, and the status that each of the callers gets, in the order above.
ROUTES = [
    ("GET /healthz", None, (200, 200, 200, 200, 200)),
    ("HEAD /healthz", None, (200, 200, 200, 200, 200)),
    ("GET /openapi.json", None, (200, 200, 200, 200, 200)),
    ("HEAD /openapi.json", None, (200, 200, 200, 200, 200)),
    ("GET /v1/app", None, (401, 200, 200, 200, 200)),
    ("GET /v1/sessions", None, (401, 200, 200, 200, 200)),
    ("GET /v1/users/{user}/sessions", None, (401, 403, 403, 200, 200)),
    (f"GET {SESSION}", None, (401, 403, 403, 200, 200)),
    (f"DELETE {SESSION}", None, (401, 403, 403, 204, 204)),
    (f"GET {SESSION}/events", None, (401, 403, 403, 200, 200)),
    (f"GET {SESSION}/history", None, (401, 403, 403, 200, 200)),
    (f"GET {SESSION}/steps", None, (401, 403, 403, 200, 200)),
    (f"GET {SESSION}/steps/{{number}}", None, (401, 403, 403, 200, 200)),
    (f"GET {SESSION}/steps/{{number}}/items?key=messages", None, (401, 403, 403, 200, 200)),
    (f"GET {SESSION}/queue", None, (401, 403, 403, 200, 200)),
    (f"GET {SESSION}/recording", None, (401, 403, 403, 403, 200)),
    # This graph calls no model.
    (f"GET {SESSION}/requests/{{seq}}", None, (401, 403, 403, 403, 422)),
    (f"POST {SESSION}/fork", {"step": 1}, (401, 403, 403, 403, 201)),
    (f"POST {SESSION}/runs", {"message": "hi", "if_busy": "replace"}, (401, 403, 403, 200, 200)),
    (f"POST {SESSION}/resume", None, (401, 403, 403, 200, 200)),
    (f"POST {SESSION}/cancel", None, (401, 403, 403, 200, 200)),
    (f"POST {SESSION}/signals/{{name}}", {"ok": True}, (401, 403, 403, 403, 202)),
    (f"GET {SCHEDULES}", None, (401, 403, 403, 403, 200)),
    (f"PUT {SCHEDULES}/{{name}}", DAILY, (401, 403, 403, 403, 200)),
    (f"DELETE {SCHEDULES}/{{name}}", None, (401, 403, 403, 403, 204)),
    ("GET /v1/approvals", None, (401, 200, 200, 200, 200)),
    ("GET /v1/approvals?user=u", None, (401, 403, 403, 200, 200)),
    ("GET /v1/approvals?approver=mia", None, (401, 403, 403, 403, 200)),
    ("GET /v1/approvals/{id}", None, (401, 404, 200, 200, 200)),
    ("POST /v1/approvals/{id}", {"answer": {"ok": True}}, (401, 403, 202, 403, 403)),
    ("POST /v1/approvals/{id}", {"answer": {"ok": True}, "by": "mia"}, (401, 403, 403, 403, 202)),
    ("POST /v1/users/{user}/ag-ui", thread("hi", threadId="other"), (401, 403, 403, 200, 200)),
    ("GET /v1/users/{user}/a2a/.well-known/agent-card.json", None, (401, 403, 403, 200, 200)),
    ("POST /v1/users/{user}/a2a", rpc("ListTasks", contextId="s"), (401, 403, 403, 200, 200)),
    ("GET /.well-known/agent-card.json", None, (200, 200, 200, 200, 200)),
    ("POST /v1/a2a", rpc("ListTasks", contextId="s"), (401, 200, 200, 200, 200)),
    ("POST /v1/users/{user}/mcp", rpc("tools/list"), (401, 403, 403, 200, 200)),
    ("GET /v1/memory/owners?user=u", None, (401, 403, 403, 200, 200)),
    (f"GET {ENTRIES}?user=u", None, (401, 403, 403, 200, 200)),
    (f"GET {ENTRIES}/{{id}}?user=u", None, (401, 403, 403, 200, 200)),
    (f"GET {ENTRIES}/{{id}}/history?user=u", None, (401, 403, 403, 200, 200)),
    (f"POST {ENTRIES}?user=u", {"content": "new"}, (401, 403, 403, 201, 201)),
    (f"PATCH {ENTRIES}/{{id}}?user=u", {"content": "edited"}, (401, 403, 403, 200, 200)),
    (f"DELETE {ENTRIES}/{{id}}?user=u", None, (401, 403, 403, 204, 204)),
    ("DELETE /v1/memory/conversations/{session}?user=u", None, (401, 403, 403, 200, 200)),
]


async def identify(request: Request):
    return None if "X-Nobody" in request.headers else await by_header(request)


@pytest.fixture
async def client(serve):
    async with MemoryStore(":memory:", embedder=None) as store:
        # The inspector's routes are its files, which are public.
        yield await serve(payouts(), memory=store, identify=identify, a2a=True, mcp=True, inspector=False)


async def prepared(client, route):
    """A route's method and path, for a session that has just paused, and the ids of its interrupts."""
    await client.delete(S)
    [interrupt] = (await client.say("approve confidential")).json()["interrupts"]
    method, path = route.split()
    id = interrupt["id"]
    if path.startswith(SCHEDULES):
        await client.put("/v1/users/u/schedules/n", json=DAILY)
    if path.startswith("/v1/memory"):
        id = (await client.post(f"{ENTRIES}?user=u", json={"content": "confidential"})).json()["id"]
    return method, path.format(user="u", session="s", name="n", seq=1, number=1, id=id), [interrupt["id"]]


async def open_interrupts(client):
    return [each["id"] for each in (await client.read(S))["interrupts"]]


async def test_each_route_has_a_row_here_and_in_the_manual(client):
    routes = iter_route_contexts(client.api.routes)
    offered = {f"{method} {route.path}" for route in routes for method in route.methods}
    assert offered == {route.partition("?")[0] for route, *_ in ROUTES}
    manual = (Path(__file__).parents[2] / "docs" / "server.md").read_text(encoding="utf-8")
    named = {f"`{route.replace(SESSION, 'S')}`" for route in offered if not route.startswith("HEAD")}
    assert [route for route in named if route not in manual] == []


@pytest.mark.parametrize("caller", CALLERS)
async def test_each_route_admits_only_those_it_is_for(client, caller):
    for route, body, statuses in ROUTES:
        method, path, interrupts = await prepared(client, route)
        headers = CALLERS[caller] | (RPC_HEADERS if body and "jsonrpc" in body else {})
        reply = await client.request(method, path, json=body, headers=headers)
        assert reply.status_code == statuses[list(CALLERS).index(caller)], (route, reply.text)
        if caller not in ("the owner", "an operator"):
            assert not re.search('confidential|"s"', reply.text), route
        if reply.is_error:
            assert await open_interrupts(client) == interrupts, route


async def test_each_route_refuses_a_malformed_or_oversized_body_in_its_protocols_words(client):
    oversized = b'"%s"' % (b"x" * 2**22)
    for route in {route for route, *_ in ROUTES if route.startswith(("POST", "PUT", "PATCH"))}:
        method, path, interrupts = await prepared(client, route)
        for body, status in (b'{"a": ', 422), (b"[" * 1000, 422), (b"\xff", 422), (oversized, 413):
            reply = await client.request(method, path, content=body)
            fields = {"jsonrpc", "id", "error"} if path.endswith(("a2a", "mcp")) else {"code", "detail"}
            assert (reply.status_code, reply.json().keys()) == (status, fields), route
        assert await open_interrupts(client) == interrupts, route
