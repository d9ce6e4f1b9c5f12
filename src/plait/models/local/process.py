"""Starts and shares the process that holds a model.

llama.cpp aborts on some damaged files and writes to the standard streams. In a process of its own it
can do neither to the application, and a download or a load can be stopped at any moment.
"""

import asyncio
import json
import os
import secrets
import subprocess
import sys
import threading
import weakref
from collections import deque
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import IO

from plait.models.failures import Unusable
from plait.models.local.worker import REPORT

_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from plait.models.local.worker import main; main()"


@dataclass(frozen=True)
class Settings:
    source: str
    from_hub: bool
    context_size: int
    threads: int


@dataclass(frozen=True, repr=False)
class Server:
    address: str
    template: str
    key: str


class Process:
    """Ends when its last user leaves or is collected, or when this program ends in any way."""

    def __init__(self, settings: Settings) -> None:
        self.users: weakref.WeakSet[object] = weakref.WeakSet()
        self._ready: Future[Server | str] = Future()
        # A running future can't be cancelled by one of the calls that wait for it.
        self._ready.set_running_or_notify_cancel()
        child = self._child = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env={**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1"},
        )
        assert child.stdin is not None
        self.stop = weakref.finalize(self, _stop, child, child.stdin, os.getpid())
        key = secrets.token_urlsafe(32)
        threading.Thread(target=_listen, args=(child, key, self._ready), daemon=True).start()
        child.stdin.write(json.dumps({**asdict(settings), "key": key}).encode() + b"\n")

    def is_alive(self) -> bool:
        failed = self._ready.done() and isinstance(self._ready.result(), str)
        return not failed and self._child.poll() is None

    async def server(self) -> Server:
        outcome = await asyncio.wrap_future(self._ready)
        if isinstance(outcome, str):
            raise Unusable(outcome)
        return outcome


_running: weakref.WeakValueDictionary[Settings, Process] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def join(settings: Settings, user: object) -> Process:
    """The process for `settings`, started if there is none. It runs at least until `user` leaves."""
    with _lock:
        process = _running.get(settings)
        if process is None or not process.is_alive():
            process = _running[settings] = Process(settings)
        process.users.add(user)
        return process


def leave(process: Process, user: object) -> None:
    with _lock:
        process.users.discard(user)
        if not process.users:
            process.stop()


def _stop(child: subprocess.Popen[bytes], pipe: IO[bytes], owner: int) -> None:
    pipe.close()
    if os.getpid() == owner:
        child.kill()
        child.wait()


def _listen(child: subprocess.Popen[bytes], key: str, ready: Future[Server | str]) -> None:
    assert child.stdout is not None
    log: deque[str] = deque(maxlen=50)
    with child.stdout, open(child.stdout.fileno(), errors="replace", closefd=False) as lines:
        for line in lines:
            if line.startswith(REPORT) and not ready.done():
                ready.set_result(_read_report(line.removeprefix(REPORT), key, log))
            elif line.strip():
                log.append(line.strip())
    with suppress(InvalidStateError):
        ready.set_result(_explain(f"llama.cpp stopped with exit code {child.wait()} while loading it", log))


def _read_report(text: str, key: str, log: deque[str]) -> Server | str:
    """The server, or why there is none. If this raised, every call to the model would wait for ever."""
    try:
        report = json.loads(text)
    except ValueError:
        return f"its process gave a report that can't be read: {text.strip():.200}"
    return _explain(report["error"], log) if "error" in report else Server(key=key, **report)


def _explain(failure: str, log: deque[str]) -> str:
    return f"{failure} ({log[0].rpartition(' E ')[2]})" if log else failure
