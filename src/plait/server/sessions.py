"""Routes for sessions: their lists, events, history and forks."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field

from plait.jsonable import jsonable
from plait.limits import MAX_PAGE_BYTES
from plait.server.access import CallerAccess, PathId
from plait.server.backend import Api, Follow
from plait.server.bodies import (
    MAX_NUMBER,
    Body,
    Limit,
    Page,
    SessionDetail,
    SessionSummary,
    event_json,
)
from plait.server.streams import (
    ALSO_STREAMS,
    EventStream,
    LastEventId,
    run_frames,
    session_frames,
    wants_stream,
)
from plait.sessions.head import session_key
from plait.sessions.session import SessionStatus, Step
from plait.workers.dispatch import Receipt

router = APIRouter(tags=["sessions"])

_EVENTS_PER_READ = 10
_SESSION = "/users/{user}/sessions/{session}"


class Events(BaseModel):
    """Stored events in order. For more, pass the last `seq` as `after`. A page may be short and not the last."""

    items: list[dict[str, Any]]


class ForkRequest(Body):
    """The keys of `state` replace those of the step. Without a `session_id`, the copy gets a random one."""

    step: int = Field(ge=0, le=MAX_NUMBER, strict=True)
    state: dict[str, Any] = Field(default_factory=dict)
    session_id: str | None = None


@router.get("/sessions")
async def list_sessions(
    api: Api,
    caller: CallerAccess,
    status: SessionStatus | None = None,
    limit: Limit = 100,
    cursor: str | None = None,
) -> Page[SessionSummary]:
    """The app's sessions, latest first. A caller who is no operator gets only their own."""
    return await _sessions(api, caller.user_id, status, limit, cursor)


@router.get("/users/{user}/sessions")
async def list_user_sessions(
    user: PathId, api: Api, status: SessionStatus | None = None, limit: Limit = 100, cursor: str | None = None
) -> Page[SessionSummary]:
    """One user's sessions, latest first."""
    return await _sessions(api, user, status, limit, cursor)


async def _sessions(
    api: Api, user_id: str | None, status: SessionStatus | None, limit: int, cursor: str | None
) -> Page[SessionSummary]:
    page = await api.sessions.list_sessions(
        app_name=api.runner.app_name, user_id=user_id, status=status, limit=limit, cursor=cursor
    )
    return Page(items=list(map(SessionSummary.of, page)), next_cursor=page.next_cursor)


@router.get(_SESSION)
async def get_session(user: PathId, session: PathId, api: Api, state: bool = True) -> SessionDetail:
    """A session as of its last commit. With `state=false`, its state is left empty."""
    return SessionDetail.of(await api.session(user, session, state=state))


@router.delete(_SESSION, status_code=204)
async def delete_session(user: PathId, session: PathId, api: Api) -> None:
    """Cancel the session's run, and delete the session with its events, history, queue, signals and schedules."""
    await api.session(user, session)
    inbox = api.app.inbox(user, session)
    # Or the cancel would let the next of them begin.
    for name in await inbox.queue():
        await inbox.discard(name)
    await api.dispatcher.cancel(user, session)
    await api.sessions.delete_session(**api.ids(user, session))


@router.get(f"{_SESSION}/events", response_model=Events, responses=ALSO_STREAMS)
async def get_events(
    user: PathId,
    session: PathId,
    api: Api,
    follow: Follow,
    request: Request,
    after: Annotated[int, Query(ge=0, le=MAX_NUMBER)] = 0,
    limit: Limit = 100,
    until: Literal["result"] | None = None,
    last_event_id: LastEventId = None,
) -> Events | EventStream:
    """The events above `after`, as a page or a stream.

    A stream stays open, unless `until=result` ends it with the result of the run that `after` is in.
    """
    await api.session(user, session)
    if not wants_stream(request):
        return await _events_page(api, api.ids(user, session), after, limit)
    seen = after if last_event_id is None else last_event_id
    await api.check_seen(user, session, seen)
    follower = await follow(user, session)
    return EventStream(run_frames(follower, Receipt(0), seen) if until else session_frames(follower, seen))


async def _events_page(api: Api, ids: Any, after: int, limit: int) -> Events:
    items: list[dict[str, Any]] = []
    size = 0
    while len(items) < limit:
        wanted = min(_EVENTS_PER_READ, limit - len(items))
        events = await api.sessions.get_events(**ids, after=after + len(items), limit=wanted)
        for event in events:
            items.append(event_json(event))
            if (size := size + await _json_size(items[-1])) > MAX_PAGE_BYTES:
                return Events(items=items)
        if len(events) < wanted:
            break
    return Events(items=items)


async def _json_size(item: Any) -> int:
    # Other requests get a turn between the items of a page.
    await asyncio.sleep(0)
    return len(json.dumps(item))


@router.get(f"{_SESSION}/history")
async def get_history(
    user: PathId,
    session: PathId,
    api: Api,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    cursor: Annotated[int | None, Query(ge=1, le=MAX_NUMBER)] = None,
) -> Page[Step]:
    """The state after each step, newest first."""

    async def fill(steps: AsyncIterator[Step]) -> Page[Step]:
        items: list[Step] = []
        size = 0
        async for step in steps:
            # With two steps at least, a page shows what one of them changed.
            if len(items) == limit or (size > MAX_PAGE_BYTES and len(items) > 1):
                return Page(items=items, next_cursor=str(items[-1].number))
            items.append(Step(**(plain := jsonable(step))))
            size += await _json_size(plain)
        return Page(items=items, next_cursor=None)

    return await api.sessions._read_history(session_key(**api.ids(user, session)), cursor, fill)


@router.post(f"{_SESSION}/fork", status_code=201)
async def fork(
    user: PathId, session: PathId, body: ForkRequest, api: Api, caller: CallerAccess
) -> SessionDetail:
    """Copy a session as it was after a step. Resume the copy, or send it a message."""
    caller.require_operator("fork: a fork can change the state and repeat effects")
    schema = api.plan.schema
    state = {key: schema.from_json(key, value) for key, value in body.state.items()}
    copy = await api.sessions.fork_session(
        **api.ids(user, session), step=body.step, state=state, new_session_id=body.session_id
    )
    return SessionDetail.of(copy)
