"""Random graphs with every kind of step. A seed gives the same graph each time, around whichever `world`.

A world has `call(name)`, through which every model, tool, script, retriever and embedder goes, and `server()`.
`changed` names one node whose prompt, argument or route is not the seed's own.
"""

import random
from datetime import timedelta
from typing import Annotated

from langchain_core.documents import Document
from langchain_core.runnables import RunnableLambda
from langgraph.types import RetryPolicy, Send

from plait.agents import LlmAgent, Window
from plait.code_executors import BaseCodeExecutor, CodeResult
from plait.graph import GraphAgent, State, StateGraph, append_list, interrupt
from plait.knowledge import LangchainKnowledgeSearchTool
from plait.sessions.blobs import digest
from plait.testing import ScriptedModel, tool_call
from plait.tools import FunctionTool

DAY = timedelta(days=1)


class Logged(State):
    log: Annotated[list, append_list]


def mark(state):
    """Short text that depends on all that has happened, so that any difference spreads."""
    return digest(repr((state.get("log"), state.get("last_response"))))[:8]


class Builder:
    def __init__(self, seed, world, changed=None):
        self.random, self.world, self.changed = random.Random(seed), world, changed
        # For each node that can be changed, the nodes at which that must be found.
        self.sites = {}
        self.kinds = set()
        self._count = 0
        self.agent = self.graph(depth=0)

    def name(self, kind):
        self._count += 1
        self.kinds.add(kind)
        return f"{kind}_{self._count}_"

    def site(self, kind):
        """A new node's name, and the text that it uses."""
        name = self.name(kind)
        self.sites[name] = [name]
        return name, name + "changed" * (name == self.changed)

    def graph(self, depth):
        graph = StateGraph(Logged)
        last = self.plain(graph)
        graph.set_entry_point(last)
        for _ in range(self.random.randint(1, 2 if depth else 4)):
            stage = self.random.choice([self.single, self.single, self.parallel, self.route, self.sends])
            last = stage(graph, last, depth)

        async def reply(state):
            return {"last_response": f"Done: {mark(state)}"}

        graph.add_node(name := self.name("reply"), reply).add_edge(last, name)
        return GraphAgent(self.name("graph"), graph=graph.compile())

    def plain(self, graph):
        async def note(state):
            return {"log": [mark(state)]}

        graph.add_node(name := self.name("note"), note)
        return name

    def single(self, graph, last, depth):
        if self.random.random() < 0.1:
            return self.mcp_node(graph, last)
        graph.add_edge(last, name := self.node(graph, depth))
        return name

    def parallel(self, graph, last, depth):
        names = [self.single(graph, last, depth) for _ in range(self.random.randint(2, 3))]
        graph.add_edge(names, join := self.plain(graph))
        return join

    def route(self, graph, last, depth):
        name, text = self.site("route")
        ways = self.sites[name] = [self.node(graph, depth), self.node(graph, depth)]
        graph.add_edge(last, fork := self.plain(graph))
        graph.add_conditional_edges(
            fork, lambda state: ways[(ord(mark(state)[0]) + (text != name)) % 2], ways
        )
        join = self.plain(graph)
        for way in ways:
            graph.add_edge(way, join)
        return join

    def sends(self, graph, last, depth):
        self.kinds.add("send")
        target, count = self.node(graph, depth), self.random.randint(2, 3)

        def fan_out(state):
            return [Send(target, {"user_input": f"Item {n}", "log": [mark(state), n]}) for n in range(count)]

        graph.add_conditional_edges(last, fan_out, [target])
        graph.add_edge(target, join := self.plain(graph))
        return join

    def node(self, graph, depth):
        kinds = [self.function] * 5 + [self.llm] * 3 + [self.team, self.script, self.knowledge]
        return self.random.choice(kinds + [self.nested] * 2 * (depth < 2))(graph, depth, self.options())

    def options(self):
        async def handle(error):
            return {"log": [f"{type(error.error).__name__}: {error.error}"]}

        options = {}
        if self.random.random() < 0.4:
            options["retry"] = RetryPolicy(initial_interval=0.001, retry_on=Exception)
        if self.random.random() < 0.3:
            options["error_handler"] = handle
        return options

    def function(self, graph, depth, options):
        kind = self.random.choice(["once", "caught", "timeout", "ask", "sleep", "signal", "memory"])
        (name, text), world = self.site(kind), self.world

        async def work(state, ctx):
            match kind:
                case "once":
                    found = [await ctx.once(text, lambda: world.call(name)) for _ in range(2)]
                case "timeout":
                    found = await ctx.once(text, lambda: world.call(name, may_hang=True))
                case "caught":
                    try:
                        found = await ctx.once(text, lambda: world.call(name))
                    except ConnectionError as error:
                        found = await ctx.once("fallback", lambda: world.call(name)), str(error)
                case "ask":
                    found = interrupt({"title": text, "about": mark(state)}, deadline=DAY * 3, default={})
                case "sleep":
                    found = await ctx.sleep(DAY * len(text) / 100)
                case "signal":
                    try:
                        found = await ctx.wait_for("go", timeout=DAY * 3 + DAY * len(text) / 100)
                    except TimeoutError:
                        found = "No signal."
                case "memory":
                    added = await ctx.memory.add(f"Boots: {text} {mark(state)}")
                    found = added["id"], [hit["id"] for hit in await ctx.memory.search("boots")]
            return {"log": [found]}

        graph.add_node(name, work, **options, **({"timeout": 0.2} if kind == "timeout" else {}))
        return name

    def model(self, name):
        async def reply(request):
            text, chance = await self.world.call(name), self.world.random
            if not request.tools or request.contents[-1].get_function_responses() or chance.random() < 0.3:
                return f"{text} " * chance.choice([1, 150])
            tools = chance.choices(request.tools, k=chance.randint(1, 2))
            return [
                tool_call(
                    it.name,
                    **{key: self.argument(it, key, text) for key in it.parameters.get("required", ())},
                )
                for it in tools
            ]

        return ScriptedModel(reply, record=False)

    @staticmethod
    def argument(tool, key, text):
        return tool.parameters["properties"][key].get("enum", [text])[0]

    def settings(self, name, text, depth):
        """What an LLM node and an LLM agent have in common."""

        async def look_up(about: str, ctx):
            ctx.state["log"] = [*ctx.state.get("log", ()), about]
            return await self.world.call(name)

        async def pay(about: str):
            return await self.world.call(name)

        def helper():
            inner = self.graph(2) if self.random.random() < 0.3 else self.llm_agent(2)
            return inner.as_tool(require_approval=self.random.random() < 0.3)

        makers = {
            "tool": lambda: look_up,
            "approval": lambda: FunctionTool(pay, require_approval=True),
            "mcp tool": self.world.server,
            **({"agent as tool": helper} if depth < 2 else {}),
        }
        chosen = self.random.sample(list(makers), self.random.randint(0, 2))
        self.kinds.update(chosen)
        settings = {
            "model": self.model(name),
            "instruction": lambda state: f"Be {text}. {mark(state)}",
            "tools": [makers[kind]() for kind in chosen],
            "tool_parallel": self.random.random() < 0.5,
            "memory": self.random.random() < 0.2,
        }
        if self.random.random() < 0.4:
            self.kinds.add("window")
            settings["window"] = Window(2000 if settings["memory"] else 1200, self.model(f"{name}summary"))
        return settings

    def llm(self, graph, depth, options):
        name, text = self.site("llm")
        graph.add_llm_node(name, **self.settings(name, text, depth), **options)
        return name

    def llm_agent(self, depth, **more):
        name = self.name("agent")
        return LlmAgent(name, **self.settings(name, name, depth), **more)

    def team(self, graph, depth, options):
        name, text = self.site("team")
        agent = LlmAgent(f"{name}lead", **self.settings(name, text, 2), sub_agents=[self.llm_agent(2)])
        graph.add_agent_node(name, agent, **options)
        return name

    def nested(self, graph, depth, options):
        isolated = self.random.random() < 0.3
        graph.add_agent_node(
            name := self.name("nested"), self.graph(depth + 1), isolated_messages=isolated, **options
        )
        return name

    def script(self, graph, depth, options):
        (name, text), world = self.site("script"), self.world

        class Executor(BaseCodeExecutor):
            async def execute(self, code, language, stdin=""):
                return CodeResult(await world.call(name), "", int(world.random.random() < 0.1))

        graph.add_code_node(name, Executor(), f"print({text!r})", inputs=mark, **options)
        return name

    def knowledge(self, graph, depth, options):
        name, text = self.site("knowledge")

        async def retrieve(query):
            return [Document(await self.world.call(name))]

        tool = LangchainKnowledgeSearchTool(RunnableLambda(retrieve))
        graph.add_knowledge_node(name, lambda state: f"{text} {mark(state)}", tool, **options)
        return name

    def mcp_node(self, graph, last):
        (name, text), source = self.site("mcp"), self.name("arguments")

        async def arguments(state):
            return {"node_responses": {source: {"about": text}}}

        graph.add_node(source, arguments).add_edge(last, source)
        graph.add_mcp_node(name, self.world.server(), "act", source, **self.options()).add_edge(source, name)
        return name
