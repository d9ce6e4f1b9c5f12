"""Every kind of step in `kinds.py`, through a kill, a freeze, a cancel, a retry and a timeout."""

import asyncio
import os
import signal
import sys
import time
from contextlib import asynccontextmanager

import pytest

from plait.errors import LeaseLost, RunFailed
from plait.graph import NodeCallbacks, RetryPolicy, StateGraph
from plait.memory import MemoryStore
from plait.sessions import session_service
from plait.sessions.blobs import unpack
from plait.storage.base import SessionKey
from tests.chaos.freezing import freeze
from tests.runtime.kinds import KINDS, NOTE, WATCHED, Embedder
from tests.runtime.outside import Outside
from tests.support.graphs import IDS, App, link
from tests.support.processes import ended, process
from tests.support.storages import lapsed, lease_on
from tests.support.waiting import until

LOST_ITS_LEASE = 7
AT_ONCE = RetryPolicy(max_attempts=1000, initial_interval=0, retry_on=Exception)


class World:
    """One kind's graph and databases. `faults` has what happens "before" and "after" the step, one time each."""

    def __init__(self, name, folder):
        self.kind, self.outside = KINDS[name], Outside(folder)
        self.url = str(folder / "sessions.db")
        self.faults, self.errors, self.node_options = {}, [], {}

    async def before(self, *_):
        await self._fault("before")

    async def after(self, *details):
        # As a callback, this is also told of failures.
        if not (details and details[-1]):
            await self._fault("after")

    async def _fault(self, place):
        if fault := self.faults.pop(place, None):
            await fault()

    def options(self, before=False, after=False):
        def on_error(ctx, state, error):
            self.errors.append(error)
            if self.outside.calls:
                self.outside.release()

        callbacks = NodeCallbacks([self.before] * before, [self.after] * after, [on_error])
        return {"callbacks": callbacks, "agent_id": "clerk", **self.node_options}

    @asynccontextmanager
    async def app(self, **options):
        async def first(state):
            return {"node_responses": {"first": {}}}

        graph, folder = StateGraph().add_node("first", first), self.outside.folder
        self.kind.add(graph, self)
        async with (
            session_service(self.url) as service,
            MemoryStore(folder / "memory.db", Embedder(self.outside)) as store,
        ):
            app = App(link(graph, "first", "work"), service, memory=store, **options)
            async with app.runner:
                yield app

    async def start(self, app):
        await self.memory(app).add(NOTE)
        return await app.run(WATCHED)

    def memory(self, app):
        return app.runner.memory.for_agent("clerk", "u")

    async def check(self, app, result, calls):
        """The run has the step's result, and all calls had one idempotency key."""
        assert (result.status, "receipt" in result.text) == ("completed", True), result.text
        assert (len(self.outside.calls), len(set(self.outside.calls))) == (calls, 1)
        assert len((await self.memory(app).list())["items"]) == 1 + self.kind.notes

    async def take_over(self, app):
        async def is_stalled():
            return (await app.session()).status == "stalled"

        await until(is_stalled)
        self.outside.release()
        return await app.runner.resume(**IDS)


@pytest.fixture(params=KINDS)
def world(request, tmp_path):
    world = World(request.param, tmp_path)
    yield world
    world.outside.release()


async def doomed(world, place=None):
    """Begin the run in a process that stands still "before" the step until it is woken, or dies "after" it."""
    still = world.outside.folder / "still"

    async def is_stored():
        records = await app.service._storage.scan(SessionKey("app", **IDS), "j/")
        return any(unpack(data)[2].startswith(world.kind.lingers_as) for data in records.values())

    async def stand_still():
        still.touch()
        while still.exists():
            time.sleep(0.005)

    async def die():
        if world.kind.lingers_as:
            await until(is_stored)
        os.kill(os.getpid(), signal.SIGKILL)

    world.faults[place] = stand_still if place == "before" else die
    async with world.app(lease_seconds=0.15) as app:
        try:
            await world.start(app)
        except RunFailed as failure:
            if not isinstance(failure.cause, LeaseLost):
                raise
    sys.exit(LOST_ITS_LEASE)


async def test_kill_before_the_commit_repeats_the_call_with_its_key(world):
    world.outside.hold()
    with process(doomed, world):
        await until(lambda: world.outside.calls)
    async with world.app() as app:
        await world.check(app, await world.take_over(app), calls=2)


async def test_kill_after_the_commit_repeats_nothing(world):
    with process(doomed, world, "after") as child:
        assert await ended(child) == -signal.SIGKILL
    async with world.app() as app:
        await world.check(app, await world.take_over(app), calls=1)


async def test_process_that_lost_its_lease_while_frozen_does_not_begin_the_step(world):
    still = world.outside.folder / "still"
    with process(doomed, world, "before") as child:
        await until(still.exists)
        await freeze(child, world.url)
        still.unlink()
        await finish_and_wake(world, child, calls=1)


async def test_process_that_lost_its_lease_during_the_call_stores_nothing(world):
    world.outside.hold()
    with process(doomed, world) as child:
        await until(lambda: world.outside.calls)
        await freeze(child, world.url)
        await finish_and_wake(world, child, calls=2)


async def test_step_is_not_begun_on_a_reply_that_came_after_the_lease_was_lost(world):
    """Each commit lands, but the lease has lapsed by the time that its reply comes. At last another takes it."""
    key, left = SessionKey("app", **IDS), 4

    async def slow_down():
        storage, commit = app.service._storage, app.service._storage.commit

        async def late_commit(lease, batch):
            nonlocal left
            await commit(lease, batch)
            if left:
                await lapsed(storage, key)
                if not (left := left - 1):
                    await lease_on(storage, key)

        storage.commit = late_commit
        # The next renewal is the first of them.
        await lapsed(storage, key)

    world.faults["before"] = slow_down
    async with world.app(lease_seconds=0.06) as app:
        with pytest.raises(RunFailed) as failure:
            await world.start(app)
    assert (type(failure.value.cause), list(world.outside.calls)) == (LeaseLost, [])


async def finish_and_wake(world, child, calls):
    async with world.app() as app:
        result, session = await world.take_over(app), await app.session()
        os.kill(child.pid, signal.SIGCONT)
        assert await ended(child) == LOST_ITS_LEASE
        assert await app.session() == session
        await world.check(app, result, calls)


async def test_cancel_stops_the_call_and_a_resume_makes_it_again_with_its_key(world):
    world.outside.hold()
    async with world.app() as app:
        run = asyncio.create_task(world.start(app))
        await until(lambda: world.outside.calls)
        assert await app.runner.cancel_run_async(**IDS)
        assert (await run).status == (await app.session()).status == "cancelled"
        world.outside.release()
        await world.check(app, await app.runner.resume(**IDS), calls=1 if world.kind.outlives else 2)


async def test_retry_after_the_step_repeats_it_only_if_it_has_no_effects(world):
    async def fail():
        raise OSError

    world.faults["after"], world.node_options = fail, {"retry": AT_ONCE}
    async with world.app() as app:
        result = await world.start(app)
        await world.check(app, result, calls=2 if world.kind.lingers_as else 1)
    assert list(map(type, world.errors)) == [OSError]


async def test_call_that_fails_is_retried_or_told_to_the_model(world):
    world.outside.fail_next()
    world.node_options = {"retry": AT_ONCE}
    async with world.app() as app:
        result = await world.start(app)
        if world.kind.tells_model:
            assert ("The service is down" in result.text, len(world.outside.calls), world.errors) == (
                True,
                1,
                [],
            )
        else:
            await world.check(app, result, calls=2)


async def test_timeout_stops_the_call_and_the_retry_makes_it_again_with_its_key(world):
    world.outside.hold()
    world.node_options = {"retry": AT_ONCE, "timeout": 0.25}
    async with world.app() as app:
        result, calls = await world.start(app), len(world.outside.calls)
        await world.check(app, result, calls)
    assert {type(error).__name__ for error in world.errors} == {"NodeTimeoutError"}
    # On a busy machine, more attempts than the held one may time out.
    assert calls == 1 if world.kind.outlives else 2 <= calls <= len(world.errors) + 1
