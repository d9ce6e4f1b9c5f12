"""One agent on the sessions of one app, and its runs in this process. Runners, servers and workers share this."""

import asyncio
from typing import Any, Protocol

from plait.events import Event, Outcome
from plait.runtime.deps import Deps
from plait.runtime.inbox import Inbox
from plait.runtime.request import Submission
from plait.runtime.run import Run, Settings
from plait.sessions import SessionService
from plait.sessions.allowlist import Allowlist
from plait.sessions.head import session_key
from plait.sessions.service import leases_of
from plait.sessions.writer import Durability
from plait.storage.base import SessionKey
from plait.types import Content


class Execution(Protocol):
    """A program on one leased session."""

    name: str

    def state(self) -> dict[str, Any]:
        """A copy of the state as of the last step."""

    async def load_state(self, *, keeps_turn: bool = False) -> None:
        """Load the state that the last turn left, for `begin_turn`. With `keeps_turn`, that turn may still go on."""

    async def edit_state(self, edits: dict[str, Any], checkpoint: int | None) -> None:
        """Replace keys of the loaded state with JSON values. With `checkpoint`, go back to that turn's start first."""

    def begin_turn(self, message: Content) -> None: ...

    async def reopen_turn(self) -> None:
        """Load the unfinished turn. Raises `ResumeError` if it can't go on."""

    async def execute(self) -> bool:
        """Run until the turn ends, and return true, or until it pauses."""

    def complete(self, end: Event) -> None:
        """Finish the turn's history, and put its answer, if it has one, in its last event."""

    def apply_unfinished_step(self, *, with_messages: bool, reply: Content | None) -> None:
        """Keep in the state what was done in a step that didn't finish, and then add `reply` to the history."""


class Program(Protocol):
    """What a runner runs. `allowed` has the classes that its state may hold."""

    name: str
    allowed: Allowlist
    durability: Durability

    def open(self, run: Run) -> Execution: ...

    def output(self, end: Event) -> Any:
        """The answer in a run's last event as an instance of its agent's output schema, or `None`."""


class App:
    def __init__(self, name: str, program: Program, sessions: SessionService, settings: Settings) -> None:
        self.name, self.program, self.sessions, self.settings = name, program, sessions, settings
        self.leases = leases_of(sessions)
        self.storage = self.leases.storage
        self.runs = Registry()

    def key(self, user_id: str, session_id: str) -> SessionKey:
        return session_key(self.name, user_id, session_id)

    def inbox(self, user_id: str, session_id: str) -> Inbox:
        return Inbox(self.storage, self.key(user_id, session_id))

    async def screen(self, submission: Submission) -> Submission:
        """A submission as the `on_input` hooks leave it, for one that is stored now and runs later."""
        key = self.key(submission.user_id, submission.session_id)
        deps = Deps(self.settings.deps, key)
        try:
            return await submission.screen(self.settings, key, deps)
        finally:
            await deps.close()


class Stoppable(Protocol):
    """A run, as a registry needs it."""

    key: SessionKey

    def request_drain(self) -> None: ...

    def stop(self, outcome: Outcome) -> None: ...


class Registry:
    """Runs that are under way in this process, each with the task that ends when it does."""

    def __init__(self) -> None:
        self._drivers: dict[asyncio.Task[Any], Stoppable] = {}
        self._was_used = False

    @property
    def was_used(self) -> bool:
        """Whether a run was added since `forget_use`."""
        return self._was_used

    def forget_use(self) -> None:
        self._was_used = False

    def __len__(self) -> int:
        return len(self._drivers)

    def __contains__(self, key: SessionKey) -> bool:
        return any(driver.key == key for driver in self._drivers.values())

    def add(self, driver: Stoppable, task: asyncio.Task[Any]) -> None:
        self._drivers[task], self._was_used = driver, True
        task.add_done_callback(self._drivers.pop)

    def request_drain(self) -> None:
        for driver in self._drivers.values():
            driver.request_drain()

    async def drain(self, timeout: float | None) -> None:
        """Stall the runs at the end of their current step, or after `timeout` seconds wherever they are."""
        self.request_drain()
        if self._drivers:
            await asyncio.wait(self._drivers, timeout=timeout)
        await self.stop("stalled")

    async def stop(self, outcome: Outcome) -> None:
        for driver in self._drivers.values():
            driver.stop(outcome)
        if self._drivers:
            await asyncio.wait(self._drivers)
