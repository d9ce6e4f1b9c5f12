"""What a release's fleet left, paused or killed, is replayed and finished by today's workers."""

import json
import lzma
from pathlib import Path

import pytest
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer

from plait.events import new_id
from plait.runners import Runner, answer
from plait.sessions import SqlSessionService
from plait.workers import Fleet, TemporalConfig, Worker
from plait.workers.workflow import SessionWorkflow
from tests.formats.store_workflows import APP, build
from tests.support.processes import Log

FOLDERS = [path.parent for path in sorted(Path(__file__).parent.glob("*/fleet.sqlite.xz"))]
pytestmark = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


async def test_workflows_of_paused_and_stalled_runs_replay(folder):
    histories = json.loads(lzma.decompress((folder / "workflows.json.xz").read_bytes()))
    assert len(histories) == 4
    for history in histories:
        await Replayer(workflows=[SessionWorkflow]).replay_workflow(WorkflowHistory.from_json("w", history))


async def test_workers_finish_paused_stalled_and_queued_runs(folder, tmp_path, temporal_address):
    (tmp_path / "db").write_bytes(lzma.decompress((folder / "fleet.sqlite.xz").read_bytes()))
    log, config = Log(tmp_path / "log"), TemporalConfig(temporal_address, task_queue=new_id())

    async def run(message, session_id, **options):
        sent = await Fleet(runner, config).send(message, user_id="u", session_id=session_id, **options)
        return (await sent.result()).text

    async with (
        SqlSessionService(str(tmp_path / "db")) as sessions,
        Worker(runner := Runner(APP, build(log), sessions), config),
    ):
        for session in await sessions.list_sessions(waiting=True):
            reply = answer({session.interrupts[0].id: {"ok": True}})
            assert await run(reply, session.id) == f"Shipped {session.id}."
        assert await run("taken over", "taken over", idempotency_key="taken over") == "Shipped taken over."
        assert await run("new", "stalled", queue=True) == "Shipped new."
        assert await run("queued", "stalled", queue=True, idempotency_key="queued") == "Shipped queued."

    assert sorted(log.lines[:2]) == ["ship deadline", "ship paused"]
    assert log.lines[2:] == ["ship stalled", "reserve queued", "ship queued", "reserve new", "ship new"]
