import pytest

AGENT = """
import asyncio, os, pathlib
from plait.graph import GraphAgent, StateGraph
from plait.memory import MemoryStore
from plait.runners import RunnerOptions
from plait.testing import ScriptedModel

async def reply(state, ctx):
    print("noise")
    await ctx.memory.add("A note")
    if state["user_input"] == "hang":
        await asyncio.Event().wait()
    return {"last_response": f"{os.environ.get('GREETING', 'Hello')}, {ctx.deps}"}

def connect(ids):
    pathlib.Path("opened").touch()
    return "database"

root_agent = GraphAgent("desk", graph=StateGraph().add_node("reply", reply).set_entry_point("reply").compile())
runner_options = RunnerOptions(deps=connect, memory=MemoryStore("real.db"))
judge_model = ScriptedModel(lambda request: ConnectionError("the judge is down"))
"""


@pytest.fixture
def cases(project):
    (project / "agent.py").write_text(AGENT)
    return (project / "cases.yaml").write_text


def test_eval_beside_a_baseline(plait, project, cases, monkeypatch):
    cases("- {name: '[/greets]', message: Hi, checks: {contains: hello}}\n- {message: Bye}")
    for _ in ("new", "replaced"):
        assert "2 of 2 passed" in plait("eval", "agent.py", "cases.yaml", "--save", "base.json").out
    monkeypatch.setenv("GREETING", "\x1b[2JGo away")
    out = plait("eval", "agent.py", "cases.yaml", "--baseline", "base.json", status=1).out
    for expected in "[/greets]", "✔✔ → ✔✗", "contains: Missing: ['hello']", "1 of 2 passed":
        assert expected in out
    assert "\x1b" not in out
    plait("eval", "agent.py", "cases.yaml", "--min-pass", "0.5")
    assert not {"opened", "real.db", ".plait"} & {path.name for path in project.iterdir()}


def test_json_has_each_run_and_deps_are_made_when_asked(plait, cases):
    cases("- {message: Hi, checks: {contains: database}}")
    [report] = plait("eval", "agent.py", "cases.yaml", "--json", "--repeat", 2, "--deps").lines
    assert (report["ok"], report["passed"], report["total"]) == (True, 2, 2)
    assert [(run["result"]["text"], run["result"]["route"]) for run in report["runs"]] == 2 * [
        ("Hello, database", ["reply"])
    ]
    assert "add --deps" in plait("eval", "agent.py", "cases.yaml", status=1).err


def test_case_that_hangs_or_whose_judge_fails_does_not_pass(plait, cases):
    cases("- {message: Hi, checks: {judge: It is kind.}}")
    [run] = plait("eval", "agent.py", "cases.yaml", "--json", status=1).data["runs"]
    assert "the judge is down" in run["failures"]["judge"]
    cases("- {message: hang}")
    assert "timed out" in plait("eval", "agent.py", "cases.yaml", "--timeout", 0.05, status=1).out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--baseline", "cases.yaml"], "is no baseline"),
        (["--baseline", "gone.json"], "can't be read"),
        (["--save", "cases.yaml"], "can't be saved"),
        (["--save", "agent.py"], "can't be saved"),
        (["--save", "no/such.json"], "can't be saved"),
        (["--min-pass", "90"], "at most 1"),
    ],
)
def test_wrong_flag_is_refused_before_any_case_runs(plait, cases, flags, message):
    cases("- {message: Hi}")
    err = plait("eval", "agent.py", "cases.yaml", *flags, status=1).err
    assert (message in err, "noise" in err) == (True, False)
