"""What is kept of a session's steps, and the file that holds it."""

import json
import os
import sys

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from plait.errors import InvalidArgument, SessionNotFound
from plait.evals import Recording, replay
from plait.evals.values import apply_delta, delta
from plait.events import ModelExecutionMetadata
from plait.limits import MAX_RECORDING_BYTES
from plait.sessions.head import session_key
from plait.sessions.service import leases_of
from plait.testing import tool_call
from plait.types import UsageMetadata
from tests.evals.desks import KEY, desk, never, recording_of
from tests.support.graphs import IDS, App, agent_of, chain
from tests.support.values import Holdings, values

SECRET = "The private note that only the instruction has. " * 4


async def starts_of(service, **key):
    events = await service.get_events(**KEY | key)
    return [
        it.seq for it in events if (call := ModelExecutionMetadata.from_event(it)) and call.phase == "start"
    ]


async def stored_bytes(service):
    return b"".join((await leases_of(service).storage.scan(session_key(**KEY), "")).values())


async def test_requests_and_recordings_are_read_whole_by_another_process_until_they_are_erased(connect):
    replies = [tool_call("refund", euros=1), "Done."] * 9
    app = App(desk(replies, str, SECRET, require_approval=False), connect())
    for number in range(9):
        await app.run(f"Message {number} " * 20)
    cold = connect()
    starts = await starts_of(cold)
    assert starts[-1] > 110
    assert [await cold.get_request(**KEY, seq=seq) for seq in starts] == app.runner.agent.model.requests
    agent = desk(instruction=SECRET, require_approval=False)
    assert (await replay(agent, await Recording.of(cold, **KEY))).compared == 9
    with pytest.raises(InvalidArgument, match="not the start of a model call"):
        await cold.get_request(**KEY, seq=1)

    await cold.prune(keep_steps=2)
    with pytest.raises(InvalidArgument, match="pruned"):
        await cold.get_request(**KEY, seq=starts[-3])
    assert await cold.get_request(**KEY, seq=starts[-1]) == app.runner.agent.model.requests[-1]
    report = await replay(agent, await Recording.of(cold, **KEY))
    assert (report.ok, report.compared) == (True, 1)
    assert "Turns 1 to 8 can't be replayed." in str(report)

    await cold.erase_user(IDS["user_id"])
    assert await stored_bytes(cold) == b""
    with pytest.raises(SessionNotFound):
        await Recording.of(cold, **KEY)


async def test_pruning_deletes_what_only_a_step_held_and_record_false_never_keeps_it():
    async def work(state, ctx):
        await ctx.once("read", lambda: f"{state['user_input']}: {SECRET}")

    app, unrecorded = App(chain(work)), App(chain(work), record=False)
    for message in "first", "second":
        await app.run(message)
    assert b"first: The private" in await stored_bytes(app.service)
    await app.service.prune(keep_steps=2)
    assert b"first: The private" not in await stored_bytes(app.service)
    assert b"second: The private" in await stored_bytes(app.service)
    await unrecorded.run()
    assert await leases_of(unrecorded.service).storage.names(session_key(**KEY), "r/") == []
    assert list((await Recording.of(unrecorded.service, **KEY)).skipped) == [1]


async def test_fork_replays_its_own_turns_from_its_edited_state():
    app = App(desk(["One.", "Two."], instruction="Talk of {topic?}."))
    await app.run("First")
    [last, *_] = await app.service.get_history(**KEY)
    fork = await app.service.fork_session(**KEY, step=last.number, state={"topic": "hats"})
    await app.runner.run("Second", user_id="u", session_id=fork.id)
    recording = await Recording.of(app.service, **KEY | {"session_id": fork.id})
    report = await replay(desk(instruction="Talk of {topic?}."), recording)
    assert (report.ok, list(report.skipped)) == (True, [1]), str(report)
    assert [it.get_text() for it in report.results[0].state["messages"]] == [
        "First",
        "One.",
        "Second",
        "Two.",
    ]


@given(value=values)
@example(value=["\ud83d\ude00", "\udc00", {"$keep": [0, 1]}, {"a": 1, "$bytes": ""}, float("-inf"), -0.0])
@example(value=UsageMetadata(cost=None))
async def test_any_value_survives_the_file(tmp_path_factory, value):
    def graph(action):
        async def work(state, ctx):
            return {"named": (), "node_responses": {"got": [await ctx.once("get", action)]}}

        return agent_of(chain(work, schema=Holdings))

    app = App(graph(lambda: value))
    await app.service.create_session(**KEY, state={"value": [value]})
    recorded = (await app.run()).state
    report = await replay(graph(never), await recording_of(app, tmp_path_factory.getbasetemp()))
    for found in report.results[0].state["value"], report.results[0].state["node_responses"]["got"]:
        assert found == [value]
        assert type(found[0]) is type(recorded["value"][0])


@given(st.lists(st.integers(0, 5)), st.lists(st.integers(0, 5)))
def test_any_list_is_an_earlier_one_with_its_changes(earlier, items):
    assert apply_delta(earlier, delta(earlier, items)) == items


@pytest.fixture
async def file(tmp_path):
    app = App(desk(["Grüß Gott.", "Ade."]))
    for message in "Hi", "Bye":
        await app.run(message)
    await recording_of(app, tmp_path)
    return tmp_path / "r.json"


async def test_file_is_private_readable_and_says_each_message_once_in_its_requests(file):
    assert file.stat().st_mode & 0o777 == 0o600
    assert "Grüß Gott." in file.read_text(encoding="utf-8")
    second = json.loads(file.read_bytes())["turns"][1]["steps"][0]["request"]
    assert (second["messages"][0], second.get("settings")) == ({"$keep": [0, 1]}, None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_file_that_an_editor_saved_again_reads_the_same(file, encoding):
    file.write_text(file.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    assert (await replay(desk(), Recording.load(file))).ok


def step_of(data):
    return data["turns"][1]["steps"][0]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data.update(version=2), "version 2.*upgrade"),
        (lambda data: data.update(format="other"), "not a recording"),
        (lambda data: data.pop("turns"), "damaged.*turns"),
        (lambda data: data.update(user_id=""), "damaged.*user_id"),
        (lambda data: data["turns"][0].update(message="Hi"), "damaged"),
        (lambda data: data["turns"][0].update(status="won"), "damaged.*status"),
        (lambda data: step_of(data).update(result={"$import": ["os"]}), "damaged.*import"),
        (lambda data: step_of(data).update(result={"$Popen": {}}), "damaged.*Popen"),
        (lambda data: step_of(data).update(result={"$date": ["soon"]}), "damaged.*soon"),
        (lambda data: step_of(data)["request"].update(messages=[{"$keep": [0, 1]}] * 2), "damaged.*keeps"),
    ],
)
def test_damaged_or_later_recording_is_refused_by_name(file, damage, words):
    damage(data := json.loads(file.read_bytes()))
    file.write_text(json.dumps(data))
    with pytest.raises(InvalidArgument, match=rf"r\.json.*{words}"):
        Recording.load(file)


def test_file_that_is_cut_off_too_deep_too_large_or_gone_is_refused_by_name(file):
    for data in file.read_bytes()[:-40], b"", b"\xff\0\x80", b"[" * 10**6:
        file.write_bytes(data)
        with pytest.raises(InvalidArgument, match=r"r\.json' is damaged"):
            Recording.load(file)
    os.truncate(file, MAX_RECORDING_BYTES + 1)
    with pytest.raises(InvalidArgument, match=r"r\.json' is too large"):
        Recording.load(file)
    file.unlink()
    with pytest.raises(InvalidArgument, match=r"r\.json' can't be read"):
        Recording.load(file)


async def test_neither_loading_nor_replaying_imports_a_class_that_the_file_names(file, monkeypatch):
    (file.parent / "named_in_a_recording.py").write_text("class Boom(Exception): pass")
    monkeypatch.syspath_prepend(file.parent)
    data, name = json.loads(file.read_bytes()), "named_in_a_recording:Boom"
    data["turns"][0]["state"]["odd"] = [{"$record": [name, {}]}, {"$enum": [name, 1]}]
    error = {"classes": [name, "builtins:Exception"], "text": "Bang.", "args": [], "attributes": {}}
    step_of(data).update(result=None, error=error)
    file.write_text(json.dumps(data))
    report = await replay(desk(), Recording.load(file))
    assert "Boom: Bang." in report.results[1].error
    assert "named_in_a_recording" not in sys.modules
