"""`plait schedules`: messages that are sent by a cron line."""

from typing import Annotated

import typer

from plait.cli import agent_file, stores
from plait.cli.loading import load_agent_file
from plait.cli.options import DEFAULT_DB, DEFAULT_USER, App, Db, Json, Target
from plait.cli.output import brief, local_time, note, show, show_json, show_table
from plait.errors import Blocked, InvalidArgument

app = typer.Typer(help="Send an agent messages at set times.", no_args_is_help=True)

_WIDTH = 60

Name = Annotated[str, typer.Argument(metavar="NAME", help="The schedule's name.")]
User = Annotated[str, typer.Option(metavar="ID", help="Whose schedules they are.")]


@app.command()
def add(
    target: Target,
    name: Name,
    cron: Annotated[str, typer.Argument(metavar="CRON", help="When, in quotes, such as '0 9 * * 1-5'.")],
    message: Annotated[
        str, typer.Argument(metavar="MESSAGE", help="What to say, or - to read it from standard input.")
    ],
    timezone: Annotated[str, typer.Option(metavar="NAME", help="The zone of the cron line.")] = "UTC",
    session: Annotated[
        str | None, typer.Option(metavar="ID", help="The session to send to. Default: a new one each time.")
    ] = None,
    user: User = DEFAULT_USER,
    app: App = None,
    db: Db = DEFAULT_DB,
    as_json: Json = False,
) -> None:
    """Store a schedule, in place of the user's one of the same name."""
    from plait.cli import messages

    content = messages.compose(messages.standard_input() if message == "-" else message, [])
    try:
        schedule = agent_file.with_runner(
            load_agent_file(target).runner(app, db, None),
            lambda runner: runner.schedule(
                name, cron, content, user_id=user, session_id=session, timezone=timezone
            ),
        )
    except Blocked as block:
        raise InvalidArgument(
            f"A middleware blocked the message, so nothing was stored: {block.reply}"
        ) from None
    if as_json:
        show_json(schedule)
    else:
        show(f"Schedule {name} fires next at {local_time(schedule.next_at)}, local time.")
        note("It fires only while a server or a worker is up, or when 'plait run-due' is run.")


@app.command("list")
def list_schedules(
    target: Target, user: User = DEFAULT_USER, app: App = None, db: Db = DEFAULT_DB, as_json: Json = False
) -> None:
    """Show a user's schedules, by name."""
    stores.require(db)
    schedules = agent_file.with_runner(
        load_agent_file(target).runner(app, db, None), lambda runner: runner.list_schedules(user_id=user)
    )
    if as_json:
        show_json({"schedules": schedules})
    elif schedules:
        rows = [
            (
                it.name,
                it.cron,
                it.timezone,
                local_time(it.next_at),
                it.session_id or "-",
                brief(it.message.get_text(), _WIDTH),
            )
            for it in schedules
        ]
        show_table(("NAME", "CRON", "ZONE", "NEXT (LOCAL)", "SESSION", "MESSAGE"), rows)
    else:
        note(f"User {user!r} has no schedules.")


@app.command()
def remove(
    target: Target, name: Name, user: User = DEFAULT_USER, app: App = None, db: Db = DEFAULT_DB
) -> None:
    """Remove a schedule. A run that it has begun goes on."""
    stores.require(db)
    runner = load_agent_file(target).runner(app, db, None)
    if not agent_file.with_runner(runner, lambda runner: runner.unschedule(name, user_id=user)):
        raise InvalidArgument(
            f"User {user!r} has no schedule {name!r}. 'plait schedules list' shows those there are."
        )
    show(f"Removed schedule {name}.")
