from typing import Annotated

import pytest

from plait.errors import ResumeError
from plait.graph import END, Command, Send, State, StateGraph, append_list
from tests.support.graphs import IDS, App, chain, link, side_by_side


@pytest.mark.parametrize("source", ["node", "entry"])
@pytest.mark.parametrize("edited", ["tech", "late", "each", "billing", END])
@pytest.mark.parametrize("original", ["billing", "each"])
async def test_fork_with_edited_state_goes_where_that_state_leads(source, original, edited):
    class Routed(State):
        kind: str

    async def step(state):
        pass

    def route(state):
        return [Send("each", 1), Send("each", 2)] if state["kind"] == "each" else state["kind"]

    graph = StateGraph(Routed)
    for name in ("sort", "billing", "tech", "each", "audit", "late"):
        graph.add_node(name, step, defer=name == "late")
    if source == "node":
        link(graph, "sort", "audit")
    app = App(graph.add_conditional_edges("sort" if source == "node" else "__start__", route))
    await app.service.create_session(app_name="app", **IDS, state={"kind": original})
    await app.send()
    steps = await app.service.get_history(app_name="app", **IDS)
    [number] = [step.number for step in steps if original in step.next]
    fork = await app.service.fork_session(app_name="app", **IDS, step=number, state={"kind": edited})
    await app.runner.resume(user_id="u", session_id=fork.id)
    steps = await app.service.get_history(app_name="app", user_id="u", session_id=fork.id)
    expected = {edited, "audit" if source == "node" else END} - {END}
    assert {name for step in steps[:-1] for name in step.ran} == set(steps[-1].next) == expected


class Logged(State):
    kind: str
    log: Annotated[list, append_list]


def logging_graph(*names, defer=None):
    def node(name):
        async def log(state):
            return {"log": [state if isinstance(state, str) else name]}

        return log

    graph = StateGraph(Logged)
    for name in names:
        graph.add_node(name, node(name), defer=name == defer)
    return graph


async def log_of_fork(graph, original, edited):
    app = App(graph)
    await app.service.create_session(app_name="app", **IDS, state={"kind": original})
    await app.send()
    edits = {"kind": edited, "log": []}
    fork = await app.service.fork_session(app_name="app", **IDS, step=2, state=edits)
    return (await app.runner.resume(user_id="u", session_id=fork.id)).state["log"]


@pytest.mark.parametrize(("original", "edited"), [("more", END), (END, "more")])
async def test_deferred_join_of_a_fork_still_runs_once_and_last(original, edited):
    graph = side_by_side(logging_graph("a", "b", "join", "more", defer="join"), "a", "b")
    graph.add_edge(["a", "b"], "join").add_conditional_edges("a", lambda state: state["kind"])
    assert await log_of_fork(graph, original, edited) == (["join"] if edited == END else ["more", "join"])


async def test_fork_keeps_the_sends_of_a_command_and_those_that_follow_a_send():
    async def start(state):
        return Command(goto=Send("work", "own"))

    graph = logging_graph("work", "item").add_node("start", start).set_entry_point("start")
    graph.add_conditional_edges("start", lambda state: Send("work", state["kind"]))
    graph.add_conditional_edges("__start__", lambda state: [Send("item", "x"), Send("item", "y")])
    graph.add_conditional_edges("item", lambda state: Send("work", state["log"][-1]))
    assert await log_of_fork(graph, "old", "new") == ["own", "x", "y", "new"]


async def test_fork_of_a_last_step_has_nothing_to_resume_and_takes_a_message():
    async def reply(state):
        return {"last_response": state["user_input"]}

    app = App(chain(reply))
    await app.run("source")
    fork = await app.service.fork_session(app_name="app", **IDS, step=2)
    with pytest.raises(ResumeError, match="fork of a turn's last step"):
        await app.runner.resume(user_id="u", session_id=fork.id)
    assert (await app.runner.run("own", user_id="u", session_id=fork.id)).text == "own"
