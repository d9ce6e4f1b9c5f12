"""A random conversation with a random graph, in a world where calls fail, and runs are cancelled and killed."""

import asyncio
import os
import random
import signal
import sys
from contextlib import asynccontextmanager, suppress

from plait.errors import ResumeError, RunFailed, SessionBusy
from plait.memory import MemoryStore
from plait.runners import Runner, answer
from plait.sessions import InMemorySessionService, SqlSessionService
from plait.testing import Clock
from plait.tools import McpStdioServerParameters, MCPToolset
from tests.evals.random_graphs import Builder
from tests.runtime import outside
from tests.support.graphs import IDS
from tests.support.processes import ended, process
from tests.support.waiting import until

KEY = {"app_name": "app", **IDS}
MOVES = 9


class Refused(ConnectionError):
    def __init__(self, code):
        super().__init__(f"The service said {code}.")
        self.code = code


class World:
    """Each call gives a text that no other gives, after a delay that mixes the order of parallel branches."""

    def __init__(self, folder, may_kill):
        self.random, self.folder, self.may_kill = random.Random(), folder, may_kill
        self.runner, self.tasks = None, []

    def server(self):
        arguments = ["-IS", outside.__file__, str(self.folder), "tools/call"]
        return MCPToolset(McpStdioServerParameters(command=sys.executable, args=arguments))

    async def call(self, name, may_hang=False):
        await asyncio.sleep(self.random.choice([0, 0, 0.002, 0.01]))
        chance = self.random.random()
        if self.may_kill and self.random.random() < 0.35:
            os.kill(os.getpid(), signal.SIGKILL)
        elif chance < 0.1:
            raise Refused(self.random.randrange(1000))
        elif chance < 0.13:
            self.tasks.append(asyncio.create_task(self.runner.cancel_run_async(**IDS)))
        elif chance < 0.2:
            self.tasks.append(asyncio.create_task(self.runner.run(f"And {chance}.", **IDS, if_busy="steer")))
            await asyncio.sleep(0.01)
        elif may_hang and chance < 0.5:
            await asyncio.Event().wait()
        return f"{name}{self.random.getrandbits(32):x}"


class Rigged:
    """A world that notes and refuses every call. Its server does nothing but leave a file."""

    def __init__(self, folder):
        self._calls, self._started = [], folder / "started"

    @property
    def calls(self):
        return self._calls + ["server"] * self._started.exists()

    def server(self):
        arguments = ["-IS", "-c", "import sys; open(sys.argv[1], 'w')", str(self._started)]
        return MCPToolset(McpStdioServerParameters(command=sys.executable, args=arguments))

    def embed_query(self, text):
        self._calls.append("memory")
        raise AssertionError("A replay used the memory.")

    embed_documents = embed_query

    async def call(self, name, may_hang=False):
        self._calls.append(name)
        raise AssertionError("A replay called out.")


@asynccontextmanager
async def opened(seed, folder, may_kill=False):
    """A world with its runner. Every third seed has runs that are killed, and so needs files."""
    world, on_disk = World(folder, may_kill), seed % 3 == 0
    async with (
        SqlSessionService(str(folder / "sessions.db")) if on_disk else InMemorySessionService() as sessions,
        MemoryStore(folder / "memory.db" if on_disk else ":memory:", embedder=None) as memory,
        Runner("app", Builder(seed, world).agent, sessions, memory, 0.3 if may_kill else 30) as world.runner,
    ):
        yield world


async def converse(seed, world):
    """Hold a conversation, and return how many of its runs were killed."""
    kills, chance = 0, random.Random(f"kills {seed}")
    for number in range(MOVES):
        if seed % 3 == 0 and chance.random() < 0.3:
            with process(move_until_killed, seed, world.folder, number) as child:
                assert await ended(child) in (0, -signal.SIGKILL)
                kills += child.exitcode != 0
        else:
            await move(seed, world, number)
    return kills


async def move_until_killed(seed, folder, number):
    async with opened(seed, folder, may_kill=True) as world:
        await move(seed, world, number)


async def move(seed, world, number):
    """Do one thing that the session's status allows, two days after the last."""
    world.random.seed(f"{seed} {number}")

    async def read():
        return await world.runner.session_service.get_session(**KEY, state=False, events=False)

    async def settled():
        return (session := await read()) is None or session.status != "running"

    with Clock() as clock:
        clock.advance(days=2 * number)
        await until(settled)
        with suppress(RunFailed, ResumeError, SessionBusy):
            await act(world.runner, await read(), world.random)
        while world.tasks:
            (task := world.tasks.pop()).cancel()
            await asyncio.gather(task, return_exceptions=True)
        await until(settled)


async def act(runner, session, chance):
    status, goes_on = session.status if session else "new", chance.random() < 0.8
    if status in ("failed", "cancelled", "stalled") and goes_on:
        await runner.resume(**IDS)
    elif status == "paused" and goes_on and chance.random() < 0.8:
        asked = chance.sample(session.interrupts, chance.randint(1, len(session.interrupts)))
        approvals = [{"status": "approved"}] * 2 + [{"status": "rejected"}]
        edit = {"status": "approved", "args": {"about": "edited"}}
        choices = {it.id: approvals + [edit] * (it.payload.get("tool") == "pay") for it in asked}
        await runner.run(answer({id: chance.choice(each) for id, each in choices.items()}), **IDS)
    elif status in ("paused", "waiting") and goes_on:
        if chance.random() < 0.5:
            await runner.signal("go", chance.random(), **IDS)
        await runner.run_due()
    else:
        await runner.run(f"Message {chance.random()} about boots.", **IDS, abandon=True)
