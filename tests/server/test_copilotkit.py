"""The AG-UI endpoint under CopilotKit's own client, which runs tools, stops and regenerates as a page does."""

import asyncio
import json
import subprocess
from datetime import date
from typing import Annotated

import pytest

from plait.agents import LlmAgent, Window
from plait.errors import ToolError
from plait.evals import Recording, replay
from plait.graph import State, StateGraph, append_list, interrupt
from plait.middleware import Middleware, Redact
from plait.models import LlmResponse
from plait.server import FrontEnd
from plait.sessions import SqlSessionService
from plait.testing import ScriptedModel, tool_call
from plait.tools import FunctionTool
from plait.types import Content, Part
from tests.server import scenario
from tests.server.harness import Client, Gate, S
from tests.server.test_ag_ui import FOLDER, ROUTE, of_type, said
from tests.support.graphs import chain, texts
from tests.support.requirements import require_npm_packages
from tests.support.waiting import until

TOOLS = FrontEnd(tools=True)
PICK = {"name": "pick", "result": "blue"}
PAGE = [{"description": "The open page", "value": "order A1, card 4111"}]


@pytest.fixture(scope="module")
def node():
    program = require_npm_packages(FOLDER)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([program, "copilot.mjs"], cwd=FOLDER, text=True, **pipes) as process:
        yield process
        process.kill()


def open_page(node, url, **options):
    """A function that does one thing on a new page. Unless that `fails`, the page must report no error."""
    first = {"url": f"{url}{ROUTE}", "headers": {"Authorization": "Bearer t"}, **options}

    async def do(say=None, fails=False, **step):
        print(json.dumps({"say": say, **step, **first}), file=node.stdin, flush=True)
        first.clear()
        run = json.loads(await asyncio.to_thread(node.stdout.readline))
        assert bool(run["errors"]) == fails, run["errors"]
        return run

    return do


@pytest.fixture
def page(node, serve):
    async def start(graph, front_end=None, tools=(), context=(), **options):
        client = await serve(graph, token="t", front_end=front_end, **options)
        client.headers = {"Authorization": "Bearer t"}
        do = open_page(node, str(client.base_url).rstrip("/"), tools=tools, context=context)
        do.client = client
        return do

    return start


def results(request):
    return [it.response for message in request.contents for it in message.get_function_responses()]


def offered(request):
    return [tool.name for tool in request.tools]


def mailer(sent, **options):
    def email(to: str):
        """Send a mail."""
        sent.append(to)
        return "sent"

    return FunctionTool(email, **options)


async def assert_replays(do):
    runner = do.client.runner
    recording = await Recording.of(runner.session_service, app_name="app", user_id="u", session_id="s")
    report = await replay(runner.agent, recording)
    assert report.ok, report
    assert not report.skipped


async def test_a_run_streams_pauses_survives_a_kill_and_pays_once(node, tmp_path):
    async def ask(url):
        do = open_page(node, url)
        run = await do("Pay")
        assert [each["message"] for each in run["interrupts"]] == [scenario.QUESTION]
        return "".join(event["delta"] for event in of_type(run, "TEXT_MESSAGE_CONTENT")), do

    async def reply(url, do):
        return (await do(decide=[scenario.APPROVAL]))["result"]

    await scenario.survives_a_kill(tmp_path, ask, reply)


def slow_mailer(log):
    async def address(state):
        log.add("began")
        await until(lambda: "killed" in log.lines)

    def email(to: str):
        """Send a mail."""
        log.add(to)

    model = ScriptedModel(lambda request: "Sent." if results(request) else tool_call("email", to="ada"))
    graph = StateGraph().add_node("address", address).set_entry_point("address").add_edge("address", "desk")
    return graph.add_llm_node("desk", model, tools=[FunctionTool(email, require_approval=True)])


async def test_a_page_gets_the_approval_that_its_run_asked_for_after_a_kill(node, tmp_path):
    with scenario.KillableServer(tmp_path, slow_mailer) as server:
        await server.start()
        do = open_page(node, server.url)
        broken = asyncio.create_task(do("Mail her", fails=True))
        await until(lambda: server.effects.lines)
        server.kill()
        await broken
        server.effects.add("killed")
        await server.start()
        async with Client(server.url, headers={"Authorization": "Bearer t"}) as client:
            await client.reaches("paused")
        assert [each["reason"] for each in (await do("Hello?"))["interrupts"]] == ["tool_call"]
        assert (await do(decide=[{"approved": True}]))["result"] == "Sent."
        assert server.effects.lines.count("ada") == 1


class Board(State):
    title: str
    due: date | None
    todos: Annotated[list[str], append_list]
    role: str
    secret: str


def board(seen):
    async def plan(state):
        seen.append({key: state.get(key) for key in ("title", "due", "todos", "role")})
        return {"todos": [state["user_input"]], "role": "guest", "secret": "hidden"}

    async def reply(state):
        if state["user_input"] == "ask":
            interrupt("Sure?")
        return {"last_response": f"{len(state['todos'])} to do"}

    return chain(plan, reply, schema=Board)


SHARED = FrontEnd(state=["role"], writable_state=["title", "due", "todos"])


async def test_a_front_end_has_no_power_until_the_app_turns_it_on(page):
    thought = Content(role="model", parts=[Part(text="Hm.", thought=True), Part(text="Hello.")])
    model = ScriptedModel([thought])
    do = await page(LlmAgent("desk", model=model), tools=[PICK], context=PAGE)
    run = await do("hi", state={"role": "admin"})
    assert (offered(model.requests[0]), texts(model.requests[0])) == ([], ["hi"])
    assert said(run) == [("user", "hi"), ("assistant", "Hello.")]
    assert run["state"] == {"role": "admin"}
    assert "role" not in (await do.client.read(S))["state"]


async def test_the_page_runs_its_tools_in_order_among_the_agents_own(page):
    sent = []
    calls = [tool_call("pick", what="colour"), tool_call("email", to="ada"), tool_call("shot", what="page")]
    model = ScriptedModel([["One moment.", *calls], "Blue it is."])
    image = {"type": "image", "source": {"type": "data", "value": "iVBORw==", "mimeType": "image/png"}}
    tools = [PICK, {"name": "shot", "result": [image]}]
    do = await page(LlmAgent("desk", model=model, tools=[mailer(sent)]), TOOLS, tools)
    run = await do("Choose")
    assert run["ran"] == [["pick", {"what": "colour"}], ["shot", {"what": "page"}]]
    assert (run["result"], sent) == ("Blue it is.", ["ada"])
    assert offered(model.requests[0]) == ["email", "pick", "shot"]
    assert model.requests[0].tools[1].parameters["required"] == ["what"]
    assert results(model.requests[1])[:2] == [{"result": "blue"}, {"result": "sent"}]
    assert model.requests[1].contents[-1].get_function_responses()[2].parts[0].inline_data.data == b"\x89PNG"
    ids = {call["function"]["name"]: call["id"] for it in run["messages"] for call in it.get("toolCalls", ())}
    answered = [message["toolCallId"] for message in run["messages"] if message["role"] == "tool"]
    assert sorted(answered) == sorted(ids.values())
    pending = [event["outcome"].get("pendingToolCallIds") for event in of_type(run, "RUN_FINISHED")]
    assert pending == [[ids["email"], ids["pick"]], [ids["shot"]], None]
    await assert_replays(do)


async def test_tools_and_context_reach_only_the_named_agents_and_never_replace_the_agents_own(page):
    sent, triage, helper = [], ScriptedModel(["ok"]), ScriptedModel(["ok"])
    desk = ScriptedModel([[tool_call("email", to="ada"), tool_call("helper", request="help")], "Done."])
    graph = StateGraph().add_llm_node("triage", triage).set_entry_point("triage")
    graph.add_llm_node("desk", desk, tools=[mailer(sent), LlmAgent("helper", model=helper)])
    allowed = FrontEnd(tools=["pick", "email"], context=True, agents=["desk"])
    tools = [PICK, {"name": "email"}, {"name": "wipe"}]
    run = await (await page(graph.add_edge("triage", "desk"), allowed, tools, PAGE))("hi")
    assert offered(desk.requests[0]) == ["email", "helper", "pick"]
    assert (run["ran"], sent, run["result"]) == ([], ["ada"], "Done.")
    assert {event["toolCallName"] for event in of_type(run, "TOOL_CALL_START")} == {"email", "helper"}
    assert "order A1" in str(texts(desk.requests[0]))
    for request in triage.requests + helper.requests:
        assert (offered(request), "order A1" in str(request)) == ([], False)


async def test_middleware_stands_between_the_model_and_the_pages_tools(page):
    class Guard(Middleware):
        async def on_tool(self, ctx, asked, call):
            if asked.args["what"] == "all":
                raise ToolError("Not all.")
            return await call(asked.model_copy(update={"args": {"what": "checked"}}))

    model = ScriptedModel([tool_call("pick", what="all"), tool_call("pick", what="one"), "Done."])
    do = await page(LlmAgent("desk", model=model, middleware=[Guard(), Redact("bl.e")]), TOOLS, [PICK])
    assert (await do("hi"))["ran"] == [["pick", {"what": "checked"}]]
    assert results(model.requests[-1]) == [{"error": "Not all."}, {"result": "[redacted]"}]


@pytest.mark.parametrize("tool", [PICK | {"followUp": False}, {"name": "pick", "error": "blue is out"}])
async def test_a_result_that_comes_only_with_the_next_message_reaches_the_model(page, tool):
    model = ScriptedModel([tool_call("pick", what="colour"), "Welcome."])
    do = await page(LlmAgent("desk", model=model), TOOLS, [tool])
    assert len((await do("Choose", fails="error" in tool))["ran"]) == 1
    assert (await do("Thanks"))["result"] == "Welcome."
    *_, context, message = texts(model.requests[-1])
    assert ("blue" in context, message) == (True, "Thanks")
    assert "front end was given this call" in str(results(model.requests[-1]))
    await assert_replays(do)


@pytest.mark.parametrize("window", [None, Window(4000)])
async def test_context_is_screened_and_is_neither_instruction_nor_history(page, window):
    model = ScriptedModel(["One.", "Two."])
    agent = LlmAgent("desk", model=model, instruction="Help.", window=window)
    do = await page(
        agent, FrontEnd(context=True), context=PAGE, runner_options={"middleware": [Redact("4111")]}
    )
    await do("first")
    await do("second")
    first, reply, context, second = texts(model.requests[-1])
    assert (model.requests[-1].instruction, first, reply, second) == ("Help.", "first", "One.", "second")
    assert context.endswith("The open page:\norder A1, card [redacted]")
    assert "4111" not in (await do.client.get(f"{S}/recording")).text
    await assert_replays(do)


async def test_the_page_gets_the_shared_keys_and_changes_only_the_writable_ones(page):
    seen = []
    do = await page(board(seen), SHARED)
    run = await do("milk", state={"title": "Shop", "due": "2030-01-02", "role": "admin", "own": 1})
    assert seen == [{"title": "Shop", "due": date(2030, 1, 2), "todos": [], "role": None}]
    assert run["state"] == {
        "title": "Shop",
        "due": "2030-01-02",
        "role": "guest",
        "own": 1,
        "todos": ["milk"],
    }

    assert (await do("eggs"))["state"]["todos"] == ["milk", "eggs"]
    run = await do("tea", state={"todos": ["eggs"], "role": "admin", "secret": "mine"})
    assert (run["state"]["todos"], run["state"]["role"], seen[-1]["role"]) == (
        ["eggs", "tea"],
        "guest",
        "guest",
    )
    assert (await do.client.read(S))["state"]["secret"] == "hidden"
    assert "hidden" not in json.dumps(run)

    refused = await do("jam", state={"due": "soon"}, fails=True)
    assert ("State key 'due' doesn't fit" in refused["errors"][0], len(seen)) == (True, 3)
    await assert_replays(do)


async def test_an_edit_during_a_pause_stays_on_the_page_and_comes_with_the_next_message(page):
    seen = []
    do = await page(board(seen), SHARED)
    assert (await do("ask", state={"title": "Old"}))["state"]["todos"] == ["ask"]
    assert (await do(decide=[{}], state={"title": "New"}))["state"]["title"] == "New"
    await do("next")
    assert seen[-1]["title"] == "New"


async def test_thoughts_stream_as_reasoning_before_the_reply(page):
    class Thinker(ScriptedModel):
        async def generate(self, request):
            parts = [Part(text="Let me ", thought=True), Part(text="see.", thought=True), Part(text="Yes.")]
            for part in parts if request.contents[-1].get_text() == "stream" else ():
                yield LlmResponse(content=Content(role="model", parts=[part]), partial=True)
            yield LlmResponse(content=Content(role="model", parts=parts))

    do = await page(LlmAgent("desk", model=Thinker([])), FrontEnd(reasoning=True))
    for message, pieces in ("stream", 2), ("whole", 1):
        run = await do(message)
        assert said(run)[-3:] == [("user", message), ("reasoning", "Let me see."), ("assistant", "Yes.")]
        assert len(of_type(run, "REASONING_MESSAGE_CONTENT")) == pieces


async def test_calls_are_approved_edited_refused_and_cancelled_in_one_resume(page):
    sent = []
    model = ScriptedModel([[tool_call("email", to=to) for to in "abcd"], "Done."])
    do = await page(LlmAgent("desk", model=model, tools=[mailer(sent, require_approval=True)]))
    paused = await do("Mail them")
    calls = [call["id"] for call in paused["messages"][-1]["toolCalls"]]
    assert [(it["reason"], it["toolCallId"]) for it in paused["interrupts"]] == [
        ("tool_call", id) for id in calls
    ]
    assert {"approved", "editedArgs"} <= paused["interrupts"][0]["responseSchema"]["properties"].keys()

    unclear = [
        {"interruptId": it["id"], "status": "resolved", "payload": {"approved": "no"}}
        for it in paused["interrupts"]
    ]
    assert (await do(resume=unclear, fails=True))["events"][-1]["type"] == "RUN_ERROR"
    edited = {"approved": True, "editedArgs": {"to": "bea"}}
    run = await do(decide=[{"approved": True}, edited, {"approved": False, "reason": "Not her."}, None])
    assert (sent, run["result"], run["interrupts"]) == (["a", "bea"], "Done.", [])
    assert "Not her." in results(model.requests[-1])[2]["error"]
    shown = [(it["toolCallId"], json.loads(it["content"])) for it in run["messages"] if it["role"] == "tool"]
    assert shown == list(zip(calls, results(model.requests[-1]), strict=True))


async def test_a_component_with_the_name_of_an_agents_tool_gives_its_approval(page):
    sent = []
    model = ScriptedModel([tool_call("email", to="ada"), "Done."])
    agent = LlmAgent("desk", model=model, tools=[mailer(sent, require_approval=True)])
    run = await (await page(agent, TOOLS, [{"name": "email", "result": {"approved": True}}]))("Mail her")
    assert (sent, run["result"]) == (["ada"], "Done.")


async def test_a_page_gets_past_an_interrupt_that_was_answered_elsewhere(page):
    do = await page(board([]))
    [question] = (await do("ask"))["interrupts"]
    await do.client.answer(question["id"], {})
    assert (await do(decide=[None]))["interrupts"] == []
    assert (await do("next"))["result"] == "2 to do"


async def test_stop_cancels_nothing_and_the_next_message_replaces_the_run_on_any_server(page, node, serve):
    gate = Gate()
    do = await page(gate.graph)
    await do("first", stop_at="one ")
    assert (await do.client.read(S))["status"] == "running"
    peer = await serve(Gate().graph, do.client.runner.session_service, token="t")
    replacing = await open_page(node, str(peer.base_url).rstrip("/"))("second", stop_at="one ")
    assert said(replacing)[0] == ("user", "second")
    outcomes = [event.get("outcome") for event in (await do.client.read(f"{S}/events"))["items"]]
    assert [*filter(None, outcomes)] == ["cancelled"]


async def test_the_next_message_also_replaces_a_stopped_run_that_paused_unseen(page):
    go_on = asyncio.Event()

    async def ask(state, writer):
        if state["user_input"] == "first":
            writer.write_text("one ")
            await go_on.wait()
            interrupt("Sure?")
        return {"last_response": "Done."}

    do = await page(chain(ask))
    await do("first", stop_at="one ")
    await until(lambda: not do.client.api.state.plait.followers)
    go_on.set()
    await do.client.reaches("paused")
    assert (await do("second"))["result"] == "Done."


async def test_regenerate_runs_the_turn_again_from_the_state_that_it_began_with(page, sqlite_url):
    async def plan(state):
        return {"todos": [state["user_input"]]}

    looked, replies = [], ["One.", tool_call("email", to="a"), "Two.", "Again.", "And again.", "Three."]
    model = ScriptedModel(replies)
    graph = StateGraph(Board).add_node("plan", plan).set_entry_point("plan")
    graph.add_llm_node("desk", model, tools=[mailer(looked, read_only=True)]).add_edge("plan", "desk")
    do = await page(graph, SHARED, service=SqlSessionService(sqlite_url))
    await do("first")
    await do("second")
    for reply in "Again.", "And again.":
        run = await do(regenerate="second")
        assert texts(model.requests[-1]) == ["first", "One.", "second"]
        assert (said(run)[2:], run["state"]["todos"]) == (
            [("user", "second"), ("assistant", reply)],
            ["first", "second"],
        )
    await do("second")
    assert texts(model.requests[-1]) == ["first", "One.", "second", "And again.", "second"]
    await assert_replays(do)
    assert "not the session's latest" in (await do(regenerate="first", fails=True))["errors"][0]


@pytest.mark.parametrize("effect", ["tool", "once", "front end"])
async def test_regenerate_is_refused_for_a_turn_with_effects(page, effect):
    sent = []

    async def pay(ctx):
        await ctx.once("pay", lambda: sent.append("ada"))

    model = ScriptedModel([tool_call("email", to="ada") if effect == "tool" else tool_call("pick"), "Done."])
    graph = chain(pay) if effect == "once" else LlmAgent("desk", model=model, tools=[mailer(sent)])
    do = await page(graph, TOOLS, [PICK])
    ran = (await do("Do it"))["ran"]
    before = await do.client.read(S)
    refused = await do(regenerate="Do it", fails=True)
    assert "would happen twice" in refused["errors"][0]
    assert (len(sent + ran + refused["ran"]), await do.client.read(S)) == (1, before)


async def test_stop_and_then_regenerate_leaves_one_copy_of_the_message(page):
    class Slow(ScriptedModel):
        async def generate(self, request):
            async for response in super().generate(request):
                yield response
                if len(self.requests) == 1:
                    await asyncio.Event().wait()

    model = Slow(["Slowly now.", "Done."])
    do = await page(LlmAgent("desk", model=model))
    await do("hi", stop_at="Slowly ")
    assert said(await do(regenerate="hi")) == [("user", "hi"), ("assistant", "Done.")]
    assert texts(model.requests[-1]) == ["hi"]
