import asyncio
from pathlib import Path
from typing import get_args

import pytest

from plait.memory import MemoryStore
from plait.sessions import SessionStatus


def ids(plait, *args):
    return [it["session_id"] for it in plait("sessions", "list", "--json", *args).data["sessions"]]


def test_list_is_filtered_and_paged(plait):
    plait("run", "agents.py", "hi", "--session", "a", "--user", "ann")
    plait("run", "agents.py:refund", "hi", "--session", "b")
    assert ids(plait, "--user", "ann") == ids(plait, "--app", "echo") == ["a"]
    assert {status: ids(plait, "--status", status) for status in get_args(SessionStatus)} == {
        **{status: [] for status in get_args(SessionStatus)},
        "completed": ["a"],
        "paused": ["b"],
    }
    first = plait("sessions", "list", "--limit", 1)
    assert first.out.splitlines()[1].split()[:4] == ["b", "desk", "local", "paused"]
    assert ids(plait, "--cursor", first.err.split()[-1]) == ["a"]


def test_show_has_the_conversation_once(plait):
    plait("run", "agents.py:guarded", "pay", "--session", "s")
    assert "Run pay?" in plait("sessions", "show", "s").out
    plait("resume", "agents.py:guarded", "--session", "s", "--answer", "approved")
    conversation = plait("sessions", "show", "s").out.partition("\nState\n")[0]
    for line in ('→ pay {"amount": 40}', 'answered {"status": "approved"}', "Result: paid 40"):
        assert conversation.count(line) == 1


def test_id_that_two_users_have_must_be_narrowed(plait):
    for user in ("ann", "bob"):
        plait("run", "agents.py", "hi", "--session", "s", "--user", user)
    assert "--user 'ann'" in plait("sessions", "delete", "s", status=1).err
    plait("sessions", "delete", "s", "--user", "ann")
    assert plait("sessions", "show", "s", "--json").data["user_id"] == "bob"
    assert "no session 's'" in plait("sessions", "show", "s", "--user", "ann", "--app", "echo", status=1).err


def test_every_kind_of_value_is_shown_and_exported(plait):
    state = plait("run", "agents.py:noisy", "hi", "--session", "s", "--json").data["state"]
    assert state["odd"] == {"1": "AAE=", "[2, 3]": [4], "nan": "NaN", "half": "\ufffd", "on": "2030-01-02"}
    assert "2030-01-02" in plait("sessions", "show", "s").out
    exported = plait("sessions", "export", "s").data
    assert exported["state"]["odd"] == state["odd"]
    assert exported["events"][-1]["outcome"] == "completed"
    assert plait("sessions", "history", "s", "--json").data["steps"][0]["state"]["odd"] == state["odd"]


def test_export_has_a_line_for_each_session_of_a_user(plait):
    for session, user in (("a", "ann"), ("b", "bob"), ("c", "ann")):
        plait("run", "agents.py", "hi", "--session", session, "--user", user)
    assert [line["session_id"] for line in plait("sessions", "export", "--user", "ann").lines] == ["c", "a"]


def test_fork_from_a_step_of_the_history_resumes_with_edited_state(plait):
    plait("run", "agents.py:flaky", "hi", "--session", "s")
    rows = [line.split() for line in plait("sessions", "history", "s").out.splitlines()[1:]]
    assert [(row[0], row[3]) for row in rows] == [("3", "second"), ("2", "first"), ("1", "-")]
    assert "--before 3" in plait("sessions", "history", "s", "--limit", 1).err
    fork = ("sessions", "fork", "s", "--step", 2)
    assert "not valid JSON" in plait(*fork, "--set", "node_responses={", status=1).err
    assert "Did you mean 'user_input'?" in plait(*fork, "--set", "usr_input=a").err
    copy = plait(*fork, "--set", "user_input=a=b", "--set", 'node_responses={"n": 1}').out.strip()
    result = plait("resume", "agents.py:flaky", "--session", copy, "--json").data
    assert (result["text"], result["state"]["user_input"]) == ("Recovered", "a=b")
    assert result["state"]["node_responses"] == {"n": 1}
    assert Path("first.log").read_text() == "ran\n"


ORDERS = """
import datetime
from pydantic import BaseModel
from plait.graph import GraphAgent, State, StateGraph

class Item(BaseModel):
    sku: str

class Order(State):
    count: int
    note: str
    days: list[datetime.date]
    item: Item
    later: int

async def take(state):
    return {"count": 1, "note": "", "days": [datetime.date(2026, 1, 1)], "item": Item(sku="a")}

async def tell(state):
    return {"last_response": f"{state['count']!r} {state['note']!r} {state['days'][0].day} {state['item'].sku}"}

graph = StateGraph(Order).add_node("take", take).add_node("tell", tell)
root_agent = GraphAgent("orders", graph=graph.set_entry_point("take").add_edge("take", "tell").compile())
"""


def test_fork_converts_and_checks_what_is_set(plait):
    Path("orders.py").write_text(ORDERS)
    plait("run", "orders.py", "hi", "--session", "s")
    fork, declared = ("sessions", "fork", "s", "--step", 2), ("--agent", "orders.py")
    for agent in (), declared:
        for edit in "count=many", 'days=["soon"]', "messages=[1]":
            assert "doesn't fit its type" in plait(*fork, *agent, "--set", edit, status=1).err
    assert "doesn't fit its type" in plait(*fork, *declared, "--set", "later=x", status=1).err
    assert "Did you mean 'count'?" in plait(*fork, *declared, "--set", "cont=1", status=1).err
    assert ids(plait) == ["s"]

    edits = ("--set", "count=2", "--set", "note=42", "--set", 'days=["2026-01-09"]')
    for options, answer in ((), "2 '42' 9 a"), ((*declared, "--set", 'item={"sku": "b"}'), "2 '42' 9 b"):
        copy = plait(*fork, *edits, *options).out.strip()
        assert plait("resume", "orders.py", "--session", copy, "--json").data["text"] == answer


def test_prune_cuts_history_and_spares_what_waits(plait):
    plait("run", "agents.py:flaky", "hi", "--session", "done")
    plait("run", "agents.py:refund", "hi", "--session", "waits")
    assert "--keep-steps" in plait("sessions", "prune", status=1).err
    assert "30d" in plait("sessions", "prune", "--idle-for", "30", status=1).err
    assert plait("sessions", "prune", "done", "--keep-steps", 1, "--json").data["steps"] == 2
    assert "Sessions deleted: 0" in plait("sessions", "prune", "--idle-for", "1h").out
    plait("sessions", "prune", "--idle-for", "0s")
    assert ids(plait) == ["waits"]


def test_approvals_are_paged_across_users(plait):
    for user in ("ann", "bob"):
        plait("run", "agents.py:refund", "hi", "--user", user)
    plait("run", "agents.py", "hi")
    first = plait("approvals", "--app", "desk", "--limit", 1, "--json").data
    assert [(it["user_id"], it["payload"]["order"]) for it in first["approvals"]] == [("bob", "A-1")]
    rest = plait("approvals", "--cursor", first["next_cursor"]).out
    assert rest.count("Refund $40?") == 1
    assert "user ann" in rest


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("sessions list", 0),
        ("approvals", 0),
        ("approvals --db sqlite:///other.db", 1),
        ("sessions list --db other.db", 1),
        ("sessions show s", 1),
        ("sessions export", 1),
        ("sessions prune --keep-steps 1", 1),
        ("cancel s", 1),
        ("resume agents.py --session s", 1),
        ("erase-user ann --yes", 1),
    ],
)
def test_database_that_is_not_there_is_not_made(plait, command, status):
    assert "no database at" in plait(*command.split(), status=status).err
    assert {path.name for path in Path().iterdir()} <= {"agents.py", "__pycache__"}


def test_erasing_a_user_leaves_no_trace_and_spares_others(plait):
    async def remember():
        async with MemoryStore(embedder=None) as store:
            for user in ("ann", "bob"):
                await store.for_agent("echo", user).add(f"{user}secret")

    asyncio.run(remember())
    for user in ("ann", "bob"):
        plait("run", "agents.py", f"{user}secret", "--user", user, "--session", user)
    assert "--yes" in plait("erase-user", "ann", stdin=b"y\n", status=1).err
    assert ids(plait) == ["bob", "ann"]
    assert plait("erase-user", "ann", "--yes").out == "Sessions erased: 1.\nMemory entries erased: 1.\n"
    for name in ("sessions", "memory"):
        stored = b"".join(file.read_bytes() for file in Path(".plait").glob(f"{name}.db*"))
        assert b"annsecret" not in stored
        assert b"bobsecret" in stored


def test_a_long_session_is_shown_from_its_end(plait):
    for message in "first", "second":
        plait("run", "agents.py", message, "--session", "s")
    events = plait("sessions", "show", "s", "--json").data["events"]
    end = plait("sessions", "show", "s", "--limit", len(events) // 2)
    assert "second" in end.out
    assert "first" not in end.out
    earlier = plait("sessions", "show", "s", "--json", "--before", end.err.split()[-1])
    assert earlier.data["events"] == events[: len(events) // 2]
    began = plait("sessions", "history", "s", "--json", "--changes").data["steps"][1]
    assert (began["changes"]["messages"]["kind"], len(began["changes"]["messages"]["value"])) == ("append", 1)
