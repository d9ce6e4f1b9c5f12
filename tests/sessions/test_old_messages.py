"""A process that opens a long session leaves the messages before the window unloaded, and no code can tell."""

import copy
import json
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
from pydantic import TypeAdapter

from plait.agents import LlmAgent, Window
from plait.errors import RunFailed, StorageError
from plait.graph import Overwrite, Send, StateGraph, interrupt
from plait.jsonable import jsonable
from plait.runners import answer
from plait.runtime import old_messages
from plait.sessions import SessionService, deferred
from plait.testing import ScriptedModel, tool_call
from plait.types import Content, Part
from tests.support.graphs import IDS, App, agent_of, link

KEY = {"app_name": "app", **IDS}
PAST = [
    Content(role="model" if n % 2 else "user", author="desk" if n % 2 else "user", parts=[Part(text=text)])
    for n in range(150)
    for text in [f"Message {n}. " * (12 if n % 7 == 0 else 1)]
]


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """Gets an item each time that code has to wait for old messages."""
    waits, wait_for = [], deferred.wait_for
    monkeypatch.setattr(old_messages, "FEW_MESSAGES", 8)
    monkeypatch.setattr(deferred, "wait_for", lambda work: waits.append(1) or wait_for(work))
    return waits


def confirm(ctx):
    """Ask the user."""
    return interrupt({"user": ctx.session.user_id})


def reply(request):
    text = request.contents[-1].get_text()
    return tool_call("confirm") if text == "ask" else f"Re {text}"


def desk(summarizer=None):
    return LlmAgent("desk", model=ScriptedModel(reply), tools=[confirm], window=Window(400, summarizer))


def then(action):
    graph = StateGraph().add_agent_node("desk", desk()).add_node("then", action)
    return link(graph, "desk", "then")


def new_process(service):
    return SessionService(service._storage)


async def long_session(service=None, agent=None):
    app = App(agent or desk(), service)
    await app.service.create_session(**KEY, state={"messages": PAST})
    await app.run("first")
    return new_process(app.service)


async def stored(service):
    return (await service.get_session(**KEY, events=False)).state["messages"]


async def test_turns_pauses_and_other_processes_need_no_old_message(service, waits):
    one, two = App(desk(), await long_session(service)), App(desk(), new_process(service))
    for turn in range(6):
        await (two if turn % 3 == 2 else one).run(str(turn))
    [asked] = (await one.run("ask")).interrupts
    result = await App(desk(), new_process(service)).run(answer({asked.id: {}}))
    assert not waits
    messages = await stored(service)
    assert messages[:150] == PAST
    assert [message.get_text() for message in messages[152:164:2]] == list("012345")
    assert result.state["messages"] == messages
    assert len(waits) == 1


@pytest.mark.parametrize("nested", [False, True])
async def test_requests_are_the_same_as_with_every_message_loaded(monkeypatch, waits, nested):
    async def requests():
        agents = [desk(ScriptedModel(lambda request: "A summary.")) for _ in range(2)]
        flows = [link(StateGraph().add_agent_node("desk", agent), "desk") for agent in agents]
        if nested:
            flows = [link(StateGraph().add_agent_node("in", agent_of(it, "in")), "in") for it in flows]
        app = App(flows[1], await long_session(agent=flows[0]))
        for turn in range(14):
            await app.run(f"Turn {turn}. " * 5)
        return [request.contents for request in agents[1].model.requests], await stored(app.service)

    deferring = await requests()
    monkeypatch.setattr(old_messages, "FEW_MESSAGES", 10**6)
    assert (deferring, waits) == (await requests(), [])


@pytest.mark.parametrize(
    "read",
    [
        lambda messages: messages[3].get_text(),
        lambda messages: [type(message) for message in messages],
        lambda messages: (PAST[70] in messages, messages.index(PAST[9]), messages[:0] + PAST == messages),
        lambda messages: repr(messages),
        lambda messages: json.dumps(jsonable(messages)),
        lambda messages: TypeAdapter(list[Content]).dump_json(messages),
        lambda messages: TypeAdapter(list).dump_json(messages),
        lambda messages: pickle.loads(pickle.dumps(list.copy(messages))),
        lambda messages: [repr(copy.copy(message)) for message in list.copy(messages)],
        lambda messages: copy.deepcopy(list.copy(messages)),
    ],
)
async def test_an_old_message_is_there_however_it_is_read(read, waits):
    service = await long_session()
    result = await App(desk(), service).run("second")
    assert read(result.state["messages"]) == read(await stored(service))
    assert len(waits) == 1


async def test_a_runner_whose_code_reads_old_messages_waits_for_them_only_once(waits):
    async def quote(state):
        return {"last_response": state["messages"][1].get_text()}

    app = App(then(quote), await long_session())
    await app.service.fork_session(**KEY, step=2, new_session_id="other")
    for session in "s", "s", "other":
        assert (await app.runner.run("hi", user_id="u", session_id=session)).text == "Message 1. "
    assert len(waits) == 1


async def test_an_agent_without_a_window_is_sent_the_whole_history():
    model = ScriptedModel(["ok"])
    await App(LlmAgent("desk", model=model), await long_session()).run("second")
    assert model.requests[0].contents[:150] == PAST


@pytest.mark.parametrize("edit", [slice(1, None), slice(64, None), slice(None, 20), slice(None, None, -1)])
async def test_a_history_that_is_edited_among_its_old_messages_is_stored_whole(edit):
    async def rewrite(state):
        return {"messages": Overwrite(list.copy(state["messages"])[:150][edit])}

    service = await long_session()
    idle = App(desk(), new_process(service))
    await idle.run("second")
    await App(then(rewrite), service).run("third")
    assert await stored(service) == PAST[edit]
    assert (await idle.run("fourth")).state["messages"][:-2] == PAST[edit]
    assert (await stored(service))[:-2] == PAST[edit]


async def test_a_send_can_carry_old_messages():
    async def quote(state):
        return {"last_response": state["messages"][1].get_text()}

    graph = link(StateGraph().add_agent_node("desk", desk()).add_node("quote", quote), "desk")
    graph.add_conditional_edges("desk", lambda state: [Send("quote", dict(state))])
    assert (await App(graph, await long_session()).run()).text == "Message 1. "


@pytest.mark.parametrize("how", ["delete", "prune"])
async def test_a_result_keeps_its_old_messages_when_they_are_deleted(how):
    async def clear(state):
        return {"messages": Overwrite([])}

    service = await long_session()
    result = await App(desk(), service).run("second")
    if how == "delete":
        await service.delete_session(**KEY)
    else:
        await App(then(clear), service).run()
        await service.prune(keep_steps=1)
    assert result.state["messages"][:150] == PAST


async def test_old_messages_that_another_process_deleted_are_an_error_that_says_so():
    service = await long_session()
    result = await App(desk(), service).run("second")
    await service._storage.delete(tuple(KEY.values()))
    assert result.state["messages"][-1].get_text() == "Re second"
    with pytest.raises(StorageError, match="Another process may have deleted them"):
        result.state["messages"][0]


async def test_threads_that_read_old_messages_at_once_share_one_load(service, waits):
    result = await App(desk(), await long_session(service)).run("second")
    messages, together = list.copy(result.state["messages"])[:150], threading.Barrier(4)

    def read(_):
        together.wait()
        return [message.model_dump() for message in messages]

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(read, range(4))) == [[message.model_dump() for message in PAST]] * 4
    assert len(waits) == 1


async def test_a_database_that_is_away_when_old_messages_are_read_stalls_the_run(monkeypatch):
    service, outage = await long_session(), StorageError("The server is away.")
    outage._is_outage, outages = True, [outage]

    async def quote(state):
        with monkeypatch.context() as patch:
            if outages:
                patch.setattr(service._storage, "get", Mock(side_effect=outages.pop()))
            return {"last_response": state["messages"][1].get_text()}

    app = App(then(quote), service)
    with pytest.raises(RunFailed, match="The server is away"):
        await app.run()
    assert (await app.session()).status == "stalled"
    assert (await app.resume()).text == "Message 1. "


async def test_old_messages_that_were_read_count_towards_the_size_of_the_cache():
    async def size_after(read):
        app = App(desk(), await long_session())
        read((await app.run()).state["messages"])
        await app.run()
        return app.service._leases.recent._size

    assert await size_after(list) > await size_after(len)


@pytest.mark.parametrize("seed", range(2))
async def test_a_random_conversation_in_two_processes_is_the_same_as_with_every_message_loaded(
    seed, monkeypatch
):
    async def act(state):
        messages = list.copy(state["messages"])
        return {
            "drop": lambda: {"messages": Overwrite(messages[8:])},
            "repeat": lambda: {"messages": messages[:64]},
            "quote": lambda: {"last_response": messages[len(messages) // 5].get_text()},
        }.get(state["user_input"], dict)()

    async def converse():
        rng, service, results = random.Random(seed), await long_session(), []
        apps = [App(then(act), new_process(service)) for _ in range(2)]
        for _ in range(30):
            if rng.random() < 0.3:
                apps[rng.randrange(2)] = App(then(act), new_process(service))
            if rng.random() < 0.05:
                await service.prune(keep_steps=1)
            results.append(await rng.choice(apps).run(rng.choice(["hi"] * 9 + ["drop", "repeat", "quote"])))
        return [(result.text, result.state["messages"]) for result in results], await stored(service)

    deferring = await converse()
    monkeypatch.setattr(old_messages, "FEW_MESSAGES", 10**6)
    assert deferring == await converse()
