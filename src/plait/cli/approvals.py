"""`plait approvals`."""

from typing import TYPE_CHECKING, Annotated

import typer

from plait.cli import stores
from plait.cli.options import DEFAULT_DB, Cursor, Db, InApp, Json, Limit, OfUser, Role
from plait.cli.output import local_time, note, note_next_page, show, show_json

if TYPE_CHECKING:
    from plait.events import Interrupt
    from plait.sessions import Session, SessionService


def approvals(
    approver: Annotated[
        str | None, typer.Option("--for", metavar="ID", help="Only those that name this person, or a --role.")
    ] = None,
    role: Role = None,
    limit: Limit = 20,
    cursor: Cursor = None,
    user: OfUser = None,
    app: InApp = None,
    db: Db = DEFAULT_DB,
    as_json: Json = False,
) -> None:
    """Show the interrupts that wait for an answer."""
    from plait.cli import answers
    from plait.jsonable import jsonable
    from plait.runtime import text_answers

    person = answers.person(approver, role, "--for")
    waiting: list[tuple[Session, Interrupt]] = []

    async def collect(service: "SessionService") -> str | None:
        after = cursor
        while True:
            page = await service.list_sessions(
                app_name=app, user_id=user, waiting=True, limit=limit, cursor=after
            )
            waiting.extend(
                (session, question)
                for session in page
                for question in session.interrupts
                if person is None or person.may_answer(question, session.user_id)
            )
            if (after := page.next_cursor) is None or person is None or len(waiting) >= limit:
                return after

    next_cursor = stores.with_sessions(db, collect)
    if as_json:
        items = [{**stores.key_of(session), **jsonable(question)} for session, question in waiting]
        show_json({"approvals": items, "next_cursor": next_cursor})
        return
    for session, question in waiting:
        title, details = answers.heading(question)
        show(title, "bold yellow")
        for line in details:
            show(line)
        if options := text_answers.choices(question):
            show(f"  choices: {', '.join(map(text_answers.label, options))}")
        show(f"  app {session.app_name}, user {session.user_id}, session {session.id}", "dim")
        show(f"  interrupt {question.id}, since {local_time(question.asked_at)}\n", "dim")
    by = " --by ID [--role NAME]" if any(question.approvers for _, question in waiting) else ""
    note(
        f"To answer, run: plait resume FILE --session SESSION --interrupt ID --answer TEXT{by}"
        if waiting
        else "Nothing waits for an answer."
    )
    note_next_page(next_cursor)
