import asyncio
import json
import os
import sqlite3
import time
from contextlib import closing

from examples.bike_shop import refunds
from examples.bike_shop.bank import sign
from plait.evals import replay
from plait.testing import Clock, tool_call
from tests.support.waiting import until

ASKED_ONCE = [{"order": "1042", "cents": 5900, "requests": 1}]


def order_status(number="1042"):
    with closing(sqlite3.connect("bike_shop_orders.db")) as db:
        return db.execute("SELECT status FROM orders WHERE number = ?", [number]).fetchone()[0]


async def ask_for_refund(shop, order="1042", user="customer-1"):
    call = tool_call("request_refund", number=order, reason="It arrived cracked.")
    result = await shop.say(f"Please refund order {order}.", call, "I have asked finance.", user=user)
    assert result["status"] == "completed"
    return await shop.refund_becomes("paused", order, user)


async def test_refund_is_approved_paid_once_and_confirmed_across_restarts(shop):
    await ask_for_refund(shop)
    assert await until(lambda: shop.in_sandbox("/finance")) == ["Refund €59.00 for order 1042 (helmet)?"]
    assert (order_status(), await shop.in_sandbox("/bank/refunds")) == ("refund requested", [])
    assert (await shop.say("Any news?", "Not yet."))["status"] == "completed"

    await shop.stop()
    await shop.start()
    assert (await shop.decide("approved"))["reason"] == "It arrived cracked."
    await shop.refund_becomes("waiting")
    assert order_status() == "refund approved"

    await shop.stop()
    await shop.start()
    for _ in range(2):
        assert await shop.in_sandbox("/bank/settle/1042", "POST") == {"shop_replied": 204}
    await shop.refund_becomes("completed")
    assert (order_status(), await shop.in_sandbox("/bank/refunds")) == ("refund paid", ASKED_ONCE)

    report = await replay(refunds.root_agent, await shop.record("refunds", "1042", "refund-paid.json"))
    assert report.ok, str(report)


async def test_only_finance_decides_and_never_about_their_own_order(shop):
    [interrupt] = (await ask_for_refund(shop, "1045", "finance-1"))["interrupts"]
    approval, yes = f"/refunds/v1/approvals/{interrupt['id']}", {"status": "approved"}
    for user in "customer-1", "finance-1":
        assert (await shop.call(user, approval, {"answer": yes})).status_code == 403
    own_session = "/refunds/v1/users/finance-1/sessions/1045"
    assert (
        await shop.call("finance-1", f"{own_session}/runs", {"answers": {interrupt["id"]: yes}})
    ).status_code == 403
    assert (
        await shop.call("finance-1", f"{own_session}/signals/settled", {"status": "paid"})
    ).status_code == 403
    assert (await shop.call("customer-1", "/refunds/v1/users/customer-1/sessions")).status_code == 403

    await shop.decide("rejected", "finance-2")
    await shop.refund_becomes("completed", "1045", "finance-1")
    assert (order_status("1045"), await shop.in_sandbox("/bank/refunds")) == ("refund rejected", [])


async def test_refund_of_anothers_order_is_not_begun(shop):
    reply = await shop.call(
        "finance-1", "/refunds/v1/users/finance-1/sessions/1042/runs", {"message": "Mine."}
    )
    assert (reply.json()["text"], order_status()) == ("There is nothing to refund.", "delivered")


async def test_second_request_for_an_order_does_not_reach_finance(shop):
    await ask_for_refund(shop)
    # An operator's request has no idempotency key, so it reaches the queue.
    again = {"message": "It arrived cracked.", "if_busy": "queue"}
    second, _ = await asyncio.gather(
        shop.call("operator-1", "/refunds/v1/users/customer-1/sessions/1042/runs", again),
        shop.decide("rejected"),
    )
    assert second.json()["text"] == "There is nothing to refund."
    assert (order_status(), await shop.approvals()) == ("refund rejected", [])


async def test_assistant_queues_one_request_for_an_order_however_often_it_asks(shop):
    await ask_for_refund(shop)
    # As the order looks to a second call that comes before the refund's run has marked it.
    with closing(sqlite3.connect("bike_shop_orders.db")) as db, db:
        db.execute("UPDATE orders SET status = 'delivered'")
    await ask_for_refund(shop)
    queue = await shop.call("operator-1", "/refunds/v1/users/customer-1/sessions/1042/queue")
    assert queue.json()["items"] == []


async def test_finance_is_reminded_and_then_asked_to_chase_a_silent_bank(shop):
    async def was_told(text):
        return any(notice.startswith(text) for notice in await shop.in_sandbox("/finance"))

    def reminded_an_hour_later():
        # A reminder is timed from when the notice was delivered, which a single jump could come before.
        clock.advance(hours=1)
        return was_told("Reminder: Refund €59.00")

    with Clock() as clock:
        await ask_for_refund(shop)
        await until(lambda: was_told("Refund €59.00"))
        await until(reminded_an_hour_later)
        await shop.decide("approved")
        await shop.refund_becomes("waiting")
        clock.advance(days=5, minutes=1)
        await until(lambda: was_told("Please ask the bank"))
        assert "'settled'" in (await shop.decide("paid"))["problem"]
        await shop.refund_becomes("completed")
    assert (order_status(), await shop.in_sandbox("/bank/refunds")) == ("refund paid", ASKED_ONCE)

    report = await replay(refunds.root_agent, await shop.record("refunds", "1042", "refund-bank-silent.json"))
    assert report.ok, str(report)


async def test_bank_that_refuses_is_handed_to_finance(shop, monkeypatch):
    # The shop has read its key already, so only the sandbox's bank sees this one.
    monkeypatch.setenv("SHOP_BANK_KEY", "rotated")
    await ask_for_refund(shop)
    await shop.decide("approved")
    assert "401" in (await shop.decide("failed"))["problem"]
    await shop.refund_becomes("completed")
    assert (order_status(), await shop.in_sandbox("/bank/refunds")) == ("refund failed", [])


async def test_webhook_counts_only_if_it_is_signed_fresh_and_well_formed(shop):
    async def deliver(body, secret=os.environ["SHOP_BANK_WEBHOOK_SECRET"], age=0):
        content, sent = json.dumps(body).encode(), str(int(time.time()) - age)
        headers = {"Bank-Timestamp": sent, "Bank-Signature": sign(secret, sent, content)}
        return (
            await shop.http.post(f"{shop.url}/webhooks/bank", content=content, headers=headers)
        ).status_code

    await ask_for_refund(shop)
    await shop.decide("approved")
    await shop.refund_becomes("waiting")
    paid = {"id": "event-1", "order": "1042", "status": "paid"}
    assert await deliver(paid, secret="wrong") == await deliver(paid, age=3600) == 401
    assert await deliver(paid | {"status": "maybe"}) == 422
    assert await deliver(paid | {"note": "x" * 70_000}) == 413
    assert await deliver(paid | {"order": "9999"}) == await deliver(paid | {"order": "1044"}) == 404

    assert await deliver(paid | {"status": "failed"}) == 204
    await shop.refund_becomes("completed")
    assert order_status() == "refund failed"
