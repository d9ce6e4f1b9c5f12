"""The public face of running."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from contextvars import Context
from functools import partial
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakSet

from plait.agents import BaseAgent
from plait.agents.hooks import checked_middleware, hooks, screen_input
from plait.agents.loop import models_within
from plait.errors import InvalidArgument, ResumeError
from plait.events import Event, InterruptNotice, new_id
from plait.graph.root import RootGraph
from plait.middleware import Middleware
from plait.runtime import schedules, signals
from plait.runtime.app import App
from plait.runtime.budget import Limits
from plait.runtime.cancel import cancel
from plait.runtime.deps import DepsFactory
from plait.runtime.driver import Driver
from plait.runtime.prices import Prices
from plait.runtime.queueing import WaitingDriver
from plait.runtime.request import IfBusy, Submission
from plait.runtime.result import RunResult
from plait.runtime.run import Settings
from plait.runtime.scheduler import Scheduler
from plait.runtime.schedules import Schedule
from plait.sessions import SessionService
from plait.sessions.head import check_id
from plait.sessions.leases import DEFAULT_LEASE_SECONDS
from plait.types import Content, as_content

if TYPE_CHECKING:
    from plait.memory import MemoryStore

# All runners of this process. Those that have run something since they were last closed may share toolsets.
_RUNNERS: "WeakSet[Runner]" = WeakSet()


class Runner:
    """Runs one agent on the sessions of one app. One run at a time holds a session, across processes.

    If a process dies, its sessions are free `lease_seconds` later. A graph stops with an error after
    `max_steps` steps in one run, and a turn before the model call that follows `max_model_calls` calls,
    `max_tokens` tokens or `max_cost` dollars. `prices` has models' prices, over the built-in ones. Each graph
    runs at most `max_parallel` nodes at once, and all runs together `max_parallel_model_calls` model calls.

    `middleware` covers every agent at any depth, the first outermost. `deps` is called with the `RunIds` of
    each run, and gives `ctx.deps`: a value, an awaitable, or an async context manager that lasts for the run.
    `on_interrupt`, sync or async, is called at least once for each new interrupt and each reminder.
    With `record`, each step's input and result stay with the session, so that it can be replayed.
    """

    def __init__(
        self,
        app_name: str,
        agent: BaseAgent,
        session_service: SessionService,
        memory: "MemoryStore | None" = None,
        lease_seconds: float = DEFAULT_LEASE_SECONDS,
        *,
        max_steps: int = 200,
        max_model_calls: int | None = None,
        max_tokens: int | None = None,
        max_cost: float | None = None,
        prices: Mapping[str, Mapping[str, float]] | None = None,
        max_parallel: int | None = None,
        max_parallel_model_calls: int | None = None,
        middleware: Sequence[Middleware] | None = None,
        deps: DepsFactory | None = None,
        on_interrupt: Callable[[InterruptNotice], object] | None = None,
        record: bool = True,
    ) -> None:
        check_id("app_name", app_name)
        if not isinstance(agent, BaseAgent):
            raise InvalidArgument(
                f"A Runner runs an agent, not a {type(agent).__name__}. Wrap a compiled graph in GraphAgent."
            )
        if not isinstance(session_service, SessionService):
            raise InvalidArgument(
                "session_service must be one of plait.sessions, such as InMemorySessionService()."
            )
        if not (memory is None or hasattr(memory, "for_agent")):
            raise InvalidArgument("memory must be a plait.memory.MemoryStore.")
        if not (isinstance(lease_seconds, int | float) and 0 < lease_seconds <= 86400):
            raise InvalidArgument(f"lease_seconds must be above 0 and at most a day, not {lease_seconds!r}.")
        self.app_name, self.agent, self.session_service = app_name, agent, session_service
        if not (deps is None or callable(deps)):
            raise InvalidArgument(
                f"deps must be a function that makes a run's dependencies, not {type(deps).__name__}. "
                "For one shared value, pass lambda ids: value."
            )
        limits = Limits(
            max_steps,
            max_model_calls,
            max_tokens,
            max_cost,
            max_parallel,
            max_parallel_model_calls,
            Prices(prices),
            models_within(agent),
        )
        if not (on_interrupt is None or callable(on_interrupt)):
            raise InvalidArgument("on_interrupt must be a function, which is given an InterruptNotice.")
        middleware = checked_middleware(middleware, of_runner=True)
        on_input = partial(screen_input, found) if (found := hooks(middleware, "on_input")) else None
        settings = Settings(
            limits, lease_seconds, memory, deps, middleware, on_input, on_interrupt, bool(record)
        )
        self._app = App(app_name, RootGraph(agent), session_service, settings)
        self._scheduler = Scheduler(self._app)
        self._in_background: WeakSet[Scheduler] = WeakSet()
        _RUNNERS.add(self)

    @property
    def memory(self) -> "MemoryStore | None":
        """The memory that this runner's agents use."""
        return self._app.settings.memory

    @memory.setter
    def memory(self, memory: "MemoryStore | None") -> None:
        self._app.settings.memory = memory

    @property
    def lease_seconds(self) -> float:
        """How long the sessions of this process stay busy if it dies."""
        return self._app.settings.lease_seconds

    @lease_seconds.setter
    def lease_seconds(self, seconds: float) -> None:
        self._app.settings.lease_seconds = seconds

    def run_async(
        self,
        *,
        user_id: str,
        session_id: str,
        new_message: Content | str,
        abandon: bool = False,
        invocation_id: str | None = None,
        if_busy: IfBusy = "refuse",
    ) -> AsyncGenerator[Event, None]:
        """Start a turn, or answer interrupts with `FunctionResponse` parts, and stream the events.

        The session is created if need be. New input while it is paused raises `ResumeError`, unless
        `abandon` drops the paused turn. `invocation_id` names a new turn. A failure is yielded as an error
        event, then raised as `RunFailed`. Leaving the loop early cancels the run.

        `if_busy` is what a message does while a turn is running, paused or waiting. It is refused; or it
        waits in a `"queue"` for a turn of its own; or it cancels that turn, to `"replace"` it; or, to
        `"steer"`, it joins that turn before its next model call, and is queued if there is none.
        """
        submission = Submission(
            user_id=user_id,
            session_id=session_id,
            message=as_content(new_message),
            abandon=abandon,
            invocation_id=invocation_id,
            if_busy=if_busy,
        )
        return self._driver(submission).events()

    def resume_async(self, *, user_id: str, session_id: str) -> AsyncGenerator[Event, None]:
        """Go on after a crash, a failure, a cancel or a fork. Finished nodes and calls are not repeated."""
        return Driver(self._app, Submission(user_id=user_id, session_id=session_id)).events()

    async def run(
        self,
        new_message: Content | str,
        *,
        user_id: str,
        session_id: str | None = None,
        abandon: bool = False,
        if_busy: IfBusy = "refuse",
    ) -> RunResult:
        """Like `run_async`, but wait for the result. Without a `session_id`, this starts a new session."""
        message = as_content(new_message)
        if session_id is None and message.get_function_responses():
            raise ResumeError("Answers need session_id=, that of the paused run's result.")
        session_id = new_id() if session_id is None else session_id
        submission = Submission(
            user_id=user_id, session_id=session_id, message=message, abandon=abandon, if_busy=if_busy
        )
        return await _result(self._driver(submission))

    async def enqueue(
        self, new_message: Content | str, *, user_id: str, session_id: str, idempotency_key: str | None = None
    ) -> None:
        """Store a message in the session's queue, and return without running it. `run_due` gives it a turn.

        The session is created if need be. Messages to it with one `idempotency_key` count once.
        """
        message = as_content(new_message)
        if message.get_function_responses():
            raise InvalidArgument("Only a new message can be queued. Give answers to `run`.")
        submission = Submission(
            user_id=user_id,
            session_id=session_id,
            message=message,
            if_busy="queue",
            idempotency_key=idempotency_key,
        )
        screened = await self._app.screen(submission.checked())
        await self._app.inbox(user_id, session_id).enqueue(screened, idempotency_key or new_id())

    async def resume(self, *, user_id: str, session_id: str) -> RunResult:
        """Like `resume_async`, but wait for the result."""
        return await _result(Driver(self._app, Submission(user_id=user_id, session_id=session_id)))

    async def cancel_run_async(self, *, user_id: str, session_id: str) -> bool:
        """Stop a session's run, in whichever process it is, and wait until it has stopped.

        A paused or waiting run's interrupts and waits are withdrawn. Returns false if there was nothing to stop.
        """
        return await cancel(self._app, self._app.key(user_id, session_id))

    async def signal(
        self,
        name: str,
        data: Any = None,
        *,
        user_id: str,
        session_id: str,
        idempotency_key: str | None = None,
    ) -> None:
        """Store a signal for `ctx.wait_for`, also if it comes early or the session is busy. `run_due` acts on it.

        Each is used once, in order, and lapses if its turn ends first. Those with one `idempotency_key` count once.
        """
        await signals.send(self._app.storage, self._app.key(user_id, session_id), name, data, idempotency_key)

    async def schedule(
        self,
        name: str,
        cron: str,
        message: Content | str,
        *,
        user_id: str,
        session_id: str | None = None,
        timezone: str = "UTC",
    ) -> Schedule:
        """Send `message` at the times of a cron line, to `session_id` or else to a new session each time.

        It replaces the user's schedule of this name. After downtime it fires once, and it skips a time at
        which its last run has not ended.
        """
        return await schedules.put(self._app, name, cron, as_content(message), user_id, session_id, timezone)

    async def unschedule(self, name: str, *, user_id: str) -> bool:
        """Remove a schedule. False if there was none."""
        return await schedules.remove(self._app, name, user_id)

    async def list_schedules(self, *, user_id: str) -> list[Schedule]:
        """A user's schedules, by name."""
        return await schedules.listing(self._app, user_id)

    async def run_due(self) -> list[RunResult]:
        """Run what is due now: timers, signals, deadlines, reminders, queues, schedules and stalled runs.

        A run that fails is a result with the status `"failed"`. Any number of processes may call this at once.
        """
        return await self._open_scheduler().run_due()

    @asynccontextmanager
    async def background(self, *, drain_seconds: float = 20.0) -> AsyncIterator[None]:
        """Keep running what is due, inside `async with`.

        On leaving, those runs stall at the end of their step, or after `drain_seconds` wherever they are.
        """
        self._in_background.add(scheduler := Scheduler(self._app))
        task = asyncio.create_task(scheduler.keep_time(), context=Context())
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])
            await scheduler.drain(drain_seconds)
        if not task.cancelled():
            task.result()

    async def drain(self, timeout: float | None = None) -> None:
        """Stop this runner's runs at the end of their current step, or after `timeout` seconds wherever they are.

        Their sessions are left `stalled` and free, for `resume_async` or `run_due` in this or another process.
        An open `background` begins nothing more.
        """
        schedulers = self._scheduler, *self._in_background
        await asyncio.gather(*(each.drain(timeout) for each in schedulers), self._app.runs.drain(timeout))

    async def close(self) -> None:
        """Cancel this runner's runs, and close the toolsets that no other runner is using.

        The agent, the session service and the memory can still be used, and are the caller's to close.
        """
        # Due work is nobody's to cancel, so it stalls, and another process goes on with it.
        await asyncio.gather(*(scheduler.drain(0) for scheduler in self._in_background))
        self._scheduler.request_drain()
        await self._app.runs.stop("cancelled")
        await self._scheduler.drain(0)
        self._app.runs.forget_use()
        others = [runner for runner in _RUNNERS if runner._app.runs.was_used]
        shared = {id(toolset) for runner in others for toolset in runner.agent._toolsets()}
        own = {id(toolset): toolset for toolset in self.agent._toolsets() if id(toolset) not in shared}
        await asyncio.gather(*(toolset.close() for toolset in own.values()))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _open_scheduler(self) -> Scheduler:
        if self._scheduler.is_draining:
            self._scheduler = Scheduler(self._app)
        return self._scheduler

    def _driver(self, submission: Submission) -> Driver | WaitingDriver:
        if submission.if_busy in ("queue", "steer"):
            return WaitingDriver(self._app, self._open_scheduler(), submission)
        return Driver(self._app, submission)


def app_of(runner: Runner) -> App:
    """What servers and workers start and stop a runner's runs with."""
    return runner._app


async def _result(driver: Driver | WaitingDriver) -> RunResult:
    async with aclosing(driver.events()) as events:
        async for event in events:
            if event.outcome == "paused":
                break
    assert driver.result is not None
    return driver.result
