"""Tracks which agent and memory session each asyncio task is bound to."""

import asyncio
import weakref
from contextvars import ContextVar
from dataclasses import dataclass

from plait.errors import InvalidArgument
from plait.memory.scope import Caller


@dataclass(eq=False, slots=True)
class _Binding:
    caller: Caller
    owner: "weakref.ref[asyncio.Task[object]] | None" = None

    def is_owned_by_current_task(self) -> bool:
        return self.owner is not None and self.owner() is asyncio.current_task()


class Bindings:
    """A binding belongs to the task that made it, and to the tasks that this one starts."""

    def __init__(self) -> None:
        self._own: ContextVar[_Binding] = ContextVar("plait_memory_binding")
        self._open: list[_Binding] = []

    def current(self) -> Caller:
        return self._find().caller

    def peek(self) -> Caller:
        """Like `current`, but return an unbound caller where that would raise."""
        try:
            return self.current()
        except InvalidArgument:
            return Caller()

    def bind(self, caller: Caller) -> Caller | None:
        """Bind the running task. Return the caller that it replaces, if this task had bound one."""
        own = self._own.get(None)
        replaced = self.release() if own and own.is_owned_by_current_task() else None
        task = asyncio.current_task()
        binding = _Binding(caller, weakref.ref(task) if task else None)
        self._open.append(binding)
        self._own.set(binding)
        return replaced

    def release(self) -> Caller:
        """Unbind the running task, and return the caller that it was bound to."""
        binding = self._find()
        caller = binding.caller
        if binding in self._open:
            self._open.remove(binding)
            # When the owner leaves, tasks that it started stay bound: their late writes must not turn
            # public. When another task ends the session, as `wait_for` does, the owner must leave too.
            if not binding.is_owned_by_current_task():
                binding.caller = Caller()
        self._own.set(_Binding(Caller()))
        return caller

    def release_all(self) -> list[Caller]:
        ended, self._open = self._open, []
        self._own.set(_Binding(Caller()))
        return [binding.caller for binding in ended]

    def _find(self) -> _Binding:
        if own := self._own.get(None):
            return own
        agents = [binding for binding in self._open if binding.caller.agent]
        if len(agents) > 1:
            names = ", ".join(sorted(binding.caller.agent for binding in agents))
            raise InvalidArgument(
                f"Several agent sessions are open ({names}) and this task started none, so it is not "
                "clear whose memory is meant. Call start_agent_session() in this task, or use for_agent()."
            )
        candidates = agents or self._open
        return candidates[0] if len(candidates) == 1 else _Binding(Caller())
