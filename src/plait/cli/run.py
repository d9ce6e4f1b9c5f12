"""`plait run`, `plait resume` and `plait cancel`."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from plait.cli import options, stores
from plait.cli.invocation import Invocation
from plait.cli.loading import load_agent_file
from plait.cli.output import json_output, note, show
from plait.errors import InvalidArgument

if TYPE_CHECKING:
    from plait.cli.conversation import Conversation
    from plait.runtime.request import IfBusy
    from plait.sessions import SessionService
    from plait.types import Part

Json = Annotated[bool, typer.Option("--json", help="Print each event, then the result, as a line of JSON.")]
By = Annotated[
    str | None, typer.Option(metavar="ID", help="Who answers. An interrupt that names approvers needs this.")
]


class Busy(StrEnum):
    REFUSE = "refuse"
    QUEUE = "queue"
    REPLACE = "replace"
    STEER = "steer"


def run(
    target: options.Target,
    message: Annotated[
        str | None,
        typer.Argument(
            metavar="MESSAGE", help="What to say, or - to read it from standard input. Leave it out to chat."
        ),
    ] = None,
    attach: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="An image or file to send along. Repeat it for several."),
    ] = None,
    session: Annotated[
        str | None,
        typer.Option(metavar="ID", help="The session to go on with, or to start. Default: a new one."),
    ] = None,
    user: Annotated[
        str, typer.Option(metavar="ID", help="Whose session and memory it is.")
    ] = options.DEFAULT_USER,
    app: options.App = None,
    abandon: Annotated[bool, typer.Option("--abandon", help="Drop the session's paused turn.")] = False,
    if_busy: Annotated[
        Busy, typer.Option(help="What the message does if a turn is running, paused or waiting.")
    ] = Busy.REFUSE,
    by: By = None,
    role: options.Role = None,
    db: options.Db = options.DEFAULT_DB,
    memory: options.AgentMemory = None,
    as_json: Json = False,
) -> None:
    """Run an agent on a message, or chat with it."""
    from plait.cli import messages
    from plait.events import new_id

    with json_output(as_json) as json_out:
        files = [messages.attachment(path) for path in attach or ()]
        text = messages.standard_input() if message == "-" else message
        content = None if text is None else messages.compose(text, files)
        file = load_agent_file(target)

        from plait.cli.answers import person
        from plait.cli.conversation import conversation

        caller = person(by, role, "--by")
        busy: IfBusy = if_busy.value
        key = stores.Key(
            app_name=file.agent.name if app is None else app,
            user_id=user,
            session_id=new_id() if session is None else session,
        )
        with conversation(file, key, Invocation(target, db, memory, app), json_out, caller) as talk:
            if session is None and not as_json:
                note(f"Session {key['session_id']}")
            status = talk.send(content, abandon, busy) if content else _chat(talk, files, abandon, busy)
    raise typer.Exit(status)


def resume(
    target: options.Target,
    session: Annotated[str, typer.Option(metavar="ID", help="The session to take on.")],
    answer: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TEXT", help="A choice, a value or a JSON object. Repeat it for several interrupts."
        ),
    ] = None,
    interrupt: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="The interrupt that each --answer is for. Needed if several wait."),
    ] = None,
    by: By = None,
    role: options.Role = None,
    user: options.OfUser = None,
    app: options.App = None,
    db: options.Db = options.DEFAULT_DB,
    memory: options.AgentMemory = None,
    as_json: Json = False,
) -> None:
    """Answer a paused run, or go on after a crash, a failure or a cancel."""
    with json_output(as_json) as json_out:
        if interrupt and not answer:
            raise InvalidArgument("--interrupt needs an --answer.")
        file = load_agent_file(target)

        from plait.cli.answers import person
        from plait.cli.conversation import conversation

        caller = person(by, role, "--by")
        app_name = file.agent.name if app is None else app
        key = stores.with_sessions(db, lambda service: stores.find(service, session, app_name, user))
        with conversation(file, key, Invocation(target, db, memory, app), json_out, caller) as talk:
            status = talk.answer(interrupt or [], answer) if answer else talk.resume()
    raise typer.Exit(status)


def cancel(
    session: options.SessionId,
    user: options.OfUser = None,
    app: options.InApp = None,
    db: options.Db = options.DEFAULT_DB,
) -> None:
    """Stop a session's run, in whichever process it is, or withdraw its interrupts and waits."""

    async def stop(service: "SessionService") -> bool:
        key = await stores.find(service, session, app, user)
        runner = stores.runner_without_agent(key, service)
        return await runner.cancel_run_async(user_id=key["user_id"], session_id=session)

    stopped = stores.with_sessions(db, stop)
    show(
        f"Cancelled the run of session {session}." if stopped else f"Session {session} has no run to cancel."
    )


def _chat(talk: "Conversation", files: "list[Part]", abandon: bool, if_busy: "IfBusy") -> int:
    from plait.cli import messages

    if talk.interactive:
        note(f"Chatting with {talk.key['app_name']}. Ctrl-C stops a reply, and Ctrl-D leaves.")
        if not abandon and if_busy == "refuse" and talk.is_paused():
            status = talk.resume()
            if talk.is_waiting():
                return status
    for line in messages.typed_lines() if talk.interactive else messages.piped_lines():
        status = talk.send(messages.compose(line, files), abandon, if_busy)
        files, abandon = [], False
        if talk.is_waiting() or (status and not talk.interactive):
            if not talk.interactive:
                note("No further lines of input were sent.")
            return status
    return 0
