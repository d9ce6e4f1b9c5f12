"""Opening stored sessions as a run would, with no lease and no commit, to learn which would be refused."""

from collections.abc import AsyncIterator
from dataclasses import replace

from langgraph.runtime import RunControl

from plait.errors import InvalidArgument, StateError, StorageError
from plait.runtime.app import App, Execution
from plait.runtime.failures import contained
from plait.runtime.run import Run
from plait.sessions.cache import SessionCache
from plait.sessions.head import Head
from plait.sessions.schedule_records import SCHEDULES
from plait.sessions.writer import SessionWriter
from plait.storage.base import Lease, Query, SessionRow

# The statuses of a turn that is meant to go on. Any other session gets a new turn next.
_UNFINISHED = ("paused", "waiting", "running", "failed")


async def try_sessions(app: App, user_id: str | None) -> AsyncIterator[tuple[SessionRow, Exception | None]]:
    """Yield each of the app's sessions, or of one user's, with why it would be refused."""
    query = Query(app_name=app.name, user_id=user_id)
    while True:
        rows, cursor = await app.storage.find(query)
        for row in rows:
            if row.key.session_id != SCHEDULES and (tried := await _try_steadily(app, row)):
                yield tried
        if cursor is None:
            return
        query = replace(query, cursor=cursor)


async def _try_steadily(app: App, row: SessionRow) -> tuple[SessionRow, Exception | None] | None:
    """Without the lease, a run may move on between two reads. So a refusal counts only if nothing has."""
    while True:
        try:
            await _open(app, row)
        except (InvalidArgument, StateError, StorageError) as error:
            now = await app.storage.read(row.key)
            if now is None:
                return None
            if now.head == row.head or (now.status == "running" and not isinstance(error, StorageError)):
                return now, error
            row = now
        else:
            return row, None


async def _open(app: App, row: SessionRow) -> None:
    head = Head.load(row.head)
    no_lease = Lease(row.key, "", app.settings.lease_seconds, 0, row.event_count)
    writer = SessionWriter(app.storage, no_lease, row, head, SessionCache(head.epoch), app.program.allowed)
    # A finished writer still gathers changes, and never stores them.
    await writer.finish()
    run = Run(writer, app.settings, RunControl(), lambda: execution.state(), lambda: None)
    execution: Execution = app.program.open(run)
    with contained:
        await (execution.reopen_turn() if row.status in _UNFINISHED else execution.load_state())
