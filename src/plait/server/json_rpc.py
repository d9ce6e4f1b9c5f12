"""The server's refusals as JSON-RPC errors, for A2A and MCP."""

import json
import re
from typing import Any

from fastapi import Request
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from plait.server.guards import BODY
from plait.server.permits import permit_of
from plait.server.problems import Problem
from plait.server.streams import frame

_PARSE_ERROR, _INVALID_REQUEST, _INTERNAL_ERROR = -32700, -32600, -32603
_ENDPOINT = re.compile(rb"/v1/(a2a|users/[^/]+/(a2a|mcp))$")


def end_refused_stream_with_error(request: Request) -> None:
    """If the caller loses the right to this request's stream, make its last frame a JSON-RPC error."""
    if permit := permit_of(request):
        # Only a well-formed request gets a stream.
        body = request.scope[BODY]
        permit.error_frame = lambda problem: frame(_error(json.loads(body).get("id"), problem.model_dump()))


class JsonRpcRefusals:
    """Rewords what the guards and the gate refuse at a JSON-RPC endpoint. The status and headers stay."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not _ENDPOINT.search(scope.get("raw_path") or scope["path"].encode()):
            return await self._app(scope, receive, send)
        start: Message | None = None

        async def reword(message: Message) -> None:
            nonlocal start
            if message["type"] == "http.response.start" and _is_json_refusal(message):
                start = message
            elif start is None:
                await send(message)
            else:
                # A refusal's body comes in one piece.
                await _reworded(start, json.loads(message["body"]))(scope, receive, send)

        return await self._app(scope, receive, reword)


def _is_json_refusal(start: Message) -> bool:
    headers = Headers(raw=start.get("headers", []))
    is_json = headers.get("content-type") == "application/json" and headers.get("content-length") != "0"
    return start["status"] >= 400 and is_json


def _reworded(start: Message, body: Any) -> JSONResponse:
    is_problem = isinstance(body, dict) and body.keys() == Problem.model_fields.keys()
    response = JSONResponse(_error(None, body) if is_problem else body, start["status"])
    response.raw_headers += [each for each in start["headers"] if not each[0].startswith(b"content-")]
    return response


def _error(id: object, problem: dict[str, Any]) -> dict[str, Any]:
    # Before a request reaches a protocol, only what can't be parsed is refused as invalid.
    codes = {"invalid": _PARSE_ERROR} | dict.fromkeys(("unavailable", "storage"), _INTERNAL_ERROR)
    error = {
        "code": codes.get(problem["code"], _INVALID_REQUEST),
        "message": str(problem["detail"]),
        "data": {"code": problem["code"]},
    }
    return {"jsonrpc": "2.0", "id": id, "error": error}
