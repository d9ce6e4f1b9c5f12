"""Approvers, reminders and deadlines, under `background` and on Temporal's workers alike."""

from datetime import timedelta

import pytest

from plait.agents import LlmAgent
from plait.errors import NotAnApprover, ResumeError
from plait.graph import interrupt
from plait.runners import Caller, answer
from plait.testing import ScriptedModel, tool_call
from plait.tools import FunctionTool
from tests.support.graphs import agent_of, chain, results
from tests.support.waiting import until


def cashier(paid, *amounts, **terms):
    def refund(euros: int):
        paid.append(euros)

    tool = FunctionTool(refund, require_approval=lambda args: args["euros"] > 100, **terms)
    replies = [*(tool_call("refund", euros=euros) for euros in amounts), "Done."]
    return LlmAgent("cashier", model=ScriptedModel(replies), tools=[tool])


async def test_large_refund_waits_for_a_named_person_whose_answer_is_on_record(deploy, clock):
    app = await deploy(cashier(paid := [], 20, 500, approvers=["mia", "role:finance"]))
    [asked] = (await app.run()).interrupts
    assert (paid, asked.approvers) == ([20], ["mia", "role:finance"])
    for by in None, "u", "role:finance", Caller("u", roles={"finance"}), Caller("bo", roles={"mia"}):
        with pytest.raises(NotAnApprover, match="keeps waiting"):
            await app.answer(asked, {"status": "approved"}, by)
    assert (await app.answer(asked, {"status": "approved"}, Caller("bo", roles={"finance"}))).text == "Done."
    [record] = [event for event in (await app.session()).events if event.answered_by]
    [response] = record.content.get_function_responses()
    assert (paid, record.answered_by) == ([20, 500], "bo")
    assert (response.id, response.response) == (asked.id, {"status": "approved"})


async def test_reminders_come_under_one_id_until_the_deadline_gives_the_default(deploy, clock):
    notices = []
    terms = {"remind": timedelta(days=1), "deadline": timedelta(days=2.5), "default": {"status": "rejected"}}
    app = await deploy(cashier(paid := [], 500, approvers=["mia"], **terms), on_interrupt=notices.append)
    [asked] = (await app.run()).interrupts
    for count in 1, 2, 3:
        await until(lambda: len(notices) == count, 30)  # noqa: B023

        async def is_on_record():
            return all(mark.at > clock.now().timestamp() + 3600 for mark in await app.due())

        await until(is_on_record, 30)
        clock.advance(days=1)
    await app.reaches("completed")
    assert [(notice.id, notice.session_id, notice.reminder) for notice in notices] == [
        (asked.id, "s", reminder) for reminder in range(3)
    ]
    with pytest.raises(ResumeError, match="deadline"):
        await app.answer(asked, {"status": "approved"}, "mia")
    assert (paid, await app.due()) == ([], [])


async def test_on_interrupt_that_raises_is_called_again_and_may_then_answer(deploy, clock, caplog):
    calls = []

    async def notify(notice):
        calls.append(notice.id)
        if len(calls) == 1:
            raise ConnectionError("The mail server is down.")
        await app.runner.run(
            answer({notice.id: {"by": "a rule"}}), user_id=notice.user_id, session_id=notice.session_id
        )

    async def ask(state):
        return {"last_response": interrupt("Pay?")["by"]}

    app = await deploy(chain(ask), on_interrupt=notify)
    [asked] = (await app.run()).interrupts
    await until(lambda: "The mail server is down." in caplog.text, 30)
    clock.advance(minutes=2)
    assert await app.answers(1) == ["a rule"]
    assert calls == [asked.id] * 2


async def test_agent_as_a_tool_takes_approvers_and_sleeps_inside(deploy, clock):
    async def wait(state, ctx):
        await ctx.sleep(3600)
        return {"last_response": "Wired."}

    tool = agent_of(chain(wait), "bank").as_tool(
        require_approval=lambda args: "wire" in args["request"], approvers=["mia"]
    )
    model = ScriptedModel([tool_call("bank", request="wire it"), lambda request: str(results(request))])
    app = await deploy(LlmAgent("a", model=model, tools=[tool]))
    [asked] = (await app.run()).interrupts
    with pytest.raises(NotAnApprover):
        await app.answer(asked, {"status": "approved"}, "u")
    assert (await app.answer(asked, {"status": "approved"}, "mia")).status == "waiting"
    clock.advance(hours=1)
    assert "Wired." in (await app.answers(1))[0]
