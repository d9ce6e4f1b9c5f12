import asyncio
import gc
import subprocess
import sys

import psutil
import pytest

from plait.errors import ToolError
from plait.tools import McpStdioServerParameters, MCPToolset
from tests.support.mcp_servers import RawServer, alive, call
from tests.support.waiting import until


@pytest.fixture
async def server(tmp_path):
    async with RawServer(tmp_path) as server:
        yield server
    assert server.survivors() == []


async def pid(toolset):
    return int((await call(toolset, "pid")).text)


async def test_parallel_first_calls_share_one_process(server):
    toolset = server.toolset()
    results = await asyncio.gather(*(call(toolset, "add", a=n, b=1) for n in range(20)))
    assert [result.text for result in results] == [f'{{"sum": {n + 1}}}' for n in range(20)]
    assert len(server.logged("process")) == server.logged("method").count("initialize") == 1


async def test_slow_call_does_not_hold_up_others_and_cancel_reaches_the_server(server):
    toolset = server.toolset()
    slow = asyncio.create_task(call(toolset, "sleep", seconds=60))
    await until(lambda: server.logged("call"))
    first = await pid(toolset)
    slow.cancel()
    await until(lambda: "notifications/cancelled" in server.logged("method"))
    assert await pid(toolset) == first


async def test_cancelling_the_call_that_connects_leaves_the_others_alone(server):
    toolset = server.toolset()
    first, second = asyncio.create_task(pid(toolset)), asyncio.create_task(pid(toolset))
    await asyncio.sleep(0)
    first.cancel()
    assert [await second] == server.logged("process")


async def test_closed_toolset_connects_again(server):
    toolset = server.toolset()
    await toolset.close()
    first = await pid(toolset)
    await asyncio.gather(toolset.close(), toolset.close())
    assert server.survivors() == []
    assert await pid(toolset) != first


@pytest.mark.parametrize(("quirks", "sign"), [((), "tools/call"), (("mute",), "initialize")])
async def test_close_fails_what_is_under_way_and_starts_nothing(server, quirks, sign):
    toolset = server.toolset(*quirks)
    slow = asyncio.create_task(call(toolset, "sleep", seconds=60))
    await until(lambda: sign in server.logged("method"))
    await toolset.close()
    with pytest.raises(ToolError, match="the toolset was closed"):
        await slow
    assert len(server.logged("process")) == 1


async def test_server_that_died_while_idle_is_replaced_without_an_error(server):
    toolset = server.toolset()
    tool = await toolset.get_tool("pid")
    first = await pid(toolset)
    process = psutil.Process(first)
    process.kill()
    # Blocking, so that the event loop has seen nothing yet.
    process.wait(30)
    assert int((await tool.call({})).text) != first


async def test_crash_is_noticed_although_children_hold_the_pipes(server):
    toolset = server.toolset()
    await call(toolset, "spawn")
    with pytest.raises(ToolError, match=r"was lost(?s:.*)Exit code 3"):
        await call(toolset, "crash")
    assert server.survivors() == []


async def test_timeout_of_a_slow_tool_keeps_the_server_and_is_not_retried(server):
    toolset = server.toolset(timeout=0.5)
    first = await pid(toolset)
    listings = server.logged("method").count("tools/list")
    with pytest.raises(ToolError, match=r"timed out after 0\.5 s when asked to run tool 'sleep'"):
        await call(toolset, "sleep", seconds=60)
    # The check of the server's health, which it answers before the next call.
    await until(lambda: server.logged("method").count("tools/list") > listings)
    assert await pid(toolset) == first
    assert server.logged("call").count("sleep") == 1


async def test_server_that_hangs_is_replaced(server):
    toolset = server.toolset(timeout=0.5)
    first = await pid(toolset)
    with pytest.raises(ToolError, match="timed out"):
        await call(toolset, "freeze", seconds=60)
    await until(lambda: not alive([first]))
    assert await pid(toolset) != first


async def test_server_that_never_answers_times_out_and_is_ended(server):
    with pytest.raises(ToolError, match=r"timed out after 0\.3 s"):
        await server.toolset("mute", "stubborn", connect_timeout=0.3).get_tools()
    assert server.survivors() == []


async def test_short_timeout_for_requests_does_not_bound_the_start(server):
    assert await server.toolset("sleepy", timeout=1, connect_timeout=None).get_tools()


async def test_toolset_works_in_one_event_loop_after_another(server):
    toolset = server.toolset()
    first = await asyncio.to_thread(asyncio.run, pid(toolset))
    assert server.survivors() == []
    assert await pid(toolset) != first


async def test_process_of_a_loop_that_stopped_is_ended(server):
    toolset = server.toolset()
    loop = asyncio.new_event_loop()
    first = await asyncio.to_thread(loop.run_until_complete, pid(toolset))
    second = await pid(toolset)
    await until(lambda: not alive([first]))
    assert server.survivors() == [second]
    await asyncio.to_thread(loop.run_until_complete, asyncio.wait(asyncio.all_tasks(loop)))
    loop.close()


async def test_loops_in_two_threads_do_not_disturb_each_other(server):
    toolset = server.toolset()
    first = await pid(toolset)
    await asyncio.to_thread(asyncio.run, pid(toolset))
    assert await pid(toolset) == first


async def test_forgotten_toolset_ends_its_server(server):
    await pid(MCPToolset(McpStdioServerParameters(sys.executable, args=server.args())))
    gc.collect()
    await until(lambda: not server.survivors())


PROGRAM = """
import asyncio, os, sys
from plait.tools import MCPToolset, McpStdioServerParameters

toolset = MCPToolset(McpStdioServerParameters(sys.executable, args=sys.argv[2:]))

async def main():
    await (await toolset.get_tool("spawn")).call({})
    if sys.argv[1] == "killed":
        os.kill(os.getpid(), 9)

asyncio.run(main())
"""


@pytest.mark.parametrize(("end", "code", "quirk"), [("returns", 0, ""), ("killed", -9, "stubborn")])
async def test_no_process_outlives_a_program_that_never_closes(server, end, code, quirk):
    command = [sys.executable, "-W", "error", "-c", PROGRAM, end, *server.args(quirk)]
    program = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (program.returncode, program.stderr) == (code, "")
    assert len(server.logged("process")) == 3
    await until(lambda: not server.survivors())
