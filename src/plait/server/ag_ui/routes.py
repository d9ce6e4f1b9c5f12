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
from plait.server.ag_ui.events import Translator
from plait.server.ag_ui.interrupts import answers_in, cancelled_ids, tool_results
from plait.server.ag_ui.state import SharedState
from plait.server.ag_ui.stopping import note_left
from plait.server.ag_ui.submissions import has_new_message, message_submission, open_interrupts
from plait.server.ag_ui.thread import RunAgentInput, Thread
from plait.server.backend import Api, Backend, Follow
from plait.server.permits import permit_of
from plait.server.problems import Problem, classify
from plait.server.runs import IdempotencyKey
from plait.server.streams import ALSO_STREAMS, EventStream, frame
from plait.server.tickets import StillQueued, submit
from plait.sessions.head import Head
from plait.workers.dispatch import Receipt, Ticket

router = APIRouter(tags=["ag-ui"])

Frames = AsyncGenerator[str, None]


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
    given = {call.tool_call_id for call, _ in tool_results(thread, interrupts)}
    reply = _Reply(api, inbox, Translator(thread, api.options.front_end, given), state)
    if (after := await inbox.receipt(idempotency_key)) is not None:
        return EventStream(reply.run(await follow(user, thread.id), Receipt(after)))

    answers, cancels = answers_in(thread, interrupts), bool(cancelled_ids(thread, interrupts))
    if answers:
        submission = Submission(user_id=user, session_id=thread.id, message=answer(answers, by=by))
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
        if not answers or isinstance(error, NotAnApprover):
            raise
        return EventStream(reply.refusal(error))
    return EventStream(reply.run(follower, ticket))


class _Reply:
    """The frames that answer one request."""

    def __init__(self, api: Backend, inbox: Inbox, translator: Translator, state: SharedState) -> None:
        self._api, self._inbox, self._translator, self._state = api, inbox, translator, state

    async def run(self, follower: Follower, ticket: Ticket) -> Frames:
        translator, state = self._translator, self._state
        # Where the run began, for as long as the client has not been told how it ended.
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
            still_open = open_interrupts(await self._inbox.look()) if result.interrupts else {}
            ending = _encoded([*await state.changes(), *translator.end(result, [*still_open.values()])])
            unfinished = None
            yield ending
        except StillQueued:
            yield _encoded(translator.deferred("queued", {}))
        except PlaitError as error:
            yield _error_frame(classify(error)[1])
        finally:
            if unfinished is not None:
                await note_left(self._api, self._inbox.key, unfinished)

    async def nothing_to_run(self) -> Frames:
        """The request only cancelled. The session may have gone on to other interrupts meanwhile."""
        translator, still_open = self._translator, [*open_interrupts(await self._inbox.look()).values()]
        cancelled = [translator.finished(core.RunFinishedCancelledOutcome())]
        ending = translator.paused(still_open) if still_open else cancelled
        yield _encoded([translator.started(), *await self._state.changes(), *ending])

    async def refusal(self, error: PlaitError) -> Frames:
        """The specification has a wrong answer refused in the stream."""
        yield _encoded([self._translator.started()]) + _error_frame(classify(error)[1])


def _error_frame(problem: Problem) -> str:
    return _encoded([core.RunErrorEvent(message=problem.detail, code=problem.code)])


def _encoded(events: Iterable[core.BaseEvent]) -> str:
    return "".join(frame(event.model_dump(mode="json", by_alias=True)) for event in events)
