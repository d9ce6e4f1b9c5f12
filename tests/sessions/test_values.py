import asyncio
import math
import sys
from collections import defaultdict
from dataclasses import dataclass, make_dataclass
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from typing import Annotated
from zoneinfo import ZoneInfo

import pytest
import sqlalchemy as sql
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.errors import RunFailed, StateError
from plait.graph import Overwrite, State, append_list, merge_dict
from plait.sessions import InMemorySessionService
from tests.support.graphs import IDS, App, chain
from tests.support.values import Box, Colour, Holdings, Order, Point, Rights, Span, values


def storing(value, service=None, schema=Holdings):
    async def write(state):
        return {"value": value}

    return App(chain(write, schema=schema), service)


@settings(max_examples=150)
@given(values)
def test_value_is_equal_and_of_its_type_after_reload(value):
    async def reloaded():
        app = storing(value)
        await app.send()
        return (await app.state())["value"]

    again = asyncio.run(reloaded())
    assert again == value
    assert type(again) is type(value)


async def test_awkward_values_are_equal_after_reload_on_every_backend(connect):
    value = {
        "texts": ["", "\0", "\ud800", "\ud83d\ude00", "😀" * 200, "\udfff" * 200, "' OR 1=1 --"],
        "numbers": (-0.0, math.inf, 5e-324, 2**64, -(10**5000), True, Decimal("1.10")),
        (1, "a"): {1: "int", "1": "text", None: b"\xff" * 300, 1.5: frozenset({Point(1)})},
        "times": [
            datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Oslo")),
            datetime(2026, 1, 1, tzinfo=timezone(timedelta(hours=-3, minutes=-30))),
            datetime(2026, 1, 1, tzinfo=UTC),
        ],
        "objects": [Order(id=1, where=Point(2, Colour.PAIR), note="x"), Box({3}), Span(1, Rights.READ)],
        "\ud800": [[0, 1], [1, "looks like a tag"]],
    }
    await storing([value, math.nan], connect()).send()
    again, nan = (await storing(None, connect()).state())["value"]
    assert again == value
    assert math.isnan(nan)
    assert (math.copysign(1, again["numbers"][0]), again["times"][0].fold) == (-1, 1)


async def test_next_node_gets_what_a_restart_would_give_it():
    seen = []

    async def write(state):
        return {"value": defaultdict(lambda: [0], a=[1])}

    async def read(state):
        seen.append(type(state["value"]))

    await App(chain(write, read, schema=Holdings)).send()
    assert seen == [dict]


async def test_row_from_sqlalchemy_is_stored_with_plain_text_for_keys():
    table = sql.Table("orders", sql.MetaData(), sql.Column("number", sql.Integer))
    engine = sql.create_engine("sqlite://")
    with engine.begin() as connection:
        table.create(connection)
        row = dict(connection.execute(table.insert().values(number=7).returning(table)).mappings().one())
    engine.dispose()
    assert [type(key) for key in row] != [str]

    app = storing(row)
    await app.send()
    again = (await app.state())["value"]
    assert (again, [type(key) for key in again]) == ({"number": 7}, [str])


@dataclass
class Unnamed:
    x: int


def nested(depth):
    value = 0
    for _ in range(depth):
        value = Box({1: value}) if depth == 31 else [value]
    return value


def circular():
    value = []
    value.append(value)
    return value


def exploding():
    value = [0]
    for _ in range(50):
        value = [value, value]
    return value


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Unnamed(1), "doesn't name the class Unnamed"),
        (lambda: Path("x"), "Path is not plain data"),
        (lambda: type("Text", (str,), {})("x"), "Text is not plain data"),
        (lambda: print, "not plain data"),
        (lambda: ValueError("x"), "exception"),
        (lambda: nested(65), "more than 64 levels"),
        (circular, "contains itself"),
        (lambda: "x" * 2**24, "larger than 16 MiB"),
        (exploding, "larger than 16 MiB"),
    ],
)
async def test_anything_else_is_refused_at_write_with_the_key(make, reason):
    with pytest.raises(RunFailed, match=f"State key 'value' can't be stored: .*{reason}"):
        await storing(make()).send()


@pytest.mark.parametrize("depth", [64, 31])
async def test_deepest_allowed_value_is_stored(depth):
    app = storing(nested(depth))
    await app.send()
    assert (await app.state())["value"] == nested(depth)


async def test_bad_initial_state_is_refused_and_makes_no_session():
    service = InMemorySessionService()
    with pytest.raises(StateError, match="'x'"):
        await service.create_session(app_name="app", **IDS, state={"x": object()})
    assert await service.get_session(app_name="app", **IDS) is None


async def test_class_that_the_schema_does_not_name_is_not_imported_and_not_lost(
    connect, tmp_path, monkeypatch
):
    (tmp_path / "booby_trap.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    trap = make_dataclass("Trap", ["x"])
    trap.__module__ = "booby_trap"

    class Before(State):
        value: trap

    class After(State):
        value: object

    seen = []

    async def read(state):
        seen.append(state["value"])

    await storing(trap(1), connect(), Before).send()
    await App(chain(read, schema=After), connect()).send()
    await App(chain(read, schema=Before), connect()).send()
    assert seen == [{"x": 1}, trap(1)]
    assert "booby_trap" not in sys.modules


class Growing(State):
    items: Annotated[list, append_list]
    table: Annotated[dict, merge_dict]


edits = st.lists(
    st.tuples(st.sampled_from(["add", "add", "cut"]), st.integers(0, 80), st.booleans()), max_size=8
)


@settings(max_examples=40)
@given(edits)
def test_long_lists_and_dicts_survive_any_run_of_appends_cuts_and_restarts(steps):
    async def edit(state):
        kind, count = state["user_input"].split()
        if kind == "cut":
            changed = {int(count): "cut"} if int(count) in state["table"] else {}
            return {"items": Overwrite(state["items"][int(count) // 2 : int(count)]), "table": changed}
        fresh = range(len(state["table"]), len(state["table"]) + int(count))
        return {"items": [[n] for n in fresh], "table": dict.fromkeys(fresh, "v")}

    async def check():
        app, items, total, cuts = App(chain(edit, schema=Growing)), [], 0, set()
        for kind, count, restart in steps:
            if restart:
                app.service._leases.recent.take(("app", "u", "s"))
            result = await app.run(f"{kind} {count}")
            if kind == "cut":
                items = items[count // 2 : count]
                cuts |= {count} if count < total else set()
            else:
                items, total = items + [[n] for n in range(total, total + count)], total + count
            for state in (result.state, await app.state()):
                assert (state["items"], list(state["table"])) == (items, list(range(total)))
                assert {key for key, value in state["table"].items() if value == "cut"} == cuts

    asyncio.run(check())
