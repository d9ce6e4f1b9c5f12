"""A `Send`'s timeout reaches the node's retries, callbacks and error handler, wherever the `Send` came from."""

import asyncio
from typing import Annotated

import pytest

from plait.graph import (
    START,
    Command,
    NodeCallbacks,
    RetryPolicy,
    Send,
    State,
    StateGraph,
    append_list,
    interrupt,
)
from tests.support.graphs import IDS, App, agent_of, link

SOURCES = ["command", "router", "entry router"]
HANDLED = ["slow: NodeTimeoutError"]


class Logged(State):
    log: Annotated[list, append_list]
    job: str


def timed(source, errors, asks=False):
    def sends(state):
        return [Send("work", state.get("job", "slow"), timeout=0.02)]

    async def spread(state):
        return Command(goto=sends(state)) if source == "command" else None

    async def work(job):
        if asks:
            interrupt("Go on?")
        await asyncio.Event().wait()

    graph = StateGraph(Logged).add_node(
        "work",
        work,
        retry=RetryPolicy(max_attempts=2, initial_interval=0, retry_on=Exception),
        callbacks=NodeCallbacks(on_error=[lambda ctx, state, error: errors.append(error)]),
        error_handler=lambda job, error: {"log": [f"{job}: {type(error.error).__name__}"]},
    )
    if source != "entry router":
        graph.add_node("spread", spread, destinations=["work"]).set_entry_point("spread")
    if source != "command":
        graph.add_conditional_edges("spread" if source == "router" else START, sends, ["work"])
    return graph


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("asks", [False, True])
@pytest.mark.parametrize("source", SOURCES)
async def test_timeout_is_retried_and_handled_also_after_a_pause(source, asks, nested):
    errors = []
    graph = timed(source, errors, asks)
    app = App(link(StateGraph(Logged).add_agent_node("child", agent_of(graph)), "child") if nested else graph)
    for question in (await app.send()).questions:
        await app.answer(question, {})
    assert ((await app.state())["log"], len(errors)) == (HANDLED, 2)


@pytest.mark.parametrize("edited", [False, True])
@pytest.mark.parametrize("source", SOURCES)
async def test_timeout_holds_in_a_fork(source, edited):
    app = App(timed(source, []))
    await app.send()
    [step] = [step for step in await app.service.get_history(app_name="app", **IDS) if "work" in step.next]
    state = {"job": "other"} if edited else None
    fork = await app.service.fork_session(app_name="app", **IDS, step=step.number, state=state)
    result = await app.runner.resume(user_id="u", session_id=fork.id)
    assert result.state["log"] == (["other: NodeTimeoutError"] if edited and source != "command" else HANDLED)


async def test_send_from_a_nested_graph_to_its_parent_keeps_its_timeout():
    async def spread(state):
        return Command(graph=Command.PARENT, goto=[Send("work", "slow", timeout=0.02)])

    async def work(job):
        await asyncio.Event().wait()

    child = agent_of(link(StateGraph().add_node("spread", spread), "spread"))
    graph = StateGraph(Logged).add_agent_node("child", child, destinations=["work"])
    graph.add_node(
        "work", work, error_handler=lambda job, error: {"log": [f"{job}: {type(error.error).__name__}"]}
    )
    assert (await App(link(graph, "child")).run()).state["log"] == HANDLED
