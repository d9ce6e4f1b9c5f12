"""`python -m tests.chaos --faults 200` spreads that many kills and freezes over the four persistent backends."""

import argparse
import asyncio
import random

from tests.chaos.databases import each_database
from tests.chaos.trial import trial


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", "--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, faults = random.Random(options.seed), -(-options.faults // 4)
    for name, url, folder in each_database():
        counts = asyncio.run(trial(url, faults, rng, folder))
        summary = "{kills} kills and {freezes} freezes in {sessions} sessions".format_map(counts)
        print(f"{name}: {summary}; nothing lost, and only steps in flight were called again", flush=True)


if __name__ == "__main__":
    main()
