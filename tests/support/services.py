"""A session service on each backend, and a clock that tests can move."""

from datetime import UTC, datetime

import pytest

from plait.sessions import InMemorySessionService, session_service
from plait.testing import Clock


@pytest.fixture(params=["memory", "sqlite", "postgres", "mariadb", "redis"])
async def connect(request):
    """Each call gives the same database as a new process would see it, with nothing warm."""
    services = [InMemorySessionService()] if request.param == "memory" else []
    url = None if services else request.getfixturevalue(f"{request.param}_url")

    def connect():
        if url:
            services.append(session_service(url))
        return services[-1]

    yield connect
    for service in services:
        await service.close()


@pytest.fixture
def service(connect):
    return connect()


@pytest.fixture
def clock():
    """A Monday morning."""
    with Clock(datetime(2030, 1, 7, 8, tzinfo=UTC)) as clock:
        yield clock
