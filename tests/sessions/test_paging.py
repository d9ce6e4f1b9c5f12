"""Reading a part of a long session gives the same as reading all of it and taking that part."""

import random
from typing import Annotated

import pytest

from plait.agents import LlmAgent
from plait.context import session as context_session
from plait.errors import InvalidArgument
from plait.graph import Overwrite, State, append_list, merge_dict
from plait.sessions import Change, ForkOrigin, Slice, history
from plait.testing import ScriptedModel, tool_call
from tests.support.graphs import IDS, App, chain

KEY = {"app_name": "app", **IDS}


class Ledger(State):
    rows: Annotated[list, append_list]
    index: Annotated[dict, merge_dict]
    total: float


def row(number):
    return {"n": number, "text": f"{number} " * (60 if number % 5 == 0 else 1)}


async def post(state):
    if state["user_input"] == "reverse":
        return {"rows": Overwrite([*state["rows"][::-1], row(-1)]), "total": float(state["total"])}
    numbers = range(len(state["rows"]), total := len(state["rows"]) + int(state["user_input"]))
    return {"rows": list(map(row, numbers)), "index": {f"k{n}": n for n in numbers}, "total": total}


async def ledger(service, *messages):
    app = App(chain(post, schema=Ledger), service)
    for message in messages:
        await app.run(str(message))
    return app


async def test_any_part_of_a_list_or_dict_can_be_read(connect):
    state = await (await ledger(connect(), 7, 600)).state()
    service, rng = connect(), random.Random(1)
    edges = [(0, None), (-1, 5), (607, 1), (-999, 3), (511, 2), (512, 64), (56, 8)]
    for start, limit in edges + [(rng.randrange(-610, 610), rng.randrange(1, 90)) for _ in range(8)]:
        first = range(607)[start:].start
        rows = await service.get_items(**KEY, key="rows", start=start, limit=limit)
        assert rows == Slice(state["rows"][start:][:limit], first, 607)
        index = await service.get_items(**KEY, key="index", start=start, limit=limit)
        assert list(index.value.items()) == list(state["index"].items())[start:][:limit]
    assert (await service.get_items(**KEY, key="index", step=2, start=-1)).value == {"k6": 6}
    for count in 0, 3:
        short = await service.get_session(**KEY, events=False, max_items=count)
        assert (short.state["rows"], short.state["total"]) == (state["rows"][607 - count :], 607)
        assert short.lengths["rows"] == short.lengths["index"] == 607


async def test_the_changes_of_the_steps_add_up_to_their_states(connect):
    await ledger(connect(), 3, 5, 0, 56, 1, "reverse", 30)
    service, state = connect(), {}
    changes, steps = await service.get_changes(**KEY, max_items=100), await service.get_history(**KEY)
    for changed, step in zip(changes[::-1], steps[::-1], strict=True):
        for key, change in changed.changes.items():
            if change.kind == "set":
                state[key] = change.value
            else:
                state[key] = (
                    state[key] + change.value if type(change.value) is list else state[key] | change.value
                )
        assert {key: repr(value) for key, value in state.items()} == {
            k: repr(v) for k, v in step.state.items()
        }
    last, _, reversal = await service.get_changes(**KEY, limit=3, max_items=2)
    assert last.changes["rows"] == Change("append", [row(94), row(95)], length=96, omitted=28)
    assert (reversal.changes["rows"].kind, reversal.changes["rows"].omitted) == ("set", 64)
    assert await service.get_changes(**KEY, before=4, max_items=100) == changes[-3:]

    await service.prune(app_name="app", keep_steps=2)
    assert [list(step.changes) for step in await service.get_changes(**KEY)] == [
        list(changes[0].changes),
        list(changes[1].changes),
    ]


async def test_events_are_read_backwards_from_any_place(service):
    events = (await (await ledger(service, 1, 1, 1)).session()).events
    assert await service.get_events(**KEY, before=10**9, limit=5) == events[-5:]
    assert await service.get_events(**KEY, before=4, limit=5) == events[:3]
    assert await service.get_events(**KEY, after=2, before=6) == events[2:5]
    assert await service.get_events(**KEY, before=1) == []
    assert await service.get_events(**KEY | {"session_id": "none"}, before=9) == []


async def test_the_end_of_a_session_is_read_without_the_rest(monkeypatch):
    async def records_read(rows):
        service, names = (await ledger(None, rows, 3)).service, []
        get = service._storage.get
        monkeypatch.setattr(service._storage, "get", lambda key, some: names.extend(some) or get(key, some))
        await service.get_session(**KEY, events=False, max_items=10)
        await service.get_history(**KEY, max_items=10)
        await service.get_changes(**KEY, max_items=10)
        return len(names)

    # Fifty times the rows make a tree that is two levels deeper.
    assert await records_read(5000) < 3 * await records_read(100)


async def test_a_fork_that_is_copied_in_pages_is_whole_without_its_source(connect, monkeypatch):
    monkeypatch.setattr(history, "EVENTS_PER_READ", 3)
    monkeypatch.setattr(history, "_BLOBS_PER_READ", 16)
    source = await (await ledger(connect(), 70, "reverse", 9)).session()
    service = connect()
    fork = await service.fork_session(**KEY, step=6, state={"total": 0}, new_session_id="f", max_items=1)
    assert (fork.state["rows"], fork.lengths["rows"]) == ([row(79)], 80)
    assert fork.forked_from == ForkOrigin("s", 6, ["total"], has_work=False)
    await service.delete_session(**KEY)
    copy = await connect().get_session(**KEY | {"session_id": "f"})
    assert (copy.state, copy.events) == (source.state | {"total": 0}, source.events[:-1])
    runner = App(chain(post, schema=Ledger), service).runner
    assert (await runner.run("1", user_id="u", session_id="f")).state["rows"] == [
        *source.state["rows"],
        row(80),
    ]


async def test_sessions_are_found_by_a_part_of_an_id(service):
    for user, session in ("Jürgen", "a"), ("bob", "ÜRG_1"), ("bob", "urgent"):
        await service.create_session(app_name="app", user_id=user, session_id=session)
    first = await service.list_sessions(app_name="app", search="ürg", limit=1)
    rest = await service.list_sessions(app_name="app", search="ürg", cursor=first.next_cursor)
    assert [session.id for session in (*first, *rest)] == ["ÜRG_1", "a"]
    assert [session.id for session in await service.list_sessions(app_name="app", search="_")] == ["ÜRG_1"]


@pytest.mark.parametrize(
    ("call", "options", "says"),
    [
        ("get_session", {"max_items": -1}, "max_items"),
        ("get_events", {"before": 0}, "before"),
        ("get_changes", {"limit": 0}, "limit"),
        ("get_items", {"key": "row"}, "Did you mean 'rows'"),
        ("get_items", {"key": "rows", "start": "1"}, "start"),
        ("get_items", {"key": "rows", "step": 9}, "no step 9"),
    ],
)
async def test_a_bad_argument_is_named(call, options, says):
    service = (await ledger(None, 1)).service
    with pytest.raises(InvalidArgument, match=says):
        await getattr(service, call)(**KEY, **options)


@pytest.mark.parametrize("in_thread", [False, True])
async def test_a_long_sessions_events_are_loaded_only_for_a_tool_that_reads_them(
    connect, monkeypatch, in_thread
):
    monkeypatch.setattr(context_session, "FEW_EVENTS", 2)
    seen = []

    def in_a_thread(read: bool, ctx) -> int:
        """Look at the session."""
        session = ctx.session
        seen.extend([session.events] if read else [])
        return session.event_count

    async def on_the_loop(read: bool, ctx) -> int:
        """Look at the session."""
        return in_a_thread(read, ctx)

    tool = in_a_thread if in_thread else on_the_loop

    def reply(request):
        text = request.contents[-1].get_text()
        return tool_call(tool.__name__, read=text == "read") if text else "A long answer. " * 20

    agent = LlmAgent("desk", model=ScriptedModel(reply), tools=[tool])
    await App(agent, connect()).run("skip")
    app, reads = App(agent, connect()), []
    get = app.service._storage.events
    monkeypatch.setattr(app.service._storage, "events", lambda *args: reads.append(args) or get(*args))
    await app.run("skip")
    assert not reads
    await app.run("read")
    await app.run("read")
    stored = (await app.session()).events
    assert [[event.get_text() for event in events if event.author == "user"] for events in seen] == [
        ["skip", "skip", "read"],
        ["skip", "skip", "read", "read"],
    ]
    assert all(list(events) == stored[: len(events)] for events in seen)
