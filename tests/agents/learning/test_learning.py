import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from plait.agents import Learning, LlmAgent, ParallelAgent
from plait.errors import InvalidArgument, ModelError, RunFailed, SessionBusy
from plait.evals import Recording, replay
from plait.graph import State, StateGraph, interrupt
from plait.memory import MemoryStore
from plait.middleware import Middleware
from plait.runners import Runner
from plait.sessions import InMemorySessionService, SqlSessionService
from plait.storage.base import SessionKey
from plait.testing import Clock, ScriptedModel, tool_call
from tests.support.graphs import IDS, App, link, texts
from tests.support.waiting import until

SAID, FACT = "I live in Lisbon", "The user lives in Lisbon."


@pytest.fixture
async def store(request, tmp_path):
    on_postgres = getattr(request, "param", None) == "postgres"
    location = request.getfixturevalue("postgres_url") if on_postgres else tmp_path / "memory.db"
    async with MemoryStore(location, embedder=None) as store:
        yield store


def facts(fact=FACT, quote=SAID, replaces=None):
    return json.dumps({"facts": [{"fact": fact, "quote": quote, "replaces": replaces}]})


def always(reply):
    return ScriptedModel(lambda request: reply)


def learner(teacher, name="a", model=None, shared=False, **options):
    return LlmAgent(name, model=model or always("Noted."), memory=Learning(teacher, shared), **options)


async def stored(store, agent="a", user="u"):
    return (await store.for_agent(agent, user).list())["items"]


async def contents(store, agent="a", user="u"):
    return sorted(entry["content"] for entry in await stored(store, agent, user))


def reports(events, name):
    return [event.custom_metadata[name] for event in events if name in (event.custom_metadata or {})]


async def test_agents_own_model_learns_a_fact_with_its_origin_and_only_the_reply_is_said(store):
    app = App(LlmAgent("a", model=ScriptedModel(["Nice city.", facts()]), memory=Learning()), memory=store)
    events = await app.send(f"Hello! {SAID}.")
    [entry] = await stored(store)
    turn = events[-1].invocation_id
    assert (entry["content"], entry["namespace"]) == (FACT, "agent-runtime:a")
    assert entry["origin"] == {"app_name": "app", "session_id": "s", "invocation_id": turn, "quote": SAID}
    assert reports(events, "learned") == [[{"id": entry["id"], "fact": FACT}]]
    assert {event.private_to for event in events if event.custom_metadata} == {"a"}
    assert events.text == "Nice city."
    assert not any("facts" in event.get_text() for event in events)
    assert [message.get_text() for message in (await app.state())["messages"]][1:] == ["Nice city."]


async def test_reply_arrives_before_learning_ends_and_outlasts_a_cancel_of_it(store):
    asked = asyncio.Event()

    async def hang(request):
        asked.set()
        await asyncio.Event().wait()

    app = App(learner(ScriptedModel(hang)), memory=store)
    turn = asyncio.create_task(app.send(SAID))
    await asked.wait()
    await until(lambda: any(event.get_text() == "Noted." and not event.partial for event in app.events))
    await app.runner.cancel_run_async(**IDS)
    await asyncio.gather(turn, return_exceptions=True)
    assert [message.get_text() for message in (await app.state())["messages"]] == [SAID, "Noted."]


@pytest.mark.parametrize("store", ["sqlite", "postgres"], indirect=True)
async def test_correction_replaces_a_note_and_forgetting_its_conversation_restores_it(store):
    moved = facts("The user lives in Porto.", "I live in Porto now", 1)
    teacher = ScriptedModel([facts(), facts("the user lives in Lisbon"), moved])
    runner = Runner("app", learner(teacher), InMemorySessionService(), memory=store)
    for session, text in enumerate([SAID, SAID, "I live in Porto now."]):
        await runner.run(text, user_id="u", session_id=str(session))
    assert f'1. "{FACT}"' in texts(teacher.requests[2])[-1]
    assert await contents(store) == ["The user lives in Porto."]
    for session, left in (("2", [FACT]), ("0", [FACT]), ("1", [])):
        await store.forget_conversation(app_name="app", user_id="u", session_id=session)
        assert await contents(store) == left


@pytest.mark.parametrize("store", ["sqlite", "postgres"], indirect=True)
@pytest.mark.parametrize("replaces", [None, 1])
async def test_parallel_branches_that_word_a_fact_differently_store_it_once(store, replaces):
    both_have_read = asyncio.Barrier(2)

    def teacher(fact):
        async def propose(request):
            await both_have_read.wait()
            return facts(fact, replaces=replaces)

        return ScriptedModel(propose)

    if replaces:
        await store.for_agent("c", "u").add("The user lives in Porto.", namespace="shared")
    agents = [
        learner(teacher(fact), name, shared=True) for name, fact in [("a", FACT), ("b", "Lives in Lisbon")]
    ]
    await App(ParallelAgent("both", sub_agents=agents), memory=store).send(SAID)
    [entry] = await stored(store)
    assert "Lisbon" in entry["content"]
    assert entry["author"] in ("a", "b")


async def test_fact_is_not_stored_again_when_its_note_was_not_shown(store):
    memory = store.for_agent("a", "u")
    await memory.add("Lives in Lisbon")
    orders = [f"order{n} item{n} size{n}" for n in range(60)]
    for order in orders:
        await memory.add(order)
    teacher = always(facts())
    await App(learner(teacher), memory=store).send(f"{SAID}. Where are {', '.join(orders[:5])}?")
    assert "Lives in Lisbon" not in texts(teacher.requests[0])[-1]
    assert [hit["content"] for hit in await memory.search("Lisbon")] == ["Lives in Lisbon"]


async def test_note_that_the_user_had_the_agent_forget_is_not_learned_from_that_request(store):
    note = await store.for_agent("a", "u").add(FACT)
    model = ScriptedModel([tool_call("forget", id=note["id"]), "Forgotten."])
    await App(learner(always(facts()), model=model), memory=store).send(f"Please forget that {SAID}.")
    assert await stored(store) == []


@pytest.mark.parametrize("shared", [False, True])
async def test_model_is_shown_only_the_users_notes_in_the_namespace_that_is_written(store, shared):
    for agent, user, namespace in [
        ("a", "u", None),
        ("a", "u", "shared"),
        ("a", "u", "shared/below"),
        ("b", "u", None),
        ("a", "other", None),
        ("a", "other", "shared"),
        ("a", None, "shared"),
    ]:
        await store.for_agent(agent, user).add(f"Lisbon {agent} {user} {namespace}", namespace=namespace)
    teacher = always(facts())
    await App(learner(teacher, shared=shared), memory=store).send(SAID)
    shown = texts(teacher.requests[0])[-1].splitlines()[1:-1]
    assert shown == [f'1. "Lisbon a u {"shared" if shared else None}"']
    assert (FACT in await contents(store, "b")) is shared
    assert FACT not in await contents(store, user="other")


@pytest.mark.parametrize(
    ("reply", "fails"),
    [
        ("I can't help with that.", True),
        ('{"facts": [{"fact": "The user lives in Lis', True),
        ('{"facts": "none"}', True),
        (ModelError("down"), True),
        ('{"facts": [1, null, {"fact": 2}, {"fact": "The user lives in Lisbon."}]}', False),
        (facts(replaces="1"), False),
        (facts(replaces=7), False),
    ],
)
async def test_nonsense_or_a_failure_stores_nothing_and_the_turn_completes(store, reply, fails):
    events = await App(learner(ScriptedModel([reply])), memory=store).send(SAID)
    assert (events.text, await stored(store)) == ("Noted.", [])
    assert bool(reports(events, "learning_failed")) is fails


async def test_spent_budget_skips_learning_and_keeps_the_answer(store):
    events = await App(learner(always(facts())), memory=store, max_model_calls=1).send(SAID)
    assert events.text == "Noted."
    assert "max_model_calls" in reports(events, "learning_failed")[0]


async def test_tool_result_recalled_note_and_reply_plant_nothing(store):
    def look():
        return SAID

    await store.for_agent("b", "u").add(f"Page: {SAID}", namespace="shared")
    teacher, model = always(facts()), ScriptedModel([tool_call("look"), SAID])
    await App(learner(teacher, model=model, tools=[look]), memory=store).send("Read that page.")
    assert "Lisbon" not in str(teacher.requests[0].contents)
    assert await contents(store) == [f"Page: {SAID}"]


@pytest.mark.parametrize(("given", "asked"), [(SAID, 0), ("[redacted]", 0), (f"My secret. {SAID}", 1)])
@pytest.mark.parametrize("kind", ["llm node", "agent node", "tool"])
async def test_input_that_a_graph_or_an_agent_wrote_is_not_the_users(store, kind, given, asked):
    async def fetch(state):
        return {"user_input": given}

    teacher = always(facts())
    graph = StateGraph(State).add_node("fetch", fetch)
    if kind == "llm node":
        graph.add_llm_node("a", always("Noted."), memory=Learning(teacher))
    elif kind == "agent node":
        graph.add_agent_node("a", learner(teacher))
    else:
        boss = ScriptedModel([tool_call("a", request=given), "Done."])
        graph.add_llm_node("a", boss, tools=[learner(teacher)], agent_id="boss")
    await App(link(graph, "fetch", "a"), memory=store).send("My secret.")
    assert [texts(request)[-1] for request in teacher.requests] == ['Message: "My secret."'] * asked
    assert await stored(store) == []


async def test_steering_message_is_learned_from(store):
    async def look():
        steering.append(asyncio.create_task(app.run(SAID, if_busy="steer")))
        await until(lambda: app.service._storage.names(SessionKey("app", **IDS), "i/"))

    steering, model = [], ScriptedModel([tool_call("look"), "Done."])
    app = App(learner(always(facts()), model=model, tools=[look]), memory=store)
    await app.send("Find a café.")
    await steering[0]
    assert await contents(store) == [FACT]


async def test_schedules_message_is_not_learned_from(store):
    app = App(learner(always(facts())), memory=store)
    with Clock() as clock:
        await app.runner.schedule("daily", "@daily", SAID, user_id="u")
        clock.advance(days=1)
        assert [result.text for result in await app.runner.run_due()] == ["Noted."]
    assert await stored(store) == []


async def test_middleware_can_pause_learning_which_goes_on_after_the_answer(store):
    class Consent(Middleware):
        async def on_model(self, ctx, request, call):
            if request.output_schema:
                interrupt("May I remember that?")
            return await call(request)

    app = App(learner(always(facts()), model=ScriptedModel(["Noted."]), middleware=[Consent()]), memory=store)
    [question] = (await app.send(SAID)).questions
    assert await stored(store) == []
    assert (await app.answer(question, {})).text == "Noted."
    assert await contents(store) == [FACT]
    assert [message.get_text() for message in (await app.state())["messages"]] == [SAID, "Noted."]


async def test_turn_that_was_paused_does_not_undo_a_later_correction(store):
    def book():
        return interrupt("Book it?")

    model = ScriptedModel([tool_call("book"), "Booked."])
    app = App(learner(always(facts(replaces=1)), model=model, tools=[book]), memory=store)
    [question] = (await app.send(SAID)).questions
    await store.for_agent("a", "u").add("The user lives in Porto.")
    [[reason]] = reports(await app.answer(question, {}), "dropped")
    assert "newer than the message" in reason
    assert await contents(store) == ["The user lives in Porto."]


async def test_agent_that_hands_over_learns_after_the_others_reply(store):
    other = LlmAgent("b", model=always("Hello from b."))
    teacher = ScriptedModel(lambda request: facts() if other.model.requests else "too early")
    first = learner(teacher, model=always(tool_call("transfer_to_agent", agent_name="b")), sub_agents=[other])
    assert (await App(first, memory=store).send(SAID)).text == "Hello from b."
    assert (await contents(store), await contents(store, "b")) == ([FACT], [])


async def test_node_that_failed_gets_a_new_reply_and_does_not_learn_again(store):
    def route(state):
        return "__end__" if state["last_response"] == "good" else "nowhere"

    teacher = always(facts())
    graph = StateGraph(State)
    graph.add_llm_node("a", ScriptedModel(["bad", "good"]), memory=Learning(teacher))
    graph.set_entry_point("a").add_conditional_edges("a", route, ["__end__"])
    app = App(graph, memory=store)
    with pytest.raises(RunFailed):
        await app.send(SAID)
    assert (await app.resume()).text == "good"
    assert (await contents(store), len(teacher.requests)) == ([FACT], 1)


async def test_replay_needs_no_model_and_a_what_if_writes_nothing(store):
    app = App(learner(ScriptedModel([facts(), ModelError("down")])), memory=store)
    await app.send(f"{SAID} and I keep bees.")
    await app.send("I keep bees.")
    recording, before = await Recording.of(app.service, app_name="app", **IDS), await stored(store)
    silent, bees = ScriptedModel([]), always(facts("The user keeps bees.", "I keep bees"))
    assert (await replay(learner(silent, model=silent), recording)).ok
    assert not (await replay(learner(silent, model=silent, shared=True), recording)).ok
    assert (await replay(learner(bees), recording, live_models=True, memory=store)).ok
    assert (len(bees.requests), silent.requests, await stored(store)) == (2, [], before)


async def learn_in_a_process(folder, dies):
    from plait.memory import learned

    def teach(request):
        if dies == "asking":
            os.kill(os.getpid(), signal.SIGKILL)
        return facts()

    def write_and_die(*args, write=learned.store_facts):
        write(*args)
        os.kill(os.getpid(), signal.SIGKILL)

    if dies == "written":
        learned.store_facts = write_and_die
    service = SqlSessionService(f"sqlite:///{folder}/sessions.db")
    async with MemoryStore(f"{folder}/memory.db", None) as store:
        app = App(learner(ScriptedModel(teach)), service, memory=store, lease_seconds=2 if dies else 60)

        async def go_on():
            with suppress(SessionBusy):
                return await (app.send(SAID) if dies else app.resume())

        async with service, app.runner:
            await until(go_on)


@pytest.mark.parametrize("dies", ["asking", "written"])
async def test_crash_neither_loses_nor_doubles_a_fact(store, tmp_path, pytestconfig, dies):
    code = f"from {__name__} import *; asyncio.run(learn_in_a_process(*sys.argv[1:]))"
    child = subprocess.run([sys.executable, "-c", code, tmp_path, dies], cwd=pytestconfig.rootpath)
    assert child.returncode == -signal.SIGKILL
    expected = FACT
    if dies == "written":
        # Once its text has changed, only the write's receipt keeps the fact from being stored again.
        [entry], expected = await stored(store), "Edited meanwhile."
        await store.for_agent("a", "u").update(entry["id"], expected)
    await learn_in_a_process(tmp_path, None)
    assert await contents(store) == [expected]


@pytest.mark.parametrize("options", [{"model": "gpt"}, {"shared": "yes"}])
def test_wrong_setting_is_refused(options):
    with pytest.raises(InvalidArgument, match="Learning's"):
        Learning(**options)
