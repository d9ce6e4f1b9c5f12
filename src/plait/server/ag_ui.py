"""The AG-UI endpoint: a thread is a session, and a run is a run."""

import base64
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from ag_ui import core
from fastapi import APIRouter, Request
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError

from plait.agents.history import input_text
from plait.errors import InvalidArgument, PlaitError, ResumeError
from plait.events import USER
from plait.limits import MAX_MESSAGE_PARTS
from plait.runners import answer
from plait.runtime.following import Follower
from plait.runtime.request import IfBusy, Submission
from plait.server.access import CallerAccess, PathId
from plait.server.ag_ui_events import Translator
from plait.server.backend import Api, Backend, Follow
from plait.server.bodies import Answering
from plait.server.permits import permit_of
from plait.server.problems import classify
from plait.server.runs import IdempotencyKey
from plait.server.streams import ALSO_STREAMS, EventStream, frame
from plait.server.tickets import StillQueued, submit
from plait.sessions import Session
from plait.types import Content, Part, as_content
from plait.workers.dispatch import Ticket

router = APIRouter(tags=["ag-ui"])

_PAGE = 100


class _Forwarded(Answering):
    """What is read of `forwardedProps.plait`."""

    if_busy: IfBusy = "refuse"

    @classmethod
    def of(cls, body: core.RunAgentInput) -> "_Forwarded":
        props = body.forwarded_props
        try:
            return cls.model_validate(props.get("plait", {}) if isinstance(props, dict) else {})
        except ValidationError as error:
            faults = [
                {**fault, "loc": ("forwardedProps", "plait", *fault["loc"])} for fault in error.errors()
            ]
            raise RequestValidationError(faults) from None


@router.post("/users/{user}/ag-ui", response_model=None, responses=ALSO_STREAMS)
async def run_ag_ui(
    user: PathId,
    body: core.RunAgentInput,
    api: Api,
    caller: CallerAccess,
    follow: Follow,
    request: Request,
    idempotency_key: IdempotencyKey = None,
) -> EventStream:
    """Run the last user message of an AG-UI thread, or answer its interrupts with `resume`."""
    if permit := permit_of(request):
        permit.error_frame = lambda why: _encoded([core.RunErrorEvent(message=why.detail, code=why.code)])
    session, entries = body.thread_id, body.resume or []
    if len(entries) > MAX_MESSAGE_PARTS:
        raise InvalidArgument(f"resume may have at most {MAX_MESSAGE_PARTS:,} entries. Send them in batches.")
    if len({entry.interrupt_id for entry in entries}) < len(entries):
        raise InvalidArgument("resume names an interrupt twice. Give one entry for each.")
    options = _Forwarded.of(body)
    by = caller.person(options.stated_caller())
    declined = any(entry.status == "cancelled" for entry in entries)
    if entries and not declined:
        message: Content | None = answer(
            {entry.interrupt_id: _answer(entry.payload) for entry in entries}, by=by
        )
    else:
        message = _last_message(body)
    if declined:
        paused = await api.session(user, session)
        if closed := {entry.interrupt_id for entry in entries} - {each.id for each in paused.interrupts}:
            raise ResumeError(f"Session {session!r} has no open interrupt {min(closed)!r}.")
        # A client sends the whole thread, so its last message may be the one that began the paused turn.
        if message is None or input_text(message) == await _latest_input(api, paused):
            await api.dispatcher.cancel(user, session)
            return EventStream(_frames(body, None))
    if message is None:
        raise InvalidArgument("The last of the messages must be a user's, unless resume answers interrupts.")
    follower = await follow(user, session)
    submission = Submission(
        user_id=user,
        session_id=session,
        message=message,
        abandon=declined,
        if_busy="refuse" if entries else options.if_busy,
        idempotency_key=idempotency_key,
    )
    return EventStream(_frames(body, (follower, await submit(api, submission))))


async def _frames(body: core.RunAgentInput, run: tuple[Follower, Ticket] | None) -> AsyncGenerator[str, None]:
    translator = Translator(body)
    yield _encoded([translator.started()])
    if run is None:
        yield _encoded([translator.finished(core.RunFinishedCancelledOutcome())])
        return
    follower, ticket = run
    try:
        async with aclosing(follower.run(await ticket.began())) as events:
            async for event in events:
                if text := _encoded(list(translator.translate(event))):
                    yield text
        yield _encoded(list(translator.end(follower.result)))
    except StillQueued:
        yield _encoded(list(translator.deferred("queued", {})))
    except PlaitError as error:
        _, problem = classify(error)
        yield _encoded([core.RunErrorEvent(message=problem.detail, code=problem.code)])


def _encoded(events: list[core.BaseEvent]) -> str:
    return "".join(frame(event.model_dump(mode="json", by_alias=True)) for event in events)


def _answer(payload: Any) -> dict[str, Any]:
    return payload if isinstance(payload, dict) else {} if payload is None else {"value": payload}


async def _latest_input(api: Backend, session: Session) -> str | None:
    """From the events, since a node may have changed it in the state."""
    ids = api.ids(session.user_id, session.id)
    for after in reversed(range(0, session.event_count, _PAGE)):
        for event in reversed(await api.sessions.get_events(**ids, after=after, limit=_PAGE)):
            # A steering message counts too: it is the last one in the client's thread.
            if event.author == USER and event.content and not event.get_function_responses():
                return input_text(event.content)
    return None


def _last_message(body: core.RunAgentInput) -> Content | None:
    last = body.messages[-1] if body.messages else None
    if not isinstance(last, core.UserMessage) or not last.content:
        return None
    if isinstance(last.content, str):
        return as_content(last.content)
    return Content(role="user", parts=list(map(_part, last.content)))


def _part(part: Any) -> Part:
    if isinstance(part, core.TextPart):
        return Part(text=part.text)
    source = part.source
    if isinstance(source, core.UrlSource):
        try:
            return Part.from_uri(source.value, source.mime_type)
        except ValueError:
            raise InvalidArgument("The address of an attached file is not a URL.") from None
    if not isinstance(source, core.DataSource):
        raise InvalidArgument("Attach a file as data or by its URL, not by a provider's id.")
    try:
        return Part.from_bytes(base64.b64decode(source.value, validate=True), source.mime_type)
    except ValueError:
        raise InvalidArgument("The data of an attached file is not base64.") from None
