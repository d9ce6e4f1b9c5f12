"""Putting the API together."""

import re
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException
from fastapi.middleware.cors import CORSMiddleware
from fastapi.security import HTTPBearer

from plait.errors import InvalidArgument, StorageError, check_count
from plait.limits import DEFAULT_MAX_BODY_BYTES
from plait.runners import Runner
from plait.runtime.scheduler import DEFAULT_MAX_RUNS
from plait.server import ag_ui, approvals, history, memory, recordings, runs, schedules, sessions, shape
from plait.server.access import everybody_is_an_operator, gate
from plait.server.backend import Api, Backend, Options
from plait.server.front_end import FrontEnd
from plait.server.guards import ANY_HOST, PlaceGuard, RequestGuard, Rules, as_address, host_name
from plait.server.json_rpc import JsonRpcRefusals
from plait.server.pages import add_inspector
from plait.server.permits import PermitGuard
from plait.server.problems import Problem, handle_errors
from plait.server.protocols import protocol_routers
from plait.sessions.head import check_id
from plait.workers import Unavailable
from plait.workers.dispatch import Dispatcher
from plait.workers.local import LocalDispatcher

DEFAULT_DRAIN_SECONDS = 20.0
DEFAULT_QUEUE_WAIT_SECONDS = 30.0


def create_app(
    runner: Runner | Dispatcher,
    *,
    token: str | None = None,
    identify: Callable[..., Any] | None = None,
    hosts: Iterable[str] = (),
    origins: Iterable[str] = (),
    max_runs: int = DEFAULT_MAX_RUNS,
    max_body_bytes: int = DEFAULT_MAX_BODY_BYTES,
    drain_seconds: float = DEFAULT_DRAIN_SECONDS,
    inspector: bool = True,
    user_signals: Iterable[str] = (),
    user_schedules: bool = False,
    queue_wait_seconds: float = DEFAULT_QUEUE_WAIT_SECONDS,
    a2a: bool = False,
    mcp: bool = False,
    agents_may_answer: bool = False,
    front_end: FrontEnd | None = None,
) -> FastAPI:
    """The API of a runner, whose turns run in this process, or of a client that hands them to workers.

    Callers must send `token`, if there is one. `identify` is a FastAPI dependency that returns the caller's
    user id, a `Caller` with their roles, `OPERATOR`, or `None` to refuse; without it, every caller is an
    operator. With neither, the app answers only on loopback. `hosts` are the server's names, and `origins`
    other sites that may call it.

    Users may send their own sessions the signals named in `user_signals`, and keep schedules if `user_schedules`.
    A request whose message is queued behind a pause gets the status "queued" after `queue_wait_seconds`.
    `a2a` also serves the agent to A2A clients, and `mcp` as a tool to MCP clients. Those are usually models,
    so they may answer interrupts only if `agents_may_answer`.
    `front_end` says what an AG-UI client may do besides sending messages and answers.
    """
    check_count("max_runs", max_runs)
    check_count("max_body_bytes", max_body_bytes)
    for name, seconds in ("drain_seconds", drain_seconds), ("queue_wait_seconds", queue_wait_seconds):
        if not (isinstance(seconds, int | float) and seconds >= 0):
            raise InvalidArgument(f"{name} must be a number of at least 0, not {seconds!r}.")
    switches = {
        "user_schedules": user_schedules,
        "a2a": a2a,
        "mcp": mcp,
        "agents_may_answer": agents_may_answer,
    }
    for name, switch in switches.items():
        if not isinstance(switch, bool):
            raise InvalidArgument(f"{name} must be True or False, not {switch!r:.60}.")
    if not (isinstance(runner, Runner) or hasattr(runner, "feed")):
        raise InvalidArgument(f"create_app takes a Runner, not a {type(runner).__name__}.")
    rules = Rules(
        token=_checked_token(token),
        is_protected=token is not None or identify is not None,
        # An app that does its own sign-in also knows its own names.
        hosts=set(map(_checked_host, _listed(hosts))) or ({ANY_HOST} if identify else set()),
        origins=list(map(_checked_origin, _listed(origins))),
        max_body_bytes=max_body_bytes,
    )
    dispatcher = LocalDispatcher(runner, max_runs) if isinstance(runner, Runner) else runner
    options = Options(
        max_runs=max_runs,
        drain_seconds=drain_seconds,
        queue_wait_seconds=queue_wait_seconds,
        user_signals=_checked_signals(user_signals),
        user_schedules=user_schedules,
        agents_may_answer=agents_may_answer,
        front_end=FrontEnd() if front_end is None else front_end,
    )
    backend = Backend(dispatcher, options)

    @asynccontextmanager
    async def lifespan(_: object) -> AsyncIterator[None]:
        await backend.start()
        try:
            yield
        finally:
            await backend.drain()

    # FastAPI's own documentation pages load their scripts from another site.
    app = FastAPI(
        title=backend.runner.app_name,
        version="1",
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    app.state.plait, app.state.plait_rules = backend, rules
    handle_errors(app)
    app.get("/healthz", tags=["app"], responses={503: {"model": Problem}})(health)
    app.head("/healthz", include_in_schema=False)(health)
    protocols = protocol_routers(a2a=a2a, mcp=mcp)
    for router in _api(token, identify, protocols.gated), *protocols.public:
        app.include_router(router)
    if inspector:
        add_inspector(app)
    if identify:
        app.add_middleware(PermitGuard)
    app.add_middleware(RequestGuard, rules)
    if a2a or mcp:
        app.add_middleware(JsonRpcRefusals)
    if rules.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=list(rules.origins),
            allow_methods=["*"],
            allow_headers=["*"],
            allow_credentials=True,
            expose_headers=["Retry-After"],
        )
    app.add_middleware(PlaceGuard, rules)
    return app


def _api(token: str | None, identify: Callable[..., Any] | None, protocols: list[APIRouter]) -> APIRouter:
    dependencies = [Depends(gate(identify or everybody_is_an_operator))]
    if token:
        # The guards check the token. This only names it in the OpenAPI document.
        dependencies.append(Depends(HTTPBearer(auto_error=False)))
    problems: dict[int | str, dict[str, Any]] = {"4XX": {"model": Problem}, 503: {"model": Problem}}
    api = APIRouter(prefix="/v1", dependencies=dependencies, responses=problems)
    for module in (shape, runs, sessions, history, recordings, approvals, schedules, memory, ag_ui):
        api.include_router(module.router)
    for router in protocols:
        api.include_router(router)
    return api


async def health(api: Api) -> dict[str, str]:
    """200 if the server takes runs and its database answers."""
    if api.is_draining:
        raise Unavailable("This server is stopping.")
    try:
        await api.check_database()
    except StorageError:
        # This route needs no token, and the cause names the database.
        raise HTTPException(503, "The database doesn't answer.") from None
    return {"status": "ok"}


def _listed(values: Iterable[str]) -> list[str]:
    return [value.lower() for value in ([values] if isinstance(values, str) else values)]


def _checked_signals(names: Iterable[str]) -> frozenset[str]:
    if not isinstance(names, Iterable):
        raise InvalidArgument(
            f"user_signals lists the names of signals, such as ['typed'], not {names!r:.60}."
        )
    listed = [names] if isinstance(names, str) else list(names)
    for name in listed:
        check_id("A signal's name", name)
    return frozenset(listed)


def _checked_token(token: str | None) -> str | None:
    if token is not None and not (isinstance(token, str) and re.fullmatch("[!-~]+", token)):
        raise InvalidArgument("The token must be printable ASCII without spaces, and not empty.")
    return token


def _checked_host(host: str) -> str:
    name = host if as_address(host) else host_name(host)
    if not name or "/" in name:
        raise InvalidArgument(f"{host!r} is not a host's name. Write it like 'agents.example.com'.")
    return name


def _checked_origin(origin: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*\s]+/?", origin):
        raise InvalidArgument(f"{origin!r} is not an origin. Write it like 'https://app.example.com'.")
    return origin.removesuffix("/")
