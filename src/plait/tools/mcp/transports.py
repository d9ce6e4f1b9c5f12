"""Wraps the SDK's transports, to report why a server failed and to end its processes."""

import asyncio
import logging
import os
import re
import signal
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import httpx2
from mcp.client.sse import sse_client
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client

from plait.code_executors.supervisor import supervised
from plait.tools.mcp.params import (
    HttpConnectionParams,
    Redactor,
    StdioConnectionParams,
    StreamableHTTPConnectionParams,
)

logger = logging.getLogger("plait.mcp")

_STDERR_KEPT = 4000
# The SDK's own limit of 1 MiB would refuse results that pass over stdio.
_MAX_EVENT_BYTES = 64 * 2**20
_EXIT_WAIT_SECONDS = 4.0


class StdioTransport:
    """A server's process. A thread reads its stderr, which ends only when all its processes have."""

    def __init__(self, params: StdioConnectionParams, redactor: Redactor) -> None:
        self._params = params
        self._redactor = redactor
        self._supervisor: int | None = None
        self._server: int | None = None
        self._stopped = False
        self._stderr = ""
        self._reader: threading.Thread | None = None

    @property
    def broken(self) -> bool:
        """Whether the server has died. The system knows before the event loop does."""
        try:
            if self._server is not None:
                os.kill(self._server, 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
        return False

    @property
    def _running(self) -> bool:
        return self._reader is not None and self._reader.is_alive()

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        server = self._params.server_params
        (command, *args), env = supervised([server.command, *server.args], server.env or {}, report=True)
        launch = StdioServerParameters(command=command, args=args, env=env, cwd=server.cwd)
        read_end, write_end = os.pipe()
        reader = threading.Thread(target=self._read, args=(read_end,), name="plait-mcp-stderr", daemon=True)
        reader.start()
        self._reader = reader
        with os.fdopen(write_end, "w") as errlog:
            async with stdio_client(launch, errlog) as streams:
                errlog.close()
                yield streams

    def _read(self, pipe: int) -> None:
        with open(pipe, encoding="utf-8", errors="replace") as stderr:
            while line := stderr.readline(16 * _STDERR_KEPT):
                if self._server is None and sys.platform != "win32" and re.fullmatch(r"\d+ \d+\n", line):
                    self._supervisor, self._server = map(int, line.split())
                    if self._stopped:
                        self.stop()
                    continue
                line = self._redactor.redact(line)
                self._stderr = (self._stderr + line)[-_STDERR_KEPT:]
                logger.info("%s: %s", self._redactor.server, line.rstrip())

    def stop(self) -> None:
        """End the processes now. Works from any thread, and needs no event loop."""
        self._stopped = True
        # The supervisor holds stderr until it exits, so while that is open the id is still its own.
        if self._supervisor is not None and self._running:
            with suppress(ProcessLookupError):
                os.kill(self._supervisor, signal.SIGTERM)

    async def finish(self) -> None:
        """End the processes, and wait until they are gone and their stderr is read."""
        self.stop()
        # Polled, as the loop's threads may be shut down already when a program ends.
        deadline = time.monotonic() + _EXIT_WAIT_SECONDS
        while self._running and time.monotonic() < deadline:
            await asyncio.sleep(0.005)

    def diagnostics(self) -> str:
        return f" Its stderr ends with:\n{self._stderr.strip()}" if self._stderr.strip() else ""


class HttpTransport:
    """A server at a URL. It keeps the HTTP status of a refusal, which the SDK drops."""

    def __init__(self, params: HttpConnectionParams, disconnect: Callable[[], None]) -> None:
        self._params = params
        self._disconnect = disconnect
        self._refusal: httpx2.Response | None = None
        self.broken = False

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        params = self._params
        if isinstance(params, StreamableHTTPConnectionParams):
            async with (
                self._client() as client,
                streamable_http_client(
                    params.url,
                    http_client=client,
                    terminate_on_close=params.terminate_on_close,
                    max_sse_event_size=_MAX_EVENT_BYTES,
                    keep_open_on_network_error=True,
                ) as streams,
            ):
                yield streams
        else:
            async with sse_client(
                params.url, httpx_client_factory=self._client, max_sse_event_size=_MAX_EVENT_BYTES
            ) as streams:
                yield streams

    def _client(
        self, headers: object = None, timeout: object = None, auth: object = None
    ) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(
            headers=self._params._fixed_headers(),
            timeout=httpx2.Timeout(None, read=self._params.sse_read_timeout),
            event_hooks={"response": [self._on_response]},
        )

    async def _on_response(self, response: httpx2.Response) -> None:
        streamable = isinstance(self._params, StreamableHTTPConnectionParams)
        if streamable and response.request.method != "POST":
            return
        self._refusal = response if response.is_error else None
        if response.is_error and not streamable:
            # The SDK stops writing, but leaves the callers waiting.
            self._disconnect()
            await asyncio.sleep(0)
        elif response.status_code in (400, 404) and MCP_SESSION_ID in response.request.headers:
            # The protocol has 404 for a forgotten session, but the reference servers send 400.
            self.broken = True

    def stop(self) -> None:
        """There is no process to end."""

    async def finish(self) -> None:
        """There is no process to wait for."""

    def diagnostics(self) -> str:
        if self._refusal is None:
            return ""
        status = self._refusal.status_code
        advice = " Check the credentials in `headers`." if status in (401, 403) else ""
        return f" It answered HTTP {status} {self._refusal.reason_phrase}.{advice}"
