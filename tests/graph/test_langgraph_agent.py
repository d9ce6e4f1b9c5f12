import asyncio
import json
import operator
from typing import Annotated, Any, TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ModelCallLimitMiddleware
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import RemoveMessage
from langgraph.channels import DeltaChannel
from langgraph.func import task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Command, RetryPolicy, Send, interrupt
from pydantic import BaseModel

from plait.agents import ChainAgent, LlmAgent
from plait.errors import GraphError, ResumeError, RunFailed
from plait.evals import Recording, replay
from plait.graph import GraphAgent, LangGraphAgent
from plait.graph import StateGraph as PlaitGraph
from plait.runners import answer
from plait.runtime.dry_run import try_sessions
from plait.sessions import SqlSessionService
from plait.testing import ScriptedModel, tool_call
from tests.support.graphs import IDS, App, link, results, texts
from tests.support.langchain import Chat, calling

KEY = {"app_name": "app", **IDS}


def graph_of(*nodes, schema=MessagesState, **options):
    graph = StateGraph(schema)
    for node in nodes:
        graph.add_node(node)
    return link(graph, *(node.__name__ for node in nodes)).compile(**options)


def app_of(graph, service=None, **options):
    return App(LangGraphAgent("lang", graph=graph), service, **options)


async def reply(app, result, response):
    return await app.run(answer({result.interrupts[0].id: response}))


def says(text):
    return {"messages": [("ai", text)]}


class Counted(MessagesState):
    turns: Annotated[int, operator.add]


def count(state: Counted):
    return {"turns": 1, **says(f"{state['turns']} turns, {len(state['messages'])} messages. " + "x" * 100)}


async def test_state_lasts_between_turns_through_a_prune_and_into_a_fork(sqlite_url):
    for turn in range(3):
        async with SqlSessionService(sqlite_url) as service:
            app = app_of(graph_of(count, schema=Counted), service)
            assert (await app.run("long " * 30)).text.startswith(f"{turn} turns, {2 * turn + 1} messages")
            if turn == 0:
                [first] = await service.get_history(**KEY, limit=1)
            if turn == 1:
                await service.fork_session(**KEY, step=first.number, new_session_id="fork")
                await service.prune(keep_steps=1)
    async with SqlSessionService(sqlite_url) as service:
        runner = app_of(graph_of(count, schema=Counted), service).runner
        assert (await runner.run("hi", user_id="u", session_id="fork")).text.startswith("1 turns, 3 messages")
        assert (await runner.run("hi", user_id="u", session_id="new")).text.startswith("0 turns, 1 messages")


async def test_it_hears_other_agents_and_they_hear_it():
    chat = Chat(reply=lambda _: "Second.")
    first, last = (LlmAgent(name, model=ScriptedModel(lambda _: "Said.")) for name in ("first", "last"))
    team = ChainAgent("team", sub_agents=[first, LangGraphAgent("lang", graph=create_agent(chat)), last])
    app = App(ChainAgent("flow", sub_agents=[team]))
    await app.run("one")
    await app.run("two")
    context = "For context, team/first said:\nSaid."
    assert [message.text for message in chat.seen[1]] == [context, "one", "Second.", context, "two"]
    assert "For context, team/lang said:\nSecond." in texts(last.model.requests[0])


async def test_as_a_tool_it_begins_empty_each_time():
    call = tool_call("lang", request="Count.")
    model = ScriptedModel([call, call, "Done."])
    lang = LangGraphAgent("lang", graph=graph_of(count, schema=Counted))
    await App(LlmAgent("boss", model=model, tools=[lang])).run()
    assert [it["result"][:19] for it in results(model.requests[-1])] == ["0 turns, 1 messages"] * 2


@pytest.mark.parametrize("is_async", [False, True])
async def test_tokens_stream_before_the_whole_reply(is_async):
    chat = Chat(reply=lambda _: "One two three.")

    def talk(state):
        chat.invoke("aside", {"tags": ["nostream"]})
        return {"messages": [chat.invoke(state["messages"])]}

    events = await app_of(create_agent(chat) if is_async else graph_of(talk)).send()
    shown = [(event.partial, event.get_text()) for event in events if event.content]
    assert shown == [(True, "One "), (True, "two "), (True, "three."), *[(False, "One two three.")] * 2]


def refunds(paid, *middleware, **options):
    def refund(amount: int):
        """Refund an amount."""
        paid.append(amount)
        return f"Refunded {amount}."

    chat = Chat(reply=lambda it: calling("refund", amount=40) if it[-1].text == "hi" else it[-1].text)
    asking = HumanInTheLoopMiddleware({"refund": True})
    return chat, create_agent(chat, [refund], middleware=[asking, *middleware], **options)


def nested(kind, inner):
    def sync(state):
        return inner.invoke(state)

    async def awaited(state):
        return await inner.ainvoke(state)

    if kind == "node":
        return link(StateGraph(MessagesState).add_node("inner", inner), "inner").compile()
    return {"alone": inner, "sync": graph_of(sync), "async": graph_of(awaited)}[kind]


@pytest.mark.parametrize("kind", ["alone", "node", "sync", "async"])
async def test_langchains_approval_pauses_the_run_also_in_a_subgraph(kind):
    paid = []
    chat, graph = refunds(paid, ModelCallLimitMiddleware(run_limit=5))
    app = app_of(nested(kind, graph))
    paused = await app.run()
    assert paused.interrupts[0].payload["action_requests"][0]["args"] == {"amount": 40}
    edit = {"type": "edit", "edited_action": {"name": "refund", "args": {"amount": 30}}}
    assert "Refunded 30." in (await reply(app, paused, {"decisions": [edit]})).text
    assert (paid, len(chat.seen)) == ([30], 2)
    events = (await app.session()).events
    assert [
        it.name for event in events for it in event.get_function_responses() if event.author == "lang"
    ] == ["refund"]


async def test_abandoned_call_gets_a_result_before_the_next_message():
    chat, graph = refunds([])
    app = app_of(graph)
    await app.run()
    await app.run("Never mind.", abandon=True)
    assert [message.type for message in chat.seen[-1]] == ["human", "ai", "tool", "human"]


async def test_sync_subgraph_on_the_event_loop_runs():
    async def blocking(state):
        return graph_of(count, schema=Counted).invoke(state)

    assert (await app_of(graph_of(blocking)).run()).text.startswith("0 turns")


class Verdict(BaseModel):
    ok: bool


async def test_structured_response_is_the_answer_of_its_own_turn():
    chat = Chat(reply=lambda it: calling("Verdict", ok=it[-1].text == "yes"))
    app = app_of(create_agent(chat, response_format=ToolStrategy(Verdict)))
    for text in ("yes", "no"):
        result = await app.run(text)
        assert json.loads(result.text) == result.state["node_structured"]["lang"] == {"ok": text == "yes"}


async def test_interrupts_take_any_value_and_keep_their_answers_through_a_failure():
    failures = [RuntimeError("Down.")]

    def ask(state):
        name = interrupt("Name?")
        if failures:
            raise failures.pop()
        return says(
            repr((name, interrupt("Age?", response_schema=int), interrupt("Ok?", response_schema=Verdict)))
        )

    app = app_of(graph_of(ask))
    with pytest.raises(RunFailed, match="Node 'ask' in 'lang' failed: RuntimeError: Down"):
        await reply(app, await app.run(), {"value": False})
    [age] = (await app.resume()).questions
    assert age.payload == {"value": "Age?"}
    with pytest.raises(ResumeError):
        await app.answer(age, {"value": "old"})
    paused = await app.run(answer({age.id: {"value": 7}}))
    assert (await reply(app, paused, {"ok": True})).text == "(False, 7, Verdict(ok=True))"


async def test_sends_are_answered_one_by_one_and_none_runs_again():
    ran = []

    def sign(name):
        ran.append(name)
        return says(f"{name} {interrupt(name) if name != 'c' else 'unasked'}")

    def total(state):
        return says(", ".join(message.text for message in state["messages"][1:]))

    graph = StateGraph(MessagesState).add_node(sign).add_node(total).add_edge("sign", "total")
    app = app_of(
        graph.add_conditional_edges(START, lambda _: [Send("sign", name) for name in "abc"]).compile()
    )
    result = await app.run()
    for _ in range(2):
        result = await reply(app, result, {"value": result.interrupts[0].payload["value"].upper()})
    assert (result.text, sorted(ran)) == ("a A, b B, c unasked", list("aabbc"))


async def test_node_that_finished_beside_a_failure_keeps_its_route_and_its_messages_ids():
    ran, started, failed = [], asyncio.Event(), asyncio.Event()

    async def pay(state):
        ran.append("pay")
        started.set()
        await failed.wait()
        await asyncio.sleep(0.05)
        return says("Paid.")

    async def flaky(state):
        await started.wait()
        if not failed.is_set():
            failed.set()
            raise RuntimeError("Down.")

    def tidy(state):
        return {"messages": [RemoveMessage(state["messages"][-1].id), ("ai", "Tidy.")]}

    graph = StateGraph(MessagesState).add_node(pay).add_node(flaky).add_node(tidy)
    graph.add_edge(START, "pay").add_edge(START, "flaky")
    app = app_of(graph.add_conditional_edges("pay", lambda _: ran.append("route") or "tidy").compile())
    with pytest.raises(RunFailed):
        await app.run()
    assert ((await app.resume()).text, ran) == ("Tidy.", ["pay", "route"])
    report = await replay(app.runner.agent, await Recording.of(app.service, **KEY))
    assert (report.ok, report.results[0].text, ran) == (True, "Tidy.", ["pay", "route"]), str(report)


async def test_replay_of_several_turns_finds_a_changed_edge():
    def extra(state):
        return {}

    app = app_of(graph_of(count, schema=Counted))
    texts = [(await app.run()).text for _ in range(2)]
    recording = await Recording.of(app.service, **KEY)
    report = await replay(app.runner.agent, recording)
    assert (report.ok, [result.text for result in report.results]) == (True, texts)
    changed = await replay(LangGraphAgent("lang", graph=graph_of(extra, count, schema=Counted)), recording)
    assert (changed.divergence.what, changed.divergence.path) == (
        "The route differs.",
        "/1/lang/@0:lang/1/extra",
    )


async def test_retries_tasks_and_commands_from_subgraphs_work_as_in_langgraph():
    ran = []

    @task
    async def charge():
        ran.append("charge")
        return 40

    async def flaky(state):
        ran.append("try")
        if len(ran) == 1:
            raise ConnectionError
        return says(f"{await charge()} {interrupt('Sure?')}")

    def leave(state):
        return Command(graph=Command.PARENT, goto="flaky")

    graph = StateGraph(MessagesState).add_node("inner", graph_of(leave)).add_edge(START, "inner")
    app = app_of(graph.add_node(flaky, retry_policy=RetryPolicy(initial_interval=0, jitter=False)).compile())
    assert (await reply(app, await app.run(), {"value": "yes"})).text == "40 yes"
    assert ran == ["try", "try", "charge", "try"]


@pytest.mark.parametrize("kind", ["alone", "node"])
async def test_delta_channel_is_whole_after_a_pause(kind):
    class Logged(TypedDict):
        messages: list
        log: Annotated[list, DeltaChannel(lambda log, updates: [*log, *(it for up in updates for it in up)])]

    def note(state):
        return {"log": ["noted"]}

    def ask(state):
        return says(f"{state['log']} {interrupt('Sure?')}")

    app = app_of(nested(kind, graph_of(note, ask, schema=Logged)))
    assert (await reply(app, await app.run(), {"value": "yes"})).text == "['noted'] yes"


@pytest.mark.parametrize("kind", ["alone", "node"])
@pytest.mark.parametrize("stop", [{"interrupt_before": ["finish"]}, {"interrupt_after": ["count"]}])
async def test_breakpoint_pauses_the_run(kind, stop):
    def finish(state):
        return says("Finished.")

    app = app_of(nested(kind, graph_of(count, finish, schema=Counted, **stop)))
    assert (await reply(app, await app.run(), {})).text == "Finished."


async def test_renamed_node_is_refused_and_the_run_is_kept():
    def ask(state):
        return says(interrupt("Name?"))

    app = app_of(graph_of(ask))
    paused = await app.run()
    with pytest.raises(ResumeError, match="node 'ask', where it stopped, is gone"):
        await reply(app_of(graph_of(count, schema=Counted), app.service), paused, {"value": "Mia"})
    assert (await reply(app, paused, {"value": "Mia"})).text == "Mia"


async def test_context_is_the_runners_deps_and_a_loop_stops_at_max_steps():
    seen = []

    def again(state, runtime):
        seen.append(runtime.context)

    graph = StateGraph(MessagesState, context_schema=Verdict).add_node(again).add_edge(START, "again")
    graph.add_conditional_edges("again", lambda _: "again", ["again", END])
    with pytest.raises(RunFailed, match="more than 5 steps"):
        await app_of(graph.compile(), max_steps=5, deps=lambda _: Verdict(ok=True)).run()
    assert seen == [Verdict(ok=True)] * 6


def test_graph_must_be_compiled_and_have_messages():
    class Bare(TypedDict):
        text: str

    with pytest.raises(GraphError, match="compile"):
        LangGraphAgent("lang", graph=StateGraph(MessagesState))
    with pytest.raises(GraphError, match="'messages'"):
        LangGraphAgent("lang", graph=link(StateGraph(Bare).add_node("one", lambda _: {}), "one").compile())


class Note(BaseModel):
    path: str


class Opener(Note):
    def model_post_init(self, context):
        OPENED.append(self.path)


class NamedOpener(BaseModel):
    path: str

    def model_post_init(self, context):
        OPENED.append(self.path)


OPENED = []


class Holding(MessagesState):
    held: Any
    named: NamedOpener


def holding(key, make):
    def hold(state: Holding):
        return says(type(state[key]).__name__) if key in state else {key: make(path="a"), **says("Held.")}

    return graph_of(hold, schema=Holding)


@pytest.mark.parametrize(("key", "kind"), [("held", Note), ("named", NamedOpener)])
async def test_state_holds_a_plain_class_or_one_that_its_schema_names(key, kind):
    app = app_of(holding(key, kind))
    await app.run()
    assert (await app.run()).text == kind.__name__


async def test_stored_data_runs_no_code_of_a_class_that_the_schema_does_not_name():
    with pytest.raises(RunFailed, match="doesn't name the class Opener"):
        await app_of(holding("held", Opener)).run()

    class Earlier(BaseModel):
        path: str

    # What is stored under a name that now belongs to a class with a hook.
    Earlier.__qualname__ = "Opener"
    app = app_of(holding("held", Earlier))
    await app.run()
    OPENED.clear()
    assert (await app_of(holding("held", Note), app.service).run()).text != "Opener"
    assert OPENED == []


async def test_pause_and_state_outlast_a_migration_and_a_rename_of_the_graph_around_it():
    def ask(state):
        interrupt("Ok?")

    def deployed(service, node, formerly=None, nodes=(ask, count), **options):
        lang = LangGraphAgent("lang", graph=graph_of(*nodes, schema=Counted))
        graph = link(PlaitGraph().add_agent_node(node, lang, formerly=formerly), node)
        return App(GraphAgent("flow", graph=graph.compile(**options)), service)

    async def refusals(app):
        return [str(error) async for _, error in try_sessions(app.runner._app, None) if error]

    old = deployed(None, "old")
    await reply(old, await old.run(), {})
    paused = await old.run()
    changes = {"version": 2, "migrate": lambda state, _: state}
    [refusal] = await refusals(deployed(old.service, "new", "old", [count], **changes))
    assert "node 'ask', where it stopped, is gone" in refusal

    new = deployed(old.service, "new", "old", **changes)
    assert await refusals(new) == []
    assert (await reply(new, paused, {})).text.startswith("1 turns, 3 messages")
