"""Nothing that a user's code raises ends the process or another run."""

import asyncio
import json
from typing import Annotated

import pytest

from plait.agents import BaseAgent, LlmAgent
from plait.errors import RunFailed
from plait.graph import END, START, NodeCallbacks, State, StateGraph, interrupt
from plait.testing import ScriptedModel, tool_call
from plait.tools import BaseToolset, FunctionTool
from tests.support.graphs import App, chain, link, side_by_side
from tests.support.processes import Log, ended, process


class Odd(BaseException):
    pass


ERRORS = [SystemExit, KeyboardInterrupt, Odd, asyncio.CancelledError]
PLACES = {}


def place(ends="failed"):
    """Registers a function from `boom`, which raises, to a graph. A tool's error goes to the model."""

    def register(build):
        PLACES[build.__name__] = build, ends
        return build

    return register


async def idle(state):
    pass


def speaker(**options):
    return LlmAgent("speaker", model=ScriptedModel(lambda request: "Hello"), **options)


def caller(tools, calls=1, **options):
    def reply(request):
        return "Sorry" if request.contents[-1].get_function_responses() else [tool_call("act")] * calls

    return LlmAgent("caller", model=ScriptedModel(reply), tools=tools, **options)


def one(action=idle, schema=State, **options):
    return link(StateGraph(schema).add_node("work", action, **options), "work")


def around(agent, **options):
    return link(StateGraph().add_agent_node("work", agent, **options), "work")


async def fail(state):
    raise OSError


class Toolset(BaseToolset):
    def __init__(self, listing):
        super().__init__()
        self.listing = listing

    async def get_tools(self):
        return self.listing()

    async def close(self):
        pass


@place()
def node(boom):
    async def work(state):
        boom()

    return side_by_side(StateGraph().add_node("work", work).add_node("idle", idle), "work", "idle")


@place()
def once(boom):
    async def work(ctx):
        await ctx.once("act", boom)

    return one(work)


@place("completed")
def async_tool(boom):
    async def act():
        boom()

    return caller([act], 2, tool_parallel=True)


@place("completed")
def sync_tool(boom):
    return caller([FunctionTool(lambda: boom(), name="act")])


@place()
def before_node(boom):
    return one(callbacks=NodeCallbacks(before_node=[boom]))


@place()
def after_node(boom):
    return one(callbacks=NodeCallbacks(after_node=[boom]))


@place()
def on_error(boom):
    return one(fail, callbacks=NodeCallbacks(on_error=[boom]))


@place()
def agent_event(boom):
    return around(speaker(), callbacks=NodeCallbacks(agent_event=[boom]))


@place()
def error_handler(boom):
    return one(fail, error_handler=lambda state, error: boom())


@place()
def router(boom):
    return one().add_conditional_edges("work", lambda state: boom(), [END])


@place()
def entry_router(boom):
    return StateGraph().add_node("work", idle).add_conditional_edges(START, lambda state: boom(), ["work"])


@place()
def input_mapper(boom):
    return around(speaker(), input_mapper=lambda state: boom())


@place()
def output_mapper(boom):
    return around(speaker(), output_mapper=lambda state, result: boom())


@place()
def reducer(boom):
    class Merged(State):
        items: Annotated[list, lambda old, new: boom()]

    async def work(state):
        return {"items": [1]}

    return one(work, Merged)


@place()
def instruction(boom):
    return speaker(instruction=lambda state: boom())


@place()
def model(boom):
    return LlmAgent("speaker", model=ScriptedModel(boom))


@place()
def own_agent(boom):
    class Own(BaseAgent):
        async def _run_async_impl(self, ctx):
            yield boom()

    return Own("own")


@place()
def toolset(boom):
    return speaker(tools=[Toolset(boom)])


@place()
def toolset_after_a_pause(boom):
    listings = [[FunctionTool(lambda: interrupt("Go on?"), name="act")]]
    return caller([Toolset(lambda: listings.pop() if listings else boom())], tool_parallel=True)


async def raise_each(name, log):
    async def wait(state):
        await finished.wait()

    finished, raised = asyncio.Event(), []
    other = asyncio.create_task(App(chain(wait)).run())
    for error in ERRORS:

        def boom(*args, error=error):
            raised.append(error)
            raise error

        app, reported = App(PLACES[name][0](boom)), "completed"
        try:
            for question in (await app.send()).questions:
                await app.answer(question, {})
        except RunFailed:
            reported = "failed"
        log.add(json.dumps([error.__name__, error in raised, reported, (await app.session()).status]))
    finished.set()
    assert (await other).status == "completed"


@pytest.mark.parametrize("name", PLACES)
async def test_what_would_end_a_process_or_pass_for_a_cancel_is_an_ordinary_error(name, tmp_path):
    log, ends = Log(tmp_path / "log"), PLACES[name][1]
    with process(raise_each, name, log) as child:
        code = await ended(child)
    assert list(map(json.loads, log.lines)) == [[error.__name__, True, ends, ends] for error in ERRORS]
    assert code == 0


async def test_exit_in_a_node_is_retried_and_handled_like_any_error():
    attempts = []

    async def work(state):
        attempts.append(1)
        raise SystemExit(3)

    graph = one(work, retry=2, error_handler=lambda state, error: {"last_response": str(error.error)})
    assert "sys.exit(3)" in (await App(graph).run()).text
    assert len(attempts) == 2
