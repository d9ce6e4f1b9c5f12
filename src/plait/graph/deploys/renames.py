"""Giving renamed nodes their new names in what a session has stored.

Only the paths of the unfinished step keep the old names, since interrupts' ids and idempotency keys are made
from those. The step's `FORMER_NAMES` entry in the journal says under which name each node began it.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from langgraph.types import Overwrite, Send

from plait.graph.node_result import Answer, NodeResult
from plait.graph.routing import Target
from plait.graph.schema import ANSWER
from plait.sessions.head import OpenInterrupt
from plait.sessions.journal import Journal
from plait.sessions.keys import STATE_KEY_MESSAGES, STATE_KEY_NODE_RESPONSES, STATE_KEY_NODE_STRUCTURED
from plait.sessions.records import JOIN, SENDS, TRIGGER, Record
from plait.types import Content

FORMER_NAMES = "former names"
_BY_NODE = (STATE_KEY_NODE_RESPONSES, STATE_KEY_NODE_STRUCTURED)


@dataclass(frozen=True, slots=True)
class Renames:
    """New names by old ones: of a graph's `nodes`, of the `outer` graphs' nodes, and of the history's `speakers`.

    A nested graph's speakers are given as `graph/node`, which is how their authors' names end.
    """

    nodes: Mapping[str, str]
    speakers: Mapping[str, str] = field(default_factory=dict)
    outer: Mapping[str, str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.nodes or self.speakers or self.outer)

    def node(self, name: str) -> str:
        return self.nodes.get(name, name)

    def channel(self, channel: str) -> str:
        if channel.startswith(TRIGGER):
            return TRIGGER + self.node(channel.removeprefix(TRIGGER))
        if channel.startswith(JOIN):
            for old, new in self.nodes.items():
                channel = new.join(re.split(rf"(?<=[:+]){re.escape(old)}(?=[:+]|$)", channel))
        return channel

    def header(self, record: Record) -> Record:
        """Return a checkpoint with the new names in all but its values' contents."""

        def channels(by_channel: dict[str, Any]) -> dict[str, Any]:
            return {self.channel(name): item for name, item in by_channel.items()}

        renamed = record | {
            "values": channels(record["values"]),
            "channel_versions": channels(record["channel_versions"]),
            "versions_seen": {self.node(node): channels(it) for node, it in record["versions_seen"].items()},
            "updated_channels": sorted(map(self.channel, record["updated_channels"])),
            "ran": sorted(map(self.node, record["ran"])),
        }
        if routed := record.get("routed"):
            renamed["routed"] = routed | {part: sorted(map(self.node, routed[part])) for part in ("by", "to")}
        return renamed

    def affects(self, channel: str) -> bool:
        """Return whether a channel's value may hold names."""
        return channel in (*_BY_NODE, STATE_KEY_MESSAGES, ANSWER, SENDS) or channel.startswith(JOIN)

    def value(self, channel: str, value: Any) -> Any:
        """Return a channel's value, or an update to it, with the new names."""
        if isinstance(value, Overwrite):
            return Overwrite(self.value(channel, value.value))
        if channel in _BY_NODE and isinstance(value, dict):
            # A nested graph starts with a copy of these keys of the graph around it.
            names = {**self.outer, **self.nodes}
            kept = {name: item for name, item in value.items() if name not in names}
            return kept | {names[name]: item for name, item in value.items() if name in names}
        if channel == STATE_KEY_MESSAGES and isinstance(value, list):
            return [self._message(message) for message in value]
        if channel == ANSWER and value:
            answer = Answer(*value)
            author = self.node(answer.author) if answer.author == answer.node else answer.author
            return tuple(answer._replace(node=self.node(answer.node), author=author))
        if channel == SENDS:
            return self._targets(value)
        if channel.startswith(JOIN):
            # A deferred node's join is a pair of the branches that have arrived and whether all have ended.
            if isinstance(value, tuple):
                return (self.value(channel, value[0]), *value[1:])
            return set(map(self.node, value))
        return value

    def result(self, done: NodeResult) -> NodeResult:
        destination = Renames(self.outer, self.speakers) if done.stage == "parent" else self
        return replace(
            done,
            node=self.node(done.node),
            writes=[(key, self.value(key, value)) for key, value in done.writes],
            goto=destination._targets(done.goto),
            answer=self.value(ANSWER, done.answer),
        )

    def interrupt(self, interrupt: OpenInterrupt, step_path: str) -> OpenInterrupt:
        """Return an interrupt under its node's new name, if that is a node of the step at `step_path`."""
        within = interrupt.path.removeprefix(f"{step_path}/")
        if within == interrupt.path or any(part.isdecimal() for part in within.split("/")[1:]):
            return interrupt
        author = interrupt.author if "/@" in within else self.node(interrupt.author)
        return interrupt.model_copy(update={"node_id": self.node(interrupt.node_id), "author": author})

    def note_former_names(self, journal: Journal, step_path: str, due: Iterable[str]) -> None:
        """Have the nodes that are `due`, given by their stored names, keep their paths in this step."""
        earlier = journal.at(step_path).get(FORMER_NAMES, {})
        if former := {self.nodes[name]: earlier.get(name, name) for name in due if name in self.nodes}:
            others = {name: first for name, first in earlier.items() if name not in self.nodes}
            journal.put(step_path, FORMER_NAMES, others | former)

    def _targets(self, targets: Iterable[Target]) -> list[Target]:
        return [
            Send(self.node(to.node), self._arg(to.arg), timeout=to.timeout)
            if isinstance(to, Send)
            else self.node(to)
            for to in targets
        ]

    def _arg(self, arg: Any) -> Any:
        if type(arg) is not dict:
            return arg
        return arg | {key: self.value(key, arg[key]) for key in (*_BY_NODE, STATE_KEY_MESSAGES) if key in arg}

    def _message(self, message: Any) -> Any:
        if isinstance(message, Content) and message.author:
            old = "/".join(message.author.split("/")[-2:])
            if old in self.speakers:
                return message.model_copy(
                    update={"author": message.author.removesuffix(old) + self.speakers[old]}
                )
        return message


def name_in_step(journal: Journal, step_path: str, node: str) -> str:
    """Return the name that a node has in the paths of a step."""
    former: dict[str, str] | None = journal.at(step_path).get(FORMER_NAMES)
    return former.get(node, node) if former else node


def with_current_names(journal: Journal, path: str) -> str:
    """Return a stored path with each node under the name that it has now."""
    segments = path.split("/")
    current = []
    for index, segment in enumerate(segments):
        former = journal.at("/".join(segments[:index])).get(FORMER_NAMES, {})
        name, bar, place = segment.partition("|")
        current.append(next((new for new, old in former.items() if old == name), name) + bar + place)
    return "/".join(current)
