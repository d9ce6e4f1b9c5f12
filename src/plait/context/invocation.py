"""The view of a run that a user's node, agent or tool gets."""

from collections.abc import Awaitable, Callable, Iterator, MutableMapping
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Generic, overload

from typing_extensions import TypeVar

from plait.context.memory import memory_of
from plait.context.once import once
from plait.context.session import load_events_ahead, session_at
from plait.errors import InvalidArgument
from plait.runtime import waits
from plait.runtime.context import Scope
from plait.sessions import Session
from plait.sessions.keys import STATE_KEY_USER_INPUT

if TYPE_CHECKING:
    from plait.memory import AgentMemory


D = TypeVar("D", default=Any, covariant=True)
T = TypeVar("T")

STATE_KEY_ESCALATE = "cycle.escalate"


class InvocationContext(Generic[D]):
    """Who and what a run is for, and its means to do something only once. `D` is the type of `deps`."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    @property
    def app_name(self) -> str:
        """The Runner's app."""
        return self._scope.run.key.app_name

    @property
    def user_id(self) -> str:
        """The user whose session this is."""
        return self._scope.run.key.user_id

    @property
    def session_id(self) -> str:
        """The session's id."""
        return self._scope.run.key.session_id

    @property
    def invocation_id(self) -> str:
        """The turn's id. It stays the same through pauses and resumes."""
        return self._scope.run.head.invocation_id

    @property
    def deps(self) -> D:
        """What the Runner's `deps` factory gave for this run, or `None` if it has no factory."""
        deps: D = self._scope.run.deps()
        return deps

    @property
    def branch(self) -> str | None:
        """The agents that this code is nested in, joined by dots."""
        return self._scope.actor.branch

    @property
    def function_call_id(self) -> str | None:
        """In a tool, the id of the model's call."""
        return self._scope.tool_call.id if self._scope.tool_call else None

    @property
    def actions(self) -> "Actions":
        """Set `ctx.actions.escalate = True` to end the `CycleAgent` around this agent, once the agent has answered."""
        return Actions(self.state)

    @property
    def user_input(self) -> str:
        """The input of this node or agent."""
        return str(self.state.get(STATE_KEY_USER_INPUT, ""))

    @property
    def state(self) -> MutableMapping[str, Any]:
        """The state that this code sees. Assigning to a key, or editing its value, adds to the node's update."""
        return _State(self._scope)

    @property
    def session(self) -> Session:
        """The session with its state as of the last step, and its events so far but others' private ones.

        Within an agent that runs as a tool, it has that agent's own state, and no events.
        """
        return session_at(self._scope)

    @property
    def idempotency_key(self) -> str:
        """The same each time that this node, tool call or `once` action runs in this turn, and unlike any other's.

        The first `once` action of a node or a tool call has that one's key.
        """
        return scope_of(self).idempotency_key

    @property
    def memory(self) -> "AgentMemory":
        """The memory of this agent and this run's user."""
        return memory_of(self._scope)

    @overload
    async def once(self, name: str, action: Callable[[], Awaitable[T]]) -> T: ...
    @overload
    async def once(self, name: str, action: Callable[[], T]) -> T: ...
    async def once(self, name: str, action: Callable[[], Any]) -> Any:
        """Call `action` and store its result, which is returned instead whenever this code runs again.

        A `name` that is used repeatedly, as in a loop, stands for a new call each time.
        """
        return await once(scope_of(self), name, action)

    async def sleep(self, duration: float | timedelta) -> None:
        """Wait for this many seconds, or this long, with the process and the session free meanwhile.

        As after an `interrupt`, the code then runs again from its start.
        """
        await waits.sleep(scope_of(self), duration)

    async def sleep_until(self, when: datetime) -> None:
        """Like `sleep`, until a time that has a zone."""
        await waits.sleep_until(scope_of(self), when)

    @overload
    async def wait_for(
        self, name: str, timeout: float | timedelta | None = None, *, schema: type[T]
    ) -> T: ...
    @overload
    async def wait_for(
        self, name: str, timeout: float | timedelta | None = None, schema: Any = None
    ) -> Any: ...
    async def wait_for(self, name: str, timeout: float | timedelta | None = None, schema: Any = None) -> Any:
        """Wait as `sleep` does for the signal `name`, and give its data. Raises `TimeoutError` after `timeout`.

        With `schema`, a pydantic model or a JSON Schema, a signal that doesn't fit is refused or dropped.
        """
        return await waits.wait_for(scope_of(self), name, timeout, schema)


class Actions:
    """What code can ask of the agents around it. It is kept in the state, and so is stored with the step."""

    __slots__ = ("_state",)

    def __init__(self, state: MutableMapping[str, Any]) -> None:
        self._state = state

    @property
    def escalate(self) -> bool:
        return bool(self._state.get(STATE_KEY_ESCALATE))

    @escalate.setter
    def escalate(self, value: bool) -> None:
        self._state[STATE_KEY_ESCALATE] = bool(value)


async def context_for(scope: Scope) -> InvocationContext:
    """Return a context for a user's code."""
    await load_events_ahead(scope.run)
    return InvocationContext(scope)


def scope_of(ctx: InvocationContext) -> Scope:
    """The place that the calling code is at. Inside a `once` action, that is the action's own."""
    return ctx._scope.innermost()


class _State(MutableMapping[str, Any]):
    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def __getitem__(self, key: str) -> Any:
        return self._scope.innermost().state.lend(key)

    def __setitem__(self, key: str, value: Any) -> None:
        self._scope.innermost().state.assign(key, value)

    def __delitem__(self, key: str) -> None:
        raise InvalidArgument(f"State key {key!r} can't be deleted. Assign None to it.")

    def __iter__(self) -> Iterator[str]:
        return iter(self._scope.innermost().state.current())

    def __len__(self) -> int:
        return len(self._scope.innermost().state.current())

    def __repr__(self) -> str:
        return repr(dict(self))
