import json
import subprocess
import sys
from pathlib import Path

import mcp
import pytest
from typer.testing import CliRunner

from plait.cli.memory import app
from plait.errors import InvalidArgument
from plait.memory import MemoryStore

PLAIT = [sys.executable, "-c", "from plait.cli import main; main()"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PLAIT_MEMORY", raising=False)


def run(*arguments, **options):
    return CliRunner().invoke(app, arguments, catch_exceptions=False, **options).stdout


def data(*arguments, **options):
    return json.loads(run(*arguments, "--json", **options))


@pytest.mark.usefixtures("embedding_model_files")
def test_entry_is_added_found_shown_and_deleted_by_its_owner_alone():
    owner = ("--agent", "a", "--user", "ann")
    id = run("add", "The laptop won't start", "--tag", "it", *owner).strip()
    run("add", "Opens at nine", "--namespace", "shared")
    assert data("search", "broken computer", *owner)[0]["id"] == id
    assert [hit["content"] for hit in data("search", "laptop", "--agent", "a")] == ["Opens at nine"]
    assert data("show", id, *owner)["tags"] == ["it"]
    assert "agent-runtime:a  user ann" in run("owners")
    for command in ("show", "delete"):
        with pytest.raises(InvalidArgument, match="--agent and --user"):
            run(command, id, "--agent", "b", "--user", "ann")
    run("delete", id, *owner)
    run("compact")
    assert data("list", "--private", *owner)["items"] == []


def test_list_says_how_to_get_the_next_page():
    for text in ("one", "two"):
        run("add", "-", "--keywords-only", input=f"{text}\r\n".encode("utf-16"))
    cursor = run("list", "--limit", "1").split("--cursor")[1].strip()
    assert [entry["content"] for entry in data("list", "--cursor", cursor)["items"]] == ["one"]


def test_stored_text_is_printed_as_text():
    text = "[bold]note[/] :smile: \x1b]0;title\x07 \x9b2J \r\u202e"
    id = run("add", text, "--title", text, "--tag", text, "--keywords-only").strip()
    for output in (run("list"), run("show", id), run("search", "note", "--keywords-only")):
        assert output.count(r"[bold]note[/] :smile: \x1b]0;title\x07 \x9b2J \r\u202e") == 3
    assert run("show", id, "--json").isascii()
    assert data("show", id)["content"] == text


def test_folder_is_indexed_exported_and_imported_elsewhere(tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/policy.md").write_text("# Refunds\nFive days")
    (tmp_path / "notes/broken.md").write_bytes(bytes(range(256)))
    output = run("index", "notes", "--keywords-only")
    assert "broken.md: It is binary" in output
    assert "1 added" in output
    run("add", "private", "--agent", "a", "--keywords-only")
    assert [data("export", "all"), data("export", "part", "--agent", "b")] == [{"entries": 2}, {"entries": 0}]
    assert data("import", "all", "--keywords-only", env={"PLAIT_MEMORY": "other.db"}) == {"entries": 2}
    assert "policy.md:1" in run("search", "refund", "--memory", "other.db", "--keywords-only")


def test_reading_creates_no_file(tmp_path):
    assert data("list", "--memory", "typo.db")["items"] == []
    with pytest.raises(InvalidArgument, match=r"no memory at 'typo\.db'"):
        run("export", "out", "--memory", "typo.db")
    assert list(tmp_path.iterdir()) == []


def test_credential_gives_a_short_message_and_a_failing_exit():
    done = subprocess.run([*PLAIT, "memory", "add", "password=" + "hunter22"], capture_output=True, text=True)
    assert done.returncode != 0
    assert "credential" in done.stderr
    assert "Traceback" not in done.stderr


async def test_mcp_client_uses_one_agents_memory(tmp_path):
    arguments = [*PLAIT[1:], "memory", "mcp", "--agent", "editor", "--memory", "m.db", "--keywords-only"]
    server = mcp.StdioServerParameters(command=PLAIT[0], args=arguments, cwd=tmp_path)
    async with MemoryStore("m.db", None) as store, mcp.Client(server) as client:

        async def call(name, **arguments):
            result = await client.call_tool(name, arguments)
            return result.content[0].text if result.is_error else result.structured_content

        tools = (await client.list_tools()).tools
        assert [tool.name for tool in tools] == ["remember", "recall", "revise", "forget"]
        parameters = {name for tool in tools for name in tool.input_schema["properties"]}
        assert not parameters & {"agent", "agent_id", "user", "user_id", "namespace", "force_unsafe"}

        other = store.for_agent("other")
        hidden = await other.add("hidden note")
        mine = await call("remember", content="private note")
        await call("remember", content="team note", shared=True)
        await call("revise", id=mine["id"], content="revised note")
        found = (await call("recall", query="note"))["memories"]
        assert {(hit["content"], hit["shared"]) for hit in found} == {
            ("revised note", False),
            ("team note", True),
        }
        assert {hit["content"] for hit in await other.search("note")} == {"hidden note", "team note"}
        assert "no entry" in await call("forget", id=hidden["id"])
        assert "is empty" in await call("remember", content=" ")
        assert await call("forget", id=mine["id"]) == {"id": mine["id"]}
        assert await store.for_agent("editor").get(mine["id"]) is None


def test_origin_is_shown_and_its_conversation_forgotten():
    owner = ("--agent", "a", "--user", "ann")
    run("import", str(Path(__file__).parents[1] / "memory/format_4/export"), "--keywords-only")
    assert 'session tuesday\n    The user stays in Porto.\n    Learned from: "I stay in Porto now"' in run(
        "list", *owner
    )
    assert data("forget-conversation", "tuesday", "--app", "desk", "--user", "ann") == {"entries": 1}
    assert "Porto" not in run("list", *owner)
    run("add", "Lives in Faro", "--key", "home", "--keywords-only", *owner)
    assert "Lisbon" not in run("list", *owner)
