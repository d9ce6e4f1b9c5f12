"""The inspector's inbox, forms, memory and schedules in Chromium. Each test has a server of its own."""

import json
import re
from datetime import date

import pytest
import pytest_asyncio
from playwright.async_api import expect

from plait.graph import State, StateGraph
from plait.memory import MemoryStore
from plait.runners import Caller, answer
from plait.testing import Clock
from plait.types import Content, Part
from tests.server.harness import Servers, echo
from tests.server.inspector_browser import Person
from tests.server.panels_app import Address, Order, desk, hotel
from tests.support.graphs import chain, link
from tests.support.waiting import until

pytestmark = pytest.mark.asyncio(loop_scope="module")

FAY, BO = Caller("fay", {"finance"}), Caller("bo", {"finance"})
SPILLS = "all => all.filter(one => one.scrollWidth > one.clientWidth).map(one => one.outerHTML)"


@pytest_asyncio.fixture(loop_scope="module")
async def servers():
    async with Servers() as servers:
        yield servers


@pytest_asyncio.fixture(loop_scope="module")
async def store():
    async with MemoryStore(":memory:", embedder=None) as store:
        yield store


@pytest_asyncio.fixture(loop_scope="module")
async def ada(tab, store, servers):
    """She leaves the page before its server stops."""
    async with Person(tab, user="ada") as person:
        await tab.mouse.move(0, 0)
        yield person
    assert person.faults == []


async def open_panel(person, client, name):
    await person.visit(f"{client.base_url}/")
    return await person.open_tab(name)


async def poll(person):
    """A page that comes into view polls at once."""
    await person.page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


async def asked(client, message, user="ada", session=None):
    [interrupt] = (await client.runner.run(message, user_id=user, session_id=session or message)).interrupts
    return interrupt


async def fits_a_phone(person):
    await person.page.set_viewport_size({"width": 400, "height": 800})
    assert await person.page.locator("body, .scroll, .heading, .question, dialog").evaluate_all(SPILLS) == []


def box(within, name):
    return within.get_by_label(re.compile(rf"^{name}( \(optional\))?$"))


async def is_blamed(control, why):
    await expect(control).to_have_accessible_error_message(re.compile(why))
    await expect(control).to_be_focused()


def memories(panel):
    return panel.get_by_role("list", name="Memories").locator("> li")


async def texts(memory):
    return sorted(entry["content"] for entry in (await memory.list())["items"])


async def test_card_that_a_colleague_answers_stays_under_the_pointer_and_says_who(ada, servers):
    heard = []
    client = await servers.start(desk(heard), identify=lambda: FAY)
    first = await asked(client, "pay Ann", "ann", "s")
    await asked(client, "pay Ben", "ben", "s")
    inbox = await open_panel(ada, client, "Inbox")
    await ada.sees("Waiting for fay, role:finance", inbox)
    approve = inbox.get_by_role("button", name="Approve")
    await expect(approve).to_have_count(2)
    aim, other = [await one.bounding_box() for one in await approve.all()]

    verdict = {"status": "rejected", "note": "Too much. " * 60}
    await client.runner.run(answer({first.id: verdict}, by=BO), user_id="ann", session_id="s")
    await asked(client, "pay Cy", "cy", "s")
    await poll(ada)
    await ada.sees("Answered by bo: rejected", inbox.get_by_role("form", name="Pay Ann?"))
    await expect(inbox.get_by_role("form")).to_contain_text(["Too much.", "Pay Ben?", "Pay Cy?"])
    assert await approve.first.bounding_box() == other
    await ada.page.mouse.click(aim["x"] + 5, aim["y"] + 5)

    await approve.last.press("Enter")
    await ada.sees("Answered by fay: approved", inbox)
    await expect(inbox.get_by_role("form", name="Pay Cy?")).to_be_focused()
    await until(lambda: len(heard) == 2)
    assert heard == [("Ann", verdict), ("Cy", {"status": "approved"})]
    await fits_a_phone(ada)
    await ada.press("Clear answered")
    await expect(inbox.get_by_role("form")).to_contain_text(["Pay Ben?"])
    await expect(inbox.get_by_role("form")).to_have_count(1)


async def test_answer_that_comes_second_is_refused_and_the_card_says_who_was_first(ada, servers):
    heard = []
    client = await servers.start(desk(heard), identify=lambda: FAY)
    question = await asked(client, "pay Ann", "ann", "s")
    inbox = await open_panel(ada, client, "Inbox")

    async def colleague_is_quicker(route):
        verdict = answer({question.id: {"status": "rejected"}}, by=BO)
        await client.runner.run(verdict, user_id="ann", session_id="s")
        await route.continue_()

    ada.expects_failed_requests("404")
    await ada.page.route("**/approvals/*", colleague_is_quicker, times=1)
    await ada.press("Approve")
    await ada.sees("Answered by bo: rejected", inbox)
    assert heard == [("Ann", {"status": "rejected"})]


async def test_card_says_that_its_question_expired_was_withdrawn_or_is_gone(ada, servers):
    client = await servers.start(desk([]))
    for message in "hurry late", "pay cancelled", "pay deleted":
        await asked(client, message, session=message.split()[1])
    inbox = await open_panel(ada, client, "Inbox")
    await expect(inbox.get_by_role("form")).to_have_count(3)
    ada.expects_failed_requests("404")
    await client.post("/v1/users/ada/sessions/cancelled/cancel")
    await client.delete("/v1/users/ada/sessions/deleted")
    with Clock() as clock:
        clock.advance(hours=2)
        await client.runner.run_due()
    await poll(ada)
    for name, outcome in [
        ("late", "The default counts: rejected"),
        ("cancelled", "Withdrawn"),
        ("deleted", "No longer open"),
    ]:
        await ada.sees(outcome, inbox.get_by_role("form", name=name))


@pytest.mark.parametrize("options", [{}, {"identify": lambda: FAY}], ids=["operator", "approver"])
async def test_inbox_is_paged_and_a_newer_question_pushes_none_out(ada, servers, options):
    client = await servers.start(desk([]), **options)
    for number in range(32):
        await asked(client, f"pay {number}")
    inbox = await open_panel(ada, client, "Inbox")
    titles = inbox.get_by_role("form").get_by_role("heading")
    await expect(titles).to_have_count(30)
    before = await titles.all_inner_texts()
    await asked(client, "pay 32")
    async with ada.page.expect_response(re.compile("/approvals")):
        await poll(ada)
    await ada.press("Show more", inbox)
    await expect(inbox.get_by_role("button", name="Approve")).to_have_count(33)
    assert (await titles.all_inner_texts())[:30] == before


async def test_form_fits_its_types_and_keeps_its_values_through_each_kind_of_error(ada, servers):
    heard = []
    client = await servers.start(desk(heard))
    await asked(client, "order")
    inbox = await open_panel(ada, client, "Inbox")
    await expect(box(inbox, "coupon")).to_have_value("WELCOME")
    await ada.sees('Printed on the receipt · Default: "WELCOME"', inbox)
    await box(inbox, "day").press_sequentially("02302030")
    await box(inbox, "at").fill("2030-02-30T10:00")
    await box(inbox, "coupon").fill("")
    await inbox.get_by_label("iPhone").check()
    await ada.press("Add an item")
    await ada.page.keyboard.type("York")
    await ada.press("Send answer")
    await is_blamed(box(inbox, "day"), "doesn't exist")
    await ada.sees("Check day, at, city.", inbox)

    # A Saturday, which only the model's own validator refuses.
    await box(inbox, "day").fill("2030-01-05")
    await box(inbox, "at").fill("")
    await box(inbox, "city").first.fill("Leeds")
    await ada.press("Send answer")
    await is_blamed(box(inbox, "day"), "closed at weekends")
    await expect(box(inbox, "day")).to_have_value("2030-01-05")
    await expect(inbox.get_by_role("form")).to_have_count(1)
    await fits_a_phone(ada)
    await box(inbox, "day").fill("2030-01-07")
    await ada.press("Send answer")
    places = {"to": Address(city="Leeds"), "stops": [Address(city="York")]}
    assert await until(lambda: heard) == [
        ("", Order(day="2030-01-07", extras=["iPhone"], coupon=None, **places))
    ]


async def test_form_gives_back_any_value_of_any_schema_that_is_not_touched(ada, servers):
    text = {"type": "string"}
    properties = [
        *[True, {}, {"$ref": "#"}, {"$ref": "#/$defs/Tree"}, {"$ref": "#/nowhere"}, {"const": None}],
        *[{"type": kind} for kind in ("null", "boolean", "number", "object", "array", ["string", "null"])],
        *[text | {"format": name, "default": 3} for name in ("date", "date-time", "constructor")],
        {"enum": ["a", None, {"a": 1}]},
        {"anyOf": [text, {"type": "integer"}, True]},
        *[{"type": "array", "items": items} for items in (True, [text], text, {"enum": ["a", "b"]})],
    ]
    tree = {"type": "object", "properties": {"a": {"$ref": "#/$defs/Tree"}}, "required": ["a"]}
    values = [
        None,
        "",
        "a\r\nb",
        "2030-02-30",
        0,
        1.5,
        False,
        [],
        ["b", "a", "a"],
        {"a": {"a": None}, "z": 1},
    ]
    await ada.visit(f"{(await servers.start(chain(echo))).base_url}/")
    read = await ada.page.evaluate(
        """async ([properties, Tree, values]) => {
          const { objectForm } = await import("./parts/form.js");
          return properties.map((property) => {
            const schema = { $defs: { Tree }, properties: { constructor: property }, required: ["constructor"] };
            objectForm(schema).read([]);
            return JSON.stringify(values.map((value) => objectForm(schema, { constructor: value }).read().constructor));
          });
        }""",
        [properties, tree, values],
    )
    assert [json.loads(each) for each in read] == [values] * len(properties)


async def test_bad_edit_of_a_tools_arguments_keeps_the_approval_and_null_can_be_sent(ada, servers):
    booked = []
    graph = link(StateGraph(State).add_agent_node("clerk", hotel(booked)), "clerk")
    client = await servers.start(graph, identify=lambda: FAY)
    await asked(client, "Book.")
    inbox = await open_panel(ada, client, "Inbox")
    await inbox.get_by_text("Edit the call").click()
    await ada.sees("Default: 2", inbox)
    await box(inbox, "day").fill("")
    await ada.press("Approve")
    await is_blamed(box(inbox, "day"), "required")

    await box(inbox, "day").fill("2030-01-05")
    await box(inbox, "room").fill("14")
    await box(inbox, "nights").fill("")
    await ada.press("Approve")
    await is_blamed(box(inbox, "day"), "closed at weekends")
    await expect(inbox.get_by_label("Send null for nights")).to_be_checked()
    await box(inbox, "day").fill("2030-01-08")
    await ada.press("Approve")
    assert await until(lambda: booked) == [(date(2030, 1, 8), "14", None)]
    await ada.sees("room, as edited", inbox)


async def test_options_show_as_written_and_reject_needs_only_what_the_schema_insists_on(ada, servers):
    heard = []
    client = await servers.start(desk(heard))
    for message in "which", "grant Ann":
        await asked(client, message)
    inbox = await open_panel(ada, client, "Inbox")
    options = inbox.get_by_role("form", name="Which one?").locator(".actions button")
    await expect(options).to_have_text(["iPhone", "eu-west-1"], use_inner_text=True)
    case = "one => getComputedStyle(one, '::first-letter').textTransform"
    assert await options.first.evaluate(case) == "none"

    await ada.press("Approve")
    await is_blamed(box(inbox, "euros"), "required")
    ada.expects_failed_requests("409")
    placeholders = ada.page.get_by_role("dialog", name="Reject with placeholders?")
    await ada.press("Reject")
    await expect(placeholders.get_by_role("term")).to_have_text(["euros", "until"])
    await ada.press("Reject", placeholders)
    await is_blamed(box(inbox, "reason"), "too short")
    await box(inbox, "reason").fill("No budget")
    await ada.press("Reject", inbox)
    await ada.press("Cancel", placeholders)
    await box(inbox, "euros").fill("5")
    await box(inbox, "until").fill("2030-01-02")
    await ada.press("Reject", inbox)
    [(_, grant)] = await until(lambda: heard)
    assert (grant.status, grant.reason, grant.euros) == ("rejected", "No budget", 5)


async def test_deleting_a_users_last_memory_leaves_their_empty_list_and_the_keyboard_nearby(
    ada, servers, store
):
    for user, text in [("ada", "Likes tea."), ("ada", "Has a cat."), ("ben", "Owes money.")]:
        await store.for_agent("desk", user).add(text)
    panel = await open_panel(ada, await servers.start(chain(echo), memory=store), "Memory")
    heading = panel.get_by_role("heading", name="User ada · private to desk")
    for text, nearby in [("Has a cat.", panel.get_by_label("Edit this memory")), ("Likes tea.", heading)]:
        await memories(panel).filter(has_text=text).get_by_label("Delete this memory").press("Enter")
        await (
            ada.page.get_by_role("dialog", name="of ada").get_by_role("button", name="Delete").press("Enter")
        )
        await expect(memories(panel).filter(has_text=text)).to_have_count(0)
        await expect(nearby).to_be_focused()
    await expect(panel.get_by_title("User ada, private to desk")).to_have_text("desk0")
    await ada.sees("No memories", panel)

    await ada.page.reload()
    await ada.open_tab("Memory")
    await ada.sees("This user has no memories.", panel)
    await expect(memories(panel)).to_have_count(0)
    await panel.get_by_label("Filter by user").fill("EN")
    await panel.get_by_title("User ben, private to desk").click()
    await ada.sees("Owes money.", panel)
    await ada.sees("User ben · private to desk", panel)


async def test_common_memory_is_marked_and_asks_before_it_changes(ada, servers, store):
    await store.unbound("ada").add("Likes tea.", namespace="shared")
    common = store.unbound(None)
    await common.add("We open at nine.", namespace="shared")
    panel = await open_panel(ada, await servers.start(chain(echo), memory=store), "Memory")
    row, dialog = memories(panel).filter(has_text="Common to all users"), ada.page.get_by_role("dialog")
    await expect(row).to_contain_text("We open at nine.")
    await ada.press("Edit this memory", row)
    await row.get_by_role("textbox").fill("We open at ten.")
    await ada.press("Save")
    await ada.press("Cancel", dialog)
    assert await texts(common) == ["We open at nine."]
    await ada.press("Save")
    await ada.press("Change for all users")
    await expect(row.get_by_label("Edit this memory")).to_be_focused()
    assert await texts(common) == ["We open at ten."]
    await ada.press("Delete this memory", row)
    await ada.press("Delete for all users")
    await expect(row).to_have_count(0)
    assert await texts(store.unbound("ada")) == ["Likes tea."]


async def test_no_poll_takes_a_draft_and_a_change_meanwhile_is_a_conflict(ada, servers, store):
    async def learn(state, memory):
        await memory.add(state["user_input"])

    client, memory = await servers.start(chain(learn), memory=store), store.for_agent("flow", "ada")
    await client.runner.run("Likes tea.", user_id="ada", session_id="breakfast")
    [entry] = (await memory.list())["items"]
    panel = await open_panel(ada, client, "Memory")
    await ada.press("Origin and history")
    await expect(panel.get_by_role("button", name="breakfast")).to_be_visible()
    await ada.press("Edit this memory")
    editor = panel.get_by_role("textbox", name="Memory")
    await editor.fill("Likes mint tea.")
    place = await editor.bounding_box()

    # Enough to push the entry off the first page.
    for number in range(51):
        await memory.add(f"Note {number}")
    await memory.update(entry["id"], "Likes coffee.")
    await store.for_agent("desk", "ben").add("Another owner.")
    await poll(ada)
    await ada.sees("User ben", panel)
    await expect(panel.get_by_role("button", name="Show changes")).to_be_visible()
    await expect(editor).to_be_focused()
    assert (await editor.input_value(), await editor.bounding_box()) == ("Likes mint tea.", place)

    ada.expects_failed_requests("409")
    await ada.press("Save")
    await ada.sees("Likes coffee.", panel.get_by_role("alert"))
    assert (await memory.get(entry["id"]))["content"] == "Likes coffee."
    await fits_a_phone(ada)
    await ada.press("Replace it with mine")
    earlier = panel.get_by_role("list", name="Earlier texts").get_by_role("listitem")
    await expect(earlier).to_contain_text(["Likes coffee.", "Likes tea."])
    assert (await memory.get(entry["id"]))["content"] == "Likes mint tea."
    await ada.press("Show changes")
    await expect(memories(panel)).to_have_count(50)


async def test_memory_search_is_paged_and_a_draft_outlasts_it(ada, servers, store):
    for number in range(130):
        await store.for_agent("desk", "ada").add(f"Tea number {number}")
    await store.for_agent("desk", "ada").add("Has a cat.")
    panel = await open_panel(ada, await servers.start(chain(echo), memory=store), "Memory")
    await ada.press("Edit this memory", memories(panel).first)
    await panel.get_by_role("textbox").fill("Has two cats.")
    await panel.get_by_label("Search memory").fill("tea")
    await expect(panel.get_by_role("textbox")).to_have_count(0)
    for count in 50, 100:
        await expect(memories(panel)).to_have_count(count)
        await ada.press("Show more", panel)
    await expect(memories(panel)).to_have_count(130)
    await panel.get_by_label("Search memory").fill("")
    await expect(panel.get_by_role("textbox")).to_have_value("Has two cats.")


async def test_schedules_are_added_changed_and_deleted_for_the_user_in_view(ada, servers):
    client = await servers.start(chain(echo))
    message = Content(role="user", parts=[Part(text="Read this."), Part.from_bytes(b"\xff\xfe", "image/png")])
    await client.runner.schedule("report", "@weekly", message, user_id="ben")
    panel, dialog = await open_panel(ada, client, "Schedules"), ada.page.get_by_role("dialog")
    await ada.sees("No schedules", panel)
    await panel.get_by_label("Whose schedules").fill("ben")
    await ada.page.keyboard.press("Enter")
    await ada.sees("With 1 file", panel)

    await ada.press("New schedule")
    for label, value in [("Name", "report"), ("Cron line", "0 25 * * *"), ("Message to send", "<b>Hi</b>")]:
        await dialog.get_by_label(label).fill(value)
    ada.expects_failed_requests("422")
    await dialog.get_by_label("Time zone").fill("Paris")
    for label, why, value in [
        ("Name", "already", "morning"),
        ("Time zone", "not a time zone", "Europe/Paris"),
        ("Cron line", "not a cron line", "0 9 * * *"),
    ]:
        await ada.press("Save")
        await is_blamed(dialog.get_by_label(label), why)
        await dialog.get_by_label(label).fill(value)
    await ada.press("Save")
    await expect(panel.get_by_role("listitem")).to_contain_text(["<b>Hi</b>", "Read this."])
    await fits_a_phone(ada)

    await ada.press("Edit report")
    await dialog.get_by_label("Cron line").fill("@monthly")
    await ada.press("Save")
    await ada.sees("@monthly in UTC", panel)
    await ada.press("Delete morning")
    await ada.press("Delete", ada.page.get_by_role("dialog", name="“morning” of ben"))
    await expect(panel.get_by_role("listitem")).to_have_count(1)
    await expect(panel.get_by_label("Edit report")).to_be_focused()
    [left] = await client.runner.list_schedules(user_id="ben")
    assert (left.cron, left.message.parts) == ("@monthly", message.parts)


@pytest.mark.parametrize(("is_open", "shown"), [(False, "Schedules are for operators"), (True, "@daily")])
async def test_user_sees_their_schedules_only_if_the_app_allows_it(ada, servers, is_open, shown):
    client = await servers.start(chain(echo), identify=lambda: "ben", user_schedules=is_open)
    await client.runner.schedule("news", "@daily", "News?", user_id="ben")
    panel = await open_panel(ada, client, "Schedules")
    await ada.sees(shown, panel)
    await expect(panel.get_by_label("Whose schedules")).to_be_hidden()


async def test_panels_and_their_drafts_are_emptied_for_the_next_user(ada, servers, store):
    caller = ["ada"]
    client = await servers.start(desk([]), memory=store, identify=lambda: caller[0], user_schedules=True)
    await asked(client, "hurry secret", session="s")
    await store.for_agent("desk", "ada").add("A secret memory.")
    await client.runner.schedule("news", "@daily", "A secret message.", user_id="ada")
    await ada.visit(f"{client.base_url}/")
    for name in "Inbox", "Schedules", "Memory":
        await ada.sees("secret", await ada.open_tab(name))
    await ada.press("Edit this memory")
    await ada.page.keyboard.type("A secret draft.")

    ada.expects_failed_requests("403")
    caller[0] = "ben"
    async with ada.page.expect_event("load"):
        await poll(ada)
    for name, shown in [
        ("Inbox", "Nothing is waiting"),
        ("Schedules", "No schedules"),
        ("Memory", "Nothing is remembered yet"),
    ]:
        await ada.sees(shown, await ada.open_tab(name))
    await expect(ada.details.locator("textarea")).to_have_count(0)
    assert "secret" not in await ada.page.content()
