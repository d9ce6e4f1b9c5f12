"""A server on the official SDK: `mcp_sdk_server.py` for stdio, or with a port for both HTTP transports.

Over HTTP, it wants the header `Authorization: Bearer $TOKEN` if that is set, and `/refuse?STATUS` makes
it refuse the next POST. With the header `X-Era: old`, it speaks only the protocol that has sessions.
With $WHOAMI set, it has one more tool.
"""

import asyncio
import os
import sys

from mcp.server import MCPServer
from mcp.server.mcpserver import Context

server = MCPServer("test", log_level="ERROR")


@server.tool()
def add(a: int, b: int) -> dict[str, int]:
    """Add two numbers."""
    return {"sum": a + b}


@server.tool()
async def repeat(text: str, times: int = 1, delay: float = 0) -> str:
    """Say a text again."""
    await asyncio.sleep(delay)
    return text * times


@server.tool()
def crash() -> str:
    """Exit at once."""
    os._exit(3)


def whoami(ctx: Context) -> str:
    """The caller, by the header `X-User`."""
    return ctx.request_context.request.headers["x-user"]


def serve_http(port):
    import uvicorn
    from starlette.responses import JSONResponse

    if "WHOAMI" in os.environ:
        server.tool()(whoami)
    streamable, sse = server.streamable_http_app(), server.sse_app()
    refusals = []

    async def app(scope, receive, send):
        target = streamable
        if scope["type"] == "http":
            headers = dict(scope["headers"])
            given = headers.get(b"authorization", b"").decode()
            if scope["path"] == "/refuse":
                refusals.append(int(scope["query_string"]))
                target = JSONResponse({})
            elif "TOKEN" in os.environ and given != f"Bearer {os.environ['TOKEN']}":
                error = {"code": -32001, "message": f"{given} is not valid"}
                target = JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, 401)
            elif b"x-era" in headers and headers.get(b"mcp-protocol-version", b"") >= b"2026":
                target = JSONResponse({}, 400)
            elif refusals and scope["method"] == "POST":
                target = JSONResponse({}, refusals.pop())
            elif scope["path"] != "/mcp":
                target = sse
        await target(scope, receive, send)

    uvicorn.run(app, host="127.0.0.1", port=port, log_level="critical")


if __name__ == "__main__":
    serve_http(int(sys.argv[1])) if sys.argv[1:] else server.run()
