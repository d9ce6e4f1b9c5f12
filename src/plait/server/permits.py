"""Authorising a reply again as it is sent, so that a stream ends when its caller has lost the right to it.

This wraps the ASGI `send` of every route behind the gate, so a protocol has nothing to call. It may only say,
with `Permit.error_frame`, what its clients should be told.
"""

import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from plait.server.guards import BODY
from plait.server.problems import Problem

logger = logging.getLogger(__name__)

# Nothing is sent on a check that is older than this.
VALID_SECONDS = 1.0
# A stream is also checked whenever it goes on after a gap, while it has spare checks. It earns one each second.
SPARE_CHECKS = 10
_GAP_SECONDS = 0.001
_KEY = "plait.permit"

Gate = Callable[..., Awaitable[None]]


def _error_frame(problem: Problem) -> str:
    return f"event: error\ndata: {json.dumps(problem.model_dump(), separators=(',', ':'))}\n\n"


class Permit:
    """One request's right to its reply. `error_frame` makes the last frame of a stream that has lost it."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.error_frame: Callable[[Problem], str] = _error_frame
        self._scope, self._receive, self._send = scope, receive, send
        # As it was before `identify`, which may keep its answer there.
        self._state = dict(scope.get("state", {}))
        self._granted: tuple[Request, Gate] | None = None
        self._checked_at = self._sent_at = time.monotonic()
        self._spare = float(SPARE_CHECKS)
        self._is_stream = self._has_ended = False
        self._lock = asyncio.Lock()

    def grant(self, request: Request, gate: Gate) -> None:
        """`gate` has let the request in, and is asked again as the reply goes out."""
        self._granted, self._checked_at = (request, gate), time.monotonic()

    async def send(self, message: Message) -> None:
        # Once the reply has been ended here, the server tells the route that its client has left.
        async with self._lock:
            if self._has_ended:
                return
            if self._is_due(message) and (refused := await self._check()):
                self._has_ended = True
                await self._refuse(*refused)
                return
            if message["type"] == "http.response.start":
                kind = Headers(raw=message.get("headers", [])).get("content-type", "")
                self._is_stream = kind.startswith("text/event-stream")
            await self._send(message)
            self._sent_at = time.monotonic()

    def _is_due(self, message: Message) -> bool:
        now = time.monotonic()
        is_old = now - self._checked_at >= VALID_SECONDS
        if not self._is_stream:
            # A reply that waited for a run. The other statuses hold no data of the session.
            return is_old and message.get("status") == 200
        if not message.get("body"):
            return False
        spare = min(self._spare + (now - self._checked_at) / VALID_SECONDS, SPARE_CHECKS)
        if is_due := is_old or (spare >= 1 and now - self._sent_at >= _GAP_SECONDS):
            self._spare = spare - 1
        return is_due

    async def _check(self) -> tuple[int, Problem] | None:
        if self._granted is None:
            return None
        request, gate = self._granted
        scope: Scope = {**request.scope, "state": dict(self._state), _KEY: None}
        try:
            status = await _status_of(_probe(request.app, gate, tuple(request.path_params)), scope)
        except Exception:
            logger.exception("identify failed, so an open reply was ended.")
            status = 503
        self._checked_at = time.monotonic()
        if status >= 500 or status == 429:
            return 503, Problem(code="unavailable", detail="Your sign-in can't be checked now. Try again.")
        if status == 200 and scope["state"]["plait_access"].user_id == request.state.plait_access.user_id:
            return None
        if status in (200, 403):
            return 403, Problem(code="forbidden", detail="You no longer have the right to read this.")
        return 401, Problem(code="unauthorized", detail="You are no longer signed in.")

    async def _refuse(self, status: int, problem: Problem) -> None:
        if self._is_stream:
            await self._send({"type": "http.response.body", "body": self.error_frame(problem).encode()})
        else:
            await JSONResponse(problem.model_dump(), status)(self._scope, self._receive, self._send)


def permit_of(request: Request) -> Permit | None:
    """`None` if the app has no `identify`: then a right can't be lost, since the token never changes."""
    permit: Permit | None = request.scope.get(_KEY)
    return permit


class PermitGuard:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        permit = Permit(scope, receive, send)
        return await self._app({**scope, _KEY: permit}, receive, permit.send)


@lru_cache(maxsize=64)
def _probe(app: FastAPI, gate: Gate, path_params: tuple[str, ...]) -> ASGIApp:
    """A route that has only the gate, since `identify` may be any FastAPI dependency."""

    async def nothing() -> None:
        pass

    path = "/" + "/".join(f"{{{name}}}" for name in path_params)
    return APIRoute(path, nothing, dependencies=[Depends(gate)], dependency_overrides_provider=app).app


async def _status_of(route: ASGIApp, scope: Scope) -> int:
    sent: list[Any] = []

    async def receive() -> Message:
        return {"type": "http.request", "body": scope.get(BODY, b"")}

    async def send(message: Message) -> None:
        sent.append(message.get("status"))

    await route(scope, receive, send)
    return int(sent[0])
