"""What every client must get through: a run streams, pauses, survives a killed server, is answered, and pays once.

async def test_my_client(tmp_path):
    async def ask(url): ...      # Send any message. Give the text that streamed, and what answering needs.
    async def reply(url, paused): ...  # Answer with APPROVAL. Give the final text.
    await survives_a_kill(tmp_path, ask, reply, some_option_of_create_app=True)
"""

import socket
from contextlib import ExitStack

from pydantic import BaseModel

from plait.graph import interrupt
from plait.runners import Runner
from plait.server import create_app, serve
from plait.sessions import SqlSessionService
from tests.support.graphs import agent_of, chain
from tests.support.processes import Log, process
from tests.support.waiting import until

TOKEN = "t"
STREAMED, QUESTION, APPROVAL, ANSWER = "Checking the order.", "Pay 40?", {"ok": True}, "Paid 40."


class Verdict(BaseModel):
    ok: bool


def payment(log):
    async def pay(state, ctx, writer):
        await ctx.once("reserve", lambda: log.add("reserved"))
        if "asked" not in log.lines:
            writer.write_text("Checking ")
            writer.write_text("the order.")
            log.add("asked")
        if not interrupt({"question": QUESTION}, response_schema=Verdict).ok:
            return {"last_response": "Refused."}
        await ctx.once("pay", lambda: log.add("paid"))
        return {"last_response": ANSWER}

    return chain(pay)


async def _serve(folder, port, graph, options):
    sessions = SqlSessionService(str(folder / "sessions.db"))
    runner = Runner("app", agent_of(graph(Log(folder / "effects"))), sessions, lease_seconds=1)
    await serve(create_app(runner, token=TOKEN, **options), port=port, on_ready=Log(folder / "ready").add)


class KillableServer(ExitStack):
    """A server in a process of its own, on SQLite. `graph(log)` must be importable. `options` go to `create_app`."""

    def __init__(self, folder, graph=payment, **options):
        super().__init__()
        self.effects, self._ready = Log(folder / "effects"), Log(folder / "ready")
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self._arguments = f"http://127.0.0.1:{port}", (folder, port, graph, options)

    async def start(self):
        """Start, or start again, at the same address."""
        starts = len(self._ready.lines)
        child = self.enter_context(process(_serve, *self._arguments))
        await until(lambda: len(self._ready.lines) > starts or child.exitcode is not None)
        assert child.exitcode is None, "The server did not start."

    def kill(self):
        self.close()


async def survives_a_kill(folder, ask, reply, **options):
    with KillableServer(folder, **options) as server:
        await server.start()
        streamed, paused = await ask(server.url)
        assert STREAMED in streamed
        assert server.effects.lines == ["reserved", "asked"]
        server.kill()
        await server.start()
        assert await reply(server.url, paused) == ANSWER
        assert server.effects.lines == ["reserved", "asked", "paid"]
