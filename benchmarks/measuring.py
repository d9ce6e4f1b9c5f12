"""Measuring several programs in turn, and printing the figures as Markdown."""

import json
import statistics
import sys
from contextlib import contextmanager
from subprocess import PIPE, Popen


@contextmanager
def batches(*command):
    """A function that measures a batch, in a process that has been warmed by one.

    The process prints a JSON object for each batch, and begins another for each line that it reads.
    """
    with Popen(list(map(str, command)), stdin=PIPE, stdout=PIPE, text=True) as process:

        def read():
            if found := next((line for line in process.stdout if line.startswith("{")), None):
                return json.loads(found)
            sys.exit(f"This failed: {' '.join(process.args)}")

        def batch():
            print(file=process.stdin, flush=True)
            return read()

        read()
        yield batch


def in_turn(measures, rounds):
    """Short batches that alternate, so that a change in the machine's speed meets all alike."""
    names = list(measures)
    return [{name: measures[name]() for name in names[:: 1 if n % 2 else -1]} for n in range(rounds)]


def median_ratio(rounds, name, base, clock):
    return statistics.median(each[name][clock] / each[base][clock] for each in rounds)


class Targets:
    def __init__(self):
        self.missed = []

    def judge(self, label, value, limit, shown="{}×"):
        """Note a miss, and return the target as a table shows it."""
        if value > limit:
            self.missed.append(f"{label}: {value:.2f}, over {limit}")
        return f"{shown.format(limit)} or less{', missed' if value > limit else ''}"

    def exit_if_missed(self):
        if self.missed:
            sys.exit("\n".join(["", "Missed:", *self.missed]))


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def table(*headings):
    print()
    row(*headings)
    print("|---" * len(headings) + "|")
