"""A session's turns with all that came into them from outside, as one file."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from plait.errors import InvalidArgument
from plait.evals.export import export_turns
from plait.evals.format import FORMAT, VERSION, RecordingFile, Turn
from plait.evals.values import Json, apply_delta, new_items, to_tree
from plait.limits import MAX_RECORDING_BYTES
from plait.sessions import SessionService
from plait.sessions.head import check_id, session_key
from plait.types import explain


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
        try:
            with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(self.dumps())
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
            raise InvalidArgument(
                f"The recording '{path}' is too large: over {MAX_RECORDING_BYTES >> 20} MiB."
            )
        try:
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
            recording = cls(RecordingFile.model_validate(fields))
            recording._check_values()
        except InvalidArgument:
            raise
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            why = explain(error) if isinstance(error, ValidationError) else str(error)
            raise InvalidArgument(f"The recording '{path}' is damaged: {why:.300}.") from None
        return recording

    def _check_values(self) -> None:
        for turn, _, _ in self._turns():
            to_tree([turn.message, list((turn.state or {}).values())])
            to_tree([new_items(changes) for changes in turn.state_lists.values()])
            for step in turn.steps:
                to_tree([step.input, step.result, new_items(step.request.messages) if step.request else None])
        for name in "app_name", "user_id", "session_id":
            try:
                check_id(name, getattr(self, name))
            except InvalidArgument as error:
                raise ValueError(error) from None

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
