"""The databases that hold a store."""

import os

from plait.database.address import parse
from plait.errors import InvalidArgument, needs_extra
from plait.memory.backends.base import Backend
from plait.memory.backends.sqlite import SqliteBackend

DEFAULT_LOCATION = ".plait/memory.db"


def backend_at(location: str | os.PathLike[str] | None) -> Backend:
    if location is None:
        location = os.environ.get("PLAIT_MEMORY") or DEFAULT_LOCATION
    address = parse(location, for_memory=True)
    if address.kind == "sqlite":
        return SqliteBackend(address)
    if address.kind != "postgresql":
        raise InvalidArgument(
            f"Memory can't be kept at a '{address.kind}://' URL. "
            "Give a file's path, sqlite:///PATH or postgresql://USER@HOST/DATABASE."
        )
    with needs_extra("postgres", "Memory on PostgreSQL"):
        from plait.memory.backends.postgres import PostgresBackend
    return PostgresBackend(address)
