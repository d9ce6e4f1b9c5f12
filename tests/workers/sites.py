"""A client and workers in this process, each with its own connections, as if on different machines."""

import asyncio

from temporalio.client import Client

from plait.events import new_id
from plait.runners import Runner, answer
from plait.sessions import session_service
from plait.storage.base import SessionKey
from plait.workers import Fleet, TemporalConfig, Worker
from tests.support.graphs import IDS, agent_of

KEY = SessionKey("app", **IDS)


class Site:
    def __init__(self, stack, url, address, graph):
        self.stack, self.url, self.graph = stack, url, graph
        self.config = TemporalConfig(address, task_queue=new_id())
        self.fleet = self.client()
        self.sessions = self.fleet.runner.session_service

    def runner(self, graph=None, app="app", url=None):
        service = session_service(url or self.url)
        self.stack.push_async_callback(service.close)
        return Runner(app, agent_of(graph or self.graph), service, lease_seconds=3)

    def client(self):
        return Fleet(self.runner(), self.config)

    def worker(self, runner=None, drain_seconds=0, **options):
        return Worker(runner or self.runner(), self.config, drain_seconds=drain_seconds, **options)

    async def work(self, runner=None, **options):
        """Start a worker that lasts as long as the test."""
        return await self.stack.enter_async_context(self.worker(runner, **options))

    async def send(self, message="hi", **options):
        return await self.fleet.send(message, **(IDS | options))

    async def run(self, message="hi", **options):
        return await (await self.send(message, **options)).result()

    async def answer(self, reply, response, **options):
        return await self.run(answer({reply.interrupts[0].id: response}), **options)

    async def cancel(self):
        return await self.fleet.cancel(**IDS)

    async def session(self):
        return await self.sessions.get_session(**KEY._asdict())

    async def said(self):
        """What the user has said in the session."""
        return [event.get_text() for event in (await self.session()).events if event.author == "user"]

    async def records(self, prefix=""):
        return await self.sessions._storage.scan(KEY, prefix)

    async def workflow(self):
        temporal = await Client.connect(self.config.address)
        return temporal.get_workflow_handle(self.fleet._temporal.workflow_id(KEY))


class Gate:
    """Holds up the nodes that pass it, until it is opened."""

    def __init__(self):
        self.reached, self.opened = asyncio.Event(), asyncio.Event()

    async def wait(self):
        self.reached.set()
        await self.opened.wait()
