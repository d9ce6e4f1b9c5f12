"""A2A's methods, on the server's own way to start and follow runs.

The SDK's default handler is not used: it keeps tasks in a store of its own, and running ones in its process.
"""

import hashlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import replace
from typing import NoReturn

from a2a import types
from a2a.server.context import ServerCallContext
from a2a.server.events import Event as Update
from a2a.server.request_handlers.request_handler import RequestHandler
from a2a.types import TaskState
from a2a.utils import errors
from a2a.utils.constants import TERMINAL_TASK_STATES
from a2a.utils.proto_utils import validate_proto_required_fields
from a2a.utils.task import apply_history_length, validate_history_length

from plait.errors import InvalidArgument, PlaitError, ResumeError, SessionBusy, SessionNotFound
from plait.runners import Caller, answer
from plait.runtime.following import Follower
from plait.runtime.request import Submission
from plait.server.a2a.listing import list_tasks
from plait.server.a2a.parts import answers_of, content_of
from plait.server.a2a.tasks import Tasks, Turn
from plait.server.a2a.updates import updates
from plait.server.backend import Backend
from plait.server.disclosure import FOR_A_PERSON
from plait.server.problems import classify
from plait.workers.dispatch import Receipt, Ticket


class Handler(RequestHandler):
    """Serves one request, which the gate has let in for `user_id`. `person` is who gives its answers."""

    def __init__(
        self,
        api: Backend,
        user_id: str,
        person: Caller | None,
        follow: Callable[[str, str], Awaitable[Follower]],
    ) -> None:
        self._api, self._user_id, self._person, self._follow = api, user_id, person, follow
        self._tasks = Tasks(api, user_id)

    async def on_message_send(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> types.Task:
        with _as_a2a_errors():
            turn, follower, ticket = await self._submit(params)
            if not params.configuration.return_immediately:
                async for _ in updates(self._tasks, turn, follower, await ticket.began()):
                    pass
            task, _session = await self._tasks.read(turn)
            return apply_history_length(task, params.configuration)

    async def on_message_send_stream(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Update, None]:
        with _as_a2a_errors():
            turn, follower, ticket = await self._submit(params)
            task, _ = await self._tasks.read(turn)
            # However far the run has got, the stream tells it from its beginning.
            task.ClearField("artifacts")
            task.status.CopyFrom(turn.status(TaskState.TASK_STATE_WORKING, turn.first))
            yield apply_history_length(task, params.configuration)
            async with aclosing(updates(self._tasks, turn, follower, await ticket.began())) as stream:
                async for update in stream:
                    yield update

    async def on_subscribe_to_task(
        self, params: types.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Update, None]:
        with _as_a2a_errors():
            turn = await self._tasks.find(params.id)
            follower = await self._follow(self._user_id, turn.session_id)
            task, session = await self._tasks.read(turn)
            if task.status.state in TERMINAL_TASK_STATES:
                raise errors.UnsupportedOperationError("This task has ended. GetTask has its result.")
            yield task
            async with aclosing(updates(self._tasks, turn, follower, session.event_count)) as stream:
                async for update in stream:
                    yield update

    async def on_get_task(self, params: types.GetTaskRequest, context: ServerCallContext) -> types.Task:
        with _as_a2a_errors():
            validate_history_length(params)
            task, _ = await self._tasks.read(await self._tasks.find(params.id))
            return apply_history_length(task, params)

    async def on_list_tasks(
        self, params: types.ListTasksRequest, context: ServerCallContext
    ) -> types.ListTasksResponse:
        with _as_a2a_errors():
            return await list_tasks(self._api, self._user_id, params)

    async def on_cancel_task(self, params: types.CancelTaskRequest, context: ServerCallContext) -> types.Task:
        with _as_a2a_errors():
            turn = await self._tasks.find(params.id)
            task, _ = await self._tasks.read(turn)
            if task.status.state not in TERMINAL_TASK_STATES:
                await self._api.dispatcher.cancel(self._user_id, turn.session_id)
                task, _ = await self._tasks.read(turn)
            if task.status.state != TaskState.TASK_STATE_CANCELED:
                raise errors.TaskNotCancelableError("This task has ended. GetTask has its result.")
            return task

    async def on_get_extended_agent_card(self, params: object, context: ServerCallContext) -> NoReturn:
        raise errors.UnsupportedOperationError("This agent has no extended card.")

    async def _refuse_push(self, params: object, context: ServerCallContext) -> NoReturn:
        raise errors.PushNotificationNotSupportedError

    on_create_task_push_notification_config = on_get_task_push_notification_config = _refuse_push
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _refuse_push

    async def _submit(self, params: types.SendMessageRequest) -> tuple[Turn, Follower, Ticket]:
        """Begin a task or answer one."""
        validate_proto_required_fields(params)
        validate_history_length(params.configuration)
        if params.configuration.HasField("task_push_notification_config"):
            raise errors.PushNotificationNotSupportedError
        message = params.message
        # Of the whole message, so that a client that reuses an id doesn't get the reply to another message.
        key = hashlib.sha256(message.SerializeToString(deterministic=True)).hexdigest()
        submission = Submission(
            user_id=self._user_id, session_id=message.context_id or key[:24], idempotency_key=key
        )
        return await (self._answer if message.task_id else self._begin)(message, submission)

    async def _begin(self, message: types.Message, submission: Submission) -> tuple[Turn, Follower, Ticket]:
        session_id = submission.session_id
        follower = await self._follow(self._user_id, session_id)
        try:
            ticket = await self._api.dispatcher.submit(replace(submission, message=content_of(message)))
        except (ResumeError, SessionBusy) as error:
            pending = await self._api.app.inbox(self._user_id, session_id).look()
            if not (pending and pending.is_busy and pending.head.message_seq):
                raise
            other = await self._tasks.beginning_after(session_id, pending.head.message_seq - 1)
            raise errors.UnsupportedOperationError(
                f"This context has an open task, {other.task_id!r}. Answer it with that taskId, wait for it, "
                "cancel it, or use another context.",
                {"code": classify(error)[1].code, "task_id": other.task_id},
            ) from error
        after = await ticket.began()
        return await self._tasks.beginning_after(session_id, after), follower, Receipt(after)

    async def _answer(self, message: types.Message, submission: Submission) -> tuple[Turn, Follower, Ticket]:
        turn = await self._tasks.find(message.task_id)
        if message.context_id not in ("", turn.session_id):
            raise InvalidArgument(f"This task is in the context {turn.session_id!r}, not the one given.")
        follower = await self._follow(self._user_id, turn.session_id)
        task, session = await self._tasks.read(turn)
        # After the task was read, so that a repeat of the answer that moved it on is known as one.
        inbox = self._api.app.inbox(self._user_id, turn.session_id)
        if (after := await inbox.receipt(submission.idempotency_key)) is not None:
            return turn, follower, Receipt(after)
        if task.status.state in TERMINAL_TASK_STATES or not session.interrupts:
            raise errors.UnsupportedOperationError(
                f"This task is in {TaskState.Name(task.status.state)}, and waits for no answer. "
                "To begin another in its context, send the contextId without a taskId."
            )
        if not self._api.options.agents_may_answer:
            raise errors.UnsupportedOperationError(f"{FOR_A_PERSON} SubscribeToTask waits for that.")
        answers = answer(answers_of(message, session), by=self._person)
        ticket = await self._api.dispatcher.submit(
            replace(submission, session_id=session.id, message=answers)
        )
        return turn, follower, ticket


@contextmanager
def _as_a2a_errors() -> Iterator[None]:
    try:
        yield
    except PlaitError as error:
        status, problem = classify(error)
        kind: type[errors.A2AError] = errors.InternalError
        if isinstance(error, SessionNotFound):
            kind = errors.TaskNotFoundError
        elif isinstance(error, SessionBusy):
            kind = errors.UnsupportedOperationError
        elif status < 429:
            kind = errors.InvalidParamsError
        raise kind(problem.detail, {"code": problem.code}) from error
