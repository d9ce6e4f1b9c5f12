import asyncio
import time
from contextlib import suppress
from typing import Annotated

import pytest
from google.genai import types as genai

from plait.agents import LlmAgent
from plait.errors import InvalidArgument, ResumeError, RunFailed, SessionBusy, StateError
from plait.graph import END, MemorySaverOption, NodeCallbacks, State, StateGraph, append_list, interrupt
from plait.models import LlmResponse, Model
from plait.runners import Runner
from plait.sessions import InMemorySessionService
from plait.testing import ScriptedModel, tool_call
from plait.types import Content, Part
from tests.support.graphs import IDS, App, agent_of, assert_valid, chain, link, side_by_side, texts
from tests.support.waiting import until


class Logged(State):
    log: Annotated[list[str], append_list]


class Held:
    """A graph whose second node waits until it is let go."""

    def __init__(self):
        self.reached, self.go, self.runs = asyncio.Event(), asyncio.Event(), []

        async def first(state):
            self.runs.append("first")
            return {"log": ["first"]}

        async def wait(state):
            self.reached.set()
            await self.go.wait()
            return {"log": ["wait"]}

        async def last(state):
            return {"log": ["last"], "last_response": "done"}

        self.graph = chain(first, wait, last, schema=Logged)

    async def start(self, app):
        task = asyncio.create_task(app.run())
        await self.reached.wait()
        return task


async def test_second_run_on_a_busy_session_is_refused_and_no_turn_is_lost(connect):
    held = Held()
    task = await held.start(App(held.graph, connect()))
    other = App(held.graph, connect())
    with pytest.raises(SessionBusy):
        await other.send("second")
    assert (await other.session()).status == "running"
    held.go.set()
    await task
    assert [message.get_text() for message in (await other.run("third")).state["messages"]] == ["hi", "third"]


async def test_lease_is_renewed_while_a_node_takes_longer_than_it(connect):
    held = Held()
    task = await held.start(App(held.graph, connect(), lease_seconds=1))
    first_lease_ends = time.monotonic() + 1

    async def is_held_beyond_the_first_lease():
        return time.monotonic() > first_lease_ends and (await watcher.session()).status == "running"

    watcher = App(held.graph, connect())
    await until(is_held_beyond_the_first_lease, 20)
    with pytest.raises(SessionBusy):
        await App(held.graph, connect()).resume()
    held.go.set()
    assert (await task).status == "completed"


async def test_two_processes_taking_turns_see_each_others_history(connect):
    model = ScriptedModel(lambda request: str(len(request.contents)))
    apps = [App(LlmAgent("a", model=model), connect()) for _ in range(2)]
    for number in range(12):
        assert (await apps[number % 2].send(f"turn {number} " * 20)).text == str(2 * number + 1)
    assert texts(model.requests[-1])[::2] == [f"turn {number} " * 20 for number in range(12)]


async def test_cancel_from_elsewhere_frees_the_session_and_resume_repeats_no_finished_node(connect):
    held = Held()
    task = await held.start(App(held.graph, connect()))
    other = App(held.graph, connect())
    assert await other.runner.cancel_run_async(**IDS)
    session = await other.session()
    assert (session.status, session.state["log"], session.events[-1].outcome) == (
        "cancelled",
        ["first"],
        "cancelled",
    )
    assert ((await task).status, task.result().text) == ("cancelled", "")
    assert not await other.runner.cancel_run_async(**IDS)

    held.go.set()
    assert ((await other.resume()).finished, held.runs) == (["wait", "last"], ["first"])


class Stuck(Model):
    model_name = "stuck"

    def __init__(self):
        self.reached = asyncio.Event()

    async def generate(self, request):
        yield LlmResponse(content=Content(parts=[Part(text="Once upon")]), partial=True)
        self.reached.set()
        await asyncio.Event().wait()


async def test_cancel_during_a_stream_keeps_the_shown_text_marked(service):
    stuck, model = Stuck(), ScriptedModel(["Fine"])
    app = App(LlmAgent("a", model=stuck), service)
    task = asyncio.create_task(app.send("story"))
    await stuck.reached.wait()
    await app.runner.cancel_run_async(**IDS)
    assert not any(event.is_final_response() for event in await task)
    assert [event.get_text() for event in (await app.session()).events if event.interrupted] == ["Once upon"]

    await App(LlmAgent("a", model=model), service).send("stop")
    assert texts(model.requests[0]) == ["story", "Once upon [cut short]", "stop"]


async def test_cancel_during_a_tool_call_stops_it_and_history_stays_valid(service):
    reached, stopped = asyncio.Event(), []

    async def slow():
        reached.set()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.append(True)

    model = ScriptedModel([tool_call("slow"), "Fine"])
    app = App(LlmAgent("a", model=model, tools=[slow]), service)
    task = asyncio.create_task(app.run())
    await reached.wait()
    await app.runner.cancel_run_async(**IDS)
    assert stopped
    assert ((await app.send("again")).text, (await task).status) == ("Fine", "cancelled")
    assert_valid(model.requests[1])


async def test_cancel_withdraws_a_pause():
    async def ask(state):
        interrupt("ok?")

    app = App(chain(ask))
    assert not await app.runner.cancel_run_async(**IDS)
    [question] = (await app.send()).questions
    assert await app.runner.cancel_run_async(**IDS)
    with pytest.raises(ResumeError):
        await app.answer(question, {})
    assert not (await app.service.list_sessions(app_name="app", waiting=True)).sessions


@pytest.mark.parametrize("how", ["break", "raise", "cancel", "close"])
async def test_consumer_that_stops_frees_the_session(how, service):
    held = Held()
    app = App(held.graph, service)
    if how in ("cancel", "close"):
        task = await held.start(app)
        task.cancel() if how == "cancel" else await app.runner.close()
    else:
        with suppress(KeyError):
            async for _ in app.runner.run_async(**IDS, new_message="hi"):
                if how == "break":
                    break
                raise KeyError
    held.go.set()
    assert (await app.send("again")).text == "done"


@pytest.mark.parametrize(("timeout", "log"), [(None, ["first", "wait"]), (0.01, ["first"])])
@pytest.mark.parametrize("nest", [False, True])
async def test_drain_leaves_the_run_stalled_for_another_runner(timeout, log, nest):
    held = Held()
    graph = (
        StateGraph(Logged).add_agent_node("in", agent_of(held.graph)).set_entry_point("in")
        if nest
        else held.graph
    )
    app = App(graph)
    task = await held.start(app)
    if timeout is None:
        asyncio.get_running_loop().call_later(0.01, held.go.set)
    await app.runner.drain(timeout)
    assert (await task).status == "stalled"
    assert [session.id for session in await app.service.list_sessions(app_name="app", status="stalled")] == [
        "s"
    ]
    held.go.set()
    events = await App(graph, app.service).resume()
    assert log + events.finished[: 3 - len(log)] == (await app.state())["log"] == ["first", "wait", "last"]


async def test_router_that_raises_once_is_asked_again_and_its_node_is_not_repeated(connect):
    held, broken = Held(), [True]
    held.go.set()
    held.graph.add_conditional_edges("first", lambda state: 1 / 0 if broken else END)
    with pytest.raises(RunFailed, match="ZeroDivisionError"):
        await App(held.graph, connect()).send()
    broken.clear()
    assert (await App(held.graph, connect()).resume()).finished == ["wait", "last"]
    assert held.runs == ["first"]


async def test_output_that_failed_its_schema_is_asked_anew_but_its_tool_is_not_run_again(connect):
    ran = []
    model = ScriptedModel([tool_call("look"), "no", "still no", "7"])
    agent = LlmAgent("a", model=model, tools={"look": lambda: ran.append(1)}, output_schema=int)
    with pytest.raises(RunFailed, match="schema"):
        await App(agent, connect()).send()
    assert ((await App(agent, connect()).resume()).text, ran) == ("7", [1])


async def test_models_wrong_route_is_asked_anew():
    async def billing(state):
        return {"last_response": "billed"}

    graph = (
        StateGraph(State)
        .add_llm_node("triage", ScriptedModel(["biling", "billing"]))
        .add_node("billing", billing)
    )
    app = App(
        graph.set_entry_point("triage").add_conditional_edges("triage", lambda state: state["last_response"])
    )
    with pytest.raises(RunFailed, match="biling"):
        await app.send()
    assert (await app.resume()).text == "billed"


async def test_tool_in_flight_when_a_sibling_fails_finishes_and_is_not_repeated():
    paying, paid, broken, nodes = asyncio.Event(), [], [True], []

    async def pay():
        paying.set()
        paid.append("began")
        await until(nodes[0].cancelling)

    async def sibling(state):
        await paying.wait()
        if broken:
            raise RuntimeError

    callbacks = NodeCallbacks(before_node=[lambda ctx, state: nodes.append(asyncio.current_task())])
    model = ScriptedModel([tool_call("pay"), "Paid"])
    graph = StateGraph(State).add_llm_node("llm", model, tools=[pay], callbacks=callbacks)
    app = App(side_by_side(graph.add_node("sibling", sibling), "llm", "sibling"))
    with pytest.raises(RunFailed, match="'sibling'"):
        await app.send()
    broken.clear()
    assert ((await app.resume()).text, paid) == ("Paid", ["began"])


async def test_nothing_to_resume_is_an_error_and_never_an_old_answer():
    app = App(LlmAgent("a", model=ScriptedModel(["Old"])))
    with pytest.raises(ResumeError, match="no session 's'"):
        await app.resume()
    await app.send()
    with pytest.raises(ResumeError, match="last run completed"):
        await app.resume()


@pytest.mark.parametrize(
    ("option", "stored"),
    [(None, ["first"]), (MemorySaverOption(persist_writes=True), ["first"]), (MemorySaverOption(), [])],
)
async def test_step_is_stored_before_the_next_unless_saving_is_put_off(option, stored, connect):
    seen, reader = [], App(LlmAgent("a", model=ScriptedModel([])), connect())

    async def first(state):
        return {"log": ["first"]}

    async def look(state):
        seen.extend((await reader.state())["log"])

    await App(agent_of(chain(first, look, schema=Logged), option=option), connect()).send()
    assert (seen, (await reader.state())["log"]) == (stored, ["first"])


async def test_every_stored_event_is_durable_by_the_time_it_is_yielded(connect):
    model = ScriptedModel([tool_call("look"), "Done"])
    graph = link(StateGraph(State).add_llm_node("llm", model, tools={"look": lambda: 1}), "llm")
    reader = connect()
    async for event in App(graph, connect()).runner.run_async(**IDS, new_message="hi"):
        if not event.partial:
            assert await reader.get_events(app_name="app", **IDS, after=event.seq - 1, limit=1) == [event]


async def test_genai_content_is_taken_as_a_message_and_in_state():
    class History(State):
        kept: list[genai.Content]

    said = genai.Content(role="model", parts=[genai.Part.from_text(text="Noted")])

    async def note(state):
        return {"messages": [said], "kept": [said]}

    result = await App(chain(note, schema=History)).run(
        genai.Content(parts=[genai.Part.from_text(text="Hi")])
    )
    assert [message.get_text() for message in result.state["messages"]] == ["Hi", "Noted"]
    assert result.state["kept"] == [Content(role="model", parts=[Part(text="Noted")])]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"user_id": ""}, InvalidArgument),
        ({"session_id": "a\0b"}, InvalidArgument),
        ({"session_id": "x" * 129}, InvalidArgument),
        ({"new_message": 3}, InvalidArgument),
        ({"new_message": Content()}, InvalidArgument),
        ({"new_message": Content(parts=[tool_call("x")])}, InvalidArgument),
        ({"new_message": "x" * 2**24}, StateError),
    ],
)
async def test_bad_call_is_refused_and_makes_no_session(arguments, error):
    app = App(LlmAgent("a", model=ScriptedModel([])))
    with pytest.raises(error):
        await app.runner.run(**{**IDS, "new_message": "hi", **arguments})
    assert not (await app.service.list_sessions()).sessions


def test_runner_for_each_turn_each_on_its_own_event_loop():
    agent, service = (
        LlmAgent("a", model=ScriptedModel(lambda r: str(len(r.contents)))),
        InMemorySessionService(),
    )

    async def turn():
        async with Runner(app_name="app", agent=agent, session_service=service) as runner:
            return (await runner.run("hi", **IDS)).text

    assert [asyncio.run(turn()) for _ in range(3)] == ["1", "3", "5"]
