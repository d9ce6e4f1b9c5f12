"""Sessions in Redis."""

from plait.database.address import parse
from plait.errors import InvalidArgument, needs_extra
from plait.storage.channel import PubSubChannel
from plait.storage.threaded import ThreadedStorage

__all__ = ["RedisStorage"]


class RedisStorage(ThreadedStorage):
    """`db_url` is `redis://[[user]:password@]host[:port][/number]`, `rediss://` for TLS, or `unix:///path`."""

    def __init__(self, db_url: str) -> None:
        address = parse(db_url)
        if address.kind not in ("redis", "rediss", "unix"):
            raise InvalidArgument(
                "db_url must start with redis://, rediss:// or unix://. For SQL, use SqlSessionService."
            )
        with needs_extra("redis", "Redis"):
            from plait.storage.redis.connection import redis_driver

        driver = redis_driver(address)
        super().__init__(driver)
        self.channel = PubSubChannel(driver)
