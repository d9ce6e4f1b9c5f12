"""What a `Window` sends, leaves out and summarizes."""

import asyncio
import itertools
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langgraph.types import Overwrite

from plait.agents import LlmAgent, Window
from plait.agents.tokens import request_tokens
from plait.errors import GraphError, InvalidArgument, ModelError, RunFailed
from plait.graph import END, State, StateGraph
from plait.memory import MemoryStore
from plait.middleware import Blocked, Middleware
from plait.models import LlmResponse, LocalModel
from plait.storage.base import SessionKey
from plait.testing import ScriptedModel, tool_call
from plait.types import Content, Part, UsageMetadata, as_content
from tests.agents.windows import (
    FILLER,
    SUMMARY,
    assert_within,
    calling,
    chatty,
    facts_in,
    numbered,
    share_extending,
    summarize,
    summarizer,
    talk,
)
from tests.support.graphs import App, link, results, texts
from tests.support.waiting import until

DOCUMENT = "".join(f'Line {number} says "héllo" 你好.\n' for number in range(150))


def fetch() -> str:
    """Get the document."""
    return DOCUMENT


def step(number: int = 0) -> str:
    """Do a step."""
    return f"fact-step{number} {FILLER * 2}"


def app_of(model, window, **options):
    return App(LlmAgent("bot", model=model, window=window, **options))


def failures(events):
    return [
        e.custom_metadata["summary_failed"] for e in events if "summary_failed" in (e.custom_metadata or {})
    ]


async def test_old_turns_are_left_out_in_large_steps_and_stay_in_the_session():
    model, plain = calling("step"), App(LlmAgent("bot", model=calling("step"), tools=[step]))
    app = app_of(model, Window(2500), tools=[step])
    await talk(app, 30)
    await talk(plain, 30)

    assert_within(2500, model)
    assert "fact-0" not in facts_in(model.requests[-1])
    assert all(request.contents[0].author == "user" for request in model.requests)
    assert share_extending(model.requests) > 0.8
    state, expected = await app.state(), await plain.state()
    assert state.keys() == expected.keys()
    assert [m.get_text() for m in state["messages"]] == [m.get_text() for m in expected["messages"]]
    assert [event.get_text() for event in app.events] == [event.get_text() for event in plain.events]


async def test_a_summary_keeps_what_is_left_out_and_is_never_shown_as_a_reply():
    model, writer = chatty(), summarizer()
    app = app_of(model, Window(1500, writer))
    await talk(app, 30)

    assert_within(1500, model, writer)
    assert facts_in(model.requests[-1]) == sorted(numbered(30))
    assert 2 <= len(writer.requests) <= 10
    assert not any(SUMMARY in event.get_text() for event in app.events)
    assert SUMMARY not in repr(await app.state())


async def test_a_long_history_is_summarized_in_pieces_when_a_window_is_added():
    before, writer, model = App(LlmAgent("bot", model=chatty())), summarizer(), chatty()
    await talk(before, 30)
    await App(LlmAgent("bot", model=model, window=Window(1500, writer)), before.service).send()

    assert_within(1500, model, writer)
    assert len(writer.requests) > 1
    assert facts_in(model.requests[0]) == sorted(numbered(30))


@pytest.mark.parametrize("failure", [ModelError("down"), RuntimeError("down")])
async def test_a_failed_summary_is_reported_and_made_up_for(failure):
    outage = [failure]
    model, writer = chatty(), ScriptedModel(lambda request: outage[0] if outage else summarize(request))
    app = app_of(model, Window(1500, writer))
    await talk(app, 20)
    assert "down" in failures(app.events)[0]
    assert "fact-0" not in facts_in(model.requests[-1])

    outage.clear()
    assert failures(await app.send()) == []
    assert facts_in(model.requests[-1]) == sorted(numbered(20))
    assert_within(1500, model, writer)


async def test_a_passage_that_the_summarizer_keeps_refusing_does_not_hold_up_later_ones():
    def refuse(request):
        return ModelError("refused") if "fact-0" in facts_in(request) else summarize(request)

    model, writer = chatty(), ScriptedModel(refuse)
    app = app_of(model, Window(1000, writer))
    await talk(app, 20)

    assert set(numbered(10, 10)) <= set(facts_in(model.requests[-1]))
    assert len(failures(app.events)) == 3
    assert_within(1000, model, writer)


@pytest.mark.parametrize(
    ("error", "failing"), [(ModelError("down"), {0, 1}), (ModelError("busy", retryable=True), {0, 1, 3})]
)
async def test_an_unsteady_summarizer_loses_no_passage(error, failing):
    calls, model = itertools.count(), chatty()
    writer = ScriptedModel(lambda request: error if next(calls) in failing else summarize(request))
    await talk(app_of(model, Window(1000, writer)), 16)
    assert facts_in(model.requests[-1]) == sorted(numbered(16))


async def test_a_steering_message_pushes_out_neither_itself_nor_an_unread_result():
    async def look(number: int):
        """Look."""
        if number == 1:
            steering.append(asyncio.create_task(app.run(f"Gently. {FILLER * 8}", if_busy="steer")))
            await until(lambda: app.service._storage.names(SessionKey("app", "u", "s"), "i/"))
        return f"fact-{number} {FILLER * 20}"

    steering, model = [], ScriptedModel([*(tool_call("look", number=n) for n in range(4)), "Done."])
    app = app_of(model, Window(1500, max_tool_result_tokens=600), tools=[look])
    await app.run(f"Go. {FILLER * 6}")
    await steering[0]

    assert_within(1500, model)
    assert all(f"fact-{n}" in facts_in(request) for n, request in enumerate(model.requests[1:]))
    assert [sum("Gently." in text for text in texts(it)) for it in model.requests] == [0, 0, 1, 1, 1]


async def test_a_summary_that_runs_on_is_cut_to_its_share():
    model, writer = chatty(), ScriptedModel(lambda request: "word " * 600)
    await talk(app_of(model, Window(500, writer)), 8)
    assert_within(500, model, writer)


async def test_a_summary_spends_the_budget_and_passes_through_middleware():
    class Watch(Middleware):
        blocks = False

        async def on_output(self, ctx, text):
            if self.blocks and SUMMARY in text:
                raise Blocked("No.")
            return text.replace(SUMMARY, "CHECKED")

    model, watch = chatty(), Watch()
    agent = LlmAgent("bot", model=model, window=Window(600, summarizer()), middleware=[watch])
    app = App(agent)
    await talk(app, 8)
    assert "CHECKED" in texts(model.requests[-1])[0]

    with pytest.raises(RunFailed, match="max_model_calls=1"):
        await talk(App(agent, app.service, max_model_calls=1), 8)
    watch.blocks = True
    assert "blocked" in [(await app.run(FILLER)).status for _ in range(6)]


@pytest.mark.parametrize("summarizes", [False, True])
async def test_a_long_tool_loop_keeps_its_input_and_its_latest_round(summarizes):
    model = ScriptedModel([*(tool_call("step", number=n) for n in range(25)), "Finished.", "Welcome."])
    window = Window(2000, summarizer() if summarizes else None)
    app = app_of(model, window, tools=[step], max_tool_iterations=30)
    await app.send("Do all the steps.")
    await app.send("Thanks.")

    assert_within(2000, model, *filter(None, [window.summarizer]))
    *loop, after = model.requests
    assert all(texts(request)[0] == "Do all the steps." for request in loop)
    assert all(f"fact-step{n}" in facts_in(request) for n, request in enumerate(loop[1:]))
    assert share_extending(loop) >= 0.75
    assert texts(after)[-2:] == ["Finished.", "Thanks."]
    for request in (loop[-1], after):
        assert (len(facts_in(request)) == 25) is summarizes


async def test_a_node_in_a_cycle_does_not_summarize_the_same_messages_again():
    count = itertools.count()
    model, writer = ScriptedModel(lambda request: f"fact-{next(count)} {FILLER * 2}"), summarizer()
    graph = link(StateGraph(State).add_llm_node("bot", model, window=Window(1500, writer)), "bot")
    graph.add_conditional_edges("bot", lambda state: END if len(state["messages"]) > 24 else "bot")
    await App(graph, max_steps=50).send("Go on for long.")

    assert_within(1500, model, writer)
    assert facts_in(model.requests[-1]) == sorted(numbered(23))
    assert sum("Assistant: fact-0 " in texts(request)[0] for request in writer.requests) == 1


async def test_the_request_to_repair_an_answer_fits_too():
    model = ScriptedModel(['{"n": 1}'] * 6 + [FILLER * 9, '{"n": 2}'])
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    await talk(app_of(model, Window(900), output_schema=schema), 7)

    assert_within(900, model)
    assert len(facts_in(model.requests[-1])) < len(facts_in(model.requests[-2]))


async def test_images_and_files_count():
    model = chatty()
    app = app_of(model, Window(4000))
    for _ in range(5):
        await app.send(Content(parts=[Part(text="See."), Part.from_bytes(b"png", "image/png")]))
    assert max(sum(bool(p.inline_data) for m in r.contents for p in m.parts) for r in model.requests) == 2

    for file in (
        Part.from_bytes(b"/Type /Page\n" * 3, "application/pdf"),
        Part.from_bytes(b"1," * 3000, "text/csv"),
    ):
        with pytest.raises(RunFailed, match="The input message takes about"):
            await app.send(Content(parts=[file]))


async def test_a_message_that_cannot_fit_fails_its_turn_alone():
    model = chatty()
    app = app_of(model, Window(1000))
    await talk(app, 1)
    with pytest.raises(RunFailed, match=r"'bot'.*The input message takes about \d+ tokens.*max_tokens=1000"):
        await app.send(FILLER * 50)
    await app.send("Shorter, then.")

    assert_within(1000, model)
    assert facts_in(model.requests[-1]) == ["fact-0"]


async def test_another_speakers_long_answer_is_sent_as_its_start():
    reader = chatty()
    graph = StateGraph(State).add_llm_node("writer", ScriptedModel([Part(text="fact-1 " + "x" * 9000)]))
    await App(link(graph.add_llm_node("reader", reader, window=Window(800)), "writer", "reader")).send()
    assert_within(800, reader)
    assert "fact-1" in texts(reader.requests[0])[0]
    assert "too long to show" in texts(reader.requests[0])[0]


async def test_a_window_too_small_for_the_instruction_and_tools_is_refused():
    with pytest.raises(InvalidArgument, match=r"Agent 'bot'.*max_tokens=60 is too small"):
        app_of(chatty(), Window(60), tools=[step, fetch])
    with pytest.raises(GraphError, match=r"'bot'.*max_tokens=60 is too small"):
        StateGraph(State).add_llm_node("bot", chatty(), FILLER * 3, window=Window(60))
    with pytest.raises(RunFailed, match="max_tokens=60 is too small"):
        await app_of(chatty(), Window(60), instruction=lambda state: FILLER * 3).send()


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda: Window(0), "max_tokens"),
        (lambda: Window("8000"), "max_tokens"),
        (lambda: Window(100, chatty()), "at least 256"),
        (lambda: Window(8000, "gpt"), "summarizer"),
        (lambda: Window(800, max_tool_result_tokens=900), "max_tool_result_tokens"),
        (lambda: app_of(chatty(), 8000), "Window"),
    ],
)
def test_wrong_arguments_are_named(make, says):
    with pytest.raises(InvalidArgument, match=says):
        make()


async def test_history_limit_holds_within_a_window():
    model = chatty()
    await talk(app_of(model, Window(8000), history_limit=3), 5)
    assert facts_in(model.requests[-1]) == numbered(2, 3)


@pytest.mark.parametrize(("rate", "least", "most"), [(0.6, 2700, 3400), (2, 800, 1000), (0.05, 1700, 2000)])
async def test_counting_follows_the_usage_that_a_model_plausibly_reports(rate, least, most):
    def reply(request):
        usage = UsageMetadata(prompt_token_count=int(request_tokens(request) * rate))
        return LlmResponse(content=as_content(FILLER, "model"), usage=usage)

    model = ScriptedModel(reply)
    await talk(app_of(model, Window(2000)), 35)
    assert least < max(map(request_tokens, model.requests)) <= most


async def test_a_long_result_is_read_in_pieces():
    pieces = []

    def read_on(request):
        if not results(request):
            return tool_call("fetch")
        pieces.append(last := results(request)[-1])
        if "next_offset" not in last:
            return "Read."
        return tool_call("read_tool_result", handle=pieces[0]["handle"], offset=last["next_offset"])

    model = ScriptedModel(read_on)
    app = app_of(model, Window(2000), tools=[fetch], max_tool_iterations=30)
    await app.send()

    assert_within(2000, model)
    assert len(pieces) > 3
    assert "".join(piece["text"] for piece in pieces) == DOCUMENT
    assert [tool.name for tool in model.requests[0].tools] == ["fetch"]
    state = await app.state()
    assert state["messages"][2].get_function_responses()[0].response == {"result": DOCUMENT}


async def test_a_handle_outlasts_its_turn_and_serves_only_its_speaker():
    model = ScriptedModel([tool_call("fetch"), "Got it."])
    app = app_of(model, Window(2000), tools=[fetch])
    await app.send()
    read = tool_call("read_tool_result", handle=results(model.requests[1])[0]["handle"], find="Line 140")
    await talk(App(LlmAgent("bot", model=chatty(), tools=[fetch], window=Window(2000)), app.service), 20)

    def other() -> str:
        """Get another document."""
        return DOCUMENT[::-1]

    for name, says in (("bot", "Line 140"), ("spy", "No tool result has the handle")):
        later = ScriptedModel([tool_call("other"), read, "Done."])
        await App(LlmAgent(name, model=later, tools=[other], window=Window(2000)), app.service).send()
        assert says in str(results(later.requests[-1])[-1])


async def test_a_users_tool_keeps_the_readers_name():
    def read_tool_result() -> str:
        """The user's own."""
        return "mine"

    model = ScriptedModel([tool_call("fetch"), tool_call("read_tool_result"), "Done."])
    await app_of(model, Window(2000), tools=[fetch, read_tool_result]).send()
    long, own = results(model.requests[-1])
    assert own == {"result": "mine"}
    assert model.requests[-1].tools[-1].name == "read_tool_result_"
    assert "read_tool_result_ " in long["note"]


async def test_many_long_results_and_images_of_one_round_share_the_room():
    def photos() -> list:
        """Take photos."""
        return [Part.from_bytes(b"png", "image/png")] * 5

    model = ScriptedModel([[tool_call("fetch")] * 8, tool_call("photos"), "Done."])
    await app_of(model, Window(4000), tools=[fetch, photos]).send(FILLER * 30)
    assert_within(4000, model)
    assert ["handle" in result for result in results(model.requests[1])] == [True] * 8
    assert results(model.requests[2])[-1]["attachments_left_out_as_too_large"] == 4


async def test_a_summary_is_built_only_from_what_its_speaker_sees():
    writers, models = {"a": summarizer(), "b": summarizer()}, {"a": calling("step"), "b": chatty()}
    seen = []

    async def look(ctx):
        seen.append(repr(ctx.session.events))

    graph = StateGraph(State).add_node("look", look)
    for name, model in models.items():
        graph.add_llm_node(name, model, tools=[step], window=Window(1500, writers[name]))
    await talk(App(link(graph, "a", "b", "look")), 20)

    assert "fact-step0" in texts(models["a"].requests[-1])[0]
    assert SUMMARY in texts(models["b"].requests[-1])[0]
    assert "fact-step0" not in repr(writers["b"].requests + models["b"].requests)
    assert SUMMARY not in seen[-1]


async def test_private_memory_never_reaches_the_summarizer(tmp_path):
    remark = "I recall fact-secret."
    calls = [[remark, tool_call("recall", query="parcel"), tool_call("step", number=n)] for n in range(12)]
    model = ScriptedModel(
        [tool_call("remember", content="The parcel code is fact-secret"), "Ok.", *calls, "Ok.", "Ok."]
    )
    writer = summarizer()
    agent = LlmAgent(
        "bot", model=model, tools=[step], memory=True, max_tool_iterations=20, window=Window(2500, writer)
    )
    async with MemoryStore(str(tmp_path / "memory.db"), embedder=None) as memory:
        app = App(agent, memory=memory)
        for _ in range(3):
            await app.send("About the parcel code.")

    assert_within(2500, model, writer)
    assert "fact-secret" in str(results(model.requests[4]))
    assert "fact-step0" in repr(writer.requests)
    assert "fact-secret" not in repr(writer.requests)


async def test_a_summary_does_not_outlive_an_edit_of_the_history():
    async def scrub(state):
        if state["user_input"] == "scrub":
            return {"messages": Overwrite([as_content("gone"), *state["messages"][1:]])}
        return None

    model = chatty()
    graph = (
        StateGraph(State)
        .add_node("scrub", scrub)
        .add_llm_node("bot", model, window=Window(1200, summarizer()))
    )
    app = App(link(graph, "scrub", "bot"))
    await talk(app, 15)
    assert "fact-0" in facts_in(model.requests[-1])
    await app.send("scrub")
    assert facts_in(model.requests[-1]) == sorted(numbered(14, 1))


SIZES = st.sampled_from([1, 20, 150, 400])
TURN = st.tuples(SIZES, st.lists(st.lists(SIZES | st.just(3000), min_size=1, max_size=3), max_size=4), SIZES)


@settings(max_examples=15)
@given(st.lists(TURN, min_size=1, max_size=6), st.sampled_from([1100, 2500]), st.booleans())
async def test_any_conversation_fits(turns, max_tokens, summarizes):
    async def digits(count: int) -> str:
        """Give digits."""
        return "7" * count

    def replies():
        for _, rounds, answer in turns:
            yield from ([tool_call("digits", count=count) for count in calls] for calls in rounds)
            yield "8" * answer

    model, writer = ScriptedModel(replies()), ScriptedModel(lambda request: "9" * 900)
    app = app_of(
        model, replace(Window(max_tokens), summarizer=writer if summarizes else None), tools=[digits]
    )
    for size, _, _ in turns:
        await app.send("6" * size)
        assert "6" * size in texts(model.requests[-1])
    assert_within(max_tokens, model, *([writer] if writer.requests else []))


async def test_a_conversation_goes_on_past_a_real_models_own_context(chat_model_files):
    model, config = LocalModel(context_size=256, threads=1), {"max_output_tokens": 4, "temperature": 0}
    app = app_of(model, Window(256, model), generate_content_config=config)
    try:
        # Each digit is a token, so the three messages alone are more than the context.
        for number in range(3):
            assert (await app.send(f"Parcel {str(number) * 88} has arrived.")).text
    finally:
        await model.close()
    calls = [event.execution for event in app.events if getattr(event.execution, "usage", None)]
    assert any("summary" in call.path for call in calls)
    assert failures(app.events) == []
