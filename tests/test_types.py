"""What mypy says of users' programs. A line that ends in `# wrong` must get an error, and no other may."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]

COMMON = """
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, TypedDict, assert_type

from plait.agents import LlmAgent
from plait.context import InvocationContext
from plait.graph import EventWriter, GraphAgent, Send, State, StateGraph
from plait.memory import AgentMemory
from plait.middleware import InputContext, Middleware, Redact
from plait.models import LlmRequest, LlmResponse
from plait.runners import RunIds, Runner, RunnerOptions
from plait.sessions import InMemorySessionService
from plait.testing import ScriptedModel
from plait.tools import StreamableHTTPConnectionParams
from plait.types import Content, FunctionCall

class Order(State):
    total: int

class Other(State):
    total: str

class Task(TypedDict):
    item: str

@dataclass
class Shop:
    token: str

agent, sessions = LlmAgent("a", model=ScriptedModel([])), InMemorySessionService()
"""

PROGRAMS = {
    "graphs": """
async def own(state: Order, ctx: InvocationContext[Shop], writer: EventWriter) -> None: ...
async def base(state: State) -> None: ...
async def loose(state: dict[str, Any]) -> None: ...
async def mapping(state: Mapping[str, object]) -> None: ...
async def ctx_first(ctx: InvocationContext[Shop], state: Order) -> None: ...
async def ctx_alone(ctx: InvocationContext) -> None: ...
async def memory_alone(memory: AgentMemory) -> None: ...
async def by_name(*, state: Order) -> None: ...
async def nothing() -> None: ...
async def other(state: Other) -> None: ...
async def sent(task: Task) -> None: ...
def route(state: Order) -> list[Send]: return []
def misroute(state: Other) -> str: return ""

graph = StateGraph(Order)
assert_type(graph, StateGraph[Order])
graph.add_node("a", own, retry=2).add_node("b", base).add_node("c", loose).add_node("d", mapping)
graph.add_node("e", ctx_first).add_node("f", ctx_alone).add_node("g", memory_alone).add_node("h", nothing)
graph.add_node("i", by_name).add_node("j", sent, receives=Task)
graph.add_conditional_edges("a", route).add_conditional_edges("b", loose)
graph.add_conditional_edges("c", lambda state: state["total"] > 1, {True: "a"})
graph.add_node("k", other)  # wrong
graph.add_node("l", sent)  # wrong
graph.add_node("m", own, receives=Task)  # wrong
graph.add_node("n", own, retries=2)  # wrong
graph.add_conditional_edges("a", misroute)  # wrong
StateGraph(State).add_node("a", own)  # wrong

def unchecked() -> StateGraph:
    return StateGraph().add_node("a", other).add_node("b", sent).add_conditional_edges("a", route)
GraphAgent("g", graph=graph.compile())
""",
    "context": """
async def fetch() -> int: return 1

async def node(ctx: InvocationContext[Shop], plain: InvocationContext) -> None:
    assert_type(ctx.deps.token, str)
    assert_type(plain.deps, Any)
    assert_type(await ctx.once("a", fetch), int)
    assert_type(await ctx.once("b", lambda: fetch()), int)
    assert_type(await ctx.once("c", lambda: "text"), str)
    ctx.deps.password  # wrong
    (await ctx.once("d", fetch)).upper()  # wrong
    await ctx.once("e", await fetch())  # wrong
""",
    "middleware": """
class Right(Middleware):
    async def on_input(self, ctx: InputContext[Shop], message: Content) -> Content:
        assert_type(ctx.deps, Shop)
        ctx.state  # wrong
        return message

    async def on_model(
        self, ctx: InvocationContext[Shop], request: LlmRequest, call: Callable[[LlmRequest], Awaitable[LlmResponse]]
    ) -> LlmResponse:
        return await call(request)

    async def on_tool(self, ctx: InvocationContext, tool_call: FunctionCall, call: Any) -> str: return ""

class Wrong(Middleware):
    async def on_input(self, ctx: InputContext, message: Content) -> str: return ""  # wrong
    def on_output(self, ctx: InvocationContext, text: str) -> str: return text  # wrong

Runner("app", agent, sessions, middleware=[Right(), Redact("x")])
Runner("app", agent, sessions, middleware=[Right])  # wrong
""",
    "routes": """
from typing import Literal
from plait.graph import END, START, Command

def stop() -> Command[Literal["pay", "__end__"]]: return Command(goto=END)
def restart() -> Command[Literal["pay", "__end__"]]: return Command(goto=START)  # wrong
""",
    "options": """
@asynccontextmanager
async def managed(ids: RunIds) -> AsyncIterator[Shop]:
    yield Shop(ids.user_id)
async def awaited(ids: RunIds) -> Shop: return Shop("")
def by_user(user_id: str) -> Shop: return Shop("")
async def headers(ctx: InvocationContext[Shop]) -> dict[str, str]: return {}

Runner("app", agent, sessions, deps=managed)
Runner("app", agent, sessions, deps=lambda ids: Shop(ids.user_id))
Runner("app", agent, sessions, **RunnerOptions(deps=awaited, max_cost=1, prices={"m": {"input": 1}}))
Runner("app", agent, sessions, deps=Shop(""))  # wrong
Runner("app", agent, sessions, deps=by_user)  # wrong
Runner("app", agent, sessions, deps=lambda ids: ids.user)  # wrong
RunnerOptions(max_cost="1")  # wrong
RunnerOptions(max_costs=1)  # wrong
StreamableHTTPConnectionParams(url="http://localhost", headers=headers)
""",
}


def test_mypy_finds_each_mistake_and_nothing_else(tmp_path):
    wrong = set()
    for name, program in PROGRAMS.items():
        (tmp_path / f"{name}.py").write_text(text := COMMON + program)
        wrong |= {(name, at) for at, line in enumerate(text.splitlines(), 1) if line.endswith("# wrong")}
    # From the project's folder, so that the run shares the cache of `make lint`.
    command = [sys.executable, "-m", "mypy", *map(str, tmp_path.glob("*.py"))]
    said = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert {(name, int(at)) for name, at in re.findall(r"(\w+)\.py:(\d+): error", said)} == wrong, said
