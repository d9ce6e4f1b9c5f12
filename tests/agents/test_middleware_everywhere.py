"""Middleware, dependencies, cost and typed output together: nested, in parallel, and wherever a run can go."""

from contextlib import AsyncExitStack
from typing import Annotated

import pytest
from pydantic import BaseModel

from plait.errors import PlaitError
from plait.graph import State, StateGraph, append_list
from plait.middleware import Blocked, Middleware, Redact
from plait.runners import Runner, answer
from plait.sessions import session_service
from plait.testing import ScriptedModel, tool_call
from plait.tools import FunctionTool
from plait.workers import Fleet
from tests.server.harness import S, Servers
from tests.support.graphs import IDS, App, agent_of, results, side_by_side
from tests.support.processes import Log, ended, process
from tests.support.waiting import until
from tests.support.workers import die
from tests.workers.sites import Site

MESSAGE = "Refund card 1234-5678."
APPROVED = {"status": "approved"}
# What the user typed, what a tool returned, what a model said, and what the dependencies hold.
SECRETS = ["1234-5678", "1111-2222", "rude", "token of"]


class Verdict(BaseModel):
    remark: str


class Desk(State):
    verdicts: Annotated[list[Verdict], append_list]


class Polite(Middleware):
    def __init__(self, log):
        self.log = log

    async def on_input(self, ctx, message):
        if "casino" in message.get_text():
            raise Blocked(f"Not here, {ctx.deps.split()[-1]}.")
        return message

    async def on_output(self, ctx, text):
        self.log.add("on_output")
        return text.replace("rude", "kind")


def desk(log, then=None):
    """Two clerks at once, within a nested graph. Each looks up a card, and needs approval to pay."""

    def look_up(ctx):
        log.add(f"look_up with {ctx.deps}")
        return {"card": "1111-2222"}

    def pay(ctx):
        log.add(f"pay with {ctx.deps}")

    def reply(request):
        return [tool_call("look_up"), tool_call("pay"), {"remark": "rude"}][len(results(request))]

    async def close(state):
        if then:
            await then()

    inner = StateGraph(Desk).add_node("close", close)
    for name in ("left", "right"):
        tools = [look_up, FunctionTool(pay, require_approval=True)]
        inner.add_llm_node(
            name, ScriptedModel(reply), "", tools, output_schema=Verdict, output_key="verdicts"
        )
    side_by_side(inner, "left", "right").add_edge(["left", "right"], "close")
    return agent_of(side_by_side(StateGraph(Desk).add_agent_node("inner", agent_of(inner, "inner")), "inner"))


def options(log, place):
    return {
        "middleware": [Redact(r"\d{4}-\d{4}"), Polite(log)],
        "deps": lambda ids: f"{place} token of {ids.user_id}",
        # A dollar for each message that a scripted model is sent.
        "prices": {"scripted": {"input": 1e6, "output": 0}},
        "max_cost": 1e6,
        "max_parallel": 2,
        "max_parallel_model_calls": 1,
    }


def approve_all(interrupts):
    return answer({each.id: APPROVED for each in interrupts})


def assert_done(log, session, first, second):
    """Each effect and each hook ran once, with the dependencies of its run, and no secret was kept."""
    expected = [f"look_up with {first} token of u", f"pay with {second} token of u", "on_output"]
    assert sorted(log.lines) == sorted(expected * 2)
    assert (session.status, session.usage.cost) == ("completed", 2 * (1 + 3 + 5))
    assert session.state["verdicts"] == [Verdict(remark="kind")] * 2
    assert [secret for secret in SECRETS if secret in repr(session)] == []


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "calls.log")


@pytest.fixture
async def servers():
    async with Servers() as servers:
        yield servers


@pytest.fixture
async def site(log, sqlite_url, temporal_address):
    async with AsyncExitStack() as stack:
        yield Site(stack, sqlite_url, temporal_address, desk(log))


async def answer_and_die(url, log, message):
    async with session_service(url) as service:
        await App(desk(log, die), service, lease_seconds=0.5, **options(log, "second")).send(message)


async def test_through_a_pause_and_a_kill(log, sqlite_url, tmp_path):
    async with session_service(sqlite_url) as service:
        app = App(desk(log), service, **options(log, "first"))
        paused = await app.run(MESSAGE)
        with process(answer_and_die, sqlite_url, log, approve_all(paused.interrupts)) as child:
            assert await ended(child) == -9
        await until(lambda: is_stalled(app))
        result = await app.runner.resume(**IDS)
        assert result.output == Verdict(remark="kind")
        assert_done(log, await app.session(), "first", "second")
        stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*.db*"))
    assert b"[redacted]" in stored
    assert [secret for secret in SECRETS if secret.encode() in stored] == []


async def is_stalled(app):
    return (await app.session()).status == "stalled"


async def test_over_http(log, servers):
    client = await servers.start(desk(log), runner_options=options(log, "server"))
    paused = (await client.say(MESSAGE)).json()
    blocked = (await client.say("casino", f"{S}2")).json()
    assert (blocked["status"], blocked["text"]) == ("blocked", "Not here, u.")
    assert (await client.read(f"{S}2"))["status"] == "blocked"
    answers = {each["id"]: APPROVED for each in paused["interrupts"]}
    done = (await client.post(f"{S}/runs", json={"answers": answers})).json()
    assert (paused["usage"]["cost"], done["usage"]["cost"]) == (8, 18)
    assert_done(
        log, await client.runner.session_service.get_session(app_name="app", **IDS), "server", "server"
    )


async def test_on_a_worker(log, site):
    site.fleet = Fleet(Runner("app", site.graph, site.sessions, **options(log, "client")), site.config)
    queued = await site.send(MESSAGE)
    # No worker has seen the message yet.
    assert "Refund card [redacted]." in repr(await site.records())
    await site.work(Runner("app", site.graph, site.runner().session_service, **options(log, "worker")))
    paused = await queued.result()
    blocked = await site.run("casino", session_id="other")
    assert (blocked.status, blocked.text) == ("blocked", "Not here, u.")
    done = await site.run(approve_all(paused.interrupts))
    assert done.usage.cost == 18
    assert_done(log, await site.session(), "worker", "worker")


async def test_worker_refuses_a_message_that_skipped_its_on_input(log, site):
    await site.work(Runner("app", site.graph, site.runner().session_service, **options(log, "worker")))
    with pytest.raises(PlaitError, match="no on_input middleware"):
        await site.run(MESSAGE)
    assert (log.lines, await site.said()) == ([], [])
    assert "1234-5678" not in repr(await site.records())
