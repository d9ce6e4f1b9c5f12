"""What is retried, what is reported, and what Temporal gets to know of it."""

import asyncio
from datetime import timedelta

import pytest
from temporalio.api.enums.v1 import EventType
from temporalio.client import Client

from plait.errors import ResumeError, SessionBusy, StorageError
from plait.graph import interrupt
from plait.workers import Fleet, TemporalConfig, Unavailable, workflow
from plait.workers.activity import SessionActivity
from plait.workers.temporal import TemporalClient
from tests.support.graphs import IDS, chain
from tests.support.servers import PASSWORD, Proxy, Temporal
from tests.support.waiting import until
from tests.workers.sites import Gate


async def echo(state):
    return {"last_response": state["user_input"]}


def two_steps(gate, calls):
    async def first(state):
        calls.append("first")
        await gate.wait()

    async def second(state):
        calls.append("second")
        return {"last_response": "done"}

    return chain(first, second)


async def test_a_nodes_own_failure_is_reported_once_and_can_be_resumed(site_of, caplog):
    calls = []

    async def flaky(state):
        calls.append(1)
        return {"last_response": str(1 // (len(calls) - 1))}

    site = site_of(chain(flaky))
    await site.work()
    reply = await site.run()
    await (await site.workflow()).result()
    assert (reply.status, len(calls)) == ("failed", 1)
    assert "Node 'flaky' failed: ZeroDivisionError" in reply.error
    assert reply.error in caplog.text
    assert (await (await site.fleet.resume(**IDS)).result()).text == "1"


@pytest.mark.parametrize(("outages", "status", "tries"), [(1, "completed", 2), (99, "failed", 4)])
async def test_a_node_that_loses_a_database_is_retried_but_not_for_ever(site_of, outages, status, tries):
    calls = []

    async def recall(state):
        calls.append(1)
        if len(calls) <= outages:
            raise StorageError("Memory can't be reached.")

    site = site_of(chain(recall))
    await site.work()
    reply = await site.run()
    assert (reply.status, len(calls)) == (status, tries)
    assert status == "completed" or "Memory can't be reached." in reply.error


async def test_a_run_outlives_the_loss_of_its_database(site_at, postgres_server, postgres_url, caplog):
    gate, calls = Gate(), []
    site = site_at(f"{postgres_url}?timeout=0.5", two_steps(gate, calls))
    name = postgres_url.rpartition("/")[2]
    await site.work()
    run = await site.send()
    await gate.reached.wait()
    postgres_server.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
    postgres_server.execute(
        f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}'"
    )
    gate.opened.set()
    with pytest.raises(StorageError, match="can't be reached"):
        await site.send(session_id="other")
    await until(lambda: "will be tried again" in caplog.text)

    postgres_server.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
    assert (await run.result()).text == "done"
    assert calls == ["first", "first", "second"]


async def test_an_accepted_run_outlives_a_crash_of_temporal(site_at, sqlite_url):
    with Temporal() as server:
        site = site_at(sqlite_url, chain(echo), server.address)
        run = await site.send("accepted")
        server.kill()
        for refused in site.send(session_id="other"), site.client().send("hi", **IDS), site.work():
            with pytest.raises(Unavailable, match=f"Temporal at {server.address} can't be reached"):
                await refused
        assert [session.id for session in await site.sessions.list_sessions()] == ["s"]

        await asyncio.to_thread(server.start)
        async with site.worker():
            assert (await run.result()).text == "accepted"


async def test_a_message_of_which_temporal_was_not_told_is_taken_back(site_of, monkeypatch):
    site = site_of(chain(echo))
    wake = TemporalClient.wake
    with Proxy(f"grpc://{site.config.address}") as proxy:

        async def wake_too_late(link, key):
            proxy.close()
            await wake(link, key)

        monkeypatch.setattr(TemporalClient, "wake", wake_too_late)
        with pytest.raises(Unavailable):
            await Fleet(site.runner(), proxy.url.removeprefix("grpc://")).send("hi", **IDS)
    assert await site.records() == {}


@pytest.fixture
def leaving(monkeypatch):
    """Holds up a visit that has had its last look at the database, and has yet to report to Temporal."""
    gate, visit = Gate(), SessionActivity._do_next

    async def slow_to_report(*arguments):
        due_in = await visit(*arguments)
        await gate.wait()
        return due_in

    monkeypatch.setattr(SessionActivity, "_do_next", slow_to_report)
    return gate


async def test_a_retry_that_comes_as_the_worker_leaves_runs_unwatched(site_of, leaving, monkeypatch):
    async def away(link, key):
        raise Unavailable("Temporal is away.")

    site = site_of(chain(echo))
    await site.send("first")
    await site.work()
    await leaving.reached.wait()
    with monkeypatch.context() as patch:
        patch.setattr(TemporalClient, "wake", away)
        with pytest.raises(Unavailable):
            await site.send("second", idempotency_key="k")
    await site.send("second", idempotency_key="k")
    leaving.opened.set()
    await (await site.workflow()).result()
    assert await site.said() == ["first", "second"]


async def test_a_cancel_that_comes_as_the_worker_leaves_frees_the_queue(site_of, leaving):
    async def approve(state):
        if state["user_input"] == "ask":
            interrupt("Pay?")

    site = site_of(chain(approve))
    await site.send("ask")
    await site.send("behind", queue=True)
    await site.work()
    await leaving.reached.wait()
    assert await site.cancel()
    leaving.opened.set()
    await asyncio.wait_for((await site.workflow()).result(), 60)
    assert await site.said() == ["ask", "behind"]


async def test_a_lost_workflow_is_replaced_by_the_next_caller(site_of):
    site = site_of(chain(echo))
    await site.send("first")
    await (await site.workflow()).terminate()
    await site.work()
    with pytest.raises(SessionBusy):
        await site.send("second")
    await (await site.workflow()).result()
    assert await site.said() == ["first"]


@pytest.mark.parametrize("step_ends", [True, False])
async def test_a_stopping_worker_hands_its_run_on(site_of, step_ends):
    gate, calls = Gate(), []
    site = site_of(two_steps(gate, calls))
    async with site.worker(drain_seconds=30 if step_ends else 0.1):
        run = await site.send()
        await gate.reached.wait()
        if step_ends:
            asyncio.get_running_loop().call_later(0.1, gate.opened.set)
    assert ((await site.session()).status, calls) == ("stalled", ["first"])
    with pytest.raises(SessionBusy, match="waits for a worker"):
        await site.send("would drop the accepted run")

    gate.opened.set()
    await site.work()
    assert (await run.result()).text == "done"
    assert calls == ["first"] * (1 if step_ends else 2) + ["second"]


async def test_a_worker_that_lacks_the_graph_says_so_and_leaves_the_run(site_of, caplog):
    site = site_of(chain(echo))
    async with site.worker(site.runner(app="billing")):
        run = await site.send("hello")
        with pytest.raises(Unavailable, match="runs 'billing', and lacks the graph 'app'"):
            await run.result()
    assert "lacks the graph 'app'" in caplog.text
    await site.work()
    await (await site.workflow()).result()
    assert (await run.result()).text == "hello"


async def test_a_worker_that_keeps_failing_to_begin_a_run_is_reported(site_at, postgres_server, postgres_url):
    site, role = site_at(postgres_url, chain(echo)), f"reader_{postgres_url.rpartition('/')[2]}"
    run = await site.send("hello")
    postgres_server.execute(f"CREATE USER {role} PASSWORD '{PASSWORD}' IN ROLE pg_read_all_data")
    async with site.worker(site.runner(url=postgres_url.replace("//plait:", f"//{role}:"))):
        with pytest.raises(
            Unavailable, match="keep failing to begin a run of session 's', with StorageError"
        ):
            await run.result()


async def test_a_worker_on_another_database_is_noticed(site_of, tmp_path, caplog):
    site = site_of(chain(echo))
    async with site.worker(site.runner(url=tmp_path / "other.db")):
        run = await site.send("hello")
        with pytest.raises(Unavailable, match="Give them this client's database"):
            await run.result()
    assert "not in this worker's database" in caplog.text
    await site.work()
    assert (await run.result()).text == "hello"


async def test_an_answer_that_the_workers_graph_can_not_take_is_refused(site_of):
    async def approve(state):
        interrupt("Pay?")

    site = site_of(chain(approve))
    async with site.worker():
        paused = await site.run()
    async with site.worker(site.runner(chain(echo))):
        with pytest.raises(ResumeError, match="node 'approve', where it stopped, is gone"):
            await site.answer(paused, {}, idempotency_key="k")
    await site.work()
    assert (await site.answer(paused, {}, idempotency_key="k")).status == "completed"


async def test_an_unknown_namespace_is_named(site_of):
    site = site_of(chain(echo))
    fleet = Fleet(site.runner(), TemporalConfig(site.config.address, namespace="nope"))
    with pytest.raises(Unavailable, match="has no namespace 'nope'"):
        await fleet.send("hi", **IDS)
    assert await site.session() is None


async def test_temporal_is_told_nothing_of_the_conversation(site_of):
    failures = [StorageError]

    async def approve(state):
        first = interrupt("SECRET question")
        second = interrupt(
            "SECRET again", deadline=timedelta(seconds=0.1), default={"note": "SECRET default"}
        )
        raise (failures.pop() if failures else ValueError)(f"{state['user_input']} {first} {second}")

    site = site_of(chain(approve))
    await site.work()
    await site.answer(
        await site.run("SECRET message", idempotency_key="SECRET key"), {"note": "SECRET answer"}
    )
    await (await site.workflow()).result()
    assert (await site.session()).error.count("SECRET") == 3

    events = [event for history in await _histories(site) for event in history]
    stored = b"".join(event.SerializeToString() for event in events)
    assert b'"session_id":"s"' in stored
    assert b"The turn was cut off" in stored
    assert b"SECRET" not in stored


async def test_a_long_queue_does_not_make_a_long_history(site_of, monkeypatch):
    monkeypatch.setattr(workflow, "MAX_HISTORY_EVENTS", 30)
    site = site_of(chain(echo))
    runs = [await site.send(str(number), queue=True) for number in range(12)]
    await site.work()
    await runs[-1].result()
    await (await site.workflow()).result()
    assert await site.said() == list(map(str, range(12)))
    histories = await _histories(site)
    assert histories[0][-1].event_type == EventType.EVENT_TYPE_WORKFLOW_EXECUTION_CONTINUED_AS_NEW
    assert max(map(len, histories)) < 45


async def _histories(site):
    """The events of each run of the session's workflow, oldest first."""
    temporal, handle = await Client.connect(site.config.address), await site.workflow()
    last = (await handle.describe()).run_id

    async def listed():
        runs = [run async for run in temporal.list_workflows(f"WorkflowId = '{handle.id}'")]
        return last in [run.run_id for run in runs] and sorted(runs, key=lambda run: run.start_time)

    handles = [temporal.get_workflow_handle(run.id, run_id=run.run_id) for run in await until(listed)]
    return [(await each.fetch_history()).events for each in handles]


async def test_error_with_a_lone_surrogate_reaches_the_caller(site_of):
    async def read(state):
        raise ValueError("caf\udce9.csv")

    site = site_of(chain(read))
    await site.work()
    assert "caf\udce9.csv" in (await site.run()).error
    assert (await site.session()).status == "failed"
