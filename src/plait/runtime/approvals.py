"""Finding the interrupts that name a person, or one of their roles, by an index."""

from typing import NamedTuple

from plait.runtime.app import App
from plait.runtime.request import ROLE, Caller
from plait.sessions.head import Head, OpenInterrupt
from plait.sessions.marks import approver_index, interrupt_index, marked_interrupt
from plait.storage.base import Mark, SessionKey
from plait.storage.cursors import MarkPosition


class Approval(NamedTuple):
    key: SessionKey
    interrupt: OpenInterrupt


async def approvals_for(
    app: App, caller: Caller, limit: int, after: tuple[float, str] | None
) -> list[Approval]:
    """The oldest open interrupts that `caller` may answer, after the one with this `asked_at` and id."""
    found: dict[str, Approval] = {}
    for approver in [caller.user_id, *(ROLE + role for role in caller.roles)]:
        for approval in await _oldest(app, caller, approver_index(approver), limit, after):
            found[approval.interrupt.id] = approval
    return sorted(found.values(), key=lambda each: (each.interrupt.asked_at, each.interrupt.id))[:limit]


async def _oldest(
    app: App, caller: Caller, index: str, limit: int, after: tuple[float, str] | None
) -> list[Approval]:
    """The first `limit` of one index, and any asked at the same time as the last: the index doesn't order by id."""
    found: list[Approval] = []
    cursor = MarkPosition(after[0], -1, "").cursor() if after else None
    while True:
        # One more at each end: the last of the page before, and the one that shows this page to be whole.
        marks, cursor = await app.storage.marked(app.name, index, limit=limit + 2, cursor=cursor)
        for mark in marks:
            if len(found) >= limit and mark.at > found[-1].interrupt.asked_at:
                return found
            if after and (mark.at, marked_interrupt(mark.name)) <= after:
                continue
            approval = await _load(app, mark)
            if approval and caller.may_answer(approval.interrupt, mark.key.user_id):
                found.append(approval)
        if cursor is None:
            return found


async def find_approval(app: App, interrupt_id: str) -> Approval | None:
    """The open interrupt with this id, if it names approvers."""
    marks, _ = await app.storage.marked(app.name, interrupt_index(interrupt_id), limit=1)
    return await _load(app, marks[0]) if marks else None


async def _load(app: App, mark: Mark) -> Approval | None:
    row = await app.storage.read(mark.key)
    stored = row and Head.load(row.head).questions.get(marked_interrupt(mark.name))
    return Approval(mark.key, OpenInterrupt.load(stored)) if stored else None
