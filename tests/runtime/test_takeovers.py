"""A stalled run is taken over, unless it keeps crashing its process at one place."""

import asyncio
import os
import signal
from contextvars import ContextVar

import pytest

from plait.graph import StateGraph
from plait.runtime.opening import MAX_TAKEOVERS
from plait.sessions import session_service
from plait.workers.local import LocalDispatcher
from tests.support.graphs import IDS, App, agent_of, chain, link
from tests.support.processes import Log, ended, process
from tests.support.waiting import until


async def reaches(app, *statuses):
    async def check():
        return (session := await app.session()).status in statuses and session

    return await until(check)


async def test_drains_do_not_count_as_crashes():
    began, go = asyncio.Event(), asyncio.Event()

    async def slow(state):
        began.set()
        await go.wait()

    app = App(chain(slow))
    run = asyncio.create_task(app.run())
    await began.wait()
    await app.runner.drain(0)
    await run
    for restart in range(MAX_TAKEOVERS + 2):
        began.clear()
        dispatcher = LocalDispatcher(app.runner)
        await dispatcher.start()
        await until(began.is_set, 20)
        if restart > MAX_TAKEOVERS:
            go.set()
            await reaches(app, "completed")
        await dispatcher.drain(0)


def crashing(progress, log):
    """A graph whose one node kills its process five times, with this kind of progress in between."""

    def crash(name):
        if name not in log.lines:
            log.add(name)
            os.kill(os.getpid(), signal.SIGKILL)

    async def stuck(ctx):
        await ctx.once("same", lambda: None)
        crash(str(len(log.lines)))

    async def onces(ctx):
        for name in "abcde":
            await ctx.once(name, lambda name=name: crash(name))

    if progress != "nested":
        return chain(onces if progress else stuck)
    inner = StateGraph()
    for name in "abcde":

        async def step(state, name=name):
            crash(name)

        inner.add_node(name, step)
    return link(StateGraph().add_agent_node("child", agent_of(link(inner, *"abcde"))), "child")


async def serve(url, progress, log):
    async with session_service(url) as service:
        app = App(crashing(progress, log), service, lease_seconds=0.1)
        if await app.session() is None:
            await app.run()
        dispatcher = LocalDispatcher(app.runner)
        await dispatcher.start()
        await reaches(app, "completed", "failed")
        await dispatcher.drain()


@pytest.mark.parametrize(
    ("progress", "status", "crashes"),
    [("nested", "completed", 5), ("once", "completed", 5), (None, "failed", MAX_TAKEOVERS + 1)],
)
async def test_crashes_fail_a_run_only_if_nothing_finishes_between_them(progress, status, crashes, tmp_path):
    url, log, codes = str(tmp_path / "s.db"), Log(tmp_path / "log"), []
    for _ in range(crashes + 1):
        with process(serve, url, progress, log) as child:
            codes.append(await ended(child))
    assert codes == [-signal.SIGKILL] * crashes + [0]
    async with session_service(url) as service:
        assert (await service.get_session(app_name="app", **IDS)).status == status


async def test_recovered_run_has_nothing_of_the_request_that_started_the_recovery():
    tenant, seen = ContextVar("tenant", default=None), []

    async def work(state):
        seen.append(tenant.get())
        if len(seen) == 1:
            await asyncio.Event().wait()

    app = App(chain(work))
    tenant.set("first")
    run = asyncio.create_task(app.run())
    await until(lambda: seen)
    await app.runner.drain(0)
    await run
    tenant.set("second")
    dispatcher = LocalDispatcher(app.runner)
    await dispatcher.start()
    await reaches(app, "completed")
    await dispatcher.drain()
    assert seen == ["first", None]
