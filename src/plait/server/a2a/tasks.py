"""Reading tasks from sessions. Nothing is stored for A2A: a task's id says where its turn begins."""

import re
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from a2a import types
from a2a.types import TaskState
from a2a.utils.errors import TaskNotFoundError

from plait.errors import InvalidArgument
from plait.events import USER, Event
from plait.server.a2a.parts import data_part, parts_of, question_parts, text_part
from plait.server.backend import Backend
from plait.server.disclosure import FOR_A_PERSON, failure
from plait.sessions import Session

# The event's id keeps a task from being found in a later session that has the same id.
_TASK_ID = re.compile(r"([1-9][0-9]{0,8})\.([0-9a-f]+)\.(.+)", re.DOTALL)
_PAGE = 50
# A turn may hold a whole conversation, as a loop of interrupts. So only this many of its last events are read.
_RECENT = 50
_ENDS = {
    "completed": TaskState.TASK_STATE_COMPLETED,
    "blocked": TaskState.TASK_STATE_REJECTED,
    "cancelled": TaskState.TASK_STATE_CANCELED,
    "failed": TaskState.TASK_STATE_FAILED,
}


@dataclass(frozen=True, slots=True)
class Turn:
    """A turn of a session, known by its first event."""

    session_id: str
    first: Event

    @property
    def task_id(self) -> str:
        return f"{self.first.seq}.{self.first.id}.{self.session_id}"

    @property
    def after(self) -> int:
        """The `seq` of the last event before this turn."""
        return (self.first.seq or 1) - 1

    def has(self, event: Event) -> bool:
        return event.invocation_id == self.first.invocation_id

    def is_replaced_by(self, event: Event) -> bool:
        return event.author == USER and not self.has(event)

    def message(
        self,
        id: str,
        parts: list[types.Part],
        *,
        by_user: bool = False,
        metadata: dict[str, Any] | None = None,
    ) -> types.Message:
        return types.Message(
            message_id=id,
            task_id=self.task_id,
            context_id=self.session_id,
            role=types.Role.ROLE_USER if by_user else types.Role.ROLE_AGENT,
            parts=parts,
            metadata=metadata,
        )

    def status(
        self, state: TaskState, event: Event, message: types.Message | None = None
    ) -> types.TaskStatus:
        status = types.TaskStatus(state=state, message=message)
        status.timestamp.FromMilliseconds(int(event.timestamp * 1000))
        return status


class Tasks:
    """One user's tasks."""

    def __init__(self, api: Backend, user_id: str) -> None:
        self._api, self._user_id = api, user_id

    async def find(self, task_id: str) -> Turn:
        if match := _TASK_ID.fullmatch(task_id):
            try:
                found = await self._events(match[3], int(match[1]) - 1, 1)
            except InvalidArgument:
                found = []
            if found and found[0].id == match[2]:
                return Turn(match[3], found[0])
        raise TaskNotFoundError(f"There is no task {task_id!r:.200}.")

    async def beginning_after(self, session_id: str, after: int) -> Turn:
        for event in await self._events(session_id, after, 1):
            return Turn(session_id, event)
        raise TaskNotFoundError(f"The context {session_id!r} was deleted.")

    async def turns(self, session: Session, before: int | None = None) -> AsyncIterator[Turn]:
        """The turns whose first event is at or before the `seq` `before`, latest first."""
        last = session.event_count if before is None else min(before, session.event_count)
        while last > 0:
            # One more, to see what comes before the page's first event.
            after = max(last - _PAGE - 1, 0)
            events = await self._events(session.id, after, last - after)
            for index in reversed(range(1 if after else 0, len(events))):
                if _begins_turn(events[index], events[index - 1] if index else None):
                    yield Turn(session.id, events[index])
            last = after + 1 if after else 0

    async def read(self, turn: Turn) -> tuple[types.Task, Session]:
        """The task as it stands, and its session at that moment."""
        session = await self._api.session(self._user_id, turn.session_id)
        task = types.Task(id=turn.task_id, context_id=turn.session_id)
        events = [turn.first, *await self._recent_events(turn, session)]
        for event in events:
            if event.author == USER and (parts := parts_of(event.content)):
                task.history.append(turn.message(event.id, parts, by_user=True))
        last = events[-1]
        state, parts = _state(last, session)
        if state == TaskState.TASK_STATE_INPUT_REQUIRED and not self._api.options.agents_may_answer:
            parts.append(text_part(FOR_A_PERSON))
        task.status.CopyFrom(turn.status(state, last, turn.message(last.id, parts) if parts else None))
        if last.outcome == "completed" and (answer := parts_of(last.content)):
            about = {"truncated": True} if last.interrupted else None
            task.artifacts.add(artifact_id=last.id, name="answer", parts=answer, metadata=about)
        return task, session

    async def _recent_events(self, turn: Turn, session: Session) -> deque[Event]:
        """The turn's last events, without its first. Only the session's latest turn has a known end to read from."""
        second, count = turn.after + 1, session.event_count
        recent: deque[Event] = deque(maxlen=_RECENT)
        if turn.first.outcome == "blocked":
            return recent
        if session.invocation_id == turn.first.invocation_id and count - _RECENT > second:
            recent.extend(filter(turn.has, await self._events(turn.session_id, count - _RECENT, _RECENT)))
        if not recent:
            async for event in self._events_of(turn, second, count):
                recent.append(event)
        return recent

    async def _events_of(self, turn: Turn, start: int, count: int) -> AsyncIterator[Event]:
        for after in range(start, count, _PAGE):
            for event in await self._events(turn.session_id, after, min(_PAGE, count - after)):
                if turn.is_replaced_by(event):
                    return
                # Not the reply to a blocked message, which leaves a paused turn as it was.
                if turn.has(event):
                    yield event
                    if event.outcome in ("completed", "blocked"):
                        return

    async def _events(self, session_id: str, after: int, limit: int) -> list[Event]:
        ids = self._api.ids(self._user_id, session_id)
        return await self._api.sessions.get_events(**ids, after=after, limit=limit)


def _begins_turn(event: Event, previous: Event | None) -> bool:
    is_input = event.author == USER and not event.get_function_responses()
    is_new = previous is None or previous.invocation_id != event.invocation_id
    return is_new and (is_input or event.outcome == "blocked")


def _state(last: Event, session: Session) -> tuple[TaskState, list[types.Part]]:
    """The state of the turn whose latest event is `last`, and the parts of the message that explains it."""
    if last.outcome in _ENDS:
        why = parts_of(last.content) if last.outcome == "blocked" else []
        return _ENDS[last.outcome], [text_part(error)] if (error := failure(last)) else why
    if session.invocation_id != last.invocation_id:
        return TaskState.TASK_STATE_CANCELED, [text_part("A later message took this task's place.")]
    if session.status == "paused":
        parts = [part for interrupt in session.interrupts for part in question_parts(interrupt)]
        return TaskState.TASK_STATE_INPUT_REQUIRED, parts
    if session.status == "waiting":
        waits = data_part({"waits": session.waits, "wake_at": session.wake_at})
        return TaskState.TASK_STATE_WORKING, [text_part("The task waits for a time or a signal."), waits]
    return TaskState.TASK_STATE_WORKING, []
