"""A long session's `ctx.session` loads its events when they are read, and no code can tell."""

import copy
import dataclasses
import pickle

import pytest
from pydantic import TypeAdapter

from plait.context import session as context_session
from plait.errors import SessionNotFound
from plait.jsonable import jsonable
from plait.sessions import Session
from plait.storage.base import SessionKey
from tests.support.graphs import IDS, App, chain

KEY = {"app_name": "app", **IDS}


@pytest.fixture(autouse=True)
def every_session_is_long(monkeypatch):
    monkeypatch.setattr(context_session, "FEW_EVENTS", 0)


async def greet(state):
    return {"last_response": "Hello."}


async def in_second_turn(look, service=None):
    """Return the service, and what `look` makes of a node's `ctx`."""
    seen = []

    async def node(state, ctx):
        seen.append(look(ctx))

    first = App(chain(greet), service)
    await first.run("first")
    await App(chain(node), first.service).run("second")
    return first.service, seen[0]


def said(events):
    return [event.get_text() for event in events if event.author == "user"]


@pytest.mark.parametrize(
    "use",
    [
        lambda session: session,
        repr,
        copy.copy,
        copy.deepcopy,
        dataclasses.replace,
        dataclasses.asdict,
        jsonable,
        lambda session: pickle.loads(pickle.dumps(session)),
        lambda session: TypeAdapter(Session).dump_json(session),
    ],
)
async def test_it_is_a_plain_session_however_it_is_used(use):
    _, (lazy, other) = await in_second_turn(lambda ctx: (ctx.session, ctx.session))
    plain = Session(**{field.name: getattr(other, field.name) for field in dataclasses.fields(Session)})
    assert said(plain.events) == ["first", "second"]
    assert use(lazy) == use(plain)


async def test_events_that_are_assigned_stay():
    _, session = await in_second_turn(lambda ctx: ctx.session)
    session.events = []
    assert copy.copy(session).events == []


async def test_a_node_waits_for_the_events_once_however_often_it_reads_them(service, monkeypatch):
    reads, read = [], service._storage.events
    monkeypatch.setattr(service._storage, "events", lambda *args: reads.append(args) or read(*args))

    def look(ctx):
        ctx.session.events[0].author = "changed"
        return [ctx.session.events[n] for n in range(len(ctx.session.events))]

    _, events = await in_second_turn(look, service)
    assert (said(events), len(reads)) == (["first", "second"], 1)


async def test_a_session_that_was_kept_has_its_events_after_a_delete(service):
    _, session = await in_second_turn(lambda ctx: ctx.session, service)
    await service.delete_session(**KEY)
    assert said(session.events) == ["first", "second"]


async def test_it_never_gets_the_events_of_a_later_session_of_the_same_id(service):
    _, session = await in_second_turn(lambda ctx: ctx.session, service)
    await service._storage.delete(SessionKey(**KEY))
    await App(chain(greet), service).run("another conversation")
    with pytest.raises(SessionNotFound):
        said(session.events)
