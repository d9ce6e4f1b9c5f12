"""What a runner makes of durations, and of things that are no message."""

from datetime import timedelta

import pytest

from plait.agents import LlmAgent
from plait.errors import InvalidArgument
from plait.graph import interrupt
from plait.testing import Clock, ScriptedModel, tool_call
from plait.tools import FunctionTool
from tests.support.graphs import App, chain

NO = {"status": "rejected"}


def pay():
    """Pay."""


def asking_node(**terms):
    async def ask(state):
        return {"last_response": interrupt("Pay?", **terms)["status"]}

    return chain(ask)


def asking_tool(**terms):
    tool = FunctionTool(pay, require_approval=True, **terms)
    return LlmAgent("clerk", model=ScriptedModel([tool_call("pay"), "rejected"]), tools=[tool])


@pytest.mark.parametrize("build", [asking_node, asking_tool])
@pytest.mark.parametrize("hour", [3600, 3600.0, timedelta(hours=1)])
async def test_deadline_and_reminder_are_seconds_or_a_timedelta(build, hour):
    notices = []
    app = App(build(remind=hour, deadline=hour * 2, default=NO), on_interrupt=notices.append)
    with Clock() as clock:
        [asked] = (await app.run()).interrupts
        assert asked.expires_at - asked.asked_at == pytest.approx(7200)
        clock.advance(hours=1)
        assert await app.runner.run_due() == []
        assert [notice.reminder for notice in notices] == [0, 1]
        clock.advance(hours=1)
        assert [result.text for result in await app.runner.run_due()] == ["rejected"]


@pytest.mark.parametrize("name", ["remind", "deadline"])
@pytest.mark.parametrize("duration", [0, -1, True, "1d", float("nan"), float("inf")])
def test_duration_that_cannot_work_is_refused_by_name(name, duration):
    with pytest.raises(InvalidArgument, match=f"^{name} "):
        asking_tool(**{"deadline": 60, "default": NO, name: duration})


async def test_sessions_are_pruned_by_seconds_too():
    app = App(LlmAgent("clerk", model=ScriptedModel(["Hello."])))
    await app.run()
    with pytest.raises(InvalidArgument, match="idle_for is a number of seconds or a timedelta"):
        await app.service.prune(idle_for="30d")
    assert (await app.service.prune(idle_for=3600)).sessions == 0
    assert (await app.service.prune(idle_for=0)).sessions == 1


@pytest.mark.parametrize(
    ("junk", "reason"),
    [
        ({"kq3Zr0": {"status": "approved"}}, r"first key is 'kq3Zr0'.*answer\("),
        (dict.fromkeys(map(str, range(5000))), "needs 'parts'"),
        ({"x" * 100_000: 1}, "needs 'parts'"),
        ({"parts": [], "x" * 100_000: 1}, "Extra inputs"),
        ({"parts": [{"txt": "Hi"}] * 5000}, r"parts\.0\.txt.*and 4,980 more$"),
    ],
)
async def test_dict_that_is_no_message_gets_a_short_error(junk, reason):
    with pytest.raises(InvalidArgument, match=reason) as refusal:
        await App(asking_node()).run(junk)
    assert len(str(refusal.value)) < 1000
