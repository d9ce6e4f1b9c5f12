import asyncio
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from plait.sessions import session_service
from plait.storage.base import SessionKey
from tests.formats.desk import APP

GRAPH = """
from plait.graph import GraphAgent, StateGraph, interrupt

async def ask(state):
    if state["user_input"] == "ask":
        interrupt("ok?")

graph = StateGraph().add_node({name!r}, ask, formerly={formerly!r}).set_entry_point({name!r})
root_agent = GraphAgent("desk", graph=graph.compile({options}))
"""


def write(file, name="ask", formerly=None, options=""):
    Path(file).write_text(GRAPH.format(name=name, formerly=formerly, options=options), encoding="utf-8")
    return file


def two_sessions(plait, db):
    plait("run", write("old.py"), "ask", "--session", "paused", "--db", db)
    plait("run", "old.py", "hi", "--session", "done", "--db", db)


def dump(file):
    with closing(sqlite3.connect(file)) as database:
        return list(database.iterdump())


def test_check_names_the_sessions_that_would_be_refused_and_changes_nothing(plait):
    two_sessions(plait, "s.db")
    before = dump("s.db")
    refused = plait("check", write("renamed.py", "approve"), "--db", "s.db", status=1)
    [line] = refused.out.splitlines()
    assert line.startswith("Session 'paused' of user 'local' (paused):")
    assert "node 'ask', where it stopped, is gone" in line
    assert "2 checked, 1 would be refused" in refused.err

    mended = write("mended.py", "approve", "ask", "version=2, migrate=lambda state, _: state | {'n': 1}")
    assert plait("check", mended, "--db", "s.db", "--json").data == {"checked": 2, "refused": []}

    broken = write("broken.py", options="version=2, migrate=lambda state, _: state['absent']")
    found = plait("check", broken, "--db", "s.db", "--json", status=1).data["refused"]
    assert {each["session_id"] for each in found if "KeyError" in each["reason"]} == {"paused", "done"}
    assert dump("s.db") == before


def test_check_tries_a_session_whose_lease_is_held(plait, db_url):
    two_sessions(plait, db_url)

    async def hold():
        async with session_service(db_url) as service:
            await service._storage.acquire(SessionKey("desk", "local", "paused"), 60, create=False)

    asyncio.run(hold())
    assert "is gone" in plait("check", write("renamed.py", "approve"), "--db", db_url, status=1).out


def test_check_does_not_migrate_the_database_of_an_older_release(plait):
    shutil.copy(Path(__file__).parents[1] / "formats" / "1" / "sessions.sqlite", "s.db")
    source = "from tests.formats.desk import build\nroot_agent = build([])"
    Path("desk_agent.py").write_text(source, encoding="utf-8")
    before = dump("s.db")
    found = plait("check", "desk_agent.py", "--db", "s.db", "--app", APP, "--json").data
    assert found == {"checked": 3, "refused": []}
    assert dump("s.db") == before


def test_check_of_the_wrong_database_or_app_does_not_pass(plait):
    assert "There is no database" in plait("check", write("old.py"), status=1).err
    plait("run", "old.py", "hi", "--app", "shop")
    assert "has some in 'shop'" in plait("check", "old.py", status=1).err
