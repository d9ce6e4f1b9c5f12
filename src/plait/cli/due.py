"""`plait signal` and `plait run-due`: taking waiting runs on, without a server."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from plait.cli import agent_file, hosting, options, stores
from plait.cli.loading import load_agent_file
from plait.cli.output import brief, json_output, note, show, show_json, show_table, wait_text
from plait.errors import InvalidArgument

if TYPE_CHECKING:
    from plait.runners import RunResult
    from plait.sessions import SessionService

_WIDTH = 100
_REPORTED = (
    "session_id",
    "invocation_id",
    "status",
    "text",
    "error",
    "interrupts",
    "waits",
    "wake_at",
    "usage",
)


def signal(
    session: options.SessionId,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name that the run waits for.")],
    data: Annotated[
        str, typer.Argument(metavar="JSON", help="Its data, or - to read that from standard input.")
    ] = "null",
    idempotency_key: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Signals with the same name and key count once.")
    ] = None,
    user: options.OfUser = None,
    app: options.InApp = None,
    db: options.Db = options.DEFAULT_DB,
) -> None:
    """Store a signal for a session's run."""
    value = _parse(data)

    async def send(service: "SessionService") -> None:
        key = await stores.find(service, session, app, user)
        await stores.runner_without_agent(key, service).signal(
            name, value, user_id=key["user_id"], session_id=session, idempotency_key=idempotency_key
        )

    stores.with_sessions(db, send)
    show(f"Stored the signal {name} for session {session}.")
    note("A server, a worker or 'plait run-due' acts on it.")


def run_due(
    target: options.Target,
    app: options.App = None,
    db: options.Db = options.DEFAULT_DB,
    memory: options.AgentMemory = None,
    as_json: options.Json = False,
) -> None:
    """Run what is due now: timers, signals, deadlines, queues, schedules and stalled runs."""
    with json_output(as_json) as json_out:
        stores.require(db)
        file = load_agent_file(target)
        hosting.log_unless_set_up()
        with _logged_errors() as errors:
            results = agent_file.with_runner(file.runner(app, db, memory), lambda runner: runner.run_due())
        if json_out:
            for result in results:
                show_json({"type": "result"} | {name: getattr(result, name) for name in _REPORTED}, json_out)
        elif results:
            show_table(
                ("SESSION", "STATUS", "RESULT"), [(it.session_id, it.status, _gist(it)) for it in results]
            )
        else:
            note("Nothing was run.")
    raise typer.Exit(
        int(errors.count > 0 or any(result.status in ("failed", "stalled") for result in results))
    )


class _ErrorCounter(logging.Handler):
    count = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.count += 1


@contextmanager
def _logged_errors() -> Iterator[_ErrorCounter]:
    """Work that can't even begin, as after a deploy, has no result. The runtime only logs it."""
    logger, counter = logging.getLogger("plait.runtime"), _ErrorCounter(logging.ERROR)
    logger.addHandler(counter)
    try:
        yield counter
    finally:
        logger.removeHandler(counter)


def _gist(result: "RunResult") -> str:
    from plait.cli.answers import heading

    awaited = [*(heading(question)[0] for question in result.interrupts), *map(wait_text, result.waits)]
    return brief(result.error or result.text or "; ".join(awaited), _WIDTH)


def _parse(data: str) -> Any:
    from pydantic_core import from_json

    from plait.cli.messages import standard_input

    text = standard_input() if data == "-" else data
    try:
        return from_json(text.encode(errors="surrogateescape"), allow_inf_nan=False)
    except ValueError as error:
        raise InvalidArgument(
            f"A signal's data must be JSON, with text in double quotes, and this is not: {error}."
        ) from None
