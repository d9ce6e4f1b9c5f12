import subprocess
import sys
from pathlib import Path

import pytest

AGENT = """
from pathlib import Path

from plait.graph import GraphAgent, StateGraph
from plait.runners import RunnerOptions
from plait.testing import ScriptedModel


async def pay(state, ctx):
    receipt = await ctx.once("pay", lambda: Path("paid").touch() or "receipt 7")
    # A place for a breakpoint.
    return {"last_response": f"{state['last_response']} {receipt}"}


graph = StateGraph().add_llm_node("clerk", ScriptedModel(["Hello."]), "Today is 1 May.")
graph.add_node("pay", pay, timeout=30).set_entry_point("clerk").add_edge("clerk", "pay")
root_agent = GraphAgent("shop", graph=graph.compile())
runner_options = RunnerOptions(deps=lambda ids: Path("opened").touch())
"""


@pytest.fixture
def edit(plait):
    """Records the session "s" in s.json, and gives a function that replaces text in the agent's file."""
    Path("shop.py").write_text(AGENT)
    plait("run", "shop.py", "Hi", "--session", "s")
    assert plait("sessions", "export", "s", "--recording", "s.json").out == ""
    Path("paid").unlink()
    Path("opened").unlink()

    def edit(*pairs):
        source = AGENT
        for old, new in pairs:
            source = source.replace(old, new)
        Path("shop.py").write_text(source)

    return edit


def test_session_and_recordings_replay_with_no_effect_and_deps_only_if_asked(plait, edit):
    assert plait("replay", "shop.py", "s.json", "--session", "s").out.count("Turns that match: 1.") == 2
    assert not Path("opened").exists()
    plait("replay", "shop.py", "s.json", "--deps")
    assert (Path("opened").exists(), Path("paid").exists()) == (True, False)


def test_difference_is_a_diff_with_its_place_unless_it_is_ignored_or_models_are_live(plait, edit):
    edit(("1 May", "22 May"), ("Hello.", "Good day."))
    shown = plait("replay", "shop.py", "s.json", status=1).out
    assert "Turn 1, at /1/clerk/model 0: The request to the model differs." in shown
    assert "-instruction: Today is 1 May.\n+instruction: Today is 22 May." in shown
    plait("replay", "shop.py", "s.json", "--ignore", r"\d+ May")
    assert "Good day. receipt 7" in plait("replay", "shop.py", "s.json", "--live-models").out


def test_replay_of_nothing_fails_and_bad_input_is_one_line(plait, edit):
    plait("sessions", "prune", "--keep-steps", 1)
    assert "Turn 1 can't be replayed" in plait("sessions", "export", "s", "--recording", "t.json").err
    assert "Nothing was compared." in plait("replay", "shop.py", "s.json", "t.json", status=1).out
    for args, words in [
        (["replay", "shop.py"], "Say what to replay"),
        (["replay", "shop.py", "shop.py"], "'shop.py' is damaged"),
        (["replay", "shop.py", "--session", "x"], "no session 'x'"),
        (["replay", "shop.py", "s.json", "--ignore", "("], "regular expressions"),
        (["sessions", "export", "--recording", "t.json"], "one session"),
        (["sessions", "export", "s", "--recording", "no/t.json"], "can't be written"),
    ]:
        [line] = plait(*args, status=1).err.splitlines()
        assert words in line


def test_pdb_stops_in_a_node_for_longer_than_its_timeout_and_the_lease(edit):
    edit(
        ("# A place for a breakpoint.", "breakpoint()"),
        ("timeout=30", "timeout=0.1"),
        ("RunnerOptions(", "RunnerOptions(lease_seconds=0.1, "),
    )
    typed = "p receipt.upper()\n!__import__('time').sleep(0.3)\ncontinue\n"
    command = [sys.executable, "-m", "plait", "replay", "shop.py", "s.json"]
    done = subprocess.run(command, input=typed, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert "(Pdb) 'RECEIPT 7'" in done.stdout
