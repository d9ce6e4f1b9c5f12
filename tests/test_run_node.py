import operator
from typing import Annotated

import pytest

from plait.errors import InvalidArgument
from plait.graph import Command, GraphAgent, RetryPolicy, State, StateGraph, interrupt
from plait.memory import MemoryStore
from plait.testing import ScriptedModel, run_node


class Order(State):
    total: int
    log: Annotated[list[str], operator.add]


async def refund(state: Order, ctx):
    paid = await ctx.once("pay", lambda: ctx.deps.pay(state["total"]))
    if state["total"] > 100:
        approval = interrupt({"total": state["total"]}, approvers=["role:finance"])
        if not approval["ok"]:
            return Command(update={"log": ["refused"]}, goto="apologise")
    return {"log": [paid]}


class Bank:
    def __init__(self):
        self.paid = []

    async def pay(self, total):
        self.paid.append(total)
        return f"paid {total}"


async def test_node_gets_its_state_and_deps_and_its_update_goes_through_the_reducers():
    run = await run_node(refund, {"total": 5, "log": ["seen"]}, deps=Bank())
    assert (run.status, run.update, run.goto) == ("completed", {"log": ["paid 5"]}, None)
    assert run.state["log"] == ["seen", "paid 5"]
    assert run.state["messages"] == []


async def test_answers_are_given_as_an_approver_and_a_command_is_not_followed():
    run = await run_node(refund, {"total": 500}, deps=(bank := Bank()), answers=[{"ok": False}])
    assert (run.update, run.goto, bank.paid) == ({"log": ["refused"]}, "apologise", [500])


async def test_node_without_an_answer_is_paused():
    run = await run_node(refund, {"total": 500}, deps=Bank())
    assert (run.status, run.update) == ("paused", {})
    assert [it.payload for it in run.interrupts] == [{"total": 500}]


async def test_answer_that_is_never_asked_for_is_an_error():
    with pytest.raises(InvalidArgument, match="without asking for the answer"):
        await run_node(refund, {"total": 5}, deps=Bank(), answers=[{"ok": True}])


async def test_untyped_function_takes_any_key_and_its_writes_to_ctx_state_count():
    async def double(state, ctx):
        ctx.state["twice"] = 2 * state["n"]

    assert (await run_node(double, {"n": 4})).update == {"twice": 8}


async def test_node_of_a_graph_runs_alone():
    async def never(state):
        raise AssertionError

    model = ScriptedModel("It is on its way.")
    graph = StateGraph(Order).add_node("before", never).add_llm_node("reply", model).add_node("after", never)
    graph.set_entry_point("before").add_edge("before", "reply").add_edge("reply", "after")
    agent = GraphAgent("desk", graph=graph.compile())
    run = await run_node("reply", {"user_input": "Where is it?"}, graph=agent)
    assert run.update["last_response"] == "It is on its way."
    assert [it.get_text() for it in model.requests[0].contents] == ["Where is it?"]


async def test_error_is_raised_as_it_is_with_no_retry_or_handler():
    calls = []

    async def broken(state):
        calls.append(1)
        raise ConnectionError("down")

    graph = StateGraph().add_node("a", broken, retry=RetryPolicy(), error_handler=lambda state, error: {})
    with pytest.raises(ConnectionError, match="down"):
        await run_node("a", graph=graph)
    assert calls == [1]


async def test_sleep_is_reported_and_memory_can_be_given():
    async def remind(state, ctx):
        await ctx.memory.add("Likes tea")
        await ctx.sleep(3600)

    async with MemoryStore(":memory:", embedder=None) as memory:
        run = await run_node(remind, memory=memory, user_id="u")
        assert (run.status, len(run.waits)) == ("waiting", 1)
        assert len(await memory.for_agent("test", user_id="u").search("tea")) == 1


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ([refund, {"totl": 1}], {}, "Did you mean 'total'"),
        ([refund], {"answers": {"ok": True}}, "answers is a list"),
        (["refund"], {}, "a node's name and graph="),
        (["refun"], {"graph": StateGraph(Order).add_node("refund", refund)}, "Did you mean 'refund'"),
    ],
)
async def test_mistakes_are_named(args, options, message):
    with pytest.raises(InvalidArgument, match=message):
        await run_node(*args, **options)
