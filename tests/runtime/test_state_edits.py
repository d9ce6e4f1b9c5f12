"""An edit through `ctx.state` is stored exactly once, however it is written."""

import operator
from typing import Annotated

import pytest

from plait.errors import RunFailed
from plait.graph import State, StateGraph, append_list, merge_dict
from plait.testing import ScriptedModel, tool_call
from plait.tools import FunctionTool
from tests.support.graphs import IDS, App, link


class Shop(State):
    plain: list
    count: int
    log: Annotated[list, append_list]
    added: Annotated[list, operator.add]
    prices: Annotated[dict, merge_dict]
    merged: Annotated[dict, operator.or_]
    tags: Annotated[set, operator.or_]
    total: Annotated[int, operator.add]


START = {
    "plain": ["a"],
    "count": 1,
    "log": [{"n": 1}],
    "added": ["a"],
    "prices": {"a": {"eur": 1}},
    "merged": {"a": 1},
    "tags": {"a"},
    "total": 10,
}
# What is done to `state`, and the key and value that come of it.
EDITS = {
    "state['plain'].append('b')": ("plain", ["a", "b"]),
    "state['plain'] += ['b']": ("plain", ["a", "b"]),
    "state['count'] += 1": ("count", 2),
    "state['log'].append('b')": ("log", [{"n": 1}, "b"]),
    "state['log'] += ['b']; state['log'] += ['c']": ("log", [{"n": 1}, "b", "c"]),
    "state['log'] = state['log'] + ['b']": ("log", [{"n": 1}, "b"]),
    "state['log'] = ['b']": ("log", [{"n": 1}, "b"]),
    "state['log'] = state['log']": ("log", [{"n": 1}]),
    "state['log'][0]['n'] = 2": ("log", [{"n": 2}]),
    "state['log'].clear()": ("log", []),
    "state.setdefault('log', []).append('b')": ("log", [{"n": 1}, "b"]),
    "state['added'].append('b')": ("added", ["a", "b"]),
    "state['added'] += ['b']": ("added", ["a", "b"]),
    "state['added'] = [*state['added'], 'b']": ("added", ["a", "b"]),
    "state['added'] = ['b']": ("added", ["a", "b"]),
    "state['prices']['b'] = 2": ("prices", {"a": {"eur": 1}, "b": 2}),
    "state['prices']['a']['eur'] = 2": ("prices", {"a": {"eur": 2}}),
    "state['prices'] |= {'b': 2}": ("prices", {"a": {"eur": 1}, "b": 2}),
    "del state['prices']['a']": ("prices", {}),
    "state['merged']['b'] = 2": ("merged", {"a": 1, "b": 2}),
    "state['tags'].add('b')": ("tags", {"a", "b"}),
    "state['total'] = 5": ("total", 15),
}


def editor(edit, name="edit", sync=False):
    def blocking(ctx):
        exec(edit, {"state": ctx.state})

    async def action(ctx):
        blocking(ctx)

    return FunctionTool(blocking if sync else action, name=name)


async def shop(graph):
    app = App(graph)
    await app.service.create_session(app_name="app", **IDS, state=START)
    return app


def calling(*tools, **options):
    model = ScriptedModel([[tool_call(tool.name) for tool in tools], "Done"])
    return link(StateGraph(Shop).add_llm_node("work", model, tools=tools, **options), "work")


async def assert_state(app, **changed):
    result = await app.run()
    for state in (result.state, await app.state()):
        assert {key: state[key] for key in START} == START | changed


@pytest.mark.parametrize("place", ["node", "tool", "sync tool", "once"])
@pytest.mark.parametrize("edit", EDITS)
async def test_edit_is_stored_once(edit, place):
    async def work(ctx):
        def action():
            exec(edit, {"state": ctx.state})

        await ctx.once("edit", action) if place == "once" else action()

    if "tool" in place:
        graph = calling(editor(edit, sync=place == "sync tool"))
    else:
        graph = link(StateGraph(Shop).add_node("work", work), "work")
    await assert_state(await shop(graph), **dict([EDITS[edit]]))


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize(
    ("edit", "key", "expected"),
    [
        ("state['log'].append('{}')", "log", [{"n": 1}, "b", "c"]),
        ("state['prices']['{}'] = 2", "prices", {"a": {"eur": 1}, "b": 2, "c": 2}),
        ("state['added'] = ['{}']", "added", ["a", "b", "c"]),
        ("state['added'].append('{}')", "added", ["a", "b", "c"]),
        ("state['added'] += ['{}']", "added", ["a", "b", "c"]),
        ("state['merged']['{}'] = 2", "merged", {"a": 1, "b": 2, "c": 2}),
    ],
)
async def test_edits_of_two_tools_are_both_kept(edit, key, expected, parallel):
    tools = [editor(edit.format(name), name) for name in "bc"]
    await assert_state(await shop(calling(*tools, tool_parallel=parallel)), **{key: expected})


@pytest.mark.parametrize("key", ["log", "added"])
async def test_edits_of_two_parallel_nodes_are_both_kept(key):
    graph = StateGraph(Shop)
    for name in "bc":

        async def work(ctx, name=name):
            ctx.state[key].append(name)

        graph.add_node(name, work).set_entry_point(name)
    await assert_state(await shop(graph), **{key: [*START[key], "b", "c"]})


async def test_parallel_tools_that_edit_one_key_without_a_reducer_fail_the_run():
    tools = [editor(f"state['plain'].append('{name}')", name) for name in "bc"]
    app = await shop(calling(*tools, tool_parallel=True))
    with pytest.raises(RunFailed, match="both wrote state key 'plain'"):
        await app.run()


async def test_edits_of_a_tool_that_fails_are_dropped():
    edit = "state['log'][0]['n'] = 2; state['plain'].append('b'); state['prices']['a'].clear(); 1 / 0"
    await assert_state(await shop(calling(editor(edit))))
