"""`python -m tests.formats.store_workflows FOLDER` stores what a fleet leaves, with the Plait that is imported.

`fleet.sqlite.xz` gets a paused session, one with a deadline, and one whose worker was killed while a second
message was queued. `workflows.json.xz` gets the history of each one's workflow, and of one that was taken over.
"""

import asyncio
import json
import lzma
import re
import socket
import sqlite3
import sys
import tempfile
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from typing import Annotated

from plait.graph import GraphAgent, State, StateGraph, append_list, interrupt
from plait.runners import Runner
from plait.sessions import SqlSessionService
from plait.workers import Fleet, Worker
from tests.support.processes import Log, process, until

APP = "fleet"


class Orders(State):
    done: Annotated[list, append_list]


def build(log, hang=False):
    async def reserve(state):
        log.add(f"reserve {state['user_input']}")

    async def ship(state, ctx):
        order = state["user_input"]
        if order == "paused":
            interrupt("Ship?")
        if order == "deadline":
            interrupt("Ship?", deadline=timedelta(days=36500), default={"ok": False})
        log.add(f"ship {order}")
        if hang:
            await asyncio.Event().wait()
        return {"done": [order], "last_response": f"Shipped {order}."}

    graph = StateGraph(Orders).add_node("reserve", reserve).add_node("ship", ship)
    return GraphAgent(APP, graph=graph.set_entry_point("reserve").add_edge("reserve", "ship").compile())


async def work(path, address, log, hang):
    async with Worker(Runner(APP, build(log, hang), SqlSessionService(path), lease_seconds=3), address):
        await asyncio.Event().wait()


async def main(folder, target, address):
    from temporalio.client import Client

    path, log = str(folder / "fleet.db"), Log(folder / "log")
    sessions = SqlSessionService(path)
    fleet = Fleet(Runner(APP, build(log), sessions, lease_seconds=3), address)

    def send(order, session_id=None, **options):
        return fleet.send(
            order, user_id="u", session_id=session_id or order, idempotency_key=order, **options
        )

    with process(work, path, address, log, True):
        for order in ("paused", "deadline"):
            await (await send(order)).result()
        taken_over = await send("taken over")
        await until(lambda: "ship taken over" in log.lines)
    with process(work, path, address, log, False):
        await taken_over.result()
    with process(work, path, address, log, True):
        await send("stalled")
        await until(lambda: "ship stalled" in log.lines)
        await send("queued", "stalled", queue=True)
    await until(lambda: sessions.list_sessions(status="stalled"))

    temporal = await Client.connect(address)
    histories = [history.to_json_dict() async for history in temporal.list_workflows().map_histories()]
    with closing(sqlite3.connect(path)) as database:
        database.execute("VACUUM INTO ?", [str(folder / "copy.db")])
    with lzma.open(target / "fleet.sqlite.xz", "xb") as file:
        file.write((folder / "copy.db").read_bytes())
    with lzma.open(target / "workflows.json.xz", "xt") as file:
        # Temporal names each client after its process and machine.
        file.write(re.sub(rf"\d+@{re.escape(socket.gethostname())}", "client", json.dumps(histories)))


if __name__ == "__main__":
    # A worker's process finds `work` by this module's name.
    from tests.formats import store_workflows
    from tests.support.servers import Temporal

    with tempfile.TemporaryDirectory() as scratch, Temporal() as server:
        asyncio.run(store_workflows.main(Path(scratch), Path(sys.argv[1]), server.address))
