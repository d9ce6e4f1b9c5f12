"""Reading a session's past steps, forking from one, and pruning them."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from plait.errors import InvalidArgument, ResumeError
from plait.events import new_id
from plait.sessions import blobs, records
from plait.sessions.allowlist import Allowlist
from plait.sessions.blobs import Blobs, pack, unpack
from plait.sessions.codec import Codec
from plait.sessions.head import is_state_key, state_only
from plait.sessions.keys import STATE_KEY_MESSAGES, STATE_KEY_USER_INPUT
from plait.sessions.records import JOIN, SENDS, TRIGGER, Record, record_name, stored_records
from plait.sessions.session import Step
from plait.sessions.snapshot import Snapshot
from plait.sessions.step_log import prune_log
from plait.sessions.values import Values
from plait.sessions.writer import SessionWriter
from plait.storage.base import SessionKey, Storage

_EVENTS_PER_READ = 5000


async def steps(storage: Storage, key: SessionKey, latest: int) -> AsyncGenerator[Step, None]:
    """Yield the steps from number `latest` back, each loaded only when it is asked for."""
    keys: set[str] = set()
    # Neighbouring steps have most of their items in common. Those are decoded once, and copied when read.
    values = Values(Codec(Allowlist(), Blobs(), lenient=True), keys, {})
    async with aclosing(stored_records(storage, key, latest)) as stored:
        async for record in stored:
            await values.codec.blobs.fetch(storage, key, [record["values"]])
            keys.update(trees := state_only(record["values"]))
            state = Snapshot({name: values.decode(name, tree) for name, tree in trees.items()}, keys)
            yield _as_step(record, state, values.codec)


def _as_step(record: Record, state: dict[str, Any], codec: Codec) -> Step:
    begins_turn = record["metadata"]["step"] <= 0
    return Step(
        number=record["number"],
        invocation_id=record["invocation_id"],
        timestamp=datetime.fromisoformat(record["ts"]).timestamp(),
        ran=record["ran"],
        next=next_nodes(record, codec),
        changed=[STATE_KEY_MESSAGES, STATE_KEY_USER_INPUT]
        if begins_turn
        else [*filter(is_state_key, record["updated_channels"])],
        state=state,
        event_count=record["events"],
    )


def next_nodes(record: Record, codec: Codec) -> list[str]:
    """Return the nodes that a checkpoint triggers, read from the names of LangGraph's channels."""
    nodes: list[str] = []
    for channel in record["updated_channels"]:
        if channel.startswith((TRIGGER, JOIN)):
            nodes.append(channel.rpartition(":")[2])
        elif channel == SENDS:
            nodes += [send.node for send in codec.decode(record["values"][channel])]
    return list(dict.fromkeys(nodes))


@dataclass(frozen=True, slots=True)
class StepCopy:
    """All that a fork takes from its source: a checkpoint, the events up to it, and the blobs of both."""

    record: Record
    events: list[bytes]
    blobs: Blobs


async def copy_step(storage: Storage, key: SessionKey, number: int) -> StepCopy:
    found = await storage.get(key, [record_name(number)])
    if not found:
        raise InvalidArgument(
            f"Session {key.session_id!r} has no step {number}: it was pruned, or has not happened. "
            "Its history lists those there are."
        )
    record: Record = unpack(found[record_name(number)])
    events = await storage.events(key, 0, record["events"]) if record["events"] else []
    copied = Blobs()
    await copied.fetch(storage, key, [*_trees(record), *map(unpack, events)])
    return StepCopy(record, events, copied)


def fork(source: StepCopy, edits: dict[str, Any], target: SessionWriter) -> None:
    """Fill the new session `target` with a step of another, in which `edits` replace keys of the state."""
    record, head = source.record, target.head
    target.copy_events(source.events)
    for tree in source.blobs.trees.values():
        target.cache.blobs.add(tree)
    head.begin_turn()
    head.checkpoints, head.windows = record["number"], record.get("windows", {})
    record["invocation_id"] = head.invocation_id
    head.graph_version = record.get(records.VERSION, 1)
    record["values"] |= encode_state(edits, target.codec)
    if edits and "routed" in record:
        record["edited"] = True
    record["channel_versions"] = dict.fromkeys(edits, 1) | record["channel_versions"]
    head.state, head.agent_states = state_only(record["values"]), record.get("agent_states", {})
    target.put(record_name(head.checkpoints), pack(record))


def check_fork_has_work(key: SessionKey, record: Record, codec: Codec) -> None:
    """Refuse to resume a fork in which nothing would run, as it would give its source's answer as its own."""
    if not (record.get("edited") or next_nodes(record, codec) or record["metadata"]["step"] < 0):
        raise ResumeError(
            f"Session {key.session_id!r} has nothing to resume: it is a fork of a turn's last step. "
            "Send it a message, or fork an earlier step."
        )


def _trees(record: Record) -> list[blobs.Tree]:
    """Return the parts of a checkpoint that may refer to blobs."""
    return [record["values"], record.get("agent_states"), record.get("windows")]


def encode_state(state: dict[str, Any], codec: Codec) -> dict[str, blobs.Tree]:
    """Return the trees of a state that comes from outside a run."""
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
    """Delete all but the last `keep` steps, and the blobs that nothing refers to then. Returns how many steps."""
    storage, key = writer.storage, writer.key
    names = await storage.names(key, records.PREFIX)
    old = names[:-keep]
    if not old:
        return 0
    live = Blobs()
    await writer.load_journal()
    steps = map(unpack, (await storage.get(key, names[-keep:])).values())
    kept = [
        writer.head.agent_states,
        writer.head.windows,
        *(tree for step in steps for tree in _trees(step)),
    ]
    await live.fetch(storage, key, [writer.head.state, *kept, *(tree for _, _, tree in writer.journal)])
    for after in range(0, writer.event_count, _EVENTS_PER_READ):
        await live.fetch(storage, key, map(unpack, await storage.events(key, after, _EVENTS_PER_READ)))
    oldest = unpack((await storage.get(key, [names[-keep]]))[names[-keep]])
    # A turn's first checkpoint comes just after its message, and the log of that turn is still wanted.
    log = await prune_log(storage, key, oldest["events"] - (oldest["metadata"]["step"] <= 0), live)
    stored = await storage.names(key, blobs.PREFIX)
    writer.delete(old + log + [name for name in stored if name.removeprefix(blobs.PREFIX) not in live.trees])
    writer.head.epoch = new_id()
    return len(old)
