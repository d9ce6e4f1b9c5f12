"""Reasoning that a server leaves in a reply's text, as in `<think>...</think>`."""

import re
from collections.abc import Sequence

from plait.models.messages import sealed
from plait.types import Part

# Some text of a reply, and whether it is a thought.
Piece = tuple[str, bool]
# The label of a thought that came in tags.
TAGGED = "tags"
# Where a chat template opens the tag itself, the reply has only its end. After a space or a quote, though,
# the reply is speaking of the tag.
_LONE_END = re.compile(r"(?<![ `'\"])</think>")
# A model that repeats blank lines must not make each chunk cost more than the last.
_MAX_HELD = 1000


class ThinkTags:
    """Splits streamed text into thoughts and answer. A tag opens a thought only before the answer begins."""

    def __init__(self, tags: Sequence[str]) -> None:
        self.tag = ""
        self._openers = [f"<{tag}>" for tag in tags]
        self._answering = not tags
        self._end = ""
        self._held = ""

    def split(self, pieces: list[Piece]) -> list[Piece]:
        if self._answering:
            return pieces
        return [it for piece in pieces for it in ([piece] if piece[1] else self._take(piece[0]))]

    def flush(self) -> list[Piece]:
        """The text that was held back because it might have become a tag."""
        held, self._held = self._held, ""
        return [(held, bool(self._end))]

    def _take(self, text: str) -> list[Piece]:
        text, self._held = self._held + text, ""
        pieces: list[Piece] = []
        while not self._answering:
            if self._end:
                thought, end, text = text.partition(self._end)
                if not end:
                    start = thought.rfind("<", -len(self._end))
                    if start >= 0 and self._end.startswith(thought[start:]):
                        thought, self._held = thought[:start], thought[start:]
                    return [*pieces, (thought, True)]
                pieces.append((thought, True))
                self._end = ""
            start_of_text = text.lstrip()
            if opener := next((it for it in self._openers if start_of_text.startswith(it)), None):
                self.tag = opener[1:-1]
                text, self._end = start_of_text.removeprefix(opener), f"</{self.tag}>"
            elif any(it.startswith(start_of_text) for it in self._openers):
                self._held = text[-_MAX_HELD:]
                return pieces
            else:
                self._answering = True
                text = start_of_text if self.tag else text
        return [*pieces, (text, False)]


def with_tags_as_thoughts(parts: list[Part], tags: Sequence[str]) -> list[Part]:
    """A whole reply's parts, with the reasoning at the start of its text as a thought."""
    first = next((i for i, part in enumerate(parts) if part.text and not part.thought), None)
    if first is None or not tags:
        return parts
    text = parts[first].text or ""
    if "think" in tags and (end := _LONE_END.search(text)) and "<think>" not in text[: end.start()]:
        text = f"<think>{text}"
    splitter = ThinkTags(tags)
    pieces = splitter.split([(text, False)]) + splitter.flush()
    if not splitter.tag:
        return parts
    thought, answer = ("".join(text for text, kind in pieces if kind is it) for it in (True, False))
    split = [sealed(TAGGED, splitter.tag, thought)] if thought.strip() else []
    if answer.strip() or parts[first].thought_signature:
        split.append(parts[first].model_copy(update={"text": answer if answer.strip() else None}))
    return [*parts[:first], *split, *parts[first + 1 :]]
