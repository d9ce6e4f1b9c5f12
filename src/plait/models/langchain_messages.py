"""Converts between Plait's messages and LangChain's, for LangChain's tools and LangGraph's graphs."""

import base64
from collections.abc import Iterable
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage

from plait.models.langchain import content_block
from plait.types import Content, FileData, FunctionCall, FunctionResponse, Part


def to_langchain(messages: Iterable[Content]) -> list[BaseMessage]:
    """Return what was said and shown in these messages. Tool calls, their results and thoughts are left out."""
    converted: list[BaseMessage] = []
    for message in messages:
        parts = [it for it in message.parts if not it.thought and (it.text or it.inline_data or it.file_data)]
        if parts:
            kind = AIMessage if message.role == "model" else HumanMessage
            blocks: list[Any] = [content_block(part) for part in parts]
            converted.append(kind(parts[0].text if len(parts) == 1 and parts[0].text else blocks))
    return converted


def from_langchain(message: AIMessage | ToolMessage) -> Content:
    """Return a model's reply or a tool's result as an event shows it."""
    text = str(message.text)
    if isinstance(message, ToolMessage):
        response = {"error" if message.status == "error" else "result": text}
        result = FunctionResponse(id=message.tool_call_id, name=message.name or "", response=response)
        return Content(role="user", parts=[Part(function_response=result)])
    calls = [FunctionCall(id=call["id"], name=call["name"], args=call["args"]) for call in message.tool_calls]
    parts = [Part(text=text)] if text or not calls else []
    return Content(role="model", parts=parts + [Part(function_call=call) for call in calls])


def result_of(message: ToolMessage) -> Any:
    """Return a tool's content as a tool of Plait's would: text, or a list of text, files and data."""
    if isinstance(message.content, str):
        return message.content
    items = [_from_block(dict(block)) for block in message.content_blocks]
    return items[0] if len(items) == 1 else items


def _from_block(block: dict[str, Any]) -> Any:
    if "base64" in block:
        return Part.from_bytes(base64.b64decode(block["base64"]), block["mime_type"])
    if block["type"] in ("image", "audio", "video", "file") and "url" in block:
        return Part(file_data=FileData(file_uri=block["url"], mime_type=block.get("mime_type")))
    return block.get("text", block.get("value", block))
