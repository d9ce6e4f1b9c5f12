from contextlib import asynccontextmanager
from dataclasses import replace

import pytest
from pydantic import BaseModel

from plait.agents import LlmAgent
from plait.errors import ResumeError, RunFailed
from plait.middleware import Blocked, Middleware, Redact
from plait.testing import ScriptedModel, tool_call
from plait.tools import FunctionTool
from tests.support.graphs import App, results, texts

CARD = r"\d{4}-\d{4}"


async def test_redact_keeps_a_secret_out_of_the_model_and_the_store():
    def look_up():
        return {"card": "1111-2222"}

    model = ScriptedModel([tool_call("look_up"), "Done."])
    app = App(LlmAgent("a", model=model, tools=[look_up]), middleware=[Redact(CARD)])
    await app.send("Mine is 1234-5678.")
    assert texts(model.requests[0]) == ["Mine is [redacted]."]
    assert results(model.requests[1]) == [{"card": "[redacted]"}]
    stored = repr(await app.session())
    assert "1234-5678" not in stored
    assert "1111-2222" not in stored


async def test_first_middleware_is_outermost_and_the_runners_are_outside_an_agents():
    class Sign(Middleware):
        def __init__(self, mark):
            self.mark = mark

        async def on_model(self, ctx, request, call):
            return await call(replace(request, instruction=request.instruction + self.mark))

        async def on_output(self, ctx, text):
            return text + self.mark

    model = ScriptedModel(["Hi "])
    app = App(LlmAgent("a", model=model, middleware=[Sign("3")]), middleware=[Sign("1"), Sign("2")])
    events = await app.send()
    assert (model.requests[0].instruction, events.text) == ("123", "Hi 321")
    assert not any(event.partial for event in events)


@pytest.mark.parametrize("hook", ["on_input", "on_model", "on_tool", "on_output"])
async def test_blocked_ends_the_turn_with_its_reply_and_the_next_turn_goes_on(hook):
    armed = [True]

    async def block(self, ctx, value, call=None):
        if armed:
            raise Blocked("Not here.")
        return await call(value) if call else value

    def reply(request):
        return "Fine." if results(request) else tool_call("ping")

    def ping():
        return "pong"

    guard = type("Guard", (Middleware,), {hook: block})()
    app = App(LlmAgent("a", model=ScriptedModel(reply), tools=[ping]), middleware=[guard])
    result = await app.run("forbidden")
    assert (result.status, result.text, (await app.session()).status) == ("blocked", "Not here.", "blocked")
    assert ("forbidden" in repr(await app.session())) == (hook != "on_input")
    with pytest.raises(ResumeError, match="blocked"):
        await app.resume()
    armed.clear()
    assert (await app.run()).text == "Fine."


async def test_hook_that_fails_after_a_tool_ran_neither_lets_its_result_through_nor_repeats_it():
    paid = []

    def pay():
        paid.append(1)
        return "unchecked"

    class Broken(Middleware):
        async def on_tool(self, ctx, tool_call, call):
            await call(tool_call)
            raise OSError("The checker is down.")

    app = App(
        LlmAgent("a", model=ScriptedModel([tool_call("pay"), "Done."]), tools=[pay]), middleware=[Broken()]
    )
    with pytest.raises(RunFailed, match="checker is down"):
        await app.run()
    assert ((await app.resume()).text, paid) == ("Done.", [1])
    assert "unchecked" not in repr(await app.session())


async def test_person_is_asked_again_when_a_hook_changes_what_they_edited():
    paid = []

    def refund(euros: int):
        paid.append(euros)

    class Cap(Middleware):
        async def on_tool(self, ctx, tool_call, call):
            tool_call.args["euros"] = min(tool_call.args["euros"], 50)
            return await call(tool_call)

    tools = [FunctionTool(refund, require_approval=True)]
    model = ScriptedModel([tool_call("refund", euros=40), "Done."])
    app = App(LlmAgent("a", model=model, tools=tools), middleware=[Cap()])
    [first] = (await app.send()).questions
    [second] = (await app.answer(first, {"status": "approved", "args": {"euros": 90}})).questions
    assert (second.payload["args"], paid) == ({"euros": 50}, [])
    await app.answer(second, {"status": "approved"})
    assert paid == [50]


async def test_deps_last_for_one_run_and_reach_instructions_and_tools():
    log = []

    @asynccontextmanager
    async def deps(ids):
        log.append("open")
        yield f"token of {ids.user_id}"
        log.append("close")

    def use(ctx):
        log.append(ctx.deps)

    model = ScriptedModel([tool_call("use"), "Done."])
    agent = LlmAgent("a", model=model, instruction=lambda ctx: str(len(ctx.deps)), tools=[use])
    app = App(agent, deps=deps, middleware=[Redact(CARD)])
    await app.send()
    assert (log, model.requests[0].instruction) == (["open", "token of u", "close"], "10")
    assert "token of" not in repr(await app.session())


class Ticket(BaseModel):
    topic: str


async def test_output_and_output_key_are_instances_of_the_schema():
    model = ScriptedModel([{"topic": "boots"}])
    result = await App(LlmAgent("a", model=model, output_schema=Ticket, output_key="ticket")).run()
    assert result.output == result.state["ticket"] == Ticket(topic="boots")
    assert result.state["node_structured"] == {"a": {"topic": "boots"}}
