"""The checkpoints of one graph in one turn.

Each turn starts LangGraph on a new checkpoint that holds the state and nothing else, so a failed or
abandoned turn leaves no half-filled join behind, and the graph may change between turns. The root
graph's checkpoints are the session's history. A nested graph keeps its latest one in the journal.
"""

from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, cast

from langgraph.checkpoint.base import WRITES_IDX_MAP, Checkpoint, CheckpointMetadata
from langgraph.checkpoint.base.id import uuid6
from langgraph.checkpoint.serde.types import ERROR
from langgraph.constants import START
from langgraph.types import Send

from plait.errors import StateError
from plait.graph.engine.sends import restore_timeouts
from plait.sessions.blobs import Tag, Tree, pack, unpack
from plait.sessions.codec import Codec
from plait.sessions.head import state_only
from plait.sessions.records import JOIN, SENDS, TRIGGER, VERSION, Record, record_name, stored_records
from plait.sessions.values import Chunked, Values
from plait.sessions.writer import SessionWriter

NESTED = "checkpoint"
BEFORE_START = -1
_LANGGRAPH_FORMAT = 4
# The channels that make nodes run.
_DUE = (TRIGGER, JOIN, SENDS)
_CHECKPOINT_KEYS = Checkpoint.__annotations__.keys() - {"channel_values"}


def nested_record(tree: Tree) -> Record:
    return {**unpack(tree["header"]), "values": tree["values"]}


def for_langgraph(record: Record, values: dict[str, Any]) -> Checkpoint:
    """A record and its channels' values as a checkpoint, which LangGraph may change in place."""
    checkpoint = {key: record[key] for key in _CHECKPOINT_KEYS if key in record}
    copies = {"channel_values": dict(values), "channel_versions": dict(record["channel_versions"])}
    return cast(Checkpoint, checkpoint | copies)


class Checkpoints:
    """`path` is the place of a nested graph in the run; `namespace` is LangGraph's `checkpoint_ns`."""

    def __init__(
        self,
        writer: SessionWriter,
        codec: Codec,
        growing: Collection[str] = (),
        lists: dict[str, Chunked] | None = None,
        path: str = "",
        namespace: str = "",
        version: int = 1,
    ) -> None:
        self._stamp = {VERSION: version} if version > 1 else {}
        self.writer, self.path, self.namespace = writer, path, namespace
        self.values = Values(codec, growing, {} if lists is None else lists)
        self.record: Record | None = None
        # The value of every channel at the latest checkpoint.
        self.channels: dict[str, Any] = {}
        self._journaled_tasks: set[str] = set()
        # Since the latest checkpoint: the nodes that finished, and those whose routers were asked.
        self._ran: set[str] = set()
        self._routed: set[str] = set()
        # Each node's targets, marked if a router chose them, under the order of the node's writes.
        self._targets: dict[tuple[int, str], list[tuple[str | Send, bool]]] = {}
        self._carried: dict[str, Any] = {}

    @property
    def state(self) -> dict[str, Any]:
        return state_only(self.channels)

    @property
    def step(self) -> int:
        """The number of the step that follows the latest checkpoint. The first node runs in step 1."""
        return int(self.record["metadata"]["step"]) + 1 if self.record else BEFORE_START

    @property
    def step_path(self) -> str:
        return f"{self.path}/{self.step}"

    async def records(self) -> AsyncIterator[Record]:
        """The checkpoints of every namespace, newest first."""
        writer = self.writer
        if not self.path:
            async for record in stored_records(writer.storage, writer.key, writer.head.checkpoints):
                yield record
        elif tree := writer.journal.at(self.path).get(NESTED):
            yield nested_record(tree)

    async def load(self, checkpoint_id: str | None = None) -> bool:
        """Go to the latest checkpoint, or the given one. False if there is none."""
        if self.record and checkpoint_id in (None, self.record["id"]):
            return True
        async for record in self.records():
            if record["namespace"] == self.namespace and checkpoint_id in (None, record["id"]):
                self.record, self.channels = record, await self.decode(record["values"])
                return True
        return False

    async def latest(self) -> Record | None:
        """Return the latest checkpoint with its blobs loaded, but not decoded, since it may need an upgrade."""
        async for record in self.records():
            await self.writer.fetch(record["values"].values())
            return record
        return None

    def go_to(self, record: Record) -> None:
        """Go to the checkpoint that `latest` gave."""
        self.channels = {key: self.values.decode(key, tree) for key, tree in record["values"].items()}
        self.record = record

    def replace(self, record: Record) -> None:
        """Store an upgraded checkpoint in place of the latest."""
        self._put(record | self._stamp)

    async def decode(self, trees: dict[str, Tree]) -> dict[str, Any]:
        await self.writer.fetch(trees.values())
        return {key: self.values.decode(key, tree) for key, tree in trees.items()}

    def begin(self, state: dict[str, Any], unchanged: dict[str, Tree], input: Any = None) -> None:
        """Make the first checkpoint of a turn. `unchanged` has the trees that are known already."""
        self.channels = {**state, START: input or {}}
        record = {
            "v": _LANGGRAPH_FORMAT,
            "id": str(uuid6(clock_seq=BEFORE_START)),
            "ts": datetime.now(UTC).isoformat(),
            "channel_versions": dict.fromkeys(self.channels, 1),
            "versions_seen": {},
            "updated_channels": [START],
            "metadata": {"source": "input", "step": BEFORE_START},
            "parent": None,
            "values": unchanged | self._encode(self.channels.keys() - unchanged.keys(), self.channels),
        }
        self._store(record, replace=False)

    def show(self, changes: dict[str, Any], *, on_top: bool = False) -> None:
        """Show as the session's state the latest checkpoint with `changes`, from a step that is half done.

        With `on_top`, the changes that were shown before stay.
        """
        trees = self.writer.head.state if on_top else self.record["values"] if self.record else {}
        for key, value in changes.items():
            # A value that can't be stored is why the run failed, which has been reported.
            with suppress(StateError):
                if not self.path:
                    trees = trees | self._encode([key], changes)
                self.channels = self.channels | {key: value}
        if not self.path:
            self.writer.head.state = state_only(trees)

    def rewrite(self, changes: dict[str, Any]) -> None:
        """Change state keys in the root graph's last checkpoint of a turn."""
        assert self.record is not None
        self.show(changes)
        self.record["values"] = self.record["values"] | self.writer.head.state
        self.writer.put(record_name(self.record["number"]), pack(self.record))

    def amend(self, channels: dict[str, Any], removed: Collection[str]) -> None:
        """Change the root graph's latest checkpoint, that of a fork."""
        record = self.record
        assert record is not None
        self.channels = {key: value for key, value in self.channels.items() if key not in removed} | channels
        kept = {key: tree for key, tree in record["values"].items() if key not in removed}
        record["values"] = kept | self._encode(channels, channels)
        version = max(record["channel_versions"].values()) + 1
        record["channel_versions"] |= dict.fromkeys(channels, version)
        record["updated_channels"] = sorted({*record["updated_channels"], *channels}.difference(removed))
        del record["edited"]
        self.writer.put(record_name(record["number"]), pack(record))

    def note_finished(self, node: str) -> None:
        self._ran.add(node)

    def note_targets(self, order: tuple[int, str], goto: Sequence[str | Send], routed: int | None) -> None:
        """Note where a node leads, so that a fork with other state can ask its routers again.

        The last `routed` of `goto` are the routers'. Those of a `Send`'s node stand: they saw its own writes.
        """
        own, (place, node) = len(goto), order
        if routed is not None and place < 0:
            self._routed.add(node)
            own -= routed
        self._targets[order] = [(target, index >= own) for index, target in enumerate(goto)]

    def skip_writes(self, task_id: str) -> None:
        """The journal has this task's result in Plait's own form, so its writes need no copy."""
        self._journaled_tasks.add(task_id)

    def needs_writes(self, task_id: str) -> bool:
        return task_id not in self._journaled_tasks

    def carry(self, key: str, value: Any) -> None:
        """Have the next checkpoint hold a key for which the graph has no channel."""
        self._carried[key] = value

    async def advance(
        self,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        changed: Collection[str],
        parent: str | None,
    ) -> None:
        """Go to a new checkpoint, in which the `changed` channels have new values, and commit it."""
        ran = bool(self._ran)
        self.save(checkpoint, metadata, changed, parent)
        if not (ran and any(key.startswith(_DUE) for key in checkpoint.get("updated_channels") or ())):
            # No node has run yet, or none follows, so this checkpoint can share the next commit.
            self.writer.commit_after_linger()
        else:
            await self.writer.commit_checkpoint()

    def save(
        self,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        changed: Collection[str],
        parent: str | None,
    ) -> None:
        values = checkpoint["channel_values"] | self._carried
        if values.get(SENDS):
            values[SENDS] = restore_timeouts(values[SENDS])
        versions = checkpoint["channel_versions"] | dict.fromkeys(self._carried, 1)
        changed = {*changed, *self._carried}
        before: dict[str, Tree] = self.record["values"] if self.record else {}
        kept = [key for key in before if key in versions and key not in changed]
        # A checkpoint that follows no other has to store all its values.
        fresh = [key for key in values if key in changed or key not in before]
        trees = {key: before[key] for key in kept} | self._encode(fresh, values)
        record = {
            **checkpoint,
            "channel_versions": versions,
            "metadata": metadata,
            "parent": parent,
            "values": trees,
        }
        del record["channel_values"]
        if self.record:
            self.writer.journal.supersede(self.step_path)
        self.channels = {key: self.channels[key] for key in kept} | values
        self._journaled_tasks.clear()
        self._store(record, replace=bool(self.record and self.record["updated_channels"] == [START]))

    def _encode(self, keys: Iterable[str], values: dict[str, Any]) -> dict[str, Tree]:
        return {key: self.values.encode(key, values[key]) for key in keys}

    def _store(self, record: Record, *, replace: bool) -> None:
        writer, head = self.writer, self.writer.head
        record |= {"namespace": self.namespace, "ran": sorted(self._ran), **self._stamp}
        if self._routed and not self.path:
            record["routed"] = self._routers_choices()
        self._ran, self._routed, self._targets = set(), set(), {}
        self.record = record
        if self.path:
            self._put(record)
            return
        head.checkpoints += not replace
        record |= {
            "number": head.checkpoints,
            "invocation_id": head.invocation_id,
            "events": writer.event_count,
        }
        if head.agent_states:
            record["agent_states"] = dict(head.agent_states)
        if head.windows:
            record["windows"] = head.windows
        self._put(record)

    def _put(self, record: Record) -> None:
        if self.path:
            header = pack({key: value for key, value in record.items() if key != "values"})
            self.writer.journal.put(self.path, NESTED, {"header": header, "values": record["values"]})
        else:
            self.writer.put(record_name(record["number"]), pack(record))
            self.writer.head.state = state_only(record["values"])

    def _routers_choices(self) -> dict[str, Any]:
        """Whose routers were asked, the nodes that only they chose, and the places of their `Send`s."""
        targets = [target for _, targets in sorted(self._targets.items()) for target in targets]
        sends = [routed for target, routed in targets if isinstance(target, Send)]
        names = {target for target, _ in targets if isinstance(target, str)}
        commanded = {target for target, routed in targets if isinstance(target, str) and not routed}
        return {
            "by": sorted(self._routed),
            "to": sorted(names - commanded),
            "sends": [place for place, routed in enumerate(sends) if routed],
        }

    def save_writes(self, checkpoint_id: str, task_id: str, writes: Sequence[tuple[str, Any]]) -> None:
        if any(channel == ERROR for channel, _ in writes):
            # With its output, a task that failed halfway would count as finished.
            writes = [(c, str(value) if c == ERROR else value) for c, value in writes if c in WRITES_IDX_MAP]
        journal, key = self.writer.journal, self._writes_key(checkpoint_id) + task_id
        stored = dict(journal.at(self.step_path).get(key, {}))
        for index, (channel, value) in enumerate(writes):
            value = restore_timeouts([value])[0] if channel == SENDS and isinstance(value, Send) else value
            slot = str(WRITES_IDX_MAP.get(channel, index))
            if channel in WRITES_IDX_MAP or slot not in stored:
                stored[slot] = [
                    Tag.TUPLE,
                    channel,
                    self.values.codec.encode(value, "A task's result", combined=True),
                ]
        journal.put(self.step_path, key, stored)

    def writes(self, record: Record) -> list[tuple[str, str, Any]]:
        prefix = self._writes_key(record["id"])
        entries = self.writer.journal.at(f"{self.path}/{record['metadata']['step'] + 1}")
        return [
            (key.removeprefix(prefix), channel, self.values.codec.decode(tree))
            for key, stored in entries.items()
            if key.startswith(prefix)
            for _, channel, tree in stored.values()
        ]

    @staticmethod
    def _writes_key(checkpoint_id: str) -> str:
        return f"writes {checkpoint_id} "
