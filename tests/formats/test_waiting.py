"""What a release left waiting comes due in every later one."""

import lzma
from pathlib import Path

import pytest

from plait.runners import Caller, answer
from plait.sessions import SqlSessionService
from plait.testing import Clock
from tests.formats.waiting import FILE, STORED_AT, counter, talker, waiter


@pytest.fixture(params=sorted(Path(__file__).parent.glob(f"*/{FILE}")), ids=lambda path: path.parent.name)
async def sessions(request, tmp_path):
    (tmp_path / "s.db").write_bytes(lzma.decompress(request.param.read_bytes()))
    async with SqlSessionService(str(tmp_path / "s.db")) as service:
        yield service


async def test_timers_signals_queues_and_schedules_come_due(sessions):
    with Clock(STORED_AT) as clock:
        async with waiter(sessions) as runner:
            assert await runner.run_due() == []
            clock.advance(days=1, hours=1)
            await runner.signal("paid", {"euros": 5}, user_id="u", session_id="signal")
            results = [*await runner.run_due(), *await runner.run_due()]
    assert sorted(result.text for result in results) == [
        "deadline: {'ok': False}",
        "early signal: {'euros': 3}",
        "queued: 2",
        "scheduled: 1",
        "signal: {'euros': 5}",
        "sleep: None",
    ]


async def test_interrupt_keeps_its_approvers(sessions):
    session = await sessions.get_session(app_name="waits", user_id="u", session_id="approver")
    [question] = session.interrupts
    assert question.approvers == ["role:finance"]
    reply = answer({question.id: {"ok": True}}, by=Caller("clerk", ["finance"]))
    result = await waiter(sessions).run(reply, user_id="u", session_id="approver")
    assert result.text == "approver: {'ok': True}"


async def test_summary_and_langgraph_state_are_kept(sessions):
    ids = {"user_id": "u", "session_id": "s"}
    assert "The stored summary." in (await talker(sessions, "A new summary.").run("Hi", **ids)).text
    assert (await counter(sessions).run("Hi", **ids)).text == "Turn 2."
