"""A place in a run: a node, an agent within it, or one step. Plait's own code works with these."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from plait.events import Event, EventActions, Piece, partial_event
from plait.runtime.run import Run
from plait.runtime.state import LocalState
from plait.sessions.blobs import digest
from plait.sessions.journal import UNFINISHED
from plait.sessions.values import Values
from plait.types import Content, FunctionCall, as_content

CUT_SHORT = " [cut short]"
_TEXT_FIELDS = {"text", "thought"}

Listener = Callable[[Event], None]

# The innermost scope whose code is running.
current_scope: ContextVar["Scope | None"] = ContextVar("plait_scope", default=None)


class Unwind(BaseException):
    """Passes through a user's code on Plait's behalf. It is no `Exception`, so that no handler takes it for one."""


class Paused(Unwind):
    """Unwinds a node that waits for an answer."""


class Reported(Event):
    """A sub-agent's answer, handed to the code that ran it. The run has reported it already."""


class Actor(NamedTuple):
    """Who acts at a place: `author` signs its events, and `agent_id` owns the memory that it uses."""

    author: str
    agent_id: str
    branch: str | None = None
    # Sets the speakers of a nested graph apart from those of the same name elsewhere.
    speaker_prefix: str = ""
    # Does the same for the memory of the agents within a node that has an `agent_id` of its own.
    memory_prefix: str = ""
    # Whether a model's replies here join the session's history.
    shares_history: bool = True
    # Whether the events here may quote private memory.
    private: bool = False
    # The agent's own middleware, which goes inside the runner's.
    middleware: tuple[Any, ...] = ()
    # The innermost call of an agent as a tool that this place is in.
    call: "AgentCall | None" = None

    @property
    def has_private_events(self) -> bool:
        """Whether its events may quote private memory: its own, or a caller's, through the call's arguments."""
        return self.private or bool(self.call and self.call.caller.has_private_events)

    @property
    def speaker(self) -> str:
        """The author of its messages in the history."""
        return self.speaker_prefix + self.author


@dataclass(frozen=True, slots=True, eq=False)
class AgentCall:
    """`caller` runs the agent named `agent` as a tool. The recursive calls within it take turns by `turn`."""

    agent: str
    caller: Actor
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    def outwards(self) -> Iterator["AgentCall"]:
        """This call, and then each one around it."""
        call: AgentCall | None = self
        while call:
            yield call
            call = call.caller.call

    def own_id(self, agent_id: str) -> str:
        """`agent_id`, changed if a caller has it too, since a called agent never gets a caller's memory."""
        taken = [call.caller.agent_id for call in self.outwards()]
        while agent_id in taken:
            agent_id += f".{len(taken)}"
        return agent_id


class Attempt:
    """One try at one node, shared by the scopes within it.

    `is_failing` tells whether the node's graph, or one around it, is failing.
    """

    __slots__ = (
        "_caught",
        "_errors",
        "_failed",
        "_paused",
        "_provisional",
        "_streams",
        "is_failing",
        "node_id",
        "node_type",
    )

    def __init__(self, node_id: str, node_type: str, is_failing: Callable[[], bool]) -> None:
        self.node_id, self.node_type, self.is_failing = node_id, node_type, is_failing
        self._paused = self._failed = False
        self._provisional: list[tuple[str, str]] = []
        # Steps that failed and stored nothing, and those whose error was stored since the code went on.
        self._errors: list[tuple[str, str, Exception]] = []
        self._caught: list[tuple[str, str]] = []
        # Text that was streamed and has not yet come whole, by path, and whether it is a model's reply.
        self._streams: dict[str, tuple[Scope, list[str], bool]] = {}

    @property
    def is_paused(self) -> bool:
        return self._paused

    @property
    def has_failed(self) -> bool:
        return self._failed

    @property
    def provisional(self) -> list[tuple[str, str]]:
        """The path and key of each journal entry to delete if the node fails."""
        return self._provisional + self._caught

    def pause(self) -> Paused:
        """Note that the node waits for an answer, even if its code catches the exception that this gives."""
        self._paused = True
        return Paused()

    def fail(self) -> None:
        self._failed = True

    def discard_on_retry(self, entries: Iterable[tuple[str, str]]) -> None:
        """Have these steps done anew if the node fails. A model's reply, say, may be why it did."""
        self._provisional += entries

    def discard_on_failure(self, path: str, key: str) -> None:
        """Like `discard_on_retry`, for a stored error, which `keep_steps` doesn't keep."""
        self._caught.append((path, key))

    def note_error(self, path: str, key: str, error: Exception) -> None:
        self._errors.append((path, key, error))

    def take_errors(self, path: str) -> list[tuple[str, Exception]]:
        """The key and error of each step at `path` that has failed since this was last called."""
        taken = [(key, error) for at, key, error in self._errors if at == path]
        self._errors = [each for each in self._errors if each[0] != path]
        return taken

    def keep_steps(self) -> None:
        """Keep all steps so far through a retry: an effect, a person or another agent now relies on them."""
        self._provisional = []

    def keep_unfinished_text(self) -> None:
        """Store, marked as interrupted, what this attempt streamed and will now never finish."""
        for scope, pieces, is_reply in list(self._streams.values()):
            if text := "".join(pieces):
                scope.emit(Event(content=as_content(text, "model"), interrupted=True))
                # With private memory in view, the text may have been a remark about it and not the answer.
                if is_reply and scope.run.is_stopping and not scope.actor.private:
                    scope.keep_if_unfinished(as_content(text + CUT_SHORT, "model"))


class Scope:
    """`path`, such as "/2/research/@0:writer/#0.1", is the same each time that a turn gets to this place.

    `values` encodes for the graph that the place is in. `listeners` are told of each event here and within.
    """

    __slots__ = (
        "_counts",
        "_listeners",
        "_task",
        "actor",
        "attempt",
        "idempotency_path",
        "outer",
        "path",
        "run",
        "state",
        "tool_call",
        "values",
    )

    def __init__(
        self,
        run: Run,
        attempt: Attempt,
        values: Values,
        path: str,
        actor: Actor,
        state: LocalState,
        outer: "Scope | None" = None,
        idempotency_path: str | None = None,
    ) -> None:
        self.run, self.attempt, self.values, self.path = run, attempt, values, path
        self.actor, self.state, self.outer = actor, state, outer
        self.idempotency_path = idempotency_path or path
        self._listeners: tuple[Listener, ...] = outer._listeners if outer else ()
        self._counts: Counter[str] | None = None
        self._task: object = None
        # What a model asked for, if this is the place of its tool call.
        self.tool_call: FunctionCall | None = None

    @property
    def idempotency_key(self) -> str:
        return self.run.unique(self.idempotency_path)

    @property
    def is_once(self) -> bool:
        """Whether this is the place of a `ctx.once` action."""
        return self.path.rpartition("/")[2].startswith("&")

    def child(
        self,
        segment: str,
        state: Mapping[str, Any] | None = None,
        *,
        idempotency_path: str | None = None,
        **actor: Any,
    ) -> "Scope":
        """A place inside this one, with writes of its own. `actor` changes fields of `Actor`."""
        local = LocalState(self.state.schema, self.state.current() if state is None else state)
        who = self.actor._replace(**actor) if actor else self.actor
        path = f"{self.path}/{segment}"
        return Scope(self.run, self.attempt, self.values, path, who, local, self, idempotency_path)

    def with_actor(self, **changes: Any) -> "Scope":
        """This place and its state, with other fields of `Actor`."""
        if (actor := self.actor._replace(**changes)) == self.actor:
            return self
        return Scope(self.run, self.attempt, self.values, self.path, actor, self.state, self)

    def innermost(self) -> "Scope":
        """The scope of the `ctx.once` action that the calling code runs in, if this scope began it, or else this."""
        found, scope = None, current_scope.get()
        while scope is not None and scope is not self:
            found, scope = (found or scope) if scope.is_once else None, scope.outer
        return found if found and scope is self else self

    def count(self, name: str) -> int:
        """How often this was called with `name` before."""
        if self._counts is None:
            self._counts = Counter()
        self._counts[name] += 1
        return self._counts[name] - 1

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make this the scope that `interrupt` finds."""
        self._task = asyncio.current_task()
        token = current_scope.set(self)
        try:
            yield
        finally:
            current_scope.reset(token)

    def is_sequential(self) -> bool:
        """Whether the calling code is the scope's own, and not one of the tasks or threads that it started."""
        try:
            return asyncio.current_task() is self._task
        except RuntimeError:
            # A sync tool has one thread. A node may have started any number.
            return self.path.rpartition("/")[2].startswith("#")

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        """Tell `listener` of the events here, and in the scopes that are made inside the block."""
        before, self._listeners = self._listeners, (*self._listeners, listener)
        try:
            yield
        finally:
            self._listeners = before

    def load(self, key: str) -> Any:
        """What `save` was given under `key`, in this or an earlier attempt, or `None`."""
        return self.values.codec.decode(self.run.journal.at(self.path).get(key))

    def save(self, key: str, value: Any, what: str, *, bounded: bool = True) -> None:
        """Put a value in the journal. `what` names it in the `StateError` if it can't be stored."""
        self.run.journal.put(self.path, key, self.values.codec.encode(value, what, bounded=bounded))

    def keep_if_unfinished(self, *messages: Content) -> None:
        """Have messages join the history if the node never finishes. They replace any kept here before."""
        if self.actor.shares_history:
            signed = [message.model_copy(update={"author": self.actor.speaker}) for message in messages]
            self.save(UNFINISHED, (self.run.writer.event_count, signed), "The history", bounded=False)

    def emit(self, event: Event, key: str | None = None, *, bounded: bool = False) -> None:
        """Report an event. One with a `key` is shown again when its node runs again, but stored only once."""
        run, actor = self.run, self.actor
        if event.invocation_id != run.head.invocation_id:
            event.invocation_id = run.head.invocation_id
        if not event.author:
            event.author = actor.author
        if actor.branch and event.branch is None:
            event.branch = actor.branch
        if actor.has_private_events:
            event.private_to = actor.agent_id
        if event.partial:
            self._streamed(event.get_text())
            run.writer.relay(event)
        elif key and key in run.journal.at(self.path):
            run.writer.relay(event)
        else:
            run.writer.record(event, bounded=bounded)
            if key:
                run.journal.put(self.path, key, True)
        if event.content and not event.partial:
            self.attempt._streams.pop(self.path, None)
        for listener in self._listeners:
            listener(event)

    def stream(self, text: str) -> None:
        """Report a piece of text, as a partial event."""
        piece = Piece(text, self.run.head.invocation_id, self.actor.author, self.actor.branch, time.time())
        if self._listeners or self.actor.has_private_events:
            self.emit(piece.event())
        else:
            self._streamed(text)
            self.run.writer.relay(piece)

    def stream_content(self, content: Content) -> None:
        """Report a piece of a model's reply, which may be a thought, as a partial event."""
        actor, parts = self.actor, content.parts
        part = parts[0] if len(parts) == 1 else None
        if part and part.text and not part.thought and part.__pydantic_fields_set__ <= _TEXT_FIELDS:
            self.stream(part.text)
        else:
            self.emit(
                partial_event(content, self.run.head.invocation_id, actor.author, actor.branch, time.time())
            )

    def begin_reply(self) -> None:
        """Note that what is streamed here from now on is a model's reply."""
        self.attempt._streams[self.path] = (self, [], True)

    def forget_stream(self) -> None:
        """Never store what was streamed here, even if it doesn't come whole."""
        self.attempt._streams.pop(self.path, None)

    def streamed_text(self) -> str:
        """What was streamed here since the last whole message."""
        stream = self.attempt._streams.get(self.path)
        return "".join(stream[1]) if stream else ""

    def _streamed(self, text: str) -> None:
        streams = self.attempt._streams
        (streams.get(self.path) or streams.setdefault(self.path, (self, [], False)))[1].append(text)

    def publish(self, event: Event) -> None:
        """Report an event that a user's code made. Its `state_delta` becomes part of the node's update."""
        if isinstance(event, Reported):
            return
        scope = self.innermost()
        if event.actions.state_delta:
            scope.state.extend(event.actions.state_delta.items())
            event = event.model_copy(update={"actions": EventActions()})
        if event.partial:
            self.emit(event)
            return
        if event.content:
            self.attempt._streams.pop(self.path, None)
        likeness = f"event {digest(repr((event.content, event.custom_metadata)))}"
        event = event.model_copy(update={"outcome": None, "seq": None})
        scope.emit(event, f"{likeness} {scope.count(likeness)}", bounded=True)
        self.run.writer.commit_in_background()
