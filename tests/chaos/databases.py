"""The four persistent backends, for trials that are run by hand."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.support.servers import MariaDB, Postgres, Redis

SERVERS = {"SQLite": None, "PostgreSQL": Postgres, "MariaDB": MariaDB, "Redis": Redis}


def each_database(names=None):
    """The name and URL of a fresh database of each kind, and a folder. Both last until the next is asked for."""
    for name in names or SERVERS:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            server = SERVERS[name]
            yield (
                name,
                stack.enter_context(server()).fresh_url() if server else str(folder / "chaos.db"),
                folder,
            )
