"""Plait's own types, to and from the JSON of the HTTP API. Fields that a newer server adds are ignored."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from plait.errors import InvalidArgument, PlaitError
from plait.events import Event
from plait.graph.schema import BUILT_IN, StateSchema
from plait.jsonable import exact_json, jsonable
from plait.runtime.request import Caller
from plait.runtime.result import RunResult
from plait.schemas import Mismatch, Schema
from plait.sessions.keys import STATE_KEY_MESSAGES
from plait.types import Content, explain

T = TypeVar("T")


@dataclass(frozen=True, slots=True, kw_only=True)
class Approval:
    """An open `Interrupt`. `user_id`, `session_id` and `node_id` are `None` if the caller can't read its session."""

    id: str
    payload: dict[str, Any]
    asked_at: float
    response_schema: dict[str, Any] | None = None
    expires_at: float | None = None
    default: dict[str, Any] | None = None
    approvers: list[str] | None = None
    node_id: str | None = None
    user_id: str | None = None
    session_id: str | None = None


class ResultTypes:
    """The caller's own classes for the state and the output of a result."""

    def __init__(self, state_schema: type | None, output_schema: Any) -> None:
        self._state = None if state_schema is None else StateSchema(state_schema)
        self._output = None if output_schema is None else Schema(output_schema)

    def convert(self, result: RunResult) -> RunResult:
        state, output = dict(result.state), result.output
        if self._state:
            for key in state.keys() - BUILT_IN:
                # A node may write a value of another type than its key's, and a runner gives that as it is too.
                with suppress(InvalidArgument):
                    state[key] = self._state.from_json(key, state[key])
        if self._output and output is not None:
            try:
                output = self._output.validate(output)
            except Mismatch as error:
                raise PlaitError(
                    f"The run of session {result.session_id!r} completed, but its output doesn't fit the "
                    f"client's output_schema: {error}"
                ) from None
        return replace(result, state=state, output=output)


_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def parsed(kind: type[T], data: Any) -> T:
    """`data` as a `kind`, in whose `state` the messages are `Content`s."""
    try:
        value: T = _adapter(kind).validate_python(data, extra="ignore")
    except ValidationError as error:
        raise PlaitError(f"The server's reply is no {kind.__name__}: {explain(error)}") from None
    _restore_messages(getattr(value, "state", {}))
    return value


def parsed_event(data: dict[str, Any]) -> Event:
    try:
        event = Event.model_validate(data, extra="ignore")
    except ValidationError as error:
        raise PlaitError(f"The server's reply is no Event: {explain(error)}") from None
    _restore_messages(event.actions.state_delta)
    return event


def _restore_messages(state: dict[str, Any]) -> None:
    if isinstance(messages := state.get(STATE_KEY_MESSAGES), list):
        # A graph with a reducer of its own may keep anything there.
        with suppress(ValidationError):
            state[STATE_KEY_MESSAGES] = [Content.model_validate(message) for message in messages]


def plain(value: Any, what: str) -> Any:
    try:
        return exact_json(value)
    except ValueError as error:
        raise InvalidArgument(f"{what} must be convertible to JSON: {error}") from None


def message_json(message: Content) -> dict[str, Any]:
    return {"parts": jsonable(message.parts)}


def person_json(person: Caller | None) -> dict[str, Any]:
    return {"by": {"user_id": person.user_id, "roles": sorted(person.roles)}} if person else {}
