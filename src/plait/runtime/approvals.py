"""Finding the interrupts that name a person, or one of their roles, by an index."""

from typing import NamedTuple

from plait.runtime.app import App
from plait.runtime.request import ROLE, Caller
from plait.sessions.head import Head, OpenInterrupt
from plait.sessions.marks import approver_index, interrupt_index, marked_interrupt
from plait.storage.base import Mark, SessionKey


class Approval(NamedTuple):
    key: SessionKey
    interrupt: OpenInterrupt


async def approvals_for(
    app: App, caller: Caller, limit: int, after: tuple[float, str] | None
) -> list[Approval]:
    """The oldest open interrupts that `caller` may answer, after the one with this `asked_at` and id."""
    found: dict[str, Approval] = {}
    for approver in [caller.user_id, *(ROLE + role for role in caller.roles)]:
        cursor, count = None, 0
        while count < limit:
            marks, cursor = await app.storage.marked(
                app.name, approver_index(approver), limit=limit, cursor=cursor
            )
            for mark in marks:
                if after and (mark.at, marked_interrupt(mark.name)) <= after:
                    continue
                if (approval := await _load(app, mark)) and caller.may_answer(
                    approval.interrupt, mark.key.user_id
                ):
                    found[approval.interrupt.id] = approval
                    count += 1
            if cursor is None:
                break
    return sorted(found.values(), key=lambda each: (each.interrupt.asked_at, each.interrupt.id))[:limit]


async def find_approval(app: App, interrupt_id: str) -> Approval | None:
    """The open interrupt with this id, if it names approvers."""
    marks, _ = await app.storage.marked(app.name, interrupt_index(interrupt_id), limit=1)
    return await _load(app, marks[0]) if marks else None


async def _load(app: App, mark: Mark) -> Approval | None:
    row = await app.storage.read(mark.key)
    stored = row and Head.load(row.head).questions.get(marked_interrupt(mark.name))
    return Approval(mark.key, OpenInterrupt.load(stored)) if stored else None
