"""MCP over HTTP."""

from fastapi import APIRouter, Request, Response
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.types import Receive, Scope, Send

from plait.server.access import CallerAccess, PathId
from plait.server.backend import Api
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
