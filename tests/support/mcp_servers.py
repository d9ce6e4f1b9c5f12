"""Starts the MCP servers of the tests, and watches their processes."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from plait.tools import McpStdioServerParameters, MCPToolset, StdioConnectionParams

HERE = Path(__file__).parent
SDK_SERVER = [sys.executable, str(HERE / "mcp_sdk_server.py")]


class RawServer:
    """Makes toolsets for `mcp_raw_server.py`, and reads what its processes logged."""

    def __init__(self, folder):
        self.log = folder / "server.log"
        self.log.touch()
        self._toolsets = []

    def args(self, *quirks):
        return ["-IS", str(HERE / "mcp_raw_server.py"), str(self.log), *quirks]

    def toolset(self, *quirks, env=None, timeout=20, connect_timeout=20, total_timeout=None, **options):
        server = McpStdioServerParameters(command=sys.executable, args=self.args(*quirks), env=env)
        params = StdioConnectionParams(
            server_params=server,
            timeout=timeout,
            connect_timeout=connect_timeout,
            total_timeout=total_timeout,
        )
        self._toolsets.append(MCPToolset(params, **options))
        return self._toolsets[-1]

    def logged(self, kind):
        entries = map(json.loads, self.log.read_text().splitlines())
        return [entry[kind] for entry in entries if kind in entry]

    def survivors(self):
        return alive(self.logged("process"))

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        for toolset in self._toolsets:
            await toolset.close()


async def call(toolset, tool, /, **args):
    return await (await toolset.get_tool(tool)).call(args)


def alive(pids):
    def runs(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [pid for pid in pids if runs(pid)]


@contextmanager
def listening(command, port, **env):
    """Runs a server until the block ends, which starts once the server accepts connections."""
    env = {"PATH": os.environ["PATH"], "PORT": str(port), **env}
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as process:
        try:
            while not any(c.status == "LISTEN" for c in psutil.Process(process.pid).net_connections()):
                assert process.poll() is None, f"{command} exited"
                time.sleep(0.03)
            yield process
        finally:
            process.kill()
