"""A model with fixed replies."""

import inspect
import json
import re
from collections.abc import AsyncGenerator, Iterable
from typing import Any

from pydantic import BaseModel

from plait.errors import InvalidArgument, ModelError
from plait.events import new_id
from plait.models import LlmRequest, LlmResponse, Model
from plait.types import Content, FunctionCall, Part, UsageMetadata, as_content


def tool_call(name: str, /, **args: Any) -> Part:
    """A scripted reply, or part of one, that calls the tool `name`."""
    return Part.from_function_call(name, args)


class ScriptedModel(Model):
    """Gives its `replies` in order, streamed word by word, and keeps what it was asked in `requests`.

    A reply is text; a dict or pydantic object, sent as JSON; a `tool_call`; a list of text and parts;
    a `Content` or `LlmResponse`; an exception to raise; or a function, sync or async, from the request
    to one of those. One function in place of the list answers every request, and keeps none of them
    if `record` is false. Usage counts a token for each message sent and each word returned.
    """

    def __init__(self, replies: Any, *, model_name: str = "scripted", record: bool = True) -> None:
        self.model_name = model_name
        self.requests: list[LlmRequest] = []
        self._record = record
        self._respond = replies if callable(replies) else None
        single = isinstance(replies, str | dict | BaseModel) or not isinstance(replies, Iterable)
        self._replies = iter([replies] if single else replies)

    async def generate(self, request: LlmRequest) -> AsyncGenerator[LlmResponse, None]:
        if self._record:
            self.requests.append(request)
        reply = self._respond or next(self._replies, None)
        if reply is None:
            last = request.contents[-1].get_text() if request.contents else ""
            asked = f" It was told: {last!r:.300}" if last else ""
            raise ModelError(
                f"ScriptedModel {self.model_name!r} was called again after its last reply.{asked}"
            )
        if callable(reply):
            reply = reply(request)
        if inspect.isawaitable(reply):
            reply = await reply
        if isinstance(reply, BaseException):
            raise reply
        content = reply.content if isinstance(reply, LlmResponse) else _content(reply)
        words = re.findall(r"\s*\S+\s*|\s+", content.get_text())
        for word in words:
            yield LlmResponse(content=as_content(word, "model"), partial=True)
        if isinstance(reply, LlmResponse):
            yield reply
            return
        sent = len(request.contents)
        usage = UsageMetadata(
            prompt_token_count=sent, candidates_token_count=len(words), total_token_count=sent + len(words)
        )
        yield LlmResponse(content=content, id=new_id(), usage=usage)


def _content(reply: object) -> Content:
    if isinstance(reply, Content):
        return reply
    return Content(
        role="model", parts=[_part(item) for item in (reply if isinstance(reply, list) else [reply])]
    )


def _part(item: object) -> Part:
    match item:
        case Part():
            return item
        case FunctionCall():
            return Part(function_call=item)
        case str():
            return Part(text=item)
        case BaseModel():
            return Part(text=item.model_dump_json())
        case dict():
            return Part(text=json.dumps(item))
    raise InvalidArgument(f"ScriptedModel can't reply with {type(item).__name__}.")
