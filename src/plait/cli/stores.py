"""Opening the databases that `--db` and `--memory` name, without making files that nobody asked for."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar

from plait.cli.output import note
from plait.errors import InvalidArgument, SessionNotFound

if TYPE_CHECKING:
    from plait.memory import AgentMemory, MemoryStore
    from plait.runners import Runner
    from plait.sessions import Session, SessionService

T = TypeVar("T")

_PAGE = 1000
_MATCHES_SHOWN = 5


class Key(TypedDict):
    app_name: str
    user_id: str
    session_id: str


class LazyMemory:
    """Stands in for a `Runner`'s memory, so that an agent that uses none neither loads nor warns of it."""

    def __init__(self, location: str) -> None:
        self._location = location

    @cached_property
    def store(self) -> "MemoryStore":
        from plait.memory import MemoryStore

        return MemoryStore(self._location)

    def for_agent(self, agent_id: str, user_id: str | None = None) -> "AgentMemory":
        return self.store.for_agent(agent_id, user_id)

    async def close(self) -> None:
        if "store" in vars(self):
            await self.store.close()


def is_missing(location: str, *, for_memory: bool = False) -> bool:
    """Whether this names a SQLite file that is not there."""
    from plait.database.address import parse

    if "://" in location and not location.lower().startswith("sqlite"):
        return False
    file = parse(location, for_memory=for_memory).database
    return file is not None and not os.path.exists(file)


def require(db: str) -> None:
    """For commands whose success on a mistyped path would mislead."""
    if is_missing(db):
        raise InvalidArgument(f"There is no database at '{db}'. Name one with --db or PLAIT_DB.")


def with_sessions(db: str, work: "Callable[[SessionService], Awaitable[T]]") -> T:
    """Do some work on the sessions in `db`. The default database counts as empty until a run makes it."""
    from plait.cli.options import DEFAULT_DB
    from plait.sessions import InMemorySessionService, session_service

    if db != DEFAULT_DB:
        require(db)

    async def main() -> T:
        if missing := is_missing(db):
            note(f"There is no database at '{db}'.")
        async with InMemorySessionService() if missing else session_service(db) as service:
            return await work(service)

    return asyncio.run(main())


async def all_sessions(
    service: "SessionService", app: str | None, user: str | None
) -> "AsyncIterator[Session]":
    cursor = None
    while True:
        page = await service.list_sessions(app_name=app, user_id=user, limit=_PAGE, cursor=cursor)
        for session in page:
            yield session
        if (cursor := page.next_cursor) is None:
            return


async def find(service: "SessionService", id: str, app: str | None, user: str | None) -> Key:
    """The one session that has this id, in the app and of the user if they are given."""
    if app is not None and user is not None:
        exact = await service.get_session(
            app_name=app, user_id=user, session_id=id, state=False, events=False
        )
        found = [key_of(exact)] if exact else []
    else:
        found = [key_of(session) async for session in all_sessions(service, app, user) if session.id == id]
    if not found:
        where = (f" in app {app!r}" if app else "") + (f" of user {user!r}" if user else "")
        raise SessionNotFound(
            f"There is no session {id!r}{where}. 'plait sessions list' shows those there are."
        )
    if len(found) > 1:
        owners = [f"--app {key['app_name']!r} --user {key['user_id']!r}" for key in found[:_MATCHES_SHOWN]]
        raise InvalidArgument(f"{len(found)} sessions have the id {id!r}. Say which: {', or '.join(owners)}.")
    return found[0]


async def read(
    service: "SessionService", key: Key, *, state: bool = False, max_items: int | None = None
) -> "Session":
    if session := await service.get_session(**key, state=state, events=False, max_items=max_items):
        return session
    raise SessionNotFound(f"Session {key['session_id']!r} has been deleted.")


def runner_without_agent(key: Key, service: "SessionService") -> "Runner":
    """For cancelling and signalling, which run no agent. This one only signs events."""
    from plait.agents import BaseAgent
    from plait.runners import Runner

    return Runner(key["app_name"], BaseAgent("plait"), service)


def key_of(session: "Session") -> Key:
    return Key(app_name=session.app_name, user_id=session.user_id, session_id=session.id)


def facts(session: "Session") -> dict[str, Any]:
    """What `--json` says of every session."""
    names = (
        "status",
        "interrupts",
        "waits",
        "wake_at",
        "error",
        "usage",
        "invocation_id",
        "event_count",
        "created_at",
        "updated_at",
    )
    return {**key_of(session), **{name: getattr(session, name) for name in names}}
