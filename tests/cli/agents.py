"""The agents that the command line's tests run. Nodes leave files in the working directory."""

import asyncio
import dataclasses
import datetime
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from plait.agents import LlmAgent
from plait.graph import GraphAgent, Send, State, StateGraph, interrupt
from plait.models import LlmResponse, Model, default_model
from plait.testing import ScriptedModel, tool_call
from plait.tools import FunctionTool
from plait.types import as_content

ODD_CHOICE = """it's "$HOME" & `more`"""


def chain(*nodes, state=State):
    graph = StateGraph(state)
    for before, node in zip((None, *nodes), nodes, strict=False):
        graph.add_node(node.__name__, node)
        graph.add_edge(before.__name__, node.__name__) if before else graph.set_entry_point(node.__name__)
    return GraphAgent("desk", graph=graph.compile())


def fan_out(graph, *names):
    for name in names:
        graph.add_edge("__start__", name)
    return GraphAgent("desk", graph=graph.compile())


class Paced(ScriptedModel):
    async def generate(self, request):
        async for response in super().generate(request):
            await asyncio.sleep(0.005)
            yield response


def repeat(request):
    parts = request.contents[-1].parts
    heard = [part.text or f"<{part.inline_data.mime_type} {part.inline_data.data!r}>" for part in parts]
    return f"Heard {len(request.contents)}: {' '.join(heard)}"


root_agent = LlmAgent("echo", model=ScriptedModel(repeat))


def served():
    return LlmAgent("served", model=default_model())


def refund():
    async def approve(state, writer):
        writer.write_text("Checking ")
        writer.write_text("the order.")
        answer = interrupt({"title": "Refund $40?", "order": "A-1", "options": ["approved", ODD_CHOICE]})
        return {"last_response": f"Decision: {answer['status']}"}

    return chain(approve)


class Payment(BaseModel):
    amount: float = Field(gt=0)
    how: Literal["card", "cash"]


def form():
    async def ask(state):
        return {"last_response": f"Paying {interrupt('How much?', response_schema=Payment)}"}

    return chain(ask)


def two_questions():
    graph = StateGraph(State)
    for name in ("left", "right"):

        async def ask(state, name=name):
            return {"node_responses": {name: interrupt(f"Go {name}?")}}

        graph.add_node(name, ask)
    return fan_out(graph, "left", "right")


def guarded():
    def pay(amount: int) -> str:
        """Pay."""
        return f"paid {amount}"

    def reply(request):
        results = request.contents[-1].get_function_responses()
        return f"Result: {results[0].response['result']}" if results else tool_call("pay", amount=40)

    return LlmAgent("desk", model=ScriptedModel(reply), tools=[FunctionTool(pay, require_approval=True)])


def parallel():
    graph = StateGraph(State)
    graph.add_llm_node("north", Paced(["n1 n2 n3 n4"]), "Talk.")
    graph.add_llm_node("south", Paced(["s1 s2 s3 s4"]), "Talk.")
    return fan_out(graph, "north", "south")


def mapped():
    async def split(state):
        return {}

    graph = StateGraph(State).add_node("split", split).set_entry_point("split")
    graph.add_llm_node("each", Paced(lambda request: f"{request.contents[-1].get_text()} " * 4), "Talk.")
    graph.add_conditional_edges("split", lambda state: [Send("each", {"user_input": x}) for x in "abc"])
    return GraphAgent("desk", graph=graph.compile())


def retried():
    class Retrying(Model):
        model_name = "retrying"

        async def generate(self, request):
            yield LlmResponse(content=as_content("It is fo", "model"), partial=True)
            yield LlmResponse(content=as_content("Five it is.", "model"))

    return LlmAgent("desk", model=Retrying())


def truncated():
    reply = LlmResponse(content=as_content("It began", "model"), finish_reason="max_tokens")
    return LlmAgent("desk", model=ScriptedModel([reply]))


def flaky():
    """Its second node does what the file `trouble` says."""

    async def first(state):
        with Path("first.log").open("a") as log:
            log.write("ran\n")

    async def second(state, writer):
        trouble = Path("trouble").read_text() if Path("trouble").exists() else None
        if trouble == "raise":
            password = "hunter" + "2"
            raise KeyError(len(password))
        if trouble == "hang":
            writer.write_text("Hanging\n")
            await asyncio.sleep(60)
        return {"last_response": "Recovered"}

    return chain(first, second)


def quitting():
    async def leave(state):
        sys.exit(0)

    return chain(leave)


def odd_choices():
    async def pick(state):
        return {"last_response": repr(interrupt({"options": ["a\n2) b", "", 7]})["status"])}

    return chain(pick)


@dataclasses.dataclass
class Point:
    x: int


class OddState(State):
    odd: dict[Any, Any]
    point: Point


def noisy():
    print("noise from loading")

    async def shout(state):
        print("noise from print")
        os.write(1, b"noise from a descriptor\n")
        subprocess.run([sys.executable, "-S", "-c", "print('noise from a child')"], check=True)
        odd = {
            1: b"\0\1",
            (2, 3): {4},
            "nan": float("nan"),
            "half": "\ud800",
            "on": datetime.date(2030, 1, 2),
        }
        return {"odd": odd, "point": Point(1), "last_response": "Done"}

    return chain(shout, state=OddState)


def remembering():
    async def keep(state, memory):
        return {"last_response": f"Earlier: {len((await memory.list())['items'])}"}

    return chain(keep)


def stuck():
    def wait():
        print("Waiting", flush=True)
        threading.Event().wait(60)

    return LlmAgent("stuck", model=ScriptedModel([tool_call("wait")]), tools=[wait])


class Transfer(BaseModel):
    euros: int


async def hold(state, ctx):
    word, heard = state["user_input"], None
    if word == "bank":
        heard = (await ctx.wait_for("paid", timeout=3600, schema=Transfer)).euros
    elif word == "ping":
        heard = await ctx.wait_for("ping")
    elif word in ("nap", "nightmare"):
        await ctx.sleep(datetime.timedelta(days=7))
    elif word == "approve":
        heard = interrupt({"title": "Pay?", "options": ["yes"]}, approvers=["mia", "role:finance"])["status"]
    elif word == "deadline":
        heard = interrupt("Sure?", deadline=datetime.timedelta(seconds=60), default={"value": "lapsed"})[
            "value"
        ]
    elif word == "forever":
        await ctx.sleep_until(datetime.datetime.max.replace(tzinfo=datetime.UTC))
    if word == "nightmare":
        raise RuntimeError("woke up badly")
    return {"last_response": f"{word}: {heard}"}


patient = chain(hold)
