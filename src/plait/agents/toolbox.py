"""The tools that a model is offered in one run of its loop."""

import inspect
import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from typing import TYPE_CHECKING, Any, Union

from plait.agents.base import BaseAgent
from plait.context import InvocationContext
from plait.context.invocation import context_for
from plait.errors import InvalidArgument, ToolError, suggest
from plait.models import ToolDeclaration
from plait.runtime.context import Scope
from plait.runtime.failures import contained
from plait.runtime.step import call_step
from plait.tools import BaseTool, BaseToolset, FunctionTool

if TYPE_CHECKING:
    from langchain_core.tools import BaseTool as LangChainBaseTool

ToolLike = Union[BaseTool, BaseToolset, BaseAgent, Callable[..., Any], "LangChainBaseTool"]
Tools = Iterable[ToolLike] | Mapping[str, ToolLike] | None


class RecordedTool(BaseTool):
    """Stands in a replay for a tool that only a server could run."""

    reads_session = False

    def __init__(self, name: str, description: str, parameters: dict[str, Any]) -> None:
        self.name, self.description, self.parameters = name, description, parameters

    def check(self, args: dict[str, Any]) -> None:
        """The recording has the outcome of arguments that were refused."""

    async def run(self, args: dict[str, Any], ctx: InvocationContext) -> Any:
        raise ToolError(f"Tool {self.name!r} can't run in a replay.")


class Toolbox:
    """What the toolsets offer is a step, so the model is shown the same tools after a pause or a crash.

    A toolset is then asked again only if one of its tools has to run. A toolset's tool takes the place of
    one that is named in `replaceable`.
    """

    def __init__(
        self, tools: Iterable[BaseTool], toolsets: Sequence[BaseToolset] = (), replaceable: Sequence[str] = ()
    ) -> None:
        self._tools, self._toolsets, self._replaceable = by_name(tools), toolsets, replaceable
        self._listed: dict[str, BaseTool] | None = None
        self._private = {name: tool.private for name, tool in self._tools.items()}
        self.declarations = [declaration(tool) for tool in self._tools.values()]

    @property
    def has_private(self) -> bool:
        return any(self._private.values())

    def is_private(self, name: str) -> bool:
        """An unknown name may be a private tool's, misspelt, and so may the arguments that came with it."""
        return self._private.get(name, self.has_private)

    def add_built_in(self, tool: BaseTool) -> None:
        """Let the model call a tool that is not in `declarations`, and whose name is free."""
        self._tools[tool.name], self._private[tool.name] = tool, tool.private

    def offer(self, tools: Iterable[BaseTool]) -> None:
        """Declare those of `tools` whose names are free."""
        for tool in tools:
            if tool.name not in self._private:
                self._tools[tool.name], self._private[tool.name] = tool, tool.private
                self.declarations.append(declaration(tool))

    def is_built_in(self, name: str) -> bool:
        return name in self._tools and all(tool.name != name for tool in self.declarations)

    async def list_toolsets(self, scope: Scope) -> None:
        self._scope = scope

        async def listing() -> str:
            # As one text, which is stored once for the session however often it is listed.
            return json.dumps([[tool.private, *_declared(tool)] for tool in (await self._list()).values()])

        if self._toolsets:
            for private, name, *about in json.loads(await call_step(scope, "tools", listing)):
                if name in self._replaceable:
                    self.declarations.remove(declaration(self._tools.pop(name)))
                self._private[name] = private
                self.declarations.append(ToolDeclaration(name, *about))
            if scope.run.log.is_replay:
                listed = (it for it in self.declarations if it.name not in self._tools)
                self._listed = by_name(RecordedTool(it.name, it.description, it.parameters) for it in listed)

    async def connect(self, name: str) -> None:
        """Make sure that the toolsets have been asked in this process, if `name` is one of their tools."""
        if name in self._private and name not in self._tools:
            await self._list()

    async def find(self, name: str) -> BaseTool:
        tool = self._tools.get(name) or (name in self._private and (await self._list()).get(name))
        if not tool:
            others = [other for other in self._private if other != name]
            raise ToolError(f"There is no tool {name!r}. {suggest(name, others)}")
        return tool

    async def _list(self) -> dict[str, BaseTool]:
        if self._listed is None:
            with contained:
                offered = [
                    tool for toolset in self._toolsets for tool in await _tools_of(toolset, self._scope)
                ]
            by_name([*(it for it in self._tools.values() if it.name not in self._replaceable), *offered])
            self._listed = by_name(offered)
        return self._listed


def as_tools(tools: Tools) -> list[BaseTool | BaseToolset]:
    """What a user gave as `tools=`."""
    if isinstance(tools, BaseTool | BaseToolset | BaseAgent | str) or callable(tools) or _is_langchain(tools):
        raise InvalidArgument("tools must be a list of tools, or a dict of them by name.")
    named = tools.items() if isinstance(tools, Mapping) else [(None, tool) for tool in tools or ()]
    result: list[BaseTool | BaseToolset] = []
    for name, tool in named:
        if not isinstance(tool, BaseTool | BaseToolset):
            tool = _as_tool(tool, name)
        elif isinstance(tool, BaseTool) and name not in (None, tool.name):
            tool = copy(tool)
            tool.name = str(name)
        result.append(tool)
    return result


def _as_tool(tool: Any, name: str | None = None) -> BaseTool:
    if isinstance(tool, BaseAgent):
        return tool.as_tool(name)
    if _is_langchain(tool):
        from plait.tools.langchain import LangChainTool

        return LangChainTool(tool, name=name)
    return FunctionTool(tool, name=name)


def _is_langchain(tool: object) -> bool:
    # A tool can only be LangChain's if the program has imported that.
    module = sys.modules.get("langchain_core.tools.base")
    return module is not None and isinstance(tool, module.BaseTool)


async def _tools_of(toolset: BaseToolset, scope: Scope) -> list[BaseTool]:
    get_tools: Callable[..., Any] = toolset.get_tools
    wants_context = "invocation_context" in inspect.signature(get_tools).parameters
    offered = await (get_tools(invocation_context=await context_for(scope)) if wants_context else get_tools())
    return [tool if isinstance(tool, BaseTool) else _as_tool(tool) for tool in offered]


def by_name(tools: Iterable[BaseTool]) -> dict[str, BaseTool]:
    named: dict[str, BaseTool] = {}
    for tool in tools:
        if named.setdefault(tool.name, tool) is not tool:
            raise InvalidArgument(f"Two tools are named {tool.name!r}. Rename one, or filter it out.")
    return named


def declaration(tool: BaseTool) -> ToolDeclaration:
    return ToolDeclaration(*_declared(tool))


def _declared(tool: BaseTool) -> tuple[str, str, dict[str, Any]]:
    return tool.name, tool.description, tool.parameters
