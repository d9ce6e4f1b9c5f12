"""What a thread's client has seen of its run. The next request may reach another server, so the session records it.

A front end's Stop button only closes the request, and so does a broken network. That run goes on, and the thread's
next message replaces it. A run may also pause with no request open, as after a crash or a wait. Its interrupts are
then the reply to the next message.
"""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from plait.errors import StorageError
from plait.events import LongRunningEvent
from plait.server.backend import Backend
from plait.sessions.blobs import digest, pack, unpack
from plait.storage.base import SessionKey

_RECORD = "ag-ui/delivery"
_PAGE = 50
# The next message may overtake the news that the last request was closed.
_WAITS = (0.05, 0.15, 0.3)


async def note_left(api: Backend, key: SessionKey, after: int) -> None:
    """Record that the client of the run that began after event `after` has not seen its end."""
    await _write(api, key, {"left_after": after})


async def note_shown(api: Backend, key: SessionKey, interrupt_ids: Iterable[str]) -> None:
    """Record that the client is sent these interrupts."""
    await _write(api, key, {"shown": _digest_of(interrupt_ids)})


async def were_shown(api: Backend, key: SessionKey, interrupt_ids: Iterable[str]) -> bool:
    return (await _read(api, key)).get("shown") == _digest_of(interrupt_ids)


async def was_left(api: Backend, key: SessionKey, *, is_running: bool) -> bool:
    """Whether the client of the session's latest run has left it, and that run is under way or has paused."""
    for seconds in _WAITS if is_running else ():
        if await _was_left(api, key):
            return True
        await asyncio.sleep(seconds)
    return await _was_left(api, key)


async def _was_left(api: Backend, key: SessionKey) -> bool:
    if (after := (await _read(api, key)).get("left_after")) is None:
        return False
    has_paused, turn = False, None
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


def _digest_of(interrupt_ids: Iterable[str]) -> str:
    return digest(" ".join(sorted(interrupt_ids)))


async def _read(api: Backend, key: SessionKey) -> dict[str, Any]:
    found = await api.app.storage.get(key, [_RECORD])
    return unpack(found[_RECORD]) if found else {}


async def _write(api: Backend, key: SessionKey, record: dict[str, Any]) -> None:
    with suppress(StorageError):
        await api.app.storage.amend(key, _RECORD, pack(record))
