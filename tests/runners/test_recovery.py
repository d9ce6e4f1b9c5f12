import asyncio
import os
import signal
import sqlite3
from contextlib import closing

import psutil
import pytest

from plait.agents import LlmAgent
from plait.errors import ResumeError, RunFailed, StorageError
from plait.events import ExecutionPhase, ModelExecutionMetadata
from plait.runners import answer
from plait.sessions import SqlSessionService, session_service
from plait.testing import ScriptedModel
from tests.support import workers
from tests.support.graphs import IDS, App
from tests.support.processes import CONTEXT, Log, ended, process
from tests.support.servers import Postgres, Proxy
from tests.support.waiting import until

ALL = ["first", "risky", "sibling", "last"]


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "log")


@pytest.fixture
async def stored(db_url):
    async with session_service(db_url) as service:
        yield service


async def stalled(app):
    async def check():
        return (await app.session()).status == "stalled"

    await until(check)


async def has_stored(app, what):
    """Wait for an event about this node or model, which a commit in the background stores."""

    async def check():
        return any(what(event.execution) for event in (await app.session()).events if event.execution)

    await until(check)


def sibling_finished(execution):
    return (execution.node_id, execution.phase) == ("sibling", ExecutionPhase.COMPLETE)


async def crashed(url, service, log, build=workers.branches, message="hi"):
    with process(workers.send, url, build, log, workers.die, message) as child:
        assert await ended(child) == -signal.SIGKILL
    app = App(build(log), service)
    await stalled(app)
    return app


async def test_resume_after_kill_9_runs_no_finished_node_again(db_url, stored, log):
    app = await crashed(db_url, stored, log)
    assert (await app.resume()).finished == ["risky", "last"]
    assert sorted(log.lines) == sorted([*ALL, "risky"])
    assert (await app.state())["log"] == ALL


@pytest.mark.parametrize("cancelled", [False, True])
async def test_new_text_after_a_crash_starts_from_all_that_had_finished(sqlite_url, log, cancelled):
    async with SqlSessionService(sqlite_url) as service:
        app = await crashed(sqlite_url, service, log)
        if cancelled:
            await app.runner.cancel_run_async(**IDS)
        assert (await app.run("again")).state["log"] == ["first", "sibling", *ALL]


async def test_crash_with_saving_put_off_resumes_to_the_same_state(sqlite_url, log):
    async with SqlSessionService(sqlite_url) as service:
        app = await crashed(sqlite_url, service, log, workers.unsaved_branches)
        await app.resume()
        assert (await app.state())["log"] == ALL


async def test_answer_counts_as_used_before_the_run_goes_on(sqlite_url, log):
    async with SqlSessionService(sqlite_url) as service:
        [question] = (await App(workers.payment(log), service).send()).questions
        app = await crashed(
            sqlite_url, service, log, workers.payment, answer({question.id: {"status": "yes"}})
        )
        with pytest.raises(ResumeError):
            await app.answer(question, {"status": "no"})
        await app.resume()
        assert (await app.state())["log"] == ["yes"]


async def test_crashed_run_can_be_cancelled(sqlite_url, log):
    async with SqlSessionService(sqlite_url) as service:
        app = await crashed(sqlite_url, service, log)
        assert await app.runner.cancel_run_async(**IDS)
        assert (await app.session()).status == "cancelled"


async def race(url, build, log, messages):
    barrier = CONTEXT.Barrier(2)
    arguments = [(workers.send, url, build, log, None, message, barrier) for message in messages]
    with process(*arguments[0]) as one, process(*arguments[1]) as other:
        assert [await ended(one), await ended(other)] == [0, 0]
    return [line for line in log.lines if line.startswith("refused")]


async def test_approve_and_reject_at_once_from_two_processes(db_url, stored, log):
    app = App(workers.payment(log), stored)
    [question] = (await app.send()).questions
    refused = await race(
        db_url, workers.payment, log, [answer({question.id: {"status": s}}) for s in ("yes", "no")]
    )
    [winner] = (await app.state())["log"]
    assert refused in (["refused SessionBusy"], ["refused ResumeError"])
    assert [line for line in log.lines if line.startswith("acted")] == [f"acted on {winner}"]


async def test_two_processes_that_open_a_new_database_and_send_at_once_lose_no_turn(db_url, stored, log):
    refused = await race(db_url, workers.branches, log, ["one", "two"])
    state = await App(workers.branches(log), stored).state()
    assert refused in ([], ["refused SessionBusy"])
    assert (state["log"], len(state["messages"])) == (ALL * (2 - len(refused)), 2 - len(refused))


async def test_frozen_worker_that_wakes_after_a_takeover_is_refused(db_url, stored, log):
    with process(workers.send, db_url, workers.branches, log, workers.freeze, "hi") as child:
        await until(lambda: psutil.Process(child.pid).status() == psutil.STATUS_STOPPED)
        app = App(workers.branches(log), stored)
        await stalled(app)
        await app.resume()
        session = await app.session()
        os.kill(child.pid, signal.SIGCONT)
        assert await ended(child) == 0
    assert (log.lines[-1], log.lines.count("last")) == ("refused LeaseLost", 1)
    assert await app.session() == session


@pytest.mark.parametrize("backend", ["postgres", "mariadb", "redis"])
async def test_connection_dropped_during_a_model_call_loses_and_doubles_nothing(backend, request):
    with Proxy(request.getfixturevalue(f"{backend}_url")) as proxy:

        async def reply(request):
            await has_stored(app, lambda execution: isinstance(execution, ModelExecutionMetadata))
            proxy.drop()
            proxy.lose_reply_to(b"COMMIT" if backend == "mariadb" else b"The reply")
            return "The reply"

        async with session_service(proxy.url) as service:
            app = App(LlmAgent("a", model=ScriptedModel([reply])), service)
            events = await app.send()
            assert (await app.session()).events[1:] == [event for event in events if not event.partial]
        assert (events.text, proxy.drops) == ("The reply", 2)


async def test_lost_server_fails_the_run_clearly_and_it_resumes_from_its_last_commit(log):
    with Postgres() as server:

        async def outage():
            await has_stored(App(workers.branches(log), service), sibling_finished)
            await asyncio.to_thread(server.kill)

        async with session_service(server.fresh_url() + "?timeout=1") as service:
            with pytest.raises(RunFailed, match="PostgreSQL") as failure:
                await App(workers.branches(log, outage), service).send()
            assert isinstance(failure.value.cause, StorageError)
            server.start()
            app = App(workers.branches(log), service)
            assert (await app.resume()).finished == ["risky", "last"]
            assert (await app.state())["log"] == ALL


async def test_locked_database_fails_the_run_clearly_and_it_resumes(tmp_path, log):
    path = tmp_path / "s.db"
    with closing(sqlite3.connect(path, isolation_level=None, timeout=30)) as other:

        async def lock():
            await has_stored(app, sibling_finished)
            other.execute("BEGIN IMMEDIATE")

        async with SqlSessionService(f"sqlite:///{path}?timeout=0.2") as service:
            app = App(workers.branches(log, lock), service)
            with pytest.raises(RunFailed, match="locked"):
                await app.send()
            assert app.events[-1].is_error()
            other.execute("ROLLBACK")
            assert (await App(workers.branches(log), service).resume()).finished == ["risky", "last"]


async def test_text_that_was_changed_in_the_file_is_reported_as_damage(tmp_path):
    path, agent = tmp_path / "s.db", LlmAgent("a", model=ScriptedModel(lambda request: "ok"))
    async with SqlSessionService(str(path)) as service:
        await App(agent, service).send("Pay 100 euros. " * 20)
    path.write_bytes(path.read_bytes().replace(b"Pay 100", b"Pay 900"))
    async with SqlSessionService(str(path)) as service:
        with pytest.raises(StorageError, match="damaged"):
            await App(agent, service).send()
