"""The processes that run the desk."""

import asyncio
import logging
import os
import random
import signal
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from plait.errors import ResumeError, RunFailed, SessionBusy, StorageError, Unavailable
from plait.events import new_id
from plait.memory import MemoryStore
from plait.runners import Runner, answer
from plait.sessions import session_service
from plait.workers import Fleet, Worker
from tests.chaos import desk, ledger


@dataclass(frozen=True)
class Site:
    """Where a trial keeps things. Without the address of Temporal, each process keeps the time itself."""

    url: str
    folder: Path
    lease_seconds: float
    temporal: str | None = None

    @property
    def ledger(self):
        return self.folder / "ledger"

    @property
    def memory(self):
        """The sessions' own database, if it can hold memory."""
        return str(self.folder / "memory.db") if self.url.startswith(("mariadb", "redis")) else self.url

    def runner(self, version):
        return Runner(
            desk.APP,
            desk.build(version),
            session_service(self.url),
            MemoryStore(self.memory, embedder=None),
            self.lease_seconds,
            middleware=desk.MIDDLEWARE,
            deps=self._run,
        )

    @asynccontextmanager
    async def _run(self, ids):
        about = {"user": ids.user_id, "run": new_id()}

        async def call(order, name, branches, key=None):
            ledger.write(self.ledger, "call", **about, order=order, name=name, branches=branches, key=key)
            # The time in which a fault loses the result of a call that has been made.
            await asyncio.sleep(random.uniform(0, 0.03))

        ledger.write(self.ledger, "began", **about)
        try:
            yield call
        finally:
            ledger.write(self.ledger, "ended", **about)


async def work(site, version):
    """Run what is due and approve refunds, until SIGTERM."""
    with (site.folder / "staff.log").open("a") as log:
        # Temporal's SDK writes to both.
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    logging.basicConfig(format="%(created).3f %(process)d %(message)s")
    leaving = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, leaving.set)
    runner = site.runner(version)
    fleet = site.temporal and Fleet(runner, site.temporal)
    while not leaving.is_set():
        # A worker that starts during an outage exits, for its supervisor to start it again.
        with suppress(StorageError, Unavailable):
            async with Worker(runner, site.temporal) if fleet else runner.background():
                await _approve(runner, fleet.send if fleet else runner.run, leaving)
        await asyncio.sleep(0.2)


async def _approve(runner, send, leaving):
    """All processes answer all questions, so their answers race."""

    async def approve(session):
        answers = {question.id: {"status": "approved"} for question in session.interrupts}
        with suppress(ResumeError, RunFailed, SessionBusy, StorageError, Unavailable):
            await send(answer(answers), user_id=session.user_id, session_id=session.id)

    async with asyncio.TaskGroup() as tasks:
        while not leaving.is_set():
            await asyncio.sleep(random.uniform(0.5, 1.5))
            with suppress(StorageError):
                for session in await runner.session_service.list_sessions(app_name=desk.APP, waiting=True):
                    if session.interrupts:
                        tasks.create_task(approve(session))
        await runner.drain()
