import asyncio
import logging
import traceback
import urllib.request

import pytest

from plait.errors import ToolError
from plait.tools import (
    McpStdioServerParameters,
    MCPToolset,
    SseConnectionParams,
    StreamableHTTPConnectionParams,
)
from tests.support.mcp_servers import HERE, SDK_SERVER, call, listening
from tests.support.requirements import require_npm_packages
from tests.support.servers import free_port

TOKEN = "tok-0123456789"
HEADERS = {"Authorization": f"Bearer {TOKEN}"}
over_http = pytest.mark.parametrize("path", ["mcp", "sse"])


def http_toolset(port, path, query="", **fields):
    kind = SseConnectionParams if path == "sse" else StreamableHTTPConnectionParams
    return MCPToolset(kind(url=f"http://127.0.0.1:{port}/{path}{query}", **fields))


def stdio_toolset(command, *args):
    return MCPToolset(McpStdioServerParameters(command=command, args=args))


def refuse_next(port, status):
    urllib.request.urlopen(f"http://127.0.0.1:{port}/refuse?{status}").close()


@pytest.fixture(scope="module")
def port():
    port = free_port()
    with listening([*SDK_SERVER, str(port)], port, TOKEN=TOKEN):
        yield port


@pytest.mark.parametrize("path", ["stdio", "mcp", "sse"])
async def test_each_transport_lists_and_calls_in_parallel_with_large_results(port, path):
    toolset = stdio_toolset(*SDK_SERVER) if path == "stdio" else http_toolset(port, path, headers=HEADERS)
    async with toolset:
        add = (await toolset.get_tools())[0]
        assert (add.name, add.description, add.parameters["required"]) == (
            "add",
            "Add two numbers.",
            ["a", "b"],
        )
        results = await asyncio.gather(*(call(toolset, "add", a=n, b=n) for n in range(5)))
        assert [result.structured for result in results] == [{"sum": 2 * n} for n in range(5)]
        assert (await call(toolset, "repeat", text="é\n", times=500_000)).text == "é\n" * 500_000


@over_http
async def test_refused_credentials_give_the_status_and_stay_secret(port, path, caplog):
    caplog.set_level(logging.INFO)
    wrong = "wrong-" + "secret"
    toolset = http_toolset(port, path, f"?key={wrong}-too", headers={"Authorization": f"Bearer {wrong}"})
    with pytest.raises(ToolError, match=f"127.0.0.1:{port}/{path}.*HTTP 401") as caught:
        await toolset.get_tools()
    assert wrong not in "".join(traceback.format_exception(caught.value)) + caplog.text


@over_http
async def test_timeout_fails_one_call_only(port, path):
    async with http_toolset(port, path, headers=HEADERS, timeout=0.5, connect_timeout=20) as toolset:
        with pytest.raises(ToolError, match="timed out"):
            await call(toolset, "repeat", text="a", delay=60)
        assert (await call(toolset, "repeat", text="b")).text == "b"


@over_http
async def test_server_error_fails_the_call_without_a_second_try(port, path):
    async with http_toolset(port, path, headers=HEADERS) as toolset:
        await toolset.get_tools()
        refuse_next(port, 503)
        with pytest.raises(ToolError, match="HTTP 503"):
            await call(toolset, "add", a=1, b=1)
        assert (await call(toolset, "add", a=1, b=1)).structured == {"sum": 2}


async def test_call_that_a_forgotten_session_refused_goes_out_again_with_a_warning(port, caplog):
    async with http_toolset(port, "mcp", headers={**HEADERS, "X-Era": "old"}) as toolset:
        await toolset.get_tools()
        refuse_next(port, 404)
        assert (await call(toolset, "add", a=1, b=1)).structured == {"sum": 2}
        assert "Connecting again, since no tool has run" in caplog.text


async def test_crash_mid_call_is_an_error_until_the_server_is_back():
    port = free_port()
    async with http_toolset(port, "mcp") as streamable, http_toolset(port, "sse") as sse:
        with listening([*SDK_SERVER, str(port)], port):
            await sse.get_tools()
            slow = asyncio.create_task(call(sse, "repeat", text="a", delay=60))
            with pytest.raises(ToolError, match=r"was lost.*not sent again"):
                await call(streamable, "crash")
            with pytest.raises(ToolError, match=r"was lost.*not sent again"):
                await slow
        for toolset in (streamable, sse):
            with pytest.raises(ToolError, match="could not be reached: ConnectError"):
                await toolset.get_tools()
        with listening([*SDK_SERVER, str(port)], port):
            for toolset in (streamable, sse):
                assert (await call(toolset, "add", a=1, b=1)).structured == {"sum": 2}
                await toolset.close()


@pytest.fixture
def reference_server():
    """Gives the command of one of the protocol's reference servers, by its name."""
    folder = HERE / "npm"
    node = [require_npm_packages(folder), "--require", str(folder / "loopback.cjs")]
    return lambda name: [*node, f"{folder}/node_modules/@modelcontextprotocol/server-{name}/dist/index.js"]


async def exercise_everything(toolset):
    assert (await call(toolset, "echo", message="héllo")).text == "Echo: héllo"
    assert "[image, not shown: image/png]" in (await call(toolset, "get-tiny-image")).text
    assert "temperature" in (await call(toolset, "get-structured-content", location="Chicago")).structured
    with pytest.raises(ToolError, match="'b' is a required property"):
        await call(toolset, "get-sum", a=1)


async def test_reference_server_over_stdio(reference_server):
    async with stdio_toolset(*reference_server("everything"), "stdio") as toolset:
        await exercise_everything(toolset)


@pytest.mark.parametrize(("path", "mode"), [("mcp", "streamableHttp"), ("sse", "sse")])
async def test_reference_server_over_http_and_after_its_restart(reference_server, path, mode):
    port = free_port()
    command = [*reference_server("everything"), mode]
    async with http_toolset(port, path) as toolset:
        with listening(command, port):
            await exercise_everything(toolset)
        with listening(command, port):
            assert "echo" in [tool.name for tool in await toolset.get_tools()]
            await exercise_everything(toolset)


async def test_reference_file_server_writes_reads_and_refuses(reference_server, tmp_path):
    async with stdio_toolset(*reference_server("filesystem"), tmp_path) as toolset:
        await call(toolset, "write_file", path=str(tmp_path / "note.txt"), content="naïve\n")
        assert (await call(toolset, "read_text_file", path=str(tmp_path / "note.txt"))).text == "naïve\n"
        with pytest.raises(ToolError, match="ENOENT"):
            await call(toolset, "read_text_file", path=str(tmp_path / "missing.txt"))
