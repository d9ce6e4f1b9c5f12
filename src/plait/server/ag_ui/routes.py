"""The route that takes an AG-UI request, and streams its run."""

from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from dataclasses import replace

from ag_ui import core
from fastapi import APIRouter, Request

from plait.errors import NotAnApprover, PlaitError, ResumeError
from plait.runners import answer
from plait.runtime.following import Follower
from plait.runtime.inbox import Inbox
from plait.runtime.request import Submission
from plait.server.access import CallerAccess, PathId
from plait.server.ag_ui.delivery import note_left, note_shown
from plait.server.ag_ui.events import Translator
from plait.server.ag_ui.interrupts import answers_in, cancelled_ids, tool_results
from plait.server.ag_ui.state import SharedState
from plait.server.ag_ui.submissions import (
    has_new_message,
    lacks_interrupts,
    message_submission,
    open_interrupts,
    retry_key,
)
from plait.server.ag_ui.thread import RunAgentInput, Thread
from plait.server.backend import Api, Backend, Follow
from plait.server.outcomes import find_outcome
from plait.server.permits import permit_of
from plait.server.problems import Problem, classify
from plait.server.runs import IdempotencyKey
from plait.server.streams import ALSO_STREAMS, EventStream, frame
from plait.server.tickets import StillQueued, submit
from plait.sessions.head import Head, OpenInterrupt
from plait.storage.base import SessionKey
from plait.workers.dispatch import Receipt, Ticket

router = APIRouter(tags=["ag-ui"])

Frames = AsyncGenerator[str, None]

_ANSWER_FIRST = (
    "The message was not run, since the thread is paused. Answer its interrupts, and send it again."
)


@router.post("/users/{user}/ag-ui", response_model=None, responses=ALSO_STREAMS)
async def run_ag_ui(
    user: PathId,
    body: RunAgentInput,
    api: Api,
    caller: CallerAccess,
    follow: Follow,
    request: Request,
    idempotency_key: IdempotencyKey = None,
) -> EventStream:
    """Run the last user message of an AG-UI thread, or answer its interrupts and the calls of its tools."""
    if permit := permit_of(request):
        permit.error_frame = _error_frame
    thread = Thread(body, request, api.options.front_end)
    by, inbox = caller.person(thread.options.stated_caller()), api.app.inbox(user, thread.id)
    pending, state = await inbox.look(), SharedState(api, inbox.key, thread.resent)
    interrupts, edits = open_interrupts(pending), await state.edits(pending.head if pending else Head())
    given = {call.id: call.tool_call_id for call, _ in tool_results(thread, interrupts)}
    reply = _Reply(api, inbox, Translator(thread, api.options.front_end, set(given.values())), state)
    if idempotency_key is None:
        idempotency_key = await retry_key(inbox, thread)
    if (after := await inbox.receipt(idempotency_key)) is not None:
        return EventStream(reply.run(await follow(user, thread.id), Receipt(after)))

    answers, cancels = answers_in(thread, interrupts), bool(cancelled_ids(thread, interrupts))
    if answers:
        submission = Submission(
            user_id=user, session_id=thread.id, message=answer(answers, by=by), tool_results=frozenset(given)
        )
    elif await lacks_interrupts(api, thread, pending):
        return EventStream(reply.nothing_to_run(refuses_message=thread.last_message is not None))
    elif thread.resume and not await has_new_message(api, inbox.key, thread, pending):
        if cancels:
            await api.dispatcher.cancel(user, thread.id)
        return EventStream(reply.nothing_to_run())
    else:
        submission = await message_submission(api, inbox.key, thread, pending, edits)
        if cancels:
            submission = replace(submission, abandon=True, if_busy="refuse")
    follower = await follow(user, thread.id)
    try:
        ticket = await submit(api, replace(submission, idempotency_key=idempotency_key))
    except ResumeError as error:
        closed = [id for id in answers if id not in interrupts]
        if not answers or isinstance(error, NotAnApprover) or await _was_answered(api, inbox.key, closed):
            raise
        return EventStream(reply.refusal(error))
    return EventStream(reply.run(follower, ticket))


async def _was_answered(api: Backend, key: SessionKey, closed: list[str]) -> bool:
    """Whether the first of these interrupts has had its answer. A second one is a conflict, and not a wrong answer."""
    found = await find_outcome(api.sessions, key, closed[0]) if closed else None
    return bool(found and found.outcome.status == "answered")


class _Reply:
    """The frames that answer one request."""

    def __init__(self, api: Backend, inbox: Inbox, translator: Translator, state: SharedState) -> None:
        self._api, self._inbox, self._translator, self._state = api, inbox, translator, state

    async def run(self, follower: Follower, ticket: Ticket) -> Frames:
        translator, state = self._translator, self._state
        # Where the run began, for as long as it is the client that would be leaving it.
        unfinished = ticket.after if isinstance(ticket, Receipt) else None
        try:
            yield _encoded([translator.started()])
            unfinished = await ticket.began()
            if text := _encoded(await state.changes()):
                yield text
            async with aclosing(follower.run(unfinished)) as events:
                async for event in events:
                    if text := _encoded([*translator.translate(event), *await state.after(event)]):
                        yield text
            result = follower.result
            changes = await state.changes()
            # A blocked message leaves a paused turn as it was.
            still_open = await self._to_show() if result.interrupts or result.status == "blocked" else []
            ending = _encoded([*changes, *translator.end(result, still_open)])
            unfinished = None
            yield ending
        except StillQueued:
            yield _encoded(translator.deferred("queued", {}))
        except PlaitError as error:
            # The server broke off, so nobody has asked for the run to be replaced.
            unfinished = None
            yield _error_frame(classify(error)[1])
        finally:
            if unfinished is not None:
                await note_left(self._api, self._inbox.key, unfinished)

    async def nothing_to_run(self, *, refuses_message: bool = False) -> Frames:
        """Only the interrupts that are open, or else that the turn was cancelled."""
        translator = self._translator
        events = [translator.started(), *await self._state.changes()]
        if refuses_message:
            events.append(core.CustomEvent(name="refused", value=_ANSWER_FIRST))
        still_open = await self._to_show()
        cancelled = [translator.finished(core.RunFinishedCancelledOutcome())]
        yield _encoded([*events, *(translator.paused(still_open) if still_open else cancelled)])

    async def refusal(self, error: PlaitError) -> Frames:
        """The specification has a wrong answer refused in the stream."""
        yield _encoded([self._translator.started()]) + _error_frame(classify(error)[1])

    async def _to_show(self) -> list[OpenInterrupt]:
        """The open interrupts, which count as shown from now on."""
        if interrupts := open_interrupts(await self._inbox.look()):
            await note_shown(self._api, self._inbox.key, interrupts)
        return list(interrupts.values())


def _error_frame(problem: Problem) -> str:
    return _encoded([core.RunErrorEvent(message=problem.detail, code=problem.code)])


def _encoded(events: Iterable[core.BaseEvent]) -> str:
    return "".join(frame(event.model_dump(mode="json", by_alias=True)) for event in events)
