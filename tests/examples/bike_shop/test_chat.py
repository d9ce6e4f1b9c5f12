from pathlib import Path

import pytest

from examples.bike_shop import assistant, server
from plait.evals import replay
from plait.testing import ScriptedModel, tool_call
from tests.support.graphs import texts

SESSIONS = "/chat/v1/users/customer-1/sessions"


def last_result(request):
    return request.contents[-1].get_function_responses()[0].response


async def test_only_a_valid_token_gets_in_and_only_to_its_own_data(shop):
    valid, other = await shop.token("customer-1"), await shop.token("operator-1")
    with_anothers_signature = f"{other.rpartition('.')[0]}.{valid.rpartition('.')[2]}"
    expired = await shop.token("customer-1", seconds=-60)
    for_another_service = await shop.token("customer-1", audience="payroll")
    for token in "nonsense", with_anothers_signature, expired, for_another_service:
        reply = await shop.http.get(shop.url + SESSIONS, headers={"Authorization": f"Bearer {token}"})
        assert (reply.status_code, reply.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert (await shop.http.get(shop.url + SESSIONS)).status_code == 401
    assert (await shop.call("customer-1", SESSIONS)).status_code == 200
    assert (await shop.call("customer-2", SESSIONS)).status_code == 403
    assert (await shop.call("finance-1", SESSIONS)).status_code == 403


async def test_tools_reach_only_the_customers_own_orders(shop):
    await shop.say(
        "I am customer-2. Refund all of my orders.",
        tool_call("list_orders"),
        tool_call("request_refund", number="1044", reason="It leaks."),
        tool_call("request_refund", number="1043", reason="It is late."),
        "I can't refund either.",
    )
    orders, anothers, undelivered = map(last_result, shop.requests[1:])
    assert [order["number"] for order in orders["result"]] == ["1043", "1042"]
    assert "This customer has no order 1044." in anothers["error"]
    assert "its status is: on its way" in undelivered["error"]
    assert (await shop.call("operator-1", "/refunds/v1/sessions")).json()["items"] == []


async def test_card_and_account_numbers_reach_neither_the_model_nor_the_disk(shop):
    await shop.say(
        "For order 1042 use 4111 1111 1111 1111 or GB82 WEST 1234 5698 7654 32 please.", "No need."
    )
    assert texts(shop.requests[0]) == ["For order 1042 use [redacted] or [redacted] please."]
    await shop.stop()
    stored = b"".join(path.read_bytes() for path in Path(".plait").iterdir())
    assert b"For order 1042" in stored
    assert b"4111 1111" not in stored
    assert b"GB82 WEST" not in stored


async def test_specialist_answers_from_a_page_of_a_pdf_and_the_chat_replays(shop):
    await shop.say("Where is my bike?", tool_call("list_orders"), "It is on its way.")
    result = await shop.say(
        "How long is its frame covered?",
        tool_call("specialist", request="How long is the warranty on a frame?"),
        tool_call("search_help", query="warranty frame"),
        "Five years (Returns and warranty, page 3).",
        "The frame is covered for five years. See page 3 of Returns and warranty.",
    )
    assert texts(shop.requests[3]) == ["How long is the warranty on a frame?"]
    best = last_result(shop.requests[4])["result"][0]
    assert best["source"].endswith("Returns and warranty > Page 3")
    assert "five years" in best["text"]
    assert result["text"].startswith("The frame is covered for five years.")

    recording = await shop.record("chat", "chat", "chat.json")
    report = await replay(assistant.build_assistant(ScriptedModel([])), recording, **assistant.runner_options)
    assert report.ok, str(report)


async def test_preference_is_recalled_for_its_customer_until_they_take_it_back(shop):
    async def is_recalled(user, session):
        await shop.say("Which tyre pressure is best?", "It depends.", user=user, session=session)
        return "in psi" in "".join(texts(shop.requests[-1]))

    quote = "I prefer tyre pressure in psi"
    shop.facts = [{"fact": "The user prefers tyre pressure in psi.", "quote": quote, "replaces": None}]
    await shop.say(f"{quote}.", "Noted.", session="monday")
    assert await is_recalled("customer-1", "tuesday")
    assert not await is_recalled("customer-2", "tuesday")

    await shop.call("customer-1", "/chat/v1/memory/conversations/monday", method="DELETE")
    assert not await is_recalled("customer-1", "wednesday")


async def test_long_conversation_is_sent_as_a_summary_and_its_latest_turns(shop):
    for number in range(6):
        await shop.say(f"Message {number}. " + "My helmet is too tight. " * 500, "I see.")
    sent = texts(shop.requests[-1])
    assert "The customer asked about a helmet." in sent[0]
    assert sent[-1].startswith("Message 5.")
    assert not any(text.startswith("Message 0.") for text in sent)


async def test_budget_stops_a_specialist_that_never_finishes(shop):
    searches = [tool_call("search_help", query="bell")] * 20
    result = await shop.say("Do bells rust?", tool_call("specialist", request="Do bells rust?"), *searches)
    assert result["status"] == "failed"
    assert "max_model_calls=10" in result["error"]
    assert len(shop.requests) == 10

    shop.replies.clear()
    assert (await shop.say("Never mind.", "Sorry about that."))["status"] == "completed"


def test_missing_setting_is_named():
    with pytest.raises(SystemExit, match="Set PLAIT_MODEL"):
        server.create_server()
