"""Runs that outlive a deploy: `formerly`, `version` and `migrate`."""

import asyncio
import json
import operator
from datetime import date, timedelta
from typing import Annotated, Literal

import pytest
from langgraph.types import Overwrite
from pydantic import BaseModel, create_model

from plait.errors import Blocked, GraphError, ResumeError
from plait.graph import GraphAgent, Send, State, StateGraph, append_list, interrupt
from plait.memory import MemoryStore
from plait.middleware import Middleware
from plait.runners import answer
from plait.sessions import InMemorySessionService
from plait.storage.base import SessionKey
from plait.testing import Clock, ScriptedModel, tool_call
from plait.tools import FunctionTool
from tests.support.graphs import IDS, App, link, side_by_side

KEY = {"app_name": "app", **IDS}


class Logged(State):
    log: Annotated[list[str], append_list]


def deploy(graph, service, name="flow", **options):
    return App(GraphAgent(name, graph=graph.compile(**options)), service)


async def stored(service):
    storage, key = service._storage, SessionKey(**KEY)
    return await storage.read(key), await storage.scan(key, "")


def logs(text):
    async def node(state):
        return {"log": [text], "node_responses": {text: "done"}}

    return node


def gate(keys):
    """A node that does an effect and asks twice. `keys` gets its idempotency key at each run."""

    async def node(state, ctx):
        keys.append(ctx.idempotency_key)
        await ctx.once("pay", lambda: keys.append("paid"))
        return {"log": [interrupt("first?")["say"] + interrupt("second?")["say"]]}

    return node


def add(graph, name, action, number, **options):
    """Add a node as it is named after `number` renames."""
    formerly = [f"{name}{earlier}" for earlier in range(number)]
    return graph.add_node(f"{name}{number}", action, formerly=formerly, **options)


def in_a_row(n, keys):
    graph = add(add(StateGraph(Logged), "a", logs("a"), n), "gate", gate(keys), n)
    return link(add(graph, "z", logs("z"), n), f"a{n}", f"gate{n}", f"z{n}")


def joined(n, keys, defer=False):
    graph = StateGraph(Logged)
    for name, action in ("a", logs("a")), ("b", logs("b")), ("gate", gate(keys)), ("side", logs("side")):
        add(graph, name, action, n)
    side_by_side(add(graph, "z", logs("z"), n, defer=defer), f"a{n}", f"b{n}")
    graph.add_edge(f"b{n}", f"gate{n}").add_edge(f"b{n}", f"side{n}")
    return graph.add_edge([f"a{n}", f"gate{n}", f"side{n}"], f"z{n}")


def deferred(n, keys):
    graph = side_by_side(add(add(StateGraph(Logged), "a", logs("a"), n), "b", logs("b"), n), f"a{n}", f"b{n}")
    add(add(graph, "gate", gate(keys), n), "z", logs("z"), n, defer=True)
    return graph.add_edge(f"a{n}", f"z{n}").add_edge(f"b{n}", f"gate{n}")


def routed(n, keys):
    graph = side_by_side(
        add(add(StateGraph(Logged), "a", logs("a"), n), "gate", gate(keys), n), f"a{n}", f"gate{n}"
    )
    add(add(graph, "y", logs("y"), n), "z", logs("z"), n)
    # Only the first deploy's router would choose these.
    return graph.add_conditional_edges(f"a{n}", lambda state: [] if n else ["y0", Send("z0", {})])


def sent(n, keys):
    async def each(item, ctx):
        return await gate(keys)(item, ctx) if item["asks"] else {"log": ["quiet"]}

    sends = [Send(f"each{n}", {"asks": asks}) for asks in (False, True)]
    graph = add(add(StateGraph(Logged), "a", logs("a"), n), "each", each, n).set_entry_point(f"a{n}")
    return graph.add_conditional_edges(f"a{n}", lambda state: sends)


def nested(n, keys, inner=joined):
    agent, formerly = GraphAgent("inner", graph=inner(n, keys).compile()), [f"n{i}" for i in range(n)]
    return StateGraph(Logged).add_agent_node(f"n{n}", agent, formerly=formerly).set_entry_point(f"n{n}")


def run_by_code(n, keys):
    agent = GraphAgent("inner", graph=joined(n, keys).compile())

    async def run(state, ctx):
        async for _ in agent.run_async(ctx):
            pass

    return add(StateGraph(Logged), "run", run, n).set_entry_point(f"run{n}")


SHAPES = {
    "row": in_a_row,
    "join": joined,
    "deferred join": lambda n, keys: joined(n, keys, defer=True),
    "deferred": deferred,
    "routers' choices": routed,
    "sends": sent,
    "nested": nested,
    "nested twice": lambda n, keys: nested(n, keys, nested),
    "run by code": run_by_code,
}


@pytest.mark.parametrize("deploys", [(0, 1, 2), (0, 2, 2), (0, 0, 1)], ids=str)
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
async def test_paused_run_ends_in_renamed_nodes_as_it_would_have_without_a_deploy(shape, deploys):
    async def through(*numbers):
        service, keys = InMemorySessionService(), []
        events = await App(shape(numbers[0], keys), service).send()
        finished = events.finished
        for number, say in zip(numbers[1:], "!?", strict=True):
            app = App(shape(number, keys), service)
            events = await app.answer(events.questions[0], {"say": say})
            finished += events.finished
        assert (await app.session()).status == "completed"
        assert keys == [keys[0], "paid", keys[0], keys[0]]
        return (await app.state())["log"], sorted(name[:-1] for name in finished)

    assert await through(*deploys) == await through(0, 0, 0)


async def test_open_interrupt_keeps_its_id_and_names_the_new_node(connect):
    [before] = (await App(nested(0, []), connect()).send()).questions
    [after] = (await App(nested(1, []), connect()).resume()).questions
    assert (after.id, before.node_id, after.node_id) == (before.id, "gate0", "gate1")


async def test_node_that_was_renamed_again_needs_only_the_name_that_the_session_last_saw():
    service, keys = InMemorySessionService(), []

    def app(name, formerly=None):
        return App(link(StateGraph(Logged).add_node(name, gate(keys), formerly=formerly), name), service)

    [first] = (await app("a").send()).questions
    with pytest.raises(ResumeError, match="node 'a', where it stopped, is gone"):
        await app("c", "b").answer(first, {"say": "1"})
    [second] = (await app("b", "a").answer(first, {"say": "1"})).questions
    assert (await app("c", "b").answer(second, {"say": "2"})).finished == ["c"]
    assert keys == [keys[0], "paid", keys[0], keys[0]]


async def test_effect_that_was_cut_off_is_repeated_in_the_renamed_node_with_its_key(connect):
    keys, reached = [], asyncio.Event()

    async def pay(state, ctx):
        async def call():
            keys.append(ctx.idempotency_key)
            if len(keys) == 1:
                reached.set()
                await asyncio.Event().wait()

        await ctx.once("pay", call)

    old = App(link(StateGraph().add_node("pay", pay), "pay"), connect())
    running = asyncio.create_task(old.run())
    await reached.wait()
    await old.runner.drain(0)
    assert (await running).status == "stalled"
    new = App(link(StateGraph().add_node("charge", pay, formerly="pay"), "charge"), connect())
    [result] = await new.runner.run_due()
    assert result.status == "completed"
    assert keys == [keys[0]] * 2


async def test_sleep_in_a_renamed_node_ends_when_it_would_have():
    async def nap(state, ctx):
        await ctx.sleep(timedelta(days=2))
        return {"last_response": "awake"}

    service = InMemorySessionService()
    with Clock() as clock:
        await App(link(StateGraph().add_node("nap", nap), "nap"), service).run()
        new = App(link(StateGraph().add_node("rest", nap, formerly="nap"), "rest"), service)
        clock.advance(timedelta(days=2))
        assert [result.text for result in await new.runner.run_due()] == ["awake"]


@pytest.mark.parametrize("is_nested", [False, True])
async def test_renamed_llm_node_keeps_its_history_its_memory_and_its_approved_call(is_nested):
    service, paid = InMemorySessionService(), []
    pay = FunctionTool(lambda: paid.append(1), name="pay", require_approval=True)

    def app(name, replies, **options):
        model = ScriptedModel(replies)
        graph = link(StateGraph().add_llm_node(name, model, tools=[pay], memory=True, **options), name)
        if is_nested:
            graph = link(StateGraph().add_agent_node("n", GraphAgent("inner", graph=graph.compile())), "n")
        return App(graph, service, memory=memory), model

    async with MemoryStore(":memory:", embedder=None) as memory:
        await memory.for_agent("clerk", "u").add("The invoice goes to Oslo.")
        old, _ = app("clerk", ["Hello.", tool_call("pay")])
        await old.send()
        [question] = (await old.send("Pay.")).questions
        new, model = app("teller", ["Paid.", "Oslo."], formerly="clerk")
        assert (await new.answer(question, {"status": "approved"})).text == "Paid."
        await new.send("Where does the invoice go?")
    seen = [(message.role, message.get_text()) for message in model.requests[-1].contents]
    assert paid == [1]
    assert ("model", "Hello.") in seen
    assert any("goes to Oslo" in text for _, text in seen)
    assert (await new.state())["node_responses"] == {"n" if is_nested else "teller": "Oslo."}


@pytest.mark.parametrize("pauses", [False, True])
async def test_node_responses_are_found_under_the_new_name(pauses):
    async def read(state):
        if pauses:
            interrupt("ok?")
        return {"last_response": json.dumps(state["node_responses"])}

    def graph(name, **options):
        built = StateGraph().add_llm_node(name, ScriptedModel(["draft"]), **options).add_node("read", read)
        return built.add_edge(name, "read").add_conditional_edges(
            "__start__", lambda state: "read" if state["node_responses"] else name
        )

    old = App(graph("writer"))
    first = await old.send()
    new = App(graph("author", formerly="writer"), old.service)
    events = await (new.answer(first.questions[0], {}) if pauses else new.send())
    assert json.loads(events.text) == {"author": "draft"}


# Three versions of one class, and of a state in which a key is renamed too.
Order1, Order2, Order3 = (
    create_model("Order", __module__=__name__, **fields)
    for fields in (
        {"total": (float, 0)},
        {"cents": (int, 0)},
        {"cents": (int, 0), "due": (date, ...)},
    )
)


def order(version, dollars):
    fields = {"total": dollars, "cents": dollars * 100, "due": date(2030, 1, 1)}
    return (Order1, Order2, Order3)[version - 1](**fields)


def schema(version):
    kind = type(order(version, 0))
    keys = {
        "order": kind,
        "orders" if version > 1 else "items": Annotated[list[kind], append_list],
        "spent": Annotated[int, operator.add],
        "log": Annotated[list[str], append_list],
    }
    return state_with(**keys)


def state_with(**keys):
    return type(State)("Shop", (State,), {"__annotations__": keys, "__module__": __name__}, total=False)


def migrate_to(version):
    def migrate(state, from_version):
        json.dumps(state, default=date.isoformat)
        if from_version < 2:
            state["orders"] = state.pop("items")
            state["spent"] *= 100
        for each in filter(None, [state.get("order"), *state["orders"]]):
            if from_version < 2:
                each["cents"] = each.pop("total") * 100
            if version > 2:
                each["due"] = "2030-01-01"
        return state

    return {"version": version, "migrate": migrate if version > 1 else None}


def shop(version, service, *, nested_has_version=True):
    """Two nodes finish beside a nested graph, in which one finishes beside the `Send` that asks twice."""
    orders = "orders" if version > 1 else "items"

    def buys(dollars, replaces=False):
        async def buy(state):
            bought = order(version, dollars)
            update = {orders: [bought], "spent": dollars * (100 if version > 1 else 1)}
            return update | ({"order": bought} if replaces else {})

        return buy

    async def ask(item):
        interrupt("first?"), interrupt("second?")
        assert item == {"order": order(version, 2), "note": "mine"}
        return {"log": ["asked"]}

    inner = StateGraph(schema(version)).add_node("early", buys(2, True)).add_node("ask", ask)
    link(inner.add_node("beside", buys(3)), "early", "beside")
    inner.add_conditional_edges("early", lambda state: Send("ask", {"order": state["order"], "note": "mine"}))
    agent = GraphAgent("inner", graph=inner.compile(**migrate_to(version if nested_has_version else 1)))
    graph = StateGraph(schema(version)).add_node("first", buys(1, True)).add_agent_node("inner", agent)
    link(graph, "first", "inner")
    # The same purchase as the first: an update that equals the state must not be taken for none.
    graph.add_node("a", buys(1)).add_node("z", buys(5)).add_edge("first", "a").add_edge("first", "z")
    return deploy(graph, service, **migrate_to(version))


@pytest.mark.parametrize("nested_has_version", [True, False])
@pytest.mark.parametrize("versions", [(2, 3), (3, 3)], ids=str)
async def test_paused_run_goes_through_two_versions_with_its_nested_state(versions, nested_has_version):
    service = InMemorySessionService()
    result = await shop(1, service).run()
    for version in versions:
        app = shop(version, service, nested_has_version=nested_has_version)
        result = await app.run(answer({result.interrupts[0].id: {}}))
    assert result.status == "completed"
    assert result.state["orders"] == [order(3, dollars) for dollars in (1, 1, 2, 3, 5)]
    assert (result.state["order"], result.state["spent"]) == (order(3, 2), 1200)
    assert result.state["log"] == ["asked"]
    assert "items" not in result.state


def till(version, service, pauses=True, **options):
    async def fill(state):
        return {} if "order" in state else {"order": order(version, 7)}

    async def pay(state):
        if pauses:
            interrupt("ok?")
        return {"last_response": repr(state["order"])}

    graph = link(StateGraph(schema(version)).add_node("fill", fill).add_node("pay", pay), "fill", "pay")
    return deploy(graph, service, **migrate_to(version) | options)


@pytest.mark.parametrize("pauses", [False, True])
async def test_migrate_runs_once_for_a_session_and_never_for_a_new_one(connect, pauses):
    calls = []

    def migrate(state, from_version):
        calls.append(from_version)
        return migrate_to(2)["migrate"](state, from_version)

    result = await till(1, connect(), pauses).run()
    new = till(2, connect(), False, migrate=migrate)
    message = answer({result.interrupts[0].id: {}}) if pauses else "again"
    assert [(await new.run(message)).text, (await new.run()).text] == ["Order(cents=700)"] * 2
    await new.service.create_session(app_name="app", user_id="u", session_id="new", state={"spent": 5})
    assert (await new.runner.run("hi", user_id="u", session_id="new")).state["spent"] == 5
    assert calls == [1]
    assert (await new.state())["messages"][0].get_text() == "hi"


async def test_abandoned_turn_is_migrated_with_what_its_finished_nodes_wrote():
    service = InMemorySessionService()
    await shop(1, service).run()
    result = await till(2, service, False).run(abandon=True)
    assert result.state["orders"] == [order(2, dollars) for dollars in (1, 1, 5)]


@pytest.mark.parametrize("in_list", [False, True])
async def test_object_in_a_send_or_a_once_is_migrated_like_one_in_the_state(in_list):
    def app(version):
        async def fill(state):
            return {"order": [order(version, 1)] if in_list else order(version, 1)}

        async def pay(item, ctx):
            fees = await ctx.once("fees", lambda: [order(version, dollars) for dollars in range(40)])
            interrupt("ok?")
            return {"last_response": f"{item!r} {fees[3]!r} {fees[-1]!r}"}

        def migrate(state, from_version):
            for each in state["order"] if in_list else [state["order"]]:
                each["cents"] = each.pop("total") * 100
            return state

        kind = type(order(version, 0))
        graph = StateGraph(state_with(order=list[kind] if in_list else kind))
        link(graph.add_node("fill", fill).add_node("pay", pay), "fill")
        graph.add_conditional_edges("fill", lambda state: Send("pay", order(version, 2)))
        return deploy(graph, service, version=version, migrate=migrate if version > 1 else None)

    service = InMemorySessionService()
    [question] = (await app(1).send()).questions
    assert (await app(2).answer(question, {})).text == "Order(cents=200) Order(cents=300) Order(cents=3900)"


def keep_larger(current, update):
    return max(current or 0, update)


@pytest.mark.parametrize(
    ("reducer", "first", "beside", "expected"),
    [
        (operator.add, 2, 3, 500),
        (operator.add, 2, Overwrite(3), 300),
        (keep_larger, 5, 3, 500),
        (keep_larger, 2, 3, 300),
        (None, 2, 3, 300),
    ],
)
@pytest.mark.parametrize("new_key", ["dollars", "cents"])
async def test_finished_nodes_update_merges_as_it_would_have(reducer, first, beside, expected, new_key):
    def app(key, **options):
        async def start(state):
            return {key: first}

        async def side(state):
            return {key: beside}

        async def ask(state):
            interrupt("ok?")

        graph = StateGraph(state_with(**{key: Annotated[int, reducer] if reducer else int}))
        link(graph.add_node("start", start).add_node("side", side).add_node("ask", ask), "start", "side")
        return deploy(graph.add_edge("start", "ask"), service, **options)

    def migrate(state, from_version):
        state[new_key] = state.pop("dollars") * 100
        return state

    service = InMemorySessionService()
    [question] = (await app("dollars").send()).questions
    result = await app(new_key, version=2, migrate=migrate).run(answer({question.id: {}}))
    assert result.state[new_key] == expected


async def test_migrate_may_edit_the_history():
    def migrate(state, from_version):
        state["messages"][0]["parts"][0]["text"] = "[removed]"
        return state

    old = App(graph := link(StateGraph().add_llm_node("bot", ScriptedModel(["a", "b"])), "bot"))
    await old.run("secret")
    result = await deploy(graph, old.service, version=2, migrate=migrate).run()
    assert [message.get_text() for message in result.state["messages"]] == ["[removed]", "a", "hi", "b"]


async def test_stalled_run_that_the_new_version_refuses_is_left_for_the_old_one():
    reached = asyncio.Event()

    async def work(state):
        if not reached.is_set():
            reached.set()
            await asyncio.Event().wait()

    old = App(link(StateGraph().add_node("work", work), "work"))
    running = asyncio.create_task(old.run())
    await reached.wait()
    await old.runner.drain(0)
    await running
    new = deploy(link(StateGraph().add_node("other", work), "other"), old.service, version=2)
    assert await new.runner.run_due() == []
    assert "node 'work', where it stopped, is gone" in (await new.session()).error
    assert (await old.resume()).finished == ["work"]


async def test_turn_whose_nested_state_cannot_be_migrated_can_be_abandoned():
    def app(**options):
        agent = GraphAgent("inner", graph=in_a_row(0, []).compile(**options))
        return App(link(StateGraph(Logged).add_agent_node("n", agent), "n"), service)

    service = InMemorySessionService()
    await app().run()
    broken = app(version=2, migrate=lambda state, _: None)
    with pytest.raises(ResumeError, match="in the nested graph"):
        await broken.resume()
    assert (await broken.run(abandon=True)).status == "paused"


async def test_blocked_message_leaves_a_paused_run_whole_in_a_new_version():
    class Guard(Middleware):
        async def on_input(self, ctx, message):
            raise Blocked("No.")

    service = InMemorySessionService()
    result = await shop(1, service).run()
    new = shop(2, service, nested_has_version=False)
    assert (await App(new.runner.agent, service, middleware=[Guard()]).run(abandon=True)).status == "blocked"
    for _ in range(2):
        result = await new.run(answer({result.interrupts[0].id: {}}))
    assert result.state["orders"] == [order(2, dollars) for dollars in (1, 1, 2, 3, 5)]


BAD = {
    "raises": (lambda state, _: state["absent"], "KeyError: 'absent'"),
    "no state": (lambda state, _: None, "returned NoneType"),
    "bad key": (lambda state, _: {"__x": 1}, "can't be a state key"),
    "wrong type": (lambda state, _: {"order": {"cents": "many"}}, "'order' doesn't fit its type"),
    "unstorable": (lambda state, _: {"order": {"cents": 1}, "lock": object()}, "'lock' can't be stored"),
    "field left alone": (lambda state, _: state, "has 'total' but lacks 'cents'"),
    "field changed, not renamed": (
        lambda state, _: {"order": {"total": 700}},
        "has 'total' but lacks 'cents'",
    ),
}


@pytest.mark.parametrize(("migrate", "reason"), BAD.values(), ids=BAD)
async def test_bad_migrate_loses_nothing(migrate, reason):
    old = till(1, service := InMemorySessionService())
    [question] = (await old.send()).questions
    before = await stored(service)
    with pytest.raises(ResumeError, match=f"from version 1.*{reason}"):
        await till(2, service, migrate=migrate).answer(question, {})
    assert await stored(service) == before
    assert (await till(2, service).answer(question, {})).text == "Order(cents=700)"


async def test_timer_of_a_session_that_cannot_be_migrated_is_kept_for_the_mended_code():
    async def nap(state, ctx):
        await ctx.sleep(60)
        return {"last_response": "awake"}

    service, graph = InMemorySessionService(), link(StateGraph().add_node("nap", nap), "nap")
    with Clock() as clock:
        await deploy(graph, service).run()
        clock.advance(60)
        broken = deploy(graph, service, version=2, migrate=lambda state, _: 1 / 0)
        assert await broken.runner.run_due() == []
        assert "ZeroDivisionError" in (await broken.session()).error
        clock.advance(3600)
        assert [result.text for result in await deploy(graph, service, version=2).runner.run_due()] == [
            "awake"
        ]


@pytest.mark.parametrize("pauses", [False, True])
async def test_older_graph_refuses_a_newer_session(pauses):
    new = till(2, service := InMemorySessionService(), pauses)
    await new.run()
    before = await stored(service)
    for attempt in [lambda old: old.run(abandon=True), *([App.resume] if pauses else [])]:
        with pytest.raises(ResumeError, match="last run by version 2, and this is version 1"):
            await attempt(till(1, service))
    assert await stored(service) == before


async def test_older_nested_graph_refuses_before_the_answer_is_used():
    def app(version):
        agent = GraphAgent("inner", graph=in_a_row(0, []).compile(version=version))
        return App(link(StateGraph(Logged).add_agent_node("n", agent), "n"), service)

    service = InMemorySessionService()
    [question] = (await app(2).send()).questions
    with pytest.raises(ResumeError, match="version 1, in the nested graph"):
        await app(1).answer(question, {"say": "x"})
    assert (await app(2).answer(question, {"say": "x"})).questions


async def test_history_stays_as_it_was_and_a_fork_is_migrated_from_its_own_step():
    service = InMemorySessionService()
    await till(1, service, False).run()
    new = till(2, service, False)
    await new.run()
    steps = [step for step in await service.get_history(**KEY) if step.next == ["pay"]]
    assert [dict(step.state["order"]) for step in steps] == [{"cents": 700}, {"total": 7}]
    for step in steps:
        fork = await service.fork_session(**KEY, step=step.number)
        assert (await new.runner.resume(user_id="u", session_id=fork.id)).text == "Order(cents=700)"


async def test_edited_fork_asks_the_router_of_a_renamed_node_again():
    def graph(n):
        built = add(add(add(StateGraph(Logged), "a", logs("a"), n), "y", logs("y"), n), "z", logs("z"), n)
        return link(built, f"a{n}").add_conditional_edges(f"a{n}", lambda s: f"y{n}" if s["log"] else f"z{n}")

    old = App(graph(0))
    await old.run()
    [step] = [step for step in await old.service.get_history(**KEY) if step.ran == ["a0"]]
    fork = await old.service.fork_session(**KEY, step=step.number, state={"log": []})
    result = await App(graph(1), old.service).runner.resume(user_id="u", session_id=fork.id)
    assert result.state["log"] == ["z"]


class Pet(BaseModel):
    name: str


class Cat(Pet):
    lives: Literal[9] = 9


class Home(State):
    pets: list[Pet]


async def test_object_that_migrate_leaves_alone_keeps_its_subclass():
    async def adopt(state):
        return {"pets": state.get("pets") or [Cat(name="Tom")]}

    service, graph = InMemorySessionService(), link(StateGraph(Home).add_node("adopt", adopt), "adopt")
    await deploy(graph, service).run()
    new = deploy(graph, service, version=2, migrate=lambda s, _: s | {"pets": [{"name": "Rex"}, *s["pets"]]})
    assert (await new.run()).state["pets"] == [Pet(name="Rex"), Cat(name="Tom")]


async def test_what_migrate_adds_to_a_list_is_added_once_beside_a_finished_node():
    service = InMemorySessionService()
    [question] = (await App(joined(0, []), service).send()).questions
    new = deploy(joined(1, []), service, version=2, migrate=lambda s, _: s | {"log": [*s["log"], "migrated"]})
    await new.answer(question, {"say": "x"})
    assert (await new.state())["log"] == ["a", "b", "migrated", "side"]


async def _async_migrate(state, from_version):
    return state


@pytest.mark.parametrize(
    ("formerly", "options", "problem"),
    [
        ("a", {}, "a node has that name now"),
        ("old", {}, "both formerly 'old'"),
        ("x/y", {}, "can't be the name of a node"),
        (None, {"version": "2"}, "whole number"),
        (None, {"version": 0}, "whole number"),
        (None, {"migrate": lambda state, _: state}, "Add version=2"),
        (None, {"version": 2, "migrate": _async_migrate}, "not async"),
    ],
)
def test_wrong_declaration_is_refused(formerly, options, problem):
    graph = StateGraph(Logged).add_node("a", logs("a"), formerly="old")
    with pytest.raises(GraphError, match=problem):
        link(graph.add_node("b", logs("b"), formerly=formerly), "a", "b").compile(**options)
