"""Writing to the terminal. Results go to standard output, and remarks to standard error."""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any, TextIO

from rich.console import Console
from rich.text import Text

from plait.errors import describe

if TYPE_CHECKING:
    from plait.events import Wait

# Control characters, those that reverse the direction of text, and halves of surrogate pairs.
_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_GAP = "  "
# A run may sleep for longer than a datetime can say.
_YEAR_9999 = 253_370_764_800


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # Rich would exit on the spot, even in the middle of a run.
        self.quiet = True
        raise BrokenPipeError


def printable(text: str) -> str:
    """Text that a terminal shows and does not act on."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def brief(value: Any, width: int) -> str:
    """A value on one short line."""
    from plait.jsonable import as_text

    line = " ".join(as_text(value).split())
    return line if len(line) <= width else f"{line[: width - 1]}…"


def local_time(timestamp: float) -> str:
    return (
        f"{datetime.fromtimestamp(timestamp):%Y-%m-%d %H:%M:%S}"
        if timestamp < _YEAR_9999
        else "9999 or later"
    )


def wait_text(wait: "Wait") -> str:
    """What a node waits for, and until when."""
    until = "" if wait.wake_at is None else f" until {local_time(wait.wake_at)}"
    return (
        f"{wait.node_id} waits for the signal {wait.signal!r}{until}"
        if wait.signal
        else f"{wait.node_id} sleeps{until}"
    )


def show(text: str = "", style: str = "") -> None:
    _Console(soft_wrap=True).print(Text(printable(text), style))


def note(text: str = "", style: str = "dim") -> None:
    _Console(stderr=True, soft_wrap=True).print(Text(printable(text), style))


def show_table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Columns that are never cut or wrapped, so that an id can be copied."""
    lines = [[Text(printable(str(cell))) for cell in row] for row in (heads, *rows)]
    for column in list(zip(*lines, strict=True))[:-1]:
        width = max(cell.cell_len for cell in column)
        for cell in column:
            cell.align("left", width)
    for index, cells in enumerate(lines):
        show(_GAP.join(cell.plain for cell in cells).rstrip(), "" if index else "bold")


def show_json(value: Any, file: TextIO | None = None) -> None:
    """Any value as one line of JSON."""
    from plait.jsonable import jsonable

    print(json.dumps(jsonable(value)), file=file, flush=True)


def note_next_page(cursor: str | None) -> None:
    if cursor:
        note(f"For more, add: --cursor {cursor}")


def reserve_stdout() -> TextIO:
    """Standard output, for the caller alone. What anything else prints from now on goes to standard error."""
    sys.stdout.flush()
    reserved = os.fdopen(os.dup(1), "w", encoding="utf-8")
    # By descriptor too, for subprocesses and native code.
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return reserved


@contextmanager
def json_output(wanted: bool) -> Iterator[TextIO | None]:
    """Where JSON lines go. If an error leaves no result, it is the last of them."""
    if not wanted:
        yield None
        return
    with reserve_stdout() as out:
        try:
            yield out
        except Exception as error:
            show_json({"type": "error", "error": describe(error)}, out)
            raise


def has_terminal() -> bool:
    """Whether there is a person to ask."""
    return sys.stdin.isatty() and sys.stderr.isatty()


def read_line(prompt: str) -> str:
    """A line from the terminal. Raises `EOFError` at Ctrl-D, and `KeyboardInterrupt` at Ctrl-C."""
    try:
        if sys.stdout.isatty():
            _enable_line_editing()
            return input(printable(prompt)).strip()
        print(printable(prompt), end="", file=sys.stderr, flush=True)
        return input().strip()
    except (EOFError, KeyboardInterrupt):
        note()
        raise


def _enable_line_editing() -> None:
    with suppress(ImportError):
        import readline  # noqa: F401
