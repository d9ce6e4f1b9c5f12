"""`plait check`."""

from typing import TYPE_CHECKING, Any

import typer

from plait.cli import options, stores
from plait.cli.loading import load_agent
from plait.cli.output import note, printable, reserve_stdout, show_json
from plait.errors import InvalidArgument, describe

if TYPE_CHECKING:
    from plait.sessions import SessionService


def check(
    target: options.Target,
    db: options.Db = options.DEFAULT_DB,
    app: options.App = None,
    user: options.OfUser = None,
    as_json: options.Json = False,
) -> None:
    """Try every session against an agent's code, without changing any. Exits 1 if one would be refused."""
    from plait.runners import Runner
    from plait.runners.runner import app_of
    from plait.runtime.dry_run import try_sessions
    from plait.storage.threaded import ThreadedStorage

    async def try_all(service: "SessionService") -> tuple[int, list[dict[str, Any]]]:
        count, refused = 0, []
        async with Runner(app_name, agent, service) as runner:
            if isinstance(storage := app_of(runner).storage, ThreadedStorage):
                storage.keep_schema()
            async for row, error in try_sessions(app_of(runner), user):
                count += 1
                if error:
                    refused.append({**row.key._asdict(), "status": row.status, "reason": describe(error)})
        if not count and app is None and (others := await service.list_sessions(user_id=user, limit=1)):
            raise InvalidArgument(
                f"The database has no session in app {app_name!r}, but has some in {others.sessions[0].app_name!r}. "
                "Name the app with --app."
            )
        return count, refused

    stores.require(db)
    with reserve_stdout() as out:
        agent = load_agent(target)
        app_name = agent.name if app is None else app
        count, refused = stores.with_sessions(db, try_all)
        if as_json:
            show_json({"checked": count, "refused": refused}, out)
        for each in () if as_json else refused:
            line = "Session {session_id!r} of user {user_id!r} ({status}): {reason}".format(**each)
            print(printable(line), file=out)
    note(f"Sessions of app {app_name!r}: {count} checked, {len(refused)} would be refused.")
    raise typer.Exit(1 if refused else 0)
