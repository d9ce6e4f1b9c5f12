"""Where a speaker's window stands, kept in the session's head from one turn to the next."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

from plait.runtime.context import Scope
from plait.runtime.step import call_step
from plait.sessions.keys import STATE_KEY_MESSAGES
from plait.sessions.writer import SessionWriter
from plait.types import Content

_LASTING, _LATEST = "lasting", "latest"


@dataclass(slots=True)
class Bookmark:
    """The order of these fields is stored."""

    # The messages before `cut` are not sent, and `summary` covers those before `summarized`.
    cut: int = 0
    summarized: int = 0
    summary: str = ""
    # Once the tool that reads long results has been offered it stays, so that requests keep their start.
    offers_reader: bool = False
    # The last request that the model counted: its count, the estimate, and how many blocks it had.
    reported: int = 0
    estimated: int = 0
    blocks: int = 0


async def messages_behind_windows(writer: SessionWriter) -> int:
    """Return how many of the session's first messages no window will send or summarize again."""
    stored = [tree for trees in writer.head.windows.values() for tree in trees.values()]
    await writer.fetch(stored)
    bookmarks = [Bookmark(*fields) for _, *fields in map(writer.codec.decode, stored)]
    return min((each.summarized or each.cut for each in bookmarks if each.cut), default=0)


class Bookmarks:
    """The bookmarks of the speaker at `scope`, whose current turn begins at `messages[turn_start]`.

    Each is stored with a fingerprint of the messages before its cut, and counts only where those are the same.
    So a summary never stands in for a history that was edited, or for another `Send`'s.

    A nested agent's messages of the current turn don't all join the session's history. A cut among them is
    therefore kept as the latest bookmark, beside a lasting one that the next turn can fall back on.
    """

    def __init__(self, scope: Scope, messages: Sequence[Content], turn_start: int) -> None:
        self._scope, self._messages, self._turn_start = scope, messages, turn_start
        self._fingerprints = {0: ""}

    async def load(self) -> Bookmark:
        """A step, since a parallel node of the same speaker, or this one before a crash, may move the bookmark."""
        return Bookmark(*await call_step(self._scope, "window", self._furthest))

    def save(self, bookmark: Bookmark) -> None:
        if bookmark.summarized <= self._turn_start < bookmark.cut and self._turn_start:
            self._put(replace(bookmark, cut=self._turn_start, blocks=0))
        self._put(bookmark)

    async def _furthest(self) -> list[Any]:
        scope, found = self._scope, [Bookmark()]
        stored = scope.run.head.windows.get(scope.actor.speaker, {})
        await scope.run.writer.fetch([stored])
        for fingerprint, *fields in scope.values.codec.decode(stored).values():
            bookmark = Bookmark(*fields)
            if bookmark.cut <= len(self._messages) and fingerprint == self._fingerprint(bookmark.cut):
                found.insert(0, bookmark)
        return list(astuple(max(found, key=lambda bookmark: bookmark.cut)))

    def _put(self, bookmark: Bookmark) -> None:
        head, speaker = self._scope.run.head, self._scope.actor.speaker
        fields = [self._fingerprint(bookmark.cut), *astuple(bookmark)]
        # A long summary becomes a blob, so the head, which every commit rewrites, stays small.
        tree = self._scope.values.codec.encode(fields, "The summary")
        if 0 < bookmark.cut <= self._turn_start:
            kept = {_LASTING: tree}
        else:
            kept = head.windows.get(speaker, {}) | {_LATEST: tree}
        head.windows = head.windows | {speaker: kept}

    def _fingerprint(self, cut: int) -> str:
        if cut not in self._fingerprints:
            before = list(self._messages[:cut])
            self._fingerprints[cut] = self._scope.values.fingerprint(STATE_KEY_MESSAGES, before)
        return self._fingerprints[cut]
