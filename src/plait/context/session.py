"""The session as a run's own code sees it. A long session's events are loaded only for code that reads them."""

from collections.abc import Callable
from dataclasses import fields, replace

from plait.events import Event
from plait.runtime.context import Scope
from plait.runtime.run import Run
from plait.sessions import Session
from plait.sessions.blobs import Blobs, unpack
from plait.sessions.codec import Codec
from plait.sessions.deferred import wait_for
from plait.sessions.keys import STATE_KEY_MESSAGES, STATE_KEY_NODE_RESPONSES
from plait.sessions.leases import not_found
from plait.sessions.session import summary
from plait.sessions.snapshot import CopyOnReadList, uncopied
from plait.sessions.writer import SessionWriter
from plait.types import as_content

# A session with no more events than this has them loaded whether or not they will be read.
FEW_EVENTS = 500


async def load_events_ahead(run: Run) -> None:
    """Load the events of earlier runs if they are few, or if this Runner's code is known to read them."""
    if run.settings.reads_events or run.writer.row.event_count <= FEW_EVENTS:
        await run.writer.load_events()


def session_at(scope: Scope) -> Session:
    run, writer = scope.run, scope.run.writer
    session = replace(summary(writer.row, writer.head), status="running")
    if scope.actor.call:
        return replace(session, state=scope.state.snapshot())
    known = writer.events()
    session.state, session.event_count = run.state(), writer.event_count
    if len(known) == session.event_count:
        return replace(session, events=_visible(known, scope))

    def read_events() -> list[Event]:
        run.settings.reads_events = True
        own = [event for event in known if (event.seq or 0) > writer.row.event_count]
        return _visible(_read_earlier_events(writer) + own, scope)

    return _LazySession.of(session, read_events)


class _LazySession(Session):
    """A session whose `events` are read on first use."""

    __slots__ = ("_read_events",)
    _read_events: Callable[[], list[Event]]

    @classmethod
    def of(cls, session: Session, read_events: Callable[[], list[Event]]) -> Session:
        lazy = cls(**{field.name: getattr(session, field.name) for field in fields(session)})
        lazy._read_events = read_events
        del lazy.events
        return lazy

    def __getattr__(self, name: str) -> list[Event]:
        if name != "events":
            raise AttributeError(f"'Session' object has no attribute {name!r}")
        self.events = self._read_events()
        return self.events


def _read_earlier_events(writer: SessionWriter) -> list[Event]:
    async def read() -> list[Event]:
        count = writer.row.event_count
        trees = list(map(unpack, await writer.storage.events(writer.key, 0, count)))
        if len(trees) < count:
            raise not_found(writer.key)
        # Blobs of its own, since the run goes on meanwhile if the caller is a thread.
        codec = Codec(writer.codec.allowed, Blobs())
        await codec.blobs.fetch(writer.storage, writer.key, trees)
        return list(map(codec.decode, trees))

    return wait_for(read())


def _visible(events: list[Event], scope: Scope) -> list[Event]:
    visible, answers = [], None
    for event in events:
        if event.private_to in (None, scope.actor.agent_id):
            visible.append(event)
        # Of another agent's private events, only its answers are shared.
        elif (text := event.get_text()) and text in (answers := answers or _answers(scope)):
            visible.append(event.model_copy(update={"content": as_content(text, "model")}))
    return CopyOnReadList(visible)


def _answers(scope: Scope) -> set[str]:
    """The texts that agents have answered with, as far as the session or this place has them."""
    found = {""}
    for state in scope.run.state(), scope.state.base:
        found.update(message.get_text() for message in uncopied(state.get(STATE_KEY_MESSAGES) or []))
        found.update(
            text for text in (state.get(STATE_KEY_NODE_RESPONSES) or {}).values() if type(text) is str
        )
    return found
