"""A deploy changes a class while a session holds an object of it."""

from collections import namedtuple
from dataclasses import field, make_dataclass

import pytest
from pydantic import AliasChoices, ConfigDict, Field, create_model

from plait.errors import ResumeError, StateError
from plait.graph import State, StateGraph, interrupt
from plait.runners import answer
from plait.sessions import InMemorySessionService
from tests.support.graphs import IDS, App, agent_of, chain, link, side_by_side


def model(config=None, **fields):
    return create_model(
        "Invoice", __config__=config, **{name: (int, value) for name, value in fields.items()}
    )


def record(**fields):
    specs = [
        (name, int) if value is ... else (name, int, field(default=value)) for name, value in fields.items()
    ]
    return make_dataclass("Invoice", specs)


def row(**fields):
    return namedtuple("Invoice", fields, defaults=[value for value in fields.values() if value is not ...])


def graph_of(kind, place="state", **values):
    class Billing(State):
        invoice: kind

    async def read(state):
        return {"invoice": kind(**values)}

    async def review(state):
        interrupt("Pay?")

    async def pay(state):
        return {"last_response": repr(state["invoice"])}

    async def read_and_review(state, ctx):
        invoice = await ctx.once("read", lambda: kind(**values))
        interrupt("Pay?")
        return {"invoice": invoice}

    if place == "once":
        return chain(read_and_review, pay, schema=Billing)
    if place == "sibling":
        graph = StateGraph(Billing).add_node("read", read).add_node("review", review).add_node("pay", pay)
        return side_by_side(graph, "read", "review").add_edge(["read", "review"], "pay")
    graph = chain(read, review, pay, schema=Billing)
    return link(StateGraph().add_agent_node("team", agent_of(graph)), "team") if place == "nested" else graph


async def paused(kind, place="state", **values):
    app = App(graph_of(kind, place, **values), InMemorySessionService())
    [asked] = (await app.run()).interrupts
    return app, answer({asked.id: {}})


@pytest.mark.parametrize("place", ["state", "once", "sibling", "nested"])
@pytest.mark.parametrize("make", [model, record, row])
@pytest.mark.parametrize(
    ("fields", "reason"),
    [({"amount": 0}, "has 'total' but lacks 'amount'"), ({"total": ..., "tax": ...}, "lacks 'tax'")],
)
async def test_renamed_or_newly_required_field_is_refused_and_the_run_kept(make, place, fields, reason):
    old, approval = await paused(make(total=...), place, total=500)
    before = await old.session()
    new = App(graph_of(make(**fields), place), old.service)
    with pytest.raises(ResumeError, match=f"Invoice that {reason}"):
        await new.run(approval)
    after = await new.session()
    assert (after.status, after.interrupts, after.event_count) == (
        "paused",
        before.interrupts,
        before.event_count,
    )
    assert (await old.run(approval)).text == "Invoice(total=500)"


@pytest.mark.parametrize("make", [model, record, row])
@pytest.mark.parametrize(
    ("fields", "paid"),
    [
        ({"total": ...}, "Invoice(total=500)"),
        ({"total": ..., "tax": ..., "tip": 3}, "Invoice(total=500, tax=1, tip=3)"),
    ],
)
async def test_removed_or_added_field_goes_on(make, fields, paid):
    old, approval = await paused(make(total=..., tax=...), total=500, tax=1)
    assert (await App(graph_of(make(**fields)), old.service).run(approval)).text == paid


@pytest.mark.parametrize("alias", [{"alias": "total"}, {"validation_alias": AliasChoices("amount", "total")}])
async def test_old_name_as_an_alias_keeps_the_value(alias):
    old, approval = await paused(model(total=...), total=500)
    new = App(graph_of(model(amount=Field(0, **alias))), old.service)
    assert (await new.run(approval)).text == "Invoice(amount=500)"


async def test_extra_field_beside_an_added_one_is_no_rename():
    config = ConfigDict(extra="allow")
    old, approval = await paused(model(config, total=...), total=500, memo=1)
    new = App(graph_of(model(config, total=..., tip=3)), old.service)
    assert (await new.run(approval)).text == "Invoice(total=500, tip=3, memo=1)"


async def test_model_that_was_built_without_a_required_field_is_stored_so():
    kind = model(total=..., tax=...)

    class Billing(State):
        invoice: kind

    async def read(state):
        return {"invoice": kind.model_construct(total=1)}

    assert dict((await App(chain(read, schema=Billing)).run()).state["invoice"]) == {"total": 1}


async def test_refused_session_can_be_read_and_forked_with_a_new_value():
    old, _ = await paused(model(total=...), total=500)
    kind = model(amount=0)

    class Billing(State):
        invoice: kind

    async def recount(state, ctx):
        updates = [event.actions.state_delta for event in ctx.session.events if event.actions.state_delta]
        return {"last_response": f"{state['invoice']!r} after {updates[0]}"}

    new = App(chain(recount, schema=Billing), old.service)
    with pytest.raises(StateError, match="as after a rename"):
        await new.run(abandon=True)
    assert (await new.state())["invoice"] == {"total": 500}
    fork = await new.service.fork_session(app_name="app", **IDS, step=2, state={"invoice": kind(amount=500)})
    result = await new.runner.run("hi", user_id="u", session_id=fork.id)
    assert result.text == "Invoice(amount=500) after {'invoice': {'total': 500}}"
