"""Routes for sessions: their lists, events, history, forks and open questions."""

import json
from typing import Annotated, Any, Literal

from fastapi import APIRouter, HTTPException, Query, Request
from pydantic import BaseModel, Field, PydanticUserError, TypeAdapter, ValidationError

from plait.errors import InvalidArgument, suggest
from plait.graph.schema import StateSchema
from plait.jsonable import jsonable
from plait.server.access import Caller, PathId
from plait.server.backend import Api, Follow
from plait.server.bodies import (
    MAX_NUMBER,
    Approval,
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
from plait.sessions.session import SessionStatus, Step
from plait.types import explain
from plait.workers.dispatch import Receipt

router = APIRouter(tags=["sessions"])

_SESSION = "/users/{user}/sessions/{session}"


class Events(BaseModel):
    """Stored events in order. For more, pass the last `seq` as `after`."""

    items: list[dict[str, Any]]


class ForkRequest(Body):
    """The keys of `state` replace those of the step. Without a `session_id`, the copy gets a random one."""

    step: int = Field(ge=0, le=MAX_NUMBER, strict=True)
    state: dict[str, Any] = Field(default_factory=dict)
    session_id: str | None = None


@router.get("/sessions")
async def list_sessions(
    api: Api,
    caller: Caller,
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


@router.get("/approvals")
async def list_approvals(
    api: Api, caller: Caller, user: str | None = None, limit: Limit = 100, cursor: str | None = None
) -> Page[Approval]:
    """The open interrupts of up to `limit` sessions, latest first."""
    page = await api.sessions.list_sessions(
        app_name=api.runner.app_name, user_id=caller.narrow(user), waiting=True, limit=limit, cursor=cursor
    )
    items = [
        Approval(**jsonable(question), user_id=session.user_id, session_id=session.id)
        for session in page
        for question in session.interrupts
    ]
    return Page(items=items, next_cursor=page.next_cursor)


@router.get(_SESSION)
async def get_session(user: PathId, session: PathId, api: Api, state: bool = True) -> SessionDetail:
    """A session as of its last commit. With `state=false`, its state is left empty."""
    return SessionDetail.of(await api.session(user, session, state=state))


@router.delete(_SESSION, status_code=204)
async def delete_session(user: PathId, session: PathId, api: Api) -> None:
    """Cancel the session's run, and delete the session with its events and history."""
    await api.session(user, session)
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
        events = await api.sessions.get_events(**api.ids(user, session), after=after, limit=limit)
        return Events(items=list(map(event_json, events)))
    seen = after if last_event_id is None else last_event_id
    await api.check_seen(user, session, seen)
    follower = await follow(user, session)
    return EventStream(run_frames(follower, Receipt(0), seen) if until else session_frames(follower, seen))


@router.get(f"{_SESSION}/history")
async def get_history(
    user: PathId,
    session: PathId,
    api: Api,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    cursor: Annotated[int | None, Query(ge=1, le=MAX_NUMBER)] = None,
) -> Page[Step]:
    """The state after each step, newest first."""
    steps = await api.sessions.get_history(**api.ids(user, session), before=cursor, limit=limit + 1)
    next_cursor = str(steps[limit - 1].number) if len(steps) > limit else None
    return Page(items=[Step(**jsonable(step)) for step in steps[:limit]], next_cursor=next_cursor)


@router.post(f"{_SESSION}/fork", status_code=201)
async def fork(user: PathId, session: PathId, body: ForkRequest, api: Api, caller: Caller) -> SessionDetail:
    """Copy a session as it was after a step. Resume the copy, or send it a message."""
    if caller.user_id is not None:
        raise HTTPException(403, "Only an operator may fork: a fork can change the state and repeat effects.")
    schema = api.plan.schema
    state = {key: _typed(schema, key, value) for key, value in body.state.items()}
    copy = await api.sessions.fork_session(
        **api.ids(user, session), step=body.step, state=state, new_session_id=body.session_id
    )
    return SessionDetail.of(copy)


def _typed(schema: StateSchema, key: str, value: Any) -> Any:
    """A JSON value as the type that the graph's state declares for it, such as a model or a date."""
    if key not in schema.hints:
        if schema.open:
            return value
        raise InvalidArgument(f"The graph's state has no key {key!r}. {suggest(key, schema.hints)}")
    try:
        return TypeAdapter(schema.hints[key]).validate_json(json.dumps(value))
    except ValidationError as error:
        raise InvalidArgument(f"State key {key!r} doesn't fit its type: {explain(error):.1000}") from None
    except PydanticUserError:
        # Pydantic doesn't know the type, so there is nothing to convert the value to.
        return value
