"""One way to use an app, whether `background` or Temporal's workers keep its time."""

import asyncio
from contextlib import AsyncExitStack

from plait.events import new_id
from plait.runners import Runner, answer
from plait.sessions import session_service
from plait.workers import Fleet, TemporalConfig, Worker
from tests.support.graphs import IDS, agent_of
from tests.support.waiting import until
from tests.workers.sites import KEY


class Keeper:
    """`runner` is the client's. The time is kept with connections of its own, as by another process."""

    def __init__(self, stack, url, graph, options):
        self.url, self._stack, self._options = url, stack, options
        self._keeping = AsyncExitStack()
        self._graph = graph
        self.runner = self._runner()
        self.sessions = self.runner.session_service

    def _runner(self):
        self._stack.push_async_callback((service := session_service(self.url)).close)
        return Runner("app", agent_of(self._graph), service, lease_seconds=4, **self._options)

    async def start(self, graph=None):
        self._graph = graph or self._graph
        await self._keeping.enter_async_context(self._keep(self._runner()))
        self._stack.push_async_callback(self.stop)

    async def stop(self):
        await self._keeping.aclose()

    async def answer(self, interrupt, response, by=None):
        return await self.run(answer({interrupt.id: response}, by=by))

    async def queue(self, message, if_busy="queue"):
        """A task for the result of a message, once that is in the queue."""
        before = await self.records("i/")
        task = asyncio.create_task(self.run(message, if_busy=if_busy))
        self._stack.callback(task.cancel)

        async def is_queued():
            return task.done() or set(await self.records("i/")) - set(before)

        await until(is_queued, 30)
        return task

    async def session(self, session_id="s"):
        return await self.sessions.get_session(app_name="app", user_id="u", session_id=session_id)

    async def reaches(self, condition, session_id="s"):
        """The session, once it has this status or meets this condition."""

        async def look():
            session = await self.session(session_id)
            is_met = session and (condition(session) if callable(condition) else session.status == condition)
            return is_met and session

        return await until(look, 30)

    async def answers(self, count):
        """The texts of the session's answers, once there are at least this many."""
        return answers_of(await self.reaches(lambda session: len(answers_of(session)) >= count))

    async def records(self, prefix):
        return await self.sessions._storage.names(KEY, prefix)

    async def due(self):
        """The entries of the index of due work."""
        return (await self.sessions._storage.marked("app", "due"))[0]

    async def has_nothing_due(self, now):
        """Wait until all has been done that was due at `now`."""

        async def look():
            return all(mark.at > now.timestamp() for mark in await self.due())

        await until(look, 30)


class InBackground(Keeper):
    def _keep(self, runner):
        return runner.background(drain_seconds=0)

    async def run(self, message="hi", **options):
        return await self.runner.run(message, **IDS | options)

    async def signal(self, name, data=None, **options):
        await self.runner.signal(name, data, **IDS | options)

    async def cancel(self):
        return await self.runner.cancel_run_async(**IDS)


class OnTemporal(Keeper):
    def __init__(self, stack, url, graph, options, address):
        super().__init__(stack, url, graph, options)
        self._config = TemporalConfig(address, task_queue=new_id())
        self._fleet = Fleet(self.runner, self._config)

    def _keep(self, runner):
        return Worker(runner, self._config, drain_seconds=0)

    async def run(self, message="hi", **options):
        return await (await self._fleet.send(message, **IDS | options)).result()

    async def signal(self, name, data=None, **options):
        await self._fleet.signal(name, data, **IDS | options)

    async def cancel(self):
        return await self._fleet.cancel(**IDS)


def answers_of(session):
    return [event.get_text() for event in session.events if event.outcome == "completed"]
