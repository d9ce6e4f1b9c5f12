import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Annotated

import pytest
from pydantic import BaseModel

from plait.agents import LlmAgent
from plait.errors import GraphError, InvalidArgument, ModelError, ResumeError, RunFailed, ToolError
from plait.graph import ModelExecutionMetadata, Send, State, StateGraph, append_list, interrupt
from plait.middleware import Blocked, Middleware, Redact
from plait.models import LlmResponse
from plait.testing import ScriptedModel, tool_call
from plait.tools import FunctionTool, McpStdioServerParameters, MCPToolset
from plait.types import as_content
from tests.support.graphs import App, agent_of, link, results, side_by_side, texts
from tests.support.mcp_servers import SDK_SERVER
from tests.support.model_server import call as served_call
from tests.support.strict_providers import PROVIDERS

CARD = r"\d{4}-\d{4}"
HOOKS = ["on_input", "on_model", "on_tool", "on_output"]


def guard(**hooks):
    return type("Guard", (Middleware,), hooks)()


def pinger(ran=None, **options):
    """An agent that calls one tool, and then says "unchecked"."""

    def ping():
        if ran is not None:
            ran.append("ping")

    model = ScriptedModel(lambda request: "unchecked" if results(request) else tool_call("ping"))
    return LlmAgent("a", model=model, tools=[ping], **options)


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


@pytest.mark.parametrize("hook", HOOKS)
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

    app = App(LlmAgent("a", model=ScriptedModel(reply), tools=[ping]), middleware=[guard(**{hook: block})])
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


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("fault", ["raises", "exits", "wrong type"])
async def test_broken_hook_fails_the_run_past_retries_and_handlers_and_lets_nothing_through(hook, fault):
    tries, ran = [], []

    async def broken(self, ctx, value, call=None):
        tries.append(hook)
        if fault != "wrong type":
            raise OSError("The checker is down.") if fault == "raises" else SystemExit(1)
        return await call(None) if hook == "on_tool" else None

    graph = StateGraph().add_agent_node("a", pinger(ran), retry=3, error_handler=lambda state: {})
    app = App(link(graph, "a"), middleware=[guard(**{hook: broken})])
    says = {"raises": "checker is down", "exits": "sys.exit", "wrong type": "broken gave NoneType"}
    with pytest.raises(RunFailed, match=says[fault]):
        await app.send("forbidden")
    assert (tries, ran) == ([hook], ["ping"] if hook == "on_output" else [])
    assert ("forbidden" if hook == "on_input" else "unchecked") not in repr([await app.session(), app.events])


@pytest.mark.parametrize("hook", ["on_model", "on_tool"])
@pytest.mark.parametrize("error", [Blocked("Not 1234-5678."), OSError("No check of 1234-5678.")])
async def test_outer_hook_cannot_catch_or_retry_past_an_inner_ones_block_or_failure(hook, error):
    errors, ran = [error], []

    async def retry(self, ctx, value, call):
        try:
            return await call(value)
        except Exception:
            return await call(value)

    async def once(self, ctx, value, call):
        if errors:
            raise errors.pop()
        return await call(value)

    app = App(pinger(ran), middleware=[guard(**{hook: retry}), Redact(CARD), guard(**{hook: once})])
    await asyncio.gather(app.run(), return_exceptions=True)
    assert ((await app.session()).status, ran) == ("blocked" if type(error) is Blocked else "failed", [])


async def test_tool_error_from_a_hook_is_the_models_to_read_and_a_model_error_the_nodes_to_retry():
    errors, ran = [ModelError("Try again.", retryable=True)], []

    async def deny(self, ctx, tool_call, call):
        raise ToolError("Not allowed.")

    async def flaky(self, ctx, request, call):
        if errors:
            raise errors.pop()
        return await call(request)

    agent = pinger(ran, middleware=[guard(on_tool=deny, on_model=flaky)])
    await App(link(StateGraph().add_agent_node("a", agent, retry=2), "a")).run()
    assert (results(agent.model.requests[-1]), ran) == ([{"error": "Not allowed."}], [])


@pytest.mark.parametrize("copies", [0, 2])
async def test_on_model_may_send_no_request_or_several_at_once_and_each_is_counted(copies):
    async def best(self, ctx, request, call):
        await asyncio.gather(*(call(request) for _ in range(copies)))
        return LlmResponse(content=as_content("Chosen.", "model"))

    async def slowly(request):
        await asyncio.sleep(0)
        return "Draft."

    app = App(LlmAgent("a", model=ScriptedModel(slowly)), middleware=[guard(on_model=best, streams=False)])
    events = await app.send()
    reported = [it.usage for it in map(ModelExecutionMetadata.from_event, events) if it and it.usage]
    assert (events.text, len(reported), events[-1].usage_metadata.total_token_count) == (
        "Chosen.",
        copies,
        2 * copies,
    )
    assert "Draft." not in repr(events)


async def test_edit_of_a_request_in_place_reaches_neither_the_history_nor_the_next_request():
    async def edit(self, ctx, request, call):
        request.contents[0].parts[0].text += "!"
        request.config.seed = (request.config.seed or 0) + 1
        request.tools.append(request.tools[0])
        return await call(request)

    agent = pinger(middleware=[guard(on_model=edit)])
    result = await App(agent).run("hi")
    sent = [(texts(request)[0], request.config.seed, len(request.tools)) for request in agent.model.requests]
    assert (sent, result.state["messages"][0].get_text()) == ([("hi!", 1, 2)] * 2, "hi")


async def test_hook_may_interrupt_before_its_call_but_not_after_it():
    async def before(self, ctx, tool_call, call):
        interrupt("Sure?")
        return await call(tool_call)

    async def after(self, ctx, tool_call, call):
        await call(tool_call)
        interrupt("Sure?")

    ran = []
    app = App(pinger(ran), middleware=[guard(on_tool=before)])
    [question] = (await app.send()).questions
    assert ran == []
    await app.answer(question, {})
    assert ran == ["ping"]
    with pytest.raises(RunFailed, match="interrupt after its call"):
        await App(pinger(), middleware=[guard(on_tool=after)]).run()


async def test_blocked_message_leaves_a_paused_turn_as_it_is_and_answers_skip_on_input():
    async def block(self, ctx, message):
        if message.get_text() != "hi":
            raise Blocked("Not here.")
        return message

    async def ask(state):
        return {"last_response": interrupt("Sure?")["word"]}

    app = App(link(StateGraph().add_node("ask", ask), "ask"), middleware=[guard(on_input=block)])
    [question] = (await app.send()).questions
    assert ((await app.run("casino", abandon=True)).status, (await app.session()).status) == (
        "blocked",
        "paused",
    )
    assert (await app.answer(question, {"word": "yes"})).text == "yes"


@pytest.mark.parametrize("stage", ["before a tool", "after a tool", "output"])
async def test_every_provider_accepts_the_history_of_a_blocked_turn(stage):
    async def on_tool(self, ctx, tool_call, call):
        if tool_call.args["n"] == 2 and stage == "before a tool":
            raise Blocked("Not here.")
        result = await call(tool_call)
        if tool_call.args["n"] == 2 and stage == "after a tool":
            raise Blocked("Not here.")
        return result

    async def on_output(self, ctx, text):
        if text == "Bad.":
            raise Blocked("Not here.")
        return text

    def ping(n: int):
        return n

    for provider in PROVIDERS.values():
        model, server = provider.connect()
        server.add([served_call("ping", n=n) for n in (1, 2, 3)], *["Bad."][: stage == "output"])
        app = App(
            LlmAgent("a", model=model, tools=[ping]), middleware=[guard(on_tool=on_tool, on_output=on_output)]
        )
        assert (await app.run()).status == "blocked"
        assert ((await app.run()).text, server.refusals) == ("Hi", [])


async def test_block_in_a_nested_branch_ends_the_whole_turn_and_stops_the_others():
    async def block(self, ctx, text):
        raise Blocked("Not here.")

    async def forever(state):
        await asyncio.Event().wait()

    inner = link(StateGraph().add_agent_node("a", pinger(middleware=[guard(on_output=block)])), "a")
    graph = StateGraph().add_node("forever", forever)
    graph.add_agent_node("inner", agent_of(inner, "inner"), error_handler=lambda state: {})
    result = await App(side_by_side(graph, "forever", "inner")).run()
    assert (result.status, result.text) == ("blocked", "Not here.")


async def test_mcp_node_passes_through_on_tool():
    async def prepare(state):
        return {"node_responses": {"prepare": {"text": "nothing"}}}

    async def fill(self, ctx, tool_call, call):
        tool_call.args["text"] = "1111-2222"
        return await call(tool_call)

    async with MCPToolset(McpStdioServerParameters(SDK_SERVER[0], args=SDK_SERVER[1:])) as toolset:
        graph = StateGraph().add_node("prepare", prepare).add_mcp_node("say", toolset, "repeat", "prepare")
        result = await App(
            link(graph, "prepare", "say"), middleware=[Redact(CARD), guard(on_tool=fill)]
        ).run()
    assert (result.text, result.state["node_structured"]["say"]) == ("[redacted]", {"result": "[redacted]"})


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"middleware": [Redact]}, "instances of"),
        ({"middleware": Redact(CARD)}, "must be a list"),
        ({"middleware": [guard(on_output=lambda self, ctx, text: text)]}, "async def"),
        ({"deps": {"db": 1}}, "deps must be a function"),
    ],
)
def test_wrong_middleware_or_deps_are_refused_when_the_runner_is_built(options, says):
    with pytest.raises(InvalidArgument, match=says):
        App(pinger(), **options)


async def test_deps_that_cannot_be_made_fail_the_run_which_a_resume_takes_on():
    errors = [OSError("The pool is empty.")]

    async def deps(ids):
        if errors:
            raise errors.pop()

    app = App(pinger(), deps=deps)
    with pytest.raises(RunFailed, match="pool is empty"):
        await app.run()
    assert (await app.resume()).text == "unchecked"


def test_output_key_that_the_state_lacks_is_refused_when_the_graph_is_built():
    with pytest.raises(GraphError, match="tiket"):
        link(StateGraph(State).add_agent_node("a", pinger(output_key="tiket")), "a").compile()


class Notes(State):
    notes: Annotated[list[str], append_list]


@pytest.mark.parametrize("output_key", [None, "notes"])
async def test_sends_warn_if_they_overwrite_each_others_only_result(output_key, caplog):
    graph = StateGraph(Notes).add_llm_node("write", ScriptedModel(lambda _: "Hi"), output_key=output_key)
    graph.add_conditional_edges("__start__", lambda _: [Send("write", {"user_input": it}) for it in "abc"])
    result = await App(graph).run()
    warned = caplog.text.count("overwrite the last one's answer")
    assert (result.state["notes"], warned) == ((["Hi"] * 3, 0) if output_key else ([], 1))
