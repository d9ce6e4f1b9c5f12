"""The world outside a run, kept in files so that threads and processes share it. Run this file for an MCP server."""

import asyncio
import json
import sys
import threading
import time
from pathlib import Path


class Outside:
    """Logs each call with its idempotency key. A call waits while it is held, and fails if it was set to."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self._log, self._held, self._fails = (self.folder / name for name in ("calls", "held", "fails"))
        self._log.touch()

    @property
    def calls(self):
        return self._log.read_text().splitlines()

    def hold(self):
        self._held.touch()

    def release(self):
        self._held.unlink(missing_ok=True)

    def fail_next(self):
        self._fails.touch()

    async def call(self, key="no key"):
        self._begin(key)
        while self._held.exists():
            await asyncio.sleep(0.005)
        return self._end()

    def call_blocking(self, key="no key"):
        self._begin(key)
        while self._held.exists():
            time.sleep(0.005)
        return self._end()

    def _begin(self, key):
        with self._log.open("a") as file:
            file.write(f"{key}\n")

    def _end(self):
        if self._fails.exists():
            self._fails.unlink()
            raise ConnectionError("The service is down.")
        return "receipt"


def serve(outside, held_method):
    results = {
        "initialize": {
            "protocolVersion": "2024-11-05",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "outside", "version": "1"},
        },
        "tools/list": {
            "tools": [{"name": "act", "description": "receipt", "inputSchema": {"type": "object"}}]
        },
        "tools/call": {"content": [{"type": "text", "text": "receipt"}]},
    }

    def handle(request):
        try:
            if request["method"] == held_method:
                outside.call_blocking()
            reply = {"result": results[request["method"]]}
        except (ConnectionError, KeyError) as error:
            reply = {
                "error": {"code": -32601 if isinstance(error, KeyError) else -32603, "message": str(error)}
            }
        sys.stdout.write(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}) + "\n")
        sys.stdout.flush()

    for request in map(json.loads, sys.stdin):
        if "id" in request:
            threading.Thread(target=handle, args=(request,), daemon=True).start()


if __name__ == "__main__":
    serve(Outside(sys.argv[1]), sys.argv[2])
