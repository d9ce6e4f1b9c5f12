"""Routes for sessions: their lists, events and queues."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel

from plait.errors import InvalidArgument
from plait.jsonable import jsonable
from plait.runtime.inbox import STEER, Work
from plait.server.access import CallerAccess, PathId
from plait.server.backend import Api, Follow
from plait.server.bodies import (
    MAX_NUMBER,
    Limit,
    Page,
    SessionDetail,
    SessionSummary,
    event_json,
)
from plait.server.paging import MAX_ITEMS, PageBudget
from plait.server.streams import (
    ALSO_STREAMS,
    EventStream,
    LastEventId,
    run_frames,
    session_frames,
    wants_stream,
)
from plait.sessions.head import INBOX
from plait.sessions.leases import not_found
from plait.sessions.session import SessionStatus
from plait.workers.dispatch import Receipt

router = APIRouter(tags=["sessions"])

_EVENTS_PER_READ = 10
_SESSION = "/users/{user}/sessions/{session}"

Search = Annotated[str | None, Query(description="A part of a session's or a user's id, in any case.")]


class Events(BaseModel):
    """Stored events in order. For more, pass the last `seq` as `after`, or the first as `before`.

    A page may be short and not the last.
    """

    items: list[dict[str, Any]]


class QueuedMessage(BaseModel):
    """With `steer` it may join the running turn. One that a middleware `blocked` has that reply, and no `message`."""

    id: str
    message: dict[str, Any] | None
    steer: bool
    blocked: str | None


@router.get("/sessions")
async def list_sessions(
    api: Api,
    caller: CallerAccess,
    status: SessionStatus | None = None,
    limit: Limit = 100,
    cursor: str | None = None,
    q: Search = None,
) -> Page[SessionSummary]:
    """The app's sessions, latest first. A caller who is no operator gets only their own."""
    return await _sessions(api, user_id=caller.user_id, status=status, limit=limit, cursor=cursor, search=q)


@router.get("/users/{user}/sessions")
async def list_user_sessions(
    user: PathId,
    api: Api,
    status: SessionStatus | None = None,
    limit: Limit = 100,
    cursor: str | None = None,
    q: Search = None,
) -> Page[SessionSummary]:
    """One user's sessions, latest first."""
    return await _sessions(api, user_id=user, status=status, limit=limit, cursor=cursor, search=q)


async def _sessions(api: Api, **filters: Any) -> Page[SessionSummary]:
    page = await api.sessions.list_sessions(app_name=api.runner.app_name, **filters)
    return Page(items=list(map(SessionSummary.of, page)), next_cursor=page.next_cursor)


@router.get(_SESSION)
async def get_session(
    user: PathId,
    session: PathId,
    api: Api,
    state: bool = True,
    items: Annotated[int | None, Query(ge=0, le=MAX_ITEMS)] = None,
) -> SessionDetail:
    """A session as of its last commit.

    With `state=false`, its state is left empty. With `items`, each list and dict in it has only its last items.
    """
    key = api.app.key(user, session)
    found = await api.sessions.get_session(**key._asdict(), state=state, events=False, max_items=items)
    if found is None:
        raise not_found(key)
    return SessionDetail.of(found)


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
    before: Annotated[int | None, Query(ge=1)] = None,
    limit: Limit = 100,
    until: Literal["result"] | None = None,
    last_event_id: LastEventId = None,
) -> Events | EventStream:
    """The events above `after`, as a page or a stream. With `before`, a page has the last ones below that.

    A stream stays open, unless `until=result` ends it with the result of the run that `after` is in.
    """
    stored = range(after + 1, (await api.session(user, session)).event_count + 1)
    if not wants_stream(request):
        seqs = stored if before is None else range(stored.start, min(stored.stop, before))[::-1]
        items = await _events_page(api, api.ids(user, session), seqs[:limit])
        return Events(items=items[:: seqs.step])
    if before is not None:
        raise InvalidArgument("before goes with a page of events, not with a stream.")
    seen = after if last_event_id is None else last_event_id
    await api.check_seen(user, session, seen)
    follower = await follow(user, session)
    return EventStream(run_frames(follower, Receipt(0), seen) if until else session_frames(follower, seen))


async def _events_page(api: Api, ids: Any, seqs: range) -> list[dict[str, Any]]:
    """Return these events, in the order of `seqs`, up to the one that fills the page."""
    items: list[dict[str, Any]] = []
    budget = PageBudget()
    for start in range(0, len(seqs), _EVENTS_PER_READ):
        some = seqs[start : start + _EVENTS_PER_READ]
        events = await api.sessions.get_events(**ids, after=min(some) - 1, limit=len(some))
        for event in events[:: seqs.step]:
            items.append(await budget.add(event_json(event)))
            if budget.is_spent:
                return items
    return items


@router.get(f"{_SESSION}/queue")
async def get_queue(
    user: PathId, session: PathId, api: Api, cursor: Annotated[str | None, Query(max_length=255)] = None
) -> Page[QueuedMessage]:
    """The messages that were accepted and have not begun to run, in order."""
    await api.session(user, session)
    inbox, budget = api.app.inbox(user, session), PageBudget()
    items: list[QueuedMessage] = []
    for name in await inbox.queue():
        if cursor is not None and name.removeprefix(INBOX) <= cursor:
            continue
        if budget.is_spent:
            return Page(items=items, next_cursor=items[-1].id)
        submission = await inbox.submission_for(Work("message", name))
        if submission and submission.is_new_turn:
            message = await budget.add(jsonable(submission.message))
            items.append(
                QueuedMessage(
                    id=name.removeprefix(INBOX),
                    message=message,
                    steer=STEER in name,
                    blocked=jsonable(submission.blocked),
                )
            )
    return Page(items=items, next_cursor=None)
