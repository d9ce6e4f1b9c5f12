"""The agent as an MCP tool, through the SDK's client."""

import asyncio
import json
import sys
from pathlib import Path

import mcp
import pytest

from plait.agents import LlmAgent
from plait.server.mcp import calls, progress
from plait.testing import ScriptedModel
from tests.server import scenario
from tests.server.harness import Gate, S, echo, payouts, refunds
from tests.server.protocols import MCP, RPC_HEADERS, Reports, User, mcp_client, rpc, text_of
from tests.support.graphs import chain
from tests.support.waiting import until

IN_S = {"session_id": "s"}
ANSWERING = {"mcp": True, "agents_may_answer": True}
# With the handshake of the older revisions, and without.
both_revisions = pytest.mark.parametrize("mode", ["legacy", "auto"])


def answering(paused, answer):
    [question] = paused.structured_content["interrupts"]
    return {"session_id": paused.structured_content["session_id"], "answers": {question["id"]: answer}}


async def test_a_run_streams_pauses_survives_a_kill_and_pays_once(tmp_path):
    headers = {"Authorization": f"Bearer {scenario.TOKEN}"}

    async def ask(url):
        async with mcp_client(url, headers) as client:
            paused = await client.call_tool(
                "flow", {"message": "Pay."}, progress_callback=(reports := Reports())
            )
        [question] = paused.structured_content["interrupts"]
        assert question["response_schema"]["required"] == ["ok"]
        # A client may show its model only the text.
        for needed in (
            question["id"],
            scenario.QUESTION,
            paused.structured_content["session_id"],
            "flow_answer",
        ):
            assert needed in text_of(paused)
        return reports[-1], paused

    async def reply(url, paused):
        async with mcp_client(url, headers) as client:
            done, again = [
                await client.call_tool("flow_answer", answering(paused, scenario.APPROVAL)) for _ in "12"
            ]
        assert again.is_error
        assert "answered already" in text_of(again)
        return done.content[0].text

    await scenario.survives_a_kill(tmp_path, ask, reply, **ANSWERING)


async def test_over_stdio_the_user_answers_in_the_next_process_and_prints_stay_off_the_wire(tmp_path):
    served = Path(__file__).with_name("served.py").read_text()
    noisy = served.replace("    with Path(", "    print('noise', end='')\n    with Path(")
    (tmp_path / "agent.py").write_text(f"print('noise', end='', flush=True)\n{noisy}")
    server = mcp.StdioServerParameters(
        command=sys.executable, args=["-m", "plait", "mcp", "agent.py"], cwd=tmp_path
    )
    faults = []

    async def note_fault(message):
        if isinstance(message, Exception):
            faults.append(message)

    async with mcp.Client(server, message_handler=note_fault) as client:
        paused = await client.call_tool(
            "served", {"message": "ask"}, progress_callback=(reports := Reports())
        )
    assert reports[1:] == ["Running first", "Running wait", "Running last"]
    user = User({"answer": '{"verdict": "yes"}'})
    async with mcp.Client(
        server, mode="legacy", message_handler=note_fault, elicitation_callback=user
    ) as client:
        done = await client.call_tool(
            "served_result", {"session_id": paused.structured_content["session_id"]}
        )
    assert (done.structured_content["text"], faults) == ("yes", [])
    assert (tmp_path / "ask.log").read_text().split() == ["first", "wait", "last"]


async def test_over_stdio_an_oversized_or_garbled_line_is_refused_and_the_next_is_served(tmp_path):
    served = Path(__file__).with_name("served.py").read_text()
    # A node that reads standard input must not get the client's lines.
    (tmp_path / "agent.py").write_text(
        served.replace("    with Path(", "    sys.stdin.read()\n    with Path(")
    )
    command = "-m", "plait", "mcp", "agent.py", "--max-body-bytes=1000", "--agents-may-answer"
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, *command, cwd=tmp_path, stdin=pipe, stdout=pipe
    )

    async def exchange(message):
        process.stdin.write((message if isinstance(message, bytes) else json.dumps(message).encode()) + b"\n")
        return json.loads(await process.stdout.readline())

    try:
        about = {"name": "editor", "version": "1"}
        await exchange(rpc("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=about))
        large = {"name": "served", "arguments": {"id": 1, "message": "x" * 5000}}
        for message, id, code in [
            (rpc("tools/call", **large), 7, -32600),
            ({"method": "tools/call", "params": large, "jsonrpc": "2.0", "id": "last"}, "last", -32600),
            (b"x" * 1001, None, -32600),
            (rpc("tools/call", name="served_answer", arguments={"euros": float("nan")}), 7, -32700),
            (b"[" * 1000, None, -32700),
            (b"\xff", None, -32700),
        ]:
            reply = await exchange(message)
            assert (reply["id"], reply["error"]["code"]) == (id, code)
        assert "served_answer" in str(await exchange(rpc("tools/list")))
        reply = await exchange(rpc("tools/call", name="served", arguments={"message": "hi"}))
        assert reply["result"]["content"][0]["text"] == "done"
    finally:
        process.stdin.close()
        assert await process.wait() == 0


@both_revisions
async def test_a_long_run_is_reported_as_running_before_a_client_would_give_up(serve, mode, monkeypatch):
    gate = Gate()
    async with mcp_client((await serve(gate.graph, mcp=True)).base_url, mode=mode) as client:
        with monkeypatch.context() as patch:
            patch.setattr(calls, "WAIT_SECONDS", 0.01)
            running = await client.call_tool("flow", {"message": "hi"})
            session = {"session_id": running.structured_content["session_id"]}
            for result in running, await client.call_tool("flow_result", session):
                assert (result.is_error, result.structured_content["status"]) == (False, "running")
                assert session["session_id"] in text_of(result)
        gate.opened.set()
        assert (await client.call_tool("flow_result", session)).content[0].text == "You said hi"
    assert gate.calls == ["first", "wait"]


async def test_a_call_that_is_repeated_with_its_key_runs_once(serve):
    gate = Gate()
    gate.opened.set()
    async with mcp_client((await serve(gate.graph, mcp=True)).base_url) as client:
        first, again, other, unfit = [
            await client.call_tool("flow", {"message": "hi"}, meta={"plait/idempotency_key": key})
            for key in ("a", "a", "b", 3)
        ]
    assert first.structured_content == again.structured_content != other.structured_content
    assert (unfit.is_error, gate.calls.count("first")) == (True, 2)


@both_revisions
async def test_the_tool_has_the_agents_name_and_a_session_keeps_the_conversation(serve, mode):
    model = ScriptedModel(["Hello.", "Again."])
    http = await serve(LlmAgent("clerk", description="Answers about orders.", model=model), mcp=True)
    async with mcp_client(http.base_url, mode=mode) as client:
        tools = (await client.list_tools()).tools
        first = await client.call_tool("clerk", {"message": "one", "session_id": None})
        session = {"session_id": first.structured_content["session_id"]}
        second = await client.call_tool("clerk", {"message": "two"} | session)
        assert (await client.call_tool("clerk_result", session)).structured_content["text"] == "Again."
    assert [tool.name for tool in tools] == ["clerk", "clerk_result", "clerk_cancel"]
    assert (tools[0].description, tools[0].input_schema["required"]) == ("Answers about orders.", ["message"])
    assert (first.content[0].text, second.content[0].text, second.is_error) == ("Hello.", "Again.", False)
    assert [each.get_text() for each in model.requests[1].contents] == ["one", "Hello.", "two"]


@both_revisions
async def test_a_run_outlasts_its_call_and_progress_tells_where_to_find_it(serve, mode, monkeypatch):
    monkeypatch.setattr(progress, "HEARTBEAT_SECONDS", 0.02)
    gate, reports, later = Gate(), Reports(), Reports()
    http = await serve(gate.graph, mcp=True)
    async with mcp_client(http.base_url, mode=mode) as client:
        call = asyncio.create_task(client.call_tool("flow", {"message": "hi"}, progress_callback=reports))
        await until(lambda: reports.count("wait: one ") > 1)
        call.cancel()
    await until(lambda: http.api.state.plait.followers == 0)
    session = {"session_id": reports[0].removeprefix("Session ")}
    async with mcp_client(http.base_url, mode=mode) as client:
        call = asyncio.create_task(client.call_tool("flow_result", session, progress_callback=later))
        await until(lambda: later)
        gate.opened.set()
        assert (await call).content[0].text == "You said hi"
    assert list(dict.fromkeys(reports))[1:] == ["Running first", "Running wait", "wait: one "]
    assert gate.calls == ["first", "wait"]


async def test_a_paused_session_refuses_a_message_until_it_is_cancelled(serve):
    async with mcp_client((await serve(refunds(paid := []), **ANSWERING)).base_url) as client:
        paused = await client.call_tool("flow", {"message": "hi"} | IN_S)
        refused = await client.call_tool("flow", {"message": "hi"} | IN_S)
        assert refused.is_error
        assert "flow_cancel" in text_of(refused)
        assert (await client.call_tool("flow_result", IN_S)).structured_content == paused.structured_content
        assert (await client.call_tool("flow_cancel", IN_S)).structured_content["status"] == "cancelled"
        assert (await client.call_tool("flow_answer", answering(paused, {"ok": True}))).is_error
        assert not (await client.call_tool("flow", {"message": "hi"} | IN_S)).is_error
    assert paid == []


async def test_a_run_that_waits_says_so_and_has_its_result_later(serve):
    http = await serve(payouts(), mcp=True)
    async with mcp_client(http.base_url) as client:
        waiting = (await client.call_tool("flow", {"message": "bank"} | IN_S)).structured_content
        assert (waiting["status"], waiting["waits"][0]["signal"]) == ("waiting", "paid")
        await http.post(f"{S}/signals/paid", json={"ok": True})
        await http.reaches("completed")
        assert (await client.call_tool("flow_result", IN_S)).content[0].text == "bank: ok=True"


async def test_a_failure_is_an_error_with_its_cause(serve):
    async def fragile(state):
        raise RuntimeError("No stock.")

    async with mcp_client((await serve(chain(fragile), mcp=True)).base_url) as client:
        failed = await client.call_tool("flow", {"message": "hi"})
    assert (failed.is_error, failed.structured_content["status"]) == (True, "failed")
    assert "No stock." in text_of(failed)


async def test_bad_arguments_are_explained_to_the_model_and_store_nothing(serve):
    http = await serve(chain(echo), **ANSWERING)
    async with mcp_client(http.base_url) as client:
        for tool, arguments, says in [
            ("flow", None, "message: Field required"),
            ("flow", {"message": ""}, "message"),
            ("flow", {"message": "hi", "user": "bob"}, "user: Extra"),
            ("flow", {"message": "hi", "session_id": "x" * 500}, "session_id must be"),
            ("flow_answer", {"answers": {}} | IN_S, "answers"),
            ("flow_answer", {"answers": {"i": "yes"}} | IN_S, "answers.i"),
            ("flow_answer", {"answers": {"i": {}}} | IN_S, "'s'"),
            ("flow_result", IN_S, "'s'"),
            ("flow_cancel", IN_S, "'s'"),
        ]:
            result = await client.call_tool(tool, arguments)
            assert result.is_error
            assert says in text_of(result)
        with pytest.raises(mcp.MCPError, match="Did you mean 'flow'"):
            await client.call_tool("flo", {})
    for body, code in (None, -32700), ([], -32600), (rpc("dance"), -32601), (rpc("tools/call"), -32602):
        reply = await http.post(MCP, json=body, headers=RPC_HEADERS)
        assert f'"code":{code}' in reply.text, body
    assert not await http.runner.session_service.list_sessions()
