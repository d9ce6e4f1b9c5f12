"""Rewriting one graph's stored state for the graph as it is now: first its `migrate`, and then its renames.

Nothing here commits. The changes go out with the message or the answer that opens the run, or not at all.
"""

import typing
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from typing_extensions import is_typeddict

from plait.errors import describe
from plait.graph import node_result
from plait.graph.deploys.migration import Migration, StoredWrite
from plait.graph.deploys.renames import Renames
from plait.graph.engine.checkpoints import NESTED, Checkpoints
from plait.graph.node_result import NodeResult
from plait.graph.nodes.function import FunctionNode
from plait.graph.plan import Plan
from plait.graph.schema import WRITES
from plait.runtime.opening import NewerVersion, Postponed
from plait.runtime.run import enclosing
from plait.sessions.blobs import Tag, Tree
from plait.sessions.head import OpenInterrupt, state_only
from plait.sessions.journal import UNFINISHED
from plait.sessions.keys import STATE_KEY_MESSAGES
from plait.sessions.records import JOIN, SENDS, TRIGGER, VERSION, Record


class Upgrade:
    """`outer` is the upgrade of the graph around this one. All the blobs that it reads must be loaded."""

    def __init__(
        self, plan: Plan, checkpoints: Checkpoints, renames: Renames, outer: "Upgrade | None" = None
    ) -> None:
        self._plan, self._checkpoints, self._renames = plan, checkpoints, renames
        self._writer, self._values = checkpoints.writer, checkpoints.values
        self._codec = checkpoints.values.codec
        # A nested graph without a version follows the graph around it.
        self._inherited: Migration | None = outer._migration if outer and plan.version == 1 else None
        self._migration: Migration | None = None

    def nested(self, plan: Plan, checkpoints: Checkpoints) -> "Upgrade":
        own = self._renames
        outer = {old: new for old, new in {**own.outer, **own.nodes}.items() if old not in plan.nodes}
        return Upgrade(plan, checkpoints, Renames(plan.renamed, own.speakers, outer), self)

    def state(self, trees: dict[str, Tree], version: int) -> dict[str, Tree]:
        """Return the upgraded state of a session whose turn has ended."""
        with self._migrating(trees, version) as migration:
            if migration:
                trees = self._stored(migration.state(), trees)
        return self._renamed(trees)

    def step(self, record: Record) -> Record:
        """Upgrade the latest checkpoint, and what the step after it has done. Returns the checkpoint."""
        version, journal = record.get(VERSION, 1), self._writer.journal
        step_path = f"{self._checkpoints.path}/{record['metadata']['step'] + 1}"
        if not (self._renames or self._inherited or version != self._plan.version):
            return record
        with self._migrating(state_only(record["values"]), version) as migration:
            if migration:
                record = self._migrated(record, migration)
                self._migrate_results(step_path, migration)
                self._mend_steps(step_path, migration)
        if self._renames:
            self._rename_step(record, step_path)
            record = self._renames.header(record)
            record["values"] = self._renamed(record["values"])
        for key in [key for key in journal.at(step_path) if key.startswith("writes ")]:
            # The entry's choices, before any node has run. They are made again.
            journal.remove(step_path, key)
        self._checkpoints.replace(record)
        return record

    @contextmanager
    def _migrating(self, state: dict[str, Tree], version: int) -> Iterator[Migration | None]:
        plan, session, path = self._plan, self._writer.key.session_id, self._checkpoints.path
        where = f", in the nested graph at {path}" if path else ""
        if version > plan.version:
            raise NewerVersion(
                f"Session {session!r} was last run by version {version}, and this is version {plan.version}"
                f"{where}. The session is kept. Run it with the newer code."
            )
        try:
            if self._inherited:
                version = self._inherited.version
                self._migration = self._inherited.for_nested(plan.schema, self._codec, state)
            elif plan.migrate and version < plan.version:
                self._migration = Migration(plan.migrate, version, plan.schema, self._codec, state)
            yield self._migration
        except Exception as error:
            raise Postponed(
                f"migrate could not bring session {session!r} from version {version}{where}. Nothing was "
                f"changed, so mend it and try again. {describe(error)}"
            ) from error

    def _stored(self, trees: dict[str, Tree], before: dict[str, Tree]) -> dict[str, Tree]:
        """Return trees in the form that a state's values have. Decoding refuses what doesn't fit its class."""
        values = self._codec.decode(trees)
        return {
            key: tree if key in before and tree is before[key] else self._values.encode(key, values[key])
            for key, tree in trees.items()
        }

    def _migrated(self, record: Record, migration: Migration) -> Record:
        before, trees = record["values"], migration.state()
        if SENDS in before:
            trees[SENDS] = self._migrate_targets(before[SENDS], migration)
        if WRITES in before:
            trees[WRITES] = _as_list(migration.applied_writes(self._writes(before[WRITES])))
        hidden = {key: before[key] for key in before.keys() - state_only(before).keys()}
        return record | {
            "values": hidden | self._stored(trees, before),
            "channel_versions": dict.fromkeys(trees, 1) | record["channel_versions"],
        }

    def _results(self, step_path: str) -> dict[str, Tree]:
        """Return the step's finished nodes by their keys in the journal, in the order of their writes."""
        entries = self._writer.journal.at(step_path)
        found = [(key, tree) for key, tree in entries.items() if key.startswith(node_result.PREFIX)]
        return dict(sorted(found, key=lambda it: node_result.order(it[1]["node"], it[1]["place"])))

    def _migrate_results(self, step_path: str, migration: Migration) -> None:
        results = {key: tree for key, tree in self._results(step_path).items() if tree["stage"] != "parent"}
        migrated = migration.pending_writes([self._writes(tree["writes"]) for tree in results.values()])
        for (key, tree), writes in zip(results.items(), migrated, strict=True):
            changes = {"writes": _as_list(writes), "goto": self._migrate_targets(tree["goto"], migration)}
            self._codec.decode(changes)
            self._writer.journal.put(step_path, key, tree | changes)

    def _mend_steps(self, step_path: str, migration: Migration) -> None:
        """Mend the results of the unfinished nodes' steps, such as `ctx.once`. Nested graphs mend their own."""
        journal = self._writer.journal
        entries = [entry for entry in journal if entry[0].startswith(f"{step_path}/")]
        nested = {at for at, key, _ in entries if key == NESTED}
        for at, key, tree in entries:
            if nested.isdisjoint(enclosing(at)) and (mended := migration.mend(tree)) is not tree:
                journal.put(at, key, mended)

    def _migrate_targets(self, tree: Tree, migration: Migration) -> Tree:
        def migrated(to: Tree) -> Tree:
            if type(to) is list and to[0] == Tag.SEND and type(to[2]) is dict:
                to = [*to[:2], migration.send_arg(to[2], self._hints_of(to[1])), *to[3:]]
            return migration.mend(to)

        return [Tag.LIST, *map(migrated, self._items(tree))]

    def _hints_of(self, name: str) -> Mapping[str, Any]:
        """Return the types that a function node declares for what a `Send` brings it."""
        spec = self._plan.nodes.get(self._plan.renamed.get(name, name))
        kind = spec.node.action.state_annotation() if spec and isinstance(spec.node, FunctionNode) else None
        return typing.get_type_hints(kind) if is_typeddict(kind) else {}

    def _writes(self, tree: Tree) -> list[StoredWrite]:
        return [(key, value) for _, key, value in self._items(tree)]

    def _items(self, tree: Tree) -> Iterator[Tree]:
        """Yield the trees of a list's items, wherever its chunks are."""
        blobs = self._codec.blobs.trees
        for item in (blobs[tree[1]] if tree[0] in (Tag.BLOB, Tag.CHUNK) else tree)[1:]:
            tag = item[0] if type(item) is list else None
            yield from (
                self._items(item) if tag == Tag.CHUNK else [blobs[item[1]] if tag == Tag.BLOB else item]
            )

    def _renamed(self, trees: dict[str, Tree]) -> dict[str, Tree]:
        renames, changed = self._renames, {}
        for key in filter(renames.affects, trees) if renames else ():
            value = self._values.decode(key, trees[key])
            if (renamed := renames.value(key, value)) != value:
                changed[key] = self._values.encode(key, renamed)
        return trees | changed

    def _rename_step(self, record: Record, step_path: str) -> None:
        renames, codec, journal, head = self._renames, self._codec, self._writer.journal, self._writer.head
        values = record["values"]
        due = [channel.rpartition(":")[2] for channel in values if channel.startswith((TRIGGER, JOIN))]
        due += [send.node for send in codec.decode(values.get(SENDS)) or ()]
        renames.note_former_names(journal, step_path, due)
        for key, tree in self._results(step_path).items():
            done = NodeResult.decode(tree, codec)
            if (renamed := renames.result(done)) != done:
                journal.put(step_path, key, tree | renamed.encode(codec, combined=True))
        for id, text in head.questions.items():
            head.questions[id] = renames.interrupt(OpenInterrupt.load(text), step_path).dump()
        if renames.speakers and not self._checkpoints.path:
            for at, key, tree in [entry for entry in journal if entry[1] == UNFINISHED]:
                order, messages = codec.decode(tree)
                kept = (order, renames.value(STATE_KEY_MESSAGES, messages))
                journal.put(at, key, codec.encode(kept, "The history", bounded=False))


async def load_nested(plan: Plan, checkpoints: Checkpoints) -> bool:
    """Go to a nested graph's checkpoint, if it has one.

    Most were upgraded when the run was opened. One that a node's own code runs is not known until now.
    """
    record = await checkpoints.latest()
    if record:
        Upgrade(plan, checkpoints, Renames(plan.renamed)).step(record)
    return await checkpoints.load()


def _as_list(writes: list[StoredWrite]) -> Tree:
    return [Tag.LIST, *([Tag.TUPLE, *write] for write in writes)]
