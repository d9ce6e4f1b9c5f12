"""`ctx.once`: a user's action as a step."""

from collections.abc import Callable, Iterable
from itertools import takewhile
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
# How many failures in a row of one name are tried anew when their node is.
_FAILURES_KEPT = 16


async def once(scope: Scope, name: str, action: Callable[[], Any]) -> Any:
    stored = await _Once(scope, name, action).run()
    if "raised" in stored:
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

    has_effects = True

    def __init__(self, scope: Scope, name: str, action: Callable[[], Any]) -> None:
        number = scope.count(f"once {name}")
        self._earlier = [f"once {name} {before}" for before in range(max(0, number - _FAILURES_KEPT), number)]
        super().__init__(scope, f"once {name} {number}")
        self.what = f"The result of {name!r}"
        self._action = action
        self._segment = f"&{number}:{quote(str(name), safe='', errors='surrogatepass')}"
        # A turn that an earlier release began goes on with the places and the keys that it has.
        self._has_own_place = scope.run.head.turn_format > 1
        if self._has_own_place and scope.load(_FIRST) is None:
            # Stored, since concurrent actions may begin in another order next time.
            scope.save(_FIRST, self.key, "The name")
        if not self.is_done:
            self._settle_failures()

    @property
    def path(self) -> str:
        return f"{self.scope.path}/{self._segment}" if self._has_own_place else self.scope.path

    def _settle_failures(self) -> None:
        """If the code caught the last call's error and calls again, that error is the last call's result.

        Otherwise a resume would make the failed call anew, under another key than the one that succeeded.
        """
        scope = self.scope
        if scope.load(f"{self.key} failed"):
            scope.run.journal.remove(scope.path, f"{self.key} failed")
        for key in self._earlier[-1:]:
            if (failure := scope.load(f"{key} failed")) and scope.load(key) is None:
                scope.save(key, {"raised": failure}, "The error", bounded=False)

    def on_error(self, error: Exception) -> dict[str, Any]:
        scope = self.scope
        scope.save(f"{self.key} failed", error_record(error), "The error", bounded=False)
        # No call of this run of failures has succeeded, so a retry of the node may make them all again.
        failed = takewhile(lambda key: "raised" in (scope.load(key) or ()), reversed(self._earlier))
        scope.attempt.discard_on_retry((scope.path, key) for key in failed)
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
