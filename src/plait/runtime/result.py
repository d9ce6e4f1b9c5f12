"""How a run ended. HTTP's reply and the fleet's are projections of this."""

from dataclasses import dataclass, field
from typing import Any

from plait.events import Event, Interrupt, Outcome, Wait
from plait.sessions import Session
from plait.sessions.head import Head
from plait.types import UsageMetadata


@dataclass(frozen=True, slots=True, kw_only=True)
class RunResult:
    """`text` is the answer of a completed run, and otherwise empty; `truncated` if the token limit cut it.

    A blocked run's `text` is its middleware's reply. `output` is the answer as an instance of the
    answering agent's `output_schema`, if it has one.

    `interrupts` are the open ones of a paused run. `usage` is that of the whole turn so far. `error` says
    why a run failed, where a call returns such a result and doesn't raise `RunFailed`.

    A run that is `waiting` has `waits`, for times and signals. The earliest time is `wake_at`, in seconds since
    the epoch.
    """

    status: Outcome
    text: str
    state: dict[str, Any] = field(repr=False)
    interrupts: list[Interrupt]
    usage: UsageMetadata
    truncated: bool
    session_id: str
    invocation_id: str
    error: str | None = None
    output: Any = None
    waits: list[Wait] = field(default_factory=list)
    wake_at: float | None = None


def result_of(
    end: Event, session_id: str, turn: Head | Session, state: dict[str, Any], output: Any = None
) -> RunResult:
    """The result of the run whose outcome the event `end` reports. `turn` is the session as that run left it."""
    assert end.outcome is not None
    interrupts, waits = (
        (turn.interrupts(), turn.waits()) if isinstance(turn, Head) else (turn.interrupts, turn.waits)
    )
    return RunResult(
        status=end.outcome,
        text=end.get_text(),
        state=state,
        interrupts=interrupts,
        usage=turn.usage,
        truncated=end.interrupted,
        session_id=session_id,
        invocation_id=end.invocation_id,
        error=end.error_message,
        output=output,
        waits=waits,
        wake_at=min((wait.wake_at for wait in waits if wait.wake_at is not None), default=end.wake_at),
    )
