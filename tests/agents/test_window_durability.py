"""A window's summary lasts: when nested, in parallel, through a kill and a pause, a fork and a prune, and served."""

import json
import os
import signal
from contextlib import AsyncExitStack

import pytest
from langgraph.types import Send

from plait.agents import BaseAgent, LlmAgent, Window
from plait.errors import ModelError, SessionBusy
from plait.evals import Recording, replay
from plait.graph import START, State, StateGraph
from plait.sessions import session_service
from plait.sessions.blobs import digest
from plait.testing import ScriptedModel, tool_call
from plait.tools import FunctionTool
from plait.types import as_content
from tests.agents.windows import (
    FILLER,
    SUMMARY,
    assert_within,
    chatty,
    comparable,
    facts_in,
    numbered,
    summarize,
    summarizer,
    talk,
)
from tests.server.harness import S, Servers, pieces
from tests.support.graphs import IDS, App, agent_of, link, results, texts
from tests.support.processes import Log, ended, process
from tests.support.waiting import until
from tests.workers.sites import Site

KEY = {"app_name": "app", **IDS}
TURNS = 12


def bot(model, writer, **options):
    return LlmAgent("bot", model=model, window=Window(1000, writer), **options)


def assert_each_turn_summarized_once(model, writer):
    assert_within(1000, model, writer)
    assert facts_in(model.requests[-1]) == sorted(numbered(TURNS))
    assert sum("User: fact-0 " in texts(request)[0] for request in writer.requests) == 1


def in_graphs(agent):
    for name in ("inner", "outer"):
        agent = agent_of(link(StateGraph(State).add_agent_node(agent.name, agent), agent.name), name)
    return agent


def in_own_agent(agent):
    class Relay(BaseAgent):
        async def _run_async_impl(self, ctx):
            async for event in agent.run_async(ctx):
                yield event

    return Relay("relay", sub_agents=[agent])


@pytest.mark.parametrize("nest", [in_graphs, in_own_agent])
async def test_nested(nest):
    model, writer = chatty(), summarizer()
    await talk(App(nest(bot(model, writer))), TURNS)
    assert_each_turn_summarized_once(model, writer)


async def test_parallel_sends_never_get_each_others_summary():
    def history_of(name):
        return [as_content(f"fact-{name}{number} {FILLER * 2}") for number in range(10)]

    model, writer = chatty(), summarizer()
    graph = StateGraph(State).add_llm_node("bot", model, window=Window(1000, writer))
    sends = [Send("bot", {"messages": history_of(name), "user_input": name}) for name in "abc"]
    app = App(graph.add_conditional_edges(START, lambda state: sends))
    await talk(app, 2)

    assert_within(1000, model, writer)
    assert len(model.requests) == 6
    for request in model.requests:
        assert facts_in(request) == [f"fact-{texts(request)[-1]}{number}" for number in range(10)]


async def test_parallel_sends_of_the_same_history_share_a_summary():
    model, writer = ScriptedModel(lambda request: "Ok."), summarizer()
    graph = StateGraph(State).add_llm_node("bot", model, window=Window(1000, writer))
    await talk(App(graph.add_conditional_edges(START, lambda state: [Send("bot", state)] * 2)), 24)

    assert [facts_in(request) for request in model.requests[-2:]] == [sorted(numbered(24))] * 2
    assert sum("User: fact-0 " in texts(request)[0] for request in writer.requests) <= 2


async def test_a_new_process_a_fork_and_a_prune_send_the_same_request(sqlite_url):
    # Long enough to be stored as a blob, which a fork has to copy and a prune to keep.
    writer = ScriptedModel(lambda request: f"{summarize(request)} {FILLER}")

    async def next_request(session_id):
        async with session_service(sqlite_url) as service:
            model = chatty()
            await App(bot(model, writer), service).runner.run("Next.", user_id="u", session_id=session_id)
            return comparable(model.requests[0])

    async with session_service(sqlite_url) as service:
        await talk(App(bot(chatty(), writer), service), TURNS)
        steps = await service.get_history(**KEY, limit=100)
        for name, step in (("late", steps[0]), ("early", steps[-2])):
            await service.fork_session(**KEY, step=step.number, new_session_id=name)
        assert (await service.prune(session_id="s", keep_steps=1)).steps
    summaries = len(writer.requests)

    expected = await next_request("s")
    assert SUMMARY in expected[0][0]
    assert await next_request("late") == expected
    assert SUMMARY not in str(await next_request("early"))
    assert not any("User: fact-0 " in texts(request)[0] for request in writer.requests[summaries:])


def text_of(number):
    return f"fact-{number} {FILLER * (20 if number == 0 else 2)}end of {number}"


def worker_of(note, stop, *, approval=False, fails_first=False):
    """An agent whose one turn needs summaries, and a handle from before it stops, after the stop."""

    def work(number: int) -> str:
        """Do a step."""
        if number == 9:
            stop()
        return text_of(number)

    def reply(request):
        note(json.dumps(comparable(request)))
        done = [int(fact[5:]) for fact in facts_in(request)]
        if "end of 0" in str(results(request)[-1:]):
            return "Finished."
        if 10 in done:
            return tool_call("read_tool_result", handle=digest(text_of(0))[:8], find="end of")
        return tool_call("gated" if max(done, default=-1) == 8 else "work", number=max(done, default=-1) + 1)

    def write(request):
        note(json.dumps(["summary", texts(request)]))
        return ModelError("down") if fails_first and "fact-4" not in facts_in(request) else summarize(request)

    tools = [work, FunctionTool(work, name="gated", require_approval=approval)]
    window = Window(1600, ScriptedModel(write))
    return LlmAgent("bot", model=ScriptedModel(reply), tools=tools, window=window, max_tool_iterations=20)


async def undisturbed(**options):
    lines = []
    assert (await App(worker_of(lines.append, lambda: None, **options)).run()).text == "Finished."
    assert any(line.startswith('["summary"') for line in lines[:10])
    return lines


@pytest.mark.parametrize("fails_first", [False, True])
async def test_a_pause_changes_no_request_and_repeats_no_summary(fails_first):
    lines = []
    app = App(in_graphs(worker_of(lines.append, lambda: None, approval=True, fails_first=fails_first)))
    [question] = (await app.send()).questions
    assert (await app.answer(question, {"status": "approved"})).text == "Finished."
    assert lines == await undisturbed(fails_first=fails_first)


async def run_until_killed(url, log):
    agent = worker_of(log.add, lambda: os.kill(os.getpid(), signal.SIGKILL))
    await App(agent, session_service(url), lease_seconds=1).run()


async def test_a_kill_changes_no_request_and_repeats_no_summary(sqlite_url, tmp_path):
    log = Log(tmp_path / "log")
    with process(run_until_killed, sqlite_url, log) as child:
        assert await ended(child) == -signal.SIGKILL

    async def resumed():
        try:
            return await app.resume()
        except SessionBusy:
            return None

    async with session_service(sqlite_url) as service:
        app = App(worker_of(log.add, lambda: None), service)
        assert (await until(resumed)).text == "Finished."
    assert log.lines == await undisturbed()


@pytest.mark.parametrize("fails_first", [False, True])
async def test_a_replay_makes_the_same_requests_and_calls_no_model(fails_first):
    app, called = App(worker_of(lambda line: None, lambda: None, fails_first=fails_first)), []
    await app.run()
    report = await replay(worker_of(called.append, lambda: None), await Recording.of(app.service, **KEY))
    assert report.ok, str(report)
    assert ([result.text for result in report.results], called) == (["Finished."], [])


async def test_a_replay_of_many_turns_has_their_summaries():
    app = App(bot(chatty(), summarizer()))
    await talk(app, TURNS)
    report = await replay(bot(ScriptedModel([]), ScriptedModel([])), await Recording.of(app.service, **KEY))
    assert report.ok, str(report)


async def test_over_http_only_the_answer_streams():
    model, writer = chatty(), summarizer()
    async with Servers() as servers:
        client = await servers.start(bot(model, writer))
        for fact in numbered(TURNS):
            frames = await client.streamed("POST", f"{S}/runs", json={"message": f"{fact} {FILLER}"})
            assert "".join(pieces(frames)) == f"Noted. {FILLER}"
    assert_each_turn_summarized_once(model, writer)


async def test_on_temporal_a_second_worker_goes_on_from_the_summary(sqlite_url, temporal_address):
    model, writer = chatty(), summarizer()
    async with AsyncExitStack() as stack:
        site = Site(stack, sqlite_url, temporal_address, bot(model, writer))
        for facts in (numbered(TURNS - 2), numbered(2, TURNS - 2)):
            async with site.worker():
                for fact in facts:
                    assert (await site.run(f"{fact} {FILLER}")).text == f"Noted. {FILLER}"
    assert_each_turn_summarized_once(model, writer)
