"""Two turns of a graph with parallel branches, Sends, a nested graph, tools, approvals and loops of `ctx.once`."""

import asyncio
import json
import operator
import os
import random
import signal
import sys
import threading
from functools import partial
from typing import Annotated

from plait.errors import LeaseLost, RunFailed, SessionBusy
from plait.graph import Command, Send, State, StateGraph, append_list, interrupt
from plait.runners import Runner, answer
from plait.sessions import session_service
from plait.testing import ScriptedModel
from plait.tools import FunctionTool
from plait.types import FunctionCall
from tests.support.graphs import agent_of, link

TURNS = 2
LEASE_SECONDS = 0.2
# The exit code of a process that was frozen and woken. It only ends the run that it was in.
WOKEN = 3


class Books(State):
    log: Annotated[list[str], append_list]
    total: Annotated[int, operator.add]


def build(note):
    """`note` is told what "ran", with its kind and idempotency key, and which `once` actions are "done"."""

    async def work(turn, name, kind="node", ctx=None):
        note("ran", f"{turn} {name}", kind, ctx and ctx.idempotency_key)
        await asyncio.sleep(random.uniform(0, 0.004))
        return {"log": [f"{turn} {name}"], "total": 1}

    async def instalments(ctx, name):
        paid = []
        for number in range(3):
            step = f"{name} part {number}"
            paid += (await ctx.once("pay", partial(work, ctx.user_input, step, "once", ctx)))["log"]
            note("done", f"{ctx.user_input} {step}")
        return paid

    def node(name, asks=False):
        async def action(state, writer, ctx):
            writer.write_text(f"{name} is at work", partial=False)
            update = await work(state["user_input"], name)
            if name in ("review", "audit"):
                update["log"] += await instalments(ctx, name)
            if asks:
                update["log"].append(interrupt({"title": name})["status"])
            return update | {"last_response": f"{state['total']} before {name}"}

        return action

    async def spread(state):
        update = await work(turn := state["user_input"], "spread")
        return Command(update=update, goto=[Send("item", (turn, number)) for number in range(3)])

    async def item(sent):
        return await work(sent[0], f"item|{sent[1]}")

    def tool(name, **options):
        async def action(ctx):
            await work(ctx.user_input, name, "tool", ctx)
            return await instalments(ctx, name) if name == "file" else name

        return FunctionTool(action, name=name, **options)

    async def model(request):
        turn = request.instruction
        calls = sum(
            len(m.get_function_calls()) for m in request.contents if turn in str(m.get_function_calls())
        )
        await work(turn, f"model {(calls + 2) // 3}", "model")
        names = {0: ["look", "pay", "file"], 3: ["mail"]}.get(calls, [])
        return [FunctionCall(id=f"{turn} {name}", name=name) for name in names] or f"All done in {turn}"

    inner = StateGraph(Books)
    for name in ("draft", "review", "sign"):
        inner.add_node(name, node(name, asks=name == "review"))
    graph = StateGraph(Books).add_node("spread", spread).add_node("item", item)
    tools = [tool("look"), tool("pay", require_approval=True), tool("file"), tool("mail")]
    graph.add_llm_node("clerk", ScriptedModel(model), "{user_input}", tools, tool_parallel=True)
    graph.add_agent_node("contract", agent_of(link(inner, "draft", "review", "sign"), "contract"))
    for name in ("audit", "archive", "close"):
        graph.add_node(name, node(name, asks=name == "archive"))
    for name in ("clerk", "contract", "audit"):
        graph.add_edge("spread", name)
    graph.add_conditional_edges("audit", lambda state: "archive", ["archive"])
    return agent_of(
        graph.set_entry_point("spread").add_edge(["item", "clerk", "contract", "archive"], "close")
    )


async def carry_on(url, session_id, log, fault, fatal_tick, delay):
    """Take the session to its end from wherever it is. Get the signal `fault` soon after the given sign of life."""
    ticks, woken = 0, threading.Event()
    signal.signal(signal.SIGCONT, lambda *_: woken.set())

    def note(*facts):
        nonlocal ticks
        log.add(json.dumps([os.getpid(), *facts]))
        ticks += 1
        if ticks == fatal_tick:
            killer = threading.Timer(delay, os.kill, (os.getpid(), fault))
            killer.daemon = True
            killer.start()

    ids = {"user_id": "u", "session_id": session_id}
    async with session_service(url) as service:
        runner = Runner("chaos", build(note), service, lease_seconds=LEASE_SECONDS)
        while not woken.is_set():
            session = await service.get_session(app_name="chaos", **ids, events=False)
            status = session.status if session else "new"
            turn = 0 if status == "new" else int(session.invocation_id.removeprefix("turn"))
            if status == "completed" and turn == TURNS:
                return
            if status in ("new", "completed"):
                stream = runner.run_async(
                    **ids, new_message=f"turn{turn + 1}", invocation_id=f"turn{turn + 1}"
                )
            elif status == "paused":
                question = min(session.interrupts, key=lambda question: question.payload["title"])
                stream = runner.run_async(**ids, new_message=answer({question.id: {"status": "approved"}}))
            elif status == "stalled":
                stream = runner.resume_async(**ids)
            else:
                assert status == "running", session.error
                await asyncio.sleep(0.02)
                continue
            try:
                async for event in stream:
                    if event.seq:
                        note("saw", event.id)
            except SessionBusy as busy:
                await asyncio.sleep(busy.retry_after)
            except (LeaseLost, RunFailed) as error:
                if not (woken.is_set() and isinstance(getattr(error, "cause", error), LeaseLost)):
                    raise
            note("left")
    sys.exit(WOKEN)
