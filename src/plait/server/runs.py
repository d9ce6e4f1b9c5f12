"""Routes that start, answer, resume and cancel runs."""

from typing import Annotated

from fastapi import APIRouter, Header, Request, Response
from pydantic import BaseModel

from plait.runtime.request import Submission
from plait.server.access import PathId
from plait.server.backend import Api, Follow
from plait.server.bodies import RunReply, RunRequest
from plait.server.streams import (
    ALSO_STREAMS,
    EventStream,
    LastEventId,
    run_frames,
    wants_stream,
    while_connected,
)

router = APIRouter(prefix="/users/{user}/sessions/{session}", tags=["runs"])

# Only an access log sees this status.
_CLIENT_LEFT = 499

IdempotencyKey = Annotated[str | None, Header(description="Requests to a session with one key run once.")]


class Cancelled(BaseModel):
    cancelled: bool


@router.post("/runs", response_model=RunReply, response_model_exclude_unset=True, responses=ALSO_STREAMS)
async def run(
    user: PathId,
    session: PathId,
    body: RunRequest,
    api: Api,
    follow: Follow,
    request: Request,
    idempotency_key: IdempotencyKey = None,
    last_event_id: LastEventId = None,
) -> RunReply | Response:
    """Send a message or answers. The session is made if need be, and the run goes on if the client leaves."""
    submission = Submission(
        user_id=user,
        session_id=session,
        message=body.content(),
        abandon=body.abandon,
        if_busy="queue" if body.queue else "refuse",
        idempotency_key=idempotency_key,
    )
    return await _submit(submission, api, follow, request, last_event_id)


@router.post("/resume", response_model=RunReply, response_model_exclude_unset=True, responses=ALSO_STREAMS)
async def resume(
    user: PathId,
    session: PathId,
    api: Api,
    follow: Follow,
    request: Request,
    idempotency_key: IdempotencyKey = None,
    last_event_id: LastEventId = None,
) -> RunReply | Response:
    """Go on after a failure, a cancel or a fork."""
    await api.session(user, session)
    submission = Submission(user_id=user, session_id=session, idempotency_key=idempotency_key)
    return await _submit(submission, api, follow, request, last_event_id)


@router.post("/cancel")
async def cancel(user: PathId, session: PathId, api: Api) -> Cancelled:
    """Stop the session's run, or withdraw its questions. `cancelled` is false if there was nothing to stop."""
    if not (cancelled := await api.dispatcher.cancel(user, session)):
        await api.session(user, session)
    return Cancelled(cancelled=cancelled)


async def _submit(
    submission: Submission, api: Api, follow: Follow, request: Request, last_event_id: int | None
) -> RunReply | Response:
    ids = submission.user_id, submission.session_id
    await api.check_seen(*ids, last_event_id)
    follower = await follow(*ids)
    ticket = await api.dispatcher.submit(submission)
    if wants_stream(request):
        return EventStream(run_frames(follower, ticket, last_event_id))

    async def reply() -> RunReply:
        return RunReply.of(await follower.wait(await ticket.began()))

    # Clients that time out and retry would otherwise use up the followers while a long run goes on.
    return await while_connected(request.receive, reply()) or Response(status_code=_CLIENT_LEFT)
