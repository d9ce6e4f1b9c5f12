import pytest

from plait.memory import MemoryStore


@pytest.fixture
async def store(tmp_path):
    async with MemoryStore(tmp_path / "memory.db", embedder=None) as store:
        yield store
