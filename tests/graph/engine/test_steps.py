"""The loop that runs a graph's steps, where it does what LangGraph's own would."""

import asyncio
import operator
import random
from copy import deepcopy
from itertools import filterfalse
from typing import Annotated, TypedDict

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_config, get_stream_writer
from langgraph.func import task
from langgraph.graph import StateGraph as PlainGraph

from plait.errors import RunFailed
from plait.graph import START, Command, RetryPolicy, Send, State, StateGraph, interrupt
from plait.graph.engine.checkpoints import Checkpoints
from plait.graph.engine.tasks import SLICE
from plait.sessions.head import is_state_key
from plait.sessions.records import JOIN, SENDS, TRIGGER
from tests.support.graphs import App, agent_of, chain, link, side_by_side

DUE = (TRIGGER, JOIN, SENDS)


class Logged(State):
    log: Annotated[list, operator.add]


class PlainLogged(TypedDict):
    log: Annotated[list, operator.add]


def random_graph(graph, seed):
    """Edges, joins, deferred nodes, commands and `Send`s, all of which lead to later nodes."""
    chance, names = random.Random(seed), list("hcafdbge")
    for index, name in enumerate(names):
        later = names[index + 1 :]
        chosen = chance.sample(later, min(len(later), chance.randrange(3)))
        goto = [Send(to, {"log": []}) if chance.random() < 0.5 else to for to in chosen]

        async def action(state, name=name, goto=goto):
            return Command(update={"log": [f"{name} saw {len(state['log'])}"]}, goto=goto)

        graph.add_node(name, action, defer=chance.random() < 0.2)
    for index, name in enumerate(names):
        sources = chance.sample(names[:index], min(index, chance.randrange(3)))
        graph.add_edge(sources if len(sources) > 1 else next(iter(sources), START), name)
    return graph


@pytest.mark.parametrize("seed", range(60))
async def test_each_step_has_the_checkpoint_that_langgraphs_own_loop_makes(seed, monkeypatch):
    plain, config = random_graph(PlainGraph(PlainLogged), seed), {"configurable": {"thread_id": "t"}}
    expected, found, save = [], [], Checkpoints.save

    class Saver(InMemorySaver):
        async def aput(self, config, checkpoint, metadata, new_versions):
            expected.append(essence(checkpoint, new_versions))
            return await super().aput(config, checkpoint, metadata, new_versions)

    def noting_save(self, checkpoint, metadata, changed, parent):
        found.append(essence(checkpoint, changed))
        save(self, checkpoint, metadata, changed, parent)

    monkeypatch.setattr(Checkpoints, "save", noting_save)
    final = await plain.compile(Saver()).ainvoke({"log": []}, config, durability="sync")
    assert (await App(random_graph(StateGraph(Logged), seed)).run()).state["log"] == final["log"]
    assert found == expected[1:]


def essence(checkpoint, changed):
    """What a checkpoint has for the channels that make nodes run, and who has seen which."""
    values = {key: deepcopy(it) for key, it in checkpoint["channel_values"].items() if key.startswith(DUE)}
    updated, changed = (
        sorted(filterfalse(is_state_key, keys)) for keys in (checkpoint["updated_channels"], changed)
    )
    seen = {node: set(keys) for node, keys in checkpoint["versions_seen"].items() if node != "__input__"}
    return values, updated, changed, seen


def fan_out(item, count):
    graph = StateGraph(Logged).add_node("item", item)
    return graph.add_conditional_edges(START, lambda state: [Send("item", n) for n in range(count)], ["item"])


async def test_wide_send_leaves_the_event_loop_to_others_and_merges_in_order():
    async def item(number):
        started.append(number)
        return {"log": [number]}

    started, seen, count = [], set(), 5 * SLICE
    run = asyncio.create_task(App(fan_out(item, count)).run())
    while not run.done():
        seen.add(len(started))
        await asyncio.sleep(0)
    assert seen == set(range(0, count + 1, SLICE))
    assert run.result().state["log"] == list(range(count))


async def test_all_nodes_of_a_wide_send_are_at_work_together():
    async def item(number):
        return {"log": [await barrier.wait()]}

    barrier = asyncio.Barrier(3 * SLICE)
    assert len((await App(fan_out(item, barrier.parties)).run()).state["log"]) == barrier.parties


async def test_failure_in_a_wide_send_starts_no_more_and_a_resume_runs_each_once():
    async def item(number):
        if number == 3 and faults:
            raise faults.pop()
        ran.append(number)
        return {"log": [number]}

    ran, faults, count = [], [ConnectionError()], 5 * SLICE
    app = App(fan_out(item, count))
    with pytest.raises(RunFailed, match="ConnectionError"):
        await app.run()
    assert len(ran) < 3 * SLICE
    await app.resume()
    assert sorted(ran) == (await app.state())["log"] == list(range(count))


async def test_node_whose_task_is_cancelled_from_outside_fails_the_run():
    async def item(number):
        asyncio.current_task().cancel()
        await asyncio.sleep(0)

    with pytest.raises(RunFailed, match="though nothing cancelled the run"):
        await App(fan_out(item, 2)).run()


async def test_jump_to_the_parent_lets_nodes_finish_that_wait_for_a_slot():
    async def leave(state):
        return Command(graph=Command.PARENT, update={"log": ["left"]})

    async def stay(state):
        return {"log": ["stayed"]}

    inner = StateGraph(Logged).add_node("a", leave).add_node("b", stay).add_node("c", stay)
    outer = StateGraph(Logged).add_agent_node("inner", agent_of(side_by_side(inner, *"abc"), "inner"))
    result = await App(link(outer, "inner"), max_parallel=1).run()
    assert sorted(result.state["log"]) == ["left", "stayed", "stayed"]


async def test_code_written_for_langgraph_finds_its_config_in_a_node():
    async def work(state):
        get_stream_writer()("dropped")
        return {"last_response": get_config()["metadata"]["langgraph_node"]}

    assert (await App(chain(work)).run()).text == "work"


async def test_plain_graph_in_a_node_may_send_a_command_to_its_parent():
    async def work(state):
        plain = PlainGraph(PlainLogged).add_edge(START, "up")
        plain.add_node("up", lambda state: Command(graph=Command.PARENT, update={"log": ["up"]}))
        await plain.compile().ainvoke({"log": []})

    assert (await App(chain(work, schema=Logged)).run()).state["log"] == ["up"]


async def test_langgraph_tasks_nest_retry_and_run_from_threads_once_across_a_pause():
    calls = []

    @task(retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    def flaky(number):
        calls.append(number)
        if calls.count(number) == 1:
            raise ConnectionError
        return number

    @task
    def in_thread(number):
        return flaky(number).result() * 10

    @task
    async def never_awaited():
        await asyncio.sleep(0.01)
        calls.append(0)

    async def work(state):
        results = await asyncio.gather(in_thread(1), flaky(2))
        never_awaited()
        interrupt("Go on?")
        return {"log": results}

    app = App(chain(work, schema=Logged))
    [question] = (await app.send()).questions
    assert sorted(calls) == [0, 1, 1, 2, 2]
    await app.answer(question, {})
    assert (len(calls), (await app.state())["log"]) == (5, [10, 2])


async def test_each_send_and_each_step_has_its_own_tasks_and_so_has_an_entry_router():
    @task
    async def double(number):
        return number * 2

    async def spread(state):
        return [Send("item", number) for number in range(await double(1))]

    async def item(number):
        return {"log": [await double(number + 10)]}

    async def last(state):
        return {"log": [await double(50)]}

    graph = StateGraph(Logged).add_node("item", item).add_node("last", last).add_edge("item", "last")
    graph.add_conditional_edges(START, spread, ["item"])
    assert (await App(graph).run()).state["log"] == [20, 22, 100]
