"""Agents that share a session, or a name, still keep their private memory and their tool calls apart."""

import pytest

from plait.agents import LlmAgent
from plait.graph import StateGraph
from plait.memory import MemoryStore
from plait.testing import ScriptedModel, tool_call
from plait.types import Part
from tests.support.graphs import App, agent_of, chain, link

SECRET = "the vault code is swordfish"


@pytest.fixture
async def store(tmp_path):
    async with MemoryStore(tmp_path / "memory.db", embedder=None) as store:
        yield store


async def test_session_events_show_an_agents_recall_to_that_agent_alone(store, monkeypatch):
    await store.for_agent("keeper", "u").add(SECRET)
    seen = {}

    async def read(state, ctx):
        seen[ctx.memory.agent_id] = ctx.session.events

    answer = [Part(text=f"I recall that {SECRET}", thought=True), "I can't say"]
    model = ScriptedModel([tool_call("recall", query="vault"), tool_call("remember", content=SECRET), answer])
    graph = StateGraph().add_llm_node("keeper", model, memory=True)
    graph.add_node("other", read).add_node("own", read, agent_id="keeper")
    app = App(link(graph, "keeper", "other", "own"), memory=store)
    await app.send("vault?")
    assert "swordfish" in repr(seen["keeper"])
    assert "swordfish" not in repr(seen["flow"])
    assert [event.get_text() for event in seen["flow"] if event.content] == ["vault?", "I can't say"]

    # The same holds for a long session, whose events are loaded when they are read.
    monkeypatch.setattr("plait.context.session.FEW_EVENTS", 0)
    seen.clear()
    await App(chain(read), app.service, memory=store).send("Again?")
    assert "I can't say" in repr(seen["flow"])
    assert "swordfish" not in repr(seen["flow"])


@pytest.mark.parametrize("shape", ["agent", "sub-agent", "graph"])
async def test_one_agent_under_two_ids_shares_neither_memory_nor_tool_calls(store, shape):
    def look_up():
        return "account 4711"

    calls = [tool_call("remember", content=SECRET), tool_call("look_up")]
    model = ScriptedModel([calls, "Noted", "Nothing", "Still there"])
    agent = LlmAgent("clerk", model=model, tools=[look_up], memory=True)
    if shape == "sub-agent":
        handing = ScriptedModel(lambda request: tool_call("transfer_to_agent", agent_name="clerk"))
        agent = LlmAgent("front", model=handing, sub_agents=[agent])
    elif shape == "graph":
        agent = agent_of(link(StateGraph().add_agent_node("clerk", agent), "clerk"), "office")
    graph = StateGraph()
    for node, agent_id in (("one", "sales"), ("two", "legal"), ("three", "sales")):
        graph.add_agent_node(node, agent, agent_id=agent_id)
    await App(link(graph, "one", "two", "three"), memory=store).send("What is the vault code?")
    legal, sales = (repr(request.contents) for request in model.requests[2:])
    assert [word in legal for word in ("swordfish", "4711")] == [False, False]
    assert [word in sales for word in ("swordfish", "4711")] == [True, True]
