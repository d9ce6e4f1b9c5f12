"""Values that programs bring without a thought: numpy's numbers, subclasses, odd text, and large results."""

import os
import subprocess
import sys
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from typing import Annotated

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, AnyMessage, BaseMessage, HumanMessage, RemoveMessage
from langgraph.graph import add_messages
from pydantic import BaseModel

from plait.agents import LlmAgent
from plait.errors import InvalidArgument, RunFailed
from plait.graph import Overwrite, Send, State, StateGraph, append_list, interrupt
from plait.runners import answer
from plait.sessions import SqlSessionService
from plait.sessions.blobs import pack, unpack
from plait.testing import ScriptedModel, tool_call
from plait.types import Content, Part
from tests.support.graphs import App, agent_of, chain, link, results
from tests.support.values import texts

FILE_NAME = os.fsdecode(b"caf\xe9.csv")


def holding(hint):
    class Held(State):
        value: hint

    return Held


def writing(value, hint, service=None):
    async def write(state):
        return {"value": value}

    return App(chain(write, schema=holding(hint)), service)


@pytest.mark.parametrize(
    ("number", "plain"),
    [
        (np.arange(4).mean(), 1.5),
        (np.float32(0.25), 0.25),
        (np.longdouble(2), 2.0),
        (np.uint64(2**64 - 1), 2**64 - 1),
        (np.array(7), 7),
        (np.bool_(True), True),
        (np.str_("a"), "a"),
        (np.datetime64("2026-01-02"), date(2026, 1, 2)),
        (np.datetime64("2026-01-02T03:04:05.000006", "ns"), datetime(2026, 1, 2, 3, 4, 5, 6)),
        (np.timedelta64(3000, "ns"), timedelta(microseconds=3)),
    ],
)
async def test_numpy_scalar_is_stored_as_pythons_own(number, plain):
    key = number[()] if isinstance(number, np.ndarray) else number
    [(key, value)] = (await writing({key: number}, dict).run()).state["value"].items()
    assert (key, value, type(key), type(value)) == (plain, plain, type(plain), type(plain))


@dataclass
class Range:
    low: int


class Stats(BaseModel):
    mean: float = 0
    range: Range


async def test_numpy_scalars_pass_as_fields_once_results_and_in_an_interrupt():
    async def measure(state, ctx):
        stats = Stats(range=Range(0))
        stats.mean, stats.range.low = np.float32(1.5), np.int64(3)
        count = await ctx.once("count", lambda: np.arange(4).sum())
        reply = interrupt(
            {"stats": stats, "count": np.int8(count), "all": np.arange(2), "ok": np.bool_(True)}
        )
        return {"value": stats, "last_response": repr((count, reply["n"]))}

    app = App(chain(measure, schema=holding(Stats)))
    [asked] = (await app.run()).interrupts
    assert asked.payload == {
        "stats": {"mean": 1.5, "range": {"low": 3}},
        "count": 6,
        "all": [0, 1],
        "ok": True,
    }
    result = await app.run(answer({asked.id: {"n": np.int32(2)}}))
    assert (result.text, repr(result.state["value"])) == ("(6, 2)", "Stats(mean=1.5, range=Range(low=3))")


async def test_numpy_array_is_refused_since_it_would_come_back_as_a_list():
    with pytest.raises(RunFailed, match=r"'value'.*ndarray.*tolist"):
        await writing(np.arange(3), list).run()


@pytest.mark.parametrize("hint", [list[BaseMessage], list[AnyMessage], list])
async def test_langchain_messages_are_added_and_removed(hint):
    async def write(state):
        return {"value": [HumanMessage("a", id="1"), AIMessage("b", id="2"), ("user", "c")]}

    async def trim(state):
        return {"value": [RemoveMessage(id="1")]}

    app = App(chain(write, trim, schema=holding(Annotated[hint, add_messages])))
    await app.run()
    stored = (await app.state())["value"]
    assert [(type(each), each.content) for each in stored] == [(AIMessage, "b"), (HumanMessage, "c")]


async def test_new_process_that_names_only_the_base_class_gets_langchains_subclass(tmp_path):
    async with SqlSessionService(str(tmp_path / "db")) as service:
        await writing(HumanMessage("a"), BaseMessage, service).run()
    program = """
import asyncio, sys
from langchain_core.messages.base import BaseMessage
from plait.graph import State, StateGraph
from plait.sessions import SqlSessionService
class Chat(State):
    value: BaseMessage
StateGraph(Chat)
session = asyncio.run(SqlSessionService(sys.argv[1]).get_session(app_name="app", user_id="u", session_id="s"))
print(type(session.state["value"]).__name__)
"""
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path / "db"]) == b"HumanMessage\n"


class Animal(BaseModel):
    name: str


@dataclass
class Collar:
    size: int


class Dog(Animal):
    collar: Collar


class Tagged(Collar):
    """Not a dataclass itself, so its own attributes are no fields."""


async def test_subclass_of_a_named_class_is_stored_with_the_classes_of_its_fields(connect):
    dog, seen = Dog(name="Rex", collar=Collar(3)), []

    async def read(state):
        seen.append(state["value"])

    await writing([dog], list[Animal], connect()).run()
    await App(chain(read, schema=holding(list[Animal])), connect()).run()
    assert seen == [[dog]]


@pytest.mark.parametrize(("value", "hint"), [(Tagged(1), Collar), (Animal(name="Rex"), BaseModel)])
async def test_subclass_is_refused_if_it_would_lose_data_or_every_model_is_one(value, hint):
    with pytest.raises(RunFailed, match="doesn't name the class"):
        await writing(value, hint).run()


@given(
    st.recursive(
        texts | st.binary(), lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=6
    )
)
def test_any_text_is_packed_as_a_value_or_a_key(tree):
    assert unpack(pack(tree)) == tree


async def test_lone_surrogates_are_stored_wherever_they_are(connect):
    calls = []

    def open_file(name: str):
        raise OSError(name)

    async def read(state, ctx):
        await ctx.once(FILE_NAME, lambda: calls.append("once"))
        raise ValueError(interrupt({"file": FILE_NAME})[FILE_NAME])

    model = ScriptedModel(
        [[FILE_NAME, tool_call(FILE_NAME), tool_call("open_file", name=FILE_NAME)], FILE_NAME]
    )
    graph = StateGraph().add_llm_node("ask", model, FILE_NAME, [open_file]).add_node("read", read)
    link(graph, "ask", "read")
    [asked] = (await App(graph, connect()).run(FILE_NAME)).interrupts
    with pytest.raises(RunFailed) as failure:
        await App(graph, connect()).run(answer({asked.id: {FILE_NAME: FILE_NAME}}))
    session = await App(graph, connect()).session()
    assert (failure.value.node, type(failure.value.cause), calls) == ("read", ValueError, ["once"])
    assert (session.status, session.state["last_response"]) == ("failed", FILE_NAME)
    assert session.error.endswith(FILE_NAME)


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


class Fetched(State):
    documents: Annotated[list, append_list]


def fetching(documents):
    def reply(request):
        done = len(results(request))
        return tool_call("fetch", n=done) if done < len(documents) else "done"

    async def fetch(ctx, n: int):
        return documents[n]

    async def keep_history(state):
        return {"messages": Overwrite(state["messages"])}

    async def finish(state):
        return {"last_response": "finished"}

    inner = StateGraph().add_agent_node("agent", LlmAgent("agent", model=ScriptedModel(reply), tools=[fetch]))
    graph = StateGraph().add_agent_node("team", agent_of(link(inner, "agent"), "team"))
    graph.add_node("keep", keep_history).add_node("finish", finish)
    return link(graph, "team", "keep").add_conditional_edges("keep", lambda state: Send("finish", state))


@pytest.mark.parametrize(
    "make",
    [
        *(lambda depth=depth: [nested(depth)] for depth in (58, 62, 63, 64, 65, 75)),
        lambda: ["a" * (9 << 20), "b" * (9 << 20)],
        lambda: ["\n" * (9 << 20)],
    ],
)
async def test_tool_results_that_were_accepted_never_stop_the_run(make):
    assert (await App(fetching(make())).run()).text == "finished"


async def test_writes_of_a_nested_graph_that_each_fit_reach_its_parent():
    async def first(state):
        return {"documents": ["a" * (9 << 20)]}

    async def second(state):
        return {"documents": ["b" * (9 << 20)]}

    graph = StateGraph(Fetched).add_agent_node("team", agent_of(chain(first, second, schema=Fetched), "team"))
    assert [text[0] for text in (await App(link(graph, "team")).run()).state["documents"]] == ["a", "b"]


async def test_message_of_too_many_parts_is_refused_and_makes_no_session():
    app = writing(1, int)
    with pytest.raises(InvalidArgument, match="at most 5,000 parts"):
        await app.run(Content(parts=[Part(text="a")] * 5001))
    assert await app.session() is None
    assert (await app.run(Content(parts=[Part(text="a")] * 5000))).status == "completed"
