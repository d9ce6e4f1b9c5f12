from contextlib import AsyncExitStack

import pytest

from plait.runtime import scheduler
from plait.workers import activity
from tests.workers.keepers import InBackground, OnTemporal
from tests.workers.sites import Site


@pytest.fixture
async def site_at(temporal_address):
    """Makes a deployment of a graph on a database, with a task queue of its own."""
    async with AsyncExitStack() as stack:
        yield lambda url, graph, address=temporal_address: Site(stack, url, address, graph)


@pytest.fixture
def site_of(site_at, sqlite_url):
    return lambda graph: site_at(sqlite_url, graph)


@pytest.fixture(params=["background", pytest.param("temporal", marks=pytest.mark.service)])
def keeper(request, monkeypatch):
    """Makes what keeps the time. It looks for due work more often than it would, to save the tests' time."""
    monkeypatch.setattr(scheduler, "_POLL_SECONDS", 0.03)
    monkeypatch.setattr(activity, "_SWEEP_SECONDS", 0.05)
    if request.param == "background":
        return InBackground
    address = request.getfixturevalue("temporal_address")
    return lambda *args: OnTemporal(*args, address)


@pytest.fixture
async def deploy(keeper, sqlite_url, clock):
    """Starts a graph or an agent, with a `Runner`'s options, under `background` or on a Temporal worker."""
    async with AsyncExitStack() as stack:

        async def deploy(graph, **options):
            app = keeper(stack, sqlite_url, graph, options)
            await app.start()
            return app

        yield deploy
