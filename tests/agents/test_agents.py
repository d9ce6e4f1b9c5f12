import itertools

import pytest

from plait.agents import BaseAgent, LlmAgent
from plait.errors import InvalidArgument, RunFailed
from plait.events import Event, EventActions
from plait.graph import State, StateGraph, interrupt
from plait.memory import MemoryStore
from plait.models import LlmResponse, Model
from plait.testing import ScriptedModel, tool_call
from plait.tools import BaseToolset, FunctionTool
from plait.types import Content, Part
from tests.support.graphs import App, agent_of, assert_valid, chain, results, texts


def say(text, **fields):
    return Event(content=Content(role="model", parts=[Part(text=text)]), **fields)


def transfer(name):
    return tool_call("transfer_to_agent", agent_name=name)


async def test_bare_agent_keeps_a_conversation_and_fills_its_instruction():
    model = ScriptedModel(["Hi", "Bye"])
    app = App(LlmAgent(name="host", description="Greets", model=model, instruction="Speak {language}."))
    await app.service.create_session(app_name="app", user_id="u", session_id="s", state={"language": "Dutch"})
    await app.send("one")
    events = await app.send("two")
    assert (events.text, events[-1].author) == ("Bye", "host")
    assert (model.requests[1].instruction, texts(model.requests[1])) == ("Speak Dutch.", ["one", "Hi", "two"])
    assert not model.requests[1].tools


async def test_transfer_hands_over_the_conversation_and_the_authorship():
    front, back = ScriptedModel([transfer("billing"), "Welcome"]), ScriptedModel(["Refunded"])
    billing = LlmAgent("billing", "Handles money", back, disallow_transfer_to_parent=True)
    app = App(LlmAgent("desk", model=front, sub_agents=[billing]))
    events = await app.send("refund")

    assert "billing: Handles money" in front.requests[0].tools[0].description
    assert (texts(back.requests[0]), back.requests[0].tools) == (["refund"], [])
    assert {event.author for event in events if event.get_text()} == {"billing"}
    assert [event.actions.transfer_to_agent for event in events if event.actions.transfer_to_agent] == [
        "billing"
    ]
    assert events.text == "Refunded"

    await app.send("thanks")
    assert_valid(front.requests[1])
    assert texts(front.requests[1])[-2:] == ["For context, billing said:\nRefunded", "thanks"]


async def test_sub_agent_transfers_back_and_a_wrong_name_goes_back_to_the_model():
    front = ScriptedModel([transfer("biling"), transfer("billing"), "I'll do it"])
    billing = LlmAgent("billing", model=ScriptedModel([transfer("desk")]))
    assert (await App(LlmAgent("desk", model=front, sub_agents=[billing])).send()).text == "I'll do it"
    assert "'biling' is not one of" in results(front.requests[1])[0]["error"]
    assert_valid(front.requests[2])


async def test_endless_transfers_fail_and_a_resume_asks_anew():
    stubborn = [True]
    billing = LlmAgent("billing", model=ScriptedModel(lambda request: transfer("desk")))
    front = ScriptedModel(lambda request: transfer("billing") if stubborn else "Fine")
    app = App(LlmAgent("desk", model=front, sub_agents=[billing]))
    with pytest.raises(RunFailed, match="more than 10 times: desk > billing > desk"):
        await app.send()
    stubborn.clear()
    assert (await app.resume()).text == "Fine"


async def test_transfer_to_a_graph_that_pauses():
    async def confirm(state):
        return {"last_response": interrupt("Sure?")["word"]}

    front = ScriptedModel([transfer("flow")])
    app = App(LlmAgent("desk", model=front, sub_agents=[agent_of(chain(confirm))]))
    [question] = (await app.send()).questions
    assert (await app.answer(question, {"word": "Yes"})).text == "Yes"


async def test_tool_writes_state_through_its_context():
    def note(text: str, tool_context):
        tool_context.state["notes"] = [*tool_context.state.get("notes", []), text]

    model = ScriptedModel([[tool_call("note", text="a"), tool_call("note", text="b")], "ok"])
    app = App(LlmAgent("scribe", model=model, tools=[note]))
    assert (await app.run()).state["notes"] == (await app.state())["notes"] == ["a", "b"]


class Echo(BaseAgent):
    prefix: str = ""

    async def _run_async_impl(self, ctx):
        yield say("...", partial=True)
        turns = ctx.state.get("turns", 0) + 1
        yield say(
            f"{self.prefix}{ctx.user_input} {turns}", actions=EventActions(state_delta={"turns": turns})
        )


async def test_own_agent_runs_bare_with_its_own_state():
    app = App(Echo(name="echo", prefix="> "))
    await app.send("a")
    events = await app.send("b")
    assert (events.text, events[-1].author) == ("> b 2", "echo")
    assert [message.get_text() for message in (await app.state())["messages"]] == ["a", "> a 1", "b", "> b 2"]


async def test_own_agent_in_a_graph_may_write_only_declared_keys():
    class Counted(State):
        turns: int

    def graph(schema):
        return StateGraph(schema).add_agent_node("echo", Echo("echo")).set_entry_point("echo")

    assert (await App(graph(Counted)).run()).state["turns"] == 1
    with pytest.raises(RunFailed, match="no key 'turns'"):
        await App(graph(State)).send()


class Pipeline(BaseAgent):
    async def _run_async_impl(self, ctx):
        for agent in self.sub_agents:
            async for event in agent.run_async(ctx):
                yield event
            interrupt(f"{agent.name} is done")


async def test_own_agent_runs_sub_agents_in_turn_and_a_pause_repeats_no_model_call():
    writer, editor = ScriptedModel(["Draft"]), ScriptedModel(["Edited"])
    app = App(
        Pipeline("press", sub_agents=[LlmAgent("writer", model=writer), LlmAgent("editor", model=editor)])
    )
    events = await app.send("story")
    for _ in range(2):
        events = await app.answer(events.questions[0], {})
    assert (events.text, events[-1].author) == ("Edited", "editor")
    assert texts(editor.requests[0]) == ["For context, writer said:\nDraft", "story"]
    stored = [event.get_text() for event in (await app.session()).events if event.get_text()]
    assert stored == ["story", "Draft", "Edited", "Edited"]


@pytest.mark.parametrize(
    ("yielded", "message"),
    [
        ("text", "yielded a str"),
        (Event(error_code="quota", error_message="No quota"), "reported an error: No quota"),
    ],
)
async def test_own_agent_that_yields_an_error_or_no_event_fails(yielded, message):
    class Broken(BaseAgent):
        async def run_async(self, ctx):
            yield yielded

    with pytest.raises(RunFailed, match=message):
        await App(Broken("broken")).send()


def test_bad_agents_are_refused_when_made():
    with pytest.raises(InvalidArgument, match="Did you mean 'prefix'"):
        Echo("echo", prefx="")
    with pytest.raises(InvalidArgument, match="'a' twice"):
        Echo("echo", sub_agents=[Echo("a"), Echo("a")])
    with pytest.raises(InvalidArgument, match="Agent 'a': model must be"):
        LlmAgent("a")


def look():
    return "found"


def obedient(request):
    """Calls a tool whenever it must."""
    return "Done" if request.tool_choice in ("auto", "none") else tool_call("look")


@pytest.mark.parametrize(
    ("choice", "sent"),
    [("auto", ["auto"]), ("none", ["none"]), ("required", ["required", "auto"]), ("look", ["look", "auto"])],
)
async def test_tool_choice_forces_only_the_first_reply_of_each_turn(choice, sent):
    model = ScriptedModel(obedient)
    app = App(LlmAgent("a", model=model, tools=[look], tool_choice=choice))
    assert [(await app.send()).text for _ in range(2)] == ["Done"] * 2
    assert [request.tool_choice for request in model.requests] == sent * 2
    assert all([tool.name for tool in request.tools] == ["look"] for request in model.requests)


async def test_no_tool_runs_with_tool_choice_none_and_a_model_that_keeps_asking_fails():
    ran = []
    model = ScriptedModel(lambda request: tool_call("pay"))
    agent = LlmAgent("a", model=model, tools={"pay": lambda: ran.append(1)}, tool_choice="none")
    with pytest.raises(RunFailed, match="max_tool_iterations"):
        await App(agent).send()
    assert ran == []


@pytest.mark.parametrize(
    ("choice", "tools", "says"),
    [("lok", [look], "Did you mean 'look'"), ("required", [], "no tool to call"), (None, [look], "None")],
)
def test_tool_choice_that_cannot_be_met_is_refused_when_the_agent_is_made(choice, tools, says):
    with pytest.raises(InvalidArgument, match=says):
        LlmAgent("a", model=ScriptedModel([]), tools=tools, tool_choice=choice)


async def test_silence_after_a_tool_ends_the_turn_without_an_old_answer_and_the_history_stays_valid():
    model = ScriptedModel(["Old", tool_call("look"), [], "New"])
    app = App(LlmAgent("a", model=model, tools=[look]))
    replies = [await app.run() for _ in range(3)]
    assert [(reply.status, reply.text) for reply in replies] == [
        ("completed", text) for text in ("Old", "", "New")
    ]
    assert_valid(model.requests[-1])
    assert all(message.parts for message in model.requests[-1].contents)


async def test_silence_with_no_tool_before_it_fails():
    with pytest.raises(RunFailed, match="empty reply"):
        await App(LlmAgent("a", model=ScriptedModel([[]]))).send()


async def test_tools_image_reaches_the_model_also_after_a_pause_and_in_the_next_turn():
    image = Part.from_bytes(data=b"\x89PNG\r\n\x1a\n pixels", mime_type="image/png")
    model = ScriptedModel([[tool_call("shoot"), tool_call("ask")], "A cat", "Still a cat"])
    tools = {"shoot": lambda: {"photo": image}, "ask": lambda: interrupt("Go on?")}
    app = App(LlmAgent("a", model=model, tools=tools))
    [question] = (await app.send()).questions
    await app.answer(question, {})
    await app.send()
    for request in model.requests[1:]:
        shot, _ = request.contents[2].get_function_responses()
        assert (shot.parts, shot.response) == ([image], {"photo": "[attachment 1: image/png]"})


@pytest.mark.parametrize("text", ["x" * 2**20, "é" * 2**20], ids=["ascii", "accents"])
async def test_own_model_that_streams_without_end_is_stopped_and_closed(text):
    closed = []

    class Endless(Model):
        model_name = "endless"

        async def generate(self, request):
            try:
                for _ in range(1000):
                    yield LlmResponse(content=Content(role="model", parts=[Part(text=text)]), partial=True)
            except GeneratorExit:
                closed.append(True)
                raise

    app = App(LlmAgent("a", model=Endless()))
    with pytest.raises(RunFailed, match="passed 16 MiB"):
        await app.run()
    assert (closed, (await app.session()).status) == ([True], "failed")


async def test_each_request_extends_the_one_before_but_for_the_notes_recalled_last_turn(tmp_path):
    class Toolset(BaseToolset):
        async def get_tools(self):
            return [FunctionTool(look, name=name) for name in "cb"]

        async def close(self):
            pass

    model = ScriptedModel([tool_call("look"), tool_call("b"), "Done"] * 2)
    agent = LlmAgent("a", model=model, instruction="Be brief.", tools=[look, Toolset()], memory=True)
    async with MemoryStore(tmp_path / "m.db", embedder=None) as store:
        app = App(agent, memory=store)
        await app.send("cats")
        await store.for_agent("a", "u").add("The user likes dogs.")
        await app.send("dogs")
    for before, after in itertools.pairwise(model.requests):
        assert (after.instruction, after.tools) == (before.instruction, before.tools)
        sent = [
            [(message.role, message.parts) for message in request.contents] for request in (before, after)
        ]
        assert sent[1][: len(sent[0])] == sent[0]
    *_, notes, message = texts(model.requests[3])
    assert ("likes dogs" in notes, message) == (True, "dogs")
