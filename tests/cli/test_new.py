import subprocess
import sys
from pathlib import Path

from tests.support.model_server import ModelServer, call


def test_starter_passes_its_test_and_ruff_and_runs(plait, monkeypatch):
    assert "cd 'my shop'" in plait("new", "my shop").out
    monkeypatch.chdir("my shop")
    tested = subprocess.run([sys.executable, "-m", "unittest"], capture_output=True, text=True, check=True)
    assert "Ran 2 tests" in tested.stderr
    for args in (["check", "--select", "B,E,F,I,UP"], ["format", "--check"]):
        subprocess.run([sys.executable, "-m", "ruff", *args, "--isolated", "--no-cache"], check=True)
    with ModelServer(call("order_status", order_id="1002"), "It is being packed.") as server:
        Path(".env").write_text("".join(f"{name}={value}\n" for name, value in server.env.items()))
        assert "--answer send" in plait("run", "agent.py", "Where is 1002?").out
    assert ".env" in Path(".gitignore").read_text().split()


def test_nothing_is_written_where_a_file_would_be_overwritten(plait):
    Path("README.md").write_text("mine")
    assert "README.md" in plait("new", ".", status=1).err
    assert Path("README.md").read_text() == "mine"
    assert not Path("agent.py").exists()
    assert "can't be written" in plait("new", "README.md/inside", status=1).err
