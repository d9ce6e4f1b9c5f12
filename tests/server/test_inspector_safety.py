"""The inspector shows a person only their own data, and does what they ask once, to the object that they named."""

import asyncio

import pytest
from fastapi import HTTPException
from playwright.async_api import expect

from plait.graph import State, interrupt
from plait.runners import Caller
from tests.server.harness import Gate, S, echo, payouts, refunds
from tests.server.test_held_answers import Branches
from tests.support.graphs import chain

pytestmark = pytest.mark.asyncio(loop_scope="module")

REDIRECT = HTTPException(303, headers={"Location": "/login"})
NO_TOKEN = HTTPException(401, headers={"WWW-Authenticate": "Bearer"})


async def session_ids(client):
    return {session["id"] for session in (await client.read("/v1/sessions"))["items"]}


@pytest.mark.parametrize(
    ("then", "shown"),
    [
        ("bob", "No sessions yet"),
        (None, "Sign in first."),
        (REDIRECT, "Sign in first."),
        (NO_TOKEN, "This server needs its token"),
    ],
    ids=["another user", "signed out", "redirected", "token expired"],
)
async def test_page_empties_when_its_user_is_no_longer_the_caller(visitor, start, then, shown):
    page, caller = visitor.page, ["ada"]

    async def identify():
        if isinstance(caller[0], HTTPException):
            raise caller[0]
        return caller[0]

    client = await start(chain(echo), identify=identify)
    await client.runner.run("secret plan", user_id="ada", session_id="secret-id")
    await visitor.open(client, "secret-id", "ada", tab="state")
    await visitor.sees("You said secret plan", visitor.details)
    await page.get_by_role("textbox", name="Message").fill("secret draft")
    await visitor.press("Delete this session")

    visitor.expects_failed_requests("401|403")
    caller[0] = then
    await client.runner.run("secret sequel", user_id="ada", session_id="secret-id")
    await visitor.sees(shown, page)
    await expect(page.get_by_role("textbox", name="Message", include_hidden=True)).to_have_value("")
    stored = await page.evaluate("JSON.stringify([sessionStorage, localStorage])")
    assert "secret" not in await page.content() + page.url + stored


async def test_page_empties_when_its_user_loses_a_role(visitor, start):
    caller = [Caller("fay", {"finance"})]
    client = await start(payouts(), identify=lambda: caller[0])
    await client.runner.run("approve", user_id="ada")
    await visitor.visit(f"{client.base_url}/", tab="inbox")
    await visitor.sees("Pay 40?", visitor.details)
    visitor.expects_failed_requests("404")
    caller[0] = Caller("fay")
    await visitor.sees("Nothing has run yet", visitor.details)
    await visitor.sees("Nothing is waiting", await visitor.open_tab("Inbox"))
    assert "Pay 40?" not in await visitor.page.content()


async def test_page_empties_when_a_sign_in_page_comes_in_place_of_its_data(visitor, start):
    client = await start(chain(echo))
    await client.say("secret plan")
    await visitor.open(client)
    await visitor.sees("You said secret plan")
    await visitor.page.route("**/v1/app", lambda route: route.fulfill(body="Hello", content_type="text/html"))
    await visitor.sees("Sign in first.", visitor.page)
    assert "secret" not in await visitor.page.content()
    await visitor.page.unroute("**/v1/app")


async def test_draft_outlasts_a_reload_but_is_not_shown_to_the_next_user(visitor, start):
    caller = ["ada"]
    client = await start(chain(echo), identify=lambda: caller[0])
    box = visitor.page.get_by_role("textbox", name="Message")
    await visitor.visit(f"{client.base_url}/")
    await visitor.sees_nodes("idle", "echo")
    await box.fill("secret draft")
    await visitor.page.reload()
    await expect(box).to_have_value("secret draft")

    await visitor.leave()
    caller[0] = "bob"
    await visitor.visit(f"{client.base_url}/")
    await visitor.sees_nodes("idle", "echo")
    assert await box.input_value() == ""


async def test_dialogs_act_on_the_session_that_they_name_after_back(visitor, start):
    page, client = visitor.page, await start(refunds())
    dialog = page.get_by_role("dialog")
    for id in ("kept", "named"):
        await client.say(f"this is {id}", f"/v1/users/u/sessions/{id}")
    await visitor.open(client, "kept", tab="state")

    async def confirm_after_back(ask, action):
        await page.get_by_title("Session named of u").click()
        await expect(visitor.chat.get_by_title("Session", exact=True)).to_have_text("named")
        await visitor.sees_status("paused")
        await ask()
        await expect(dialog).to_contain_text("session named of u")
        await page.go_back()
        await visitor.sees("this is kept")
        await visitor.press(action, dialog)
        await expect(dialog).to_have_count(0)

    await confirm_after_back(lambda: visitor.press("Fork from here"), "Fork")
    await visitor.sees_status("forked")
    await visitor.sees("this is named")
    await page.go_back()
    [fork] = await session_ids(client) - {"kept", "named"}

    await confirm_after_back(lambda: visitor.say("instead"), "Drop it and send")
    assert (await client.reaches("paused", "/v1/users/u/sessions/named"))["state"]["user_input"] == "instead"
    await confirm_after_back(lambda: visitor.press("Delete this session"), "Delete")
    assert await session_ids(client) == {"kept", fork}
    await visitor.sees("this is kept")


@pytest.mark.parametrize("is_new", [True, False], ids=["new session", "open session"])
async def test_message_whose_reply_was_lost_runs_once_when_sent_again(visitor, start, is_new):
    page, heard = visitor.page, []

    async def note(state):
        heard.append(state["user_input"])
        return {"last_response": f"Noted {len(heard)}."}

    async def lose_reply(route):
        await route.fetch()
        await route.abort()

    client = await start(chain(note))
    if is_new:
        await visitor.visit(f"{client.base_url}/")
    else:
        await client.say("hi")
        heard.clear()
        await visitor.open(client)
    box = page.get_by_role("textbox", name="Message")
    visitor.expects_failed_requests("net::ERR_")
    await visitor.sees_nodes("idle" if is_new else "done", "note")
    await page.route("**/runs", lose_reply, times=1)
    await visitor.say("pay")
    await visitor.sees("The server doesn't answer")
    await page.reload()
    await expect(box).to_have_value("pay")
    await box.press("Enter")
    await expect(box).to_have_value("")
    await visitor.sees_status("completed")
    assert (heard, len(await session_ids(client))) == (["pay"], 1)

    await visitor.say("pay")
    await visitor.sees("Noted 2.")


async def test_second_answer_is_taken_while_the_first_branch_works(visitor, start):
    branches = Branches()
    client = await start(branches.graph)
    await client.say()
    await visitor.open(client)
    cards = visitor.chat.locator('[data-kind="question"]')
    for index in range(3):
        await visitor.press("Send answer", cards.nth(index))
        await expect(cards.nth(index).get_by_role("button", name="Send answer")).to_have_count(0)
        await branches.began.wait()
    await expect(visitor.chat.get_by_role("alert")).to_have_count(0)
    branches.go_on.set()
    await visitor.sees_status("completed")
    assert len(branches.heard) == 3


async def test_card_that_a_colleague_answers_keeps_its_place_under_the_pointer(visitor, start):
    async def pay(state: State, writer):
        for number in range(30):
            writer.write_text(f"Line {number}", partial=False)
        for name in ("Ada", "Bob"):
            interrupt({"title": f"Pay {name}?", "options": ["approved", "rejected"]})

    page, client = visitor.page, await start(chain(pay))
    [first] = (await client.say()).json()["interrupts"]
    await visitor.open(client)
    card = visitor.chat.locator('[data-kind="question"]').first
    await card.get_by_role("button", name="Approve").hover()
    place = await card.bounding_box()

    await client.post(f"{S}/runs", json={"answers": {first["id"]: {"status": "rejected"}}, "by": "mia"})
    await expect(visitor.chat).to_contain_text("Pay Bob?")
    await expect(card).to_contain_text("mia")
    assert await card.bounding_box() == pytest.approx(place, abs=1)
    await page.mouse.move(0, 0)
    await expect(visitor.chat.get_by_role("button", name="Approve")).to_be_in_viewport()


async def test_card_shows_unseen_characters_and_closes_when_its_id_is_asked_again(visitor, start):
    accounts = ["\u202e4321", "9999"]

    async def pay(state):
        interrupt({"title": "Pay?", "account": accounts[0], "options": ["approved", "rejected"]})

    client = await start(chain(pay))
    await client.say()
    await visitor.open(client, tab="inbox")
    await visitor.sees("[U+202E]4321", visitor.details)
    await visitor.open_tab("Timeline")
    await client.post(f"{S}/cancel")
    del accounts[0]
    await client.post(f"{S}/resume")
    await visitor.sees("9999")
    inbox = await visitor.open_tab("Inbox")
    await expect(inbox.get_by_role("form")).to_contain_text(["Withdrawn", "9999"])
    await expect(inbox.get_by_role("button", name="Approve")).to_have_count(1)


async def test_nothing_that_takes_a_buttons_place_gets_its_click(visitor, start):
    page, gate = visitor.page, Gate()
    client = await start(gate.graph)
    await visitor.visit(f"{client.base_url}/")
    await visitor.say("first")
    await visitor.press("Cancel run")
    await visitor.press("Resume")
    await visitor.sees_status("running")
    # The second half of a double click.
    await page.get_by_role("button", name="Cancel run").hover()
    await page.mouse.down(click_count=2)
    await page.mouse.up(click_count=2)

    sessions = page.locator("#sessions .choice")
    await sessions.hover()
    gate.opened.set()
    await visitor.sees_status("completed")
    await client.say("second")
    await expect(sessions).to_contain_text(["first", "second"])
    await page.mouse.move(0, 0)
    await expect(sessions).to_contain_text(["second", "first"])


async def test_messages_are_queued_behind_a_run_and_a_pause_and_shown(visitor, start):
    go_on = asyncio.Event()

    async def work(state):
        if state["user_input"] == "work":
            await go_on.wait()
            interrupt({"title": "Sure?", "options": ["yes"]})

    client = await start(chain(work, echo))
    await visitor.visit(f"{client.base_url}/")
    await visitor.say("work")
    await visitor.sees_status("running")
    queue = visitor.chat.get_by_role("list", name="Queued messages").get_by_role("listitem")
    await visitor.say("second")
    await expect(queue).to_contain_text(["second"])
    go_on.set()
    await visitor.sees_status("paused")
    await visitor.say("third")
    await visitor.press("Queue the message")
    await expect(queue).to_contain_text(["second", "third"])

    await visitor.press("yes", visitor.chat)
    await expect(visitor.chat.locator('[data-kind="text"]')).to_contain_text(
        ["You said work", "You said second", "You said third"]
    )
    await expect(queue).to_have_count(0)
