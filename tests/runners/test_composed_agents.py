"""Agents as tools, LangChain's tools, LangGraph's graphs and cycles keep the same promises as any node."""

import signal

import pytest

from plait.evals import Recording, replay
from plait.runners import answer
from plait.sessions import SqlSessionService
from tests.server.harness import Servers
from tests.support import payers, workers
from tests.support.graphs import IDS, App
from tests.support.processes import Log, ended, process
from tests.support.waiting import until
from tests.workers.conftest import site_at, site_of  # noqa: F401

ALL_PAID = "\n\n".join(["paid for mia"] * 4)


async def test_nested_and_in_parallel_each_waits_for_its_own_answer(sqlite_url):
    done = []
    async with SqlSessionService(sqlite_url) as service:
        result = await App(payers.all_at_once(done.append), service).run()
    for paid in range(4):
        assert (len(result.interrupts), done) == (4 - paid, ["quote"] * 4 + ["pay"] * paid)
        async with SqlSessionService(sqlite_url) as service:
            app = App(payers.all_at_once(done.append), service)
            result = await app.run(answer({result.interrupts[0].id: {"by": "mia"}}))
    assert (result.text, done) == (ALL_PAID, ["quote"] * 4 + ["pay"] * 4)


async def answer_and_die(url, build, log, message):
    await workers.send(url, lambda *_: build("desk", log.add, workers.die), log, None, message)


@pytest.mark.parametrize("build", payers.BUILDERS)
async def test_run_that_is_killed_resumes_inside(build, sqlite_url, tmp_path):
    log = Log(tmp_path / "log")
    async with SqlSessionService(sqlite_url) as service:
        app = App(build("desk", log.add), service)
        message = answer({(await app.run()).interrupts[0].id: {"by": "mia"}})
        with process(answer_and_die, sqlite_url, build, log, message) as child:
            assert await ended(child) == -signal.SIGKILL

        async def is_stalled():
            return (await app.session()).status == "stalled"

        await until(is_stalled)
        assert ((await app.resume()).text, log.lines) == ("paid for mia", ["quote", "pay"])


@pytest.mark.parametrize("answered", [False, True])
async def test_replay_gives_the_same_result_and_repeats_no_effect(answered, tmp_path):
    done = []
    app = App(payers.all_at_once(done.append))
    result = await app.run()
    if answered:
        result = await app.run(answer({interrupt.id: {"by": "mia"} for interrupt in result.interrupts}))
    (await Recording.of(app.service, app_name="app", **IDS)).save(tmp_path / "r.json")
    done.clear()
    report = await replay(payers.all_at_once(done.append), Recording.load(tmp_path / "r.json"))
    assert report.ok, str(report)
    assert (report.results[0].status, report.results[0].text, done) == (result.status, result.text, [])


async def test_over_http():
    async with Servers() as servers:
        client = await servers.start(payers.all_at_once(lambda _: None))
        assert (await client.read("/v1/app"))["agent"] == "flow"
        for interrupt in (await client.say()).json()["interrupts"]:
            reply = await client.answer(interrupt["id"], {"by": "mia"})
        assert reply.json()["text"] == ALL_PAID


async def test_on_a_temporal_worker(site_of):  # noqa: F811
    done = []
    site = site_of(payers.all_at_once(done.append))
    await site.work()
    paused = await site.run()
    result = await site.run(answer({interrupt.id: {"by": "mia"} for interrupt in paused.interrupts}))
    assert (result.text, done) == (ALL_PAID, ["quote"] * 4 + ["pay"] * 4)
