"""Running middleware: which hooks a list overrides, their order, and what their errors do to a run."""

import inspect
import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Any

from plait.context.invocation import context_for
from plait.errors import Blocked, GraphError, InvalidArgument
from plait.middleware import Middleware
from plait.runtime.context import Paused, Scope
from plait.runtime.deps import InputContext
from plait.runtime.failures import contained, is_failure
from plait.types import Content

logger = logging.getLogger(__name__)

Hook = Callable[..., Awaitable[Any]]

_HOOKS = ("on_input", "on_model", "on_tool", "on_output")


def checked_middleware(middleware: Iterable[Middleware] | None, *, of_runner: bool) -> tuple[Middleware, ...]:
    given = () if middleware is None else middleware
    checked = tuple(given) if isinstance(given, Iterable) else None
    if checked is None or not all(isinstance(each, Middleware) for each in checked):
        raise InvalidArgument(
            f"middleware must be a list of instances of plait.middleware.Middleware, not {middleware!r:.80}."
        )
    for name in _HOOKS:
        for hook in hooks(checked, name):
            if not inspect.iscoroutinefunction(hook):
                raise InvalidArgument(f"{name_of(hook)} must be defined with `async def`.")
            if name == "on_input" and not of_runner:
                logger.warning("%s is not called: only a Runner's middleware sees the input.", name_of(hook))
    return checked


def hooks(middleware: Iterable[Any], name: str) -> list[Hook]:
    """The hooks of this name that are overridden, outermost first."""
    inherited = getattr(Middleware, name)
    return [
        hook for each in middleware if getattr(hook := getattr(each, name), "__func__", None) is not inherited
    ]


def name_of(hook: Hook) -> str:
    return getattr(hook, "__qualname__", repr(hook))


def check_type(hook: Hook, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise InvalidArgument(f"{name_of(hook)} gave {type(value).__name__} where a {kind.__name__} belongs.")


async def screen_input(on_input: Sequence[Hook], ctx: InputContext[Any], message: Content) -> Content:
    for hook in on_input:
        message = await hook(ctx, message)
        check_type(hook, message, Content)
    return message


class Hooks:
    """The middleware around one step of `scope`. Hooks run at a place of their own within `path`.

    An error of a hook ends the run, so that no retry, handler or model can pass over a failed check.
    Errors of the call itself, and those of the type `expected`, are the step's own.
    """

    def __init__(self, scope: Scope, path: str, expected: type[Exception]) -> None:
        self._middleware = (*scope.run.settings.middleware, *scope.actor.middleware)
        self._path, self._expected = path, expected
        self.scope = scope.child(f"{path}/^".removeprefix(f"{scope.path}/"))
        # Whether the call has returned, or a tool has failed. From then on, running the step again would repeat it.
        self.has_called = False
        self._call_errors: list[Exception] = []

    @staticmethod
    def exist(scope: Scope) -> bool:
        return bool(scope.run.settings.middleware or scope.actor.middleware)

    @property
    def let_text_stream(self) -> bool:
        return all(each.streams for each in self._middleware) and not self.named("on_output")

    def named(self, name: str) -> list[Hook]:
        return hooks(self._middleware, name)

    async def around(self, name: str, value: Any, call: Hook, returns: type = object) -> Any:
        """Pass `value` through the hooks of this name to `call`, and its result back out."""
        chain, ctx, run = self.named(name), await context_for(self.scope), self.scope.run

        async def enter(index: int, given: Any) -> Any:
            # An outer hook may have caught an inner one's error, and be trying again.
            if halt := run.halted_within(self._path):
                raise halt
            try:
                if index:
                    check_type(chain[index - 1], given, type(value))
                if index == len(chain):
                    return await self._call(call, given)
                result = await chain[index](ctx, given, partial(enter, index + 1))
                check_type(chain[index], result, returns)
                return result
            except Exception as error:
                self._halt_unless_own(error)
                raise

        return await self._run(enter(0, value))

    async def _call(self, call: Hook, value: Any) -> Any:
        try:
            result = await call(value)
        except Exception as error:
            self._call_errors.append(error)
            raise
        self.has_called = True
        return result

    def _halt_unless_own(self, error: Exception) -> None:
        own = isinstance(error, self._expected) or any(error is known for known in self._call_errors)
        if isinstance(error, Blocked) or (is_failure(error) and not own):
            self.scope.run.halt(self._path, error)

    async def on_output(self, text: str) -> str:
        for hook in () if self.scope.run.log.replays_models else reversed(self.named("on_output")):
            text = str(await self._run(self._changed(hook, text)))
        return text

    async def _changed(self, hook: Hook, text: str) -> str:
        changed: str = await hook(await context_for(self.scope), text)
        check_type(hook, changed, str)
        return changed

    async def _run(self, work: Awaitable[Any]) -> Any:
        run = self.scope.run
        try:
            with contained, self.scope.active():
                return await work
        except Paused:
            if not (self.has_called and run.interrupts_within(self.scope.path)):
                raise
            error = GraphError(
                "A middleware raised an interrupt after its call, whose result can't be stored until the hook "
                "returns. Ask before the call, or in a later node."
            )
            raise run.halt(self._path, error) from None
        except Exception as error:
            self._halt_unless_own(error)
            raise
