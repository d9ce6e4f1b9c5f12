"""Replaying sessions that began before a node was renamed and the state migrated."""

import pytest
from pydantic import create_model

from plait.agents import Learning, Window
from plait.errors import RunFailed
from plait.evals import Recording, replay
from plait.graph import GraphAgent, Send, State, StateGraph, interrupt
from plait.memory import MemoryStore
from plait.runners import Runner, answer
from plait.sessions import InMemorySessionService
from plait.testing import ScriptedModel, tool_call
from plait.tools import FunctionTool

IDS = {"user_id": "u", "session_id": "s"}


def till(version, instruction="Be kind."):
    """Version 2 renames every node but one, and counts cents in place of euros."""
    field, unit = ("euros", 1) if version == 1 else ("cents", 100)
    Balance = create_model("Balance", **{field: int})

    class Till(State):
        balance: Balance
        regular: bool

    def name(node):
        return f"{node} {version}"

    def formerly(node):
        return {"formerly": f"{node} 1"} if version > 1 else {}

    async def charge(state):
        before = getattr(state.get("balance"), field, 0)
        return {"balance": Balance(**{field: before + 5 * unit})}

    async def wrap(sent):
        return {}

    async def confirm(state, ctx):
        if state["user_input"] == "break":
            raise ValueError("The drawer is stuck.")
        if state["user_input"] == "ask":
            interrupt({"key": ctx.idempotency_key})
        thanks = " Thanks again." if state["user_input"] == "bye" and state.get("regular") else ""
        return {"last_response": f"€{getattr(state['balance'], field) // unit}.{thanks}"}

    def migrate(state, from_version):
        if "balance" in state:
            state["balance"] = {"cents": state["balance"]["euros"] * 100}
        return state | {"regular": True}

    graph = StateGraph(Till).set_entry_point(name("greet"))
    graph.add_llm_node(name("greet"), ScriptedModel(lambda _: "Hello."), instruction, **formerly("greet"))
    graph.add_llm_node("advise", ScriptedModel(lambda _: "Buy more."), "Advise.")
    for action in charge, wrap, confirm:
        graph.add_node(name(action.__name__), action, **formerly(action.__name__))
    graph.add_edge(name("greet"), "advise").add_edge("advise", name("charge"))
    graph.add_conditional_edges(name("charge"), lambda state: [Send(name("wrap"), 1)] * 2, [name("wrap")])
    graph.add_edge(name("wrap"), name("confirm"))
    return GraphAgent("till", graph=graph.compile(version=version, migrate=migrate if version > 1 else None))


async def recorded(tmp_path, instruction="Be kind."):
    """Version 1 runs a turn, fails one, runs another and pauses one, which version 2 ends before its own."""
    sessions = InMemorySessionService()
    old, new = Runner("shop", till(1), sessions), Runner("shop", till(2, instruction), sessions)
    await old.run("hi", **IDS)
    with pytest.raises(RunFailed):
        await old.run("break", **IDS)
    await old.run("more", **IDS)
    [question] = (await old.run("ask", **IDS)).interrupts
    await new.run(answer({question.id: {}}), **IDS)
    last = await new.run("bye", **IDS)
    (await Recording.of(sessions, app_name="shop", **IDS)).save(tmp_path / "till.json")
    return Recording.load(tmp_path / "till.json"), last


async def test_new_code_replays_the_turns_before_across_and_after_a_deploy(tmp_path):
    recording, last = await recorded(tmp_path)
    report = await replay(till(2), recording)
    assert (report.ok, report.compared) == (True, 5), str(report)
    assert [result.text for result in report.results] == ["€5.", "", "€15.", "€20.", "€25. Thanks again."]
    assert report.results[-1].state["messages"] == last.state["messages"]


async def test_each_version_can_replay_just_the_turns_that_it_ran(tmp_path):
    recording, _ = await recorded(tmp_path, "Be brief.")
    changed = await replay(till(2, "Be brief."), recording)
    assert (changed.divergence.turn, changed.divergence.path) == (1, "/1/greet 1/model 0")
    assert "-instruction: Be kind.\n+instruction: Be brief." in changed.divergence.diff

    new = await replay(till(2, "Be brief."), recording, skip_older=True)
    assert (new.ok, list(new.skipped), new.results[0].text) == (True, [1, 2, 3, 4], "€25. Thanks again.")
    old = await replay(till(1), recording)
    assert (old.ok, old.compared) == (True, 3)
    assert old.skipped == {
        4: "It was run by versions 1 to 2 of the graph, and this is version 1.",
        5: "It was run by version 2 of the graph, and this is version 1.",
    }


def clerk(version):
    def pay():
        """Pay."""

    def reply(request):
        return tool_call("pay") if request.contents[-1].get_text() == "pay" else "I have noted that. " * 9

    def learn(request):
        return {"facts": [{"quote": "I play the oboe", "fact": "The user plays the oboe.", "replaces": None}]}

    graph = StateGraph().set_entry_point(name := f"clerk_{version}")
    graph.add_llm_node(
        name,
        ScriptedModel(reply),
        "Help.",
        [FunctionTool(pay, require_approval=True)],
        window=Window(1100, summarizer=ScriptedModel(lambda request: "Much was noted.")),
        memory=Learning(ScriptedModel(learn)),
        formerly=[f"clerk_{each}" for each in range(1, version)],
    )
    return GraphAgent("desk", graph=graph.compile(version=version))


async def test_renamed_node_with_summaries_and_memory_replays_after_each_of_two_deploys():
    sessions, question = InMemorySessionService(), None
    async with MemoryStore(":memory:", embedder=None) as memory:
        for version in 1, 2, 3:
            runner = Runner("shop", clerk(version), sessions, memory)
            if question:
                await runner.run(answer({question.id: {"status": "approved"}}), **IDS)
            for _ in range(4):
                await runner.run("I play the oboe. " + "It is a long story. " * 9, **IDS)
            [question] = (await runner.run("pay", **IDS)).interrupts
            recording = await Recording.of(sessions, app_name="shop", **IDS)
            report = await replay(clerk(version), recording)
            assert (report.ok, report.compared) == (True, 5 * version), str(report)
            assert f"clerk_{version}/summary 0".encode() in recording.dumps()
