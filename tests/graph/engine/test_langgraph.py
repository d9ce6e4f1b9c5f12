"""What `plait.graph.engine` and `plait.sessions.records` assume of LangGraph's internals, one assumption to a test.

These run LangGraph alone, so after an upgrade the name of a failing test says what has changed.
"""

import asyncio
import operator
from contextlib import suppress
from typing import Annotated, TypedDict

import pytest
from langchain_core.runnables import RunnableLambda
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.checkpoint.base import WRITES_IDX_MAP, Checkpoint
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.types import ERROR
from langgraph.constants import START
from langgraph.errors import GraphDrained, GraphInterrupt, NodeTimeoutError, ParentCommand
from langgraph.graph import StateGraph
from langgraph.runtime import RunControl, get_runtime
from langgraph.types import Command, Send

from plait.graph.engine.checkpoints import _LANGGRAPH_FORMAT, BEFORE_START
from plait.graph.engine.functional import CALL
from plait.graph.engine.interrupts import SEND
from plait.graph.engine.sends import Timed
from plait.sessions.head import is_state_key
from plait.sessions.records import JOIN, SENDS, TRIGGER

THREAD = {"configurable": {"thread_id": "t", "checkpoint_ns": ""}}


class Logged(TypedDict):
    log: Annotated[list, operator.add]


class Saver(InMemorySaver):
    """Keeps all that it is given, in order."""

    def __init__(self):
        super().__init__()
        self.saved, self.steps, self.configs, self.changed, self.task_writes = [], [], [], [], {}

    async def aput(self, config, checkpoint, metadata, new_versions):
        await asyncio.sleep(0)
        self.saved.append(checkpoint)
        self.steps.append(metadata["step"])
        self.configs.append(config["configurable"])
        self.changed.append(set(new_versions))
        return await super().aput(config, checkpoint, metadata, new_versions)

    async def aput_writes(self, config, writes, task_id, task_path=""):
        self.task_writes[task_id] = dict(writes)
        await super().aput_writes(config, writes, task_id, task_path)

    def values(self, channel):
        return [each["channel_values"][channel] for each in self.saved if channel in each["channel_values"]]

    def get_next_version(self, current, channel):
        return (current or 0) + 1


def build(*edges, options=None, **actions):
    """A graph with these edges. A node that has no action logs its name."""
    graph = StateGraph(Logged)
    for name in sorted({*(end for _, end in edges), *actions}):

        async def log(state, name=name):
            return {"log": [name]}

        graph.add_node(name, actions.get(name, log), **(options or {}).get(name, {}))
    for edge in edges:
        graph.add_edge(*edge)
    return graph.compile(checkpointer=Saver())


async def run(graph, config=THREAD, **options):
    return (await graph.ainvoke({"log": []}, config, durability="sync", **options))["log"]


def sending(*sends):
    async def spread(state):
        return Command(goto=list(sends))

    return spread


async def fail(state):
    raise ConnectionError


LINE = (START, "a"), ("a", "b")
UNEVEN_JOIN = (START, "a"), (START, "b"), ("b", "c"), (["a", "c"], "d")


async def test_edge_triggers_a_node_through_a_channel_named_for_it_that_holds_none():
    await run(graph := build(*LINE))
    assert graph.checkpointer.values(f"{TRIGGER}b") == [None]


async def test_join_is_a_channel_named_for_its_sources_that_holds_those_that_arrived():
    with pytest.raises(ConnectionError):
        await run(graph := build(*UNEVEN_JOIN, c=fail))
    assert graph.checkpointer.values(f"{JOIN}a+c:d")[-1] == {"a"}


async def test_deferred_trigger_is_a_pair_of_its_value_and_whether_all_else_has_ended():
    await run(graph := build((START, "a"), ("a", "b"), ("a", "late"), options={"late": {"defer": True}}))
    assert graph.checkpointer.values(f"{TRIGGER}late") == [(None, False), (None, True)]


async def test_deferred_join_is_such_a_pair_too():
    await run(graph := build(*UNEVEN_JOIN, options={"d": {"defer": True}}))
    assert ({"a", "c"}, True) in graph.checkpointer.values(f"{JOIN}a+c:d")


async def test_sends_wait_in_one_channel_in_their_order():
    sends = [Send("b", 2), Send("b", 1)]
    await run(graph := build((START, "a"), a=sending(*sends), b=lambda state: None))
    assert sends in graph.checkpointer.values(SENDS)


def test_every_channel_of_langgraphs_own_has_a_hidden_prefix():
    assert list(filter(is_state_key, build(*UNEVEN_JOIN).channels)) == ["log"]


async def test_checkpoint_has_the_format_and_the_keys_that_are_stored():
    await run(graph := build(*LINE))
    last = graph.checkpointer.saved[-1]
    keys = {"v", "id", "ts", "channel_values", "channel_versions", "versions_seen", "updated_channels"}
    assert (last["v"], set(last), set(Checkpoint.__annotations__)) == (_LANGGRAPH_FORMAT, keys, keys)


async def test_steps_count_from_minus_one_and_the_first_updates_only_start():
    await run(graph := build(*LINE))
    assert graph.checkpointer.steps == [BEFORE_START, 0, 1, 2]
    assert graph.checkpointer.saved[0]["updated_channels"] == [START]


async def test_checkpoint_ids_sort_in_order_and_each_names_its_parent():
    await run(graph := build(*LINE))
    ids = [checkpoint["id"] for checkpoint in graph.checkpointer.saved]
    assert ids == sorted(ids)
    assert [config["checkpoint_id"] for config in graph.checkpointer.configs[1:]] == ids[:-1]


async def test_new_versions_name_what_changed_and_the_last_checkpoint_updates_only_state():
    await run(graph := build(*LINE, a=lambda state: None))
    assert ["log" in changed for changed in graph.checkpointer.changed[-2:]] == [False, True]
    assert graph.checkpointer.saved[-1]["updated_channels"] == ["log"]


async def test_versions_seen_names_the_nodes_that_have_run():
    await run(graph := build(*LINE))
    assert {"a", "b"} & set(graph.checkpointer.saved[-2]["versions_seen"]) == {"a"}


async def test_run_without_input_starts_from_a_checkpoint_made_by_hand():
    graph, versions = build(*LINE), {"log": 1, START: 1}
    checkpoint = {"v": _LANGGRAPH_FORMAT, "id": "00000000-0000-6000-8000-000000000000", "ts": ""}
    checkpoint |= {"channel_values": {"log": ["old"], START: {}}, "channel_versions": versions}
    checkpoint |= {"versions_seen": {}, "updated_channels": [START]}
    await graph.checkpointer.aput(THREAD, checkpoint, {"source": "input", "step": BEFORE_START}, versions)
    assert await graph.ainvoke(None, THREAD) == {"log": ["old", "a", "b"]}


async def test_sync_durability_saves_a_step_before_the_next_begins():
    async def count(state):
        return {"log": [graph.checkpointer.steps[-1]]}

    graph = build(*LINE, a=count, b=count)
    assert await run(graph) == [0, 1]


async def test_own_keys_of_the_config_reach_the_checkpointer():
    await run(graph := build(*LINE), {"configurable": {"thread_id": "t", "__own": 1}})
    assert [config.get("__own") for config in graph.checkpointer.configs] == [1] * 4


async def test_compiled_node_can_be_replaced_and_its_flat_writers_apply_a_command():
    graph = build(*LINE)
    writers = graph.nodes["a"].flat_writers

    async def replacement(state, config):
        for writer in writers:
            writer.invoke(Command(update=[("log", ["replaced"])]), config)

    graph.nodes["a"].node = RunnableLambda(replacement)
    assert await run(graph) == ["replaced", "b"]


def test_first_writer_of_a_node_applies_its_command_and_the_others_follow_its_edges():
    first, edge = build(*LINE).nodes["a"].writers
    written = []
    config = {"configurable": {SEND: written.append}}
    for writer in first, edge:
        writer.invoke(Command(update=[("log", ["x"])], goto="c"), config)
    assert written == [[("log", ["x"]), (f"{TRIGGER}c", None)], [(f"{TRIGGER}b", None)]]


async def test_task_is_called_through_a_function_in_the_nodes_config():
    async def work(state, config):
        return {"log": [await config["configurable"][CALL](abs, ((-1,), {}), callbacks=None)]}

    assert await run(build((START, "a"), a=work)) == [1]


async def test_runtime_is_found_through_the_config_variable_and_names_the_task():
    async def work(state):
        runtime, token = get_runtime(), var_child_runnable_config.set(None)
        with pytest.raises(RuntimeError):
            get_runtime()
        var_child_runnable_config.reset(token)
        return {"log": [runtime.context, runtime.execution_info.task_id]}

    context, task_id = await run(graph := build((START, "a"), a=work), context="host")
    assert (context, "log" in graph.checkpointer.task_writes[task_id]) == ("host", True)


async def test_second_item_of_a_tasks_path_is_its_sends_place_or_else_its_name():
    async def where(state, config):
        return {"log": [config["metadata"]["langgraph_path"][1]]}

    assert await run(build(*LINE, a=sending(Send("b", 0), Send("b", 0)), b=where)) == ["b", 0, 1]


async def test_writes_merge_by_node_name_and_then_by_sends_place():
    async def item(number):
        return {"log": [number]}

    sends = [Send("b", number) for number in range(12)]
    graph = build((START, "a"), ("a", "z"), ("a", "c"), a=sending(*sends), b=item)
    assert await run(graph) == ["c", "z", *range(12)]


async def test_sends_argument_reaches_its_node_as_it_is():
    got, sent = [], Timed("job", None)
    await run(build((START, "a"), a=sending(Send("b", sent)), b=lambda state: got.append(state)))
    assert got[0] is sent


async def test_sends_timeout_is_applied_outside_the_node():
    async def stubborn(state):
        with suppress(Exception):
            await asyncio.Event().wait()

    with pytest.raises(NodeTimeoutError):
        await run(build((START, "a"), a=sending(Send("b", {}, timeout=0.01)), b=stubborn))


async def test_empty_interrupt_ends_the_run_quietly_once_its_siblings_have_finished():
    async def pause(state):
        paused.set()
        raise GraphInterrupt()

    async def sibling(state):
        await paused.wait()
        for _ in range(20):
            await asyncio.sleep(0)
        ran.append("sibling")

    paused, ran = asyncio.Event(), []
    await run(
        build((START, "a"), (START, "b"), ("b", "c"), a=pause, b=sibling, c=lambda state: ran.append("c"))
    )
    assert ran == ["sibling"]


async def test_failure_cancels_the_other_nodes_of_its_step():
    async def sibling(state):
        tasks.append(asyncio.current_task())
        await asyncio.Event().wait()

    tasks = []
    with pytest.raises(ConnectionError):
        await run(build((START, "a"), (START, "b"), a=sibling, b=fail))
    await asyncio.wait(tasks, timeout=60)
    assert tasks[0].cancelled()


async def test_failure_is_saved_as_a_write_with_a_fixed_index():
    with pytest.raises(ConnectionError):
        await run(graph := build((START, "a"), a=fail))
    assert any(ERROR in writes for writes in graph.checkpointer.task_writes.values())
    assert WRITES_IDX_MAP[ERROR] < 0


async def test_command_for_the_parent_leaves_an_outermost_graph_as_an_exception():
    async def leave(state):
        return Command(graph=Command.PARENT, goto="elsewhere")

    with pytest.raises(ParentCommand):
        await run(build(*LINE, a=leave))


async def test_drain_stops_the_run_after_its_step_is_saved():
    control = RunControl()
    with pytest.raises(GraphDrained):
        await run(graph := build(*LINE, a=lambda state: control.request_drain()), control=control)
    assert graph.checkpointer.steps[-1] == 1


@pytest.mark.parametrize("cleared", [False, True])
async def test_graph_run_in_a_node_inherits_the_checkpointer_unless_the_config_variable_is_cleared(cleared):
    inner = build(*LINE).builder.compile()

    async def work(state):
        if cleared:
            var_child_runnable_config.set(None)
        await inner.ainvoke({"log": []})

    await run(graph := build((START, "a"), a=work))
    assert any(config["checkpoint_ns"] for config in graph.checkpointer.configs) != cleared
