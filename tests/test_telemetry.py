import json
import os
import subprocess
import sys
import threading
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

from plait import telemetry
from plait.agents import LlmAgent
from plait.errors import RunFailed
from plait.graph import ExecutionPhase, ToolExecutionMetadata, interrupt
from plait.middleware import Redact
from plait.models import LlmResponse, OpenAIModel
from plait.testing import ScriptedModel, tool_call
from plait.types import GenerateContentConfig, UsageMetadata, as_content
from tests.support.graphs import App, chain
from tests.support.mcp_servers import RawServer
from tests.support.model_server import ModelServer, call


@pytest.fixture
def traced(monkeypatch):
    monkeypatch.setattr(telemetry, "_provider", None)
    monkeypatch.setattr(telemetry, "_capture_content", None)
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))

    def start(**options):
        telemetry.configure(provider, **options)
        return exporter

    return start


async def converse():
    def find(city: str):
        return "secret result"

    with ModelServer(call("find", city="secret city"), "secret reply") as server:
        model = OpenAIModel("test", base_url=server.url)
        await App(LlmAgent("guide", model=model, instruction="secret rule", tools=[find])).send(
            "secret question"
        )


async def test_spans_nest_and_follow_the_conventions_without_any_text(traced):
    exporter = traced()
    await converse()
    chat, tool, _, node, run = spans = exporter.get_finished_spans()

    assert [span.name for span in spans] == [
        "chat test",
        "execute_tool find",
        "chat test",
        "node guide",
        "invoke_agent guide",
    ]
    assert [span.parent.span_id for span in spans[:4]] == [node.context.span_id] * 3 + [run.context.span_id]
    assert (run.attributes["gen_ai.conversation.id"], run.attributes["plait.run.status"]) == (
        "s",
        "completed",
    )
    assert (chat.attributes["gen_ai.provider.name"], chat.attributes["gen_ai.usage.input_tokens"]) == (
        "openai",
        11,
    )
    assert tool.attributes["gen_ai.tool.name"] == "find"
    assert "secret" not in "".join(span.to_json() for span in spans)


async def test_text_is_recorded_when_asked(traced):
    exporter = traced(capture_content=True)
    await converse()
    _, tool, chat, *_ = (span.attributes for span in exporter.get_finished_spans())
    assert [message["role"] for message in json.loads(chat["gen_ai.input.messages"])] == [
        "user",
        "assistant",
        "tool",
    ]
    assert json.loads(chat["gen_ai.output.messages"])[0]["parts"] == [
        {"type": "text", "content": "secret reply"}
    ]
    assert json.loads(tool["gen_ai.tool.call.arguments"]) == {"city": "secret city"}


async def test_failure_marks_spans_without_its_message_and_a_pause_marks_none(traced):
    async def node(state):
        interrupt("ok?")
        raise KeyError("secret")

    exporter, app = traced(), App(chain(node))
    [question] = (await app.send()).questions
    with pytest.raises(RunFailed):
        await app.answer(question, {})
    spans = exporter.get_finished_spans()
    assert [span.status.status_code for span in spans] == [StatusCode.UNSET] * 2 + [StatusCode.ERROR] * 2
    assert [span.attributes["error.type"] for span in spans[2:]] == ["KeyError"] * 2
    assert "secret" not in "".join(span.to_json() for span in spans)


PROGRAM = """
import asyncio
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
from plait import agents, runners, sessions, telemetry, testing

def run(name):
    agent = agents.LlmAgent(name, model=testing.ScriptedModel(["hi"]))
    asyncio.run(runners.Runner("app", agent, sessions.InMemorySessionService()).run("hi", user_id="u"))

run("untraced")
provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter()))
trace.set_tracer_provider(provider)
run("global")
telemetry.configure()
run("exported")
"""


def test_off_until_a_global_provider_is_set_or_otlp_is_configured():
    received = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = os.environ | {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        printed = subprocess.run(
            [sys.executable, "-c", PROGRAM], env=env, capture_output=True, check=True
        ).stdout
        server.shutdown()
    names = (b"invoke_agent untraced", b"invoke_agent global", b"invoke_agent exported")
    assert [name in printed for name in names] == [False, True, False]
    assert [name in b"".join(received) for name in names] == [False, False, True]


async def test_chat_span_has_the_requests_settings_and_where_the_reply_came_from(traced):
    usage = UsageMetadata(
        prompt_token_count=9,
        candidates_token_count=4,
        cached_content_token_count=5,
        cache_write_token_count=2,
    )
    reply = LlmResponse(
        content=as_content("{}", "model"),
        id="reply 1",
        usage=usage,
        served_model="big-0612",
        provider="anthropic",
        server_url="https://models.example",
    )
    config = GenerateContentConfig(
        temperature=0, top_p=0.5, max_output_tokens=70, stop_sequences=["END"], seed=3
    )
    model, exporter = ScriptedModel([reply], model_name="big"), traced()
    await App(
        LlmAgent("a", model=model, generate_content_config=config, output_schema={"type": "object"})
    ).send()
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.conversation.id": "s",
        "gen_ai.provider.name": "anthropic",
        "gen_ai.output.type": "json",
        "gen_ai.request.model": "big",
        "gen_ai.request.temperature": 0,
        "gen_ai.request.top_p": 0.5,
        "gen_ai.request.max_tokens": 70,
        "gen_ai.request.stop_sequences": ("END",),
        "gen_ai.request.seed": 3,
        "gen_ai.response.id": "reply 1",
        "gen_ai.response.model": "big-0612",
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": 9,
        "gen_ai.usage.output_tokens": 4,
        "gen_ai.usage.cache_read.input_tokens": 5,
        "gen_ai.usage.cache_creation.input_tokens": 2,
        "server.address": "models.example",
        "server.port": 443,
    }
    chat = exporter.get_finished_spans()[0].attributes
    assert {name: chat.get(name) for name in expected} == expected
    assert "gen_ai.request.top_k" not in chat


@pytest.mark.parametrize("fails", [False, True])
async def test_mcp_node_has_a_tools_events_and_span(fails, traced, tmp_path):
    reply = {"content": [{"type": "text", "text": "said"}], "isError": fails}

    async def plan(state):
        return {"node_responses": {"plan": reply}}

    exporter = traced()
    async with RawServer(tmp_path) as server:
        app = App(chain(plan).add_mcp_node("act", server.toolset(), "reply", "plan").add_edge("plan", "act"))
        with pytest.raises(RunFailed, match="said") if fails else nullcontext():
            await app.send()
    start, end = filter(None, map(ToolExecutionMetadata.from_event, (await app.session()).events))
    assert (start.node_id, start.tool_name, json.loads(start.input_args)) == ("act", "reply", reply)
    assert (start.phase, end.phase) == (
        ExecutionPhase.START,
        ExecutionPhase.ERROR if fails else ExecutionPhase.COMPLETE,
    )
    assert "said" in (end.error if fails else end.output_result)
    spans = {span.name: span for span in exporter.get_finished_spans()}
    tool = spans["execute_tool reply"]
    assert tool.parent.span_id == spans["node act"].context.span_id
    assert tool.attributes["gen_ai.tool.call.id"] == start.tool_id == end.tool_id
    assert tool.status.status_code == (StatusCode.ERROR if fails else StatusCode.UNSET)


async def test_spans_hold_only_what_middleware_lets_through(traced):
    class RedactReplies(Redact):
        async def on_output(self, ctx, text):
            return text.replace("hush", "[redacted]")

    def find(ctx):
        return "hush result"

    def fail():
        raise OSError("hush error")

    exporter = traced(capture_content=True)
    model = ScriptedModel([[tool_call("find"), tool_call("fail")], "hush reply"])
    agent = LlmAgent("a", model=model, tools=[find, fail])
    events = await App(agent, middleware=[RedactReplies("hush")], deps=lambda ids: "hush").send(
        "hush question"
    )
    exported = "".join(span.to_json() for span in exporter.get_finished_spans())
    assert all(f"[redacted] {what}" in exported for what in ("question", "result", "error", "reply"))
    assert "hush" not in exported + repr(events)
