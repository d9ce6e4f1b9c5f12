"""Interrupts as AG-UI shows them, and a client's entries and tool results as their answers."""

import json
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from ag_ui import core
from pydantic_core import from_json

from plait.jsonable import jsonable
from plait.server.ag_ui.thread import Thread, content_of
from plait.sessions.head import OpenInterrupt

_MAX_APPROVAL_TEXT = 100_000


def shown(interrupt: OpenInterrupt) -> core.Interrupt:
    payload, schema = jsonable(interrupt.payload), jsonable(interrupt.response_schema)
    texts = (payload.get(key) for key in ("message", "question", "title", "value"))
    call_id, expires = interrupt.tool_call_id if interrupt.tool else None, interrupt.expires_at
    return core.Interrupt(
        id=interrupt.id,
        reason="tool_call" if call_id else "input_required",
        tool_call_id=jsonable(call_id),
        message=next(
            (text for text in texts if isinstance(text, str)), json.dumps(payload, ensure_ascii=False)
        ),
        response_schema=_approval_schema(schema) if interrupt.tool else schema,
        expires_at=None if expires is None else datetime.fromtimestamp(expires, UTC).isoformat(),
        metadata={"payload": payload, "node_id": interrupt.node_id}
        | ({"approvers": jsonable(interrupt.approvers)} if interrupt.approvers else {}),
    )


def _approval_schema(own: dict[str, Any]) -> dict[str, Any]:
    """The schema of an approval in the specification's words or in Plait's."""
    properties = own["properties"]
    usual = {"approved": {"type": "boolean"}, "editedArgs": properties["args"], "reason": properties["note"]}
    return {
        "type": "object",
        "properties": usual | properties | {"args": {"type": "object"}},
        "anyOf": [{"required": ["approved"]}, {"required": ["status"]}],
        "additionalProperties": False,
    }


def answers_in(thread: Thread, interrupts: dict[str, OpenInterrupt]) -> dict[str, dict[str, Any]]:
    """What the request answers, by the interrupt's id. A resume that only cancels answers nothing."""
    answers = {
        entry.interrupt_id: _answer(interrupts.get(entry.interrupt_id), entry.payload)
        for entry in thread.resume
        if entry.status == "resolved"
    }
    cancelled = [interrupts[id] for id in cancelled_ids(thread, interrupts)]
    if not answers and (cancelled or thread.last_message):
        return {}
    # Any other interrupt has no answer that means "no", or is somebody else's to answer, and stays open.
    answers |= {each.id: {"status": "rejected"} for each in cancelled if each.tool and not each.approvers}
    return answers | {each.id: _result(message) for each, message in tool_results(thread, interrupts)}


def cancelled_ids(thread: Thread, interrupts: dict[str, OpenInterrupt]) -> list[str]:
    """The open interrupts that the request cancels. A client must also cancel those that have expired."""
    cancelled = (entry.interrupt_id for entry in thread.resume if entry.status == "cancelled")
    return [id for id in cancelled if id in interrupts]


def tool_results(
    thread: Thread, interrupts: dict[str, OpenInterrupt]
) -> list[tuple[OpenInterrupt, core.ToolMessage]]:
    """Each open call of a front end's tool that the thread has a result for."""
    calls = (each for each in interrupts.values() if each.for_front_end)
    return [(call, result) for call in calls if (result := thread.result_of(call.tool_call_id))]


def _result(message: core.ToolMessage) -> dict[str, Any]:
    if message.error is not None:
        return {"error": message.error}
    return {"result": message.content if isinstance(message.content, str) else content_of(message)}


def _answer(interrupt: OpenInterrupt | None, payload: Any) -> dict[str, Any]:
    if interrupt and interrupt.tool:
        payload = _as_approval(payload)
    return payload if isinstance(payload, dict) else {} if payload is None else {"value": payload}


def _as_approval(payload: Any) -> Any:
    """An approval in Plait's words. Anything unclear is left as it is, for the interrupt's schema to refuse."""
    if isinstance(payload, str):
        # CopilotKit passes on the result of the component that asked, which is JSON text.
        with suppress(ValueError):
            payload = from_json(payload[:_MAX_APPROVAL_TEXT], allow_inf_nan=False)
    if isinstance(payload, bool):
        payload = {"approved": payload}
    if not (isinstance(payload, dict) and isinstance(payload.get("approved"), bool)) or "status" in payload:
        return payload
    names = {"editedArgs": "args", "reason": "note"}
    rest = {names.get(key, key): it for key, it in payload.items() if key != "approved" and it is not None}
    return rest | {"status": "approved" if payload["approved"] else "rejected"}
