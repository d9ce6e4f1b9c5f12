import re
import sys

import pytest
from pydantic import BaseModel

from plait.errors import MissingExtra, ModelError
from plait.models import AnthropicModel, OpenAIModel
from plait.types import Content, FunctionCall, Part, as_content
from tests.support.model_calls import VERDICT, WEATHER, ask, results, user
from tests.support.model_server import Chunks, Http, Reply, call


@pytest.fixture
def model(server):
    return AnthropicModel("test", "key-1", server.origin)


def message(*blocks, reason="end_turn", usage=None, **ending):
    return Chunks(
        [
            {"type": "message_start", "message": {"id": "m", "usage": usage}},
            *(
                {"type": "content_block_start", "index": n, "content_block": it}
                for n, it in enumerate(blocks)
            ),
            {
                "type": "message_delta",
                "delta": {"stop_reason": reason, **ending},
                "usage": {"output_tokens": 9},
            },
            {"type": "message_stop"},
        ]
    )


HI = {"type": "text", "text": "Hi"}
THINKING = [
    {"type": "thinking", "thinking": "Look it up.", "signature": "c2ln"},
    {"type": "redacted_thinking", "data": "b3BhcXVl"},
    {"type": "thinking", "thinking": "", "signature": "b21pdHRlZA=="},
]
USE = {"type": "tool_use", "id": "toolu_1", "name": "get_weather", "input": {"city": "Oslo"}}


async def test_thinking_blocks_go_back_exactly_as_they_came(server, model):
    server.add(message(*THINKING, USE, reason="tool_use"), "Rain")
    answer = await ask(model, tools=[WEATHER])
    assert (answer.thoughts, answer.text) == ("Look it up.", "")
    stored = Content.model_validate_json(answer.whole.content.model_dump_json())
    await ask(model, "Hello", stored, results(stored, error="No such city"), tools=[WEATHER])
    _, sent, returned = server.requests[1]["messages"]
    assert sent == {"role": "assistant", "content": [*THINKING, USE]}
    assert returned["content"][0].items() >= {"tool_use_id": "toolu_1", "is_error": True}.items()
    assert "key-1" in str(server.headers[0])


async def test_signatures_go_only_to_the_provider_that_made_them(server, model):
    other = OpenAIModel("test", base_url=server.url)
    server.default = Reply(thought="Hm.", calls=[call("get_weather")])
    for maker, reader in ((model, other), (other, model)):
        made = (await ask(maker, tools=[WEATHER])).whole.content
        await ask(reader, "Hello", made, results(made), tools=[WEATHER])
        assert not re.search("signature|c2lnbmVk|thinking", str(server.requests[-1]))


async def test_history_is_fitted_to_the_rules_of_the_api(server, model):
    server.add("Hi")
    calls = [FunctionCall(id=call_id, name="get_weather") for call_id in ("get.weather:0", "get:weather.0")]
    made = Content(role="model", parts=[Part(text=" "), *(Part(function_call=it) for it in calls)])
    await ask(model, made, user("Hurry", *results(made).parts), tools=[WEATHER])
    opening, sent, returned = server.requests[0]["messages"]
    ids = [block["id"] for block in sent["content"]]
    assert opening["role"] == "user"
    assert len(set(ids)) == 2
    assert all(re.fullmatch("[a-zA-Z0-9_-]+", it) for it in ids)
    assert [block.get("tool_use_id") for block in returned["content"]] == [*ids, None]


async def test_no_tool_block_is_sent_without_tools(server, model):
    server.add(message(*THINKING, USE), "Rain")
    made = (await ask(model, tools=[WEATHER])).whole.content
    await ask(model, "Hello", made, results(made), as_content("", "model"), "And?")
    sent = server.requests[1]["messages"]
    assert [[block["type"] for block in it["content"]] for it in sent] == [["text"], ["text"], ["text"] * 2]


@pytest.mark.parametrize(
    ("thinking", "sent"),
    [
        (None, {"max_tokens": 8192}),
        ({"thinking_budget": 0}, {"thinking": {"type": "disabled"}}),
        (
            {"thinking_budget": 5},
            {"thinking": {"type": "enabled", "budget_tokens": 1024}, "max_tokens": 9216},
        ),
        ({"thinking_level": "HIGH"}, {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}),
        ({"include_thoughts": True}, {"thinking": {"type": "adaptive", "display": "summarized"}}),
    ],
)
async def test_thinking_is_configured_within_the_limits_of_the_api(server, model, thinking, sent):
    server.add("Hi")
    await ask(model, thinking_config=thinking)
    assert server.requests[0].items() >= sent.items()


class Scores(BaseModel):
    by_name: dict[str, int]


async def test_schema_is_enforced_only_where_the_api_can_do_so(server, model):
    server.add("{}", Http(400, "This model does not support output_config.format"), "{}", "{}", "{}")
    for schema in (VERDICT, VERDICT, Scores.model_json_schema(), {"not": {"type": "null"}}):
        assert (await ask(model, output_schema=schema)).text == "{}"
    closed = {"format": {"type": "json_schema", "schema": {**VERDICT, "additionalProperties": False}}}
    assert [it.get("output_config") for it in server.requests] == [closed, closed, None, None, None]


async def test_files_are_images_or_documents(server, model):
    server.add("Hi")
    address = f"{server.origin}/a.png"
    await ask(model, user(Part.from_bytes(b"abc", "application/pdf"), Part.from_uri(address)))
    assert server.requests[0]["messages"][0]["content"] == [
        {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "YWJj"}},
        {"type": "image", "source": {"type": "url", "url": address}, "cache_control": {"type": "ephemeral"}},
    ]
    with pytest.raises(ModelError, match="not audio/wav"):
        await ask(model, user(Part.from_bytes(b"abc", "audio/wav")))


async def test_cached_tokens_count_as_part_of_the_prompt(server, model):
    usage = {"input_tokens": 1, "cache_creation_input_tokens": 20, "cache_read_input_tokens": 300}
    server.add(message(HI, usage=usage, reason="model_context_window_exceeded"))
    whole = (await ask(model)).whole
    assert (list(dict(whole.usage).values()), whole.finish_reason) == (
        [321, 9, 330, 300, 0, 20, None],
        "max_tokens",
    )


@pytest.mark.parametrize(
    ("reason", "cause"),
    [
        ("refusal", "refused to answer: Why"),
        ("pause_turn", "paused"),
        ("schema_enforcement_failed", "schema"),
    ],
)
async def test_stop_that_is_no_answer_is_an_error(server, model, reason, cause):
    server.add(message(HI, reason=reason, stop_details={"explanation": "Why"}))
    with pytest.raises(ModelError, match=cause):
        await ask(model)


async def test_overload_inside_a_stream_is_retried_but_a_bad_request_is_not(server, model):
    def error(kind):
        return Chunks([{"type": "error", "error": {"type": kind, "message": "Details"}}])

    server.add(error("overloaded_error"), "Hi", error("invalid_request_error"))
    assert (await ask(model)).text == "Hi"
    with pytest.raises(ModelError, match=r"rejected.*Details"):
        await ask(model)
    assert len(server.requests) == 3


async def test_missing_extra_says_what_to_install(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "anthropic", None)
    with pytest.raises(MissingExtra, match=r"\[anthropic\]"):
        await ask(model)


async def test_cache_marks_follow_the_instruction_the_earlier_turns_and_the_last_block(server, model):
    server.add(message(*THINKING, USE), "Rain")
    history = ["Hello", as_content("Hi", "model"), "A recalled note", "Weather?"]
    made = (await ask(model, *history, tools=[WEATHER])).whole.content
    await ask(model, *history, made, results(made), tools=[WEATHER], instruction="Be brief")

    def marked(body):
        blocks = [
            *body["tools"],
            *body.get("system", ()),
            *(it for m in body["messages"] for it in m["content"]),
        ]
        return [it.get("text") or it.get("name") or it["type"] for it in blocks if "cache_control" in it]

    assert list(map(marked, server.requests)) == [
        ["get_weather", "Hi", "Weather?"],
        ["Be brief", "Hi", "tool_result"],
    ]


async def test_cache_marks_can_be_turned_off(server):
    server.add("Hi")
    await ask(
        AnthropicModel("test", base_url=server.origin, profile={"unsupported_fields": ["cache_control"]})
    )
    assert "cache_control" not in str(server.requests[0])
