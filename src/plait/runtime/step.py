"""The one durable call. Model calls, tool calls, `ctx.once`, scripts, searches and memory are all steps.

A step is known by its scope's path and its key. Once it has a result, code that runs again in the same
turn gets that result and doesn't call out again. A kind of step says what to do; this file decides when.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar, final

from plait.errors import Blocked, StateError
from plait.runtime.context import Paused, Scope
from plait.runtime.failures import Replayed, cause_of, contained, error_record, is_failure
from plait.sessions.codec import Codec

T = TypeVar("T")

# How long an effect may go on after a parallel node has failed.
GRACE_SECONDS = 30.0


class Step(ABC, Generic[T]):
    """Subclass this and write `act`. Its result must be storable, and not `None`."""

    # What a replay calls it.
    kind = "step"
    # A step with effects begins only after a commit, is committed before the run goes on, and may finish
    # when a parallel node fails. Any other shares the next commit, and is done anew if its node fails.
    has_effects = False
    # Whether its effects may happen again when a turn is regenerated.
    is_repeatable = False
    # Names the result in the error if it can't be stored.
    what = "The result"
    # Whether the result is held to the size that one value may have.
    bounded = True
    # A replay gives a step its recorded result, unless the step only runs the graph's own code. With live
    # models, one that only reads may also act, where the recording has no result for it.
    runs_in_replay = False
    is_read_only = False
    # Whether it calls a replay's stand-in for a server's tool, which refuses nothing that the server did.
    is_stand_in = False
    # How often `call` has been called. A middleware may call more than once.
    calls = 0
    # The `seq` of the event that reports the call, by which its input can be looked up.
    start_seq: int | None = None

    def __init__(self, scope: Scope, key: str) -> None:
        self.scope, self.key = scope, key

    @property
    def path(self) -> str:
        """The place that holds all that happens within this step, and nothing else."""
        return f"{self.scope.path}/{self.key}"

    @property
    def is_done(self) -> bool:
        return self.key in self.scope.run.journal.at(self.scope.path)

    @property
    def codec(self) -> Codec:
        return self.scope.values.codec

    def input(self, *args: Any) -> Any:
        """What `act` is asked to do with these arguments, as storable data. A replay compares it."""
        return None

    @abstractmethod
    async def act(self, *args: Any) -> Any:
        """Call the outside world. Only `call` may call this."""

    async def perform(self) -> T:
        """Give the step's result. Override this to do something around `call`, such as asking for approval."""
        result: T = await self.call()
        return result

    def on_error(self, error: Exception) -> T:
        """The result to store for a failure. By default none is: the error is raised, and a retry acts again."""
        raise error

    def on_unstorable(self, error: StateError) -> T:
        """The result to store in place of one that can't be."""
        return self.on_error(error)

    def on_halt(self) -> T | None:
        """The result to store if an error ends the whole run here, for a step that must not act again."""
        return None

    def on_stored(self, result: T) -> None:
        """Report the result. What this emits is committed together with it."""

    @final
    async def run(self) -> T:
        """The stored result, after performing the step if there is none yet."""
        scope = self.scope
        if self.has_effects:
            scope.attempt.keep_steps()
        if not self.is_done:
            await (_finish_despite_cancel(self._execute(), scope) if self.has_effects else self._execute())
        if not self.has_effects:
            scope.attempt.discard_on_retry([(scope.path, self.key)])
        # Also the first time, so that code gets what it would get after a restart.
        result: T = scope.load(self.key)
        return result

    @final
    async def call(self, *args: Any) -> Any:
        """`act`, provided that this process still has the session."""
        run = self.scope.run
        self.calls += 1
        await run.log.calling(self, self.input(*args), self.scope.actor.speaker, self.start_seq)
        if self.has_effects:
            run.head.has_acted |= not (self.is_repeatable or self.is_read_only or self.runs_in_replay)
            await run.writer.commit()
        # Checked after each commit, since the lease may have lapsed by the time that its reply is read.
        while run.writer.lease_in_doubt:
            await run.writer.commit()
            if run.writer.is_closing:
                break
        with contained:
            return await self.act(*args)

    async def _execute(self) -> None:
        run, last = self.scope.run, None
        try:
            result, error = await self._perform()
        except Replayed as replayed:
            result, error = replayed.result, replayed.error
            if error and replayed.halts:
                last = result
                run.halt(self.path, error)
        # A lost lease, a spent budget and a pause are never a step's result, even if its code caught them.
        if run.writer.failure:
            raise run.writer.failure
        if halt := run.halted_within(self.path):
            if (last := last or self.on_halt()) is not None:
                await self._store(last)
            run.log.failed(self.path, error_record(halt), halts=True)
            raise error if error and cause_of(error) is halt else halt
        if self.scope.attempt.is_paused and run.interrupts_within(self.path):
            raise Paused
        try:
            await self._store(self.on_error(error) if error else result)
        except Exception as failure:
            run.log.failed(self.path, error_record(failure), halts=False)
            raise

    async def _perform(self) -> tuple[Any, Exception | None]:
        result, error = None, None
        try:
            with contained:
                result = await self.perform()
        except Exception as raised:
            if not is_failure(raised):
                raise
            error = raised
            if isinstance(cause := cause_of(error), Blocked):
                self.scope.run.halt(self.path, cause)
        self.scope.run.log.performed(self)
        return result, error

    async def _store(self, result: T) -> None:
        run = self.scope.run
        try:
            self.scope.save(self.key, result, self.what, bounded=self.bounded)
        except StateError as error:
            self.scope.save(self.key, result := self.on_unstorable(error), self.what)
        run.log.stored(self.path, run.journal.at(self.scope.path)[self.key])
        self.on_stored(result)
        run.note_progress()
        if self.has_effects:
            await run.writer.commit()
        else:
            run.writer.commit_after_linger()


class _Call(Step[list[Any]]):
    """A step that is one function call and needs no class of its own. Use it through `call_step`."""

    bounded = False

    def __init__(self, scope: Scope, key: str, action: Callable[[], Awaitable[Any]], given: Any) -> None:
        super().__init__(scope, key)
        self._action, self._given = action, given

    def input(self, *args: Any) -> Any:
        return self._given

    async def act(self, *args: Any) -> list[Any]:
        return [await self._action()]


async def call_step(
    scope: Scope,
    key: str,
    action: Callable[[], Awaitable[T]],
    given: Any = None,
    *,
    has_effects: bool = False,
) -> T:
    """The result of `action`, which may be `None`, as the step `key` of `scope`. `given` is its input.

    The key's first word is the step's kind.
    """
    step = _Call(scope, key, action, given)
    step.kind, step.has_effects = key.partition(" ")[0], has_effects
    result: T = (await step.run())[0]
    return result


async def _finish_despite_cancel(effect: Awaitable[None], scope: Scope) -> None:
    """A node that fails cancels the parallel ones. Their effects may finish, or a resume would repeat them."""
    task = asyncio.ensure_future(effect)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        deadline = time.monotonic() + GRACE_SECONDS
        while scope.attempt.is_failing() and not (
            task.done() or scope.run.is_stopping or time.monotonic() > deadline
        ):
            # A failed node's siblings may be cancelled more than once.
            with suppress(asyncio.CancelledError):
                await asyncio.wait([task], timeout=0.05)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        raise
