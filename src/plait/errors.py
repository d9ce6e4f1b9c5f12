"""Every error that Plait raises. Those for a wrong argument are `ValueError`s too."""

import builtins
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from difflib import get_close_matches

__all__ = [
    "Blocked",
    "CodeExecutionError",
    "GraphError",
    "InvalidArgument",
    "LeaseLost",
    "LimitExceeded",
    "MissingExtra",
    "ModelError",
    "NotAnApprover",
    "OutputError",
    "Overloaded",
    "PlaitError",
    "ResumeError",
    "RunFailed",
    "SessionBusy",
    "SessionNotFound",
    "StateError",
    "StorageError",
    "ToolError",
    "Unavailable",
]


class PlaitError(Exception):
    """The base of all Plait's errors."""


class InvalidArgument(PlaitError, ValueError):
    """A call was given a value that it can't use. Nothing was changed."""


class GraphError(InvalidArgument):
    """A graph is wrongly built, or a node routed or wrote where the graph doesn't allow it."""


class StateError(InvalidArgument):
    """A value can't be stored: its type is not allowed, or it is too large or too deep."""


class ResumeError(InvalidArgument):
    """A message doesn't fit what the session waits for. Nothing was changed."""


class NotAnApprover(ResumeError):
    """An answer came from somebody whom the interrupt doesn't name. It stays open."""


class SessionNotFound(InvalidArgument):
    """There is no such session."""


class MissingExtra(PlaitError, ImportError):
    """A feature needs an optional dependency. The message has the install command."""


class SessionBusy(PlaitError):
    """Another run holds the session. If its process died, it is free after `retry_after` seconds."""

    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Overloaded(PlaitError):
    """Too much is going on at once. Nothing was changed, and the same request may work later."""


class Unavailable(PlaitError):
    """Runs can't be taken now: the server is stopping, or what runs them is unreachable."""


class StorageError(PlaitError):
    """The database is unreachable, full, locked, damaged, or from a newer release."""

    # Whether a server could not be reached, which may pass by itself.
    _is_outage = False


class LeaseLost(StorageError):
    """Another worker took the session over, or it was deleted, so this worker's write was refused."""


class ModelError(PlaitError):
    """A model gave no usable reply. `retryable` says whether the same request may work later."""

    def __init__(self, message: str, *, status_code: int | None = None, retryable: bool = False) -> None:
        super().__init__(message)
        self.status_code = status_code
        self.retryable = retryable


class OutputError(PlaitError):
    """A model's output still failed its schema after one request to repair it."""


class ToolError(PlaitError):
    """A tool could not be called, or reported a failure."""


class CodeExecutionError(PlaitError):
    """A script could not be started, failed, or ran out of time."""


class LimitExceeded(PlaitError):
    """A run reached its limit of steps, tool rounds, transfers, model calls, tokens or cost."""


class Blocked(PlaitError):
    """Raise this in a middleware to end the turn with the status `"blocked"`, and `reply` as its text."""

    def __init__(self, reply: str) -> None:
        super().__init__(reply)
        self.reply = str(reply)


class RunFailed(PlaitError):
    """A run ended in an error. `node` is the innermost node that failed, if any, and `cause` is why."""

    def __init__(self, message: str, node: str | None = None, cause: BaseException | None = None) -> None:
        super().__init__(message)
        self.node = node
        self.cause = self.__cause__ = cause


def suggest(name: object, choices: Iterable[object]) -> str:
    """A sentence that offers the nearest of `choices` to a wrong `name`, or lists them."""
    names = [str(choice) for choice in choices]
    if nearest := get_close_matches(str(name), names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(map(repr, names))}." if names else "There are none."


def check_count(name: str, value: object, *, least: int = 1, optional: bool = False) -> None:
    """Refuse an argument that is not a whole number of at least `least`."""
    if not (optional and value is None) and (type(value) is not int or value < least):
        raise InvalidArgument(f"{name} must be a whole number of at least {least}, not {value!r}.")


def describe(error: BaseException) -> str:
    """An error as one message. Plait's own speak for themselves; others need their type."""
    if isinstance(error, PlaitError):
        return str(error)
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def rebuilt(name: str, text: str) -> Exception:
    """An error from its class's name and its text. One that is neither built in nor Plait's is a `PlaitError`."""
    kind = globals().get(name) or getattr(builtins, name, None)
    if isinstance(kind, type) and issubclass(kind, Exception):
        with suppress(TypeError):
            return kind(text)
    return PlaitError(f"{name}: {text}")


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Turn a failed import inside the block into an error that says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"{feature} needs the '{extra}' extra ({error.name} is missing). "
            f"In Plait's folder, run: pip install '.[{extra}]'"
        ) from error
