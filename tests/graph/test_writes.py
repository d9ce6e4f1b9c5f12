"""Only what a node returns changes the state, and it does so once."""

import json
import operator
from collections import Counter, OrderedDict, defaultdict, deque
from copy import deepcopy
from typing import Annotated

import pytest
from pydantic import BaseModel

from plait.agents import BaseAgent, LlmAgent
from plait.errors import RunFailed
from plait.events import Event
from plait.graph import Command, RetryPolicy, Send, State, StateGraph, append_list, merge_dict
from plait.testing import ScriptedModel, tool_call
from plait.types import Content, Part
from tests.support.graphs import App, agent_of, chain, link, side_by_side

AT_ONCE = RetryPolicy(max_attempts=2, initial_interval=0, jitter=False, retry_on=Exception)


def group(current, update):
    for name, items in update.items():
        current.setdefault(name, []).extend(items)
    return current


class Desk(State):
    profile: dict
    log: Annotated[list, append_list]
    index: Annotated[dict, merge_dict]
    total: Annotated[int, operator.add]
    groups: Annotated[dict, group]
    seen: list


async def fill(state):
    return {"profile": {"tags": ["a"]}, "log": [{"n": 1}], "index": {"k": {"n": 1}}, "total": 1}


def vandalize(state):
    state["profile"]["tags"].append("b")
    state.get("log")[0]["n"] = 2
    state["log"].append("extra")
    dict(state)["index"]["k"]["n"] = 2
    state["messages"][-1].parts[0].text = "changed"


def look(state):
    return [state["profile"], state["log"], state["index"], state["messages"][0].get_text()]


UNTOUCHED = [{"tags": ["a"]}, [{"n": 1}], {"k": {"n": 1}}, "hi"]


@pytest.mark.parametrize("where", ["node", "session", "router", "instruction", "mapper", "retry"])
async def test_change_in_place_reaches_neither_later_nodes_nor_the_store(where):
    tries = []

    async def meddle(state, ctx):
        if where == "retry" and not tries:
            tries.append(vandalize(state))
            raise OSError
        assert look(state) == UNTOUCHED
        if where in ("node", "session"):
            vandalize({"node": state, "session": ctx.session.state}[where])

    def meddler(place, result):
        return lambda state: (where == place and vandalize(state)) or result

    async def report(state):
        return {"seen": look(state)}

    graph = StateGraph(Desk).add_node("fill", fill).add_node("meddle", meddle, retry=AT_ONCE)
    graph.add_llm_node("talk", ScriptedModel(["Yes"]), meddler("instruction", ""))
    child = LlmAgent("child", model=ScriptedModel(["Yes"]))
    graph.add_agent_node("child", child, input_mapper=meddler("mapper", {})).add_node("report", report)
    link(graph, "fill", "meddle", "talk", "child").add_conditional_edges("child", meddler("router", "report"))
    app = App(graph)
    await app.send()
    stored = await app.state()
    assert stored["seen"] == look(stored) == UNTOUCHED


async def test_change_to_a_results_state_does_not_reach_the_next_turn():
    async def first(state):
        return {"seen": look(state)} if state["log"] else await fill(state)

    app = App(chain(first, schema=Desk))
    vandalize((await app.run()).state)
    assert (await app.run()).state["seen"] == UNTOUCHED


async def test_state_serves_as_any_dict_does():
    async def use(state):
        plain = {key: value for key, value in state.items() if key != "messages"}
        assert deepcopy(state) == state.copy() == state | {} == state
        assert state.pop("profile") == state.setdefault("other", {"tags": ["a"]})
        state.pop("messages")
        assert json.loads(json.dumps(state))["log"] == plain["log"]
        return Command(goto=Send("sent", state))

    async def sent(state):
        return {"log": state["log"], "seen": [state["other"]]}

    result = await App(chain(fill, use, schema=Desk).add_node("sent", sent)).run()
    assert (result.state["log"], result.state["seen"]) == ([{"n": 1}] * 2, [{"tags": ["a"]}])


@pytest.mark.parametrize("spread", [False, True])
async def test_returning_the_whole_state_adds_only_what_changed(spread):
    async def touch(state):
        state["log"].append(state["user_input"])
        if state["user_input"] == "one":
            state["last_response"] = "First"
        return {**state} if spread else state

    app = App(chain(touch, schema=Desk))
    await app.run("one")
    result = await app.run("two")
    assert [message.get_text() for message in result.state["messages"]] == ["one", "two"]
    assert (result.state["log"], result.text) == (["one", "two"], "")


@pytest.mark.parametrize("canned", ["y", "Thank you. " * 20])
async def test_same_answer_beside_the_whole_state_counts_each_turn(canned):
    async def reply(state):
        return {**state, "last_response": canned}

    app = App(chain(reply))
    assert [(await app.run()).text for _ in range(3)] == [canned] * 3


async def test_list_or_dict_that_is_handed_back_changed_is_stored_as_it_is():
    async def edit(state):
        state["log"][0]["n"] = state["index"]["k"]["n"] = 2
        return {"log": state["log"], "index": state["index"], "total": state["total"]}

    state = (await App(chain(fill, edit, schema=Desk)).run()).state
    assert (state["log"], state["index"], state["total"]) == ([{"n": 2}], {"k": {"n": 2}}, 2)


async def test_reducer_that_changes_nested_values_applies_once_also_in_a_child():
    async def add(state):
        return {"groups": {"g": ["x"]}}

    graph = chain(add, schema=Desk).add_agent_node("child", agent_of(chain(add, schema=Desk)))
    app = App(graph.add_conditional_edges("add", lambda state: "child"))
    await app.run()
    assert (await app.run()).state["groups"] == (await app.state())["groups"] == {"g": ["x"] * 4}


async def test_write_that_a_reducer_refuses_fails_its_node_which_runs_again():
    values = iter(["three", 3])

    async def count(state):
        return {"total": next(values)}

    app = App(chain(count, schema=Desk))
    with pytest.raises(RunFailed, match="Node 'count' failed: The reducer of state key 'total' failed"):
        await app.send()
    await app.resume()
    assert (await app.state())["total"] == 3


async def test_command_for_the_parent_keeps_every_write():
    async def sibling(state):
        return {"log": ["sibling"]}

    async def z_leave(state, ctx):
        ctx.state["groups"] = {"g": [1]}
        return Command(graph=Command.PARENT, update={"groups": {"g": [2]}}, goto="after")

    async def after(state):
        return {}

    child = StateGraph(Desk).add_node("sibling", sibling).add_node("z_leave", z_leave)
    graph = StateGraph(Desk).add_agent_node("child", agent_of(side_by_side(child, "sibling", "z_leave")))
    state = (await App(graph.add_node("after", after).set_entry_point("child")).run()).state
    assert (state["log"], state["groups"]) == (["sibling"], {"g": [1, 2]})


class Whole(State):
    log: list
    scratch: str


async def extend(state):
    return {"log": [*state["log"], "child"], "scratch": "the child's own"}


async def append(state):
    return {"log": ["child"]}


@pytest.mark.parametrize("child", [chain(append, schema=Desk), chain(extend, schema=Whole)])
@pytest.mark.parametrize("way", ["transfer", "own agent"])
async def test_writes_before_and_within_a_graph_that_an_agent_runs_count_once(child, way):
    def note(ctx):
        ctx.state["log"] = ["tool"]
        assert ctx.state["log"] == [{"n": 1}, "tool"]

    class Own(BaseAgent):
        async def _run_async_impl(self, ctx):
            note(ctx)
            async for event in self.sub_agents[0].run_async(ctx):
                yield event
            yield Event(content=Content(parts=[Part(text="Done")]))

    model = ScriptedModel([tool_call("note"), tool_call("transfer_to_agent", agent_name="flow")])
    sub_agents = [agent_of(child)]
    agent = Own("a", sub_agents=sub_agents)
    if way == "transfer":
        agent = LlmAgent("a", model=model, tools=[note], sub_agents=sub_agents)
    graph = chain(fill, schema=Desk).add_agent_node("a", agent).add_edge("fill", "a")
    state = (await App(graph).run()).state
    assert state["log"] == [{"n": 1}, "tool", "child"]
    assert "scratch" not in state


@pytest.mark.parametrize("key", ["log", "seen"])
async def test_parallel_tools_that_write_one_key_need_a_reducer(key):
    async def note(text: str, ctx):
        ctx.state[key] = [text]

    model = ScriptedModel([[tool_call("note", text="a"), tool_call("note", text="b")], "Done"])
    app = App(link(StateGraph(Desk).add_llm_node("n", model, tools=[note], tool_parallel=True), "n"))
    if key == "log":
        assert (await app.run()).state["log"] == ["a", "b"]
    else:
        with pytest.raises(RunFailed, match="both wrote state key 'seen'"):
            await app.run()


async def test_handled_failure_does_not_leave_the_last_turns_result():
    model = ScriptedModel([{"kind": "refund"}, OSError()])
    graph = StateGraph().add_llm_node(
        "sort", model, output_schema={"type": "object"}, error_handler=lambda state, error: None
    )
    app = App(link(graph, "sort"))
    assert (await app.run()).state["node_structured"] == {"sort": {"kind": "refund"}}
    state = (await app.run()).state
    assert state["node_structured"] == state["node_responses"] == {"sort": None}


class Patch(BaseModel):
    name: str = ""
    age: int = 0


async def test_special_dicts_and_unset_fields_come_back_as_they_were():
    class Kept(State):
        patch: Patch
        dicts: list

    async def write(state):
        return {"patch": Patch(age=0), "dicts": [Counter("aab"), OrderedDict(b=1), defaultdict(list, a=[1])]}

    app = App(chain(write, schema=Kept))
    await app.send()
    state = await app.state()
    counter, ordered, default = state["dicts"]
    assert state["patch"].model_dump(exclude_unset=True) == {"age": 0}
    assert (counter.most_common(1), type(ordered), default["new"]) == ([("a", 2)], OrderedDict, [])


@pytest.mark.parametrize("way", ["parent's state", "child's state", "Send"])
async def test_whole_state_from_a_mapper_or_a_sent_node_adds_no_message_twice(way):
    async def start(state):
        return Command(goto=Send("work", {**state, "seen": [1]}) if way == "Send" else "work")

    async def hand_back(state):
        return state

    mappers = {"parent's state": lambda state, r: {**state}, "child's state": lambda state, r: r.final_state}
    graph = chain(start, schema=Desk)
    if way == "Send":
        graph.add_node("work", hand_back)
    else:
        graph.add_agent_node(
            "work", LlmAgent("a", model=ScriptedModel(["Yes"] * 3)), output_mapper=mappers[way]
        )
    app = App(graph)
    counts = [len((await app.run()).state["messages"]) for _ in range(3)]
    assert counts == ([1, 2, 3] if way == "Send" else [2, 4, 6])


async def test_state_that_is_returned_has_what_was_assigned_or_removed_and_no_old_answer():
    async def edit(state):
        if not state["log"]:
            return await fill(state) | {"last_response": "B"}
        state |= {"log": [*state["log"], "more"]}
        del state["index"]["k"]
        return state

    app = App(chain(edit, schema=Desk))
    await app.run()
    result = await app.run()
    assert [result.state[key] for key in ("log", "index", "total")] == [[{"n": 1}, "more"], {}, 1]
    assert result.text == ""


@pytest.mark.parametrize("spoiled_at", [1, 2])
async def test_reducers_result_that_cannot_be_stored_fails_the_run_and_leaves_the_session_usable(spoiled_at):
    def recent(current, update):
        merged = [*current, *update]
        return deque(merged) if len(merged) >= spoiled_at else merged

    class Recent(State):
        items: Annotated[list, recent]

    async def add(state):
        return {"items": [1]} if state["user_input"] == "add" else {"last_response": "Fine"}

    app = App(side_by_side(StateGraph(Recent).add_node("a", add).add_node("b", add), "a", "b"))
    with pytest.raises(RunFailed, match="State key 'items' can't be stored"):
        await app.run("add")
    assert (await app.run()).text == "Fine"


async def test_editing_the_sessions_events_changes_no_message():
    async def redact(state, ctx):
        ctx.session.events[0].content.parts[0].text = "X"

    assert (await App(chain(redact)).run("one")).state["messages"][0].get_text() == "one"


async def test_sending_the_whole_state_stores_no_more_in_a_late_turn():
    async def start(state):
        return Command(goto=Send("work", {**state}))

    async def work(state):
        pass

    app, sizes = App(chain(start).add_node("work", work)), []
    for turn in range(200):
        await app.run(f"Message {turn}")
        sizes.append(sum(map(len, (await app.service._storage.scan(("app", "u", "s"), "")).values())))
    assert sizes[199] - sizes[159] < 1.3 * (sizes[79] - sizes[39])
