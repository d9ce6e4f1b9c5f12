"""`python -m tests.chaos --faults 200` spreads that many kills and freezes over the four persistent backends."""

import argparse
import asyncio
import random
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.chaos.trial import trial
from tests.support.servers import MariaDB, Postgres, Redis


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", "--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, faults = random.Random(options.seed), -(-options.faults // 4)
    for name, server in {"SQLite": None, "PostgreSQL": Postgres, "MariaDB": MariaDB, "Redis": Redis}.items():
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            url = stack.enter_context(server()).fresh_url() if server else str(folder / "chaos.db")
            counts = asyncio.run(trial(url, faults, rng, folder))
        summary = "{kills} kills and {freezes} freezes in {sessions} sessions".format_map(counts)
        print(f"{name}: {summary}; nothing lost, and only steps in flight were called again", flush=True)


if __name__ == "__main__":
    main()
