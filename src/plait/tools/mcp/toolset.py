"""The tools of one MCP server, with a client for each set of headers that runs send it."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, Self, Unpack

from plait.context.callables import resolve
from plait.context.invocation import context_for
from plait.errors import InvalidArgument, ToolError
from plait.runtime.context import current_scope
from plait.runtime.interrupts import Terms
from plait.tools.base import BaseTool, BaseToolset, check_approval_terms, set_approval_terms
from plait.tools.mcp.listing import model_names
from plait.tools.mcp.params import (
    HttpConnectionParams,
    McpStdioServerParameters,
    SseConnectionParams,
    StdioConnectionParams,
    StreamableHTTPConnectionParams,
)
from plait.tools.mcp.server import ServerClient
from plait.tools.mcp.tool import MCPTool

if TYPE_CHECKING:
    from mcp.types import Tool

# How many sets of headers keep their connection while they have no request under way.
_MAX_CLIENTS = 32


class MCPToolset(BaseToolset):
    """The tools of an MCP server. It connects on first use, and again after a crash or `close()`.

    `tool_filter` keeps the tools that it names, or for which it returns true. `require_approval` is true
    for all tools, or names some, or is a function of a tool's name and a call's arguments. Both use the
    server's names. Models see those after `tool_name_prefix`. `approvers`, `remind`, `deadline` and `default`
    are those of `interrupt`, for the calls that need approval; `approvers` alone asks it for every call.
    """

    def __init__(
        self,
        connection_params: StdioConnectionParams
        | StreamableHTTPConnectionParams
        | SseConnectionParams
        | McpStdioServerParameters,
        tool_filter: Iterable[str] | Callable[[BaseTool], bool] | None = None,
        require_approval: bool
        | Iterable[str]
        | Callable[[str, dict[str, Any]], bool | Awaitable[bool]] = False,
        *,
        tool_name_prefix: str = "",
        **terms: Unpack[Terms],
    ) -> None:
        if hasattr(connection_params, "command"):
            connection_params = StdioConnectionParams(connection_params)
        if not isinstance(connection_params, StdioConnectionParams | HttpConnectionParams):
            raise InvalidArgument(
                "connection_params is a StdioConnectionParams, StreamableHTTPConnectionParams or "
                f"SseConnectionParams, not {type(connection_params).__name__}."
            )
        self._params = connection_params
        self._filter = (
            tool_filter
            if tool_filter is None or callable(tool_filter)
            else _names("tool_filter", tool_filter)
        )
        self._approval = (
            require_approval
            if isinstance(require_approval, bool) or callable(require_approval)
            else _names("require_approval", require_approval)
        )
        check_approval_terms(self._approval is not False, terms)
        self._terms = terms
        self._prefix = tool_name_prefix
        # By their headers, the one that was used last at the end.
        self._clients: dict[frozenset[tuple[str, str]], ServerClient] = {}

    async def get_tools(self) -> list[BaseTool]:
        """The tools that the server offers now and the filter lets through, in the order first seen."""
        client = await self._client()
        return list((await client.list_tools(partial(self._offer, client))).values())

    async def get_tool(self, name: str) -> MCPTool:
        """The tool that the server calls `name`. Its `await call(args)` gives `text` and `structured`."""
        client = await self._client()
        tools = (
            client.tools if client.has_listed(name) else await client.list_tools(partial(self._offer, client))
        )
        if name not in tools:
            raise _unknown(client, name, tools, "" if self._filter is None else " that passes tool_filter")
        return tools[name]

    async def close(self) -> None:
        """End the connections and the server's processes. The toolset connects again if it is used."""
        await asyncio.gather(*(client.close() for client in list(self._clients.values())))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _client(self) -> ServerClient:
        """The client for the headers of the run that the calling code is in."""
        params, key = self._params, frozenset[tuple[str, str]]()
        if isinstance(params, HttpConnectionParams) and callable(params.headers):
            if (scope := current_scope.get()) is None:
                raise InvalidArgument(
                    "This toolset's headers are a function of `ctx`, so it works only inside a run."
                )
            params = params._with_headers(await resolve(params.headers(await context_for(scope))))
            key = frozenset(params._fixed_headers().items())
        client = self._clients.pop(key, None) or ServerClient(params)
        if (excess := len(self._clients) + 1 - _MAX_CLIENTS) > 0:
            for oldest in [other for other, each in self._clients.items() if each.is_idle][:excess]:
                self._clients.pop(oldest).close_nowait()
        self._clients[key] = client
        return client

    def _offer(self, client: ServerClient, definitions: "list[Tool]") -> dict[str, MCPTool]:
        listed = {definition.name: MCPTool(definition, client, self._client) for definition in definitions}
        # Some servers list in a new order each time, which would defeat a provider's prompt cache.
        tools = {name: listed[name] for name in client.tools if name in listed} | listed
        # A misspelt name would otherwise hide a tool, or let one run unapproved.
        for option, names in (("tool_filter", self._filter), ("require_approval", self._approval)):
            if isinstance(names, frozenset) and (missing := names - tools.keys()):
                raise _unknown(client, min(missing), tools, f", which {option} names")
        if callable(self._filter):
            tools = {name: tool for name, tool in tools.items() if self._filter(tool)}
        elif self._filter is not None:
            tools = {name: tool for name, tool in tools.items() if name in self._filter}
        names_for_models = model_names(tools, self._prefix)
        for name, tool in tools.items():
            self._set_approval(tool, name)
            tool.name = names_for_models[name]
            if not name.isascii() or len(tool.name) != len(self._prefix + name):
                # What the name lost may be all that tells the model what the tool is for.
                tool.description = f"{name}: {tool.description}".removesuffix(": ")
        return tools

    def _set_approval(self, tool: MCPTool, name: str) -> None:
        approval = self._approval
        if isinstance(approval, frozenset):
            tool.require_approval = name in approval
        else:
            tool.require_approval = partial(approval, name) if callable(approval) else approval
        if tool.require_approval or approval is False:
            set_approval_terms(tool, self._terms)


def _unknown(client: ServerClient, name: str, tools: Collection[str], clause: str) -> ToolError:
    listed = ", ".join(map(repr, tools)) or "none"
    return ToolError(f"{client.redactor.server} has no tool {name!r}{clause}. Its tools are: {listed}.")


def _names(option: str, names: object) -> frozenset[str]:
    listed = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if not all(isinstance(name, str) for name in listed):
        raise InvalidArgument(f"{option} takes the names of tools, not {names!r}.")
    return frozenset(map(str, listed))
