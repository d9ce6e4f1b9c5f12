"""The CPU time of one answer among 1,000 open interrupts, over one among 100.

    python -m benchmarks.open_interrupts

Each interrupt is that of one `Send`, on SQLite. The two sessions take turns at 15 answers, and a figure is the median.
Exits with 1 if the ratio is over its target.
"""

import asyncio
import operator
import statistics
import sys
import tempfile
import time
from typing import Annotated

from plait.graph import START, GraphAgent, Send, State, StateGraph, interrupt
from plait.runners import Runner, answer
from plait.sessions import SqlSessionService

SIZES = 100, 1000
ANSWERS = 15
LIMIT = 4


class Payments(State):
    paid: Annotated[list, operator.add]


async def approve(payment):
    verdict = interrupt({"question": f"Pay invoice {payment['invoice']}?"})
    return {"paid": [payment["invoice"]] if verdict["ok"] else []}


def payments():
    graph = StateGraph(Payments).add_node("approve", approve)
    graph.add_conditional_edges(
        START, lambda state: [Send("approve", {"invoice": n}) for n in range(int(state["user_input"]))]
    )
    return GraphAgent("payments", graph=graph.compile())


async def answer_one(runner, size, before):
    """Return the result of answering the middle one of the interrupts that are open `before`, and its CPU time."""
    message = answer({before.interrupts[len(before.interrupts) // 2].id: {"ok": True}})
    started = time.process_time()
    result = await runner.run(message, user_id="u", session_id=str(size))
    seconds = time.process_time() - started
    if len(result.interrupts) != len(before.interrupts) - 1:
        raise ValueError(f"{len(result.interrupts)} of {len(before.interrupts)} interrupts are left.")
    return result, seconds


async def main():
    with tempfile.TemporaryDirectory() as folder:
        async with SqlSessionService(f"{folder}/s.db") as sessions:
            runner = Runner("app", payments(), sessions)
            results = {size: await runner.run(str(size), user_id="u", session_id=str(size)) for size in SIZES}
            times = {size: [] for size in SIZES}
            for size in SIZES * ANSWERS:
                results[size], seconds = await answer_one(runner, size, results[size])
                times[size].append(seconds)
    few, many = (statistics.median(times[size]) for size in SIZES)
    print(
        f"{few * 1000:.1f} ms among 100, {many * 1000:.1f} ms among 1,000: {many / few:.1f}× (limit {LIMIT})"
    )
    return many / few > LIMIT


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
