"""The pieces of a request that are kept or left out whole, and where to cut them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from plait.agents.tokens import Size, message_size, part_size, start_of, total
from plait.types import Content, Part

_CUT_SHORT = "\n[The rest of this message is too long to show.]"
_NO_FILE = "[A file that is too large to show.]"


@dataclass(slots=True, eq=False)
class Block:
    """A message, or a model's reply with what answers it, as it is sent. `whole` is that before any shortening.

    `index` is its place in the history, if it is from there. A `pinned` block is never left out.
    """

    messages: Sequence[Content]
    whole: Sequence[Content] = ()
    index: int | None = None
    pinned: bool = False
    size: Size = field(init=False)

    def __post_init__(self) -> None:
        self.size = total(map(message_size, self.messages))

    @property
    def has_results(self) -> bool:
        return bool(self.messages[-1].get_function_responses())


def tokens_of(blocks: Iterable[Block]) -> int:
    return sum(block.size.tokens for block in blocks)


def how_many_to_drop(sizes: Sequence[int], turn_starts: Sequence[int], room: int) -> int:
    """How many of the oldest blocks to leave out, so that the rest take about half of `room`.

    The other half lets many requests extend this one. `turn_starts` are the positions at which a turn
    begins; the last is the current turn's. A cut falls on one of those, unless one turn is too large.
    """

    def oldest_within(tokens: int) -> int:
        first = len(sizes)
        while first and (tokens := tokens - sizes[first - 1]) >= 0:
            first -= 1
        return first

    fewest, wanted = oldest_within(room), oldest_within(room // 2)
    *earlier, current = turn_starts
    if wanted == 0:
        return 0
    if later := [start for start in earlier if start >= wanted]:
        return later[0]
    # What was said last matters more than a large step: the previous turn, or else the last block.
    if earlier and wanted <= current and earlier[-1] >= fewest:
        return earlier[-1]
    return max(fewest, min(wanted, len(sizes) - 1))


def abridged(message: Content, tokens: int) -> Content:
    """The start of a message of text and files."""
    parts = []
    for part in message.parts:
        if (size := part_size(part).tokens) <= tokens:
            parts.append(part)
            tokens -= size
        elif part.text:
            parts.append(Part(text=start_of(part.text, tokens) + _CUT_SHORT))
            break
        else:
            parts.append(Part(text=_NO_FILE))
    return message.model_copy(update={"parts": parts})
