"""Routes that list open interrupts, and let an approver answer one in a session that they can't otherwise reach."""

import math
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from pydantic import BaseModel

from plait.errors import InvalidArgument, PlaitError
from plait.events import Interrupt
from plait.jsonable import jsonable
from plait.runners import Caller, answer
from plait.runtime.approvals import approvals_for, find_approval
from plait.runtime.request import Submission
from plait.schemas import Mismatch, Schema
from plait.server.access import Access, CallerAccess, PathId
from plait.server.backend import Api, Backend
from plait.server.bodies import MAX_ROLES, Accepted, Answering, Limit, Page
from plait.server.outcomes import ListedInterrupts, Outcome, find_outcome
from plait.server.problems import refusal, refusal_for
from plait.storage.base import SessionKey

router = APIRouter(prefix="/approvals", tags=["approvals"])

# What a cursor begins with while the list is among the interrupts that name an approver.
_NAMED = "named:"
_NOT_OPEN = "It has been answered or withdrawn, or its deadline has passed."
# The runtime's own messages name the session and its other interrupts.
_DISCREET = {
    "session_busy": "The run is busy with something else. Send the answer again shortly.",
    "conflict": f"This interrupt can't be answered now. {_NOT_OPEN} If it is still listed, ask an operator.",
    "invalid": "This answer can't be stored. It may be too large or too deeply nested.",
}


class Approval(BaseModel):
    """An open interrupt. `user_id`, `session_id` and `node_id` are null for a caller who can't read its session."""

    id: str
    payload: dict[str, Any]
    response_schema: dict[str, Any] | None = None
    asked_at: float
    expires_at: float | None = None
    default: dict[str, Any] | None = None
    approvers: list[str] | None = None
    node_id: str | None
    user_id: str | None
    session_id: str | None


class ApprovalAnswer(Answering):
    answer: dict[str, Any]


async def _listed(request: Request) -> ListedInterrupts:
    state = request.app.state
    if not hasattr(state, "plait_listed"):
        state.plait_listed = ListedInterrupts()
    listed: ListedInterrupts = state.plait_listed
    return listed


Listed = Annotated[ListedInterrupts, Depends(_listed)]


@router.get("")
async def list_approvals(
    api: Api,
    caller: CallerAccess,
    listed: Listed,
    user: str | None = None,
    approver: str | None = None,
    role: Annotated[list[str] | None, Query(max_length=MAX_ROLES)] = None,
    limit: Limit = 100,
    cursor: str | None = None,
) -> Page[Approval]:
    """The open interrupts that the caller may answer, or all for an operator.

    Those that name the caller come first, oldest first. Then come those of their own sessions, latest first.
    `user` gives all those of one user's sessions. An operator gets an approver's with `approver` and `role`.
    """
    if (role and approver is None) or not (user is None or approver is None):
        raise InvalidArgument("Give either user, or approver with any number of role.")
    person = caller.person(None if approver is None else Caller(approver, role or ()))
    if person is None or user is not None:
        return await _of_sessions(api, caller, caller.narrow(user), limit, cursor)
    named = Page[Approval](items=[], next_cursor=None)
    if approver is not None or cursor is None or cursor.startswith(_NAMED):
        named, cursor = await _naming(api, caller, listed, person, limit, cursor), None
    if approver is not None or named.next_cursor:
        return named
    own = await _of_sessions(api, caller, person.user_id, limit - len(named.items), cursor)
    own.items = named.items + [each for each in own.items if not each.approvers]
    return own


async def _of_sessions(
    api: Backend, caller: Access, user_id: str | None, limit: int, cursor: str | None
) -> Page[Approval]:
    page = await api.sessions.list_sessions(
        app_name=api.app.name, user_id=user_id, waiting=True, limit=limit, cursor=cursor
    )
    items = [
        _shown(caller, interrupt, session.user_id, session.id)
        for session in page
        for interrupt in session.interrupts
    ]
    return Page(items=items, next_cursor=page.next_cursor)


async def _naming(
    api: Backend, caller: Access, listed: ListedInterrupts, person: Caller, limit: int, cursor: str | None
) -> Page[Approval]:
    after = None
    if cursor is not None:
        asked_at, _, id = cursor.removeprefix(_NAMED).partition(":")
        with suppress(ValueError):
            after = float(asked_at), id
        if after is None or not math.isfinite(after[0]):
            raise InvalidArgument(f"{cursor!r:.60} is not a cursor of this list.")
    found = await approvals_for(api.app, person, limit, after)
    for key, interrupt in found:
        listed.add(interrupt.id, key)
    items = [_shown(caller, interrupt.public(), key.user_id, key.session_id) for key, interrupt in found]
    is_full = len(items) == limit
    return Page(items=items, next_cursor=f"{_NAMED}{items[-1].asked_at}:{items[-1].id}" if is_full else None)


def _shown(caller: Access, interrupt: Interrupt, user_id: str, session_id: str) -> Approval:
    origin = {"node_id": interrupt.node_id, "user_id": user_id, "session_id": session_id}
    may_read = caller.user_id in (None, user_id)
    return Approval(**jsonable(interrupt) | jsonable(origin if may_read else dict.fromkeys(origin)))


@router.get("/{id}")
async def get_outcome(
    id: PathId,
    api: Api,
    caller: CallerAccess,
    listed: Listed,
    user: str | None = None,
    session: str | None = None,
) -> Outcome:
    """Whether an interrupt is still open, or how it was answered and by whom.

    Name its `user` and `session`. An approver names neither, and asks the server that listed it for them.
    """
    if (user is None) != (session is None):
        raise InvalidArgument("Give both user and session, or neither.")
    if user is not None and session is not None:
        caller.narrow(user)
        key: SessionKey | None = api.app.key(user, session)
    else:
        approval = await find_approval(api.app, id)
        key = approval.key if approval else listed.session_of(id)
    if key and (found := await find_outcome(api.sessions, key, id)):
        person = caller.person()
        if person is None or person.user_id == key.user_id or person.may_answer(found.interrupt, key.user_id):
            return found.outcome
    raise HTTPException(404, f"There is no open or recent interrupt {id!r:.130} that you may see.")


@router.post("/{id}", status_code=202, response_model=Accepted)
async def answer_approval(
    id: PathId, body: ApprovalAnswer, api: Api, caller: CallerAccess
) -> Accepted | Response:
    """Answer an interrupt that names approvers. The run goes on, and the reply tells nothing of it."""
    person = caller.person(body.stated_caller())
    try:
        return await _answer(api, id, body.answer, person)
    except PlaitError as error:
        return refusal_for(error, None if caller.user_id is None else _DISCREET)


async def _answer(api: Backend, id: str, data: dict[str, Any], person: Caller | None) -> Accepted | Response:
    approval = await find_approval(api.app, id)
    if approval is None:
        raise HTTPException(
            404,
            f"There is no open interrupt {id!r:.130} that names approvers. {_NOT_OPEN} "
            "One that names none is answered at its session's /runs.",
        )
    key, interrupt = approval
    if person is None:
        raise HTTPException(403, "Only this interrupt's approvers may answer it. Say who answers, with by.")
    if not person.may_answer(interrupt, key.user_id):
        raise HTTPException(
            403,
            f"{person.user_id!r} is not one of this interrupt's approvers. A role doesn't count for the "
            "session's own user. The run keeps waiting.",
        )
    # The run checks this again, but its error is one that an approver is not shown.
    try:
        if interrupt.response_schema is not None:
            Schema(interrupt.response_schema).validate(data)
    except Mismatch as error:
        return refusal(409, f"The answer to {id} doesn't fit its schema: {error}")
    message = answer({id: data}, by=person)
    await api.dispatcher.submit(Submission(user_id=key.user_id, session_id=key.session_id, message=message))
    return Accepted()
