"""The small record that says where a session stands. Each commit of a step rewrites it."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from plait.errors import InvalidArgument, StorageError
from plait.events import Interrupt, Wait, new_id
from plait.sessions.blobs import Tree, pack, unpack
from plait.sessions.records import JOIN, TRIGGER
from plait.sessions.snapshot import detached
from plait.storage.base import MAX_ID_LENGTH, SessionKey
from plait.types import UsageMetadata, unchecked

FORMAT = 2
# The prefix of queued messages, which were accepted but have not begun to run.
INBOX = "i/"
# What the id of a sleep or a wait for a signal begins with, and that of an interrupt never does.
WAIT = "~"

_PUBLIC_FIELDS = tuple(Interrupt.model_fields)
_HIDDEN = ("__", TRIGGER, JOIN)


def is_state_key(channel: str) -> bool:
    """Whether a channel is part of the state, and not Plait's or LangGraph's bookkeeping."""
    return not channel.startswith(_HIDDEN)


def state_only(channels: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in channels.items() if is_state_key(key)}


def session_key(app_name: str, user_id: str, session_id: str) -> SessionKey:
    key = SessionKey(app_name, user_id, session_id)
    for name, value in zip(key._fields, key, strict=True):
        check_id(name, value)
    return key


def check_id(name: str, value: object) -> None:
    if not isinstance(value, str) or not 0 < len(value) <= MAX_ID_LENGTH:
        raise InvalidArgument(f"{name} must be text of 1 to {MAX_ID_LENGTH} characters, not {value!r:.60}.")
    if not value.isprintable() and any(c < " " or c == "\x7f" or "\ud800" <= c <= "\udfff" for c in value):
        raise InvalidArgument(f"{name} must not hold control characters: {value!r}.")


class OpenInterrupt(Interrupt):
    """An interrupt that waits for its answer, with the place in the graph that raised it.

    A sleep or a wait for a `signal` is kept as one too, until `expires_at`, but users don't see it as one.
    """

    node_type: str
    author: str
    branch: str | None = None
    tool: str | None = None
    # The model's tool call that it was raised in, and whether it asks a front end to run that call.
    tool_call_id: str | None = None
    for_front_end: bool = False
    # Its place in the step log.
    log_path: str | None = None
    signal: str | None = None
    # The seconds between reminders, when `on_interrupt` is next due, how often it has been tried for that, and
    # how often it has succeeded.
    remind: float | None = None
    notify_at: float | None = None
    tries: int = 0
    notices: int = 0

    @property
    def is_wait(self) -> bool:
        return self.id.startswith(WAIT)

    @classmethod
    def load(cls, text: str) -> Self:
        return cls(**json.loads(text))

    def dump(self) -> str:
        return json.dumps({name: value for name, value in self if value is not None})

    def public(self) -> Interrupt:
        """Return a copy of the fields that users see."""
        fields = self.__dict__
        shown = {name: fields[name] for name in _PUBLIC_FIELDS}
        shown |= {name: detached(it) for name, it in shown.items() if type(it) is dict or type(it) is list}
        return unchecked(Interrupt, shown)


@dataclass(slots=True)
class Head:
    """The names of these fields are stored."""

    format: int = FORMAT
    # The format of the release that began the current turn, which decides how its steps are named.
    turn_format: int = FORMAT
    # Changes when blobs are removed, which makes every process forget what it knew to be stored.
    epoch: str = field(default_factory=new_id)
    state: dict[str, Tree] = field(default_factory=dict)
    # What each `LangGraphAgent` keeps between turns, by its name in the history. A checkpoint has a copy.
    agent_states: dict[str, dict[str, Tree]] = field(default_factory=dict)
    # The version of the graph that `state` is for, and a digest of the renames that it has been through.
    graph_version: int = 1
    renames: str = ""
    checkpoints: int = 0
    # Whether the turn has journal records in storage.
    journaled: bool = False
    invocation_id: str = ""
    # The `seq` of the event with the message that began the turn, or 0.
    message_seq: int = 0
    # Makes the turn's interrupt ids and idempotency keys unique, even if a caller reuses an invocation id.
    nonce: str = ""
    tokens: dict[str, Any] = field(default_factory=dict)
    # What counts against `max_cost`: the costs that are known, and an estimate for each reply without usage.
    dollars: float = 0.0
    model_calls: int = 0
    # Whether the turn has begun a step that must not happen twice, so that it can't be regenerated.
    has_acted: bool = False
    # Whether the turn's message came from an AG-UI front end.
    from_front_end: bool = False
    # Each `OpenInterrupt` as JSON, by its id.
    questions: dict[str, str] = field(default_factory=dict)
    # The paths of the interrupts that were answered since the last pause.
    answered: list[str] = field(default_factory=list)
    error: str | None = None
    # How often the run was taken over after a crash without finishing any step in between.
    takeovers: int = 0
    # Whether the turn's steps go in the step log, and how many records that has had.
    recorded: bool = False
    log_records: int = 0
    # How often due work was refused, as after a deploy, and when it is tried next.
    retries: int = 0
    retry_at: float = 0.0
    # Whether messages were queued behind the turn when their own marks were last removed.
    has_queue: bool = False
    # The names of the marks that are stored for this head.
    marks: list[str] = field(default_factory=list)
    # Where each speaker's context window stands. Replaced, never changed in place: checkpoints share it.
    windows: dict[str, Tree] = field(default_factory=dict)
    # Of a fork: the fields of its `ForkOrigin`, and the `invocation_id` that its first step had in the source.
    forked_from: dict[str, Any] | None = None
    # The open interrupts by their JSON, so that each is parsed once. A name with an underscore is not stored.
    _parsed: dict[str, OpenInterrupt] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def load(cls, data: bytes) -> Self:
        fields: dict[str, Any] = unpack(data) if data else {}
        try:
            if (stored := fields.get("format", FORMAT)) > FORMAT:
                raise StorageError(
                    "This session was written by a newer release of Plait. Upgrade to open it."
                )
            return cls(**{"turn_format": stored, **fields, "format": FORMAT})
        except (TypeError, AttributeError) as error:
            raise StorageError("The database is damaged: a session's head can't be read.") from error

    def begin_turn(self, invocation_id: str | None = None) -> None:
        self.invocation_id, self.nonce, self.message_seq = invocation_id or new_id(), new_id(), 0
        self.tokens, self.model_calls, self.questions, self.answered, self.error = {}, 0, {}, [], None
        self.turn_format, self.takeovers, self.dollars, self.recorded = FORMAT, 0, 0.0, False
        self.has_acted = self.from_front_end = False

    def dump(self) -> bytes:
        return pack(self)

    @property
    def usage(self) -> UsageMetadata:
        return UsageMetadata(**self.tokens)

    def open_interrupts(self) -> list[OpenInterrupt]:
        """The open interrupts and waits. Each call gives the same objects, so don't change them."""
        known, texts = self._parsed, self.questions.values()
        return [known.get(text) or known.setdefault(text, OpenInterrupt.load(text)) for text in texts]

    def parsed_interrupts(self) -> dict[str, OpenInterrupt]:
        """What `reuse_interrupts` can be given for a later head of the session."""
        return {text: self._parsed[text] for text in self.questions.values() if text in self._parsed}

    def reuse_interrupts(self, parsed: dict[str, OpenInterrupt]) -> None:
        self._parsed |= parsed

    def set_open_interrupts(self, interrupts: Iterable[OpenInterrupt]) -> None:
        texts = {id(interrupt): text for text, interrupt in self._parsed.items()}
        self.questions = {each.id: texts.get(id(each)) or each.dump() for each in interrupts}

    def interrupts(self) -> list[Interrupt]:
        """The open interrupts as users see them."""
        return [interrupt.public() for interrupt in self.open_interrupts() if not interrupt.is_wait]

    def interrupt_ids(self) -> list[str]:
        return [id for id in self.questions if not id.startswith(WAIT)]

    def waits(self) -> list[Wait]:
        stored = (OpenInterrupt.load(text) for id, text in self.questions.items() if id.startswith(WAIT))
        return [
            Wait(
                node_id=each.node_id,
                signal=each.signal,
                data_schema=each.response_schema,
                wake_at=each.expires_at,
            )
            for each in stored
        ]

    def wake_at(self) -> float | None:
        """When the earliest sleep or timeout ends."""
        return min((wait.wake_at for wait in self.waits() if wait.wake_at is not None), default=None)

    def due_at(self, *, has_queue: bool) -> float | None:
        """When the session next has work, unless a message or a signal brings some before."""
        interrupts = self.open_interrupts()
        times = [max(each.expires_at, self.retry_at) for each in interrupts if each.expires_at is not None]
        times += [each.notify_at for each in interrupts if each.notify_at is not None]
        # Work that was put off may be a signal or a takeover, which has no time of its own.
        if self.retry_at or (has_queue and not interrupts):
            times.append(self.retry_at)
        return min(filter(math.isfinite, times), default=None)
