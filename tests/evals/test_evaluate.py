import json

import pytest
import yaml
from pydantic import BaseModel

from plait.agents import LlmAgent
from plait.errors import InvalidArgument
from plait.evals import Recording, evaluate
from plait.graph import GraphAgent, StateGraph, interrupt
from plait.memory import MemoryStore
from plait.models import LlmResponse, Model
from plait.runners import Runner
from plait.sessions import InMemorySessionService
from plait.testing import ScriptedModel, tool_call
from plait.types import as_content

PRICES = {"scripted": {"input": 1_000, "output": 1_000}}


def desk(refunds, *, order="A1", calls_tool=True):
    def refund(order: str) -> str:
        """Refund an order."""
        refunds.append(order)
        return "done"

    def reply(request):
        last = request.contents[-1]
        if last.get_function_responses() or not calls_tool:
            return "Your café order is refunded."
        return tool_call("refund", order=order) if "refund" in last.get_text() else "Hello."

    async def triage(state, ctx):
        if "crash" in state["user_input"]:
            raise ValueError("triage broke")

    async def approve(state):
        return {"last_response": interrupt({"question": "Close it?"}, approvers=["lead"])["status"]}

    graph = StateGraph().add_node("triage", triage).add_node("approve", approve)
    graph.add_llm_node("answer", ScriptedModel(reply), tools=[refund]).set_entry_point("triage")
    graph.add_conditional_edges(
        "triage", lambda state: "approve" if "close" in state["user_input"] else "answer"
    )
    return GraphAgent("desk", graph=graph.compile())


@pytest.fixture
def failures(tmp_path):
    """Runs one case, and gives the reason for each check that failed."""

    async def run(case, agent=None, **options):
        (tmp_path / "cases.yaml").write_text(yaml.safe_dump([case]))
        report = await evaluate(agent or desk([]), tmp_path / "cases.yaml", **options)
        assert report.failures == []
        [result] = report.cases
        assert result.evaluator_failures == []
        return {name: it.reason for name, it in result.assertions.items() if not it.value}

    return run


@pytest.mark.parametrize(
    ("check", "right", "wrong"),
    [
        ("status", "completed", "paused"),
        ("equals", "Your café order is refunded.\n", "Your café order"),
        ("contains", ["CAFE\u0301", "refunded"], ["refunded", "sorry"]),
        ("lacks", "sorry", ["sorry", "Refunded"]),
        ("contains", [" your ", "order is\n"], " fund"),
        ("matches", r"order is \w+", r"^order"),
        ("tools", "refund", []),
        ("route", ["triage", "answer"], ["answer", "triage"]),
        ("max_cost", 1, 0.001),
        ("max_tokens", 100, 3),
    ],
)
async def test_each_check_can_pass_and_fail(failures, check, right, wrong):
    assert await failures({"message": "A refund", "checks": {check: right}}, prices=PRICES) == {}
    assert list(await failures({"message": "A refund", "checks": {check: wrong}}, prices=PRICES)) == [check]


async def test_unknown_cost_does_not_pass(failures):
    assert "unknown" in (await failures({"message": "Hi", "checks": {"max_cost": 1}}))["max_cost"]


@pytest.mark.parametrize(
    ("wanted", "passes"),
    [
        ({"urgent": True}, True),
        ({"tags": ["a"]}, True),
        ({"urgent": 1}, False),
        ({"tags": []}, False),
        ({"x": 1}, False),
    ],
)
async def test_output_is_checked_by_the_fields_given(failures, wanted, passes):
    class Ticket(BaseModel):
        urgent: bool
        tags: list[str]

    agent = LlmAgent("sort", model=ScriptedModel({"urgent": True, "tags": ["a"]}), output_schema=Ticket)
    assert (await failures({"message": "Help", "checks": {"output": wanted}}, agent) == {}) == passes


async def test_run_that_fails_or_pauses_does_not_pass(failures):
    assert "triage broke" in (await failures({"message": "crash"}))["status"]
    assert await failures({"message": "crash", "checks": {"status": "failed", "route": "triage"}}) == {}
    found = await failures({"message": ["close it", "thanks"]})
    assert ("is paused" in found["status"], "Message 2 could not be sent" in found["script"]) == (True, True)


async def test_answers_are_given_and_one_that_is_not_asked_for_fails(failures):
    answers = [{"status": "closed"}]
    assert (
        await failures({"message": ["Hi", "close it"], "answers": answers, "checks": {"equals": "closed"}})
        == {}
    )
    assert "never asked" in (await failures({"message": "Hi", "answers": answers}))["script"]


async def test_judge_gets_the_conversation_as_data_and_decides(failures):
    judge = ScriptedModel([{"reason": "Too curt.", "passed": False}, {"reason": "Fine.", "passed": True}])
    case = {"message": 'Hi "{user}"', "checks": {"judge": "It is {warm}."}}
    assert await failures(case, judge=judge) == {"judge": "Too curt."}
    assert await failures(case, judge=judge) == {}
    sent = json.loads(judge.requests[0].contents[-1].get_text())
    assert sent == {"rubric": "It is {warm}.", "messages": ['Hi "{user}"'], "answer": "Hello."}
    with pytest.raises(InvalidArgument, match="needs a judge"):
        await failures(case)


async def test_cases_have_their_own_state_and_memory(failures, monkeypatch):
    monkeypatch.setenv("PLAIT_EMBEDDER", "none")

    async def look(state, ctx):
        found = [hit["content"] for hit in await ctx.memory.search("tea")]
        await ctx.memory.add("More tea")
        return {"last_response": f"{state['node_responses']} {found}"}

    agent = GraphAgent("a", graph=StateGraph().add_node("look", look).set_entry_point("look").compile())
    case = {"message": "Hi", "state": {"node_responses": {"a": 1}}, "notes": "Green tea"}
    async with MemoryStore(":memory:", embedder=None) as real:
        await real.for_agent("a", user_id="eval").add("Real tea")
        for _ in range(2):
            assert (
                await failures(case | {"checks": {"equals": "{'a': 1} ['Green tea']"}}, agent, memory=real)
                == {}
            )
        assert len(await real.for_agent("a", user_id="eval").search("tea")) == 1


async def test_recording_checks_a_new_agent_without_running_its_tools(failures, tmp_path):
    sessions, refunds = InMemorySessionService(), []
    for message in "Hi", "A refund":
        await Runner("app", desk(refunds), sessions).run(message, user_id="u", session_id="s")
    (await Recording.of(sessions, app_name="app", user_id="u", session_id="s")).save(tmp_path / "s.json")
    case = {"recording": "s.json", "checks": {"contains": "refunded"}}
    assert await failures(case, desk(refunds)) == {}
    assert list(await failures(case, desk(refunds, calls_tool=False))) == ["tools"]
    assert "B2" in (await failures(case, desk(refunds, order="B2")))["script"]
    report = await evaluate(desk(refunds), tmp_path / "s.json", repeat=3)
    report.assert_passed()
    assert (len(report.cases), refunds) == (3, ["A1"])


CASES = "checks:\n  lacks: sorry\ncases:\n  - message: A refund, s'il vous plaît\n    checks:\n      contains: café\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("suffix", ["yaml", "JSON"])
async def test_case_file_reads_the_same_however_it_was_saved(tmp_path, encoding, suffix):
    text = CASES if suffix == "yaml" else json.dumps(yaml.safe_load(CASES), indent="\t", ensure_ascii=False)
    (path := tmp_path / f"cases.{suffix}").write_text(text, encoding=encoding, newline="\r\n")
    [case] = (await evaluate(desk([]), path)).cases
    assert case.name == "A refund, s'il vous plaît"
    assert {name: it.value for name, it in case.assertions.items()} == dict.fromkeys(
        ["status", "contains", "lacks"], True
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "at least 1 item"),
        ("- message: Hi\n  checks: {contain: x}", "Did you mean 'contains'"),
        ("- message: Hi\n  checks:\n    contains: a\n    contains: b", "given twice"),
        ("- message: Hi\n  checks:\n    contains: #12", "has no value"),
        ("- message: Hi\n  checks: {contains: 12:30}", "Put it in quotes"),
        ("- message: no", "Put it in quotes"),
        ("- message: Hi\n  checks: {matches: '('}", "regular expression"),
        ("- name: a", "either a message or a recording"),
        ("- message: Hi\n- message: Hi", "2 cases are called 'Hi'"),
        ("- recording: gone.json", "gone.json' can't be read"),
        ("- &a {message: Hi}\n- *a", "alias"),
        ("- !!python/name:os.getcwd", "python/name"),
        ("- message: 'Hi\n", "line 1"),
        pytest.param("[" * 5000, "nested too deeply", id="deep"),
        pytest.param("#" * (2**20 + 1), "larger than 1 MiB", id="large"),
    ],
)
async def test_bad_case_file_is_refused_by_its_cause(tmp_path, text, message):
    (tmp_path / "cases.yaml").write_text(text)
    with pytest.raises(InvalidArgument, match=message):
        await evaluate(desk([]), tmp_path / "cases.yaml")


async def test_token_limit_fails_if_the_model_counts_none(failures):
    class Uncounted(Model):
        model_name = "uncounted"

        async def generate(self, request):
            yield LlmResponse(content=as_content("A long answer.", "model"))

    found = await failures({"message": "Hi", "checks": {"max_tokens": 1}}, LlmAgent("a", model=Uncounted()))
    assert "unknown" in found["max_tokens"]


@pytest.mark.parametrize("value", ["01234", "12:30"])
async def test_value_that_yaml_would_turn_into_another_number_is_refused(tmp_path, value):
    (tmp_path / "cases.yaml").write_text(f"- message: Hi\n  state:\n    zero: 0.5\n    code: {value}")
    with pytest.raises(InvalidArgument, match=f"reads {value} as the number"):
        await evaluate(desk([]), tmp_path / "cases.yaml")
