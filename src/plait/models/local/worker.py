"""The process that holds a model. It reads its settings, reports once, and lives until its input closes."""

import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from plait.errors import describe
from plait.models.failures import Unusable
from plait.models.local.download import cached_file, download
from plait.models.local.template import own_template, with_tools

REPORT = "plait-report "
_PARALLEL_CALLS = 2


def main() -> None:
    settings = json.loads(sys.stdin.readline())
    # Ctrl-C in a terminal reaches this process too, but is for the parent to act on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_serve, args=(settings,), daemon=True).start()
    os.read(0, 1)
    os._exit(0)


def _serve(settings: dict[str, Any]) -> None:
    try:
        if "download" in settings:
            download(settings["download"])
            os._exit(0)
        path = _hub_file(settings["source"]) if settings["from_hub"] else Path(settings["source"])
        template = with_tools(own_template(path))
        # From here on llama.cpp's log goes to the parent, which shows it only to explain a failure.
        os.dup2(1, 2)
        server = _start(path, template, settings)
        _report(address=server.listening_address, template=template)
        threading.Event().wait()
    except Exception as error:
        _report(error=str(error) if isinstance(error, Unusable) else describe(error))
        os._exit(1)


def _hub_file(name: str) -> Path:
    """The model's file. A copy of this program downloads it, and takes its connections and memory with it."""
    path = cached_file(name)
    if not path.exists():
        command = [sys.executable, *sys.orig_argv[1:]]
        with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as downloader:
            assert downloader.stdin is not None
            downloader.stdin.write(json.dumps({"download": name}).encode() + b"\n")
            # It shares this process's output, so the parent has its report of a failure first.
            if status := downloader.wait():
                raise Unusable(f"its download stopped with exit code {status}")
    return path


def _start(path: Path, template: str, settings: dict[str, Any]) -> Any:
    import xllamacpp

    params = xllamacpp.CommonParams()
    params.model.path = str(path)
    params.chat_template = template
    params.hostnames = ["127.0.0.1"]
    params.api_keys = [settings["key"]]
    params.ui = params.endpoint_slots = params.warmup = False
    params.offline = True
    params.verbosity = 1
    # Each call has a context of its own, so that one can't crowd another out. Further calls queue.
    params.n_ctx = settings["context_size"] * _PARALLEL_CALLS
    params.n_parallel = _PARALLEL_CALLS
    params.cache_ram_mib = 256
    params.sampling.temp = 0.0
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = settings["threads"]
    try:
        return xllamacpp.Server(params)
    except RuntimeError:
        raise Unusable(f"llama.cpp could not load '{path}'; if it is damaged, delete or replace it") from None


def _report(**fields: str) -> None:
    # In one write, since llama.cpp logs to the same pipe from a thread of its own.
    os.write(1, f"\n{REPORT}{json.dumps(fields)}\n".encode())
