"""The step log of a replay, which stands in for the world while the graph's code runs again.

Each step gets the outcome that it had when it last ran, so a turn is replayed in one run: an interrupt is
answered at once, and a retry that was needed only the first time is not. What never finished pauses.
"""

import asyncio
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

from plait.errors import PlaitError
from plait.evals.export import readable_settings
from plait.evals.format import Error, RecordedStep, parent
from plait.evals.playback import LOOK_SECONDS, MAX_IDLE_LOOKS, NOTHING, Playback
from plait.evals.values import Json, dump, load, to_json, to_tree
from plait.models import LlmRequest
from plait.runtime.context import Paused
from plait.runtime.failures import Replayed, recorded_error
from plait.runtime.run import Run, enclosing
from plait.runtime.step_log import Call, StepLog, UpgradeState
from plait.sessions.blobs import Blobs, Tree
from plait.sessions.codec import Codec
from plait.sessions.snapshot import uncopied
from plait.sessions.step_log import request_settings

_TIMEOUT = "langgraph.errors:NodeTimeoutError"
_LIMIT = "plait.errors:LimitExceeded"
# With live models these are done for real. The window's bookmark depends on what the models say, and so
# does learning, which writes nothing in a replay.
_LIVE_KINDS = ("model", "window", "learning")
_NAMES = {"model": "request to the model", "interrupt": "interrupt", "wait": "wait", "": "call"}

# Messages as JSON, by their objects' ids. Holding an object keeps its id from being used again.
MessageCache = dict[int, tuple[Any, Json]]


class Diverged(PlaitError):
    """Ends a replayed run at its first difference."""


def name_of(kind: str) -> str:
    """What a divergence calls a step of this kind."""
    return _NAMES.get(kind, f"{kind} call")


class PlaybackLog(StepLog):
    """The log of one run of a replayed turn."""

    is_replay = True

    def __init__(self, playback: Playback, messages: MessageCache, run: Run) -> None:
        super().__init__(run.writer)
        self._playback, self._run, self._turn, self._messages = playback, run, playback.turn, messages
        self._live, self.replays_models = playback.live, not playback.live
        # With live models: the read-only tools that really run, and the recorded step that each call was given.
        self._acting: set[str] = set()
        self._given: dict[str, str] = {}

    def begin_turn(self, *, record: bool, has_memory: bool) -> None:
        # So that interrupts' ids and idempotency keys are the recorded run's.
        self._run.head.nonce = self._turn.nonce

    def starting_state(self, upgrade: UpgradeState) -> dict[str, Any] | None:
        if (state := self._playback.state) is None:
            return None
        trees = upgrade({key: to_tree(it) for key, it in state.items()}, self._turn.state_version)
        return {key: self._writer.codec.decode(tree) for key, tree in trees.items()}

    def recorded_name(self, step_path: str, names: Sequence[str]) -> str | None:
        return next((name for name in names if f"{step_path}/{name}" in self._playback.node_names), None)

    async def calling(self, call: Call, given: Any, speaker: str, seq: int | None) -> None:
        playback, path = self._playback, call.path
        if self._live:
            if (
                call.kind in _LIVE_KINDS
                or call.runs_in_replay
                or not self._acting.isdisjoint(enclosing(path))
            ):
                return
            step = self._reusable(
                path, call.kind, replayed := self._as_json(given, call.codec), call.has_effects
            )
            if step is None and call.is_read_only:
                self._acting.add(path)
                return
        elif call.calls > 1 and path in playback.reached:
            # Only a middleware's first call is recorded.
            step = playback.steps.get(path)
            replayed = None
        else:
            replayed = self._as_json(given, call.codec)
            step = self._repeated(path, call.kind, replayed, is_stand_in=call.is_stand_in)
        if step is None:
            self._not_recorded(path, call.kind, replayed)
        playback.reached.add(step.path)
        if call.runs_in_replay:
            return
        playback.skipped.add(step.path)
        if step.result is None and step.error is None:
            await self._never_ends(path)
        raise _outcome(step, call.codec)

    def performed(self, call: Call) -> None:
        playback, path = self._playback, call.path
        step = playback.steps.get(path)
        if self._live or step is None:
            return
        if self._run.halted_within(path):
            playback.reached.add(path)
            playback.failed_at = playback.failed_at or (None if step.halts else path)
        elif call.calls and call.runs_in_replay:
            return
        elif step.called and not call.calls:
            self._diverge(
                path, f"The recorded {name_of(step.kind)} is missing.", playback.input_of(step), NOTHING
            )
        elif step.result is not None or step.error:
            playback.reached.add(path)
            raise _outcome(step, call.codec)

    def asking(self, path: str, payload: dict[str, Any], *, is_new: bool) -> dict[str, Any] | None:
        replayed = self._as_json(payload, self._writer.codec)
        step = (
            self._reusable(path, "interrupt", replayed, has_effects=True)
            if self._live
            else self._repeated(path, "interrupt", replayed)
        )
        if step is None:
            self._not_recorded(path, "interrupt", replayed)
        self._playback.reached.add(step.path)
        answer: dict[str, Any] | None = load(step.result, self._writer.codec)
        return answer

    def has(self, path: str) -> bool:
        return path in self._playback.places

    def refusal_of(self, path: str) -> Exception | None:
        failure = None if self._live or path in self._turn.nodes else self._turn.failures.get(path)
        return _error(failure.error) if failure else None

    def node_starting(self, path: str) -> None:
        playback, turn, step = self._playback, self._turn, parent(path)
        if self._live or path in turn.nodes:
            return
        graph, _, number = step.rpartition("/")
        went_on = any(parent(other) == f"{graph}/{int(number) + 1}" for other in turn.nodes)
        if playback.may_be_cut_off(path) and not went_on:
            playback.beyond.append(path)
            raise Paused
        self._diverge(
            path, "The route differs.", self._nodes_of(step) or ["(the end)"], [path.rpartition("/")[2]]
        )

    def node_finishing(self, path: str, *, handled: bool) -> None:
        turn = self._turn
        was_stopped = not turn.nodes.get(path) and self._playback.may_be_cut_off(path)
        if (was_stopped and self._playback.reported_failure(parent(path)) != path) or (
            self.timeout_of(path) and not handled
        ):
            raise Paused
        self._playback.reached.add(path)

    async def node_failing(self, path: str, others: Collection[object]) -> None:
        playback, step = self._playback, parent(path)
        if self._live or playback.divergence or self._turn.nodes.get(path):
            return
        if playback.reported_failure(step) not in (None, path):
            # Another node's failure came first.
            raise Paused
        # The parallel nodes get as far as they did before they were cancelled.
        for _ in range(MAX_IDLE_LOOKS):
            behind = (it for it in playback.missing(step, optional=True) if path not in enclosing(it))
            if playback.divergence or next(behind, None) is None:
                return
            await asyncio.sleep(LOOK_SECONDS)
            if not others:
                return

    def node_failed(self, path: str, error: dict[str, Any], *, handled: bool, reported: bool = False) -> None:
        if reported and not (self._playback.failed_at or "").startswith(f"{path}/"):
            self._playback.failed_at = path

    def timeout_of(self, path: str) -> Exception | None:
        failure = self._turn.failures.get(path)
        if self._live or not failure or _TIMEOUT not in failure.error.classes:
            return None
        return _error(failure.error) if failure.handled or not self._turn.nodes.get(path) else None

    def _add(self, **entry: Tree) -> None:
        """A replay records nothing."""

    def _repeated(
        self, path: str, kind: str, replayed: Json, *, is_stand_in: bool = False
    ) -> RecordedStep | None:
        """The recorded step that this call repeats. A different one at its place is a divergence."""
        playback = self._playback
        if (step := playback.steps.get(path)) is None:
            # The place of a memory call depends on its arguments, which may differ in what is ignored.
            return next((it for it in self._unreached(path, kind) if self._matches(it, replayed)), None)
        if step.called and not self._matches(step, replayed):
            self._diverge(path, f"The {name_of(kind)} differs.", playback.input_of(step), replayed)
        if not (step.called or is_stand_in or (step.error and _LIMIT in step.error.classes)):
            self._diverge(path, f"The recorded run stopped short of this {name_of(kind)}.", NOTHING, replayed)
        return step

    def _reusable(self, path: str, kind: str, replayed: Json, has_effects: bool) -> RecordedStep | None:
        """A recorded step with this input, from anywhere in the turn. An effect stands for one call only."""
        found = [
            it for it in self._turn.steps if it.kind == kind and it.called and self._matches(it, replayed)
        ]
        taken = {recorded for at, recorded in self._given.items() if at != path and has_effects}
        free = [step for step in found if step.path not in taken]
        if step := next((it for it in free if it.path == path), next(iter(free), None)):
            self._given[path] = step.path
        return step

    def _matches(self, step: RecordedStep, replayed: Json) -> bool:
        return self._playback.comparer.same(self._playback.input_of(step), replayed)

    def _unreached(self, path: str, kind: str) -> list[RecordedStep]:
        """The recorded steps of this kind that a call at `path` may have been meant for."""
        return [
            it
            for it in self._turn.steps
            if it.kind == kind
            and it.path not in self._playback.reached
            and (self._live or parent(it.path) == parent(path))
        ]

    def _not_recorded(self, path: str, kind: str, replayed: Json) -> NoReturn:
        playback, others = self._playback, self._unreached(path, kind)
        is_unfinished = not self._turn.nodes.get(node := playback.node_at(path), True)
        if (is_unfinished and playback.may_be_cut_off(path) and not others) or (
            self.timeout_of(node) and not others
        ):
            # The node was stopped before it got this far.
            playback.beyond.append(path)
            raise Paused
        recorded = playback.input_of(others[0]) if others else NOTHING
        self._diverge(path, f"The recording has no such {name_of(kind)}.", recorded, replayed)

    async def _never_ends(self, path: str) -> NoReturn:
        node = self._playback.node_at(path)
        if self._turn.nodes.get(node) and node not in self._turn.failures:
            # The node finished without it, so its own code stopped waiting, and will again.
            self._playback.is_hanging = True
            await asyncio.Event().wait()
        raise Paused

    def _nodes_of(self, step: str) -> list[str]:
        return [path.rpartition("/")[2] for path in self._turn.nodes if parent(path) == step]

    def _diverge(self, path: str, what: str, recorded: Json, replayed: Json) -> NoReturn:
        self._playback.diverge(path, what, recorded, replayed)
        raise self._run.halt(path, Diverged(what))

    def _as_json(self, value: Any, codec: Codec) -> Json:
        if not isinstance(value, LlmRequest):
            return dump(value, codec.allowed)
        known, messages = self._messages, []
        for message in uncopied(value.contents):
            if id(message) not in known:
                known[id(message)] = (message, dump(message, codec.allowed))
            messages.append(known[id(message)][1])
        scratch = Codec(codec.allowed, Blobs())
        settings = to_json(request_settings(value, scratch), scratch.blobs.trees)
        return readable_settings(settings) | {"messages": messages}


def _error(error: Error) -> Exception:
    return recorded_error(load(error.model_dump()))


def _outcome(step: RecordedStep, codec: Codec) -> Replayed:
    return Replayed(load(step.result, codec), _error(step.error) if step.error else None, step.halts)
