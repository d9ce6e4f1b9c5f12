import pytest

from plait.errors import ModelError
from plait.evals import replay
from plait.testing import tool_call
from tests.evals.desks import desk, never, recording_of
from tests.support.graphs import App, results

ONE, TWO, THREE = (tool_call("refund", euros=euros) for euros in (1, 2, 3))


@pytest.fixture
async def what_if(tmp_path):
    """Replays a turn that refunded 1 and then 2, and gives the report with the results that the model saw."""
    app = App(desk([ONE, TWO, "Done."], lambda euros: f"paid {euros}", require_approval=False))
    await app.run()
    recording = await recording_of(app, tmp_path)

    async def run(*replies, pay=never, **options):
        agent = desk(replies, pay, "Be brief.", **{"require_approval": False} | options)
        report = await replay(agent, recording, live_models=True)
        return report, [result["result"] for result in results(agent.model.requests[-1])]

    return run


async def test_results_are_reused_in_any_order_and_need_not_be_used(what_if):
    report, seen = await what_if(TWO, ONE, "Both.")
    assert (report.ok, report.results[0].text, seen) == (True, "Both.", ["paid 2", "paid 1"])
    assert (await what_if("No."))[0].ok


@pytest.mark.parametrize("second", [TWO, THREE])
async def test_second_effect_or_one_with_other_arguments_is_a_divergence(what_if, second):
    report, _ = await what_if(TWO, second)
    assert report.divergence.path.endswith("/#1.0")


async def test_read_only_tool_runs_only_where_the_recording_has_no_result(what_if):
    report, seen = await what_if(THREE, ONE, "Seen.", pay=lambda euros: f"live {euros}", read_only=True)
    assert (report.ok, seen) == (True, ["live 3", "paid 1"])


async def test_interrupt_that_was_never_asked_is_not_answered(what_if):
    report, _ = await what_if(ONE, require_approval=True)
    assert report.divergence.what == "The recording has no such interrupt."


async def test_model_that_fails_is_no_match(what_if):
    report, _ = await what_if(ModelError("No key."))
    assert not report.ok
    assert "No key." in report.divergence.diff
