"""Reading a stored session's events and step log into the turns of a recording."""

import json
from collections.abc import Iterable

from plait.evals.format import Error, Failure, RecordedStep, Request, Turn, parent
from plait.evals.values import Json, delta, dump, items_of, to_json
from plait.events import USER, Event, ExecutionPhase, ModelExecutionMetadata, NodeExecutionMetadata
from plait.runtime.run import is_within
from plait.sessions import SessionService, step_log
from plait.sessions.allowlist import Allowlist
from plait.sessions.blobs import Blobs, Tag, Tree, pack, unpack
from plait.sessions.codec import Codec
from plait.sessions.head import state_only
from plait.sessions.records import VERSION, record_name
from plait.sessions.service import leases_of, read_whole
from plait.storage.base import SessionKey, SessionRow, Storage

_FIELDS = {"invocation_id", "author", "content", "custom_metadata", "outcome", "error_message", "execution"}
_NOT_RECORDED = (
    "No steps are stored for a turn that was pruned, copied by a fork, or run with record=False or by an "
    "earlier release."
)


async def export_turns(sessions: SessionService, key: SessionKey) -> list[Turn]:
    storage = leases_of(sessions).storage
    return await read_whole(sessions, key, lambda row: _Export(storage, row).turns())


def readable_settings(settings: dict[str, Json]) -> dict[str, Json]:
    """A request's settings with those that are stored as JSON text spelt out."""
    return settings | {name: json.loads(settings[name]) for name in ("tools", "output_schema")}


class _Export:
    def __init__(self, storage: Storage, row: SessionRow) -> None:
        self._storage, self._row, self._blobs = storage, row, Blobs()
        # Equal items of lists become one object, which makes them quick to find in an earlier list.
        self._items: dict[bytes, Json] = {}
        self._requests: dict[str, dict[str, Json]] = {}
        self._lists: dict[str, list[Json]] = {}

    async def turns(self) -> list[Turn]:
        storage, key, count = self._storage, self._row.key, self._row.event_count
        events = [unpack(data) for data in await storage.events(key, 0, count)] if count else []
        records = await storage.scan(key, step_log.PREFIX)
        # A run may be under way, and have logged more since the events were counted.
        entries = [
            it
            for name, data in records.items()
            if step_log.events_before(name) <= count
            for it in unpack(data)[1:]
        ]
        await self._blobs.fetch(storage, key, [*events, *entries])
        logs: dict[int, list[Tree]] = {}
        log: list[Tree] = []
        for entry in entries:
            log = logs.setdefault(entry["turn"], []) if "turn" in entry else log
            log.append(entry)
        turns, before = self._read_events(events), None
        for seq, turn in turns.items():
            if turn.message is not None:
                if seq in logs:
                    await self._add_log(turn, logs[seq], before)
                else:
                    turn.skipped, turn.nodes = _NOT_RECORDED, {}
                before = turn if turn.status == "completed" and not turn.skipped else None
        return list(turns.values())

    def _read_events(self, trees: Iterable[Tree]) -> dict[int, Turn]:
        """The turns by the `seq` of their first event, with their messages, nodes and outcomes."""
        turns: dict[int, Turn] = {}
        turn, codec = Turn(invocation_id=""), Codec(Allowlist(), self._blobs)
        for seq, (tag, kind, fields) in enumerate(trees, 1):
            event: Event = codec.decode([tag, kind, {name: fields[name] for name in fields.keys() & _FIELDS}])
            text = dump(event.get_text()) if event.outcome else ""
            if _begins_turn(event):
                turn = turns[seq] = Turn(invocation_id=event.invocation_id, message=dump(event.content))
            elif event.outcome == "blocked" and event.invocation_id != turn.invocation_id:
                turns[seq] = Turn(invocation_id=event.invocation_id, status="blocked", text=text)
            else:
                turn.resumes += turn.status == "failed"
                turn.status, turn.text = event.outcome or "stalled", text
                turn.error = dump(event.error_message)
                if isinstance(execution := event.execution, NodeExecutionMetadata):
                    turn.nodes[execution.path] = execution.phase is ExecutionPhase.COMPLETE
                elif isinstance(execution, ModelExecutionMetadata) and execution.usage:
                    turn.usage += execution.usage
        return turns

    async def _add_log(self, turn: Turn, log: list[Tree], before: Turn | None) -> None:
        """`before` is the turn before, if that was recorded and completed."""
        first, *entries = log
        turn.nonce, turn.has_memory = first["nonce"], first["memory"]
        turn.versions = [first.get("version", 1), *(it["version"] for it in entries if "version" in it)]
        if before is None or before.versions != turn.versions[:1] or any("edited" in it for it in entries):
            await self._add_state(turn, first["checkpoint"])
        steps: dict[str, RecordedStep] = {}
        requests: dict[str, Tree] = {}
        for entry in entries:
            error = Error(**self._json(entry["error"])) if "error" in entry else None
            if "node" in entry and error:
                failure = Failure(error=error, handled=entry["handled"], reported=entry["reported"])
                _add_failure(turn, entry["node"], failure)
                for step in steps.values():
                    step.optional |= is_within(step.path, entry["node"])
                continue
            if "version" in entry or "edited" in entry:
                continue
            if "again" in entry:
                # A replay runs a middleware only as far as its first call.
                continue
            path = entry["path"]
            known = steps.get(path)
            # A step that runs again, as in a retry, takes the place of what it did before.
            if known is None or "input" in entry or known.optional or known.error:
                steps[path] = RecordedStep(path=path, kind=known.kind if known else "")
                requests.pop(path, None)
            step = steps[path]
            if "input" in entry:
                step.kind, step.called = entry["kind"], True
                if step.kind == "model":
                    requests[path] = entry
                else:
                    step.input = self._json(entry["input"])
            elif error:
                step.error, step.halts = error, entry["halts"]
            else:
                step.result = self._json(entry["result"])
        turn.steps = list(steps.values())
        for step in turn.steps:
            if step.path in requests:
                step.request = self._request(requests[step.path])

    async def _add_state(self, turn: Turn, checkpoint: int) -> None:
        found = await self._storage.get(self._row.key, [record_name(checkpoint)])
        if not found:
            turn.skipped = _NOT_RECORDED
            return
        record = unpack(found[record_name(checkpoint)])
        trees, turn.state_version = state_only(record["values"]), record.get(VERSION, 1)
        await self._blobs.fetch(self._storage, self._row.key, [trees])
        lists = {key: self._list(tree) for key, tree in trees.items() if self._is_list(tree)}
        turn.state = {key: self._json(tree) for key, tree in trees.items() if key not in lists}
        turn.state_lists = {key: delta(self._lists.get(key, ()), items) for key, items in lists.items()}
        self._lists = lists

    def _request(self, entry: dict[str, Tree]) -> Request:
        speaker, messages = entry["speaker"], self._list(entry["input"]["messages"])
        settings, earlier = (
            readable_settings(self._json(entry["input"]["settings"])),
            self._requests.get(speaker, {}),
        )
        self._requests[speaker] = settings | {"messages": messages}
        changed = {
            name: value for name, value in settings.items() if name not in earlier or earlier[name] != value
        }
        return Request(
            speaker=speaker, settings=changed, messages=delta(earlier.get("messages", ()), messages)
        )

    def _is_list(self, tree: Tree) -> bool:
        if type(tree) is list and tree[0] == Tag.BLOB:
            tree = self._blobs.trees[tree[1]]
        return type(tree) is list and bool(tree[0] == Tag.LIST)

    def _list(self, tree: Tree) -> list[Json]:
        items = []
        for item in items_of(tree, self._blobs.trees):
            if (packed := pack(item)) not in self._items:
                self._items[packed] = self._json(item)
            items.append(self._items[packed])
        return items

    def _json(self, tree: Tree) -> Json:
        return to_json(tree, self._blobs.trees)


def _begins_turn(event: Event) -> bool:
    """Whether this is a user's message, and neither an answer nor one that steers a running turn."""
    content = event.content if event.author == USER and not event.custom_metadata else None
    return content is not None and not content.get_function_responses()


def _add_failure(turn: Turn, path: str, failure: Failure) -> None:
    if failure.reported:
        # The graph was resumed since another node of this step failed it.
        for other, earlier in turn.failures.items():
            earlier.reported &= parent(other) != parent(path)
    turn.failures[path] = failure
