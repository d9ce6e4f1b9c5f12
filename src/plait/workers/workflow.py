"""The workflow of a session: it runs one activity after another until nothing is left to do.

It knows only the session's ids. What there is to do is in Plait's database, so a workflow that has
ended, or was lost, is replaced by starting another.

Histories are replayed by later releases, and releases work side by side during a deploy. So keep the
names of the workflow, the activity, the signal and the fields, give a new field of a payload a default,
and put any change in the order of commands behind `workflow.patched`. A change of `MAX_HISTORY_EVENTS` is one.
"""

from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

WORKFLOW = "PlaitSession"
ACTIVITY = "PlaitTurn"
WAKE = "wake"
UNKNOWN_APP = "UnknownApp"

MAX_HISTORY_EVENTS = 200
# Temporal demands a limit. A lost worker shows by its heartbeat.
_LONGEST_TURN = timedelta(days=365)
_RETRY = RetryPolicy(initial_interval=timedelta(seconds=0.5), maximum_interval=timedelta(seconds=30))


@dataclass(frozen=True)
class SessionRef:
    app_name: str
    user_id: str
    session_id: str
    heartbeat_seconds: float


@dataclass(frozen=True)
class NextWake:
    """`due_in` is the seconds until the next activity, or `None` if only a submission can call for one."""

    due_in: float | None = None


@workflow.defn(name=WORKFLOW, sandboxed=False)
class SessionWorkflow:
    def __init__(self) -> None:
        self._woken = False

    @workflow.signal(name=WAKE)
    def wake(self) -> None:
        self._woken = True

    @workflow.run
    async def run(self, session: SessionRef) -> None:
        while workflow.info().get_current_history_length() < MAX_HISTORY_EVENTS:
            self._woken = False
            next_wake: NextWake = await workflow.execute_activity(
                ACTIVITY,
                session,
                result_type=NextWake,
                start_to_close_timeout=_LONGEST_TURN,
                heartbeat_timeout=timedelta(seconds=session.heartbeat_seconds),
                retry_policy=_RETRY,
            )
            if self._woken:
                continue
            if next_wake.due_in is None:
                return
            if next_wake.due_in:
                with suppress(TimeoutError):
                    await workflow.wait_condition(lambda: self._woken, timeout=next_wake.due_in)
        workflow.continue_as_new(session)
