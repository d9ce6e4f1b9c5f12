"""Every kind of step. To test a new kind, add one function here: `test_steps.py` puts it through every fault.

The function adds the node "work", whose one step calls `world.outside` and whose answer has the word "receipt".
`world.before()` must be the last of a user's code before the step, and `world.after()` the first after it.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

from langchain_core.documents import Document
from langchain_core.runnables import RunnableLambda

from plait.code_executors import BaseCodeExecutor, CodeResult
from plait.knowledge import LangchainKnowledgeSearchTool
from plait.testing import ScriptedModel, tool_call
from plait.tools import McpStdioServerParameters, MCPToolset
from tests.runtime import outside

# Memory reaches the outside through its embedder, for this text alone.
WATCHED = "the receipt"
NOTE = "Here is the receipt."


class Kind(NamedTuple):
    add: Callable
    # A step without effects shares a later commit. This is how its key in the journal starts.
    lingers_as: str | None = None
    # A failure is a result for the model, and doesn't fail the node.
    tells_model: bool = False
    # A call that a cancel or a timeout gave up on goes on in its thread, and the next attempt waits for it.
    outlives: bool = False
    # How many notes the step adds to memory.
    notes: int = 0


KINDS = {}


def kind(**facts):
    def register(add):
        KINDS[add.__name__] = Kind(add, **facts)
        return add

    return register


class Embedder:
    def __init__(self, outside):
        self.outside = outside

    def embed_query(self, text):
        if text == WATCHED:
            self.outside.call_blocking()
        return [1.0, 0.0]

    def embed_documents(self, texts):
        return list(map(self.embed_query, texts))


def add_function(graph, world, step):
    async def work(ctx):
        await world.before()
        result = await step(ctx)
        await world.after()
        return {"last_response": str(result)}

    graph.add_node("work", work, **world.options())


def add_tool(graph, world, tool):
    async def reply(request):
        if results := request.contents[-1].get_function_responses():
            await world.after()
            return str(results[0].response)
        await world.before()
        return tool_call("act")

    graph.add_llm_node("work", ScriptedModel(reply), tools=[tool], **world.options())


def add_prompt(graph, world, **options):
    """For a step that goes into the model's request."""

    async def reply(request):
        await world.after()
        return f"{request.tools} {request.contents[0].get_text()}"

    graph.add_llm_node("work", ScriptedModel(reply), **options, **world.options(before=True))


def server(world, method):
    arguments = ["-IS", outside.__file__, str(world.outside.folder), method]
    return MCPToolset(McpStdioServerParameters(command=sys.executable, args=arguments))


@kind(lingers_as="model 0")
def model_call(graph, world):
    model = ScriptedModel(lambda request: world.outside.call())
    graph.add_llm_node("work", model, **world.options(before=True, after=True))


@kind(tells_model=True)
def async_tool(graph, world):
    async def act(ctx):
        return await world.outside.call(ctx.idempotency_key)

    add_tool(graph, world, act)


@kind(tells_model=True, outlives=True)
def sync_tool(graph, world):
    def act(ctx):
        return world.outside.call_blocking(ctx.idempotency_key)

    add_tool(graph, world, act)


@kind()
def once(graph, world):
    async def step(ctx):
        await ctx.once("act", lambda: None)
        return await ctx.once("act", lambda: world.outside.call(ctx.idempotency_key))

    add_function(graph, world, step)


@kind()
def script(graph, world):
    class Executor(BaseCodeExecutor):
        async def execute(self, code, language, stdin=""):
            return CodeResult(await world.outside.call(), "", 0)

    graph.add_code_node("work", Executor(), "pass", **world.options(before=True, after=True))


@kind()
def mcp_node(graph, world):
    graph.add_mcp_node(
        "work", server(world, "tools/call"), "act", "first", **world.options(before=True, after=True)
    )


@kind(tells_model=True)
def mcp_tool(graph, world):
    add_tool(graph, world, server(world, "tools/call"))


@kind(lingers_as="tools")
def mcp_listing(graph, world):
    add_prompt(graph, world, tools=[server(world, "tools/list")])


@kind(lingers_as="search")
def knowledge_search(graph, world):
    async def retrieve(query):
        return [Document(await world.outside.call())]

    tool = LangchainKnowledgeSearchTool(RunnableLambda(retrieve))
    graph.add_knowledge_node("work", "anything", tool, **world.options(before=True, after=True))


@kind(lingers_as="memory search")
def memory_read(graph, world):
    add_function(graph, world, lambda ctx: ctx.memory.search(WATCHED))


@kind(notes=1)
def memory_write(graph, world):
    async def step(ctx):
        return f"receipt {(await ctx.memory.add(WATCHED))['id']}"

    add_function(graph, world, step)


@kind(lingers_as="recalled")
def automatic_recall(graph, world):
    add_prompt(graph, world, memory=True)
