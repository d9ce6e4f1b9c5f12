"""Of all that an agent with private memory produces, others get only its answer and its ordinary tool calls."""

import asyncio
from contextlib import suppress

import pytest

from plait.agents import LlmAgent
from plait.errors import ModelError, RunFailed
from plait.graph import StateGraph
from plait.memory import MemoryStore
from plait.models import LlmResponse, Model
from plait.testing import ScriptedModel, tool_call
from plait.types import as_content
from tests.runtime.kinds import WATCHED, Embedder
from tests.runtime.outside import Outside
from tests.support.graphs import IDS, App, link
from tests.support.waiting import until

SECRET = "heron"


@pytest.fixture
async def store(store):
    await store.for_agent("keeper", "u").add(f"The password is {SECRET}.")
    return store


def refusal(request):
    raise ModelError(f"Refused: {request.contents}")


class CutOff(Model):
    model_name = "cut off"

    def __init__(self, hangs=False):
        self.hangs, self.spoke = hangs, asyncio.Event()

    async def generate(self, request):
        yield LlmResponse(content=as_content(f"I recall {SECRET}, so", "model"), partial=True)
        self.spoke.set()
        if self.hangs:
            await asyncio.Event().wait()
        raise ModelError("The stream broke.")


def look():
    return "Nothing"


def keeper(model, **options):
    return LlmAgent("keeper", model=model, tools=[look], memory=True, **options)


KEEPERS = {
    "error that quotes the prompt": lambda: keeper(ScriptedModel(refusal)),
    "remark beside a tool call": lambda: keeper(
        ScriptedModel([[f"It is {SECRET}.", tool_call("look")], "Ok"])
    ),
    "remark before a failure": lambda: keeper(
        ScriptedModel([[f"It is {SECRET}.", tool_call("look")], OSError()])
    ),
    "misspelt private tool": lambda: keeper(ScriptedModel([tool_call("remembr", content=SECRET), "Ok"])),
    "private tool with wrong arguments": lambda: keeper(ScriptedModel([tool_call("recall", q=SECRET), "Ok"])),
    "text that was cut off": lambda: keeper(CutOff()),
    "output that was repaired": lambda: keeper(
        ScriptedModel([f"It is {SECRET}.", {"ok": True}]), output_schema={"type": "object"}
    ),
}


class Onlooker:
    """A node that looks at all that it can reach, and then a model that does."""

    def __init__(self, graph):
        self.seen, self.model = [], ScriptedModel(lambda request: "Seen")

        async def peek(state, ctx):
            self.seen.append(repr((dict(state), ctx.session, ctx.session.events)))

        graph.add_node("peek", peek).add_llm_node("other", self.model).add_edge("peek", "other")
        self.graph = graph.add_edge("first", "peek").add_conditional_edges(
            "__start__", lambda state: "peek" if state["user_input"] == "peek" else "first", ["peek", "first"]
        )

    async def assert_sees_nothing(self, app):
        await app.send("peek")
        assert any(SECRET in repr(event) for event in app.events if event.private_to == "keeper")
        assert not [event for event in app.events if SECRET in repr(event) and not event.private_to]
        assert SECRET not in repr((self.seen, self.model.requests, await app.state()))


@pytest.mark.parametrize("place", ["node", "tool"])
@pytest.mark.parametrize("how", KEEPERS)
async def test_nothing_else_reaches_another_agent_or_an_unmarked_event(how, place, store):
    agent, graph = KEEPERS[how](), StateGraph()
    boss = ScriptedModel([tool_call("consult"), "Done"])

    async def consult(ctx):
        return [event.get_text() async for event in agent.run_async(ctx)]

    if place == "tool":
        graph.add_llm_node("first", boss, tools=[consult])
    else:
        graph.add_agent_node("first", agent)
    onlooker = Onlooker(graph)
    app = App(onlooker.graph, memory=store)
    with suppress(RunFailed):
        await app.send("What is the password?")
    await onlooker.assert_sees_nothing(app)
    assert SECRET not in repr(boss.requests)


async def test_text_that_a_cancel_cut_off_stays_private(store):
    model = CutOff(hangs=True)
    onlooker = Onlooker(StateGraph().add_agent_node("first", keeper(model)))
    app = App(onlooker.graph, memory=store)
    run = asyncio.create_task(app.send("What is the password?"))
    await model.spoke.wait()
    assert await app.runner.cancel_run_async(**IDS)
    await run
    await onlooker.assert_sees_nothing(app)


@pytest.mark.parametrize("write", ["add", "log_event", "scratch_set"])
async def test_run_whose_user_was_erased_meanwhile_stores_no_memory(write, store):
    async def work(memory):
        await app.service.erase_user("u")
        await store.erase_user("u")
        await getattr(memory, write)(*["note"] if write == "add" else ["kind", "note"])

    app = App(link(StateGraph().add_node("work", work), "work"), memory=store)
    with pytest.raises(RunFailed):
        await app.send()
    mine = store.for_agent("flow", "u")
    assert [(await mine.list())["items"], (await mine.events())["items"], await mine.scratch_list()] == [
        []
    ] * 3
    assert await app.session() is None


async def test_write_that_was_under_way_during_an_erase_stores_nothing(tmp_path):
    outside = Outside(tmp_path)

    async def work(memory):
        await memory.add(WATCHED)

    async with MemoryStore(tmp_path / "slow.db", Embedder(outside)) as store:
        app = App(link(StateGraph().add_node("work", work), "work"), memory=store)
        outside.hold()
        run = asyncio.create_task(app.send())
        await until(lambda: outside.calls)
        await app.service.erase_user("u")
        await store.erase_user("u")
        outside.release()
        with pytest.raises(RunFailed):
            await run
        # Waits for the write's thread, which the end of the run doesn't stop.
        await store.close()
        assert (await store.owners("u"))["items"] == []
