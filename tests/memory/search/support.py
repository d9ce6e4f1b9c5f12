import sqlite3
from contextlib import asynccontextmanager, closing

import psycopg
import pytest

from plait.memory import MemoryStore
from plait.memory.backends.migrations import MIGRATIONS
from plait.memory.tables import terms


async def found(memory, query, **options):
    return [hit["content"] for hit in await memory.search(query, **options)]


def sql(location, statement):
    if location.startswith("postgresql"):
        connection = psycopg.connect(location, autocommit=True)
    else:
        connection = sqlite3.connect(location, isolation_level=None)
    with closing(connection):
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else []


@asynccontextmanager
async def as_released(location, embedder):
    """A store that is left as migrating one of the first release leaves it: no symbols, no word vectors."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(terms, "_split_symbols", lambda text: (text, []))
        async with MemoryStore(location, embedder) as store:
            yield store
    sql(location, "DELETE FROM memory_word_vectors")
    sql(location, next(line for step in MIGRATIONS for line in step if "SET stale_terms" in line))
