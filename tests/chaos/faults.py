"""Starts the desk's processes, and then kills, freezes and replaces them, and crashes their servers."""

import asyncio
import itertools
import os
import signal
from collections import defaultdict
from contextlib import ExitStack

from tests.chaos import ledger
from tests.chaos.freezing import freeze
from tests.chaos.staff import work
from tests.support.processes import ended, process

PROCESSES = 4
MAX_FROZEN = 2
# Longer than a client waits for its database, so some outages stall runs and others only delay them.
MAX_OUTAGE_SECONDS = 12


class Faults(ExitStack):
    """`counts` gets the number of each kind. A kill or a freeze counts only if its process was in a run."""

    def __init__(self, site, book, rng, counts):
        super().__init__()
        self.version = 1
        self._site, self._book, self._rng, self._counts = site, book, rng, counts
        # Each process's version, and those that are frozen, dying or leaving.
        self._versions, self._taken = {}, set()
        self._stacks = {}
        # For each user, how many different calls had been made at each fault that hit their run.
        self._hits = defaultdict(list)

    def __enter__(self):
        for _ in range(PROCESSES):
            self._start()
        return self

    async def strike(self, total, servers, crash_every, deploy_every):
        """Faults are paced by the calls that are made, so a slow machine gets the same trial."""
        counts, servers = self._counts, itertools.cycle(servers)
        async with asyncio.TaskGroup() as tasks:
            while (number := counts["kills"] + counts["freezes"] + 1) <= total:
                self._taken.add(child := await self._victim())
                if counts["freezes"] < counts["kills"] and len(self._taken) <= MAX_FROZEN:
                    kind = "freezes"
                    await freeze(child, self._site.memory)
                    tasks.create_task(self._wake(child))
                else:
                    kind = "kills"
                    child.kill()
                    await self._replace(child, -signal.SIGKILL)
                if not (users := self._book.read().open_runs[child.pid].values()):
                    continue
                for user in users:
                    self._hits[user].append(self._progress(user))
                self._note(kind, child.pid)
                if number % deploy_every == deploy_every // 2:
                    tasks.create_task(self._deploy())
                if number % crash_every == crash_every // 2 and (server := next(servers, None)):
                    await self._crash(server)

    async def _victim(self):
        calls = self._book.read().calls + self._rng.randint(1, 8)
        while True:
            await asyncio.sleep(self._rng.uniform(0, 0.06))
            book, free = self._book.read(), [it for it in self._versions if it not in self._taken]
            assert all(it.exitcode is None for it in free), "A process ended by itself."
            if book.calls >= calls and (busy := list(filter(self._may_be_hit, free))):
                return self._rng.choice(busy)

    def _may_be_hit(self, child):
        """A run that is cut off four times at one step is failed. So one that was hit twice there is spared."""
        users = self._book.open_runs[child.pid].values()
        return users and all(self._hits[it][-2:] != [self._progress(it)] * 2 for it in users)

    def _progress(self, user):
        return len({(note.order, note.name) for note in self._book.of_user[user] if note.name})

    async def _wake(self, child):
        await asyncio.sleep(self._rng.uniform(0.5, 2) * self._site.lease_seconds)
        os.kill(child.pid, signal.SIGCONT)
        # So that it lives to find out what it has lost.
        await asyncio.sleep(0.5)
        self._taken.remove(child)

    async def _deploy(self):
        """New processes have the next version. The old ones leave one by one, unless they are killed first."""
        self.version += 1
        self._counts["deploys"] += 1
        version = self.version
        while min(self._versions.values()) < version:
            await asyncio.sleep(1)
            old = (it for it, own in self._versions.items() if own < version and it not in self._taken)
            if child := next(old, None):
                self._taken.add(child)
                ledger.write(self._site.ledger, "stops", child.pid)
                child.terminate()
                await self._replace(child, 0, -signal.SIGTERM)

    async def _crash(self, server):
        await asyncio.to_thread(server.kill)
        self._note("restarts")
        await asyncio.sleep(self._rng.choice([0, self._rng.uniform(0, MAX_OUTAGE_SECONDS)]))
        await asyncio.to_thread(server.start)

    async def _replace(self, child, *codes):
        assert await ended(child) in codes, f"A process ended with {child.exitcode}."
        del self._versions[child]
        self._taken.remove(child)
        self._stacks.pop(child).close()
        self._start()

    def _start(self):
        stack = self.enter_context(ExitStack())
        child = stack.enter_context(process(work, self._site, self.version))
        self._versions[child], self._stacks[child] = self.version, stack

    def _note(self, kind, pid=None):
        self._counts[kind] += 1
        ledger.write(self._site.ledger, kind, pid)
