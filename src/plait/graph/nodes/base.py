"""What a kind of node has to do. Callbacks, retries, events and routing are the same for all, and not here."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from plait.agents.loop import ToolLoop
from plait.graph.callbacks import NodeCallbackContext, NodeCallbacks
from plait.runtime.context import Scope
from plait.sessions.keys import STATE_KEY_LAST_RESPONSE, STATE_KEY_NODE_RESPONSES, STATE_KEY_NODE_STRUCTURED
from plait.tools import BaseToolset


@dataclass(slots=True)
class NodeCall:
    """One attempt at a node. `state` is the graph's, or the argument of the `Send` that led here."""

    name: str
    state: Any
    scope: Scope
    callbacks: NodeCallbacks
    # Set if there are callbacks, or the node asks for it.
    callback_ctx: NodeCallbackContext | None = None
    # Set by the node: who wrote its answer if it did not itself, and whether the token limit cut that short.
    answered_by: str | None = None
    truncated: bool = False


class Node(ABC):
    """A constructor raises `InvalidArgument` for a wrong argument; the builder adds the node's name."""

    node_type: ClassVar[str]
    wants_callback_ctx: bool = False

    @abstractmethod
    async def run(self, call: NodeCall) -> Any:
        """The node's update: a dict, a `Command` or `None`. An exception fails the node."""

    def check(self, nodes: Collection[str]) -> None:  # noqa: B027
        """At compile time, raise `GraphError` if this node can't work among `nodes`."""

    def functions(self) -> Iterable[Callable[..., Any]]:
        """The user's functions whose result may be a `Command`."""
        return ()

    def loops(self, name: str) -> Iterable[tuple[str, ToolLoop]]:
        """The tool loops within this node, whose name is `name`, each with the author of its replies."""
        return ()

    def output_keys(self) -> Iterable[str]:
        """The keys of this graph's state that the node's models write to."""
        return ()

    def toolsets(self) -> Iterable[BaseToolset]:
        """What a `Runner` closes for this node."""
        return ()


def answered(name: str, text: str, response: Any = None, structured: Any = None) -> dict[str, Any]:
    """The update of a node whose work gave `text`. Its entry in `node_responses` is `response`, or the text."""
    update: dict[str, Any] = {
        STATE_KEY_LAST_RESPONSE: text,
        STATE_KEY_NODE_RESPONSES: {name: text if response is None else response},
    }
    if structured is not None:
        update[STATE_KEY_NODE_STRUCTURED] = {name: structured}
    return update
