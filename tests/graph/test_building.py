import functools
from typing import Annotated, Literal

import pytest

from plait.agents import LlmAgent
from plait.errors import GraphError, InvalidArgument, PlaitError, RunFailed
from plait.graph import END, START, Command, GraphAgent, NodeConfig, State, StateGraph
from plait.runners import Runner
from plait.sessions import InMemorySessionService
from plait.testing import ScriptedModel
from tests.support.graphs import App, chain


async def noop(state):
    return {}


def graph_of(*names):
    graph = StateGraph(State)
    for name in names:
        graph.add_node(name, noop)
    return graph


def test_graph_errors_are_value_errors_and_plait_errors():
    assert issubclass(GraphError, ValueError)
    assert issubclass(GraphError, PlaitError)


def test_sync_function_is_refused_by_name():
    with pytest.raises(GraphError, match=r"Node 'slow'.*async def"):
        StateGraph(State).add_node("slow", lambda state: {})


def test_parameter_that_cannot_be_injected_is_refused():
    async def action(state, writter):
        return {}

    with pytest.raises(GraphError, match=r"Node 'a'.*'writter'.*Did you mean 'writer'"):
        StateGraph(State).add_node("a", action)


@pytest.mark.parametrize("name", ["", "a:b", "a|b", "a/b", "user", START, END, "a\n", 3])
def test_bad_node_name_is_refused(name):
    with pytest.raises(GraphError, match="can't be the name of a node"):
        StateGraph(State).add_node(name, noop)


def test_second_node_of_one_name_is_refused():
    with pytest.raises(GraphError, match="has a node 'a' already"):
        graph_of("a", "a")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"retries": 2}, "Did you mean 'retry'"),
        ({"retry": 0}, "retry must be"),
        ({"retry": "twice"}, "retry must be"),
        ({"timeout": -1}, "timeout must be"),
        ({"error_handler": "oops"}, "error_handler must be"),
        ({"config": {"name": "x"}}, "NodeConfig"),
    ],
)
def test_bad_option_is_refused_with_the_nodes_name(options, message):
    with pytest.raises(GraphError, match=f"Node 'a': .*{message}"):
        StateGraph(State).add_node("a", noop, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "gpt"}, "model must be"),
        ({"max_tool_iterations": 0}, "max_tool_iterations"),
        ({"history_limit": -1}, "history_limit"),
        ({"tools": [noop, noop]}, "Two tools are named 'noop'"),
        ({"tools": noop}, "list of tools"),
        ({"tools": [3]}, "A tool is a function"),
        ({"output_schema": object()}, "not a schema"),
        ({"output_schema": {"type": "objekt"}}, "not a valid JSON Schema"),
        ({"generation_config": {"temprature": 1}}, "temprature"),
    ],
)
def test_bad_llm_node_is_refused(options, message):
    with pytest.raises(GraphError, match=f"Node 'a': .*{message}"):
        StateGraph(State).add_llm_node("a", **{"model": ScriptedModel([]), **options})


def test_dangling_edge_names_the_nearest_node():
    graph = graph_of("triage", "billing").set_entry_point("triage").add_edge("triage", "biling")
    with pytest.raises(GraphError, match=r"'triage'.*'biling', which is not a node. Did you mean 'billing'"):
        graph.compile()


def test_dangling_route_and_source_are_refused():
    graph = graph_of("a").set_entry_point("a").add_conditional_edges("a", lambda state: "x", {"x": "gone"})
    with pytest.raises(GraphError, match="'gone', which is not a node"):
        graph.compile()
    with pytest.raises(GraphError, match="starts at 'b'"):
        graph_of("a").set_entry_point("a").add_edge("b", "a").compile()


def test_graph_without_entry_is_refused():
    with pytest.raises(GraphError, match="set_entry_point"):
        graph_of("a").compile()


def test_unreachable_node_is_refused_where_routes_are_declared():
    graph = graph_of("a", "b", "orphan").set_entry_point("a")
    graph.add_conditional_edges("a", lambda state: "b", ["b"])
    with pytest.raises(GraphError, match="from the entry to 'orphan'"):
        graph.compile()


def test_declared_command_destinations_count_as_edges():
    async def jump(state) -> Command[Literal["b"]]:
        return Command(goto="b")

    graph = graph_of("b", "orphan").add_node("a", jump).set_entry_point("a")
    with pytest.raises(GraphError, match=r"to 'orphan'\."):
        graph.compile()


def leave_for(name, **options):
    return Command(goto=name, **options)


def leave_graph_for(name):
    return leave_for(name, graph=Command.PARENT)


async def by_helper(state):
    return leave_for("b")


async def by_helper_or_not(state):
    return leave_for("b") if state else {"last_response": "never"}


async def by_helper_after_all(state) -> dict:
    return None or leave_for("b") or {}


def diverting(action):
    @functools.wraps(action)
    async def wrapper(state):
        return leave_for("b", update=await action(state))

    return wrapper


class Jumper:
    async def __call__(self, state):
        return leave_for("b")


@pytest.mark.parametrize(
    "action",
    [
        by_helper,
        by_helper_or_not,
        by_helper_after_all,
        diverting(noop),
        Jumper(),
        functools.partial(by_helper),
    ],
)
async def test_command_that_a_helper_builds_is_followed(action):
    graph = graph_of("b").add_node("a", action).set_entry_point("a")
    assert (await App(graph).send()).finished == ["a", "b"]


async def test_helper_may_build_the_command_of_a_handler_or_a_nested_graph():
    async def fail(state):
        raise OSError

    async def handle(state, error):
        return leave_for("b")

    async def leave(state):
        return leave_graph_for("b")

    async def leave_as_declared(state) -> Command[Literal["b"]]:
        return leave_graph_for("b")

    handled = graph_of("b").add_node("a", fail, error_handler=handle).set_entry_point("a")
    assert (await App(handled).send()).finished == ["a", "b"]
    for action in leave, leave_as_declared:
        child = GraphAgent("child", graph=chain(action).compile())
        parent = graph_of("b").add_agent_node("a", child).set_entry_point("a")
        assert (await App(parent).send()).finished[-2:] == ["a", "b"]


async def test_forgotten_edge_is_refused_if_no_node_can_route_and_else_logged(caplog):
    async def plain(state):
        if state:
            return {"last_response": str(state), **state}
        return None

    with pytest.raises(GraphError, match="from the entry to 'orphan'"):
        graph_of("orphan").add_node("a", plain).set_entry_point("a").compile()
    graph = graph_of("orphan").add_node("a", by_helper).set_entry_point("a")
    with pytest.raises(RunFailed, match="routed to 'b', which is not a node"):
        await App(graph).send()
    assert "from the entry to 'orphan'" in caplog.text


async def test_undeclared_routes_may_reach_any_node():
    graph = graph_of("a", "b").set_entry_point("a").add_conditional_edges("a", lambda state: "b")
    assert (await App(graph).send()).finished == ["a", "b"]


def test_state_schema_must_be_a_typed_dict_with_sound_reducers():
    class OneArgument(State):
        items: Annotated[list, lambda items: items]

    with pytest.raises(GraphError, match="reducer of state key 'items'"):
        StateGraph(OneArgument)
    with pytest.raises(GraphError, match=r"subclass of plait\.graph\.State"):
        StateGraph(dict)


async def test_compiled_graph_keeps_its_source_and_configs_and_ignores_later_changes():
    config = NodeConfig(name="First", description="Does it", metadata={"team": "x"})
    graph = StateGraph(State).add_node(name="a", action=noop, config=config).add_node("b", noop)
    compiled = graph.set_entry_point(key="a").add_edge(start="a", end="b").set_finish_point("b").compile()
    graph.add_node("late", noop).add_edge("b", "late")

    assert compiled.source is graph
    assert compiled.get_node_config("a") == config
    assert compiled.get_node_config("b").name == "b"
    assert compiled.get_node_config("late") is None
    assert (await App(GraphAgent(name="g", graph=compiled)).send()).finished == ["a", "b"]


def test_mixed_up_objects_get_a_pointer_to_the_right_one():
    graph = chain(noop)
    child = LlmAgent("child", model=ScriptedModel([]))
    with pytest.raises(GraphError, match=r"compile\(\)"):
        GraphAgent(name="g", graph=graph)
    with pytest.raises(GraphError, match="add_agent_node"):
        GraphAgent(name="g", graph=graph.compile(), sub_agents=[child])
    with pytest.raises(GraphError, match="add_agent_node"):
        graph.add_node("child", child)
    with pytest.raises(GraphError, match="GraphAgent"):
        graph.add_agent_node("child", graph.compile())
    with pytest.raises(InvalidArgument, match="GraphAgent"):
        Runner("app", graph.compile(), InMemorySessionService())


def test_mermaid_shows_kinds_routes_and_odd_names_as_text():
    graph = graph_of("end", 'say "hi" <b>').add_llm_node("reply", ScriptedModel([])).set_entry_point("end")
    graph.add_conditional_edges("end", lambda state: "x", {"x]": "reply", "y": 'say "hi" <b>'})
    assert graph.compile().to_mermaid().splitlines() == [
        "flowchart TD",
        "    START([start])",
        '    n_end["end"]',
        '    n1["say #34;hi#34; #60;b#62;"]',
        '    n_reply("reply")',
        "    END([end])",
        "    START --> n_end",
        '    n_end -.->|"x#93;"| n_reply',
        '    n_end -.->|"y"| n1',
        "    n1 --> END",
        "    n_reply --> END",
    ]
