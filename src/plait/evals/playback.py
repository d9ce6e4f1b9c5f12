"""How far the replay of one recorded turn has come, and its first difference."""

from collections.abc import Iterator
from dataclasses import dataclass

from plait.evals.differences import Comparer
from plait.evals.format import RecordedStep, Turn, parent
from plait.evals.values import Json
from plait.events import Event
from plait.runtime.run import enclosing, is_within

NOTHING = "(nothing)"
# Code that waits for what never comes is given up on after this many looks at it. They are counted, and not
# timed, so that time spent at a breakpoint doesn't count.
LOOK_SECONDS, MAX_IDLE_LOOKS = 0.005, 10_000


@dataclass(frozen=True, slots=True)
class Divergence:
    """The first difference of a replay: in which `turn`, from 1, at which `path` of it, and in `what`."""

    turn: int
    path: str
    what: str
    diff: str

    def __str__(self) -> str:
        return f"Turn {self.turn}, at {self.path}: {self.what}\n{self.diff}"


class Playback:
    """`state` is the turn's starting state, if it has one of its own, and `requests` are whole, by their paths."""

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
        # The nodes' paths, without the place of a `Send`.
        self.node_names = {
            f"{parent(path)}/{path.rpartition('/')[2].partition('|')[0]}"
            for path in (*turn.nodes, *turn.failures)
        }
        self.divergence: Divergence | None = None
        self.events: list[Event] = []
        # The recorded steps and nodes that the replay has come to, and the steps whose inside it left out.
        self.reached: set[str] = set()
        self.skipped: set[str] = set()
        # Where the replay paused since the recording, which was cut off, has nothing there.
        self.beyond: list[str] = []
        # The innermost node whose failure was not handled.
        self.failed_at: str | None = None
        # Whether a step waits for its caller to give up on it.
        self.is_hanging = False

    def diverge(self, path: str, what: str, recorded: Json, replayed: Json) -> None:
        if self.divergence is None:
            self.divergence = Divergence(self.number, path, what, self.comparer.diff(recorded, replayed))

    def input_of(self, step: RecordedStep) -> Json:
        return self.requests.get(step.path, step.input)

    def node_at(self, path: str) -> str:
        """The innermost recorded node around `path`."""
        return next((place for place in enclosing(path) if place in self.turn.nodes), "")

    def may_be_cut_off(self, path: str) -> bool:
        """Whether the recorded run may have been stopped at `path` with work unfinished, or not yet begun."""
        turn = self.turn
        return not self.live and (
            turn.status in ("cancelled", "stalled", "failed", "blocked")
            or any(
                place in turn.failures or self._has_failed_node(parent(place)) for place in enclosing(path)
            )
        )

    def reported_failure(self, step: str) -> str | None:
        """The node of a graph's step whose failure ended that graph."""
        failed = (path for path, failure in self.turn.failures.items() if failure.reported)
        return next((path for path in failed if parent(path) == step and not self.turn.nodes.get(path)), None)

    def missing(self, within: str = "", *, optional: bool = False) -> Iterator[str]:
        """The path of each finished node, and then of each step, that the replay has not come to."""
        nodes = (path for path, finished in self.turn.nodes.items() if finished)
        if not optional:
            # As with steps, only a failed node's last attempt is replayed.
            nodes = (path for path in nodes if self.turn.failures.keys().isdisjoint(enclosing(parent(path))))
        steps = (
            step.path
            for step in self.turn.steps
            # A call that is replayed needs its approval, whichever attempt asked for that.
            if optional
            or not step.optional
            or (_is_approval(step.path) and parent(step.path) in self.reached)
        )
        for path in (*nodes, *steps):
            # An approval comes before its tool's call, so leaving out the call's inside doesn't cover it.
            around = parent(parent(path)) if _is_approval(path) else path
            if (
                path not in self.reached
                and is_within(path, within)
                and self.skipped.isdisjoint(enclosing(around))
            ):
                yield path

    def _has_failed_node(self, step: str) -> bool:
        return self.reported_failure(step) is not None


def _is_approval(path: str) -> bool:
    return path.rpartition("/")[2].startswith("?approval")
