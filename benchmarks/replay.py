"""Recording and replaying 1,000 turns under a window, against 100: `python -m benchmarks.replay`.

Exits with 1 if anything grows more than twelvefold. The machine's speed drifts, so the long session's turns
alternate with those of ten short ones, and its replay comes between theirs.
"""

import asyncio
import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

from plait.agents import LlmAgent, Window
from plait.evals import Recording, replay
from plait.runners import Runner
from plait.sessions import SqlSessionService
from plait.testing import ScriptedModel

FEW, MANY, MOST = 100, 1000, 12
KEY = {"user_id": "u", "session_id": "s"}


def text(*_):
    return os.urandom(512).hex()


def agent():
    model = ScriptedModel(text, record=False)
    return LlmAgent("desk", model=model, instruction="Be kind.", window=Window(16_000, summarizer=model))


@contextmanager
def timed(costs, name):
    began = time.process_time()
    yield
    costs[name] += time.process_time() - began


async def export_and_replay(database, turns, costs):
    file = database.with_suffix(".json")
    costs["Database, bytes"] += database.stat().st_size
    async with SqlSessionService(str(database)) as sessions:
        with timed(costs, "Exporting, CPU"):
            (await Recording.of(sessions, app_name="bench", **KEY)).save(file)
    costs["Recording, bytes"] += file.stat().st_size
    with timed(costs, "Loading and replaying, CPU"):
        report = await replay(agent(), Recording.load(file))
    assert (report.ok, report.compared) == (True, turns), str(report)


async def measure(folder):
    few, many, count = Counter(), Counter(), MANY // FEW
    async with AsyncExitStack() as stack:

        async def runner(name):
            return Runner(
                "bench", agent(), await stack.enter_async_context(SqlSessionService(str(folder / name)))
            )

        await (await runner("warm.db")).run(text(), **KEY)
        long = await runner("long.db")
        for number in range(count):
            short = await runner(f"{number}.db")
            for _ in range(FEW):
                for each, costs in (short, few), (long, many):
                    with timed(costs, "Running and recording, CPU"):
                        await each.run(text(), **KEY)
    await export_and_replay(folder / "warm.db", 1, Counter())
    for number in range(count):
        if number == count // 2:
            await export_and_replay(folder / "long.db", MANY, many)
        await export_and_replay(folder / f"{number}.db", FEW, few)
    return {name: (few[name] / count, many[name]) for name in few}


def main():
    with tempfile.TemporaryDirectory() as folder:
        found = asyncio.run(measure(Path(folder)))
    print(f"| Cost | {FEW} turns | {MANY:,} turns | Ratio |\n|---|---|---|---|")
    for name, (few, many) in found.items():
        shown = (f"{it / 1e6:.2f} MB" if name.endswith("bytes") else f"{it:.2f} s" for it in (few, many))
        print(f"| {name} | {' | '.join(shown)} | {many / few:.1f}× |")
    if missed := [name for name, (few, many) in found.items() if many > MOST * few]:
        sys.exit(f"Over {MOST}×: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
