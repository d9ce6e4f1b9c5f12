"""Two conversations with the support desk. Each step is a `plait` command, in a process of its own.

Give it a file's name to keep the recording of the first conversation there.
"""

import asyncio
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from plait.models import LocalModel, default_model
from plait.sessions import Session, SqlSessionService

AGENT = os.path.relpath(Path(__file__).with_name("agent.py"))
LOCAL_MODEL_NOTICE = """\
This demo runs a model on this machine, and downloads it the first time. The default one is very small and
only for trying Plait out: it makes mistakes. For real work, set PLAIT_MODEL (see docs/models.md)."""


async def read_session(session_id: str) -> Session | None:
    async with SqlSessionService(os.environ["PLAIT_DB"]) as sessions:
        return await sessions.get_session(app_name="support_desk", user_id="local", session_id=session_id)


def plait(title: str, *arguments: str) -> None:
    print(f"\n== {title}\n$ plait {shlex.join(arguments)}\n", flush=True)
    # With no terminal to ask at, a run that pauses ends its process.
    if subprocess.run([sys.executable, "-m", "plait", *arguments], stdin=subprocess.DEVNULL).returncode:
        sys.exit("The demo stopped: that command failed.")


def step(title: str, verb: str, session_id: str, *more: str, status: str, answer: str = "") -> None:
    """Run a command, and stop the demo unless it leaves the session with this status and answer."""
    plait(title, verb, AGENT, "--session", session_id, *more)
    session = asyncio.run(read_session(session_id))
    if not session or session.status != status or answer not in session.state.get("last_response", ""):
        sys.exit(
            f"The demo stopped: that run should be {status}" + (f", and say {answer!r}." if answer else ".")
        )


def main() -> None:
    if isinstance(default_model(), LocalModel):
        print(LOCAL_MODEL_NOTICE)
    with tempfile.TemporaryDirectory(prefix="plait-demo-") as folder:
        for variable, name in [("PLAIT_DB", "sessions"), ("PLAIT_MEMORY", "memory"), ("SHOP_DB", "shop")]:
            os.environ[variable] = str(Path(folder, f"{name}.db"))
        step(
            "1. A customer asks for a refund. A model classifies the message. Then two agents work at once:\n"
            "   the clerk looks the order up over MCP, and the advisor searches the help pages.\n"
            "   The run pauses for approval, and its process ends.",
            *("run", "first", "My kettle from order 1042 arrived broken. Please refund it."),
            status="paused",
        )
        step(
            "2. The refund is approved in a new process. The run goes on where it was, and cites its source.",
            *("resume", "first", "--answer", "approved"),
            status="completed",
            answer="We have refunded order 1042",
        )
        step(
            "3. The customer starts another conversation, with no order number. The desk recalls it.",
            *("run", "second", "What happened with my refund?"),
            status="completed",
            answer="Earlier you asked about order 1042",
        )
        plait(
            "4. The clerk's memory has its private note and the shared findings, but none of the advisor's notes.",
            *("memory", "list", "--user", "local", "--agent", "clerk"),
        )
        recording = sys.argv[1] if sys.argv[1:] else str(Path(folder, "first.json"))
        plait("5. The first conversation is saved.", "sessions", "export", "first", "--recording", recording)
        plait("6. It is replayed with no model, and nothing is paid again.", "replay", AGENT, recording)
    print(f"\n== Done. Try a message of your own:\n$ {Path(sys.executable).with_name('plait')} run {AGENT}")


if __name__ == "__main__":
    main()
