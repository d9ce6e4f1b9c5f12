"""What the processes of a trial have done, in one file that they all append to and that a kill doesn't lose."""

import json
import os
import time
from collections import defaultdict
from typing import NamedTuple


class Note(NamedTuple):
    """`what` is "began" or "ended" for a run, "call", or a fault. Only an effect's call has a `key`."""

    what: str
    pid: int
    at: float
    user: str | None = None
    run: str | None = None
    order: int | None = None
    name: str | None = None
    branches: tuple[str, ...] = ()
    key: str | None = None


def write(path, what, pid=None, **facts):
    with path.open("a") as file:
        file.write(f"{json.dumps(Note(what, pid or os.getpid(), time.time(), **facts))}\n")


class Ledger:
    """The notes as far as `read` has got. `open_runs` has each process's runs, with their users."""

    def __init__(self, path):
        self.path, self._offset = path, 0
        self.faults, self.of_user, self.open_runs = [], defaultdict(list), defaultdict(dict)
        self.calls = 0
        path.touch()

    def read(self):
        with self.path.open("rb") as file:
            file.seek(self._offset)
            lines = [line for line in file if line.endswith(b"\n")]
        self._offset += sum(map(len, lines))
        for note in (Note(*json.loads(line)) for line in lines):
            (self.of_user[note.user] if note.user else self.faults).append(note)
            self.calls += note.what == "call"
            if note.what == "began":
                self.open_runs[note.pid][note.run] = note.user
            elif note.what == "ended":
                del self.open_runs[note.pid][note.run]
        return self
