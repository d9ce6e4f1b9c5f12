"""How a session is found without a scan: by when it is due, by an interrupt's id, and by who may answer one."""

from plait.sessions.blobs import digest
from plait.sessions.head import Head

# The index of sessions that may have work, and the name of the mark that a session's head has in it. A queued
# message or a signal brings a mark of its own, since it is stored without the lease.
DUE = "due"


def interrupt_index(interrupt_id: str) -> str:
    return f"interrupt/{digest(interrupt_id)}"


def approver_index(approver: str) -> str:
    return f"approver/{digest(approver)}"


def marked_interrupt(mark_name: str) -> str:
    """The id of the interrupt that a mark in one of those two indexes stands for."""
    return mark_name.rpartition("/")[2]


def marks_for(head: Head, status: str) -> dict[str, tuple[str, float]]:
    """The marks that a session with this head and status must have."""
    marks: dict[str, tuple[str, float]] = {}
    for interrupt in head.open_interrupts():
        if interrupt.approvers:
            for index in interrupt_index(interrupt.id), *map(approver_index, interrupt.approvers):
                marks[f"{index}/{interrupt.id}"] = (index, interrupt.asked_at)
    # A running session is its holder's to look after, and is found as stalled if that one dies.
    if status != "running" and (due_at := head.due_at(has_queue=head.has_queue)) is not None:
        marks[DUE] = (DUE, due_at)
    return marks
