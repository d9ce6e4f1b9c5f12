"""Sessions in SQLite, PostgreSQL, MariaDB or MySQL."""

import os

from plait.database.address import parse
from plait.errors import InvalidArgument, needs_extra
from plait.storage.channel import PubSubChannel
from plait.storage.threaded import ThreadedStorage

__all__ = ["SqlStorage"]


class SqlStorage(ThreadedStorage):
    """`db_url` is a URL in SQLAlchemy's form, whose driver name is ignored, or a SQLite file's path."""

    def __init__(self, db_url: str | os.PathLike[str]) -> None:
        address = parse(db_url)
        if address.kind == "sqlite":
            from plait.storage.sql.sqlite import sqlite_driver

            super().__init__(sqlite_driver(address))
        elif address.kind == "postgresql":
            with needs_extra("postgres", "PostgreSQL"):
                from plait.storage.sql.postgres import postgres_driver

            driver = postgres_driver(address)
            super().__init__(driver)
            self.channel = PubSubChannel(driver)
        elif address.kind == "mysql":
            with needs_extra("mysql", "MariaDB or MySQL"):
                from plait.storage.sql.mysql import mysql_driver

            super().__init__(mysql_driver(address))
        else:
            raise InvalidArgument(
                f"db_url starts with {address.kind!r}. Use sqlite, postgresql, mysql or mariadb; "
                "for Redis, use RedisSessionService."
            )
