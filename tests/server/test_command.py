"""`plait serve` as a process."""

import asyncio
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
import threading
from contextlib import AsyncExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from plait.cli import main
from plait.runners import Runner
from plait.sessions import SqlSessionService
from plait.workers import TemporalConfig, Worker
from tests.server.harness import Client, S, assert_refused, ids, thread
from tests.support.requirements import require
from tests.support.waiting import until

ROOT = Path(__file__).parents[2]
AGENT = str(Path(__file__).with_name("served.py"))
SERVE = ["serve", AGENT, "--port=0", "--db=s.db", "--lease-seconds=1"]


def environment(**more):
    return {
        name: value for name, value in os.environ.items() if not name.startswith(("OTEL_", "PLAIT_"))
    } | more


def ran(name):
    log = Path(f"{name}.log")
    return log.read_text().split() if log.exists() else []


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("OTEL_", "PLAIT_TOKEN"))]:
        monkeypatch.delenv(name)


@pytest.fixture
async def start():
    """`await start(*options, **variables)` gives a client, which has the `process`."""

    async def end(process):
        if process.returncode is None:
            process.kill()
        await process.communicate()

    async def start(*options, **variables):
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "plait", *SERVE, *options),
            env=environment(**variables),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        stack.push_async_callback(end, process)
        url = re.fullmatch(rb"Serving served at (http://127\.0\.0\.1:\d+)\n", await process.stdout.readline())
        assert url, await process.stderr.read()
        client = await stack.enter_async_context(Client(url[1].decode()))
        client.process = process
        return client

    async with AsyncExitStack() as stack:
        yield start


async def held(client, name):
    """A request whose run waits in its second node."""
    Path(f"{name}.hold").touch()
    request = asyncio.create_task(client.say(name, S + name, {"Idempotency-Key": "k"}))
    await until(lambda: "wait" in ran(name))
    return request


async def stopped(client):
    errors = (await client.process.communicate())[1].decode()
    assert client.process.returncode == 0, errors
    assert [line for line in errors.splitlines() if "is stopping" not in line] == ["Ctrl-C stops it."]


async def test_runs_and_pauses_outlast_a_kill_and_then_a_drain(start):
    client = await start()
    [question] = (await client.say("ask")).json()["interrupts"]
    request = await held(client, "killed")
    async with client.following("GET", f"{S}killed/events") as stream:
        read = [await anext(stream), await anext(stream)]
    request.cancel()
    client.process.kill()
    await client.process.wait()
    Path("killed.hold").unlink()

    client = await start("--drain-seconds=200")
    # No request asks for this.
    await until(lambda: "last" in ran("killed"))
    read += await client.streamed("GET", f"{S}killed/events?until=result", headers={"Last-Event-ID": "2"})
    assert (read[-1].data["text"], ran("killed")) == ("done", ["first", "wait", "wait", "last"])
    assert ids(read) == list(range(1, (await client.read(f"{S}killed"))["event_count"] + 1))
    assert [each["id"] for each in (await client.read("/v1/approvals"))["items"]] == [question["id"]]
    assert (await client.answer(question["id"], {"verdict": "yes"})).json()["text"] == "yes"
    assert ran("ask") == ["first", "wait", "last"]
    shared = await client.post("/v1/users/u/ag-ui", json=thread("hi", threadId="page"))
    assert '"path":"/last_response","value":"done"' in shared.text

    async def is_unhealthy():
        return (await client.get("/healthz")).status_code == 503

    request, stuck = await held(client, "drained"), await held(client, "stuck")
    _, silent = await asyncio.open_connection("127.0.0.1", client.base_url.port)
    silent.write(f"POST {S}/runs HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n".encode())
    async with client.following("GET", f"{S}/events") as idle:
        client.process.terminate()
        await until(is_unhealthy)
        assert_refused(await client.say(), 503, "unavailable", "takes no new runs")
        Path("drained.hold").unlink()
        await client.reaches("stalled", f"{S}drained")
        assert not stuck.done()
        client.process.send_signal(signal.SIGINT)
        assert [frame async for frame in idle][-1].data["outcome"] == "completed"
    for each in request, stuck:
        assert_refused(await each, 503, "unavailable", "The run is saved")
    await stopped(client)
    silent.close()
    assert ran("drained") == ["first", "wait"]

    Path("stuck.hold").unlink()
    client = await start()
    for name in "drained", "stuck":
        assert (await client.say(name, S + name, {"Idempotency-Key": "k"})).json()["text"] == "done"
    assert (ran("drained"), ran("stuck")) == (["first", "wait", "last"], ["first", "wait", "wait", "last"])


@pytest.fixture
def collector():
    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            server.received += self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        server.received = b""
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


async def test_spans_are_exported_without_text_when_an_endpoint_is_set(start, collector):
    client = await start(
        OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{collector.server_port}", PLAIT_TOKEN="t"
    )
    assert (await client.say()).status_code == 401
    await client.say("confidential", headers={"Authorization": "Bearer t"})
    client.process.terminate()
    await stopped(client)
    assert b"invoke_agent served" in collector.received
    assert b"confidential" not in collector.received


@pytest.mark.parametrize(
    ("variables", "exports"),
    [
        ({}, False),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": ""}, False),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "unused", "OTEL_TRACES_EXPORTER": "none"}, False),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "unused"}, True),
    ],
)
def test_no_exporter_is_made_unless_asked_for(monkeypatch, capfd, variables, exports):
    made = []
    monkeypatch.setattr("plait.telemetry.configure", lambda: made.append("exporter"))
    monkeypatch.setattr(os, "environ", environment(**variables))
    assert "no file 'missing.py'" in refusal(capfd, "serve", "missing.py")
    assert bool(made) == exports


def refusal(capfd, *arguments):
    with pytest.raises(SystemExit, match="1"):
        main(arguments)
    return " ".join(capfd.readouterr().err.split())


def test_a_busy_port_gives_one_line(capfd):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert refusal(capfd, *SERVE, f"--port={port}") == (
            f"Error: Can't listen on 127.0.0.1, port {port}: Address already in use. Choose another."
        )


def test_a_missing_extra_gives_the_command_to_install_it():
    program = "import sys; sys.modules['fastapi'] = None; from plait.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", program, *SERVE], capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stdout) == (1, "")
    [line] = done.stderr.splitlines()
    assert "needs the 'server' extra (fastapi is missing)" in line
    assert line.endswith("pip install '.[server]'")


@pytest.mark.service
async def test_the_manual_s_requests_work(serve):
    require("curl")
    require("jq")
    command, requests = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/server.md").read_text(), re.DOTALL)
    client = await serve(runpy.run_path(str(ROOT / command.split()[2]))["root_agent"])
    script = requests.replace("localhost:8000", f"127.0.0.1:{client.base_url.port}")
    shown = await asyncio.to_thread(
        subprocess.check_output,
        ["sh", "-ec", script],
        env={"PATH": os.environ["PATH"]},
        text=True,
        timeout=60,
    )
    assert '"status": "paused"' in shown
    assert re.findall(r"^id: (\d+)", shown, re.MULTILINE) == ["4", "5", "6", "5", "6"]
    assert shown.count('{"status":"completed","text":"Booking R-17 is approved."') == 2


async def test_with_temporal_a_worker_runs_the_turns(start, temporal_address):
    client = await start(f"--temporal={temporal_address}", "--task-queue=served")
    request = asyncio.create_task(client.say("ask", queue=True))
    await client.reaches("new")
    assert ran("ask") == []
    async with SqlSessionService("s.db") as service:
        runner = Runner("served", runpy.run_path(AGENT)["root_agent"], service)
        async with Worker(runner, TemporalConfig(temporal_address, task_queue="served")):
            [question] = (await request).json()["interrupts"]
            read = await client.streamed(
                "POST", f"{S}/runs", json={"answers": {question["id"]: {"verdict": "yes"}}}
            )
    assert (read[-1].data["text"], ran("ask")) == ("yes", ["first", "wait", "last"])
    client.process.terminate()
    await stopped(client)


async def test_exit_in_a_task_that_a_node_started_fails_only_that_run(start):
    client = await start()
    for _ in range(2):
        assert "It called sys.exit(3)" in (await client.say("exit")).json()["error"]
    assert (await client.say("hello")).json()["text"] == "done"
    client.process.send_signal(signal.SIGTERM)
    errors = (await client.process.communicate())[1].decode()
    assert (client.process.returncode, "Traceback" in errors) == (0, False), errors
