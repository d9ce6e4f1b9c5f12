"""What must hold of a conversation with the desk, whatever befell it. Each check raises `AssertionError`."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from plait.evals import Recording, replay
from plait.sessions import Session
from tests.chaos import desk
from tests.chaos.ledger import Note


@dataclass
class Evidence:
    session: Session
    recording: Recording
    # The texts in the customer's memory, the ledger's notes of this customer, and its notes of all faults.
    facts: list[str]
    notes: list[Note]
    faults: list[Note]

    @property
    def calls(self):
        return [note for note in self.notes if note.what == "call"]


def check_calm(calm):
    """The conversation with which the others are compared must itself have used every feature."""
    names = Counter(re.sub(r" [0-9a-f]{6}$", "", call.name) for call in calm.calls)
    assert min(names[name] for name in ("summary", "specialist", "learning", "refund")) >= 1, names
    assert calm.session.events[-1].get_text() == "Paid 1234."
    assert calm.facts == sorted(map(desk.fact_of, range(1, len(desk.MESSAGES) + 1)))
    assert all(mark in calm.recording.dumps() for mark in (b"We are sorry", b'"checked"', b"[redacted]"))


def check_nothing_lost(ours, calm):
    assert _state(ours.session) == _state(calm.session), f"the state differs: {_state(ours.session)}"
    events, expected = _events(ours.session), _events(calm.session)
    assert events == expected, f"events doubled: {events - expected}; lost: {expected - events}"
    assert [it.seq for it in ours.session.events] == list(range(1, len(ours.session.events) + 1)), (
        "seq has gaps"
    )
    assert ours.facts == calm.facts, f"the memory differs: {ours.facts}"
    made, expected = ({_name(call) for call in each.calls} for each in (ours, calm))
    assert made == expected, f"calls added: {made - expected}; never made: {expected - made}"
    assert desk.CARD.encode() not in ours.recording.dumps(), "a card number was stored"
    first = {_name(call): call.at for call in reversed(ours.calls)}
    for order in range(1, len(desk.MESSAGES) + 2):
        slept = first[order, "remind the bank"] - first[order, "ask the bank"]
        assert slept >= desk.SLEEP_SECONDS, f"a sleep ended early, after {slept:.3f} s"


def check_repeats(ours, calm):
    """Gives the number of repeated calls, and of those whose run no fault had hit: it lost its lease by waiting."""
    _check_keys(ours.calls)
    calls, counts = _without_late_calls(ours), Counter()
    rests = [it.timestamp for it in ours.session.events if it.outcome in ("paused", "waiting", "completed")]
    for branch in desk.BRANCHES:
        script = list({_name(it): it for it in calm.calls if branch in it.branches}.values())
        places, furthest, last = {_name(it): place for place, it in enumerate(script)}, -1, {}
        for call in (it for it in calls if branch in it.branches):
            name, place = _name(call), places[_name(call)]
            assert place <= furthest + 1, f"{name} was called out of order"
            furthest = max(furthest, place)
            if before := last.get(name):
                # An effect is committed before the run goes on, and all else before an effect begins.
                was_stored = place < furthest and any(it.key for it in script[place : furthest + 1])
                assert not was_stored, f"{name} had finished, and was called again"
                assert before.run != call.run, f"{name} was called twice by one run"
                assert not any(before.at < at < call.at for at in rests), (
                    f"{name} was called again after a pause"
                )
                if branch == call.branches[0]:
                    counts["repeats"] += 1
                    counts["lapses"] += not _was_hit(before, call, ours)
            last[name] = call
    return counts


async def check_replays(ours, agent):
    called = []

    async def call(*facts):
        called.append(facts)

    report = await replay(agent, ours.recording, middleware=desk.MIDDLEWARE, deps=lambda ids: call)
    assert (report.ok, report.compared) == (True, len(ours.recording)), f"the replay differs: {report}"
    assert not called, f"the replay called {called}"
    assert _state(report.results[-1]) == _state(ours.session), "the replay ends in another state"


def _check_keys(calls):
    keys = defaultdict(set)
    for call in calls:
        if call.key:
            keys[_name(call)].add(call.key)
    assert all(len(used) == 1 for used in keys.values()), f"called again under another key: {keys}"
    assert len(set().union(*keys.values())) == len(keys), f"two calls share a key: {keys}"


def _without_late_calls(ours):
    """A process that was frozen between the check of its lease and a call makes that one call when it wakes."""
    ranks = {note.run: rank for rank, note in enumerate(ours.notes) if note.what == "began"}
    timely, newest, late = [], -1, set()
    for call in ours.calls:
        if ranks[call.run] >= newest:
            timely.append(call)
            newest = ranks[call.run]
            continue
        began = ours.notes[ranks[call.run]].at
        was_frozen = any(it.what == "freezes" and it.pid == call.pid and began < it.at for it in ours.faults)
        assert was_frozen, f"{_name(call)} was called without the lease"
        assert call.run not in late, f"{_name(call)} is a second call without the lease"
        late.add(call.run)
    return timely


def _was_hit(before, again, ours):
    began = next(note.at for note in ours.notes if note.run == before.run)
    # A fault is noted once it has taken hold, and a stop or a crash may have begun before the run.
    return any(
        (it.pid == before.pid or it.what == "restarts") and (began < it.at < again.at or it.what == "stops")
        for it in ours.faults
    )


def _name(call):
    return call.order, call.name


def _unversioned(value):
    return re.sub(r"(bank|paid)_\d+", r"\1", repr(value))


def _said(content):
    calls, results = content.get_function_calls(), content.get_function_responses()
    return content.role, content.get_text(), [it.name for it in calls], [it.response for it in results]


def _state(session):
    state = session.state | {
        "messages": list(map(_said, session.state["messages"])),
        "last_response_id": None,
    }
    return sorted(_unversioned(item) for item in state.items())


def _events(session):
    """Events without their ids and times. How often a run stops depends on when signals and answers come."""
    turns = {}
    return Counter(
        _unversioned(
            (
                turns.setdefault(event.invocation_id, len(turns) + 1),
                event.author,
                event.outcome,
                event.error_message,
                event.content and _said(event.content),
                event.execution and (event.execution.path, event.execution.phase),
                event.actions.state_delta.get("log"),
                sorted(event.custom_metadata or ()),
            )
        )
        for event in session.events
        if event.outcome not in ("paused", "waiting", "stalled")
        and not (event.execution and "can't be reached" in (event.execution.error or ""))
    )
