"""The AG-UI endpoint as the reference client sees it. That client checks each event and their order."""

import asyncio
import base64
import json
import subprocess
from pathlib import Path

import pytest

from plait.agents import LlmAgent
from plait.errors import ModelError
from plait.graph import NodeCallbacks, StateGraph, interrupt
from plait.middleware import Blocked, Middleware
from plait.testing import ScriptedModel, tool_call
from tests.server.harness import Gate, S, assert_refused, echo, payouts, refunds, thread
from tests.support.graphs import chain, side_by_side, texts
from tests.support.requirements import require_npm_packages

FOLDER = Path(__file__).with_name("ag_ui_client")
ROUTE = "/v1/users/u/ag-ui"


@pytest.fixture(scope="module")
def node():
    program = require_npm_packages(FOLDER)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([program, "drive.mjs"], cwd=FOLDER, text=True, **pipes) as process:
        yield process
        process.kill()


@pytest.fixture
def chat(node, serve):
    """`await chat(graph)` gives a function that makes one run of a new `HttpAgent`."""

    async def start(graph, **options):
        client = await serve(graph, token="t", **options)
        client.headers = {"Authorization": "Bearer t"}
        first = {"url": str(client.base_url.join(ROUTE)), "headers": dict(client.headers)}

        async def run(say=None, resume=None):
            print(json.dumps({"say": say, "resume": resume, **first}), file=node.stdin, flush=True)
            first.clear()
            return json.loads(await asyncio.to_thread(node.stdout.readline))

        run.client = client
        return run

    return start


def said(run):
    return [(message["role"], message.get("content")) for message in run["messages"]]


def of_type(run, type):
    return [event for event in run["events"] if event["type"] == type]


def entry(run, status, **more):
    [question] = run["interrupts"]
    return [{"interruptId": question["id"], "status": status, **more}]


def test_the_lock_file_names_no_registry():
    packages = json.loads((FOLDER / "package-lock.json").read_text())["packages"]
    assert "node_modules/@ag-ui/client" in packages
    assert [name for name, package in packages.items() if "resolved" in package] == []


async def test_a_chat_streams_text_and_tool_calls_and_keeps_its_history(chat):
    def lookup(order: str):
        """Find an order."""
        return {"state": "shipped"}

    model = ScriptedModel([["One moment.", tool_call("lookup", order="A1")], "It has shipped.", "Welcome."])
    send = await chat(LlmAgent("desk", model=model, tools=[lookup]))
    run = await send("Where is A1?")
    assert run["result"] == "It has shipped."
    assert said(run) == [
        ("user", "Where is A1?"),
        ("assistant", "One moment."),
        ("tool", '{"state": "shipped"}'),
        ("assistant", "It has shipped."),
    ]
    [call] = run["messages"][1]["toolCalls"]
    assert call["function"] == {"name": "lookup", "arguments": '{"order": "A1"}'}
    assert run["messages"][2]["toolCallId"] == call["id"]
    assert [event["delta"] for event in of_type(run, "TEXT_MESSAGE_CONTENT")][2:] == [
        "It ",
        "has ",
        "shipped.",
    ]
    assert said(await send("Thanks"))[4:] == [("user", "Thanks"), ("assistant", "Welcome.")]
    assert texts(model.requests[-1]).count("Where is A1?") == 1


async def test_an_interrupt_is_answered_once(chat):
    paid = []
    send = await chat(refunds(paid))
    paused = await send("Refund me")
    [question] = paused["interrupts"]
    assert (question["message"], question["metadata"]["payload"]) == (
        "Refund 40?",
        {"question": "Refund 40?"},
    )
    assert [event["stepName"] for event in of_type(paused, "STEP_STARTED")] == ["quote", "approve"]
    yes = entry(paused, "resolved", payload={"ok": True})
    done = await send(resume=yes)
    assert (said(done), done["interrupts"]) == ([("user", "Refund me"), ("assistant", "Refunded 40.")], [])
    assert "answered already" in (await send(resume=yes))["error"]
    assert paid == [40]


async def test_a_cancelled_interrupt_drops_the_turn_and_may_bring_a_new_message(chat):
    asked = []

    async def reword(state):
        asked.append(state["user_input"])
        return {"user_input": "reworded"}

    async def ask(state):
        return {"last_response": interrupt("Sure?")["value"]}

    send = await chat(chain(reword, ask))
    dropped = await send(resume=entry(await send("one"), "cancelled"))
    assert (dropped["events"][-1]["outcome"]["type"], asked) == ("cancelled", ["one"])
    assert (await send.client.read(S))["status"] == "cancelled"
    paused = await send("three", entry(await send("two"), "cancelled"))
    assert asked == ["one", "two", "three"]
    assert (await send(resume=entry(paused, "resolved", payload="yes")))["result"] == "yes"


@pytest.mark.parametrize("late", "ab")
async def test_parallel_nodes_give_a_message_each_whichever_ends_last(chat, late):
    ended = asyncio.Event()

    def model(name):
        async def respond(request):
            if name == late:
                await ended.wait()
            return f"{name} " * 5

        return ScriptedModel(respond)

    graph = StateGraph(callbacks=NodeCallbacks(after_node=[lambda *_: ended.set()]))
    for name in "ab":
        graph.add_llm_node(name, model(name))
    run = await (await chat(side_by_side(graph, "a", "b")))("hi")
    assert "error" not in run
    assert sorted(said(run)[1:]) == [("assistant", "a " * 5), ("assistant", "b " * 5)]


async def test_pieces_that_differ_from_the_whole_text_are_put_right(chat):
    async def draft(state, writer):
        writer.write_text("Thinking")
        return {"last_response": "Done."}

    assert said(await (await chat(chain(draft)))("hi")) == [("user", "hi"), ("assistant", "Done.")]


async def test_a_failure_and_a_cancel_end_the_run_in_good_order(chat):
    failed = await (await chat(LlmAgent("desk", model=ScriptedModel([ModelError("No credit.")]))))("hi")
    assert failed["events"][-1]["type"] == "RUN_ERROR"
    assert "No credit." in failed["events"][-1]["message"]

    gate = Gate()
    send = await chat(gate.graph)
    running = asyncio.create_task(send("hi"))
    await gate.reached.wait()
    await send.client.post(f"{S}/cancel")
    cancelled = await running
    assert (cancelled.get("error"), cancelled["events"][-1]["outcome"]["type"]) == (None, "cancelled")


async def test_an_attached_image_reaches_the_model(chat):
    model = ScriptedModel(["A cat."])
    source = {"type": "data", "value": base64.b64encode(b"\x89PNG").decode(), "mimeType": "image/png"}
    send = await chat(LlmAgent("desk", model=model))
    run = await send([{"type": "text", "text": "What?"}, {"type": "image", "source": source}])
    assert run["result"] == "A cat."
    assert model.requests[0].contents[0].parts[1].inline_data.data == b"\x89PNG"


async def test_a_thread_with_nothing_to_run_is_refused(serve):
    client, body = await serve(chain(echo)), {"threadId": "s", "runId": "r", "messages": []}
    assert_refused(await client.post(ROUTE, json=body), 422, "invalid", "must be a user's")


async def test_two_answers_to_one_interrupt_are_refused(serve):
    client = await serve(refunds())
    [question] = (await client.say()).json()["interrupts"]
    both = [
        {"interruptId": question["id"], "status": "resolved", "payload": {"ok": ok}} for ok in (False, True)
    ]
    response = await client.post(ROUTE, json={"threadId": "s", "runId": "r", "messages": [], "resume": both})
    assert_refused(response, 422, "invalid", "twice")
    assert (await client.read(S))["status"] == "paused"


async def test_a_blocked_turn_gives_its_reply_and_says_that_it_was_blocked(chat):
    class Guard(Middleware):
        async def on_input(self, ctx, message):
            raise Blocked("Not here.")

    run = await (await chat(chain(echo), runner_options={"middleware": [Guard()]}))("casino")
    assert said(run) == [("user", "casino"), ("assistant", "Not here.")]
    assert [event["name"] for event in of_type(run, "CUSTOM")] == ["blocked"]


async def test_waiting_run_ends_with_what_it_waits_for_and_later_messages_say_what_to_do(chat):
    run = await chat(payouts(), queue_wait_seconds=0)
    waiting = await run("bank")
    [custom], [finished] = of_type(waiting, "CUSTOM"), of_type(waiting, "RUN_FINISHED")
    assert (custom["name"], custom["value"]["waits"][0]["signal"]) == ("waiting", "paid")
    assert (finished["outcome"], finished.get("result")) == ({"type": "success"}, None)

    async def send(if_busy):
        body = thread("hi", threadId=finished["threadId"], forwardedProps={"plait": {"if_busy": if_busy}})
        return await run.client.streamed("POST", ROUTE, json=body)

    assert (await send("queue"))[1].data["name"] == "queued"
    assert (await send("replace"))[-1].data["result"] == "hi: None"
