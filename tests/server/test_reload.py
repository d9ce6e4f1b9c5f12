"""`plait serve --reload` as a process."""

import asyncio
import os
import re
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.server.harness import Client
from tests.support.waiting import until

AGENT = """
from plait.graph import GraphAgent, State, StateGraph, interrupt
from words import WORD

async def reply(state):
    return {"last_response": WORD + (interrupt("Sure?")["mark"] if state["user_input"] == "ask" else "")}

root_agent = GraphAgent("served", graph=StateGraph(State).add_node("reply", reply).set_entry_point("reply").compile())
"""


class Reloader:
    def __init__(self, folder):
        self.words, self._log = folder / "words.py", folder / "log"
        (folder / "agent.py").write_text(AGENT)
        self._folder, self._children = folder, []

    def start(self, *options):
        env = {name: value for name, value in os.environ.items() if not name.startswith(("OTEL_", "PLAIT_"))}
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        command = [sys.executable, "-m", "plait", "serve", "agent.py", "--port=0", "--reload", *options]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, cwd=self._folder, env=env, stdout=log, stderr=log)

    @property
    def output(self):
        return self._log.read_text()

    async def prints(self, text, times=1):
        await until(lambda: self.output.count(text) >= times or self.process.poll() is not None)
        assert self.process.poll() is None, self.output
        self._children = psutil.Process(self.process.pid).children(recursive=True)
        return re.search(r"http://\S+", self.output)

    def has_children(self):
        for child in self._children:
            with suppress(psutil.NoSuchProcess):
                if child.is_running() and child.status() != psutil.STATUS_ZOMBIE:
                    return True
        return False


@pytest.fixture
def reloader(tmp_path):
    yield (made := Reloader(tmp_path))
    made.process.kill()
    made.process.wait()


async def test_an_edit_is_served_and_a_broken_one_leaves_the_server_up(reloader):
    reloader.words.write_text("WORD = 'one'")
    written = reloader.words.stat().st_mtime
    reloader.start()
    async with Client((await reloader.prints("Serving served"))[0]) as client:
        [question] = (await client.say("ask")).json()["interrupts"]

        # With the size and the second of the first version, whose bytecode Python would take.
        (draft := reloader.words.with_suffix(".draft")).write_text("WORD = 'two'")
        os.utime(draft, (written, written))
        draft.replace(reloader.words)
        await reloader.prints("Serving served", 2)
        assert (await client.answer(question["id"], {"mark": "!"})).json()["text"] == "two!"

        reloader.words.write_text("WORD = (")
        await reloader.prints("stays as it was")
        assert "words.py, line 1): SyntaxError" in reloader.output
        assert (await client.say()).json()["text"] == "two"
    # The database's files, which the runs have changed, caused no reload.
    assert set(re.findall("since (.*) changed", reloader.output)) == {"words.py"}
    reloader.process.terminate()
    assert await asyncio.to_thread(reloader.process.wait) == 0
    assert "Traceback" not in reloader.output
    await until(lambda: not reloader.has_children())


async def test_a_file_that_is_broken_from_the_start_is_served_once_it_is_mended(reloader):
    reloader.words.write_text("raise SystemExit('a secret')")
    reloader.start("--a2a", "--mcp", "--agents-may-answer")
    async with Client((await reloader.prints("Waiting for a change"))[0]) as client:
        assert "agent.py could not be imported (words.py, line 1)" in reloader.output
        refused = await client.say()
        assert (refused.status_code, "secret" in refused.text) == (503, False)
        reloader.words.write_text("WORD = 'mended'")
        await reloader.prints("Serving served")
        assert (await client.say()).json()["text"] == "mended"
        assert (await client.read("/.well-known/agent-card.json"))["name"] == "served"
        accept = {"Accept": "application/json, text/event-stream"}
        listing = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
        assert "served_answer" in (await client.post("/v1/users/u/mcp", json=listing, headers=accept)).text
    assert reloader.has_children()
    reloader.process.kill()
    await until(lambda: not reloader.has_children())
