"""What a front end sends with a message: its tools and context, edits to the state, or the wish to regenerate."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from plait.errors import ResumeError
from plait.sessions.blobs import digest, pack, unpack
from plait.sessions.head import Head
from plait.sessions.writer import SessionWriter
from plait.storage.base import SessionKey, Storage

# Where the turn's journal has what its agents are offered.
PATH, OFFER = "/front end", "offer"
_MESSAGES = "message/"


@dataclass(frozen=True, slots=True, kw_only=True)
class FrontEndInput:
    """Plain data, of which the server has checked that the application allows it.

    `tools` and `context` are for the LLM nodes and agents named in `agents`, or for all. `state` has JSON values
    that replace those of the session. `message_id` is the front end's id for the message, and `fingerprint` a
    digest of its content. To `regenerate` is to run the latest turn again, from the state that it began with.
    """

    message_id: str
    fingerprint: str
    regenerate: bool = False
    tools: list[dict[str, Any]] = field(default_factory=list)
    context: str = ""
    agents: list[str] | None = None
    state: dict[str, Any] = field(default_factory=dict)


class TurnStart(NamedTuple):
    """Where the turn of a front end's message began. The names of these fields are stored."""

    fingerprint: str
    message_seq: int
    checkpoint: int
    graph_version: int
    renames: str

    def check_can_regenerate(self, head: Head) -> None:
        if self.message_seq != head.message_seq:
            why = "it is not the session's latest"
        elif head.has_acted:
            why = "its turn ran a tool or another step with effects, which would happen twice"
        elif (self.graph_version, self.renames) != (head.graph_version, head.renames):
            why = "the graph has changed since"
        else:
            return
        raise ResumeError(f"The reply to this message can't be regenerated: {why}. Send a new message.")


async def find_turn_start(storage: Storage, key: SessionKey, message_id: str) -> TurnStart | None:
    """The start of the latest turn that a message with this id began, if one did."""
    found = await storage.get(key, [_MESSAGES + digest(message_id)])
    return next((TurnStart(**unpack(data)) for data in found.values()), None)


def note_turn(writer: SessionWriter, given: FrontEndInput) -> None:
    """Store what the rest of the turn needs of `given`. Call this just after the turn's first checkpoint."""
    head = writer.head
    head.from_front_end = True
    start = TurnStart(given.fingerprint, head.message_seq, head.checkpoints, head.graph_version, head.renames)
    writer.put(_MESSAGES + digest(given.message_id), pack(start._asdict()))
    if given.tools or given.context:
        offer = {"tools": given.tools, "context": given.context, "agents": given.agents}
        writer.journal.put(PATH, OFFER, writer.codec.encode(offer, "The front end's tools and context"))
