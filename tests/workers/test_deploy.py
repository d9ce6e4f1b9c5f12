"""The Compose file: what it exposes, and its commands as processes."""

import asyncio
import re
from pathlib import Path

import yaml

from plait.events import new_id
from tests.server.harness import Client
from tests.support.servers import HOST, PASSWORD
from tests.support.waiting import until
from tests.workers import pipeline
from tests.workers.pipeline import traced
from tests.workers.processes import Plait

DEPLOY = Path(__file__).parents[2] / "deploy"


def services(**variables):
    def fill(found):
        name, operator, rest = found.groups()
        return variables[name] if operator == "?" else variables.get(name, rest)

    text = re.sub(r"\$\{(\w+):([-?])([^}]*)\}", fill, (DEPLOY / "compose.yaml").read_text())
    return yaml.safe_load(text)["services"]


def test_ports_are_published_on_loopback_and_no_secret_has_a_default():
    found = services(POSTGRES_PASSWORD="chosen", PLAIT_TOKEN="chosen").values()
    assert {port.split(":")[0] for service in found for port in service.get("ports", ())} == {HOST}
    assert not re.search(r"(PASSWORD|TOKEN|KEY):-", (DEPLOY / "compose.yaml").read_text())
    settings = [setting for service in found for setting in service["environment"].items()]
    assert {value for name, value in settings if re.search("PASSWORD|TOKEN|KEY", name)} == {"chosen", None}


async def test_its_server_and_workers_finish_a_run_through_a_sigterm(
    site_at, postgres_url, temporal_address, tmp_path
):
    stack, trace, queue = site_at(postgres_url, pipeline.root_agent).stack, tmp_path / "trace", new_id()
    found = services(POSTGRES_PASSWORD=PASSWORD, PLAIT_TOKEN="chosen", AGENT=pipeline.__file__)

    def start(name, *options, **how):
        env = {"TRACE": str(trace), "PLAIT_TASK_QUEUE": queue}
        for variable, value in found[name]["environment"].items():
            if value:
                value = value.replace("@postgres/plait", postgres_url[postgres_url.index("@") :])
                env[variable] = value.replace("temporal:7233", temporal_address)
        return stack.enter_context(Plait(*found[name]["command"], *options, env=env, **how))

    server, old = start("server", "--host", HOST, "--port", 0), start("worker", forked=False)
    url = await server.says(r"http://\S+(?=\n)")
    await old.ready()
    async with Client(url, headers={"Authorization": "Bearer chosen"}) as client:
        client.timeout = 120
        replying = asyncio.create_task(client.say("hold"))
        await until(lambda: len(traced(trace)) == 2)
        old.process.terminate()
        await old.says("Stopping")
        new = start("worker")
        trace.with_suffix(".go").touch()
        assert await old.exit_status() == 0
        assert (await replying).json()["text"] == "hold"
    assert [(node, int(pid)) for _, _, node, pid in traced(trace)] == [
        *((node, old.pid) for node in "ab"),
        *((node, new.pid) for node in "cd"),
    ]
    server.process.terminate()
    assert await server.exit_status() == 0
    assert "Traceback" not in server.log + old.log
