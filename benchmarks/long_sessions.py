"""What it costs to open, read and fork a session of 10,000 turns, against one of 1,000.

    python -m benchmarks.long_sessions [FOLDER]

The sessions are on SQLite. A turn has a message and a reply of 400 characters each, and a call of a tool that takes
`ctx`, under a window of 8,000 tokens. They take a few minutes to make, and are kept in FOLDER if one is given.

Each measurement has a new process and a new copy of the database. That process first does the same work on a short
session, so that imports, which are the same at any length, don't flatter the ratio. A figure is the median of three,
and the two lengths alternate. Exits with 1 if a target is missed.
"""

import asyncio
import gc
import multiprocessing
import resource
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

from plait.agents import LlmAgent, Window
from plait.runners import Runner
from plait.sessions import SqlSessionService
from plait.testing import ScriptedModel
from plait.types import Content, FunctionCall, Part

LENGTHS = 1000, 10_000
ROUNDS = 3
LIMIT_RATIO = 3
LIMIT_MB = 100


def text(label):
    return f"{label} where is the parcel that I ordered last week? ".ljust(50) * 8


async def look_up(order: str, ctx) -> str:
    """Look up an order."""
    return f"Order {order} of {ctx.user_id} has shipped."


def reply(request):
    last = request.contents[-1]
    if results := last.get_function_responses():
        return text(f"Re {results[0].id}:")
    order = last.get_text().split()[0]
    call = FunctionCall(id=f"c{order}", name="look_up", args={"order": order})
    return Content(role="model", parts=[Part(function_call=call)])


def desk(sessions):
    agent = LlmAgent("desk", model=ScriptedModel(reply, record=False), tools=[look_up], window=Window(8000))
    return Runner("app", agent, sessions)


async def build(folder):
    path, done = folder / "growing.db", 0
    for length in LENGTHS:
        async with SqlSessionService(str(path)) as sessions:
            runner = desk(sessions)
            for turn in range(done, length):
                await runner.run(text(turn), user_id="u", session_id="long")
                if turn < 3:
                    await runner.run(text(turn), user_id="u", session_id="short")
        shutil.copy(path, folder / f"{(done := length)}.db")
    path.unlink()


async def first_turn(runner, ids):
    await runner.run(text("next"), user_id=ids["user_id"], session_id=ids["session_id"])


async def latest_events(runner, ids):
    await runner.session_service.get_events(**ids, before=sys.maxsize, limit=100)


async def latest_state(runner, ids):
    await runner.session_service.get_session(**ids, events=False, max_items=20)


async def latest_steps(runner, ids):
    await runner.session_service.get_history(**ids, max_items=20)


async def latest_changes(runner, ids):
    await runner.session_service.get_changes(**ids)


async def fork_last_step(runner, ids):
    [last] = await runner.session_service.get_changes(**ids, limit=1)
    await runner.session_service.fork_session(**ids, step=last.number, max_items=20)


WORK = first_turn, latest_events, latest_state, latest_steps, latest_changes, fork_last_step


def measure(work, path):
    """Return the CPU seconds of `work`, and the megabytes that it adds to the process at its peak."""

    async def main():
        with tempfile.TemporaryDirectory() as folder:
            async with SqlSessionService(shutil.copy(path, folder)) as sessions:
                runner, ids = desk(sessions), {"app_name": "app", "user_id": "u"}
                await work(runner, ids | {"session_id": "short"})
                # The imports leave a full collection due, which the work would otherwise set off.
                gc.collect()
                before, started = psutil.Process().memory_info().rss, time.process_time()
                await work(runner, ids | {"session_id": "long"})
                seconds = time.process_time() - started
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
                return seconds, max(peak - before, 0) / 1e6

    return asyncio.run(main())


def main(folder):
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["plait.runners", "plait.testing", "plait.storage.sql"])
    is_met = True
    with ProcessPoolExecutor(1, processes, max_tasks_per_child=1) as pool:
        if not (folder / f"{LENGTHS[-1]}.db").exists():
            asyncio.run(build(folder))
        print(
            "| Work | CPU at 1,000 turns | At 10,000 | Ratio | Memory added at 10,000 |\n" + "|---" * 5 + "|"
        )
        for work in WORK:
            rounds = [
                [pool.submit(measure, work, folder / f"{length}.db").result() for length in LENGTHS]
                for _ in range(ROUNDS)
            ]
            short, long = (statistics.median(cpu for cpu, _ in side) for side in zip(*rounds, strict=True))
            megabytes = max(long[1] for _, long in rounds)
            is_met &= long / short <= LIMIT_RATIO and megabytes < LIMIT_MB
            times = f"{short * 1000:,.0f} ms | {long * 1000:,.0f} ms | {long / short:.1f}×"
            print(f"| {work.__name__} | {times} | {megabytes:.0f} MB |", flush=True)
    return 0 if is_met else "A target was missed."


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(Path(sys.argv[1] if sys.argv[1:] else temporary)))
