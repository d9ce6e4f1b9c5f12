import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.models import OpenAIModel
from plait.models.think_tags import ThinkTags
from tests.support.model_calls import WEATHER, ask, results
from tests.support.model_server import Chunks, Reply, call, chunk


@pytest.fixture
def model(server):
    return OpenAIModel("test", base_url=server.url)


@settings(derandomize=True)
@given(st.text("a</thnk> "), st.text("a<think/> ").map("A{}".format), st.lists(st.integers(0, 40)))
def test_thought_and_answer_are_the_same_however_the_stream_is_split(thought, answer, cuts):
    text, tags, cuts = (
        f"\n<think>{thought}</think>\n\n{answer}",
        ThinkTags(["think", "thinking"]),
        sorted(cuts),
    )
    chunks = [(text[start:end], False) for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    pieces = [piece for it in chunks for piece in tags.split([it])] + tags.flush()
    assert ["".join(text for text, kind in pieces if kind is it) for it in (True, False)] == [thought, answer]


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("<thinking>Secret</thinking>Fine", "Fine"),
        ("<think>\n\n</think>\n\nFine", "Fine"),
        ("<think>Secret</think><think>Secret</think>Fine", "Fine"),
        ("Secret\n</think>\n\nFine", "Fine"),
        ("Write <think>a</think> first.", None),
        ("It ends with `</think>`.", None),
        ("<thin", None),
        ("  <table>", None),
    ],
)
async def test_only_reasoning_ahead_of_the_answer_is_a_thought(server, model, text, answer):
    server.add(Chunks([*(chunk(content=letter) for letter in text), chunk("stop")]))
    got = await ask(model)
    assert got.text == (answer or text)
    assert answer or "".join(got.pieces) == text


async def test_reasoning_that_is_cut_off_is_no_answer(server, model):
    server.add(Reply("<think>The note says", finish="length"))
    answer = await ask(model)
    assert (answer.text, answer.pieces, answer.whole.finish_reason) == ("", [], "max_tokens")


async def test_reasoning_goes_back_in_its_tags_within_a_tool_loop(server, model):
    server.add(["<think>Look it up.</think>", call("get_weather")], "Rain")
    made = (await ask(model, tools=[WEATHER])).whole.content
    await ask(model, "Hello", made, results(made), tools=[WEATHER])
    assert (made.get_text(), server.requests[1]["messages"][1]["content"].strip()) == (
        "",
        "<think>Look it up.</think>",
    )


async def test_profile_can_keep_tags_in_the_answer(server):
    server.add("<think>Hm.</think>Fine")
    answer = await ask(OpenAIModel("test", base_url=server.url, profile={"think_tags": []}))
    assert answer.text == "<think>Hm.</think>Fine"
