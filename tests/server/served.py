"""The agent that the tests of `plait serve` run. Files in the working directory steer it."""

import asyncio
import sys
from pathlib import Path

from plait.graph import GraphAgent, State, StateGraph, interrupt
from plait.server import FrontEnd


def note(state, node):
    with Path(f"{state['user_input']}.log").open("a") as log:
        print(node, file=log)


async def leave():
    sys.exit(3)


async def first(state):
    note(state, "first")
    if state["user_input"] == "exit":
        await asyncio.gather(leave())


async def wait(state):
    note(state, "wait")
    while Path(f"{state['user_input']}.hold").exists():
        await asyncio.sleep(0.02)


async def last(state):
    verdict = interrupt("Sure?")["verdict"] if state["user_input"] == "ask" else "done"
    note(state, "last")
    return {"last_response": verdict}


graph = StateGraph(State).add_node("first", first).add_node("wait", wait).add_node("last", last)
graph.set_entry_point("first").add_edge("first", "wait").add_edge("wait", "last")
root_agent = GraphAgent("served", graph=graph.compile())
front_end = FrontEnd(state=["last_response"])
