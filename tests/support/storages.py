from plait.storage.base import Batch, SessionKey
from plait.storage.redis import RedisStorage
from plait.storage.sql import SqlStorage
from tests.support.waiting import until

KEY = SessionKey("app", "ada", "s1")


def storage_at(url):
    return RedisStorage(url) if str(url).startswith(("redis", "unix")) else SqlStorage(url)


async def lease_on(storage, key=KEY, seconds=30):
    lease, _ = await storage.acquire(key, seconds, create=True)
    return lease


async def save(storage, key=KEY, **changes):
    """One whole turn: acquire, and a commit that releases."""
    await storage.commit(await lease_on(storage, key), Batch(release=True, **changes))


async def lapsed(storage, key=KEY):
    """Wait until the session's lease has lapsed, by the backend's clock."""

    async def has_lapsed():
        return (await storage.read(key)).lease_left == 0

    await until(has_lapsed)
