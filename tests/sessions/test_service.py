import asyncio
import os
from datetime import timedelta
from typing import Annotated

import pytest
from langgraph.checkpoint.conformance import checkpointer_test, validate

from plait.agents import LlmAgent
from plait.errors import InvalidArgument, LeaseLost, RunFailed, SessionNotFound
from plait.graph import NodeConfig, State, StateGraph, append_list, interrupt
from plait.graph.engine.checkpointer import Checkpointer
from plait.runners import Runner, answer
from plait.sessions import SqlSessionService
from plait.storage.base import SessionKey
from plait.testing import ScriptedModel, tool_call
from tests.support.graphs import IDS, App, agent_of, chain, link

KEY = {"app_name": "app", **IDS}


class Draft(State):
    draft: str
    log: Annotated[list[str], append_list]


async def write(state):
    return {"draft": os.urandom(2000).hex() if state["user_input"] == "long" else "v1", "log": ["write"]}


async def gate(state):
    if state["user_input"] == "ask":
        interrupt({"draft": state["draft"]})
    return {"log": ["gate"]}


async def publish(state):
    return {"last_response": f"Published {state['draft'][:2]}", "log": ["publish"]}


def flow():
    return chain(write, gate, publish, schema=Draft)


async def test_checkpointer_passes_langgraphs_conformance_suite(service):
    @checkpointer_test(name="plait")
    async def checkpointer():
        yield Checkpointer(service._leases, ("app", "u"))

    report = await validate(checkpointer)
    assert [failure for result in report.results.values() for failure in result.failures] == []
    assert report.passed_all_base()


async def test_create_get_list_and_delete(service):
    made = await service.create_session(**KEY, state={"plan": "gold"})
    assert (made.id, made.app_name, made.user_id, made.status) == ("s", "app", "u", "new")
    assert made == await service.get_session(**KEY)
    assert made.state == {"plan": "gold"}
    with pytest.raises(InvalidArgument, match="exists already"):
        await service.create_session(**KEY)

    other = await service.create_session(app_name="app", user_id="v")
    assert [session.id for session in await service.list_sessions(app_name="app", user_id="u")] == ["s"]
    assert {session.id for session in (await service.list_sessions(app_name="app")).sessions} == {
        "s",
        other.id,
    }
    assert await service.get_session(app_name="app", user_id="v", session_id="s") is None
    assert await service.delete_session(**KEY)
    assert not await service.delete_session(**KEY)
    await service.close()
    assert await service.get_session(**KEY) is None


async def test_session_made_again_elsewhere_shares_nothing_with_the_deleted_one(connect):
    here, there = App(flow(), connect()), App(flow(), connect())
    await here.send("the same long text " * 20)
    await there.service.delete_session(**KEY)
    await there.send("other")
    await here.send("the same long text " * 20)
    assert [m.get_text()[:5] for m in (await there.state())["messages"]] == ["other", "the s"]


async def test_deleting_a_running_session_fails_its_run(service):
    async def delete(state):
        await service.delete_session(**KEY)

    with pytest.raises(RunFailed) as failure:
        await App(chain(delete, write, schema=Draft), service).send()
    assert isinstance(failure.value.cause, LeaseLost)
    assert await service.get_session(**KEY) is None


async def test_what_waits_is_listed_across_an_app_in_pages(service):
    runner = Runner("app", agent_of(flow()), service)
    results = [await runner.run("ask" if n % 2 else "go", user_id=f"user {n}") for n in range(8)]
    await runner.run(
        answer({results[1].interrupts[0].id: {}}), user_id="user 1", session_id=results[1].session_id
    )

    first = await service.list_sessions(app_name="app", waiting=True, limit=2)
    second = await service.list_sessions(app_name="app", waiting=True, limit=2, cursor=first.next_cursor)
    assert (len(first), second.next_cursor) == (2, None)
    assert [session.interrupts for session in (*first, *second)] == [results[n].interrupts for n in (7, 5, 3)]


async def test_history_has_the_state_at_each_step(service):
    app = App(flow(), service)
    await app.send()
    await app.send("ask")
    steps = await service.get_history(**KEY)
    assert [(step.number, step.ran, step.next, len(step.state["log"])) for step in steps] == [
        (6, ["write"], ["gate"], 4),
        (5, [], ["write"], 3),
        (4, ["publish"], [], 3),
        (3, ["gate"], ["publish"], 2),
        (2, ["write"], ["gate"], 1),
        (1, [], ["write"], 0),
    ]
    assert steps[0].changed == ["draft", "log"]
    assert await service.get_history(**KEY, before=5, limit=2) == steps[2:4]


async def test_fork_goes_on_from_a_step_with_edited_state_and_leaves_the_original(connect):
    app = App(flow(), connect())
    [question] = (await app.send("ask")).questions
    original = await app.session()
    fork = await connect().fork_session(**KEY, step=2, state={"draft": "v2"}, new_session_id="fork")
    assert (fork.status, fork.state["draft"], fork.state["log"]) == ("forked", "v2", ["write"])
    assert await app.session() == original

    await app.service.delete_session(**KEY)
    runner, ids = App(flow(), connect()).runner, {"user_id": "u", "session_id": "fork"}
    [asked] = (await runner.resume(**ids)).interrupts
    assert (asked.payload, asked.id == question.id) == ({"draft": "v2"}, False)
    result = await runner.run(answer({asked.id: {}}), **ids)
    assert (result.text, result.state["log"]) == ("Published v2", ["write", "gate", "publish"])
    events = await runner.session_service.get_events(app_name="app", **ids)
    assert events[:3] == original.events[:3]
    assert [event.seq for event in events] == list(range(1, len(events) + 1))


async def test_bad_fork_is_refused_and_makes_no_session(service):
    await App(flow(), service).send()
    with pytest.raises(InvalidArgument, match="no step 9"):
        await service.fork_session(**KEY, step=9)
    with pytest.raises(InvalidArgument, match="exists already"):
        await service.fork_session(**KEY, step=1, new_session_id="s")
    with pytest.raises(InvalidArgument, match="can't be a state key"):
        await service.fork_session(**KEY, step=1, state={"__answer__": 1})
    with pytest.raises(SessionNotFound):
        await service.fork_session(**KEY | {"session_id": "none"}, step=1)
    assert len(await service.list_sessions()) == 1


async def test_long_session_pruned_while_paused_shrinks_and_resumes(connect):
    def nested():
        return StateGraph(Draft).add_agent_node("in", agent_of(flow(), "in")).set_entry_point("in")

    app = App(nested(), connect())
    for _ in range(10):
        await app.send("long")
    [question] = (await app.send("ask")).questions

    async def size():
        return sum(map(len, (await app.service._storage.scan(SessionKey("app", "u", "s"), "")).values()))

    before, session = await size(), await app.session()
    pruned = await connect().prune(app_name="app", keep_steps=1, idle_for=timedelta(0))
    assert (pruned.steps, pruned.sessions) == (20, 0)
    assert await size() < 0.75 * before
    assert await app.session() == session
    assert len(await app.service.get_history(**KEY)) == 1
    assert (await app.answer(question, {})).text == "Published v1"
    await app.send("long")
    assert len((await App(nested(), connect()).state())["log"]) == 36


async def test_only_idle_sessions_that_wait_for_nothing_expire(service):
    reached, go = asyncio.Event(), asyncio.Event()

    async def hold(state):
        reached.set()
        await go.wait()

    runner, holder = Runner("app", agent_of(flow()), service), Runner("app", agent_of(chain(hold)), service)
    await runner.run("go", user_id="u", session_id="done")
    await runner.run("ask", user_id="u", session_id="paused")
    running = asyncio.create_task(holder.run("go", user_id="u", session_id="running"))
    await reached.wait()
    await asyncio.sleep(0.01)

    assert (await service.prune(idle_for=timedelta(hours=1))).sessions == 0
    pruned = await service.prune(idle_for=timedelta(0))
    assert (pruned.sessions, pruned.busy) == (1, 1)
    await holder.drain(0)
    await running
    assert (await service.prune(idle_for=timedelta(0))).sessions == 0
    assert {session.id for session in await service.list_sessions()} == {"paused", "running"}


async def test_erasing_a_user_removes_their_sessions_from_the_files_bytes(tmp_path):
    async with SqlSessionService(str(tmp_path / "s.db")) as service:
        for app_name, user_id in (("a", "gone"), ("b", "gone"), ("a", "stays")):
            await Runner(app_name, agent_of(flow()), service).run(f"secret of {user_id}", user_id=user_id)
        assert await service.erase_user("gone") == 2
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert (b"secret of gone" in stored, b"secret of stays" in stored) == (False, True)


@pytest.mark.parametrize("nest", [False, True])
async def test_storage_grows_with_the_text_not_with_its_square(nest, tmp_path):
    async def file_size(turns):
        model = ScriptedModel(lambda request: os.urandom(512).hex())
        graph = link(StateGraph(State).add_llm_node("llm", model), "llm")
        if nest:
            graph = link(StateGraph(State).add_agent_node("in", agent_of(graph)), "in")
        async with SqlSessionService(str(path := tmp_path / f"{turns}.db")) as service:
            app = App(graph, service)
            for _ in range(turns):
                await app.send(os.urandom(512).hex())
        return path.stat().st_size

    assert await file_size(80) - await file_size(40) < 10 * 40 * 2048


async def test_events_are_read_from_any_point(service):
    await App(LlmAgent("a", model=ScriptedModel(["Hello"])), service).send()
    events = (await service.get_session(**KEY)).events
    assert await service.get_events(**KEY, after=2, limit=3) == events[2:5]
    assert await service.get_events(**KEY, after=len(events)) == []
    brief = await service.get_session(**KEY, state=False, events=False)
    assert (brief.state, brief.events, brief.event_count) == ({}, [], len(events))


async def test_stored_events_equal_those_that_were_yielded():
    def fail():
        raise OSError("x" * 200)

    async def note(state):
        return {"node_responses": {"note": 2**70}}

    model = ScriptedModel([tool_call("fail"), "done"])
    graph = StateGraph().add_node("note", note, config=NodeConfig(description="Notes"))
    app = App(link(graph.add_agent_node("ask", LlmAgent("a", model=model, tools=[fail])), "note", "ask"))
    yielded = [event for event in await app.send() if not event.partial]
    stored = (await app.session()).events[1:]
    assert [event.model_dump() for event in stored] == [event.model_dump() for event in yielded]
