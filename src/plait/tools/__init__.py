"""Tools that models and nodes call."""

from typing import TYPE_CHECKING

from plait.exports import lazy
from plait.tools.agent import AgentTool
from plait.tools.base import BaseTool, BaseToolset
from plait.tools.function import FunctionTool
from plait.tools.mcp import (
    McpStdioServerParameters,
    MCPToolset,
    SseConnectionParams,
    StdioConnectionParams,
    StreamableHTTPConnectionParams,
)

if TYPE_CHECKING:
    from plait.tools.langchain import LangChainTool
else:
    __getattr__ = lazy(__name__, LangChainTool="plait.tools.langchain")

# tRPC-Agent's spelling.
BaseToolSet = BaseToolset

__all__ = [
    "AgentTool",
    "BaseTool",
    "BaseToolSet",
    "BaseToolset",
    "FunctionTool",
    "LangChainTool",
    "MCPToolset",
    "McpStdioServerParameters",
    "SseConnectionParams",
    "StdioConnectionParams",
    "StreamableHTTPConnectionParams",
]
