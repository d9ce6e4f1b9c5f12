"""Any run replays, and any change is found. PLAIT_REPLAY_SEEDS=100:600 tries other seeds."""

import os
import random

import pytest

from plait.evals import Recording, replay
from plait.events import NodeExecutionMetadata
from plait.memory import MemoryStore
from tests.evals.conversations import KEY, Rigged, converse, opened
from tests.evals.random_graphs import Builder

SEEDS = range(*map(int, os.environ.get("PLAIT_REPLAY_SEEDS", "0:13").split(":")))
CHANGES = 3


def turns_of(events):
    turns = {}
    for event in events:
        turns.setdefault(event.invocation_id, []).append(event)
    return list(turns.values())


def nodes_of(turn, phase):
    return {it.node_id for it in map(NodeExecutionMetadata.from_event, turn) if it and it.phase == phase}


@pytest.mark.parametrize("seed", SEEDS)
async def test_conversation_replays_and_a_change_is_found_at_its_place(seed, tmp_path, record_property):
    async with opened(seed, tmp_path) as real:
        record_property("kills", await converse(seed, real))
        sessions = real.runner.session_service
        (await Recording.of(sessions, **KEY)).save(tmp_path / "recording.json")
        turns = turns_of(await sessions.get_events(**KEY))
        steps = await sessions.get_history(**KEY, limit=1000)
    states = {step.invocation_id: step.state for step in reversed(steps)}
    recording, world = Recording.load(tmp_path / "recording.json"), Rigged(tmp_path)
    built = Builder(seed, world)

    async with MemoryStore(":memory:", embedder=world) as memory:
        report = await replay(built.agent, recording, memory=memory)
    assert report.ok, str(report)
    for result, turn in zip(report.results, turns, strict=True):
        end = turn[-1]
        assert (result.status, result.error) == (end.outcome or "stalled", end.error_message)
        if end.outcome == "completed":
            assert result.text == end.get_text()
            assert {key: result.state[key] for key in states[end.invocation_id]} == states[end.invocation_id]

    # A node that finished without an error has used its text.
    finished = [nodes_of(turn, "complete") - nodes_of(turn, "error") for turn in turns]
    used = [name for name, places in built.sites.items() if set(places) & set().union(*finished)]
    for name in random.Random(seed).sample(used, min(CHANGES, len(used))):
        places = set(built.sites[name])
        found = (await replay(Builder(seed, world, changed=name).agent, recording)).divergence
        assert found, f"The change to {name} was not found."
        assert any(f"/{place}" in found.path for place in places), f"{name}: {found}"
        assert not any(places & earlier for earlier in finished[: found.turn - 1]), f"{name}: {found}"
    assert world.calls == []


def test_seeds_have_every_kind_of_step(tmp_path):
    kinds = set().union(*(Builder(seed, Rigged(tmp_path)).kinds for seed in SEEDS))
    assert kinds >= {
        *("once", "caught", "timeout", "ask", "sleep", "signal", "memory", "script", "knowledge", "mcp"),
        *(
            "llm",
            "team",
            "nested",
            "route",
            "send",
            "tool",
            "approval",
            "mcp tool",
            "agent as tool",
            "window",
        ),
    }
