"""How `plait worker` and a client reach Temporal, and what they say when they can't."""

import asyncio
from dataclasses import replace
from datetime import timedelta

import pytest
from temporalio.api.workflowservice.v1 import RegisterNamespaceRequest
from temporalio.client import Client

from plait.errors import InvalidArgument
from plait.events import new_id
from plait.workers import Fleet, TemporalConfig, Unavailable
from tests.server.test_command import collector  # noqa: F401
from tests.support.graphs import IDS
from tests.support.servers import HOST, PASSWORD, free_port
from tests.support.waiting import until
from tests.workers import pipeline, processes, tls
from tests.workers.pipeline import traced


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    tls.make_certificates(folder)
    return folder


@pytest.fixture
def site(site_of):
    return site_of(pipeline.root_agent)


async def test_a_worker_takes_its_namespace_concurrency_key_and_certificates(site, pems, tmp_path):
    namespace, trace = f"team-{new_id()}", tmp_path / "trace"
    request = RegisterNamespaceRequest(namespace=namespace, workflow_execution_retention_period=timedelta(1))
    await (await Client.connect(site.config.address)).workflow_service.register_namespace(request)
    keyed = await site.stack.enter_async_context(tls.front(site.config.address, pems))
    mutual = await site.stack.enter_async_context(tls.front(site.config.address, pems, mutual=True))
    options = [
        *["--namespace", namespace, "--concurrency", 1, "--tls-server-name", tls.SERVER_NAME],
        *["--tls-ca", pems / "ca.pem", "--tls-cert", pems / "client.pem", "--tls-key", pems / "client.key"],
    ]
    env = {"TRACE": str(trace), "STEP_SECONDS": "0.05"}
    worker = processes.worker(
        pipeline.__file__, site.url, replace(site.config, address=mutual), *options, env=env
    )
    await site.stack.enter_context(worker).ready()

    secure = {"tls_ca": pems / "ca.pem", "tls_server_name": tls.SERVER_NAME, "api_key": tls.API_KEY}
    fleet = Fleet(site.runner(), replace(site.config, address=keyed, namespace=namespace, **secure))
    runs = await asyncio.gather(*(fleet.send(id, user_id="u", session_id=id) for id in "xy"))
    assert [(await run.result()).text for run in runs] == ["x", "y"]
    assert "".join(line[0] for line in traced(trace)) in ("xxxxyyyy", "yyyyxxxx")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"api_key": "wrong-key"}, "refused access"),
        ({"tls_ca": None}, "can't be reached.*UnknownIssuer"),
        ({"tls_server_name": "other.test"}, "can't be reached.*NotValidForName"),
    ],
)
async def test_a_wrong_key_or_an_untrusted_server_is_refused(site, pems, change, reason):
    async with tls.front(site.config.address, pems) as address:
        config = TemporalConfig(
            address, api_key=tls.API_KEY, tls_ca=pems / "ca.pem", tls_server_name=tls.SERVER_NAME
        )
        config = replace(config, **change)
        with pytest.raises(Unavailable, match=reason) as refused:
            await Fleet(site.runner(), config).send("hi", **IDS)
    assert config.api_key not in f"{refused.value} {config}"
    assert await site.session() is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_certificate_saved_on_windows_works(site, pems, tmp_path, encoding):
    (tmp_path / "ca.pem").write_text((pems / "ca.pem").read_text(), encoding, newline="\r\n")
    async with tls.front(site.config.address, pems) as address:
        secure = {"api_key": tls.API_KEY, "tls_ca": tmp_path / "ca.pem", "tls_server_name": tls.SERVER_NAME}
        await Fleet(site.runner(), replace(site.config, address=address, **secure)).send("hi", **IDS)
    assert len(await site.records("i/")) == 1


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"address": f"http://{HOST}:7233"}, "HOST:PORT"),
        ({"address": HOST}, "HOST:PORT"),
        ({"task_queue": " "}, "task queue must be"),
        ({"api_key": "two words"}, "API key must be"),
        ({"tls_cert": __file__}, "go together"),
        ({"tls_ca": __file__}, "not in PEM format"),
        ({"tls_ca": f"{__file__}.missing"}, "can't be read"),
    ],
)
async def test_settings_that_can_not_work_are_refused_before_connecting(site, options, reason):
    with pytest.raises(InvalidArgument, match=reason):
        Fleet(site.runner(), replace(site.config, **options))


async def test_a_worker_that_can_not_start_exits_with_the_cause(site, pems):
    nobody = f"{HOST}:{free_port()}"
    keyed = await site.stack.enter_async_context(tls.front(site.config.address, pems))
    secure = ["--tls-ca", pems / "ca.pem", "--tls-server-name", tls.SERVER_NAME]
    cases = {
        f"Temporal at {nobody} can't be reached": ["--temporal", nobody],
        f"{nobody}/plait can't be reached": [
            "--db",
            f"postgresql://plait:{PASSWORD}@{nobody}/plait?timeout=0.2",
        ],
        "has no namespace 'nope'": ["--namespace", "nope", "--temporal", keyed, *secure],
        "concurrency must be": ["--concurrency", 0],
    }
    for reason, options in cases.items():
        env = {"TEMPORAL_API_KEY": tls.API_KEY} if keyed in options else {}
        with processes.worker(pipeline.__file__, site.url, site.config, *options, env=env) as worker:
            assert await worker.exit_status() == 1
            assert reason in worker.log
            assert not any(word in worker.log for word in ("Traceback", PASSWORD, tls.API_KEY))


async def test_a_second_signal_stops_a_draining_worker_at_once(site, tmp_path):
    trace = tmp_path / "trace"
    options = "--drain-seconds", 600
    with processes.worker(
        pipeline.__file__, site.url, site.config, *options, env={"TRACE": str(trace)}
    ) as worker:
        await site.send("hold")
        await until(lambda: len(traced(trace)) == 2)
        worker.process.terminate()
        await worker.says("Stopping")
        worker.process.terminate()
        assert await worker.exit_status() == -15


async def test_a_worker_exports_spans_without_text_when_an_endpoint_is_set(site, tmp_path, collector):  # noqa: F811
    env = {
        "TRACE": str(tmp_path / "trace"),
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"http://{HOST}:{collector.server_port}/v1/traces",
        "OTEL_BSP_SCHEDULE_DELAY": "50",
    }
    with processes.worker(pipeline.__file__, site.url, site.config, env=env):
        await site.run("confidential")
        await until(lambda: b"invoke_agent app" in collector.received)
    assert b"confidential" not in collector.received
