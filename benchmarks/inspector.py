"""The bytes that the inspector loads to open a session of 10,000 turns, against one of 100.

    python -m benchmarks.inspector

An agent with a scripted model makes each session on SQLite. Chromium opens it with the State tab, and waits for
the last reply in the chat and in the state. The server counts the bodies of its API's replies, streams included,
once for each address, since the page polls. The page's own files are the same for both and are left out.
Exits with 1 if the ratio is over the limit.
"""

import asyncio
import sys
import tempfile
from collections import Counter

from plait.agents import LlmAgent, Window
from plait.sessions import SqlSessionService
from plait.testing import ScriptedModel
from tests.server.harness import Servers
from tests.server.inspector_browser import Person, chromium

SHORT, LONG = 100, 10_000
LIMIT = 2.0


class ByteCounter:
    """Wraps an app, and keeps the size of its largest reply at each address of the API."""

    def __init__(self):
        self.sizes = Counter()

    def around(self, app):
        async def counted(scope, receive, send):
            address, size = (scope.get("path", ""), scope.get("query_string")), 0

            async def count(message):
                nonlocal size
                size += len(message.get("body", b""))
                if address[0].startswith("/v1/"):
                    self.sizes[address] = max(self.sizes[address], size)
                await send(message)

            await app(scope, receive, count)

        return counted


async def bytes_to_open(turns, folder):
    model = ScriptedModel(lambda request: f"You asked: {request.contents[-1].get_text()}", record=False)
    agent, counter = LlmAgent("desk", model=model, window=Window(1000)), ByteCounter()
    async with Servers() as servers:
        client = await servers.start(agent, SqlSessionService(f"{folder}/{turns}.db"), around=counter.around)
        for number in range(1, turns + 1):
            await client.runner.run(f"Where is order {number}?", user_id="u", session_id="s")
        async with chromium() as browser, Person(await browser.new_page(), "u") as person:
            await person.open(client, tab="state")
            for panel in (person.chat, person.details):
                await person.sees(f"You asked: Where is order {turns}?", panel)
    assert not person.faults, person.faults
    return counter.sizes.total()


async def main():
    with tempfile.TemporaryDirectory() as folder:
        short, long = [await bytes_to_open(turns, folder) for turns in (SHORT, LONG)]
    print(f"{SHORT:,} turns: {short:,} bytes. {LONG:,} turns: {long:,} bytes.")
    print(f"Ratio: {long / short:.2f}, where the limit is {LIMIT}.")
    return long / short > LIMIT


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
