"""A session's turns with all that came into them from outside, as one file."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from plait.errors import InvalidArgument, StorageError
from plait.evals.export import export_turns
from plait.evals.format import FORMAT, VERSION, RecordingFile, Turn
from plait.evals.values import Json, apply_delta, load, new_items
from plait.limits import MAX_RECORDING_BYTES
from plait.sessions import SessionService
from plait.sessions.head import session_key
from plait.types import Content, explain

_LIMIT = f"it is over {MAX_RECORDING_BYTES >> 20} MiB"


class Recording:
    """What a replay needs of a session. It holds the conversation, and the private notes that were recalled."""

    def __init__(self, file: RecordingFile) -> None:
        self._file = file
        self.app_name, self.user_id, self.session_id = file.app_name, file.user_id, file.session_id

    def __len__(self) -> int:
        return len(self._file.turns)

    @property
    def skipped(self) -> dict[int, str]:
        """The turns that can't be replayed, by their number from 1, each with the reason."""
        return {number: turn.skipped for number, turn in enumerate(self._file.turns, 1) if turn.skipped}

    @classmethod
    async def of(cls, sessions: SessionService, *, app_name: str, user_id: str, session_id: str) -> Self:
        """The recording of a stored session. Raises `SessionNotFound`."""
        turns = await export_turns(sessions, session_key(app_name, user_id, session_id))
        return cls(RecordingFile(app_name=app_name, user_id=user_id, session_id=session_id, turns=turns))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one JSON file, which only its owner may read."""
        if len(data := self.dumps()) > MAX_RECORDING_BYTES:
            raise InvalidArgument(
                f"The recording of session {self.session_id!r} is too large to save: {_LIMIT}. "
                "Replay the session itself, or prune it."
            )
        try:
            with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(data)
        except OSError as error:
            raise InvalidArgument(f"The recording can't be written to '{path}': {error.strerror}.") from None

    def dumps(self) -> bytes:
        """What `save` writes."""
        data = {"format": FORMAT, "version": VERSION, **self._file.model_dump(exclude_defaults=True)}
        # Half of a surrogate pair becomes the escape that JSON has for it.
        return f"{json.dumps(data, ensure_ascii=False, indent=1)}\n".encode(errors="backslashreplace")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote. This imports and runs nothing that the file names."""
        try:
            with Path(path).open("rb") as file:
                too_large = os.fstat(file.fileno()).st_size > MAX_RECORDING_BYTES
                data = b"" if too_large else file.read(MAX_RECORDING_BYTES + 1)
        except OSError as error:
            raise InvalidArgument(f"The recording '{path}' can't be read: {error.strerror}.") from None
        if too_large or len(data) > MAX_RECORDING_BYTES:
            raise InvalidArgument(f"The recording '{path}' is too large: {_LIMIT}.")
        with _damage_named(path):
            fields = json.loads(data)
        if not isinstance(fields, dict) or fields.pop("format", None) != FORMAT:
            raise InvalidArgument(
                f"'{path}' is not a recording. 'plait sessions export --recording' makes one."
            )
        if (version := fields.pop("version", None)) != VERSION:
            raise InvalidArgument(
                f"The recording '{path}' has version {version!r:.20}, and this release of Plait reads version "
                f"{VERSION}. If a later release wrote it, upgrade."
            )
        with _damage_named(path):
            recording = cls(RecordingFile.model_validate(fields))
            recording._check_values()
        return recording

    def _check_values(self) -> None:
        session_key(self.app_name, self.user_id, self.session_id)
        for turn, _, _ in self._turns():
            if turn.message is not None:
                Content.model_validate(vars(load(turn.message)))
            load([turn.text, turn.error, *(turn.state or {}).values()])
            load([new_items(changes) for changes in turn.state_lists.values()])
            load([failure.error.model_dump() for failure in turn.failures.values()])
            for step in turn.steps:
                load([step.input, step.result, step.error and step.error.model_dump()])
                load(step.request and new_items(step.request.messages))

    def _turns(self) -> Iterator[tuple[Turn, dict[str, Json] | None, dict[str, dict[str, Json]]]]:
        """Each turn, with its starting state if it has one of its own, and its whole requests by their paths."""
        lists: dict[str, list[Json]] = {}
        last: dict[str, dict[str, Any]] = {}
        for turn in self._file.turns:
            state, requests = None, {}
            if turn.state is not None:
                lists = {
                    key: apply_delta(lists.get(key, ()), changes) for key, changes in turn.state_lists.items()
                }
                state = turn.state | lists
            for step in turn.steps:
                if request := step.request:
                    earlier = last.get(request.speaker, {})
                    messages = apply_delta(earlier.get("messages", ()), request.messages)
                    requests[step.path] = last[request.speaker] = (
                        earlier | request.settings | {"messages": messages}
                    )
            yield turn, state, requests


@contextmanager
def _damage_named(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # The codec's own error speaks of a database.
        cause = error.__cause__ if isinstance(error, StorageError) else error
        why = explain(cause) if isinstance(cause, ValidationError) else str(cause)
        raise InvalidArgument(f"The recording '{path}' is damaged: {why.rstrip('.'):.300}.") from None
