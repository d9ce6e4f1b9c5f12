"""A run's dependencies: made anew for each run by the application's factory, and never stored."""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack
from dataclasses import dataclass, field
from types import GeneratorType
from typing import Any, Generic, Literal

from typing_extensions import TypeVar

from plait.errors import InvalidArgument
from plait.runtime.failures import contained
from plait.storage.base import SessionKey

T = TypeVar("T", default=Any, covariant=True)


@dataclass(frozen=True, slots=True)
class RunIds:
    """Whose run it is. A `deps` factory gets this."""

    app_name: str
    user_id: str
    session_id: str


InputSource = Literal["message", "context", "tools", "state", "tool_result"]


@dataclass(frozen=True, slots=True)
class InputContext(RunIds, Generic[T]):
    """What `on_input` knows. The session may not exist yet, so there is no state.

    `source` is `"message"`, or else says which of an AG-UI front end's data the hook is given.
    """

    deps: T = field(repr=False)
    source: InputSource = "message"


DepsFactory = Callable[[RunIds], Any | Awaitable[Any] | AbstractAsyncContextManager[Any]]


class Deps:
    """Call `open` and `close` in one task, as many context managers demand."""

    def __init__(self, factory: DepsFactory | None, key: SessionKey) -> None:
        self._factory, self._key = factory, key
        self._stack: AsyncExitStack | None = None
        self.value: Any = None

    async def open(self) -> None:
        """Call the factory, unless this has been done."""
        factory, self._factory = self._factory, None
        if factory is None:
            return
        with contained:
            made = factory(RunIds(*self._key))
            if inspect.isasyncgen(made) or inspect.isgenerator(made) or _is_sync_generator_manager(made):
                raise InvalidArgument(
                    "A deps factory that yields must be `async` and have @asynccontextmanager."
                )
            if isinstance(made, AbstractAsyncContextManager):
                self._stack = AsyncExitStack()
                self.value = await self._stack.enter_async_context(made)
            else:
                self.value = await made if inspect.isawaitable(made) else made

    async def close(self, error: BaseException | None = None) -> None:
        """Leave the context manager, which is told of the error that failed the run but can't undo it."""
        stack, self._stack = self._stack, None
        if stack:
            with contained:
                await stack.__aexit__(error and type(error), error, error and error.__traceback__)  # type: ignore[arg-type]


def _is_sync_generator_manager(made: object) -> bool:
    return isinstance(made, AbstractContextManager) and isinstance(getattr(made, "gen", None), GeneratorType)
