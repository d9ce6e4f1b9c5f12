"""`plait sessions`: look at, copy and delete what runs have stored."""

import re
import sys
from datetime import timedelta
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from plait.cli import stores
from plait.cli.options import DEFAULT_DB, Cursor, Db, InApp, Json, Limit, OfUser, SessionId
from plait.cli.output import brief, local_time, note, note_next_page, show, show_json, show_table, wait_text
from plait.cli.replay import recording_of
from plait.errors import InvalidArgument, suggest

if TYPE_CHECKING:
    from plait.sessions import Session, SessionService, SessionStatus

app = typer.Typer(help="Look at, copy and delete sessions.", no_args_is_help=True)

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_VALUE_WIDTH = 100
_EVENTS_SHOWN = 1000
_ITEMS_SHOWN = 50


class Status(StrEnum):
    NEW = "new"
    RUNNING = "running"
    PAUSED = "paused"
    WAITING = "waiting"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    BLOCKED = "blocked"
    STALLED = "stalled"
    FORKED = "forked"


@app.command("list")
def list_sessions(
    status: Annotated[Status | None, typer.Option(help="Only sessions with this status.")] = None,
    limit: Limit = 20,
    cursor: Cursor = None,
    user: OfUser = None,
    app: InApp = None,
    db: Db = DEFAULT_DB,
    as_json: Json = False,
) -> None:
    """Show sessions, latest first."""
    wanted = cast("SessionStatus | None", status and status.value)
    page = stores.with_sessions(
        db,
        lambda service: service.list_sessions(
            app_name=app, user_id=user, status=wanted, limit=limit, cursor=cursor
        ),
    )
    if as_json:
        show_json({"sessions": [stores.facts(session) for session in page], "next_cursor": page.next_cursor})
        return
    if page:
        show_table(
            ("SESSION", "APP", "USER", "STATUS", "UPDATED"),
            [(it.id, it.app_name, it.user_id, it.status, local_time(it.updated_at)) for it in page],
        )
    else:
        note("There are none on this page." if page.next_cursor else "There are no such sessions.")
    note_next_page(page.next_cursor)


@app.command("show")
def show_session(
    session: SessionId,
    limit: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            help=f"Only the last N events. Default: {_EVENTS_SHOWN:,}, or with --json all.",
        ),
    ] = None,
    before: Annotated[
        int | None, typer.Option(metavar="EVENT", min=1, help="Only events before this one.")
    ] = None,
    user: OfUser = None,
    app: InApp = None,
    db: Db = DEFAULT_DB,
    as_json: Json = False,
) -> None:
    """Show a session's conversation, state, open interrupts and waits."""

    async def read(service: "SessionService") -> "Session":
        key = await stores.find(service, session, app, user)
        found = await stores.read(service, key, state=True, max_items=None if as_json else _ITEMS_SHOWN)
        found.events = await service.get_events(
            **key,
            before=min(before or sys.maxsize, found.event_count + 1),
            limit=limit or (None if as_json else _EVENTS_SHOWN),
        )
        return found

    found = stores.with_sessions(db, read)
    if as_json:
        show_json(_as_json(found))
    else:
        _describe(found)
        if found.events and found.events[0].seq != 1:
            note(f"For earlier events, add: --before {found.events[0].seq}")


@app.command()
def history(
    session: SessionId,
    limit: Limit = 20,
    before: Annotated[
        int | None, typer.Option(metavar="STEP", min=1, help="Only steps before this one.")
    ] = None,
    changes: Annotated[
        bool,
        typer.Option("--changes", help="With --json, give what each step changed in place of its state."),
    ] = False,
    user: OfUser = None,
    app: InApp = None,
    db: Db = DEFAULT_DB,
    as_json: Json = False,
) -> None:
    """Show a session's steps, newest first. With --json, each has its state."""

    async def read(service: "SessionService") -> None:
        key = await stores.find(service, session, app, user)
        if as_json:
            get = service.get_changes if changes else service.get_history
            show_json({"steps": await get(**key, before=before, limit=limit)})
            return
        steps = await service.get_changes(**key, before=before, limit=limit, max_items=0)
        show_table(
            ("STEP", "TIME", "RAN", "NEXT", "CHANGED"),
            [
                (
                    it.number,
                    local_time(it.timestamp),
                    *(", ".join(x) or "-" for x in (it.ran, it.next, it.changed)),
                )
                for it in steps
            ],
        )
        if len(steps) == limit and steps[-1].number > 1:
            note(f"For more, add: --before {steps[-1].number}")

    stores.with_sessions(db, read)


@app.command()
def fork(
    session: SessionId,
    step: Annotated[
        int, typer.Option(metavar="N", help="The last step that the copy has, from its history.")
    ],
    edits: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="Replace a state key with JSON or text. Repeat it for several."
        ),
    ] = None,
    agent: Annotated[
        str | None,
        typer.Option(metavar="FILE[:NAME]", help="The agent whose state declares the types for --set."),
    ] = None,
    to: Annotated[str | None, typer.Option(metavar="ID", help="The copy's id. Default: a new one.")] = None,
    user: OfUser = None,
    app: InApp = None,
    db: Db = DEFAULT_DB,
    as_json: Json = False,
) -> None:
    """Copy a session as it was after a step, and print the copy's id."""
    from plait.cli.state_edits import declared_types, parse_edit, stored_types, typed_edits

    texts = dict(map(parse_edit, edits or ()))
    declared = declared_types(agent) if agent else None

    async def copy(service: "SessionService") -> "Session":
        key = await stores.find(service, session, app, user)
        steps = await service.get_history(**key, before=step + 1, limit=1, max_items=0) if texts else []
        known = steps[0].state if steps else {}
        # The type of a list depends on all of its items.
        for name in () if declared else texts.keys() & known.keys():
            known[name] = (await service.get_items(**key, key=name, step=steps[0].number, limit=None)).value
        state = typed_edits(texts, declared or stored_types(known))
        forked = await service.fork_session(**key, step=step, state=state, new_session_id=to, max_items=0)
        for name in () if declared else sorted(state.keys() - known.keys()):
            note(f"The state had no key {name!r}, so it was added. {suggest(name, known)}", "yellow")
        return forked

    forked = stores.with_sessions(db, copy)
    if as_json:
        show_json(stores.facts(forked))
    else:
        show(forked.id)
        note("'plait resume' takes the copy on from that step, and 'plait run' starts a new turn on it.")


@app.command()
def export(
    session: Annotated[str | None, typer.Argument(help="A session's id. Default: every session.")] = None,
    recording: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the session as a recording, for 'plait replay'."),
    ] = None,
    user: OfUser = None,
    app: InApp = None,
    db: Db = DEFAULT_DB,
) -> None:
    """Print sessions with their state and events, each as a line of JSON."""
    stores.require(db)
    if recording is not None:
        from plait.evals.replaying import describe_skipped

        if session is None:
            raise InvalidArgument("A recording is of one session. Give its id.")
        found = stores.with_sessions(db, lambda service: recording_of(service, session, app, user))
        found.save(recording)
        note(
            f"Wrote {recording}. Turns: {len(found)}. It holds the conversation, and any private notes in it."
        )
        for line in describe_skipped(found.skipped):
            note(line, "yellow")
        return

    async def write(service: "SessionService") -> None:
        if session is None:
            # Listed first: a session that is used meanwhile moves to a page that has been read.
            keys = [stores.key_of(found) async for found in stores.all_sessions(service, app, user)]
        else:
            keys = [await stores.find(service, session, app, user)]
        for key in keys:
            if stored := await service.get_session(**key):
                show_json(_as_json(stored))

    stores.with_sessions(db, write)


@app.command()
def delete(session: SessionId, user: OfUser = None, app: InApp = None, db: Db = DEFAULT_DB) -> None:
    """Delete a session with its events and history, for good."""

    async def remove(service: "SessionService") -> None:
        await service.delete_session(**await stores.find(service, session, app, user))

    stores.with_sessions(db, remove)
    show(f"Deleted session {session}.")


@app.command()
def prune(
    session: Annotated[str | None, typer.Argument(help="A session's id. Default: every session.")] = None,
    keep_steps: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Cut each history to its last N steps.")
    ] = None,
    idle_for: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Delete sessions unused for this long, such as 12h or 30d."),
    ] = None,
    user: OfUser = None,
    app: InApp = None,
    db: Db = DEFAULT_DB,
    as_json: Json = False,
) -> None:
    """Delete old steps and idle sessions. One that waits or runs is never deleted."""
    if keep_steps is None and idle_for is None:
        raise InvalidArgument("Say what to prune: --keep-steps, --idle-for, or both.")
    idle = None if idle_for is None else _duration(idle_for)
    stores.require(db)

    async def cut(service: "SessionService") -> None:
        scope: Any = {"app_name": app, "user_id": user}
        if session is not None:
            scope = await stores.find(service, session, app, user)
        pruned = await service.prune(**scope, keep_steps=keep_steps, idle_for=idle)
        if as_json:
            show_json(pruned)
        else:
            busy = f" In use, and so left alone: {pruned.busy:,}." if pruned.busy else ""
            show(f"Steps deleted: {pruned.steps:,}. Sessions deleted: {pruned.sessions:,}.{busy}")

    stores.with_sessions(db, cut)


def _as_json(session: "Session") -> dict[str, Any]:
    return {**stores.facts(session), "state": session.state, "events": session.events}


def _describe(session: "Session") -> None:
    from plait.cli.answers import heading
    from plait.sessions.keys import STATE_KEY_MESSAGES

    show(f"Session {session.id}", "bold")
    show(
        f"App {session.app_name}, user {session.user_id}: {session.status}, {local_time(session.updated_at)}"
    )
    if session.error:
        show(session.error, "red")
    _show_conversation(session)
    state = {key: value for key, value in session.state.items() if key != STATE_KEY_MESSAGES}
    cut = {key: f" (the last {_ITEMS_SHOWN} of {length:,})" for key, length in session.lengths.items()}
    if lines := [f"  {key}{cut.get(key, '')}: {brief(value, _VALUE_WIDTH)}" for key, value in state.items()]:
        show("\nState", "bold")
        show("\n".join(lines))
    if session.interrupts or session.waits:
        show("\nWaiting", "bold")
    for question in session.interrupts:
        show(f"  {question.id}  {heading(question)[0]}", "yellow")
    for wait in session.waits:
        show(f"  {wait_text(wait)}", "yellow")


def _show_conversation(session: "Session") -> None:
    said: set[tuple[str, str]] = set()
    speaker = None
    for event in session.events:
        text = (event.invocation_id, event.get_text())
        if not event.content or (event.is_final_response() and text in said):
            continue
        if event.author != "user":
            said.add(text)
        lines = [event.get_text().strip()] if event.get_text().strip() else []
        for part in event.content.parts:
            if call := part.function_call:
                lines.append(f"→ {call.name} {brief(call.args, _VALUE_WIDTH)}")
            elif result := part.function_response:
                by = f" by {event.answered_by}:" if event.answered_by else ""
                name = f"answered{by}" if event.author == "user" else f"← {result.name}"
                lines.append(f"{name} {brief(result.response, _VALUE_WIDTH)}")
            elif file := part.inline_data or part.file_data:
                lines.append(f"(attached: {file.mime_type})")
        if lines:
            if event.author != speaker:
                speaker = event.author
                show(f"\n{speaker}", "cyan")
            lines += ["(cut short)"] if event.interrupted else []
            lines += ["(blocked by a middleware)"] if event.outcome == "blocked" else []
            show("  " + "\n".join(lines).replace("\n", "\n  "))


def _duration(text: str) -> timedelta:
    if found := re.fullmatch(r"(\d{1,8}(?:\.\d+)?) ?([smhdw])", text):
        return timedelta(**{_UNITS[found[2]]: float(found[1])})
    raise InvalidArgument(f"--idle-for takes a number with s, m, h, d or w, such as 30d, not {text!r}.")
