"""The client gives what a runner gives, and reaches the rest of the API."""

import asyncio
import subprocess
import sys
from dataclasses import replace
from datetime import date

import pytest
from fastapi import FastAPI
from pydantic import BaseModel

from plait.agents import LlmAgent
from plait.client import AccessDenied, Client
from plait.errors import (
    InvalidArgument,
    NotAnApprover,
    PlaitError,
    ResumeError,
    RunFailed,
    SessionBusy,
    SessionNotFound,
)
from plait.events import LongRunningEvent
from plait.graph import State, StateGraph, interrupt
from plait.middleware import Blocked, Middleware
from plait.runners import Caller, answer
from plait.testing import ScriptedModel, tool_call
from plait.types import Content, Part
from tests.server.harness import Gate, as_user, by_header, echo, payouts, refunds
from tests.support.graphs import chain, side_by_side
from tests.support.waiting import until

IDS = {"user_id": "u", "session_id": "s"}
OK = {"ok": True}


def shape(event):
    phase = event.execution and (type(event.execution), event.execution.phase)
    return type(event), event.author, event.seq, event.partial, event.outcome, event.get_text(), phase


async def test_events_and_results_are_those_of_a_runner(connect):
    def lookup(order: str):
        """Find an order."""
        return {"state": "shipped"}

    def reply(request):
        return (
            "It has shipped."
            if request.contents[-1].get_function_responses()
            else tool_call("lookup", order="1")
        )

    client = await connect(LlmAgent("desk", model=ScriptedModel(reply), tools=[lookup]))
    message = Content(parts=[Part(text="Where?"), Part.from_bytes(b"\xfb\xff\x89PNG", "image/png")])
    streams, results = [], []
    for user, each in ("near", client.runner), ("far", client):
        events = each.run_async(user_id=user, session_id="s", new_message=message, invocation_id="first")
        streams.append([(shape(event), event.invocation_id) async for event in events])
        results.append(await each.run("Again?", user_id=user, session_id="s"))
    assert streams[0] == streams[1]
    near, far = results
    assert replace(far, state={}, invocation_id="") == replace(near, state={}, invocation_id="")
    assert far.state["messages"][0].parts == message.parts
    session = await client.runner.session_service.get_session(app_name="app", user_id="far", session_id="s")
    assert (far.state, far.invocation_id) == (session.state, session.invocation_id)
    assert await client.get_session(user_id="far", session_id="s") == session
    assert (await client.run("More?", user_id="far", state=False)).state == {}


async def test_every_open_interrupt_is_yielded_and_may_be_answered_from_inside_the_loop(connect):
    async def ask(state):
        interrupt("Sure?")

    client = await connect(side_by_side(StateGraph().add_node("a", ask).add_node("b", ask), "a", "b"))
    first, second = (await client.run("hi", **IDS)).interrupts
    assert [first, second] == (await client.get_session(**IDS)).interrupts
    async for event in client.run_async(new_message=answer({first.id: OK}), **IDS):
        if event.outcome:
            assert (type(event), event.interrupt) == (LongRunningEvent, second)
            done = await client.run(answer({event.interrupt.id: OK}), **IDS)
    assert done.status == "completed"


async def test_an_output_and_a_blocked_turn_arrive(connect):
    class Verdict(BaseModel):
        ok: bool

    class Guard(Middleware):
        async def on_input(self, ctx, message):
            if message.get_text() == "casino":
                raise Blocked("Not here.")
            return message

    agent = LlmAgent("judge", model=ScriptedModel([OK]), output_schema=Verdict)
    client = await connect(agent, runner_options={"middleware": [Guard()]})
    assert (await client.run("hi", **IDS)).output == OK
    blocked = await client.run("casino", **IDS)
    assert (blocked.status, blocked.text) == ("blocked", "Not here.")


class Order(BaseModel):
    due: date
    coupon: str | None


class Shop(State):
    order: Order
    count: int


async def test_the_state_and_the_output_take_the_callers_types(connect):
    async def note(state):
        return {"order": Order(due=date(2030, 1, 2), coupon=None), "count": None}

    model = ScriptedModel(lambda request: {"due": "2030-01-03", "coupon": None})
    graph = StateGraph(Shop).add_node("note", note).set_entry_point("note").add_edge("note", "desk")
    plain = await connect(graph.add_llm_node("desk", model, output_schema=Order))
    near = await plain.runner.run("hi", user_id="u")
    async with Client(plain.url, "t", state_schema=Shop, output_schema=Order) as client:
        far = await client.run("hi", user_id="u")
    assert (far.output, far.state["order"], far.state["count"]) == (near.output, near.state["order"], None)
    assert far.output == Order(due=date(2030, 1, 3), coupon=None)
    async with Client(plain.url, "t", output_schema=list[int]) as client:
        with pytest.raises(PlaitError, match="completed, but its output doesn't fit"):
            await client.run("hi", user_id="u")


async def test_an_enqueued_message_runs_once_when_its_turn_comes(connect):
    client = await connect(payouts())
    await client.enqueue("ask", **IDS)
    for _ in range(2):
        await client.enqueue("later", idempotency_key="k", **IDS)
    async for event in client.follow(**IDS):
        if isinstance(event, LongRunningEvent):
            assert len(await client.api.state.plait.app.inbox("u", "s").queue()) == 1
            await client.run(answer({event.interrupt.id: OK}), **IDS)
        elif event.get_text() == "later: None":
            break


async def test_a_failure_is_yielded_then_raised_and_can_be_resumed(connect):
    errors = [ValueError("No stock.")]

    async def ship(state):
        if errors:
            raise errors.pop()
        return {"last_response": "Shipped."}

    client, events = await connect(chain(ship)), []
    with pytest.raises(RunFailed, match="No stock") as failure:  # noqa: PT012
        async for event in client.run_async(new_message="hi", **IDS):
            events.append(event)
    assert (events[-1].error_code, failure.value.node, type(failure.value.cause)) == (
        "ValueError",
        "ship",
        ValueError,
    )
    assert (await client.resume(**IDS)).text == "Shipped."


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda it, id: it.run("again", **IDS), ResumeError),
        (lambda it, id: it.run(answer({"wrong": OK}), **IDS), ResumeError),
        (lambda it, id: it.run(answer({id: {"ok": "maybe"}}, by="mia"), **IDS), ResumeError),
        (lambda it, id: it.run(answer({id: OK}, by="bob"), **IDS), NotAnApprover),
        (lambda it, id: it.run(answer({id: OK}), user_id="u"), ResumeError),
        (lambda it, id: it.run(answer({id: OK}), user_id="u", session_id="none"), SessionNotFound),
        (lambda it, id: it.resume(user_id="u", session_id="none"), SessionNotFound),
        (lambda it, id: it.signal("paid", user_id="u", session_id="none"), SessionNotFound),
        (lambda it, id: it.run("hi", user_id="", session_id="s"), InvalidArgument),
        (lambda it, id: it.run("hi", if_busy="wait", **IDS), InvalidArgument),
        (lambda it, id: it.run(7, **IDS), InvalidArgument),
        (lambda it, id: it.enqueue(answer({id: OK}), **IDS), InvalidArgument),
        (lambda it, id: it.schedule("n", "often", "hi", user_id="u"), InvalidArgument),
    ],
)
async def test_errors_are_those_of_a_runner(connect, call, error):
    client, raised = await connect(payouts()), []
    [question] = (await client.run("approve", **IDS)).interrupts
    for each in client.runner, client:
        with pytest.raises(error) as caught:
            await call(each, question.id)
        raised.append((caught.type, str(caught.value)))
    assert raised[0] == raised[1]


async def test_a_busy_session_refuses_queues_and_is_cancelled(connect):
    gate = Gate()
    client = await connect(gate.graph)
    assert not await client.cancel_run_async(**IDS)
    first = asyncio.create_task(client.run("first", **IDS))
    await gate.reached.wait()
    with pytest.raises(SessionBusy) as busy:
        await client.run("refused", **IDS)
    assert busy.value.retry_after > 0
    queued = [asyncio.create_task(client.run(text, if_busy="queue", **IDS)) for text in "ab"]
    inbox = client.api.state.plait.app.inbox("u", "s")

    async def both_wait():
        return len(await inbox.queue()) == 2

    await until(both_wait)
    assert await client.cancel_run_async(**IDS)
    assert (await first).status == "cancelled"
    gate.opened.set()
    results = await asyncio.gather(*queued)
    assert [(it.text, it.state["user_input"]) for it in results] == [("You said a", "a"), ("You said b", "b")]


async def test_a_steering_message_waits_through_a_pause_of_any_length(connect):
    client = await connect(payouts(), queue_wait_seconds=0)
    [question] = (await client.run("ask", **IDS)).interrupts
    steering = asyncio.create_task(client.run("later", if_busy="steer", **IDS))
    await until(client.api.state.plait.app.inbox("u", "s").queue)
    await until(lambda: not client.api.state.plait.followers)
    await client.run(answer({question.id: OK}), **IDS)
    assert (await steering).text == "later: None"


async def test_a_signal_wakes_a_run_that_is_followed(connect):
    client = await connect(payouts())
    waiting = await client.run("bank", **IDS)
    assert (waiting.status, waiting.waits[0].signal, waiting.wake_at > 0) == ("waiting", "paid", True)
    seen = (await client.get_session(**IDS, state=False, events=False)).event_count
    await client.signal("paid", OK, **IDS)
    async for event in client.follow(after=seen, **IDS):
        if event.outcome:
            break
    assert event.get_text() == "bank: ok=True"


async def test_an_approver_lists_and_answers_without_reaching_the_session(connect):
    operator = await connect(payouts(), identify=by_header)
    ids = [(await operator.run("approve", user_id="u", session_id=n)).interrupts[0].id for n in "ab"]
    async with Client(operator.url, "t", headers=as_user("fay", "finance")) as fay:
        first, second = await fay.list_approvals()
        assert ([first.id, second.id], first.payload, first.session_id) == (
            ids,
            {"question": "Pay 40?"},
            None,
        )
        await fay.answer_approval(first.id, OK)
        with pytest.raises(ResumeError, match="no open interrupt"):
            await fay.answer_approval(first.id, OK)
        with pytest.raises(AccessDenied, match="can't act for another"):
            await fay.get_session(user_id="u", session_id="a")
    [left] = await operator.list_approvals(approver=Caller("kim", {"finance"}))
    assert (left.id, left.session_id) == (second.id, "b")
    await operator.answer_approval(left.id, OK, by="mia")
    assert await operator.list_approvals(user_id="u") == []


async def test_sessions_are_listed_forked_and_deleted_whatever_their_ids(connect):
    client, names = await connect(refunds()), ["..", ".", "a/b?c#d", "50%2F", "é 日"]
    for name in names:
        await client.run("hi", user_id=name, session_id=name, idempotency_key=name)
    page = await client.list_sessions(status="paused", limit=3)
    rest = await client.list_sessions(status="paused", cursor=page.next_cursor)
    assert sorted((it.user_id, it.id) for it in [*page, *rest]) == sorted(zip(names, names, strict=True))
    ids = {"user_id": "..", "session_id": ".."}
    steps = await client.get_history(**ids)
    assert steps == await client.runner.session_service.get_history(app_name="app", **ids)
    fork = await client.fork_session(**ids, step=steps[0].number, state={"amount": 7})
    assert (await client.resume(user_id="..", session_id=fork.id)).interrupts[0].payload[
        "question"
    ] == "Refund 7?"
    assert [event.seq for event in await client.get_events(**ids, after=1, limit=2)] == [2, 3]
    assert (await client.delete_session(**ids), await client.delete_session(**ids)) == (True, False)
    assert await client.get_session(**ids) is None


async def test_schedules_are_set_listed_and_removed(connect):
    client = await connect(chain(echo))
    schedule = await client.schedule("news", "@daily", "What is new?", user_id="u", timezone="Europe/Paris")
    assert (
        [schedule]
        == await client.list_schedules(user_id="u")
        == await client.runner.list_schedules(user_id="u")
    )
    assert [await client.unschedule("news", user_id="u") for _ in range(2)] == [True, False]


async def test_a_mounted_api_is_reached_and_a_wrong_address_or_token_is_loud(connect):
    def mounted(api):
        app = FastAPI()
        app.mount("/agents", api)
        return app

    astray = await connect(chain(echo), around=mounted)
    async with Client(f"{astray.url.rstrip('/')}/agents", token="t") as client:
        assert (await client.run("hi", **IDS)).text == "You said hi"
    with pytest.raises(PlaitError, match="replied with status 404"):
        await astray.get_session(**IDS)
    async with Client(f"{astray.url.rstrip('/')}/agents/", token="wrong") as client:
        with pytest.raises(AccessDenied, match="token"):
            await client.run("hi", **IDS)
    for url, token in ("localhost:8000", None), (None, None), (astray.url, "two\nlines"):
        with pytest.raises(InvalidArgument):
            Client(url, token)


def test_it_needs_none_of_the_servers_packages():
    code = "import sys; sys.modules.update(fastapi=None, ag_ui=None, uvicorn=None); import plait.client"
    subprocess.run([sys.executable, "-c", code], check=True)


async def test_a_message_that_is_too_large_is_refused_and_a_reply_of_any_size_arrives(connect):
    async def write(state):
        return {"last_response": "x" * 3_000_000}

    client = await connect(chain(write), retry_seconds=0)
    with pytest.raises(InvalidArgument, match="larger than this server's limit"):
        await client.run("x" * 12_000_000, **IDS)
    assert len((await client.run("hi", **IDS)).text) == 3_000_000
