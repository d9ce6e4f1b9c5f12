"""Graphs of functions, models and agents."""

from typing import Final

from langgraph.errors import NodeError
from langgraph.types import Command, Overwrite, RetryPolicy, Send, TimeoutPolicy

from plait.events import (
    EventUtils,
    ExecutionPhase,
    ModelExecutionMetadata,
    NodeExecutionMetadata,
    ToolExecutionMetadata,
)
from plait.graph.agent import GraphAgent
from plait.graph.builder import CompiledStateGraph, MemorySaverOption, StateGraph
from plait.graph.callbacks import NodeCallbackContext, NodeCallbacks
from plait.graph.langgraph_agent import LangGraphAgent
from plait.graph.mapper import StateMapper, SubgraphResult
from plait.graph.plan import NodeConfig
from plait.graph.state import State, append_list, merge_dict, messages_reducer
from plait.graph.workflows import ChainAgent, CycleAgent, ParallelAgent
from plait.graph.writer import AsyncEventWriter, EventWriter
from plait.runtime.interrupts import interrupt
from plait.sessions.keys import (
    STATE_KEY_LAST_RESPONSE,
    STATE_KEY_LAST_RESPONSE_ID,
    STATE_KEY_LAST_TOOL_RESPONSE,
    STATE_KEY_MESSAGES,
    STATE_KEY_NODE_RESPONSES,
    STATE_KEY_NODE_STRUCTURED,
    STATE_KEY_USER_INPUT,
)

# LangGraph's values. It types them as `str`, which doesn't fit `Command[Literal["__end__"]]`.
START: Final = "__start__"
END: Final = "__end__"

__all__ = [
    "END",
    "START",
    "STATE_KEY_LAST_RESPONSE",
    "STATE_KEY_LAST_RESPONSE_ID",
    "STATE_KEY_LAST_TOOL_RESPONSE",
    "STATE_KEY_MESSAGES",
    "STATE_KEY_NODE_RESPONSES",
    "STATE_KEY_NODE_STRUCTURED",
    "STATE_KEY_USER_INPUT",
    "AsyncEventWriter",
    "ChainAgent",
    "Command",
    "CompiledStateGraph",
    "CycleAgent",
    "EventUtils",
    "EventWriter",
    "ExecutionPhase",
    "GraphAgent",
    "LangGraphAgent",
    "MemorySaverOption",
    "ModelExecutionMetadata",
    "NodeCallbackContext",
    "NodeCallbacks",
    "NodeConfig",
    "NodeError",
    "NodeExecutionMetadata",
    "Overwrite",
    "ParallelAgent",
    "RetryPolicy",
    "Send",
    "State",
    "StateGraph",
    "StateMapper",
    "SubgraphResult",
    "TimeoutPolicy",
    "ToolExecutionMetadata",
    "append_list",
    "interrupt",
    "merge_dict",
    "messages_reducer",
]
