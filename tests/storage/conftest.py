import pytest

from plait.storage.in_memory import InMemoryStorage
from tests.support.storages import storage_at


@pytest.fixture
async def connect():
    """Opens a storage at a URL, as another process would, and closes it after the test."""
    opened = []

    def connect(url):
        opened.append(storage_at(url))
        return opened[-1]

    yield connect
    for storage in opened:
        await storage.close()


@pytest.fixture(params=["memory", "sqlite", "postgres", "mariadb", "redis"])
def storage(request, connect):
    if request.param == "memory":
        return InMemoryStorage()
    return connect(request.getfixturevalue(f"{request.param}_url"))
