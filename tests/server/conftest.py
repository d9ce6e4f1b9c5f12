import pytest

from tests.server.harness import Servers
from tests.server.inspector_browser import start, tab, visitor  # noqa: F401


@pytest.fixture
async def serve():
    """`await serve(graph, **options)` gives a client of a server on loopback."""
    async with Servers() as servers:
        yield servers.start
