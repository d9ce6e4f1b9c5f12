"""`ctx.once`: a user's action as a step."""

from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import quote

from plait.context.callables import resolve
from plait.errors import StateError
from plait.runtime.context import Scope
from plait.runtime.failures import error_record, recorded_error
from plait.runtime.step import Step
from plait.sessions.keys import STATE_KEY_MESSAGES
from plait.types import Content

_FIRST = "first once"


async def once(scope: Scope, name: str, action: Callable[[], Any]) -> Any:
    step = _Once(scope, name, action)
    stored = await step.run()
    if "raised" in stored:
        scope.attempt.discard_on_failure(scope.path, step.key)
        raise recorded_error(stored["raised"])
    scope.state.extend(stored.get("writes", ()))
    add_messages(scope, stored.get("messages", ()))
    if "error" in stored:
        raise StateError(stored["error"])
    return stored["result"]


def add_messages(scope: Scope, messages: Iterable[Content]) -> None:
    """Show what an agent said to the agents that the same code runs after it."""
    if messages:
        scope.state.rebase({STATE_KEY_MESSAGES: [*scope.state.base.get(STATE_KEY_MESSAGES, ()), *messages]})


class _Once(Step[dict[str, Any]]):
    """The action runs at a place of its own, so that the steps after it are named alike when it is skipped.

    What it wrote to `ctx.state`, and what agents said within it, is stored with its result for that reason too.
    """

    kind = "once"
    has_effects = True

    def __init__(self, scope: Scope, name: str, action: Callable[[], Any]) -> None:
        number = scope.count(f"once {name}")
        super().__init__(scope, f"once {name} {number}")
        self.what = f"The result of {name!r}"
        self._name, self._action = str(name), action
        self._segment = f"&{number}:{quote(str(name), safe='', errors='surrogatepass')}"
        # A turn that an earlier release began goes on with the places and the keys that it has.
        self._has_own_place = scope.run.head.turn_format > 1
        if self._has_own_place and scope.load(_FIRST) is None:
            # Stored, since concurrent actions may begin in another order next time.
            scope.save(_FIRST, self.key, "The name")
        # The code caught these errors and goes on, perhaps to do the same another way. After a pause or a
        # crash it must take that way again, or both would take effect.
        for key, error in scope.attempt.take_errors(scope.path):
            scope.save(key, {"raised": error_record(error)}, "The error", bounded=False)
            scope.attempt.discard_on_failure(scope.path, key)

    @property
    def path(self) -> str:
        return f"{self.scope.path}/{self._segment}" if self._has_own_place else self.scope.path

    def input(self, *args: Any) -> Any:
        return self._name

    def on_error(self, error: Exception) -> dict[str, Any]:
        self.scope.attempt.note_error(self.scope.path, self.key, error)
        raise error

    async def act(self, *args: Any) -> dict[str, Any]:
        scope = self.scope
        if not self._has_own_place:
            return {"result": await resolve(self._action())}
        is_first = scope.load(_FIRST) == self.key and not scope.is_once
        inner = scope.child(self._segment, idempotency_path=scope.idempotency_path if is_first else None)
        known = len(inner.state.base.get(STATE_KEY_MESSAGES, ()))
        try:
            with inner.active():
                result = await resolve(self._action())
        except Exception:
            # The caller may catch this and go on.
            scope.state.extend(inner.state.writes())
            add_messages(scope, inner.state.base.get(STATE_KEY_MESSAGES, ())[known:])
            raise
        left = {
            "writes": inner.state.writes(),
            "messages": inner.state.base.get(STATE_KEY_MESSAGES, ())[known:],
        }
        return {"result": result} | {name: items for name, items in left.items() if items}

    def on_unstorable(self, error: StateError) -> dict[str, Any]:
        return {"error": f"{error} The action has run, and is not repeated."}
