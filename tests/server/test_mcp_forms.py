"""An MCP client's user answers interrupts in forms, through the SDK's client."""

import asyncio
import time

import mcp
import pytest
from mcp import types
from pydantic import BaseModel, Field

from plait.agents import LlmAgent
from plait.graph import interrupt
from plait.server.mcp import calls
from plait.server.mcp.elicitation import MAX_FORMS
from plait.server.mcp.tools import AgentTools
from plait.testing import ScriptedModel, tool_call
from plait.tools import FunctionTool
from tests.server import scenario
from tests.server.harness import S, as_user, by_header, payouts
from tests.server.protocols import User, mcp_client, text_of
from tests.support.graphs import chain

HI, IN_S = {"message": "hi", "session_id": "s"}, {"session_id": "s"}


class Amount(BaseModel):
    euros: int = Field(le=50)
    note: str | None = None
    tags: list[str] = []


class Basket(BaseModel):
    items: list[int]


async def test_a_tool_call_runs_once_its_user_has_approved_it(serve):
    paid = []

    def pay(euros: int) -> str:
        """Pay."""
        paid.append(euros)
        return "Paid."

    model = ScriptedModel([tool_call("pay", euros=40), "Done."])
    agent = LlmAgent("clerk", model=model, tools=[FunctionTool(pay, require_approval=True)])
    http, user = await serve(agent, mcp=True), User("decline", "cancel", {"status": "approved"})
    async with mcp_client(http.base_url, elicitation_callback=user) as client:
        for tool, arguments in ("clerk", HI), ("clerk_result", IN_S):
            assert (await client.call_tool(tool, arguments)).structured_content["status"] == "paused"
        assert paid == []
        assert (await client.call_tool("clerk_result", IN_S)).content[0].text == "Done."
    assert paid == [40]
    assert '"euros": 40' in user.forms[0].message
    assert user.forms[0].requested_schema["properties"] == {
        "status": {"type": "string", "enum": ["approved", "rejected"]},
        "note": {"type": "string"},
    }


@pytest.mark.parametrize(
    ("payload", "schema", "filled", "heard"),
    [
        ("Why?", None, {"answer": "Because."}, "{'value': 'Because.'}"),
        ({"options": ["red", 2]}, None, {"answer": "2"}, "{'status': 2}"),
        ("How much?", Amount, {"euros": 5, "note": "n"}, "euros=5 note='n' tags=[]"),
        ("Which?", Basket, {"answer": '{"items": [1]}'}, "items=[1]"),
    ],
)
async def test_each_kind_of_interrupt_has_a_flat_form(serve, payload, schema, filled, heard):
    async def ask(state):
        return {"last_response": str(interrupt(payload, response_schema=schema))}

    http, user = await serve(chain(ask), mcp=True), User(filled)
    async with mcp_client(http.base_url, elicitation_callback=user) as client:
        assert (await client.call_tool("flow", HI)).content[0].text == heard
    assert user.forms[0].requested_schema["properties"].keys() == filled.keys()


async def test_a_misfit_is_explained_and_asked_for_again(serve):
    async def ask(state):
        return {"last_response": str(interrupt("How much?", response_schema=Amount).euros)}

    http = await serve(chain(ask), mcp=True)
    async with mcp_client(http.base_url, elicitation_callback=User({"euros": 51}, {"euros": 50})) as client:
        refused = await client.call_tool("flow", HI)
        assert (refused.is_error, "euros" in text_of(refused), "'s'" in text_of(refused)) == (True,) * 3
        assert (await client.call_tool("flow_result", IN_S)).content[0].text == "50"


async def test_a_run_with_more_interrupts_than_a_call_may_ask_goes_on_in_the_next(serve):
    async def ask(state):
        return {"last_response": "".join(interrupt("Next?")["value"] for _ in range(MAX_FORMS + 2))}

    http, user = await serve(chain(ask), mcp=True), User(*[{"answer": "x"}] * (MAX_FORMS + 2))
    async with mcp_client(http.base_url, elicitation_callback=user) as client:
        assert (await client.call_tool("flow", HI)).structured_content["status"] == "paused"
        assert (await client.call_tool("flow_result", IN_S)).content[0].text == "x" * (MAX_FORMS + 2)


async def test_the_time_that_a_form_takes_counts_towards_the_calls_limit(serve, monkeypatch):
    monkeypatch.setattr(calls, "WAIT_SECONDS", 3600)

    async def ask(state):
        interrupt("Sure?")
        await asyncio.Event().wait()

    async def slow_user(context, form):
        monkeypatch.setattr(calls, "monotonic", lambda: time.monotonic() + 3600)
        return types.ElicitResult(action="accept", content={"answer": "yes"})

    # In this process, since HTTP has no way back to an older client.
    server = AgentTools((await serve(chain(ask))).api.state.plait, "u", None).server()
    async with mcp.Client(server, mode="legacy", elicitation_callback=slow_user) as client:
        assert (await asyncio.wait_for(client.call_tool("flow", HI), 60)).structured_content[
            "status"
        ] == "running"


async def test_no_form_is_shown_for_another_approver_or_where_it_cannot_come_back(serve):
    http, user = await serve(payouts(), identify=by_header, mcp=True), User()
    for message, mode in ("approve", "auto"), ("ask", "legacy"):
        async with mcp_client(http.base_url, as_user("u"), mode, elicitation_callback=user) as client:
            paused = await client.call_tool("flow", {"message": message})
            assert paused.structured_content["status"] == "paused"
    assert user.forms == []


async def test_a_form_that_comes_back_twice_to_another_server_pays_once(serve, tmp_path):
    log = scenario.Log(tmp_path / "effects")
    first = await serve(scenario.payment(log), identify=by_header, mcp=True)
    second = await serve(scenario.payment(log), first.runner.session_service, identify=by_header, mcp=True)
    async with mcp_client(first.base_url, as_user("u"), elicitation_callback=User()) as client:
        asked = await client.session.call_tool("flow", HI, allow_input_required=True)
    [id] = asked.input_requests
    filled = {id: types.ElicitResult(action="accept", content=scenario.APPROVAL)}
    async with mcp_client(second.base_url, as_user("u"), elicitation_callback=User()) as client:
        with pytest.raises(mcp.MCPError, match="requestState"):
            await client.call_tool("flow", HI, input_responses=filled, request_state="junk")
        for _ in range(2):
            done = await client.call_tool(
                "flow", HI, input_responses=filled, request_state=asked.request_state
            )
            assert done.content[0].text == scenario.ANSWER
    assert log.lines == ["reserved", "asked", "paid"]
    events = (await second.read(f"{S}/events"))["items"]
    assert [event["answered_by"] for event in events if "answered_by" in event] == ["u"]
