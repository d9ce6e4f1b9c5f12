"""The routes that read a long session in parts, and a fork that is sent only its edit."""

import asyncio
import operator
from datetime import date
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import BaseModel

from plait.graph import State
from plait.server import paging
from plait.sessions import search
from tests.server.harness import Gate, S, as_user, assert_refused, by_header, echo
from tests.server.test_sessions import every_page
from tests.support.graphs import chain


class Tally(State):
    seen: Annotated[list, operator.add]
    topic: str


async def note(state):
    return {"seen": [state["user_input"]], "topic": "weather"}


async def chatted(serve, turns):
    client = await serve(chain(note, echo, schema=Tally))
    for turn in range(turns):
        await client.runner.run(f"m{turn}", user_id="u", session_id="s")
    return client


@pytest.mark.parametrize("page_bytes", [paging.MAX_PAGE_BYTES, 900])
async def test_events_are_paged_backwards_from_the_end(serve, monkeypatch, page_bytes):
    client = await chatted(serve, 6)
    everything = (await client.read(f"{S}/events"))["items"]
    monkeypatch.setattr(paging, "MAX_PAGE_BYTES", page_bytes)
    read, before = [], 10**9
    while page := (await client.read(f"{S}/events", before=before, limit=13))["items"]:
        assert len(page) <= (13 if page_bytes > 900 else 4)
        read, before = page + read, page[0]["seq"]
    assert read == everything
    assert (await client.read(f"{S}/events", after=4, before=7))["items"] == everything[4:6]
    stream = await client.get(f"{S}/events?before=3", headers={"Accept": "text/event-stream"})
    assert_refused(stream, 422, "invalid", "not with a stream")


async def test_steps_hold_only_what_changed_and_start_at_any_turn(serve):
    client = await chatted(serve, 12)
    steps = await every_page(client, f"{S}/steps", limit=7)
    assert [step["number"] for step in steps] == list(range(36, 0, -1))
    assert steps[1]["changes"] == {"seen": {"kind": "append", "value": ["m11"], "length": 12, "omitted": 0}}
    assert steps[-2]["changes"]["topic"]["value"] == "weather"
    for event in (await client.read(f"{S}/events"))["items"][:16]:
        turn = [step for step in steps if step["invocation_id"] == event["invocation_id"]]
        assert (await client.read(f"{S}/steps", turn=event["seq"], limit=3))["items"] == turn
        [step] = (await client.read(f"{S}/steps", event=event["seq"], limit=1))["items"]
        assert step == next((it for it in turn[::-1] if it["event_count"] >= event["seq"]), turn[0])
    assert_refused(await client.get(f"{S}/steps?turn=999"), 422, "invalid", "no event 999")
    assert_refused(await client.get(f"{S}/steps?turn=1&event=1"), 422, "invalid", "either")


async def test_a_state_comes_with_the_ends_of_its_lists_and_the_rest_on_request(serve):
    client = await chatted(serve, 40)
    seen = [f"m{turn}" for turn in range(40)]
    session = await client.read(S, items=2)
    assert (session["state"]["seen"], session["lengths"]["seen"]) == (seen[-2:], 40)
    step = await client.read(f"{S}/steps/30", items=3)
    assert (step["state"]["seen"], step["lengths"]["seen"]) == (seen[7:10], 10)
    items = f"{S}/steps/120/items"
    assert await client.read(items, key="seen", start=1) == {"value": seen[1:], "start": 1, "length": 40}
    assert (await client.read(items, key="seen", start=-38, limit=35))["value"] == seen[2:37]
    assert await client.read(items, key="topic") == {"value": "weather", "start": 0, "length": None}
    assert_refused(await client.get(f"{items}?key=sen"), 422, "invalid", "Did you mean 'seen'?")
    assert_refused(await client.get(f"{S}/steps/121"), 422, "invalid", "no step 121")


async def test_queued_messages_are_listed_in_order_until_they_run(serve, monkeypatch):
    gate = Gate()
    client = await serve(gate.graph)
    running = asyncio.create_task(client.say("first"))
    await gate.reached.wait()
    for text, if_busy in ("second", "queue"), ("third", "steer"):
        async with client.following("POST", f"{S}/runs", json={"message": text, "if_busy": if_busy}):
            pass
    monkeypatch.setattr(paging, "MAX_PAGE_BYTES", 1)
    queue = await every_page(client, f"{S}/queue")
    shown = [(each["message"]["parts"][0]["text"], each["steer"]) for each in queue]
    assert shown == [("second", False), ("third", True)]
    gate.opened.set()
    await running
    await client.say("last", if_busy="queue")
    assert await every_page(client, f"{S}/queue") == []


class Line(BaseModel):
    price: Decimal
    note: str = ""


class Basket(State):
    facts: dict
    lines: list[Line]


async def test_a_fork_changes_one_field_and_says_where_it_came_from(serve):
    async def fill(state):
        facts = {"due": date(2030, 1, 1), "rate": 1.0, "pair": (1, 2), 7: "a", "old": 0}
        return {"facts": facts, "lines": [Line(price=Decimal("1.10"))]}

    client = await serve(chain(fill, echo, schema=Basket))
    await client.say()

    async def fork(*patch, step=2, session_id="s2"):
        body = {"step": step, "patch": patch, "session_id": session_id}
        return await client.post(f"{S}/fork?state=false", json=body)

    for patch, says in [
        ({"path": ["facts", "no", "such"], "value": 1}, "nothing at ['facts', 'no']"),
        ({"path": ["lines", 2], "value": 1}, "nothing at ['lines', 2]"),
        ({"path": ["lines", 0, "price"], "value": "much"}, "doesn't fit its type"),
        ({"path": ["fcts", "due"], "value": 1}, "Did you mean 'facts'?"),
        ({"path": ["facts", "due"]}, "either a value or remove"),
    ]:
        assert_refused(await fork(patch), 422, "invalid", says)
    reply = await fork(
        {"path": ["facts", "7"], "value": "b"},
        {"path": ["facts", "old"], "remove": True},
        {"path": ["lines", 0, "note"], "value": "gift"},
        {"path": ["lines", 1], "value": {"price": "2"}},
    )
    origin = {"session_id": "s", "step": 2, "edited": ["facts", "lines"], "has_work": True}
    assert (reply.json()["state"], reply.json()["forked_from"]) == ({}, origin)
    copy = await client.runner.session_service.get_session(app_name="app", user_id="u", session_id="s2")
    assert repr(copy.state["facts"]) == repr({"due": date(2030, 1, 1), "rate": 1.0, "pair": (1, 2), 7: "b"})
    assert copy.state["lines"] == [Line(price=Decimal("1.10"), note="gift"), Line(price=Decimal(2))]
    [step] = (await client.read(f"{S}2/steps", turn=1))["items"]
    assert list(step["changes"]) == ["facts", "lines"]
    await client.post(f"{S}2/resume")
    assert (await client.read(f"{S}2"))["forked_from"] == origin
    assert not (await fork(step=3, session_id="s3")).json()["forked_from"]["has_work"]


async def test_sessions_are_found_by_a_part_of_their_own_or_their_users_id(serve, monkeypatch):
    monkeypatch.setattr(search, "MAX_SEARCHED", 4)
    monkeypatch.setattr(search, "_ROWS_PER_READ", 4)
    client = await serve(chain(echo), identify=by_header)
    ids = [("Joanna", "a"), *(("bob", f"chat{n}") for n in range(9)), ("bob", "plANNing"), ("ann", "50%")]
    for user, session in ids:
        await client.runner.session_service.create_session(app_name="app", user_id=user, session_id=session)

    async def found(path, q):
        return sorted(each["id"] for each in await every_page(client, path, q=q, limit=2))

    assert await found("/v1/sessions", "Ann") == ["50%", "a", "plANNing"]
    assert await found("/v1/sessions", "%") == ["50%"]
    assert await found("/v1/users/bob/sessions", "hat") == [f"chat{n}" for n in range(9)]
    client.headers.update(as_user("ann"))
    assert await found("/v1/sessions", "ann") == ["50%"]
