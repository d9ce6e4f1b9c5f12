"""Worker processes that are killed, on real PostgreSQL and Temporal."""

import asyncio
import random
from collections import defaultdict

from plait.errors import StorageError
from plait.runners import answer
from plait.workers import Unavailable
from tests.support.graphs import Events
from tests.support.servers import Postgres
from tests.support.waiting import until
from tests.workers import pipeline, processes
from tests.workers.pipeline import NODES, traced

CONCURRENCY = 8


def start(site, trace, step_seconds=0):
    env = {"TRACE": str(trace), "STEP_SECONDS": str(step_seconds)}
    options = "--lease-seconds", 3, "--concurrency", CONCURRENCY
    return site.stack.enter_context(
        processes.worker(pipeline.__file__, site.url, site.config, *options, env=env)
    )


async def test_a_killed_worker_is_replaced_and_no_finished_node_is_repeated(site_at, postgres_url, tmp_path):
    site, trace = site_at(postgres_url, pipeline.root_agent), tmp_path / "trace"
    workers = {str(worker.pid): worker for worker in (start(site, trace), start(site, trace))}
    run = await site.send("hold")
    await until(lambda: len(traced(trace)) == 2)
    killed = traced(trace)[0][3]
    workers.pop(killed).kill()
    trace.with_suffix(".go").touch()

    events = Events([event async for event in run.events()])
    [other] = workers
    assert [line[2:] for line in traced(trace)] == [
        ["a", killed],
        ["b", killed],
        *([name, other] for name in "bcd"),
    ]
    assert (events.finished, events.text) == (NODES, "hold")
    assert (await site.session()).state["done"] == [f"hold {name}" for name in NODES]


async def test_200_runs_end_right_through_kills_and_a_crash_of_postgres(site_at, tmp_path):
    rng, trace = random.Random(7), tmp_path / "trace"
    # 160 sessions, of which 40 get a second, queued message. A fifth of the first messages pause.
    plans = {f"s{n}": [rng.choice(["ask", *["plain"] * 4]), *["queued"] * (n % 4 == 0)] for n in range(160)}
    postgres = Postgres("--fsync=off")
    with postgres:
        site = site_at(postgres.fresh_url(), pipeline.root_agent)
        workers = [start(site, trace, 0.15) for _ in range(3)]
        await asyncio.gather(*(worker.ready() for worker in workers))
        waiting = iter(plans.items())
        clients = asyncio.gather(*(_converse_all(site, waiting) for _ in range(30)))
        for number, lines in enumerate(sorted(rng.sample(range(20, 650), 5))):
            await until(lambda lines=lines: len(traced(trace)) >= lines or clients.done())
            if number == 2:
                postgres.kill()
                await asyncio.to_thread(postgres.start)
                continue
            # So each kill is sure to cut off a node. The worker's other runs are wherever they are.
            trace.with_suffix(".trap").touch()
            [victim] = await until(lambda: [w for w in workers if trace.with_suffix(f".{w.pid}").exists()])
            victim.kill()
            workers[workers.index(victim)] = start(site, trace, 0.15)
        await clients

        for id, texts in plans.items():
            session = await site.sessions.get_session(app_name="app", user_id="u", session_id=id)
            done = [f"{text} {name}{id * ((text, name) == ('ask', 'c'))}" for text in texts for name in NODES]
            assert (session.status, session.state["done"]) == ("completed", done)
            assert Events(session.events).finished == NODES * len(texts)
            assert [event.get_text() for event in session.events if event.is_final_response()] == texts
        assert postgres.execute("SELECT count(*) FROM plait_records WHERE name LIKE 'i/%'", site.url) == [
            (0,)
        ]
        await site.stack.aclose()

    starts = defaultdict(list)
    for session, text, name, _ in traced(trace):
        starts[session, text].append(name)
    assert len(starts) == 200
    assert all(names == sorted(names) for names in starts.values())
    # A node that asks starts again for its answer. Any other repeat is of a node that was cut off.
    repeats = sum(len(names) - len(NODES) - (text == "ask") for (_, text), names in starts.items())
    assert 4 <= repeats <= (4 + 3) * CONCURRENCY, (
        "A kill costs one worker's runs a node, and the crash all three's."
    )


async def _converse_all(site, plans):
    for session, texts in plans:
        await _converse(site, session, texts)


async def _converse(site, session, texts):
    def send(message, key, **options):
        return _despite_outages(
            lambda: site.send(message, session_id=session, idempotency_key=key, **options)
        )

    runs = [await send(text, text, queue=text == "queued") for text in texts]
    for run in runs:
        reply = await _despite_outages(run.result)
        if reply.status == "paused":
            answered = await send(answer({reply.interrupts[0].id: {"by": session}}), "answer")
            reply = await _despite_outages(answered.result)
        assert reply.status == "completed", reply


async def _despite_outages(call):
    while True:
        try:
            return await call()
        except (StorageError, Unavailable) as error:
            print(error)
            await asyncio.sleep(0.5)
