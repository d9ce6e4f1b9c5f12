"""What an error from a user's code may do to a run, and who may read it."""

import asyncio
import signal
import sys
import threading
from contextlib import suppress
from functools import reduce
from types import TracebackType
from typing import Any

from langgraph.errors import GraphBubbleUp

from plait.errors import PlaitError, describe
from plait.runtime.context import Unwind

_MAX_ERROR_LENGTH = 2**20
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
    """An error as plain data: its classes, most specific first, its text, and its simple attributes."""
    error = cause_of(error)
    plain = {name: it for name, it in vars(error).items() if type(it) in (str, int, float, bool, type(None))}
    classes = [f"{kind.__module__}:{kind.__qualname__}" for kind in type(error).__mro__[:-2]]
    text = error.args[0] if isinstance(error, KeyError) and error.args else error
    return {"classes": classes, "text": str(text)[:_MAX_ERROR_LENGTH], "attributes": plain}


def recorded_error(record: dict[str, Any]) -> Exception:
    """An error like the recorded one, of its most specific class that is loaded. Nothing is imported or called."""
    for name in record["classes"]:
        module, _, path = name.partition(":")
        with suppress(KeyError, TypeError, AttributeError):
            kind: Any = reduce(lambda owner, part: vars(owner)[part], path.split("."), sys.modules[module])
            if isinstance(kind, type) and issubclass(kind, Exception):
                builtin: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
                error: Exception = builtin.__new__(kind)
                error.args = (record["text"],)
                vars(error).update(record["attributes"])
                # A class that can't be shown without more of its attributes is passed over.
                str(error)
                return error
    return PlaitError(record["text"])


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
