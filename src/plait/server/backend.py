"""What the routes of one app share."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, TypedDict

from fastapi import Depends, Request

from plait.graph.root import RootGraph
from plait.runners.runner import app_of
from plait.runtime.following import Follower, check_has_event
from plait.server.front_end import FrontEnd, check_front_end
from plait.sessions import Session
from plait.sessions.leases import not_found
from plait.workers import Overloaded
from plait.workers.dispatch import Dispatcher

_FOLLOWERS_PER_RUN = 4


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """What the routes need of `create_app`'s arguments."""

    max_runs: int
    drain_seconds: float
    queue_wait_seconds: float
    user_signals: frozenset[str]
    user_schedules: bool
    agents_may_answer: bool
    front_end: FrontEnd


class SessionIds(TypedDict):
    app_name: str
    user_id: str
    session_id: str


class Backend:
    def __init__(self, dispatcher: Dispatcher, options: Options) -> None:
        self.options = options
        self.dispatcher, self.runner = dispatcher, dispatcher.runner
        self.sessions = self.runner.session_service
        self.app, self.plan = app_of(self.runner), RootGraph(self.runner.agent).plan
        check_front_end(options.front_end, self.plan)
        self.max_followers = options.max_runs * _FOLLOWERS_PER_RUN
        self.followers = 0
        self.started = False
        self._draining: asyncio.Task[None] | None = None

    @property
    def is_draining(self) -> bool:
        return self._draining is not None

    async def start(self) -> None:
        self.started, self._draining = True, None
        try:
            await self.dispatcher.start()
        except BaseException:
            self.started = False
            raise

    async def drain(self) -> None:
        self._draining = self._draining or asyncio.create_task(
            self.dispatcher.drain(self.options.drain_seconds)
        )
        await self._draining

    async def check_database(self) -> None:
        await self.sessions.get_session(**self.ids("health", "health"), state=False, events=False)

    def ids(self, user_id: str, session_id: str) -> SessionIds:
        key = self.app.key(user_id, session_id)
        return SessionIds(app_name=key.app_name, user_id=key.user_id, session_id=key.session_id)

    async def session(self, user_id: str, session_id: str, *, state: bool = False) -> Session:
        key = self.app.key(user_id, session_id)
        session = await self.sessions.get_session(**key._asdict(), state=state, events=False)
        if session is None:
            raise not_found(key)
        return session

    @asynccontextmanager
    async def follow(self, user_id: str, session_id: str) -> AsyncIterator[Follower]:
        """Follow a session, within the server's limit of followers."""
        if self.followers >= self.max_followers:
            raise Overloaded(
                f"This server is at its limit of {self.max_followers} open streams and waiting requests. "
                "Try again shortly."
            )
        self.followers += 1
        try:
            async with self.dispatcher.feed.follow(user_id, session_id) as follower:
                yield follower
        finally:
            self.followers -= 1

    async def check_seen(self, user_id: str, session_id: str, seq: int | None) -> None:
        if seq:
            check_has_event(await self.session(user_id, session_id), seq)


async def _backend(request: Request) -> Backend:
    backend: Backend = request.app.state.plait
    if not backend.started:
        # A mounted app is not told when its server starts.
        await backend.start()
    return backend


Api = Annotated[Backend, Depends(_backend)]


async def _following(api: Api) -> AsyncIterator[Callable[[str, str], Awaitable[Follower]]]:
    async def follow(user_id: str, session_id: str) -> Follower:
        return await stack.enter_async_context(api.follow(user_id, session_id))

    async with AsyncExitStack() as stack:
        yield follow


# Follows a session until the response has been sent.
Follow = Annotated[Callable[[str, str], Awaitable[Follower]], Depends(_following)]
