"""Which memory session the running task is in."""

import asyncio
import weakref
from contextvars import ContextVar
from dataclasses import dataclass

from plait.errors import InvalidArgument
from plait.memory.scope import Caller


@dataclass(eq=False, slots=True)
class _Binding:
    caller: Caller
    maker: "weakref.ref[asyncio.Task[object]] | None" = None

    def is_mine(self) -> bool:
        return self.maker is not None and self.maker() is asyncio.current_task()


class Bindings:
    """A binding belongs to the task that made it, and to the tasks that this one starts."""

    def __init__(self) -> None:
        self._own: ContextVar[_Binding] = ContextVar("plait_memory_binding")
        self._open: list[_Binding] = []

    def current(self) -> Caller:
        return self._find().caller

    def peek(self) -> Caller:
        """Like `current`, but unbound where that is not clear."""
        try:
            return self.current()
        except InvalidArgument:
            return Caller()

    def bind(self, caller: Caller) -> Caller | None:
        """Enter a session. Returns the one that this takes the place of, if this task had made one."""
        own = self._own.get(None)
        replaced = self.release() if own and own.is_mine() else None
        task = asyncio.current_task()
        binding = _Binding(caller, weakref.ref(task) if task else None)
        self._open.append(binding)
        self._own.set(binding)
        return replaced

    def release(self) -> Caller:
        """Leave the session, and return it."""
        binding = self._find()
        caller = binding.caller
        if binding in self._open:
            self._open.remove(binding)
            # When the maker leaves, tasks that it started stay bound: their late writes must not turn
            # public. When another task ends the session, as `wait_for` does, the maker must leave too.
            if not binding.is_mine():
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
