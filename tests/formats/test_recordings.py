"""Every release replays the recordings of each earlier version."""

import shutil
from pathlib import Path

import pytest

from plait.evals import Recording, replay
from plait.evals.format import VERSION
from plait.memory import MemoryStore
from plait.runners import Runner
from plait.sessions import SqlSessionService
from tests.formats import desk
from tests.formats.recorded import build

HERE = Path(__file__).parent


@pytest.mark.parametrize("version", range(1, VERSION + 1))
async def test_recording_replays(version):
    report = await replay(build(pytest.fail), Recording.load(HERE / "recordings" / f"{version}.json"))
    assert report.ok, str(report)
    order = "{'day': datetime.date(2026, 3, 1), 'price': Decimal('89.90'), '$': (b'\\x00',)}"
    assert [(result.status, result.text, result.error) for result in report.results] == [
        ("completed", f"Refunded. Booked. {order}", None),
        ("failed", "", "Node 'look_up' failed: KeyError: 7"),
        ("waiting", "", None),
    ]


async def test_turns_of_the_first_release_are_named_as_skipped_and_later_ones_replay(tmp_path):
    folder, ids = shutil.copytree(HERE / "1", tmp_path / "copy"), {"user_id": "u1", "session_id": "paused"}
    async with (
        SqlSessionService(str(folder / "sessions.sqlite")) as sessions,
        MemoryStore(folder / "memory.sqlite", embedder=None) as memory,
    ):
        runner = Runner(desk.APP, desk.build([]), sessions, memory)
        session = await sessions.get_session(app_name=desk.APP, **ids)
        await runner.run(desk.agreeing(session.interrupts), **ids)
        old = await replay(desk.build([]), await Recording.of(sessions, app_name=desk.APP, **ids))
        assert not old.ok
        assert "Nothing was compared.\nTurn 1 can't be replayed." in str(old)
        await runner.run("And my hat.", **ids)
        new = await replay(desk.build(effects := []), await Recording.of(sessions, app_name=desk.APP, **ids))
    # That node has its effect outside `ctx.once`.
    assert (new.ok, new.compared, list(new.skipped), effects) == (True, 1, [1], ["intake"]), str(new)
