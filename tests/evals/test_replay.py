import asyncio
from datetime import timedelta

import pytest

from plait.errors import RunFailed
from plait.evals import replay
from plait.events import ModelExecutionMetadata
from plait.graph import END, Command, StateGraph, interrupt
from plait.memory import MemoryStore
from plait.middleware import Redact
from plait.runners import answer
from plait.testing import Clock, ScriptedModel, tool_call
from plait.tools import FunctionTool
from tests.evals.desks import desk, recording_of
from tests.support.graphs import IDS, App, agent_of, chain, link, side_by_side


@pytest.fixture
async def refunded():
    app = App(
        desk(["Hello.", tool_call("refund", euros=90), "Refunded."], lambda euros: "paid by 4417"),
        middleware=[Redact(r"\d{4}")],
    )
    await app.run("Hi")
    [asked] = (await app.send("My boots leak.")).questions
    await app.answer(asked, {"status": "approved", "args": {"euros": 45}})
    return app


async def test_replay_gives_the_same_answers_and_state_and_calls_nothing(refunded, tmp_path):
    report = await replay(desk(), await recording_of(refunded, tmp_path), middleware=[Redact(r"\d{4}")])
    assert report.ok, str(report)
    assert [result.text for result in report.results] == ["Hello.", "Refunded."]
    assert report.results[-1].state == await refunded.state()


async def test_changed_instruction_is_found_at_its_model_call_unless_it_is_ignored(refunded, tmp_path):
    recording = await recording_of(refunded, tmp_path)
    report = await replay(desk(instruction="Be curt."), recording)
    assert (report.ok, report.divergence.turn, report.divergence.path) == (
        False,
        1,
        "/1/desk/@0:desk/@0:desk/model 0",
    )
    assert "-instruction: Be kind.\n+instruction: Be curt." in report.divergence.diff
    assert (await replay(desk(instruction="Be curt."), recording, ignore=["kind|curt"])).ok


async def test_what_if_reuses_a_matching_call_and_stops_at_any_other(refunded, tmp_path):
    recording = await recording_of(refunded, tmp_path)
    same = await replay(desk(["Hey.", tool_call("refund", euros=90), "Done."]), recording, live_models=True)
    assert (same.ok, same.results[-1].text) == (True, "Done.")
    other = await replay(desk(["Hey.", tool_call("refund", euros=91)]), recording, live_models=True)
    assert "+  euros: 91" in other.divergence.diff


async def test_request_of_each_model_call_is_the_one_that_was_sent(refunded):
    events = (await refunded.session()).events
    starts = [
        it.seq for it in events if (call := ModelExecutionMetadata.from_event(it)) and call.phase == "start"
    ]
    stored = [await refunded.service.get_request(app_name="app", **IDS, seq=seq) for seq in starts]
    assert stored == refunded.runner.agent.model.requests


def asking_in_a_node(approvers):
    async def ask(state):
        interrupt("Pay?", approvers=approvers)

    return agent_of(chain(ask))


def asking_for_a_tool(approvers):
    tool = FunctionTool(lambda: "paid", name="pay", require_approval=True, approvers=approvers)
    return agent_of(
        link(StateGraph().add_llm_node("a", ScriptedModel([tool_call("pay")]), tools=[tool]), "a")
    )


@pytest.mark.parametrize("build", [asking_in_a_node, asking_for_a_tool])
async def test_changed_or_dropped_approvers_are_found_but_not_their_order(build, tmp_path):
    await (app := App(build(["lead", "role:finance"]))).run()
    recording = await recording_of(app, tmp_path)
    assert (await replay(build(["role:finance", "lead"]), recording)).ok
    for approvers in ["lead", "role:support"], None:
        assert "role:finance" in (await replay(build(approvers), recording)).divergence.diff


async def test_changed_route_is_found_at_the_node_that_it_leads_to(tmp_path):
    def graph(to):
        async def step(state):
            pass

        built = StateGraph().add_node("triage", step).add_node("billing", step).add_node("shipping", step)
        return built.set_entry_point("triage").add_conditional_edges("triage", lambda state: to)

    await (app := App(graph("billing"))).run()
    report = await replay(agent_of(graph("shipping")), await recording_of(app, tmp_path))
    assert (report.divergence.path, report.divergence.what) == ("/2/shipping", "The route differs.")


async def test_failure_cancel_timeout_and_waits_end_as_they_were_recorded(tmp_path):
    began, effects = asyncio.Event(), []

    async def hang():
        began.set()
        await asyncio.Event().wait()

    async def work(state, ctx):
        match state["user_input"]:
            case "fail":
                await ctx.once("call", lambda: effects.append(1) or {}["key"])
            case "cancel" | "time out":
                await ctx.once("call", hang)
            case "wait":
                await ctx.sleep(timedelta(days=7))
                return {"last_response": await ctx.wait_for("paid")}
            case "ask":
                interrupt("Sure?")
        return None

    async def give_up(state, error):
        if state["user_input"] == "fail":
            raise error.error
        return {"last_response": "Too slow."}

    graph = link(StateGraph().add_node("work", work, timeout=1, error_handler=give_up), "work")
    app = App(graph)
    with pytest.raises(RunFailed):
        await app.run("fail")
    running = asyncio.create_task(app.run("cancel"))
    await began.wait()
    await app.runner.cancel_run_async(**IDS)
    await running
    await app.run("time out")
    with Clock() as clock:
        await app.run("wait")
        await app.runner.signal("paid", "Paid.", **IDS)
        clock.advance(days=7)
        await app.runner.run_due()
    await app.run("ask")
    report = await replay(agent_of(graph), await recording_of(app, tmp_path))
    assert report.ok, str(report)
    assert [(result.status, result.text) for result in report.results] == [
        ("failed", ""),
        ("cancelled", ""),
        ("completed", "Too slow."),
        ("completed", "Paid."),
        ("paused", ""),
    ]
    assert effects == [1]


async def test_pruned_turns_are_named_and_a_replay_of_nothing_is_no_match(tmp_path):
    async def count(state):
        return {"last_response": str(len(state["messages"]))}

    app = App(chain(count))
    for _ in range(3):
        await app.run()
    await app.service.prune(keep_steps=2)
    report = await replay(app.runner.agent, await recording_of(app, tmp_path))
    assert (report.ok, list(report.skipped), [result.text for result in report.results]) == (
        True,
        [1, 2],
        ["3"],
    )
    await (app := App(chain(count), record=False)).run()
    assert not (await replay(app.runner.agent, await recording_of(app, tmp_path))).ok


async def test_dropped_approval_is_found_although_its_node_failed_later_and_was_resumed(tmp_path):
    app = App(desk([tool_call("refund", euros=9), ConnectionError("Down."), "Done."], str))
    [asked] = (await app.send()).questions
    with pytest.raises(RunFailed):
        await app.answer(asked, {"status": "approved"})
    await app.resume()
    recording = await recording_of(app, tmp_path)
    assert (await replay(desk(), recording)).ok
    assert (await replay(desk(require_approval=False), recording)).divergence.path.endswith("?approval")


async def test_approval_that_is_no_longer_asked_for_is_found(tmp_path):
    app = App(desk([tool_call("refund", euros=90), "Refunded."], str))
    [asked] = (await app.send()).questions
    await app.answer(asked, {"status": "approved"})
    found = (await replay(desk(require_approval=False), await recording_of(app, tmp_path))).divergence
    assert (found.path.rpartition("/")[2], found.what) == ("?approval", "The recorded interrupt is missing.")


async def test_turn_of_many_runs_or_one_that_met_a_limit_ends_as_it_did(tmp_path):
    async def loop(state):
        if state["user_input"] == "ask" and interrupt("More?")["stop"]:
            return Command(goto=END)
        return Command(goto="loop")

    app = App(graph := chain(loop), max_steps=3)
    result = await app.run("ask")
    for stop in [False] * 5 + [True]:
        result = await app.run(answer({result.interrupts[0].id: {"stop": stop}}))
    with pytest.raises(RunFailed, match="max_steps=3"):
        await app.run("spin")
    report = await replay(agent_of(graph), await recording_of(app, tmp_path), max_steps=3)
    assert (report.ok, [result.status for result in report.results]) == (True, ["completed", "failed"])

    app = App(desk([tool_call("refund", euros=9)], str, require_approval=False), max_tokens=1)
    with pytest.raises(RunFailed, match="max_tokens=1"):
        await app.run()
    assert (await replay(desk(require_approval=False), await recording_of(app, tmp_path))).ok


async def test_error_is_raised_again_with_its_class_text_and_attributes(tmp_path):
    class Declined(Exception):
        def __init__(self, code):
            super().__init__(code)
            self.code = code

        def __str__(self):
            return f"Declined with {self.args[0]}."

    def decline():
        raise Declined(51)

    async def pay(state, ctx):
        said = []
        for action in decline, lambda: open(tmp_path / "none"), lambda: {}[7]:  # noqa: SIM115
            try:
                await ctx.once("pay", action)
            except (Declined, FileNotFoundError, KeyError) as error:
                said.append((type(error).__name__, str(error), error.args, getattr(error, "code", None)))
        return {"last_response": repr(said)}

    await (app := App(chain(pay))).run()
    report = await replay(app.runner.agent, await recording_of(app, tmp_path))
    assert report.ok, str(report)


async def test_branch_beside_a_failure_gets_as_far_as_it_did(tmp_path):
    finished = asyncio.Event()

    def graph(last):
        async def fail():
            await finished.wait()
            raise ValueError("Down.")

        async def breaks(ctx):
            await ctx.once("call", fail)

        async def slow(ctx):
            for name in ["step"] * 20 + [last]:
                await ctx.once(name, lambda: 1)
            finished.set()
            return {"node_responses": {"slow": "done"}}

        return side_by_side(StateGraph().add_node("breaks", breaks).add_node("slow", slow), "breaks", "slow")

    with pytest.raises(RunFailed):
        await (app := App(graph("last"))).run()
    recording = await recording_of(app, tmp_path)
    report = await replay(agent_of(graph("last")), recording)
    assert (report.ok, report.results[0].state["node_responses"]) == (True, {"slow": "done"})
    assert (await replay(agent_of(graph("other")), recording)).divergence.path == "/1/slow/&0:other"


async def test_memory_that_is_passed_in_is_left_alone_even_by_what_is_no_step(tmp_path):
    async def note(ctx):
        await ctx.memory.as_langgraph_store().aput(("shared",), "home", {"town": "Bonn"})

    async with (
        MemoryStore(":memory:", embedder=None) as first,
        MemoryStore(":memory:", embedder=None) as real,
    ):
        await (app := App(chain(note), memory=first)).run()
        assert (await replay(app.runner.agent, await recording_of(app, tmp_path), memory=real)).ok
        assert [len((await it.for_agent("flow", "u").list())["items"]) for it in (first, real)] == [1, 0]
