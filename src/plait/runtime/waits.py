"""Waiting for a time or for a signal, as a step. A run that waits frees its process and its session."""

from datetime import datetime
from typing import Any

from plait import clock
from plait.errors import InvalidArgument
from plait.events import Event
from plait.runtime import signals
from plait.runtime.context import Scope
from plait.runtime.interrupts import pause
from plait.runtime.step import Step
from plait.schemas import Mismatch, Schema
from plait.sessions.head import WAIT, check_id


async def sleep(scope: Scope, duration: object) -> None:
    seconds = clock.as_seconds(duration, "A sleep")
    await _Wait(scope, "sleep", f"sleep for {seconds:.15g} seconds", clock.now() + seconds).run()


async def sleep_until(scope: Scope, when: object) -> None:
    if not isinstance(when, datetime):
        raise InvalidArgument(f"sleep_until takes a datetime, not {when!r:.60}.")
    if when.utcoffset() is None:
        raise InvalidArgument(
            f"The time {when} has no zone, so it is not clear when that is. Give it a tzinfo, such as datetime.UTC."
        )
    # The time is left out of the input, since code often works it out from the present.
    await _Wait(scope, "sleep", "sleep until a time", when.timestamp()).run()


async def wait_for(scope: Scope, name: str, timeout: object, schema: Any) -> Any:
    check_id("A signal's name", name)
    checked = None if schema is None else Schema(schema).checked()
    until, about = None, f"wait for {name}"
    if timeout is not None:
        seconds = clock.as_seconds(timeout, "A timeout")
        until, about = clock.now() + seconds, f"{about}, at most {seconds:.15g} seconds"
    result = await _Wait(scope, f"signal {name}", about, until, name, checked).run()
    if "data" not in result:
        raise TimeoutError(f"The signal {name!r} did not come in time.")
    return checked.validate(result["data"]) if checked else result["data"]


class _Wait(Step[dict[str, Any]]):
    """Ends at `until`, or with the signal `name`. Whoever wakes the run only has it look again."""

    kind = "wait"
    has_effects = True

    def __init__(
        self,
        scope: Scope,
        series: str,
        about: str,
        until: float | None,
        name: str | None = None,
        schema: Schema | None = None,
    ) -> None:
        super().__init__(scope, f"{series} {scope.count(series)}")
        self._about, self._until, self._name, self._schema = about, until, name, schema
        self._taken: signals.Signal | None = None

    async def perform(self) -> dict[str, Any]:
        # The time is fixed when the wait begins, and doesn't move with each run of the code.
        if (fixed := self.scope.load(f"{self.key} until")) is not None:
            self._until = fixed
        elif self._until is not None:
            self.scope.save(f"{self.key} until", self._until, "The time")
        return await super().perform()

    def input(self, *args: Any) -> Any:
        return self._about

    async def act(self, *args: Any) -> dict[str, Any]:
        run = self.scope.run
        # Read first: a signal that was sent before this moment is then sure to be found below.
        is_over = self._until is not None and clock.now() >= self._until
        while self._name and (signal := await signals.claim(run, self._name, self._until)):
            try:
                if self._schema:
                    self._schema.validate(signal.data)
            except Mismatch as error:
                signals.consume(run.writer, signal)
                self.scope.emit(Event(custom_metadata={"signal_dropped": self._name, "reason": str(error)}))
            else:
                self._taken = signal
                return {"data": signal.data}
        if is_over:
            return {}
        wait_id = WAIT + run.unique(self.path)
        schema = self._schema and self._schema.json
        raise pause(self.scope, wait_id, signal=self._name, expires_at=self._until, response_schema=schema)

    def on_stored(self, result: dict[str, Any]) -> None:
        if self._taken:
            signals.consume(self.scope.run.writer, self._taken)
            self.scope.emit(Event(custom_metadata={"signal_received": self._name}))
