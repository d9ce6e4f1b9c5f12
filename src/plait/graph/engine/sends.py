"""A `Send`'s timeout, kept from LangGraph's own loop, which would apply it outside the node's step."""

from typing import Any, NamedTuple

from langgraph.types import Send, TimeoutPolicy


class Timed(NamedTuple):
    """The argument of a `Send` as LangGraph is given it."""

    arg: Any
    timeout: TimeoutPolicy


def hide_timeouts(targets: Any) -> list[Any]:
    return [
        Send(to.node, Timed(to.arg, to.timeout)) if isinstance(to, Send) and to.timeout else to
        for to in targets
    ]


def restore_timeouts(sends: Any) -> list[Send]:
    """The `Send`s as they were before `hide_timeouts`, which is how they are stored."""
    return [
        Send(to.node, to.arg.arg, timeout=to.arg.timeout) if type(to.arg) is Timed else to for to in sends
    ]
