"""AG-UI requests that no well-behaved page makes: long, malformed or repeated ones. And what the app may allow."""

import asyncio
import base64

import pytest

from plait.agents import LlmAgent
from plait.errors import InvalidArgument
from plait.evals import Recording, replay
from plait.graph import GraphAgent, StateGraph, interrupt
from plait.memory import MemoryStore
from plait.middleware import Blocked, Middleware, Redact
from plait.server import FrontEnd
from plait.sessions import SqlSessionService
from plait.testing import ScriptedModel, tool_call
from plait.types import as_content
from plait.workers import TemporalConfig, Worker
from tests.server.harness import Gate, Refund, S, Verdict, assert_refused, echo, refunds, thread
from tests.support.graphs import chain, side_by_side, texts
from tests.support.waiting import until

ROUTE = "/v1/users/u/ag-ui"
ALL = FrontEnd(tools=True, context=True, writable_state=["draft"])
PICK = {"name": "pick", "description": "Pick one."}


def desk(replies="Hello."):
    return LlmAgent("desk", model=ScriptedModel(replies))


async def ending(client, body, **options):
    return (await client.streamed("POST", ROUTE, json=body, **options))[-1].data


def user(id, content):
    return {"id": id, "role": "user", "content": content}


async def test_a_long_thread_and_a_large_state_do_not_fail_the_next_message(serve):
    source = {"type": "data", "mimeType": "image/png", "value": base64.b64encode(bytes(2_000_000)).decode()}
    photos = [user(f"p{number}", [{"type": "image", "source": source}]) for number in range(3)]
    messages = [*photos, *(user(str(number), "text") for number in range(40_000)), user("m", "hi")]
    body = thread("", messages=messages, state={"report": "x" * 5_000_000})
    assert (await ending(await serve(chain(echo)), body))["result"] == "You said hi"


@pytest.mark.parametrize(
    ("more", "status", "says"),
    [
        ({"messages": [user("m", "x" * 110_000)]}, 413, "The new message is larger"),
        ({"state": {"draft": "x" * 110_000}}, 413, "The edited state is larger"),
        ({"forwardedProps": "x" * 110_000}, 413, "limit of 100,000 bytes"),
        ({"messages": ["x" * 1_600_000]}, 413, "limit of 1,600,000 bytes"),
        ({"messages": [1] * 110_000}, 413, "Send only its end"),
        ({"messages": [1] * 30_000}, 422, "must be a user's"),
        ({"messages": "hi"}, 422, "body.messages"),
        ({"messages": [user("m", [1] * 4000)]}, 422, "body.messages.0.content"),
        ({"messages": [user(7, "hi")]}, 422, "body.messages.0.id"),
        ({"tools": [PICK] * 129}, 422, "128 tools"),
        ({"tools": [PICK | {"name": "a b"}]}, 422, "can't be a tool's name"),
        ({"tools": [PICK | {"parameters": 7}]}, 422, "JSON Schema"),
        ({"threadId": ""}, 422, "session_id"),
    ],
)
async def test_a_bad_request_is_refused_and_stores_nothing(serve, more, status, says):
    client = await serve(desk(), front_end=ALL, max_body_bytes=100_000)
    response = await client.post(ROUTE, json=thread("hi") | more)
    assert_refused(response, status, {413: "too_large", 422: "invalid"}[status], says)
    assert (await client.read("/v1/sessions"))["items"] == []


@pytest.mark.parametrize("field", ["tools", "context", "resume"])
async def test_a_list_of_junk_is_validated_only_up_to_its_first_item(serve, field):
    response = await (await serve(desk())).post(ROUTE, json=thread("hi") | {field: [1] * 50_000})
    assert_refused(response, 422, "invalid", f"body.{field}.0")
    assert f"body.{field}.1" not in response.text


async def test_context_past_its_limit_is_refused_only_if_it_is_read(serve):
    body = thread("hi", context=[{"description": "page", "value": "x" * 2**20}])
    assert_refused(
        await (await serve(desk(), front_end=ALL)).post(ROUTE, json=body), 422, "invalid", "context"
    )
    assert (await ending(await serve(desk()), body))["result"] == "Hello."


async def test_a_file_by_a_providers_id_does_not_fail_the_run(serve):
    body = thread([{"type": "document", "source": {"type": "file", "value": "file-1"}}])
    assert "can't be read here" in (await ending(await serve(chain(echo)), body))["result"]


async def test_state_is_sent_while_the_run_goes_on_and_a_state_that_is_no_object_is_replaced(serve):
    first_seen, second_seen = asyncio.Event(), asyncio.Event()

    async def quote(state):
        await first_seen.wait()
        return {"amount": 40}

    async def hold(state):
        await second_seen.wait()

    client = await serve(chain(quote, hold, schema=Refund), front_end=FrontEnd(state=["amount"]))
    async with client.following("POST", ROUTE, json=thread("hi", state=[1])) as stream:
        changes = (frame.data async for frame in stream if "STATE" in frame.data["type"])
        assert await anext(changes) == {"type": "STATE_SNAPSHOT", "snapshot": {}}
        first_seen.set()
        assert (await anext(changes))["delta"] == [{"op": "add", "path": "/amount", "value": 40}]
        second_seen.set()
        assert [change async for change in changes] == []


async def test_a_client_that_reuses_one_id_for_other_messages_gets_a_turn_for_each(serve):
    model = ScriptedModel(lambda request: "Ok.")
    client = await serve(LlmAgent("desk", model=model))
    for message in "yes", "no", "yes":
        await ending(client, thread(message, runId="r"))
    assert texts(model.requests[-1])[::2] == ["yes", "no", "yes"]


async def test_a_message_that_a_thread_has_twice_under_one_id_gets_two_turns(serve):
    model = ScriptedModel(lambda request: "Ok.")
    client = await serve(LlmAgent("desk", model=model))
    for count in 1, 2:
        await ending(client, thread("", runId="r", messages=[user("1", "yes")] * count))
    assert texts(model.requests[-1]) == ["yes", "Ok.", "yes"]


async def test_a_run_that_a_shutdown_cut_off_is_not_replaced_by_the_next_message(serve):
    reached, moved = asyncio.Event(), asyncio.Event()

    async def ask(state):
        reached.set()
        await moved.wait()
        interrupt("Sure?")

    first = await serve(chain(ask))
    cut_off = asyncio.create_task(ending(first, thread("hi")))
    await reached.wait()
    await first.api.state.plait.drain()
    assert (await cut_off)["type"] == "RUN_ERROR"
    moved.set()
    second = await serve(chain(ask), first.runner.session_service)
    [question] = (await second.reaches("paused"))["interrupts"]
    [shown] = (await ending(second, thread("Hello?")))["outcome"]["interrupts"]
    assert shown["id"] == question["id"]


async def test_a_request_with_the_same_idempotency_key_is_no_wish_to_regenerate(serve):
    client = await serve(desk(["One.", "Two."]))
    for _ in range(2):
        assert (await ending(client, thread("hi"), headers={"Idempotency-Key": "k"}))["result"] == "One."


async def test_a_retry_of_a_message_or_an_answer_runs_nothing_and_gets_the_first_reply(serve):
    paid, model = [], ScriptedModel(["One.", "Two."])
    client, body = await serve(LlmAgent("desk", model=model)), thread("hi")
    assert [(await ending(client, body))["result"] for _ in range(2)] == ["One.", "One."]
    assert len(model.requests) == 1

    client, body = await serve(refunds(paid)), thread("hi")
    first, second = await asyncio.gather(ending(client, body), ending(client, body))
    assert first == second
    resume = [
        {
            "interruptId": first["outcome"]["interrupts"][0]["id"],
            "status": "resolved",
            "payload": {"ok": True},
        }
    ]
    body = thread("hi", resume=resume)
    assert [(await ending(client, body))["result"] for _ in range(2)] == ["Refunded 40."] * 2
    assert paid == [40]


async def test_a_retry_picks_up_the_run_whose_stream_broke(serve):
    gate, body = Gate(), thread("hi")
    client = await serve(gate.graph)
    async with client.following("POST", ROUTE, json=body):
        await gate.reached.wait()
    await until(lambda: not client.api.state.plait.followers)
    async with client.following("POST", ROUTE, json=body) as stream:
        gate.opened.set()
        assert [frame async for frame in stream][-1].data["result"] == "You said hi"
    assert gate.calls == ["first", "wait"]


async def test_a_wrong_answer_is_a_run_error_and_a_second_answer_a_conflict(serve):
    def resume(id, ok):
        return thread("hi", resume=[{"interruptId": id, "status": "resolved", "payload": {"ok": ok}}])

    async def ask(state):
        interrupt("Sure?", response_schema=Verdict)

    client = await serve(chain(ask))
    [question] = (await ending(client, thread("hi")))["outcome"]["interrupts"]
    for wrong in resume("other", True), resume(question["id"], "maybe"):
        assert (await ending(client, wrong))["type"] == "RUN_ERROR"
    await ending(client, resume(question["id"], True))
    again = await client.post(ROUTE, json=resume(question["id"], False))
    assert_refused(again, 409, "conflict", "answered already")


async def test_the_next_message_gets_the_interrupts_of_a_run_that_paused_after_a_wait(serve):
    async def ask(state, ctx):
        await ctx.wait_for("paid")
        interrupt("Ship it?")

    client = await serve(chain(ask))
    await ending(client, thread("hi"))
    await client.post(f"{S}/signals/paid")
    before = await client.reaches("paused")
    _, refused, finished = await client.streamed("POST", ROUTE, json=thread("Hello?"))
    assert (refused.data["name"], finished.data["outcome"]["interrupts"][0]["message"]) == (
        "refused",
        "Ship it?",
    )
    assert await client.read(S) == before
    assert_refused(await client.post(ROUTE, json=thread("Hello?")), 409, "conflict", "waits for")


async def test_a_turn_begun_elsewhere_refuses_a_message_and_gives_its_interrupts_when_asked(serve):
    client = await serve(refunds())
    [question] = (await client.say()).json()["interrupts"]
    assert_refused(await client.post(ROUTE, json=thread("Hello?")), 409, "conflict", "waits for")
    [shown] = (await ending(client, thread("", messages=[])))["outcome"]["interrupts"]
    assert shown["id"] == question["id"]


async def test_a_blocked_message_that_came_with_a_cancel_leaves_the_page_its_interrupt(serve):
    class Guard(Middleware):
        async def on_input(self, ctx, message):
            if message.get_text() == "casino":
                raise Blocked("Not here.")
            return message

    client = await serve(refunds(), runner_options={"middleware": [Guard()]})
    asked = (await ending(client, thread("hi")))["outcome"]["interrupts"]
    body = thread("casino", resume=[{"interruptId": asked[0]["id"], "status": "cancelled"}])
    *_, blocked, finished = await client.streamed("POST", ROUTE, json=body)
    assert (blocked.data["name"], finished.data["outcome"]["interrupts"]) == ("blocked", asked)


async def test_a_key_that_only_the_first_reply_set_leaves_the_page_on_regenerate(serve):
    updates = [{"amount": 40}, {}]

    async def quote(state):
        return updates.pop(0)

    client = await serve(chain(quote, schema=Refund), front_end=FrontEnd(writable_state=["amount"]))
    await ending(client, thread("hi"))
    frames = await client.streamed("POST", ROUTE, json=thread("hi", state={"amount": 40}))
    deltas = [it.data["delta"] for it in frames if it.data["type"] == "STATE_DELTA"]
    assert deltas == [[{"op": "remove", "path": "/amount"}]]


@pytest.mark.parametrize("result", ["card 4111", [{"type": "text", "text": "card 4111"}]])
async def test_nothing_that_a_page_sends_is_stored_or_sent_to_a_model_past_redact(serve, result):
    model = ScriptedModel([tool_call("pick"), "Done."])
    agent = LlmAgent("desk", model=model, instruction="Draft: {draft}")
    client = await serve(agent, front_end=ALL, runner_options={"middleware": [Redact(r"\bcard \d+")]})
    parameters = {"type": "object", "properties": {"which": {"enum": ["card 4111", "cash"]}}}
    tool = PICK | {"description": "Pay with card 4111.", "parameters": parameters}
    body = thread("hi", tools=[tool], state={"draft": {"card 4111": ["Pay\ncard 4111", 7, ""]}})
    frames = [it.data for it in await client.streamed("POST", ROUTE, json=body)]
    assert frames[1]["delta"][0]["value"] == {"[redacted]": ["Pay\n[redacted]", 7, ""]}
    [call_id] = frames[-1]["outcome"]["pendingToolCallIds"]
    body["messages"].append({"id": "r", "role": "tool", "toolCallId": call_id, "content": result})
    assert (await ending(client, body))["result"] == "Done."
    assert model.requests[-1].tools[0].parameters["properties"]["which"]["enum"] == ["[redacted]", "cash"]
    stored = [(await client.get(S + path)).text for path in ("", "/events?limit=1000", "/recording")]
    assert ("[redacted]" in stored[1], "card 4111" in str([stored, model.requests])) == (True, False)


async def test_a_hook_is_told_what_it_screens_and_may_block_a_tools_result(serve):
    sources = []

    class Guard(Middleware):
        async def on_input(self, ctx, message):
            sources.append(ctx.source)
            if message.get_text() == "casino":
                raise Blocked("Not here.")
            return as_content(message.get_text().replace("secret", "..."))

    client = await serve(desk([tool_call("pick")]), front_end=ALL, runner_options={"middleware": [Guard()]})
    body = thread("hi", tools=[PICK], context=[{"description": "page", "value": "A1"}], state={"draft": "x"})
    [call_id] = (await ending(client, body))["outcome"]["pendingToolCallIds"]
    body["messages"].append({"id": "r", "role": "tool", "toolCallId": call_id, "content": "casino"})
    assert (await ending(client, body))["result"] == "Not here."
    assert sources == ["message", "context", "tools", "state", "tool_result"]
    assert "casino" not in (await client.get(f"{S}/events")).text
    merged = await client.post(ROUTE, json=thread("next", state={"draft": ["a", "secret"]}))
    assert_refused(merged, 500, "failed", "one part for each")


async def test_a_run_whose_client_is_still_there_is_not_replaced(serve):
    gate = Gate()
    client = await serve(gate.graph)
    running = asyncio.create_task(ending(client, thread("first")))
    await gate.reached.wait()
    assert_refused(await client.post(ROUTE, json=thread("second")), 409, "session_busy", "'s'")
    gate.opened.set()
    assert (await running)["result"] == "You said first"


async def test_a_cancelled_question_beside_an_answered_one_stays_open(serve):
    async def ask(state):
        interrupt("Sure?")

    client = await serve(side_by_side(StateGraph().add_node("a", ask).add_node("b", ask), "a", "b"))
    first, second = (await ending(client, thread("hi")))["outcome"]["interrupts"]
    assert_refused(await client.post(ROUTE, json=thread("other")), 409, "conflict", "waits for")
    resume = [
        {"interruptId": first["id"], "status": "resolved", "payload": {"ok": True}},
        {"interruptId": second["id"], "status": "cancelled"},
    ]
    assert (await ending(client, thread("hi", resume=resume)))["outcome"]["interrupts"] == [second]
    # Cancelling an interrupt that is closed must not drop the turn of one that is open.
    late = [{"interruptId": first["id"], "status": "cancelled"}]
    assert (await ending(client, thread("hi", resume=late)))["outcome"]["interrupts"] == [second]


async def test_a_queued_message_keeps_its_tools_and_context(serve):
    model = ScriptedModel([tool_call("pick"), "Done."])

    async def ask(state):
        if state["user_input"] == "ask":
            interrupt("Sure?")

    graph = StateGraph().add_node("ask", ask).set_entry_point("ask").add_llm_node("desk", model)
    graph.add_conditional_edges("ask", lambda state: "__end__" if state["user_input"] == "ask" else "desk")
    client = await serve(graph, front_end=FrontEnd(tools=True, context=True), queue_wait_seconds=0)
    [question] = (await client.say("ask")).json()["interrupts"]
    context, queue = [{"description": "page", "value": "A1"}], {"plait": {"if_busy": "queue"}}
    await ending(client, thread("hi", tools=[PICK], context=context, forwardedProps=queue))
    await client.answer(question["id"], {})
    assert (await client.reaches("paused"))["interrupts"][0]["payload"]["tool"] == "pick"
    assert "A1" in texts(model.requests[0])[-2]


async def test_regenerate_is_refused_once_the_turns_start_is_pruned(serve):
    client = await serve(desk())
    await ending(client, thread("hi"))
    await client.runner.session_service.prune(keep_steps=1)
    assert_refused(await client.post(ROUTE, json=thread("hi")), 409, "conflict", "pruned")
    assert (await client.read(S))["status"] == "completed"


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"state": ["amout"]}, "Did you mean 'amount'"),
        ({"writable_state": ["messages"]}, "can't write 'messages'"),
        ({"state": "amount"}, "list of names"),
        ({"agents": ["quote"]}, "no LLM node or agent 'quote'"),
        ({"tools": "pick"}, "list of names"),
        ({"context": "yes"}, "True or False"),
    ],
)
async def test_wrong_options_are_refused_as_the_app_is_made(serve, options, says):
    with pytest.raises(InvalidArgument, match=says):
        await serve(refunds(), front_end=FrontEnd(**options))


async def test_tools_context_state_and_regenerate_reach_a_temporal_worker(serve, temporal_address, tmp_path):
    model, config = (
        ScriptedModel(["One.", tool_call("pick"), "Two."]),
        TemporalConfig(temporal_address, task_queue=tmp_path.name),
    )
    client = await serve(
        LlmAgent("desk", model=model, instruction="Draft: {draft}"),
        temporal=config,
        front_end=ALL,
        runner_options={"middleware": [Redact("4111")]},
    )
    body = thread(
        "hi", tools=[PICK], context=[{"description": "page", "value": "A1"}], state={"draft": "Dear"}
    )
    async with Worker(client.runner, config):
        assert (await ending(client, body))["result"] == "One."
        body["runId"] = "again"
        [call_id] = (await ending(client, body))["outcome"]["pendingToolCallIds"]
        body["messages"].append({"id": "r", "role": "tool", "toolCallId": call_id, "content": "blue 4111"})
        assert (await ending(client, body))["result"] == "Two."
    context, message, _, result = (last := model.requests[-1]).contents
    assert (last.instruction, "A1" in context.get_text(), message.get_text()) == ("Draft: Dear", True, "hi")
    assert result.get_function_responses()[0].response == {"result": "blue [redacted]"}
    assert "blue 4111" not in (await client.get(f"{S}/events")).text


async def test_nested_and_parallel_calls_are_answered_on_another_server_and_replay(serve, sqlite_url):
    def reply(request):
        results = request.contents[-1].get_function_responses()
        return results[0].response["result"] if results else tool_call("pick")

    helper = LlmAgent("helper", model=(called := ScriptedModel(["Helped."])))
    inner = StateGraph().add_llm_node("deep", ScriptedModel(reply)).set_entry_point("deep")
    graph = StateGraph().add_agent_node("nested", GraphAgent("team", graph=inner.compile()))
    graph.add_llm_node("flat", ScriptedModel(reply))
    graph.add_llm_node("caller", ScriptedModel([tool_call("helper", request="Help."), "Ok."]), tools=[helper])
    graph = side_by_side(graph, "nested", "flat", "caller")
    first, second = [
        await serve(graph, SqlSessionService(sqlite_url), front_end=FrontEnd(tools=True)) for _ in range(2)
    ]
    body = thread("hi", tools=[PICK])
    calls = (await ending(first, body))["outcome"]["pendingToolCallIds"]
    body["messages"] += [{"id": id, "role": "tool", "toolCallId": id, "content": f"for {id}"} for id in calls]
    await ending(second, body)
    said = (await second.read(S))["state"]["node_responses"]
    assert ({said["nested"], said["flat"]}, list(called.requests[0].tools)) == (
        {f"for {id}" for id in calls},
        [],
    )
    recording = await Recording.of(second.runner.session_service, app_name="app", user_id="u", session_id="s")
    assert (await replay(second.runner.agent, recording)).ok


@pytest.mark.parametrize(
    ("call", "status"),
    [
        (tool_call("recall", query="tea"), 200),
        (tool_call("transfer_to_agent", agent_name="billing"), 200),
        (tool_call("remember", content="Ada likes tea."), 409),
    ],
    ids=["recall", "transfer", "remember"],
)
async def test_plaits_own_tools_prevent_regenerating_only_if_they_write(serve, call, status):
    billing = LlmAgent("billing", model=ScriptedModel(["Billed."]))
    agent = LlmAgent("desk", model=ScriptedModel([call, "One.", "Two."]), memory=True, sub_agents=[billing])
    async with MemoryStore(":memory:", embedder=None) as store:
        client = await serve(agent, memory=store)
        frames = await client.streamed("POST", ROUTE, json=thread("hi"))
        [result] = [it.data["content"] for it in frames if it.data["type"] == "TOOL_CALL_RESULT"]
        assert "error" not in result
        assert (await client.post(ROUTE, json=thread("hi"))).status_code == status
