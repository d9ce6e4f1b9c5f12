import asyncio
from typing import Annotated, Literal

import langgraph.types
import pytest
from langgraph.func import task
from pydantic import BaseModel, field_validator

from plait.agents import LlmAgent
from plait.errors import GraphError, ResumeError, RunFailed
from plait.events import LongRunningEvent
from plait.graph import START, MemorySaverOption, RetryPolicy, Send, State, StateGraph, append_list, interrupt
from plait.runners import answer
from plait.testing import ScriptedModel, tool_call
from plait.tools import FunctionTool
from plait.types import Content, FunctionResponse, Part
from tests.support.graphs import IDS, App, agent_of, chain, link, results, side_by_side
from tests.support.waiting import until

APPROVED = {"status": "approved"}


class Logged(State):
    log: Annotated[list, append_list]


async def gate(state):
    return {"log": [interrupt({"title": "Pay?"})], "last_response": "done"}


def asking(name, runs=None):
    async def action(state):
        if runs is not None:
            runs.append(name)
        return {"log": [f"{name}={interrupt({'who': name})['say']}"]}

    action.__name__ = name
    return action


async def test_answer_from_inside_the_loop_that_yielded_the_question(service):
    app = App(chain(gate, schema=Logged), service)
    async for event in app.runner.run_async(**IDS, new_message="hi"):
        if isinstance(event, LongRunningEvent):
            call, asked = event.function_call, event.function_response
            assert (call.name, call.args, call.id) == ("graph_interrupt", {"title": "Pay?"}, asked.id)
            assert (asked.name, asked.response, event.is_final_response()) == (
                "graph_interrupt",
                call.args,
                False,
            )
            reply = FunctionResponse(id=asked.id, name=asked.name, response=APPROVED)
            assert (
                await app.send(Content(role="user", parts=[Part(function_response=reply)]))
            ).text == "done"
    assert (await app.state())["log"] == [APPROVED]


async def test_other_payloads_are_wrapped_and_an_empty_answer_counts():
    async def ask(state):
        return {"log": [interrupt(["a", "b"])]}

    app = App(chain(ask, schema=Logged))
    paused = await app.run()
    assert (paused.status, paused.text, paused.interrupts[0].payload) == ("paused", "", {"value": ["a", "b"]})
    assert (await app.run(answer({paused.interrupts[0].id: {}}))).state["log"] == [{}]


def two_questions(kind, runs):
    graph = StateGraph(Logged)
    if kind == "tools":

        def ask(name: str):
            runs.append(name)
            return f"{name}={interrupt({'who': name})['say']}"

        def reply(request):
            said = " ".join(result["result"] for result in results(request))
            return said or [tool_call("ask", name="a"), tool_call("ask", name="b")]

        async def collect(state):
            return {"log": state["last_response"].split()}

        graph.add_llm_node("llm", ScriptedModel(reply), tools=[ask], tool_parallel=True)
        return link(graph.add_node("collect", collect), "llm", "collect")
    for name in "ab":
        if kind == "branches":
            graph.add_node(name, asking(name, runs))
        else:
            graph.add_agent_node(name, agent_of(chain(asking(name, runs), schema=Logged), "same"))
    return side_by_side(graph, "a", "b")


@pytest.mark.parametrize("kind", ["branches", "graphs", "tools"])
async def test_parallel_questions_are_answered_in_any_order_or_together(kind, connect):
    for order in (["a", "b"], ["b", "a"], ["ab"]):
        runs = []
        asked = (await App(two_questions(kind, runs), connect()).send()).questions
        ids = {question.payload["who"]: question.id for question in asked}
        assert len(set(ids.values())) == 2
        for batch in order:
            app = App(two_questions(kind, runs), connect())
            events = await app.send(answer({ids.pop(who): {"say": who.upper()} for who in batch}))
            assert [question.id for question in events.questions] == list(ids.values())
        session = await app.session()
        assert (session.state["log"], session.interrupts) == (["a=A", "b=B"], [])
        assert sum(isinstance(event, LongRunningEvent) for event in session.events) == 2
        assert kind == "tools" or sorted(runs) == ["a", "a", "b", "b"]
        await app.service.delete_session(app_name="app", **IDS)


async def test_consumer_that_answers_recursively_sees_each_question_once():
    app, seen = App(two_questions("branches", [])), []

    async def drive(message):
        async for event in app.runner.run_async(**IDS, new_message=message):
            if isinstance(event, LongRunningEvent):
                seen.append(event.interrupt.payload["who"])
                await drive(answer({event.interrupt.id: {"say": "ok"}}))

    await drive("hi")
    assert seen == ["a", "b"]


async def test_each_send_has_its_own_question():
    async def approve(item):
        return {"log": [(item, interrupt(item)["ok"])]}

    graph = StateGraph(Logged).add_node("approve", approve)
    app = App(graph.add_conditional_edges(START, lambda state: [Send("approve", n) for n in range(3)]))
    asked = (await app.send()).questions
    result = await app.run(
        answer({question.id: {"ok": question.payload["value"] * 10} for question in asked})
    )
    assert result.state["log"] == [(0, 0), (1, 10), (2, 20)]


async def test_tasks_of_one_node_get_their_own_answers_in_whatever_order_they_ask():
    order = ["a", "b"]

    async def ask(who):
        await until(lambda: order[0] == who)
        order.pop(0)
        return interrupt(who)["say"]

    async def both(state):
        return {"log": await asyncio.gather(ask("a"), ask("b"), return_exceptions=True)}

    app = App(chain(both, schema=Logged))
    asked = (await app.send()).questions
    order += ["b", "a"]
    result = await app.run(
        answer({question.id: {"say": question.payload["value"].upper()} for question in asked})
    )
    assert result.state["log"] == ["A", "B"]


async def test_first_answer_delivered_again_leaves_the_second_question_open(service):
    async def twice(state):
        return {"log": [interrupt("Same?")["n"], interrupt("Same?")["n"]]}

    app = App(chain(twice, schema=Logged), service)
    [first] = (await app.send()).questions
    [second] = (await app.answer(first, {"n": 1})).questions
    before = await app.session()
    with pytest.raises(ResumeError, match="answered already"):
        await app.answer(first, {"n": 1})
    assert await app.session() == before
    assert before.interrupts == [second]
    await app.answer(second, {"n": 2})
    assert (await app.state())["log"] == [1, 2]


async def test_child_asks_three_times_with_a_restart_between(connect):
    def restarted():
        child = agent_of(chain(asking("a"), asking("b"), asking("c"), schema=Logged), "child")
        return App(StateGraph(Logged).add_agent_node("child", child).set_entry_point("child"), connect())

    events = await restarted().send()
    for number in range(3):
        [question] = events.questions
        events = await restarted().answer(question, {"say": number})
    assert (await restarted().state())["log"] == ["a=0", "b=1", "c=2"]


async def test_unknown_id_is_refused_with_or_without_a_pause_and_nothing_runs(service):
    runs = []
    app = App(chain(asking("a", runs), schema=Logged), service)
    wrong = answer({"nope": {"say": 1}})
    with pytest.raises(ResumeError):
        await app.send(wrong)
    assert await app.session() is None

    [question] = (await app.send()).questions
    right = answer({question.id: {"say": 1}})
    for message in (
        wrong,
        *(Content(parts=right.parts + more) for more in (wrong.parts, right.parts, [Part(text="x")])),
    ):
        with pytest.raises(ResumeError):
            await app.send(message)
    await app.send(right)
    with pytest.raises(ResumeError, match="waits for nothing"):
        await app.send(wrong)
    assert runs == ["a", "a"]


async def test_state_includes_finished_siblings_while_paused_and_after_abandoning(service):
    async def sibling(state):
        return {"log": ["sibling"]}

    graph = side_by_side(
        StateGraph(Logged).add_node("gate", gate).add_node("sibling", sibling), "gate", "sibling"
    )
    app = App(graph, service)
    [old] = (await app.send()).questions
    session = await app.session()
    assert (session.status, session.state["log"]) == ("paused", ["sibling"])
    with pytest.raises(ResumeError, match="abandon=True"):
        await app.send("something else")

    [new] = (await app.send("something else", abandon=True)).questions
    with pytest.raises(ResumeError):
        await app.answer(old, APPROVED)
    assert (await app.answer(new, APPROVED)).finished == ["gate"]
    assert (await app.state())["log"] == ["sibling", APPROVED, "sibling"]


async def test_code_that_swallows_the_pause_still_pauses():
    async def careless(state):
        try:
            decision = interrupt("Pay?")
        except BaseException:
            decision = "assumed"
        return {"log": [decision]}

    app = App(chain(careless, schema=Logged))
    [question] = (await app.send()).questions
    await app.answer(question, APPROVED)
    assert (await app.state())["log"] == [APPROVED]


async def test_answer_must_fit_the_schema_and_comes_as_its_type():
    class Decision(BaseModel):
        status: Literal["approved", "rejected"]
        amount: int

        @field_validator("amount")
        @classmethod
        def _even(cls, amount):
            assert amount % 2 == 0, "must be even"
            return amount

    async def ask(state):
        return {"log": [interrupt("How much?", response_schema=Decision).amount]}

    app = App(chain(ask, schema=Logged))
    [question] = (await app.send()).questions
    assert question.response_schema == Decision.model_json_schema()
    with pytest.raises(ResumeError, match="status: 'maybe' is not one of"):
        await app.answer(question, {"status": "maybe", "amount": 2})
    [again] = (await app.answer(question, APPROVED | {"amount": 3})).questions
    assert "must be even" in again.payload["error"]
    await app.answer(again, APPROVED | {"amount": 4})
    assert (await app.state())["log"] == [4]


def bank(paid, replies, **options):
    def pay(amount: int):
        paid.append(amount)
        return "paid"

    def look(what: str):
        paid.append(what)

    model = ScriptedModel(replies)
    graph = StateGraph(State).add_llm_node(
        "llm", model, "", [FunctionTool(pay, require_approval=True), look], **options
    )
    return graph.set_entry_point("llm"), model


@pytest.mark.parametrize("parallel", [False, True])
async def test_three_calls_of_which_one_needs_approval_each_run_once(parallel, connect):
    ran, calls = [], [tool_call("look", what="x"), tool_call("pay", amount=5), tool_call("look", what="y")]
    graph, model = bank(ran, [calls, "Done"], tool_parallel=parallel)
    [question] = (await App(graph, connect()).send()).questions
    assert question.payload == {
        "title": "Run pay?",
        "tool": "pay",
        "args": {"amount": 5},
        "options": ["approved", "rejected"],
    }
    assert sorted(ran) == (["x", "y"] if parallel else ["x"])
    assert (await App(graph, connect()).answer(question, APPROVED)).text == "Done"
    assert (sorted(map(str, ran)), len(model.requests)) == (["5", "x", "y"], 2)


async def test_approvals_of_one_round_are_asked_together_and_may_reject_or_edit():
    paid = []
    graph, model = bank(paid, [[tool_call("pay", amount=n) for n in (1, 2, "bad")], "Done"])
    app = App(graph)
    first, second = (await app.send()).questions
    for wrong in ({}, {"status": "yes"}, APPROVED | {"args": {"amount": "lots"}}, APPROVED | {"arg": {}}):
        with pytest.raises(ResumeError, match="doesn't fit its schema"):
            await app.answer(second, wrong)
    await app.answer(second, APPROVED | {"args": {"amount": 20}})
    await app.answer(first, {"status": "rejected", "note": "Too soon."})

    rejected, edited, invalid = results(model.requests[1])
    assert paid == [20]
    assert rejected == {"error": "A person rejected this call, so it did not run. Too soon."}
    assert edited == {"result": "paid", "arguments_as_edited_by_a_person": {"amount": 20}}
    assert "amount" in invalid["error"]


async def test_edited_arguments_are_checked_against_nested_models():
    class Account(BaseModel):
        number: int

    def pay(to: Account):
        return to.number

    model = ScriptedModel([tool_call("pay", to={"number": 1}), "ok"])
    app = App(LlmAgent("a", model=model, tools=[FunctionTool(pay, require_approval=True)]))
    [question] = (await app.send()).questions
    with pytest.raises(ResumeError, match="number"):
        await app.answer(question, APPROVED | {"args": {"to": {}}})
    await app.answer(question, APPROVED | {"args": {"to": {"number": 2}}})
    assert results(model.requests[1])[0]["result"] == 2


async def test_retry_after_an_approved_tool_neither_reruns_it_nor_asks_again(service):
    paid = []
    replies = [tool_call("pay", amount=5), ConnectionError(), "Done"]
    app = App(bank(paid, replies, retry=RetryPolicy(initial_interval=0.001))[0], service)
    [question] = (await app.send()).questions
    assert ((await app.answer(question, APPROVED)).text, paid) == ("Done", [5])


async def test_once_tasks_and_stored_events_are_not_repeated_and_the_key_is_stable(connect):
    calls, keys = [], []

    @task
    async def fetch():
        calls.append("task")
        return "fetched"

    async def work(state, ctx, writer):
        keys.append(ctx.idempotency_key)
        writer.write_text("Starting", partial=False)
        made = [await ctx.once("make", lambda: calls.append("once") or len(calls)) for _ in range(2)]
        made.append(await fetch())
        interrupt("Go on?")
        return {"log": made}

    graph = chain(work, schema=Logged)
    [question] = (await App(graph, connect()).send()).questions
    app = App(graph, connect())
    await app.answer(question, {})
    session = await app.session()
    assert (calls, session.state["log"]) == (["once", "once", "task"], [1, 2, "fetched"])
    assert [event.get_text() for event in session.events].count("Starting") == 1
    await app.send()
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize("option", [(False, False), (True, False), (False, True), (True, True)])
async def test_pause_and_answer_work_in_every_durability_mode(option, connect):
    graph = agent_of(chain(asking("a"), asking("b"), schema=Logged), option=MemorySaverOption(*option))
    events = await App(graph, connect()).send()
    for say in "xy":
        app = App(graph, connect())
        events = await app.answer(events.questions[0], {"say": say})
    assert (await app.state())["log"] == ["a=x", "b=y"]


async def test_misused_interrupts_are_loud():
    async def foreign(state):
        langgraph.types.interrupt("?")

    async def odd(state):
        interrupt(object())

    with pytest.raises(GraphError, match="only in a node"):
        interrupt("?")
    with pytest.raises(RunFailed, match=r"Import `interrupt` from plait\.graph"):
        await App(chain(foreign)).send()
    with pytest.raises(RunFailed, match="convertible to JSON"):
        await App(chain(odd)).send()


async def test_answers_without_a_session_id_are_refused():
    runner = App(LlmAgent("a", model=ScriptedModel([]))).runner
    with pytest.raises(ResumeError, match="Answers need session_id="):
        await runner.run(answer({"id": {}}), user_id="u")
