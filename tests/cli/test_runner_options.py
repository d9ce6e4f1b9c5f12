import inspect

import pytest

from plait.cli.loading import load_agent_file
from plait.runners import Runner, RunnerOptions

FILE = """
import asyncio, sys
from plait.agents import LlmAgent
from plait.memory import MemoryStore
from plait.middleware import Blocked, Middleware
from plait.runners import RunnerOptions
from plait.testing import ScriptedModel, tool_call
from plait.tools import FunctionTool

class Guard(Middleware):
    async def on_input(self, ctx, message):
        if "casino" in message.get_text():
            raise Blocked("Not here.")
        return message

def deps(ids):
    open("deps.log", "a").close()
    return f"token of {ids.user_id}"

def sign(ctx):
    return ctx.deps.upper()

async def leave():
    async def inner():
        sys.exit(3)
    await asyncio.gather(inner())

def reply(request):
    last = request.contents[-1]
    return str(found[0].response) if (found := last.get_function_responses()) else tool_call(last.get_text())

tools = [FunctionTool(sign, require_approval=True), leave]
root_agent = LlmAgent("shop", model=ScriptedModel(reply), tools=tools)
runner_options = RunnerOptions(
    middleware=[Guard()], deps=deps, lease_seconds=7, prices={"scripted": {"input": 1000, "output": 0}}
)
"""


@pytest.fixture
def file(project):
    (path := project / "shop.py").write_text(FILE)
    return path


def test_options_are_the_optional_arguments_of_runner_with_their_types():
    optional = [it for it in inspect.signature(Runner).parameters.values() if it.default is not it.empty]
    declared = {
        name: getattr(kind, "__forward_arg__", kind) for name, kind in RunnerOptions.__annotations__.items()
    }
    assert declared == {parameter.name: parameter.annotation for parameter in optional}


def test_run_and_resume_use_the_files_options_and_show_the_cost(plait, file):
    assert "Cost: $0.0010 for 1 tokens." in plait("run", file, "sign", "--session", "s").err
    result = plait("resume", file, "--session", "s", "--answer", "approved", "--json").data
    assert ("TOKEN OF LOCAL" in result["text"], result["usage"]["cost"]) == (True, 0.004)


def test_blocked_turn_shows_as_such_with_its_reply(plait, file):
    shown = plait("run", file, "casino", "--session", "s")
    assert (shown.out, "A middleware blocked the turn." in shown.err) == ("Not here.\n", True)
    result = plait("run", file, "casino", "--session", "s", "--json").data
    assert (result["status"], result["text"]) == ("blocked", "Not here.")
    assert "blocked" in plait("sessions", "list", "--status", "blocked").out
    assert "Not here.\n  (blocked by a middleware)" in plait("sessions", "show", "s").out


def test_exit_in_a_task_that_a_tool_started_is_the_tools_error(plait, file):
    assert "It called sys.exit(3)" in plait("run", file, "leave").out


def test_flags_win_and_loading_does_not_call_the_deps_factory(project, monkeypatch):
    monkeypatch.syspath_prepend(project)
    (project / "with_memory.py").write_text(FILE + "runner_options['memory'] = MemoryStore('own.db')")
    loaded = load_agent_file("with_memory.py")
    plain, flagged = loaded.runner(None, "s.db", None), loaded.runner("app", "s.db", "other.db", 2)
    assert (plain.app_name, plain.lease_seconds, plain.memory) == ("shop", 7, loaded.options["memory"])
    assert (flagged.app_name, flagged.lease_seconds, flagged.memory is plain.memory) == ("app", 2, False)
    assert not (project / "deps.log").exists()


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ("RunnerOptions(max_costs=1)", "Did you mean 'max_cost'?"),
        ("RunnerOptions(max_cost=1)", "'scripted' has no known price"),
        ("[Guard()]", "is of type list"),
    ],
)
def test_wrong_options_are_refused_by_name(plait, file, options, says):
    file.write_text(f"{FILE}\nrunner_options = {options}")
    assert says in plait("run", file, "hi", status=1).err
