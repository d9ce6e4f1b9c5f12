"""Runs whose client has left. A front end's Stop button only closes the request, and so does a broken network.

Such a run goes on, and the thread's next message replaces it. That message may reach another server, so the
session has a record of where the run began.
"""

import asyncio
from contextlib import suppress

from plait.errors import StorageError
from plait.events import LongRunningEvent
from plait.server.backend import Backend
from plait.storage.base import SessionKey

_RECORD = "ag-ui/left"
_PAGE = 50
# The next message may overtake the news that the last request was closed.
_WAITS = (0.05, 0.15, 0.3)


async def note_left(api: Backend, key: SessionKey, after: int) -> None:
    """Record that the client of the run that began after event `after` has not seen its end."""
    with suppress(StorageError):
        await api.app.storage.amend(key, _RECORD, str(after).encode())


async def was_left(api: Backend, key: SessionKey, *, is_running: bool) -> bool:
    """Whether the client of the session's latest run has left it, and that run is under way or has paused."""
    for seconds in _WAITS if is_running else ():
        if await _was_left(api, key):
            return True
        await asyncio.sleep(seconds)
    return await _was_left(api, key)


async def _was_left(api: Backend, key: SessionKey) -> bool:
    if not (found := await api.app.storage.get(key, [_RECORD])):
        return False
    after, has_paused, turn = int(found[_RECORD]), False, None
    while events := await api.sessions.get_events(**key._asdict(), after=after, limit=_PAGE):
        for event in events:
            turn = turn or event.invocation_id
            if event.invocation_id != turn or (has_paused and not isinstance(event, LongRunningEvent)):
                return False
            if event.outcome not in (None, "stalled", "paused"):
                return False
            has_paused = event.outcome == "paused"
        after += len(events)
    return True
