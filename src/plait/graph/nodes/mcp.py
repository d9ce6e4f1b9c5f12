"""A node that calls one tool of an MCP server."""

import json
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python

from plait.agents import prompts
from plait.agents.tool_call import WITHHELD, ToolStep
from plait.agents.toolbox import RecordedTool
from plait.errors import GraphError, InvalidArgument, StateError, ToolError, describe, suggest
from plait.events import ExecutionPhase
from plait.graph.nodes.base import Node, NodeCall, answered
from plait.jsonable import as_text, jsonable
from plait.runtime.context import Scope
from plait.schemas import Mismatch, Schema
from plait.sessions.keys import STATE_KEY_NODE_RESPONSES
from plait.tools import BaseTool, BaseToolset, MCPToolset
from plait.tools.mcp.listing import model_names
from plait.types import FunctionCall

_ANY_JSON = Schema({})


class McpNode(Node):
    node_type = "tool"

    def __init__(self, mcp_toolset: MCPToolset, selected_tool_name: str, req_src_node: str) -> None:
        if not isinstance(mcp_toolset, MCPToolset):
            raise InvalidArgument(f"mcp_toolset must be an MCPToolset, not {type(mcp_toolset).__name__}.")
        for option, name in (("selected_tool_name", selected_tool_name), ("req_src_node", req_src_node)):
            if not isinstance(name, str) or not name:
                raise InvalidArgument(f"{option} must be a name, not {name!r:.60}.")
        self.toolset, self.tool_name, self.source = mcp_toolset, selected_tool_name, req_src_node

    def check(self, nodes: Collection[str]) -> None:
        if self.source not in nodes:
            raise GraphError(f"Its req_src_node {self.source!r} is not a node. {suggest(self.source, nodes)}")

    def toolsets(self) -> Iterable[BaseToolset]:
        return [self.toolset]

    async def run(self, call: NodeCall) -> Any:
        request = FunctionCall(id=call.scope.idempotency_key, name=self.tool_name, args=self._arguments(call))
        text, structured, *problem = await _McpCall(call.scope, request, self.toolset).run()
        if problem:
            raise ToolError(f"{problem[0]} It is not run again.")
        update = answered(call.name, text, structured=structured)
        with suppress(ValueError, RecursionError):
            # `int` refuses NaN and Infinity, which are words and not JSON.
            update[STATE_KEY_NODE_RESPONSES] = {call.name: json.loads(text, parse_constant=int)}
        return update

    def _arguments(self, call: NodeCall) -> dict[str, Any]:
        responses = call.scope.state.current().get(STATE_KEY_NODE_RESPONSES) or {}
        place = f"node_responses[{self.source!r}]"
        if self.source not in responses:
            raise InvalidArgument(
                f"{place} holds no arguments for tool {self.tool_name!r}. "
                f"Node {self.source!r} must run first, and write them there."
            )
        given = responses[self.source]
        try:
            args = prompts.parse(given, _ANY_JSON) if isinstance(given, str) else to_jsonable_python(given)
        except (Mismatch, PydanticSerializationError, UnicodeError):
            args = None
        if not isinstance(args, dict):
            raise InvalidArgument(
                f"The arguments for tool {self.tool_name!r} must be a dict or a JSON object, "
                f"but {place} is {given!r:.200}."
            )
        return args


class _McpCall(ToolStep[list[Any]]):
    """No model reads a failure, so that fails the node.

    The result is the tool's text and its structured content, and then why they are missing if the tool ran in vain.
    """

    def __init__(self, scope: Scope, request: FunctionCall, toolset: MCPToolset) -> None:
        super().__init__(scope, scope.child("#0"), request)
        self._toolset, self._has_both = toolset, False

    async def find_tool(self, name: str) -> BaseTool:
        if self.scope.run.log.is_replay:
            return RecordedTool(model_names([name], self._toolset._prefix)[name], "", {})
        return await self._toolset.get_tool(name)

    def checked(self, tool: BaseTool, args: dict[str, Any]) -> dict[str, Any]:
        # They are a program's, in which a wrong type is a fault to report and not a slip to mend.
        tool.check(args)
        return args

    async def act(self, *args: Any) -> Any:
        result = await args[0].send(self.args)
        # Middleware must see both, since both are stored.
        self._has_both = result.structured is not None
        return {"text": result.text, "structured": result.structured} if self._has_both else result.text

    def to_result(self, returned: Any) -> list[Any]:
        if self._has_both and isinstance(returned, dict) and returned.keys() == {"text", "structured"}:
            return [returned["text"], returned["structured"]]
        return [returned, None] if isinstance(returned, str) else [as_text(returned), jsonable(returned)]

    def shown(self, result: list[Any]) -> Any:
        return result[0] if result[1] is None else result[1]

    def on_error(self, error: Exception) -> list[Any]:
        self.report(ExecutionPhase.ERROR, error=describe(error))
        raise error

    def on_unstorable(self, error: StateError) -> list[Any]:
        return ["", None, f"The tool ran, but its result is unusable: {error}"]

    def on_halt(self) -> list[Any] | None:
        return ["", None, WITHHELD] if self.was_withheld else None

    def on_stored(self, result: list[Any]) -> None:
        if len(result) > 2:
            self.report(ExecutionPhase.ERROR, error=result[2])
        else:
            self.report(ExecutionPhase.COMPLETE, output_result=as_text(self.shown(result)))
