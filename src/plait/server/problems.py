"""Errors as HTTP replies: a status, a `code` for programs and a `detail` for people."""

import logging
import math
from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from plait import errors
from plait.errors import (
    Blocked,
    InvalidArgument,
    NotAnApprover,
    PlaitError,
    ResumeError,
    RunFailed,
    SessionBusy,
    SessionNotFound,
    StorageError,
)
from plait.jsonable import jsonable
from plait.workers import Overloaded, Unavailable

logger = logging.getLogger(__name__)

# Python's names for 413 and 422 differ between its versions.
_CODES = {status.value: status.name.lower() for status in HTTPStatus} | {413: "too_large", 422: "invalid"}
_KINDS: list[tuple[type[PlaitError], int, str]] = [
    (SessionBusy, 409, "session_busy"),
    (NotAnApprover, 403, "forbidden"),
    (ResumeError, 409, "conflict"),
    (SessionNotFound, 404, "not_found"),
    (InvalidArgument, 422, "invalid"),
    (Blocked, 422, "blocked"),
    (RunFailed, 500, "failed"),
    (Overloaded, 429, "overloaded"),
    (Unavailable, 503, "unavailable"),
    (StorageError, 503, "storage"),
]
_NAMED = {*errors.__all__, "NothingToResume"}
_MAX_FAULTS_SHOWN = 5


class Problem(BaseModel):
    """Why a request was refused."""

    code: str
    detail: str


def refusal(status: int, detail: object, headers: Mapping[str, str] | None = None) -> JSONResponse:
    return JSONResponse({"code": _CODES.get(status, "refused"), "detail": jsonable(detail)}, status, headers)


def classify(error: PlaitError) -> tuple[int, Problem]:
    # What is left are failures of what the server depends on, such as an embedding model.
    status, code = next(((s, c) for kind, s, c in _KINDS if isinstance(error, kind)), (503, "unavailable"))
    if status >= 500:
        logger.warning("%s", error)
    return status, Problem(code=code, detail=jsonable(str(error)))


def refusal_for(error: PlaitError, details: Mapping[str, str] | None = None) -> JSONResponse:
    """The reply to an error. `details`, by `code`, take the place of the error's own text, whatever its code."""
    status, problem = classify(error)
    if details is not None:
        problem.detail = details.get(problem.code, "The server can't take this now. Try again shortly.")
    wait = error.retry_after if isinstance(error, SessionBusy) else status in (429, 503)
    headers = {"Retry-After": str(math.ceil(wait))} if wait else {}
    # A code stands for several classes, which Plait's own client tells apart.
    headers["Plait-Error"] = next(kind.__name__ for kind in type(error).__mro__ if kind.__name__ in _NAMED)
    return JSONResponse(problem.model_dump(), status, headers)


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(PlaitError)
    async def plait_error(request: Request, error: PlaitError) -> JSONResponse:
        return refusal_for(error)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> JSONResponse:
        faults = [
            f"{'.'.join(map(str, fault['loc'])):.200}: {fault['msg'].removeprefix('Value error, '):.500}"
            for fault in error.errors()[:_MAX_FAULTS_SHOWN]
        ]
        return refusal(422, "; ".join(faults))

    @app.exception_handler(HTTPException)
    async def http_error(request: Request, error: HTTPException) -> JSONResponse:
        return refusal(error.status_code, error.detail, error.headers)
