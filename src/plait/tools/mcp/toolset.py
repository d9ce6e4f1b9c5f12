"""The tools of one MCP server, and the connection that they share."""

import asyncio
import logging
import weakref
from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import TYPE_CHECKING, Self, TypeVar

from plait.errors import InvalidArgument, ToolError
from plait.tools.base import BaseTool, BaseToolset
from plait.tools.mcp.listing import model_names
from plait.tools.mcp.params import (
    HttpConnectionParams,
    McpStdioServerParameters,
    Redactor,
    SseConnectionParams,
    StdioConnectionParams,
    StreamableHTTPConnectionParams,
)
from plait.tools.mcp.tool import MCPTool

if TYPE_CHECKING:
    from mcp.types import CallToolResult, Tool

    from plait.tools.mcp.connection import Connection

T = TypeVar("T")

logger = logging.getLogger("plait.mcp")


class MCPToolset(BaseToolset):
    """The tools of an MCP server. It connects on first use, and again after a crash or `close()`.

    `tool_filter` keeps the tools that it names, or for which it returns true. `require_approval` is true
    for all tools, or names some. Both use the server's names. Models see those after `tool_name_prefix`.
    """

    def __init__(
        self,
        connection_params: StdioConnectionParams
        | StreamableHTTPConnectionParams
        | SseConnectionParams
        | McpStdioServerParameters,
        tool_filter: Iterable[str] | Callable[[BaseTool], bool] | None = None,
        require_approval: bool | Iterable[str] = False,
        *,
        tool_name_prefix: str = "",
    ) -> None:
        if hasattr(connection_params, "command"):
            connection_params = StdioConnectionParams(connection_params)
        if not isinstance(connection_params, StdioConnectionParams | HttpConnectionParams):
            raise InvalidArgument(
                "connection_params is a StdioConnectionParams, StreamableHTTPConnectionParams or "
                f"SseConnectionParams, not {type(connection_params).__name__}."
            )
        self._params = connection_params
        self._redactor = Redactor(connection_params)
        self._filter = (
            tool_filter
            if tool_filter is None or callable(tool_filter)
            else _names("tool_filter", tool_filter)
        )
        self._approval = (
            require_approval
            if isinstance(require_approval, bool)
            else _names("require_approval", require_approval)
        )
        self._prefix = tool_name_prefix
        self._probe = False
        self._connections: set[Connection] = set()
        self._tools: dict[str, MCPTool] = {}
        self._listed_by: Connection | None = None
        weakref.finalize(self, _close_all_nowait, self._connections)

    async def get_tools(self) -> list[BaseTool]:
        """The tools that the server offers now and the filter lets through, in the order first seen."""
        return list((await self._list()).values())

    async def get_tool(self, name: str) -> MCPTool:
        """The tool that the server calls `name`. Its `await call(args)` gives `text` and `structured`."""
        tools = self._tools
        if self._listed_by is not self._connection() or name not in tools:
            tools = await self._list()
        if name not in tools:
            raise self._unknown(name, tools, "" if self._filter is None else " that passes tool_filter")
        return tools[name]

    async def close(self) -> None:
        """End the connection and the server's processes. The toolset connects again if it is used."""
        await asyncio.gather(*(connection.close() for connection in list(self._connections)))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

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
        connection = Connection(self._params, self._redactor, probe=self._probe)
        self._connections.add(connection)
        return connection

    async def _with_reconnect(self, request: Callable[["Connection"], Awaitable[T]]) -> T:
        from plait.tools.mcp.connection import RetryableError

        try:
            return await request(self._connection())
        except RetryableError as error:
            logger.warning("Connecting again, since no tool has run: %s", error)
        return await request(self._connection())

    async def _call(self, name: str, args: dict[str, object]) -> "CallToolResult":
        return await self._with_reconnect(lambda connection: connection.call_tool(name, args))

    async def _list(self) -> dict[str, MCPTool]:
        async def listing(connection: "Connection") -> "tuple[Connection, list[Tool]]":
            return connection, await connection.list_tools()

        connection, definitions = await self._with_reconnect(listing)
        listed = {definition.name: MCPTool(self, definition) for definition in definitions}
        # Some servers list in a new order each time, which would defeat a provider's prompt cache.
        tools = {name: listed[name] for name in self._tools if name in listed} | listed
        # A misspelt name would otherwise hide a tool, or let one run unapproved.
        for option, names in (("tool_filter", self._filter), ("require_approval", self._approval)):
            if isinstance(names, frozenset) and (missing := names - tools.keys()):
                raise self._unknown(min(missing), tools, f", which {option} names")
        if callable(self._filter):
            tools = {name: tool for name, tool in tools.items() if self._filter(tool)}
        elif self._filter is not None:
            tools = {name: tool for name, tool in tools.items() if name in self._filter}
        names_for_models = model_names(tools, self._prefix)
        for name, tool in tools.items():
            tool.require_approval = (
                self._approval if isinstance(self._approval, bool) else name in self._approval
            )
            tool.name = names_for_models[name]
            if not name.isascii() or len(tool.name) != len(self._prefix + name):
                # What the name lost may be all that tells the model what the tool is for.
                tool.description = f"{name}: {tool.description}".removesuffix(": ")
        self._tools, self._listed_by = tools, connection
        return tools

    def _unknown(self, name: str, tools: Collection[str], clause: str) -> ToolError:
        listed = ", ".join(map(repr, tools)) or "none"
        return ToolError(f"{self._redactor.server} has no tool {name!r}{clause}. Its tools are: {listed}.")


def _names(option: str, names: object) -> frozenset[str]:
    listed = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if not all(isinstance(name, str) for name in listed):
        raise InvalidArgument(f"{option} takes the names of tools, not {names!r}.")
    return frozenset(map(str, listed))


def _close_all_nowait(connections: "set[Connection]") -> None:
    for connection in list(connections):
        connection.close_nowait()
