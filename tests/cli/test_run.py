import asyncio
import shlex
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from plait.cli import conversation
from plait.memory import MemoryStore
from plait.sessions import SqlSessionService
from plait.storage.base import SessionKey
from tests.support.model_server import Http, ModelServer


def arguments(command):
    return shlex.split(command)[3:]


def test_streamed_answer_is_shown_once_and_alone_on_stdout(plait):
    result = plait("run", "agents.py", "hello there")
    assert result.out == "Heard 1: hello there\n"
    assert "· echo" in result.err
    assert "hello" not in result.err


def test_parallel_agents_are_kept_apart_and_named(plait):
    result = plait("run", "agents.py:parallel", "go")
    assert sorted(result.out.splitlines()) == ["n1 n2 n3 n4", "s1 s2 s3 s4"]
    assert {"north:", "south:"} <= set(result.err.splitlines())


def test_parallel_runs_of_one_node_are_kept_apart(plait):
    lines = plait("run", "agents.py:mapped", "go").out.splitlines()
    assert sorted(map(str.strip, lines)) == ["a a a a", "b b b b", "c c c c"]


def test_whole_reply_replaces_what_a_retried_call_had_streamed(plait):
    result = plait("run", "agents.py:retried", "go")
    assert result.out == "It is fo\nFive it is.\n"
    assert "broke off" in result.err


def test_truncated_answer_says_so_once(plait):
    assert plait("run", "agents.py:truncated", "go").err.count("token limit") == 1
    assert plait("run", "agents.py:truncated", "go", "--json").data["truncated"] is True


def test_text_is_never_markup_or_terminal_escapes(plait):
    text = "[red]a[/nope] :smile: \x1b]0;title\x07 \x9b2J \u202e"
    shown = r"[red]a[/nope] :smile: \x1b]0;title\x07 \x9b2J \u202e"
    assert plait("run", "agents.py", text, "--session", "[/s]").out == f"Heard 1: {shown}\n"
    assert shown in plait("sessions", "show", "[/s]").out
    assert "[/s]" in plait("sessions", "list").out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_lines_from_a_pipe_are_one_conversation(plait, encoding):
    result = plait("run", "agents.py", stdin="café\r\n\r\ntwo".encode(encoding))
    assert result.out == "Heard 1: café\nHeard 3: two\n"


def test_dash_reads_one_message_and_no_message_is_an_error(plait):
    assert plait("run", "agents.py", "-", stdin=b"one\ntwo\n").out == "Heard 1: one\ntwo\n"
    assert "no message" in plait("run", "agents.py", status=1).err
    assert "empty" in plait("run", "agents.py", " ", status=1).err


@pytest.mark.parametrize("message", [(), ("-",)])
def test_binary_file_on_standard_input_is_not_sent(plait, message):
    result = plait("run", "agents.py", *message, stdin=b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", status=1)
    assert "--attach" in result.err
    assert result.out == ""


def test_pause_ends_a_piped_chat_and_the_next_line_is_no_answer(plait):
    result = plait("run", "agents.py:refund", "--session", "s", stdin=b"refund\napproved\n")
    assert "No further lines" in result.err
    assert plait("sessions", "show", "s", "--json").data["status"] == "paused"


def test_files_are_attached(plait):
    Path("a.png").write_bytes(b"\x89PNG")
    Path("notes").write_text("é", encoding="utf-16")
    out = plait("run", "agents.py", "see", "--attach", "a.png", "--attach", "notes").out
    assert out == "Heard 1: see <image/png b'\\x89PNG'> <text/plain b'\\xc3\\xa9'>\n"


def test_bad_attachments_are_refused_before_anything_is_stored(plait):
    Path("a.bin").write_bytes(bytes(range(256)))
    with Path("big.png").open("wb") as file:
        file.truncate(2**30)
    for name, why in (("a.bin", "no text"), ("big.png", "16 MiB"), ("gone.png", "No such file")):
        assert why in plait("run", "agents.py", "see", "--attach", name, status=1).err
    assert not Path(".plait").exists()


def test_new_message_while_paused_needs_abandon(plait):
    run = ("run", "agents.py:refund", "hi", "--session", "s", "--json")
    first = plait(*run).data["interrupts"]
    refused = plait(*run, status=1).data
    assert refused["type"] == "error"
    assert "--abandon" in refused["error"]
    assert plait(*run, "--abandon").data["interrupts"][0]["id"] != first[0]["id"]


def test_refused_answer_leaves_the_question_open(plait):
    plait("run", "agents.py:refund", "hi", "--session", "s", "--user", "ann")
    resume = ("resume", "agents.py:refund", "--session", "s")
    assert "not a choice" in plait(*resume, "--answer", "aproved", status=1).err
    assert "not a valid JSON" in plait(*resume, "--answer", "{", status=1).err
    assert "no open interrupt" in plait(*resume, "--interrupt", "old", "--answer", "approved", status=1).err
    assert "Paused: Refund $40?" in plait(*resume).out
    assert plait(*resume, "--answer", "Approved").out.endswith("Decision: approved\n")
    assert "waits for no answer" in plait(*resume, "--answer", "approved", status=1).err


def test_example_answer_fits_the_schema_and_a_misfit_is_refused(plait):
    [command] = plait("run", "agents.py:form", "hi", "--session", "s", "--json").data["resume_commands"]
    misfit = '{"amount": -1, "how": "card"}'
    assert "amount" in plait(*arguments(command)[:-1], misfit, status=1).err
    assert plait(*arguments(command)).out == "Paying amount=1.0 how='card'\n"


def test_each_choice_is_listed_on_one_line_and_can_be_given_as_listed(plait):
    labels = {r'"a\n2) b"': "a\n2) b", '""': "", "7": 7}
    for index, (label, choice) in enumerate(labels.items()):
        plait("run", "agents.py:odd_choices", "hi", "--session", "s")
        assert f"  choices: {', '.join(labels)}\n" in plait("approvals").out
        assert (
            plait("resume", "agents.py:odd_choices", "--session", "s", "--answer", label).out
            == f"{choice!r}\n"
        )
        commands = plait("run", "agents.py:odd_choices", "hi", "--session", "s", "--json").data[
            "resume_commands"
        ]
        assert plait(*arguments(commands[index])).out == f"{choice!r}\n"


def test_several_questions_are_answered_by_id(plait):
    asked = plait("run", "agents.py:two_questions", "hi", "--session", "s", "--json").data["interrupts"]
    ids = {question["node_id"]: question["id"] for question in asked}
    resume = ("resume", "agents.py:two_questions", "--session", "s")
    assert ids["left"] in plait(*resume, "--answer", "yes", status=1).err
    pairs = (
        "--interrupt",
        ids["right"],
        "--answer",
        '{"n": 1}',
        "--interrupt",
        ids["left"],
        "--answer",
        "no",
    )
    state = plait(*resume, *pairs, "--json").data["state"]
    assert state["node_responses"] == {"left": {"value": "no"}, "right": {"n": 1}}


def test_tool_is_approved_with_edited_arguments(plait):
    assert 'args: {"amount": 40}' in plait("run", "agents.py:guarded", "pay", "--session", "s").out
    edit = '{"status": "approved", "args": {"amount": 30}}'
    result = plait("resume", "agents.py:guarded", "--session", "s", "--answer", edit)
    assert result.out == "Result: paid 30\n"
    assert '→ pay {"amount": 30}' in result.err


def test_password_is_left_out_of_a_printed_command(plait):
    url = "postgresql://ann:hunter2@127.0.0.1/never_used"
    result = plait("run", "agents.py:refund", "hi", "--memory", url)
    assert "hunter2" not in result.out + result.err
    assert "Set PLAIT_MEMORY" in result.err


def test_failure_is_short_and_its_command_goes_on_without_repeating_a_node(plait):
    Path("trouble").write_text("raise")
    failed = plait("run", "agents.py:flaky", "go", status=1)
    assert "Error: Node 'second' failed: KeyError: 7" in failed.err
    assert "agents.py, line " in failed.err
    assert "Traceback" not in failed.err
    Path("trouble").unlink()
    assert plait(*arguments(failed.err.splitlines()[-1])).out == "Recovered\n"
    assert Path("first.log").read_text() == "ran\n"


@pytest.mark.parametrize("args", [("--verbose", "run"), ("run", "--verbose")])
def test_verbose_shows_the_traceback_without_variables(plait, args):
    Path("trouble").write_text("raise")
    err = plait(*args, "agents.py:flaky", "go", status=1).err
    assert "raise KeyError(len(password))" in err
    assert "hunter2" not in err


def test_node_that_exits_with_zero_is_no_success(plait):
    err = plait("run", "agents.py:quitting", "go", status=1).err
    assert "Error: " in err
    assert "exit" in err.lower()
    assert "agents.py, line " in err


def test_failed_run_ends_its_json_with_the_result(plait):
    Path("trouble").write_text("raise")
    result = plait("run", "agents.py:flaky", "go", "--json", status=1).data
    assert (result["type"], result["status"], result["text"]) == ("result", "failed", "")
    assert "KeyError" in result["error"]


def test_resume_waits_for_the_lease_of_a_dead_process(plait, monkeypatch):
    Path("trouble").write_text("raise")
    plait("run", "agents.py:flaky", "go", "--session", "s", status=1)
    Path("trouble").unlink()

    async def take_and_die():
        async with SqlSessionService(".plait/sessions.db") as service:
            await service._storage.acquire(SessionKey("desk", "local", "s"), 60, create=False)

    def shorten_lease_once_noticed(text, note=conversation.note):
        note(text)
        with closing(sqlite3.connect(".plait/sessions.db")) as db, db:
            db.execute("UPDATE plait_sessions SET lease_until = ?", [time.time_ns() // 1000 + 600_000])

    asyncio.run(take_and_die())
    monkeypatch.setattr(conversation, "note", shorten_lease_once_noticed)
    result = plait("resume", "agents.py:flaky", "--session", "s")
    assert "Another process holds" in result.err
    assert result.out == "Recovered\n"


def test_cancel_withdraws_a_question(plait):
    plait("run", "agents.py:refund", "hi", "--session", "s")
    assert "Cancelled" in plait("cancel", "s").out
    assert plait("approvals", "--json").data["approvals"] == []
    assert "no run to cancel" in plait("cancel", "s").out


def test_memory_is_opened_only_by_an_agent_that_uses_it(plait):
    plait("run", "agents.py", "hi", "--memory", "m.db")
    assert not Path("m.db").exists()

    async def remember():
        async with MemoryStore("m.db", embedder=None) as store:
            await store.for_agent("desk", "ann").add("Likes tea")

    asyncio.run(remember())
    run = ("run", "agents.py:remembering", "hi", "--memory", "m.db", "--user")
    assert [plait(*run, user).out for user in ("ann", "bob")] == ["Earlier: 1\n", "Earlier: 0\n"]


def test_wrong_key_is_a_short_message(plait, monkeypatch):
    with ModelServer(Http(401, "Bad key sk-scripted-key")) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        err = plait("run", "agents.py:served", "hi", status=1).err
    assert "401" in err
    assert "sk-scripted-key" not in err
    assert "Traceback" not in err


def test_warning_about_the_commands_own_line_is_a_plain_remark(plait, monkeypatch):
    monkeypatch.setattr("plait.memory.embedders.find_spec", lambda name: None)
    with Path("agents.py").open("a") as file:
        file.write("import warnings; warnings.warn('Mine')\n")
    with pytest.warns(UserWarning, match="Mine") as passed_on:
        remarks = plait("run", "agents.py:remembering", "hi").err.splitlines()
    assert any(line.startswith("Memory is searched by keywords alone.") for line in remarks)
    assert not [it for it in passed_on if "keywords" in str(it.message)]
