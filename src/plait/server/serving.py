"""Running an app until a signal stops it."""

import asyncio
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI
from sse_starlette.sse import AppStatus

from plait.errors import InvalidArgument
from plait.server.backend import Backend
from plait.server.guards import is_loopback

# How long clients get to read what is left, once the runs have stopped.
_LAST_READ_SECONDS = 3


async def serve(
    app: FastAPI,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    on_ready: Callable[[str], object] = lambda url: None,
) -> None:
    """Serve an app from `create_app` until SIGTERM or Ctrl-C, then drain it. `on_ready` gets its URL."""
    if getattr(app.state, "plait", None) is None:
        raise InvalidArgument("serve takes an app from create_app. Run an app of your own with uvicorn.")
    with listen(host, port, is_protected=app.state.plait_rules.is_protected) as listener:
        url = url_of(host, listener)
        await serve_on(app, listener, lambda: on_ready(url))


async def serve_on(app: FastAPI, listener: socket.socket, on_ready: Callable[[], object]) -> None:
    """As `serve`, on a socket from `listen`."""
    backend: Backend = app.state.plait
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=_LAST_READ_SECONDS * 3,
    )
    # The streams of the SDKs for MCP and A2A would otherwise be cut at the signal, and not end with the drain.
    AppStatus.disable_automatic_graceful_drain()  # type: ignore[no-untyped-call]
    await backend.check_database()
    async with app.router.lifespan_context(app):
        await _Server(config, backend, on_ready).serve([listener])


def url_of(host: str, listener: socket.socket) -> str:
    name = f"[{host}]" if ":" in host else host
    return f"http://{name}:{listener.getsockname()[1]}"


def listen(host: str, port: int, *, is_protected: bool) -> socket.socket:
    if not (is_loopback(host) or is_protected):
        raise InvalidArgument(
            f"Other machines can reach {host!r}, so serving there needs a token. "
            "Set PLAIT_TOKEN for `plait serve`, or pass token= to create_app."
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        why = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0].rstrip(".")
        raise InvalidArgument(f"Can't listen on {host}, port {port}: {why}. Choose another.") from None
    # asyncio turns Nagle's delay off only on sockets that were made with an explicit protocol.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, backend: Backend, on_ready: Callable[[], object]) -> None:
        super().__init__(config)
        self._backend, self._on_ready = backend, on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Uvicorn waits for open streams, which end only with the drain.
        draining = asyncio.create_task(self._backend.drain())
        while not (draining.done() or self.force_exit):
            await asyncio.wait([draining], timeout=0.1)
        if not draining.done():
            await self._backend.dispatcher.drain(0)
        await draining
        # A second Ctrl-C ends the wait for steps, but clients are still told what became of their runs.
        self.force_exit = False
        # Uvicorn's own timeout would log a traceback for each client that doesn't read.
        timer = asyncio.get_running_loop().call_later(_LAST_READ_SECONDS, self._hang_up)
        await super().shutdown(sockets)
        timer.cancel()

    def _hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Unlike uvicorn's, this doesn't raise the signal again, which would skip the caller's clean-up."""
        numbers = (
            (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        )
        before = {number: signal.signal(number, self.handle_exit) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
