"""Arguments and options that several commands take."""

from typing import Annotated

import typer

DEFAULT_DB = ".plait/sessions.db"
DEFAULT_MEMORY = ".plait/memory.db"
DEFAULT_USER = "local"

Target = Annotated[
    str,
    typer.Argument(
        metavar="FILE[:NAME]",
        help="A Python file, and the agent in it or a function that returns one. NAME defaults to root_agent.",
    ),
]
Db = Annotated[
    str,
    typer.Option(
        envvar="PLAIT_DB",
        metavar="PATH_OR_URL",
        help="Sessions: a SQLite file, PostgreSQL, MariaDB or Redis.",
    ),
]
Memory = Annotated[
    str,
    typer.Option(
        "--memory", envvar="PLAIT_MEMORY", metavar="PATH_OR_URL", help="A SQLite file or PostgreSQL."
    ),
]
# For commands that load an agent file, whose own memory is used unless this is given.
AgentMemory = Annotated[
    str | None,
    typer.Option(
        "--memory",
        envvar="PLAIT_MEMORY",
        metavar="PATH_OR_URL",
        help=f"A SQLite file or PostgreSQL. Default: the file's, or {DEFAULT_MEMORY}.",
    ),
]
App = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The app that the sessions are in. Default: the agent's name."),
]
AgentsMayAnswer = Annotated[
    bool,
    typer.Option(
        "--agents-may-answer", help="Let a calling agent answer interrupts, and so approve tool calls."
    ),
]
MaxBodyBytes = Annotated[int, typer.Option(metavar="N", min=1, help="The largest request body.")]
SessionId = Annotated[str, typer.Argument(metavar="SESSION", help="The session's id.")]
InApp = Annotated[str | None, typer.Option("--app", metavar="NAME", help="Look only in this app.")]
OfUser = Annotated[
    str | None, typer.Option("--user", metavar="ID", help="Look only at this user's sessions.")
]
Role = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="A role that this person has. Repeat it for several.")
]
Limit = Annotated[int, typer.Option(metavar="N", help="How many to show.")]
Cursor = Annotated[str | None, typer.Option(metavar="TEXT", help="Go on from the page before.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, one object a line.")]
