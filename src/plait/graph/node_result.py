"""The result of a finished node, as the journal keeps it until its step is in a checkpoint."""

from dataclasses import dataclass, field
from itertools import starmap
from typing import Any, Literal, NamedTuple, Self

from langgraph.types import Send

from plait.graph.routing import Target
from plait.runtime.state import Write
from plait.sessions.blobs import Tag, Tree
from plait.sessions.codec import Codec
from plait.sessions.keys import STATE_KEY_MESSAGES

PREFIX = "node "


class Answer(NamedTuple):
    """Where `last_response` came from."""

    node: str
    author: str
    truncated: bool
    structured: bool


@dataclass(slots=True)
class NodeResult:
    """The names of these fields are stored."""

    node: str
    # The place of the `Send` that led to the node, if one did.
    place: int | None
    writes: list[Write]
    goto: list[Target] = field(default_factory=list)
    # "router": its conditional edges are still to be asked. "diverted": it follows only `goto`.
    # "parent": the writes and `goto` are for the graph around this one.
    stage: Literal["router", "routed", "diverted", "parent"] = "router"
    answer: tuple[Any, ...] | None = None
    # Whether its `user_input` also replaces the user's message in the history.
    restates: bool = False
    # How many of `goto`, at its end, the routers chose. `None` if there are none to ask.
    routed: int | None = None

    @property
    def order(self) -> tuple[int, str]:
        return order(self.node, self.place)

    def encode(self, codec: Codec, *, combined: bool) -> dict[str, Tree]:
        """`combined` says that Plait, and no user's function, put the writes together. `messages` always is."""

        def write(key: str, value: Any) -> Tree:
            tree = codec.encode(value, f"State key {key!r}", combined=combined or key == STATE_KEY_MESSAGES)
            return [Tag.TUPLE, key, tree]

        return {
            "node": self.node,
            "place": self.place,
            "writes": [Tag.LIST, *starmap(write, self.writes)],
            "goto": encode_targets(self.goto, codec),
            "stage": self.stage,
            "answer": self.answer and codec.encode(self.answer, "The answer"),
            "restates": self.restates,
        }

    @classmethod
    def decode(cls, tree: Tree, codec: Codec) -> Self:
        fields = {name: codec.decode(item) if type(item) is list else item for name, item in tree.items()}
        return cls(**fields)


def segment(node: str, place: int | None) -> str:
    """A node's part of a path."""
    return node if place is None else f"{node}|{place}"


def order(node: str, place: int | None) -> tuple[int, str]:
    """Sorts the nodes of a step as LangGraph does when it applies their writes."""
    return (-1 if place is None else place, node)


def encode_targets(goto: list[Target], codec: Codec) -> Tree:
    def encode(to: Target) -> Tree:
        has_history = isinstance(to, Send) and isinstance(to.arg, dict) and STATE_KEY_MESSAGES in to.arg
        return codec.encode(to, f"The Send to {getattr(to, 'node', to)!r}", combined=has_history)

    return [Tag.LIST, *map(encode, goto)]
