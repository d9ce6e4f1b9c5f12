"""Reading an AG-UI request. A client resends its whole thread, of which only what is new is validated and used."""

import base64
from functools import cached_property
from typing import Annotated, Any, TypeVar

from ag_ui import core
from fastapi import Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field, ValidationError
from pydantic_core import to_json

from plait.errors import InvalidArgument
from plait.limits import MAX_FRONT_END_BYTES, MAX_FRONT_END_TOOLS, MAX_MESSAGE_PARTS
from plait.runtime.request import IfBusy
from plait.server.bodies import Answering
from plait.server.front_end import FrontEnd
from plait.server.guards import RESENT, Resent
from plait.sessions.blobs import digest
from plait.tools.base import checked_name
from plait.types import Content, Part

M = TypeVar("M", bound=BaseModel)

_UNREADABLE_FILE = "[A file was attached by its id at a model provider, and can't be read here.]"
# How far back a thread is searched for the calls and the results of its latest turn.
_RECENT_MESSAGES = 10_000


class RunAgentInput(core.RunAgentInput):
    """A request to run the agent, as the AG-UI specification has it."""

    # Otherwise each wrong item would become an error of its own.
    tools: Annotated[list[core.Tool], Field(fail_fast=True)] | None = None
    context: Annotated[list[core.Context], Field(fail_fast=True)] | None = None
    resume: Annotated[list[core.ResumeEntry], Field(fail_fast=True)] | None = None


class Forwarded(Answering):
    """What is read of `forwardedProps.plait`."""

    if_busy: IfBusy | None = None


class Thread:
    def __init__(self, body: RunAgentInput, request: Request, allowed: FrontEnd) -> None:
        self.id, self.run_id, self.protocol_version = body.thread_id, body.run_id, body.protocol_version
        self.resent: Resent = request.scope[RESENT]
        self._body, self._allowed = body, allowed
        self.resume = body.resume or []
        if len(self.resume) > MAX_MESSAGE_PARTS:
            raise InvalidArgument(
                f"resume may have at most {MAX_MESSAGE_PARTS:,} entries. Send them in batches."
            )
        if len({entry.interrupt_id for entry in self.resume}) < len(self.resume):
            raise InvalidArgument("resume names an interrupt twice. Give one entry for each.")
        props = body.forwarded_props if isinstance(body.forwarded_props, dict) else {}
        self.options = _validated(Forwarded, props.get("plait", {}), "forwardedProps", "plait")

    @cached_property
    def last_message(self) -> core.UserMessage | None:
        """The thread's last message, if it is a user's and is not empty."""
        messages = self.resent.messages
        if not (messages and _role(messages[-1]) == "user"):
            return None
        message = self._message(core.UserMessage, len(messages) - 1)
        return message if message.content else None

    def request_digest(self) -> str:
        """The same for a request and its retry. With what is new in it, since some clients reuse a `runId`."""
        messages = self.resent.messages
        return digest(to_json([self.run_id, len(messages), messages[-1:], self.resume]))

    def repeats_last_id(self) -> bool:
        """Whether an earlier message has the id of the last, which is then a message of its own all the same."""
        *earlier, last = self.resent.messages[-_RECENT_MESSAGES:]
        return any(isinstance(each, dict) and each.get("id") == last["id"] for each in earlier)

    @cached_property
    def _recent(self) -> dict[int, dict[str, Any]]:
        """By position, the messages since the last of the user's that has had a reply."""
        messages, found = self.resent.messages, dict[int, dict[str, Any]]()
        for index in reversed(range(max(len(messages) - _RECENT_MESSAGES, 0), len(messages))):
            if (role := _role(messages[index])) == "user" and found:
                break
            if role in ("assistant", "tool"):
                found[index] = messages[index]
        return dict(reversed(found.items()))

    @cached_property
    def call_ids(self) -> set[str]:
        """The tool calls of the latest turn that the client has."""
        lists = (message.get("toolCalls") for message in self._recent.values())
        calls = (call for calls in lists if isinstance(calls, list) for call in calls[:MAX_MESSAGE_PARTS])
        return {call["id"] for call in calls if isinstance(call, dict) and isinstance(call.get("id"), str)}

    @cached_property
    def result_positions(self) -> dict[str, int]:
        """Where the thread has a result for a call of the latest turn, by the call's id."""
        results = ((message.get("toolCallId"), index) for index, message in self._recent.items())
        return {id: index for id, index in results if isinstance(id, str)}

    def result_of(self, call_id: str | None) -> core.ToolMessage | None:
        index = self.result_positions.get(call_id or "")
        return None if index is None else self._message(core.ToolMessage, index)

    @cached_property
    def tools(self) -> list[dict[str, Any]]:
        """The front end's tools that the application allows, as a model is told of them."""
        allowed, given = self._allowed.tools, self._body.tools or []
        tools = [tool for tool in given if (allowed if isinstance(allowed, bool) else tool.name in allowed)]
        if len(tools) > MAX_FRONT_END_TOOLS:
            raise InvalidArgument(f"A front end may offer {MAX_FRONT_END_TOOLS} tools, not {len(tools):,}.")
        declared = list(map(_declared, tools))
        _check_size("tools", to_json(declared))
        return declared

    def context(self, more: list[core.Context]) -> str:
        """The front end's context if the application allows it, and `more`, as text for a model."""
        given = (self._body.context or []) if self._allowed.context else []
        _check_size("context", to_json([[each.description, each.value] for each in given]))
        entries = "".join(f"\n\n{each.description}:\n{each.value}" for each in (*given, *more))
        return entries and f"Context from the application that the user has open:{entries}"

    def _message(self, kind: type[M], index: int) -> M:
        message = self.resent.messages[index]
        if isinstance(parts := message.get("content"), list) and len(parts) > MAX_MESSAGE_PARTS:
            raise InvalidArgument(
                f"A message may have at most {MAX_MESSAGE_PARTS:,} parts, not {len(parts):,}."
            )
        self.resent.check_size(message, "The new message")
        return _validated(kind, message, "body", "messages", index)


def fingerprint(message: core.UserMessage) -> str:
    # With the id, which is not stored, so that a short text can't be guessed from this.
    return digest(message.model_dump_json(include={"id", "content"}))


def content_of(message: core.UserMessage | core.ToolMessage) -> Content:
    given = message.content
    return Content(role="user", parts=[Part(text=given)] if isinstance(given, str) else [*map(_part, given)])


def _part(part: Any) -> Part:
    if isinstance(part, core.TextPart):
        return Part(text=part.text)
    source = part.source
    if isinstance(source, core.UrlSource):
        try:
            return Part.from_uri(source.value, source.mime_type)
        except ValueError:
            raise InvalidArgument("The address of an attached file is not a URL.") from None
    if not isinstance(source, core.DataSource):
        # The specification forbids failing the run for such a part.
        return Part(text=_UNREADABLE_FILE)
    try:
        return Part.from_bytes(base64.b64decode(source.value, validate=True), source.mime_type)
    except ValueError:
        raise InvalidArgument("The data of an attached file is not base64.") from None


def _declared(tool: core.Tool) -> dict[str, Any]:
    name = checked_name(tool.name[:100], "another name in tools")
    if not isinstance(tool.parameters, dict | None):
        raise InvalidArgument(f"The parameters of tool {name!r} must be a JSON Schema, as an object.")
    parameters = tool.parameters or {"type": "object", "properties": {}}
    return {"name": name, "description": tool.description, "parameters": parameters}


def _check_size(name: str, data: bytes) -> None:
    if len(data) > MAX_FRONT_END_BYTES:
        raise InvalidArgument(
            f"A front end's {name} may take {MAX_FRONT_END_BYTES:,} bytes of JSON, not {len(data):,}."
        )


def _role(message: object) -> object:
    return message.get("role") if isinstance(message, dict) else None


def _validated(kind: type[M], data: object, *place: str | int) -> M:
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        faults = error.errors(include_url=False, include_context=False, include_input=False)
        raise RequestValidationError([{**it, "loc": (*place, *it["loc"])} for it in faults]) from None
