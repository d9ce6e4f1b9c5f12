"""How often automatic recall gives notes for small talk, and gives none for a related question.

    python benchmarks/memory_floor.py [--verbose]

The notes and messages in memory_floor.json were written and labelled by a model. The floor is measured with
no embedder, and with the one that PLAIT_EMBEDDER chooses.
"""

import argparse
import asyncio
import json
from pathlib import Path

from plait.memory import MemoryStore
from plait.tools.memory import RECALL_COUNT

DATA = json.loads(Path(__file__).with_suffix(".json").read_bytes())


async def measure(name, embedder, verbose):
    async with MemoryStore(":memory:", embedder) as store:
        memory = store.for_agent("assistant", "ann")
        label = {(await memory.add(text))["id"]: key for key, text in DATA["notes"].items()}

        async def recalled(message):
            return [label[entry["id"]] for entry in await memory._search_related(message, RECALL_COUNT)]

        print(name)
        for kind in ("small talk", "unrelated"):
            noisy = [(message, found) for message in DATA[kind] if (found := await recalled(message))]
            print(f"  {kind}: {len(noisy)} of {len(DATA[kind])} recall something", *noisy * verbose)
        answers = [(message, note, await recalled(message)) for message, note in DATA["related"]]
        missed = [(message, found) for message, note, found in answers if note not in found]
        nothing = sum(not found for _, found in missed)
        print(
            f"  related: {nothing} of {len(answers)} recall nothing, and {len(missed)} lack their note",
            *missed * verbose,
        )


async def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--verbose", action="store_true", help="list the messages that went wrong")
    options = parser.parse_args()
    await measure("keywords", None, options.verbose)
    await measure("embedder", "auto", options.verbose)


if __name__ == "__main__":
    asyncio.run(main())
