"""Finds an embedder's limits on a batch's size and a text's length, which no API reports, from its refusals."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")

BATCH = 64
# Hosted models refuse long input. What is cut off is still found by its words.
MAX_EMBEDDED_BYTES = 8_000
# A text this short is not refused for its length.
_SHORT_BYTES = 100
_TOO_LARGE = re.compile(
    r"too (long|large|big|many)|batch.?size|(context|sequence|input|token)s?.(length|size|window|limit)"
    r"|max(imum)?\b.*\b(tokens|inputs|texts|length)|(at most|more than|less than|exceeds?) \d",
    re.IGNORECASE,
)
_RATE_LIMIT = re.compile(r"rate.?limit|quota|too many requests", re.IGNORECASE)


class Limits:
    def __init__(self) -> None:
        self._batch = BATCH

    def call_in_batches(
        self, call: Callable[[list[str]], T], texts: Sequence[str]
    ) -> Iterator[tuple[int, T]]:
        """Yield each batch's size and reply. A refused batch is halved, and a refused text is shortened."""
        done, size, length, shortened = 0, self._batch, MAX_EMBEDDED_BYTES, False
        while done < len(texts):
            batch = [text.encode()[:length].decode(errors="ignore") for text in texts[done : done + size]]
            try:
                reply = call(batch)
            except Exception as error:
                sent = sum(len(text.encode()) for text in batch)
                if not _may_be_too_large(error) or (len(batch) == 1 and sent <= _SHORT_BYTES):
                    raise
                if len(batch) > 1:
                    size = (len(batch) + 1) // 2
                else:
                    size, length, shortened = 1, sent * 2 // 3, True
                continue
            # The limit on length is in tokens, so one text's bytes say little about the next one's.
            done, length = done + len(batch), MAX_EMBEDDED_BYTES
            yield len(batch), reply
        # A long text fails any batch that it is in, which says nothing of the limit on batches.
        if not shortened:
            self._batch = min(self._batch, size)


def status_of(error: Exception) -> int | None:
    """The HTTP status of an SDK's error, or of an HTTP client's."""
    for holder in (error, getattr(error, "response", None)):
        if isinstance(status := getattr(holder, "status_code", None), int):
            return status
    return None


def _may_be_too_large(error: Exception) -> bool:
    status = status_of(error)
    if status in (400, 413, 422):
        return True
    # llama.cpp answers 500, and many LangChain embedders raise an error that has only the server's words.
    return (
        status in (None, 500) and bool(_TOO_LARGE.search(str(error))) and not _RATE_LIMIT.search(str(error))
    )
