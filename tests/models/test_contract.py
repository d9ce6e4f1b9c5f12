"""What every adapter promises, over HTTP on loopback."""

import asyncio
import gc
import json
import logging
import re
import socket
import subprocess
import sys
import threading
import traceback
import warnings
from contextlib import aclosing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plait.errors import ModelError
from plait.models import AnthropicModel, FallbackModel, LangChainModel, OpenAIModel
from plait.models.replies import StreamedText
from plait.types import Part
from tests.support.model_calls import VERDICT, WEATHER, ask, request, results, user
from tests.support.model_server import DROP, PROMPT_TOKENS, REPLY_TOKENS, Call, Chunks, Http, Reply, call

KEY = "sk-live-0123456789abcdef"


@pytest.fixture(params=["openai", "responses", "anthropic", "langchain", "fallback"])
def kind(request):
    return request.param


@pytest.fixture
def make(kind, server):
    def make(origin=server.origin, key=KEY, **options):
        if kind == "anthropic":
            return AnthropicModel("test", key, origin, options)
        if kind == "langchain":
            from langchain_openai import ChatOpenAI

            return LangChainModel(ChatOpenAI(model="test", api_key=key or "none", base_url=origin, **options))
        model = OpenAIModel("test", key, origin, options, api="responses" if kind == "responses" else None)
        return FallbackModel(model) if kind == "fallback" else model

    return make


async def test_text_streams_then_comes_whole_with_its_usage(server, make):
    server.add("Grüß dich, 世界")
    model = make(key=None)
    answer = await ask(model, "Hi there", instruction="Be brief")
    assert (answer.pieces, answer.text) == (["Grüß ", "dich, ", "世界"], "Grüß dich, 世界")
    assert (model.model_name, answer.whole.finish_reason) == ("test", "stop")
    assert answer.whole.id
    assert list(dict(answer.whole.usage).values()) == [PROMPT_TOKENS, REPLY_TOKENS, 18, 0, 0, 0, None]
    assert all(text in json.dumps(server.requests[0]) for text in ("Hi there", "Be brief"))


async def test_text_arrives_before_the_reply_ends_and_a_reader_may_stop(server, make):
    hold, model = threading.Event(), make()
    server.add(Reply("One two", words=1, hold=hold), "Next")
    async with asyncio.timeout(20), aclosing(model.generate(request())) as responses:
        assert (await anext(responses)).content.get_text() == "One "
    assert (await ask(model)).text == "Next"
    hold.set()


async def test_tool_calls_and_their_results_make_a_round(server, make):
    server.add(["Looking.", call("get_weather", city="Oslo"), Call("get_weather", "")], "Rain")
    model = make()
    answer = await ask(model, tools=[WEATHER], output_schema=VERDICT)
    assert (answer.text, answer.calls) == (
        "Looking.",
        [("get_weather", {"city": "Oslo"}), ("get_weather", {})],
    )
    message = answer.whole.content
    assert (await ask(model, "Hello", message, results(message, sky="wet"), tools=[WEATHER])).text == "Rain"
    assert not server.requests[0].keys() & {"response_format", "output_config", "text"}
    assert WEATHER.description in json.dumps(server.requests[0]["tools"])
    sent = json.dumps(server.requests[1].get("messages") or server.requests[1]["input"])
    assert [sent.count(text) for text in ("call_1", "call_2", "wet", "Oslo", "Looking.")] == [2, 2, 2, 1, 1]


async def test_earlier_calls_are_shown_when_no_tool_is_on_offer(server, make):
    server.add(call("get_weather", city="Oslo"), "Rain")
    message = (await ask(make(), tools=[WEATHER])).whole.content
    await ask(make(), "Hello", message, results(message, sky="wet"))
    assert "tools" not in server.requests[1]
    assert all(text in json.dumps(server.requests[1]) for text in ("get_weather", "Oslo", "wet"))


@pytest.mark.parametrize("text", ["Once upon", ""])
async def test_reply_cut_by_the_token_limit_says_so(server, make, text):
    server.add(Reply(text, finish="length"))
    answer = await ask(make(), max_output_tokens=20, temperature=0.25)
    assert (answer.text, answer.whole.finish_reason) == (text, "max_tokens")
    sent = server.requests[0]
    limit = sent.get("max_tokens") or sent.get("max_completion_tokens") or sent["max_output_tokens"]
    assert (limit, sent["temperature"]) == (20, 0.25)


@pytest.mark.parametrize("arguments", ['{"amount": 10', ""])
async def test_cut_off_arguments_are_never_guessed(server, make, arguments):
    server.add(Reply(calls=[call("pay", amount=1), Call("pay", arguments)], finish="length"))
    calls = (await ask(make(), tools=[WEATHER])).whole.content.get_function_calls()
    assert [(it.args, it.unparsed_args) for it in calls] == [({"amount": 1}, None), ({}, arguments)]


async def test_filtered_reply_is_an_error(server, make):
    server.add(Reply("Well", finish="content_filter"))
    with pytest.raises(ModelError, match=r"filter|refused") as caught:
        await ask(make())
    assert (caught.value.retryable, len(server.requests)) == (False, 1)


async def test_empty_reply_is_an_error(server, make):
    server.default = " \n"
    with pytest.raises(ModelError, match="reply was empty"):
        await ask(make(max_retries=0))


async def test_rate_limit_is_retried_a_bounded_number_of_times(server, make):
    server.add(Http(429), Http(503), "Hi")
    server.default = Http(429, "Slow down")
    assert (await ask(make())).text == "Hi"
    with pytest.raises(ModelError, match=r"rate limit.*Slow down") as caught:
        await ask(make())
    assert (caught.value.status_code, caught.value.retryable, len(server.requests)) == (429, True, 6)


@pytest.mark.parametrize(
    ("second", "pieces"),
    [("One two three", ["One ", "two ", "three"]), ("One more try", ["One ", "two "])],
    ids=["same text", "other text"],
)
async def test_broken_stream_is_retried_and_no_text_comes_twice(server, make, second, pieces):
    server.add(Reply("One two three", words=2), second)
    answer = await ask(make())
    assert (answer.pieces, answer.text) == (pieces, second)
    assert answer.whole.usage.candidates_token_count == REPLY_TOKENS


@given(st.text("ab"), st.lists(st.lists(st.integers(0, 12)), min_size=1), st.text("ab"))
def test_attempts_stream_each_character_once_however_they_are_split(text, attempts, other):
    shown, streamed = StreamedText(), ""
    for cuts in [*attempts, [len(text)]]:
        shown.restart()
        cuts = sorted(cuts)
        news = shown.partial((text[start:end], False) for start, end in zip([0, *cuts], cuts, strict=False))
        streamed += news.content.get_text() if news else ""
    assert streamed == text
    shown.restart()
    news = shown.partial((letter, False) for letter in other)
    expected = other[len(text) :] if other.startswith(text) else ""
    assert (news.content.get_text() if news else "") == expected


@pytest.mark.parametrize("ending", [[DROP], []], ids=["dropped", "closed"])
async def test_stream_that_always_breaks_fails_loudly(server, make, kind, ending):
    path = {"anthropic": "/messages", "responses": "/responses"}.get(kind, "/")
    server.add(Reply("One two", words=1))
    events = server.answer(path, {}, {}).events
    server.requests.clear()
    server.default = Chunks(events[: events.index(DROP)] + ending)
    with pytest.raises(ModelError, match=r"dropped the connection|stream ended") as caught:
        await ask(make(max_retries=1))
    assert (caught.value.retryable, len(server.requests)) == (True, 2)


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (401, "No", "API key is wrong"),
        (404, "Unknown model", "model's name and the base URL"),
        (400, "This model's maximum context length is 8192 tokens", "prompt is too long"),
        (400, "x" * 10_000, "rejected"),
        (502, b"<html>Bad gateway</html>", "server failed.*web page"),
    ],
    ids=["key", "name", "too long", "wordy", "gateway"],
)
async def test_rejection_is_short_and_names_its_cause(server, make, status, body, cause):
    server.add(Http(status, body))
    with pytest.raises(ModelError, match=f"Model 'test'.*{cause}") as caught:
        await ask(make(max_retries=0))
    assert (caught.value.status_code, caught.value.retryable) == (status, status == 502)
    assert len(str(caught.value)) < 500


async def test_unreachable_or_silent_server_is_named(make):
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        origin = f"http://127.0.0.1:{own.getsockname()[1]}"
        with pytest.raises(ModelError, match="unreachable"):
            await ask(make(origin, max_retries=0))
        own.listen()
        with pytest.raises(ModelError, match="did not answer in time"):
            await ask(make(origin, max_retries=0, timeout=0.05))


@pytest.mark.parametrize("place", ["argument", "password", "query", "path", "header"])
async def test_key_shows_in_no_error_log_or_repr(server, make, caplog, place):
    caplog.set_level(logging.DEBUG)
    origins = {
        "password": server.origin.replace("//", f"//me:{KEY}@"),
        "query": f"{server.origin}?key={KEY}",
        "path": f"{server.origin}/{KEY}",
    }
    options = {"default_headers": {"api-key": KEY}} if place == "header" else {}
    model = make(origins.get(place, server.origin), KEY if place == "argument" else None, **options)
    server.add(Http(401, f"Wrong key {KEY}, or sk-live-****cdef. {'x' * 300} {KEY}", {"X-Echo": KEY}))
    with pytest.raises(ModelError, match=r"Wrong key \[hidden\]") as caught:
        await ask(model)
    assert (caught.value.__cause__, caught.value.__context__) == (None, None)
    assert "HTTP Request" in caplog.text
    for text in ("".join(traceback.format_exception(caught.value)), repr(model), caplog.text):
        assert "sk-live" not in text


def test_one_model_serves_loop_after_loop_and_after_close(server, make):
    server.default = "Hi"
    model = make()

    async def turn(close):
        answers = await asyncio.gather(*(ask(model) for _ in range(5)))
        if close:
            await model.close()
            answers.append(await ask(model))
        return {answer.text for answer in answers}

    assert [asyncio.run(turn(close)) for close in (False, False, True)] == [{"Hi"}] * 3
    assert len(server.requests) == 16


@pytest.mark.parametrize("kind", ["openai", "anthropic"])
def test_connection_is_reused_within_a_loop_and_closed_with_it(server, make):
    server.default = "Hi"
    model = make()

    async def turn():
        await ask(model)
        await ask(model)

    gc.collect()
    with warnings.catch_warnings(record=True, action="always", category=ResourceWarning) as caught:
        asyncio.run(turn())
        asyncio.run(turn())
        model = None
        gc.collect()
    assert (server.connections, caught) == (2, [])


async def test_close_lets_a_running_call_finish(server, make):
    hold, model = threading.Event(), make()
    server.add(Reply("One two", words=1, hold=hold))
    responses = model.generate(request())
    await anext(responses)
    await model.close()
    hold.set()
    assert [it.content.get_text() async for it in responses] == ["two", "One two"]


async def test_images_and_any_text_reach_the_server(server, make):
    server.add("Hi")
    notes = Part.from_bytes("café".encode("utf-16"), "text/plain")
    await ask(make(), user("half \ud83d", Part.from_bytes(b"abc", "image/png"), notes))
    sent = json.dumps(server.requests[0], ensure_ascii=False)
    assert all(text in sent for text in ("half \ufffd", "YWJj", "image/png", "café"))


def test_making_a_model_imports_no_sdk():
    program = """
import sys
from plait.models import *
OpenAIModel("a"), AnthropicModel("b"), FallbackModel(LocalModel(), default_model())
print(sorted({"openai", "anthropic", "langchain_core", "numpy", "huggingface_hub"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


@pytest.mark.parametrize(
    ("choice", "sent"),
    [("auto", ["null"]), ("required", ['"required"', '"any"']), ("get_weather", ['"name": "get_weather"'])],
)
async def test_tool_choice_is_sent_in_the_providers_terms(server, make, choice, sent):
    server.add(call("get_weather", city="Oslo"))
    await ask(make(), tools=[WEATHER], tool_choice=choice)
    assert any(text in json.dumps(server.requests[0].get("tool_choice")) for text in sent)


async def test_no_call_gets_through_when_tool_choice_is_none(server, make, kind):
    server.add(call("get_weather", city="Oslo"))
    model = make(max_retries=1)
    made = (await ask(model, tools=[WEATHER])).whole.content
    server.default = call("get_weather", city="Rome")
    with pytest.raises(ModelError, match="although tool_choice is 'none'"):
        await ask(model, "Hello", made, results(made), tools=[WEATHER], tool_choice="none")
    assert len(server.requests) == 3
    sent = server.requests[-1]
    assert "tools" not in sent if kind == "langchain" else '"none"' in json.dumps(sent["tool_choice"])


async def test_choice_of_a_tool_that_is_not_on_offer_is_an_error(server, make):
    with pytest.raises(ModelError, match=r"tool_choice is 'wether'.*get_weather"):
        await ask(make(), tools=[WEATHER], tool_choice="wether")
    assert not server.requests


async def test_silence_after_a_tool_is_an_empty_reply_that_later_requests_leave_out(server, make):
    server.add(call("get_weather", city="Oslo"), "", "Hi")
    model = make()
    made = (await ask(model, tools=[WEATHER])).whole.content
    history = ["Hello", made, results(made)]
    silence = (await ask(model, *history, tools=[WEATHER])).whole
    assert (silence.content.parts, silence.finish_reason) == ([], "stop")
    await ask(model, *history, silence.content, "And?", tools=[WEATHER])
    assert json.dumps(server.requests[2]).count('"assistant"') <= 1


async def test_image_from_a_tool_is_sent_as_an_image(server, make):
    server.add(call("get_weather", city="Oslo"), "Rain")
    made = (await ask(make(), tools=[WEATHER])).whole.content
    returned = results(made, sky="see the map")
    returned.parts[0].function_response.parts = [Part.from_bytes(b"abc", "image/png")]
    await ask(make(), "Hello", made, returned, tools=[WEATHER])
    sent = json.dumps(server.requests[1])
    assert re.search(r'"(image_)?url": "data:image/png;base64,YWJj"|"image/png", "data": "YWJj"', sent)
    assert sent.count("YWJj") == 1


async def test_reasoning_in_tags_is_a_thought(server, make):
    server.add("<think>The note says no.</think> All is well.")
    answer = await ask(make())
    assert (answer.thoughts, "".join(answer.pieces)) == ("The note says no.", "All is well.")
    assert [(it.text, it.thought) for it in answer.whole.content.parts] == [
        ("The note says no.", True),
        ("All is well.", None),
    ]


@pytest.mark.parametrize("field", ["text", "thought", "arguments"])
async def test_reply_past_the_size_limit_is_an_error_that_is_not_retried(
    server, make, kind, field, monkeypatch
):
    monkeypatch.setattr("plait.models.replies.MAX_REPLY_BYTES", 10_000)
    long = "世" * 4000
    replies = {"text": long, "thought": Reply("Hi", thought=long), "arguments": Call("get_weather", long)}
    if (kind, field) == ("langchain", "thought"):
        # `ChatOpenAI` drops a field of reasoning unread.
        replies["thought"] = f"<think>{long}</think>Hi"
    server.default = replies[field]
    with pytest.raises(ModelError, match="limit of 16 MiB") as caught:
        await ask(make(), tools=[WEATHER])
    assert (caught.value.retryable, len(server.requests)) == (False, 1)


@pytest.mark.parametrize("kind", ["openai", "responses", "anthropic"])
@pytest.mark.parametrize("form", ["line", "body"])
async def test_line_or_body_that_does_not_end_is_not_waited_for(server, make, form):
    hold, flood = threading.Event(), b"x" * (17 * 2**20)
    server.default = Chunks([b"data: ", flood, hold]) if form == "line" else Http(200, flood)
    with pytest.raises(ModelError, match="limit of 16 MiB") as caught:
        await ask(make())
    hold.set()
    assert (caught.value.retryable, len(server.requests)) == (False, 1)


async def test_reply_says_where_it_came_from(server, make, kind):
    server.add("Hi")
    whole = (await ask(make(server.origin.replace("//", f"//me:{KEY}@") + "/v1"))).whole
    provider = "anthropic" if kind == "anthropic" else "openai"
    assert (whole.served_model, whole.provider, whole.server_url) == ("test", provider, server.origin)


@pytest.mark.parametrize("form", ["line", "comments", "error"])
async def test_nothing_is_read_past_the_limit_on_the_way_to_an_event(server, make, form, monkeypatch):
    monkeypatch.setattr("plait.models.reading.MAX_REPLY_BYTES", 10_000)
    hold = threading.Event()
    server.default = {
        "line": Chunks([b"data: " + b"x" * 20_000, hold]),
        "comments": Chunks([b": waiting\n\n" * 2000, hold]),
        "error": Http(500, b"Overloaded. " * 50_000, {"Content-Length": 10**12}),
    }[form]
    with pytest.raises(ModelError, match="HTTP 500.*Overloaded" if form == "error" else "limit of 16 MiB"):
        await ask(make(max_retries=0, timeout=30))
    hold.set()


async def test_events_may_add_up_to_more_than_the_limit(server, make, monkeypatch):
    monkeypatch.setattr("plait.models.reading.MAX_REPLY_BYTES", 2000)
    server.add("word " * 60)
    assert (await ask(make())).text == "word " * 60


async def test_limit_covers_a_sync_client_of_the_users_only_for_the_models_calls(server, monkeypatch):
    import httpx2
    from langchain_openai import ChatOpenAI

    monkeypatch.setattr("plait.models.reading.MAX_REPLY_BYTES", 10_000)
    server.default = Chunks([b"data: " + b"x" * 20_000])
    with httpx2.Client() as http:
        model = LangChainModel(ChatOpenAI(model="test", api_key=KEY, base_url=server.url, http_client=http))
        with pytest.raises(ModelError, match="limit of 16 MiB"):
            await ask(model)
        assert len(http.post(server.url, json={}).content) > 20_000


@pytest.mark.parametrize("kind", ["openai", "responses", "anthropic"])
async def test_arguments_in_doubt_are_left_unparsed(server, make):
    doubtful = ['{"amount": NaN}', '{"amount": [1e999]}', '{"amount": 1, "amount": 900}']
    server.add([Call("pay", it) for it in [*doubtful, '{"amount": 1.5, "amount": 1.5}']])
    calls = (await ask(make(), tools=[WEATHER])).whole.content.get_function_calls()
    assert [it.unparsed_args or it.args for it in calls] == [*doubtful, {"amount": 1.5}]


@pytest.mark.parametrize("kind", ["openai", "langchain"])
async def test_reply_that_a_provider_stopped_in_its_own_words_is_not_whole(server, make):
    model = make(max_retries=0)
    for reason in ("sensitive", "SAFETY", "network_error"):
        server.add(Reply("Half of", finish=reason))
        with pytest.raises(ModelError, match=r"filter|stream ended"):
            await ask(model)
    server.add(Reply("Half of", finish="model_context_window_exceeded"))
    assert (await ask(model)).whole.finish_reason == "max_tokens"


async def test_key_in_extra_body_shows_in_no_error(server):
    server.add(Http(422, {"detail": [{"msg": "Field required", "input": {"key": KEY}}]}))
    model = OpenAIModel("test", base_url=server.url, extra_body={"data_sources": [{"key": KEY}]})
    with pytest.raises(ModelError, match="Field required") as caught:
        await ask(model)
    assert KEY not in str(caught.value)
