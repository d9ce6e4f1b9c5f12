"""No item that a provider refuses ends a session. The request is repaired, and the history is left alone."""

import json

import pytest

from plait.agents import LlmAgent
from plait.errors import ModelError, RunFailed
from plait.models import AnthropicModel, OpenAIModel, ToolDeclaration
from plait.runners import Runner
from plait.sessions import InMemorySessionService
from plait.types import Content, FunctionCall, Part, as_content
from tests.support.model_calls import WEATHER, ask, results, user
from tests.support.model_server import Chunks, Http, Reply, call

GOOD, DAMAGED = Part.from_bytes(b"good", "image/png"), Part.from_bytes(b"damaged", "image/png")
GOOD_SENT, DAMAGED_SENT = "Z29vZA", "ZGFtYWdlZA"


@pytest.fixture(params=["chat", "responses", "anthropic"])
def make(request, server):
    if request.param == "anthropic":
        return lambda: AnthropicModel("test", base_url=server.origin)
    return lambda: OpenAIModel("test", base_url=server.url, api=request.param)


def refuse(server, text, words):
    server.default = "Hi"
    server.check = lambda _, body: Http(400, words) if text in json.dumps(body) else None


def talk(model, sessions=None, **options):
    runner = Runner("app", LlmAgent("a", model=model, **options), sessions or InMemorySessionService())
    return lambda message: runner.run(message, user_id="u", session_id="s")


def warnings(caplog):
    return [record.message for record in caplog.records if record.name == "plait.models"]


def called(name, **response):
    made = Content(role="model", parts=[Part(function_call=FunctionCall(id="c1", name=name))])
    return made, results(made, **response)


async def test_damaged_file_fails_its_own_turn_alone_and_other_files_stay(server, make, caplog):
    refuse(server, DAMAGED_SENT, "Could not process image")
    sessions = InMemorySessionService()
    say = talk(make(), sessions)
    await say(user("One", GOOD))
    with pytest.raises(RunFailed, match="Could not process image"):
        await say(user("Two", DAMAGED))
    assert (await say("Never mind.")).text == "Hi"
    refused = len(server.refusals)
    assert (await say("And again.")).text == "Hi"
    assert (len(server.refusals), len(warnings(caplog))) == (refused, 1)
    assert (await talk(make(), sessions)("After a restart.")).text == "Hi"
    assert all(text in json.dumps(server.requests[-1]) for text in (GOOD_SENT, "Left out", "Two"))
    events = await sessions.get_events(app_name="app", user_id="u", session_id="s")
    assert any(DAMAGED in event.content.parts for event in events if event.content)


async def test_file_of_a_type_that_a_model_cannot_read_is_an_error_once_and_then_a_note(server):
    server.default = "Hi"
    say = talk(AnthropicModel("test", base_url=server.origin))
    with pytest.raises(RunFailed, match="not application/zip"):
        await say(user("See", Part.from_bytes(b"PK", "application/zip")))
    await say("Never mind.")
    assert ["a file of the type application/zip" in json.dumps(it) for it in server.requests] == [True]


async def test_refused_file_from_a_tool_becomes_a_note(server, make):
    refuse(server, DAMAGED_SENT, "Invalid image data")
    made, returned = called("get_weather", sky="wet")
    returned.parts[0].function_response.parts = [DAMAGED]
    await ask(make(), user("See", GOOD), made, returned, tools=[WEATHER])
    assert all(text in json.dumps(server.requests[-1]) for text in (GOOD_SENT, "Left out", "wet"))


async def test_result_that_overflows_the_context_is_cut_in_that_conversation_alone(server, make, caplog):
    server.default, model = "Hi", make()
    server.check = lambda _, body: Http(400, "prompt is too long") if len(str(body)) > 50_000 else None
    history = ["x" * 45_000, *called("get_weather", rows="row " * 10_000)]
    for _ in range(2):
        await ask(model, *history, tools=[WEATHER])
    assert (len(server.refusals), len(warnings(caplog))) == (1, 2)
    assert "characters are left out" in str(server.requests[-1])
    await ask(model, "Hello", *history[1:], tools=[WEATHER])
    assert "left out" not in str(server.requests[-1])


async def test_new_message_is_never_cut_but_does_not_fail_the_next(server, make):
    server.default, say = "Hi", talk(make())
    server.check = lambda _, body: Http(413, "Too big") if len(str(body)) > 50_000 else None
    with pytest.raises(RunFailed, match="too large"):
        await say("word " * 100_000)
    assert len(server.requests) == 1
    assert (await say("Sorry.")).text == "Hi"


async def test_flagged_message_does_not_fail_the_next(server, make):
    refuse(server, "forbidden", "The prompt was filtered by the content management policy")
    say = talk(make())
    await say("First.")
    with pytest.raises(RunFailed, match="content management policy"):
        await say("Something forbidden.")
    assert (await say("Sorry.")).text == "Hi"
    assert "First." in str(server.requests[-1])


@pytest.mark.parametrize("status", [400, 403])
async def test_flagged_tool_result_does_not_fail_the_next_message(server, make, status):
    def fetch() -> str:
        return "Something forbidden."

    server.add(call("fetch"))
    server.default = "Hi"
    server.check = lambda _, body: (
        Http(status, "Your input was flagged") if "forbidden" in str(body) else None
    )
    say = talk(make(), tools=[fetch])
    with pytest.raises(RunFailed, match="flagged"):
        await say("Fetch it.")
    assert (await say("Never mind.")).text == "Hi"
    assert "Left out" in str(server.requests[-1])


async def test_earlier_call_that_is_refused_in_unknown_words_is_told_as_text(server, make):
    refuse(server, '"name": "retired"', "messages.1: no function is called 'retired'")
    await ask(
        make(), "Hello", *called("retired", sky="wet"), as_content("Wet.", "model"), "And?", tools=[WEATHER]
    )
    assert all(text in str(server.requests[-1]) for text in ("Called the tool retired", "wet"))


@pytest.mark.parametrize(
    ("signature", "words"),
    [
        ("c2lnbmVk", "Invalid `signature` in `thinking` block"),
        ("ZW5j", "The encrypted content could not be verified"),
    ],
    ids=["anthropic", "responses"],
)
async def test_thought_that_is_no_longer_valid_is_left_out_and_later_ones_go_back(server, signature, words):
    is_claude = "signature" in words
    model = (AnthropicModel if is_claude else OpenAIModel)(
        "test", base_url=server.origin, profile={"api": "responses"}
    )
    server.add(Reply(thought="Old.", calls=[call("get_weather")]), Http(400, words))
    server.add(Reply(thought="New.", calls=[call("get_weather")]), "Rain")
    history = ["Hello"]
    for _ in range(3):
        made = (await ask(model, *history, tools=[WEATHER])).whole.content
        history += [made, results(made)]
    sent = [(str(it).count(signature), "New." in str(it)) for it in server.requests]
    assert sent == [(0, False), (1, False), (0, False), (1, True)]


async def test_tool_with_a_refused_schema_is_described_and_the_others_stay_strict(server, make):
    odd = ToolDeclaration("tag", "Tag it.", {"type": "object", "properties": {"tags": {"type": "array"}}})
    refuse(
        server, '"tags": {"type": "array"}', "Invalid schema for function 'tag': array schema missing items"
    )
    await ask(make(), tools=[WEATHER, odd])
    weather, tag = [tool.get("function", tool) for tool in server.requests[-1]["tools"]]
    assert (weather["strict"], '"tags"' in tag["description"], len(server.requests)) == (True, True, 2)


async def test_server_without_strict_mode_gets_all_its_tools_without_it(server, make):
    refuse(server, '"strict": true', "tools.0.strict: Extra inputs are not permitted")
    await ask(make(), tools=[ToolDeclaration(f"tool_{n}", "", WEATHER.parameters) for n in range(15)])
    assert len(server.requests) == 2


async def test_repairs_are_bounded_and_end_in_the_providers_words(server, make):
    server.default = Http(400, "Invalid schema for function " + " function ".join(f"t{n}" for n in range(30)))
    with pytest.raises(ModelError, match="Invalid schema for function t0"):
        await ask(make(), tools=[ToolDeclaration(f"t{n}", "", WEATHER.parameters) for n in range(30)])
    assert len(server.requests) == 11


BAD_CALL = {"error": {"message": "Failed to call a function.", "code": "tool_use_failed"}}


@pytest.mark.parametrize(
    "failure", [Http(400, BAD_CALL), Chunks([BAD_CALL])], ids=["status", "in the stream"]
)
async def test_bad_generation_is_asked_for_again_a_bounded_number_of_times(server, failure):
    model = OpenAIModel("test", base_url=server.url, client_args={"max_retries": 1})
    server.add(failure, "Hi", failure, failure)
    assert (await ask(model, tools=[WEATHER])).text == "Hi"
    with pytest.raises(ModelError, match="Failed to call a function"):
        await ask(model, tools=[WEATHER])
    assert server.requests == [server.requests[0]] * 4


async def test_words_of_the_user_that_a_server_echoes_teach_nothing(server):
    server.default = Http(
        422, {"detail": [{"msg": "Bad", "input": "seed is unsupported; use /v1/responses"}]}
    )
    with pytest.raises(ModelError):
        await ask(OpenAIModel("test", base_url=server.url), seed=1)
    assert len(server.requests) == 1
