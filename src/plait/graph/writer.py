"""How a function node reports while it runs."""

import threading
from collections.abc import Callable
from typing import TypeVar

from plait.errors import InvalidArgument
from plait.events import Event
from plait.runtime.context import Scope
from plait.types import Content, as_content

T = TypeVar("T")


class EventWriter:
    """Sends events to the run's stream without waiting. It may be used from a thread that the node starts."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._thread = threading.get_ident()

    def write_text(self, text: str, partial: bool = True) -> None:
        """Send text. A partial piece is only streamed; whole text is stored in the session too."""
        if not isinstance(text, str):
            raise InvalidArgument(f"write_text takes a str, not {type(text).__name__}.")
        if partial:
            self._on_loop(self._scope.stream, text)
        else:
            self.write_content(as_content(text, "model"))

    def write_content(self, content: Content, partial: bool = False) -> None:
        """Send a message."""
        self.write_event(Event(content=as_content(content, "model"), partial=partial))

    def write_event(self, event: Event) -> None:
        """Send an event. Its `actions.state_delta` becomes part of the node's update."""
        if not isinstance(event, Event):
            raise InvalidArgument(f"write_event takes an Event, not {type(event).__name__}.")
        self._on_loop(self._scope.publish, event)

    def _on_loop(self, report: Callable[[T], None], item: T) -> None:
        if threading.get_ident() == self._thread:
            report(item)
        else:
            self._scope.run.writer.loop.call_soon_threadsafe(report, item)


class AsyncEventWriter:
    """Like `EventWriter`, but each call returns only when the run's consumer has taken the event."""

    def __init__(self, scope: Scope) -> None:
        self._writer = EventWriter(scope)
        self._run = scope.run

    async def write_text(self, text: str, partial: bool = True) -> None:
        """Send text. A partial piece is only streamed; whole text is stored in the session too."""
        self._writer.write_text(text, partial)
        await self._taken()

    async def write_content(self, content: Content, partial: bool = False) -> None:
        """Send a message."""
        self._writer.write_content(content, partial)
        await self._taken()

    async def write_event(self, event: Event) -> None:
        """Send an event. Its `actions.state_delta` becomes part of the node's update."""
        self._writer.write_event(event)
        await self._taken()

    async def _taken(self) -> None:
        if not self._run.is_stopping:
            reached = self._run.writer.loop.create_future()
            self._run.writer.relay(reached)
            await reached
