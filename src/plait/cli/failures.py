"""How an error or a warning reaches the person at the terminal."""

import os
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import plait
from plait.cli.output import note
from plait.errors import PlaitError, RunFailed, describe

INTERRUPTED = 130

_verbose = False


def set_verbose(wanted: bool) -> None:
    global _verbose
    _verbose |= wanted


def is_verbose() -> bool:
    return _verbose


@contextmanager
def reported() -> Iterator[None]:
    """Turn whatever the block raises into a message and an exit status."""
    global _verbose
    _verbose = False
    try:
        try:
            with _plain_warnings():
                yield
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes once more as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except Exception as error:
        report(error)
        sys.exit(1)


@contextmanager
def _plain_warnings() -> Iterator[None]:
    """Python would quote the line that a warning is about, which tells nothing if it is this program's."""
    usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], filename: str, *more: Any) -> None:
        if Path(filename).is_relative_to(Path(__file__).parent):
            note(str(message), "yellow")
        else:
            usual(message, category, filename, *more)

    with warnings.catch_warnings():
        warnings.showwarning = show  # type: ignore[assignment]
        yield


def report(error: Exception) -> None:
    if _verbose:
        note("".join(traceback.format_exception(error)).rstrip())
    note(f"Error: {describe(error)}", "red")
    cause: BaseException | None = error
    if isinstance(error, RunFailed):
        cause = error.cause
        if cause and cause.__cause__ and not isinstance(cause.__cause__, Exception):
            # Such as SystemExit, which the run reports as an error of its own.
            cause = cause.__cause__
    if cause and not isinstance(cause, PlaitError) and not _verbose:
        where = f"It was raised at {found}. " if (found := place(cause)) else ""
        note(f"{where}--verbose shows the traceback.")


def place(error: BaseException) -> str | None:
    """The file and line of the user's own code that an error comes from."""
    lines = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        lines.append((error.filename, error.lineno))
    libraries = [os.path.dirname(plait.__file__), *map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))]
    for name, line in reversed(lines):
        file = Path(name)
        if not name.startswith("<") and not any(map(file.is_relative_to, libraries)):
            return f"{file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file}, line {line}"
    return None
