"""The command that takes a session on from where this one leaves it."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from plait.cli.stores import Key

_PASSWORD = re.compile(r"://[^/]*:.+@|://.*[?&]\w*password=")


@dataclass(frozen=True, slots=True)
class Invocation:
    """What `plait run` or `plait resume` was given. `memory` and `app` are `None` if they were not."""

    target: str
    db: str
    memory: str | None
    app: str | None

    def command(self, verb: str, key: Key, *more: str) -> str:
        """A line for a POSIX shell, in the same working directory."""
        return self.file_command(verb, "--session", key["session_id"], "--user", key["user_id"], last=more)

    def file_command(self, verb: str, *first: str, last: Sequence[str] = ()) -> str:
        """A command on the same agent file, app and databases."""
        words = [*program(), verb, self.target, *first]
        if self.app is not None:
            words += ["--app", self.app]
        for option, _, location in self._locations():
            if not _PASSWORD.search(location):
                words += [option, location]
        return shlex.join([*words, *last])

    def signal_command(self, key: Key, name: str, *data: str) -> str:
        words = [*program(), "signal", "--user", key["user_id"], "--app", key["app_name"]]
        if not _PASSWORD.search(self.db):
            words += ["--db", self.db]
        return shlex.join([*words, "--", key["session_id"], name, *data])

    def secrets(self) -> list[str]:
        """The variables that must be set for a command to work: passwords are never printed."""
        return [
            variable
            for _, variable, location in self._locations()
            if _PASSWORD.search(location) and os.environ.get(variable) != location
        ]

    def _locations(self) -> list[tuple[str, str, str]]:
        locations = [("--db", "PLAIT_DB", self.db)]
        if self.memory is not None:
            locations.append(("--memory", "PLAIT_MEMORY", self.memory))
        return locations


def program() -> list[str]:
    """How to start this very Plait, which need not be on the PATH."""
    script, on_path = sys.argv[0], shutil.which("plait")
    if os.path.basename(script) != "plait":
        return [sys.executable, "-m", "plait"]
    return ["plait" if on_path and os.path.realpath(on_path) == os.path.realpath(script) else script]
