"""Who may use each route. A route that has no row in the table fails the test."""

import re

import pytest
from fastapi import Request

from plait.memory import MemoryStore
from tests.server.harness import S, as_user, by_header, payouts, thread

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


@pytest.mark.parametrize("caller", CALLERS)
async def test_each_route_admits_only_those_it_is_for(serve, caller):
    async with MemoryStore(":memory:", embedder=None) as store:
        client = await serve(payouts(), memory=store, identify=identify)
        paths = (await client.read("/openapi.json"))["paths"]
        offered = {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods}
        assert offered == {route.partition("?")[0] for route, *_ in ROUTES}
        for route, body, statuses in ROUTES:
            await client.delete(S)
            [interrupt] = (await client.say("approve confidential")).json()["interrupts"]
            await client.put("/v1/users/u/schedules/n", json=DAILY)
            entry = (await client.post(f"{ENTRIES}?user=u", json={"content": "confidential"})).json()
            method, path = route.split()
            id = entry["id"] if path.startswith(ENTRIES) else interrupt["id"]
            path = path.format(user="u", session="s", name="n", seq=1, number=1, id=id)
            reply = await client.request(method, path, json=body, headers=CALLERS[caller])
            assert reply.status_code == statuses[list(CALLERS).index(caller)], (route, reply.text)
            if caller not in ("the owner", "an operator"):
                assert not re.search('confidential|"s"', reply.text), route
            if reply.is_error:
                assert [each["id"] for each in (await client.read(S))["interrupts"]] == [interrupt["id"]], (
                    route
                )
