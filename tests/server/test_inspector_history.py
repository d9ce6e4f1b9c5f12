"""Long sessions, their state, their forks, and finding one among many."""

import json
import re
from datetime import date
from urllib.parse import urlsplit

import pytest
from playwright.async_api import expect

from plait.graph import State
from tests.server.harness import echo
from tests.support.graphs import chain

pytestmark = pytest.mark.asyncio(loop_scope="module")


class Orders(State):
    order: dict
    tags: set[str]


async def test_long_session_opens_at_its_end_and_any_turn_is_a_few_reads_away(visitor, start):
    page, client, requests = visitor.page, await start(chain(echo)), []
    for number in range(1, 151):
        await client.runner.run(f"m{number}.", user_id="u", session_id="s")
    page.on("request", listener := lambda request: requests.append(request))
    await visitor.open(client, tab="state")
    await expect(visitor.chat.get_by_text("You said m150.")).to_be_in_viewport()
    await visitor.sees("You said m150.", visitor.details)

    await visitor.press("First turn")
    await visitor.sees("You said m1.", visitor.details)
    await visitor.press("Later turn")
    await visitor.sees("You said m2.", visitor.details)
    await expect(visitor.details.get_by_role("list", name="Steps").get_by_role("button")).to_contain_text(
        ["echo", "m2."]
    )
    await visitor.details.get_by_role("slider").fill("499")
    await visitor.sees("You said m125.", visitor.details)
    page.remove_listener("request", listener)
    streams = [each for each in requests if "last-event-id" in each.headers]
    assert [each.headers["last-event-id"] for each in streams] == ["600"]
    assert not [each for each in requests if re.search(r"/history$|/steps/", urlsplit(each.url).path)]

    await visitor.details.get_by_text("The values before this step").click()
    await visitor.sees("You said m124.", visitor.details)
    await visitor.press("State", visitor.details.get_by_role("group", name="Show"))
    await visitor.details.get_by_text("All 125 items of messages").click()
    await visitor.details.get_by_text("From item 100").click()
    await visitor.sees("m101.", visitor.details)

    earlier = page.get_by_role("button", name="Show earlier messages")
    said = visitor.chat.locator('[data-kind="user"]')
    while await earlier.is_visible():
        count = await said.count()
        await earlier.press("Enter")
        await expect(said).not_to_have_count(count)
    await expect(said).to_have_text([f"User: m{number}." for number in range(1, 151)])
    await expect(page.get_by_role("log")).to_be_focused()
    await visitor.sees("Turn 125 of 150", visitor.details.locator("#state"))


async def test_fork_sends_only_the_edit_and_shows_it_with_its_source(visitor, start):
    day = date(2026, 1, 2)

    async def take(state):
        return {"order": {"day": day, "weight": 1.0, "note": "old", "gone": 1, "a": ["x", day], "b": [day]}}

    async def ship(state):
        return {"last_response": f"Shipped {state['order']['note']}."}

    page, client = visitor.page, await start(chain(take, ship, schema=Orders))
    box = page.get_by_role("textbox", name="Message")
    await client.say()
    await visitor.open(client, tab="state")
    await visitor.details.get_by_role("button", name="take").click()
    await page.get_by_role("button", name="Fork from here").press("Enter")
    editor = page.get_by_role("dialog").get_by_role("textbox")
    order = (state := json.loads(await editor.input_value()))["order"]
    del order["gone"], order["a"][0]
    order["note"] = "new"
    order["b"].append("y")
    await editor.fill(json.dumps(state))
    await page.get_by_role("button", name="Fork", exact=True).press("Enter")
    await visitor.sees_status("forked")
    await expect(box).to_be_focused()
    await expect(visitor.chat.locator(".forked")).to_contain_text(
        re.compile(r"Forked from\s*s\s*at step 2.*order\.note\s*old\s*new")
    )
    id = await visitor.chat.get_by_title("Session", exact=True).inner_text()
    fork = await client.runner.session_service.get_session(app_name="app", user_id="u", session_id=id)
    wanted = {"day": day, "weight": 1.0, "note": "new", "a": [day], "b": [day, "y"]}
    assert repr(dict(fork.state["order"])) == repr(wanted)
    await visitor.press("Resume")
    await visitor.sees("Shipped new.")

    await visitor.press("s", visitor.chat)
    await visitor.sees("Shipped old.", visitor.details)
    await visitor.press("Fork from here")
    await visitor.press("Fork")
    await visitor.sees("This fork is at the end of its turn.")
    await expect(page.get_by_role("button", name="Resume")).to_have_count(0)

    await page.get_by_role("button", name="Delete this session").press("Enter")
    await page.get_by_role("button", name="Delete", exact=True).press("Enter")
    await visitor.sees("New session")
    await expect(box).to_be_focused()


async def test_fork_that_edits_a_set_can_replace_it_whole(visitor, start):
    async def tag(state):
        return {"tags": {"red"}}

    client = await start(chain(tag, echo, schema=Orders))
    await client.say()
    await visitor.open(client, tab="state")
    await visitor.press("Fork from here")
    await visitor.page.get_by_role("dialog").get_by_role("textbox").fill('{"tags": ["blue"]}')
    visitor.expects_failed_requests("422")
    await visitor.press("Fork")
    await visitor.page.get_by_label("Replace each edited key whole").check()
    await visitor.press("Fork")
    await visitor.sees_status("forked")
    id = await visitor.chat.get_by_title("Session", exact=True).inner_text()
    fork = await client.runner.session_service.get_session(app_name="app", user_id="u", session_id=id)
    assert fork.state["tags"] == {"blue"}


async def test_sessions_are_found_by_a_part_of_their_id_or_their_users(visitor, start):
    client = await start(chain(echo))
    for user, id in [("bob", "Ticket-77"), *((f"anna-{number}", "s") for number in range(35))]:
        await client.runner.run("hi", user_id=user, session_id=id)
    await visitor.visit(f"{client.base_url}/")
    sessions = visitor.page.locator("#sessions")
    found = sessions.get_by_role("listitem")
    await sessions.get_by_role("searchbox").fill("ticket")
    await expect(found).to_contain_text(["Ticket-77"])
    await expect(found).to_have_count(1)
    await sessions.get_by_role("searchbox").fill("nna")
    await expect(found).to_have_count(30)
    await visitor.press("Show more", sessions)
    await expect(found).to_have_count(35)
