"""A small trial, and for each of its checks some evidence that fails it."""

import asyncio
import random
from dataclasses import replace

import pytest

from plait.graph import GraphAgent, StateGraph
from tests.chaos import checks, desk
from tests.chaos.crowd import Customer, trial
from tests.chaos.ledger import Ledger, Note
from tests.chaos.staff import Site, work
from tests.support.processes import process
from tests.support.servers import Redis


@pytest.mark.service
@pytest.mark.timeout(600)
async def test_conversations_survive_kills_freezes_a_restart_and_a_deploy(tmp_path):
    with Redis() as server:
        site = Site(server.fresh_url(), tmp_path, lease_seconds=2)
        counts, problems = await trial(
            site, 4, random.Random(0), [server], customers=3, crash_every=6, deploy_every=4
        )
    assert problems == {}
    assert min(counts[kind] for kind in ("kills", "freezes", "restarts", "deploys", "conversations")) >= 1


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    async def talk(site):
        runner = site.runner(1)
        customer = Customer(runner, None, Ledger(site.ledger), random.Random(0), "calm")
        async with runner.session_service, runner.memory:
            with process(work, site, 1):
                await customer.talk()
            return await customer.evidence()

    folder = tmp_path_factory.mktemp("calm")
    return asyncio.run(talk(Site(str(folder / "chaos.db"), folder, lease_seconds=60)))


def call_of(evidence, name):
    return next(call for call in evidence.calls if call.name.startswith(name))


def with_repeat(calm, name, *, after, **changes):
    """Another process takes over just after the call `after`, and makes the call `name` again."""
    place = calm.notes.index(last := call_of(calm, after)) + 1
    successor = {"pid": 1, "run": "successor"}
    again = call_of(calm, name)._replace(at=last.at + 1e-6, **successor | changes)
    rest = [it._replace(**successor) if it.run == last.run else it for it in calm.notes[place:]]
    began = [Note("began", at=last.at, **successor)] if again.run == "successor" else []
    return replace(calm, notes=[*calm.notes[:place], *began, again, *(rest if began else calm.notes[place:])])


async def test_undisturbed_conversation_passes(calm):
    checks.check_calm(calm)
    checks.check_nothing_lost(calm, calm)
    assert checks.check_repeats(calm, calm) == {}
    await checks.check_replays(calm, desk.build(3))


def test_what_is_lost_is_found(calm):
    session, events = calm.session, calm.session.events
    asked = call_of(calm, "ask the bank")
    hasty = [it._replace(at=asked.at + 0.1) if it.name == "remind the bank" else it for it in calm.notes]
    for message, changes in {
        "state differs": {"session": replace(session, state=session.state | {"paid_1": 1243})},
        r"lost: Counter\(\{": {"session": replace(session, events=events[:-1])},
        r"doubled: Counter\(\{": {"session": replace(session, events=[*events, events[0]])},
        "seq has gaps": {"session": replace(session, events=[events[1], events[0], *events[2:]])},
        "memory differs": {"facts": calm.facts * 2},
        "never made: .*refund": {"notes": [it for it in calm.notes if it.name != "refund"]},
        "ended early": {"notes": hasty},
    }.items():
        with pytest.raises(AssertionError, match=message):
            checks.check_nothing_lost(replace(calm, **changes), calm)


def test_only_a_call_in_flight_may_be_repeated(calm):
    in_flight = with_repeat(calm, "look up", after="look up")
    assert checks.check_repeats(in_flight, calm) == {"repeats": 1, "lapses": 1}
    first = call_of(calm, "look up")
    killed = replace(in_flight, faults=[Note("kills", first.pid, first.at)])
    assert checks.check_repeats(killed, calm) == {"repeats": 1, "lapses": 0}

    refund = call_of(calm, "refund")
    paused = calm.session.events[-1].model_copy(update={"timestamp": first.at + 5e-7, "outcome": "paused"})
    for message, ours in [
        ("had finished", with_repeat(calm, "look up", after="refund")),
        ("had finished", with_repeat(calm, "specialist", after="look up")),
        ("out of order", with_repeat(calm, "refund", after="look up")),
        ("twice by one run", with_repeat(calm, "look up", after="look up", run=first.run)),
        ("after a pause", replace(in_flight, session=replace(calm.session, events=[paused]))),
        ("another key", with_repeat(calm, "look up", after="look up", key="new")),
        (
            "share a key",
            replace(calm, notes=[it._replace(key=first.key) if it is refund else it for it in calm.notes]),
        ),
    ]:
        with pytest.raises(AssertionError, match=message):
            checks.check_repeats(ours, calm)


def test_only_a_frozen_process_may_make_one_late_call(calm):
    late = call_of(calm, "intake")
    frozen = [Note("freezes", late.pid, late.at)]
    assert checks.check_repeats(replace(calm, notes=[*calm.notes, late], faults=frozen), calm) == {}
    for notes, faults in ([late], []), ([late, late], frozen):
        with pytest.raises(AssertionError, match="without the lease"):
            checks.check_repeats(replace(calm, notes=calm.notes + notes, faults=faults), calm)


async def test_replay_that_differs_is_found(calm):
    async def intake(state):
        return {}

    other = StateGraph().add_node("intake", intake).set_entry_point("intake")
    with pytest.raises(AssertionError, match="replay differs"):
        await checks.check_replays(calm, GraphAgent(desk.APP, graph=other.compile()))
    ours = replace(calm, session=replace(calm.session, state=calm.session.state | {"log": []}))
    with pytest.raises(AssertionError, match="another state"):
        await checks.check_replays(ours, desk.build(1))
