"""Routes that start, answer, resume, signal and cancel runs."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Header, Query, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from plait.events import Event
from plait.jsonable import full_json
from plait.runtime.queueing import state_left_by
from plait.runtime.request import Submission
from plait.runtime.result import RunResult
from plait.server.access import CallerAccess, PathId
from plait.server.backend import Api, Follow
from plait.server.bodies import Accepted, RunReply, RunRequest
from plait.server.streams import (
    ALSO_STREAMS,
    EventStream,
    LastEventId,
    run_frames,
    wants_stream,
    while_connected,
)
from plait.server.tickets import StillQueued, submit
from plait.sessions.keys import STATE_KEY_MESSAGES

router = APIRouter(prefix="/users/{user}/sessions/{session}", tags=["runs"])

# Only an access log sees this status.
_CLIENT_LEFT = 499

IdempotencyKey = Annotated[str | None, Header(description="Requests to a session with one key run once.")]
ResultForm = Annotated[
    Literal["reply", "full", "full_with_state"],
    Query(
        description="What ends a stream: the reply, or the fields of a RunResult without or with its state."
    ),
]


class Cancelled(BaseModel):
    cancelled: bool


@router.post(
    "/runs",
    response_model=RunReply,
    response_model_exclude_unset=True,
    responses=ALSO_STREAMS
    | {202: {"model": RunReply, "description": "The message is queued behind a pause."}},
)
async def run(
    user: PathId,
    session: PathId,
    body: RunRequest,
    api: Api,
    caller: CallerAccess,
    follow: Follow,
    request: Request,
    idempotency_key: IdempotencyKey = None,
    last_event_id: LastEventId = None,
    result: ResultForm = "reply",
) -> RunReply | Response:
    """Send a message or answers. The session is made if need be, and the run goes on if the client leaves."""
    submission = Submission(
        user_id=user,
        session_id=session,
        message=body.content(),
        abandon=body.abandon,
        invocation_id=body.invocation_id,
        if_busy="queue" if body.queue else body.if_busy,
        by=caller.person(body.stated_caller()) if body.answers else None,
        idempotency_key=idempotency_key,
    )
    return await _submit(submission, api, follow, request, last_event_id, result, patient=body.queue)


@router.post("/resume", response_model=RunReply, response_model_exclude_unset=True, responses=ALSO_STREAMS)
async def resume(
    user: PathId,
    session: PathId,
    api: Api,
    follow: Follow,
    request: Request,
    idempotency_key: IdempotencyKey = None,
    last_event_id: LastEventId = None,
    result: ResultForm = "reply",
) -> RunReply | Response:
    """Go on after a failure, a cancel or a fork."""
    await api.session(user, session)
    submission = Submission(user_id=user, session_id=session, idempotency_key=idempotency_key)
    return await _submit(submission, api, follow, request, last_event_id, result)


@router.post("/cancel")
async def cancel(user: PathId, session: PathId, api: Api) -> Cancelled:
    """Stop the session's run, or withdraw its interrupts and waits. `cancelled` is false if there was none."""
    if not (cancelled := await api.dispatcher.cancel(user, session)):
        await api.session(user, session)
    return Cancelled(cancelled=cancelled)


@router.post("/signals/{name}", status_code=202)
async def signal(
    user: PathId,
    session: PathId,
    name: PathId,
    api: Api,
    caller: CallerAccess,
    data: Annotated[Any, Body()] = None,
    idempotency_key: IdempotencyKey = None,
) -> Accepted:
    """Store a signal for `ctx.wait_for`. The body is its data: any JSON, or nothing."""
    if name not in api.options.user_signals:
        caller.require_operator(f"send the signal {name!r:.130}, since this app has not opened it to users")
    await api.runner.signal(name, data, user_id=user, session_id=session, idempotency_key=idempotency_key)
    await api.dispatcher.wake(api.app.key(user, session))
    return Accepted()


async def _submit(
    submission: Submission,
    api: Api,
    follow: Follow,
    request: Request,
    last_event_id: int | None,
    form: ResultForm,
    *,
    patient: bool = False,
) -> RunReply | Response:
    ids = submission.user_id, submission.session_id
    await api.check_seen(*ids, last_event_id)
    follower = await follow(*ids)
    ticket = await (api.dispatcher.submit(submission) if patient else submit(api, submission))

    async def in_full(result: RunResult, last: Event) -> RunResult:
        if form == "full_with_state":
            # A blocked message made no step.
            turn = None if result.status == "blocked" else result.invocation_id
            state = await state_left_by(api.sessions, api.app.key(*ids), turn)
            # Plait's own messages are far shorter without their empty fields.
            whole = {key: it if key == STATE_KEY_MESSAGES else full_json(it) for key, it in state.items()}
            result = replace(result, state=whole)
        return replace(result, output=full_json(api.app.program.output(last)))

    if wants_stream(request):
        return EventStream(run_frames(follower, ticket, last_event_id, None if form == "reply" else in_full))

    async def reply() -> RunReply | Response:
        try:
            return RunReply.of(await follower.wait(await ticket.began()))
        except StillQueued:
            return JSONResponse(RunReply.queued().model_dump(exclude_unset=True), 202)

    # Clients that time out and retry would otherwise use up the followers while a long run goes on.
    return await while_connected(request.receive, reply()) or Response(status_code=_CLIENT_LEFT)
