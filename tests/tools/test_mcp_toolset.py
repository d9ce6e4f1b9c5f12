import json
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from plait.agents import LlmAgent
from plait.errors import InvalidArgument, ToolError
from plait.testing import ScriptedModel, tool_call
from plait.tools import (
    McpStdioServerParameters,
    MCPToolset,
    SseConnectionParams,
    StdioConnectionParams,
    StreamableHTTPConnectionParams,
)
from tests.support.graphs import App
from tests.support.mcp_servers import RawServer, call


@pytest.fixture
async def server(tmp_path):
    async with RawServer(tmp_path) as server:
        yield server


async def names(toolset):
    return [tool.name for tool in await toolset.get_tools()]


def test_making_a_toolset_does_not_import_the_sdk():
    program = (
        "import sys; from plait.tools import *; MCPToolset(SseConnectionParams('http://127.0.0.1/sse'));"
        "print(sorted({'mcp', 'mcp_types', 'jsonschema'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


async def test_tools_in_three_pages_are_all_listed(server):
    assert len(await names(server.toolset())) == 10
    assert server.logged("method").count("tools/list") == 3


async def test_listing_that_never_ends_is_an_error(server):
    with pytest.raises(ToolError, match="still listing tools"):
        await server.toolset("endless").get_tools()


async def test_filter_keeps_named_or_chosen_tools(server):
    assert await names(server.toolset(tool_filter=["pid", "add"])) == ["pid", "add"]
    assert await names(server.toolset(tool_filter="add")) == ["add"]
    assert await names(server.toolset(tool_filter=[])) == []
    assert await names(server.toolset(tool_filter=lambda tool: "." in tool.name)) == ["orders_find"]


async def test_filtered_tool_cannot_be_called(server):
    with pytest.raises(ToolError, match=r"no tool 'crash' that passes tool_filter\. Its tools are: 'add'"):
        await call(server.toolset(tool_filter=["add"]), "crash")


@pytest.mark.parametrize(("approval", "expected"), [(False, []), (True, ["pid", "add"]), (["add"], ["add"])])
async def test_approval_is_for_all_tools_or_named_ones(server, approval, expected):
    tools = await server.toolset(tool_filter=["pid", "add"], require_approval=approval).get_tools()
    assert [tool.name for tool in tools if tool.require_approval] == expected


@pytest.mark.parametrize(
    ("approval", "expected"),
    [
        (False, ["pid", "add"]),
        (["add"], ["add"]),
        (lambda name, args: name == "add" and args["a"] > 1, ["add"]),
    ],
)
async def test_approvers_are_asked_for_the_calls_that_need_approval(server, approval, expected):
    toolset = server.toolset(require_approval=approval, approvers=["mia"], tool_name_prefix="x_")
    model = ScriptedModel([[tool_call("x_pid"), tool_call("x_add", a=2, b=3)]])
    asked = (await App(LlmAgent("a", model=model, tools=[toolset])).run()).interrupts
    assert [(each.payload["tool"], each.approvers) for each in asked] == [
        (f"x_{name}", ["mia"]) for name in expected
    ]


@pytest.mark.parametrize("option", ["tool_filter", "require_approval"])
async def test_misspelt_name_in_an_option_is_an_error(server, option):
    with pytest.raises(ToolError, match=f"no tool 'ad', which {option} names.*'add'"):
        await server.toolset(**{option: ["ad"]}).get_tools()


async def test_models_see_names_that_providers_accept(server):
    [tool] = await server.toolset(tool_filter=["orders.find"], tool_name_prefix="shop_").get_tools()
    assert tool.name == "shop_orders_find"
    await tool.call({})
    assert server.logged("call") == ["orders.find"]


async def test_tool_added_later_is_found(server):
    toolset = server.toolset()
    await call(toolset, "grow")
    assert (await call(toolset, "grown")).text == '"grown"'


async def test_wrong_arguments_are_not_sent(server):
    with pytest.raises(ToolError, match=r"a: 'one' is not of type 'number'.*'b' is a required"):
        await call(server.toolset(), "add", a="one")
    assert server.logged("call") == []


async def test_schema_that_python_cannot_check_is_left_to_the_server(server):
    toolset = server.toolset()
    await call(toolset, "orders.find", name="Zoë")
    await call(toolset, "env", a=1)
    await call(toolset, "grow", a=1)
    with pytest.raises(ToolError, match="7 is not of type 'string'"):
        await call(toolset, "orders.find", name=7)
    assert server.logged("call") == ["orders.find", "env", "grow"]


async def test_result_must_fit_the_output_schema(server):
    toolset = server.toolset("typed")
    await call(toolset, "reply", content=[], structuredContent={"n": 1})
    with pytest.raises(ToolError, match=r"ran, but its result doesn't fit.*'n' is a required"):
        await call(toolset, "reply", content=[], structuredContent={})


async def test_every_kind_of_content_shows_in_the_text(server):
    content = [
        {"type": "text", "text": "Found é"},
        {"type": "image", "data": "AAAA", "mimeType": "image/png"},
        {"type": "resource_link", "name": "report", "uri": "file:///report.pdf"},
        {"type": "resource", "resource": {"uri": "file:///a.txt", "text": "inside"}},
        {"type": "resource", "resource": {"uri": "file:///b.bin", "blob": "AAAA"}},
    ]
    assert (await call(server.toolset(), "reply", content=content)).text.splitlines() == [
        "Found é",
        "[image, not shown: image/png]",
        "[link to report: file:///report.pdf]",
        "inside",
        "[binary resource, not shown: file:///b.bin]",
    ]


async def test_structured_content_alone_is_also_the_text(server):
    result = await call(server.toolset(), "reply", content=[], structuredContent={"n": 1})
    assert (result.text, result.structured) == ('{"n": 1}', {"n": 1})


async def test_malformed_result_is_an_error_and_the_connection_goes_on(server):
    toolset = server.toolset()
    with pytest.raises(ToolError, match="failed to run tool 'reply'"):
        await call(toolset, "reply", content="not a list")
    await call(toolset, "pid")
    assert len(server.logged("process")) == 1


async def test_server_gets_its_env_and_none_of_the_programs_keys(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-runner")
    env = json.loads((await call(server.toolset(env={"SHOP": "a b"}), "env")).text)
    assert env["SHOP"] == "a b"
    assert "PATH" in env
    assert not {"OPENAI_API_KEY", "PLAIT_SUPERVISED"} & env.keys()


@pytest.mark.parametrize("quirk", ["noisy", "modern"])
async def test_chatty_servers_and_those_with_only_the_newest_protocol_work(server, quirk):
    assert (await call(server.toolset(quirk), "add", a=1, b=2)).text == '{"sum": 3}'
    assert len(server.survivors()) == 1


async def test_missing_command_and_folder_are_named(tmp_path):
    with pytest.raises(ToolError, match="'no-such-server' was not found"):
        await MCPToolset(McpStdioServerParameters(command="no-such-server")).get_tools()
    with pytest.raises(ToolError, match=r"No such file.*gone"):
        await MCPToolset(McpStdioServerParameters(command="sh", cwd=tmp_path / "gone")).get_tools()


async def test_stderr_explains_a_failed_start_without_secrets(server):
    with pytest.raises(ToolError, match=r"The key \[hidden\] has expired.\nExit code 1"):
        await server.toolset("stillborn", env={"SHOP_API_KEY": "sk-live-123456"}).get_tools()


def test_params_take_paths_timedeltas_and_the_sdks_own():
    from mcp import StdioServerParameters

    params = StdioConnectionParams(
        StdioServerParameters(command="uv", args=["x"]), timeout=timedelta(minutes=1)
    )
    assert (params.server_params.command, params.timeout) == ("uv", 60)
    assert McpStdioServerParameters(Path("uv"), args=[Path("a.py")]).args == ["a.py"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MCPToolset("http://127.0.0.1/mcp"), "connection_params is a .* not str"),
        (lambda: MCPToolset(McpStdioServerParameters("uv"), require_approval=1), "names of tools"),
        (lambda: McpStdioServerParameters(command=""), "command"),
        (lambda: McpStdioServerParameters(command="uv", args="run x"), "args"),
        (lambda: McpStdioServerParameters(command="uv", env={"KEY": None}), "env.KEY"),
        (lambda: SseConnectionParams(url="127.0.0.1:80"), "http://"),
        (lambda: SseConnectionParams(url="http://127.0.0.1", timeout=0), "timeout"),
        (lambda: SseConnectionParams(url="http://127.0.0.1", header={}), "header"),
        (
            lambda: SseConnectionParams(url="http://127.0.0.1", headers={"K": "s3cret\nX: 1"}),
            "'K' holds a line",
        ),
    ],
)
def test_wrong_settings_are_refused(make, message):
    with pytest.raises(InvalidArgument, match=message) as caught:
        make()
    assert "s3cret" not in str(caught.value)


def test_params_print_without_secrets():
    http = StreamableHTTPConnectionParams("http://127.0.0.1/?key=s3cret", headers={"K": "s3cret"})
    stdio = StdioConnectionParams(McpStdioServerParameters("uv", args=["s3cret"], env={"K": "s3cret"}))
    assert "s3cret" not in f"{http} {http!r} {stdio} {stdio!r}"
