"""The example's recordings, run over today's code with no server, database, bank or model."""

from pathlib import Path

import pytest

from examples.bike_shop import assistant, refunds
from plait.evals import Recording, replay
from plait.testing import ScriptedModel

RECORDINGS = Path(assistant.__file__).with_name("recordings")


async def replay_chat():
    agent = assistant.build_assistant(ScriptedModel([]))
    return await replay(agent, Recording.load(RECORDINGS / "chat.json"), **assistant.runner_options)


async def test_chat_goes_as_recorded():
    report = await replay_chat()
    assert report.ok, f"{report}\nIf that change is meant, run test_chat.py with UPDATE_RECORDINGS=1."


@pytest.mark.parametrize("name", ["refund-paid.json", "refund-bank-silent.json"])
async def test_refund_goes_as_recorded(name):
    report = await replay(refunds.root_agent, Recording.load(RECORDINGS / name))
    assert report.ok, str(report)
    assert report.results[0].text == "Order 1042: refund paid."


async def test_changed_prompt_of_the_specialist_is_found(monkeypatch):
    monkeypatch.setattr(assistant, "SPECIALIST", "Answer as you like.")
    divergence = (await replay_chat()).divergence
    assert (divergence.turn, "Answer as you like." in divergence.diff) == (2, True)


async def test_changed_approvers_are_found(monkeypatch):
    monkeypatch.setattr(refunds, "FINANCE", ["role:support"])
    report = await replay(refunds.root_agent, Recording.load(RECORDINGS / "refund-paid.json"))
    assert "role:support" in report.divergence.diff
