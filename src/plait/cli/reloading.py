"""`plait serve --reload`.

This process keeps the socket and watches the files. Each version of the code runs in a process of its own,
which gets the socket only once it has loaded and the one before it has stopped.
"""

import multiprocessing
import signal
import socket
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from importlib.util import cache_from_source
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI

from plait.cli import failures
from plait.cli.loading import split_target
from plait.cli.output import note, show
from plait.errors import needs_extra
from plait.server.problems import refusal
from plait.server.serving import listen, serve_on, url_of

with needs_extra("server", "--reload"):
    import watchfiles

# Loads the app, and hands it to a function that serves it.
Run = Callable[[Callable[[FastAPI], Coroutine[Any, Any, None]]], None]
# What a child process does. It calls its argument once it has loaded, and that returns when it may serve.
_Work = Callable[[Callable[[], None]], None]

_LOOK_MILLISECONDS = 100
# A plain fork would keep the other children's pipes. Windows has no fork server.
if sys.platform == "win32":
    _PROCESSES = multiprocessing.get_context("spawn")
else:
    _PROCESSES = multiprocessing.get_context("forkserver")


def serve_with_reloads(run: Run, target: str, host: str, port: int, *, is_protected: bool) -> None:
    """Serve until SIGTERM or Ctrl-C. Code that doesn't load leaves the last code that did in its place."""
    here, beside_file = Path.cwd(), split_target(target)[0].resolve().parent
    folders = [here] if beside_file.is_relative_to(here) else [here, beside_file]
    # Plait is imported once, so a reload imports only the user's code.
    _PROCESSES.set_forkserver_preload([__name__])
    stopping = threading.Event()
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: stopping.set())
    looks = watchfiles.watch(
        *folders,
        watch_filter=watchfiles.PythonFilter(),
        stop_event=stopping,
        rust_timeout=_LOOK_MILLISECONDS,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    )
    with listen(host, port, is_protected=is_protected) as listener:
        url = url_of(host, listener)
        servers = _Servers(partial(_serve_app, run, listener, url), partial(_serve_refusals, listener, url))
        note("It reloads when a Python file changes. Ctrl-C stops it.")
        try:
            # The first load waits for the first look, so that no change after it is missed.
            for number_of_look, changes in enumerate(looks):
                for _, path in changes:
                    _forget_bytecode(path)
                if changes:
                    note(
                        f"Reloading, since {', '.join(sorted({Path(path).name for _, path in changes}))} changed."
                    )
                if changes or number_of_look == 0:
                    servers.load()
                if not stopping.is_set():
                    servers.check()
        finally:
            servers.stop()


def _forget_bytecode(source: str) -> None:
    """Python would miss a second edit within one second that keeps the file's size."""
    with suppress(OSError):
        Path(cache_from_source(source)).unlink()


class _Servers:
    """The process that serves, and the one that is loading to take its place."""

    def __init__(self, serve_app: _Work, serve_refusals: _Work) -> None:
        self._serve_app, self._serve_refusals = serve_app, serve_refusals
        self._serving: _Child | None = None
        self._loading: _Child | None = None

    def load(self) -> None:
        if self._loading:
            self._loading.stop()
        self._loading = _Child(self._serve_app)

    def check(self) -> None:
        if self._loading is None:
            if not (self._serving and self._serving.is_alive()):
                self._hand_over(_Child(self._serve_refusals))
        elif self._loading.has_loaded():
            loaded, self._loading = self._loading, None
            self._hand_over(loaded)
        elif not self._loading.is_alive():
            self._loading.stop()
            self._loading = None
            if self._serving:
                note("The new code did not load, so the server stays as it was.", "yellow")

    def stop(self) -> None:
        for child in self._loading, self._serving:
            if child:
                child.stop()

    def _hand_over(self, child: "_Child") -> None:
        if self._serving:
            self._serving.stop()
        self._serving = child
        child.let_serve()


class _Child:
    """A process that stops, as at SIGTERM, when its pipe closes. So it also ends if this process is killed."""

    def __init__(self, work: _Work) -> None:
        self._pipe, theirs = _PROCESSES.Pipe()
        self._process = _PROCESSES.Process(target=_run_child, args=(work, theirs, failures.is_verbose()))
        with theirs:
            self._process.start()

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def has_loaded(self) -> bool:
        try:
            return self._pipe.poll() and self._pipe.recv()
        except (EOFError, OSError):
            return False

    def let_serve(self) -> None:
        # One that has died meanwhile is found by the next check.
        with suppress(OSError):
            self._pipe.send(True)

    def stop(self) -> None:
        self._pipe.close()
        self._process.join()


def _run_child(work: _Work, pipe: Connection, verbose: bool) -> None:
    may_serve = threading.Event()

    def obey() -> None:
        with suppress(EOFError, OSError):
            while pipe.recv():
                may_serve.set()
        signal.raise_signal(signal.SIGTERM)

    def wait_for_turn() -> None:
        with suppress(OSError):
            pipe.send(True)
        may_serve.wait()

    threading.Thread(target=obey, daemon=True).start()
    with failures.reported():
        failures.set_verbose(verbose)
        work(wait_for_turn)


def _serve_app(run: Run, listener: socket.socket, url: str, wait_for_turn: Callable[[], None]) -> None:
    def serve(app: FastAPI) -> Coroutine[Any, Any, None]:
        wait_for_turn()
        return serve_on(app, listener, lambda: show(f"Serving {app.title} at {url}"))

    run(serve)


def _serve_refusals(listener: socket.socket, url: str, wait_for_turn: Callable[[], None]) -> None:
    """Stand in while no version of the code runs. This checks no token, so it doesn't quote the error."""
    reply = refusal(503, "The agent's code did not load. The terminal of `plait serve` shows why.")
    config = uvicorn.Config(reply, lifespan="off", ws="none", log_config=None, server_header=False)
    wait_for_turn()
    show(f"Waiting for a change at {url}")
    uvicorn.Server(config).run([listener])
