"""What has happened in the world, or what a person has agreed to, is neither repeated nor forgotten."""

import asyncio
import threading
from contextlib import suppress

import langgraph.graph
import langgraph.types
import pytest
from langgraph.checkpoint.memory import InMemorySaver

from plait.agents import BaseAgent, LlmAgent
from plait.code_executors import UnsafeLocalCodeExecutor
from plait.errors import RunFailed
from plait.graph import END, NodeCallbacks, RetryPolicy, State, StateGraph, interrupt
from plait.testing import ScriptedModel, tool_call
from plait.tools import FunctionTool
from tests.support.graphs import IDS, App, agent_of, assert_valid, chain, link, results, side_by_side, texts
from tests.support.waiting import until


def attempts(count):
    return RetryPolicy(max_attempts=count, initial_interval=0, jitter=False, retry_on=Exception)


@pytest.mark.parametrize("again", ["retry", "resume"])
async def test_approval_is_never_used_for_a_reply_that_was_asked_anew(again):
    sent = []

    def review(context, state, result, error):
        if error is None and interrupt({"pay": result["last_response"]})["ok"]:
            sent.append(result["last_response"])
            if len(sent) == 1:
                raise OSError("The bank is away.")

    graph = StateGraph().add_llm_node(
        "draft",
        ScriptedModel(["$10", "$9000"]),
        callbacks=NodeCallbacks(after_node=[review]),
        retry=attempts(2 if again == "retry" else 1),
    )
    app = App(link(graph, "draft"))
    [question] = (await app.send()).questions
    if again == "resume":
        with pytest.raises(RunFailed):
            await app.answer(question, {"ok": True})
    events = await (app.resume() if again == "resume" else app.answer(question, {"ok": True}))
    assert (question.payload, sent, events.text) == ({"pay": "$10"}, ["$10", "$10"], "$10")


@pytest.mark.parametrize("depth", [1, 2])
async def test_tool_in_a_nested_graph_finishes_when_an_outer_node_fails(depth):
    began, paid, failures = asyncio.Event(), [], [OSError()]

    nested = []

    async def watch(ctx, state):
        nested.append(asyncio.current_task())

    async def pay():
        paid.append("begun")
        began.set()
        await until(lambda: nested[0].cancelling())
        paid.append("paid")

    async def wait(state):
        await began.wait()

    async def fail(state):
        await began.wait()
        if failures:
            raise failures.pop()

    model, callbacks = ScriptedModel([tool_call("pay"), "Paid"]), NodeCallbacks(before_node=[watch])
    graph = StateGraph().add_llm_node("work", model, tools=[pay], callbacks=callbacks)
    for other in [wait] * depth:
        child = agent_of(side_by_side(graph.add_node("other", other), "work", "other"))
        graph = StateGraph().add_agent_node("work", child)
    app = App(side_by_side(graph.add_node("other", fail), "work", "other"))
    with pytest.raises(RunFailed):
        await app.send()
    assert (await app.resume()).text == "Paid"
    assert paid == ["begun", "paid"]


@pytest.mark.parametrize("stopped_by", ["timeout", "cancel"])
async def test_sync_tool_that_outlives_its_attempt_is_waited_for_and_not_begun_again(stopped_by):
    began, release, paid = threading.Event(), threading.Event(), []

    class Paid(State):
        receipt: str

    def pay(ctx):
        paid.append(True)
        began.set()
        release.wait(20)
        ctx.state["receipt"] = "r-1"
        return "ok"

    model = ScriptedModel([tool_call("pay"), "Paid"])
    limits = {"timeout": 0.2, "retry": attempts(50)} if stopped_by == "timeout" else {}
    callbacks = NodeCallbacks(on_error=[lambda *_: began.is_set() and release.set()])
    graph = StateGraph(Paid).add_llm_node("work", model, tools=[pay], callbacks=callbacks, **limits)
    app = App(link(graph, "work"))
    run = asyncio.create_task(app.send())
    if stopped_by == "cancel":
        await asyncio.to_thread(began.wait)
        await app.runner.cancel_run_async(**IDS)
        await run
        release.set()
        run = app.resume()
    assert ((await run).text, paid, (await app.state())["receipt"]) == ("Paid", [True], "r-1")
    assert results(model.requests[-1]) == [{"result": "ok"}]


async def test_many_sync_tools_run_at_once_and_one_may_raise_stop_iteration():
    together = threading.Barrier(60)

    def meet():
        together.wait(20)
        next(iter(()))

    model = ScriptedModel([[tool_call("meet")] * 60, "Done"])
    await App(LlmAgent("a", model=model, tools=[meet], tool_parallel=True)).send()
    assert results(model.requests[1]) == [{"error": "RuntimeError: The tool raised StopIteration."}] * 60


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("ending", ["failed", "handled", "abandoned", "withdrawn"])
async def test_next_turns_model_knows_of_a_tool_that_ran_in_a_node_that_never_finished(ending, nested):
    def refund():
        return "refunded"

    def close():
        raise AssertionError

    paused = ending in ("abandoned", "withdrawn")
    model = ScriptedModel([tool_call("refund"), tool_call("close") if paused else OSError(), "It is paid"])
    tools = [refund, FunctionTool(close, require_approval=True)]
    handler = {"error_handler": lambda state, error: None} if ending == "handled" else {}
    graph = link(StateGraph().add_llm_node("work", model, tools=tools, **({} if nested else handler)), "work")
    app = App(link(StateGraph().add_agent_node("in", agent_of(graph), **handler), "in") if nested else graph)
    if ending == "failed":
        with pytest.raises(RunFailed):
            await app.send("Refund me")
    else:
        await app.send("Refund me")
    if ending == "withdrawn":
        await app.runner.cancel_run_async(**IDS)
    await app.send("Try again", abandon=True)
    assert_valid(model.requests[-1])
    assert results(model.requests[-1]) == [{"result": "refunded"}]


async def test_resume_after_a_failure_has_each_tool_call_in_the_history_once():
    def refund():
        return "refunded"

    model = ScriptedModel([tool_call("refund"), OSError(), "Paid", "Bye"])
    app = App(LlmAgent("a", model=model, tools=[refund]))
    with pytest.raises(RunFailed):
        await app.send()
    await app.resume()
    await app.send()
    assert results(model.requests[-1]) == [{"result": "refunded"}]


async def test_models_output_that_is_passed_on_as_input_does_not_replace_the_users_message():
    editor = ScriptedModel(["Edited"])
    graph = StateGraph().add_agent_node(
        "write",
        LlmAgent("writer", model=ScriptedModel(["Draft"])),
        isolated_messages=True,
        output_mapper=lambda state, result: {"user_input": result.last_response},
    )
    result = await App(link(graph.add_llm_node("edit", editor), "write", "edit")).run("A poem, please")
    assert texts(editor.requests[0]) == ["Draft"]
    assert [message.get_text() for message in result.state["messages"]] == ["A poem, please", "Edited"]


@pytest.mark.parametrize("nested", [False, True])
async def test_router_cannot_ask(nested):
    async def start(state):
        pass

    graph = chain(start).add_conditional_edges("start", lambda state: interrupt("Where to?"))
    app = App(link(StateGraph().add_agent_node("in", agent_of(graph)), "in") if nested else graph)
    with pytest.raises(RunFailed, match="not in a router"):
        await app.send()


@pytest.mark.parametrize("nested", [False, True])
async def test_loop_of_questions_keeps_no_record_of_its_earlier_rounds(nested):
    async def ask(state):
        return {"last_response": interrupt("More?")["text"]}

    graph = chain(ask).add_conditional_edges("ask", lambda s: END if s["last_response"] == "no" else "ask")
    app = App(link(StateGraph().add_agent_node("in", agent_of(graph)), "in") if nested else graph)
    events, sizes = await app.send(), []
    for _ in range(12):
        events = await app.answer(events.questions[0], {"text": "yes"})
        sizes.append(len(await app.service._storage.names(("app", "u", "s"), "j/")))
    assert sizes[-1] == sizes[3] > 0
    assert (await app.answer(events.questions[0], {"text": "no"})).text == "no"


@pytest.mark.parametrize("way", ["handled within", "rewritten", "caught"])
async def test_next_turns_model_knows_of_its_tool_whatever_became_of_its_answer(way):
    def refund():
        return "refunded"

    async def rewrite(state):
        return {"last_response": "In other words"}

    class Careful(BaseAgent):
        async def _run_async_impl(self, ctx):
            with suppress(OSError):
                async for event in self.sub_agents[0].run_async(ctx):
                    yield event

    model = ScriptedModel([tool_call("refund"), "Paid" if way == "rewritten" else OSError(), "It is paid"])
    inner = StateGraph().add_llm_node("work", model, tools=[refund], error_handler=lambda state, error: None)
    child = agent_of(link(inner.add_node("rewrite", rewrite), "work", "rewrite"))
    if way == "caught":
        child = Careful("careful", sub_agents=[LlmAgent("work", model=model, tools=[refund])])
    app = App(link(StateGraph().add_agent_node("in", child), "in"))
    await app.send()
    await app.send()
    assert results(model.requests[-1]) == [{"result": "refunded"}]


@pytest.mark.parametrize("config", [None, {"recursion_limit": 5}, {"configurable": {"thread_id": "mine"}}])
@pytest.mark.parametrize("saver", [None, InMemorySaver])
async def test_langgraph_graph_that_a_tool_calls_leaves_the_run_alone(config, saver):
    inner = langgraph.graph.StateGraph(langgraph.graph.MessagesState)
    inner.add_node("echo", lambda state: {"messages": [("ai", "echo")]}).set_entry_point("echo")
    paid = []

    async def consult():
        state = await inner.compile(saver and saver()).ainvoke({"messages": [("user", "hi")]}, config)
        return len(state["messages"])

    async def pay():
        paid.append(True)

    model = ScriptedModel([tool_call("consult"), tool_call("pay"), "Paid"])
    app = App(LlmAgent("a", model=model, tools=[consult, FunctionTool(pay, require_approval=True)]))
    [question] = (await app.send()).questions
    assert ((await app.answer(question, {"status": "approved"})).text, paid) == ("Paid", [True])
    assert results(model.requests[1]) == [{"result": 2}]


async def test_langgraphs_interrupt_in_a_tool_fails_the_run():
    async def ask():
        return langgraph.types.interrupt("Sure?")

    with pytest.raises(RunFailed, match="Import `interrupt` from plait"):
        await App(LlmAgent("a", model=ScriptedModel([tool_call("ask"), "Done"]), tools=[ask])).send()


async def test_answer_to_an_error_handler_goes_to_the_handler_and_the_node_is_not_tried_again():
    tries = []

    async def charge(state):
        tries.append(True)
        raise ConnectionError("The bank is away.")

    async def ask(state, error):
        assert type(error.error) is ConnectionError
        return {"last_response": f"{error.error} {interrupt('Give up?')['say']}"}

    app = App(link(StateGraph().add_node("charge", charge, error_handler=ask), "charge"))
    [question] = (await app.send()).questions
    assert ((await app.answer(question, {"say": "Sorry."})).text, tries) == (
        "The bank is away. Sorry.",
        [True],
    )


async def test_script_whose_output_a_person_reviews_runs_once(tmp_path):
    review = NodeCallbacks(after_node=[lambda ctx, state, result, error: interrupt("Fine?") and None])
    executor = UnsafeLocalCodeExecutor(work_dir=tmp_path)
    graph = StateGraph().add_code_node("run", executor, "printf x >>log; cat log", "sh", callbacks=review)
    app = App(link(graph, "run"))
    [question] = (await app.send()).questions
    assert (await app.answer(question, {"ok": True})).text == "x"


async def test_action_whose_result_cannot_be_stored_is_not_repeated():
    paid = []

    async def pay(state, ctx):
        await ctx.once("pay", lambda: paid.append(True) or object())

    app = App(chain(pay))
    for run in (app.send, app.resume):
        with pytest.raises(RunFailed, match="The action has run, and is not repeated"):
            await run()
    assert paid == [True]
