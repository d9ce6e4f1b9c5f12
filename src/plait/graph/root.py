"""The outermost graph, as the runtime's driver starts, resumes and ends it."""

from contextlib import suppress
from typing import Any

from plait.agents.base import BaseAgent
from plait.agents.history import input_text, turn_start
from plait.agents.loop import ToolLoop
from plait.agents.window.bookmarks import messages_behind_windows
from plait.errors import ResumeError
from plait.events import Event
from plait.graph.agent import GraphAgent
from plait.graph.builder import around
from plait.graph.deploys.session import Upgrader
from plait.graph.engine.checkpoints import Checkpoints
from plait.graph.graph_run import GraphRun
from plait.graph.resuming import check_resumable
from plait.runtime.old_messages import defer_old_messages
from plait.runtime.opening import Postponed
from plait.runtime.run import Run
from plait.runtime.steering import steering_of
from plait.schemas import Mismatch
from plait.sessions.blobs import Tree, unpack
from plait.sessions.head import state_only
from plait.sessions.history import check_fork_has_work
from plait.sessions.keys import STATE_KEY_MESSAGES, STATE_KEY_USER_INPUT
from plait.sessions.records import record_name
from plait.sessions.snapshot import Snapshot
from plait.types import Content, as_content


class RootGraph:
    """An agent as a `Program`. One that is no graph runs as a graph of one node."""

    def __init__(self, agent: BaseAgent) -> None:
        self.name = agent.name
        self.compiled = agent.graph if isinstance(agent, GraphAgent) else around(agent)
        self.plan = self.compiled._plan
        self.allowed, self.durability = self.compiled._allowed, self.compiled._durability
        self.upgrader = Upgrader(self.compiled)
        # The loops that have an output schema, by the author of their replies.
        self._typed: dict[str, list[ToolLoop]] = {}
        for spec in self.plan.nodes.values():
            for author, loop in spec.node.loops(spec.name):
                if loop.schema:
                    self._typed.setdefault(author, []).append(loop)

    def open(self, run: Run) -> "RootRun":
        return RootRun(self, run)

    def output(self, end: Event) -> Any:
        for loop in self._typed.get(end.author, ()) if end.outcome == "completed" else ():
            with suppress(Mismatch):
                return loop.output_of(end.get_text())
        return None


class RootRun:
    def __init__(self, root: RootGraph, run: Run) -> None:
        writer = self._writer = run.writer
        self.name = root.name
        self._compiled, self._schema = root.compiled, root.plan.schema
        self._checkpoints = Checkpoints(
            writer, writer.codec, self._schema.growing, writer.cache.lists, version=root.plan.version
        )
        self._upgrader = root.upgrader
        self._graph = GraphRun(root.plan, run, self._checkpoints, root.name)
        self._last_state: dict[str, Any] = {}
        # Whether that state has the turn's message already, as it does when a turn is regenerated.
        self._has_message = False

    def state(self) -> dict[str, Any]:
        return Snapshot(self._checkpoints.state or self._last_state, self._schema.growing)

    async def load_state(self, *, keeps_turn: bool = False) -> None:
        await self._defer_old_messages()
        await self._writer.load_journal()
        if self._writer.head.journaled and (record := await self._checkpoints.latest()):
            # The turn before did not end. After a crash, nobody has added what was done in its last step.
            self._checkpoints.go_to(
                self._upgrader.upgrade_turn(self._checkpoints, record, goes_on=keeps_turn)
            )
            self.apply_unfinished_step(with_messages=True)
        else:
            await self._upgrader.upgrade_state(self._checkpoints)
        self._last_state = self._schema.empty_values() | await self._checkpoints.decode(
            self._writer.head.state
        )

    async def edit_state(self, edits: dict[str, Any], checkpoint: int | None) -> None:
        writer, head, values = self._writer, self._writer.head, self._checkpoints.values
        edited = {key: values.encode(key, self._schema.from_json(key, it)) for key, it in edits.items()}
        if checkpoint is not None:
            found = await writer.storage.get(writer.key, [record_name(checkpoint)])
            if not found:
                raise ResumeError("The reply can't be regenerated: its turn was pruned. Send a new message.")
            record = unpack(found[record_name(checkpoint)])
            head.state, self._has_message = state_only(record["values"]), True
            head.agent_states, head.windows = record.get("agent_states", {}), record.get("windows", {})
        head.state = head.state | edited
        self._last_state = self._schema.empty_values() | await self._checkpoints.decode(head.state)

    def begin_turn(self, message: Content) -> None:
        if (replayed := self._graph.run.log.starting_state(self._upgrade_recorded)) is not None:
            self._checkpoints.begin(self._schema.empty_values() | replayed, {})
            return
        writes = [(STATE_KEY_MESSAGES, [message]), (STATE_KEY_USER_INPUT, input_text(message))]
        changes = {} if self._has_message else self._schema.apply(self._last_state, writes)
        unchanged = {key: tree for key, tree in self._writer.head.state.items() if key not in changes}
        self._checkpoints.begin(self._last_state | changes, unchanged)

    def _upgrade_recorded(self, state: dict[str, Tree], version: int) -> dict[str, Tree]:
        return self._upgrader.upgrade_recorded(self._checkpoints, state, version)

    async def _defer_old_messages(self) -> None:
        head = self._writer.head
        # A reducer of the user's, and an upgrade, may read every message.
        if head.windows and self._schema.can_restate and self._upgrader.is_current(head):
            await defer_old_messages(self._graph.run, await messages_behind_windows(self._writer))

    async def reopen_turn(self) -> None:
        await self._defer_old_messages()
        version = self._writer.head.graph_version
        await self._writer.load_journal()
        if not (record := await self._checkpoints.latest()):
            raise ResumeError(f"Session {self._writer.key.session_id!r} has no step to resume from.")
        try:
            self._checkpoints.go_to(self._upgrader.upgrade_turn(self._checkpoints, record))
            check_resumable(self._compiled, self._checkpoints)
        except ResumeError as refusal:
            if isinstance(refusal, Postponed) or not self._upgrader.has_changes:
                raise
            # Any other refusal of a stalled run is stored as its failure, and the upgrade would be stored with it.
            raise Postponed(str(refusal)) from refusal
        if self._writer.row.status == "forked" and self._checkpoints.record:
            check_fork_has_work(self._writer.key, self._checkpoints.record, self._writer.codec)
        self._writer.journal.drop_before(self._checkpoints.path, self._checkpoints.step)
        if self._writer.head.graph_version != version:
            self._graph.run.log.upgraded()

    async def execute(self) -> bool:
        await self._graph.execute(self._compiled._engine)
        return not self._graph.is_paused

    def complete(self, end: Event) -> None:
        if answer := self._graph.answer():
            text, source = answer
            end.content, end.author, end.interrupted = (
                as_content(text, "model"),
                source.author,
                source.truncated,
            )
        if changes := self._with_steering():
            self._checkpoints.rewrite(changes)

    def apply_unfinished_step(self, *, with_messages: bool, reply: Content | None = None) -> None:
        self._graph.apply_unfinished_step(with_messages=with_messages, reply=reply)
        if with_messages and (changes := self._with_steering()):
            self._checkpoints.show(changes, on_top=True)

    def _with_steering(self) -> dict[str, Any]:
        """The history with the turn's steering messages after its first, if there are any."""
        if not (steering := steering_of(self._graph.run)):
            return {}
        messages = self._checkpoints.channels.get(STATE_KEY_MESSAGES, [])
        after = len(messages) if (start := turn_start(messages)) is None else start + 1
        return {STATE_KEY_MESSAGES: [*messages[:after], *steering, *messages[after:]]}
