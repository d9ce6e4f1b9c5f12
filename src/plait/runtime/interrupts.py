"""Pausing a run for an answer."""

import json
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypedDict, TypeVar, Unpack, overload

from plait import clock
from plait.errors import GraphError, InvalidArgument, StateError, suggest
from plait.jsonable import exact_json
from plait.limits import MAX_APPROVERS
from plait.runtime.context import Paused, Scope, current_scope
from plait.schemas import Mismatch, Schema
from plait.sessions.blobs import digest
from plait.sessions.head import OpenInterrupt, check_id

T = TypeVar("T")

MAX_PAYLOAD_BYTES = 2**20


def answer_key(interrupt_id: str) -> str:
    return f"answer {interrupt_id}"


class Terms(TypedDict, total=False):
    """Who may answer an interrupt, and what happens while nobody does."""

    deadline: float | timedelta | None
    default: dict[str, Any] | None
    approvers: Sequence[str] | None
    remind: float | timedelta | None


def checked_terms(terms: Terms, schema: Schema | None = None) -> dict[str, Any]:
    """The terms as fields of an `OpenInterrupt` that opens now."""
    for name in terms.keys() - Terms.__annotations__.keys():
        raise InvalidArgument(f"There is no option {name!r}. {suggest(name, Terms.__annotations__)}")
    fields: dict[str, Any] = {}
    if (approvers := terms.get("approvers")) is not None:
        if (
            not isinstance(approvers, list | tuple | set | frozenset)
            or not 0 < len(approvers) <= MAX_APPROVERS
        ):
            raise InvalidArgument(
                f"approvers is a list of 1 to {MAX_APPROVERS} users' ids and roles, such as ['role:finance'], "
                f"not {approvers!r:.60}."
            )
        for approver in approvers:
            check_id("An approver", approver)
        fields["approvers"] = list(dict.fromkeys(approvers))
    if (remind := terms.get("remind")) is not None:
        fields["remind"] = _positive_seconds(remind, "remind")
    deadline, default = terms.get("deadline"), terms.get("default")
    if deadline is None and default is None:
        return fields
    if deadline is None:
        raise InvalidArgument("A default answer needs a deadline: how long to wait before it is used.")
    seconds = _positive_seconds(deadline, "deadline")
    if not isinstance(default, dict):
        raise InvalidArgument("A deadline needs a default: the dict to answer with when it has passed.")
    answer = _as_json(default, "default")
    try:
        if schema:
            schema.validate(answer)
    except Mismatch as error:
        raise InvalidArgument(f"The default answer doesn't fit the interrupt's schema: {error}") from None
    now = clock.now()
    return fields | {"asked_at": now, "expires_at": now + seconds, "default": answer}


def _positive_seconds(duration: object, name: str) -> float:
    if (seconds := clock.as_seconds(duration, name)) <= 0:
        raise InvalidArgument(f"{name} must be longer than zero, not {duration!r}.")
    return float(seconds)


@overload
def interrupt(payload: Any, *, response_schema: type[T], **terms: Unpack[Terms]) -> T: ...
@overload
def interrupt(
    payload: Any, *, response_schema: dict[str, Any] | None = None, **terms: Unpack[Terms]
) -> dict[str, Any]: ...
def interrupt(payload: Any, *, response_schema: Any = None, **terms: Unpack[Terms]) -> Any:
    """Pause the run with `payload`, and return the answer once there is one.

    Call it in a node, an agent or a tool. That code then runs again from its start, so what it does
    before the call must be safe to repeat, or go through `ctx.once`. With `response_schema`, a pydantic
    model or a JSON Schema, an answer that doesn't fit is refused.

    If nobody has answered within `deadline`, the answer is `default`. With `approvers`, which are users' ids
    and roles written as `"role:finance"`, only they may answer. The Runner's `on_interrupt` is called again
    after each `remind`. Both durations are seconds or a timedelta.
    """
    scope = current_scope.get()
    if scope is None:
        raise GraphError(
            "interrupt() works only in a node, an agent or a tool that a Runner runs, not in a router."
        )
    shown = as_payload(payload)
    # Tasks that a node starts may ask in another order next time, so their interrupts are known by their payload.
    series = "question" if scope.is_sequential() else f"question {digest(json.dumps(shown, sort_keys=True))}"
    schema = None if response_schema is None else Schema(response_schema).checked()
    fields = checked_terms(terms, schema)
    while True:
        key = f"{series} {scope.count(series)}"
        answer = ask(scope, key, shown, response_schema=schema.json if schema else None, **fields)
        try:
            return schema.validate(answer) if schema else answer
        except Mismatch as error:
            # A pydantic validator knows more than the JSON Schema that the answer was checked against.
            shown = with_refusal(shown, answer, error)


def with_refusal(payload: dict[str, Any], answer: dict[str, Any], error: Exception) -> dict[str, Any]:
    """The payload with which to ask again, from which a form can restore the answer and say what is wrong."""
    return payload | {"error": str(error), "refused_answer": answer}


def ask(scope: Scope, key: str, payload: dict[str, Any], **fields: Any) -> dict[str, Any]:
    """The answer to this scope's interrupt `key`, which has these fields. Raises `Paused` if there is none yet."""
    interrupt_id = scope.run.unique(f"{scope.path} {key}")
    # The answer is to what the model has said, and must never be taken for one to another reply.
    scope.attempt.keep_steps()
    answer: dict[str, Any] | None = scope.load(answer_key(interrupt_id))
    if answer is None:
        is_new = interrupt_id not in scope.run.head.questions
        # The approvers are recorded too, so that a replay notices a change in who may answer.
        approvers = fields.get("approvers")
        asked = {"payload": payload, "approvers": sorted(approvers)} if approvers else payload
        answer = scope.run.log.asking(log_path(scope, key), asked, is_new=is_new)
    if answer is not None:
        return answer
    notify_at = clock.now() if scope.run.settings.on_interrupt else None
    raise pause(scope, interrupt_id, payload, notify_at=notify_at, log_path=log_path(scope, key), **fields)


def pause(scope: Scope, interrupt_id: str, payload: dict[str, Any] | None = None, **fields: Any) -> Paused:
    """Open an interrupt or a wait at this scope, and give the exception that unwinds its node."""
    run, attempt = scope.run, scope.attempt
    if attempt.has_failed:
        # A thread that outlived its attempt. Nothing would read the answer.
        return Paused()
    # A person may be looking at the interrupt, so it stays as it was first shown.
    earlier = run.head.questions.get(interrupt_id)
    run.open_interrupt(
        OpenInterrupt.load(earlier)
        if earlier
        else OpenInterrupt(
            id=interrupt_id,
            payload=payload or {},
            node_id=attempt.node_id,
            path=scope.path,
            node_type=attempt.node_type,
            author=scope.actor.author,
            branch=scope.actor.branch,
            tool_call_id=scope.tool_call.id if scope.tool_call else None,
            asked_at=fields.pop("asked_at", None) or clock.now(),
            **fields,
        )
    )
    return attempt.pause()


def log_path(scope: Scope, key: str) -> str:
    """The place of an interrupt in the step log."""
    return f"{scope.path}/?{key}"


def was_asked(scope: Scope, key: str) -> bool:
    interrupt_id = scope.run.unique(f"{scope.path} {key}")
    return interrupt_id in scope.run.head.questions or scope.load(answer_key(interrupt_id)) is not None


def as_payload(value: Any) -> dict[str, Any]:
    return _as_json(value, "payload")


def _as_json(payload: Any, what: str) -> dict[str, Any]:
    try:
        shown = exact_json(payload)
    except ValueError as error:
        raise StateError(f"An interrupt's {what} must be convertible to JSON: {error}") from None
    if len(json.dumps(shown)) > MAX_PAYLOAD_BYTES:
        raise StateError(f"An interrupt's {what} may be at most {MAX_PAYLOAD_BYTES >> 20} MiB of JSON.")
    return shown if isinstance(shown, dict) else {"value": shown}
