"""What a turn has finished within its current steps: nodes, model calls, tool calls and answers.

A node that runs again, after a pause, a retry or a crash, finds its earlier work here by name.
The journal is deleted when the turn ends.
"""

from collections import defaultdict
from collections.abc import Iterator

from plait.sessions.blobs import Tag, Tree, digest, pack, unpack
from plait.storage.base import Batch

PREFIX = "j/"
# The key of messages that join the history if their node never finishes.
UNFINISHED = "trace"


class Journal:
    """Trees by a path, which is a place in the run, and a key."""

    def __init__(self) -> None:
        self._entries: defaultdict[str, dict[str, Tree]] = defaultdict(dict)
        # True for an entry to store, false for one to delete.
        self._unsaved: dict[tuple[str, str], bool] = {}

    def load(self, records: dict[str, bytes]) -> None:
        for data in records.values():
            _, path, key, tree = unpack(data)
            self._entries[path][key] = tree

    def at(self, path: str) -> dict[str, Tree]:
        return self._entries.get(path, {})

    def __iter__(self) -> Iterator[tuple[str, str, Tree]]:
        return ((path, *entry) for path, entries in self._entries.items() for entry in entries.items())

    def put(self, path: str, key: str, tree: Tree) -> None:
        self._entries[path][key] = tree
        self._unsaved[path, key] = True

    def remove(self, path: str, key: str) -> None:
        self._entries[path].pop(key, None)
        self._unsaved[path, key] = False

    def supersede(self, path: str) -> None:
        """Drop the entries under `path` that are not stored yet: a checkpoint in the same commit covers them."""
        self._entries.pop(path, None)
        inside = path + "/"
        for entry in [entry for entry in self._unsaved if entry[0] == path or entry[0].startswith(inside)]:
            del self._unsaved[entry]

    def drop_before(self, path: str, step: int) -> None:
        """Delete what the earlier steps of the graph at `path` left, which no resume needs."""
        inside, current = path + "/", f"{path}/{step}/"
        for at in [at for at in self._entries if not at.startswith(current) and at.startswith(inside)]:
            number = at.removeprefix(inside).partition("/")[0]
            if number.isdecimal() and int(number) < step:
                # What a nested graph's nodes did is in the history only once the node around it finishes.
                for key in [key for key in self._entries[at] if not (path and key == UNFINISHED)]:
                    self.remove(at, key)

    def clear(self) -> None:
        self._entries.clear()
        self._unsaved.clear()

    def save(self, batch: Batch) -> bool:
        """Add the changes to `batch`. Returns whether there were any."""
        unsaved, self._unsaved = self._unsaved, {}
        for (path, key), present in unsaved.items():
            name = PREFIX + digest(f"{path}\0{key}")
            if present:
                batch.puts[name] = pack([Tag.TUPLE, path, key, self._entries[path][key]])
            else:
                batch.deletes.append(name)
        return bool(unsaved)
