"""Forking a session from one of its steps, and pruning its steps."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from plait.errors import InvalidArgument, ResumeError
from plait.events import new_id
from plait.sessions import blobs, records
from plait.sessions.allowlist import Allowlist
from plait.sessions.blobs import Blobs, pack, unpack
from plait.sessions.codec import Codec
from plait.sessions.head import is_state_key, state_only
from plait.sessions.records import Record, record_name
from plait.sessions.step_log import prune_log
from plait.sessions.steps import next_nodes
from plait.sessions.values import Values
from plait.sessions.writer import SessionWriter
from plait.storage.base import SessionKey, Storage

EVENTS_PER_READ = 1000
_BLOBS_PER_READ = 1024


@dataclass(frozen=True, slots=True)
class StepCopy:
    """All that a fork takes from its source: a checkpoint, the events up to it, and the blobs of both."""

    key: SessionKey
    record: Record
    events: list[bytes]
    # Records by their names. As bytes, they take a tenth of the memory that their trees would.
    blobs: dict[str, bytes]
    # The nodes that follow the step.
    next: list[str]


async def copy_step(storage: Storage, key: SessionKey, record: Record) -> StepCopy:
    events: list[bytes] = []
    copied: dict[str, bytes] = {}

    async def copy_blobs(trees: Iterable[blobs.Tree]) -> None:
        waiting = list(blobs.references(trees))
        while waiting:
            names = {name for name in waiting[-_BLOBS_PER_READ:] if blobs.PREFIX + name not in copied}
            del waiting[-_BLOBS_PER_READ:]
            found = await blobs.read_blobs(storage, key, names)
            copied.update((blobs.PREFIX + name, data) for name, data in found.items())
            waiting += blobs.references(map(unpack, found.values()))

    await copy_blobs(_trees(record))
    for after in range(0, record["events"], EVENTS_PER_READ):
        events += (page := await storage.events(key, after, min(EVENTS_PER_READ, record["events"] - after)))
        await copy_blobs(map(unpack, page))
    codec = Codec(Allowlist(), Blobs(), lenient=True)
    await codec.blobs.fetch(storage, key, [record["values"].get(records.SENDS)])
    return StepCopy(key, record, events, copied, next_nodes(record, codec))


def fork(source: StepCopy, edits: dict[str, Any], target: SessionWriter) -> None:
    """Fill the new session `target` with a step of another, in which `edits` replace keys of the state."""
    record, head = source.record, target.head
    target.copy_events(source.events)
    for name, data in source.blobs.items():
        target.put(name, data)
    head.begin_turn()
    head.checkpoints, head.windows = record["number"], record.get("windows", {})
    invocation_id, record["invocation_id"] = record["invocation_id"], head.invocation_id
    head.graph_version = record.get(records.VERSION, 1)
    record["values"] |= encode_state(edits, target.codec)
    if edits and "routed" in record:
        record["edited"] = True
    record["channel_versions"] = dict.fromkeys(edits, 1) | record["channel_versions"]
    head.state, head.agent_states = state_only(record["values"]), record.get("agent_states", {})
    head.forked_from = {
        "session_id": source.key.session_id,
        "step": record["number"],
        "edited": list(edits),
        "has_work": _has_work(record, source.next),
        "invocation_id": invocation_id,
    }
    target.put(record_name(head.checkpoints), pack(record))


def check_fork_has_work(key: SessionKey, record: Record, codec: Codec) -> None:
    """Refuse to resume a fork in which nothing would run, as it would give its source's answer as its own."""
    if not _has_work(record, next_nodes(record, codec)):
        raise ResumeError(
            f"Session {key.session_id!r} has nothing to resume: it is a fork of a turn's last step. "
            "Send it a message, or fork an earlier step."
        )


def _has_work(record: Record, next: list[str]) -> bool:
    return bool(record.get("edited") or next or record["metadata"]["step"] < 0)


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
    for after in range(0, writer.event_count, EVENTS_PER_READ):
        await live.fetch(storage, key, map(unpack, await storage.events(key, after, EVENTS_PER_READ)))
    oldest = unpack((await storage.get(key, [names[-keep]]))[names[-keep]])
    # A turn's first checkpoint comes just after its message, and the log of that turn is still wanted.
    log = await prune_log(storage, key, oldest["events"] - (oldest["metadata"]["step"] <= 0), live)
    stored = await storage.names(key, blobs.PREFIX)
    writer.delete(old + log + [name for name in stored if name.removeprefix(blobs.PREFIX) not in live.trees])
    writer.head.epoch = new_id()
    return len(old)
