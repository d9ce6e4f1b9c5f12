"""What the inspector tells of a run: the status and time of its parts, its requests, its waits and its recording."""

import asyncio
import re

import pytest
from playwright.async_api import expect

from plait.agents import LlmAgent, Window
from plait.errors import ToolError
from plait.evals import Recording
from plait.graph import Send, State, StateGraph, interrupt
from plait.testing import ScriptedModel, tool_call
from plait.tools import FunctionTool
from tests.server.harness import Gate, payouts
from tests.support.graphs import agent_of, link, side_by_side

pytestmark = pytest.mark.asyncio(loop_scope="module")


def fan_out(item, count):
    async def plan(state):
        pass

    graph = StateGraph(State).add_node("plan", plan).add_node("item", item).set_entry_point("plan")
    return graph.add_conditional_edges("plan", lambda _: [Send("item", n) for n in range(count)], ["item"])


def seconds_in(text):
    number, unit = re.search(r"([\d.]+) (m?s)", text).groups()
    return float(number) / (1000 if unit == "ms" else 1)


async def test_one_failed_send_is_counted_and_a_click_leads_to_it(visitor, start):
    done, others_done = [], asyncio.Event()

    async def item(number):
        if number == 7:
            await others_done.wait()
            raise ValueError("seven is out of stock")
        done.append(number)
        if len(done) == 29:
            others_done.set()

    client = await start(fan_out(item, 30))
    await client.say()
    await visitor.open(client)
    await expect(visitor.node("item")).to_contain_text("1 of 30 failed")
    await expect(visitor.page.locator('.edge.taken[data-source="item"]')).to_have_count(0)
    await visitor.node("item").click()
    await expect(visitor.details.locator('.span:has([aria-expanded="true"])')).to_contain_text("out of stock")


async def test_time_of_parallel_sends_is_no_more_than_their_turn_took(visitor, start):
    async def item(number):
        await asyncio.sleep(0.2)

    client = await start(fan_out(item, 30))
    await client.say()
    await visitor.open(client)
    await expect(visitor.node("item")).to_contain_text("×30")
    turn = seconds_in(await visitor.details.locator(".turns:visible .figure").inner_text())
    assert 0.2 <= seconds_in(await visitor.node("item").locator(".caption").text_content()) <= turn


async def test_only_the_answered_send_runs_and_each_has_its_own_time(visitor, start):
    go_on = asyncio.Event()

    async def item(number):
        interrupt({"title": f"Item {number}?", "options": ["yes"]})
        if number == 0:
            await go_on.wait()
            await asyncio.sleep(0.5)

    client = await start(fan_out(item, 5))
    asked = {each["payload"]["title"]: each["id"] for each in (await client.say()).json()["interrupts"]}
    await visitor.open(client)
    await expect(visitor.node("item")).to_contain_text("5 of 5 waiting")
    await visitor.press("yes", visitor.chat.get_by_role("form", name="Item 0?"))
    await expect(visitor.node("item")).to_contain_text("1 of 5 running")
    await expect(visitor.details.locator('.span[data-status="waiting"]')).to_have_count(4)
    go_on.set()
    await client.reaches("paused")
    await client.answer(asked["Item 1?"], {"status": "yes"})
    await expect(visitor.node("item")).to_contain_text("3 of 5 waiting")

    slow, quick = [
        seconds_in(await visitor.details.locator(".span-head", has_text=f"#{number}").inner_text())
        for number in (0, 1)
    ]
    assert quick < slow


@pytest.mark.parametrize("fails", [False, True], ids=["cancelled", "failed"])
async def test_resumed_model_call_shows_as_running(visitor, start, fails):
    calls, go_on = [], asyncio.Event()

    class Slow(ScriptedModel):
        async def generate(self, request):
            calls.append(request)
            if fails and len(calls) == 1:
                raise RuntimeError("no line")
            await go_on.wait()
            async for response in super().generate(request):
                yield response

    client = await start(link(StateGraph(State).add_llm_node("reply", Slow(["At last."])), "reply"))
    rows = visitor.details.locator('.span[data-kind="model"]')
    await visitor.visit(f"{client.base_url}/")
    await visitor.say("hi")
    if not fails:
        await expect(rows).to_have_attribute("data-status", "running")
        await visitor.press("Cancel run")
    await expect(rows).to_have_attribute("data-status", "failed" if fails else "stopped")
    await visitor.press("Resume")
    await expect(rows.last).to_have_attribute("data-status", "running")
    await visitor.page.reload()
    await expect(rows.last).to_have_attribute("data-status", "running")
    go_on.set()
    await visitor.sees_status("completed")
    await expect(rows).to_have_count(2 if fails else 1)
    await expect(rows.last).to_have_attribute("data-status", "done")


async def test_called_agent_and_rejected_call_are_named_as_such(visitor, start):
    def pay(amount: int):
        return "paid"

    clerk = LlmAgent("clerk", model=ScriptedModel(["It costs 4."]))
    script = [tool_call("clerk", request="price?"), tool_call("pay", amount=4), "Not paid."]
    tools = [clerk.as_tool(), FunctionTool(pay, require_approval=True)]
    client = await start(
        link(StateGraph(State).add_llm_node("desk", ScriptedModel(script), "", tools), "desk")
    )
    await client.say()
    await visitor.open(client)
    await expect(visitor.chat.get_by_role("listitem").filter(has_text="It costs 4.")).to_contain_text(
        "called as a tool"
    )
    await expect(visitor.details.locator('.span[data-kind="tool"]')).to_contain_text(
        re.compile("clerk.*agent")
    )
    await visitor.press("Reject", visitor.chat)
    await visitor.sees("Not paid.")
    for panel in (visitor.chat, visitor.details):
        await expect(panel.get_by_role("button", name=re.compile("^pay .*rejected"))).to_be_visible()
        await expect(panel.locator('[data-status="failed"]')).to_have_count(0)
    await expect(visitor.chat.get_by_text("called as a tool")).to_have_count(1)


async def test_tool_that_ran_and_failed_is_not_called_rejected_whatever_its_error_says(visitor, start):
    def pay():
        raise ToolError("A person rejected this call, so it did not run.")

    client = await start(LlmAgent("desk", model=ScriptedModel([tool_call("pay"), "Oh."]), tools=[pay]))
    await client.say()
    await visitor.open(client)
    await expect(visitor.chat.locator(".call")).to_have_attribute("data-status", "failed")


async def test_model_call_shows_its_cost_and_whole_request_with_the_summary(visitor, start, tmp_path):
    window = Window(1000, summarizer=ScriptedModel(lambda _: "They spoke of tea."))
    agent = LlmAgent(
        "desk", model=ScriptedModel(lambda _: "ok " * 300), instruction="Be brief.", window=window
    )
    prices = {"scripted": {"input": 1000, "output": 1000}}
    client = await start(agent, runner_options={"prices": prices})
    for number in range(4):
        reply = (await client.say(f"Message {number}. " + "more " * 100)).json()
    await visitor.open(client)
    await visitor.sees(f"${reply['usage']['cost']:.3g}", visitor.details.locator(".turns:visible"))
    await visitor.chat.get_by_role("button", name="Summary").last.click()
    await visitor.sees("Summarize the conversation", visitor.details)

    await visitor.details.locator('.span[data-kind="model"]').last.get_by_role("button").click()
    await expect(visitor.details.locator("dt:text-is('Cost') + dd")).to_contain_text("$0.3")
    await visitor.details.get_by_text("The whole request", exact=True).click()
    await expect(visitor.details.locator(".request > li")).to_contain_text(
        ["Be brief.", "They spoke of tea.", "Message 3."]
    )

    await visitor.press("Export a recording")
    async with visitor.page.expect_download() as saved:
        await visitor.press("Save the recording")
    await (await saved.value).save_as(tmp_path / "s.json")
    assert len(Recording.load(tmp_path / "s.json")) == 4


@pytest.mark.parametrize("is_open", [True, False], ids=["open to users", "closed"])
async def test_user_may_send_only_a_signal_that_is_open_to_users(visitor, start, is_open):
    client = await start(payouts(), identify=lambda: "u", user_signals=["paid"] if is_open else [])
    await client.say("bank")
    await visitor.open(client)
    await visitor.sees(re.compile(r"Waiting for the signal paid until .*\d.*, in wait"))
    await expect(visitor.page.get_by_role("button", name="Export a recording")).to_have_count(0)
    await expect(visitor.page.get_by_role("button", name="Send the signal paid")).to_have_count(int(is_open))
    if is_open:
        await visitor.press("Send the signal paid")
        await visitor.page.get_by_role("dialog").get_by_label("ok").check()
        await visitor.press("Send signal")
        await visitor.sees("bank: ok=True")
        await expect(visitor.page.get_by_role("textbox", name="Message")).to_be_focused()


async def test_only_the_node_whose_signal_came_shows_as_running(visitor, start):
    async def bank(state, ctx):
        await ctx.wait_for("paid")
        await asyncio.Event().wait()

    async def nap(state, ctx):
        await ctx.sleep(3600)

    graph = StateGraph(State).add_node("bank", bank).add_node("nap", nap)
    client = await start(side_by_side(graph, "bank", "nap"))
    await client.say()
    await visitor.open(client)
    await visitor.sees(re.compile("Sleeping until .*, in nap"))
    await visitor.press("Send the signal paid")
    await visitor.press("Send signal")
    await visitor.sees_nodes("running", "bank")
    await visitor.sees_nodes("waiting", "nap")


async def test_steer_adds_a_message_to_the_running_turn(visitor, start):
    gate, graph = Gate(), StateGraph(State)
    graph.add_agent_node("first", agent_of(gate.graph)).add_llm_node("reply", ScriptedModel(["Oui."]))
    client = await start(link(graph, "first", "reply"))
    await visitor.visit(f"{client.base_url}/")
    await visitor.say("write")
    await visitor.sees_status("running")
    await visitor.page.get_by_role("textbox", name="Message").fill("In French!")
    await visitor.press("Steer")
    await visitor.sees("steering")
    gate.opened.set()
    await visitor.sees("Joined the running turn")
    await visitor.sees_status("completed")
    await visitor.sees("Turn 1 of 1", visitor.details)
