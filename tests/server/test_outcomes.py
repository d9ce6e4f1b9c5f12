"""What became of an interrupt, and an approver's list at length."""

import pytest

from plait.graph import interrupt
from plait.sessions import InMemorySessionService
from plait.testing import Clock
from tests.server.harness import S, as_user, assert_refused, by_header, payouts
from tests.support.graphs import chain

MIA, FAY = as_user("mia"), as_user("fay", "finance")
IDS = {"user_id": "u", "session_id": "s"}
OURS = {"user": "u", "session": "s"}


async def test_only_its_approvers_its_user_and_an_operator_learn_who_answered(serve):
    client = await serve(payouts(), identify=by_header)
    [asked] = (await client.say("approve")).json()["interrupts"]
    at = f"/v1/approvals/{asked['id']}"
    assert (await client.get(at, headers=MIA)).json()["status"] == "open"
    assert_refused(await client.get(at, headers=as_user("eve")), 404, "not_found", "that you may see")
    [listed] = (await client.get("/v1/approvals", headers=MIA)).json()["items"]
    await client.post(at, json={"answer": {"ok": False}}, headers=FAY)
    await client.reaches("completed")

    for headers, params in [(MIA, {}), (as_user("u"), OURS), ({}, OURS)]:
        outcome = (await client.get(at, headers=headers, params=params)).json()
        assert outcome.pop("answered_at") >= listed["asked_at"]
        assert outcome == {"status": "answered", "answer": {"ok": False}, "answered_by": "fay"}
    assert_refused(await client.get(at, headers=as_user("eve")), 404, "not_found", "that you may see")
    assert_refused(await client.get(at, headers=MIA, params=OURS), 403, "forbidden", "another")
    assert_refused(await client.get(at, params={"user": "u"}), 422, "invalid", "both")
    await client.delete(S)
    assert (await client.get(at, headers=MIA)).status_code == 404


async def test_outcome_tells_a_deadline_and_a_cancel_from_an_answer_however_far_back(serve):
    async def ask(state, writer):
        interrupt("Go on?", deadline=60, default={"ok": False})
        for number in range(120):
            writer.write_text(f"Line {number}", partial=False)

    client = await serve(chain(ask))
    with Clock() as clock:
        [expired] = (await client.runner.run("hi", **IDS)).interrupts
        clock.advance(seconds=61)
        await client.runner.run_due()
        await client.reaches("completed")
    [withdrawn] = (await client.say()).json()["interrupts"]
    await client.post(f"{S}/cancel")
    outcome = await client.read(f"/v1/approvals/{expired.id}", **OURS)
    assert (outcome["status"], outcome["answer"], outcome["answered_by"]) == ("expired", {"ok": False}, None)
    assert (await client.read(f"/v1/approvals/{withdrawn['id']}", **OURS))["status"] == "withdrawn"


@pytest.mark.parametrize("seconds_apart", [0, 1])
async def test_approvers_pages_hold_each_interrupt_once_and_start_where_the_last_ended(
    serve, monkeypatch, seconds_apart
):
    service, asked, marks_read = InMemorySessionService(), [], []
    client = await serve(payouts(), service, identify=by_header)
    with Clock() as clock:
        for number in range(24):
            result = await client.runner.run("approve", user_id="u", session_id=str(number))
            asked += result.interrupts
            clock.advance(seconds=seconds_apart)
    storage = client.api.state.plait.app.storage
    marked = storage.marked

    async def counted(app_name, index, **options):
        marks, cursor = await marked(app_name, index, **options)
        marks_read.extend(marks)
        return marks, cursor

    monkeypatch.setattr(storage, "marked", counted)
    listed, query = [], {"approver": "mia", "limit": 3}
    while query.get("cursor", True):
        page = await client.read("/v1/approvals", **query)
        listed += [each["id"] for each in page["items"]]
        query["cursor"] = page["next_cursor"]
    assert listed == [each.id for each in sorted(asked, key=lambda each: (each.asked_at, each.id))]
    if seconds_apart:
        assert len(marks_read) <= 2 * len(asked)
    nan = await client.get("/v1/approvals?cursor=named:nan:x", headers=MIA)
    assert_refused(nan, 422, "invalid", "cursor")
