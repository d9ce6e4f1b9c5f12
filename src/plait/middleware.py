"""Hooks around a run's input, model calls, tool calls and output."""

import re
from collections.abc import Awaitable, Callable
from typing import Any

from plait.context import InvocationContext
from plait.decoding import decode
from plait.errors import Blocked, InvalidArgument, ToolError, describe
from plait.models import LlmRequest, LlmResponse
from plait.runtime.deps import InputContext
from plait.tools.results import to_response
from plait.types import Content, FunctionCall, Part

__all__ = ["Blocked", "InputContext", "Middleware", "Redact"]

_MASK = "[redacted]"
_TEXT_TYPES = ("text/", "application/json", "application/xml", "application/yaml")
_ATTACHMENT = re.compile(r"\[attachment (\d+): [^\]]*\]")


class Middleware:
    """Subclass this and override any of its hooks. Only what a hook returns is stored, sent or shown.

    Raise `Blocked` in a hook to end the turn with a reply of your own. Set `streams` to false if
    `on_model` checks or changes replies, so that their text is not streamed before it has seen them.
    """

    streams: bool = True

    async def on_input(self, ctx: InputContext[Any], message: Content) -> Content:
        """Check or change a user's message before anything of it is stored. Only a `Runner`'s is called."""
        return message

    async def on_model(
        self,
        ctx: InvocationContext[Any],
        request: LlmRequest,
        call: Callable[[LlmRequest], Awaitable[LlmResponse]],
    ) -> LlmResponse:
        """Wrap a model call. Await `call` with the request or a changed one, or give a reply without it."""
        return await call(request)

    async def on_tool(
        self,
        ctx: InvocationContext[Any],
        tool_call: FunctionCall,
        call: Callable[[FunctionCall], Awaitable[Any]],
    ) -> Any:
        """Wrap a tool call. `call` gives what the tool returned, or raises what it raised.

        Raise `ToolError` to give the model an error result.
        """
        return await call(tool_call)

    async def on_output(self, ctx: InvocationContext[Any], text: str) -> str:
        """Check or change the text of each model reply. Text is not streamed past this hook."""
        return text


class Redact(Middleware):
    """Replaces matches of regular expressions with `[redacted]`, in users' messages and in tools' results.

    It reads text and text files, but no images or other files.
    """

    def __init__(self, *patterns: str | re.Pattern[str]) -> None:
        if not patterns or not all(isinstance(getattr(it, "pattern", it), str) for it in patterns):
            raise InvalidArgument("Redact takes one or more regular expressions as its arguments.")
        try:
            self._patterns = [re.compile(pattern) for pattern in patterns]
        except re.error as error:
            raise InvalidArgument(f"{error.pattern!r} is not a regular expression: {error}.") from None

    async def on_input(self, ctx: InputContext[Any], message: Content) -> Content:
        return message.model_copy(update={"parts": [self._mask_part(part) for part in message.parts]})

    async def on_tool(
        self,
        ctx: InvocationContext[Any],
        tool_call: FunctionCall,
        call: Callable[[FunctionCall], Awaitable[Any]],
    ) -> Any:
        try:
            result = await call(tool_call)
        except Exception as error:
            if (text := self._mask_text(describe(error))) == describe(error):
                raise
            raise ToolError(text) from None
        # As JSON, which is what the model would read, whatever types the tool used.
        response, files = to_response([result])
        return self._mask(response["result"][0], files)

    def _mask(self, value: Any, files: list[Part]) -> Any:
        if isinstance(value, dict):
            return {self._mask_text(key): self._mask(item, files) for key, item in value.items()}
        if isinstance(value, list):
            return [self._mask(item, files) for item in value]
        if value is None or isinstance(value, bool):
            return value
        if (
            isinstance(value, str)
            and files
            and (note := _ATTACHMENT.search(value))
            and int(note[1]) <= len(files)
        ):
            file = files[int(note[1]) - 1].model_copy(
                update={"text": value.replace(note[0], "").strip() or None}
            )
            return self._mask_part(file)
        masked = self._mask_text(str(value))
        return value if masked == str(value) else masked

    def _mask_part(self, part: Part) -> Part:
        if part.text:
            part = part.model_copy(update={"text": self._mask_text(part.text)})
        if (file := part.inline_data) and file.mime_type.startswith(_TEXT_TYPES):
            text = decode(file.data)
            if (masked := self._mask_text(text)) != text:
                part = part.model_copy(
                    update={"inline_data": file.model_copy(update={"data": masked.encode()})}
                )
        return part

    def _mask_text(self, text: str) -> str:
        for pattern in self._patterns:
            text = pattern.sub(lambda match: _MASK if match[0] else "", text)
        return text
