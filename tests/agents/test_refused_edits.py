"""A person's edit of a tool's arguments, where only the tool can tell that it is wrong."""

from datetime import date

from plait.agents import LlmAgent
from plait.evals import replay
from plait.runners import Runner, answer
from plait.sessions import InMemorySessionService
from plait.testing import Clock, ScriptedModel, tool_call
from plait.tools import FunctionTool
from tests.evals.desks import recording_of
from tests.support.graphs import App

IDS = {"user_id": "u", "session_id": "s"}


def on(day):
    return {"status": "approved", "args": {"day": day}}


def hotel(booked, **terms):
    async def book(day: date):
        booked.append(day)

    model = ScriptedModel([tool_call("book", day="2030-01-07"), "Done"])
    agent = LlmAgent("clerk", model=model, tools=[FunctionTool(book, require_approval=True, **terms)])
    return Runner("hotel", agent, InMemorySessionService()), model


async def test_edit_that_the_tool_refuses_is_asked_for_again_of_the_same_approvers():
    booked = []
    runner, model = hotel(booked, approvers=["mia"])
    [asked] = (await runner.run("Book.", **IDS)).interrupts
    for day in "2030-02-30", "soon":
        [asked] = (await runner.run(answer({asked.id: on(day)}, by="mia"), **IDS)).interrupts
        assert "day: Input should be a valid date" in asked.payload["error"]
        assert (asked.payload["refused_answer"], asked.payload["args"]) == (on(day), {"day": "2030-01-07"})
        assert (asked.approvers, booked, len(model.requests)) == (["mia"], [], 1)
    result = await runner.run(answer({asked.id: on("2030-02-28")}, by="mia"), **IDS)
    assert (result.text, booked) == ("Done", [date(2030, 2, 28)])


async def test_default_that_the_tool_refuses_ends_the_wait():
    booked = []
    runner, model = hotel(booked, deadline=60, default=on("soon"))
    with Clock() as clock:
        await runner.run("Book.", **IDS)
        clock.advance(seconds=61)
        [result] = await runner.run_due()
    [told] = model.requests[1].contents[-1].get_function_responses()
    assert (result.text, booked) == ("Done", [])
    assert "valid date" in told.response["error"]


async def test_run_with_a_refused_edit_is_replayed(tmp_path):
    app = App(hotel([])[0].agent)
    [asked] = (await app.send()).questions
    [again] = (await app.answer(asked, on("soon"))).questions
    await app.answer(again, on("2030-02-28"))
    booked = []
    report = await replay(hotel(booked)[0].agent, await recording_of(app, tmp_path))
    assert (report.ok, report.results[-1].text, booked) == (True, "Done", []), str(report)
