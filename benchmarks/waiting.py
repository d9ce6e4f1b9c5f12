"""What waiting costs: `run_due` among 100,000 sleeping sessions against 1,000, and an idle `background`.

    python -m benchmarks.waiting [sqlite] [postgres] [mariadb] [redis]

`run_due` is timed by the wall clock, since a server does much of the work. Exits with 1 if a target is missed.
"""

import asyncio
import os
import random
import statistics
import sys
import time
from datetime import timedelta

from benchmarks.listing import BACKENDS, LARGE, LIMIT, SMALL
from plait.sessions import session_service
from plait.storage.base import SessionKey
from tests.support.graphs import IDS, App, chain
from tests.support.servers import Postgres, Redis
from tests.support.storages import save

ROUNDS, DUE_AT_ONCE = 21, 5
IDLE_SECONDS, MAX_IDLE_SHARE = 15, 0.01
WAKES, MAX_DELAY = 10, 1.0
SLEEPERS = 200

delays = asyncio.Queue()


async def wait(state, ctx):
    match state["user_input"].split():
        case ["week"]:
            await ctx.sleep(timedelta(days=7))
        case ["signal"]:
            await ctx.wait_for("go")
        case [seconds]:
            start = await ctx.once("start", time.time)
            await ctx.sleep(float(seconds))
            delays.put_nowait(time.time() - start - float(seconds))


async def filled(server, count):
    """An app with one real sleeping session, and copies of its row and its entry in the index."""
    url = server.fresh_url()
    app = App(chain(wait), session_service(url))
    await app.run("week")
    storage, key = app.service._storage, SessionKey("app", **IDS)
    if isinstance(server, Redis):
        copy = {
            "head": (await storage.read(key)).head,
            "status": "waiting",
            "marks": await storage.marks(key),
        }
        for start in range(0, count, 100):
            keys = [key._replace(session_id=str(number)) for number in range(start, start + 100)]
            await asyncio.gather(*(save(storage, each, **copy) for each in keys))
        return app
    columns, stored = (
        "app_name, user_id, status, waiting, created_at, updated_at, token, lease_until, head",
        1,
    )
    while stored < count:
        more = min(stored, count - stored)
        server.execute(
            f"INSERT INTO plait_sessions (session_id, {columns}) "
            f"SELECT CAST(id + {stored * 10**7} AS CHAR(20)), {columns} FROM plait_sessions LIMIT {more}",
            url,
        )
        stored += more
    server.execute(
        "INSERT INTO plait_marks (session, name, app_name, index_name, at) "
        "SELECT s.id, m.name, m.app_name, m.index_name, m.at FROM plait_sessions s, plait_marks m "
        "WHERE s.id <> m.session",
        url,
    )
    if isinstance(server, Postgres):
        server.execute("ANALYZE", url)
    return app


async def run_due_seconds(app, due):
    for _ in range(due):
        session_id = (await app.runner.run("signal", user_id="u")).session_id
        await app.runner.signal("go", user_id="u", session_id=session_id)
    start = time.perf_counter()
    results = await app.runner.run_due()
    elapsed = time.perf_counter() - start
    assert [result.status for result in results] == ["completed"] * due
    return elapsed


def held():
    """This process's tasks, and its open files and connections."""
    return len(asyncio.all_tasks()), len(os.listdir("/dev/fd"))


async def measure(name, server):
    """Print the figures, and give whether all targets are met."""
    small, large = await filled(server, SMALL), await filled(server, LARGE)
    ratios = []
    for due in 0, DUE_AT_ONCE:
        pairs = [
            (await run_due_seconds(small, due), await run_due_seconds(large, due)) for _ in range(ROUNDS)
        ]
        few, many = map(statistics.median, zip(*pairs, strict=True))
        ratios.append(many / few)
        print(f"{name}: run_due with {due} due: {few * 1000:.2f} ms, {many * 1000:.2f} ms, {many / few:.2f}x")
    await small.service.close()

    before = held()
    for _ in range(SLEEPERS):
        await large.runner.run("week", user_id="u")
    tasks, files = (now - then for now, then in zip(held(), before, strict=True))
    print(f"{name}: {SLEEPERS} more sleeping runs hold {tasks} more tasks and {files} more connections")

    async with large.runner.background():
        await asyncio.sleep(1)
        start = time.process_time()
        await asyncio.sleep(IDLE_SECONDS)
        share, late = (time.process_time() - start) / IDLE_SECONDS, []
        for _ in range(WAKES):
            await large.runner.run(str(random.uniform(0.3, 0.7)), user_id="u")
            late.append(await delays.get())
    print(
        f"{name}: an idle background uses {share:.2%} of a core, and was at most {max(late):.2f} s late",
        flush=True,
    )
    await large.service.close()
    return (
        max(ratios) <= LIMIT and max(tasks, files) <= 0 and share < MAX_IDLE_SHARE and max(late) < MAX_DELAY
    )


async def main(names):
    if unknown := set(names) - BACKENDS.keys():
        sys.exit(f"Unknown backend {min(unknown)!r}. Choose from: {', '.join(BACKENDS)}.")
    met = []
    for name in names or BACKENDS:
        with BACKENDS[name]() as server:
            met.append(await measure(name, server))
    return not all(met)


if __name__ == "__main__":
    sys.exit(asyncio.run(main(sys.argv[1:])))
