"""Servers that bend the protocol, and results of every shape, as a model gets them."""

import base64
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plait.errors import ToolError
from plait.tools import McpStdioServerParameters, MCPToolset
from plait.tools.mcp.listing import model_names
from plait.tools.results import to_response
from plait.types import Part
from tests.support.mcp_servers import SDK_SERVER, RawServer, call

PNG = b"\x89PNG\r\n\x1a\n" + bytes(300)
ENCODED = base64.b64encode(PNG).decode()


@pytest.fixture
async def server(tmp_path):
    async with RawServer(tmp_path) as server:
        yield server


def tool(name, **more):
    return {"name": name, "inputSchema": {"type": "object"}, **more}


def page(*tools, cursor=None):
    return {"tools": [tool(each) if isinstance(each, str) else each for each in tools], "nextCursor": cursor}


def listing(server, *pages, **options):
    """A toolset whose server answers each request for a list with the next page. None is an error."""
    return server.toolset(env={"PAGES": json.dumps(pages)}, **options)


async def names(toolset):
    return [each.name for each in await toolset.get_tools()]


@pytest.mark.parametrize(
    "pages",
    [
        [page("a", cursor="1"), page("b", cursor="1")],
        [page("a", cursor="1"), page(cursor="2"), page("a", "b", cursor="1")],
        [page("a", cursor=""), page("b")],
        [page("a", "b", cursor=""), page("a", "b", cursor="")],
        [page("a", "b", cursor=""), None],
    ],
    ids=["repeats", "cycles", "empty goes on", "empty starts again", "empty is refused"],
)
async def test_every_tool_is_listed_once_whatever_the_cursors(server, pages):
    assert await names(listing(server, *pages)) == ["a", "b"]
    assert server.logged("method").count("tools/list") == len(pages)


async def test_page_that_fails_is_not_taken_for_the_end(server):
    with pytest.raises(ToolError, match="failed to list its tools"):
        await listing(server, page("a", cursor="1"), None).get_tools()


async def test_order_stays_when_the_server_shuffles_its_list(server):
    toolset = listing(server, page("b", "a", "c"), page("new", "c", "b", "a"))
    assert [await names(toolset), await names(toolset)] == [["b", "a", "c"], ["b", "a", "c", "new"]]


async def test_malformed_tools_are_repaired_or_left_out_with_one_warning(server, caplog):
    odd = page(
        {"name": "no_schema"},
        tool("no_type", inputSchema={"properties": {"a": {"type": "string"}}}),
        tool("from_php", inputSchema={"type": "object", "properties": [], "required": None}),
        tool("odd_extras", description=7, annotations={"readOnlyHint": []}, outputSchema={"type": "array"}),
        tool("takes_text", inputSchema={"type": "string"}),
        {"description": "No name."},
        "plain",
    )
    toolset = listing(server, odd, odd)
    for _ in range(2):
        assert await names(toolset) == ["no_schema", "no_type", "from_php", "odd_extras", "plain"]
    assert (await call(toolset, "odd_extras")).text == '"odd_extras"'
    assert ["takes_text" in message for message in caplog.messages] == [True, False]


async def test_tools_whose_names_become_equal_each_reach_their_own(server):
    remote = ["天气", "订单", "a.b", "a_b", "x" * 64 + "1", "x" * 64 + "2"]
    tools = await listing(server, page(*remote), require_approval=["a.b"]).get_tools()
    for each in tools:
        await each.call({})
    assert server.logged("call") == remote
    assert len({each.name for each in tools}) == 6
    assert (tools[0].description, tools[3].name) == ("天气", "a_b")
    assert [each for each in tools if each.require_approval] == [tools[2]]


@given(st.sets(st.text("a._é", max_size=3)), st.sampled_from(["", "shop_", "p" * 63]))
def test_names_for_models_are_valid_distinct_and_independent_of_order(remote, prefix):
    named = model_names(sorted(remote), prefix)
    assert len(set(named.values())) == len(remote)
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in named.values())
    assert named == model_names(sorted(remote, reverse=True), prefix)


async def test_progress_keeps_a_call_alive_up_to_the_total(server):
    toolset = listing(server, page("work"), page("work"), timeout=0.8, total_timeout=1.6)
    assert (await call(toolset, "work", seconds=1)).text == '"work"'
    with pytest.raises(ToolError, match=r"timed out after 1\.6 s \(`total_timeout`\)"):
        await call(toolset, "work", seconds=60)


async def told(toolset, name, **args):
    return to_response(await (await toolset.get_tool(name)).run(args, None))


def text(words):
    return {"type": "text", "text": words}


async def test_model_gets_text_and_structure_once_each(server):
    toolset = server.toolset()
    for texts, structured, expected in [
        (["Opens at nine."], {"ok": True}, {"content": "Opens at nine.", "structured": {"ok": True}}),
        (['{"n": 1}', "Stale."], {"n": 1}, {"content": '{"n": 1}\nStale.', "structured": {"n": 1}}),
        (['{\n  "n": 1\n}'], {"n": 1}, {"n": 1}),
        (["a", "b"], {"result": ["a", "b"]}, {"result": ["a", "b"]}),
    ]:
        result = {"content": [*map(text, texts)], "structuredContent": structured}
        assert await told(toolset, "reply", **result) == (expected, [])


async def test_text_that_the_sdk_wraps_is_told_once():
    async with MCPToolset(McpStdioServerParameters(SDK_SERVER[0], args=SDK_SERVER[1:])) as toolset:
        for words in ("hi", "12"):
            assert await told(toolset, "repeat", text=words) == ({"result": words}, [])


async def test_model_gets_images_and_files_as_such_and_never_as_base64(server):
    content = [
        text("The scan:"),
        {"type": "image", "data": ENCODED, "mimeType": "image/png"},
        {"type": "resource", "resource": {"uri": "file:///a.pdf", "blob": "JVBERi0="}},
        {"type": "image", "data": "not base64!", "mimeType": "image/gif"},
    ]
    toolset = server.toolset()
    for structured in ({}, {"structuredContent": {"files": [{"data": ENCODED}]}}):
        response, files = await told(toolset, "reply", content=content, **structured)
        assert files == [Part.from_bytes(PNG, "image/png"), Part.from_bytes(b"%PDF-", "application/pdf")]
        assert response["content" if structured else "result"] == [
            "The scan:",
            "[attachment 1: image/png]",
            "[attachment 2: application/pdf]",
            "[image, not shown: image/gif]",
        ]
        assert ENCODED not in json.dumps(response)
