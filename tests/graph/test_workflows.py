import asyncio

import pytest

from plait.agents import ChainAgent, CycleAgent, LlmAgent, ParallelAgent
from plait.errors import InvalidArgument, RunFailed
from plait.graph import State, StateGraph
from plait.testing import ScriptedModel, tool_call
from tests.support.graphs import App, link, texts


def agent(name, replies=None, **options):
    return LlmAgent(name, model=ScriptedModel(replies or (lambda _: f"{name} done")), **options)


async def test_chain_passes_on_the_replies_and_output_keys_of_parallel_agents():
    both = asyncio.Barrier(2)

    async def together(request):
        await both.wait()
        return request.instruction

    reviewers = [
        agent(name, together, instruction=f"{name} fine", output_key=name) for name in ("tone", "law")
    ]
    editor = agent("editor", instruction="{tone}, {law}")
    panel = ParallelAgent("panel", sub_agents=reviewers)
    result = await App(ChainAgent("flow", sub_agents=[panel, editor])).run()
    assert (result.text, result.state["tone"]) == ("editor done", "tone fine")
    assert result.state["node_responses"]["panel"] == "tone fine\n\nlaw fine"
    [request] = editor.model.requests
    assert request.instruction == "tone fine, law fine"
    assert [text.rpartition("\n")[2] for text in texts(request)] == ["law fine", "tone fine", "hi"]


async def test_graph_around_a_chain_gets_the_keys_that_it_declares():
    class Drafted(State):
        draft: str

    steps = [
        agent("one", output_key="notes"),
        agent("two", lambda it: it.instruction, instruction="{notes}!", output_key="draft"),
    ]
    graph = link(StateGraph(Drafted).add_agent_node("write", ChainAgent("steps", sub_agents=steps)), "write")
    state = (await App(graph).run()).state
    assert (state["draft"], "notes" in state) == ("one done!", False)


def stop(tool_context):
    tool_context.actions.escalate = True


async def test_cycle_ends_after_the_agent_that_escalates_and_the_outer_one_goes_on():
    critic = agent("critic", ["Redo.", tool_call("stop"), "Good."] * 2, tools=[stop])
    writer, polisher = agent("writer"), agent("polisher")
    inner = CycleAgent("inner", sub_agents=[writer, critic, polisher])
    assert (await App(CycleAgent("outer", sub_agents=[inner], max_iterations=2)).run()).text == "Good."
    assert (len(writer.model.requests), len(polisher.model.requests)) == (4, 2)


async def test_cycle_counts_its_rounds_anew_after_a_failed_turn():
    writer = agent("writer", ["one", RuntimeError("Down."), "one", "two", "three"])
    app = App(CycleAgent("loop", sub_agents=[writer], max_iterations=3))
    with pytest.raises(RunFailed):
        await app.run()
    assert (await app.run()).text == "three"


async def test_cycle_without_an_end_stops_at_max_steps():
    with pytest.raises(RunFailed, match="max_steps=9"):
        await App(CycleAgent("loop", sub_agents=[agent("writer")]), max_steps=9).run()


def test_wrong_sub_agents_are_refused():
    with pytest.raises(InvalidArgument, match="at least one agent"):
        ParallelAgent("panel")
    with pytest.raises(InvalidArgument, match="output_key='review'"):
        ParallelAgent("panel", sub_agents=[agent(name, output_key="review") for name in "ab"])
