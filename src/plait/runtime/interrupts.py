"""Pausing a run for an answer."""

import json
import time
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar, overload

from plait.errors import GraphError, InvalidArgument, StateError
from plait.jsonable import exact_json
from plait.runtime.context import Paused, Scope, current_scope
from plait.schemas import Mismatch, Schema
from plait.sessions.blobs import digest
from plait.sessions.head import OpenInterrupt

T = TypeVar("T")

MAX_PAYLOAD_BYTES = 2**20


def answer_key(interrupt_id: str) -> str:
    return f"answer {interrupt_id}"


class Expiry(NamedTuple):
    """How long an interrupt stays open, and its answer after that."""

    seconds: float
    default: dict[str, Any]


def checked_expiry(deadline: object, default: object, schema: Schema | None) -> Expiry | None:
    if deadline is None and default is None:
        return None
    if not isinstance(deadline, timedelta) or deadline <= timedelta():
        raise InvalidArgument(f"A default answer needs a deadline, a positive timedelta, not {deadline!r}.")
    if not isinstance(default, dict):
        raise InvalidArgument("A deadline needs a default: the dict to answer with when it has passed.")
    answer = _as_json(default, "default")
    try:
        if schema:
            schema.validate(answer)
    except Mismatch as error:
        raise InvalidArgument(f"The default answer doesn't fit the interrupt's schema: {error}") from None
    return Expiry(deadline.total_seconds(), answer)


@overload
def interrupt(
    payload: Any,
    *,
    response_schema: type[T],
    deadline: timedelta | None = None,
    default: dict[str, Any] | None = None,
) -> T: ...
@overload
def interrupt(
    payload: Any,
    *,
    response_schema: dict[str, Any] | None = None,
    deadline: timedelta | None = None,
    default: dict[str, Any] | None = None,
) -> dict[str, Any]: ...
def interrupt(payload: Any, *, response_schema: Any = None, deadline: Any = None, default: Any = None) -> Any:
    """Pause the run with `payload`, and return the answer once there is one.

    Call it in a node, an agent or a tool. That code then runs again from its start, so what it does
    before the call must be safe to repeat, or go through `ctx.once`. With `response_schema`, a pydantic
    model or a JSON Schema, an answer that doesn't fit is refused.

    If nobody has answered within `deadline`, a Temporal worker answers with `default`. Without such
    workers nothing keeps the time, and the question stays open.
    """
    scope = current_scope.get()
    if scope is None:
        raise GraphError(
            "interrupt() works only in a node, an agent or a tool that a Runner runs, not in a router."
        )
    shown = _as_json(payload, "payload")
    # Tasks that a node starts may ask in another order next time, so their interrupts are known by their payload.
    series = "question" if scope.is_sequential() else f"question {digest(json.dumps(shown, sort_keys=True))}"
    schema = None if response_schema is None else Schema(response_schema).checked()
    expiry = checked_expiry(deadline, default, schema)
    while True:
        key = f"{series} {scope.count(series)}"
        answer = ask(scope, key, shown, schema.json if schema else None, expiry=expiry)
        try:
            return schema.validate(answer) if schema else answer
        except Mismatch as error:
            # A pydantic validator knows more than the JSON Schema that the answer was checked against.
            shown = shown | {"error": str(error)}


def ask(
    scope: Scope,
    key: str,
    payload: dict[str, Any],
    schema: dict[str, Any] | None,
    tool: str | None = None,
    expiry: Expiry | None = None,
) -> dict[str, Any]:
    """The answer to this scope's interrupt `key`. Raises `Paused` if there is none yet."""
    run, attempt = scope.run, scope.attempt
    interrupt_id = run.unique(f"{scope.path} {key}")
    # The answer is to what the model has said, and must never be taken for one to another reply.
    attempt.keep_steps()
    answer: dict[str, Any] | None = scope.load(answer_key(interrupt_id))
    if answer is not None:
        return answer
    if attempt.has_failed:
        # A thread that outlived its attempt. Nothing would read the answer.
        raise Paused
    # A person may be looking at the interrupt, so it stays as it was first shown.
    earlier, now = run.head.questions.get(interrupt_id), time.time()
    run.open_interrupt(
        OpenInterrupt.load(earlier)
        if earlier
        else OpenInterrupt(
            id=interrupt_id,
            payload=payload,
            node_id=attempt.node_id,
            response_schema=schema,
            asked_at=now,
            expires_at=now + expiry.seconds if expiry else None,
            default=expiry.default if expiry else None,
            path=scope.path,
            node_type=attempt.node_type,
            author=scope.actor.author,
            branch=scope.actor.branch,
            tool=tool,
        )
    )
    raise attempt.pause()


def was_asked(scope: Scope, key: str) -> bool:
    interrupt_id = scope.run.unique(f"{scope.path} {key}")
    return interrupt_id in scope.run.head.questions or scope.load(answer_key(interrupt_id)) is not None


def _as_json(payload: Any, what: str) -> dict[str, Any]:
    try:
        shown = exact_json(payload)
    except ValueError as error:
        raise StateError(f"An interrupt's {what} must be convertible to JSON: {error}") from None
    if len(json.dumps(shown)) > MAX_PAYLOAD_BYTES:
        raise StateError(f"An interrupt's {what} may be at most {MAX_PAYLOAD_BYTES >> 20} MiB of JSON.")
    return shown if isinstance(shown, dict) else {"value": shown}
