"""What became of an interrupt, read from its session's events."""

from collections import OrderedDict
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from plait.events import Interrupt, LongRunningEvent
from plait.jsonable import jsonable
from plait.sessions import SessionService
from plait.storage.base import SessionKey

# How far back from a session's end an interrupt is looked for, and in what steps.
_MAX_EVENTS = 2000
_PAGE = 50
_MAX_LISTED = 10_000


class Outcome(BaseModel):
    """An `expired` interrupt has its default as `answer`. `answered_by` is null if the answer named nobody."""

    status: Literal["open", "answered", "expired", "withdrawn"]
    answer: dict[str, Any] | None = None
    answered_by: str | None = None
    answered_at: float | None = None


class Found(NamedTuple):
    interrupt: Interrupt
    outcome: Outcome


class ListedInterrupts:
    """The sessions of the interrupts that this process last listed for approvers.

    An approver is never told the session, and an interrupt leaves the index when it is answered.
    """

    def __init__(self) -> None:
        self._sessions: OrderedDict[str, SessionKey] = OrderedDict()

    def add(self, interrupt_id: str, key: SessionKey) -> None:
        self._sessions[interrupt_id] = key
        self._sessions.move_to_end(interrupt_id)
        if len(self._sessions) > _MAX_LISTED:
            self._sessions.popitem(last=False)

    def session_of(self, interrupt_id: str) -> SessionKey | None:
        return self._sessions.get(interrupt_id)


async def find_outcome(sessions: SessionService, key: SessionKey, interrupt_id: str) -> Found | None:
    """The interrupt with its outcome, or `None` if it is neither open nor among the session's latest events."""
    session = await sessions.get_session(**key._asdict(), state=False, events=False)
    if session is None:
        return None
    for interrupt in session.interrupts:
        if interrupt.id == interrupt_id:
            return Found(interrupt, Outcome(status="open"))
    outcome, by_default = Outcome(status="withdrawn"), False
    for end in range(session.event_count, max(0, session.event_count - _MAX_EVENTS), -_PAGE):
        page = await sessions.get_events(**key._asdict(), after=max(0, end - _PAGE), limit=min(end, _PAGE))
        for event in reversed(page):
            if isinstance(event, LongRunningEvent):
                if event.interrupt.id == interrupt_id:
                    return Found(event.interrupt, outcome)
                continue
            by_default |= interrupt_id in (event.custom_metadata or {}).get("answered_by_default", ())
            for response in event.content.get_function_responses() if event.content else ():
                if response.id == interrupt_id:
                    outcome = Outcome(
                        status="expired" if by_default else "answered",
                        answer=jsonable(response.response),
                        answered_by=event.answered_by,
                        answered_at=event.timestamp,
                    )
    return None
