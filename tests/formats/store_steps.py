"""`python -m tests.formats.store_steps FOLDER` stores the runs of `steps.py`, with the Plait that is imported.

`steps.sqlite.xz` gets the sessions and their memory. `steps.json` gets, for each case, the calls `before`
it stopped, and the calls `after` that and the `answer` when the same Plait went on with a copy.
Every note is deleted once the runs have stopped, so a note that is added again shows.
"""

import asyncio
import json
import lzma
import multiprocessing
import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from contextvars import ContextVar
from pathlib import Path

from plait.memory import AgentMemory, MemoryStore
from plait.sessions import SqlSessionService
from tests.formats.steps import CASES, NOTE, PLACES, World, approving, finish, runner_for

LEASE_SECONDS = 9
current = ContextVar("world")


def hold_memory(method, kind):
    """Stall the cases of this kind in a method of memory, once the store has done its work."""
    original = getattr(AgentMemory, method)

    async def held(self, text, *arguments, **options):
        result = await original(self, text, *arguments, **options)
        if text != NOTE and current.get().case.startswith(f"{kind}-"):
            await current.get().call("held")
        return result

    setattr(AgentMemory, method, held)


async def begin(world, sessions, memory):
    current.set(world)
    await memory.unbound(world.case).add(NOTE, namespace="shared")
    runner = runner_for(world, sessions, memory, lease_seconds=LEASE_SECONDS)
    result = await runner.run("Order boots.", **world.ids)
    assert result.status == "paused", f"{world.case} was not held"
    if world.case.endswith("stalled"):
        await runner.run(approving(result.interrupts), **world.ids)


async def stop_all(folder):
    hold_memory("_search_related", "memory_recall")
    hold_memory("add", "remember_tool")
    sessions, memory = SqlSessionService(str(folder / "old.db")), MemoryStore(folder / "old.db", None)
    runs = []
    for case in CASES:
        world, copies = World(case, "old", folder), PLACES[case.split("-")[1]][1]
        runs.append(run := asyncio.create_task(begin(world, sessions, memory)))
        while case.endswith("stalled") and not run.done() and held(world.calls) < copies:
            await asyncio.sleep(0.01)
        if run.done() or case.endswith("paused"):
            await run
    # A finished model call is committed a moment later.
    await asyncio.sleep(1)
    (folder / "stopped").touch()
    await asyncio.Event().wait()


def held(calls):
    return sum(name == "held" for name, _ in calls)


async def delete_notes(path):
    async with MemoryStore(path, None) as memory:
        for owner in (await memory.owners(limit=1000))["items"]:
            handle = memory.for_agent(owner["agent_id"] or "steps", owner["user_id"])
            for entry in (await handle.list())["items"]:
                assert await handle.delete(entry["id"])
        assert not (await memory.owners())["items"]


async def finish_all(folder):
    path = folder / "copy.db"
    async with SqlSessionService(str(path)) as sessions, MemoryStore(path, None) as memory:
        for case in CASES:
            world = World(case, "new", folder)
            async with runner_for(world, sessions, memory) as runner:
                result = await finish(runner, world)
            assert result.status == "completed", case
            yield (
                case,
                {"before": World(case, "old", folder).calls, "after": world.calls, "answer": result.text},
            )


async def main(folder, target):
    child = multiprocessing.get_context("spawn").Process(target=stop_in_child, args=[folder])
    child.start()
    while not (folder / "stopped").exists():
        assert child.is_alive()
        time.sleep(0.1)
    child.kill()
    time.sleep(LEASE_SECONDS + 1)
    await delete_notes(folder / "old.db")
    with closing(sqlite3.connect(folder / "old.db")) as database:
        database.execute("VACUUM INTO ?", [str(folder / "copy.db")])
    stored = lzma.compress((folder / "copy.db").read_bytes())
    lines = [f"{json.dumps(case)}: {json.dumps(facts)}" async for case, facts in finish_all(folder)]
    with (target / "steps.sqlite.xz").open("xb") as file:
        file.write(stored)
    (target / "steps.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def stop_in_child(folder):
    asyncio.run(stop_all(folder))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch), Path(sys.argv[1])))
