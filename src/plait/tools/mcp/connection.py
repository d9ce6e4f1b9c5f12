"""One connection to an MCP server, opened and closed by one task, as the SDK demands."""

import asyncio
import contextvars
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, Self, TypeVar

import anyio
from mcp import Client
from mcp.client import MCPMessage, SendNext
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp.types import CallToolResult, Implementation, ListToolsResult, Tool

import plait
from plait.errors import ToolError, describe
from plait.tools.mcp.listing import repair_definition
from plait.tools.mcp.params import (
    HttpConnectionParams,
    Redactor,
    StdioConnectionParams,
    StreamableHTTPConnectionParams,
)
from plait.tools.mcp.transports import HttpTransport, StdioTransport

T = TypeVar("T")

logger = logging.getLogger("plait.mcp")

_MAX_PAGES = 1000


class RetryableError(ToolError):
    """A request failed in a way that a new connection may mend, and no tool has run."""


class _Deadline:
    """A request's timeout, which each report of progress restarts, up to a total."""

    def __init__(self, seconds: float, total_seconds: float) -> None:
        self._seconds, self._total_seconds = seconds, total_seconds
        self._now = asyncio.get_running_loop().time
        self._latest = self._now() + total_seconds
        self.timeout = asyncio.timeout_at(min(self._now() + seconds, self._latest))

    async def extend(self, progress: float, total: float | None, message: str | None) -> None:
        # A report may be handled after the request has ended.
        with suppress(RuntimeError):
            self.timeout.reschedule(min(self._now() + self._seconds, self._latest))

    @property
    def limit(self) -> str:
        """The limit that the timeout stands at, for an error's message."""
        is_total = self.timeout.when() == self._latest and self._total_seconds != self._seconds
        return f"{self._total_seconds:g} s (`total_timeout`)" if is_total else f"{self._seconds:g} s"


_Send = Callable[[Client, _Deadline], Awaitable[T]]


class Connection:
    """A connection that opens when it is made, and is never reopened. It belongs to that event loop."""

    def __init__(
        self, params: StdioConnectionParams | HttpConnectionParams, redactor: Redactor, *, probe: bool
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.refused_handshake = False
        self._params = params
        self._redactor = redactor
        # Older servers hang or crash on the SDK's probe for the newest protocol. Only streamable HTTP,
        # where each request stands alone, gets it before the handshake has been tried.
        self._probe = probe or isinstance(params, StreamableHTTPConnectionParams)
        self._cancel_scope = anyio.CancelScope()
        self._transport = (
            StdioTransport(params, redactor)
            if isinstance(params, StdioConnectionParams)
            else HttpTransport(params, self._cancel_scope.cancel)
        )
        self._client: Client | None = None
        self._connect_ended = asyncio.Event()
        self._health_check_due = asyncio.Event()
        self._failure = ""
        self._closed = False
        self._draining = False
        self._requests = 0
        self._unusable_tools: set[str] = set()
        # An empty context, so that the connection keeps nothing of the run that happened to open it.
        self._task = self.loop.create_task(self._run(), name="plait-mcp", context=contextvars.Context())

    @property
    def usable(self) -> bool:
        return not (
            self._draining or self._cancel_scope.cancel_called or self._transport.broken or self.ended
        )

    @property
    def ended(self) -> bool:
        return self._task.done()

    async def _run(self) -> None:
        seconds = self._params._connect_seconds()
        timer = self.loop.call_later(seconds, self._on_connect_timeout, seconds)
        try:
            with self._cancel_scope:
                async with Client(
                    self._open_streams(),
                    mode="auto" if self._probe else "legacy",
                    client_info=Implementation(name="plait", version=plait.__version__),
                    cache=None,
                    middleware=[self._repair_listing],
                    # It may list the tools after a call, and a refusal there would pass for the call's.
                    validate_tool_results=False,
                ) as client:
                    timer.cancel()
                    self._client = client
                    self._connect_ended.set()
                    await self._check_health(client)
        except Exception as error:
            self._fail(error)
        finally:
            timer.cancel()
            self._draining = True
            try:
                await self._transport.finish()
            finally:
                self._connect_ended.set()

    @asynccontextmanager
    async def _open_streams(self) -> AsyncIterator[Any]:
        async with self._transport.open() as (read, write):
            yield _NotifyingStream(read, self._cancel_scope.cancel), write

    async def _check_health(self, client: Client) -> None:
        """After a request times out, tell a slow tool from a server that hangs."""
        while True:
            await self._health_check_due.wait()
            with anyio.move_on_after(self._params.timeout) as silence, suppress(MCPError):
                await client.list_tools()
            self._health_check_due.clear()
            if silence.cancelled_caught:
                self._drain()

    def _on_connect_timeout(self, seconds: float) -> None:
        self._failure = f"it timed out after {seconds:g} s. If it is slow to start, raise `connect_timeout`"
        self._cancel_scope.cancel()
        self._transport.stop()

    def _fail(self, error: BaseException) -> None:
        error = _root(error)
        self.refused_handshake = type(error) is MCPError and self._client is None and not self._probe
        self._failure = self._failure or _reason(error)

    def _drain(self) -> None:
        """Take no more requests, and close when those under way have ended."""
        self._draining = True
        if not self._requests:
            self._cancel_scope.cancel()

    async def list_tools(self) -> list[Tool]:
        tools: list[Tool] = []
        cursor: str | None = None
        # None ends the list. So does a cursor that was used before, whose pages have been read.
        used: set[str | None] = {None}
        for _ in range(_MAX_PAGES):
            page = await self._request("list its tools", partial(_list_page, cursor))
            tools += page.tools
            if (cursor := page.next_cursor) in used:
                return tools
            used.add(cursor)
        raise self._error(f"was still listing tools after {_MAX_PAGES} pages.")

    async def _repair_listing(self, message: MCPMessage[Any], call_next: SendNext) -> dict[str, Any]:
        result = await call_next(message)
        if message.method != "tools/list" or not isinstance(result.get("tools"), list):
            return result
        usable = []
        for definition in result["tools"]:
            if repaired := repair_definition(definition):
                usable.append(repaired)
            elif (shown := self._redactor.redact(repr(definition))[:300]) not in self._unusable_tools:
                self._unusable_tools.add(shown)
                logger.warning(
                    "%s lists a tool without a name or a schema for an object, which is left out: %s",
                    self._redactor.server,
                    shown,
                )
        return result | {"tools": usable}

    async def call_tool(self, name: str, args: dict[str, Any]) -> CallToolResult:
        def send(client: Client, deadline: _Deadline) -> Awaitable[CallToolResult]:
            return client.call_tool(name, args, progress_callback=deadline.extend)

        return await self._request(f"run tool {name!r}", send, has_effects=True)

    async def _request(self, action: str, send: _Send[T], *, has_effects: bool = False) -> T:
        self._requests += 1
        try:
            await self._connect_ended.wait()
            if self._client is None:
                raise self._error(
                    f"could not be reached: {self._why_ended()}.{self._transport.diagnostics()}",
                    retryable=self.refused_handshake,
                )
            return await self._send(action, self._client, send, has_effects)
        finally:
            self._requests -= 1
            if not self.usable:
                self._drain()

    async def _send(self, action: str, client: Client, send: _Send[T], has_effects: bool) -> T:
        caution = " The call may have taken effect, so it was not sent again." if has_effects else ""
        # The SDK's own timeout starts only once the server has read the request.
        deadline = _Deadline(self._params.timeout, self._params._total_seconds())
        try:
            async with deadline.timeout:
                return await send(client, deadline)
        except TimeoutError:
            self._health_check_due.set()
            problem = f"timed out after {deadline.limit} when asked to {action}.{caution}"
            retryable = False
        except ConnectionClosedError as error:
            self._draining = True
            if not self._closed:
                await self._transport.finish()
            why = _reason(error) if error.__cause__ else self._why_ended()
            problem = f"was lost when asked to {action}: {why}.{caution}{self._transport.diagnostics()}"
            retryable = not has_effects
        except Exception as error:
            diagnostics = self._transport.diagnostics() if isinstance(self._transport, HttpTransport) else ""
            problem = f"failed to {action}: {_reason(error)}.{diagnostics}"
            retryable = isinstance(error, SessionNotFoundError) or not (has_effects or self.usable)
        # Raised out here so that the SDK's error, which may quote a header, is not attached to it.
        raise self._error(problem, retryable=retryable)

    def _why_ended(self) -> str:
        return "the toolset was closed" if self._closed else self._failure or "the connection closed"

    def _error(self, problem: str, *, retryable: bool = False) -> ToolError:
        kind = RetryableError if retryable and not self._closed else ToolError
        return kind(f"{self._redactor.server} {self._redactor.redact(problem)}")

    def close_nowait(self) -> None:
        """Begin to close, from any thread, also if the connection's event loop will never run again."""
        self._closed = self._draining = True
        self._transport.stop()
        with suppress(RuntimeError):
            self.loop.call_soon_threadsafe(self._cancel_scope.cancel)

    async def close(self) -> None:
        if self.loop is asyncio.get_running_loop():
            self._closed = True
            self._cancel_scope.cancel()
            await asyncio.wait([self._task])
        else:
            self.close_nowait()
            await self._transport.finish()


class _NotifyingStream:
    """A transport's read stream that tells when it ends. The SDK shows that only to the next request."""

    def __init__(self, stream: Any, ended: Callable[[], None]) -> None:
        self._stream = stream
        self._ended = ended

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __aiter__(self) -> Any:
        return aiter(self._stream)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._ended()
        await self._stream.aclose()


async def _list_page(cursor: str | None, client: Client, _: _Deadline) -> ListToolsResult:
    try:
        return await client.list_tools(cursor=cursor)
    except MCPError as error:
        # The protocol says that an empty cursor is a cursor, but some servers mean the end by it.
        if cursor == "" and type(error) is MCPError:
            return ListToolsResult(tools=[])
        raise


def _root(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def _reason(error: BaseException) -> str:
    if isinstance(error, ConnectionClosedError) and error.__cause__:
        error = error.__cause__
    return (str(error) if isinstance(error, MCPError) else describe(error))[:2000].rstrip(".")
