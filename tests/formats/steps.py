"""Graphs that stop inside each kind of step. `store_steps.py` stores their runs, and `test_steps.py` resumes them.

A case is a kind of step, a place for it, and a way to stop. Every call to the outside is logged with its
idempotency key. The call named `held` is the one in flight: a stalled run was killed in it, and a paused run
interrupts in it. Each result is stamped `old` or `new`, so an answer shows which results came from storage.

The stored runs depend on the names and the order of everything here. Add kinds, and change none.
"""

import asyncio
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from langchain_core.documents import Document
from langchain_core.runnables import RunnableLambda
from pydantic import BaseModel

from plait.agents import LlmAgent
from plait.code_executors import BaseCodeExecutor, CodeResult
from plait.graph import GraphAgent, NodeCallbacks, Send, State, StateGraph, append_list, interrupt
from plait.knowledge import LangchainKnowledgeSearchTool
from plait.runners import Runner, answer
from plait.testing import ScriptedModel, tool_call
from plait.tools import FunctionTool, McpStdioServerParameters, MCPToolset

APP = "steps"
NOTE = "The customer orders boots."
KINDS = {}


@dataclass
class World:
    """What is outside one case's run."""

    case: str
    stamp: str
    folder: Path

    @property
    def ids(self):
        return {"user_id": self.case, "session_id": "s"}

    @property
    def log(self):
        return self.folder / f"{self.case}.{self.stamp}"

    @property
    def calls(self):
        return sorted(map(json.loads, self.log.read_text().splitlines())) if self.log.exists() else []

    async def call(self, name, ctx=None):
        with self.log.open("a") as file:
            print(json.dumps([name, ctx.idempotency_key if ctx else ""]), file=file)
        if name == "held" and self.case.endswith("paused"):
            interrupt({"title": "Go on?"})
        elif name == "held" and self.stamp == "old":
            await asyncio.Event().wait()
        return f"{name}={self.stamp}"

    def model(self, *rounds, last="last reply"):
        """A model that makes these tool calls, a round at a time, and then answers with all that it was told."""

        async def reply(request):
            done = [found for message in request.contents if (found := message.get_function_responses())]
            if len(done) < len(rounds):
                await self.call(f"reply {len(done)}")
                return rounds[len(done)]
            said = [result.response for found in done for result in found if result.name != "remember"]
            recalled = any(NOTE in message.get_text() for message in request.contents)
            return f"{await self.call(last)} {json.dumps(said)}{' recalled' * recalled}"

        return ScriptedModel(reply)

    def tool(self, **options):
        async def charge(ctx, what: str):
            return await self.call(what, ctx)

        return FunctionTool(charge, **options)

    def till(self, **options):
        arguments = ["-IS", str(Path(__file__).with_name("till.py")), str(self.log), self.stamp]
        return MCPToolset(McpStdioServerParameters(command=sys.executable, args=arguments), **options)

    def held_afterwards(self):
        """Callbacks that stop a node when its own work is done."""

        async def after(ctx, state, result, error):
            await self.call("held")

        callbacks = NodeCallbacks()
        callbacks.register_after_node(after)
        return callbacks


def kind(*stops):
    """Registers a function that adds the node `name` to a graph. It returns the entry point, if that is another."""

    def register(add):
        KINDS[add.__name__] = add, stops or ("paused", "stalled")
        return add

    return register


def charge(what):
    return tool_call("charge", what=what)


def says(name, *results):
    return {"last_response": " ".join(results), "node_responses": {name: " ".join(results)}}


def once(world, ctx, what, name=None):
    return ctx.once(name or what, lambda: world.call(what, ctx))


@kind("stalled")
def first_model_call(graph, name, world):
    graph.add_llm_node(name, world.model(last="held"))


@kind("stalled")
def second_model_call(graph, name, world):
    graph.add_llm_node(name, world.model(charge("first"), last="held"), tools=[world.tool()])


@kind()
def finished_model_call(graph, name, world):
    graph.add_llm_node(name, world.model(), callbacks=world.held_afterwards())


@kind()
def second_tool_call(graph, name, world):
    model = world.model([charge("first"), charge("held"), charge("third")], charge("fourth"))
    graph.add_llm_node(name, model, tools=[world.tool()])


@kind()
def parallel_tool_call(graph, name, world):
    model = world.model([charge("held"), charge("second")])
    graph.add_llm_node(name, model, tools=[world.tool()], tool_parallel=True)


@kind("paused")
def tool_approval(graph, name, world):
    graph.add_llm_node(name, world.model(charge("first")), tools=[world.tool(require_approval=True)])


@kind("stalled")
def approved_tool_call(graph, name, world):
    graph.add_llm_node(name, world.model(charge("held")), tools=[world.tool(require_approval=True)])


@kind()
def first_once(graph, name, world):
    async def node(state, ctx):
        return says(name, await once(world, ctx, "held"), await once(world, ctx, "second"))

    graph.add_node(name, node)


@kind()
def second_once(graph, name, world):
    async def node(state, ctx):
        return says(name, *[await once(world, ctx, what) for what in ("first", "held", "third")])

    graph.add_node(name, node)


@kind()
def loop_of_onces(graph, name, world):
    async def node(state, ctx):
        return says(name, *[await once(world, ctx, what, "pay") for what in ("a", "b", "held", "d")])

    graph.add_node(name, node)


@kind()
def once_in_once(graph, name, world):
    async def node(state, ctx):
        async def both():
            return [await once(world, ctx, what, "pay") for what in ("b", "held")]

        first = await once(world, ctx, "a")
        return says(name, first, *await ctx.once("both", both), await once(world, ctx, "d"))

    graph.add_node(name, node)


@kind()
def between_onces(graph, name, world):
    async def node(state, ctx):
        first = await once(world, ctx, "first", "pay")
        return says(name, first, await world.call("held", ctx), await once(world, ctx, "third", "pay"))

    graph.add_node(name, node)


@kind()
def once_in_tool(graph, name, world):
    async def settle(ctx):
        return [await once(world, ctx, what) for what in ("first", "held", "third")]

    graph.add_llm_node(name, world.model(tool_call("settle")), tools=[settle])


@kind()
def agent_in_once(graph, name, world):
    child = LlmAgent("child", model=world.model(charge("second"), charge("held")), tools=[world.tool()])

    async def node(state, ctx):
        async def ask():
            return [event.get_text() async for event in child.run_async(ctx)]

        return says(name, await once(world, ctx, "first"), *await ctx.once("ask", ask))

    graph.add_node(name, node)


class Executor(BaseCodeExecutor):
    def __init__(self, world):
        self.world = world

    async def execute(self, code, language, stdin=""):
        return CodeResult(await self.world.call(code), "", 0)


@kind("stalled")
def code_node(graph, name, world):
    graph.add_code_node(name, Executor(world), "held")


@kind()
def finished_code_node(graph, name, world):
    graph.add_code_node(name, Executor(world), "script", callbacks=world.held_afterwards())


def add_mcp_node(graph, name, toolset, what, **options):
    async def arguments(state):
        return {"node_responses": {f"{name}_args": {"what": what}}}

    graph.add_node(f"{name}_args", arguments).add_edge(f"{name}_args", name)
    graph.add_mcp_node(name, toolset, "charge", f"{name}_args", **options)
    return f"{name}_args"


@kind("stalled")
def mcp_node(graph, name, world):
    return add_mcp_node(graph, name, world.till(), "held")


@kind()
def finished_mcp_node(graph, name, world):
    return add_mcp_node(graph, name, world.till(), "first", callbacks=world.held_afterwards())


@kind("paused")
def mcp_node_approval(graph, name, world):
    return add_mcp_node(graph, name, world.till(require_approval=True), "first")


@kind("stalled")
def approved_mcp_node(graph, name, world):
    return add_mcp_node(graph, name, world.till(require_approval=True), "held")


@kind("stalled")
def second_mcp_tool_call(graph, name, world):
    graph.add_llm_node(name, world.model([charge("first"), charge("held")]), tools=[world.till()])


@kind("paused")
def mcp_tool_approval(graph, name, world):
    graph.add_llm_node(name, world.model(charge("first")), tools=[world.till(require_approval=True)])


def library(world):
    async def retrieve(query):
        return [Document(await world.call(query))]

    return LangchainKnowledgeSearchTool(RunnableLambda(retrieve))


@kind("stalled")
def knowledge_node(graph, name, world):
    graph.add_knowledge_node(name, "held", library(world))


@kind()
def finished_knowledge_tool(graph, name, world):
    model = world.model(tool_call("knowledge_search", query="first"), charge("held"))
    graph.add_llm_node(name, model, tools=[library(world), world.tool()])


@kind("stalled")
def memory_recall(graph, name, world):
    graph.add_llm_node(name, world.model(), memory=True)


@kind()
def finished_memory_recall(graph, name, world):
    graph.add_llm_node(name, world.model(charge("held")), tools=[world.tool()], memory=True)


@kind("stalled")
def remember_tool(graph, name, world):
    graph.add_llm_node(name, world.model(tool_call("remember", content="Wears size 9.")), memory=True)


@kind()
def finished_remember_tool(graph, name, world):
    model = world.model(tool_call("remember", content="Wears size 9."), charge("held"))
    graph.add_llm_node(name, model, tools=[world.tool()], memory=True)


@kind()
def node_memory_add(graph, name, world):
    async def node(state, ctx, memory):
        await memory.add("Wears size 9.")
        await memory.add("Lives in Oslo.")
        return says(name, await world.call("held", ctx))

    graph.add_node(name, node)


@kind()
def memory_add_after_once(graph, name, world):
    async def node(state, ctx):
        await ctx.memory.add("Wears size 9.")
        first = await once(world, ctx, "first")
        await ctx.memory.add("Lives in Oslo.")
        return says(name, first, await world.call("held", ctx))

    graph.add_node(name, node)


@kind()
def memory_add_in_once(graph, name, world):
    async def node(state, ctx):
        async def save():
            await ctx.memory.add("Lives in Oslo.")
            return await world.call("held", ctx)

        await ctx.memory.add("Wears size 9.")
        return says(name, await once(world, ctx, "first"), await ctx.once("save", save))

    graph.add_node(name, node)


@kind()
def transfer(graph, name, world):
    async def hand_over(request):
        await world.call("hand over")
        return tool_call("transfer_to_agent", agent_name="billing")

    billing = LlmAgent("billing", model=world.model(charge("first"), charge("held")), tools=[world.tool()])
    graph.add_agent_node(name, LlmAgent("desk", model=ScriptedModel(hand_over), sub_agents=[billing]))


class Verdict(BaseModel):
    text: str


def repairing(world, repair):
    async def reply(request):
        if any(message.role == "model" for message in request.contents):
            return {"text": await world.call(repair)}
        return await world.call("prose")

    return ScriptedModel(reply)


@kind("stalled")
def output_repair(graph, name, world):
    graph.add_llm_node(name, repairing(world, "held"), output_schema=Verdict)


@kind()
def finished_output_repair(graph, name, world):
    model = repairing(world, "repair")
    graph.add_llm_node(name, model, output_schema=Verdict, callbacks=world.held_afterwards())


class Collected(State):
    answers: Annotated[list, append_list]


def side_by_side(add, world, *names):
    graph = StateGraph(Collected)
    for name in names:
        graph.set_entry_point(add(graph, name, world) or name)
    return graph


def around(add, world):
    def collect(state, result):
        return {"answers": [f"{result.final_state['user_input']}: {result.last_response}"]}

    inner = GraphAgent("inner", graph=side_by_side(add, world, "work").compile())
    return StateGraph(Collected).add_agent_node("team", inner, output_mapper=collect)


def alone(add, world):
    return side_by_side(add, world, "work"), ["work"]


def nested(add, world):
    return around(add, world).set_entry_point("team"), ["team"]


def branches(add, world):
    return side_by_side(add, world, "left", "right"), ["left", "right"]


def sends(add, world):
    async def split(state):
        return None

    def each(state):
        return [Send("team", {"user_input": f"Order boots {number}."}) for number in (1, 2)]

    graph = around(add, world).add_node("split", split).set_entry_point("split")
    return graph.add_conditional_edges("split", each, ["team"]), ["team"]


# Each place, and how many copies of the step run in it.
PLACES = {"alone": (alone, 1), "nested": (nested, 1), "branches": (branches, 2), "sends": (sends, 2)}
CASES = [f"{name}-{place}-{stop}" for name, (_, stops) in KINDS.items() for place in PLACES for stop in stops]


def runner_for(world, sessions, memory, **options):
    name, place, _ = world.case.split("-")
    graph, ends = PLACES[place][0](KINDS[name][0], world)

    async def close(state):
        answers = sorted(state.get("answers") or ()) or [state["node_responses"][end] for end in ends]
        return {"last_response": " | ".join(map(str, answers))}

    graph.add_node("close", close).add_edge(ends, "close")
    return Runner(APP, GraphAgent(APP, graph=graph.compile()), sessions, memory, **options)


def approving(interrupts):
    return answer({each.id: {"status": "approved"} for each in interrupts})


async def finish(runner, world):
    """Answer or resume a stored run, and return its result."""
    session = await runner.session_service.get_session(app_name=APP, **world.ids)
    assert session.status == world.case.rpartition("-")[2]
    if session.interrupts:
        return await runner.run(approving(session.interrupts), **world.ids)
    return await runner.resume(**world.ids)
