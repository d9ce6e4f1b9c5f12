"""LangGraph's channels in one run of a graph: which nodes they make due, and how a step's writes change them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from langgraph.channels import LastValue
from langgraph.checkpoint.base import Checkpoint
from langgraph.checkpoint.base.id import uuid6

from plait.runtime.state import Write

# What a channel that holds nothing gives a checkpoint.
_EMPTY: Any = LastValue(Any).checkpoint()


class Finished(NamedTuple):
    """A node's writes. `place` is that of its `Send`, or -1 if an edge led to it, so these sort as they merge."""

    place: int
    node: str
    writes: list[Write]


class Channels:
    """`pregel` is the compiled graph, and `checkpoint` is always the latest."""

    def __init__(self, pregel: Any, checkpoint: Checkpoint) -> None:
        self._nodes, self._triggered, self.checkpoint = pregel.nodes, pregel.trigger_to_nodes, checkpoint
        values = checkpoint["channel_values"]
        self._all = {key: it.from_checkpoint(values.get(key, _EMPTY)) for key, it in pregel.channels.items()}

    def due_nodes(self) -> list[str]:
        """The nodes that have a trigger which they have not yet seen."""
        updated = self.checkpoint["updated_channels"]
        names = {name for key in updated for name in self._triggered.get(key, ())} if updated else self._nodes
        return sorted(filter(self._is_due, names))

    def _is_due(self, name: str) -> bool:
        versions: Any = self.checkpoint["channel_versions"]
        seen = self.checkpoint["versions_seen"].get(name, {})
        return any(
            self._all[key].is_available() and versions.get(key, 0) > seen.get(key, -1)
            for key in self._nodes[name].triggers
        )

    def read(self, keys: Iterable[str]) -> dict[str, Any]:
        return {key: channel.get() for key in keys if (channel := self._all[key]).is_available()}

    def merge(self, finished: Sequence[Finished], step: int) -> set[str]:
        """Apply a step's writes and make its checkpoint. Returns the channels that changed."""
        channels, before = self._all, self.checkpoint
        versions: dict[str, Any] = before["channel_versions"]
        seen, consumed = dict(before["versions_seen"]), set()
        writes: defaultdict[str, list[Any]] = defaultdict(list)
        for place, node, written in sorted(finished):
            triggers = self._nodes[node].triggers if place < 0 else ()
            seen[node] = seen.get(node, {}) | {key: versions[key] for key in triggers if key in versions}
            consumed |= {key for key in triggers if channels[key].consume()}
            for key, value in written:
                writes[key].append(value)
        changed = {key for key, values in writes.items() if channels[key].update(values)}
        # The others learn that a step has passed, which empties those that last for one.
        others = [key for key in before["channel_values"] if key in channels and key not in changed]
        changed |= {key for key in others if channels[key].is_available() and channels[key].update(())}
        if not any(key in self._triggered and channels[key].is_available() for key in changed):
            # No edge leads on, so it is the turn of the deferred nodes.
            changed |= {key for key, channel in channels.items() if channel.finish()}
        versions = versions | dict.fromkeys(changed | consumed, max(versions.values()) + 1)
        held = ((key, channels[key].checkpoint()) for key in versions if key in channels)
        self.checkpoint = {
            "v": before["v"],
            "id": str(uuid6(clock_seq=step)),
            "ts": datetime.now(UTC).isoformat(),
            "channel_values": {key: value for key, value in held if value is not _EMPTY},
            "channel_versions": versions,
            "versions_seen": seen,
            "updated_channels": sorted([key for key in changed if channels[key].is_available()]),
        }
        return changed | consumed
