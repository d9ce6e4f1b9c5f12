"""Every provider's strict mock accepts any history and any settings, whether its profile is known or learned."""

import asyncio
import copy
import json
from typing import Literal

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from plait.errors import InvalidArgument, ModelError
from plait.models import AnthropicModel, ModelProfile, OpenAIModel, ToolDeclaration
from plait.models.messages import sealed
from plait.types import Content, FunctionCall, FunctionResponse, Part
from tests.support.model_calls import VERDICT, WEATHER, ask, results
from tests.support.model_server import Http, Reply, call
from tests.support.strict_providers import PROVIDERS


class Place(BaseModel):
    city: str = Field(min_length=1)
    tags: set[str] = set()


class Trip(BaseModel):
    to: Place = Field(description="Where to.")
    by: Literal["air", "rail"] = "rail"
    note: str | None = None


EITHER = {
    "anyOf": [{"properties": {"url": {"type": "string"}}}, {"properties": {"text": {"type": "string"}}}]
}
TOOLS = [
    WEATHER,
    ToolDeclaration("book", "Book a trip.", Trip.model_json_schema()),
    ToolDeclaration("attach", "", {"type": "object", **EITHER}),
    ToolDeclaration("transfer_to_agent", "Hand over.", {"type": "object"}),
]

texts = st.sampled_from(["Hello", "", " \n", "half \ud83d", "世界"]).map(Part.from_text)
kinds = ["image/png", "image/JPG", "image/heic", "application/pdf", "audio/wav", "video/mp4", "text/csv"]
files = st.one_of(
    st.builds(Part.from_bytes, st.just(b"abc"), st.sampled_from(kinds)),
    st.sampled_from(["https://files.test/a.png", "https://files.test/a.pdf", "file-1"]).map(Part.from_uri),
)
# What each provider leaves in a history.
thoughts = st.sampled_from(
    [
        Part(text="Hm.", thought=True),
        sealed("reasoning", 1, "Hm."),
        sealed("tags", "think", "Hm."),
        sealed("openai", [{"type": "reasoning.encrypted", "data": "ZW5j"}]),
        sealed("anthropic", {"type": "thinking", "signature": "c2ln"}, "Hm."),
        sealed("anthropic", {"type": "redacted_thinking", "data": "ZW5j"}),
        sealed("responses", {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "ZW5j"}),
        sealed("ChatVendor", {"content": []}, "Hm."),
        Part(thought_signature=b"c2ln"),
    ]
)
calls = st.builds(
    FunctionCall,
    id=st.sampled_from([None, "call_1", "toolu_01A", "functions.book:0", "abcDEF123", "x" * 70]),
    name=st.sampled_from(["get_weather", "transfer_to_agent", "multi_tool_use.parallel", "", "é" * 80]),
    unparsed_args=st.sampled_from([None, '{"ci']),
)


@st.composite
def tool_rounds(draw):
    """A cancel leaves some calls without a result, and a window's edge leaves results without their calls."""
    made = draw(st.lists(calls, min_size=1, max_size=3))
    signature = draw(st.sampled_from([None, b"c2ln"]))
    said = [*draw(st.lists(thoughts, max_size=2)), *draw(st.lists(texts, max_size=1))]
    reply = Content(
        role="model", parts=said + [Part(function_call=it, thought_signature=signature) for it in made]
    )
    answers = [
        FunctionResponse(
            id=it.id, name=it.name, response={"ok": True}, parts=draw(st.none() | st.lists(files))
        )
        for it in draw(st.permutations(made))[draw(st.sampled_from([0, 0, 0, 1])) :]
    ]
    returned = Content(role="user", parts=[Part(function_response=it) for it in answers])
    return draw(st.sampled_from([[reply, returned]] * 4 + [[reply], [returned]]))


def messages(role, parts):
    return st.lists(parts, max_size=3).map(lambda it: [Content(role=role, parts=it)])


steps = st.one_of(messages("user", texts | files), messages("model", texts | thoughts), tool_rounds())
question = Content(role="user", parts=[Part(text="And now?")], author="user")
histories = st.builds(
    lambda earlier, rounds: [it for step in [*earlier, [question], *rounds] for it in step],
    st.lists(steps, max_size=6),
    st.lists(tool_rounds(), max_size=2),
)
thinking = st.one_of(
    st.fixed_dictionaries({"thinking_level": st.sampled_from(["none", "MINIMAL", "low", "xhigh", "max"])}),
    st.fixed_dictionaries({"thinking_budget": st.sampled_from([0, -1, 5, 4000])}),
    st.just({"include_thoughts": True}),
)
options = st.fixed_dictionaries(
    {},
    optional={
        "instruction": st.just("Be brief."),
        "temperature": st.just(0.2),
        "top_p": st.just(0.5),
        "seed": st.just(1),
        "stop_sequences": st.just(["END"]),
        "max_output_tokens": st.sampled_from([10, 3000]),
        "thinking_config": thinking,
        "output_schema": st.sampled_from([VERDICT, Trip.model_json_schema()]),
        "response_mime_type": st.just("application/json"),
    },
)
choices = st.sampled_from(["auto", "auto", "none", "required", "book"])
offers = st.just({}) | st.fixed_dictionaries({"tools": st.just(TOOLS), "tool_choice": choices})


def test_every_provider_accepts_any_history(pytestconfig):
    # Each example is two calls to every provider, through its SDK.
    examples = 15 if pytestconfig.getoption("quick") else 60
    check = given(histories, options, offers)(_is_accepted_by_every_provider)
    settings(max_examples=examples, suppress_health_check=list(HealthCheck))(check)()


def _is_accepted_by_every_provider(history, options, offer):
    stored = copy.deepcopy(history)

    async def send():
        for name, (model, server) in KNOWN.items():
            server.refusals.clear()
            await ask(model, *history, **options, **offer)
            # This model needs the Responses API only to think with tools, so it begins with chat completions.
            assert [
                it for it in server.refusals if name != "gpt-5.4-mini" or "v1/responses" not in str(it)
            ] == []
        for model, _ in UNKNOWN.values():
            await ask(model, *history, **options, **offer)

    LOOP.run(send())
    assert history == stored


@pytest.fixture(scope="module", autouse=True)
def _models():
    global KNOWN, UNKNOWN, LOOP
    KNOWN = {name: provider.connect() for name, provider in PROVIDERS.items()}
    UNKNOWN = {name: provider.connect(known=False) for name, provider in PROVIDERS.items()}
    with asyncio.Runner() as LOOP:
        yield


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("name", ["gpt-6.3-astra", "claude-sonnet-5"])
async def test_setting_that_a_model_refuses_is_dropped_with_one_warning(name, known, caplog):
    model, server = PROVIDERS[name].connect(known=known)
    for _ in range(2):
        assert (await ask(model, temperature=0.2)).text == "Hi"
    assert len(server.refusals) == (0 if known else 1)
    assert ["takes no temperature" in it.message for it in caplog.records if it.name == "plait.models"] == [
        True
    ]


@pytest.mark.parametrize(
    ("name", "thinking", "sent"),
    [
        ("gpt-5.4-mini", None, '"temperature": 0.2'),
        ("gpt-6-luna", {"thinking_budget": 0}, '"temperature": 0.2, "reasoning": {"effort": "none"}'),
        ("gpt-6.3-astra", {"thinking_level": "none"}, '"effort": "low"'),
        ("gpt-6.3-astra", {"thinking_budget": 5000, "include_thoughts": True}, '"medium", "summary": "auto"'),
        ("claude-haiku-4-5", None, '"temperature": 0.2'),
        ("claude-haiku-4-5", {"thinking_level": "low"}, '"budget_tokens": 2048'),
        ("claude-sonnet-5", {"thinking_budget": 2000}, '"adaptive"}, "output_config": {"effort": "low"}'),
        ("claude-sonnet-5-5", {"thinking_level": "none"}, '"between_tools"'),
    ],
)
async def test_settings_are_kept_or_translated_where_a_model_has_them(name, thinking, sent):
    model, server = PROVIDERS[name].connect()
    await ask(model, temperature=0.2, thinking_config=thinking)
    assert sent in json.dumps(server.requests[0])


@pytest.mark.parametrize(
    ("name", "known", "options", "paths"),
    [
        ("gpt-6-luna", True, {}, ["responses"] * 2),
        ("gpt-6-luna", False, {}, ["completions", "responses", "responses"]),
        ("gpt-6-luna", True, {"extra_body": {"reasoning_effort": "none"}}, ["completions"] * 2),
        ("gpt-5.4-mini", True, {}, ["completions"] * 2),
        ("gpt-5.4-mini", True, {"api": "responses"}, ["responses"] * 2),
    ],
)
async def test_responses_api_is_used_where_it_is_needed_or_asked_for(name, known, options, paths):
    model, server = PROVIDERS[name].connect(known=known, **options)
    for _ in range(2):
        await ask(model, tools=[WEATHER])
    assert [path.rpartition("/")[2] for path in server.paths] == paths


@pytest.mark.parametrize("options", [{"api": "chat"}, {"profile": ModelProfile(api="chat")}])
async def test_what_the_user_sets_is_not_overruled_by_a_refusal(options):
    model, server = PROVIDERS["gpt-6-luna"].connect(**options)
    with pytest.raises(ModelError, match="Use /v1/responses"):
        await ask(model, tools=[WEATHER], thinking_config={"thinking_level": "low"})
    assert len(server.requests) == 1


async def test_profile_overrides_only_the_fields_that_it_sets(server):
    server.add("Hi")
    model = OpenAIModel("gpt-5.4", base_url=server.url, profile={"unsupported_settings": ["seed"]})
    await ask(model, seed=1, top_k=2, max_output_tokens=3)
    assert server.requests[0].keys() & {"seed", "top_k", "max_completion_tokens"} == {
        "top_k",
        "max_completion_tokens",
    }


@pytest.mark.parametrize("profile", [{"sytem_role": False}, {"call_id_pattern": "("}, "mistral"])
def test_wrong_profile_is_refused_at_once(profile):
    with pytest.raises(InvalidArgument, match="profile"):
        AnthropicModel("test", profile=profile)


async def test_repair_that_did_not_help_is_forgotten(server):
    server.add(Http(400, "Unsupported parameter: 'seed'"), Http(400, "Something else"), "Hi")
    model = OpenAIModel("test", base_url=server.url)
    with pytest.raises(ModelError, match="Something else"):
        await ask(model, seed=1)
    await ask(model, seed=1)
    assert [it.get("seed") for it in server.requests] == [1, None, 1]


@pytest.mark.parametrize("name", ["claude-sonnet-5-5", "deepseek-flash"])
async def test_model_that_cannot_be_forced_is_asked_in_words(name, caplog):
    model, server = PROVIDERS[name].connect()
    await ask(model, tools=[WEATHER], tool_choice="get_weather")
    assert "tool_choice" not in server.requests[0]
    assert "Call the tool get_weather now." in json.dumps(server.requests[0]["messages"][-1])
    assert all(words in caplog.text for words in ("can't be forced", "did not follow tool_choice"))


@pytest.mark.parametrize("name", PROVIDERS)
async def test_each_request_of_a_tool_loop_extends_the_one_before(name):
    model, server = PROVIDERS[name].connect(default=Reply(thought="Hm.", calls=[call("get_weather")]))
    history = ["Hello"]
    for _ in range(3):
        made = (await ask(model, *history, tools=TOOLS, instruction="Be brief.")).whole.content
        history += [made, results(made)]
    unmarked = [
        json.loads(json.dumps(body).replace(', "cache_control": {"type": "ephemeral"}', ""))
        for body in server.requests
    ]
    _, second, third = [body.pop("messages", None) or body.pop("input") for body in unmarked]
    assert (third[: len(second)], unmarked[1]) == (second, unmarked[2])
