"""Plait and tRPC-Agent against bare LangGraph, each in a process of its own, the three in turn.

    python -m benchmarks.speed [--rounds N] [--peer PYTHON] [--chart FILE.svg] [ROW ...]

`--peer` is a Python that has tRPC-Agent; without it that column stays empty. Prints Markdown tables of
median ratios, and exits with 1 if Plait misses a target.
"""

import argparse
import json
import statistics
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.chart import bars
from benchmarks.measuring import Targets, batches, in_turn, median_ratio, row, table
from tests.support.servers import Postgres

WORKLOADS = Path(__file__).with_name("workloads.py")
# Each workload's label, and the most CPU that Plait may use for each unit of LangGraph's.
RATIOS = {
    "chain": ("A step, in memory", 1.1),
    "chain_sqlite": ("A step, on SQLite", 0.75),
    "chain_postgres": ("A step, on PostgreSQL, 50 sessions at once", 1.0),
    "stream": ("A streamed chunk", 2.0),
    "import": ("Importing", 1.3),
}
# LangGraph's database would take gigabytes at 1,000 turns.
CONVERSATIONS = [
    ("langgraph", 100, "flat"),
    ("langgraph", 500, "flat"),
    ("trpc", 100, "flat"),
    *(("plait", turns, shape) for shape in ("flat", "nested", "llm") for turns in (100, 1000)),
]
MAX_BYTES, MAX_GROWTH, MAX_SEND, MAX_MEMORY = 8, 3, 1.5, 1.1
# The longest that the event loop may stand still, in percent of a run.
MAX_STALL = 20


class Bench(Targets):
    def __init__(self, rounds, peer):
        super().__init__()
        self.rounds = rounds
        self.pythons = {"langgraph": sys.executable, "plait": sys.executable, "trpc": peer}

    def command(self, framework, *arguments):
        return [self.pythons[framework], WORKLOADS, framework, *map(str, arguments)]

    def run(self, framework, *arguments):
        """A measurement in a new process. Only tRPC-Agent may be absent or fail, which gives text in its place."""
        if self.pythons[framework] is None:
            return "not installed"
        done = subprocess.run(self.command(framework, *arguments), capture_output=True, text=True)
        if done.returncode == 0:
            return json.loads(done.stdout.splitlines()[-1])
        if framework != "trpc":
            sys.exit(f"{framework} {arguments[0]} failed:\n{done.stderr}")
        print(f"trpc {arguments[0]}: {done.stderr.strip().splitlines()[-1][:200]}", file=sys.stderr)
        return "fails"

    def batches(self, framework, *arguments):
        return batches(*self.command(framework, *arguments))

    def ratios(self, workload):
        """LangGraph's median CPU time, and for the others, the median of each round's ratio to LangGraph."""
        names = [name for name, python in self.pythons.items() if python]
        with ExitStack() as stack:
            if workload == "import":
                measures = {name: partial(self.run, name, workload) for name in names}
            elif workload == "chain_postgres":
                url = stack.enter_context(Postgres()).fresh_url
                measures = {
                    name: stack.enter_context(self.batches(name, workload, url())) for name in names[:2]
                }
            else:
                measures = {name: stack.enter_context(self.batches(name, workload)) for name in names}
            rounds = in_turn(measures, max(self.rounds // 3, 1) if workload == "import" else self.rounds)
        found = {"trpc": "not measured"} | {
            name: {clock: median_ratio(rounds, name, "langgraph", clock) for clock in ("cpu", "wall")}
            for name in measures
        }
        return statistics.median(each["langgraph"]["cpu"] for each in rounds), found

    def steps(self, workloads):
        table("Work", "LangGraph's CPU", "Plait: CPU, wall", "tRPC-Agent: CPU, wall", "Target for CPU")
        charted = {}
        for workload in workloads:
            (label, limit), (base, found) = RATIOS[workload], self.ratios(workload)
            target = self.judge(label, found["plait"]["cpu"], limit)
            row(label, duration(base), both(found["plait"]), both(found["trpc"]), target)
            series = {"Plait": found["plait"], "LangGraph": {"cpu": 1}, "tRPC-Agent": found["trpc"]}
            charted[label] = {name: value["cpu"] for name, value in series.items() if isinstance(value, dict)}
        return charted

    def history(self):
        table("Framework", "Graph", "Turns", "Bytes over text", "Late turn over early: CPU, wall")
        for framework, turns, shape in CONVERSATIONS:
            found = self.run(framework, "conversation", turns, shape)
            if isinstance(found, str):
                row(framework, shape, turns, found, found)
                continue
            row(framework, shape, turns, f"{found['bytes']:,.1f}×", both(found))
            if framework == "plait":
                self.judge(f"Bytes, {shape}, {turns} turns", found["bytes"], MAX_BYTES)
                self.judge(f"Late turn, {shape}, {turns} turns", found["cpu"], MAX_GROWTH)

    def scale(self):
        table("Work", "Plait", "Target")
        with self.batches("plait", "send", 1000) as many, self.batches("plait", "send", 100) as few:
            rounds = in_turn({"many": many, "few": few}, self.rounds)
        label, ratio = (
            "CPU for each item of a `Send`, 1,000 over 100",
            median_ratio(rounds, "many", "few", "cpu"),
        )
        row(label, f"{ratio:.2f}×", self.judge(label, ratio, MAX_SEND))
        label, found = "The longest stall in a `Send` of 10,000", self.run("plait", "stall", 10_000)
        share = 100 * found["longest"] / found["cpu"]
        shown = f"{share:.0f}% of the run ({found['longest']:.2f} of {found['cpu']:.1f} s)"
        row(label, shown, self.judge(label, share, MAX_STALL, "{}%"))
        _, early, *_, late = self.run("plait", "sessions")["megabytes"]
        label = "Resident memory, 10,000 sessions over 2,000"
        row(label, f"{late / early:.2f}× ({late:.0f} MB)", self.judge(label, late / early, MAX_MEMORY))


def both(found):
    return found if isinstance(found, str) else f"{found['cpu']:.2f}×, {found['wall']:.2f}×"


def duration(seconds):
    return f"{seconds * 1e3:,.0f} ms" if seconds >= 0.01 else f"{seconds * 1e6:,.0f} µs"


def main():
    rows = [*RATIOS, "history", "scale"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(rows)}; all by default")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--peer")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    if unknown := set(options.rows).difference(rows):
        parser.error(f"there is no row {unknown.pop()!r}")
    chosen, bench = options.rows or rows, Bench(options.rounds, options.peer)
    if workloads := [name for name in RATIOS if name in chosen]:
        charted = bench.steps(workloads)
        if options.chart:
            options.chart.write_text(
                bars("CPU time, as a multiple of LangGraph's. Shorter is better.", charted)
            )
    if "history" in chosen:
        bench.history()
    if "scale" in chosen:
        bench.scale()
    bench.exit_if_missed()


if __name__ == "__main__":
    main()
