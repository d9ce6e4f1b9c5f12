"""Reading a session's past steps, forking from one, and pruning them."""

from datetime import datetime
from typing import Any

from plait.errors import InvalidArgument
from plait.events import new_id
from plait.sessions import blobs, records
from plait.sessions.blobs import Blobs, pack, unpack
from plait.sessions.codec import Codec
from plait.sessions.head import is_state_key, state_only
from plait.sessions.records import JOIN, SENDS, TRIGGER, Record, record_name
from plait.sessions.session import Step
from plait.sessions.values import Values
from plait.sessions.writer import SessionWriter
from plait.storage.base import SessionKey, Storage

_EVENTS_PER_READ = 5000


def as_step(record: Record, codec: Codec) -> Step:
    begins_turn = record["metadata"]["step"] <= 0
    trees = state_only(record["values"])
    return Step(
        number=record["number"],
        invocation_id=record["invocation_id"],
        timestamp=datetime.fromisoformat(record["ts"]).timestamp(),
        ran=record["ran"],
        next=next_nodes(record, codec),
        changed=["messages", "user_input"]
        if begins_turn
        else [*filter(is_state_key, record["updated_channels"])],
        state=codec.decode(trees),
        event_count=record["events"],
    )


def next_nodes(record: Record, codec: Codec) -> list[str]:
    """The nodes that a checkpoint triggers, read from the names of LangGraph's channels."""
    nodes: list[str] = []
    for channel in record["updated_channels"]:
        if channel.startswith((TRIGGER, JOIN)):
            nodes.append(channel.rpartition(":")[2])
        elif channel == SENDS:
            nodes += [send.node for send in codec.decode(record["values"][channel])]
    return list(dict.fromkeys(nodes))


async def read_step(storage: Storage, key: SessionKey, number: int) -> Record:
    found = await storage.get(key, [record_name(number)])
    if not found:
        raise InvalidArgument(
            f"Session {key.session_id!r} has no step {number}: it was pruned, or has not happened. "
            "Its history lists those there are."
        )
    record: Record = unpack(found[record_name(number)])
    return record


async def fork(source: SessionKey, record: Record, edits: dict[str, Any], target: SessionWriter) -> None:
    """Fill the new session `target` with one step of `source`, and the events up to it."""
    storage, head = target.storage, target.head
    events = await storage.events(source, 0, record["events"]) if record["events"] else []
    copied = Blobs()
    await copied.fetch(storage, source, [record["values"], *map(unpack, events)])
    target.copy_events(events)
    for tree in copied.trees.values():
        target.cache.blobs.add(tree)
    head.begin_turn()
    head.checkpoints = record["number"]
    record["invocation_id"] = head.invocation_id
    record["values"] |= encode_state(edits, target.codec)
    if edits and "routed" in record:
        record["edited"] = True
    record["channel_versions"] = dict.fromkeys(edits, 1) | record["channel_versions"]
    head.state = state_only(record["values"])
    target.put(record_name(head.checkpoints), pack(record))


def encode_state(state: dict[str, Any], codec: Codec) -> dict[str, blobs.Tree]:
    """The trees of a state that comes from outside a run."""
    values = Values(codec, (), {})
    trees = {}
    for key, value in state.items():
        if not (isinstance(key, str) and key.isprintable() and is_state_key(key)):
            raise InvalidArgument(
                f"{key!r} can't be a state key: use printable text that doesn't start with '__'."
            )
        trees[key] = values.encode(key, codec.decode(codec.encode(value, f"State key {key!r}")))
    return trees


async def prune(writer: SessionWriter, keep: int) -> int:
    """Delete all but the last `keep` steps, and the blobs that nothing names then. Returns how many steps."""
    storage, key = writer.storage, writer.key
    steps = await storage.names(key, records.PREFIX)
    old = steps[:-keep]
    if not old:
        return 0
    live = Blobs()
    await writer.load_journal()
    kept = [unpack(data)["values"] for data in (await storage.get(key, steps[-keep:])).values()]
    await live.fetch(storage, key, [writer.head.state, *kept, *(tree for _, _, tree in writer.journal)])
    for after in range(0, writer.event_count, _EVENTS_PER_READ):
        await live.fetch(storage, key, map(unpack, await storage.events(key, after, _EVENTS_PER_READ)))
    stored = await storage.names(key, blobs.PREFIX)
    writer.delete(old + [name for name in stored if name.removeprefix(blobs.PREFIX) not in live.trees])
    writer.head.epoch = new_id()
    return len(old)
