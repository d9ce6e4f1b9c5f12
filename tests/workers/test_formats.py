"""Every release must go on with `format_1`: a workflow's two histories, and a queued message. And with
`format_2`: the name and bytes of three queued messages, a signal and a schedule.

Never write those files again. The histories hold timers that fired and that were cut short, a signal
during an activity, a continuation as a new run, and an end.
"""

import gzip
import json
from dataclasses import replace
from pathlib import Path

from temporalio.client import Client, WorkflowHistory
from temporalio.worker import Replayer

from plait.middleware import Redact
from plait.runners import Caller
from plait.runtime.inbox import Inbox, Work
from plait.sessions.blobs import pack, unpack
from plait.sessions.schedule_records import schedules_key
from plait.workers import Fleet
from plait.workers.workflow import SessionWorkflow
from tests.server.harness import echo
from tests.support.graphs import IDS, App, chain
from tests.support.waiting import until
from tests.workers.sites import KEY

FORMAT_1 = Path(__file__).with_name("format_1")
FORMAT_2 = unpack((Path(__file__).with_name("format_2") / "records.msgpack").read_bytes())
LETTER = "i/000000000001/C8ySDjk4wbhuNIP8mIjG1g"
TEXT = "Sent long ago. " * 8


async def test_recorded_histories_replay():
    replayer = Replayer(workflows=[SessionWorkflow])
    continued, ended = json.loads(gzip.decompress((FORMAT_1 / "histories.json.gz").read_bytes()))
    for history in continued, ended:
        await replayer.replay_workflow(WorkflowHistory.from_json("w", history))


async def test_a_session_keeps_its_workflow_id(site_of):
    site = site_of(chain(echo))
    link = Fleet(site.runner(), replace(site.config, task_queue="plait"))._temporal
    assert link.workflow_id(KEY._replace(user_id="ü")) == "plait-XbAmmyE9xbP18Lw-etqufg"


async def post(site, **changes):
    """What another release's client does. Its payloads have a field that this release doesn't know."""
    await site.sessions.create_session(**KEY._asdict())
    letter = unpack((FORMAT_1 / "letter.msgpack").read_bytes()) | {"later": 1} | changes
    await site.sessions._storage.amend(KEY, LETTER, pack(letter))
    return await (await Client.connect(site.config.address)).start_workflow(
        "PlaitSession",
        {"app_name": "app", "user_id": "u", "session_id": "s", "heartbeat_seconds": 3, "later": 1},
        id=site.fleet._temporal.workflow_id(KEY),
        task_queue=site.config.task_queue,
        start_signal="wake",
    )


async def test_a_message_from_another_release_runs_once(site_of):
    site = site_of(chain(echo))
    workflow = await post(site)
    await site.work()
    await workflow.result()
    assert (await site.run("again", idempotency_key="order 17")).text == f"You said {TEXT}"
    assert await site.said() == [TEXT]


async def test_a_message_in_a_later_format_is_left_for_a_later_worker(site_of, caplog):
    site = site_of(chain(echo))
    await post(site, format=3)
    await site.work()
    await until(lambda: "Upgrade the worker" in caplog.text)
    assert (list(await site.records("i/")), await site.said()) == ([LETTER], [])


async def test_messages_signals_and_schedules_of_format_2_take_effect(clock):
    async def collect(state, ctx):
        paid = await ctx.wait_for("paid") if "Screened" in state["user_input"] else None
        return {"last_response": f"{state['user_input'].split()[0]} {paid}"}

    # A message that was screened is not screened again, nor refused for having skipped the middleware.
    app = App(chain(collect), middleware=[Redact("Screened")])
    storage = app.service._storage
    await app.service.create_session(**KEY._asdict())
    for name in "screened", "blocked", "signal":
        await storage.amend(KEY, *FORMAT_2[name], ("due", 0.0))
    assert [(result.status, result.text) for result in await app.runner.run_due()] == [
        ("completed", "Screened {'euros': 7}"),
        ("blocked", "Not that."),
    ]
    await app.runner.signal("paid", {}, **IDS, idempotency_key="payment 1")
    assert await storage.names(KEY, "s/") == []

    await app.runner.schedule("other", "@yearly", "hi", user_id="u")
    await storage.amend(schedules_key("app", "u"), *FORMAT_2["schedule"])
    await app.runner.unschedule("other", user_id="u")
    clock.advance(days=1)
    assert [result.text for result in await app.runner.run_due()] == ["Scheduled None"]

    await storage.amend(KEY, *FORMAT_2["answer"])
    answers = await Inbox(storage, KEY).submission_for(Work("message", FORMAT_2["answer"][0]))
    assert answers.by == Caller("mia", roles={"finance"})
