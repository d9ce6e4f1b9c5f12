from contextlib import AsyncExitStack

import pytest

from plait.client import Client
from tests.server.harness import Servers
from tests.support.servers import Proxy


@pytest.fixture
async def connect():
    """`await connect(graph, **options)` gives a client of a new server. It has that server's `runner` and `url`."""
    async with Servers() as servers, AsyncExitStack() as stack:

        async def start(graph, *, through_proxy=False, retry_seconds=30, **options):
            http = await servers.start(graph, token="t", **options)
            url = str(http.base_url)
            proxy = stack.enter_context(Proxy(url)) if through_proxy else None
            client = Client(proxy.url if proxy else url, token="t", retry_seconds=retry_seconds)
            client.runner, client.url, client.proxy, client.api = http.runner, url, proxy, http.api
            return await stack.enter_async_context(client)

        yield start
