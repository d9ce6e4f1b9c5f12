"""The inspector in Chromium. The tests share a server and a tab, and each is a user of its own."""

import re
from pathlib import Path
from urllib.parse import quote

import pytest
import pytest_asyncio
from fastapi import FastAPI
from playwright.async_api import expect

from plait.graph import State, StateGraph, interrupt
from plait.middleware import Blocked, Middleware
from plait.runners import Caller
from plait.server import OPERATOR
from plait.testing import ScriptedModel
from tests.server.harness import Gate, Servers, payouts, refunds
from tests.server.inspector_browser import PlaitServe
from tests.support.graphs import agent_of, link

pytestmark = pytest.mark.asyncio(loop_scope="module")

APP = Path(__file__).with_name("inspector_app.py")
MARKUP = '<img src=x onerror="document.title=`hacked`"><b id=injected>bold</b>'


@pytest.fixture(scope="module")
def server(tab):
    with PlaitServe(APP) as server:
        yield server


@pytest_asyncio.fixture(loop_scope="module")
async def person(visitor, server):
    await visitor.visit(server.url)
    return visitor


def memories(server, user, agent):
    return [
        entry["content"] for entry in server.call(f"memory/entries?user={quote(user)}&agent={agent}")["items"]
    ]


def card_of(person, inbox):
    return inbox.get_by_role("listitem").filter(has_text=person.user)


async def test_person_approves_a_refund_across_a_crash_and_finds_the_memory(person, server):
    page = person.page
    await person.sees_nodes("idle", "triage", "refund")
    await person.say("refund order A-17")
    await person.sees("Run issue_refund?")
    await person.sees_nodes("done", "triage")
    await person.sees_nodes("waiting", "refund")
    await expect(page.locator(".edge.taken")).to_have_count(2)
    await expect(page.locator('.edge.taken[data-source="triage"]')).to_have_attribute("data-target", "refund")

    person.expects_failed_requests("net::ERR_")
    server.kill()
    banner = page.locator("#banner")
    await person.sees("The server doesn't answer", banner)
    await person.press("Approve", person.chat)
    await person.sees("The server doesn't answer")
    server.start()
    await expect(banner).to_be_empty()

    await person.press("Approve", card_of(person, await person.open_tab("Inbox")))
    await person.sees("Your refund is on its way.")
    await person.sees_nodes("done", "refund")
    await person.sees("Answered: approved", card_of(person, person.details))
    await person.sees("Order A-17 was refunded 42 euros.", await person.open_tab("Memory"))

    await person.sees_status("completed")
    live = await person.chat.get_by_role("log").inner_text()
    assert [live.count(text) for text in ("lookup_order", "Run issue_refund?", "on its way")] == [1, 1, 1]
    await page.reload()
    await expect(person.chat.get_by_role("log")).to_have_text(live, use_inner_text=True)


async def test_reply_streams_while_its_node_is_lit_and_can_be_cancelled(person):
    await person.say("slow")
    await expect(person.chat.locator(".streaming")).to_contain_text("This will take forever")
    await person.sees_nodes("running", "slow")
    clock = person.details.locator(".toolbar .figure")
    await expect(clock).not_to_have_text(await clock.inner_text())
    await person.press("Cancel run")
    await person.sees_status("cancelled")
    await person.sees_nodes("stopped", "slow")
    await person.sees("cut short")

    await person.say("debate")
    await person.sees_status("completed")
    for author, text in [
        ("pro", "Tea is calm and cheap and warm."),
        ("con", "Coffee is quick and strong and bitter."),
    ]:
        await expect(person.chat.get_by_role("listitem").filter(has_text=text).first).to_contain_text(author)
    await person.sees_nodes("idle", "slow")
    await person.press("Earlier turn")
    await person.sees_nodes("stopped", "slow")


async def test_nested_graph_lights_up_and_folds(person):
    await person.say("research")
    await person.sees_nodes("waiting", "research", "research/review")
    await person.sees_nodes("done", "research/plan", "research/search")
    await person.sees_nodes("idle", "research/write")
    await expect(person.node("research/search")).to_contain_text("×3")
    await person.press("publish", person.chat)
    await person.sees("Three sources agree.")
    await person.sees_nodes("done", "research", "research/review", "research/write")

    await person.press("Nodes of research")
    await expect(person.node("research/plan")).to_have_count(0)
    await person.sees_nodes("done", "research")


async def test_timeline_shows_time_tokens_prompt_and_an_edited_tool_call(person):
    await person.say("refund please")
    await person.chat.get_by_text("Edit the call").click()
    await person.chat.get_by_label("amount").fill("30")
    await person.press("Approve", person.chat)
    await person.sees_status("completed")

    timeline = await person.open_tab("Timeline")
    # A scripted model counts a token for each message sent, 1 + 3 + 5 + 7, and for each of the reply's 6 words.
    await expect(
        timeline.get_by_role("button", name=re.compile(r"^refund 22 tok .*\d m?s done"))
    ).to_be_visible()
    await timeline.get_by_role("button", name="scripted").first.click()
    await expect(timeline.get_by_role("definition")).to_contain_text(
        ["You handle refunds.", "refund please", "lookup_order"]
    )
    await person.chat.get_by_role("button", name="issue_refund").click()
    await expect(timeline.get_by_role("definition")).to_contain_text(
        [re.compile(r"amount\s*30"), re.compile(r"refunded\s*30")]
    )


async def test_failure_shows_its_cause_and_can_be_resumed(person):
    await person.say("flaky")
    await person.sees_nodes("failed", "flaky")
    await person.sees("the warehouse is offline")
    await person.sees("the warehouse is offline", person.details)
    await person.press("Resume")
    await person.sees("The warehouse is back.")
    await person.sees_nodes("done", "flaky")


async def test_state_shows_each_change_and_forks_with_an_edit(person, server):
    page = person.page
    await person.say("greet")
    await person.sees("Hello, in a plain tone.")
    state = await person.open_tab("State")
    await expect(state.locator("ins").filter(has_text="Hello, in a plain tone.").first).to_be_visible()
    await state.get_by_role("button", name="triage").click()
    await expect(state.get_by_role("listitem").filter(has_text="tone").locator("ins")).to_have_text("plain")

    await person.press("Fork from here")
    editor = page.get_by_role("dialog").get_by_role("textbox")
    person.expects_failed_requests("422")
    for bad, why in [("{", "not valid JSON"), ('{"tone": 3}', "'tone' doesn't fit its type")]:
        await editor.fill(bad)
        await person.press("Fork")
        await person.sees(why, page.get_by_role("dialog"))
    await editor.fill('{"tone": "warm"}')
    await person.press("Fork")
    await person.sees_status("forked")
    await person.press("Resume")
    await person.sees("Hello, in a warm tone.")

    await person.press("Delete this session")
    await person.press("Delete")
    await person.sees("New session")
    [original] = server.call(f"users/{person.user}/sessions")["items"]
    assert server.call(f"users/{person.user}/sessions/{original['id']}")["state"]["tone"] == "plain"


async def test_inbox_has_a_form_for_a_schema_and_for_none(visitor, server):
    sessions = f"users/{visitor.user}/sessions"
    for message in ("ship", "ask"):
        server.call(f"{sessions}/{message}/runs", {"message": message})
    await visitor.visit(server.url)
    cards = card_of(visitor, await visitor.open_tab("Inbox"))

    ship = cards.filter(has_text="Where to?")
    await ship.get_by_label("street").fill("Elm Road 4")
    await ship.get_by_label("parcels").fill("12")
    await visitor.press("Send answer", ship)
    await expect(ship.locator("input:invalid")).to_have_value("12")
    await ship.get_by_label("parcels").fill("2")
    await ship.get_by_label("speed").select_option("express")
    await ship.get_by_label("insured").check()
    await visitor.press("Send answer", ship)
    await visitor.press("Clear answered")
    await expect(ship).to_have_count(0)

    await cards.get_by_role("button", name=visitor.user).click()
    await cards.get_by_role("textbox").fill('{"id": 12345678901234567891}')
    await visitor.press("Send answer", cards)
    await visitor.sees("Heard: {'id': 12345678901234567891}")
    await visitor.page.get_by_title(f"Session ship of {visitor.user}").click()
    await visitor.sees("Shipping(street='Elm Road 4', parcels=2, speed='express', insured=True)")


async def test_new_message_drops_a_paused_turn_only_when_confirmed(person):
    await person.say("ask")
    await person.sees_status("paused")
    await person.say("greet")
    await person.press("Cancel")
    await expect(person.page.get_by_role("textbox", name="Message")).to_have_value("greet")
    await person.press("Send")
    await person.press("Drop it and send")
    await person.sees("Hello, in a plain tone.")
    await person.sees("withdrawn")


async def test_memory_is_browsed_by_owner_searched_edited_and_deleted(person, server):
    user = person.user
    for owner, agent, content in [
        (user, "barista", "Likes green tea."),
        (user, "barista", "Pays by card."),
        (user, "tailor", "Wears size 40."),
        ("another", "barista", "Likes black tea."),
    ]:
        server.call(f"memory/entries?user={owner}&agent={agent}", {"content": content})
    memory = await person.open_tab("Memory")
    entries = memory.get_by_role("list", name="Memories").get_by_role("listitem")
    await expect(entries).to_have_text([re.compile("Pays by card"), re.compile("Likes green tea")])
    await memory.get_by_role("searchbox", name="Search memory").fill("tea")
    await expect(entries).to_have_text([re.compile("Likes green tea")])

    await person.press("Edit this memory")
    await entries.get_by_role("textbox").fill("Likes mint tea.")
    await person.press("Save")
    await person.sees("Likes mint tea.", entries.locator(".text"))
    assert sorted(memories(server, user, "barista")) == ["Likes mint tea.", "Pays by card."]

    await memory.get_by_role("searchbox", name="Search memory").fill("")
    await memory.get_by_role("button", name="tailor").click()
    await expect(entries).to_have_text([re.compile("Wears size 40")])
    await person.press("Delete this memory")
    await person.press("Delete")
    await expect(entries).to_have_count(0)
    assert memories(server, user, "tailor") == []

    await memory.get_by_role("searchbox", name="Filter by user").fill("another")
    await memory.get_by_title("User another, private to barista").click()
    await expect(entries).to_have_text([re.compile("Likes black tea")])


async def test_markup_is_shown_as_text_everywhere(visitor, server):
    page, person = visitor.page, visitor
    person.user = "<b id=injected>a/b?#%</b>"
    await person.visit(server.url)

    async def shows_markup(*places):
        for place in places:
            await expect(place).to_contain_text(MARKUP)
        await expect(page.locator('#injected, img[src="x"], i')).to_have_count(0)

    def item(kind):
        return person.chat.locator(f'[data-kind="{kind}"]').first

    await person.say(f"markup {MARKUP}")
    await person.sees_nodes("waiting", "<i>confirm")
    await shows_markup(
        item("user"), item("text"), item("question"), person.node("<i>confirm"), page.locator("#sessions")
    )
    for row in ("scripted", "quote", "<i>confirm"):
        await person.details.get_by_role("button", name=row).first.click()
        await shows_markup(person.details.locator(".span").filter(has_text=row).first)
    for tab in ("State", "Memory", "Inbox"):
        panel = await person.open_tab(tab)
        if tab == "State":
            await panel.get_by_role("button", name="“markup").click()
        await shows_markup(panel)
    await person.press(MARKUP, card_of(person, panel))
    await shows_markup(item("error"))


async def test_keyboard_alone_sends_approves_and_inspects(person):
    page, keys = person.page, person.page.keyboard
    box = page.get_by_role("textbox", name="Message")
    await expect(box).to_be_focused()
    await keys.type("refund")
    await keys.press("Enter")
    await person.tab_to(person.chat.get_by_role("button", name="Approve"), "Shift+Tab")
    await keys.press("Enter")
    await expect(page.get_by_role("status")).to_contain_text("Your refund is on its way.")
    await expect(box).to_be_focused()

    await person.tab_to(page.get_by_role("button", name="triage, done"))
    await keys.press("Enter")
    await expect(person.details.get_by_role("button", name="triage")).to_have_attribute(
        "aria-expanded", "true"
    )
    await person.tab_to(page.get_by_role("tab", name="Timeline"))
    await keys.press("End")
    await keys.press("ArrowLeft")
    await person.tab_to(page.get_by_role("button", name="Edit this memory"))
    await keys.press("Enter")
    await expect(page.get_by_role("textbox", name="Memory")).to_be_focused()
    await keys.press("Escape")
    await expect(page.get_by_role("button", name="Edit this memory")).to_be_focused()


async def test_narrow_window_shows_one_panel_at_a_time_in_either_theme(person):
    page = person.page
    await page.set_viewport_size({"width": 360, "height": 700})
    await person.say("ship " + "x" * 300)
    await person.sees("Where to?")
    for view in ("sessions", "graph", "details", "chat"):
        await page.locator("#views").get_by_role("button", name=view).click()
        await expect(page.locator("main :is(nav, section):visible")).to_have_id(view)
        assert (await page.locator(f"#{view}").bounding_box())["width"] == 360
        spills = "all => all.filter(one => one.scrollWidth > one.clientWidth).map(one => one.outerHTML)"
        assert await page.locator("body, .scroll, .toolbar").evaluate_all(spills) == []

    light, dark = "rgb(255, 255, 255)", "rgb(24, 25, 31)"
    await expect(person.chat).to_have_css("background-color", light)
    await page.emulate_media(color_scheme="dark")
    await expect(person.chat).to_have_css("background-color", dark)
    await person.press("Switch between light and dark")
    await page.reload()
    await expect(page.locator("html")).to_have_attribute("data-theme", "light")
    await expect(person.chat).to_have_css("background-color", light)
    await person.press("Switch between light and dark")
    await expect(person.chat).to_have_css("background-color", dark)


async def test_long_session_draws_only_its_end_until_asked(visitor, server):
    server.call(f"users/{visitor.user}/sessions/long/runs", {"message": "count"})
    await visitor.visit(server.url)
    await visitor.page.get_by_title(f"Session long of {visitor.user}").click()
    await expect(visitor.chat.get_by_text("Line 9.39")).to_be_in_viewport()
    await expect(visitor.chat.get_by_role("listitem")).to_have_count(120)
    await visitor.press("Show earlier messages")
    await expect(visitor.chat.get_by_role("listitem")).to_have_count(240)


async def test_new_question_goes_last_in_the_inbox(visitor, server):
    runs = f"users/{visitor.user}/sessions/{{}}/runs"
    server.call(runs.format("first"), {"message": "ship"})
    await visitor.visit(server.url)
    titles = card_of(visitor, await visitor.open_tab("Inbox")).get_by_role("heading")
    await expect(titles).to_have_text(["Where to?"])
    await visitor.say("ask")
    await expect(titles).to_have_text(["Where to?", "Anything to add?"])


class Essay(State):
    drafts: int


def essay():
    async def draft(state):
        return {"drafts": state.get("drafts", 0) + 1}

    async def skip(state):
        pass

    async def sign(state):
        interrupt({"question": "Sign?", "options": ["yes"]})

    graph = StateGraph(Essay).add_node("draft", draft).add_node("left", sign).add_node("right", sign)
    graph.add_node("constructor", skip).add_node("unused", skip).set_entry_point("draft")
    graph.add_conditional_edges(
        "draft", lambda state: state["drafts"] == 3, {False: "draft", True: "constructor"}
    )
    return graph.add_conditional_edges("constructor", lambda _: ["left", "right"])


async def test_loops_open_routes_and_parallel_questions_are_drawn(visitor):
    async with Servers() as servers:
        client = await servers.start(essay())
        await visitor.visit(str(client.base_url))
        await visitor.say("hi")
        await visitor.sees_nodes("waiting", "left", "right")
        await expect(visitor.node("draft")).to_contain_text("×3")
        untaken = visitor.page.locator('.edge:not(.taken):not([data-target="__end__"])')
        await expect(untaken).to_have_attribute("data-target", "unused")

        await visitor.press("yes", visitor.chat.get_by_role("form").filter(has_text="left"))
        await visitor.sees_nodes("done", "left")
        await visitor.sees_nodes("waiting", "right")
        await visitor.press("yes", visitor.chat.get_by_role("form").filter(has_text="right"))
        await visitor.sees_status("completed")
        await visitor.leave()


def under_a_prefix(api):
    app = FastAPI()
    app.mount("/team/agents", api)
    return app


async def test_mounted_app_asks_for_its_token_once(visitor):
    page = visitor.page
    async with Servers() as servers:
        client = await servers.start(refunds(), around=under_a_prefix, token="sesame")
        visitor.expects_failed_requests("401")
        await visitor.visit(f"{client.base_url}/team/agents")
        await page.get_by_label("Token", exact=True).fill("wrong")
        await visitor.press("Continue")
        await visitor.sees("doesn't accept this token", page.get_by_role("dialog"))
        await page.get_by_label("Token", exact=True).fill("sesame")
        await visitor.press("Continue")
        await expect(page.get_by_role("dialog")).to_have_count(0)
        await visitor.say("hi")
        await visitor.sees("Refund 40?")

        await page.reload()
        await visitor.chat.get_by_label("Answer (JSON)").fill('{"ok": true}')
        await visitor.press("Send answer", visitor.chat)
        await visitor.sees("Refunded 40.")
        await visitor.sees("This app has no memory", await visitor.open_tab("Memory"))
        assert "sesame" not in page.url
        await visitor.leave()


async def test_signed_in_user_acts_as_themselves_and_cannot_fork(visitor):
    async with Servers() as servers:
        client = await servers.start(refunds(), identify=lambda: "ada")
        await visitor.visit(str(client.base_url))
        await visitor.sees_nodes("idle", "quote")
        await visitor.say("hi")
        await visitor.sees("Refund 40?")
        state = await visitor.open_tab("State")
        await visitor.sees("amount", state)
        await expect(state.get_by_role("button", name="Fork from here")).to_have_count(0)
        assert len((await client.read("/v1/users/ada/sessions"))["items"]) == 1
        await visitor.leave()


async def test_blocked_turns_show_their_reply_and_the_next_turn_goes_on(visitor):
    class Guard(Middleware):
        async def on_input(self, ctx, message):
            if message.get_text() == "casino":
                raise Blocked("Not that topic.")
            return message

    async def reply(state):
        if state["user_input"] == "secret":
            raise Blocked("Not that answer.")
        return {"last_response": "Welcome."}

    async with Servers() as servers:
        graph = StateGraph(State).add_node("reply", reply).set_entry_point("reply")
        client = await servers.start(graph, runner_options={"middleware": [Guard()]})
        await visitor.visit(str(client.base_url))
        for message, shown, status in [
            ("secret", "Not that answer.", "blocked"),
            ("hello", "Welcome.", "completed"),
            ("casino", "Not that topic.", "blocked"),
        ]:
            await visitor.say(message)
            await visitor.sees(shown)
            await visitor.sees_status(status)
        await visitor.sees("A middleware blocked the turn")
        await visitor.sees("A middleware blocked the message")
        await visitor.leave()


async def test_waits_signals_and_blocked_messages_are_shown(visitor):
    class Screen(Middleware):
        async def on_input(self, ctx, message):
            if message.get_text() == "rude":
                raise Blocked("Please be kind.")
            return message

    async with Servers() as servers:
        client = await servers.start(payouts(), runner_options={"middleware": [Screen()]})
        await visitor.visit(f"{client.base_url}/")
        await visitor.say("bank")
        await visitor.sees("Waiting for the signal paid until")
        await visitor.sees_nodes("waiting", "wait")
        [session] = (await client.read("/v1/sessions"))["items"]
        at = f"/v1/users/{visitor.user}/sessions/{session['id']}"
        await client.say("rude", at)
        await visitor.sees("Please be kind.")
        await visitor.sees_status("waiting")
        await client.post(f"{at}/signals/paid", json={"ok": True})
        await visitor.sees("The signal paid arrived")
        await visitor.sees("bank: ok=True")
        await visitor.sees_nodes("done", "wait")
        await visitor.leave()


async def test_steering_message_stays_in_its_turn(visitor):
    gate, graph = Gate(), StateGraph(State)
    graph.add_agent_node("first", agent_of(gate.graph)).add_llm_node("reply", ScriptedModel(["In French."]))
    async with Servers() as servers:
        client = await servers.start(link(graph, "first", "reply"))
        await visitor.visit(f"{client.base_url}/")
        await visitor.say("write")
        await gate.reached.wait()
        [session] = (await client.read("/v1/sessions"))["items"]
        at = f"/v1/users/{visitor.user}/sessions/{session['id']}"
        async with client.following("POST", f"{at}/runs", json={"message": "French!", "if_busy": "steer"}):
            gate.opened.set()
        await visitor.sees("Joined the running turn")
        await visitor.sees_status("completed")
        await visitor.sees_nodes("done", "first", "reply")
        await visitor.leave()


@pytest.mark.parametrize("who", [OPERATOR, Caller("fay", {"finance"})], ids=["operator", "approver"])
async def test_interrupt_that_names_approvers_is_answered_in_the_inbox(visitor, who):
    async with Servers() as servers:
        client = await servers.start(payouts(), identify=lambda: who)
        await client.runner.run("approve", user_id="u", session_id="s")
        await visitor.visit(f"{client.base_url}/")
        inbox = await visitor.open_tab("Inbox")
        await visitor.sees("Only mia, role:finance may answer.", inbox)
        if who is OPERATOR:
            await visitor.press("Send answer")
            await visitor.sees("Give the user id", inbox)
            await inbox.get_by_label("Answer as").fill("fay")
        await visitor.press("Send answer")
        await visitor.sees("Nothing is waiting", inbox)
        events = await client.runner.session_service.get_events(app_name="app", user_id="u", session_id="s")
        assert [event.answered_by for event in events if event.answered_by] == ["fay"]
        await visitor.leave()
