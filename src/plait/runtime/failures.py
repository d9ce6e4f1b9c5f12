"""What an error from a user's code may do to a run, and who may read it."""

import asyncio
import re
import signal
import threading
from contextlib import suppress
from types import TracebackType
from typing import Any

from langgraph.errors import GraphBubbleUp

from plait.errors import PlaitError, describe
from plait.runtime.context import Unwind
from plait.sessions.allowlist import name_of

_MAX_ERROR_LENGTH = 2**20
_SIMPLE = (int, float, bool, type(None))
_OWNER = "_plait_private_to"


class NodeFailed(PlaitError):
    """`nodes` leads from the node that failed out through those that it is nested in."""

    def __init__(self, nodes: list[str], cause: Exception) -> None:
        where = "".join(f" in {node!r}" for node in nodes[1:])
        super().__init__(f"Node {nodes[0]!r}{where} failed: {describe(cause)}")
        self.nodes, self.cause = nodes, cause


class Replayed(Unwind):
    """Brings a step the outcome that it had in a recording: a `result`, an `error`, or both if the error `halts`."""

    def __init__(self, result: Any, error: Exception | None, halts: bool) -> None:
        self.result, self.error, self.halts = result, error, halts


def cause_of(error: Exception) -> Exception:
    """The error that a user's code raised, without the names of the nodes around it."""
    return error.cause if isinstance(error, NodeFailed) else error


def is_failure(error: BaseException) -> bool:
    """Whether an error means that something went wrong. A pause, a cancel and a jump to a parent graph don't."""
    return isinstance(error, Exception) and not isinstance(error, GraphBubbleUp)


class _Contained:
    """Turns what would end the process or pass for a cancel, such as `SystemExit`, into an ordinary error."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None or isinstance(error, Exception | Unwind | GeneratorExit):
            return
        if isinstance(error, asyncio.CancelledError):
            if (task := asyncio.current_task()) is None or task.cancelling():
                return
            raise PlaitError("It raised CancelledError, though nothing cancelled the run.") from error
        if isinstance(error, SystemExit):
            raise PlaitError(f"It called sys.exit({error.code!r}). Raise an error instead.") from error
        if isinstance(error, KeyboardInterrupt) and _ctrl_c_raises():
            return
        raise PlaitError(f"It raised {describe(error)}.") from error


contained = _Contained()


def _ctrl_c_raises() -> bool:
    """Whether a `KeyboardInterrupt` may be a person's. Under `asyncio.run`, Ctrl-C cancels the main task instead."""
    return (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )


def error_record(error: Exception) -> dict[str, Any]:
    """An error as plain data: its classes, most specific first, its text, and its simple arguments and attributes."""
    error = cause_of(error)
    text = str(error)[:_MAX_ERROR_LENGTH]
    return {
        "classes": [name_of(kind) for kind in type(error).__mro__[:-2]],
        "text": text,
        "args": list(error.args) if all(map(_is_simple, error.args)) else [text],
        "attributes": {name: value for name, value in vars(error).items() if _is_simple(value)},
    }


def _is_simple(value: object) -> bool:
    return len(value) <= _MAX_ERROR_LENGTH if type(value) is str else type(value) in _SIMPLE


def recorded_error(record: dict[str, Any]) -> Exception:
    """An error with the recorded one's name and text, of its most specific class that is loaded.

    Nothing is imported, and no constructor but a built-in one is called.
    """
    names, text = record["classes"], record["text"]
    for kind in filter(None, map(_loaded_error, names)):
        with suppress(Exception):
            if name_of(kind) == names[0] and str(error := _without_init(kind, record)) == text:
                return error
        with suppress(Exception):
            stand_in = type(re.split("[:.]", names[0])[-1], (kind,), {"__str__": lambda _: text})
            return _without_init(stand_in, record)
    return PlaitError(text)


def _without_init(kind: type[Exception], record: dict[str, Any]) -> Exception:
    builtin: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    error: Exception = builtin.__new__(kind, *record["args"])
    error.args = tuple(record["args"])
    vars(error).update(record["attributes"])
    return error


def _loaded_error(name: str) -> type[Exception] | None:
    """The class of this name, also if a function defined it. A file is `__main__` only when it is run."""
    kinds = [Exception]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    module, _, qualname = name.partition(":")
    named = [kind for kind in kinds if kind.__qualname__ == qualname]
    found = [kind for kind in named if kind.__module__ == module] or [
        kind for kind in named if "__main__" in (module, kind.__module__) and kind.__module__ != __name__
    ]
    return found[-1] if found else None


def mark_private(error: Exception, agent_id: str) -> None:
    """Note that an error's text may quote this agent's memory, as a provider's refusal quotes the prompt."""
    vars(error).setdefault(_OWNER, agent_id)


def private_to(error: BaseException | None) -> str | None:
    """The agent whose memory this error, or one that led to it, may quote."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if owner := vars(error).get(_OWNER):
            return str(owner)
        error = error.cause if isinstance(error, NodeFailed) else error.__cause__ or error.__context__
    return None
