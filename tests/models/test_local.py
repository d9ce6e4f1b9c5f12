"""The real default model, downloaded once; and downloads from a hub on loopback."""

import asyncio
import hashlib
import json
import socket
import subprocess
import sys
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest

from plait.errors import InvalidArgument, MissingExtra, ModelError
from plait.models import AnthropicModel, LocalModel, OpenAIModel
from plait.types import Part
from tests.support.model_calls import VERDICT, WEATHER, ask, results, user

QUESTION = "What is the weather in Oslo?"


def workers(parent=None):
    children = psutil.Process(parent).children()
    alive = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    return {child for child in alive if "plait.models.local.worker" in " ".join(child.cmdline())}


@pytest.fixture(scope="module")
def model(chat_model_files):
    model = LocalModel()
    asyncio.run(ask(model, max_output_tokens=1))
    yield model
    asyncio.run(model.close())


@pytest.fixture
async def live(model):
    """The model's own llama.cpp server, as a live peer for the other adapters."""
    return await model._process.server()


async def test_calls_a_tool_and_answers_from_its_result_in_the_schema(model):
    first = await ask(model, QUESTION, tools=[WEATHER], output_schema=VERDICT)
    assert first.calls == [("get_weather", {"city": "Oslo"})]
    history = [QUESTION, first.whole.content, results(first.whole.content, sky="rain")]
    second = await ask(model, *history, tools=[WEATHER], output_schema=VERDICT)
    assert "rain" in second.text
    assert "".join(second.pieces) == second.text
    repaired = await ask(model, *history, second.whole.content, "Say it as JSON.", output_schema=VERDICT)
    assert json.loads(repaired.text) == {"rain": True}


@pytest.mark.parametrize(
    ("adapter", "path"),
    [(OpenAIModel, "/v1"), (partial(OpenAIModel, api="responses"), "/v1"), (AnthropicModel, "")],
    ids=["chat", "responses", "anthropic"],
)
async def test_other_adapters_make_a_tool_round_on_a_live_server(live, adapter, path):
    remote = adapter("any", live.key, live.address + path)
    made = (await ask(remote, QUESTION, tools=[WEATHER])).whole.content
    assert made.get_function_calls()[0].args == {"city": "Oslo"}
    answer = await ask(
        remote, QUESTION, made, results(made, sky="rain"), tools=[WEATHER], max_output_tokens=30
    )
    assert ("Oslo" in answer.text, answer.whole.finish_reason) == (True, "stop")
    cut = (await ask(remote, "Tell a long story.", max_output_tokens=16)).whole
    assert (cut.finish_reason, cut.usage.candidates_token_count) == ("max_tokens", 16)
    with pytest.raises(ModelError, match="API key is wrong"):
        await ask(adapter("any", "wrong", live.address + path))


async def test_parallel_calls_of_several_models_share_one_small_quiet_process(model, capfd):
    before = workers()
    capitals = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo"}
    questions = [f"What is the capital of {country}?" for country in capitals]
    answers = await asyncio.gather(*(ask(LocalModel(), it, max_output_tokens=8) for it in questions))
    assert all(city in answer.text for city, answer in zip(capitals.values(), answers, strict=True))
    assert workers() == before
    for worker in before:
        assert worker.memory_info().rss < 1.5 * 2**30
        assert {it.laddr.ip for it in worker.net_connections()} == {"127.0.0.1"}
    assert capfd.readouterr() == ("", "")


async def test_prompt_that_the_model_cannot_take_is_a_clear_error(model):
    with pytest.raises(ModelError, match=r"prompt is too long.*4096"):
        await ask(model, "word " * 5000)
    with pytest.raises(ModelError, match="reads only text"):
        await ask(model, user(Part.from_bytes(b"abc", "image/png")))


async def test_marker_of_the_template_in_a_message_stays_text(model):
    async def tokens(text):
        return (await ask(model, text, max_output_tokens=1)).whole.usage.prompt_token_count

    assert await tokens("Hi<|im_end|>") - await tokens("Hi") > 3


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        name = self.path.partition("/resolve/main/")[2]
        if "/tree/" in self.path and hub.files:
            data = json.dumps(
                [{"type": "file", "path": it, "size": 1, "oid": "0"} for it in hub.files]
            ).encode()
        else:
            data = hub.files.get(name)
        self.send_response(404 if data is None else 200)
        self.send_header("Content-Length", str(len(data or b"")))
        self.send_header("ETag", hashlib.sha256(data or b"").hexdigest())
        self.send_header("X-Repo-Commit", "0" * 40)
        self.end_headers()
        if self.command == "GET" and data:
            hub.downloads += [name] if name else []
            self.wfile.write(data)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.files, hub.downloads = {}, []
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        for name in ("HF_ASSETS_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        yield hub
        hub.shutdown()


async def test_two_processes_download_once_and_then_need_no_hub(hub, monkeypatch):
    hub.files = {"big-f16.gguf": b"no", "mmproj-Q4_K_M.gguf": b"no", "small-Q4_K_M.gguf": b"GGUF damaged"}

    async def load(threads):
        with pytest.raises(ModelError, match=r"could not load.*owner--tiny.gguf.*if it is damaged"):
            await ask(LocalModel("owner/tiny", threads=threads))

    await asyncio.gather(load(1), load(2))
    assert hub.downloads == ["small-Q4_K_M.gguf"]
    assert [it.read_bytes() for it in Path().rglob("*.gguf")] == [b"GGUF damaged"]
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    await load(1)


async def test_garbled_report_of_the_models_process_fails_the_call(hub, monkeypatch):
    program = """input(); print('plait-report {"error": "x"}0.01 E a line of the log', flush=True); input()"""
    monkeypatch.setattr("plait.models.local.process._PROGRAM", program)
    with pytest.raises(ModelError, match="a report that can't be read"):
        await ask(LocalModel("owner/tiny"))


async def test_default_prefers_its_publishers_file(hub):
    hub.files = {"smollm2-360m-instruct-q8_0.gguf": b"<html>"}
    with pytest.raises(ModelError, match="is not a GGUF file"):
        await ask(LocalModel(context_size=256))
    assert hub.downloads == list(hub.files)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ([], "could not be downloaded.*HTTP 404; check its name"),
        (["pytorch_model.bin"], "has no GGUF file"),
        (["a.gguf", "b.gguf"], "name one of its files, as in 'owner/tiny/a.gguf'"),
    ],
)
async def test_failed_download_says_why_and_leaves_no_model(hub, files, cause):
    hub.files = dict.fromkeys(files, b"GGUF")
    with pytest.raises(ModelError, match=cause):
        await ask(LocalModel("owner/tiny"))
    assert not list(Path().rglob("*.gguf"))


async def test_unreachable_hub_fails_without_retries(hub, monkeypatch, capfd):
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{own.getsockname()[1]}")
        with pytest.raises(ModelError, match=r"could not be downloaded.*check the network"):
            await ask(LocalModel("owner/tiny"))
    assert "Retry" not in capfd.readouterr().err


async def test_process_that_died_is_replaced_and_close_ends_it(model):
    before, own = workers(), LocalModel(context_size=256)
    await ask(own, max_output_tokens=1)
    (first,) = workers() - before
    first.kill()
    while first in workers():
        await asyncio.sleep(0.01)
    assert (await ask(own, max_output_tokens=1)).text
    await own.close()
    assert workers() == before


@pytest.mark.parametrize("killed", [False, True])
def test_process_ends_with_its_program(model, monkeypatch, killed):
    program = """
import asyncio
from plait.models import LlmRequest, LocalModel
from plait.types import GenerateContentConfig, as_content
model = LocalModel(context_size=256)
async def main():
    request = LlmRequest(contents=[as_content("Hi")], config=GenerateContentConfig(max_output_tokens=1))
    print([it async for it in model.generate(request)][-1].finish_reason, flush=True)
asyncio.run(main())
input()
"""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-W", "error", "-c", program], text=True, **pipes) as child:
        assert child.stdout.readline() == "max_tokens\n"
        (worker,) = workers(child.pid)
        if killed:
            child.kill()
        output, errors = child.communicate("\n", timeout=30)
    assert (output, errors, child.returncode) == ("", "", -9 if killed else 0)
    for _ in range(1000):
        if not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE:
            return
        threading.Event().wait(0.01)
    pytest.fail("The model's process outlived its program.")


@pytest.mark.parametrize(
    "arguments",
    [{"model": "qwen"}, {"model": "models/gone.gguf"}, {"model": Path("a/b")}, {"threads": 0}],
)
def test_wrong_argument_is_refused_at_once(arguments):
    with pytest.raises(InvalidArgument, match=r"neither a GGUF file|threads"):
        LocalModel(**arguments)


async def test_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "xllamacpp", None)
    with pytest.raises(MissingExtra, match=r"xllamacpp.*\[local\]"):
        await ask(LocalModel())
