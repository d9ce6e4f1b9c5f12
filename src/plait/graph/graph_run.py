"""One graph being run, be it the root or nested in a node."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from langgraph.constants import START
from langgraph.errors import InvalidUpdateError
from langgraph.types import Send

from plait.errors import GraphError, LimitExceeded
from plait.events import USER
from plait.graph import node_result
from plait.graph.deploys.renames import Renames, name_in_step
from plait.graph.engine.checkpoints import Checkpoints
from plait.graph.engine.pregel import Engine
from plait.graph.engine.triggers import reroute
from plait.graph.node_result import Answer, NodeResult
from plait.graph.plan import Plan
from plait.graph.routing import Target
from plait.graph.schema import ANSWER, BUILT_IN, WRITES, Restate, as_update
from plait.jsonable import as_text
from plait.runtime.context import Scope, current_scope
from plait.runtime.failures import NodeFailed, contained
from plait.runtime.run import Run
from plait.runtime.state import Write
from plait.runtime.step import GRACE_SECONDS
from plait.runtime.unfinished import unfinished_messages
from plait.sessions.keys import STATE_KEY_LAST_RESPONSE, STATE_KEY_MESSAGES, STATE_KEY_USER_INPUT
from plait.sessions.snapshot import Snapshot
from plait.types import Content

logger = logging.getLogger(__name__)


class GraphRun:
    """`parent` is the scope of a nested graph's agent. `agent_id` is whose memory function nodes use."""

    def __init__(
        self, plan: Plan, run: Run, checkpoints: Checkpoints, agent_id: str, parent: Scope | None = None
    ) -> None:
        self.plan, self.run, self.checkpoints = plan, run, checkpoints
        self.agent_id, self.parent = agent_id, parent
        self.schema = plan.schema
        self.has_routers = {router.source for router in plan.routers}
        self.last_step = 0
        self.step_limit_error: LimitExceeded | None = None
        # The tasks of the nodes that are at work.
        self.running: set[asyncio.Task[Any] | None] = set()
        # Each graph has its own, so that a node never waits for the nodes that it is nested in.
        self.slots = asyncio.Semaphore(most) if (most := run.settings.limits.max_parallel) else None
        self._given_extras: dict[str, Any] = {}
        self._paused = False
        self._first_failure: NodeFailed | None = None
        self._sent_answers: Counter[tuple[int, str]] = Counter()

    @property
    def extras(self) -> dict[str, Any]:
        """Keys that the schema doesn't declare. Nodes may read them, and write them if the schema is open."""
        given = self._given_extras
        return given | self._undeclared(self.checkpoints.state) if self.schema.open else given

    def _undeclared(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in state.items() if key not in self.schema.hints}

    @property
    def state(self) -> dict[str, Any]:
        """The state as of the latest checkpoint."""
        return self.extras | self.checkpoints.state

    def segment(self, node: str, place: int | None) -> str:
        """Return a node's part of a path in the current step, which a rename leaves as it was."""
        if self.run.log.is_replay and (spec := self.plan.nodes.get(node)) and spec.formerly:
            step = self.checkpoints.step_path
            if former := self.run.log.recorded_name(step, spec.formerly):
                Renames({former: node}).note_former_names(self.run.journal, step, [former])
        return node_result.segment(name_in_step(self.run.journal, self.checkpoints.step_path, node), place)

    def note_pause(self) -> None:
        self._paused = True

    def note_failure(self, failure: NodeFailed) -> bool:
        """Return whether this is the graph's first failure, which is the one that it reports."""
        self._first_failure = self._first_failure or failure
        return self._first_failure is failure

    def note_sent_answer(self, done: NodeResult) -> None:
        """Warn once if several `Send`s to a node have no result but an answer, of which only the last is kept."""
        if not done.goto and all(key in BUILT_IN for key, _ in done.writes):
            self._sent_answers[place := (self.checkpoints.step, done.node)] += 1
            if self._sent_answers[place] == 2:
                logger.warning(
                    "Several Sends to %r each overwrite the last one's answer. To keep them all, write to a state "
                    "key that has a reducer, as with output_key=.",
                    done.node,
                )

    def is_failing(self) -> bool:
        return self._first_failure is not None or bool(self.parent and self.parent.attempt.is_failing())

    @property
    def is_paused(self) -> bool:
        return self._paused

    async def execute(self, engine: Engine) -> None:
        """Run from the latest checkpoint until the graph ends, pauses or fails."""
        given = self.parent.state.base if self.parent else self.checkpoints.state
        self._given_extras = self._undeclared(given)
        max_steps, record = self.run.settings.limits.max_steps, self.checkpoints.record
        self.last_step = max(self.checkpoints.step, 1) + max_steps - 1
        # Routers run outside any scope.
        outer = current_scope.set(None)
        try:
            if record and record.get("edited"):
                chosen = [to for node in record["routed"]["by"] for to in await self.route(node, self.state)]
                reroute(self.checkpoints, self.plan, chosen)
            await engine.run(self, max_steps, self.run.control)
        except NodeFailed as error:
            # Of nodes that fail at the same moment, the engine may raise the error of any one.
            raise self._first_failure or error from None
        except InvalidUpdateError as error:
            raise self._conflict() or error from None
        finally:
            current_scope.reset(outer)
            await stop_tasks(self.running, self.run)

    async def enter(self) -> list[Target]:
        chosen = await self.route(START, self.state)
        self.checkpoints.note_targets(node_result.order(START, None), chosen, len(chosen))
        return chosen

    def sends_to_run(self, sends: Sequence[Send]) -> Iterable[int]:
        """All the places, unless a `Send` still waits for its answer.

        The step then can't end, so only the `Send`s that can go on need to run, and one that waits, to pause it.
        """
        run, step = self.run, self.checkpoints.step_path
        if not (sends and run.head.questions) or run.log.is_replay:
            return range(len(sends))
        results = run.journal.at(step)
        waiting: list[int] = []
        unfinished: list[int] = []
        names = {node: self.segment(node, None) for node in {send.node for send in sends}}
        for place, send in enumerate(sends):
            segment = node_result.segment(names[send.node], place)
            if (result := results.get(node_result.PREFIX + segment)) is None:
                (waiting if run.still_waits(f"{step}/{segment}") else unfinished).append(place)
            elif result["stage"] == "parent" or (
                result["stage"] == "router" and send.node in self.has_routers
            ):
                unfinished.append(place)
        return [*unfinished, waiting[0]] if waiting else range(len(sends))

    async def route(self, source: str, state: Mapping[str, Any]) -> list[Target]:
        routers = [router for router in self.plan.routers if router.source == source]
        shown = Snapshot(state, self.schema.growing)
        with contained:
            return [target for router in routers for target in await router.choose(shown, self.plan.nodes)]

    def channel_writes(self, done: NodeResult) -> list[Write]:
        """A node's writes, with those that follow from them."""
        writes = list(done.writes)
        if done.answer:
            writes.append((ANSWER, done.answer))
        if self.parent and (own := [write for write in done.writes if write[0] not in BUILT_IN]):
            writes.append((WRITES, own))
        if done.restates:
            writes.insert(0, (STATE_KEY_MESSAGES, Restate(dict(done.writes)[STATE_KEY_USER_INPUT])))
        return writes

    def input_is_unseen(self) -> bool:
        """Until a model has seen the user's message, a node that redacts or rewrites it does so for good."""
        messages = self.checkpoints.channels.get(STATE_KEY_MESSAGES)
        # A nested graph has a copy of the message, which the models around it have not seen.
        unseen = self.parent is not None or self.run.head.model_calls == 0
        return unseen and self.schema.can_restate and bool(messages and messages[-1].author == USER)

    def finished(self) -> list[NodeResult]:
        """The nodes of the current step that have finished, in the order of their writes."""
        entries, codec = self.run.journal.at(self.checkpoints.step_path), self.checkpoints.values.codec
        found = [
            NodeResult.decode(tree, codec)
            for key, tree in entries.items()
            if key.startswith(node_result.PREFIX)
        ]
        return sorted((done for done in found if done.stage != "parent"), key=lambda done: done.order)

    def apply_unfinished_step(self, *, with_messages: bool = False, reply: Content | None = None) -> None:
        """Put in the state what the finished nodes of an unfinished step wrote.

        `with_messages` adds to the history what the other nodes had done, such as their tool calls,
        and `reply` goes after that.
        """
        finished, step = self.finished(), self.checkpoints.step_path
        writes = [write for done in finished for write in self.channel_writes(done)]
        skipped = [f"{step}/{self.segment(done.node, done.place)}" for done in finished]
        if with_messages and (left := unfinished_messages(self.run, self.checkpoints.values, step, skipped)):
            writes.append((STATE_KEY_MESSAGES, left))
        if reply:
            writes.append((STATE_KEY_MESSAGES, [reply]))
        changes: dict[str, Any] = {}
        for key, several in as_update(writes).items():
            # Writes that can't be merged are why the run failed, which has been reported.
            with suppress(Exception):
                changes |= self.schema.apply(self.checkpoints.channels, [(key, it) for it in several.updates])
        self.checkpoints.show(changes)

    def answer(self) -> tuple[str, Answer] | None:
        """The text of `last_response`, if this run wrote it, and where it came from."""
        channels = self.checkpoints.channels
        source, value = channels.get(ANSWER), channels.get(STATE_KEY_LAST_RESPONSE)
        if source is None or value is None:
            return None
        return as_text(value), Answer(*source)

    def _conflict(self) -> GraphError | None:
        writers: dict[str, list[str]] = {}
        for done in self.finished():
            for key, _ in done.writes:
                writers.setdefault(key, []).append(done.node)
        for key, nodes in writers.items():
            if len(nodes) > 1 and key not in self.schema.reducers and key not in BUILT_IN:
                sent = nodes[0] == nodes[1]
                who = f"Two Sends to {nodes[0]!r}" if sent else f"Nodes {nodes[0]!r} and {nodes[1]!r}"
                return GraphError(
                    f"{who} both wrote state key {key!r} in one step. Give it a reducer, such as "
                    f"Annotated[list, append_list]{'' if sent else ', or give each node a key of its own'}."
                )
        return None


async def stop_tasks(running: Collection[asyncio.Task[Any] | None], run: Run) -> None:
    """Wait for a graph's nodes to stop. The engine gives that up if it is cancelled twice, as a nested graph is."""
    deadline = time.monotonic() + GRACE_SECONDS + 1
    while (tasks := list(filter(None, running))) and time.monotonic() < deadline:
        for task in tasks:
            if not task.cancelling():
                task.cancel()
        with suppress(asyncio.CancelledError):
            await asyncio.wait(tasks, timeout=0.05)
        if run.is_stopping:
            return
