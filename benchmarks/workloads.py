"""One measurement of one framework, in a process of its own: `python workloads.py FRAMEWORK WORKLOAD [ARGUMENT]`.

Prints JSON. A workload that has batches measures one more for each line of standard input.
Plait and tRPC-Agent share the Graph API, so the same code drives both; each runs in its own environment,
so nothing here imports either until it is asked for.
"""

import asyncio
import json
import operator
import os
import statistics
import sys
import tempfile
import time
from contextlib import AsyncExitStack, contextmanager
from importlib import import_module
from itertools import count, pairwise
from pathlib import Path
from typing import Annotated, TypedDict

NODES = 20
CHUNKS = 5000
MESSAGE_BYTES = 1024


class GraphApi:
    """Plait or tRPC-Agent, through `Runner` with default settings."""

    def __init__(self, package, graph_module):
        self.graph = import_module(graph_module)
        self.runners, self.sessions, self.types = (
            import_module(f"{package}.{name}") for name in ("runners", "sessions", "types")
        )

    def schema(self):
        class Counted(self.graph.State):
            count: Annotated[int, operator.add]

        return Counted

    def builder(self):
        return self.graph.StateGraph(self.schema())

    def nest(self, graph):
        outer = self.builder()
        outer.add_agent_node("inner", self.agent(graph))
        return link(outer, ["inner"])

    def agent(self, graph):
        return self.graph.GraphAgent(name="bench", description="A benchmark", graph=graph.compile())

    def streamer(self):
        async def stream(state, writer):
            for _ in range(CHUNKS):
                writer.write_text("chunk")
            return {}

        return stream

    def reply(self, text):
        return {"messages": [self.message("model", text)], "last_response": text}

    def message(self, role, text):
        return self.types.Content(role=role, parts=[self.types.Part.from_text(text=text)])

    async def start(self, graph, url, stack, **_):
        service = (
            self.sessions.SqlSessionService(db_url=url) if url else self.sessions.InMemorySessionService()
        )
        stack.push_async_callback(service.close)
        runner = self.runners.Runner(app_name="bench", agent=self.agent(graph), session_service=service)

        async def run(session_id, text="go"):
            message, events = self.message("user", text), 0
            async for event in runner.run_async(user_id="u", session_id=session_id, new_message=message):
                if event.error_message:
                    raise RuntimeError(event.error_message)
                events += 1
            return events

        return run


class LangGraph:
    """Bare LangGraph with its stock savers, and each step durable before the next."""

    def __init__(self):
        self.graph = import_module("langgraph.graph")

    def builder(self):
        class Counted(TypedDict, total=False):
            count: Annotated[int, operator.add]
            messages: Annotated[list, operator.add]
            last_response: str

        return self.graph.StateGraph(Counted)

    def nest(self, graph):
        child = graph.compile()

        async def inner(state):
            result = await child.ainvoke(state)
            return {"messages": result["messages"][len(state["messages"]) :]}

        return link(self.builder().add_node("inner", inner), ["inner"])

    def streamer(self):
        async def stream(state):
            write = import_module("langgraph.config").get_stream_writer()
            for _ in range(CHUNKS):
                write("chunk")
            return {}

        return stream

    def reply(self, text):
        return {"messages": [{"role": "model", "text": text}], "last_response": text}

    async def start(self, graph, url, stack, mode="updates"):
        if not url:
            saver = import_module("langgraph.checkpoint.memory").InMemorySaver()
        elif url.startswith("sqlite"):
            kind = import_module("langgraph.checkpoint.sqlite.aio").AsyncSqliteSaver
            saver = await stack.enter_async_context(kind.from_conn_string(url.removeprefix("sqlite:///")))
            await saver.conn.execute("PRAGMA synchronous=FULL")
        else:
            kind = import_module("langgraph.checkpoint.postgres.aio").AsyncPostgresSaver
            saver = await stack.enter_async_context(kind.from_conn_string(url))
            await saver.setup()
        compiled = graph.compile(checkpointer=saver)

        async def run(session_id, text="go"):
            config = {"configurable": {"thread_id": session_id}}
            given = {"messages": [{"role": "user", "text": text}]}
            return len(
                [_ async for _ in compiled.astream(given, config, stream_mode=mode, durability="sync")]
            )

        return run


def link(graph, names):
    graph.set_entry_point(names[0])
    for start, end in pairwise(names):
        graph.add_edge(start, end)
    graph.set_finish_point(names[-1])
    return graph


def row(framework, actions):
    graph = framework.builder()
    for number, action in enumerate(actions):
        graph.add_node(f"node_{number}", action)
    return link(graph, [f"node_{number}" for number in range(len(actions))])


async def trivial(state):
    return {"count": 1}


@contextmanager
def timed(units):
    """Seconds of this process's CPU, all threads included, and of wall time, for each of `units`."""
    result, cpu, wall = {}, time.process_time(), time.perf_counter()
    yield result
    result |= {"cpu": (time.process_time() - cpu) / units, "wall": (time.perf_counter() - wall) / units}


async def chain(framework, stack, url=None, at_once=1, in_a_row=20):
    run, ids = await framework.start(row(framework, [trivial] * NODES), url, stack), map(str, count())

    async def batch():
        with timed(in_a_row * at_once * NODES) as result:
            for _ in range(in_a_row):
                assert min(await asyncio.gather(*(run(next(ids)) for _ in range(at_once)))) >= NODES
        return result

    return batch


async def chain_sqlite(framework, stack):
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    return await chain(framework, stack, f"sqlite:///{folder}/b.db", in_a_row=10)


async def chain_postgres(framework, stack, url):
    return await chain(framework, stack, url, at_once=50, in_a_row=1)


async def stream(framework, stack):
    run = await framework.start(row(framework, [framework.streamer()]), None, stack, mode="custom")
    ids = map(str, count())

    async def batch():
        with timed(3 * CHUNKS) as result:
            for _ in range(3):
                assert await run(next(ids)) >= CHUNKS
        return result

    return batch


def random_text():
    return os.urandom(MESSAGE_BYTES // 2).hex()


async def conversation(framework, stack, turns, shape="flat"):
    """Three nodes and two messages a turn. The reply is a function's; with `llm`, a scripted model's."""

    async def reply(state):
        return framework.reply(random_text())

    graph = row(framework, [trivial, reply, trivial])
    if shape == "llm":
        model = import_module("plait.testing").ScriptedModel(lambda request: random_text(), record=False)
        graph = framework.builder().add_node("a", trivial).add_llm_node("b", model).add_node("c", trivial)
        link(graph, "abc")
    folder, times = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
    async with AsyncExitStack() as opened:
        graph = framework.nest(graph) if shape == "nested" else graph
        run = await framework.start(graph, f"sqlite:///{folder}/b.db", opened)
        for _ in range(int(turns)):
            with timed(1) as result:
                await run("long", random_text())
            times.append(result)
    stored = sum(path.stat().st_size for path in folder.iterdir())
    growth = {
        clock: statistics.median(t[clock] for t in times[-20:])
        / statistics.median(t[clock] for t in times[5:25])
        for clock in ("cpu", "wall")
    }
    return {"bytes": stored / (2 * MESSAGE_BYTES * int(turns)), **growth}


def fan_out(framework, items):
    graph = framework.builder()
    graph.add_node("item", trivial)
    make = import_module("langgraph.types").Send
    graph.add_conditional_edges(
        "__start__", lambda state: [make("item", {}) for _ in range(int(items))], ["item"]
    )
    return graph


async def send(framework, stack, items):
    run = await framework.start(fan_out(framework, items), None, stack)
    ids = map(str, count())

    async def batch():
        with timed(1000) as result:
            for _ in range(1000 // int(items)):
                assert await run(next(ids)) >= int(items)
        return result

    return batch


async def stall(framework, stack, items):
    """The CPU time of one `Send`'s run, and the most of it that passed between two turns of another task."""
    run, turns = await framework.start(fan_out(framework, items), None, stack), [time.process_time()]
    running = asyncio.create_task(run("wide"))
    while not running.done():
        await asyncio.sleep(0.001)
        turns.append(time.process_time())
    assert running.result() >= int(items)
    return {"cpu": turns[-1] - turns[0], "longest": max(end - start for start, end in pairwise(turns))}


async def sessions(framework, stack):
    """Resident megabytes after each 1,000 of 10,000 sessions on SQLite."""
    process = import_module("psutil").Process()
    url = f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/b.db"
    run, sizes = await framework.start(row(framework, [trivial] * 3), url, stack), []
    for first in range(0, 10_000, 50):
        await asyncio.gather(*(run(str(number), random_text()) for number in range(first, first + 50)))
        if first % 1000 == 950:
            sizes.append(process.memory_info().rss / 1e6)
    return {"megabytes": sizes}


FRAMEWORKS = {
    "plait": lambda: GraphApi("plait", "plait.graph"),
    "trpc": lambda: GraphApi("trpc_agent_sdk", "trpc_agent_sdk.dsl.graph"),
    "langgraph": LangGraph,
}


async def measure(name, workload, *arguments):
    with timed(1) as importing:
        framework = FRAMEWORKS[name]()
    async with AsyncExitStack() as stack:
        result = (
            importing if workload == "import" else await globals()[workload](framework, stack, *arguments)
        )
        print(json.dumps(await result() if callable(result) else result), flush=True)
        while callable(result) and sys.stdin.readline():
            print(json.dumps(await result()), flush=True)


if __name__ == "__main__":
    asyncio.run(measure(*sys.argv[1:]))
