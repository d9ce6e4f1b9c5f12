"""Real processes that start quickly: each is forked from one that has imported Plait and nothing more."""

import asyncio
import multiprocessing
from contextlib import contextmanager

from tests.support.waiting import until

CONTEXT = multiprocessing.get_context("forkserver")
PRELOADED = [
    "plait.runners",
    "plait.memory.search.searcher",
    "plait.tools.mcp.connection",
    "plait.testing",
    "plait.storage.sql",
    "plait.storage.redis",
    "jsonschema",
    "psycopg",
    "pytest",
]
CONTEXT.set_forkserver_preload(PRELOADED)


def _run(function, arguments):
    asyncio.run(function(*arguments))


@contextmanager
def process(function, *arguments):
    """Run an importable async function in a process, which is gone when the block ends."""
    child = CONTEXT.Process(target=_run, args=(function, arguments), daemon=True)
    child.start()
    try:
        yield child
    finally:
        child.kill()
        child.join()


async def ended(child):
    await until(lambda: child.exitcode is not None)
    return child.exitcode


class Log:
    """Lines that several processes append to a file, and that a kill doesn't lose."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def add(self, line):
        with self.path.open("a") as file:
            file.write(f"{line}\n")

    @property
    def lines(self):
        return self.path.read_text().splitlines()
