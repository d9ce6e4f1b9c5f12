import json
import time

import httpx2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.errors import InvalidArgument, ModelError
from plait.models import OpenAIModel, ToolDeclaration
from plait.models.openai.chat_reply import ChatReplyBuilder
from plait.types import Part, as_content
from tests.support.model_calls import VERDICT, WEATHER, ask, results, user
from tests.support.model_server import Chunks, Http, Reply, call, chunk

OSLO, ROME = '{"city": "Oslo"}', '{"city": "Rome"}'


@pytest.fixture
def model(server):
    return OpenAIModel("test", base_url=server.url)


def piece(arguments, name="get_weather", **fields):
    return {"function": {"name": name, "arguments": arguments}, **fields}


def streamed(*pieces, finish="stop"):
    return Chunks([*(chunk(tool_calls=[it]) for it in pieces), chunk(finish), "[DONE]"])


TWO_CALLS = {
    "both index 0": streamed(piece(OSLO, index=0, id="a"), piece(ROME, index=0, id="b")),
    "both index 0, in pieces": streamed(
        piece("", index=0, id="a"),
        piece(OSLO, None, index=0),
        piece("", index=0, id="b"),
        piece(ROME[:5], None, index=0),
        piece(ROME[5:], None, index=0),
    ),
    "no index": streamed(piece(OSLO, id="a"), piece(ROME, id="b")),
    "no index or id": streamed(piece(OSLO), piece(ROME)),
    "no id, in pieces": streamed(
        piece("", index=0, type="function"),
        piece(OSLO, None, index=0),
        piece("", index=0, type="function"),
        piece(ROME, None, index=0),
    ),
    "one id": streamed(piece(OSLO, index=0, id="a"), piece(ROME, index=0, id="a")),
    "one chunk": Chunks([chunk("stop", tool_calls=[piece(OSLO), piece(ROME)])]),
    "interleaved": streamed(
        piece(OSLO[:4], index=0, id="a"),
        piece(ROME[:4], index=1, id="b"),
        piece(OSLO[4:], None, index=0),
        piece(ROME[4:], None, index=1),
    ),
    "name in every piece": streamed(
        piece(OSLO[:4], index=0, id="a"),
        piece(OSLO[4:], index=0, id="a"),
        piece("", index=0, id="a"),
        piece(ROME, index=1, id="b"),
    ),
    "objects": streamed(piece({"city": "Oslo"}, index=0, id="a"), piece({"city": "Rome"}, index=1, id="b")),
    "not streamed": Http(
        200, {"choices": [{"message": {"tool_calls": [piece(OSLO), piece(ROME)]}, "finish_reason": "stop"}]}
    ),
}


@pytest.mark.parametrize("form", TWO_CALLS)
async def test_two_calls_are_two_calls_however_they_are_streamed(server, model, form):
    server.add(TWO_CALLS[form])
    answer = await ask(model, tools=[WEATHER])
    assert answer.calls == [("get_weather", {"city": "Oslo"}), ("get_weather", {"city": "Rome"})]


@settings(max_examples=40)
@given(
    st.lists(st.dictionaries(st.text(), st.text() | st.dictionaries(st.text(), st.none())), min_size=1),
    st.integers(1, 9),
    st.sampled_from(["counted", "zero", "absent"]),
    st.booleans(),
)
def test_calls_survive_any_split_of_their_arguments(calls, size, indexes, repeat_head):
    reply = ChatReplyBuilder()
    for number, args in enumerate(calls):
        index = {"counted": number, "zero": 0, "absent": None}[indexes]
        text = json.dumps(args)
        for start in range(0, len(text), size):
            head = {"id": f"c{number}"} if repeat_head or not start else {"name": None}
            reply.add(chunk(tool_calls=[piece(text[start : start + size], index=index, **head)]))
    reply.add(chunk("stop"))
    assert [it.args for it in reply.finish().content.get_function_calls()] == calls


async def test_only_arguments_that_are_cut_off_or_no_object_are_unparsed(server, model):
    forms = [{"city": "Oslo"}, None, "", "null", '{"city": "Ro', "[1]", "[" * 100_000]
    server.add(streamed(*(piece(form, index=n, id=f"c{n}") for n, form in enumerate(forms))), "Done")
    message = (await ask(model, tools=[WEATHER])).whole.content
    assert [(it.args, it.unparsed_args) for it in message.get_function_calls()] == [
        ({"city": "Oslo"}, None),
        *[({}, None)] * 3,
        *[({}, form) for form in forms[4:]],
    ]
    await ask(model, "Hello", message, results(message, error="bad"), tools=[WEATHER])
    sent = server.requests[1]["messages"][1]["tool_calls"]
    assert [it["function"]["arguments"] for it in sent] == [OSLO] + ["{}"] * 6


SIGNED = {"google": {"thought_signature": "c2ln+/=="}}
DETAILS = [{"type": "reasoning.encrypted", "data": "abc"}]


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
async def test_reasoning_and_signatures_are_kept_and_sent_back(server, model, field):
    thoughts = [chunk(**{field: "Look it "}), chunk(**{field: "up."}, reasoning_details=DETAILS)]
    signed = chunk("stop", tool_calls=[piece(OSLO, id="a", extra_content=SIGNED)], extra_content=SIGNED)
    server.add(Chunks([*thoughts, signed]), "Rain")
    answer = await ask(model, tools=[WEATHER])
    stored = type(answer.whole.content).model_validate_json(answer.whole.content.model_dump_json())
    assert (answer.thoughts, answer.text) == ("Look it up.", "")
    assert (stored.parts[0].text, stored.parts[0].thought) == ("Look it up.", True)
    await ask(model, "Hello", stored, results(stored, sky="rain"), tools=[WEATHER])
    assert server.requests[1]["messages"][1:] == [
        {
            "role": "assistant",
            "content": None,
            field: "Look it up.",
            "reasoning_details": DETAILS,
            "extra_content": SIGNED,
            "tool_calls": [piece(OSLO, id="a", type="function", extra_content=SIGNED)],
        },
        {"role": "tool", "tool_call_id": "a", "content": '{"sky": "rain"}'},
    ]


async def test_content_may_come_as_blocks(server, model):
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    server.add(Chunks([chunk(content=[thinking]), chunk("stop", content=[{"type": "text", "text": "Hi"}])]))
    answer = await ask(model)
    assert (answer.thoughts, answer.text) == ("Hm.", "Hi")


async def test_retry_waits_as_long_as_the_server_asks(server, model):
    times = []
    for reply in (Http(429, headers={"Retry-After": "0.7"}), "Hi"):
        server.add(lambda _, reply=reply: times.append(time.monotonic()) or reply)
    assert (await ask(model)).text == "Hi"
    assert times[1] - times[0] >= 0.7


@pytest.mark.parametrize(
    "ending",
    [[], ['{"choi'], [{"error": {"message": "Overloaded"}}], [chunk("error")]],
    ids=["closed", "half a chunk", "error event", "aborted"],
)
async def test_stream_that_ends_early_is_asked_again(server, model, ending):
    server.add(Chunks([chunk(content="One "), *ending]), "One two")
    answer = await ask(model)
    assert (answer.pieces, answer.text) == (["One ", "two"], "One two")


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (Chunks([chunk("stop", refusal="I can't help.")]), "refused to answer: I can't help"),
        (Chunks([{"error": {"code": 400, "message": "Bad image"}}]), "rejected .HTTP 400.: Bad image"),
        (Http(200, b"<html></html>", {"Content-Type": "text/html"}), "web page.*check the base URL"),
        (Http(200, "Unexpected endpoint"), "no chat completion.*Unexpected endpoint"),
        (Http(400, "Invalid 'temperature': decimal above maximum value"), "temperature"),
    ],
)
async def test_failure_that_would_recur_is_not_retried(server, model, reply, cause):
    server.add(reply)
    with pytest.raises(ModelError, match=cause) as caught:
        await ask(model, temperature=0.5)
    assert (len(server.requests), caught.value.retryable) == (1, False)


async def test_spent_quota_is_not_called_a_rate_limit(server, model):
    server.default = Http(429, {"error": {"message": "See your plan", "code": "insufficient_quota"}})
    with pytest.raises(ModelError, match="no credit") as caught:
        await ask(model)
    assert not caught.value.retryable


async def test_usage_counts_cached_tokens_and_thoughts(server, model):
    usage = {
        "prompt_tokens": 10,
        "completion_tokens": 2,
        "total_tokens": 17,
        "prompt_tokens_details": {"cached_tokens": 4},
        "completion_tokens_details": {"reasoning_tokens": 5},
    }
    server.add(Chunks([chunk("stop", content="Hi"), {"choices": None, "usage": usage}]))
    assert [count for _, count in (await ask(model)).whole.usage] == [10, 7, 17, 4, 5, 0, None]


async def test_settings_reach_the_server(server):
    server.add("Hi")
    model = OpenAIModel("test", "key", server.url, {"default_headers": {"X-A": "b"}}, extra_body={"min_p": 1})
    same = {"temperature": 0, "top_p": 0.5, "top_k": 3, "seed": 0, "presence_penalty": 1}
    thinking = {"thinking_level": "LOW"}
    await ask(model, **same, max_output_tokens=9, stop_sequences=["."], thinking_config=thinking)
    sent = {**same, "max_tokens": 9, "stop": ["."], "reasoning_effort": "low", "min_p": 1}
    assert server.requests[0].items() >= sent.items()
    assert server.headers[0].items() >= {"authorization": "Bearer key", "x-a": "b"}.items()


async def test_rejected_fields_are_given_up_and_stay_so(server, model):
    def strict(body):
        if "max_tokens" in body:
            return Http(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        if "stream_options" in body:
            return Http(422, {"detail": [{"loc": ["body", "stream_options"], "msg": "Extra inputs"}]})
        if "reasoning_content" in body["messages"][1]:
            return Http(400, "property 'reasoning_content' is unsupported")
        return "Hi"

    server.add(Reply(thought="Hm.", calls=[call("get_weather")]))
    server.default = strict
    message = (await ask(model)).whole.content
    for requests in (5, 6):
        assert (await ask(model, "Hello", message, results(message), max_output_tokens=9)).text == "Hi"
        assert len(server.requests) == requests
    assert server.requests[-1]["max_completion_tokens"] == 9


@pytest.mark.parametrize("accepted", ["json_schema", "json_object", None])
async def test_schema_is_sent_in_the_best_form_that_the_server_takes(server, model, accepted):
    def picky(body):
        kind = body.get("response_format", {}).get("type")
        return {"rain": True} if kind in (accepted, None) else Http(400, "response_format is unavailable")

    server.default = picky
    assert (await ask(model, output_schema=VERDICT)).text == '{"rain": true}'
    assert server.requests[0]["response_format"]["json_schema"]["schema"].items() >= VERDICT.items()
    assert server.requests[-1].get("response_format", {}).get("type") == accepted


async def test_repeated_roles_are_merged(server, model):
    server.add("Hi")
    await ask(model, "a", "b", as_content("c", "model"), as_content("d", "model"), "", instruction="Be brief")
    assert [(it["role"], it["content"]) for it in server.requests[0]["messages"]] == [
        ("system", "Be brief"),
        ("user", "a\n\nb"),
        ("assistant", "c\n\nd"),
        ("user", "(empty message)"),
    ]


async def test_images_and_files_are_sent_in_order(server, model):
    server.add("Hi")
    kinds = ("image/png", "application/pdf", "audio/wav")
    files = [Part.from_bytes(b"abc", kind) for kind in kinds]
    await ask(model, user("See", *files, Part.from_uri(f"{server.url}/a.png"), Part.from_uri("file-1")))
    assert server.requests[0]["messages"][0]["content"] == [
        {"type": "text", "text": "See"},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,YWJj"}},
        {"type": "file", "file": {"filename": "file.pdf", "file_data": "data:application/pdf;base64,YWJj"}},
        {"type": "input_audio", "input_audio": {"data": "YWJj", "format": "wav"}},
        {"type": "image_url", "image_url": {"url": f"{server.url}/a.png"}},
        {"type": "file", "file": {"file_id": "file-1"}},
    ]
    with pytest.raises(ModelError, match=r"only images by address.*Part.from_bytes"):
        await ask(model, user(Part.from_uri(f"{server.url}/a.pdf")))


async def test_empty_key_and_url_come_from_the_environment(server, monkeypatch):
    server.add("Hi")
    monkeypatch.setenv("OPENAI_API_KEY", "from-env\n")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}?api-version=1")
    await ask(OpenAIModel("test", api_key="", base_url=""))
    assert server.headers[0]["authorization"] == "Bearer from-env"
    assert server.paths == ["/v1/chat/completions?api-version=1"]


async def test_missing_key_is_named_before_any_client_is_made(monkeypatch):
    monkeypatch.setattr("openai.AsyncOpenAI", None)
    with pytest.raises(ModelError, match=r"no API key.*OPENAI_API_KEY"):
        await ask(OpenAIModel("test", api_key=""))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"model_name": ""}, "needs a model's name"),
        ({"base_url": "localhost:8000/secret"}, "base URL"),
        ({"base_url": "http://localhost:secret"}, "base URL"),
        ({"api_key": "“secret”"}, "API key has a character"),
        ({"client_args": {"max_retries": -1}}, "max_retries"),
    ],
)
def test_wrong_argument_is_refused_at_once(arguments, cause):
    with pytest.raises(InvalidArgument, match=cause) as caught:
        OpenAIModel(**{"model_name": "test", **arguments})
    assert "secret" not in str(caught.value)


async def test_openai_itself_gets_the_newer_limit_and_a_given_http_client_stays_open(monkeypatch):
    sent = []

    def answer(request):
        sent.append(json.loads(request.content))
        return httpx2.Response(200, json=chunk("stop", content="Hi"))

    monkeypatch.setenv("OPENAI_BASE_URL", "")
    async with httpx2.AsyncClient(transport=httpx2.MockTransport(answer), trust_env=False) as http:
        model = OpenAIModel("test", "key", client_args={"http_client": http})
        assert (await ask(model, max_output_tokens=9)).text == "Hi"
        await model.close()
        assert not http.is_closed
    assert (sent[0]["max_completion_tokens"], sent[0].get("max_tokens")) == (9, None)


@pytest.mark.parametrize(
    ("pieces", "names"),
    [
        ([("reset", "", "a"), ("_password", "", None), (None, "{}", None)], ["reset_password"]),
        ([("re", "", "a"), ("set_pass", "", "a"), ("word", "{}", "a")], ["reset_password"]),
        ([("reset", "", "a"), ("reset_password", "{}", "a")], ["reset_password"]),
        ([("reset", "{}", "a"), ("_password", "", None)], ["reset_password"]),
        ([("reset", "", "a"), ("reset", "{}", "a")], ["reset"]),
        ([("reset", "", "a"), ("reset_password", "{}", "b")], ["reset", "reset_password"]),
        ([("reset", "{}", None), ("reset_password", "{}", None)], ["reset", "reset_password"]),
        ([("reset", "", "a"), ("_all", "{}", None)], ["reset_all"]),
    ],
    ids=[
        "parts",
        "id repeated",
        "growing",
        "after arguments",
        "repeated",
        "two",
        "two, no ids",
        "no such tool",
    ],
)
async def test_name_in_pieces_never_calls_the_tool_that_it_starts_with(server, model, pieces, names):
    server.add(streamed(*(piece(arguments, name, index=0, id=id) for name, arguments, id in pieces)))
    tools = [ToolDeclaration(name, "", {"type": "object"}) for name in ("reset", "reset_password")]
    assert [name for name, _ in (await ask(model, tools=tools)).calls] == names


@pytest.mark.parametrize(
    "filler", ["null", "", "[]", {}, {"choices": [None]}, {"choices": [{"delta": None}]}, b":\n\n"]
)
async def test_chunk_that_says_nothing_is_skipped_and_done_ends_a_reply(server, model, filler):
    server.add(Chunks([chunk(content="One "), filler, chunk(content="two"), "[DONE]"]))
    answer = await ask(model)
    assert (answer.pieces, answer.text, answer.whole.finish_reason) == (["One ", "two"], "One two", "stop")


async def test_reply_without_a_finish_reason_that_spent_the_limit_is_cut_off(server, model):
    server.add(Chunks([chunk(content="One"), {"usage": {"completion_tokens": 5}}, "[DONE]"]))
    assert (await ask(model, max_output_tokens=5)).whole.finish_reason == "max_tokens"


async def test_fragments_of_a_signed_thought_go_back_as_one(server, model):
    def fragment(index, **fields):
        return {"type": "reasoning.text", "index": index, **fields}

    fragments = [
        fragment(0, text="Let"),
        fragment(0, text=" me."),
        fragment(0, signature="a"),
        fragment(1, text="Go"),
    ]
    thoughts = [chunk(reasoning_details=[it]) for it in [*fragments, *DETAILS, *DETAILS]]
    server.add(Chunks([*thoughts, chunk("stop", tool_calls=[piece(OSLO, id="a")])]), "Rain")
    made = (await ask(model, tools=[WEATHER])).whole.content
    await ask(model, "Hello", made, results(made), tools=[WEATHER])
    whole = [fragment(0, text="Let me.", signature="a"), fragment(1, text="Go"), *DETAILS, *DETAILS]
    assert server.requests[1]["messages"][1]["reasoning_details"] == whole


async def test_endless_stream_of_empty_chunks_ends(server, model, monkeypatch):
    monkeypatch.setattr("plait.models.replies.MAX_REPLY_BYTES", 1000)
    server.add(Chunks([*[chunk()] * 100, chunk("stop", content="Hi")]))
    with pytest.raises(ModelError, match="past the limit"):
        await ask(model)
