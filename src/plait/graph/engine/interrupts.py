"""LangGraph's own `interrupt`, in code that was written for LangGraph, as an interrupt of Plait's."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from langgraph.config import get_config
from langgraph.errors import GraphInterrupt
from langgraph.runtime import Runtime
from langgraph.types import Interrupt

from plait.runtime.context import Paused, Scope
from plait.runtime.interrupts import as_payload, ask

SEND = "__pregel_send"
TASK_ID = "__pregel_task_id"
_RUNTIME = "__pregel_runtime"
_SCRATCHPAD = "__pregel_scratchpad"
_NAMESPACE = "checkpoint_ns"
# The journal key of what was asked at a place, in order: LangGraph's id, the payload and the answer's schema.
_ASKED = "interrupts"


class Answers:
    """Stands in for the outermost of LangGraph's scratchpads, where `interrupt` looks for a resume value.

    Every task within, in a subgraph too, asks its way out to this one.
    """

    def __init__(self) -> None:
        self._by_id: dict[str, Any] = {}
        # What `interrupt` needs if no graph is around it, and this is the task's own scratchpad.
        self.resume: list[Any] = []
        self.interrupt_counter = itertools.count().__next__

    def for_graph(self) -> dict[str, Any]:
        """What a graph's `configurable` needs."""
        return {_SCRATCHPAD: self}

    def for_tool(self, runtime: Runtime[Any]) -> dict[str, Any]:
        """What the `configurable` of a tool or of Plait's node needs, so that it runs as in LangGraph's loop."""
        return {_SCRATCHPAD: self, _NAMESPACE: "tool", _RUNTIME: runtime, SEND: lambda writes: None}

    def get_null_resume(self, consume: bool = False) -> Any:
        """The answer for the `interrupt` that is calling, or `None` if it has to pause."""
        settings = get_config()["configurable"]
        place, answered = settings[_NAMESPACE], len(settings[_SCRATCHPAD].resume)
        return self._by_id.get(Interrupt.from_ns(None, f"{place}|{answered}" if answered else place).id)

    @contextmanager
    def asking(self, scope: Scope) -> Iterator[None]:
        """Give the code in the block its answers so far, and raise `Paused` if it interrupts."""
        asked: list[tuple[str, Any, Any]] = scope.load(_ASKED) or []
        for number, (interrupt_id, payload, schema) in enumerate(asked):
            with suppress(Paused):
                answer = _ask(scope, number, payload, schema)
                self._by_id[interrupt_id] = _unwrapped(answer, schema)
        try:
            yield
        except GraphInterrupt as raised:
            known = {interrupt_id for interrupt_id, *_ in asked}
            for interrupt in raised.args[0]:
                if interrupt.id not in known:
                    asked.append((interrupt.id, as_payload(interrupt.value), interrupt.response_schema))
                    scope.save(_ASKED, asked, "The interrupt")
                    with suppress(Paused):
                        _ask(scope, len(asked) - 1, *asked[-1][1:])
            if not scope.attempt.is_paused:
                # A subgraph's `interrupt_before` or `interrupt_after`, which has no payload.
                with suppress(Paused):
                    while True:
                        ask(scope, f"breakpoint {scope.count('breakpoint')}", {"breakpoint": True})
            raise Paused from None


def _ask(scope: Scope, number: int, payload: dict[str, Any], schema: dict[str, Any] | None) -> dict[str, Any]:
    if schema is not None and not _takes_object(schema):
        # With an `$id`, the references within the schema resolve against it, not against the one around it.
        value = {**schema, "$id": "urn:plait:value"}
        schema = {"type": "object", "properties": {"value": value}, "required": ["value"]}
    return ask(scope, f"interrupt {number}", payload, response_schema=schema)


def _unwrapped(answer: dict[str, Any], schema: dict[str, Any] | None) -> Any:
    """Plait's answers are dicts, so any other is sent as `{"value": ...}`. LangGraph can't resume with `None`."""
    is_wrapped = answer.keys() == {"value"} if schema is None else not _takes_object(schema)
    return answer["value"] if is_wrapped and answer["value"] is not None else answer


def _takes_object(schema: dict[str, Any]) -> bool:
    return schema.get("type") == "object"
