"""One recorded turn, standing in for the world while the graph's code runs again.

Each step gets the outcome that it had when it last ran, so a turn is replayed in one run: an interrupt is
answered at once, and a retry that was needed only the first time is not.
"""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from plait.errors import PlaitError
from plait.evals.differences import Comparer
from plait.evals.export import readable_settings
from plait.evals.format import RecordedStep, Turn
from plait.evals.values import Json, to_json, to_tree
from plait.models import LlmRequest
from plait.runtime.context import Paused
from plait.runtime.failures import Replayed, recorded_error
from plait.runtime.run import Run, enclosing
from plait.runtime.step_log import Call, StepLog
from plait.sessions.blobs import Blobs, Tree
from plait.sessions.codec import Codec
from plait.sessions.snapshot import uncopied
from plait.sessions.step_log import request_settings

_TIMEOUT = "langgraph.errors:NodeTimeoutError"
# With live models these are done for real. The window's bookmark depends on what the models say.
_LIVE_KINDS = ("model", "window")
_NOTHING = "(nothing)"


@dataclass(frozen=True, slots=True)
class Divergence:
    """The first difference of a replay: in which `turn`, from 1, at which `path` of it, and in `what`."""

    turn: int
    path: str
    what: str
    diff: str

    def __str__(self) -> str:
        return f"Turn {self.turn}, at {self.path}: {self.what}\n{self.diff}"


class Diverged(PlaitError):
    """Ends a replayed run at its first difference."""


class Playback:
    """What has been replayed of a turn. It lasts through the turn's runs, each of which has a `PlaybackLog`."""

    def __init__(
        self,
        number: int,
        turn: Turn,
        state: dict[str, Json] | None,
        requests: dict[str, Json],
        comparer: Comparer,
        live: bool,
    ) -> None:
        self.number, self.turn, self.state, self.requests = number, turn, state, requests
        self.comparer, self.live = comparer, live
        self.steps = {step.path: step for step in turn.steps}
        self.places = {place for path in self.steps for place in enclosing(path)}
        self.divergence: Divergence | None = None
        # Steps and nodes that the replay has come to, the steps whose inside it left out, and those it ran.
        self.reached: set[str] = set()
        self.skipped: set[str] = set()
        self.acting: set[str] = set()
        # Nodes that the recording lacks, in a turn that stopped before they would have begun.
        self.strangers: list[str] = []
        self.failed_at: str | None = None
        self.is_hanging = False

    @property
    def was_cut_off(self) -> bool:
        """Whether the turn may have stopped with nodes or steps unfinished, or not yet begun."""
        return self.turn.status in ("cancelled", "stalled", "failed", "blocked")

    def diverge(self, path: str, what: str, recorded: Json, replayed: Json) -> Divergence:
        self.divergence = self.divergence or Divergence(
            self.number, path, what, self.comparer.diff(recorded, replayed)
        )
        return self.divergence

    def missing(self) -> Iterator[tuple[str, str, Json]]:
        """The path, the kind and the input of each recorded node and step that the replay has not come to."""
        nodes = (
            (path, "node", path.rpartition("/")[2]) for path, finished in self.turn.nodes.items() if finished
        )
        steps = ((it.path, it.kind or "step", self.input_of(it)) for it in self.turn.steps if not it.optional)
        for path, kind, given in sorted((*steps, *nodes), key=lambda found: found[1] != "node"):
            if path not in self.reached and self.skipped.isdisjoint(enclosing(path)):
                yield path, kind, given

    def input_of(self, step: RecordedStep) -> Json:
        return self.requests.get(step.path, step.input)


class PlaybackLog(StepLog):
    is_replay = True

    def __init__(self, playback: Playback, messages: dict[int, tuple[Any, Json]], run: Run) -> None:
        super().__init__(run.writer)
        self._playback, self._run, self._turn = playback, run, playback.turn
        # The messages of the last requests as JSON, by their objects' ids.
        self._messages = messages

    def begin_turn(self, *, record: bool, has_memory: bool) -> None:
        # So that interrupts' ids and idempotency keys are the recorded run's.
        self._run.head.nonce = self._turn.nonce

    def starting_state(self) -> dict[str, Any] | None:
        state, codec = self._playback.state, self._run.writer.codec
        return None if state is None else {key: codec.decode(to_tree(value)) for key, value in state.items()}

    async def calling(self, call: Call, given: Any, speaker: str, seq: int | None) -> None:
        playback, path = self._playback, call.path
        is_live = playback.live and (
            call.kind in _LIVE_KINDS or not playback.acting.isdisjoint(enclosing(path))
        )
        if is_live or (playback.live and call.runs_in_replay):
            playback.reached.add(path)
            return
        replayed = self._as_json(given, call.codec)
        step = self._find(path, call.kind, replayed, call.has_effects)
        if step is None and playback.live and call.is_read_only:
            playback.acting.add(path)
            playback.reached.add(path)
            return
        if step is None:
            self._not_recorded(path, call.kind, replayed)
        playback.reached |= {path, step.path}
        if call.runs_in_replay:
            return
        playback.skipped.add(step.path)
        if step.result is None and step.error is None:
            await self._never_ends(path)
        raise _outcome(step, call.codec)

    def performed(self, call: Call) -> None:
        playback = self._playback
        step = playback.steps.get(call.path)
        if playback.live or call.path in playback.reached or self._run.halted_within(call.path):
            playback.reached.add(call.path)
        elif step and step.called:
            self._diverge(
                call.path, f"The recorded {step.kind} call is not made.", playback.input_of(step), _NOTHING
            )
        elif step:
            playback.reached.add(call.path)
            raise _outcome(step, call.codec)

    def asking(self, path: str, payload: dict[str, Any], *, is_new: bool) -> dict[str, Any] | None:
        replayed = self._as_json(payload, codec := self._run.writer.codec)
        step = self._find(path, "interrupt", replayed, has_effects=True)
        if step is None:
            self._not_recorded(path, "interrupt", replayed)
        self._playback.reached.add(step.path)
        answer: dict[str, Any] | None = codec.decode(to_tree(step.result))
        return answer

    def has(self, path: str) -> bool:
        return path in self._playback.places

    def node_starting(self, path: str) -> None:
        playback = self._playback
        if playback.live or path in self._turn.nodes:
            return
        if playback.was_cut_off or self._within_failure(path):
            playback.strangers.append(path)
            raise Paused
        step = path.rpartition("/")[0]
        recorded = [
            other.rpartition("/")[2] for other in self._turn.nodes if other.rpartition("/")[0] == step
        ]
        self._diverge(path, "The route differs.", recorded or ["(the end)"], [path.rpartition("/")[2]])

    def node_finishing(self, path: str, *, handled: bool) -> None:
        playback, turn = self._playback, self._turn
        was_stopped = not turn.nodes.get(path) and path not in turn.failures and not playback.live
        if (was_stopped and (playback.was_cut_off or self._within_failure(path))) or (
            self.timeout_of(path) and not handled
        ):
            raise Paused
        playback.reached.add(path)

    def node_failed(self, path: str, error: dict[str, Any], *, handled: bool) -> None:
        if not handled and not (self._playback.failed_at or "").startswith(f"{path}/"):
            self._playback.failed_at = path

    def timeout_of(self, path: str) -> Exception | None:
        failure = self._turn.failures.get(path)
        if self._playback.live or not failure or _TIMEOUT not in failure.error.classes:
            return None
        return (
            recorded_error(failure.error.model_dump())
            if failure.handled or not self._turn.nodes.get(path)
            else None
        )

    def _add(self, **entry: Tree) -> None:
        """A replay records nothing."""

    def _find(self, path: str, kind: str, replayed: Json, has_effects: bool) -> RecordedStep | None:
        """The recorded step that this call repeats. A different one at its place is a divergence."""
        playback = self._playback
        here = playback.steps.get(path)
        if here and (not here.called or playback.comparer.same(playback.input_of(here), replayed)):
            return here if here.called or not playback.live else None
        if here and not playback.live:
            what = {"model": "The request to the model differs.", "interrupt": "The interrupt differs."}
            self._diverge(
                path, what.get(kind, f"The {kind} call differs."), playback.input_of(here), replayed
            )
        # The place of a memory call depends on its arguments, and with live models so may any call's.
        for step in self._like(path, kind):
            if playback.comparer.same(playback.input_of(step), replayed) and not (
                has_effects and step.path in playback.reached
            ):
                return step
        return None

    def _like(self, path: str, kind: str) -> list[RecordedStep]:
        parent = path.rpartition("/")[0]
        live = self._playback.live
        return [
            it
            for it in self._turn.steps
            if it.kind == kind and (live or it.path.rpartition("/")[0] == parent)
        ]

    def _not_recorded(self, path: str, kind: str, replayed: Json) -> NoReturn:
        playback = self._playback
        others = [step for step in self._like(path, kind) if step.path not in playback.reached]
        unfinished = not self._turn.nodes.get(self._node_at(path), True)
        if (
            unfinished
            and not others
            and not playback.live
            and (playback.was_cut_off or self._within_failure(path))
        ):
            # The node was stopped before it got this far.
            playback.strangers.append(path)
            raise Paused
        recorded = playback.input_of(others[0]) if others else _NOTHING
        self._diverge(
            path,
            f"The recording has no such {kind}{'' if kind == 'interrupt' else ' call'}.",
            recorded,
            replayed,
        )

    async def _never_ends(self, path: str) -> NoReturn:
        node = self._node_at(path)
        if self._turn.nodes.get(node) and not self.timeout_of(node) and node not in self._turn.failures:
            # The node finished without it, so its own code stopped waiting, and will again.
            self._playback.is_hanging = True
            await asyncio.Event().wait()
        raise Paused

    def _node_at(self, path: str) -> str:
        return next((place for place in enclosing(path) if place in self._turn.nodes), "")

    def _within_failure(self, path: str) -> bool:
        return any(place in self._turn.failures for place in enclosing(path))

    def _diverge(self, path: str, what: str, recorded: Json, replayed: Json) -> NoReturn:
        self._playback.diverge(path, what, recorded, replayed)
        raise self._run.halt(path, Diverged(what))

    def _as_json(self, value: Any, codec: Codec) -> Json:
        scratch = Codec(codec.allowed, blobs := Blobs())
        if not isinstance(value, LlmRequest):
            return to_json(scratch.encode(value, "The step's input", bounded=False), blobs.trees)
        known, messages = self._messages, []
        for message in uncopied(value.contents):
            if id(message) not in known:
                known[id(message)] = (
                    message,
                    to_json(scratch.encode(message, "The request", bounded=False), blobs.trees),
                )
            messages.append(known[id(message)][1])
        return readable_settings(to_json(request_settings(value, scratch), blobs.trees)) | {
            "messages": messages
        }


def _outcome(step: RecordedStep, codec: Codec) -> Replayed:
    error = recorded_error(step.error.model_dump()) if step.error else None
    return Replayed(codec.decode(to_tree(step.result)), error, step.halts)
