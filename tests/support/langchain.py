"""A LangChain chat model with scripted replies, which streams word by word and can call tools."""

import json
import re
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult

from plait.events import new_id


def calling(name, **args):
    return AIMessage("", tool_calls=[{"name": name, "args": args, "id": new_id()}])


class Chat(BaseChatModel):
    """`reply` is a function from the messages to text or a message. `seen` has the messages of each call."""

    reply: Any
    seen: list = []  # noqa: RUF012

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _reply_to(self, messages):
        self.seen.append(messages)
        reply = self.reply(messages)
        return AIMessage(reply) if isinstance(reply, str) else reply

    def _generate(self, messages, stop=None, run_manager=None, **options):
        return ChatResult(generations=[ChatGeneration(message=self._reply_to(messages))])

    def _stream(self, messages, stop=None, run_manager=None, **options):
        reply = self._reply_to(messages)
        for word in re.findall(r"\S+\s*", reply.content):
            yield ChatGenerationChunk(message=AIMessageChunk(word))
        for index, call in enumerate(reply.tool_calls):
            chunk = {"name": call["name"], "args": json.dumps(call["args"]), "id": call["id"], "index": index}
            yield ChatGenerationChunk(message=AIMessageChunk("", tool_call_chunks=[chunk]))
