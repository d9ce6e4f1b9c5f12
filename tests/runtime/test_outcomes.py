"""What a caller is told of a run is so: a true cancel and `failed` are final, and an outage is neither."""

import asyncio
import sqlite3
from contextlib import closing, suppress

import pytest

from plait.agents import LlmAgent
from plait.errors import ResumeError, RunFailed, SessionBusy, SessionNotFound, StorageError
from plait.evals import Recording, replay
from plait.graph import interrupt
from plait.memory import MemoryStore
from plait.runners import Runner, answer
from plait.sessions import InMemorySessionService, session_service
from plait.testing import ScriptedModel
from tests.server.harness import S, Servers, assert_refused, echo
from tests.support.graphs import IDS, App, chain
from tests.support.servers import Proxy
from tests.support.waiting import until


@pytest.fixture
async def servers():
    async with Servers() as servers:
        yield servers


async def after_turns(count, work):
    """`work`, begun that many turns of the event loop late."""
    for _ in range(count):
        await asyncio.sleep(0)
    return await work


@pytest.fixture(params=["one process", "two processes"])
async def pair(request, tmp_path):
    """Two services on one database."""
    url = str(tmp_path / "s.db")
    async with session_service(url) as one, session_service(url) as other:
        yield one, one if request.param == "one process" else other


@pytest.mark.parametrize("rival", ["answer", "resume"])
@pytest.mark.parametrize("lead", [-30, -6, -1, 0, 1, 6, 30])
async def test_cancel_that_races_an_answer_or_a_takeover_stops_the_turn(rival, lead, pair):
    began = asyncio.Event()

    async def pay(state):
        if rival == "answer":
            interrupt("Pay?")
        began.set()
        await asyncio.Event().wait()

    app, other = (App(chain(pay), service) for service in pair)
    first = asyncio.create_task(app.run())
    if rival == "resume":
        await began.wait()
        await app.runner.drain(0)
    asked = (await first).interrupts

    async def go_on():
        with suppress(ResumeError, SessionBusy):
            run = app.run(answer({asked[0].id: {}})) if asked else app.runner.resume(**IDS)
            return (await run).status

    going = asyncio.create_task(after_turns(lead, go_on()))
    assert await after_turns(-lead, other.runner.cancel_run_async(**IDS))
    assert "cancelled" in [event.outcome for event in (await app.session()).events]
    if rival == "resume":
        # A resume that comes after the cancel is a new request, which the cancel doesn't hold back.
        await until(lambda: going.done() or app.runner.cancel_run_async(**IDS))
    assert await going in (None, "cancelled")
    session = await app.session()
    assert (session.status, session.interrupts) == ("cancelled", [])


@pytest.mark.parametrize("lead", range(0, 40, 4))
async def test_cancel_that_races_the_end_of_a_run_says_which_came_first(lead, pair):
    began, go = asyncio.Event(), asyncio.Event()

    async def work(state):
        began.set()
        await go.wait()

    app, other = (App(chain(work), service) for service in pair)
    run = asyncio.create_task(app.run())
    await began.wait()
    go.set()
    cancelled = await after_turns(lead, other.runner.cancel_run_async(**IDS))
    assert (await run).status == (await app.session()).status == ("cancelled" if cancelled else "completed")


class Outage:
    """A graph that locks its own database once, between two payments."""

    def __init__(self, folder):
        self.url, self.paid = f"sqlite:///{folder}/s.db?timeout=0.2", []
        self.lock = sqlite3.connect(folder / "s.db", isolation_level=None, timeout=30)
        locks = ["BEGIN IMMEDIATE"]

        async def pay(ctx):
            await ctx.once("first", lambda: self.paid.append(1))
            if locks:
                self.lock.execute(locks.pop())
            await ctx.once("second", lambda: self.paid.append(2))

        self.graph = chain(pay, echo)


async def test_outage_stalls_a_run_and_is_not_reported_as_its_failure(tmp_path):
    outage = Outage(tmp_path)
    async with session_service(outage.url) as service:
        app = App(outage.graph, service)
        with closing(outage.lock), pytest.raises(RunFailed, match="has not ended") as failure:
            await app.send()
        assert isinstance(failure.value.cause, StorageError)
        assert [event.outcome for event in app.events if event.outcome] == ["stalled"]
        assert ((await app.resume()).text, outage.paid) == ("You said hi", [1, 2])


@pytest.mark.parametrize("comes_back", [True, False])
async def test_outage_of_the_memory_stalls_a_run_and_holds_its_queue(postgres_url, comes_back):
    with Proxy(postgres_url) as proxy:
        proxy.close()
        away, back = (MemoryStore(url, embedder=None) for url in (proxy.url, postgres_url))
    clerk = LlmAgent("clerk", model=ScriptedModel(lambda request: "Noted."), memory=True)
    runner = Runner("app", clerk, sessions := InMemorySessionService(), away)
    with pytest.raises(RunFailed, match=r"can't be reached.*has not ended") as failure:
        await runner.run("first", **IDS)
    assert isinstance(failure.value.cause, StorageError)

    await runner.enqueue("second", **IDS)
    async with back:
        runner.memory = back if comes_back else away
        for _ in range(1 if comes_back else 3):
            await runner.run_due()
    session = await sessions.get_session(app_name="app", **IDS)
    ends = [(event.outcome, event.error_code) for event in session.events if event.outcome]
    if comes_back:
        assert ends == [("stalled", None), ("completed", None), ("completed", None)]
        assert (await replay(clerk, await Recording.of(sessions, app_name="app", **IDS))).ok
    else:
        assert ends[:4] == [("stalled", None)] * 3 + [("failed", "StorageError")]


async def test_outage_is_a_503_over_http_and_the_run_goes_on_after_it(servers, tmp_path):
    outage = Outage(tmp_path)
    client = await servers.start(outage.graph, session_service(outage.url), lease_seconds=1)
    with closing(outage.lock):
        assert_refused(await client.say(), 503, "unavailable", "goes on")
    await client.reaches("completed")
    session = await client.runner.session_service.get_session(app_name="app", **IDS)
    assert ([event.outcome for event in session.events if event.outcome], outage.paid) == (
        ["completed"],
        [1, 2],
    )


async def test_resuming_a_missing_session_is_not_found(servers):
    client = await servers.start(chain(echo))
    assert_refused(await client.post(f"{S}/resume"), 404, "not_found", "no session 's'")
    with pytest.raises(SessionNotFound) as error:
        await client.runner.resume(**IDS)
    assert isinstance(error.value, ResumeError)
