"""`python -m tests.formats.waiting FOLDER` stores runs that wait, a schedule, a summary and a LangGraph state."""

import asyncio
import lzma
import sqlite3
import sys
import tempfile
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

from langgraph.graph import START, MessagesState
from langgraph.graph import StateGraph as LangGraph

from plait.agents import LlmAgent, Window
from plait.graph import GraphAgent, LangGraphAgent, StateGraph, interrupt
from plait.runners import Runner
from plait.sessions import SqlSessionService
from plait.testing import Clock, ScriptedModel

STORED_AT = datetime(2030, 1, 1, 12, tzinfo=UTC)
DAY = timedelta(days=1)
FILE = "waiting.sqlite.xz"


async def wait(state, ctx):
    match kind := state["user_input"]:
        case "sleep":
            got = await ctx.sleep(DAY)
        case "signal" | "early signal":
            await ctx.sleep(DAY if kind == "early signal" else 0)
            got = await ctx.wait_for("paid")
        case "deadline":
            got = interrupt({"question": "Pay?"}, deadline=DAY, default={"ok": False})
        case "approver":
            got = interrupt({"question": "Pay?"}, approvers=["role:finance"])
        case _:
            got = len(state["messages"])
    return {"last_response": f"{kind}: {got}"}


def refuse_to_migrate(state, version):
    raise AssertionError(f"The graph's stored version was read as {version}.")


def waiter(sessions):
    graph = StateGraph().add_node("wait", wait).set_entry_point("wait")
    return Runner(
        "waits", GraphAgent("a", graph=graph.compile(version=2, migrate=refuse_to_migrate)), sessions
    )


def talker(sessions, summary):
    model = ScriptedModel(lambda request: f"First I read: {request.contents[0].get_text()[-40:]}")
    window = Window(1000, summarizer=ScriptedModel(lambda request: summary))
    return Runner("window", LlmAgent("a", model=model, window=window), sessions)


class Counted(MessagesState):
    turns: int


def counter(sessions):
    def count(state):
        turns = state.get("turns", 0) + 1
        return {"turns": turns, "messages": [("ai", f"Turn {turns}.")]}

    graph = LangGraph(Counted).add_node(count).add_edge(START, "count").compile()
    return Runner("langgraph", LangGraphAgent("a", graph=graph), sessions)


async def store(path):
    async with SqlSessionService(str(path)) as sessions:
        runner = waiter(sessions)
        for kind in "sleep", "signal", "early signal", "deadline", "approver":
            await runner.run(kind, user_id="u", session_id=kind)
        await runner.signal("paid", {"euros": 3}, user_id="u", session_id="early signal")
        await runner.schedule("daily", "0 9 * * *", "scheduled", user_id="u", session_id="scheduled")
        queued = asyncio.create_task(runner.run("queued", user_id="u", session_id="sleep", if_busy="queue"))
        await asyncio.sleep(2)
        await runner.drain(0)
        queued.cancel()
        talk = talker(sessions, "The stored summary.")
        while "stored summary" not in (await talk.run("More words. " * 10, user_id="u", session_id="s")).text:
            pass
        await counter(sessions).run("Hi", user_id="u", session_id="s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, Clock(STORED_AT):
        asyncio.run(store(Path(scratch, "old.db")))
        with closing(sqlite3.connect(Path(scratch, "old.db"))) as database:
            database.execute("VACUUM INTO ?", [str(Path(scratch, "copy.db"))])
        with Path(sys.argv[1], FILE).open("xb") as file:
            file.write(lzma.compress(Path(scratch, "copy.db").read_bytes()))
