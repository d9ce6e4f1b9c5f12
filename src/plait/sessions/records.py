"""How a session's checkpoints are named and read back.

The channel names below came from LangGraph, but they are part of the stored format now: history is
read with them whichever LangGraph is installed. A test checks that LangGraph still uses the same.
"""

from collections.abc import AsyncGenerator
from typing import Any

from plait.sessions.blobs import unpack
from plait.storage.base import SessionKey, Storage

# A stored checkpoint. Its "values" are trees; the rest is plain data.
Record = dict[str, Any]

PREFIX = "c/"
# The channels that make a node run next: through an edge, through a join, and through a `Send`.
TRIGGER = "branch:to:"
JOIN = "join:"
SENDS = "__pregel_tasks"
# The key of a checkpoint that has its graph's version, unless that is 1.
VERSION = "graph_version"


def record_name(number: int) -> str:
    return f"{PREFIX}{number:010d}"


async def stored_records(storage: Storage, key: SessionKey, latest: int) -> AsyncGenerator[Record, None]:
    """A session's checkpoints from number `latest` back to the oldest that was not pruned."""
    page = 1
    while latest > 0:
        names = [record_name(number) for number in range(latest, max(0, latest - page), -1)]
        found = await storage.get(key, names)
        for name in names:
            if name not in found:
                return
            yield unpack(found[name])
        latest, page = latest - page, 64
