"""What all the code of one run shares."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from langgraph.runtime import RunControl

from plait import telemetry
from plait.errors import Blocked
from plait.events import Event, InterruptNotice
from plait.runtime.budget import Budget, Limits
from plait.runtime.step_log import StepLog
from plait.sessions.blobs import digest
from plait.sessions.head import OpenInterrupt
from plait.sessions.writer import SessionWriter
from plait.types import Content

if TYPE_CHECKING:
    from plait.memory import MemoryStore


@dataclass(slots=True)
class Settings:
    """What a `Runner` was given that its runs need."""

    limits: Limits
    lease_seconds: float
    memory: "MemoryStore | None"
    deps: Callable[[Any], Any] | None = None
    middleware: tuple[Any, ...] = ()
    # All the middleware's `on_input` hooks as one, if there are any.
    on_input: Callable[[Any, Content], Awaitable[Content]] | None = None
    on_interrupt: Callable[[InterruptNotice], object] | None = None
    record: bool = True
    # What a replay puts in place of the log that records.
    step_log: "Callable[[Run], StepLog] | None" = None
    # Set once its code has had to wait for a long session's events, or old messages. They are then loaded ahead.
    reads_events: bool = False
    reads_old_messages: bool = False


class Run:
    """One stretch of a turn: from its start or a resume, to its end or a pause.

    `control` is how its graphs are drained. `state` gives the session's state as of the last step, and
    `deps` the run's dependencies.
    """

    def __init__(
        self,
        writer: SessionWriter,
        settings: Settings,
        control: RunControl,
        state: Callable[[], dict[str, Any]],
        deps: Callable[[], Any],
    ) -> None:
        self.writer, self.settings, self.control, self.state = writer, settings, control, state
        self.deps = deps
        self.is_traced = telemetry.is_on()
        self.head, self.key, self.journal = writer.head, writer.key, writer.journal
        self.log = settings.step_log(self) if settings.step_log else StepLog(writer)
        self.budget = Budget(settings.limits, self.head)
        # The events of earlier runs, once this run's code has had to wait for them.
        self.earlier_events: list[Event] | None = None
        # The interrupts that are open if the run pauses now, by id.
        self._interrupts: dict[str, OpenInterrupt] = {}
        # Under each path, the interrupts from before this run that it brought no answer to.
        self._unanswered: defaultdict[str, list[OpenInterrupt]] | None = None
        self._claimed: set[str] = set()
        self._halts: list[tuple[str, Exception]] = []

    @property
    def is_stopping(self) -> bool:
        """Whether the run was cancelled, was told to stop where it is, or has ended."""
        return self.writer.is_closing

    def unique(self, name: str) -> str:
        """An id for `name` that is the same whenever this turn is run, and in no other turn."""
        return digest(f"{self.head.nonce}{name}").replace("-", "A").replace("_", "B")

    def claim(self, name: str) -> bool:
        """True for the first caller in this run with `name`, of several that race for one signal or message."""
        is_first = name not in self._claimed
        self._claimed.add(name)
        return is_first

    def note_progress(self) -> None:
        """Something has finished, so the crashes before it don't count against the run."""
        self.head.takeovers = 0

    def halt(self, path: str, error: Exception) -> Exception:
        """End the run with `error`, which arose at `path`, whatever code around that place catches it."""
        # A block is the run's outcome, whatever else it has led to.
        self._halts.insert(0 if isinstance(error, Blocked) else len(self._halts), (path, error))
        return error

    def halted_within(self, path: str = "") -> Exception | None:
        """The error of a `halt` at `path` or inside it."""
        return (
            next((error for at, error in self._halts if is_within(at, path)), None) if self._halts else None
        )

    def open_interrupt(self, interrupt: OpenInterrupt) -> None:
        self._interrupts[interrupt.id] = interrupt

    def interrupts_within(self, path: str = "") -> list[OpenInterrupt]:
        return [each for each in self._interrupts.values() if not path or is_within(each.path, path)]

    def withdraw_interrupts(self, path: str) -> None:
        """Drop the interrupts of a node that failed, such as those from another branch of its nested graph."""
        for interrupt in self.interrupts_within(path):
            del self._interrupts[interrupt.id]

    def still_waits(self, path: str) -> bool:
        """Whether the node at `path` has open interrupts and no new answer, so that it need not run."""
        if not self.head.questions:
            return False
        if self._unanswered is None:
            self._unanswered = defaultdict(list)
            answered = {place for path in self.head.answered for place in enclosing(path)}
            for interrupt in self.head.open_interrupts():
                place = interrupt.path
                while place and place not in answered:
                    self._unanswered[place].append(interrupt)
                    place = place.rpartition("/")[0]
        waiting = self._unanswered.get(path, ())
        for interrupt in waiting:
            self._interrupts[interrupt.id] = interrupt
        return bool(waiting)


def is_within(path: str, outer: str) -> bool:
    """Whether `path` is the place `outer`, or a place inside it."""
    return path == outer or path.startswith(f"{outer}/")


def enclosing(path: str) -> Iterator[str]:
    """`path`, and then each place around it, outwards."""
    while path:
        yield path
        path = path.rpartition("/")[0]
