"""What A2A and MCP have in common: access, refusals, privacy, and where they can be served."""

import asyncio
import json
import signal

import mcp
import pytest
from a2a import types
from a2a.utils import errors
from fastapi import FastAPI, Request

from plait import server
from plait.agents import LlmAgent
from plait.errors import InvalidArgument, ModelError
from plait.memory import MemoryStore
from plait.runners import Runner
from plait.server import OPERATOR, permits
from plait.sessions import InMemorySessionService
from plait.testing import ScriptedModel, tool_call
from plait.workers import TemporalConfig, Worker
from tests.server.harness import Gate, S, as_user, assert_refused, by_header, echo, payouts, refunds
from tests.server.protocols import (
    A2A,
    CARD,
    MCP,
    RPC_HEADERS,
    Reports,
    a2a_client,
    answer_of,
    gathered,
    get,
    mcp_client,
    questions,
    request,
    rpc,
    send,
    state,
    text_of,
)
from tests.support.graphs import agent_of, chain
from tests.support.waiting import until

BOTH = {"a2a": True, "mcp": True, "agents_may_answer": True}


async def test_each_protocol_is_off_until_it_is_turned_on(serve):
    for options in {}, {"a2a": True}, {"mcp": True}:
        http = await serve(chain(echo), **options)
        for name, method, path in [
            ("a2a", "GET", CARD),
            ("a2a", "POST", A2A),
            ("a2a", "GET", "/.well-known/agent-card.json"),
            ("mcp", "POST", MCP),
        ]:
            assert ((await http.request(method, path)).status_code != 404) == (name in options)
        assert (await http.get("/openapi.json")).status_code == 200
    with pytest.raises(InvalidArgument, match="mcp must be True or False"):
        await serve(chain(echo), mcp="no")


@pytest.mark.parametrize(
    ("headers", "status"),
    [({"X-User": ""}, 401), (as_user("bob"), 403), (as_user("mia", "finance"), 403)],
    ids=["nobody", "another user", "an approver"],
)
async def test_only_its_user_reaches_a_session(serve, headers, status):
    http = await serve(payouts(), identify=by_header, **BOTH)
    async with a2a_client(http.base_url, as_user("u")) as client:
        task = await send(client, "approve", context_id="s")
    before, answers = await http.read(S), {questions(task)[0]["id"]: {"ok": True}}
    message = {"messageId": "m", "role": "ROLE_USER", "taskId": task.id, "parts": [{"data": {"ok": True}}]}
    calls = [
        *(("a2a", rpc(method, id=task.id)) for method in ("GetTask", "CancelTask", "SubscribeToTask")),
        *(("a2a", rpc(method, message=message)) for method in ("SendMessage", "SendStreamingMessage")),
        ("a2a", rpc("ListTasks", contextId="s", tenant="u")),
        ("mcp", rpc("tools/list")),
        ("mcp", rpc("tools/call", name="flow", arguments={"session_id": "s2", "message": "hi"})),
        ("mcp", rpc("tools/call", name="flow_answer", arguments={"session_id": "s", "answers": answers})),
        ("mcp", rpc("tools/call", name="flow_result", arguments={"session_id": "s"})),
        ("mcp", rpc("tools/call", name="flow_cancel", arguments={"session_id": "s"})),
    ]
    assert (await http.get(CARD, headers=headers)).status_code == status
    for protocol, body in calls:
        refused = await http.post(f"/v1/users/u/{protocol}", json=body, headers=RPC_HEADERS | headers)
        assert (refused.status_code, refused.json()["error"]["code"]) == (status, -32600), body
        if own := headers["X-User"]:
            reply = await http.post(f"/v1/users/{own}/{protocol}", json=body, headers=RPC_HEADERS | headers)
            assert reply.status_code == 200
            assert "Pay 40?" not in reply.text
    assert await http.read(S) == before


@pytest.mark.parametrize("headers", [as_user("u", "finance"), {}], ids=["its user", "an operator"])
async def test_an_interrupt_that_names_approvers_waits_for_one_of_them(serve, headers):
    http = await serve(payouts(), identify=by_header, **BOTH)
    async with a2a_client(http.base_url, headers) as client, mcp_client(http.base_url, headers) as tools:
        task = await send(client, "approve", context_id="s")
        [question] = questions(task)
        with pytest.raises(errors.InvalidParamsError, match="may answer"):
            await send(client, {"ok": True}, task=task)
        refused = await tools.call_tool(
            "flow_answer", {"session_id": "s", "answers": {question["id"]: {"ok": True}}}
        )
        assert "may answer" in text_of(refused)
        stream = client.subscribe(types.SubscribeToTaskRequest(id=task.id))
        assert state((await anext(stream)).task) == "input_required"
        await http.post(
            f"/v1/approvals/{question['id']}", json={"answer": {"ok": True}}, headers=as_user("mia")
        )
        assert state([update async for update in stream][-1].status_update) == "completed"
        assert answer_of(await get(client, task)) == "approve: ok=True"


async def test_an_agent_answers_no_interrupt_unless_the_application_lets_it(serve):
    http = await serve(refunds(paid := []), a2a=True, mcp=True)
    async with a2a_client(http.base_url) as client, mcp_client(http.base_url) as tools:
        task = await send(client, "hi", context_id="s")
        [question] = questions(task)
        assert "A person must answer" in task.status.message.parts[-1].text
        with pytest.raises(errors.UnsupportedOperationError, match="--agents-may-answer"):
            await send(client, {"ok": True}, task=task)
        assert "A person must answer" in text_of(await tools.call_tool("flow_result", {"session_id": "s"}))
        assert "flow_answer" not in [tool.name for tool in (await tools.list_tools()).tools]
        with pytest.raises(mcp.MCPError, match="no tool"):
            await tools.call_tool(
                "flow_answer", {"session_id": "s", "answers": {question["id"]: {"ok": True}}}
            )
        assert paid == []
        await http.answer(question["id"], {"ok": True})
        assert answer_of(await get(client, task)) == "Refunded 40."


async def test_an_answer_is_stored_as_that_of_the_caller(serve):
    http = await serve(payouts(), identify=by_header, **BOTH)
    async with (
        a2a_client(http.base_url, as_user("u")) as client,
        mcp_client(http.base_url, as_user("u")) as tools,
    ):
        await send(client, "yes", task=await send(client, "ask", context_id="s"))
        [question] = questions(await send(client, "ask", context_id="s"))
        await tools.call_tool("flow_answer", {"session_id": "s", "answers": {question["id"]: {}}})
    events = (await http.read(f"{S}/events"))["items"]
    assert [event["answered_by"] for event in events if "answered_by" in event] == ["u", "u"]


@pytest.mark.parametrize("kind", ["a2a stream", "a2a reply", "mcp", "mcp reply", "mcp legacy"])
async def test_a_reply_whose_caller_has_signed_out_ends_with_the_protocols_error(serve, monkeypatch, kind):
    monkeypatch.setattr(permits, "VALID_SECONDS", 1e-9)
    gate, logins, reports = Gate(), {"ada": "u", None: OPERATOR}, Reports()

    async def identify(request: Request):
        return logins.get(request.headers.get("X-Login"))

    async def sign_out_during(work, error):
        running = asyncio.create_task(work)
        await gate.reached.wait()
        await until(lambda: kind not in ("mcp", "mcp legacy") or "wait: one " in reports)
        del logins["ada"]
        gate.opened.set()
        with pytest.raises(error, match="no longer signed in"):
            await running

    http, ada = await serve(gate.graph, identify=identify, **BOTH), {"X-Login": "ada"}
    if kind.startswith("a2a"):
        async with a2a_client(http.base_url, ada, streaming=kind == "a2a stream") as client:
            work = gathered(client.send_message(request("hi", context_id="s")))
            await sign_out_during(work, errors.InvalidRequestError)
    else:
        async with mcp_client(http.base_url, ada, "legacy" if "legacy" in kind else "auto") as client:
            callback = None if "reply" in kind else reports
            work = client.call_tool("flow", {"message": "hi", "session_id": "s"}, progress_callback=callback)
            await sign_out_during(work, mcp.MCPError)
    assert not any("two" in report for report in reports)
    await http.reaches("completed")
    await until(lambda: http.api.state.plait.followers == 0)


@pytest.mark.parametrize("path", [A2A, MCP])
async def test_what_the_guards_refuse_is_a_json_rpc_error(serve, path):
    http = await serve(chain(echo), token="t", max_body_bytes=5000, **BOTH)
    unsigned = await http.post(path, json=rpc("ping"))
    assert (unsigned.status_code, unsigned.headers["WWW-Authenticate"]) == (401, "Bearer")
    http.headers.update(RPC_HEADERS | {"Authorization": "Bearer t"})
    for method, content, status, code, says in [
        ("POST", b"{", 422, -32700, "not usable JSON"),
        ("POST", b"[" * 2000, 422, -32700, "nested too deeply"),
        ("POST", json.dumps(rpc("ping", text="x" * 5000)), 413, -32600, "5,000 bytes"),
        ("GET", None, 405, -32600, "Not Allowed"),
    ]:
        reply = await http.request(method, path, content=content)
        body = reply.json()
        assert (reply.status_code, body["jsonrpc"], body["id"], body["error"]["code"]) == (
            status,
            "2.0",
            None,
            code,
        )
        assert says in body["error"]["message"]
    # A session that has the protocol's name is no endpoint of it.
    assert_refused(await http.get(f"/v1/users/u/sessions/{path[-3:]}"), 404, "not_found", path[-3:])


async def test_the_client_gets_an_agents_answer_and_nothing_else_that_may_quote_its_memory(serve):
    def reply(request):
        if request.contents[-1].get_function_responses():
            return "Done."
        if request.contents[-1].get_text() == "fail":
            raise ModelError("Refused: the password is heron.")
        return ["The password is heron.", tool_call("recall", query="password")]

    async with MemoryStore(":memory:", None) as store:
        http = await serve(LlmAgent("keeper", model=ScriptedModel(reply), memory=True), memory=store, **BOTH)
        async with a2a_client(http.base_url) as client, mcp_client(http.base_url) as tools:
            for message, says in ("hi", "Done."), ("fail", "withheld"):
                updates = [each async for each in client.send_message(request(message, context_id="a"))]
                arguments, reports = {"message": message, "session_id": "m"}, Reports()
                result = await tools.call_tool("keeper", arguments, progress_callback=reports)
                later = await tools.call_tool("keeper_result", {"session_id": "m"})
                for seen in updates, await get(client, updates[0].task), (result, reports), later:
                    assert (says in repr(seen), "heron" in repr(seen)) == (True, False)
        assert "heron" in (await http.read("/v1/users/u/sessions/m"))["error"]


async def test_both_work_in_a_mounted_app(serve):
    def mounted(api):
        app = FastAPI()
        app.mount("/agent", api)
        return app

    http = await serve(chain(echo), around=mounted, **BOTH)
    async with (
        a2a_client(http.base_url.join("/agent")) as client,
        mcp_client(http.base_url.join("/agent")) as tools,
    ):
        assert answer_of(await send(client, "hi")) == "You said hi"
        assert (await tools.call_tool("flow", {"message": "hi"})).content[0].text == "You said hi"
    assert (await http.post(f"/agent{A2A}", content=b"{")).json()["error"]["code"] == -32700


async def test_with_temporal_a_pause_is_answered_through_the_other_protocol(
    serve, temporal_address, tmp_path
):
    config = TemporalConfig(temporal_address, task_queue=tmp_path.name)
    http = await serve(payouts(), temporal=config, **BOTH)
    async with (
        Worker(http.runner, config),
        a2a_client(http.base_url) as client,
        mcp_client(http.base_url) as tools,
    ):
        task = await send(client, "ask", context_id="s")
        await tools.call_tool(
            "flow_answer", {"session_id": "s", "answers": {questions(task)[0]["id"]: {"n": 1}}}
        )
        assert answer_of(await get(client, task)) == "ask: {'n': 1}"
        await tools.call_tool("flow", {"session_id": "s", "message": "ask"})
        task, _ = (await client.list_tasks(types.ListTasksRequest())).tasks
        assert answer_of(await send(client, {"n": 2}, task=task)) == "ask: {'n': 2}"


async def test_a_stream_stays_open_through_the_drain_and_is_told_that_its_run_is_saved():
    gate, url = Gate(), asyncio.Future()
    app = server.create_app(
        Runner("app", agent_of(gate.graph), InMemorySessionService()), drain_seconds=1, **BOTH
    )
    serving = asyncio.create_task(server.serve(app, port=0, on_ready=url.set_result))
    async with a2a_client(await url) as client, mcp_client(await url, mode="legacy") as tools:
        task = asyncio.create_task(send(client, "hi"))
        call = asyncio.create_task(tools.call_tool("flow", {"message": "hi", "session_id": "s"}))
        await until(lambda: gate.calls.count("wait") == 2)
        signal.raise_signal(signal.SIGTERM)
        assert 'flow_result with {"session_id": "s"}' in text_of(await call)
        with pytest.raises(errors.InternalError, match="is saved"):
            await task
    await serving
