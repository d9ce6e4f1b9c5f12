"""An MCP server with one set of headers: its connection, made anew when it is lost, and what it last listed."""

import asyncio
import logging
import weakref
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

from plait.tools.mcp.params import HttpConnectionParams, Redactor, StdioConnectionParams
from plait.tools.mcp.tool import MCPTool

if TYPE_CHECKING:
    from mcp.types import CallToolResult, Tool

    from plait.tools.mcp.connection import Connection

T = TypeVar("T")

logger = logging.getLogger("plait.mcp")


class ServerClient:
    """`tools` are those of the last listing, by the server's names."""

    def __init__(self, params: StdioConnectionParams | HttpConnectionParams) -> None:
        self.redactor = Redactor(params)
        self.tools: dict[str, MCPTool] = {}
        self._params = params
        self._probe = False
        self._connections: set[Connection] = set()
        self._listed_by: Connection | None = None
        self._requests = 0
        weakref.finalize(self, _close_all_nowait, self._connections)

    @property
    def is_idle(self) -> bool:
        return not self._requests

    def has_listed(self, name: str) -> bool:
        """Whether the connection that is open now has listed this tool."""
        return self._listed_by is self._connection() and name in self.tools

    def forget_listing(self) -> None:
        self._listed_by = None

    async def list_tools(self, offer: "Callable[[list[Tool]], dict[str, MCPTool]]") -> dict[str, MCPTool]:
        """Ask the server for its tools, and keep what `offer` makes of them."""

        async def listing(connection: "Connection") -> "tuple[Connection, list[Tool]]":
            return connection, await connection.list_tools()

        connection, definitions = await self._with_reconnect(listing)
        self.tools, self._listed_by = offer(definitions), connection
        return self.tools

    async def call(self, name: str, args: dict[str, object]) -> "CallToolResult":
        return await self._with_reconnect(lambda connection: connection.call_tool(name, args))

    async def close(self) -> None:
        await asyncio.gather(*(connection.close() for connection in list(self._connections)))

    def close_nowait(self) -> None:
        _close_all_nowait(self._connections)

    def _connection(self) -> "Connection":
        from plait.tools.mcp.connection import Connection

        loop = asyncio.get_running_loop()
        for connection in list(self._connections):
            if connection.loop is loop and connection.usable:
                return connection
            self._probe |= connection.refused_handshake
            if connection.ended or not connection.loop.is_running():
                connection.close_nowait()
                self._connections.discard(connection)
        connection = Connection(self._params, self.redactor, probe=self._probe)
        self._connections.add(connection)
        return connection

    async def _with_reconnect(self, request: Callable[["Connection"], Awaitable[T]]) -> T:
        from plait.tools.mcp.connection import RetryableError

        self._requests += 1
        try:
            try:
                return await request(self._connection())
            except RetryableError as error:
                logger.warning("Connecting again, since no tool has run: %s", error)
            return await request(self._connection())
        finally:
            self._requests -= 1


def _close_all_nowait(connections: "set[Connection]") -> None:
    for connection in list(connections):
        connection.close_nowait()
