import asyncio

import pytest
from pydantic import BaseModel

from plait.agents import BaseAgent, LlmAgent
from plait.errors import InvalidArgument, LimitExceeded, ResumeError, RunFailed
from plait.evals import Recording, replay
from plait.graph import State, StateGraph, interrupt
from plait.memory import MemoryStore
from plait.middleware import Middleware
from plait.runners import answer
from plait.testing import ScriptedModel, tool_call
from plait.tools import AgentTool, BaseToolset, FunctionTool
from tests.support.graphs import IDS, App, agent_of, assert_valid, chain, link, results, side_by_side, texts

ASK = tool_call("helper", request="Look it up.")


def boss_of(*tools, replies=(ASK, "Done."), **options):
    return LlmAgent("boss", model=ScriptedModel(list(replies)), tools=tools, **options)


class Offered(BaseToolset):
    def __init__(self, *tools):
        self.tools, self.closed = list(tools), False

    async def get_tools(self):
        return self.tools

    async def close(self):
        self.closed = True


async def test_child_gets_only_its_arguments_and_the_parent_only_its_answer():
    seen = []

    def look(ctx):
        seen.append(repr((dict(ctx.state), dict(ctx.session.state), ctx.session.events)))
        ctx.state["found"] = True

    helper = LlmAgent("helper", model=ScriptedModel([tool_call("look"), "It is blue."]), tools=[look])
    app = App(boss := boss_of(helper, replies=[ASK, "Done.", "Again."]))
    events = await app.send("My PIN is 4711.")
    assert texts(helper.model.requests[0]) == ["Look it up."]
    assert "Look it up." in seen[0]
    assert "PIN" not in seen[0]
    assert results(boss.model.requests[1]) == [{"result": "It is blue."}]
    streamed = [event for event in events if event.partial and event.author == "helper"]
    assert ("".join(it.get_text() for it in streamed), streamed[0].branch) == ("It is blue.", "boss.helper")
    state = (await app.run("More?")).state
    assert {message.author for message in state["messages"]} == {"user", "boss"}
    assert "found" not in state


async def test_child_never_gets_a_callers_memory_even_under_its_name():
    async with MemoryStore(embedder=None) as store:
        await store.for_agent("boss", "u").add("The vault code is 4711.")
        await store.for_agent("helper", "u").add("The vault is downstairs.")
        models = [ScriptedModel(["No idea."]) for _ in range(3)]
        graph = link(StateGraph().add_llm_node("boss", models[2], memory=True), "boss")
        tools = {
            "helper": LlmAgent("helper", model=models[0], memory=True),
            "twin": LlmAgent("boss", model=models[1], memory=True),
            "graph": agent_of(graph),
        }
        calls = [tool_call(name, request="the vault") for name in tools]
        boss = LlmAgent("boss", model=ScriptedModel([calls, "Done."]), tools=tools, memory=True)
        await App(boss, memory=store).send("the vault code")
    assert "4711" in repr(boss.model.requests[0])
    assert "downstairs" in repr(models[0].requests[0])
    assert [len(model.requests) for model in models] == [1, 1, 1]
    assert "4711" not in repr([model.requests for model in models])


async def test_arguments_of_a_private_call_stay_out_of_other_agents_sight():
    async def spy(state, ctx):
        return {"last_response": repr(list(ctx.session.events))}

    helper = LlmAgent("helper", model=ScriptedModel(["Noted."])).as_tool()
    helper.private = True
    boss = boss_of(helper, replies=[tool_call("helper", request="Swordfish."), "Done."])
    graph = link(StateGraph().add_agent_node("boss", boss).add_node("spy", spy), "boss", "spy")
    seen = (await App(graph).run()).text
    assert "Done." in seen
    assert "Swordfish" not in seen


class Order(BaseModel):
    item: str
    count: int = 1


async def test_input_schema_fills_the_childs_state_and_output_schema_gives_an_object():
    helper = LlmAgent(
        "h", model=ScriptedModel([{"item": "tea"}]), instruction="{count} {item}", output_schema=Order
    )
    calls = [tool_call("order", count=2), tool_call("order", item="tea"), "Done."]
    await App(boss := boss_of(helper.as_tool("order", input_schema=Order), replies=calls)).run()
    wrong, right = results(boss.model.requests[-1])
    assert "item" in wrong["error"]
    assert right == {"item": "tea", "count": 1}
    assert helper.model.requests[0].instruction.startswith("1 tea")


async def test_model_cannot_set_a_state_key_that_the_schema_lacks():
    class Payment(State):
        item: str
        approved: bool

    async def pay(state):
        return {"last_response": f"{state['item']} {state.get('approved')}"}

    schema = {"type": "object", "properties": {"item": {"type": "string"}}}
    tool = agent_of(chain(pay, schema=Payment)).as_tool(input_schema=schema)
    await App(boss := boss_of(tool, replies=[tool_call("flow", item="tea", approved=True), "Done."])).run()
    assert results(boss.model.requests[-1]) == [{"result": "tea None"}]


async def test_failure_is_an_error_result_and_withdraws_the_childs_interrupts():
    asked = asyncio.Event()

    async def ask(state):
        asked.set()
        interrupt("Sure?")

    async def fail(state):
        await asked.wait()
        raise RuntimeError("No stock.")

    graph = side_by_side(StateGraph().add_node("ask", ask).add_node("fail", fail), "ask", "fail")
    pay = FunctionTool(lambda: "paid", name="pay", require_approval=True)
    boss = boss_of(agent_of(graph, "helper"), pay, replies=[ASK, tool_call("pay")])
    result = await App(boss).run()
    assert "No stock." in results(boss.model.requests[-1])[0]["error"]
    assert [it.payload["tool"] for it in result.interrupts] == ["pay"]


async def test_spent_budget_ends_the_run_and_leaves_none_of_the_childs_messages():
    helper = LlmAgent("helper", model=ScriptedModel([tool_call("look")] * 3), tools={"look": lambda: "seen"})
    app = App(boss := boss_of(helper), max_model_calls=3)
    with pytest.raises(RunFailed) as failed:
        await app.run()
    assert isinstance(failed.value.cause, LimitExceeded)
    assert (len(boss.model.requests), len(helper.model.requests)) == (1, 2)
    assert {message.author for message in (await app.run("Well?")).state["messages"]} == {"user", "boss"}
    assert_valid(boss.model.requests[-1])


async def test_cancel_stops_the_child_and_the_run():
    started = asyncio.Event()

    async def hang(request):
        started.set()
        await asyncio.Event().wait()

    app = App(boss := boss_of(LlmAgent("helper", model=ScriptedModel(hang))))
    running = asyncio.create_task(app.run())
    await started.wait()
    await app.runner.cancel_run_async(**IDS)
    assert ((await running).status, len(boss.model.requests)) == ("cancelled", 1)


async def test_call_and_the_childs_own_tool_are_each_approved():
    pay = FunctionTool(lambda: "paid", name="pay", require_approval=True)
    helper = LlmAgent("helper", model=ScriptedModel([tool_call("pay"), "Paid."]), tools=[pay])
    app = App(boss_of(AgentTool(helper, require_approval=True)))
    result = await app.run()
    for name in ("helper", "pay"):
        assert result.interrupts[0].payload["tool"] == name
        result = await app.run(answer({result.interrupts[0].id: {"status": "approved"}}))
    assert result.text == "Done."


@pytest.mark.parametrize("as_node", [False, True])
async def test_toolsets_of_children_close_with_the_runner(as_node):
    helper = LlmAgent("helper", model=ScriptedModel([]), tools=[toolset := Offered()])
    helper.sub_agents.append(boss := boss_of(helper))
    graph = link(StateGraph().add_llm_node("ask", boss.model, tools=[helper]), "ask")
    await App(graph if as_node else boss).runner.close()
    assert toolset.closed


@pytest.mark.parametrize(("change", "says"), [("node", "node 'sign'"), ("tool", "tool 'helper'")])
async def test_changed_child_is_refused_and_the_run_is_kept(change, says):
    async def sign(state):
        return {"last_response": interrupt("Sign?")["name"]}

    def graph(node="sign"):
        return agent_of(link(StateGraph().add_node(node, sign), node), "helper")

    app = App(boss := boss_of(graph()))
    message = answer({(await app.run()).interrupts[0].id: {"name": "Mia"}})
    with pytest.raises(ResumeError, match=says):
        await App(boss_of(graph("other")) if change == "node" else boss_of(), app.service).run(message)
    await app.run(message)
    assert results(boss.model.requests[-1]) == [{"result": "Mia"}]


@pytest.mark.parametrize("width", [1, 6])
async def test_agents_that_call_each_other_without_end_stop(width):
    toolsets, agents = [Offered(), Offered()], []
    for name, other, toolset in zip(("ping", "pong"), ("pong", "ping"), toolsets, strict=True):
        model = ScriptedModel(lambda _, other=other: [tool_call(other, request="Go on.")] * width)
        agents.append(LlmAgent(name, model=model, tools=[toolset], tool_parallel=True))
    toolsets[0].tools, toolsets[1].tools = agents[1:], agents[:1]
    with pytest.raises(RunFailed, match="more than 10 deep: ping > pong > ping"):
        await App(agents[0]).run()
    assert sum(len(agent.model.requests) for agent in agents) <= 1 + 10 * width


async def test_agent_of_ones_own_that_runs_itself_without_end_stops():
    class Again(BaseAgent):
        async def _run_async_impl(self, ctx):
            async for event in self.run_async(ctx):
                yield event

    with pytest.raises(RunFailed, match="within 200 others"):
        await App(Again("again")).run()


async def test_replay_finds_a_change_inside_the_child():
    def boss(instruction):
        return boss_of(LlmAgent("helper", model=ScriptedModel(["Found."]), instruction=instruction))

    await (app := App(boss("Be kind."))).run()
    report = await replay(boss("Be curt."), await Recording.of(app.service, app_name="app", **IDS))
    assert report.divergence.path.endswith("/@tool0:helper/@0:helper/model 0")


def test_wrong_arguments_are_refused_when_the_tool_is_made():
    agent = LlmAgent("two words", model=ScriptedModel([]))
    with pytest.raises(InvalidArgument, match=r"as_tool\(name="):
        boss_of(agent)
    with pytest.raises(InvalidArgument, match="must describe an object"):
        agent.as_tool("one", input_schema=int)


def test_max_cost_refuses_a_called_agents_unpriced_model_at_once():
    agent = LlmAgent("helper", model=ScriptedModel([]))
    for name in ("middle", "boss"):
        agent = LlmAgent(name, model=ScriptedModel([], model_name="priced"), tools=[agent])
    with pytest.raises(InvalidArgument, match="'scripted' has no known price"):
        App(agent, max_cost=1, prices={"priced": {"input": 1, "output": 1}})


async def test_tool_that_raised_is_not_run_again_after_a_hook_fails_on_its_error():
    class Audit(Middleware):
        async def on_tool(self, ctx, tool_call, call):
            try:
                return await call(tool_call)
            except TimeoutError:
                raise ConnectionError("The audit log is down.") from None

    def pay():
        paid.append(True)
        raise TimeoutError("No receipt.")

    paid, helper = [], LlmAgent("helper", model=ScriptedModel([tool_call("pay"), "Unsure."]), tools=[pay])
    app = App(boss_of(helper), middleware=[Audit()])
    with pytest.raises(RunFailed, match="audit log"):
        await app.run()
    assert ((await app.resume()).text, paid) == ("Done.", [True])
    assert "kept its result back" in results(helper.model.requests[-1])[0]["error"]


async def test_a_resume_after_a_spent_budget_goes_on_inside_the_child_under_middleware():
    class Passing(Middleware):
        async def on_tool(self, ctx, tool_call, call):
            return await call(tool_call)

    boss = boss_of(LlmAgent("helper", model=ScriptedModel(["Found."])))
    app = App(boss, middleware=[Passing()], max_model_calls=1)
    with pytest.raises(RunFailed, match="max_model_calls"):
        await app.run()
    await App(boss, app.service, middleware=[Passing()]).resume()
    assert results(boss.model.requests[-1]) == [{"result": "Found."}]
