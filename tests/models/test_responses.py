import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from plait.agents import LlmAgent
from plait.errors import ModelError
from plait.models import OpenAIModel
from plait.runners import Runner, answer
from plait.sessions import SqlSessionService
from plait.tools import FunctionTool
from plait.types import Part
from tests.support.model_calls import VERDICT, WEATHER, ask, user
from tests.support.model_server import Chunks, Http, Reply, call
from tests.support.strict_providers import PROVIDERS

SAID = {"type": "message", "content": [{"type": "output_text", "text": "Hi"}]}


@pytest.fixture
def model(server):
    return OpenAIModel("test", base_url=server.url, api="responses")


def ended(status="completed", output=(SAID,), **fields):
    return {"type": f"response.{status}", "response": {"status": status, "output": list(output), **fields}}


@pytest.mark.parametrize("finish", ["stop", "length"])
def test_events_of_the_mock_are_those_of_the_sdk(server, finish):
    server.add(Reply("Hi", [call("get_weather")], "Hm.", finish))
    events, check = server.answer("/responses", {}, {}).events, TypeAdapter(ResponseStreamEvent)
    parsed = [check.validate_python({**event, "sequence_number": n}) for n, event in enumerate(events)]
    assert [it.type for it in parsed] == [it["type"] for it in events]


async def test_reasoning_goes_back_with_its_calls_after_a_pause_and_a_restart(tmp_path):
    def refund() -> str:
        """Pay back."""
        return "paid"

    async def run(message, reply):
        model, server = PROVIDERS["gpt-6-luna"].connect(default=reply)
        agent = LlmAgent("a", model=model, tools=[FunctionTool(refund, require_approval=True)])
        async with SqlSessionService(str(tmp_path / "sessions.db")) as sessions:
            return await Runner("app", agent, sessions).run(message, user_id="u", session_id="s"), server

    paused, _ = await run("Refund me.", Reply("One moment.", [call("refund")], "Check first."))
    result, server = await run(answer({paused.interrupts[0].id: {"status": "approved"}}), "Done.")
    (sent,) = server.requests
    thought, said, made, returned = sent["input"][-4:]
    assert (result.text, sent["store"], thought["encrypted_content"]) == ("Done.", False, "ZW5j")
    assert (said["phase"], made["call_id"]) == ("commentary", returned["call_id"])


async def test_schema_and_tools_are_strict_together():
    model, server = PROVIDERS["gpt-6-luna"].connect()
    await ask(model, tools=[WEATHER], output_schema=VERDICT)
    assert (server.requests[0]["text"]["format"]["strict"], server.requests[0]["tools"][0]["strict"]) == (
        True,
        True,
    )


async def test_files_are_sent_by_bytes_address_or_id(server, model):
    server.add("Hi")
    address = f"{server.url}/a.pdf"
    await ask(
        model, user(Part.from_bytes(b"abc", "application/pdf"), Part.from_uri(address), Part.from_uri("f-1"))
    )
    assert server.requests[0]["input"][0]["content"] == [
        {"type": "input_file", "filename": "file.pdf", "file_data": "data:application/pdf;base64,YWJj"},
        {"type": "input_file", "file_url": address},
        {"type": "input_file", "file_id": "f-1"},
    ]


async def test_settings_that_only_chat_has_are_dropped_with_a_warning(server, model, caplog):
    server.add("Hi")
    await ask(model, seed=1, stop_sequences=["."])
    assert all(f"takes no {name}" in caplog.text for name in ("seed", "stop_sequences"))


@pytest.mark.parametrize(
    "reply",
    [
        Chunks([ended()]),
        Chunks([{"type": "response.output_item.done", "item": SAID}, ended(output=[])]),
        Http(200, ended()["response"]),
    ],
    ids=["items at the end", "items as they finish", "not streamed"],
)
async def test_reply_is_read_wherever_a_server_puts_its_items(server, model, reply):
    server.add(reply)
    assert (await ask(model)).text == "Hi"


async def test_usage_counts_the_cache_and_shows_an_unannounced_cut(server, model):
    usage = {"input_tokens": 100, "output_tokens": 20, "output_tokens_details": {"reasoning_tokens": 5}}
    server.add(
        Chunks(
            [ended(usage={**usage, "input_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 30}})]
        )
    )
    whole = (await ask(model, max_output_tokens=20)).whole
    assert (list(dict(whole.usage).values()), whole.finish_reason) == (
        [100, 20, 120, 60, 5, 30, None],
        "max_tokens",
    )


@pytest.mark.parametrize(
    ("event", "cause", "requests"),
    [
        (
            ended(output=[{"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}]),
            "answer: No",
            1,
        ),
        (ended("incomplete", incomplete_details={"reason": "max_messages"}), "stopped early", 1),
        (ended("failed", error={"code": "invalid_prompt", "message": "Not so"}), "Not so", 1),
        (ended("failed", error={"code": "server_error", "message": "Oops"}), "Oops", 3),
        ({"type": "error", "code": "rate_limit_exceeded", "message": "Slow down"}, "Slow down", 3),
    ],
)
async def test_response_that_is_no_answer_is_an_error(server, model, event, cause, requests):
    server.default = Chunks([event])
    with pytest.raises(ModelError, match=cause):
        await ask(model)
    assert len(server.requests) == requests
