"""Reading a session's past steps: their states, what each changed, and which of them an event is in."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from datetime import datetime
from typing import Any

from plait.errors import InvalidArgument
from plait.sessions.blobs import pack, unpack
from plait.sessions.codec import Codec
from plait.sessions.head import Head, is_state_key, state_only
from plait.sessions.keys import STATE_KEY_MESSAGES, STATE_KEY_USER_INPUT
from plait.sessions.records import JOIN, SENDS, TRIGGER, Record, record_name, stored_records
from plait.sessions.session import Change, Step, StepChanges
from plait.sessions.slices import SliceReader
from plait.sessions.snapshot import Snapshot
from plait.sessions.values import Values
from plait.storage.base import SessionKey, Storage


class StepReader:
    """The steps of one session, as of its `head`. Each is loaded only when it is asked for."""

    def __init__(self, storage: Storage, key: SessionKey, head: Head) -> None:
        self._storage, self._key, self.head = storage, key, head
        self.values = SliceReader(storage, key)

    async def record(self, number: int) -> Record:
        if record := await self._find(number):
            return record
        raise InvalidArgument(
            f"Session {self._key.session_id!r} has no step {number}: it was pruned, or has not happened. "
            "Its history lists those there are."
        )

    async def states(self, before: int | None, max_items: int | None) -> AsyncGenerator[Step, None]:
        """Yield the steps below number `before`, newest first, each with its state."""
        keys: set[str] = set()
        # Neighbouring steps have most of their items in common. Those are decoded once, and copied when read.
        shared = Values(self.values.codec, keys, {})
        async with aclosing(self._records(before)) as records:
            async for record in records:
                if max_items is not None:
                    yield await self.step(record, max_items)
                    continue
                trees = state_only(record["values"])
                await shared.codec.blobs.fetch(self._storage, self._key, [trees])
                keys.update(trees)
                state = Snapshot({name: shared.decode(name, tree) for name, tree in trees.items()}, keys)
                yield Step(**await self._facts(record), state=state)

    async def step(self, record: Record, max_items: int) -> Step:
        state, lengths = await self.values.state(state_only(record["values"]), max_items)
        return Step(**await self._facts(record), state=state, lengths=lengths)

    async def changes(self, before: int | None, max_items: int) -> AsyncGenerator[StepChanges, None]:
        """Yield the steps below number `before`, newest first, each with how its state differs from the last."""
        later = None
        async with aclosing(self._records(before)) as records:
            async for record in records:
                if later:
                    yield await self._compare(state_only(record["values"]), later, max_items)
                later = record
        if later:
            written = self._written_by_oldest(later)
            others = {key: tree for key, tree in state_only(later["values"]).items() if key not in written}
            yield await self._compare(others, later, max_items)

    async def step_of_event(self, seq: int) -> int:
        """Return the number of the step that an event is in, or 0 if the session doesn't have that step.

        An event after its turn's last step, such as the answer, counts as in that step.
        """
        events = await self._storage.events(self._key, seq - 1, 1)
        if not events:
            raise InvalidArgument(f"Session {self._key.session_id!r} has no event {seq}.")
        invocation_id = unpack(events[0])[2].get("invocation_id")
        number = await self._first(lambda record: record["events"] >= seq)
        for candidate in number, number - 1:
            if (record := await self._find(candidate)) and record["invocation_id"] == invocation_id:
                return candidate
        # A fork's first step ends the events that it copied, but has an invocation of its own.
        fork = self.head.forked_from
        if fork and number == fork["step"] and fork["invocation_id"] == invocation_id:
            return number
        return 0

    async def last_step_of_turn(self, seq: int) -> int:
        """Return the number of the last step of the turn that an event is in, or 0."""
        if not (number := await self.step_of_event(seq)):
            return 0
        start = _start_of_turn(await self.record(number))
        return await self._first(lambda record: _start_of_turn(record) > start) - 1

    def _records(self, before: int | None) -> AsyncGenerator[Record, None]:
        latest = self.head.checkpoints
        return stored_records(self._storage, self._key, latest if before is None else min(latest, before - 1))

    async def _find(self, number: int) -> Record | None:
        found = await self._storage.get(self._key, [record_name(number)])
        return next(map(unpack, found.values()), None)

    async def _first(self, is_reached: Callable[[Record], bool]) -> int:
        """Bisect for the first step that `is_reached`, or the number after the last. Pruned steps are not."""
        low, high = 1, self.head.checkpoints + 1
        while low < high:
            record = await self._find(middle := (low + high) // 2)
            low, high = (low, middle) if record and is_reached(record) else (middle + 1, high)
        return low

    def _written_by_oldest(self, record: Record) -> list[str]:
        """Return the keys that count as changed by a step that has no earlier one to be compared with."""
        fork = self.head.forked_from
        if fork and fork["step"] == record["number"]:
            return list(fork["edited"])
        return list(record["values"]) if record["number"] == 1 else _written(record)

    async def _compare(self, old: dict[str, Any], record: Record, max_items: int) -> StepChanges:
        new = state_only(record["values"])
        changes = {
            key: await self.values.change(old.get(key), tree, max_items)
            for key, tree in sorted(new.items())
            if key not in old or pack(old[key]) != pack(tree)
        }
        changes |= {key: Change("remove") for key in old if key not in new}
        return StepChanges(**await self._facts(record), changes=changes)

    async def _facts(self, record: Record) -> dict[str, Any]:
        codec = self.values.codec
        await codec.blobs.fetch(self._storage, self._key, [record["values"].get(SENDS)])
        return {
            "number": record["number"],
            "invocation_id": record["invocation_id"],
            "timestamp": datetime.fromisoformat(record["ts"]).timestamp(),
            "ran": record["ran"],
            "next": next_nodes(record, codec),
            "changed": _written(record),
            "event_count": record["events"],
        }


def next_nodes(record: Record, codec: Codec) -> list[str]:
    """Return the nodes that a checkpoint triggers, read from the names of LangGraph's channels."""
    nodes: list[str] = []
    for channel in record["updated_channels"]:
        if channel.startswith((TRIGGER, JOIN)):
            nodes.append(channel.rpartition(":")[2])
        elif channel == SENDS:
            nodes += [send.node for send in codec.decode(record["values"][channel])]
    return list(dict.fromkeys(nodes))


def _written(record: Record) -> list[str]:
    if record["metadata"]["step"] <= 0:
        return [STATE_KEY_MESSAGES, STATE_KEY_USER_INPUT]
    return [*filter(is_state_key, record["updated_channels"])]


def _start_of_turn(record: Record) -> int:
    return int(record["number"] - max(record["metadata"]["step"], 0))
