"""MCP over HTTP, and over standard input and output."""

import sys
from contextlib import redirect_stdout

from fastapi import APIRouter, FastAPI, Request, Response
from mcp.server.stdio import stdio_server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.types import Receive, Scope, Send

from plait.runners import Caller
from plait.server.access import CallerAccess, PathId
from plait.server.backend import Api, Backend
from plait.server.json_rpc import end_refused_stream_with_error
from plait.server.mcp.tools import AgentTools
from plait.server.streams import ALSO_STREAMS

router = APIRouter(tags=["mcp"])


@router.post("/users/{user}/mcp", responses=ALSO_STREAMS)
async def call_mcp(user: PathId, api: Api, caller: CallerAccess, request: Request) -> Response:
    """MCP over streamable HTTP, with the agent as a tool."""
    end_refused_stream_with_error(request)
    # It keeps nothing between requests, so each may reach another server, and each is authorised by itself.
    manager = StreamableHTTPSessionManager(
        AgentTools(api, user, caller.person()).server(),
        stateless=True,
        max_request_body_size=request.app.state.plait_rules.max_body_bytes,
    )
    return _Exchange(manager)


class _Exchange(Response):
    """Lets the SDK read the request and answer it."""

    def __init__(self, manager: StreamableHTTPSessionManager) -> None:
        super().__init__()
        self._manager = manager

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._manager.run():
            await self._manager.handle_request(scope, receive, send)


async def serve_stdio(app: FastAPI, user_id: str) -> None:
    """Serve an app from `create_app` to the program that started this one, as `user_id`, until its input ends."""
    api: Backend = app.state.plait
    server = AgentTools(api, user_id, Caller(user_id)).server()
    await api.check_database()
    async with stdio_server() as (incoming, outgoing):
        # What a node prints would otherwise wait in a buffer, and reach the client as this process exits.
        with redirect_stdout(sys.stderr):
            async with app.router.lifespan_context(app):
                await server.run(incoming, outgoing, server.create_initialization_options())
