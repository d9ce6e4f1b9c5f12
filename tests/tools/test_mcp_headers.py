import asyncio
import logging

import pytest

from plait.agents import LlmAgent
from plait.errors import InvalidArgument, RunFailed
from plait.graph import State, StateGraph
from plait.runners import answer
from plait.testing import ScriptedModel, tool_call
from plait.tools import MCPToolset, SseConnectionParams, StreamableHTTPConnectionParams
from plait.tools.mcp import toolset as toolset_module
from tests.support.graphs import App, link, results
from tests.support.mcp_servers import SDK_SERVER, listening
from tests.support.servers import free_port
from tests.support.waiting import until

TOKEN = "tok-0123456789"


@pytest.fixture(scope="module")
def url():
    port = free_port()
    with listening([*SDK_SERVER, str(port)], port, TOKEN=TOKEN, WHOAMI="1"):
        yield f"http://127.0.0.1:{port}"


def headers(ctx):
    return {"Authorization": f"Bearer {ctx.deps}", "X-User": ctx.user_id}


async def async_headers(ctx):
    return headers(ctx)


def toolset_at(url, headers=headers, **options):
    return MCPToolset(StreamableHTTPConnectionParams(url=f"{url}/mcp", headers=headers), **options)


def agent_with(toolset):
    def reply(request):
        return str(found[0]) if (found := results(request)) else tool_call("whoami")

    return LlmAgent("a", model=ScriptedModel(reply), tools=[toolset])


def node_with(toolset):
    async def ask(state):
        return {"node_responses": {"ask": {}}}

    graph = StateGraph(State).add_node("ask", ask).add_mcp_node("who", toolset, "whoami", "ask")
    return link(graph, "ask", "who")


def connections():
    return sum(task.get_name() == "plait-mcp" for task in asyncio.all_tasks())


@pytest.mark.parametrize("build", [agent_with, node_with])
@pytest.mark.parametrize("path", ["mcp", "sse"])
async def test_users_at_once_each_have_a_connection_with_their_own_headers(url, build, path):
    if path == "mcp":
        toolset = toolset_at(url)
    else:
        toolset = MCPToolset(SseConnectionParams(url=f"{url}/sse", headers=async_headers))
    users = ["mia", "noor", "mia", "olaf"]
    async with App(build(toolset), deps=lambda ids: TOKEN).runner as runner:
        done = await asyncio.gather(*(runner.run("hi", user_id=user) for user in users))
        assert all(user in result.text for user, result in zip(users, done, strict=True))
        assert connections() == 3
    assert connections() == 0


async def test_connections_that_were_used_longest_ago_are_closed(url, monkeypatch):
    monkeypatch.setattr(toolset_module, "_MAX_CLIENTS", 2)
    async with App(node_with(toolset_at(url)), deps=lambda ids: TOKEN).runner as runner:
        for user in ("mia", "noor", "olaf", "mia"):
            assert (await runner.run("hi", user_id=user)).text == user
        await until(lambda: connections() == 2)


async def test_tool_that_one_run_listed_is_called_with_the_headers_of_the_run_that_calls(url):
    toolset, kept = toolset_at(url), []

    async def who(state):
        kept.append(await toolset.get_tool("whoami"))
        return {"last_response": (await kept[0].call({})).text}

    async with App(link(StateGraph().add_node("who", who), "who"), deps=lambda ids: TOKEN).runner as runner:
        assert [(await runner.run("hi", user_id=user)).text for user in ("mia", "noor")] == ["mia", "noor"]


async def test_call_after_a_pause_has_the_token_of_the_run_that_resumes_and_no_token_is_kept(url, caplog):
    caplog.set_level(logging.DEBUG)
    tokens = iter([TOKEN, "expired-0123456789", TOKEN])
    app = App(agent_with(toolset_at(url, require_approval=True)), deps=lambda ids: next(tokens))
    async with app.runner:
        [approval] = (await app.send()).questions
        # This server quotes the token that it refuses.
        with pytest.raises(RunFailed, match="401") as failure:
            await app.send(answer({approval.id: {"status": "approved"}}))
        assert "'u'" in (await app.resume()).text
    assert "0123456789" not in repr([await app.session(), app.events, failure.value]) + caplog.text


@pytest.mark.parametrize("given", [None, {"Authorization": 1}, {"Authorization": "secret\nmore"}])
async def test_headers_that_cannot_be_sent_fail_the_run_and_are_not_quoted(url, given):
    with pytest.raises(RunFailed, match="headers") as failure:
        await App(agent_with(toolset_at(url, lambda ctx: given))).run()
    assert "secret" not in str(failure.value)


async def test_headers_function_needs_a_run(url):
    with pytest.raises(InvalidArgument, match="only inside a run"):
        await toolset_at(url).get_tools()
