"""A node that calls a model, with its tools."""

from collections.abc import Iterable
from typing import Any

from plait.agents.loop import ToolLoop, learn_after_reply
from plait.graph.nodes.base import Node, NodeCall, answered
from plait.sessions.keys import STATE_KEY_LAST_RESPONSE_ID, STATE_KEY_LAST_TOOL_RESPONSE, STATE_KEY_MESSAGES
from plait.tools import BaseToolset
from plait.tools.agent import toolsets_within


class LlmNode(Node):
    node_type = "llm"

    def __init__(self, loop: ToolLoop) -> None:
        self.loop = loop

    async def run(self, call: NodeCall) -> Any:
        reply = await self.loop.run(call.scope)
        assert reply.answer is not None
        await learn_after_reply([(self.loop, call.scope)], call.scope, reply.answer.content.get_text())
        call.truncated = reply.answer.truncated
        update = answered(call.name, reply.answer.content.get_text(), structured=reply.structured)
        update |= {STATE_KEY_MESSAGES: reply.messages, STATE_KEY_LAST_RESPONSE_ID: reply.answer.id}
        if reply.last_tool_response is not None:
            update[STATE_KEY_LAST_TOOL_RESPONSE] = reply.last_tool_response
        return update

    def loops(self, name: str) -> Iterable[tuple[str, ToolLoop]]:
        return [(name, self.loop)]

    def output_keys(self) -> Iterable[str]:
        return filter(None, [self.loop.output_key])

    def toolsets(self) -> Iterable[BaseToolset]:
        return [*self.loop.toolsets, *toolsets_within(self.loop.tools)]
