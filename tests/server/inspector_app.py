"""The graph that the inspector's tests serve. A message's first word picks the branch."""

import asyncio
import sys
from collections import Counter
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from plait.agents import LlmAgent
from plait.graph import END, GraphAgent, NodeConfig, Send, State, StateGraph, append_list, interrupt
from plait.testing import ScriptedModel, tool_call
from plait.tools import FunctionTool
from plait.types import Part

# As without the `local` extra: memory is searched by keywords, and no model is loaded.
sys.modules["fastembed"] = None

MARKUP = '<img src=x onerror="document.title=`hacked`"><b id=injected>bold</b>'
attempts = Counter()


class Desk(State):
    topic: str
    tone: str
    count: int


class Research(State):
    findings: Annotated[list, append_list]


class Shipping(BaseModel):
    street: str
    parcels: int = Field(ge=1, le=9, description="How many boxes")
    speed: Literal["standard", "express"] = "standard"
    insured: bool = False


class Paced(ScriptedModel):
    """Leaves time between words, and never gets past the word "forever"."""

    async def generate(self, request):
        async for response in super().generate(request):
            yield response
            if response.partial:
                await asyncio.sleep(3600 if "forever" in response.content.get_text() else 0.02)


def lookup_order(order: str):
    return {"order": order, "total": 42}


def issue_refund(order: str, amount: int):
    return {"refunded": amount}


def quote(text: str):
    return {text: text}


def refund_reply(request):
    results = {r.name: r.response for r in request.contents[-1].get_function_responses()}
    if not results:
        return tool_call("lookup_order", order="A-17")
    if "lookup_order" in results:
        return tool_call("issue_refund", order="A-17", amount=42)
    if "remember" in results:
        return "Your refund is on its way."
    if "error" in results["issue_refund"]:
        return f"No refund. {results['issue_refund']['error']}"
    return tool_call(
        "remember", content=f"Order A-17 was refunded {results['issue_refund']['refunded']} euros."
    )


def markup_reply(request):
    if request.contents[-1].get_function_responses():
        return [Part(text=MARKUP, thought=True), MARKUP]
    return [tool_call("quote", text=MARKUP), tool_call("remember", content=MARKUP)]


async def triage(state):
    return {"topic": state["user_input"].split()[0], "tone": "plain"}


async def greet(state):
    return {"last_response": f"Hello, in a {state['tone']} tone."}


async def plan(state):
    return {}


async def search(source):
    return {"findings": [source]}


async def review(state):
    return {
        "findings": [interrupt({"title": "Publish the report?", "options": ["publish", "hold"]})["status"]]
    }


async def flaky(state, ctx):
    attempts[ctx.session_id] += 1
    if attempts[ctx.session_id] == 1:
        raise RuntimeError("the warehouse is offline")
    return {"last_response": "The warehouse is back."}


async def ship(state):
    shipping = interrupt({"title": "Where to?"}, response_schema=Shipping)
    return {"last_response": f"Shipping: {shipping!r}"}


async def ask(state):
    return {"last_response": f"Heard: {interrupt('Anything to add?')}"}


async def count(state, writer):
    for number in range(40):
        writer.write_text(f"Line {state.get('count', 0)}.{number}", partial=False)
    return {"count": state.get("count", 0) + 1}


async def confirm(state):
    interrupt({"title": MARKUP, MARKUP: MARKUP, "options": [MARKUP]})
    raise ValueError(MARKUP)


def research():
    graph = StateGraph(Research)
    graph.add_node("plan", plan).add_node("search", search).add_node("review", review)
    graph.add_agent_node("write", LlmAgent("writer", model=Paced(lambda _: "Three sources agree.")))
    graph.set_entry_point("plan").add_edge("search", "review").add_edge("review", "write")
    graph.add_conditional_edges("plan", lambda _: [Send("search", name) for name in "abc"], ["search"])
    return GraphAgent("researcher", graph=graph.compile())


def desk():
    graph = StateGraph(Desk)
    for node in (triage, greet, flaky, ship, ask, count):
        graph.add_node(node.__name__, node)
    tools = [lookup_order, FunctionTool(issue_refund, require_approval=True)]
    graph.add_llm_node("refund", Paced(refund_reply), "You handle refunds.", tools, memory=True)
    graph.add_agent_node("research", research())
    graph.add_llm_node("pro", Paced(lambda _: "Tea is calm and cheap and warm."))
    graph.add_llm_node("con", Paced(lambda _: "Coffee is quick and strong and bitter."))
    graph.add_llm_node("slow", Paced(lambda _: "This will take forever and a day."))
    graph.add_llm_node("markup", Paced(markup_reply), MARKUP, [quote], memory=True)
    graph.add_node("<i>confirm", confirm, config=NodeConfig(description=MARKUP))
    graph.set_entry_point("triage").add_edge("markup", "<i>confirm")
    branches = ["greet", "flaky", "ship", "ask", "count", "refund", "research", "slow", "markup"]

    def route(state):
        if state["topic"] == "debate":
            return ["pro", "con"]
        return state["topic"] if state["topic"] in branches else "greet"

    graph.add_conditional_edges("triage", route, [*branches, "pro", "con"])
    graph.add_conditional_edges("count", lambda state: state["count"] % 10 > 0, {True: "count", False: END})
    return GraphAgent("desk", graph=graph.compile())


root_agent = desk()
