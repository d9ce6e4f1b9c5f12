"""What a run tells of its steps as it takes them. By default they are recorded; a replay answers them instead."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

from plait.models import LlmRequest
from plait.sessions.blobs import Tree
from plait.sessions.codec import Codec
from plait.sessions.step_log import encode_request
from plait.sessions.writer import SessionWriter

# Gives a stored state as the current graph needs it, from that state and the version that stored it.
UpgradeState = Callable[[dict[str, Tree], int], dict[str, Tree]]


class Call(Protocol):
    """A step as the log sees it. `path` is its place, which no other step of the turn has."""

    kind: str
    has_effects: bool
    runs_in_replay: bool
    is_read_only: bool
    is_stand_in: bool
    calls: int

    @property
    def path(self) -> str: ...

    @property
    def codec(self) -> Codec: ...


class StepLog:
    """Adds entries to the session's log, in the commit that has what they describe."""

    is_replay = False
    # False in a replay with live models.
    replays_models = False

    def __init__(self, writer: SessionWriter) -> None:
        self._writer = writer

    def begin_turn(self, *, record: bool, has_memory: bool) -> None:
        """Call this just before the turn's first event and first checkpoint."""
        head = self._writer.head
        head.recorded = record
        about = {"nonce": head.nonce, "checkpoint": head.checkpoints + 1, "memory": has_memory}
        self._add(turn=self._writer.event_count + 1, version=head.graph_version, **about)

    def state_edited(self) -> None:
        """The turn begins with another state than the turn before it left."""
        self._add(edited=True)

    def upgraded(self) -> None:
        """The turn goes on in a higher version of the graph."""
        self._add(version=self._writer.head.graph_version)

    def starting_state(self, upgrade: UpgradeState) -> dict[str, Any] | None:
        """The state that a replayed turn begins with, if that is not what the turn before it left."""
        return None

    def recorded_name(self, step_path: str, names: Sequence[str]) -> str | None:
        """The one of a node's former names under which a replay's recording has it in this step."""
        return None

    async def calling(self, call: Call, given: Any, speaker: str, seq: int | None) -> None:
        """The step is about to act on `given`. `seq` is that of the event that reports a model's request."""
        if not self._writer.head.recorded:
            return
        about: dict[str, Tree] = {"again": True} if call.calls > 1 else {}
        if isinstance(given, LlmRequest):
            tree = encode_request(given, speaker, self._writer.codec, self._writer.cache.lists)
            about |= {"speaker": speaker, "seq": seq}
        else:
            tree = call.codec.encode(given, "The step's input", bounded=False)
        self._add(path=call.path, kind=call.kind, input=tree, **about)

    def performed(self, call: Call) -> None:
        """The step has come to an end without an outcome from this log."""

    def stored(self, path: str, result: Tree) -> None:
        self._add(path=path, result=result)

    def failed(self, path: str, error: dict[str, Any], *, halts: bool) -> None:
        self._add(path=path, error=self._error(error), halts=halts)

    def asking(self, path: str, payload: dict[str, Any], *, is_new: bool) -> dict[str, Any] | None:
        """An interrupt has no answer in the journal. Gives the one that a replay has for it."""
        if is_new and self._writer.head.recorded:
            self._add(
                path=path,
                kind="interrupt",
                input=self._writer.codec.encode(payload, "The payload", bounded=False),
            )
        return None

    def has(self, path: str) -> bool:
        """Whether a replay has a step at this place, or within it."""
        return False

    def refusal_of(self, path: str) -> Exception | None:
        """The error that kept a replayed node from beginning."""
        return None

    def node_starting(self, path: str) -> None:
        pass

    def node_finishing(self, path: str, *, handled: bool) -> None:
        pass

    async def node_failing(self, path: str, others: Collection[object]) -> None:
        """The node is about to fail its graph, which cancels the `others` that are still at work."""

    def node_failed(self, path: str, error: dict[str, Any], *, handled: bool, reported: bool = False) -> None:
        """An attempt has failed. Its error is `handled` by the node's handler, `reported` by its graph, or neither."""
        self._add(node=path, error=self._error(error), handled=handled, reported=reported)

    def timeout_of(self, path: str) -> Exception | None:
        """The error with which a replayed node ran out of time."""
        return None

    def _error(self, record: dict[str, Any]) -> Tree:
        return self._writer.codec.encode(record, "The error", bounded=False)

    def _add(self, **entry: Tree) -> None:
        if self._writer.head.recorded:
            self._writer.log(entry)
