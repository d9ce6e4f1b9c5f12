"""The session as a run's own code sees it. A long session's events are loaded only for code that reads them."""

from dataclasses import fields, replace
from functools import partial
from typing import Any

from plait.events import Event
from plait.runtime.context import Scope
from plait.runtime.run import Run
from plait.sessions import Session
from plait.sessions.blobs import Blobs, unpack
from plait.sessions.codec import Codec
from plait.sessions.deferred import Deferred
from plait.sessions.keys import STATE_KEY_MESSAGES, STATE_KEY_NODE_RESPONSES
from plait.sessions.leases import not_found
from plait.sessions.session import summary
from plait.sessions.snapshot import CopyOnReadList, uncopied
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

    own = [event for event in known if (event.seq or 0) > writer.row.event_count]
    if run.earlier_events is not None:
        return replace(session, events=_visible(run.earlier_events + own, scope))
    note_read = partial(setattr, run.settings, "reads_events", True)
    earlier = Deferred(run.key, "earlier events", partial(_read_earlier_events, run), note_read)
    values = {field.name: getattr(session, field.name) for field in fields(session)}
    values["events"] = lambda: _visible(earlier.get() + own, scope)
    return _LazySession(**values)


class _LazySession(Session):
    """Has a function in place of its `events`, and turns into a plain `Session` when they are needed."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        get = partial(object.__getattribute__, self)
        # Comparing, printing, copying and pickling ask for one of the last two.
        if name in ("events", "__class__", "__reduce_ex__"):
            if callable(read := get("events")):
                self.events = read()
            self.__class__ = Session  # type: ignore[assignment]
        return get(name)


async def _read_earlier_events(run: Run) -> list[Event]:
    if run.earlier_events is None:
        storage, row = run.writer.storage, run.writer.row
        trees = list(map(unpack, await storage.events(run.key, 0, row.event_count)))
        # Blobs of its own, since the run goes on meanwhile if the caller is a thread.
        codec = Codec(run.writer.codec.allowed, Blobs())
        await codec.blobs.fetch(storage, run.key, trees)
        # The session may have been deleted, and its id used again.
        if not (now := await storage.read(run.key)) or now.created_at != row.created_at:
            raise not_found(run.key)
        run.earlier_events = list(map(codec.decode, trees))
    return run.earlier_events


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
