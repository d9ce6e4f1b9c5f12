from datetime import timedelta

import pytest
from pydantic import BaseModel

from plait.errors import ResumeError, RunFailed
from plait.graph import State, StateGraph, interrupt
from tests.support.graphs import App, chain, side_by_side
from tests.support.waiting import until


class Decision(BaseModel):
    ok: bool


def approval(**options):
    async def approve(state):
        if state["user_input"] == "next":
            return {"last_response": "went on"}
        return {"last_response": f"ok={interrupt('Pay?', response_schema=Decision, **options).ok}"}

    return chain(approve)


async def test_the_default_answers_at_the_deadline_on_whichever_worker_is_up(site_of):
    site = site_of(approval(deadline=timedelta(seconds=1.5), default={"ok": False}))
    async with site.worker():
        paused = await site.run()
    [question] = paused.interrupts
    assert (question.expires_at - question.asked_at, question.default) == (pytest.approx(1.5), {"ok": False})
    behind = await site.send("next", queue=True)
    await site.work()

    assert (await behind.result()).text == "went on"
    events = (await site.session()).events
    assert [event.get_text() for event in events if event.is_final_response()] == ["ok=False", "went on"]
    [mark] = [event for event in events if event.custom_metadata]
    assert mark.custom_metadata == {"answered_by_default": [question.id]}
    assert mark.timestamp >= question.expires_at
    with pytest.raises(ResumeError, match="answered already"):
        await site.answer(paused, {"ok": True})


async def test_an_answer_in_time_ends_even_the_longest_timer(site_of):
    site = site_of(approval(deadline=timedelta.max, default={"ok": False}))
    await site.work()
    paused, workflow = await site.run(), await site.workflow()

    async def has_timer():
        return (await workflow.fetch_history()).events[-1].HasField("timer_started_event_attributes")

    await until(has_timer)
    assert (await site.answer(paused, {"ok": True})).text == "ok=True"
    await workflow.result()


async def test_only_the_question_that_is_overdue_gets_its_default(site_of):
    async def soon(state):
        return {
            "last_response": interrupt("soon", deadline=timedelta(seconds=0.1), default={"by": "time"})["by"]
        }

    async def late(state):
        interrupt("late", deadline=timedelta(hours=1), default={})

    site = site_of(
        side_by_side(StateGraph(State).add_node("soon", soon).add_node("late", late), "soon", "late")
    )
    await site.work()
    await site.send()

    async def answered():
        session = await site.session()
        return session.status == "paused" and session.state.get("last_response") == "time" and session

    assert [question.node_id for question in (await until(answered)).interrupts] == ["late"]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"deadline": timedelta(hours=1)}, "needs a default"),
        ({"default": {"ok": True}}, "needs a deadline"),
        ({"deadline": "60", "default": {"ok": True}}, "seconds or a timedelta"),
        ({"deadline": timedelta(), "default": {"ok": True}}, "longer than zero"),
        ({"deadline": timedelta(hours=1), "default": {"okay": True}}, "doesn't fit"),
        ({"deadline": timedelta(hours=1), "default": {"ok": object()}}, "default must be convertible"),
    ],
)
async def test_a_deadline_that_could_not_work_fails_when_it_is_asked(options, reason):
    with pytest.raises(RunFailed, match=reason):
        await App(approval(**options)).send()
