import asyncio
from datetime import date

import pytest

from plait.agents import LlmAgent
from plait.errors import GraphError, RunFailed, ToolError
from plait.graph import GraphAgent, NodeCallbacks, NodeExecutionMetadata, RetryPolicy, State, StateGraph
from plait.runners import Runner
from plait.sessions import InMemorySessionService
from plait.testing import ScriptedModel, tool_call
from plait.tools import McpStdioServerParameters, MCPToolset
from plait.types import Content, FunctionResponse, Part
from tests.support.mcp_servers import RawServer
from tests.support.waiting import until

RETRY = RetryPolicy(initial_interval=0.01, jitter=False, retry_on=Exception)


@pytest.fixture
async def server(tmp_path):
    async with RawServer(tmp_path) as server:
        yield server


def runner_of(agent):
    if isinstance(agent, StateGraph):
        agent = GraphAgent("shop", graph=agent.compile())
    return Runner("app", agent, InMemorySessionService())


def calling(toolset, tool, args=None, **options):
    """A runner whose MCP node gets `args`, or else the user's text."""

    async def prepare(state):
        return {"node_responses": {"prepare": state["user_input"] if args is None else args}}

    graph = StateGraph(State).add_node("prepare", prepare)
    graph.add_mcp_node("call", toolset, tool, "prepare", **options)
    return runner_of(graph.set_entry_point("prepare").add_edge("prepare", "call").set_finish_point("call"))


def send(runner, message="{}"):
    return runner.run(message, user_id="ann", session_id="s")


def answer(paused, **response):
    [question] = paused.interrupts
    return Content(parts=[Part(function_response=FunctionResponse(id=question.id, response=response))])


@pytest.mark.parametrize("args", [{"a": 3, "b": 5}, '{"a": 3, "b": 5}', '```json\n{"a": 3, "b": 5}\n```'])
async def test_arguments_are_a_dict_or_json_text(server, args):
    result = await send(calling(server.toolset(), "add", args))
    assert result.text == result.state["last_response"] == '{"sum": 8}'
    assert result.state["node_responses"]["call"] == {"sum": 8}


async def test_response_is_json_where_it_parses_and_structured_content_is_kept(server):
    toolset = server.toolset()
    for text, response in [("plain", "plain"), ("NaN", "NaN"), ("null", None), ("[0]", [0])]:
        args = {"content": [{"type": "text", "text": text}], "structuredContent": {"day": date(2026, 1, 2)}}
        state = (await send(calling(toolset, "reply", args))).state
        assert (state["last_response"], state["node_responses"]["call"]) == (text, response)
        assert state["node_structured"]["call"] == {"day": "2026-01-02"}


async def test_node_is_of_type_tool(server):
    events = calling(server.toolset(), "pid").run_async(user_id="ann", session_id="s", new_message="{}")
    nodes = [NodeExecutionMetadata.from_event(event) async for event in events]
    assert {node.node_type for node in nodes if node and node.node_id == "call"} == {"tool"}


async def test_ten_calls_use_one_process_and_one_connection(server):
    async with calling(server.toolset(), "pid") as runner:
        assert {int((await send(runner)).text) for _ in range(10)} == set(server.logged("process"))
    assert server.logged("method").count("initialize") == len(server.logged("process")) == 1
    assert server.logged("method").count("tools/list") == 3
    assert server.survivors() == []


async def test_closing_one_runner_from_another_task_leaves_the_other_working(server):
    first, second = calling(server.toolset(), "pid"), calling(server.toolset(), "pid")
    await send(first)
    pid = (await send(second)).text
    await asyncio.create_task(first.close())
    assert server.survivors() == [int(pid)]
    assert (await send(second)).text == pid


async def test_shared_toolset_closes_with_its_last_runner_and_serves_the_next(server):
    toolset = server.toolset()
    first, second = calling(toolset, "pid"), calling(toolset, "pid")
    pid = (await send(first)).text
    await send(second)
    await first.close()
    assert (await send(second)).text == pid
    await second.close()
    assert server.survivors() == []
    assert (await send(calling(toolset, "pid"))).text != pid


async def test_server_that_exits_mid_call_fails_the_node_and_the_next_call_reconnects(server):
    toolset = server.toolset(timeout=3600)
    with pytest.raises(RunFailed, match=r"not sent again(?s:.*)disk on fire\nExit code 3") as caught:
        await send(calling(toolset, "crash", {"last_words": "disk on fire"}))
    assert (caught.value.node, type(caught.value.cause)) == ("call", ToolError)
    assert int((await send(calling(toolset, "pid"))).text) == server.logged("process")[1]
    assert server.logged("call") == ["crash", "pid"]


async def test_server_that_ignores_sigterm_and_forks_has_no_survivors(server):
    async with calling(server.toolset("stubborn"), "spawn") as runner:
        await send(runner)
        assert len(server.survivors()) == 3
    assert server.survivors() == []


async def test_tool_on_the_third_page_is_called(server):
    assert (await send(calling(server.toolset(), "orders.find"))).text == '"orders.find"'


async def test_error_result_fails_the_node_despite_structured_content(server):
    args = {"isError": True, "content": [{"type": "text", "text": "No stock"}], "structuredContent": {"n": 0}}
    with pytest.raises(RunFailed, match="No stock"):
        await send(calling(server.toolset(), "reply", args))


@pytest.mark.parametrize(
    ("tool", "args", "message"),
    [
        ("sum", {}, "no tool 'sum'. Its tools are: 'crash', .*'add', 'orders.find'"),
        ("add", {"a": "3"}, "a: '3' is not of type 'number'.*'b' is a required"),
        ("add", "three and five", r"a JSON object, but node_responses\['prepare'\] is 'three and five'"),
        ("add", [3, 5], "must be a dict"),
    ],
)
async def test_bad_request_names_its_cause_and_is_not_sent(server, tool, args, message):
    with pytest.raises(RunFailed, match=message):
        await send(calling(server.toolset(), tool, args))
    assert server.logged("call") == []


async def test_missing_command_is_named():
    with pytest.raises(RunFailed, match="'no-such-server' was not found"):
        await send(calling(MCPToolset(McpStdioServerParameters(command="no-such-server")), "add"))


async def test_source_node_must_exist_and_write_the_arguments(server):
    async def prepare(state):
        return {}

    def graph(source):
        graph = StateGraph(State).add_node("prepare", prepare).set_entry_point("prepare")
        return graph.add_mcp_node("call", server.toolset(), "add", source).add_edge("prepare", "call")

    with pytest.raises(GraphError, match=r"'prepair' is not a node. Did you mean 'prepare'"):
        graph("prepair").compile()
    with pytest.raises(RunFailed, match="'prepare' must run first"):
        await send(runner_of(graph("prepare")))
    with pytest.raises(GraphError, match="must be an MCPToolset"):
        calling(None, "add")


async def test_retry_repeats_a_failed_call_but_not_one_that_worked(server):
    with pytest.raises(RunFailed):
        await send(calling(server.toolset(), "reply", {"isError": True, "content": []}, retry=RETRY))
    failures, callbacks = [OSError("the audit log is down")], NodeCallbacks()

    def audit(ctx, state, result, error):
        if failures:
            raise failures.pop()

    callbacks.register_after_node(audit)
    await send(calling(server.toolset(), "pid", retry=RETRY, callbacks=callbacks))
    assert server.logged("call") == ["reply", "reply", "reply", "pid"]


async def test_cancel_stops_a_call_and_the_server_goes_on(server):
    runner = calling(server.toolset(), "sleep")
    running = asyncio.create_task(send(runner, '{"seconds": 3600}'))
    await until(lambda: server.logged("call"))
    await runner.cancel_run_async(user_id="ann", session_id="s")
    assert (await running).status == "cancelled"
    assert (await send(runner, '{"seconds": 0}')).status == "completed"
    assert len(server.logged("process")) == 1


async def test_node_waits_for_approval_and_a_rejection_fails_it(server):
    runner = calling(server.toolset(require_approval=True), "add", {"a": 1, "b": 2})
    paused = await send(runner)
    assert paused.interrupts[0].payload["args"] == {"a": 1, "b": 2}
    assert (
        await send(runner, answer(paused, status="approved", args={"a": 1, "b": 9}))
    ).text == '{"sum": 10}'
    with pytest.raises(RunFailed, match="rejected this call"):
        await send(runner, answer(await send(runner), status="rejected"))
    assert server.logged("call") == ["add"]


async def test_tool_whose_schema_python_cannot_check_can_be_approved(server):
    runner = calling(server.toolset(require_approval=True), "orders.find", {"name": "Zoë"})
    assert (await send(runner, answer(await send(runner), status="approved"))).status == "completed"


def as_llm_node(model, toolset):
    graph = StateGraph(State).add_llm_node("clerk", model, "Help.", tools={"shop": toolset})
    return runner_of(graph.set_entry_point("clerk"))


def as_agent(model, toolset):
    return runner_of(LlmAgent(name="clerk", model=model, tools=[toolset]))


def told(model):
    return [response.response for response in model.requests[-1].contents[-1].get_function_responses()]


@pytest.mark.parametrize("make", [as_llm_node, as_agent])
async def test_model_gets_the_tools_their_results_and_their_errors(server, make):
    structured = tool_call("reply", content=[], structuredContent={"n": 1})
    model = ScriptedModel(
        [[tool_call("crash"), tool_call("add", a=1), tool_call("add", a=1, b=2), structured], "3"]
    )
    async with make(model, server.toolset()) as runner:
        assert (await send(runner)).text == "3"
    assert len(model.requests[0].tools) == 10
    crashed, wrong, *results = told(model)
    assert "Exit code 3" in crashed["error"]
    assert "'b' is a required" in wrong["error"]
    assert results == [{"result": '{"sum": 3}'}, {"n": 1}]
    assert server.survivors() == []


@pytest.mark.parametrize("make", [as_llm_node, as_agent])
async def test_models_call_waits_for_approval_across_a_closed_runner(server, make):
    model = ScriptedModel([[tool_call("pid"), tool_call("add", a=1, b=2)], "3"])
    async with make(model, server.toolset(require_approval=["add"])) as runner:
        paused = await send(runner)
    assert server.logged("call") == ["pid"]
    async with Runner("app", runner.agent, runner.session_service) as runner:
        assert (await send(runner, answer(paused, status="approved"))).text == "3"
    assert server.logged("call") == ["pid", "add"]
