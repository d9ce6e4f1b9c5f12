"""An answer that comes while another branch of its turn runs, on one machine and on a fleet."""

import asyncio

from plait.graph import State, StateGraph, interrupt
from tests.server.harness import S, Verdict, assert_refused
from tests.server.test_waiting import either  # noqa: F401
from tests.support.graphs import side_by_side
from tests.support.waiting import until


class Branches:
    """Three nodes ask. Each then waits for `go_on`, and adds its answer to `heard`."""

    def __init__(self):
        self.began, self.go_on, self.heard = asyncio.Event(), asyncio.Event(), []

        async def ask(state):
            verdict = interrupt("Pay?", response_schema=Verdict)
            self.began.set()
            await self.go_on.wait()
            self.heard.append(verdict.ok)

        graph = StateGraph(State).add_node("a", ask).add_node("b", ask).add_node("c", ask)
        self.graph = side_by_side(graph, "a", "b", "c")

    async def answer_first(self, client):
        """Leave the first branch at work, and give the ids of all the interrupts."""
        ids = [each["id"] for each in (await client.say()).json()["interrupts"]]
        await hand_in(client, ids[0], True)
        await self.began.wait()
        return ids


async def hand_in(client, id, ok, key=None):
    """The status of the reply to an answer whose sender doesn't stay for the result."""
    headers = {"Accept": "text/event-stream"} | ({"Idempotency-Key": key} if key else {})
    async with client.stream(
        "POST", f"{S}/runs", json={"answers": {id: {"ok": ok}}}, headers=headers
    ) as sent:
        return sent.status_code


async def test_answers_are_checked_kept_and_applied_once_when_the_running_branch_stops(either):  # noqa: F811
    branches = Branches()
    client = await either(branches.graph)
    first, second, third = await branches.answer_first(client)

    assert_refused(await client.answer(first, {"ok": True}), 409, "conflict", "no open interrupt")
    assert_refused(await client.answer(second, {"ok": "maybe"}), 409, "conflict", "doesn't fit its schema")
    assert [await hand_in(client, second, False, key="k") for _ in range(2)] == [200, 200]
    assert_refused(await client.answer(second, {"ok": True}), 409, "conflict", "answered already")
    assert_refused(await client.say("more"), 409, "session_busy", "in use")
    assert await hand_in(client, third, False) == 200

    branches.go_on.set()
    await client.reaches("completed")
    assert branches.heard == [True, False, False]


async def test_of_two_held_answers_to_one_interrupt_at_most_one_is_accepted(serve):
    branches = Branches()
    client = await serve(branches.graph)
    _, second, _ = await branches.answer_first(client)
    statuses = await asyncio.gather(*(hand_in(client, second, ok) for ok in (True, False)))
    assert statuses.count(200) == len(await client.api.state.plait.app.inbox("u", "s").queue()) <= 1


async def test_held_answer_outlasts_its_server_and_is_applied_once(serve):
    branches = Branches()
    client = await serve(branches.graph)
    _, second, third = await branches.answer_first(client)
    assert [await hand_in(client, id, False) for id in (second, third)] == [200, 200]
    await client.api.state.plait.drain()
    assert branches.heard == []

    branches.go_on.set()
    successor = await serve(branches.graph, client.runner.session_service)
    await successor.reaches("completed")
    assert sorted(branches.heard) == [False, False, True]


async def test_cancel_drops_a_held_answer(serve):
    branches = Branches()
    client = await serve(branches.graph)
    _, second, _ = await branches.answer_first(client)
    waiting = asyncio.create_task(client.answer(second, {"ok": True}))
    await until(client.api.state.plait.app.inbox("u", "s").queue)
    assert (await client.post(f"{S}/cancel")).json() == {"cancelled": True}
    assert_refused(await waiting, 409, "conflict", "no open interrupt")
    assert (await client.read(S))["status"] == "cancelled"
    assert branches.heard == []
