"""What code changes in place, in a state that it was given, changes nothing that is stored or cached."""

import copy
import dataclasses
import pickle
from typing import Annotated

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plait.graph import State, append_list
from plait.sessions.snapshot import Snapshot
from tests.support.graphs import IDS, App, chain


class Logged(State):
    log: Annotated[list, append_list]
    flags: list


def entries():
    return [{"n": n} for n in range(40)]


def extended(log):
    other = []
    other += log
    return other


READS = [
    lambda log: [log[0], log[-40]],
    lambda log: log[:3],
    lambda log: log[::-1],
    lambda log: log,
    list,
    tuple,
    reversed,
    copy.copy,
    extended,
    lambda log: log.copy(),
    lambda log: [*log],
    lambda log: log + [],  # noqa: RUF005
    lambda log: [] + log,  # noqa: RUF005
    lambda log: 2 * log,
    lambda log: [log.pop(0), log[0]],
    lambda log: sorted(log, key=str),
    lambda log: log.reverse() or log[-1:],
    lambda log: log.insert(0, {}) or log[-1:],
    lambda log: log.append({}) or log[-2:],
    lambda log: pickle.loads(pickle.dumps(log)),
]


@pytest.mark.parametrize("read", READS)
async def test_edit_of_an_early_item_is_seen_by_no_later_node_or_turn(read):
    async def edit(state):
        for entry in read(state["log"]):
            entry["n"] = "edited"

    async def look(state):
        return {"last_response": str(state["log"] == entries())}

    app = App(chain(edit, look, schema=Logged))
    await app.service.create_session(app_name="app", **IDS, state={"log": entries()})
    result = await app.run()
    result.state["log"][1]["n"] = "edited"
    assert (result.text, (await app.run()).text) == ("True", "True")


@given(st.lists(st.sampled_from(READS), max_size=4))
def test_long_list_behaves_as_a_copy_would(reads):
    stored, plain = entries(), entries()
    shown = Snapshot({"log": stored}, {"log"})["log"]
    for number, read in enumerate(reads):
        for log in shown, plain:
            for entry in read(log) if len(log) >= 40 else ():
                entry["n"] = number
    assert (shown, stored) == (plain, entries())


async def test_edit_of_an_early_item_is_stored_if_the_list_is_returned():
    async def edit(state):
        state["log"][0]["n"] = "edited"
        return {"log": state["log"]}

    app = App(chain(edit, schema=Logged))
    await app.service.create_session(app_name="app", **IDS, state={"log": entries()})
    await app.run()
    assert (await app.state())["log"] == [{"n": "edited"}, *entries()[1:]]


async def test_steps_of_a_history_are_independent_and_keep_their_types():
    async def ones(state):
        return {"flags": [1] * 9, "log": entries()}

    async def trues(state):
        return {"flags": [True] * 9}

    app = App(chain(ones, trues, schema=Logged))
    await app.run()
    last, first, _ = await app.service.get_history(app_name="app", **IDS)
    last.state["log"][0]["n"] = "edited"
    assert first.state["log"] == entries()
    assert ({*map(type, first.state["flags"])}, {*map(type, last.state["flags"])}) == ({int}, {bool})


async def test_a_result_and_a_step_can_be_turned_into_dicts():
    async def reply(state):
        return {"last_response": "Hello."}

    app = App(chain(reply))
    result = await app.run()
    step, *_ = await app.service.get_history(app_name="app", user_id="u", session_id="s")
    for it in result, step:
        assert dataclasses.asdict(it)["state"] == it.state
