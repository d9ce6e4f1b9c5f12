"""The program whose recordings are kept here. `python -m tests.formats.recorded FILE` writes a new one."""

import asyncio
import sys
from contextlib import suppress
from datetime import date
from decimal import Decimal

from plait.errors import RunFailed
from plait.evals import Recording
from plait.graph import GraphAgent, StateGraph
from plait.memory import MemoryStore
from plait.runners import Runner, answer
from plait.sessions import InMemorySessionService
from plait.testing import ScriptedModel, tool_call
from plait.tools import FunctionTool

IDS = {"user_id": "u1", "session_id": "s1"}


def build(outside, replies=()):
    """`outside(name)` stands for each effect."""

    async def look_up(state, ctx):
        order = await ctx.once("order", lambda: outside(state["user_input"]))
        await ctx.memory.add(f"Ordered on {order['day']}.")
        return {"node_responses": {"look_up": order}}

    async def refund(euros: int):
        return outside("refund")

    async def close(state, ctx):
        bank = await ctx.wait_for("bank", timeout=3600)
        return {"last_response": f"{state['last_response']} {bank} {state['node_responses']['look_up']}"}

    graph = StateGraph().add_node("look_up", look_up).add_node("close", close).set_entry_point("look_up")
    graph.add_llm_node(
        "clerk", ScriptedModel(replies), "Be kind.", [FunctionTool(refund, require_approval=True)]
    )
    graph.add_edge("look_up", "clerk").add_edge("clerk", "close")
    return GraphAgent("desk", graph=graph.compile())


def shop(name):
    if name == "Refund my hat.":
        raise KeyError(7)
    return "paid" if name == "refund" else {"day": date(2026, 3, 1), "price": Decimal("89.90"), "$": (b"\0",)}


async def write(path):
    sessions, replies = InMemorySessionService(), [tool_call("refund", euros=90), "Refunded.", "Any time."]
    async with MemoryStore(":memory:", embedder=None) as memory:
        runner = Runner("shop", build(shop, replies), sessions, memory)
        [asked] = (await runner.run("Refund my boots.", **IDS)).interrupts
        await runner.run(answer({asked.id: {"status": "approved", "args": {"euros": 45}}}), **IDS)
        await runner.signal("bank", "Booked.", **IDS)
        await runner.run_due()
        with suppress(RunFailed):
            await runner.run("Refund my hat.", **IDS)
        await runner.run("Thanks.", **IDS)
    (await Recording.of(sessions, app_name="shop", **IDS)).save(path)


if __name__ == "__main__":
    asyncio.run(write(sys.argv[1]))
