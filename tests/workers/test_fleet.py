"""Submitting, following, answering and cancelling, on a real Temporal server."""

import asyncio
from datetime import timedelta

import pytest

from plait.errors import InvalidArgument, ResumeError, SessionBusy, SessionNotFound
from plait.graph import State, StateGraph, interrupt
from plait.runners import answer
from plait.runtime import inbox
from plait.testing import ScriptedModel
from plait.types import Content, Part
from plait.workers import Overloaded, Unavailable
from tests.support.graphs import IDS, Events, chain, link
from tests.support.waiting import until
from tests.workers.sites import KEY, Gate

DECISION = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


def desk(gate=None):
    async def reply(state):
        text = state["user_input"]
        if text.startswith("slow"):
            await gate.wait()
        if text.startswith("ask"):
            text += f" {interrupt('Sure?', response_schema=DECISION)['ok']}"
        return {"last_response": f"re: {text}"}

    return chain(reply)


async def test_messages_wait_their_turn_in_order_also_through_a_pause(site_at, db_url):
    gate = Gate()
    site = site_at(db_url, desk(gate))
    await site.work()
    clients, texts = [site.fleet, site.client()], ["slow", "one", "ask", "two " * 50, "three"]
    runs = [await site.send(texts[0], queue=True)]
    await gate.reached.wait()
    runs += [await clients[n % 2].send(text, **IDS, queue=True) for n, text in enumerate(texts[1:])]
    gate.opened.set()

    paused = await runs[2].result()
    assert (paused.status, paused.interrupts[0].payload) == ("paused", {"value": "Sure?"})
    assert await site.said() == texts[:3]
    assert (await site.answer(paused, {"ok": True})).text == "re: ask True"
    replies = await asyncio.gather(*(run.result() for run in runs))
    assert [reply.text for reply in replies] == ["re: slow", "re: one", "", f"re: {texts[3]}", "re: three"]
    assert await site.said() == [*texts[:3], "", *texts[3:]]
    assert await site.records("i/") == {}


@pytest.mark.parametrize("backend", ["postgres", "redis"])
async def test_tokens_reach_a_client_while_the_model_is_still_writing(site_at, request, backend):
    seen = asyncio.Event()

    class Waiting(ScriptedModel):
        async def generate(self, request):
            async for response in super().generate(request):
                if not response.partial:
                    await seen.wait()
                yield response

    graph = link(StateGraph(State).add_llm_node("write", Waiting("one two three")), "write")
    site = site_at(request.getfixturevalue(f"{backend}_url"), graph)
    run, events = await site.send(), Events()
    async for event in _started_late(site, run):
        events.append(event)
        if event.partial and event.get_text() == "three":
            seen.set()
    assert [event.get_text() for event in events if event.partial] == ["one ", "two ", "three"]
    assert events.text == "one two three"
    assert [event for event in events if not event.partial] == (await site.session()).events


async def _started_late(site, run):
    """The run's events, from a worker that starts once they are being listened for."""
    events = run.events()
    first = asyncio.ensure_future(anext(events))
    await until(
        lambda: any(
            each.subscribed for group in site.fleet.feed.channel._listeners.values() for each in group
        )
    )
    await site.work()
    yield await first
    async for event in events:
        yield event


async def test_files_and_any_text_arrive_as_they_were_sent(site_of):
    site = site_of(desk())
    await site.work()
    parts = [
        Part(text="nul \0, half \ud83d, 雪" * 30),
        Part.from_bytes(data=bytes(range(256)) * 12_000, mime_type="image/png"),
    ]
    events = [event async for event in (await site.send(Content(parts=parts))).events()]
    assert events[0].content.parts == parts
    assert events == (await site.session()).events


async def test_a_session_is_busy_from_when_a_message_is_accepted(site_of):
    gate = Gate()
    site = site_of(desk(gate))
    sent = await asyncio.gather(
        *(site.client().send("slow", **IDS) for _ in range(4)), return_exceptions=True
    )
    [run] = [each for each in sent if not isinstance(each, SessionBusy)]
    with pytest.raises(SessionBusy, match="waits for a worker"):
        await site.send("too early")

    await site.work()
    await gate.reached.wait()
    with pytest.raises(SessionBusy, match="in use"):
        await site.send("still too early")
    gate.opened.set()
    assert (await run.result()).text == "re: slow"
    await site.run("now")
    assert await site.said() == ["slow", "now"]


async def test_what_a_runner_refuses_is_refused_at_once(site_of):
    site = site_of(desk())
    for refused in site.send(answer({"x": {}})), site.fleet.resume(**IDS):
        with pytest.raises(ResumeError, match="no session"):
            await refused
    assert await site.session() is None

    async with site.worker():
        paused = await site.run("ask")
    question = paused.interrupts[0].id
    twice = Content(parts=answer({question: {"ok": True}}).parts * 2)
    for message, reason in [
        ("hello", "waits for an answer"),
        (answer({"x": {"ok": True}}), "no open interrupt 'x'"),
        (answer({question: {"ok": "maybe"}}), "doesn't fit its schema"),
        (twice, "no open interrupt"),
    ]:
        with pytest.raises(ResumeError, match=reason):
            await site.send(message)
    for options in {"queue": True, "abandon": True}, {"idempotency_key": ""}, {"session_id": "\n"}:
        with pytest.raises(InvalidArgument):
            await site.send("hello", **options)
    assert await site.records("i/") == {}

    await site.work()
    assert (await site.run("new", abandon=True)).text == "re: new"
    with pytest.raises(ResumeError, match="nothing to resume"):
        await site.fleet.resume(**IDS)


async def test_of_two_answers_at_once_one_wins(site_of):
    site = site_of(desk())
    await site.work()
    question = (await site.run("ask")).interrupts[0].id
    sending = (site.client().send(answer({question: {"ok": ok}}), **IDS) for ok in (True, False))
    sent = await asyncio.gather(*sending, return_exceptions=True)
    [(ok, run)] = [
        pair
        for pair in zip((True, False), sent, strict=True)
        if not isinstance(pair[1], SessionBusy | ResumeError)
    ]
    assert (await run.result()).text == f"re: ask {ok}"


@pytest.mark.parametrize("queue", [False, True])
async def test_a_key_runs_once_before_during_and_after_its_workflow(site_of, queue):
    gate = Gate()
    site = site_of(desk(gate))
    options = {"idempotency_key": "order 7", "queue": queue}
    runs = await asyncio.gather(*(site.client().send("slow", **IDS, **options) for _ in range(3)))
    await site.work()
    await gate.reached.wait()
    runs.append(await site.send("slow", **options))
    gate.opened.set()
    await site.run("later", queue=True)
    await (await site.workflow()).result()
    runs.append(await site.send("slow", **options))

    assert {(await run.result()).text for run in runs} == {"re: slow"}
    assert await site.said() == ["slow", "later"]
    assert await site.records("i/") == {}


async def test_a_twin_that_lands_late_in_the_queue_gets_the_pause_and_does_not_run(site_of):
    site = site_of(desk())
    run = await site.send("ask", queue=True, idempotency_key="k")
    [twin] = (await site.records("i/")).items()
    await site.work()
    paused = await run.result()
    await site.sessions._storage.amend(KEY, *twin)

    assert await run.result() == paused
    await site.answer(paused, {"ok": True})
    await (await site.workflow()).result()
    assert (await site.said(), await site.records("i/")) == (["ask", ""], {})


async def test_a_paused_run_holds_neither_a_worker_nor_a_workflow(site_of):
    site = site_of(desk())
    await site.work(concurrency=1)
    paused = await site.run("ask")
    await (await site.workflow()).result()
    assert (await site.run("other", session_id="other")).text == "re: other"
    assert (await site.answer(paused, {"ok": False})).text == "re: ask False"


async def test_a_cancel_stops_the_run_and_the_queue_goes_on(site_of):
    gate = Gate()
    site = site_of(desk(gate))
    assert not await site.cancel()
    await site.work()
    first, second = await site.send("slow 1"), await site.send("slow 2", queue=True)
    await gate.reached.wait()
    assert await site.cancel()
    assert (await first.result()).status == "cancelled"
    gate.opened.set()
    assert (await second.result()).text == "re: slow 2"
    assert not await site.cancel()

    await site.run("ask")
    behind = await site.send("behind", queue=True)
    assert await site.cancel()
    assert (await behind.result()).text == "re: behind"


async def test_a_run_that_no_worker_has_begun_can_be_cancelled_and_resumed(site_of):
    site = site_of(desk())
    run = await site.send("hello")
    assert await site.cancel()
    assert (await run.result()).status == "cancelled"
    assert "last_response" not in {key for key, value in (await site.session()).state.items() if value}

    await site.work()
    assert (await (await site.fleet.resume(**IDS)).result()).text == "re: hello"
    assert await site.said() == ["hello"]


async def test_a_waiting_message_is_spared_by_pruning_and_erased_with_its_user(site_at, db_url):
    site = site_at(db_url, desk())
    runs = [await site.send("secret"), await site.send("secret too", queue=True)]
    assert [(each.id, each.status, each.event_count) for each in await site.sessions.list_sessions()] == [
        ("s", "new", 0)
    ]
    assert (await site.sessions.prune(idle_for=timedelta())).sessions == 0
    assert len(await site.records()) == 2

    assert await site.sessions.erase_user(KEY.user_id) == 1
    assert await site.records() == {}
    await site.work()
    await (await site.workflow()).result()
    assert await site.session() is None
    for run in runs:
        with pytest.raises(SessionNotFound, match="deleted"):
            await run.result()


async def test_a_full_queue_refuses_more(site_of, monkeypatch):
    monkeypatch.setattr(inbox, "MAX_QUEUED_MESSAGES", 2)
    site = site_of(desk())
    for _ in range(2):
        await site.send(queue=True)
    with pytest.raises(Overloaded, match="2 messages"):
        await site.send(queue=True)


async def test_a_draining_client_lets_go_and_its_runs_go_on(site_of):
    site = site_of(desk())
    waiting = asyncio.create_task((await site.send("hello", idempotency_key="k")).result())
    await site.fleet.drain()
    with pytest.raises(Unavailable, match="was accepted"):
        await waiting
    with pytest.raises(Unavailable, match="no new runs"):
        await site.send(session_id="other")

    await site.work()
    assert (
        await (await site.client().send("hello", **IDS, idempotency_key="k")).result()
    ).text == "re: hello"


async def test_workers_find_a_message_whose_sender_died_before_telling_temporal(site_of, clock, monkeypatch):
    async def die(key):
        raise SystemError

    site = site_of(desk())
    monkeypatch.setattr(site.fleet._temporal, "wake", die)
    with pytest.raises(SystemError):
        await site.send()
    await site.work()
    clock.advance(minutes=1)
    assert await until(site.said) == ["hi"]
