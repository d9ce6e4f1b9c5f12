"""Sleeps, signals, queues, schedules and approvers at the command line."""

import shlex
from datetime import UTC, datetime

import pytest

from plait.cli import answers, conversation
from plait.cli.output import local_time
from plait.testing import Clock

FILE = "agents.py:patient"


@pytest.fixture
def clock():
    with Clock(datetime(2030, 1, 7, 7, tzinfo=UTC)) as clock:
        yield clock


def printed_commands(outcome):
    return [shlex.split(line)[3:] for line in outcome.out.splitlines() if " -m plait " in line]


def test_waiting_run_says_until_when_and_prints_the_commands_that_take_it_on(plait):
    waiting = plait("run", FILE, "bank", "--session=-s")
    [session] = plait("sessions", "list", "--status", "waiting", "--json").data["sessions"]
    said = f"hold waits for the signal 'paid' until {local_time(session['wake_at'])}"
    assert said in waiting.out
    assert said in plait("sessions", "show", "--", "-s").out
    (*signal, _), run_due = printed_commands(waiting)
    assert "Nothing was run" in plait(*run_due).err
    assert "must be JSON" in plait(*signal, "{euros: 4}", status=1).err
    assert "doesn't fit its schema" in plait(*signal, '{"euros": "many"}', status=1).err
    plait(*signal, "-", stdin=b'\xef\xbb\xbf{"euros": 40}\r\n')
    assert plait(*run_due).out.splitlines()[1].split() == ["-s", "completed", "bank:", "40"]


def test_signal_with_a_used_key_does_not_count_again(plait):
    for expected in ["completed"], []:
        assert plait("run", FILE, "ping", "--session", "s", "--json").data["waits"][0]["signal"] == "ping"
        plait("signal", "s", "ping", "--idempotency-key", "k")
        assert [line["status"] for line in plait("run-due", FILE, "--json").lines] == expected


def test_message_to_a_sleeping_session_is_refused_or_replaces_it_or_is_queued(plait, clock):
    def say(*words, **options):
        return plait("run", FILE, *words, "--session", "s", **options)

    assert "hold sleeps until 2030-01-1" in say("nap").out
    assert "--if-busy queue" in say("hello", status=1).err
    assert say("hello", "--if-busy", "replace").out == "hello: None\n"
    assert "No further lines" in say(stdin=b"nap\nnever sent\n").err
    clock.advance(days=7)
    assert say("behind", "--if-busy", "queue", "--json").data["text"] == "behind: None"
    assert "nap: None" in plait("sessions", "show", "s").out


def test_resume_or_message_after_a_deadline_first_applies_the_default(plait, clock):
    for session in "a", "b":
        plait("run", FILE, "deadline", "--session", session)
    clock.advance(61)
    assert plait("resume", FILE, "--session", "a").out == "deadline: lapsed\n"
    assert plait("run", FILE, "next", "--session", "b").out == "next: None\n"
    assert "deadline: lapsed" in plait("sessions", "show", "b").out


def test_sleep_past_the_calendar_is_still_reported(plait):
    assert "sleeps until 9999 or later" in plait("run", FILE, "forever").out


def test_due_run_that_fails_gives_status_1_and_holds_up_no_other(plait, clock):
    for word in "nightmare", "nap":
        plait("run", FILE, word, "--session", word)
    clock.advance(days=7)
    results = {line["session_id"]: line for line in plait("run-due", FILE, "--json", status=1).lines}
    assert "woke up badly" in results["nightmare"]["error"]
    assert results["nap"]["text"] == "nap: None"
    assert "no database" in plait("run-due", FILE, "--db", "typo.db", status=1).err


def test_due_run_that_no_longer_fits_the_graph_gives_status_1_and_is_kept(plait, clock):
    plait("run", FILE, "nap", "--session", "s")
    clock.advance(days=7)
    plait("run-due", "agents.py:form", status=1)
    session = plait("sessions", "show", "s", "--json").data
    assert session["status"] == "waiting"
    assert "'hold'" in session["error"]


def test_schedule_is_added_listed_fired_and_removed(plait, clock):
    add = ("schedules", "add", FILE, "morning")
    assert "not a cron line" in plait(*add, "daily", "report", status=1).err
    assert "not a time zone" in plait(*add, "@daily", "report", "--timezone", "Mars", status=1).err
    added = plait(*add, "0 9 * * *", "report", "--timezone", "Europe/Paris", "--json").data
    assert added["next_at"] == datetime(2030, 1, 7, 8, tzinfo=UTC).timestamp()
    assert plait("schedules", "list", FILE, "--json").data == {"schedules": [added]}
    assert "Europe/Paris" in plait("schedules", "list", FILE).out
    assert "no schedules" in plait("schedules", "list", FILE, "--user", "bob").err
    clock.advance(hours=1)
    assert [line["text"] for line in plait("run-due", FILE, "--json").lines] == ["report: None"]
    plait("schedules", "remove", FILE, "morning")
    assert "no schedule 'morning'" in plait("schedules", "remove", FILE, "morning", status=1).err
    clock.advance(days=1)
    assert plait("run-due", FILE, "--json").lines == []


def test_only_a_named_person_answers_and_the_session_shows_who(plait):
    def waiting_for(*who):
        listed = plait("approvals", "--for", *who, "--limit", 1, "--json").data["approvals"]
        return [each["session_id"] for each in listed]

    paused = plait("run", FILE, "approve", "--session", "s")
    plait("run", FILE, "approve", "--session", "own", "--user", "fay")
    assert "Only mia, role:finance may answer." in paused.out
    assert (waiting_for("fay", "--role", "finance"), waiting_for("fay")) == (["s"], [])
    answer = ("resume", FILE, "--session", "s", "--answer", "yes")
    assert "doesn't say who" in plait(*answer, status=1).err
    assert "'bob' is not one" in plait(*answer, "--by", "bob", status=1).err
    assert "--role needs --by" in plait(*answer, "--role", "finance", status=1).err
    [command] = printed_commands(paused)
    assert plait(*[word.replace("YOUR_ID", "fay") for word in command]).out == "approve: yes\n"
    assert "answered by fay" in plait("sessions", "show", "s").out


def test_terminal_asks_only_somebody_who_may_answer(plait, monkeypatch):
    monkeypatch.setattr(conversation, "has_terminal", lambda: True)
    monkeypatch.setattr(answers, "read_line", lambda prompt: "yes")
    assert "Paused: Pay?" in plait("run", FILE, "approve", "--session", "s").out
    assert plait("resume", FILE, "--session", "s", "--by", "mia").out == "approve: yes\n"
